//! This module decides which refusals get their own audit record. The rest are counted in one
//! summary record per period.
//!
//! Each budget is a token bucket that allows a burst and refills slowly, so a long flood writes
//! little. The budgets are separate, so that a flood of one kind cannot hide refusals of a more
//! important kind. A caller is proven once it has answered the callback. The first row that applies
//! decides:
//!
//! | Refusal | Budget |
//! |---|---|
//! | The hour's first for a machine and reason, if proven or from the machine's address | None |
//! | The hour's first for a known machine and reason, from elsewhere | `known`, while it lasts |
//! | Any other refusal of a proven caller | That machine's |
//! | Any other refusal | Its source's, and `all` |

use std::collections::{BTreeMap, HashSet};
use std::hash::Hash;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use nodeproof_audit::{Attempt, Event};
use nodeproof_protocol::AuditId;
use nodeproof_ratelimit::{KeyedRateLimiter, RateLimiter, Source};

pub const PERIOD: Duration = Duration::from_secs(60);
const PERIODS_AN_HOUR: u32 = 60;

/// A waiting agent retries about 10 times in its first minute, so this burst covers a dozen agents
/// behind one NAT.
const PER_CALLER: Budget = Budget { burst: 120, per_period: 2 };
const FOR_ALL: Budget = Budget { burst: 2000, per_period: 10 };
/// This burst is twice the size of the largest cluster, in case all nodes connect through one load
/// balancer.
const FOR_KNOWN_MACHINES: Budget = Budget { burst: 10_000, per_period: 30 };
/// A summary names at most this many sources and this many machines.
const MAX_SUMMARY_KEYS: usize = 100;

struct Budget {
    burst: u32,
    per_period: u32,
}

impl Budget {
    fn shared(&self) -> RateLimiter {
        RateLimiter::new(PERIOD / self.per_period, self.burst)
    }

    fn for_each<K: Hash + Eq>(&self) -> KeyedRateLimiter<K> {
        KeyedRateLimiter::new(PERIOD / self.per_period, self.burst)
    }
}

pub struct RefusalSampler {
    /// While the disk is low, only proven callers get their own records.
    pub is_disk_low: bool,
    all: RateLimiter,
    known: RateLimiter,
    sources: KeyedRateLimiter<Source>,
    machines: KeyedRateLimiter<String>,
    /// This holds the refusals recorded this hour: the machine, the reason, and whether the request
    /// came from the machine itself.
    seen: HashSet<(String, &'static str, bool)>,
    periods: u32,
    tally: RefusalCounts,
}

/// The counts of the refusals that got no record of their own in one period.
pub struct RefusalCounts {
    /// The ID is chosen in advance, so that a caller can be given the ID of the summary that will
    /// count it.
    pub id: AuditId,
    since: Timestamp,
    by_reason: BTreeMap<&'static str, u64>,
    by_source: BTreeMap<IpAddr, u64>,
    by_instance: BTreeMap<String, u64>,
}

impl RefusalSampler {
    pub fn new(now: Timestamp) -> Self {
        Self {
            is_disk_low: false,
            all: FOR_ALL.shared(),
            known: FOR_KNOWN_MACHINES.shared(),
            sources: PER_CALLER.for_each(),
            machines: PER_CALLER.for_each(),
            seen: HashSet::new(),
            periods: 0,
            tally: RefusalCounts::new(now),
        }
    }

    /// Returns `None` if the refusal gets its own record. Otherwise, counts it and returns the
    /// summary's ID.
    pub fn charge(&mut self, attempt: &Attempt, reason: &'static str) -> Option<AuditId> {
        (!self.take_budget(attempt, reason)).then(|| self.count(attempt, reason))
    }

    /// Counts a refusal in the summary. This is also used when the refusal's own record could not
    /// be written.
    pub fn count(&mut self, attempt: &Attempt, reason: &'static str) -> AuditId {
        let RefusalCounts { id, by_reason, by_source, by_instance, .. } = &mut self.tally;
        add(by_reason, reason, 1);
        add(by_source, attempt.source.ip(), 1);
        if let Some(instance) = known_machine(attempt) {
            add(by_instance, instance.clone(), 1);
        }
        id.clone()
    }

    /// Returns the counts of the period that has ended.
    pub fn end_period(&mut self, now: Timestamp) -> RefusalCounts {
        self.periods = (self.periods + 1) % PERIODS_AN_HOUR;
        if self.periods == 0 {
            self.seen = HashSet::new();
        }
        std::mem::replace(&mut self.tally, RefusalCounts::new(now))
    }

    /// Adds the counts of a summary that could not be written to the current period.
    pub fn carry_over(
        &mut self,
        RefusalCounts { since, by_reason, by_source, by_instance, .. }: RefusalCounts,
    ) {
        self.tally.since = since;
        by_reason.into_iter().for_each(|(key, count)| add(&mut self.tally.by_reason, key, count));
        by_source.into_iter().for_each(|(key, count)| add(&mut self.tally.by_source, key, count));
        by_instance
            .into_iter()
            .for_each(|(key, count)| add(&mut self.tally.by_instance, key, count));
    }

