//! This module explains one record, or one node's history, as text for a terminal.

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;
use nodeproof_decision::Action;
use nodeproof_protocol::printable;
use serde::Serialize;

use super::Finding;
use super::summary::{clause, counts, list};
use crate::{Attempt, Checks, Cloud, Event, Record};

/// A node's history shows this many of its latest entries. Earlier records are only counted.
const MAX_EPISODES: usize = 100;

/// Lines that are safe to print.
#[derive(Default)]
struct Page(Vec<String>);

/// A node's history, in which consecutive similar records are merged into one entry.
#[derive(Default)]
pub struct NodeHistory {
    episodes: VecDeque<HistoryEntry>,
    forgotten: u64,
    last_join: Option<Record>,
    /// A successful join clears this.
    last_refusal: Option<Record>,
    /// This is the admin action or garbage collection that removed the node from the cluster. It is
    /// cleared if that was undone.
    ended_by: Option<Record>,
    certified_until: Option<Timestamp>,
}

#[derive(Serialize)]
pub struct HistoryEntry {
    time: Timestamp,
    last_time: Timestamp,
    count: u64,
    /// This is the ID of the latest of the merged records.
    id: String,
    event: String,
    what: String,
    finding: Option<Finding>,
    #[serde(skip)]
    likeness: String,
}

/// Explains one record. `earlier` is the same machine's previous join, which shows what has changed
/// in its boot.
pub fn record(record: &Record, earlier: Option<&Record>) -> String {
    let (mut page, Record { id, time, replica, version, chain, seq, .. }) =
        (Page::default(), record);
    page.push_line(format!("{time:.0}  {}{}", record.name, clause(" ", record.subject())));
    page.push_line(format!("  {}", record.headline()));
    if let Some(finding) = Finding::of(record) {
        page.section("Finding", [format!("{}. {}", finding.title(), finding.advice())]);
    }
    page.section("Who asked", record.attempt().into_iter().flat_map(caller));
    if let Event::Summary { by_source, by_instance, .. } = &record.event {
        let totals = [("From", counts(by_source)), ("As", counts(by_instance))];
        let totals = totals.into_iter().filter(|(_, all)| !all.is_empty());
        page.section("Who asked", totals.map(|(lead, all)| format!("{lead} {all}.")));
    }
    page.section("What the provider said", record.cloud().into_iter().flat_map(provider));
    page.section(
        "Checks",
        record.attempt().into_iter().flat_map(|attempt| checks(&attempt.checks)),
    );
    page.section("TPM", tpm(record, earlier));
    let certificates = record.all_certificates().map(|one| {
        format!(
            "{}: serial {}, until {:.0}, {}",
            one.usage, one.serial, one.expires_at, one.fingerprint
        )
    });
    page.section(
        "Credentials",
        certificates.chain(record.token_id().map(|id| format!("the bootstrap token {id}"))),
    );
    if let Event::Joined { findings, .. } = &record.event {
        page.section("Notes", findings.iter().cloned());
    }
    page.section("Fix", record.fix());
    let writer = format!("{id}, number {seq} of {chain}, by nodeproof {version} on {replica}");
    page.section(
        "Record",
        [writer].into_iter().chain(record.policy.map(|hash| format!("under the policy {hash}"))),
    );
    page.0.join("\n")
}

