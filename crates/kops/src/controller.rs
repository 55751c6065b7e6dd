//! Reads kops-controller's own config, for `nodeproof init --from-kops`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nodeproof_protocol::ClusterName;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Kind;

/// The config of kops-controller. Keys are lower-cased before parsing, because Go reads them
/// case-insensitively.
#[derive(Deserialize)]
pub struct Controller {
    #[serde(rename = "clustername")]
    pub cluster: ClusterName,
    pub cloud: String,
    #[serde(rename = "configbase")]
    pub config_base: Option<String>,
    #[serde(rename = "secretstore")]
    pub secret_store: Option<String>,
    #[serde(default)]
    capi: Value,
    pub server: Server,
}

#[derive(Deserialize)]
pub struct Server {
    #[serde(default)]
    pub listen: String,
    #[serde(rename = "cabasepath")]
    pub ca_base_path: PathBuf,
    #[serde(rename = "certnames")]
    pub kinds: Vec<Kind>,
    /// This is present if machines may join through Host objects.
    pub pki: Option<Value>,
    #[serde(default)]
    pub provider: BTreeMap<String, Value>,
}

impl Controller {
    pub fn new(config: Value) -> Result<Self, serde_json::Error> {
        serde_json::from_value(in_lower_case(config))
    }

    pub fn has_cluster_api(&self) -> bool {
        self.capi["enabled"] == true
    }

    /// Returns a setting of the cluster's cloud. `key` must be in lower case.
    pub fn setting(&self, key: &str) -> &Value {
        self.server.provider.values().find_map(|settings| settings.get(key)).unwrap_or(&Value::Null)
    }

    /// Returns the group conditions that match the tags that kOps puts on this cluster's machines,
    /// or `None` for an unknown cloud.
    pub fn cluster_tags(&self) -> Option<Value> {
        let name = self.cluster.as_str();
        Some(match self.cloud.as_str() {
            "aws" => json!({ "tags": { "KubernetesCluster": name } }),
            "gce" => json!({ "metadata": { "cluster-name": name } }),
            "azure" => json!({ "tags": { "KubernetesCluster": name } }),
            "hetzner" => json!({ "labels": { "kops.k8s.io/cluster": name } }),
            "digitalocean" => {
                json!({ "tags": [format!("KubernetesCluster:{}", name.replace('.', "-"))] })
            }
            "scaleway" => json!({ "tags": [format!("noprefix=kops.k8s.io/cluster={name}")] }),
            "openstack" => json!({ "metadata": { "KubernetesCluster": name } }),
            "linode" => json!({ "tags": [format!("kops.k8s.io/cluster:{name}")] }),
            _ => return None,
        })
    }
}

fn in_lower_case(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .map(|(key, value)| (key.to_ascii_lowercase(), in_lower_case(value)))
            .collect(),
        other => other,
    }
}
