//! What the ledger stores of a machine's TPM.

use nodeproof_protocol::{Bytes, Fingerprint};
use serde::{Deserialize, Serialize};

/// Says why an endorsement key is trusted to be this machine's. Only `Listed` and `Cloud` tie the
/// key to the machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Trust {
    Listed,
    Cloud,
    /// A manufacturer certified the key, which shows only that it belongs to some real TPM.
    Manufacturer,
    /// The key is trusted on first use, so it may belong to anything that acts as a TPM.
    FirstUse,
}

/// Holds what the ledger keeps about a machine's TPM.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TpmRegistration {
    pub endorsement_key: Fingerprint,
    pub trust: Trust,
    /// The TPMT_PUBLIC of the key that signed the latest join's quote. Only it can attest between joins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attestation_key: Option<Bytes>,
    pub reset_count: u32,
    pub holds_identity: bool,
    /// This is the hash of the PCR values that the TPM last quoted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot: Option<Fingerprint>,
    /// This says why the group's trial policy would have refused the latest join.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trial_failure: Option<String>,
}

impl Trust {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Listed => "listed",
            Self::Cloud => "cloud",
            Self::Manufacturer => "manufacturer",
            Self::FirstUse => "first_use",
        }
    }
}
