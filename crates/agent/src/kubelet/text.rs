//! Renders the files that configure a kubelet.

use std::path::Path;

use nodeproof_protocol::{BootstrapToken, Bytes};
use serde_json::json;

use super::{CLIENT, CLUSTER_CA, DISCOVERY, awaits_kubeadm};
use crate::state::State;

pub const HEADER: &str = "# Written by nodeproof-agent, which will undo any edit.";

pub enum User<'a> {
    File,
    Plugin(&'a Path),
    Token(&'a BootstrapToken),
}

/// Renders a kubeconfig. Values are written as JSON, which is valid YAML whatever they contain.
pub fn kubeconfig(root: &Path, state: &State, user: User) -> String {
    let path = |file: &str| json!(root.join(file).to_string_lossy());
    let (cluster, name) = (json!(state.settings.cluster), json!(state.node.kubernetes_user()));
    let server = json!(state.api_url());
    let ca = match awaits_kubeadm(root, state) {
        true => format!(
            "certificate-authority-data: {}",
            json!(Bytes(state.grant.cluster_ca.clone().into()))
        ),
        false => format!("certificate-authority: {}", path(CLUSTER_CA)),
    };
    let credential = match user {
        User::File => format!("client-certificate: {0}\n    client-key: {0}", path(CLIENT)),
        User::Token(token) => format!("token: {}", json!(token)),
        User::Plugin(program) => format!(
            "exec:\n      apiVersion: client.authentication.k8s.io/v1\n      interactiveMode: Never\n      command: {}\n      args: {}",
            json!(program.to_string_lossy()),
            json!(["credential", "--root", root.to_string_lossy()]),
        ),
    };
    format!(
        "\
{HEADER}
apiVersion: v1
kind: Config
clusters:
- name: {cluster}
  cluster:
    server: {server}
    {ca}
users:
- name: {name}
  user:
    {credential}
contexts:
- name: default
  context:
    cluster: {cluster}
    user: {name}
current-context: default
"
    )
}

/// Renders kubeadm's JoinConfiguration. It uses file discovery, which gives kubeadm the whole CA
/// bundle to trust and does not wait for `cluster-info` to be signed.
pub fn join_configuration(root: &Path, state: &State, token: &BootstrapToken) -> String {
    let discovery = json!(root.join(DISCOVERY).to_string_lossy());
    let (token, name) = (json!(token), json!(state.node.name));
    let argument = |(name, value)| format!("  - {{name: {name}, value: {}}}\n", json!(value));
    let own =
        state.settings.kubelet.arguments.iter().map(|(name, value)| (name.as_str(), value.clone()));
    let arguments: String = flags(state).into_iter().chain(own).map(argument).collect();
    format!(
        "\
{HEADER}
apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
discovery:
  file:
    kubeConfigPath: {discovery}
  tlsBootstrapToken: {token}
nodeRegistration:
  name: {name}
  kubeletExtraArgs:
{arguments}"
    )
}

/// Renders a file for systemd's `EnvironmentFile=` or a shell. The values' types allow no
/// characters that would need escaping.
pub fn environment(state: &State, client_flags: &str) -> String {
    let (name, ips) = (&state.node.name, node_ips(state));
    let id = state.node.provider_id.as_ref().map_or("", |id| id.as_str());
    let flags: String =
        flags(state).iter().map(|(name, value)| format!("--{name}={value} ")).collect();
    format!(
        "\
{HEADER}
NODEPROOF_NODE_NAME=\"{name}\"
NODEPROOF_NODE_IP=\"{ips}\"
NODEPROOF_PROVIDER_ID=\"{id}\"
NODEPROOF_KUBELET_ARGS=\"{flags}{client_flags}\"
"
    )
}

pub fn flags(state: &State) -> Vec<(&'static str, String)> {
    let mut flags =
        vec![("hostname-override", state.node.name.to_string()), ("node-ip", node_ips(state))];
    flags.extend(state.node.provider_id.as_ref().map(|id| ("provider-id", id.to_string())));
    flags
        .extend(state.grant.external_cloud_provider.then(|| ("cloud-provider", "external".into())));
    // For clients that connect by IP address, a kubelet reloads its serving certificate only if it
    // requested that certificate itself.
    if state.grant.serving_certificate.is_none() {
        flags.push(("rotate-server-certificates", "true".into()));
    }
    flags
}

fn node_ips(state: &State) -> String {
    state.node.node_ips.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}