    fn take_budget(&mut self, attempt: &Attempt, reason: &'static str) -> bool {
        let source = attempt.source.ip();
        if self.is_disk_low && !attempt.proven {
            return false;
        }
        if let Some(instance) = known_machine(attempt) {
            let is_its_own = attempt.proven
                || attempt.cloud.as_ref().is_some_and(|cloud| cloud.addresses.contains(&source));
            let kind = (instance.clone(), reason, is_its_own);
            if !self.seen.contains(&kind) && (is_its_own || self.known.try_acquire().is_ok()) {
                return self.seen.insert(kind);
            }
            if attempt.proven {
                return !self.is_disk_low
                    && self.machines.of(instance.clone()).try_acquire().is_ok();
            }
        }
        !self.all.is_exhausted()
            && self.sources.of(source.into()).try_acquire().is_ok()
            && self.all.try_acquire().is_ok()
    }
}

fn known_machine(attempt: &Attempt) -> Option<&String> {
    attempt.instance.as_ref().filter(|_| attempt.proven || attempt.claims_known_machine())
}

fn add<K: Ord>(counts: &mut BTreeMap<K, u64>, key: K, count: u64) {
    if counts.len() < MAX_SUMMARY_KEYS || counts.contains_key(&key) {
        *counts.entry(key).or_default() += count;
    }
}

impl RefusalCounts {
    fn new(since: Timestamp) -> Self {
        let (by_reason, by_source, by_instance) = Default::default();
        Self { id: AuditId::fresh(), since, by_reason, by_source, by_instance }
    }

    /// Returns the summary event, or `None` if nothing was counted.
    pub fn summary(&self) -> Option<Event> {
        let count = self.by_reason.values().sum();
        (count > 0).then(|| Event::Summary {
            since: self.since,
            count,
            by_reason: self
                .by_reason
                .iter()
                .map(|(reason, count)| ((*reason).into(), *count))
                .collect(),
            by_source: self.by_source.clone(),
            by_instance: self.by_instance.clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use nodeproof_audit::Cloud;

    use super::*;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    fn address(n: u32) -> IpAddr {
        Ipv4Addr::from(0xc612_0000 + n).into()
    }

    fn stranger(source: u32) -> Attempt {
        Attempt {
            instance: Some("inventory/nobody".into()),
            ..Attempt::from_source((address(source), 1).into())
        }
    }

    /// Returns an attempt that claims the machine at `address(machine)`.
    fn claiming(machine: u32, source: u32) -> Attempt {
        let cloud = Cloud { addresses: vec![address(machine)], ..Cloud::default() };
        Attempt {
            instance: Some(format!("inventory/n{machine}")),
            cloud: Some(cloud.into()),
            ..stranger(source)
        }
    }

    fn recorded(
        sampler: &mut RefusalSampler,
        attempts: impl IntoIterator<Item = Attempt>,
    ) -> usize {
        attempts.into_iter().filter(|attempt| sampler.charge(attempt, "no_group").is_none()).count()
    }

    #[tokio::test(start_paused = true)]
    async fn one_loud_source_does_not_use_up_the_others_records() {
        let mut sampler = RefusalSampler::new(NOW);
        assert_eq!(recorded(&mut sampler, vec![stranger(1); 5000]), 120);
        assert_eq!(recorded(&mut sampler, [stranger(2)]), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_from_many_sources_is_counted_and_writes_little_once_it_lasts() {
        let mut sampler = RefusalSampler::new(NOW);
        let returned_ids: Vec<_> =
            (0..10_000).filter_map(|n| sampler.charge(&stranger(n), "no_group")).collect();

        let tally = sampler.end_period(NOW);
        let Some(Event::Summary { count, by_source, .. }) = tally.summary() else {
            panic!("no summary")
        };
        assert_eq!((count, by_source.len()), (8000, 100));
        assert_eq!(returned_ids, vec![tally.id; 8000]);
        tokio::time::advance(PERIOD).await;
        assert_eq!(recorded(&mut sampler, (0..10_000).map(stranger)), 10);
    }

    #[tokio::test(start_paused = true)]
    async fn no_flood_buries_a_refusal_that_is_about_a_real_machine() {
        let mut sampler = RefusalSampler::new(NOW);
        recorded(&mut sampler, (0..10_000).map(stranger));
        assert_eq!(recorded(&mut sampler, vec![claiming(1, 9); 5]), 1);

        assert_eq!(recorded(&mut sampler, (2..20_000).map(|n| claiming(n, 0))), 9999);
        assert_eq!(recorded(&mut sampler, vec![claiming(1, 1); 5]), 1);
        (0..60).for_each(|_| drop(sampler.end_period(NOW)));
        recorded(&mut sampler, (0..10_000).map(stranger));
        assert_eq!(recorded(&mut sampler, [claiming(1, 1)]), 1, "and again after an hour");
    }

    #[tokio::test(start_paused = true)]
    async fn a_proven_machine_that_is_refused_in_a_loop_is_summarised_too() {
        let mut sampler = RefusalSampler::new(NOW);
        assert_eq!(
            recorded(&mut sampler, vec![Attempt { proven: true, ..claiming(1, 1) }; 500]),
            121
        );
        let Some(Event::Summary { by_instance, .. }) = sampler.end_period(NOW).summary() else {
            panic!("no summary")
        };
        assert_eq!(by_instance["inventory/n1"], 379);
    }

    #[tokio::test(start_paused = true)]
    async fn the_last_of_the_disk_is_for_the_proven() {
        let mut sampler = RefusalSampler { is_disk_low: true, ..RefusalSampler::new(NOW) };
        assert_eq!(recorded(&mut sampler, [stranger(1), claiming(1, 1), claiming(1, 2)]), 0);
        assert_eq!(recorded(&mut sampler, vec![Attempt { proven: true, ..claiming(1, 1) }; 5]), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_quiet_period_has_no_summary_and_one_that_was_not_written_keeps_its_count() {
        let mut sampler = RefusalSampler::new(NOW);
        recorded(&mut sampler, [stranger(1)]);
        assert!(sampler.end_period(NOW).summary().is_none());
        sampler.count(&stranger(1), "unavailable");
        let lost = sampler.end_period(NOW);
        sampler.count(&stranger(1), "unavailable");
        sampler.carry_over(lost);
        assert!(matches!(sampler.end_period(NOW).summary(), Some(Event::Summary { count: 2, .. })));
    }
}
