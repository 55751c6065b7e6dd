//! Holds the options that were given to `join`. They are saved, so that `renew` needs no flags.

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
    /// Each CA pin is a hash of a join CA's public key. A match with any of them is enough, so that
    /// the CA can be rotated.
    pub pins: Vec<Fingerprint>,
    pub machine: Machine,
    pub listen: Listen,
    pub kubelet: Kubelet,
    pub tpm: Option<TpmSettings>,
}

/// Describes how the kubelet gets its credentials, and which labels its Node should have.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kubelet {
    pub labels: Labels,
    /// This is the path of the agent's binary, if the kubeconfig should run it as an exec plugin
    /// instead of naming a certificate file.
    pub plugin: Option<PathBuf>,
    /// If this is true, a bootstrap token is written as a config for `kubeadm join`.
    pub kubeadm: bool,
    /// The operator's own kubelet arguments for that config.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub arguments: Vec<(String, String)>,
    /// These are the certificate and key files of a running kubelet, if they are not at the usual
    /// path.
    pub earlier: Option<(PathBuf, PathBuf)>,
}

/// Selects where the agent answers the callback. The verifier calls only the address that the
/// provider reports.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Listen {
    /// The agent listens on all addresses, so it need not detect its own address or have a default
    /// route.
    Everywhere,
    Address(IpAddr),
    /// The agent listens on the interfaces whose whole name matches this regular expression.
    Interfaces(String),
}

impl Settings {
    /// Returns whether a join with `other` would have the same result as a join with these
    /// settings.
    pub(crate) fn gives_same_join(&self, other: &Self) -> bool {
        (&self.machine, &self.listen) == (&other.machine, &other.listen)
            && self.kubelet.labels == other.kubelet.labels
            && self.tpm == other.tpm
    }
}
