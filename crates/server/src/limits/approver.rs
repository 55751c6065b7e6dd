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
    /// Lets one of a requester's requests into the queue, unless it has too many there.
    pub fn try_take_for(&self, requester: &str) -> Option<OwnedSemaphorePermit> {
        self.by_requester.try_take(requester.into())
    }

    /// Waits in the queue for a permit to work on one request.
    pub async fn take(&self) -> Result<Permit<'_>, Refusal> {
        Permit::take(&self.all).await
    }

    /// Returns whether this replica has no time for another replica's requests.
    pub fn is_busy(&self) -> bool {
        self.all.available_permits() < AT_ONCE / 2
    }

    /// Waits until every request that is queued now has been taken up.
    pub async fn wait_for_queue(&self) -> Result<(), Refusal> {
        self.take().await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    #[test]
    fn one_requester_cannot_fill_the_queue() {
        let limits = ApproverLimits::default();
        let flood = Vec::from_iter((0..100).filter_map(|_| limits.try_take_for("flood")));
        assert_eq!((flood.len(), limits.try_take_for("other").is_some()), (4, true));
    }

    #[tokio::test(start_paused = true)]
    async fn a_join_waits_behind_the_requests_that_are_queued() {
        let limits = ApproverLimits::default();
        assert!(!limits.is_busy());
        let mut in_work = join_all((0..32).map(|_| limits.take())).await;
        let (mut queued, mut join) = (pin!(limits.take()), pin!(limits.wait_for_queue()));
        assert!(limits.is_busy() && queued.as_mut().now_or_never().is_none());
        assert_eq!(join.as_mut().now_or_never(), None);

        in_work.pop();
        let taken = queued.await;
        assert_eq!(join.as_mut().now_or_never(), None);
        drop(taken);
        assert_eq!(join.await, Ok(()));
    }
}
