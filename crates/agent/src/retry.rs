//! Retries after retryable errors, logs why it is waiting, and stops at once on any other error.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use nodeproof_protocol::message::Refused;
use nodeproof_system::Backoff;
use tokio::time::{Instant, sleep, timeout_at};

use crate::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// With this cap, a node recovers within seconds after an outage ends, and 5,000 waiting nodes send
/// 450 requests a second.
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

pub struct Retry<'a> {
    /// Without a deadline, each step is tried once.
    deadline: Option<Instant>,
    backoff: Backoff,
    /// The longest `Retry-After` that a verifier has sent since the last wait.
    retry_after: Duration,
    log_line: &'a (dyn Fn(&str) + Sync),
    /// Holds the latest reason for waiting, for each verifier address.
    reasons: Vec<String>,
    latest_refusal: Option<Refused>,
    pub(crate) step: Step,
}

/// Describes what the current attempt is waiting for.
#[derive(Clone, Default)]
pub(crate) struct Step(Arc<Mutex<&'static str>>);

impl Step {
    pub fn set(&self, doing: &'static str) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = doing;
    }

    fn get(&self) -> &'static str {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<'a> Retry<'a> {
    /// A timeout of zero tries everything once.
    pub fn new(timeout: Duration, log_line: &'a (dyn Fn(&str) + Sync)) -> Self {
        const YEAR: Duration = Duration::from_secs(365 * 86_400);
        let deadline = (!timeout.is_zero()).then(|| Instant::now() + timeout.min(YEAR));
        Self {
            deadline,
            backoff: Backoff::with_jitter(FIRST_PAUSE, LONGEST_PAUSE),
            retry_after: Duration::ZERO,
            log_line,
            reasons: Vec::new(),
            latest_refusal: None,
            step: Step::default(),
        }
    }

    /// Retries `step` after retryable errors. `doing` describes the step in the error message if
    /// the timeout expires during it.
    pub async fn until_ok<T, F>(
        &mut self,
        doing: &str,
        mut step: impl FnMut() -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        loop {
            match self.within(step(), || Some(format!("--timeout ran out while {doing}"))).await? {
                Err(error) if error.is_retryable() => self.reasons = vec![error.to_string()],
                done => {
                    self.reasons.clear();
                    return done;
                }
            }
            self.wait().await?;
        }
    }

    /// Tries `servers` in order. An untrusted server may just be an old address that was
    /// reassigned, so that error is final only if every server is untrusted.
    pub async fn on_any<T, F>(
        &mut self,
        servers: &[SocketAddr],
        mut step: impl FnMut(SocketAddr) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        loop {
            let mut untrusted = 0;
            for (index, &server) in servers.iter().enumerate() {
                self.step.set("connecting");
                let unfinished =
                    || Some(format!("{server}: --timeout ran out while {}", self.step.get()));
                let error = match self.within(step(server), unfinished).await? {
                    Ok(done) => return Ok(done),
                    Err(error) => error,
                };
                let is_untrusted = matches!(error, Error::Untrusted { .. });
                untrusted += usize::from(is_untrusted);
                if untrusted == servers.len() || !(is_untrusted || error.is_retryable()) {
                    return Err(error);
                }
                self.reasons.resize(servers.len(), String::new());
                self.reasons[index] = error.to_string();
                let asked = error.refusal().and_then(|refused| refused.retry_after).unwrap_or(0);
                self.retry_after = self.retry_after.max(Duration::from_secs(asked.into()));
                self.latest_refusal = error.refusal().cloned().or(self.latest_refusal.take());
            }
            self.wait().await?;
        }
    }

    async fn wait(&mut self) -> Result<(), Error> {
        if self.deadline.is_none() {
            return Err(self.gave_up(None));
        }
        for reason in &self.reasons {
            (self.log_line)(&format!("waiting: {reason}"));
        }
        // Machines that were given the same Retry-After must not all come back at that moment.
        let asked = std::mem::take(&mut self.retry_after).mul_f64(1.0 + fastrand::f64());
        let pause = self.backoff.next_delay().max(asked.min(LONGEST_PAUSE));
        self.within(sleep(pause), || None).await
    }

    async fn within<T>(
        &self,
        step: impl Future<Output = T>,
        unfinished: impl Fn() -> Option<String>,
    ) -> Result<T, Error> {
        match self.deadline {
            Some(deadline) => {
                timeout_at(deadline, step).await.map_err(|_| self.gave_up(unfinished()))
            }
            None => Ok(step.await),
        }
    }

    fn gave_up(&self, unfinished: Option<String>) -> Error {
        let known = self.reasons.iter().filter(|reason| !reason.is_empty()).cloned();
        let reasons = Vec::from_iter(known.chain(unfinished)).join("\n");
        Error::GaveUp { reasons, latest_refusal: self.latest_refusal.clone() }
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    const MINUTES_10: Duration = Duration::from_secs(600);

    fn refused(server: SocketAddr, retry: bool) -> Error {
        let refused = Refused {
            reason: "why".into(),
            retry,
            message: "Fix.".into(),
            audit_id: None,
            retry_after: None,
        };
        Error::Refused { server, refused }
    }

    /// Returns the exit code, and the port and time of each try.
    async fn run(timeout: Duration, fail: fn(SocketAddr) -> Error) -> (u8, Vec<(u16, Duration)>) {
        let (start, tried) = (Instant::now(), Mutex::new(Vec::new()));
        let servers = ["[::1]:1", "[::1]:2"].map(|server| server.parse().unwrap());
        let step = |server: SocketAddr| {
            tried.lock().unwrap().push((server.port(), start.elapsed()));
            async move { Err::<(), _>(fail(server)) }
        };
        let error = Retry::new(timeout, &|_| {}).on_any(&servers, step).await.unwrap_err();
        (error.exit_code(), tried.into_inner().unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn what_is_retryable_is_tried_in_turn_with_jitter_until_the_timeout() {
        let start = Instant::now();
        let (code, tried) = run(MINUTES_10, |server| refused(server, true)).await;
        assert_eq!((code, start.elapsed()), (3, MINUTES_10));
        assert!(tried.chunks(2).all(|round| (round[0].0, round[1].0) == (1, 2)));
        let pauses: Vec<_> =
            tried.windows(2).map(|pair| pair[1].1 - pair[0].1).skip(21).step_by(2).collect();
        assert!(pauses.iter().all(|pause| (7_500..=15_001).contains(&pause.as_millis())));
        assert!(pauses.iter().any(|pause| *pause != pauses[0]));
    }

    #[tokio::test(start_paused = true)]
    async fn a_verifier_that_asks_for_a_pause_gets_it() {
        let busy = |server| {
            let refused = Refused {
                retry_after: Some(3),
                ..refused(server, true).refusal().unwrap().clone()
            };
            Error::Refused { server, refused }
        };
        let (_, tried) = run(Duration::from_secs(7), busy).await;
        assert!(tried[1].1.is_zero() && tried[2].1 >= Duration::from_secs(3), "{tried:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_final_refusal_ends_at_once_and_a_zero_timeout_tries_each_once() {
        assert_eq!(
            run(MINUTES_10, |server| refused(server, false)).await,
            (1, vec![(1, Duration::ZERO)])
        );
        let (code, tried) = run(Duration::ZERO, |server| refused(server, true)).await;
        assert_eq!((code, tried.len()), (3, 2));
    }

    #[tokio::test(start_paused = true)]
    async fn one_untrusted_address_does_not_end_the_join_but_all_of_them_do() {
        let one = |server: SocketAddr| match server.port() {
            1 => Error::Untrusted { server, problem: "" },
            _ => refused(server, true),
        };
        assert_eq!(run(MINUTES_10, one).await.0, 3);
        let (code, tried) =
            run(MINUTES_10, |server| Error::Untrusted { server, problem: "" }).await;
        assert_eq!((code, tried.len()), (1, 2));
    }
}
