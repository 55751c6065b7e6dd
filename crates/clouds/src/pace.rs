//! Rate and concurrency limiters, which hold calls to a fixed limit whatever the load.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, sleep_until};

pub struct Pacer {
    interval: Duration,
    /// A burst may get this far ahead of the steady rate.
    lead: Duration,
    next: Mutex<Instant>,
}

/// The wait for a permit would have been longer than the caller's timeout.
#[derive(Debug)]
pub struct Busy;

impl Pacer {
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
    pub async fn turn(&self, patience: Duration) -> Result<(), Busy> {
        self.turns(1, patience).await
    }

    /// Waits once, and uses up `count` permits.
    pub async fn turns(&self, count: u32, patience: Duration) -> Result<(), Busy> {
        let wait = self.reserve_many(count, patience)?;
        if !wait.is_zero() {
            sleep(wait).await;
        }
        Ok(())
    }

    pub fn try_turn(&self) -> Result<(), Busy> {
        self.reserve(Duration::ZERO).map(drop)
    }

    /// Returns whether a caller would have to wait.
    pub fn is_spent(&self) -> bool {
        self.next.lock().is_ok_and(|next| *next > Instant::now() + self.lead)
    }

    fn is_half_spent(&self) -> bool {
        self.next.lock().is_ok_and(|next| *next > Instant::now() + self.lead / 2)
    }

    /// Reserves a permit, and returns how long the caller must wait before using it.
    pub fn reserve(&self, patience: Duration) -> Result<Duration, Busy> {
        self.reserve_many(1, patience)
    }

    fn reserve_many(&self, count: u32, patience: Duration) -> Result<Duration, Busy> {
        let (mut next, now) = (self.next.lock().map_err(|_| Busy)?, Instant::now());
        let steady = now.max(*next);
        let wait = (steady - now).saturating_sub(self.lead);
        if wait > patience {
            return Err(Busy);
        }
        *next = steady + self.interval * count;
        Ok(wait)
    }
}

/// A token bucket for each key. The number of buckets is bounded, and beyond that bound new keys
/// share one bucket.
pub struct Pacers<K> {
    interval: Duration,
    burst: u32,
    each: Mutex<HashMap<K, Arc<Pacer>>>,
    overflow: Arc<Pacer>,
    /// Evicting buckets reads all of them, so evictions are rate limited against a flood of new
    /// keys.
    sweeps: Pacer,
}

impl<K: Hash + Eq> Pacers<K> {
    const MOST: usize = 20_000;

    pub fn new(interval: Duration, burst: u32) -> Self {
        let (overflow, sweeps) = (Pacer::new(interval, burst).into(), Pacer::per_second(1));
        Self { interval, burst, each: Mutex::default(), overflow, sweeps }
    }

    pub fn of(&self, key: K) -> Arc<Pacer> {
        let mut each = self.each.lock().unwrap_or_else(PoisonError::into_inner);
        if each.len() >= Self::MOST && self.sweeps.try_turn().is_ok() {
            // Only buckets that are at least half full are evicted, so that a caller cannot reset a
            // drained bucket by flooding the map with new keys.
            each.retain(|_, pacer| pacer.is_half_spent());
        }
        if each.len() >= Self::MOST && !each.contains_key(&key) {
            return self.overflow.clone();
        }
        each.entry(key).or_insert_with(|| Pacer::new(self.interval, self.burst).into()).clone()
    }
}

/// A first-come, first-served semaphore for each key. A key whose permits nobody holds takes no
/// memory.
pub struct Slots<K> {
    at_once: usize,
    each: Mutex<HashMap<K, Weak<Semaphore>>>,
}

impl<K: Hash + Eq> Slots<K> {
    pub fn new(at_once: usize) -> Self {
        Self { at_once, each: Mutex::default() }
    }

    pub async fn take(&self, key: K) -> OwnedSemaphorePermit {
        self.of(key).acquire_owned().await.expect("nothing closes it")
    }

