//! Reads, labels, taints, cordons and deletes Node objects, and records Events about them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Event, EventSource, Node, ObjectReference, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{
    DeleteParams, ListParams, ObjectMeta, PartialObjectMeta, Patch, PatchParams, PostParams,
    Preconditions,
};
use kube::{Api, Resource};
use nodeproof_decision::{ANNOTATION_PREFIX, CORDONED, Edits, NodeMetadata, Taint, TaintEdits};
use nodeproof_protocol::NodeName;
use serde_json::{Value, json};

use crate::cluster::{call, find, list, list_with};
use crate::names::NODE_LEASE_NAMESPACE;
use crate::objects::{name_of, text};
use crate::{Cache, Cluster, Error};

/// What a Node says about itself. Its kubelet wrote most of it, so none of it is verified.
pub struct RunningNode {
    pub name: NodeName,
    pub is_ready: bool,
    pub architecture: String,
    pub provider_id: Option<String>,
    pub internal_ips: Vec<IpAddr>,
    /// These are the addresses and names of every type.
    pub addresses: Vec<String>,
}

impl Cluster {
    pub async fn running_nodes(&self) -> Result<Vec<RunningNode>, Error> {
        let read = |Node { metadata, spec, status }| {
            let status = status.unwrap_or_default();
            let (addresses, conditions) =
                (status.addresses.unwrap_or_default(), status.conditions.unwrap_or_default());
            let internal = addresses.iter().filter(|entry| entry.type_ == "InternalIP");
            Some(RunningNode {
                name: metadata.name?.parse().ok()?,
                is_ready: conditions.iter().any(|is| is.type_ == "Ready" && is.status == "True"),
                architecture: status.node_info.map(|info| info.architecture).unwrap_or_default(),
                provider_id: spec.and_then(|spec| spec.provider_id).filter(|id| !id.is_empty()),
                internal_ips: internal.filter_map(|entry| entry.address.parse().ok()).collect(),
                addresses: addresses.into_iter().map(|entry| entry.address).collect(),
            })
        };
        list_with(&Api::all(self.client.clone()), ListParams::default(), read).await
    }

    /// Returns when each kubelet last renewed its Lease.
    pub async fn heartbeats(&self) -> Result<HashMap<NodeName, Timestamp>, Error> {
        let leases = Api::<Lease>::namespaced(self.client.clone(), NODE_LEASE_NAMESPACE);
        let read =
            |Lease { metadata, spec }| Some((metadata.name?.parse().ok()?, spec?.renew_time?.0));
        list_with(&leases, ListParams::default(), read).await.map(HashMap::from_iter)
    }

    pub async fn node(&self, name: &NodeName) -> Result<Option<NodeMetadata>, Error> {
        Ok(find(self.metadata::<Node>().get(name.as_str())).await?.and_then(registered))
    }

    pub async fn nodes(&self) -> Result<Vec<NodeMetadata>, Error> {
        list_with(&self.metadata(), ListParams::default(), registered).await
    }

    pub fn watch_nodes(
        &self,
        changed: impl Fn() + Send + Sync + 'static,
    ) -> Cache<Arc<NodeMetadata>> {
        Cache::watch(
            "Nodes",
            self.metadata(),
            |node| registered(node).map(Arc::new),
            move |_| changed(),
        )
    }

    /// Applies all edits in one write, so that a label never appears before a taint. The write
    /// changes no other key, and does not apply to a later Node with the same name.
    pub async fn edit_node(
        &self,
        node: &NodeMetadata,
        labels: &Edits,
        annotations: &Edits,
        taints: &TaintEdits,
    ) -> Result<(), Error> {
        let mut patch = json!({ "metadata": { "uid": node.uid, "labels": labels, "annotations": annotations } });
        if *taints != TaintEdits::default() {
            // A merge patch replaces the whole list of taints, so the current list is read first.
            let now = self.whole_node(&node.name).await?.ok_or(Error::Conflict)?;
            let own = now["spec"]["taints"].as_array().map_or(&[][..], Vec::as_slice);
            patch["spec"]["taints"] = with_taints(own, &taints.add, &taints.remove);
            patch["metadata"]["resourceVersion"] = now["metadata"]["resourceVersion"].clone();
        }
        self.patch_node(&node.name, patch).await
    }

    /// Cordons the Node and returns whether it exists. A Node that is already cordoned is left
    /// unchanged.
    pub async fn cordon(&self, name: &NodeName) -> Result<bool, Error> {
        let Some(now) = self.whole_node(name).await? else { return Ok(false) };
        if now["spec"]["unschedulable"] != true {
            let metadata =
                json!({ "uid": now["metadata"]["uid"], "annotations": { CORDONED: "true" } });
            self.patch_node(
                name,
                json!({ "metadata": metadata, "spec": { "unschedulable": true } }),
            )
            .await?;
        }
        Ok(true)
    }

    /// Uncordons the Node only if nodeproof cordoned it.
    pub async fn uncordon(&self, node: &NodeMetadata) -> Result<(), Error> {
        if !node.is_cordoned_by_us() {
            return Ok(());
        }
        let metadata = json!({ "uid": node.uid, "annotations": { CORDONED: null } });
        self.patch_node(
            &node.name,
            json!({ "metadata": metadata, "spec": { "unschedulable": null } }),
        )
        .await
    }

