//! The custom resources that operators write: NodeGroup, InventoryMachine and Enforcement. This module
//! moves them as JSON, and `nodeproof-config` gives them their meaning.

use std::sync::Arc;

use kube::api::{ListParams, Patch, PatchParams};
use serde_json::{Value, json};

use crate::cluster::{call, list};
use crate::names::API_VERSION;
use crate::objects::{name_of, typed};
use crate::{Cache, Cluster, Error};

pub const KINDS: [&str; 3] = ["Enforcement", "NodeGroup", "InventoryMachine"];
/// This finalizer keeps a NodeGroup for as long as it has machines.
pub const IN_USE: &str = "nodeproof.io/in-use";

impl Cluster {
    /// A missing definition is an error, or it would look as if every group and machine had been deleted.
    pub async fn resources(&self) -> Result<Vec<Value>, Error> {
        let mut all = Vec::new();
        for kind in KINDS {
            let listed =
                list(&self.dynamic(API_VERSION, kind, None), ListParams::default()).await?;
            all.extend(listed.iter().map(|object| typed(API_VERSION, kind, object)));
        }
        Ok(all)
    }

    pub fn watch_resources(
        &self,
        changed: impl Fn() + Clone + Send + Sync + 'static,
    ) -> [Cache<Arc<Value>>; 3] {
        KINDS.map(|kind| {
            let (changed, project) =
                (changed.clone(), move |object| Some(Arc::new(typed(API_VERSION, kind, &object))));
            Cache::watch(
                &format!("{kind} objects"),
                self.dynamic(API_VERSION, kind, None),
                project,
                move |_| changed(),
            )
        })
    }

    /// Replaces the whole status, unless the object has changed since it was read.
    pub async fn set_status(&self, object: &Value, status: Value) -> Result<(), Error> {
        let mut object = object.clone();
        object["status"] = status;
        let parsed = serde_json::from_value(object.clone())
            .map_err(|cause| Error::Failed(cause.to_string()))?;
        let (api, options) = (self.api_of(&object), kube::api::PostParams::default());
        call(api.replace_status(name_of(&object), &options, &parsed)).await.map(drop)
    }

    /// Adds or removes the finalizer [`IN_USE`], unless the object has changed since it was read.
    pub async fn set_in_use(&self, object: &Value, is_in_use: bool) -> Result<(), Error> {
        let metadata = &object["metadata"];
        let others =
            metadata["finalizers"].as_array().into_iter().flatten().filter(|name| *name != IN_USE);
        let finalizers = Value::from_iter(others.cloned().chain(is_in_use.then(|| IN_USE.into())));
        let patch = json!({ "metadata": { "resourceVersion": metadata["resourceVersion"], "finalizers": finalizers } });
        call(self.api_of(object).patch(
            name_of(object),
            &PatchParams::default(),
            &Patch::Merge(patch),
        ))
        .await
        .map(drop)
    }
}

pub fn is_in_use(object: &Value) -> bool {
    object["metadata"]["finalizers"]
        .as_array()
        .is_some_and(|all| all.iter().any(|name| name == IN_USE))
}
