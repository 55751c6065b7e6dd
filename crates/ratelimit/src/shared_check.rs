//! Shares one check among the callers that wait for it together.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// Runs one check for all callers that wait together, at most once a second. A caller only gets the
/// result of a check that began after it asked.
#[derive(Default)]
pub struct SharedCheck(tokio::sync::Mutex<Option<(Instant, bool)>>);

impl SharedCheck {
    pub async fn passes(&self, check: impl Future<Output = bool>) -> bool {
        let asked = Instant::now();
        let mut last = self.0.lock().await;
        match *last {
            Some((began, passed)) if began > asked => return passed,
            Some((began, _)) => sleep_until(began + Duration::from_secs(1)).await,
            None => {}
        }
        // A check that is cancelled halfway counts as a check that failed.
        let (_, passed) = last.insert((Instant::now(), false));
        *passed = check.await;
        *passed
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn those_who_wait_together_share_a_check_that_began_after_they_asked() {
        let (shared, start) = (Arc::new(SharedCheck::default()), Instant::now());
        let (began, mut callers) = (Arc::new(Mutex::new(Vec::new())), tokio::task::JoinSet::new());
        for n in 0..1000 {
            let (shared, began) = (shared.clone(), began.clone());
            callers.spawn(async move {
                sleep(Duration::from_millis(n / 2)).await;
                let check = async {
                    let at = start.elapsed().as_millis();
                    began.lock().unwrap().push(at);
                    sleep(Duration::from_millis(100)).await;
                    at == 0
                };
                shared.passes(check).await
            });
        }
        assert_eq!(callers.join_all().await.into_iter().filter(|passed| *passed).count(), 1);
        assert_eq!(*began.lock().unwrap(), [0, 1000]);
    }
}