    /// Returns the Node's `status.addresses` of every type.
    pub async fn node_addresses(&self, name: &NodeName) -> Result<Vec<String>, Error> {
        let node = self.whole_node(name).await?.unwrap_or_default();
        let entries = node["status"]["addresses"].as_array().into_iter().flatten();
        Ok(entries.filter_map(|entry| Some(entry["address"].as_str()?.into())).collect())
    }

    async fn whole_node(&self, name: &NodeName) -> Result<Option<Value>, Error> {
        Ok(find(Api::<Node>::all(self.client.clone()).get(name.as_str()))
            .await?
            .map(|node| json!(node)))
    }

    async fn patch_node(&self, name: &NodeName, patch: Value) -> Result<(), Error> {
        let options =
            PatchParams { field_manager: Some("nodeproof".into()), ..PatchParams::default() };
        call(self.metadata::<Node>().patch(name.as_str(), &options, &Patch::Merge(patch)))
            .await
            .map(drop)
    }

    /// Deletes the Node and returns whether it is gone, because a finalizer can delay the deletion.
    pub async fn delete_node(&self, node: &NodeMetadata) -> Result<bool, Error> {
        let nodes = Api::<Node>::all(self.client.clone());
        find(nodes.delete(node.name.as_str(), &only(&node.uid))).await?;
        Ok(self.node(&node.name).await?.is_none_or(|found| found.uid != node.uid))
    }

    /// Deletes the node's pods with no grace period. A revoked kubelet will never confirm the
    /// deletion, and a pod's tokens stay valid as long as the Pod object exists.
    pub async fn delete_pods_on(&self, node: &NodeName) -> Result<usize, Error> {
        let on_it = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let pods = list(&self.metadata::<Pod>(), on_it).await?;
        for PartialObjectMeta { metadata: ObjectMeta { name, namespace, uid, .. }, .. } in &pods {
            let text = |field: &Option<String>| field.clone().unwrap_or_default();
            let pods = Api::<Pod>::namespaced(self.client.clone(), &text(namespace));
            match find(pods.delete(&text(name), &only(&text(uid)).grace_period(0))).await {
                Ok(_) | Err(Error::Conflict) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(pods.len())
    }

    /// Records a Warning Event, which appears in `kubectl describe node`.
    pub async fn record_warning(
        &self,
        node: &NodeName,
        reason: &str,
        message: &str,
    ) -> Result<(), Error> {
        // The name serves as the UID, as in the kubelet's own Events, so that the Event is found for any
        // Node with this name.
        let object = json!({ "kind": "Node", "metadata": { "name": node, "uid": node } });
        self.record_event(&object, "Warning", reason, message).await
    }

    /// Records an Event about a cluster-scoped object.
    pub async fn record_event(
        &self,
        object: &Value,
        kind: &str,
        reason: &str,
        message: &str,
    ) -> Result<(), Error> {
        let now = Some(Time(Timestamp::now()));
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some("nodeproof-".into()),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: object["apiVersion"].as_str().map(String::from),
                kind: Some(text(&object["kind"]).into()),
                name: Some(name_of(object).into()),
                uid: Some(text(&object["metadata"]["uid"]).into()),
                ..ObjectReference::default()
            },
            type_: Some(kind.into()),
            reason: Some(reason.into()),
            message: Some(message.into()),
            source: Some(EventSource { component: Some("nodeproof".into()), host: None }),
            first_timestamp: now.clone(),
            last_timestamp: now,
            count: Some(1),
            ..Event::default()
        };
        call(Api::namespaced(self.client.clone(), "default").create(&PostParams::default(), &event))
            .await
            .map(drop)
    }

    fn metadata<K: Resource<DynamicType = ()>>(&self) -> Api<PartialObjectMeta<K>> {
        Api::all(self.client.clone())
    }
}

fn registered(PartialObjectMeta { metadata, .. }: PartialObjectMeta<Node>) -> Option<NodeMetadata> {
    let mut annotations = metadata.annotations.unwrap_or_default();
    annotations.retain(|key, _| key.starts_with(ANNOTATION_PREFIX));
    let (name, labels) = (metadata.name?.parse().ok()?, metadata.labels.unwrap_or_default());
    let created_at = metadata.creation_timestamp.map(|time| time.0).unwrap_or_default();
    let finalizers = metadata.finalizers.unwrap_or_default();
    Some(NodeMetadata { name, uid: metadata.uid?, created_at, finalizers, labels, annotations })
}

pub(crate) fn read_taint(taint: &Value) -> Option<Taint> {
    let text = |field: &str| taint[field].as_str().unwrap_or_default();
    format!("{}={}:{}", text("key"), text("value"), text("effect")).parse().ok()
}

/// Returns `own` with the edits applied. An added taint replaces any taint with the same key and
/// effect; otherwise a kubelet could choose a value that more pods tolerate.
pub(crate) fn with_taints(own: &[Value], add: &[Taint], remove: &[Taint]) -> Value {
    let added = Vec::from_iter(add.iter().map(|taint| json!(taint)));
    let stays = |own: &&Value| {
        !added.iter().any(|t| (&t["key"], &t["effect"]) == (&own["key"], &own["effect"]))
            && read_taint(own).is_none_or(|own| !remove.contains(&own))
    };
    own.iter().filter(stays).chain(&added).cloned().collect()
}

fn only(uid: &str) -> DeleteParams {
    DeleteParams::default()
        .preconditions(Preconditions { uid: Some(uid.into()), resource_version: None })
}
