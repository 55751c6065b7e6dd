//! An [`Attempt`] records how far a join got and what was known at that point. Its serialized form
//! is a stored format.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Instant;

use nodeproof_decision::{Check, Prior, Trust};
use nodeproof_protocol::tpm::Attested;
use nodeproof_protocol::{AgentVersion, Bytes, Fingerprint, GroupName, NodeName};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::Cloud;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Attempt {
    pub source: SocketAddr,
    pub step: Step,
    /// This is true once the caller has answered the callback. Until then, `instance` and `node`
    /// are only what the caller claims.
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
    /// The machine's group waives the callback, so only its TPM can make it `proven`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub callback_waived: bool,
    /// For a request to the kOps listener, this is `unproven` or names what tied the caller to the
    /// machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kops: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloud: Option<Box<Cloud>>,
    /// This is what the ledger held for the machine before this join.
    #[serde(default, skip_serializing_if = "Prior::is_empty")]
    pub ledger: Prior,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub offers_tpm: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tpm: Option<Box<TpmEvidence>>,
    pub checks: Checks,
}

/// The step of a join that was started last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Hello,
    Evidence,
    LookUp,
    Callback,
    Finish,
    /// This is no step of a join, but a quote between joins.
    Attestation,
}

/// The checks that ran, each with its duration in microseconds.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Checks {
    pub passed: BTreeMap<Check, u64>,
    /// A join stops at its first failed check, so this has at most one entry.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub failed: BTreeMap<Check, u64>,
    #[serde(skip)]
    running: Option<(Check, Instant)>,
}

/// A verified TPM quote, with enough data to verify it again. The quote is bound to a session that
/// has ended, so nobody can reuse it to join.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TpmEvidence {
    pub endorsement_key: Fingerprint,
    /// `trust` and `reset_count` are present only if the join was admitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trust: Option<Trust>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reset_count: Option<u32>,
    pub holds_identity: bool,
    /// This is true if `pcrs` differ from the values at the machine's previous join.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub boot_changed: bool,
    /// The hash of the PCR values without what user space has added. It is present if the join was admitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot: Option<Fingerprint>,
    /// The PCR values come from the SHA-256 bank and are in hex.
    #[serde(deserialize_with = "numbered")]
    pub pcrs: BTreeMap<u8, String>,
    /// The event log is stored as an attachment under this hash.
    pub event_log: Fingerprint,
    /// The endorsement key and its certificates are stored as an attachment under this hash.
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
            callback_waived: false,
            kops: None,
            cloud: None,
            ledger: Prior::default(),
            offers_tpm: false,
            tpm: None,
            checks: Checks::default(),
        }
    }

    /// Returns whether the provider or the ledger knows the claimed machine.
    pub fn claims_known_machine(&self) -> bool {
        !self.ledger.is_empty()
            || self.cloud.as_ref().is_some_and(|cloud| cloud.is_known_to_provider())
    }
}

impl Step {
    pub(crate) fn of(check: Check) -> Self {
        match check {
            Check::Cluster => Self::Hello,
            Check::Signature | Check::Evidence => Self::Evidence,
            Check::LookUp | Check::Group => Self::LookUp,
            Check::Callback | Check::TpmKeys => Self::Callback,
            _ => Self::Finish,
        }
    }
}

impl Checks {
    /// Forgets `check` and the checks after it, which are about to be tried again.
    pub(crate) fn rewind_to(&mut self, check: Check) {
        self.running = None;
        self.passed.retain(|passed, _| *passed < check);
    }

    /// Starts timing `check`, and marks the previous check as passed.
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

/// Reads a map whose keys are numbers. Inside a tagged enum, serde sees JSON's keys only as strings.
fn numbered<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<u8, String>, D::Error> {
    let entry = |(key, value): (String, _)| Ok((key.parse().map_err(D::Error::custom)?, value));
    BTreeMap::deserialize(deserializer)?.into_iter().map(entry).collect()
}
