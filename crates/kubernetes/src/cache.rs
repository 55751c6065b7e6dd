//! Caches the objects that a watch has seen. A cache that has not loaded yet or has lost its watch
//! reports that it is not live, so that callers do not mistake it for an empty cache.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use futures_util::TryStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::cluster::chain;

/// Each watch request lasts this long. A stalled watch is detected five seconds later.
const WATCH_SECONDS: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

/// Entries are keyed by name or by `NAMESPACE/NAME`. Dropping the cache stops the watch.
pub struct Cache<V> {
    shared: Arc<Shared<V>>,
    _watch: JoinSet<()>,
}

struct Shared<V> {
    entries: RwLock<HashMap<String, V>>,
    is_live: watch::Sender<bool>,
    breaks: AtomicU64,
}

impl<V: Clone + PartialEq + Send + Sync + 'static> Cache<V> {
    /// Caches the result of `project` for each object. `changing` is called as each change becomes
    /// visible, with the value that was replaced.
    pub(crate) fn watch<K>(
        what: &'static str,
        api: Api<K>,
        project: impl Fn(K) -> Option<V> + Send + Sync + 'static,
        changing: impl Fn(Option<&V>) + Send + Sync + 'static,
    ) -> Self
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        Self::watch_selected(what, api, watcher::Config::default(), project, changing)
    }

    pub(crate) fn watch_selected<K>(
        what: &'static str,
        api: Api<K>,
        selection: watcher::Config,
        project: impl Fn(K) -> Option<V> + Send + Sync + 'static,
        changing: impl Fn(Option<&V>) + Send + Sync + 'static,
    ) -> Self
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let shared = Arc::new(Shared {
            entries: RwLock::default(),
            is_live: watch::Sender::new(false),
            breaks: 0.into(),
        });
        let (filled, mut task) = (shared.clone(), JoinSet::new());
        task.spawn(async move {
            let mut pause = Duration::ZERO;
            // Every failure restarts with a new list call, because only a complete list shows when
            // the cache is up to date again.
            loop {
                let failure =
                    filled.follow(api.clone(), selection.clone(), &project, &changing).await;
                filled.breaks.fetch_add(1, Ordering::Relaxed);
                if filled.is_live.send_replace(false) || pause.is_zero() {
                    tracing::warn!("cannot watch {what}: {failure}");
                    pause = FIRST_PAUSE;
                }
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
        });
        Self { shared, _watch: task }
    }

    pub fn is_live(&self) -> bool {
        *self.shared.is_live.borrow()
    }

    /// Returns how many times the watch has failed or restarted, as it does after etcd is restored.
    pub fn breaks(&self) -> u64 {
        self.shared.breaks.load(Ordering::Relaxed)
    }

    /// Returns whether the cache is live or becomes live within the given timeout.
    pub async fn becomes_live(&self, patience: Duration) -> bool {
        let mut is_live = self.shared.is_live.subscribe();
        tokio::time::timeout(patience, is_live.wait_for(|is_live| *is_live)).await.is_ok()
    }

    /// Returns the last value that was seen, even if the cache is not live.
    pub fn get(&self, key: &str) -> Option<V> {
        self.shared.read().get(key).cloned()
    }

    pub fn values(&self) -> Vec<V> {
        self.shared.read().values().cloned().collect()
    }
}

impl<V: PartialEq> Shared<V> {
    /// Returns why the watch ended.
    async fn follow<K>(
        &self,
        api: Api<K>,
        selection: watcher::Config,
        project: &impl Fn(K) -> Option<V>,
        changing: &impl Fn(Option<&V>),
    ) -> String
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let events = watcher::watcher(api, selection.timeout(WATCH_SECONDS));
        let (mut events, mut listed) = (std::pin::pin!(events), HashMap::new());
        loop {
            let (key, value) = match events.try_next().await {
                Ok(Some(Event::Apply(object))) => (key(&object), project(object)),
                Ok(Some(Event::Delete(object))) => (key(&object), None),
                Ok(Some(Event::Init)) => {
                    self.breaks.fetch_add(1, Ordering::Relaxed);
                    self.is_live.send_replace(false);
                    listed.clear();
                    continue;
                }
                Ok(Some(Event::InitApply(object))) => {
                    let key = key(&object);
                    listed.extend(project(object).map(|value| (key, value)));
                    continue;
                }
                Ok(Some(Event::InitDone)) => {
                    let mut entries = self.write();
                    let before = std::mem::replace(&mut *entries, std::mem::take(&mut listed));
                    self.is_live.send_replace(true);
                    let replaced =
                        before.iter().filter(|(key, old)| entries.get(*key) != Some(old));
                    replaced.map(|(_, old)| Some(old)).chain([None]).for_each(changing);
                    continue;
                }
                Ok(None) => return "the watch ended".into(),
                Err(error) => return chain(&error),
            };
            let mut entries = self.write();
            if entries.get(&key) != value.as_ref() {
                changing(entries.remove(&key).as_ref());
                entries.extend(value.map(|value| (key, value)));
            }
        }
    }

    fn read(&self) -> RwLockReadGuard<'_, HashMap<String, V>> {
        self.entries.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, HashMap<String, V>> {
        self.entries.write().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) fn key(object: &impl Resource) -> String {
    let name = object.meta().name.clone().unwrap_or_default();
    object.meta().namespace.as_ref().map_or(name.clone(), |namespace| format!("{namespace}/{name}"))
}
