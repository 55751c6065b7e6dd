//! How far a join got, and what was known by then. The serialized form is stored.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Instant;

use nodeproof_decision::{Check, Prior, Trust};
use nodeproof_protocol::tpm::Attested;
use nodeproof_protocol::{AgentVersion, Bytes, Fingerprint, GroupName, NodeName};
use serde::{Deserialize, Serialize};

use crate::Cloud;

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
    /// On the kOps listener: `unproven`, or what tied the caller to the machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kops: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloud: Option<Box<Cloud>>,
    /// What the ledger held before.
    #[serde(skip_serializing_if = "Prior::is_empty")]
    pub ledger: Prior,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub offers_tpm: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tpm: Option<Box<TpmEvidence>>,
    pub checks: Checks,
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

/// Each with the microseconds that it took.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Checks {
    pub passed: BTreeMap<Check, u64>,
    /// At most one.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub failed: BTreeMap<Check, u64>,
    #[serde(skip)]
    running: Option<(Check, Instant)>,
}

/// A quote that has passed, with enough to check it again. It is bound to a session that is over,
/// so it opens nothing.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TpmEvidence {
    pub endorsement_key: Fingerprint,
    /// Like `reset_count`, only of a join that has passed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trust: Option<Trust>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reset_count: Option<u32>,
    pub holds_identity: bool,
    /// Whether `pcrs` differ from those of the machine's last join.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub boot_changed: bool,
    /// Of the SHA-256 bank, in hex.
    pub pcrs: BTreeMap<u8, String>,
    /// The name under which it is stored.
    pub event_log: Fingerprint,
    /// Likewise, of the endorsement key and its certificates.
    pub endorsement: Fingerprint,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub asked_the_cloud: bool,
    /// The endorsement key that the cloud reported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reported: Option<Bytes>,
    pub attestation_key: Bytes,
    pub quote: Attested,
    pub nonce: String,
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
            kops: None,
            cloud: None,
            ledger: Prior::default(),
            offers_tpm: false,
            tpm: None,
            checks: Checks::default(),
        }
    }

    /// Whether the claim is of a machine that the provider or the ledger has.
    pub fn is_of_a_known_machine(&self) -> bool {
        !self.ledger.is_empty() || self.cloud.as_ref().is_some_and(|cloud| cloud.is_listed())
    }
}

impl Checks {
    /// The one before it has passed.
    pub fn begin(&mut self, check: Check) {
        self.pass();
        self.running = Some((check, Instant::now()));
    }

    pub fn pass(&mut self) {
        self.passed.extend(self.running.take().map(took));
    }

    pub fn fail(&mut self) {
        self.failed.extend(self.running.take().map(took));
    }

    pub fn failure(&self) -> Option<Check> {
        self.failed.keys().next().copied()
    }
}

fn took((check, began): (Check, Instant)) -> (Check, u64) {
    (check, began.elapsed().as_micros() as u64)
}
