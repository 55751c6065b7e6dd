//! Raises controller-manager's rate of API requests. By default it signs 20 certificates a second, and a
//! kubelet needs two, so the last of 5,000 nodes would wait over eight minutes.

use std::path::Path;

use nodeproof_config::yaml::Source;
use nodeproof_kubernetes::Cluster;
use nodeproof_system::Error;
use serde_json::{Value, json};

use super::changes::Changes;
use super::host;
use crate::commands::authorization::{cluster_configuration, yaml};

const MANIFEST: &str = "/etc/kubernetes/manifests/kube-controller-manager.yaml";
const FLAG: &str = "kube-api-qps";
/// The decimal point tells this from an operator's own value, which `uninstall` must leave.
pub const RATE: &str = "200.0";

/// The static pod and kubeadm's ConfigMap, each if it must change.
pub struct Edits {
    pod: Option<Value>,
    kubeadm_config: Option<Value>,
}

impl Edits {
    /// Returns `None` if nothing is to change, as when the operator has chosen a rate.
    pub async fn find(cluster: &Cluster, is_on: bool) -> Result<Option<Self>, Error> {
        let manifest = Some(Path::new(MANIFEST)).filter(|path| path.exists());
        let pod = manifest.map(|path| Source::read(path)?.parse()).transpose()?;
        Self::of(pod, host::kubeadm_config(cluster).await?, is_on).map_err(Error::Usage)
    }

    pub async fn make(&self, changes: &mut Changes) -> Result<(), Error> {
        if let Some(map) = &self.kubeadm_config {
            changes.object(&host::data_of(map)).await?;
        }
        self.pod.iter().try_for_each(|pod| changes.file(MANIFEST.as_ref(), &yaml(pod), 0o600))
    }

    fn of(mut pod: Option<Value>, mut map: Value, is_on: bool) -> Result<Option<Self>, String> {
        let (argument, flag) =
            (json!({ "name": FLAG, "value": RATE }), json!(format!("--{FLAG}={RATE}")));
        let mut config = cluster_configuration(&map)?;
        let mut arguments =
            config["controllerManager"]["extraArgs"].as_array().cloned().unwrap_or_default();
        let command = pod
            .as_mut()
            .and_then(|pod| pod.pointer_mut("/spec/containers/0/command")?.as_array_mut());

        let mut all = arguments.iter().chain(command.as_deref().into_iter().flatten());
        if is_on
            && all.any(|one| one.to_string().contains(FLAG) && ![&argument, &flag].contains(&one))
        {
            return Ok(None);
        }
        let changes_pod = command.is_some_and(|command| set(command, flag, is_on));
        let changes_map = set(&mut arguments, argument, is_on);
        let mut section = config["controllerManager"].as_object().cloned().unwrap_or_default();
        section.remove("extraArgs");
        section.extend((!arguments.is_empty()).then(|| ("extraArgs".into(), arguments.into())));
        config["controllerManager"] = section.into();
        map["data"]["ClusterConfiguration"] = yaml(&config).into();

        let edits =
            Self { pod: pod.filter(|_| changes_pod), kubeadm_config: changes_map.then_some(map) };
        Ok((changes_pod || changes_map).then_some(edits))
    }
}

/// Adds or removes `item`, and returns whether that changed the list.
fn set(list: &mut Vec<Value>, item: Value, is_on: bool) -> bool {
    let was_on = list.contains(&item);
    list.retain(|one| *one != item);
    list.extend(is_on.then_some(item));
    was_on != is_on
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(flags: &[&str], section: Value) -> (Value, Value) {
        let config =
            json!({ "apiVersion": "kubeadm.k8s.io/v1beta4", "controllerManager": section });
        (
            json!({ "spec": { "containers": [{ "command": flags }] } }),
            json!({ "data": { "ClusterConfiguration": yaml(&config) } }),
        )
    }

    fn edited((pod, map): (Value, Value), is_on: bool) -> Option<(Value, Value)> {
        let edits = Edits::of(Some(pod), map, is_on).unwrap()?;
        Some((edits.pod.unwrap(), edits.kubeadm_config.unwrap()))
    }

    #[test]
    fn the_rate_is_raised_once_and_put_back_exactly() {
        let stock = cluster(&["--v=2"], json!({}));
        let raised = edited(stock.clone(), true).unwrap();
        let section = json!({ "extraArgs": [{ "name": "kube-api-qps", "value": "200.0" }] });
        assert_eq!(raised, cluster(&["--v=2", "--kube-api-qps=200.0"], section));
        assert_eq!(
            cluster_configuration(&raised.1).unwrap()["controllerManager"]["extraArgs"][0]["value"],
            "200.0"
        );
        assert_eq!((edited(raised.clone(), true), edited(raised, false)), (None, Some(stock)));
    }

    #[test]
    fn an_operator_s_own_rate_is_left_alone() {
        let in_kubeadm = json!({ "extraArgs": [{ "name": "kube-api-qps", "value": "200" }] });
        for own in [
            cluster(&["--kube-api-qps=200"], json!({})),
            cluster(&["--kube-api-qps", "50"], json!({})),
            cluster(&[], in_kubeadm),
        ] {
            assert_eq!((edited(own.clone(), true), edited(own, false)), (None, None));
        }
    }
}
