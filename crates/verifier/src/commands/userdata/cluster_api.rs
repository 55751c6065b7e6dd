//! Renders a `Plan` as a KubeadmConfigTemplate for Cluster API's stock bootstrap provider.
//!
//! With file discovery, that provider makes no token. The agent writes the file, and the script then puts what
//! the verifier has said of the node into the provider's JoinConfiguration.

use nodeproof_decision::Group;
use serde_json::json;

use super::Plan;
use crate::commands::authorization::yaml;

const SCRIPT: &str = "/etc/nodeproof-bootstrap.sh";

/// The provider writes the first file under cloud-init, and the second under Ignition.
const FILL_IN: &str = r#". /etc/kubernetes/nodeproof-kubelet.env
for file in /run/kubeadm/kubeadm-join-config.yaml /etc/kubeadm.yml; do
  [ ! -f "$file" ] || sed -i -e "s|nodeproof-node-name|\"$NODEPROOF_NODE_NAME\"|" -e "s|nodeproof-node-ip|\"$NODEPROOF_NODE_IP\"|" \
    -e "s|nodeproof-provider-id|\"$NODEPROOF_PROVIDER_ID\"|" "$file"
done
"#;

pub fn template(plan: &Plan, group: &Group, own: &[(String, String)]) -> String {
    let ours = [
        ("node-ip", "nodeproof-node-ip"),
        ("provider-id", "nodeproof-provider-id"),
        ("rotate-server-certificates", "true"),
    ];
    let all = ours
        .into_iter()
        .chain(group.has_controller_manager.then_some(("cloud-provider", "external")))
        .chain(own.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    yaml(&json!({
        "apiVersion": "bootstrap.cluster.x-k8s.io/v1beta2",
        "kind": "KubeadmConfigTemplate",
        "metadata": { "name": group.name },
        "spec": { "template": { "spec": {
            "files": [{ "path": SCRIPT, "permissions": "0600", "content": plan.before_kubeadm() + FILL_IN }],
            "preKubeadmCommands": [format!("sh {SCRIPT}")],
            "joinConfiguration": {
                "discovery": { "file": { "kubeConfigPath": "/etc/kubernetes/nodeproof-discovery.conf" } },
                "nodeRegistration": { "name": "nodeproof-node-name", "kubeletExtraArgs": Vec::from_iter(all.map(|(name, value)| json!({ "name": name, "value": value }))) },
            },
        } } },
    }))
}
