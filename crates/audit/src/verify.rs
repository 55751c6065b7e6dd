//! This module verifies a log. Given a head that was saved elsewhere, it also detects a chain that
//! was truncated, deleted, or rewritten with its own key.
//!
//! A signature covers the hash of the previous record, and therefore all earlier records. So only
//! the last signature in each file is checked. If that fails, the others are checked to find the
//! first forged record.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use jiff::Timestamp;
use nodeproof_protocol::Fingerprint;
use serde::{Deserialize, Serialize};

use crate::line::{Line, MAX_LINE_BYTES, is_torn};
use crate::segment::Lines;
use crate::{Damage, Error, Head, Progress, PublicKey, Segment, Sources};

/// More threads would only wait for the disk, and each one holds a file downloaded from an archive.
const MAX_THREADS: usize = 4;

/// The keys and heads, obtained from outside the log, against which the log is verified.
#[derive(Default)]
pub struct Trust {
    pub keys: Vec<PublicKey>,
    pub heads: Vec<Expected>,
    /// An archive must still have every record written since this time. This is `None` for a
    /// directory.
    pub kept_since: Option<Timestamp>,
}

#[derive(Debug, Clone)]
pub struct Expected {
    /// If the chain has a record with this number, its hash must match.
    pub head: Head,
    /// The chain must have at least this many records.
    pub reaches: u64,
}

#[derive(Debug, Serialize)]
pub struct ChainReport {
    /// This is the damaged file, or the last file if there is no damage.
    pub file: String,
    /// This is the number of the damaged line in `file`.
    pub line: u64,
    /// This is the number of the first record that is available.
    pub first: u64,
    /// This is the last valid record.
    pub head: Head,
    /// This counts the valid records of each event type.
    pub events: BTreeMap<String, u64>,
    /// This says what is wrong with the record after `head`.
    pub damage: Option<Damage>,
    /// This is true if the chain ends in an incomplete line, as after a crash or during a write.
    pub torn_tail: bool,
}

/// The valid records at the start of one file.
#[derive(Default)]
struct Run {
    first: Option<First>,
    last: Option<(u64, Fingerprint)>,
    lines: u64,
    events: BTreeMap<String, u64>,
    /// These are the numbers of the last record that retention removed, and of the last record that
    /// it removed without archiving.
    pruned: (u64, u64),
    damage: Option<Damage>,
    /// This is the first line that itself reports earlier damage, or that differs in another copy
    /// of the file. The hash chain is still valid at that line.
    recorded_damage: Option<(u64, Damage)>,
    is_torn: bool,
}

#[derive(Clone, Copy)]
struct First {
    seq: u64,
    prev: Fingerprint,
    prev_time: Option<Timestamp>,
}

#[derive(Deserialize)]
struct Opening {
    prev_time: Timestamp,
}

/// The events that affect the result of verification.
#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Note {
    Pruned { through: Head, is_archived: bool },
    HeadMismatch { head: Head },
    TornLine { by_a_crash: bool },
}

impl Sources {
    /// Returns a report for each chain that is present, and for each that `trust` says should be.
    pub fn verify(&self, trust: &Trust, progress: Progress) -> Result<Vec<ChainReport>, Error> {
        let mut chains = self.chains()?;
        for Expected { head, .. } in trust.heads.iter().filter(|expected| expected.reaches > 0) {
            chains.entry(head.chain.clone()).or_default();
        }
        let files: Vec<_> = chains
            .iter()
            .flat_map(|(chain, files)| files.iter().map(move |file| (chain, file)))
            .collect();
        let mut runs =
            in_parallel(&files, |(chain, file)| check_file(chain, file, trust, progress))?
                .into_iter();
        let report = |(chain, files): (&String, &Vec<Segment>)| {
            ChainReport::new(
                chain,
                files.iter().zip(runs.by_ref().take(files.len())).collect(),
                trust,
            )
        };
        Ok(chains.iter().map(report).collect())
    }
}

fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R, Error> + Sync,
) -> Result<Vec<R>, Error> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let results = indexes.map_while(|at| Some(work(items.get(at)?).map(|done| (at, done))));
        results.collect::<Result<Vec<_>, _>>()
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let shares: Result<Vec<_>, _> = std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        running
            .into_iter()
            .map(|thread| thread.join().expect("checking a file does not panic"))
            .collect()
    });
    let in_order: BTreeMap<_, _> = shares?.into_iter().flatten().collect();
    Ok(in_order.into_values().collect())
}

