//! Defines the three requests of a join and their replies. Both ends ignore fields that they do not
//! know, so that either end can run the newer release.

use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::attestation::AttestationStatus;
use crate::tpm::{TpmChallenge, TpmOffer, TpmProof};
use crate::{
    AgentVersion, ApiEndpoint, AuditId, BootstrapToken, Bytes, Claim, ClusterName, DnsName,
    Evidence, Fingerprint, GroupName, Keys, LabelKey, Labels, NodeName, ProviderId, StsTarget,
};

/// The size limit of a request body. The largest legitimate request, an AWS claim, is about 4 KiB.
pub const MAX_REQUEST_BYTES: usize = 64 * 1024;

/// The size limit of a `finish` request that answers a TPM challenge. Such a request holds an event
/// log of up to 512 KiB.
pub const MAX_ATTESTING_BYTES: usize = 768 * 1024;

/// A request type, with its URL path and its reply type.
pub trait Request: Serialize + for<'de> Deserialize<'de> {
    const PATH: &str;
    type Reply: Serialize + for<'de> Deserialize<'de>;
}

/// An agent waits this long for each reply, so a verifier must finish each step sooner.
pub const REPLY_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(45);

/// Opens a join or, with no claim, only asks for the control plane's addresses.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Hello {
    pub cluster: ClusterName,
    pub agent_version: AgentVersion,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    /// Asks whether a machine that has already joined is still admitted. It is sent without a
    /// claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status_of: Option<StatusQuery>,
    /// The machine's own addresses, sent with an inventory claim. They serve only to find an
    /// inventory entry that has an address but no name, and they prove nothing. Only the first 64
    /// are read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpAddr>,
}

impl Hello {
    pub const MAX_ADDRESSES: usize = 64;
}

/// Identifies the credentials that a machine got at its latest join.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct StatusQuery {
    pub node: NodeName,
    /// The hash of the machine's identity key. Only the machine and those who can read the ledger
    /// or the audit log know this hash, so nobody else can ask about the machine's certificates.
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub identity_key: Fingerprint,
    /// The hash of the kubelet's client certificate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    pub certificate: Option<Fingerprint>,
    /// The ID (the public part) of the bootstrap token, if the kubelet has not used the token yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_id: Option<String>,
    /// The CA pins of the machine's latest grant. If the verifier's differ, it tells the machine to join again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<String>"))]
    pub join_ca_pins: Vec<Fingerprint>,
}

/// The answer to a [`StatusQuery`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct NodeStatus {
    /// Explains why the machine's kubelet is denied, and how to fix that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// Whether the machine should join again now.
    pub rejoin: bool,
    /// This is present for a machine that has a registered TPM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attestation: Option<AttestationStatus>,
}

impl Request for Hello {
    const PATH: &str = "/v1/hello";
    type Reply = Welcome;
}

/// Public facts that the agent needs before it makes its claim.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Welcome {
    /// The protocol version.
    pub version: u32,
    /// The verifier's current time, which the agent uses to date AWS evidence.
    pub time: Timestamp,
    pub callback_port: u16,
    pub control_plane: ControlPlane,
    /// The STS endpoint to sign for. It is present for an AWS claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sts: Option<StsTarget>,
    /// The answer to `status_of`. It is absent if the agent did not ask, or if the ledger cannot be
    /// read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<NodeStatus>,
}

/// The current addresses of the control plane.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct ControlPlane {
    pub verifiers: Vec<SocketAddr>,
    pub api_servers: Vec<SocketAddr>,
    /// If present, the kubeconfig uses this name and the hosts file maps it to `api_servers`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_name: Option<DnsName>,
    /// The cluster's own API endpoint. If present, the kubeconfig uses it instead of `api_name` and
    /// `api_servers`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    pub api_endpoint: Option<ApiEndpoint>,
}

/// Proves the claim. The verifier calls back before it replies.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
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

/// The reply to a proof, which is sent once the agent has answered the callback.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Recognised {
    #[serde(flatten)]
    pub node: Node,
    /// A challenge for the TPM. It is present if the agent offered a TPM and the verifier wants
    /// that TPM to attest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tpm: Option<TpmChallenge>,
}

