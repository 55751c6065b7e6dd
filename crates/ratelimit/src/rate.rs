//! Rate and concurrency limiters, which hold calls to a fixed limit whatever the load.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, sleep};

pub struct RateLimiter {
    interval: Duration,
    /// A burst may get this far ahead of the steady rate.
    lead: Duration,
    next: Mutex<Instant>,
}

/// The wait for a permit would have been longer than the caller's timeout.
#[derive(Debug)]
pub struct Busy;

impl RateLimiter {
    pub fn per_second(calls: u32) -> Self {
        Self::new(Duration::from_secs(1) / calls.max(1), 1)
    }

    /// Creates a token bucket that holds `burst` permits and gains one in each `interval`.
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self {
            interval,
            lead: interval * burst.saturating_sub(1),
            next: Mutex::new(Instant::now()),
        }
    }

    /// Waits for a permit. A caller that is refused uses up no permit, so no backlog builds.
    pub async fn acquire(&self, time_limit: Duration) -> Result<(), Busy> {
        self.permits(1, time_limit).await
    }

    /// Waits once, and uses up `count` permits.
    pub async fn permits(&self, count: u32, time_limit: Duration) -> Result<(), Busy> {
        let wait = self.reserve_many(count, time_limit)?;
        if !wait.is_zero() {
            sleep(wait).await;
        }
        Ok(())
    }

    pub fn try_acquire(&self) -> Result<(), Busy> {
        self.reserve(Duration::ZERO).map(drop)
    }

    /// Returns whether a caller would have to wait.
    pub fn is_exhausted(&self) -> bool {
        self.next.lock().is_ok_and(|next| *next > Instant::now() + self.lead)
    }

    /// Gives back a token that was not used.
    pub fn refund(&self) {
        let mut next = self.next.lock().unwrap_or_else(PoisonError::into_inner);
        *next = next.checked_sub(self.interval).unwrap_or(*next);
    }

    /// Waits until a token is free, and does not take it.
    pub async fn ready(&self) {
        let next = *self.next.lock().unwrap_or_else(PoisonError::into_inner);
        sleep(next.saturating_duration_since(Instant::now() + self.lead)).await;
    }

    fn is_half_exhausted(&self) -> bool {
        self.next.lock().is_ok_and(|next| *next > Instant::now() + self.lead / 2)
    }

    /// Reserves a permit, and returns how long the caller must wait before using it.
    pub fn reserve(&self, time_limit: Duration) -> Result<Duration, Busy> {
        self.reserve_many(1, time_limit)
    }

    fn reserve_many(&self, count: u32, time_limit: Duration) -> Result<Duration, Busy> {
        let (mut next, now) = (self.next.lock().map_err(|_| Busy)?, Instant::now());
        let steady = now.max(*next);
        let wait = (steady - now).saturating_sub(self.lead);
        if wait > time_limit {
            return Err(Busy);
        }
        *next = steady + self.interval * count;
        Ok(wait)
    }
}

/// A token bucket for each key. The number of buckets is bounded, and beyond that bound new keys
/// share one bucket.
pub struct KeyedRateLimiter<K> {
    interval: Duration,
    burst: u32,
    each: Mutex<HashMap<K, Arc<RateLimiter>>>,
    overflow: Arc<RateLimiter>,
    /// Evicting buckets reads all of them, so evictions are rate limited against a flood of new
    /// keys.
    eviction_limiter: RateLimiter,
}

impl<K: Hash + Eq> KeyedRateLimiter<K> {
    const MAX_KEYS: usize = 20_000;

    pub fn new(interval: Duration, burst: u32) -> Self {
        let (overflow, eviction_limiter) =
            (RateLimiter::new(interval, burst).into(), RateLimiter::per_second(1));
        Self { interval, burst, each: Mutex::default(), overflow, eviction_limiter }
    }

    pub fn of(&self, key: K) -> Arc<RateLimiter> {
        let mut each = self.each.lock().unwrap_or_else(PoisonError::into_inner);
        if each.len() >= Self::MAX_KEYS && self.eviction_limiter.try_acquire().is_ok() {
            // Only buckets that are at least half full are evicted, so that a caller cannot reset a
            // drained bucket by flooding the map with new keys.
            each.retain(|_, limiter| limiter.is_half_exhausted());
        }
        if each.len() >= Self::MAX_KEYS && !each.contains_key(&key) {
            return self.overflow.clone();
        }
        each.entry(key)
            .or_insert_with(|| RateLimiter::new(self.interval, self.burst).into())
            .clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_gets_its_ceiling_and_leaves_no_backlog() {
        let (limiter, start) = (Arc::new(RateLimiter::per_second(10)), Instant::now());
        let mut callers = tokio::task::JoinSet::new();
        for _ in 0..1000 {
            let limiter = limiter.clone();
            callers.spawn(async move { limiter.acquire(Duration::from_secs(2)).await.is_ok() });
        }
        assert_eq!(callers.join_all().await.into_iter().filter(|passed| *passed).count(), 21);
        assert_eq!(start.elapsed(), Duration::from_secs(2));
        assert!(limiter.acquire(Duration::from_millis(100)).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_free_once_and_is_not_saved_up_past_its_size() {
        let limiter = RateLimiter::new(Duration::from_secs(1), 5);
        for (rest, expected) in [(0, 5), (0, 0), (2, 2), (3600, 5)] {
            tokio::time::sleep(Duration::from_secs(rest)).await;
            let mut passed = 0;
            for _ in 0..100 {
                passed += usize::from(limiter.acquire(Duration::ZERO).await.is_ok());
            }
            assert_eq!(passed, expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_keys_takes_bounded_memory_and_refills_nobody_s_bucket() {
        let limiters = KeyedRateLimiter::new(Duration::from_secs(60), 4);
        while limiters.of(0).try_acquire().is_ok() {}
        let passed = (1..100_000).filter(|key| limiters.of(*key).try_acquire().is_ok()).count();
        assert!(
            passed < 2 * KeyedRateLimiter::<u32>::MAX_KEYS + 4 && limiters.of(0).is_exhausted()
        );
        sleep(Duration::from_secs(1)).await;
        assert!(limiters.of(100_000).try_acquire().is_ok());
    }
}
