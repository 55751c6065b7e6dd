//! `audit verify`: gathers the keys and the heads that were kept elsewhere, and checks each copy of
//! the log against them.

use std::sync::Arc;

use jiff::Timestamp;
use nodeproof_audit::{ChainReport, Checkpoint, Expected, Head, Sources, Store, Trust};
use nodeproof_protocol::printable;
use serde_json::json;
use tokio::task::block_in_place;

use super::keys::Known;
use super::{Log, progress};
use crate::Error;
use crate::commands::Report;

/// A checkpoint, and the copy of the log that it was found with. Those of the ledger have none.
type Kept = (Checkpoint, Option<usize>);

struct Checked {
    chains: Vec<ChainReport>,
    kept: Vec<Kept>,
    /// With the checkpoints themselves.
    problems: Vec<String>,
}

pub async fn run(log: &Log, heads: &[Head], complete: bool) -> Result<Report, Error> {
    // Before the files are listed, which can then only be further on.
    let known = match &log.config {
        Some(config) => Known::of(config).await?,
        None if log.keys.is_empty() => {
            return Err(Error::Usage(
                "give --key: the verifier's audit.pub, or what `nodeproof audit keys` prints"
                    .into(),
            ));
        }
        None => Known::default(),
    };
    let Checked { chains, kept, mut problems } =
        block_in_place(|| check(log, &known, heads, complete))?;
    let is_retired = |chain: &ChainReport| {
        known.checkpoints.iter().any(|one| one.is_retired && one.head.chain == chain.head.chain)
    };
    if chains.iter().any(|chain| chain.damage.is_some() && !is_retired(chain)) {
        problems.insert(0, "the audit log is damaged. Keep a copy of it as it is; docs/audit-keeping.md says how to go on".into());
    } else if chains.iter().all(|chain| chain.head.seq == 0) && problems.is_empty() {
        let cause = if log.is_the_config_s {
            "If the verifier has run, its log was removed"
        } else {
            "Give --log the folder that has the .jsonl files"
        };
        problems.push(format!("there is no record. {cause}"));
    }
    let unread = known
        .failure
        .as_ref()
        .map(|cause| Error::Temporary(format!("the ledger's heads were not checked: {cause}")));
    let verdict = problems
        .first()
        .map(|problem| Error::Failed(printable(problem)))
        .or(unread)
        .map_or(Ok(()), Err);

    let reach = |head: &Head| {
        chains
            .iter()
            .filter(|chain| chain.head.chain == head.chain)
            .map(|chain| chain.head.seq)
            .max()
    };
    let is_damaged = |head: &Head| {
        chains.iter().any(|chain| chain.head.chain == head.chain && chain.damage.is_some())
    };
    let mut elsewhere: Vec<_> = kept
        .iter()
        .map(|(one, _)| one)
        .filter(|one| {
            !one.is_retired && reach(&one.head) < Some(one.head.seq) && !is_damaged(&one.head)
        })
        .collect();
    elsewhere.sort_by_key(|one| (&one.head.chain, std::cmp::Reverse(one.head.seq)));
    elsewhere.dedup_by_key(|one| &one.head.chain);
    let notes = elsewhere.iter().map(|Checkpoint { head, replica, .. }| {
        let from = reach(head).unwrap_or(0) + 1;
        format!(
            "{}: records {from} to {} are not at hand; {replica} wrote them",
            head.chain, head.seq
        )
    });
    let retired = chains
        .iter()
        .filter(|chain| is_retired(chain))
        .map(|chain| format!("{} is retired: its damage fails nothing", chain.head.chain));
    let lines = chains
        .iter()
        .flat_map(describe)
        .chain(notes)
        .chain(retired)
        .chain(problems.iter().skip(1).cloned());
    let lines: Vec<_> = lines.map(|line| printable(&line)).collect();
    let json = json!({ "ok": verdict.is_ok(), "chains": chains, "elsewhere": elsewhere, "problems": problems });
    Ok(Report { text: lines.join("\n"), json, verdict })
}

