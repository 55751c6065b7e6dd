//! Coalesces the lookups of concurrent joins. No answer is older than its request.
//!
//! A few instances are read one by one. More instances share a coalesced list call, which pages
//! through the cloud's list at a cost that does not grow with the number of claims. A request that
//! arrives during that call can be answered by any page that is fetched after the request arrived,
//! so a flood that keeps list calls running starves nobody.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::join_all;
use nodeproof_protocol::CloudInstance;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

use super::pages::{MAX_PAGES, too_many_pages};
use super::{Account, Server};
use crate::CallError;

/// The queue holds more than the verifier's connections and its garbage collector can submit
/// together, so that unknown callers cannot fill it.
const MAX_QUEUED: usize = 32_768;
/// This is well below the time for which an agent waits for a reply.
const TIMEOUT: Duration = Duration::from_secs(15);
/// Up to this many instances are read one by one, since a list of unknown length may cost more.
const MAX_SINGLE_READS: usize = 3;
/// Once a request has waited this long, single calls are not keeping up.
const BACKLOG: Duration = Duration::from_secs(3);

/// A call by ID for this many instances shows a storm. The next call then waits up to `FILL_TIME`
/// for more, so that a storm takes few calls.
const STORM: usize = 20;
const FILL_TIME: Duration = Duration::from_millis(500);

type Answer = Result<Option<Server>, CallError>;

pub(super) struct Coalescer {
    pub account: Box<dyn Account>,
    state: Mutex<State>,
    arrived: Notify,
}

#[derive(Default)]
struct State {
    /// The oldest request comes first.
    waiting: Vec<Request>,
    /// This is the sequence number of the latest request.
    latest: u64,
    is_served: bool,
    fills_until: Option<Instant>,
    /// This records how many pages each list scope had when it was last read, if that was more than
    /// `MAX_SINGLE_READS`.
    pages: HashMap<String, usize>,
}

struct Request {
    number: u64,
    since: Instant,
    place: String,
    instance: CloudInstance,
    reply: oneshot::Sender<Answer>,
}

impl Coalescer {
    pub fn new(account: Box<dyn Account>) -> Arc<Self> {
        Arc::new(Self { account, state: Mutex::default(), arrived: Notify::new() })
    }

    pub async fn look_up(self: &Arc<Self>, instance: &CloudInstance) -> Answer {
        let Some(place) = self.account.place(instance) else { return Ok(None) };
        let (reply, answer) = oneshot::channel();
        {
            let mut state = self.state();
            if state.waiting.len() >= MAX_QUEUED {
                return Err(CallError::Throttled("too many lookups are waiting".into()));
            }
            state.latest += 1;
            let number = state.latest;
            state.waiting.push(Request {
                number,
                since: Instant::now(),
                place,
                instance: instance.clone(),
                reply,
            });
            self.arrived.notify_one();
            if !std::mem::replace(&mut state.is_served, true) {
                tokio::spawn(self.clone().serve_and_restart_on_panic());
            }
        }
        if let Ok(Ok(answer)) = timeout(TIMEOUT, answer).await {
            return answer;
        }
        let cause = format!("the lookup timed out after {TIMEOUT:?}");
        Err(if self.account.is_held_back() {
            CallError::Throttled(cause)
        } else {
            CallError::Failed(cause)
        })
    }

    /// Looks up an instance by a call that cannot skip it.
    pub async fn look_up_directly(self: &Arc<Self>, instance: &CloudInstance) -> Answer {
        match self.account.ids_per_list() {
            Some(_) => self.look_up(instance).await,
            None => self.account.get(instance).await,
        }
    }

    /// Restarts `serve` after a panic, so that one unexpected reply does not end all lookups. The
    /// requests that were waiting get a retryable error.
    async fn serve_and_restart_on_panic(self: Arc<Self>) {
        while tokio::spawn(self.clone().serve()).await.is_err_and(|error| error.is_panic()) {
            self.state().waiting.clear();
        }
    }

    async fn serve(self: Arc<Self>) {
        while let Some((place, most_by_id)) = self.next_list_scope() {
            self.account.ready().await;
            if let Some(most) = self.account.ids_per_list() {
                self.list_by_id(&place, most).await;
                continue;
            }
            let (wanted, as_of) = self.wanted(&place);
            let single_reads = self.account.single_reads();
            if wanted.len() > most_by_id && single_reads.is_none() {
                self.run_list_call(&place, wanted, as_of).await;
            } else {
                join_all(
                    wanted
                        .iter()
                        .take(single_reads.unwrap_or(MAX_SINGLE_READS))
                        .map(|instance| self.get(instance, as_of)),
                )
                .await;
            }
        }
    }

