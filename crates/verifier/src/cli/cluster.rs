//! The flags of the commands that set a cluster up and change it as a whole.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use humantime::parse_duration;
use nodeproof_protocol::{ClusterName, Fingerprint, GroupName, NodeName};
use url::Url;

use super::userdata::{checksum, public_url};
use super::{Kubeconfig, endpoint, example};

#[derive(Args)]
pub struct ThisHost {
    /// An administrator's kubeconfig
    #[arg(long, value_name = "FILE", default_value = crate::ADMIN_KUBECONFIG)]
    pub kubeconfig: PathBuf,
    /// Print the plan, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// How long to wait for the API server or the verifier, before everything is put back
    #[arg(long, default_value = "5m", value_parser = parse_duration)]
    pub timeout: Duration,
}

#[derive(Args)]
pub struct Install {
    #[command(flatten)]
    pub host: ThisHost,
    /// The cluster's name, on its first host. Any name works [default: kubeadm's clusterName]
    #[arg(long, value_name = "NAME")]
    pub cluster: Option<ClusterName>,
    /// Where nodes reach the verifiers, on the first host [default: the API servers' addresses]
    #[arg(long, value_name = "IP[:PORT]", value_delimiter = ',', value_parser = endpoint(0))]
    pub advertise: Vec<SocketAddr>,
}

#[derive(Args)]
pub struct Uninstall {
    #[command(flatten)]
    pub host: ThisHost,
    #[command(flatten)]
    pub image: Image,
    /// Go on although a revoked machine gets its access back, an agent cannot be stopped, or another host is gone
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct Image {
    /// An image that you trust, for the pods that run on nodes. None of its programs is run [default: kube-proxy's]
    #[arg(long = "image", value_name = "IMAGE")]
    pub name: Option<String>,
}

#[derive(Args)]
pub struct Adopt {
    /// The Nodes to adopt [default: every unadopted Node]
    #[arg(value_name = "NODE")]
    pub nodes: Vec<NodeName>,
    /// The group of the Nodes that are not in the inventory yet [default: the only group]
    #[arg(long, value_name = "NAME")]
    pub group: Option<GroupName>,
    /// Also list each Node's other IP addresses. Only its kubelet vouches for them, and they go into its certificates
    #[arg(long)]
    pub all_addresses: bool,
    /// Where nodes download the agent, such as the TPM build or another architecture's [default: from the verifiers]
    #[arg(long, value_name = "URL", value_parser = public_url, requires = "agent_sha256")]
    pub agent_url: Option<Url>,
    /// That agent's SHA-256 checksum
    #[arg(long, value_name = "HEX", value_parser = checksum, requires = "agent_url")]
    pub agent_sha256: Option<Fingerprint>,
    /// Print the plan, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub image: Image,
    #[command(flatten)]
    pub kubeconfig: Kubeconfig,
}

#[derive(Args)]
pub struct Enforce {
    /// Go back to `mode: audit`
    #[arg(long, conflicts_with_all = ["allow_unadopted", "force"])]
    pub off: bool,
    /// Let unadopted Nodes keep working. Until that ends, any node certificate of the cluster's CA is accepted
    #[arg(long)]
    pub allow_unadopted: bool,
    /// Go on although nodes would be shut out
    #[arg(long)]
    pub force: bool,
    /// Only check that no node would be shut out
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub kubeconfig: Kubeconfig,
}

#[derive(Subcommand)]
pub enum Ca {
    /// Replace the join CA. The first run announces a new CA, and each run shows the nodes that lack its CA pin
    #[command(after_help = example("ca rotate\n  nodeproof ca rotate --finish"))]
    Rotate(Rotate),
}

#[derive(Args)]
pub struct Rotate {
    /// Switch to the new CA and retire the old one, if every node has the new CA pin
    #[arg(long)]
    pub finish: bool,
    /// With --finish: go on although some nodes lack the new CA pin
    #[arg(long, requires = "finish")]
    pub force: bool,
    /// Withdraw the new CA
    #[arg(long, conflicts_with_all = ["finish", "renew"])]
    pub cancel: bool,
    /// Make the nodes that lack the new CA pin join again now, through a pod on each. Agents of the first release need this
    #[arg(long)]
    pub renew: bool,
    /// How long to wait for nodes to learn the new CA pin
    #[arg(long, default_value = "90s", value_parser = parse_duration)]
    pub wait: Duration,
    #[command(flatten)]
    pub image: Image,
    #[command(flatten)]
    pub kubeconfig: Kubeconfig,
}
