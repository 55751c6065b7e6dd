//! What a record can say. The serialized form is stored: add fields and events, change none.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use nodeproof_decision::Certificate;
use nodeproof_protocol::{Fingerprint, Labels, NodeName};
use serde::{Deserialize, Serialize};

use crate::{Attempt, Head};

#[derive(Debug, Clone, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// A join passed every check, and the ledger is about to pin it or Kubernetes to sign for it.
    /// `Joined` alone would not do: after a crash between the two, the retry looks like a renewal.
    Admitted {
        #[serde(flatten)]
        attempt: Attempt,
        first_join: bool,
        /// The pinned TPM vouches for another identity key.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        new_identity_key: bool,
        /// The instance whose name this node takes over, and whose Node is removed.
        #[serde(skip_serializing_if = "Option::is_none")]
        replaces: Option<String>,
        /// The certificate of the kubelet that is adopted.
        #[serde(skip_serializing_if = "Option::is_none")]
        adopts: Option<IssuedCertificate>,
    },
    /// Credentials were issued.
    Joined {
        #[serde(flatten)]
        attempt: Attempt,
        first_join: bool,
        certificates: Vec<IssuedCertificate>,
        /// The public half of a bootstrap token.
        #[serde(skip_serializing_if = "Option::is_none")]
        token_id: Option<String>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        findings: Vec<String>,
        /// Absent for a kOps node.
        #[serde(skip_serializing_if = "Option::is_none")]
        pinned: Option<Pinned>,
    },
    /// A stock kOps node was given its group's config, with any secret for pulling images.
    Configured {
        #[serde(flatten)]
        attempt: Attempt,
    },
    /// A stock kOps node that has credentials asked for its config, as at each boot, and was told to stop.
    Rebooted {
        #[serde(flatten)]
        attempt: Attempt,
    },
    Refused {
        #[serde(flatten)]
        attempt: Attempt,
        reason: &'static str,
        detail: String,
    },
    /// The caller left, or fell silent, in mid-join.
    Abandoned {
        #[serde(flatten)]
        attempt: Attempt,
    },
    /// Stands for the refused and abandoned joins that were past the budget.
    Summary {
        since: Timestamp,
        count: u64,
        by_reason: BTreeMap<&'static str, u64>,
        /// Of the first sources only, so the counts may add up to less.
        by_source: BTreeMap<IpAddr, u64>,
        /// Likewise, of the machines that a provider or the ledger knows.
        by_instance: BTreeMap<String, u64>,
    },
    /// A kubelet's own signing request is about to be approved.
    Approved(Signing),
    /// Kubernetes signed such a request, and the certificate is about to be put on the allow-list.
    Issued {
        #[serde(flatten)]
        signing: Signing,
        certificate: IssuedCertificate,
    },
    /// A webhook or the approver said no, or would have.
    Denied {
        #[serde(flatten)]
        denied: Denied,
        count: u64,
    },
    /// A Node's labels, annotations or taints are about to be changed. A key with no value is removed.
    Published {
        node: NodeName,
        labels: BTreeMap<String, Option<String>>,
        annotations: BTreeMap<String, Option<String>>,
        /// As kubectl takes them.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        taints: Vec<String>,
        /// If a command does it.
        #[serde(flatten)]
        by: Option<Operator>,
    },
    /// The pin of an instance that is gone is about to be dropped.
    Collected {
        instance: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        node: Option<NodeName>,
    },
    /// A provider has stopped listing a machine, or lists it again, and the ledger is about to say so.
    ListingChanged {
        /// `removed`, `held` or `returned`.
        action: &'static str,
        instance: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        node: Option<NodeName>,
    },
    /// The embedded ledger is about to be given up for the one in the cluster.
    Migrated {
        #[serde(flatten)]
        by: Operator,
        records: usize,
    },
    /// An empty ledger is about to be made, which has no pin and no revocation.
    LedgerCreated(Operator),
    /// The ledger has been brought up to date from the log, and from any backup.
    LedgerRestored {
        /// Absent if a verifier did it by itself.
        #[serde(flatten)]
        by: Option<Operator>,
        /// How many records it changed.
        records: usize,
        /// What the log lacked. The operator accepted that.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        gaps: Vec<String>,
    },
    /// Damage to a chain is about to stop counting.
    ChainRetired {
        #[serde(flatten)]
        by: Operator,
        head: Head,
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<String>,
    },
    /// A `nodes` command.
    Operator {
        action: &'static str,
        #[serde(flatten)]
        by: Operator,
        instance: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        node: Option<NodeName>,
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        endorsement_key: Option<Fingerprint>,
        /// Where the inventory lists a machine that has never joined.
        #[serde(skip_serializing_if = "Option::is_none")]
        address: Option<IpAddr>,
    },
    Started {
        /// The hash of the config file.
        config: Fingerprint,
        /// Likewise, so that a change between two runs shows.
        #[serde(skip_serializing_if = "Option::is_none")]
        inventory: Option<Fingerprint>,
    },
    Stopped,
    InventoryLoaded {
        nodes: usize,
        /// In words, of the first machines that differ.
        changes: BTreeMap<NodeName, String>,
    },
    InventoryRejected {
        detail: String,
    },
    /// A crash left part of a line, which nobody was ever told was stored. It is kept here.
    TornLine {
        text: String,
        /// If not, it is no start of a line, and something else wrote it.
        by_a_crash: bool,
    },
    /// The files up to this record are about to be removed, as they are past their retention.
    Pruned {
        through: Head,
        files: usize,
        is_archived: bool,
    },
    /// The ledger or the archive has a head that this chain does not lead on from, and is about to get another.
    HeadMismatch {
        head: Head,
    },
    /// Writing works again after a failure, during which every join was refused.
    Resumed {
        failure: String,
    },
}

