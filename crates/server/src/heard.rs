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
    latest: HashMap<Claim, (Instant, Counters)>,
    /// When this replica was last unable to take quotes.
    outage: Instant,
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
    pub fn quote(&self, instance: &Claim, counters: Counters) {
        self.state().latest.insert(instance.clone(), (Instant::now(), counters));
    }

    pub fn counters(&self, instance: &Claim) -> Option<Counters> {
        Some(self.state().latest.get(instance)?.1)
    }

    pub fn outage(&self) {
        self.state().outage = Instant::now();
    }

    /// Returns for how long the machine has sent no quote although this replica could have taken one.
    pub fn silence(&self, instance: &Claim) -> Duration {
        let state = self.state();
        let latest = state.latest.get(instance).map(|(at, _)| *at).filter(|at| *at > state.outage);
        latest.unwrap_or(state.outage + RECONNECT).elapsed()
    }

    pub fn retain(&self, is_kept: impl Fn(&Claim, Instant) -> bool) {
        self.state().latest.retain(|instance, (at, _)| is_kept(instance, *at));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
