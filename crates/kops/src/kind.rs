//! Describes the certificates that nodeup asks for, and what kOps puts in them.

use std::time::Duration;

use nodeproof_decision::{Instance, Usage};
use nodeproof_protocol::message::Node;
use nodeproof_protocol::{DnsName, NodeName};
use nodeproof_providers::aws;
use serde::{Deserialize, Serialize};

const HOUR: u64 = 3600;
pub const BACKDATE: Duration = Duration::from_secs(48 * HOUR);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Kubelet,
    KubeletServer,
    KubeProxy,
    KubeRouter,
    EtcdClientCilium,
}

impl Kind {
    pub const CLUSTER_CA: &str = "kubernetes-ca";

    pub fn name(self) -> &'static str {
        match self {
            Self::Kubelet => "kubelet",
            Self::KubeletServer => "kubelet-server",
            Self::KubeProxy => "kube-proxy",
            Self::KubeRouter => "kube-router",
            Self::EtcdClientCilium => "etcd-client-cilium",
        }
    }

    pub fn ca(self) -> &'static str {
        if self == Self::EtcdClientCilium { "etcd-clients-ca-cilium" } else { Self::CLUSTER_CA }
    }

    /// Returns the certificate's organization, if any, and its common name.
    pub fn subject(self, node: &Node) -> (Option<&'static str>, String) {
        match self {
            Self::Kubelet => (Some(Node::KUBERNETES_GROUP), node.kubernetes_user()),
            Self::KubeletServer => (None, node.name.to_string()),
            Self::KubeProxy | Self::KubeRouter => (None, format!("system:{}", self.name())),
            Self::EtcdClientCilium => (None, "cilium".into()),
        }
    }

    pub fn usage(self) -> Usage {
        if self == Self::KubeletServer { Usage::Serving } else { Usage::Client }
    }

    /// Returns whether the certificate identifies a single node. The other kinds name a user that
    /// all nodes share, so an allow list cannot tell the nodes apart.
    pub fn is_node_specific(self) -> bool {
        matches!(self, Self::Kubelet | Self::KubeletServer)
    }
}

/// Returns a certificate lifetime of 455 to 485 days. It varies with the FNV-1 hash of the name, so
/// that nodes do not expire together.
pub fn lifetime(name: &NodeName) -> Duration {
    let hash = name
        .as_str()
        .bytes()
        .fold(0x811c_9dc5_u32, |hash, byte| hash.wrapping_mul(0x0100_0193) ^ u32::from(byte));
    Duration::from_secs((10_920 + u64::from(hash % 720)) * HOUR)
}

/// Returns the DNS names for a serving certificate. kOps sets them only on AWS.
pub fn certified_names(instance: &Instance, node: &Node) -> Vec<DnsName> {
    if instance.id.provider() != "aws" {
        return Vec::new();
    }
    let private = node.dns_names.iter().filter(|name| {
        instance
            .fact(aws::fact::PRIVATE_DNS_NAME)
            .is_some_and(|own| own.eq_ignore_ascii_case(name.as_str()))
    });
    let mut names: Vec<DnsName> =
        instance.id.id().parse().into_iter().chain(private.cloned()).collect();
    names.extend(Some(node.name.clone().into()).filter(|own| !names.contains(own)));
    names
}

/// Returns the kOps instance group, from the tag that kOps uses on each cloud. The result is safe
/// to use in a path.
pub fn instance_group(instance: &Instance) -> Option<NodeName> {
    const VALUES: [&str; 5] = [
        "tag:kops.k8s.io/instancegroup",
        "metadata:kops-k8s-io-instance-group-name",
        "tags:kops.k8s.io_instancegroup",
        "labels:kops.k8s.io/instance-group",
        "metadata:KopsInstanceGroup",
    ];
    const WORDS: [&str; 3] = [
        "tags:kops-instancegroup:",
        "tags:noprefix=kops.k8s.io/instance-group=",
        "tags:kops.k8s.io/instance-group:",
    ];
    let word = || {
        instance
            .facts
            .keys()
            .find_map(|fact| WORDS.iter().find_map(|start| fact.strip_prefix(start)))
    };
    VALUES.iter().find_map(|fact| instance.fact(fact)).or_else(word)?.parse().ok()
}
