//! What `join` was told. It is saved, so that `renew` needs no flags.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use nodeproof_protocol::{ClusterName, Fingerprint, Labels};
use serde::{Deserialize, Serialize};

use crate::Machine;
use crate::tpm::TpmSettings;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub cluster: ClusterName,
    pub servers: Vec<SocketAddr>,
    /// Hashes of the join CA's public key. Any one will do, so that the CA can be rotated.
    pub pins: Vec<Fingerprint>,
    pub machine: Machine,
    pub listen: Listen,
    #[serde(default)]
    pub kubelet: Kubelet,
    #[serde(default)]
    pub tpm: Option<TpmSettings>,
}

/// How the kubelet is to get its credentials, and what its Node is to have.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Kubelet {
    pub labels: Labels,
    /// This program, if the kubeconfig is to run it and not name a file.
    pub plugin: Option<PathBuf>,
    /// Whether a token is for `kubeadm join`.
    pub kubeadm: bool,
    /// The certificate and the key of a kubelet that runs already, if not at the usual path.
    pub earlier: Option<(PathBuf, PathBuf)>,
}

/// Where the agent answers the callback. The verifier calls only the address that its provider has.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Listen {
    /// So there is no address to detect, and no need for a default route.
    Everywhere,
    Address(IpAddr),
    /// The addresses of the interfaces whose whole name matches this regular expression.
    Interfaces(String),
}

impl Settings {
    /// A cluster that was built again under its old name has a new join CA.
    pub(crate) fn is_same_cluster(&self, other: &Self) -> bool {
        self.cluster == other.cluster && self.pins.iter().any(|pin| other.pins.contains(pin))
    }

    /// Whether a join under `other` shows that one under these would end the same way.
    pub(crate) fn is_same_proof(&self, other: &Self) -> bool {
        (&self.machine, &self.listen) == (&other.machine, &other.listen)
            && self.kubelet.labels == other.kubelet.labels
            && self.tpm == other.tpm
    }
}
