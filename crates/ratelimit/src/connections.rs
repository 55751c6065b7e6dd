//! The connection limit, and which connection is evicted when it is reached.
//!
//! Rejecting every new connection would let the source with the most connections lock all others
//! out. So a new connection evicts one from a source that has more connections than its own source,
//! or any connection that has stalled. An authenticated caller is never evicted.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::Source;

/// Above the limit, up to this many connections are accepted only to be told to retry, and as many
/// again may still be closing after their eviction.
const MAX_OVER_LIMIT: usize = 256;

pub struct ConnectionLimiter {
    permits: usize,
    /// A connection that has sent no claim within this time counts as stalled.
    stall_timeout: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The number of open connections, including those over the limit.
    present: usize,
    with_permit: BTreeSet<u64>,
    /// Connection numbers increase, so the lowest number is the oldest connection.
    next: u64,
    unproven: HashMap<Source, BTreeMap<u64, CancellationToken>>,
    by_share: BTreeSet<(usize, Source)>,
    /// The connections that have not sent a claim yet.
    idle: BTreeMap<u64, (Source, Instant)>,
}

/// A connection permit, which is released when it is dropped.
pub struct ConnectionPermit {
    limiter: Arc<ConnectionLimiter>,
    number: u64,
    source: Source,
    /// Whether the connection is over the limit, in which case the caller is only told to retry
    /// later.
    pub is_over_capacity: bool,
    /// This is cancelled when the connection is evicted, and also when the verifier stops.
    pub lost: CancellationToken,
}

impl ConnectionLimiter {
    pub fn new(permits: usize, stall_timeout: Duration) -> Arc<Self> {
        Arc::new(Self { permits, stall_timeout, state: Mutex::default() })
    }

    /// Returns `None` if the allowance above the limit is used up too; the caller then closes the
    /// connection.
    pub fn enter(
        self: &Arc<Self>,
        source: Source,
        stopping: &CancellationToken,
    ) -> Option<ConnectionPermit> {
        let (mut state, spare) = (self.state(), MAX_OVER_LIMIT.min(self.permits / 4));
        if state.present >= self.permits + 2 * spare {
            return None;
        }
        // Eviction comes first, so that a source that fills the allowance above the limit cannot
        // keep others from getting a permit.
        if state.with_permit.len() >= self.permits {
            state.evict_for(source, self.stall_timeout);
        }
        let is_over_capacity = state.with_permit.len() >= self.permits;
        if is_over_capacity && state.present >= self.permits + spare {
            return None;
        }
        (state.present, state.next) = (state.present + 1, state.next + 1);
        let (number, lost) = (state.next, stopping.child_token());
        if !is_over_capacity {
            state.with_permit.insert(number);
            state.idle.insert(number, (source, Instant::now()));
            state.change_share(source, |share| share.insert(number, lost.clone()));
        }
        Some(ConnectionPermit { limiter: self.clone(), number, source, is_over_capacity, lost })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn evict_for(&mut self, newcomer: Source, stall_timeout: Duration) {
        let own = self.unproven.get(&newcomer).map_or(0, BTreeMap::len);
        let greedy = self.by_share.last().filter(|(share, _)| *share > own + 1);
        let greedy = greedy.and_then(|(_, source)| {
            Some((*self.unproven.get(source)?.first_key_value()?.0, *source))
        });
        let stalled =
            self.idle.first_key_value().filter(|(_, (_, since))| since.elapsed() >= stall_timeout);
        if let Some((number, source)) =
            greedy.or(stalled.map(|(number, (source, _))| (*number, *source)))
        {
            self.with_permit.remove(&number);
            self.remove_eviction_candidate(number, source).inspect(CancellationToken::cancel);
        }
    }

    /// Removes a connection from the candidates for eviction.
    fn remove_eviction_candidate(
        &mut self,
        number: u64,
        source: Source,
    ) -> Option<CancellationToken> {
        self.idle.remove(&number);
        self.change_share(source, |share| share.remove(&number))
    }

    fn change_share<T>(
        &mut self,
        source: Source,
        change: impl FnOnce(&mut BTreeMap<u64, CancellationToken>) -> T,
    ) -> T {
        let mut share = self.unproven.remove(&source).unwrap_or_default();
        self.by_share.remove(&(share.len(), source));
        let result = change(&mut share);
        if !share.is_empty() {
            self.by_share.insert((share.len(), source));
            self.unproven.insert(source, share);
        }
        result
    }
}

impl ConnectionPermit {
    /// Marks the connection as waiting for the verifier, so that it no longer counts as stalled.
    pub fn mark_active(&self) {
        self.limiter.state().idle.remove(&self.number);
    }

    /// Protects an authenticated caller's connection from eviction.
    pub fn keep(&self) {
        self.limiter.state().remove_eviction_candidate(self.number, self.source);
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut state = self.limiter.state();
        state.remove_eviction_candidate(self.number, self.source);
        state.with_permit.remove(&self.number);
        state.present -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    const STALLED: Duration = Duration::from_secs(3);

    fn enter(limiter: &Arc<ConnectionLimiter>, source: u8) -> Option<ConnectionPermit> {
        limiter.enter(IpAddr::from([198, 18, 0, source]).into(), &CancellationToken::new())
    }

    fn lost(permits: &[ConnectionPermit]) -> Vec<usize> {
        (0..permits.len()).filter(|at| permits[*at].lost.is_cancelled()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_newcomer_takes_the_oldest_unproven_seat_of_whoever_has_most() {
        let limiter = ConnectionLimiter::new(8, STALLED);
        let permits: Vec<_> =
            [1, 2, 2, 2, 2, 2, 2, 2].map(|source| enter(&limiter, source).unwrap()).into();
        permits.iter().for_each(ConnectionPermit::mark_active);
        permits[1].keep();
        tokio::time::advance(STALLED).await;
        assert!(enter(&limiter, 2).unwrap().is_over_capacity && lost(&permits).is_empty());
        assert!(!enter(&limiter, 3).unwrap().is_over_capacity);
        assert_eq!(lost(&permits), [2]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_source_that_fills_the_overflow_too_keeps_nobody_out() {
        let limiter = ConnectionLimiter::new(8, STALLED);
        let held: Vec<_> = (0..100).filter_map(|_| enter(&limiter, 1)).collect();
        assert!(held.len() == 10 && !enter(&limiter, 2).unwrap().is_over_capacity);
    }

    #[tokio::test(start_paused = true)]
    async fn among_equals_only_a_stalled_connection_loses_its_seat() {
        let limiter = ConnectionLimiter::new(4, STALLED);
        let permits: Vec<_> = (1..=4).map(|source| enter(&limiter, source).unwrap()).collect();
        permits[0].mark_active();
        assert!(enter(&limiter, 9).unwrap().is_over_capacity);
        tokio::time::advance(STALLED).await;
        assert!(!enter(&limiter, 9).unwrap().is_over_capacity);
        assert_eq!(lost(&permits), [1]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_number_of_connections_has_an_end_and_an_idle_limiter_holds_nothing() {
        let limiter = ConnectionLimiter::new(8, STALLED);
        let permits: Vec<_> = (0..100).filter_map(|n| enter(&limiter, n / 8)).collect();
        assert_eq!(permits.len(), 12);
        drop(permits);
        let State { present, with_permit, unproven, by_share, idle, .. } = &*limiter.state();
        assert_eq!(present + with_permit.len() + unproven.len() + by_share.len() + idle.len(), 0);
    }
}