impl Event {
    pub const NAMES: [&str; 26] = [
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
        "migrated",
        "ledger_created",
        "ledger_restored",
        "chain_retired",
        "operator",
        "started",
        "stopped",
        "inventory_loaded",
        "inventory_rejected",
        "torn_line",
        "pruned",
        "head_mismatch",
        "resumed",
    ];
}

/// What a join left in the ledger, and the rest of its record does not tell. A restore needs it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pinned {
    /// When the join was judged.
    pub at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub join_by: Option<Timestamp>,
    /// The earlier client certificate that the kubelet goes on with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keeps: Option<Fingerprint>,
    /// That certificate, if the ledger did not list it before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adopted: Option<IssuedCertificate>,
    /// Those that the node asked for and may have.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

/// Who ran a command.
#[derive(Debug, Clone, Serialize)]
pub struct Operator {
    pub user: String,
    /// Whom the API server takes the command's kubeconfig for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubernetes_user: Option<String>,
}

/// A CertificateSigningRequest.
#[derive(Debug, Clone, Serialize)]
pub struct Signing {
    pub request: String,
    pub user: String,
    pub node: NodeName,
    /// Absent for the control plane, and for a node that is not adopted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
    pub usage: &'static str,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
pub struct Denied {
    /// What was asked for: `request`, `node` or `certificate`.
    pub gate: &'static str,
    pub user: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credential: Option<Fingerprint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeName>,
    pub reason: &'static str,
    pub detail: String,
    /// False in `mode: audit`, and for a certificate that something else had approved.
    pub enforced: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct IssuedCertificate {
    pub usage: String,
    pub serial: String,
    pub fingerprint: Fingerprint,
    pub expires_at: Timestamp,
}

impl From<&Certificate> for IssuedCertificate {
    fn from(certificate: &Certificate) -> Self {
        let Certificate { usage, serial, fingerprint, expires_at, .. } = certificate.clone();
        Self { usage: usage.as_str().into(), serial, fingerprint, expires_at }
    }
}
