//! The custom resources that are a part of the config: reading them, and reporting on them.

pub(crate) mod status;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nodeproof_config::resources::Resource;
use nodeproof_kubernetes::{Cache, Cluster};
use serde_json::Value;

pub type Objects = Vec<Arc<Resource>>;

/// Returns nodeproof's own objects among `all`, by kind and name.
pub fn parsed<'a>(all: impl IntoIterator<Item = &'a Value>) -> Objects {
    let mut objects = Vec::from_iter(all.into_iter().filter_map(Resource::of).map(Arc::new));
    objects.sort_by(|a, b| (a.kind, &a.name).cmp(&(b.kind, &b.name)));
    objects
}

pub(crate) struct Watch {
    caches: [Cache<Arc<Value>>; 3],
    has_changed: Arc<AtomicBool>,
}

impl Watch {
    pub fn start(cluster: &Cluster) -> Self {
        let has_changed = Arc::new(AtomicBool::new(true));
        let flag = has_changed.clone();
        Self {
            caches: cluster.watch_resources(move || flag.store(true, Ordering::Release)),
            has_changed,
        }
    }

    /// Returns `None` while a watch is down, so that no part of a list is taken for the whole.
    pub fn all(&self) -> Option<Vec<Arc<Value>>> {
        self.caches
            .iter()
            .all(Cache::is_live)
            .then(|| self.caches.iter().flat_map(Cache::values).collect())
    }

    /// Returns the objects if any may have changed since the last call that returned them.
    pub fn changed(&self) -> Option<Objects> {
        let is_live = self.caches.iter().all(Cache::is_live);
        (is_live && self.has_changed.swap(false, Ordering::AcqRel)).then_some(())?;
        Some(parsed(self.all()?.iter().map(Arc::as_ref)))
    }
}
