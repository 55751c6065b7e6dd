//! The three requests of a join, and their replies. Readers ignore fields that they do not know,
//! so that either end can be the newer one.

use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::tpm::{TpmChallenge, TpmOffer, TpmProof};
use crate::{
    AgentVersion, ApiEndpoint, AuditId, BootstrapToken, Bytes, Claim, ClusterName, DnsName,
    Evidence, Fingerprint, GroupName, Keys, LabelKey, Labels, NodeName, ProviderId, StsTarget,
};

/// The largest request body. An honest AWS claim, the largest request, is about 4 KiB.
pub const MAX_REQUEST_BYTES: usize = 64 * 1024;

/// For a `finish` that answers a TPM challenge, and so holds an event log of up to 512 KiB.
pub const MAX_ATTESTING_BYTES: usize = 768 * 1024;

/// A request, with the route that takes it and the reply that it gets.
pub trait Request: Serialize + for<'de> Deserialize<'de> {
    const PATH: &str;
    type Reply: Serialize + for<'de> Deserialize<'de>;
}

/// An agent waits this long for each reply, so a verifier ends each step before that.
pub const REPLY_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(45);

/// Opens a join or, with no claim, only asks for the control plane's addresses.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Hello {
    pub cluster: ClusterName,
    pub agent_version: AgentVersion,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    /// Asks, with no claim, whether a machine that has joined is still admitted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status_of: Option<StatusQuery>,
    /// The addresses of a machine that claims an inventory's entry. They find an entry that has no
    /// name but its address, and prove nothing. Only the first 64 are read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpAddr>,
}

impl Hello {
    pub const MAX_ADDRESSES: usize = 64;
}

/// What a machine holds from its latest join.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct StatusQuery {
    pub node: NodeName,
    /// The hash of the key that it joined with. Only the machine and those who can read the ledger
    /// or the audit log know it, so nobody else learns about its certificates.
    #[cfg_attr(test, schemars(with = "String"))]
    pub identity_key: Fingerprint,
    /// The hash of the kubelet's client certificate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub certificate: Option<Fingerprint>,
    /// The public half of the token that the kubelet has yet to use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_id: Option<String>,
}

/// The answer to a [`StatusQuery`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct NodeStatus {
    /// Why its kubelet is denied, with the fix.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// Whether it should join again now.
    pub rejoin: bool,
}

impl Request for Hello {
    const PATH: &str = "/v1/hello";
    type Reply = Welcome;
}

/// Public facts that the agent needs before it makes its claim.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Welcome {
    /// The protocol version.
    pub version: u32,
    /// The verifier's clock. AWS evidence is dated with it.
    pub time: Timestamp,
    pub callback_port: u16,
    pub control_plane: ControlPlane,
    /// Present for an AWS claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sts: Option<StsTarget>,
    /// Present if it was asked for, and the ledger can be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<NodeStatus>,
}

/// Where the control plane is now.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ControlPlane {
    pub verifiers: Vec<SocketAddr>,
    pub api_servers: Vec<SocketAddr>,
    /// If present, the kubeconfig uses this name and the hosts file maps it to `api_servers`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_name: Option<DnsName>,
    /// If present, the kubeconfig has this in place of all that: the cluster's own endpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub api_endpoint: Option<ApiEndpoint>,
}

/// Proves the claim. The verifier calls back before it replies.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Proof {
    pub keys: Keys,
    pub evidence: Evidence,
    /// The identity key's signature over the binding: ECDSA with SHA-256, in ASN.1.
    pub signature: Bytes,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tpm: Option<TpmOffer>,
}

impl Request for Proof {
    const PATH: &str = "/v1/claim";
    type Reply = Recognised;
}

/// The callback was answered.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Recognised {
    #[serde(flatten)]
    pub node: Node,
    /// If a TPM was offered, and the verifier wants it to attest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tpm: Option<TpmChallenge>,
}

