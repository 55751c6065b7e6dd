//! What a record can say. The serialized form is stored: add fields and events, change none.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use nodeproof_protocol::tpm::Attested;
use nodeproof_protocol::{AgentVersion, Bytes, Fingerprint, GroupName, NodeName};
use serde::Serialize;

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
        #[serde(skip_serializing_if = "Option::is_none")]
        tpm: Option<Box<TpmEvidence>>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        findings: Vec<String>,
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
    /// Stands for the refused and abandoned joins of unproven callers that were past the budget.
    Summary {
        since: Timestamp,
        count: u64,
        by_reason: BTreeMap<&'static str, u64>,
        /// Of the first sources only, so the counts may add up to less.
        by_source: BTreeMap<IpAddr, u64>,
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
    /// A Node's labels or annotations are about to be changed. A key with no value is removed.
    Published {
        node: NodeName,
        labels: BTreeMap<String, Option<String>>,
        annotations: BTreeMap<String, Option<String>>,
    },
    /// The pin of an instance that is gone is about to be dropped.
    Collected {
        instance: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        node: Option<NodeName>,
    },
    /// The embedded ledger is about to be given up for the one in the cluster.
    Migrated {
        user: String,
        records: usize,
    },
    /// A `nodes` command.
    Operator {
        action: &'static str,
        user: String,
        instance: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        node: Option<NodeName>,
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        endorsement_key: Option<Fingerprint>,
    },
    Started {
        version: &'static str,
    },
    Stopped,
    InventoryLoaded {
        nodes: usize,
    },
    InventoryRejected {
        detail: String,
    },
    /// A crash left part of a line, which nobody was ever told was stored. It is kept here.
    TornLine {
        text: String,
    },
    /// Writing works again after a failure, during which every join was refused.
    Resumed {
        failure: String,
    },
}

/// Enough to check the quote again. It is bound to a session that is over, so it opens nothing.
#[derive(Debug, Clone, Serialize)]
pub struct TpmEvidence {
    pub endorsement_key: Fingerprint,
    pub trust: &'static str,
    pub reset_count: u32,
    pub holds_identity: bool,
    /// Of the SHA-256 bank, in hex.
    pub pcrs: BTreeMap<u8, String>,
    /// The name under which it is stored.
    pub event_log: Fingerprint,
    pub attestation_key: Bytes,
    pub quote: Attested,
    pub nonce: String,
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

/// How far a join got, and what was known by then.
#[derive(Debug, Clone, Serialize)]
pub struct Attempt {
    pub source: SocketAddr,
    pub step: Step,
    /// Whether the callback was answered. Until then, `instance` and `node` are only a claim.
    pub proven: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_version: Option<AgentVersion>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity_key: Option<Fingerprint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<GroupName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub callback: Option<SocketAddr>,

    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused_boot: Option<RefusedBoot>,
    /// On the kOps listener: `unproven`, or what tied the caller to the machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kops: Option<&'static str>,
}

/// A boot that a trusted TPM quoted, and that a policy refused.
#[derive(Debug, Clone, Serialize)]
pub struct RefusedBoot {
    /// As in [`TpmEvidence`].
    pub pcrs: BTreeMap<u8, String>,
    pub event_log: Fingerprint,
}

/// The last step that began.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Hello,
    Evidence,
    LookUp,
    Callback,
    Finish,
}

#[derive(Debug, Clone, Serialize)]
pub struct IssuedCertificate {
    pub usage: &'static str,
    pub serial: String,
    pub fingerprint: Fingerprint,
    pub expires_at: Timestamp,
}

impl Attempt {
    pub fn from_source(source: SocketAddr) -> Self {
        Self {
            source,
            step: Step::Hello,
            proven: false,
            instance: None,
            agent_version: None,
            identity_key: None,
            evidence: None,
            node: None,
            group: None,
            callback: None,
            refused_boot: None,
            kops: None,
        }
    }
}
