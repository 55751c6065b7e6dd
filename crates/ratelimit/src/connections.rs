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
const MAX_STANDING: usize = 256;

pub struct Room {
    seats: usize,
    /// A connection that has sent no claim within this time counts as stalled.
    patience: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The number of open connections, including those over the limit.
    present: usize,
    seated: BTreeSet<u64>,
    /// Connection numbers increase, so the lowest number is the oldest connection.
    next: u64,
    unproven: HashMap<Source, BTreeMap<u64, CancellationToken>>,
    by_share: BTreeSet<(usize, Source)>,
    /// The connections that have not sent a claim yet.
    silent: BTreeMap<u64, (Source, Instant)>,
}

/// A connection permit, which is released when it is dropped.
pub struct Seat {
    room: Arc<Room>,
    number: u64,
    source: Source,
    /// Whether the connection is over the limit, in which case the caller is only told to retry
    /// later.
    pub is_standing: bool,
    /// This is cancelled when the connection is evicted, and also when the verifier stops.
    pub lost: CancellationToken,
}

impl Room {
    pub fn new(seats: usize, patience: Duration) -> Arc<Self> {
        Arc::new(Self { seats, patience, state: Mutex::default() })
    }

    /// Returns `None` if the allowance above the limit is used up too; the caller then closes the
    /// connection.
    pub fn enter(self: &Arc<Self>, source: Source, stopping: &CancellationToken) -> Option<Seat> {
        let (mut state, spare) = (self.state(), MAX_STANDING.min(self.seats / 4));
        if state.present >= self.seats + 2 * spare {
            return None;
        }
        // Eviction comes first, so that a source that fills the allowance above the limit cannot
        // keep others from getting a permit.
        if state.seated.len() >= self.seats {
            state.make_room_for(source, self.patience);
        }
        let is_standing = state.seated.len() >= self.seats;
        if is_standing && state.present >= self.seats + spare {
            return None;
        }
        (state.present, state.next) = (state.present + 1, state.next + 1);
        let (number, lost) = (state.next, stopping.child_token());
        if !is_standing {
            state.seated.insert(number);
            state.silent.insert(number, (source, Instant::now()));
            state.change_share(source, |share| share.insert(number, lost.clone()));
        }
        Some(Seat { room: self.clone(), number, source, is_standing, lost })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn make_room_for(&mut self, newcomer: Source, patience: Duration) {
        let own = self.unproven.get(&newcomer).map_or(0, BTreeMap::len);
        let greedy = self.by_share.last().filter(|(share, _)| *share > own + 1);
        let greedy = greedy.and_then(|(_, source)| {
            Some((*self.unproven.get(source)?.first_key_value()?.0, *source))
        });
        let stalled =
            self.silent.first_key_value().filter(|(_, (_, since))| since.elapsed() >= patience);
        if let Some((number, source)) =
            greedy.or(stalled.map(|(number, (source, _))| (*number, *source)))
        {
            self.seated.remove(&number);
            self.settle(number, source).inspect(CancellationToken::cancel);
        }
    }

    /// Removes a connection from the candidates for eviction.
    fn settle(&mut self, number: u64, source: Source) -> Option<CancellationToken> {
        self.silent.remove(&number);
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

impl Seat {
    /// Marks the connection as waiting for the verifier, so that it no longer counts as stalled.
    pub fn has_asked(&self) {
        self.room.state().silent.remove(&self.number);
    }

    /// Protects an authenticated caller's connection from eviction.
    pub fn keep(&self) {
        self.room.state().settle(self.number, self.source);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut state = self.room.state();
        state.settle(self.number, self.source);
        state.seated.remove(&self.number);
        state.present -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    const STALLED: Duration = Duration::from_secs(3);

    fn enter(room: &Arc<Room>, source: u8) -> Option<Seat> {
        room.enter(IpAddr::from([198, 18, 0, source]).into(), &CancellationToken::new())
    }

    fn lost(seats: &[Seat]) -> Vec<usize> {
        (0..seats.len()).filter(|at| seats[*at].lost.is_cancelled()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_newcomer_takes_the_oldest_unproven_seat_of_whoever_has_most() {
        let room = Room::new(8, STALLED);
        let seats: Vec<_> =
            [1, 2, 2, 2, 2, 2, 2, 2].map(|source| enter(&room, source).unwrap()).into();
        seats.iter().for_each(Seat::has_asked);
        seats[1].keep();
        tokio::time::advance(STALLED).await;
        assert!(enter(&room, 2).unwrap().is_standing && lost(&seats).is_empty());
        assert!(!enter(&room, 3).unwrap().is_standing);
        assert_eq!(lost(&seats), [2]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_source_that_fills_the_standing_room_too_keeps_nobody_out() {
        let room = Room::new(8, STALLED);
        let held: Vec<_> = (0..100).filter_map(|_| enter(&room, 1)).collect();
        assert!(held.len() == 10 && !enter(&room, 2).unwrap().is_standing);
    }

    #[tokio::test(start_paused = true)]
    async fn among_equals_only_a_stalled_connection_loses_its_seat() {
        let room = Room::new(4, STALLED);
        let seats: Vec<_> = (1..=4).map(|source| enter(&room, source).unwrap()).collect();
        seats[0].has_asked();
        assert!(enter(&room, 9).unwrap().is_standing);
        tokio::time::advance(STALLED).await;
        assert!(!enter(&room, 9).unwrap().is_standing);
        assert_eq!(lost(&seats), [1]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_number_of_connections_has_an_end_and_an_empty_room_holds_nothing() {
        let room = Room::new(8, STALLED);
        let seats: Vec<_> = (0..100).filter_map(|n| enter(&room, n / 8)).collect();
        assert_eq!(seats.len(), 12);
        drop(seats);
        let State { present, seated, unproven, by_share, silent, .. } = &*room.state();
        assert_eq!(present + seated.len() + unproven.len() + by_share.len() + silent.len(), 0);
    }
}
