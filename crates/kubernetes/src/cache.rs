//! Caches the objects that a watch has seen. A cache that has not loaded yet or has lost its watch
//! reports that it is not live, so that callers do not mistake it for an empty cache.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

use crate::WatchStatus;

/// Entries are keyed by name or by `NAMESPACE/NAME`. Dropping the cache stops the watch.
pub struct Cache<V> {
    shared: Arc<Shared<V>>,
    _watch: JoinSet<()>,
}

struct Shared<V> {
    entries: RwLock<HashMap<String, V>>,
    status: WatchStatus,
}

impl<V: Clone + PartialEq + Send + Sync + 'static> Cache<V> {
    /// Caches the result of `project` for each object. `changing` is called as each change becomes
    /// visible, with the value that was replaced.
    pub(crate) fn watch<K>(
        what: &str,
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
        what: &str,
        api: Api<K>,
        selection: watcher::Config,
        project: impl Fn(K) -> Option<V> + Send + Sync + 'static,
        changing: impl Fn(Option<&V>) + Send + Sync + 'static,
    ) -> Self
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let shared =
            Arc::new(Shared { entries: RwLock::default(), status: WatchStatus::default() });
        let (events, filled) = (shared.status.watch(what, api, selection), shared.clone());
        let mut task = JoinSet::new();
        task.spawn(async move { filled.follow(events, project, changing).await });
        Self { shared, _watch: task }
    }

    pub fn is_live(&self) -> bool {
        self.shared.status.is_live()
    }

    /// Returns how many times the watch has failed or restarted, as it does after etcd is restored.
    pub fn breaks(&self) -> u64 {
        self.shared.status.breaks()
    }

    /// Returns whether the cache is live or becomes live within the given timeout.
    pub async fn becomes_live(&self, time_limit: Duration) -> bool {
        tokio::time::timeout(time_limit, self.shared.status.becomes_live()).await.is_ok()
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
    async fn follow<K: Resource>(
        &self,
        events: impl Stream<Item = Event<K>>,
        project: impl Fn(K) -> Option<V>,
        changing: impl Fn(Option<&V>),
    ) {
        let (mut events, mut listed) = (std::pin::pin!(events), HashMap::new());
        while let Some(event) = events.next().await {
            let (key, value) = match event {
                Event::Apply(object) => (key(&object), project(object)),
                Event::Delete(object) => (key(&object), None),
                Event::Init => {
                    listed.clear();
                    continue;
                }
                Event::InitApply(object) => {
                    let key = key(&object);
                    listed.extend(project(object).map(|value| (key, value)));
                    continue;
                }
                Event::InitDone => {
                    let mut entries = self.write();
                    let before = std::mem::replace(&mut *entries, std::mem::take(&mut listed));
                    self.status.set_live();
                    let replaced =
                        before.iter().filter(|(key, old)| entries.get(*key) != Some(old));
                    replaced.map(|(_, old)| Some(old)).chain([None]).for_each(&changing);
                    continue;
                }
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
