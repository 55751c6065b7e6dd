//! Reads Cluster API's Machines.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::runtime::watcher;

use crate::cluster::{call, find};
use crate::{Cache, Cluster, Error};

const CLUSTER_LABEL: &str = "cluster.x-k8s.io/cluster-name";

#[derive(PartialEq)]
pub struct Machine {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub created_at: Option<Timestamp>,
    pub is_deleting: bool,
    pub phase: String,
    pub provider_id: Option<String>,
    pub failure_domain: Option<String>,
    /// Each is a type, such as `InternalIP`, and an address.
    pub addresses: Vec<(String, String)>,
}

/// The Machines of one cluster.
pub struct Machines {
    api: Api<DynamicObject>,
    cluster: String,
    pub cache: Cache<Arc<Machine>>,
}

impl Cluster {
    pub fn machines(&self, namespace: &str, cluster: &str) -> Machines {
        let kind = ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk("cluster.x-k8s.io", "v1beta2", "Machine"),
            "machines",
        );
        let (api, own) =
            (Api::namespaced_with(self.client.clone(), namespace, &kind), cluster.to_owned());
        let selection = watcher::Config::default().labels(&format!("{CLUSTER_LABEL}={cluster}"));
        let cache = Cache::watch_selected(
            "Machines",
            api.clone(),
            selection,
            move |object| read(object, &own).map(Arc::new),
            |_| {},
        );
        Machines { api, cluster: cluster.into(), cache }
    }
}

impl Machines {
    /// Asks the API server. Another cluster's Machine counts as absent.
    pub async fn get(&self, name: &str) -> Result<Option<Machine>, Error> {
        Ok(find(self.api.get(name)).await?.and_then(|object| read(object, &self.cluster)))
    }

    pub async fn has_any(&self) -> Result<bool, Error> {
        let one =
            ListParams::default().labels(&format!("{CLUSTER_LABEL}={}", self.cluster)).limit(1);
        Ok(!call(self.api.list(&one)).await?.items.is_empty())
    }
}

impl Machine {
    pub fn is_control_plane(&self) -> bool {
        self.labels.contains_key("cluster.x-k8s.io/control-plane")
    }

    pub fn addresses_of(&self, kind: &str) -> impl Iterator<Item = &str> {
        self.addresses
            .iter()
            .filter(move |(own, _)| own == kind)
            .map(|(_, address)| address.as_str())
    }
}

fn read(DynamicObject { metadata, data, .. }: DynamicObject, cluster: &str) -> Option<Machine> {
    let text = |value: &serde_json::Value| {
        value.as_str().filter(|text| !text.is_empty()).map(String::from)
    };
    let addresses = data["status"]["addresses"].as_array().into_iter().flatten();
    (data["spec"]["clusterName"] == cluster).then_some(Machine {
        name: metadata.name?,
        labels: metadata.labels.unwrap_or_default(),
        created_at: metadata.creation_timestamp.map(|time| time.0),
        is_deleting: metadata.deletion_timestamp.is_some(),
        phase: text(&data["status"]["phase"]).unwrap_or_default(),
        provider_id: text(&data["spec"]["providerID"]),
        failure_domain: text(&data["status"]["failureDomain"])
            .or_else(|| text(&data["spec"]["failureDomain"])),
        addresses: addresses
            .filter_map(|entry| text(&entry["type"]).zip(text(&entry["address"])))
            .collect(),
    })
}
