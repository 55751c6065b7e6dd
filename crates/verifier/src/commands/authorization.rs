//! The API server's authorization config: its two files, and the places where kubeadm names them.

use std::path::{Path, PathBuf};

use nodeproof_config::yaml::Source;
use nodeproof_kubernetes::manifests::Installation;
use nodeproof_kubernetes::names::NAME;
use nodeproof_protocol::printable;
use nodeproof_revoker::authorizers::CONFIG_FILE;
use nodeproof_system::Error;
use serde_json::{Value, json};

/// Returns the files in the order in which to write them. The kubeconfig comes first, because the API
/// server reloads the authorization config whenever that changes, and then reads the kubeconfig.
pub fn files(installation: &Installation, dir: &Path) -> Result<[(PathBuf, String); 2], Error> {
    let (configuration, kubeconfig) = (dir.join(CONFIG_FILE), dir.join("webhook.conf"));
    let no_webhooks =
        || Error::Usage("the config has no `kubernetes.webhooks`; add that first".into());
    let [mut first, second] =
        installation.authorization(&kubeconfig.to_string_lossy()).ok_or_else(no_webhooks)?;
    if configuration.exists() {
        // The deny list and the operator's own authorizers are kept, after nodeproof's.
        let others = authorizers(&configuration)?.into_iter().filter(|other| other["name"] != NAME);
        first["authorizers"] = [first["authorizers"][0].take()].into_iter().chain(others).collect();
    }
    Ok([(kubeconfig, yaml(&second)), (configuration, yaml(&first))])
}

pub fn authorizers(configuration: &Path) -> Result<Vec<Value>, Error> {
    let all = Source::read(configuration)?.parse::<Value>()?["authorizers"].as_array().cloned();
    all.ok_or_else(|| Error::file(configuration, "this has no list of authorizers"))
}

/// Adds the authorization config to the `kubeadm-config` ConfigMap, or removes it. kubeadm generates each
/// API server's manifest from that ConfigMap, at every join and upgrade.
pub fn in_kubeadm_config(mut map: Value, dir: &Path, is_on: bool) -> Result<Value, String> {
    let mut config = cluster_configuration(&map)?;
    let (before, server) = (config.clone(), &mut config["apiServer"]);
    let mut arguments = server["extraArgs"].as_array().cloned().unwrap_or_default();
    let flag = |one: &Value| {
        format!(
            "--{}={}",
            one["name"].as_str().unwrap_or_default(),
            one["value"].as_str().unwrap_or_default()
        )
    };
    arguments.retain(|one| !is_replaced(&flag(one), dir));
    check_no_other(arguments.iter().map(flag).filter(|_| is_on), dir)?;
    arguments.extend(
        is_on.then(|| json!({ "name": "authorization-config", "value": dir.join(CONFIG_FILE) })),
    );
    server["extraArgs"] = arguments.into();
    let volume = json!({ "name": NAME, "hostPath": dir, "mountPath": dir, "readOnly": true, "pathType": "Directory" });
    replace(
        &mut server["extraVolumes"],
        |one| one["mountPath"] == json!(dir),
        is_on.then_some(volume),
    );
    server.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| *value != json!([])));
    if config != before {
        map["data"]["ClusterConfiguration"] = yaml(&config).into();
    }
    Ok(map)
}

pub fn cluster_configuration(map: &Value) -> Result<Value, String> {
    let text = map["data"]["ClusterConfiguration"].as_str();
    let text = text.ok_or(
        "give the output of `kubectl -n kube-system get configmap kubeadm-config -o json`",
    )?;
    let config: Value = Source::new("ClusterConfiguration".as_ref(), text.into())
        .parse()
        .map_err(|error| error.to_string())?;
    let is_known = config["apiVersion"] == "kubeadm.k8s.io/v1beta4"
        && (config["apiServer"].is_object() || config["apiServer"].is_null());
    is_known.then_some(config).ok_or_else(|| "its ClusterConfiguration is not of kubeadm.k8s.io/v1beta4; run `kubeadm upgrade apply` first".into())
}

