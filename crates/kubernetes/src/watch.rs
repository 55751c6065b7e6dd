//! A watch that never ends, and that says whether its consumer is up to date.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use nodeproof_system::Backoff;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::cluster::chain;

/// Each watch request lasts this long. A stalled watch is detected five seconds later.
const WATCH_SECONDS: u32 = 10;

const FIRST_PAUSE: Duration = Duration::from_millis(250);

const LONGEST_PAUSE: Duration = Duration::from_secs(4);

#[derive(Clone, Default)]
pub struct WatchStatus {
    is_live: watch::Sender<bool>,
    breaks: Arc<AtomicU64>,
}

impl WatchStatus {
    /// Lists again after every failure, since only a list shows when the consumer is up to date
    /// again. The consumer calls [`Self::set_live`] once it has taken in `Event::InitDone`.
    pub(crate) fn watch<K>(
        &self,
        what: &str,
        api: Api<K>,
        selection: watcher::Config,
    ) -> impl Stream<Item = Event<K>> + Send + use<K>
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let start =
            move || watcher::watcher(api.clone(), selection.clone().timeout(WATCH_SECONDS)).boxed();
        let state = (what.to_owned(), self.clone(), start(), start, None::<Backoff>);
        stream::unfold(state, move |(what, status, mut events, start, mut backoff)| async move {
            loop {
                let failure = match events.next().await {
                    Some(Ok(event)) => {
                        if matches!(event, Event::Init) {
                            status.set_broken();
                        }
                        return Some((event, (what, status, events, start, backoff)));
                    }
                    Some(Err(error)) => chain(&error),
                    None => "the watch ended".into(),
                };
                // Only the first failure of an outage is logged.
                if status.set_broken() {
                    backoff = None;
                }
                let backoff = backoff.get_or_insert_with(|| {
                    tracing::warn!("cannot watch {what}: {failure}");
                    Backoff::new(FIRST_PAUSE, LONGEST_PAUSE)
                });
                backoff.wait().await;
                events = start();
            }
        })
    }

    pub fn is_live(&self) -> bool {
        *self.is_live.borrow()
    }

    pub async fn becomes_live(&self) {
        let _never_closed = self.is_live.subscribe().wait_for(|is_live| *is_live).await.is_ok();
    }

    pub(crate) fn breaks(&self) -> u64 {
        self.breaks.load(Ordering::Relaxed)
    }

    pub(crate) fn set_live(&self) {
        self.is_live.send_replace(true);
    }

    /// Returns whether the watch was live.
    fn set_broken(&self) -> bool {
        self.breaks.fetch_add(1, Ordering::Relaxed);
        self.is_live.send_replace(false)
    }
}
