//! Runs a reconciler on kube's work queue, which handles one object at a time and merges its changes.

use std::collections::HashMap;
use std::fmt::Debug;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, future};
use kube::runtime::applier;
use kube::runtime::controller::{self, Action, trigger_with};
use kube::runtime::reflector::{self, ObjectRef};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use nodeproof_system::Backoff;
use serde::de::DeserializeOwned;
use tokio_util::task::AbortOnDropHandle;

use crate::WatchStatus;
use crate::cache::key;

/// This many lookups fill one call to a cloud.
const CONCURRENCY: u16 = 200;
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// The object is reconciled again after a backoff.
#[derive(Debug, thiserror::Error)]
#[error("the object must be reconciled again")]
pub struct Requeue;

pub(crate) async fn run<K, F>(
    what: &'static str,
    api: Api<K>,
    status: &WatchStatus,
    reconcile: impl Fn(Arc<K>) -> F,
) where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    F: Future<Output = Result<(), Requeue>> + Send + 'static,
{
    let backoffs = Mutex::new(HashMap::<String, Backoff>::new());
    let backoffs = || lock(&backoffs);
    // A new list repeats every object, and an old request must not be judged a second time.
    let reconciled = Arc::new(Mutex::new(HashMap::<String, Option<String>>::new()));
    let (store, writer) = reflector::store();
    let events =
        reflector::reflector(writer, status.watch(what, api, watcher::Config::default()).map(Ok));
    let events = events.inspect_ok(|event| match event {
        // A new version of an object starts with the shortest backoff.
        Event::Apply(object) | Event::Delete(object) => drop(backoffs().remove(&key(object))),
        Event::InitDone => {
            backoffs().clear();
            status.set_live();
        }
        Event::Init | Event::InitApply(_) => {}
    });
    let retry = |object: Arc<K>, _: &Requeue, _| {
        let fresh = || Backoff::with_jitter(FIRST_RETRY, LONGEST_RETRY);
        Action::requeue(backoffs().entry(key(&*object)).or_insert_with(fresh).next_delay())
    };
    let reconcile = |object: Arc<K>, _| {
        let (name, version, reconciled) =
            (key(&*object), object.resource_version(), reconciled.clone());
        // kube polls every reconciliation whenever one of them wakes. A task's handle is cheap to poll.
        let work = AbortOnDropHandle::new(tokio::spawn(reconcile(object)));
        Box::pin(async move {
            // The task is cancelled only when the runtime shuts down.
            work.await.unwrap_or_else(|error| {
                error.try_into_panic().map_or(Err(Requeue), |cause| resume_unwind(cause))
            })?;
            lock(&reconciled).insert(name, version);
            Ok(Action::await_change())
        })
    };
    // The store shows a new list only once that is complete, so its objects are queued then.
    let (listed, reconciled) = (store.clone(), reconciled.clone());
    let changed = events.map_ok(move |event| match event {
        Event::Apply(object) => vec![Arc::new(object)],
        Event::InitDone => {
            let (mut objects, mut reconciled) = (listed.state(), lock(&reconciled));
            let mut before = std::mem::take(&mut *reconciled);
            objects.retain(|object| match before.remove_entry(&key(&**object)) {
                Some((name, version)) if version == object.resource_version() => {
                    reconciled.insert(name, version);
                    false
                }
                _ => true,
            });
            objects
        }
        Event::Delete(object) => {
            lock(&reconciled).remove(&key(&object));
            Vec::new()
        }
        Event::Init | Event::InitApply(_) => Vec::new(),
    });
    let queue = trigger_with(changed, |objects| {
        Vec::from_iter(objects.iter().map(|object| ObjectRef::from_obj(&**object)))
    });
    let config = controller::Config::default().concurrency(CONCURRENCY);
    applier(reconcile, retry, Arc::new(()), store, queue, config)
        .for_each(|_| future::ready(()))
        .await;
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
