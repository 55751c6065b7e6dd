//! The report is one HTML page. It holds only totals and the newest rows, so its size is bounded
//! however large the log is. The data is embedded as JSON, which the page's script inserts as text
//! and never as markup.

mod timeline;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use nodeproof_decision::Action;
use nodeproof_protocol::{Bytes, Fingerprint, printable};
use serde::Serialize;
use serde_json::json;

use self::timeline::Timeline;
use super::Finding;
use crate::{Event, Record, ascii};

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");

const MAX_RECENT: usize = 5000;
/// The limit applies to each kind of finding, so that a flood of one kind does not hide another.
const MAX_FINDINGS: usize = 1000;
const MAX_NODES: usize = 20_000;
const MAX_SOURCES: usize = 3;
/// A node is still shown for this long after its certificate expires.
const SHOW_EXPIRED_FOR: SignedDuration = SignedDuration::from_hours(7 * 24);

pub struct Report {
    now: Timestamp,
    records: u64,
    timeline: Timeline,
    reasons: BTreeMap<String, u64>,
    /// Findings are grouped by kind, and then by machine and reason.
    findings: BTreeMap<Finding, HashMap<(String, String), Found>>,
    finding_totals: BTreeMap<Finding, u64>,
    /// The key is the instance.
    nodes: HashMap<String, Node>,
    recent: VecDeque<Record>,
}

/// The result of `audit verify` for the log.
#[derive(Serialize)]
pub struct Integrity {
    /// This is `None` if the log was not verified.
    pub is_intact: Option<bool>,
    pub lines: Vec<String>,
}

#[derive(Serialize)]
struct Found {
    kind: Finding,
    node: String,
    count: u64,
    first: i64,
    last: i64,
    sources: Vec<IpAddr>,
    /// `id` and `what` describe the latest record of the group.
    id: String,
    what: String,
}

#[derive(Serialize)]
struct Node {
    node: String,
    instance: String,
    group: String,
    proof: &'static str,
    agent: String,
    renewed: i64,
    /// The client certificate was issued at this time. If the node joined with a bootstrap token,
    /// the certificate appears in a later record.
    issued: i64,
    expires: Option<i64>,
    is_revoked: bool,
    /// The state in continuous attestation, for a machine that has one.
    attestation: Option<&'static str>,
}

impl Report {
    /// Certificate expiry is evaluated as of `now`.
    pub fn new(now: Timestamp) -> Self {
        Self {
            now,
            records: 0,
            timeline: Timeline::default(),
            reasons: BTreeMap::new(),
            findings: BTreeMap::new(),
            finding_totals: BTreeMap::new(),
            nodes: HashMap::new(),
            recent: VecDeque::new(),
        }
    }

    /// Adds a record. Records must be added in time order.
    pub fn add(&mut self, record: Record) {
        self.records += 1;
        let mut refusals = 0u64;
        for (reason, count) in record
            .reasons()
            .into_iter()
            .filter(|(reason, _)| !["abandoned", "rebooted"].contains(reason))
        {
            let total = self.reasons.entry(printable(reason)).or_default();
            (*total, refusals) = (total.saturating_add(count), refusals.saturating_add(count));
        }
        let counts = match record.event {
            Event::Joined { first_join, .. } => [first_join.into(), (!first_join).into(), 0],
            _ => [0, 0, refusals],
        };
        self.timeline.add(record.time, counts);
        if let Some(finding) = Finding::of(&record) {
            self.add_finding(finding, &record);
        }
        self.follow_node(&record);
        if self.recent.len() == MAX_RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back(record);
    }

    fn add_finding(&mut self, kind: Finding, record: &Record) {
        *self.finding_totals.entry(kind).or_default() += 1;
        let (alike, time) = (self.findings.entry(kind).or_default(), record.time.as_second());
        let node = printable(record.subject().or(record.user()).unwrap_or_default());
        let new = || Found {
            kind,
            node: node.clone(),
            count: 0,
            first: time,
            last: time,
            sources: Vec::new(),
            id: String::new(),
            what: String::new(),
        };
        let found = alike
            .entry((node.clone(), record.reason().unwrap_or_default().into()))
            .or_insert_with(new);
        (found.count, found.last) = (found.count + 1, time);
        (found.id, found.what) = (printable(&record.id), printable(&record.headline()));
        let sources = match &record.event {
            Event::Summary { by_source, .. } => by_source.keys().copied().collect(),
            _ => Vec::from_iter(record.source().map(|source| source.ip())),
        };
        for source in &sources {
            if found.sources.len() < MAX_SOURCES && !found.sources.contains(source) {
                found.sources.push(*source);
            }
        }
        if alike.len() > 2 * MAX_FINDINGS {
            let mut all: Vec<_> = alike.drain().collect();
            all.sort_by_key(|(_, found)| Reverse(found.last));
            alike.extend(all.into_iter().take(MAX_FINDINGS));
        }
    }

