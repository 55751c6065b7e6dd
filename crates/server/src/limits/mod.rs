//! Limits on the work that one caller can cause. `docs/limits.md` lists these and all other limits.
//!
//! What an unauthenticated caller claims never counts against a machine's limits. Otherwise anyone
//! could lock that machine out.

pub mod approver;
pub mod attestation;
pub mod permit;

use std::net::IpAddr;
use std::time::Duration;

use nodeproof_decision::{CallbackTarget, Refusal};
use nodeproof_protocol::{Claim, Fingerprint, NodeName};
use nodeproof_providers::{Caller, CallerClass};
use nodeproof_ratelimit::{KeyedRateLimiter, KeyedSemaphore, RateLimiter, Source};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::limits::permit::Permit;

/// One source may open a burst of connections twice the size of the largest cluster, since all
/// nodes may be behind one address. The rate after that is more than a verifier can serve.
const CONNECTIONS_AT_ONCE: u32 = 10_000;
const CONNECTIONS_PER_SECOND: u32 = 1000;
/// Each "try again later" reply costs a TLS handshake. Above this rate, a connection that is over a
/// limit is closed with no reply.
const OVERLOAD_REPLIES_PER_SECOND: u32 = 100;
/// An agent runs one join at a time.
const CALLBACKS_PER_CALLER: usize = 2;
const CALLBACKS_PER_PRIORITY_LEVEL: usize = 4;
const CALLBACK_TIMEOUT: Duration = Duration::from_secs(5);
/// Joins that have answered the callback cannot be evicted, and may send a TPM event log. Without
/// this limit, one machine could take every connection permit.
const PROVEN_PER_MACHINE: usize = 8;
/// This many joins in their last step are enough to share each disk sync and to keep a remote
/// signer busy. More would only use memory.
const FINISHING: usize = 256;
/// With the ledger in the cluster, each join in its last step has a request at the API server. By default that
/// queues 300 requests of one user, and refuses more, even the verifier's watches. With these joins and the
/// approver's requests, six replicas stay below that.
const FINISHING_THROUGH_THE_API: usize = 16;
/// Anyone may request `/readyz`, and each request reads the ledger.
const PROBES: usize = 4;
/// Each renewal costs an audit record and two certificates. A healthy node renews twice in a
/// certificate's lifetime.
const RENEWALS_AT_ONCE: u32 = 300;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);

/// Anyone can offer a TPM, so only this many are queued at once, and as many again each day.
const PENDING_TPMS: u32 = 512;
const PENDING_TPMS_PER_SOURCE: u32 = 32;
const DAY: Duration = Duration::from_hours(24);

pub struct Limits {
    connections: KeyedRateLimiter<Source>,
    overload_replies: RateLimiter,
    callers: KeyedSemaphore<(IpAddr, PriorityLevel, Source)>,
    priority_levels: KeyedSemaphore<(IpAddr, PriorityLevel)>,
    /// The flag marks the caller that has the machine's identity key, which gets a separate limit.
    proven: KeyedSemaphore<(Claim, bool)>,
    finishing: Semaphore,
    probes: Semaphore,
    renewals: KeyedRateLimiter<Claim>,
    pending: RateLimiter,
    pending_sources: KeyedRateLimiter<Source>,
    pending_keys: KeyedRateLimiter<(Fingerprint, NodeName, Source)>,
    pub attestation: attestation::AttestationLimits,
}

/// The priority level of a callback. Each target address has a separate limit for each level, so
/// that unknown callers who fill theirs cannot lock the machine out.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum PriorityLevel {
    HasIdentityKey,
    AtTargetAddress,
    Stranger,
}

impl Limits {
    pub fn new(has_ledger_in_cluster: bool) -> Self {
        let second = Duration::from_secs(1);
        let finishing = if has_ledger_in_cluster { FINISHING_THROUGH_THE_API } else { FINISHING };
        Self {
            connections: KeyedRateLimiter::new(
                second / CONNECTIONS_PER_SECOND,
                CONNECTIONS_AT_ONCE,
            ),
            overload_replies: RateLimiter::new(
                second / OVERLOAD_REPLIES_PER_SECOND,
                OVERLOAD_REPLIES_PER_SECOND,
            ),
            callers: KeyedSemaphore::new(CALLBACKS_PER_CALLER),
            priority_levels: KeyedSemaphore::new(CALLBACKS_PER_PRIORITY_LEVEL),
            proven: KeyedSemaphore::new(PROVEN_PER_MACHINE),
            finishing: Semaphore::new(finishing),
            probes: Semaphore::new(PROBES),
            pending: RateLimiter::new(DAY / PENDING_TPMS, PENDING_TPMS),
            pending_sources: KeyedRateLimiter::new(
                DAY / PENDING_TPMS_PER_SOURCE,
                PENDING_TPMS_PER_SOURCE,
            ),
            pending_keys: KeyedRateLimiter::new(DAY / 2, 1),
            attestation: Default::default(),
            renewals: KeyedRateLimiter::new(RENEWAL_INTERVAL, RENEWALS_AT_ONCE),
        }
    }

