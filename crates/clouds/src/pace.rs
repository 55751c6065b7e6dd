//! A fixed ceiling on a rate of calls, whatever arrives.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

pub struct Pacer {
    interval: Duration,
    /// How far ahead of the steady rate a burst may get.
    lead: Duration,
    next: Mutex<Instant>,
}

/// The wait would have been longer than the caller's patience.
#[derive(Debug)]
pub struct Busy;

impl Pacer {
    pub fn per_second(calls: u32) -> Self {
        Self::new(Duration::from_secs(1) / calls.max(1), 1)
    }

    /// A bucket of `burst` calls, which gains one in each `interval`.
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self {
            interval,
            lead: interval * burst.saturating_sub(1),
            next: Mutex::new(Instant::now()),
        }
    }

    /// Waits for a turn. A caller that is turned away uses none up, so no backlog builds.
    pub async fn turn(&self, patience: Duration) -> Result<(), Busy> {
        let now = Instant::now();
        let turn = {
            let mut next = self.next.lock().map_err(|_| Busy)?;
            let steady = now.max(*next);
            let wait = (steady - now).saturating_sub(self.lead);
            if wait > patience {
                return Err(Busy);
            }
            *next = steady + self.interval;
            now + wait
        };
        if turn > now {
            sleep_until(turn).await;
        }
        Ok(())
    }
}

/// A bucket for each key. Their number is bounded: past that, all start afresh.
pub struct Pacers<K> {
    interval: Duration,
    burst: u32,
    each: Mutex<HashMap<K, Arc<Pacer>>>,
}

impl<K: Hash + Eq> Pacers<K> {
    const MOST: usize = 20_000;

    pub fn new(interval: Duration, burst: u32) -> Self {
        Self { interval, burst, each: Mutex::default() }
    }

    pub fn of(&self, key: K) -> Arc<Pacer> {
        let mut each = self.each.lock().unwrap_or_else(PoisonError::into_inner);
        if each.len() >= Self::MOST {
            each.clear();
        }
        each.entry(key).or_insert_with(|| Pacer::new(self.interval, self.burst).into()).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_gets_its_ceiling_and_leaves_no_backlog() {
        let (pacer, start) = (Arc::new(Pacer::per_second(10)), Instant::now());
        let mut callers = tokio::task::JoinSet::new();
        for _ in 0..1000 {
            let pacer = pacer.clone();
            callers.spawn(async move { pacer.turn(Duration::from_secs(2)).await.is_ok() });
        }
        assert_eq!(callers.join_all().await.into_iter().filter(|passed| *passed).count(), 21);
        assert_eq!(start.elapsed(), Duration::from_secs(2));
        assert!(pacer.turn(Duration::from_millis(100)).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_free_once_and_is_not_saved_up_past_its_size() {
        let pacer = Pacer::new(Duration::from_secs(1), 5);
        for (rest, expected) in [(0, 5), (0, 0), (2, 2), (3600, 5)] {
            tokio::time::sleep(Duration::from_secs(rest)).await;
            let mut passed = 0;
            for _ in 0..100 {
                passed += usize::from(pacer.turn(Duration::ZERO).await.is_ok());
            }
            assert_eq!(passed, expected);
        }
    }
}