    fn follow_node(&mut self, record: &Record) {
        let Some(instance) = record.instance() else { return };
        let client = record
            .all_certificates()
            .find(|one| ["client", "kubelet"].contains(&one.usage.as_str()));
        let (time, expires) =
            (record.time.as_second(), client.map(|one| one.expires_at.as_second()));
        let text = |field: Option<&str>| printable(field.unwrap_or_default());
        match (&record.event, record.action(), self.nodes.get_mut(instance)) {
            (Event::Joined { .. }, ..)
                if expires
                    .is_some_and(|at| at < self.now.as_second() - SHOW_EXPIRED_FOR.as_secs()) =>
            {
                drop(self.nodes.remove(instance))
            }
            (Event::Joined { attempt, .. }, _, before) => {
                let attestation = before.as_ref().and_then(|before| before.attestation);
                let (issued, expires) = match (expires, before) {
                    (None, Some(before)) => (before.issued, before.expires),
                    _ => (time, expires),
                };
                let node = Node {
                    node: text(record.node()),
                    instance: printable(instance),
                    group: text(record.group()),
                    proof: attempt.attestation(),
                    agent: match attempt.kops {
                        Some(_) => "kOps nodeup".into(),
                        None => {
                            text(attempt.agent_version.as_ref().map(|version| version.as_str()))
                        }
                    },
                    renewed: time,
                    issued,
                    expires,
                    is_revoked: false,
                    attestation,
                };
                self.nodes.insert(instance.into(), node);
            }
            (Event::Issued { .. }, _, Some(node)) if expires.is_some() => {
                (node.issued, node.expires) = (time, expires)
            }
            (_, Some(Action::Revoke { .. }), Some(node)) => node.is_revoked = true,
            (Event::AttestationChanged(change), _, Some(node)) => {
                node.attestation = change.health.as_ref().map(|health| health.state.as_str())
            }
            (_, Some(Action::Reinstate), Some(node)) => node.is_revoked = false,
            (_, Some(Action::Forget { .. } | Action::Remove), _)
            | (Event::Collected { .. }, ..) => drop(self.nodes.remove(instance)),
            _ => {}
        }
        if let Some(previous) = record.replaces() {
            self.nodes.remove(previous);
        }
    }

    pub fn records(&self) -> u64 {
        self.records
    }

    pub fn finding_totals(&self) -> &BTreeMap<Finding, u64> {
        &self.finding_totals
    }

    pub fn to_html(&self, title: &str, integrity: &Integrity) -> String {
        let now = self.now.as_second();
        let mut nodes: Vec<_> = self
            .nodes
            .values()
            .filter(|node| node.expires.unwrap_or(node.renewed) >= now - SHOW_EXPIRED_FOR.as_secs())
            .collect();
        nodes.sort_by_key(|node| (node.expires, &node.instance));
        let (mut coverage, mut agents) =
            (BTreeMap::<_, BTreeMap<_, u64>>::new(), BTreeMap::<_, u64>::new());
        for node in
            nodes.iter().filter(|node| !node.is_revoked && node.expires.is_none_or(|at| at > now))
        {
            *coverage.entry(&node.group).or_default().entry(node.proof).or_default() += 1;
            *agents.entry(&node.agent).or_default() += 1;
        }
        let mut findings: Vec<_> = self.findings.values().flat_map(HashMap::values).collect();
        findings.sort_by_key(|found| (found.kind, Reverse(found.last), &found.id));
        let kinds = self.finding_totals.iter().map(|(kind, total)| {
            json!({ "kind": kind, "title": kind.title(), "advice": kind.advice(), "is_grave": kind.is_grave(), "total": total })
        });
        let recent = self.recent.iter().rev().map(|record| {
            let source = record.source().map(|source| source.ip().to_string()).unwrap_or_default();
            let [id, event, node, what] = [&record.id, &record.name, record.subject().unwrap_or_default(), &record.headline()].map(printable);
            json!({ "time": record.time.as_second(), "id": id, "event": event, "node": node, "source": source, "what": what })
        });
        let data = json!({
            "title": printable(title),
            "now": now,
            "records": self.records,
            "integrity": integrity,
            "timeline": self.timeline,
            "reasons": self.reasons,
            "kinds": kinds.collect::<Vec<_>>(),
            "findings": findings,
            "coverage": coverage,
            "agents": agents,
            "node_count": nodes.len(),
            "nodes": nodes[..nodes.len().min(MAX_NODES)],
            "recent": recent.collect::<Vec<_>>(),
        });
        let hash =
            |text: &str| String::from(Bytes(Fingerprint::of(text.as_bytes()).as_bytes().into()));
        PAGE.replace("{style_hash}", &hash(STYLE))
            .replace("{script_hash}", &hash(SCRIPT))
            .replace("{style}", STYLE)
            .replace("{script}", SCRIPT)
            // The data goes in last, so that nothing in it is mistaken for a placeholder. Escaping
            // `<` keeps it from closing its script element.
            .replace("{data}", &ascii(&data.to_string()).replace('<', "\\u003c"))
    }
}
