//! These are the events that a record can describe. The serialized form is a stored format: fields
//! and events may be added, but not changed.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use nodeproof_decision::{Certificate, Health, HealthState, SigningRequest};
use nodeproof_protocol::tpm::Attested;
use nodeproof_protocol::{Bytes, Claim, Fingerprint, GroupName, Labels, NodeName};
use serde::{Deserialize, Serialize};

use crate::{Attempt, Head};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// A join passed every check. Next, the machine is registered in the ledger or Kubernetes signs
    /// its certificates. `Joined` alone is not enough: after a crash between the two records, the
    /// retry would look like a renewal.
    Admitted {
        #[serde(flatten)]
        attempt: Attempt,
        first_join: bool,
        /// The machine's registered TPM attests a different identity key than before.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        new_identity_key: bool,
        /// This node takes over the name of this instance, whose Node object is removed.
        #[serde(skip_serializing_if = "Option::is_none")]
        replaces: Option<String>,
        /// This is the existing certificate of the kubelet that is being adopted.
        #[serde(skip_serializing_if = "Option::is_none")]
        adopts: Option<IssuedCertificate>,
    },
    /// Credentials were issued.
    Joined {
        #[serde(flatten)]
        attempt: Attempt,
        first_join: bool,
        certificates: Vec<IssuedCertificate>,
        /// This is the public part of the bootstrap token.
        #[serde(skip_serializing_if = "Option::is_none")]
        token_id: Option<String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        findings: Vec<String>,
        /// This is absent for a kOps node.
        #[serde(skip_serializing_if = "Option::is_none")]
        pinned: Option<RegistrationDetails>,
    },
    /// A kOps node was given its group's config, including any image pull secret.
    Configured {
        #[serde(flatten)]
        attempt: Attempt,
    },
    /// A kOps node that already has credentials asked for its config, as nodeup does at each boot,
    /// and was told to stop.
    Rebooted {
        #[serde(flatten)]
        attempt: Attempt,
    },
    Refused {
        #[serde(flatten)]
        attempt: Attempt,
        reason: String,
        detail: String,
    },
    /// The caller disconnected or timed out during the join.
    Abandoned {
        #[serde(flatten)]
        attempt: Attempt,
    },
    /// This counts the refused and abandoned joins that were over the rate limit for individual
    /// records.
    Summary {
        since: Timestamp,
        count: u64,
        by_reason: BTreeMap<String, u64>,
        /// Only the first sources seen are included, so these counts may add up to less than
        /// `count`.
        by_source: BTreeMap<IpAddr, u64>,
        /// Only the first machines seen are included, and only if a provider or the ledger knows
        /// them.
        by_instance: BTreeMap<String, u64>,
    },
    /// A kubelet's own signing request is about to be approved.
    Approved(Signing),
    /// Kubernetes signed a kubelet's own request, and the certificate is about to be added to the
    /// allow list.
    Issued {
        #[serde(flatten)]
        signing: Signing,
        certificate: IssuedCertificate,
    },
    /// A webhook or the CSR approver denied a request, or would have denied it if it were
    /// enforcing.
    Denied {
        #[serde(flatten)]
        denied: Denied,
        count: u64,
    },
    /// A Node's labels, annotations or taints are about to be changed. A key with no value is
    /// removed.
    Published {
        node: NodeName,
        labels: BTreeMap<String, Option<String>>,
        annotations: BTreeMap<String, Option<String>>,
        /// The taints are in kubectl's syntax.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        taints: Vec<String>,
        /// This is present if a command makes the change.
        #[serde(flatten)]
        by: Option<Operator>,
    },
    /// The garbage collector is about to delete the registration of an instance that no longer
    /// exists.
    Collected {
        instance: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        node: Option<NodeName>,
    },
    /// A provider no longer finds a machine, or reports it again, and the ledger is about to be
    /// updated.
    ListingChanged {
        /// The action is `removed`, `held` or `returned`.
        action: String,
        instance: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        node: Option<NodeName>,
    },
    /// A machine's state in continuous attestation has changed, or what was found, or what follows from it.
    AttestationChanged(Box<AttestationChange>),
    /// A machine that is not in the inventory has offered a TPM. Nothing in this is proven.
    TpmPending(PendingTpm),
    /// The embedded ledger is about to be replaced by the ledger in the cluster.
    Migrated {
        #[serde(flatten)]
        by: Operator,
        records: usize,
    },
    /// An empty ledger, with no registrations or revocations, is about to be created.
    LedgerCreated(Operator),
    /// The ledger has been brought up to date from the log, and from any backup.
    LedgerRestored {
        /// This is absent if a verifier restored the ledger automatically.
        #[serde(flatten)]
        by: Option<Operator>,
        /// The restore changed this many ledger records.
        records: usize,
        /// These parts of the log were missing, and the operator chose to restore without them.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        gaps: Vec<String>,
    },
    /// A chain is about to be retired, so that damage to it no longer fails verification.
    ChainRetired {
        #[serde(flatten)]
        by: Operator,
        head: Head,
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<String>,
    },
    /// An operator ran an admin action with a `nodes` command.
    Operator {
        action: String,
        #[serde(flatten)]
        by: Operator,
        instance: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        node: Option<NodeName>,
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        endorsement_key: Option<Fingerprint>,
        /// For a machine that has never joined, this is its address in the inventory.
        #[serde(skip_serializing_if = "Option::is_none")]
        address: Option<IpAddr>,
        /// An allowed reimage must happen before this time.
        #[serde(skip_serializing_if = "Option::is_none")]
        until: Option<Timestamp>,
    },
    Started {
        /// This is the hash of the config file.
        config: Fingerprint,
        /// The inventory's hash reveals a change that was made while the verifier was stopped.
        #[serde(skip_serializing_if = "Option::is_none")]
        inventory: Option<Fingerprint>,
    },
    Stopped,
    InventoryLoaded {
        nodes: usize,
        /// This describes in words what changed, for at most the first 1,000 machines.
        changes: BTreeMap<NodeName, String>,
    },
    InventoryRejected {
        detail: String,
    },
    /// The verifier has reloaded its config. The hashes are as in `Started`.
    ConfigLoaded {
        /// This is the hash of the config file.
        config: Fingerprint,
        /// The inventory's hash reveals a change that was made while the verifier was stopped.
        #[serde(skip_serializing_if = "Option::is_none")]
        inventory: Option<Fingerprint>,
        /// The hash of the key with which the join CA signs.
        join_ca: Fingerprint,
        /// The hashes of the keys in the cluster CA bundle.
        cluster_ca: Vec<Fingerprint>,
        /// `enforce` or `audit`, if the config has a `kubernetes` section.
        #[serde(skip_serializing_if = "Option::is_none")]
        mode: Option<String>,
    },
    ConfigRejected {
        detail: String,
    },
    /// The file ended in an incomplete line, which was never acknowledged as stored. This record
    /// preserves its text.
    TornLine {
        text: String,
        /// This is false if the text is not the start of a record, which means that something else
        /// wrote it.
        by_a_crash: bool,
    },
    /// The files up to this record are about to be removed, as they are past their retention.
    Pruned {
        through: Head,
        files: usize,
        is_archived: bool,
    },
    /// The ledger or the archive holds a head that this chain does not continue from. That head is
    /// about to be replaced.
    HeadMismatch {
        head: Head,
    },
    /// Writing works again after a failure, during which every join was refused.
    Resumed {
        failure: String,
    },
    /// A later release wrote this event. It is never written.
    #[serde(skip)]
    #[default]
    Unknown,
}