    pub fn may_connect(&self, source: IpAddr) -> bool {
        self.connections.of(source.into()).try_acquire().is_ok()
    }

    pub fn may_queue(&self, key: Fingerprint, name: &NodeName, source: IpAddr) -> bool {
        if self.pending.is_exhausted() {
            return false;
        }
        let own = self.pending_sources.of(source.into());
        !own.is_exhausted()
            && self.pending_keys.of((key, name.clone(), source.into())).try_acquire().is_ok()
            && own.try_acquire().is_ok()
            && self.pending.try_acquire().is_ok()
    }

    pub fn may_send_overload_reply(&self) -> bool {
        self.overload_replies.try_acquire().is_ok()
    }

    /// Waits for the permits to make a callback. Hold them until the callback ends.
    pub async fn callback(
        &self,
        target: CallbackTarget,
        caller: Caller,
    ) -> Result<[OwnedSemaphorePermit; 2], Refusal> {
        self.callback_to(target.address().ip(), caller).await
    }

    async fn callback_to(
        &self,
        target: IpAddr,
        Caller { class, source }: Caller,
    ) -> Result<[OwnedSemaphorePermit; 2], Refusal> {
        let level = match class {
            CallerClass::Owner => PriorityLevel::HasIdentityKey,
            CallerClass::Known | CallerClass::Stranger if source == target => {
                PriorityLevel::AtTargetAddress
            }
            CallerClass::Known | CallerClass::Stranger => PriorityLevel::Stranger,
        };
        let both = async {
            [
                self.callers.take((target, level, source.into())).await,
                self.priority_levels.take((target, level)).await,
            ]
        };
        let busy =
            |_| Refusal::RateLimited(format!("too many callbacks to {target} are under way"));
        timeout(CALLBACK_TIMEOUT, both).await.map_err(busy)
    }

    /// Waits for a permit for a caller that has answered its callback. Hold it until the join ends.
    pub async fn proven(
        &self,
        instance: &Claim,
        class: CallerClass,
    ) -> Result<OwnedSemaphorePermit, Refusal> {
        let place = self.proven.take((instance.clone(), class == CallerClass::Owner));
        let busy = |_| Refusal::RateLimited(format!("too many joins of {instance} are under way"));
        timeout(CALLBACK_TIMEOUT, place).await.map_err(busy)
    }

    /// Waits for a permit to run a join's last step. Hold it until that step ends.
    pub async fn finishing(&self) -> Result<Permit<'_>, Refusal> {
        Permit::take(&self.finishing).await
    }

    pub async fn probe(&self) -> Option<SemaphorePermit<'_>> {
        self.probes.acquire().await.ok()
    }

    /// Applies the renewal rate limit. Call this only for a join that has passed every check.
    pub fn check_renewal(&self, instance: &Claim) -> Result<(), Refusal> {
        let busy = |_| Refusal::RateLimited(format!("{instance} renews in a loop"));
        self.renewals.of(instance.clone()).try_acquire().map_err(busy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(last: u8) -> IpAddr {
        [198, 18, 0, last].into()
    }

    #[tokio::test(start_paused = true)]
    async fn callbacks_to_one_target_are_bounded_and_no_caller_takes_the_machine_s_own() {
        let (limits, mut held) = (Limits::new(true), Vec::new());
        let mut granted = async |class, source, tries| {
            let before = held.len();
            for _ in 0..tries {
                held.extend(
                    limits.callback_to(address(1), Caller { class, source: address(source) }).await,
                );
            }
            held.len() - before
        };
        assert_eq!(
            granted(CallerClass::Known, 7, 9).await,
            2,
            "one stranger leaves room for another"
        );
        assert_eq!(
            granted(CallerClass::Known, 8, 9).await + granted(CallerClass::Known, 9, 9).await,
            2
        );
        assert_eq!(granted(CallerClass::Known, 1, 9).await, 2, "at the machine's address");
        assert_eq!(granted(CallerClass::Owner, 1, 1).await, 1);
    }

    #[tokio::test(start_paused = true)]
    async fn proven_callers_are_bounded_for_each_machine_and_for_the_ledger() {
        for (is_in_cluster, most) in [(true, 16), (false, 256)] {
            let (limits, claim) = (Limits::new(is_in_cluster), "inventory/a".parse().unwrap());
            let (mut proven, mut finishing) = (Vec::new(), Vec::new());
            for _ in 0..300 {
                proven.extend(limits.proven(&claim, CallerClass::Known).await);
                finishing.extend(limits.finishing().await);
            }
            assert_eq!((proven.len(), finishing.len()), (8, most));
            assert!(limits.proven(&claim, CallerClass::Owner).await.is_ok());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_source_and_a_machine_each_have_a_budget_of_their_own() {
        let (limits, claim) =
            (Limits::new(true), |name: &str| format!("inventory/{name}").parse().unwrap());
        assert_eq!((0..20_000).filter(|_| limits.may_connect(address(1))).count(), 10_000);
        assert_eq!((0..1000).filter(|_| limits.check_renewal(&claim("a")).is_ok()).count(), 300);
        assert!(limits.may_connect(address(2)) && limits.check_renewal(&claim("b")).is_ok());
    }
}