/// The folders are one copy, and each archive is another.
fn check(log: &Log, known: &Known, heads: &[Head], complete: bool) -> Result<Checked, Error> {
    let archives =
        log.archives.iter().map(|archive| Sources(vec![archive.clone() as Arc<dyn Store>]));
    let copies: Vec<_> = [log.folders.clone()].into_iter().chain(archives).collect();
    let (mut kept, mut problems) = (Vec::<Kept>::new(), Vec::new());
    kept.extend(known.checkpoints.iter().map(|one| (one.clone(), None)));
    for (index, copy) in copies.iter().enumerate() {
        for (place, found) in copy.checkpoints()? {
            problems.extend(found.is_none().then(|| format!("{place} is not a checkpoint")));
            kept.extend(found.map(|one| (one, Some(index))));
        }
    }
    for (forged, _) in kept.extract_if(.., |(one, _)| !one.is_genuine()) {
        problems.push(format!("the checkpoint of {} was forged", forged.head.chain));
    }
    for archive in &log.archives {
        let hidden = archive.hidden_files()?.into_iter();
        problems.extend(hidden.map(|place| {
            format!("{place} was written over or deleted; the bucket has its earlier version")
        }));
        archive.forget_listing();
    }
    problems.extend(
        log.sources()
            .strays()?
            .iter()
            .map(|place| format!("{place} was not checked; unpack it, or give it its name back")),
    );

    let present = copies.iter().map(Sources::chains).collect::<Result<Vec<_>, _>>()?;
    let first_with = |head: &Head| {
        present.iter().position(|chains| chains.contains_key(&head.chain)).unwrap_or(0)
    };
    let (bar, mut reports) = (progress("verifying", &copies)?, Vec::new());
    for (index, copy) in copies.iter().enumerate() {
        let archive = index.checked_sub(1).map(|at| &log.archives[at].settings);
        let own_archive = log.config.as_ref().and_then(|config| config.audit.archive.as_ref());
        let is_own_archive =
            archive.zip(own_archive).is_some_and(|(this, own)| this.path == own.path);
        let whole = |head: &Head, is_due: bool| if is_due { head.seq } else { 0 };
        // Retention may have removed an old head's records from the folder.
        let archived_in = |head: &Head| {
            kept.iter()
                .find(|(one, at)| {
                    at.is_some() && one.head.chain == head.chain && one.archived >= head.seq
                })?
                .1
        };
        let typed = heads.iter().map(|head| Expected {
            head: head.clone(),
            reaches: whole(head, archived_in(head).unwrap_or(first_with(head)) == index),
        });
        let kept_since = archive.map(|archive| Timestamp::now() - archive.keep_for);
        let in_force = kept.iter().filter(|(one, found_in)| {
            !(one.is_retired && found_in.is_none())
                && kept_since.is_none_or(|since| one.time >= since)
        });
        let from_checkpoints = in_force.map(|(one @ Checkpoint { head, .. }, found_in)| {
            let is_written_here = log.is_the_config_s
                && found_in.is_none()
                && (known.is_written_here(one) || present[0].contains_key(&head.chain));
            let is_due =
                if is_written_here { index == 0 } else { complete && first_with(head) == index };
            let archived =
                if is_own_archive || *found_in == Some(index) { one.archived } else { 0 };
            Expected { head: head.clone(), reaches: whole(head, is_due).max(archived) }
        });
        let trust = Trust {
            keys: if log.keys.is_empty() { known.keys() } else { log.keys.clone() },
            heads: typed.chain(from_checkpoints).collect(),
            kept_since,
        };
        reports.extend(copy.verify(&trust, &|bytes| bar.inc(bytes))?);
    }
    Ok(Checked { chains: reports, kept, problems })
}

fn describe(
    ChainReport { file, line, first, head, events, damage, torn_tail }: &ChainReport,
) -> Vec<String> {
    let mut lines = match damage {
        Some(damage) => vec![format!("{file}: line {line} {damage}")],
        None => {
            let counts: Vec<_> = events.iter().map(|(event, n)| format!("{n} {event}")).collect();
            let start = if *first > 1 { format!(" from record {first}") } else { String::new() };
            vec![
                format!("{file}: intact and signed{start} ({})", counts.join(", ")),
                format!("  head {head}"),
            ]
        }
    };
    if *torn_tail {
        lines.push("  it ends in part of a line, as after a crash or during a write".into());
    }
    lines
}
