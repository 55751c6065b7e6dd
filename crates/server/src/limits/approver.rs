//! Limits on the signing requests that a replica works on at once.

use nodeproof_decision::Refusal;
use nodeproof_ratelimit::KeyedSemaphore;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::permit::Permit;

/// Each request makes calls to the API server, and with the joins' calls they must fit in its queues.
const AT_ONCE: usize = 32;
/// An honest kubelet has two requests open. With no limit, one node could fill the queue that joins wait behind.
const AT_ONCE_PER_REQUESTER: usize = 4;

pub struct ApproverLimits {
    all: Semaphore,
    by_requester: KeyedSemaphore<String>,
}

impl Default for ApproverLimits {
    fn default() -> Self {
        Self {
            all: Semaphore::new(AT_ONCE),
            by_requester: KeyedSemaphore::new(AT_ONCE_PER_REQUESTER),
        }
    }
}

impl ApproverLimits {
    /// Waits for the permits to work on one request. Returns `None` if the wait is too long, and at once if the
    /// requester has too many in work.
    pub async fn take(&self, requester: &str) -> Option<(OwnedSemaphorePermit, Permit<'_>)> {
        Some((self.by_requester.try_take(requester.into())?, Permit::take(&self.all).await.ok()?))
    }

    /// Returns whether this replica has no time for another replica's requests.
    pub fn is_busy(&self) -> bool {
        self.all.available_permits() < AT_ONCE / 2
    }

    /// Waits until every request that is queued now has been taken up.
    pub async fn wait_for_queue(&self) -> Result<(), Refusal> {
        Permit::take(&self.all).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn one_requester_s_flood_delays_no_other_request_and_no_join() {
        let limits = ApproverLimits::default();
        let flood = join_all((0..100).map(|_| limits.take("flood"))).await;
        assert_eq!(flood.iter().flatten().count(), 4);
        assert!(!limits.is_busy());
        assert!(matches!(limits.take("other").now_or_never(), Some(Some(_))));
        assert_eq!(limits.wait_for_queue().now_or_never(), Some(Ok(())));
    }

    #[tokio::test(start_paused = true)]
    async fn a_join_waits_behind_the_requests_that_are_queued() {
        let (limits, names) =
            (ApproverLimits::default(), Vec::from_iter((0..32).map(|n| n.to_string())));
        let mut in_work = join_all(names.iter().map(|name| limits.take(name))).await;
        let (mut queued, mut join) = (pin!(limits.take("queued")), pin!(limits.wait_for_queue()));
        assert!(limits.is_busy() && queued.as_mut().now_or_never().is_none());
        assert_eq!(join.as_mut().now_or_never(), None);

        in_work.pop();
        let taken = queued.await;
        assert_eq!(join.as_mut().now_or_never(), None);
        drop(taken);
        assert_eq!(join.await, Ok(()));
    }
}