fn caller(attempt: &Attempt) -> Vec<String> {
    let claim = attempt
        .instance
        .as_ref()
        .map_or("made no claim".into(), |instance| format!("claimed to be {instance}"));
    let by = match &attempt.kops {
        Some(_) => ", through kOps's protocol".into(),
        None => clause(", with agent ", attempt.agent_version.as_ref()),
    };
    let proof = match (attempt.callback, attempt.proven, attempt.kops.as_deref()) {
        (Some(at), true, _) => format!("It proved that by answering at {at}."),
        (Some(at), false, _) => format!(
            "That is not proven: the callback went to {at}, and this caller did not answer there."
        ),
        (None, _, Some("source_address")) => {
            "Only its source address ties it to that machine.".into()
        }
        (None, _, Some("evidence_alone")) => "Only its evidence ties it to that machine.".into(),
        (None, ..) => "That is not proven: it did not get as far as the callback.".into(),
    };
    let evidence = attempt
        .evidence
        .iter()
        .map(|evidence| format!("Its evidence from the provider: {evidence}."));
    [format!("A caller at {} {claim}{by}.", attempt.source.ip())]
        .into_iter()
        .chain(evidence)
        .chain([proof])
        .collect()
}

fn provider(cloud: &Cloud) -> Vec<String> {
    if !cloud.is_known_to_provider() {
        return vec!["The provider did not find that machine.".into()];
    }
    let started = clause(", started at ", cloud.started.map(|at| format!("{at:.0}")));
    let place = clause(", at ", (!cloud.addresses.is_empty()).then(|| list(&cloud.addresses)));
    let facts = cloud.facts.iter().map(|(fact, value)| format!("{fact}: {value}"));
    [format!("The machine is {}{started}{place}.", cloud.state)].into_iter().chain(facts).collect()
}

fn checks(checks: &Checks) -> impl Iterator<Item = String> {
    let all = checks
        .passed
        .iter()
        .map(|check| ("passed", check))
        .chain(checks.failed.iter().map(|check| ("FAILED", check)));
    all.map(|(result, (check, micros))| {
        format!("{result}  {:8.1} ms  {}", *micros as f64 / 1000.0, check.meaning())
    })
}

fn tpm(record: &Record, earlier: Option<&Record>) -> Vec<String> {
    let Some(tpm) = record.tpm() else { return Vec::new() };
    let trust = clause(", trusted as: ", tpm.trust.map(|trust| trust.as_str()));
    let changed = earlier.and_then(|earlier| changed_pcrs(earlier, record));
    let own = [
        format!("Its endorsement key is {}{trust}.", tpm.endorsement_key),
        format!("Its event log is {}.", tpm.event_log),
    ];
    own.into_iter()
        .chain(changed.map(|pcrs| format!("Since its last join, these PCRs have changed: {pcrs}.")))
        .collect()
}

fn changed_pcrs(earlier: &Record, later: &Record) -> Option<String> {
    let (before, after): (&BTreeMap<_, _>, _) = (&earlier.tpm()?.pcrs, &later.tpm()?.pcrs);
    let changed = after.iter().filter(|(index, value)| before.get(index) != Some(value));
    Some(list(changed.map(|(index, _)| index))).filter(|pcrs| !pcrs.is_empty())
}

