//! Shares the STS quota fairly among callers that are not authenticated yet.
//!
//! Each caller has at most one request in the queue, however many it sends, so a node waits behind
//! the other callers and not behind all of their requests. A caller that is alone gets the whole
//! rate, which many nodes behind one address need. A caller whose evidence keeps failing moves to a
//! slower priority level.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use nodeproof_decision::Refusal;
use nodeproof_protocol::CloudInstance;
use nodeproof_ratelimit::{KeyedRateLimiter, KeyedSemaphore, RateLimiter, Source};
use tokio::time::{Instant, timeout};

use crate::{Caller, CallerClass};

/// The slow priority level and the burst each add a tenth of the configured rate.
const TENTH: u32 = 10;
/// A caller may fail this many times, and then once a second, before it is slowed down. An honest
/// agent rarely fails.
const FAILURE_BURST: u32 = 20;

/// Identifies a caller, as far as callers can be told apart before STS has answered.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum CallerKey {
    /// The caller has this machine's registered identity key, so no pod at the same address can use
    /// up its permits.
    Owner(CloudInstance),
    /// The caller is known by its source address, and by the machine whose signed identity document
    /// it showed, if any.
    At(Source, Option<CloudInstance>),
}

pub struct FairQueue {
    open: RateLimiter,
    slow: RateLimiter,
    places: KeyedSemaphore<CallerKey>,
    failures: KeyedRateLimiter<CallerKey>,
    /// The quota applies to the whole account, so each call takes one permit for each replica.
    pub replicas: AtomicUsize,
}

impl CallerKey {
    pub fn new(caller: Caller, claim: &CloudInstance, has_document: bool) -> Self {
        match caller.class {
            CallerClass::Owner => Self::Owner(claim.clone()),
            CallerClass::Known | CallerClass::Stranger => {
                Self::At(caller.source.into(), has_document.then(|| claim.clone()))
            }
        }
    }
}

impl FairQueue {
    pub fn new(calls_per_second: u32) -> Self {
        let tenth = calls_per_second.div_ceil(TENTH);
        Self {
            open: RateLimiter::new(Duration::from_secs(1) / calls_per_second, tenth),
            slow: RateLimiter::per_second(tenth),
            replicas: 1.into(),
            places: KeyedSemaphore::new(1),
            failures: KeyedRateLimiter::new(Duration::from_secs(1), FAILURE_BURST),
        }
    }

    pub async fn call<T>(
        &self,
        caller_key: CallerKey,
        time_limit: Duration,
        call: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        let busy = || Refusal::RateLimited("too many claims are waiting for STS".into());
        let (deadline, failures) =
            (Instant::now() + time_limit, self.failures.of(caller_key.clone()));
        let place = timeout(time_limit, self.places.take(caller_key)).await.map_err(|_| busy())?;
        let limiter = if failures.is_exhausted() { &self.slow } else { &self.open };
        let permits = self.replicas.load(Ordering::Relaxed);
        limiter
            .permits(permits as u32, deadline.duration_since(Instant::now()))
            .await
            .map_err(|_| busy())?;
        drop(place);

        let result = call.await;
        if let Err(
            Refusal::BadEvidence(_)
            | Refusal::UnknownCredentials(_)
            | Refusal::EvidenceOfAnother { .. },
        ) = &result
        {
            // The failure bucket may go into debt, so that a flooding caller does not return to the
            // normal priority level between two failures.
            let _ = failures.reserve(time_limit);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};
    use std::sync::Arc;

    use tokio::task::JoinSet;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);

    fn at(n: u32) -> CallerKey {
        CallerKey::At(IpAddr::from(Ipv4Addr::from(0xc612_0000 + n)).into(), None)
    }

    /// Returns how long the caller waited for its call, or `None` if the call was never made.
    async fn ask(
        queue: Arc<FairQueue>,
        caller_key: CallerKey,
        is_honest: bool,
    ) -> Option<Duration> {
        let (start, mut called) = (Instant::now(), None);
        let call = async {
            called = Some(start.elapsed());
            if is_honest { Ok(()) } else { Err(Refusal::BadEvidence(String::new())) }
        };
        let _ = queue.call(caller_key, TIMEOUT, call).await;
        called
    }

    async fn served(all: JoinSet<Option<Duration>>) -> usize {
        all.join_all().await.into_iter().flatten().count()
    }

    #[tokio::test(start_paused = true)]
    async fn a_whole_cluster_gets_through_from_one_address_or_from_many_and_no_more() {
        for sources in [1, 6000] {
            let queue = Arc::new(FairQueue::new(500));
            let count =
                served((0..6000).map(|n| ask(queue.clone(), at(n % sources), true)).collect())
                    .await;
            assert!((5000..=5051).contains(&count), "{count}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn three_replicas_together_call_no_more_often_than_one() {
        let queue = Arc::new(FairQueue::new(500));
        queue.replicas.store(3, Ordering::Relaxed);
        let count = served((0..6000).map(|n| ask(queue.clone(), at(n), true)).collect()).await;
        assert!((5000..=5053).contains(&(3 * count)), "{count}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_delays_no_other_caller_and_gets_the_low_priority_once_it_fails() {
        for (is_honest, most) in [(true, 5051), (false, 560)] {
            let queue = Arc::new(FairQueue::new(500));
            let flood = (0..9000).map(|_| ask(queue.clone(), at(0), is_honest)).collect();
            tokio::time::sleep(Duration::from_secs(1)).await;
            let pod = Caller { class: CallerClass::Owner, source: [198, 18, 0, 0].into() };
            for other in [
                at(1),
                CallerKey::new(
                    pod,
                    &"aws/111122223333/eu-west-1/i-0000000a".parse().unwrap(),
                    false,
                ),
            ] {
                assert!(ask(queue.clone(), other, true).await.unwrap() < Duration::from_millis(10));
            }
            assert!(served(flood).await <= most);
        }
    }
}