/// Makes the same change in an API server's static pod. Unlike kubeadm, this keeps any edits made by hand.
pub fn in_static_pod(mut pod: Value, dir: &Path, is_on: bool) -> Result<Value, String> {
    let command = pod.pointer_mut("/spec/containers/0/command").and_then(Value::as_array_mut);
    let command = command.ok_or("this is not a static pod as kubeadm writes it")?;
    let text = |one: &Value| one.as_str().unwrap_or_default().to_owned();
    check_no_other(command.iter().map(text).filter(|flag| !is_replaced(flag, dir)), dir)?;
    let flag = command.iter_mut().find(|flag| is_replaced(&text(flag), dir));
    *flag.ok_or("the API server lacks --authorization-mode=Node,RBAC")? =
        flags(dir)[usize::from(is_on)].clone().into();
    let is_ours = |one: &Value| one["name"] == NAME;
    let mount = json!({ "name": NAME, "mountPath": dir, "readOnly": true });
    replace(&mut pod["spec"]["containers"][0]["volumeMounts"], is_ours, is_on.then_some(mount));
    let volume = json!({ "name": NAME, "hostPath": { "path": dir, "type": "Directory" } });
    replace(&mut pod["spec"]["volumes"], is_ours, is_on.then_some(volume));
    Ok(pod)
}

/// Returns kubeadm's own flag, and the flag that takes its place.
fn flags(dir: &Path) -> [String; 2] {
    [
        "--authorization-mode=Node,RBAC".into(),
        format!("--authorization-config={}", dir.join(CONFIG_FILE).display()),
    ]
}

fn is_replaced(flag: &str, dir: &Path) -> bool {
    flags(dir).iter().any(|own| own == flag)
}

fn check_no_other(mut flags: impl Iterator<Item = String>, dir: &Path) -> Result<(), String> {
    flags.find(|flag| flag.starts_with("--authorization-")).map_or(Ok(()), |own| {
        let (own, file) =
            (printable(own.split('=').next().unwrap_or_default()), dir.join(CONFIG_FILE));
        Err(format!(
            "the API server has its own {own}. Put those authorizers into {}, and remove the flag",
            file.display()
        ))
    })
}

/// Replaces our item in place, since a mere change of order would restart the API server.
fn replace(list: &mut Value, is_ours: impl Fn(&Value) -> bool, new: Option<Value>) {
    let mut items = list.as_array().cloned().unwrap_or_default();
    let at = items.iter().position(is_ours);
    items.splice(at.map_or(items.len()..items.len(), |at| at..at + 1), new);
    *list = items.into();
}

pub fn yaml(object: &Value) -> String {
    serde_saphyr::to_string(object).expect("JSON is valid YAML")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(flag: &str) -> Value {
        let container = json!({ "command": ["kube-apiserver", flag, "--v=4"], "volumeMounts": [{ "name": "certs" }] });
        json!({ "spec": { "containers": [container], "volumes": [{ "name": "certs" }] } })
    }

    #[test]
    fn a_static_pod_is_changed_once_and_changed_back_exactly() {
        let (stock, dir) = (pod("--authorization-mode=Node,RBAC"), Path::new("/etc/a"));
        let on = in_static_pod(stock.clone(), dir, true).unwrap();
        assert_eq!(
            on["spec"]["containers"][0]["command"],
            json!(["kube-apiserver", "--authorization-config=/etc/a/authorization.yaml", "--v=4"])
        );
        assert_eq!(in_static_pod(on.clone(), dir, true).unwrap(), on);
        assert_eq!(in_static_pod(on, dir, false).unwrap(), stock);
    }

    #[test]
    fn an_api_server_with_other_authorizers_is_left_alone() {
        for flag in [
            "--authorization-mode=Node,RBAC,Webhook",
            "--authorization-config=/etc/b.yaml",
            "--v=1",
        ] {
            assert!(
                in_static_pod(pod(flag), "/etc/a".as_ref(), true)
                    .unwrap_err()
                    .contains("--authorization-")
            );
        }
    }
}
