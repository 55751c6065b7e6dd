//! `audit replay` reports the past joins whose outcome a policy would change.

use std::collections::BTreeMap;

use jiff::Timestamp;
use nodeproof_audit::query::Filter;
use nodeproof_audit::query::replay::{Replay, Replayed, Verdict};
use nodeproof_config::Config;
use nodeproof_protocol::printable;
use nodeproof_system::Error;
use serde::Serialize;
use serde_json::json;

use super::Log;
use crate::commands::Report;

const MAX_CHANGES_SHOWN: usize = 10_000;

/// The joins of one machine whose outcome would change in the same way.
#[derive(Serialize)]
struct Change {
    node: String,
    count: u64,
    /// This field and those below describe the latest of the joins.
    id: String,
    time: Timestamp,
    #[serde(flatten)]
    verdicts: Replayed,
}

pub fn run(log: &Log, proposed: Option<&Config>, mut filter: Filter) -> Result<Report, Error> {
    let (sources, terms) = (log.sources(), proposed.map(Config::terms));
    let (mut replay, mut changes) = (Replay::new(&sources, terms), BTreeMap::new());
    let (mut replayed, mut changed, mut undecided, mut others) = (0u64, 0u64, 0u64, 0u64);
    if filter.events.is_empty() {
        filter.events = Replay::EVENTS.iter().map(ToString::to_string).collect();
    }
    log.each(&filter, |record, _| {
        let is_a_join = Replay::EVENTS.contains(&record.name.as_str());
        let Some(verdicts) = is_a_join.then(|| replay.judge(&record)).transpose()?.flatten() else {
            others += u64::from(is_a_join);
            return Ok(());
        };
        replayed += 1;
        if !verdicts.differs() {
            return Ok(());
        }
        *if matches!(verdicts.would_be, Verdict::Undecided { .. }) {
            &mut undecided
        } else {
            &mut changed
        } += 1;
        let node = record.subject().unwrap_or_default().to_owned();
        let key = (node.clone(), kind(&verdicts.was), kind(&verdicts.would_be));
        if changes.len() < MAX_CHANGES_SHOWN || changes.contains_key(&key) {
            let count = 1 + changes.get(&key).map_or(0, |earlier: &Change| earlier.count);
            changes.insert(key, Change { node, count, id: record.id, time: record.time, verdicts });
        }
        Ok(())
    })?;

    let describe = |Change { node, count, id, time, verdicts }: &Change| {
        [
            format!(
                "{node}: {count} of its joins or quotes, the last at {time:.0} (audit ID {id})"
            ),
            format!("  was:      {}", verdicts.was),
            format!("  would be: {}", verdicts.would_be),
        ]
    };
    let policy = proposed
        .and_then(|config| config.files.first())
        .map_or("the policy in force at the time".into(), |path| path.display().to_string());
    let total = format!(
        "Joins replayed under {policy}: {replayed}. Would change: {changed}. Not known: {undecided}. \
         Refusals by checks that are not run again: {others}."
    );
    let lines: Vec<_> =
        changes.values().flat_map(describe).chain([total]).map(|line| printable(&line)).collect();
    let verdict = match changed + undecided {
        0 => Ok(()),
        count => Err(Error::Failed(format!(
            "joins that would not, or might not, end as they did: {count}"
        ))),
    };
    let changes: Vec<_> = changes.into_values().collect();
    let json = json!({ "replayed": replayed, "changed": changed, "undecided": undecided, "not_replayed": others, "changes": changes });
    Ok(Report { text: lines.join("\n"), json, verdict })
}

/// Returns a key for grouping verdicts. It omits a refusal's detail, which differs from join to
/// join.
fn kind(verdict: &Verdict) -> String {
    match verdict {
        Verdict::Refused { reason, .. } => reason.clone(),
        Verdict::Bad { .. } => "bad".into(),
        other => other.to_string(),
    }
}