fn check_file(
    chain: &str,
    file: &Segment,
    trust: &Trust,
    progress: Progress,
) -> Result<Run, Error> {
    let keys: Vec<_> = trust.keys.iter().filter(|key| key.owns(chain)).collect();
    let heads: Vec<_> =
        trust.heads.iter().map(|kept| &kept.head).filter(|head| head.chain == chain).collect();
    let check_signature = |line: &Line| match keys.iter().any(|key| line.is_signed_by(key)) {
        true => Ok(()),
        false if keys.is_empty() => Err(Damage::UnknownKey),
        false => Err(Damage::Forged),
    };
    let (run, last) = Run::read(chain, file, &heads, |_| Ok(()))?;
    progress(file.info.size);
    let is_signed =
        run.lines == 0 || Line::parse(&last).and_then(|line| check_signature(&line)).is_ok();
    let mut run = if is_signed { run } else { Run::read(chain, file, &heads, check_signature)?.0 };
    for twin in file.other_copies.iter().filter(|_| run.damage.is_none()).collect::<Vec<_>>() {
        let differs = first_difference(file, twin)?
            .map(|line| (line, Damage::CopiesDiffer { copy: twin.place() }));
        run.recorded_damage = run.recorded_damage.or(differs);
    }
    Ok(run)
}

/// Returns the first line at which the other copy differs. A copy that is a prefix of `file` does
/// not differ: it was taken while the file was still being written.
fn first_difference(file: &Segment, twin: &Segment) -> Result<Option<u64>, Error> {
    let (mut ours, mut theirs, mut line) = (Lines::new(file.open()?), Lines::new(twin.open()?), 0);
    while theirs.advance().map_err(|cause| twin.error(cause))? {
        line += 1;
        if !(ours.advance().map_err(|cause| file.error(cause))?
            && ours.line().starts_with(theirs.line()))
        {
            return Ok(Some(line));
        }
    }
    Ok(None)
}

impl Run {
    /// Reads a file up to its first damage, and also returns the last valid line.
    fn read(
        chain: &str,
        file: &Segment,
        heads: &[&Head],
        check: impl Fn(&Line) -> Result<(), Damage>,
    ) -> Result<(Self, Vec<u8>), Error> {
        let (mut run, mut last, mut lines) =
            (Self::default(), Vec::new(), Lines::new(file.open()?));
        while lines.advance().map_err(|cause| file.error(cause))? {
            let bytes = lines.line();
            if !bytes.ends_with(b"\n") && bytes.len() < MAX_LINE_BYTES && is_torn(bytes) {
                run.is_torn = true;
                break;
            }
            let taken = Line::parse(bytes).and_then(|line| {
                run.check_follows(chain, &line)?;
                check(&line)?;
                if heads.iter().any(|kept| kept.seq == line.header.seq && kept.hash != line.hash) {
                    return Err(Damage::Rewritten);
                }
                run.take(&line, bytes);
                Ok(())
            });
            if let Err(damage) = taken {
                run.damage = Some(damage);
                break;
            }
            bytes.clone_into(&mut last);
        }
        Ok((run, last))
    }

    fn check_follows(&self, chain: &str, Line { header, prev, .. }: &Line) -> Result<(), Damage> {
        if header.chain != chain {
            return Err(Damage::OtherChain);
        }
        self.last.map_or(Ok(()), |last| follows(last, header.seq, *prev))
    }

    fn take(&mut self, Line { header, prev, hash, .. }: &Line, bytes: &[u8]) {
        self.first.get_or_insert_with(|| First {
            seq: header.seq,
            prev: *prev,
            prev_time: serde_json::from_slice(bytes).ok().map(|Opening { prev_time }| prev_time),
        });
        (self.last, self.lines) = (Some((header.seq, *hash)), self.lines + 1);
        match self.events.get_mut(header.event) {
            Some(count) => *count += 1,
            None => drop(self.events.insert(header.event.into(), 1)),
        }
        if !matches!(header.event, "pruned" | "head_mismatch" | "torn_line") {
            return;
        }
        let confessed = match serde_json::from_slice(bytes) {
            Ok(Note::Pruned { through, is_archived }) => {
                self.pruned = (through.seq, if is_archived { self.pruned.1 } else { through.seq });
                return;
            }
            Ok(Note::TornLine { by_a_crash: true }) => return,
            Ok(Note::TornLine { by_a_crash: false }) => Damage::WrittenOver,
            Ok(Note::HeadMismatch { head }) => Damage::Lost { head: head.seq },
            Err(_) => Damage::NotARecord,
        };
        self.recorded_damage.get_or_insert((self.lines, confessed));
    }
}