/// Who the machine is, by the cloud's or the inventory's account.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Node {
    pub name: NodeName,
    pub group: GroupName,
    /// For the kubelet's `--node-ip`. The first is the one that was called back.
    pub node_ips: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<ProviderId>,
    /// The names in the serving certificate.
    pub dns_names: Vec<DnsName>,
    /// The addresses in the serving certificate.
    pub addresses: Vec<IpAddr>,
}

impl Node {
    /// The group that the Node authorizer serves.
    pub const KUBERNETES_GROUP: &str = "system:nodes";
    /// A kubelet's user name is this and its node's name.
    pub const USER_PREFIX: &str = "system:node:";

    pub fn kubernetes_user(&self) -> String {
        format!("{}{}", Self::USER_PREFIX, self.name)
    }
}

/// Asks for the certificates. Each PKCS#10 request, in DER, proves that the caller holds the key.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Finish {
    pub client_csr: Bytes,
    pub serving_csr: Bytes,
    /// For the Node. Only those that its group allows are set.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adoption: Option<Adoption>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tpm: Option<TpmProof>,
    /// Whether the agent will join again before the grant's `rejoin_by`. Once a machine has said
    /// so, it is held to that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rejoins: bool,
    /// Whether the kubelet is set up, and needs no token if the certificate in `adoption` is good.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_kubelet: bool,
}

impl Finish {
    pub const MAX_LABELS: usize = 32;
}

/// Shows that the caller holds the key of a kubelet that joined in some other way.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Adoption {
    /// The kubelet's client certificate and then its intermediates, in DER.
    pub certificates: Vec<Bytes>,
    /// By that key, over `nodeproof adoption` and the binding. ECDSA in ASN.1, RSA PKCS#1 v1.5 or
    /// Ed25519, with SHA-384 for a P-384 key and otherwise SHA-256.
    pub signature: Bytes,
}

impl Request for Finish {
    const PATH: &str = "/v1/finish";
    type Reply = Grant;
}

/// The kubelet's credentials: a client certificate or a token; or neither, for a kubelet that keeps
/// its own. Certificates are in PEM, each followed by its intermediates.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Grant {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_certificate: Option<String>,
    /// With it the kubelet gets its own client certificate, and then renews that itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bootstrap_token: Option<BootstrapToken>,
    /// If absent, the kubelet must ask Kubernetes for one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serving_certificate: Option<String>,
    /// Every certificate of the cluster's CA bundle.
    pub cluster_ca: String,
    /// Of every certificate in the join CA's file, so that its rotation reaches nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(test, schemars(with = "Vec<String>"))]
    pub join_ca_pins: Vec<Fingerprint>,
    /// Asked for, and not allowed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused_labels: Vec<LabelKey>,
    /// Whether the kubelet may go on with the certificate that `adoption` showed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub adopted: bool,
    /// Whether a TPM is pinned, so that every boot and renewal must attest.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub attested: bool,
    /// No certificate that the kubelet asks for outlasts this, until the machine has joined again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejoin_by: Option<Timestamp>,
    /// Whether the kubelet should leave its Node to a cloud controller manager.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub external_cloud_provider: bool,
    pub issued_at: Timestamp,
    /// Of the client certificate or the token.
    pub expires_at: Timestamp,
    pub audit_id: AuditId,
}

/// The body of every reply that is not a 200. The verifier then closes the connection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Refused {
    /// A stable reason code. Later releases may add codes: act on `retry`.
    pub reason: String,
    pub retry: bool,
    /// Cause and fix, for people.
    pub message: String,
    /// Absent only when the audit log could not be written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audit_id: Option<AuditId>,
    /// The seconds to wait before asking this verifier again. Also in the `Retry-After` header.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<u8>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_are_the_documented_ones() {
        assert_eq!((MAX_REQUEST_BYTES, MAX_ATTESTING_BYTES), (65_536, 786_432));
    }

    #[test]
    fn a_kubelet_s_user_is_the_one_that_the_node_authorizer_serves() {
        let node =
            r#"{"name": "a", "group": "b", "node_ips": [], "dns_names": [], "addresses": []}"#;
        assert_eq!(serde_json::from_str::<Node>(node).unwrap().kubernetes_user(), "system:node:a");
    }
}
