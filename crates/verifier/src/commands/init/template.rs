//! The two files that `init` writes for people to edit.

use std::net::SocketAddr;
use std::path::Path;

use nodeproof_config::API_PORT;
use nodeproof_protocol::{ApiEndpoint, CALLBACK_PORT, JOIN_PORT};
use serde_json::json;

use crate::cli::Init;

/// The text ends with `nodes:`, so that a script can append entries to it.
pub const INVENTORY: &str = "\
# The machines that may join. The verifier loads changes at once. An example entry:
#
#  - name: worker-1
#    address: 198.18.0.11
nodes:
";

const KUBERNETES_EXAMPLE: &str = "\
# Revocation, admission, labels and replicas need the cluster: see docs/kubernetes.md.
# kubernetes:
#   kubeconfig: verifier.conf
#   mode: audit
#   control_plane_nodes: [control-1]
#   webhooks:
";

/// Returns the config's text. Values are written as JSON, which is valid YAML with no ambiguous
/// types.
pub fn config(
    options: &Init,
    advertise: &[SocketAddr],
    endpoint: Option<&ApiEndpoint>,
    state: Option<&Path>,
) -> String {
    let state =
        state.map(|directory| format!("state_dir: {}\n", json!(directory.to_string_lossy())));
    let state = state.unwrap_or_default();
    let list = |addresses: &[SocketAddr]| json!(Vec::from_iter(addresses.iter().map(address)));
    let api_servers = match &options.api_server[..] {
        [] => advertise.iter().map(|at| SocketAddr::new(at.ip(), API_PORT)).collect(),
        given => given.to_vec(),
    };
    let (advertise, api_servers) = (list(advertise), list(&api_servers));
    let cluster = json!(options.cluster);
    let listen = json!(options.listen.map_or(format!("[::]:{JOIN_PORT}"), |at| at.to_string()));
    let api_name = match (&options.api_name, endpoint) {
        (Some(name), _) => format!("name: {}", json!(name)),
        (None, Some(endpoint)) => format!("endpoint: {}", json!(endpoint)),
        (None, None) => {
            "# name: api.internal.example    # nodes map it to all of them in /etc/hosts".into()
        }
    };
    let (port, loopback) = (options.callback_port.unwrap_or(CALLBACK_PORT), options.allow_loopback);
    let kubernetes = if options.kubeadm { for_kubeadm() } else { KUBERNETES_EXAMPLE.into() };
    format!(
        "\
# docs/config-reference.md has every key. Paths are relative to this file.
version: 1
cluster: {cluster}
{state}listen: {listen}
# Where nodes reach the verifiers.
advertise: {advertise}

# Where kubelets reach the API.
api:
  servers: {api_servers}
  {api_name}

callback:
  port: {port}
  allow_loopback: {loopback}

{kubernetes}
# Who may join. A group with no `aws` and no `cloud` takes its machines from inventory.yaml.
groups:
  - name: workers
#  - name: ec2-workers
#    aws:
#      account: \"111122223333\"
#      region: eu-west-1
#      vpc: vpc-0123456789abcdef0
#      auto_scaling_group: workers
"
    )
}

/// Formats an address. Port 0 is omitted, because it stands for the port on which the verifier
/// listens.
pub fn address(at: &SocketAddr) -> String {
    if at.port() == 0 { at.ip().to_string() } else { at.to_string() }
}

fn for_kubeadm() -> String {
    let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().to_lowercase();
    format!(
        "\
kubernetes:
  kubeconfig: verifier.conf
  ledger: cluster
  mode: audit                   # denies only what you revoke: see docs/rollout.md
  control_plane_nodes: {}    # each by its Node's name
  webhooks:

# For Prometheus, and the alerts in deploy/monitoring.
monitoring:
  listen: 127.0.0.1

certificates:
  issuer: token
  # A kubelet may wait to renew until a tenth of this is left, which must outlast an outage.
  lifetime: 30d
",
        json!([host])
    )
}