impl Event {
    pub const NAMES: [&str; 30] = [
        "admitted",
        "joined",
        "configured",
        "rebooted",
        "refused",
        "abandoned",
        "summary",
        "approved",
        "issued",
        "denied",
        "published",
        "collected",
        "listing_changed",
        "attestation_changed",
        "tpm_pending",
        "migrated",
        "ledger_created",
        "ledger_restored",
        "chain_retired",
        "operator",
        "started",
        "stopped",
        "inventory_loaded",
        "inventory_rejected",
        "config_loaded",
        "config_rejected",
        "torn_line",
        "pruned",
        "head_mismatch",
        "resumed",
    ];
}

/// The parts of a join's registration that the rest of the audit record does not contain. A restore
/// of the ledger needs them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RegistrationDetails {
    /// The verifier decided on the join at this time.
    pub at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub join_by: Option<Timestamp>,
    /// The kubelet continues to use this earlier client certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keeps: Option<Fingerprint>,
    /// This describes the certificate in `keeps`, if it was not on the allow list before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adopted: Option<IssuedCertificate>,
    /// These are the labels that the node requested and is allowed to have.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// The machine was given these CA pins, besides the one of the join CA that signed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub announced_pins: Vec<Fingerprint>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AttestationChange {
    pub instance: String,
    pub node: NodeName,
    pub group: GroupName,
    /// This is absent for the machine's first quote between joins.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub was: Option<HealthState>,
    /// This is absent once the machine's group attests only at joins.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    /// This is present if a quote caused the change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<AttestationEvidence>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PendingTpm {
    pub endorsement_key: Fingerprint,
    /// The issuer of the key's certificate, if the TPM has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maker: Option<String>,
    pub source: SocketAddr,
    /// The name that the machine gave.
    pub claimed: NodeName,
}