impl NodeHistory {
    /// Adds a record. Records must be added in time order.
    pub fn add(&mut self, record: Record) {
        let (finding, time) = (Finding::of(&record), record.time);
        // Routine records are skipped. Otherwise each join would appear twice, and consecutive
        // renewals could not be merged.
        let is_routine = match &record.event {
            Event::Admitted { replaces, .. } => replaces.is_none() && finding.is_none(),
            Event::Published { labels, .. } => labels.is_empty(),
            Event::Approved(_) => true,
            _ => false,
        };
        if is_routine {
            return;
        }
        let from = clause(", from ", record.source().map(|source| source.ip()));
        let boot = clause(
            "; changed PCRs: ",
            self.last_join.as_ref().and_then(|last| changed_pcrs(last, &record)),
        );
        let what = format!("{}{from}{boot}", record.headline());
        let likeness = record
            .reason()
            .map_or(what.clone(), |reason| format!("{} {reason}{from}", record.name));
        let mut episode = HistoryEntry {
            time,
            last_time: time,
            count: 1,
            id: record.id.clone(),
            event: record.name.clone(),
            what,
            finding,
            likeness,
        };
        if let Some(like) = self.episodes.pop_back_if(|last| last.likeness == episode.likeness) {
            (episode.time, episode.count) = (like.time, like.count + 1);
        }
        self.episodes.push_back(episode);
        if self.episodes.len() > MAX_EPISODES {
            self.forgotten += self.episodes.pop_front().map_or(0, |oldest| oldest.count);
        }

        let client = record
            .all_certificates()
            .filter(|one| ["client", "kubelet"].contains(&one.usage.as_str()));
        self.certified_until = self.certified_until.max(client.map(|one| one.expires_at).max());
        let is_revoked =
            matches!(self.ended_by.as_ref().and_then(Record::action), Some(Action::Revoke { .. }));
        match (&record.event, record.action()) {
            (Event::Joined { .. }, _) => {
                (self.last_join, self.last_refusal, self.ended_by) = (Some(record), None, None)
            }
            (Event::Refused { .. }, _) => self.last_refusal = Some(record),
            (_, Some(Action::Reinstate)) if is_revoked => self.ended_by = None,
            (_, Some(Action::Enroll(_) | Action::Reimage { .. } | Action::Reinstate)) => {}
            (Event::Operator { .. } | Event::Collected { .. }, _) if !is_revoked => {
                self.ended_by = Some(record)
            }
            _ => {}
        }
    }

    pub fn episodes(&self) -> &VecDeque<HistoryEntry> {
        &self.episodes
    }

    /// Describes the node's current status according to the log.
    pub fn current_status(&self, now: Timestamp) -> String {
        let joined = self.last_join.as_ref().map_or("This log has no join of it.".into(), |join| {
            format!(
                "It last {} at {:.0}{}.",
                join.headline(),
                join.time,
                clause(", as ", join.instance())
            )
        });
        let certified = self.certified_until.map(|until| {
            format!(
                "Its last client certificate {} at {until:.0}.",
                if until > now { "ends" } else { "ended" }
            )
        });
        let ended =
            self.ended_by.as_ref().map(|by| format!("At {:.0}: {}.", by.time, by.headline()));
        format!("{joined}{}{}", clause(" ", certified), clause(" ", ended))
    }

    /// Returns the fix for the last refusal, unless the node has joined since.
    pub fn fix(&self) -> Option<String> {
        let refusal = self.last_refusal.as_ref()?;
        let whose = if refusal.attempt()?.proven {
            "The machine"
        } else {
            "A caller that did not prove to be this machine"
        };
        Some(format!(
            "{whose} was last refused with {}. Fix: {}",
            refusal.reason()?,
            refusal.fix()?
        ))
    }

    pub fn render(&self, name: &str, now: Timestamp) -> String {
        let mut page = Page::default();
        page.push_line(name.into());
        page.push_line(format!("  {}", self.current_status(now)));
        let earlier = (self.forgotten > 0).then(|| {
            format!("({} earlier records: see `nodeproof audit query --node`)", self.forgotten)
        });
        let history_lines = self.episodes.iter().map(
            |HistoryEntry { time, last_time, count, id, what, finding, .. }| {
                let times = if *count > 1 {
                    format!("; {count} times until {last_time:.0}")
                } else {
                    String::new()
                };
                format!(
                    "{time:.0}  {id}  {}{what}{times}",
                    finding.map_or(String::new(), |finding| format!("[{}] ", finding.title()))
                )
            },
        );
        page.section("What happened", earlier.into_iter().chain(history_lines));
        page.section("Fix", self.fix());
        page.0.join("\n")
    }
}

impl Page {
    fn push_line(&mut self, line: String) {
        self.0.push(printable(&line));
    }

    /// Adds a section, unless `lines` is empty.
    fn section(&mut self, title: &str, lines: impl IntoIterator<Item = String>) {
        for (index, line) in lines.into_iter().enumerate() {
            if index == 0 {
                self.0.extend([String::new(), title.into()]);
            }
            self.push_line(format!("  {line}"));
        }
    }
}
