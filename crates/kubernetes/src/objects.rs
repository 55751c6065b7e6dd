//! Reads and writes objects of any kind as JSON. The commands that set a cluster up use these calls.

use kube::Api;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams,
    PostParams,
};
use serde_json::{Value, json};

use crate::cluster::{call, find, list};
use crate::names::{NAME, PART_OF};
use crate::{Cluster, Error};

/// Returns the least that identifies an object. A cluster-scoped object has no namespace.
pub fn reference(api_version: &str, kind: &str, namespace: Option<&str>, name: &str) -> Value {
    let mut object =
        json!({ "apiVersion": api_version, "kind": kind, "metadata": { "name": name } });
    namespace.inspect(|namespace| object["metadata"]["namespace"] = json!(namespace));
    object
}

/// Returns `object` with the keys of `more`, and with the label that all of nodeproof's objects have.
pub fn ours(mut object: Value, more: Value) -> Value {
    object["metadata"]["labels"] = json!({ PART_OF: NAME });
    more.as_object().into_iter().flatten().for_each(|(key, value)| object[key] = value.clone());
    object
}

pub fn name_of(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl Cluster {
    pub async fn get(&self, object: &Value) -> Result<Option<Value>, Error> {
        Ok(find(self.api_of(object).get(name_of(object))).await?.map(|found| json!(found)))
    }

    /// Returns the objects of a kind in every namespace, or none if the cluster lacks that kind.
    pub async fn all_of(&self, api_version: &str, kind: &str) -> Result<Vec<Value>, Error> {
        match list(&self.dynamic(api_version, kind, None), ListParams::default()).await {
            Err(error) if error.is_undefined_kind() => Ok(Vec::new()),
            listed => {
                Ok(listed?.into_iter().map(|object| typed(api_version, kind, &object)).collect())
            }
        }
    }

    pub async fn create(&self, object: &Value) -> Result<(), Error> {
        let parsed = serde_json::from_value(object.clone())
            .map_err(|cause| Error::Failed(cause.to_string()))?;
        call(self.api_of(object).create(&PostParams::default(), &parsed)).await.map(drop)
    }

    /// Changes the keys that `object` has. It is a merge patch, because server-side apply would add to
    /// a binding's `validationActions` that kubectl wrote, instead of replacing them.
    pub async fn merge(&self, object: &Value) -> Result<(), Error> {
        let options = PatchParams { field_manager: Some(NAME.into()), ..PatchParams::default() };
        call(self.api_of(object).patch(name_of(object), &options, &Patch::Merge(object)))
            .await
            .map(drop)
    }

    /// Creates or updates the object, and returns what was there before.
    pub async fn apply(&self, object: &Value) -> Result<Option<Value>, Error> {
        let before = self.get(object).await?;
        if before.is_some() {
            self.merge(object).await?
        } else {
            self.create(object).await?
        }
        Ok(before)
    }

    /// Returns whether the object existed.
    pub async fn delete(&self, object: &Value) -> Result<bool, Error> {
        match find(self.api_of(object).delete(name_of(object), &DeleteParams::background())).await {
            Err(error) if error.is_undefined_kind() => Ok(false),
            deleted => Ok(deleted?.is_some()),
        }
    }

    pub(crate) fn api_of(&self, object: &Value) -> Api<DynamicObject> {
        self.dynamic(
            text(&object["apiVersion"]),
            text(&object["kind"]),
            object["metadata"]["namespace"].as_str(),
        )
    }

    pub(crate) fn dynamic(
        &self,
        api_version: &str,
        kind: &str,
        namespace: Option<&str>,
    ) -> Api<DynamicObject> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        match namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &resource),
            None => Api::all_with(self.client.clone(), &resource),
        }
    }
}

/// The items of a list do not always say what kind they are.
pub(crate) fn typed(api_version: &str, kind: &str, object: &DynamicObject) -> Value {
    let mut object = json!(object);
    (object["apiVersion"], object["kind"]) = (api_version.into(), kind.into());
    object["metadata"].as_object_mut().map(|metadata| metadata.remove("managedFields"));
    object
}