/// The machine's identity, according to the cloud or the inventory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Node {
    pub name: NodeName,
    pub group: GroupName,
    /// The addresses for the kubelet's `--node-ip`. The callback went to the first address.
    pub node_ips: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<ProviderId>,
    /// The names in the serving certificate.
    pub dns_names: Vec<DnsName>,
    /// The addresses in the serving certificate.
    pub addresses: Vec<IpAddr>,
}

impl Node {
    /// The Node authorizer handles only requests from this group.
    pub const KUBERNETES_GROUP: &str = "system:nodes";
    /// A kubelet's user name is this prefix followed by its node's name.
    pub const USER_PREFIX: &str = "system:node:";

    pub fn kubernetes_user(&self) -> String {
        format!("{}{}", Self::USER_PREFIX, self.name)
    }
}

/// Asks for the certificates. Each PKCS#10 request, in DER, proves that the caller holds the key.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Finish {
    pub client_csr: Bytes,
    pub serving_csr: Bytes,
    /// The labels that the agent requests for the Node. Only those that the machine's group allows
    /// are set.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adoption: Option<Adoption>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tpm: Option<TpmProof>,
    /// Whether the agent will join again before the grant's `rejoin_by`. Once a machine has set
    /// this, the deadline applies to its later joins too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rejoins: bool,
    /// Whether the kubelet is already set up, and so needs no token if the certificate in
    /// `adoption` is accepted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_kubelet: bool,
}

impl Finish {
    pub const MAX_LABELS: usize = 32;
}

/// Shows that the caller holds the key of a kubelet that joined in some other way.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Adoption {
    /// The kubelet's client certificate and then its intermediates, in DER.
    pub certificates: Vec<Bytes>,
    /// A signature by the kubelet's key over `nodeproof adoption` followed by the binding. It is
    /// ECDSA in ASN.1, RSA PKCS#1 v1.5 or Ed25519, with SHA-384 for a P-384 key and otherwise
    /// SHA-256.
    pub signature: Bytes,
}

impl Request for Finish {
    const PATH: &str = "/v1/finish";
    type Reply = Grant;
}

/// The kubelet's credentials: a client certificate or a bootstrap token. A kubelet that keeps its
/// existing certificate gets neither. Certificates are in PEM, each followed by its intermediates.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Grant {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_certificate: Option<String>,
    /// The kubelet uses this token to request its client certificate, which it then renews itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bootstrap_token: Option<BootstrapToken>,
    /// If absent, the kubelet must request its serving certificate from Kubernetes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serving_certificate: Option<String>,
    /// Every certificate of the cluster's CA bundle.
    pub cluster_ca: String,
    /// The CA pin of every certificate in the join CA's file. Nodes learn of a CA rotation this
    /// way.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<String>"))]
    pub join_ca_pins: Vec<Fingerprint>,
    /// The keys of the labels that the agent requested but that are not allowed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused_labels: Vec<LabelKey>,
    /// Whether the kubelet may keep using the certificate that was sent in `adoption`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub adopted: bool,
    /// Whether a TPM is registered for the machine, which must then attest at every boot and
    /// renewal.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub attested: bool,
    /// The deadline for the next join. Until the machine joins again, no certificate that the
    /// kubelet requests is valid beyond this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejoin_by: Option<Timestamp>,
    /// Whether the kubelet should let a cloud controller manager initialize its Node.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub external_cloud_provider: bool,
    pub issued_at: Timestamp,
    /// The time at which the client certificate or the token expires.
    pub expires_at: Timestamp,
    pub audit_id: AuditId,
}

/// The body of every reply that is not a 200. The verifier then closes the connection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Refused {
    /// A stable reason code. Later releases may add codes, so clients should act on `retry`.
    pub reason: String,
    pub retry: bool,
    /// The cause and the fix, written for people.
    pub message: String,
    /// The ID of the audit record. It is absent only when the audit log could not be written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audit_id: Option<AuditId>,
    /// The number of seconds to wait before asking this verifier again. The `Retry-After` header
    /// has the same value.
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