/// A verified quote. The event log and the IMA list are attachments.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AttestationEvidence {
    pub attestation_key: Bytes,
    pub quote: Attested,
    pub nonce: Bytes,
    /// The values of the quoted PCRs, in ascending order. PCR 10 is among them if there is an IMA list.
    pub pcrs: Vec<Bytes>,
    pub event_log: Fingerprint,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ima: Option<Fingerprint>,
}

/// The person who ran a command.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Operator {
    pub user: String,
    /// The API server authenticates the command's kubeconfig as this user.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubernetes_user: Option<String>,
}

/// A CertificateSigningRequest.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Signing {
    pub request: String,
    pub user: String,
    pub node: NodeName,
    /// This is absent for a control plane node, and for a node that has not been adopted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
    pub usage: String,
    /// The node joined without nodeproof, and only the names and addresses of its request were checked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub agentless: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Denied {
    /// This says what was denied: `request`, `node` or `certificate`.
    pub gate: String,
    pub user: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credential: Option<Fingerprint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeName>,
    pub reason: String,
    pub detail: String,
    /// This is false in `mode: audit`, and for a certificate that another approver had already
    /// approved.
    pub enforced: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct IssuedCertificate {
    pub usage: String,
    pub serial: String,
    pub fingerprint: Fingerprint,
    pub expires_at: Timestamp,
}

impl Signing {
    pub fn new(
        name: &str,
        request: &SigningRequest,
        node: &NodeName,
        instance: Option<&Claim>,
    ) -> Self {
        Self {
            request: name.into(),
            user: request.requester.user.clone(),
            node: node.clone(),
            instance: instance.map(ToString::to_string),
            usage: request.usage.as_str().into(),
            agentless: false,
        }
    }
}

impl From<&Certificate> for IssuedCertificate {
    fn from(certificate: &Certificate) -> Self {
        let Certificate { usage, serial, fingerprint, expires_at, .. } = certificate.clone();
        Self { usage: usage.as_str().into(), serial, fingerprint, expires_at }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_are_those_of_the_variants() {
        let error = serde_json::from_str::<Event>(r#"{"event":"?"}"#).unwrap_err().to_string();
        assert_eq!(Vec::from_iter(error.split('`').skip(3).step_by(2)), Event::NAMES);
    }
}
