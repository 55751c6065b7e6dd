//! Defines the messages of continuous attestation. The agent keeps one TLS connection open and sends
//! [`Open`]. It then answers each [`Challenge`] with an [`Answer`].
//!
//! Each message is JSON, after its length as a 32-bit big-endian number. HTTP would cost the verifier
//! more memory for each open connection than all the rest does.

use serde::{Deserialize, Serialize};

use crate::tpm::Attested;
use crate::{Bytes, ClusterName, NodeName, PublicKey};

/// The TLS application protocol that selects these messages on the join port.
pub const ALPN: &[u8] = b"nodeproof-attest/1";
/// This holds the largest event log and the largest IMA list, in base64.
pub const MAX_ANSWER_BYTES: usize = 17 << 20;
/// Every other message is below this size, and so is an answer with no log and few IMA entries.
pub const MAX_SMALL_BYTES: usize = 8 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub struct Open {
    pub cluster: ClusterName,
    pub node: NodeName,
    pub identity: PublicKey,
    /// The identity key's signature over the session's binding.
    pub signature: Bytes,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Challenge(Challenge),
    /// The verifier then closes the connection.
    Declined(Declined),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Challenge {
    pub nonce: Bytes,
    /// The agent waits this long before it asks its TPM.
    pub wait_ms: u32,
    /// The PCRs to quote from the SHA-256 bank, in ascending order.
    pub pcrs: Vec<u8>,
    pub wants_event_log: bool,
    /// The verifier has replayed the IMA list this far. It is absent if the group has no IMA policy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ima: Option<ImaPosition>,
    /// What the ledger says of the machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<AttestationStatus>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ImaPosition {
    pub bytes: u64,
    /// The value of PCR 10 at that point.
    pub value: Bytes,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Answer {
    pub quote: Attested,
    /// The values of the requested PCRs, in the order of the challenge.
    pub pcrs: Vec<Bytes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub event_log: Option<Bytes>,
    /// The binary IMA list from the challenge's position on, read after the quote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ima: Option<Bytes>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Declined {
    pub message: String,
    /// The number of seconds to wait before asking this verifier again.
    pub retry_after: u32,
    /// Whether the machine must join again first.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rejoin: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct AttestationStatus {
    /// `good`, `stale` or `bad`; or `at-join` for a machine that attests only when it joins.
    pub state: String,
    /// Says what is wrong. It is absent if nothing is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

impl std::fmt::Display for AttestationStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.state)?;
        self.problem.iter().try_for_each(|problem| write!(f, ": {problem}"))
    }
}
