//! Permits for a join's last step or for a signing request, which limit memory use and the load on the ledger.

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use nodeproof_decision::Refusal;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Permit<'a> {
    permits: &'a Semaphore,
    permit: Option<SemaphorePermit<'a>>,
}

impl<'a> Permit<'a> {
    pub async fn take(permits: &'a Semaphore) -> Result<Self, Refusal> {
        match timeout(TIMEOUT, permits.acquire()).await {
            Ok(Ok(permit)) => Ok(Self { permits, permit: Some(permit) }),
            _ => Err(Refusal::RateLimited("too many joins are at their last step".into())),
        }
    }

    /// Releases the permit while `cloud` is pending, so that a slow cloud delays only the joins
    /// that need it.
    pub async fn release_while<T>(
        &mut self,
        cloud: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        let mut cloud = pin!(cloud);
        // Most joins need no cloud call, so they keep their permit and do not queue again.
        if let Some(answer) = cloud.as_mut().now_or_never() {
            return answer;
        }
        drop(self.permit.take());
        let answer = cloud.await?;
        *self = Self::take(self.permits).await?;
        Ok(answer)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_permit_serves_another_while_the_cloud_is_asked_and_is_then_waited_for_again() {
        let (permits, start) = (Semaphore::new(1), Instant::now());
        let mut permit = Permit::take(&permits).await.unwrap();
        let slow = async {
            let cloud = sleep(Duration::from_secs(1)).map(Ok);
            permit.release_while(cloud).await.unwrap();
            start.elapsed().as_secs()
        };
        let other = async {
            let (_permit, got) = (Permit::take(&permits).await.unwrap(), start.elapsed().as_secs());
            sleep(Duration::from_secs(5)).await;
            got
        };
        assert_eq!(tokio::join!(slow, other), (5, 0));
        assert!(Permit::take(&permits).await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn one_with_nothing_to_ask_keeps_its_permit() {
        let permits = Semaphore::new(1);
        let mut permit = Permit::take(&permits).await.unwrap();
        let (other, own) =
            tokio::join!(Permit::take(&permits), permit.release_while(async { Ok(()) }));
        assert!(other.is_err() && own.is_ok());
    }
}
