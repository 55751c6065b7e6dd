//! Limits on continuous attestation. They keep one compromised machine from taking the memory or the time
//! that the others need.

use std::time::Duration;

use nodeproof_protocol::Claim;
use nodeproof_protocol::attestation::{MAX_ANSWER_BYTES, MAX_SMALL_BYTES};
use nodeproof_ratelimit::{KeyedRateLimiter, KeyedSemaphore};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

/// An agent has one session. Those from before a power cut stay until they time out.
const SESSIONS_PER_MACHINE: usize = 4;

/// An honest machine sends its whole evidence when it connects and when something changes.
const WHOLE_AT_ONCE: u32 = 20;
const WHOLE_INTERVAL: Duration = Duration::from_secs(10);

/// An answer that waits for memory still fills its connection's buffers, so only this many are asked for at once.
const WHOLE_TURNS: usize = 256;

/// Answers up to this size have memory of their own, so that a few huge ones cannot delay them.
const ORDINARY_BYTES: usize = 1 << 20;
const ORDINARY_MEMORY: usize = 16 << 20;
const HUGE_MEMORY: usize = 2 * MAX_ANSWER_BYTES;

/// Each answer counts as at least this, which also limits the threads that judge answers.
const MIN_BYTES: usize = 512 << 10;

/// A machine, and whether the caller is at its registered address. A copy of its disk has its identity key,
/// and must not use up its limits.
pub type Attester = (Claim, bool);

pub struct AttestationLimits {
    sessions: KeyedSemaphore<Attester>,
    whole: KeyedRateLimiter<Attester>,
    whole_turns: Semaphore,
    ordinary: Semaphore,
    huge: Semaphore,
}

impl Default for AttestationLimits {
    fn default() -> Self {
        Self {
            sessions: KeyedSemaphore::new(SESSIONS_PER_MACHINE),
            whole: KeyedRateLimiter::new(WHOLE_INTERVAL, WHOLE_AT_ONCE),
            whole_turns: Semaphore::new(WHOLE_TURNS),
            ordinary: Semaphore::new(ORDINARY_MEMORY),
            huge: Semaphore::new(HUGE_MEMORY),
        }
    }
}

impl AttestationLimits {
    pub fn session(&self, attester: &Attester) -> Option<OwnedSemaphorePermit> {
        self.sessions.try_take(attester.clone())
    }

    /// Waits until the machine may be asked for its whole evidence. Returns false if that takes too long.
    pub async fn may_send_whole(&self, attester: &Attester) -> bool {
        self.whole.of(attester.clone()).acquire(WHOLE_INTERVAL).await.is_ok()
    }

    pub async fn whole_turn(&self) -> Option<SemaphorePermit<'_>> {
        self.whole_turns.acquire().await.ok()
    }

    /// Waits for the memory to read an answer. A small one needs no permit.
    pub async fn memory(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        let permits = match bytes {
            ..=MAX_SMALL_BYTES => return None,
            _ if bytes <= ORDINARY_BYTES => &self.ordinary,
            _ => &self.huge,
        };
        permits.acquire_many(bytes.max(MIN_BYTES) as u32).await.ok()
    }
}
