//! Look-ups are coalesced and paced, never cached.
//!
//! One task makes the calls, one at a time. It collects the IDs for a call only just before it
//! makes it, so joins that wait together share a call, and no answer is older than its request.

use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;
use nodeproof_decision::{Presence, Refusal};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

/// Twice the largest cluster that Kubernetes supports. Past it, callers are told to come back.
const QUEUE: usize = 10_000;
/// Well inside the time for which an agent waits for a reply.
const PATIENCE: Duration = Duration::from_secs(15);
/// With pages of 1,000, these cover an account of 50,000 instances.
const EMPTY_PAGES: usize = 50;
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// After a call for this many, more are on their way; the next call waits a little longer to fill.
const STORM: usize = 20;
const FILLING: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);

/// A cloud's call for listing instances by ID.
#[async_trait]
pub trait Listing: Send + Sync + 'static {
    const IDS_PER_CALL: usize;

    /// One call. IDs that the cloud does not know are left out, and are no error.
    async fn page(&self, ids: &[String], token: Option<String>) -> Result<Page, CallError>;
}

pub struct Page {
    /// By ID.
    pub found: Vec<(String, Presence)>,
    pub next: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    #[error("calls to the cloud are throttled: {0}")]
    Throttled(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Failed(String),
}

impl From<CallError> for Refusal {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Throttled(_) => Self::RateLimited(error.to_string()),
            CallError::Forbidden(cause) | CallError::Failed(cause) => Self::CloudUnavailable(cause),
        }
    }
}

type Reply = oneshot::Sender<Result<Presence, CallError>>;
type Answers = HashMap<String, Presence>;

pub struct Batcher {
    queue: mpsc::Sender<(String, Reply)>,
}

impl Batcher {
    pub fn start<L: Listing>(listing: L, calls_per_second: u32) -> Self {
        let (queue, requests) = mpsc::channel(QUEUE);
        let interval = Duration::from_secs(1) / calls_per_second.max(1);
        let caller = Caller { listing, interval, pause: interval, next_call: Instant::now() };
        tokio::spawn(caller.run(requests));
        Self { queue }
    }

    pub async fn look_up(&self, id: &str) -> Result<Presence, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.queue
            .try_send((id.to_owned(), reply))
            .map_err(|_| Refusal::RateLimited("too many look-ups are waiting".into()))?;
        match timeout(PATIENCE, answer).await {
            Ok(Ok(answer)) => Ok(answer?),
            _ => Err(Refusal::CloudUnavailable(format!("no look-up finished in {PATIENCE:?}"))),
        }
    }
}

struct Caller<L> {
    listing: L,
    interval: Duration,
    /// `interval`, or more while the cloud throttles.
    pause: Duration,
    next_call: Instant,
}

impl<L: Listing> Caller<L> {
    async fn run(mut self, mut requests: mpsc::Receiver<(String, Reply)>) {
        let mut fills_until = Instant::now();
        while let Some(first) = requests.recv().await {
            sleep_until(self.next_call).await;
            let (mut waiting, mut next) = (HashMap::<String, Vec<Reply>>::new(), Some(first));
            while let Some((id, reply)) = next {
                if !reply.is_closed() {
                    waiting.entry(id).or_default().push(reply);
                }
                if waiting.len() == L::IDS_PER_CALL {
                    break;
                }
                next = match requests.try_recv() {
                    Err(_) if Instant::now() < fills_until => {
                        timeout_at(fills_until, requests.recv()).await.ok().flatten()
                    }
                    queued => queued.ok(),
                };
            }
            if waiting.len() >= STORM {
                fills_until = Instant::now() + FILLING;
            }
            // An empty filter would list the whole account.
            if !waiting.is_empty() {
                self.serve(waiting).await;
            }
        }
    }

    async fn serve(&mut self, waiting: HashMap<String, Vec<Reply>>) {
        let answers = self.list(&waiting.keys().cloned().collect::<Vec<_>>()).await;
        for (id, replies) in waiting {
            let answer = match &answers {
                Ok(found) => Ok(found.get(&id).cloned().unwrap_or(Presence::NotListed)),
                Err(error) => Err(error.clone()),
            };
            for reply in replies {
                // A join that has gone needs no answer.
                let _ = reply.send(answer.clone());
            }
        }
    }

    /// All pages or an error: half a list would make live instances look absent.
    async fn list(&mut self, ids: &[String]) -> Result<Answers, CallError> {
        let (mut answers, mut token) = (Answers::new(), None);
        // EC2 may cut the list into pages before it filters, so most pages can be empty.
        for _ in 0..ids.len() + EMPTY_PAGES {
            let page = self.call(ids, token).await?;
            answers.extend(page.found);
            token = page.next;
            if token.is_none() || ids.iter().all(|id| answers.contains_key(id)) {
                return Ok(answers);
            }
        }
        Err(CallError::Failed("the cloud's list has no last page".into()))
    }