    async fn list_by_id(&self, place: &str, most: usize) {
        let fills_until = self.state().fills_until.unwrap_or_else(Instant::now);
        while Instant::now() < fills_until && self.state().waiting.len() < most {
            let _is_checked_again = timeout_at(fills_until, self.arrived.notified()).await;
        }
        let (wanted, as_of) = self.wanted(place);
        if wanted.len() >= STORM {
            self.state().fills_until = Some(Instant::now() + FILL_TIME);
        }
        // An empty filter would list the whole account.
        if !wanted.is_empty() {
            self.run_list_call(place, wanted, as_of).await;
        }
    }

    async fn get(&self, instance: &CloudInstance, as_of: u64) {
        let answer = self.account.get(instance).await;
        self.answer(as_of, |request| (request.instance == *instance).then(|| answer.clone()));
    }

    async fn run_list_call(&self, place: &str, mut wanted: Vec<CloudInstance>, began: u64) {
        let asked: HashSet<_> = wanted.iter().cloned().collect();
        let (mut as_of, mut cursor) = (began, None);
        let mut missing = Err(too_many_pages());
        for count in 1..=MAX_PAGES {
            let page = match self.account.list(&wanted, cursor.as_deref()).await {
                Ok(page) => page,
                // The remaining requests get the error, because a partial list would make live
                // instances look absent.
                Err(error) => {
                    missing = Err(error);
                    break;
                }
            };
            let found: HashMap<_, _> =
                page.servers.iter().map(|server| (&server.id, server)).collect();
            self.answer(as_of, |request| {
                found.get(&request.instance).map(|server| Ok(Some((*server).clone())))
            });
            (wanted, as_of) = self.wanted(place);
            cursor = page.next;
            self.record_page_count(place, count, cursor.is_none());
            if cursor.is_none() {
                missing = Ok(None);
            }
            if cursor.is_none() || wanted.is_empty() {
                break;
            }
        }
        self.answer(began, |request| asked.contains(&request.instance).then(|| missing.clone()));
    }

    /// Returns the list scope of the oldest request, so that no list scope starves. Also returns
    /// the largest number of its instances that are better read one by one.
    fn next_list_scope(&self) -> Option<(String, usize)> {
        let mut state = self.state();
        state.waiting.retain(|request| !request.reply.is_closed());
        state.is_served = !state.waiting.is_empty();
        let Request { place, since, .. } = state.waiting.first()?;
        let pages = state.pages.get(place).filter(|_| since.elapsed() < BACKLOG);
        Some((place.clone(), pages.copied().unwrap_or(MAX_SINGLE_READS)))
    }

    /// Returns the instances that requests in this list scope wait for, and the number of the
    /// latest request that a call starting now may answer.
    fn wanted(&self, place: &str) -> (Vec<CloudInstance>, u64) {
        let mut state = self.state();
        state.waiting.retain(|request| !request.reply.is_closed());
        let mut seen = HashSet::new();
        let wanted = state
            .waiting
            .iter()
            .filter(|request| request.place == place && seen.insert(&request.instance));
        (
            wanted
                .take(self.account.ids_per_list().unwrap_or(usize::MAX))
                .map(|request| request.instance.clone())
                .collect(),
            state.latest,
        )
    }

    fn answer(&self, as_of: u64, answer: impl Fn(&Request) -> Option<Answer>) {
        let mut state = self.state();
        for request in std::mem::take(&mut state.waiting) {
            match (request.number <= as_of).then(|| answer(&request)).flatten() {
                // Sending fails if the join has ended, and then no answer is needed.
                Some(answer) => drop(request.reply.send(answer)),
                None => state.waiting.push(request),
            }
        }
    }

    fn record_page_count(&self, place: &str, pages: usize, is_whole: bool) {
        let known = &mut self.state().pages;
        if pages > known.get(place).copied().unwrap_or(MAX_SINGLE_READS)
            || is_whole && known.contains_key(place)
        {
            known.insert(place.into(), pages.max(MAX_SINGLE_READS));
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests;
