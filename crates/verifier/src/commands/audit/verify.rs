//! `audit verify` gathers the keys and the heads that were saved outside the log, and checks each
//! copy of the log against them.

use jiff::Timestamp;
use nodeproof_audit::{ChainReport, Checkpoint, Expected, Head, Trust};
use nodeproof_protocol::printable;
use nodeproof_system::Error;
use serde_json::json;
use tokio::task::block_in_place;

use super::heads::{Heads, Place, SavedCheckpoint};
use super::keys::KeysAndHeads;
use super::{Log, progress};
use crate::commands::Report;

struct Checked {
    chains: Vec<ChainReport>,
    kept: Vec<SavedCheckpoint>,
    /// These are the problems outside the chains' records, such as a forged checkpoint or an
    /// overwritten archive file.
    problems: Vec<String>,
}

pub async fn run(log: &Log, heads: &[Head], complete: bool) -> Result<Report, Error> {
    // The heads are read before the files are listed, so that an intact log is never behind them.
    let known = match &log.config {
        Some(config) => KeysAndHeads::of(config).await?,
        None if log.keys.is_empty() => {
            return Err(Error::Usage(
                "give --key: the verifier's audit.pub, or what `nodeproof audit keys` prints"
                    .into(),
            ));
        }
        None => KeysAndHeads::default(),
    };
    let Checked { chains, kept, mut problems } =
        block_in_place(|| check(log, &known, heads, complete))?;
    let is_retired = |chain: &ChainReport| {
        known.checkpoints.iter().any(|one| one.is_retired && one.head.chain == chain.head.chain)
    };
    if chains.iter().any(|chain| chain.damage.is_some() && !is_retired(chain)) {
        problems.insert(0, "the audit log is damaged. Keep a copy of it as it is; docs/audit-keeping.md says how to go on".into());
    } else if chains.iter().all(|chain| chain.head.seq == 0) && problems.is_empty() {
        let cause = if log.is_from_config {
            "If the verifier has run, its log was removed"
        } else {
            "Give --log the directory that has the .jsonl files"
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
        .map(|kept| &kept.checkpoint)
        .filter(|one| {
            !one.is_retired && reach(&one.head) < Some(one.head.seq) && !is_damaged(&one.head)
        })
        .collect();
    elsewhere.sort_by_key(|one| (&one.head.chain, std::cmp::Reverse(one.head.seq)));
    elsewhere.dedup_by_key(|one| &one.head.chain);
    let notes = elsewhere.iter().map(|Checkpoint { head, replica, .. }| {
        let from = reach(head).unwrap_or(0) + 1;
        format!(
            "{}: records {from} to {} are not available here; {replica} wrote them",
            head.chain, head.seq
        )
    });
    let retired = chains.iter().filter(|chain| is_retired(chain)).map(|chain| {
        format!("{} is retired: damage to it does not fail verification", chain.head.chain)
    });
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

fn check(
    log: &Log,
    known: &KeysAndHeads,
    typed: &[Head],
    complete: bool,
) -> Result<Checked, Error> {
    let (places, copies): (Vec<_>, Vec<_>) = Place::copies_of(log).unzip();
    let in_ledger =
        |one: &Checkpoint| SavedCheckpoint { checkpoint: one.clone(), place: Place::Ledger };
    let (mut kept, mut problems) =
        (Vec::from_iter(known.checkpoints.iter().map(in_ledger)), vec![]);
    for (&place, copy) in places.iter().zip(&copies) {
        for (file, found) in copy.checkpoints()? {
            problems.extend(found.is_none().then(|| format!("{file} is not a checkpoint")));
            kept.extend(found.map(|checkpoint| SavedCheckpoint { checkpoint, place }));
        }
    }
    for forged in kept.extract_if(.., |kept| !kept.checkpoint.is_genuine()) {
        problems.push(format!("the checkpoint of {} was forged", forged.checkpoint.head.chain));
    }
    for archive in &log.archives {
        problems.extend(archive.hidden_files()?.into_iter().map(|file| {
            format!("{file} was written over or deleted; the bucket has its earlier version")
        }));
        archive.forget_listing();
    }
    for file in log.sources().unreadable_files()? {
        problems.push(format!("{file} was not checked; unpack it, or restore its original name"));
    }

    let mut present = Vec::new();
    for (&place, copy) in places.iter().zip(&copies) {
        present.extend(copy.chains()?.into_keys().map(|chain| (chain, place)));
    }
    let heads = Heads { log, known, typed, kept: &kept, present, complete };
    let keys = if log.keys.is_empty() { known.keys() } else { log.keys.clone() };
    let (bar, mut chains) = (progress("verifying", &copies)?, Vec::new());
    for (&place, copy) in places.iter().zip(&copies) {
        let kept_since = place.kept_since(log);
        let trust =
            Trust { keys: keys.clone(), heads: heads.expected_in(place, kept_since), kept_since };
        chains.extend(copy.verify(&trust, &|bytes| bar.inc(bytes))?);
    }
    // A copy of another replica's chain may lack its oldest records and its newest, and nothing else.
    let heads = kept
        .iter()
        .map(|kept| Expected { head: kept.checkpoint.head.clone(), reaches: 0 })
        .collect();
    let copies =
        log.replicas.verify(&Trust { keys, heads, kept_since: Some(Timestamp::now()) }, &|_| {})?;
    let own = Vec::from_iter(chains.iter().map(|chain| chain.head.chain.clone()));
    chains.extend(
        copies.into_iter().filter(|copy| copy.damage.is_some() || !own.contains(&copy.head.chain)),
    );
    Ok(Checked { chains, kept, problems })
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