    async fn call(&mut self, ids: &[String], token: Option<String>) -> Result<Page, CallError> {
        sleep_until(self.next_call).await;
        let started = Instant::now();
        let late = |_| Err(CallError::Failed(format!("the cloud was silent for {CALL_TIMEOUT:?}")));
        let page = timeout(CALL_TIMEOUT, self.listing.page(ids, token)).await.unwrap_or_else(late);
        self.pause = match page {
            Err(CallError::Throttled(_)) => (self.pause * 2).min(LONGEST_BACKOFF),
            _ => self.interval,
        };
        self.next_call = started + self.pause;
        page
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use nodeproof_protocol::ReasonCode;
    use tokio::task::JoinSet;
    use tokio::time::sleep;

    use super::*;

    type Calls = Arc<Mutex<Vec<(Instant, usize)>>>;

    /// Answers with `reply(number of earlier calls, IDs, token)`, after 30 ms.
    struct Cloud<F>(Calls, F);

    #[async_trait]
    impl<F> Listing for Cloud<F>
    where
        F: Fn(usize, &[String], Option<String>) -> Result<Page, CallError> + Send + Sync + 'static,
    {
        const IDS_PER_CALL: usize = 200;

        async fn page(&self, ids: &[String], token: Option<String>) -> Result<Page, CallError> {
            let earlier = self.0.lock().unwrap().len();
            self.0.lock().unwrap().push((Instant::now(), ids.len()));
            sleep(Duration::from_millis(30)).await;
            self.1(earlier, ids, token)
        }
    }

    fn start<F>(reply: F) -> (Arc<Batcher>, Calls)
    where
        F: Fn(usize, &[String], Option<String>) -> Result<Page, CallError> + Send + Sync + 'static,
    {
        let calls = Calls::default();
        (Arc::new(Batcher::start(Cloud(calls.clone(), reply), 10)), calls)
    }

    fn page(terminated: &[String], next: Option<&str>) -> Result<Page, CallError> {
        let found = terminated.iter().map(|id| (id.clone(), Presence::Terminated)).collect();
        Ok(Page { found, next: next.map(String::from) })
    }

    fn gaps(calls: &Calls) -> Vec<u128> {
        calls.lock().unwrap().windows(2).map(|pair| (pair[1].0 - pair[0].0).as_millis()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn joins_that_wait_together_share_paced_calls_of_at_most_200() {
        let (batcher, calls) = start(|_, ids, _| {
            page(&ids.iter().filter(|id| *id != "7").cloned().collect::<Vec<_>>(), None)
        });
        let mut joins = JoinSet::new();
        for n in 0..450 {
            let batcher = batcher.clone();
            joins.spawn(async move {
                let expected = if n == 7 { Presence::NotListed } else { Presence::Terminated };
                assert_eq!(batcher.look_up(&n.to_string()).await, Ok(expected));
            });
        }
        joins.join_all().await;
        let sizes: Vec<_> = calls.lock().unwrap().iter().map(|call| call.1).collect();
        assert!(sizes.len() <= 4 && sizes.iter().all(|size| (1..=200).contains(size)), "{sizes:?}");
        assert!(gaps(&calls).iter().all(|gap| *gap >= 100));
    }

    #[tokio::test(start_paused = true)]
    async fn a_storm_fills_its_calls_and_a_lone_join_after_it_does_not_wait() {
        let (batcher, calls) = start(|_, ids, _| page(ids, None));
        let mut joins = JoinSet::new();
        for n in 0..5000 {
            let batcher = batcher.clone();
            joins.spawn(async move { batcher.look_up(&n.to_string()).await });
            sleep(Duration::from_millis(2)).await;
        }
        joins.join_all().await;
        assert!(calls.lock().unwrap().len() <= 28);

        sleep(FILLING).await;
        let start = Instant::now();
        batcher.look_up("a").await.unwrap();
        assert_eq!(start.elapsed(), Duration::from_millis(30));
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_never_gets_the_answer_of_a_call_that_began_before_it() {
        let (batcher, _) =
            start(|earlier, ids, _| page(if earlier == 0 { &[] } else { ids }, None));
        let late = async {
            sleep(Duration::from_millis(10)).await;
            batcher.look_up("a").await
        };
        let answers = tokio::join!(batcher.look_up("a"), late);
        assert_eq!(answers, (Ok(Presence::NotListed), Ok(Presence::Terminated)));
    }

    #[tokio::test(start_paused = true)]
    async fn pages_are_followed_past_an_empty_one_and_half_a_list_is_an_error() {
        let (batcher, _) = start(|earlier, ids, token| match (earlier, token) {
            (_, None) => page(&[], Some("more")),
            (1, Some(_)) => page(ids, Some("needless")),
            (3, Some(_)) => Err(CallError::Failed("boom".into())),
            (_, Some(_)) => page(&[], Some("for ever")),
        });
        assert_eq!(batcher.look_up("a").await, Ok(Presence::Terminated));
        for _ in 0..2 {
            assert_eq!(
                batcher.look_up("a").await.unwrap_err().code(),
                ReasonCode::CloudUnavailable
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn throttling_slows_the_calls_until_one_passes() {
        let (batcher, calls) = start(|earlier, ids, _| match earlier {
            0..3 => Err(CallError::Throttled("RequestLimitExceeded".into())),
            _ => page(ids, None),
        });
        for attempt in 0..5 {
            let code = batcher.look_up("a").await.err().map(|refusal| refusal.code());
            assert_eq!(code, (attempt < 3).then_some(ReasonCode::RateLimited));
        }
        assert_eq!(gaps(&calls), [200, 400, 800, 100]);
    }
}
