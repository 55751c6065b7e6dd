//! When each machine last sent this replica a quote. It is kept in memory only, so that a quote that
//! changes nothing costs no write.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nodeproof_protocol::Claim;
use nodeproof_tpm::Counters;
use tokio::sync::Notify;
use tokio::time::Instant;

/// After an outage, agents get this long to connect again before their silence counts.
pub const RECONNECT: Duration = Duration::from_secs(20);

pub struct Heard {
    state: Mutex<State>,
    /// This is notified when a quote has changed a machine's health.
    pub changed: Notify,
}

struct State {
    latest: HashMap<Claim, Latest>,
    /// When this replica was last unable to take quotes.
    outage: Instant,
}

struct Latest {
    at: Instant,
    counters: Counters,
    /// The agent was then told to wait this long.
    interval: Duration,
}

impl Default for Heard {
    fn default() -> Self {
        Self {
            state: State { latest: HashMap::new(), outage: Instant::now() }.into(),
            changed: Notify::new(),
        }
    }
}

impl Heard {
    pub fn quote(&self, instance: &Claim, counters: Counters, interval: Duration) {
        self.state()
            .latest
            .insert(instance.clone(), Latest { at: Instant::now(), counters, interval });
    }

    /// Notes a quote that shows a rollback. Every quote of that boot then shows it too, so it is not lost if the
    /// ledger cannot be written before the TPM's clock has caught up.
    pub fn rollback(&self, instance: &Claim, counters: Counters, interval: Duration) {
        let end_of_boot = Counters { restart_count: u32::MAX, clock: u64::MAX, ..counters };
        self.quote(
            instance,
            end_of_boot.max(self.counters(instance).unwrap_or_default()),
            interval,
        );
    }

    pub fn counters(&self, instance: &Claim) -> Option<Counters> {
        Some(self.state().latest.get(instance)?.counters)
    }

    pub fn outage(&self) {
        self.state().outage = Instant::now();
    }

    /// Returns whether agents and kubelets have had time to connect again since the latest outage.
    pub fn has_settled(&self) -> bool {
        self.state().outage.elapsed() >= RECONNECT
    }

    /// Returns for how long the machine has sent no quote although this replica could have taken one.
    /// A reload may have shortened the `interval` that the machine still waits out.
    pub fn silence(&self, instance: &Claim, interval: Duration) -> Duration {
        let state = self.state();
        let latest = state
            .latest
            .get(instance)
            .map(|latest| latest.at + latest.interval.saturating_sub(interval));
        latest.filter(|at| *at > state.outage).unwrap_or(state.outage + RECONNECT).elapsed()
    }

    pub fn retain(&self, is_kept: impl Fn(&Claim, Instant) -> bool) {
        self.state().latest.retain(|instance, latest| is_kept(instance, latest.at));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
