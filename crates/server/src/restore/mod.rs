//! Brings a ledger up to date from the audit log, which has every admin action and every join.
//!
//! [`Recovery`] does so automatically for a ledger that was rolled back to an earlier state.
//! `ledger restore` does so for a ledger that is lost or damaged. Both act only on audit records
//! that their chain's key has signed.

mod entries;
mod recovery;

use std::collections::BTreeMap;

use jiff::Timestamp;
use nodeproof_audit::{Gap, Progress, SignedChain};
use nodeproof_decision::Policy;
use nodeproof_decision::history::{self, Entry};
use nodeproof_system::{Clock, Error};

pub use self::recovery::{OwnLog, Recovery};
use nodeproof_config::Config;
use nodeproof_ledger::Ledger;
use nodeproof_ledger::write::{self, Records};

/// A write is tried this often. Each retry has to write only the records that changed during the
/// previous try.
const TRIES: usize = 10;

/// Holds the ledger changes that were read from one or more audit chains.
#[derive(Clone)]
pub struct History {
    policy: Policy,
    has_cluster: bool,
    clock: Clock,
    /// The entries are sorted by date, and then by the order in which they were read.
    entries: BTreeMap<(Timestamp, usize), Entry>,
    /// Each text describes audit records that were missing or damaged.
    pub gaps: Vec<String>,
}

/// Marks the part of an audit chain whose changes a ledger has already.
#[derive(Clone, Copy, Default)]
pub struct Applied {
    pub seq: u64,
    pub until: Option<Timestamp>,
}

impl History {
    pub fn new(config: &Config, clock: Clock) -> Self {
        let (policy, has_cluster) = (config.policy.clone(), config.kubernetes.is_some());
        Self { policy, has_cluster, clock, entries: BTreeMap::new(), gaps: Vec::new() }
    }

    /// Adds a chain's changes that come after `skipped`. A gap is reported only if it comes after
    /// `applied`.
    pub fn read(
        &mut self,
        chain: &SignedChain,
        skipped: Applied,
        applied: Applied,
        progress: Progress,
    ) -> Result<(), Error> {
        let (mut latest, now) = (Timestamp::MIN, self.clock.now());
        let gaps = chain.read(skipped.seq, entries::EVENTS, progress, |record| {
            // Whatever the clock did, a chain's records stay in their order.
            let ahead = if record.time > now + entries::CLOCK_SKEW { latest } else { record.time };
            let is_out_of_order = ahead != record.time || record.time < latest;
            latest = latest.max(ahead);
            let date = is_out_of_order.then_some(latest);
            let entry = entries::of(&record, date, &self.policy, self.has_cluster);
            if let Some(entry) = entry.filter(|_| Some(latest) > skipped.until) {
                self.entries.insert((entry.at, self.entries.len()), entry);
            }
        })?;
        let counts = |gap: &Gap| gap.last > applied.seq && Some(gap.before) > applied.until;
        if let Some(Gap { first, last, .. }) = gaps.into_iter().find(counts) {
            let name = chain.name;
            self.gaps.push(format!("records {first} to {last} of {name} are missing or damaged"));
        }
        Ok(())
    }

    /// Takes the later copy of each record, and returns the records with this history applied.
    pub fn applied_to(&self, copies: [&Records; 2]) -> Records {
        let mut records = history::Records::default();
        for (instance, record) in copies.into_iter().flatten() {
            records.merge(instance.clone(), record.clone());
        }
        self.entries.values().for_each(|entry| records.apply(entry));
        records.into_map()
    }

    /// Returns how many of the ledger's records lack one of these changes.
    pub async fn pending_in(&self, ledger: &dyn Ledger) -> Result<usize, Error> {
        let before = Records::from_iter(ledger.records().await?);
        let after = self.applied_to([&before, &Records::new()]);
        let differs = |(instance, record): &(_, &_)| {
            !before.get(*instance).cloned().unwrap_or_default().has_same_effect_as(record)
        };
        Ok(after.iter().filter(differs).count())
    }

    /// Writes what the ledger lacks, and returns how many records the last try changed.
    pub async fn write(&self, ledger: &dyn Ledger, backup: &Records) -> Result<usize, Error> {
        for _ in 0..TRIES {
            let before = Records::from_iter(ledger.records().await?);
            match write::all(ledger, &before, &self.applied_to([&before, backup])).await {
                Err(nodeproof_ledger::Error::Conflict) => {}
                result => return Ok(result?),
            }
        }
        Err(nodeproof_ledger::Error::Conflict.into())
    }
}
