//! Stays away from a cloud that has throttled the verifier.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nodeproof_system::Backoff;
use tokio::time::{Instant, sleep_until};

use crate::CallError;

/// A call waits out a pause up to this long. A longer pause is passed on to the agent.
const SHORT_PAUSE: Duration = Duration::from_secs(2);
/// This bounds `Retry-After`, so that one wild header is not an outage.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

pub(crate) struct Throttle(Mutex<State>);

struct State {
    until: Instant,
    backoff: Backoff,
    cause: String,
}

impl Throttle {
    pub fn new(backoff: Backoff) -> Self {
        Self(State { until: Instant::now(), backoff, cause: String::new() }.into())
    }

    pub fn until(&self) -> Instant {
        self.state().until
    }

    pub async fn wait_out_throttling(&self) -> Result<(), CallError> {
        let until = self.until();
        match until.saturating_duration_since(Instant::now()) {
            Duration::ZERO => {}
            left if left <= SHORT_PAUSE => sleep_until(until).await,
            left => {
                return Err(CallError::Throttled(format!(
                    "{}; {left:.0?} to wait",
                    self.state().cause
                )));
            }
        }
        Ok(())
    }

    pub fn passed(&self) {
        self.state().backoff.reset();
    }

    pub fn throttled(&self, cause: &str, retry_after: Option<Duration>) {
        let (mut state, now) = (self.state(), Instant::now());
        // Calls that were in flight together count once.
        let backoff = if now >= state.until { state.backoff.next_delay() } else { Duration::ZERO };
        let pause = retry_after.unwrap_or_default().clamp(backoff, LONGEST_PAUSE);
        state.until = state.until.max(now + pause);
        state.cause = cause.into();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
