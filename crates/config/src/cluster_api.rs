//! Settings for reading Cluster API's Machines, and the facts that groups match on.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nodeproof_decision::{Condition, Instance};
use nodeproof_system::Error;

use crate::file::File;
use crate::yaml::Source;

/// A node is named after its Machine, or after the Machine's address of type `Hostname` or `InternalDNS`.
pub const NAMES: [&str; 3] = [Instance::NAME, "hostname", "internal_dns"];

/// This fact is `worker` or `control-plane`.
pub const ROLE: &str = "machine_role";

#[derive(Clone)]
pub struct ClusterApi {
    pub cluster: String,
    pub namespace: String,
    pub kubeconfig: Option<PathBuf>,
}

impl ClusterApi {
    pub(crate) fn new(source: &Source, file: &File) -> Result<Option<Self>, Error> {
        let Some(section) = &file.cluster_api else {
            let user = file.groups().iter().find_map(|group| group.machine_labels.as_ref());
            return user.map_or(Ok(None), |at| {
                Err(source.error(at, "machine_labels needs a `cluster_api` section in the config"))
            });
        };
        let typed = &section.value;
        if typed.kubeconfig.is_none() && file.kubernetes.is_none() {
            return Err(
                source.error(section, "give cluster_api.kubeconfig, or add a `kubernetes` section")
            );
        }
        Ok(Some(Self {
            cluster: typed.cluster.to_string(),
            namespace: typed.namespace.to_string(),
            kubeconfig: typed.kubeconfig.as_deref().map(|path| source.resolve(path)),
        }))
    }
}

pub fn label(key: &str) -> String {
    format!("label:{key}")
}

/// A control-plane Machine gets no worker's credentials. Its kubelet still needs a serving certificate, which is
/// all that an agentless verifier gives.
pub(crate) fn conditions(labels: &BTreeMap<String, String>, is_agentless: bool) -> Vec<Condition> {
    let is = |fact: String, value: &str| Condition { fact, any_of: vec![value.into()] };
    labels
        .iter()
        .map(|(key, value)| is(label(key), value))
        .chain((!is_agentless).then(|| is(ROLE.into(), "worker")))
        .collect()
}