    fn of(&self, key: K) -> Arc<Semaphore> {
        let mut each = self.each.lock().unwrap_or_else(PoisonError::into_inner);
        if each.len() == each.capacity() {
            each.retain(|_, slots| slots.strong_count() > 0);
            let held = each.len();
            each.reserve(held);
        }
        let entry = each.entry(key).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let slots = Arc::new(Semaphore::new(self.at_once));
            *entry = Arc::downgrade(&slots);
            slots
        })
    }
}

/// Runs one check for all callers that wait together, at most once a second. A caller only gets the
/// result of a check that began after it asked.
#[derive(Default)]
pub struct SharedCheck(tokio::sync::Mutex<Option<(Instant, bool)>>);

impl SharedCheck {
    pub async fn passes(&self, check: impl Future<Output = bool>) -> bool {
        let asked = Instant::now();
        let mut last = self.0.lock().await;
        match *last {
            Some((began, passed)) if began > asked => return passed,
            Some((began, _)) => sleep_until(began + Duration::from_secs(1)).await,
            None => {}
        }
        // A check that is cancelled halfway counts as a check that failed.
        let (_, passed) = last.insert((Instant::now(), false));
        *passed = check.await;
        *passed
    }
}

/// The source that a limit applies to: an IPv4 address, or the IPv6 /80 that a cloud gives to one
/// machine's pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Source(IpAddr);

impl From<IpAddr> for Source {
    fn from(address: IpAddr) -> Self {
        Self(match address.to_canonical() {
            IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() >> 48 << 48).into(),
            v4 => v4,
        })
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

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_keys_takes_bounded_room_and_refills_nobody_s_bucket() {
        let pacers = Pacers::new(Duration::from_secs(60), 4);
        while pacers.of(0).try_turn().is_ok() {}
        let passed = (1..100_000).filter(|key| pacers.of(*key).try_turn().is_ok()).count();
        assert!(passed < 2 * Pacers::<u32>::MOST + 4 && pacers.of(0).is_spent());
        sleep(Duration::from_secs(1)).await;
        assert!(pacers.of(100_000).try_turn().is_ok());
    }

    #[tokio::test]
    async fn slots_that_are_not_held_take_no_room() {
        let slots = Slots::new(1);
        let _held = slots.take(0).await;
        for key in 1..10_000 {
            drop(slots.take(key).await);
        }
        assert!(slots.each.lock().unwrap().len() < 100 && slots.of(0).available_permits() == 0);
    }

    #[test]
    fn a_pod_s_prefix_is_one_source() {
        let source = |text: &str| Source::from(text.parse::<IpAddr>().unwrap());
        assert_eq!(source("fd00::7:0:0:1"), source("fd00::7:ffff:0:2"));
        assert_ne!(source("fd00::7:0:0:1"), source("fd00::8:0:0:1"));
        assert_ne!(source("::ffff:198.18.0.1"), source("::ffff:198.18.0.2"));
    }

    #[tokio::test(start_paused = true)]
    async fn those_who_wait_together_share_a_check_that_began_after_they_asked() {
        let (shared, start) = (Arc::new(SharedCheck::default()), Instant::now());
        let (began, mut callers) = (Arc::new(Mutex::new(Vec::new())), tokio::task::JoinSet::new());
        for n in 0..1000 {
            let (shared, began) = (shared.clone(), began.clone());
            callers.spawn(async move {
                sleep(Duration::from_millis(n / 2)).await;
                let check = async {
                    let at = start.elapsed().as_millis();
                    began.lock().unwrap().push(at);
                    sleep(Duration::from_millis(100)).await;
                    at == 0
                };
                shared.passes(check).await
            });
        }
        assert_eq!(callers.join_all().await.into_iter().filter(|passed| *passed).count(), 1);
        assert_eq!(*began.lock().unwrap(), [0, 1000]);
    }
}