fn follows((last, hash): (u64, Fingerprint), seq: u64, prev: Fingerprint) -> Result<(), Damage> {
    if Some(seq) != last.checked_add(1) {
        return Err(Damage::OutOfOrder { found: seq });
    }
    if prev == hash { Ok(()) } else { Err(Damage::BrokenLink) }
}

impl ChainReport {
    fn new(chain: &str, runs: Vec<(&Segment, Run)>, trust: &Trust) -> Self {
        let mut report = Self {
            file: chain.into(),
            line: 1,
            first: 1,
            head: Head::start(chain),
            events: BTreeMap::new(),
            damage: None,
            torn_tail: false,
        };
        let start = runs.iter().find(|(file, _)| file.info.size > 0);
        // Retention removes only whole files, so it cannot explain records that are missing from
        // the start of file 1.
        let is_first_file = start.is_some_and(|(file, _)| file.number == 1);
        let start = start.and_then(|(file, run)| Some((file.place(), run.first?)));
        let mut missing_start = None;
        if let Some((place, first)) = start.filter(|(_, first)| first.seq > 1) {
            (report.first, report.head.seq, report.head.hash) =
                (first.seq, first.seq - 1, first.prev);
            let pruned =
                |run: &Run| if trust.kept_since.is_some() { run.pruned.1 } else { run.pruned.0 };
            let is_excused = runs.iter().any(|(_, run)| pruned(run) >= first.seq - 1)
                || first.prev_time.zip(trust.kept_since).is_some_and(|(time, since)| time < since);
            let damage = if is_excused {
                report.check_starts_in_time(trust).err()
            } else {
                Some(Damage::StartMissing { found: first.seq })
            };
            missing_start = damage.map(|damage| (place, 1, damage));
        }
        let recorded_damage = runs.iter().find_map(|(file, run)| {
            run.recorded_damage.clone().map(|(line, damage)| (file.place(), line, damage))
        });

        report.damage = report.follow(runs).and_then(|()| report.check_reaches(trust)).err();
        // Other damage is reported first, because it can hide the `pruned` record that would
        // explain the missing start.
        let comes_first = report.damage.is_none() || is_first_file && missing_start.is_some();
        if let Some((file, line, damage)) =
            missing_start.or(recorded_damage).filter(|_| comes_first)
        {
            (report.file, report.line, report.damage) = (file, line, Some(damage));
        }
        report
    }

    fn follow(&mut self, runs: Vec<(&Segment, Run)>) -> Result<(), Damage> {
        for (file, run) in runs {
            if self.torn_tail {
                self.torn_tail = false;
                return Err(Damage::CutInside);
            }
            (self.file, self.line) = (file.place(), 1);
            if let Some((first, last)) = run.first.zip(run.last) {
                follows((self.head.seq, self.head.hash), first.seq, first.prev)?;
                (self.head.seq, self.head.hash) = last;
            }
            (self.line, self.torn_tail) = (run.lines + 1, run.is_torn);
            run.events
                .into_iter()
                .for_each(|(event, count)| *self.events.entry(event).or_default() += count);
            run.damage.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// Checks that the remaining records still connect to the saved heads. Otherwise, someone with
    /// the key could claim that retention removed everything up to a saved head, and forge the
    /// rest.
    fn check_starts_in_time(&self, trust: &Trust) -> Result<(), Damage> {
        for Expected { head, reaches } in
            trust.heads.iter().filter(|kept| kept.head.chain == self.head.chain)
        {
            if head.seq == self.head.seq && head.hash != self.head.hash {
                return Err(Damage::Rewritten);
            } else if (1..self.head.seq).contains(&head.seq) && *reaches == head.seq {
                return Err(Damage::HeadRemoved { head: head.seq });
            }
        }
        Ok(())
    }

    fn check_reaches(&self, trust: &Trust) -> Result<(), Damage> {
        let own = trust.heads.iter().filter(|kept| kept.head.chain == self.head.chain);
        let beyond = own.map(|kept| kept.reaches).max().filter(|reaches| *reaches > self.head.seq);
        beyond.map_or(Ok(()), |head| Err(Damage::CutShort { head }))
    }
}
