//! The TPM's part of a join. Structures are in the TPM's own encoding, without the size that a
//! TPM2B would put before them.

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// The keys of the caller's TPM.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct TpmOffer {
    /// A TPMT_PUBLIC.
    pub endorsement_key: Bytes,
    /// A TPMT_PUBLIC, of a primary key of the endorsement hierarchy or a child of the endorsement key.
    pub attestation_key: Bytes,
    /// The endorsement key's, as it is in NV.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate: Option<Bytes>,
    /// Those that the TPM keeps: DER after DER.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub intermediates: Option<Bytes>,
}

/// For TPM2_ActivateCredential and TPM2_Quote.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct TpmChallenge {
    pub credential: Bytes,
    pub seed: Bytes,
    /// Of the SHA-256 bank, in rising order.
    pub pcrs: Vec<u8>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct TpmProof {
    /// What the TPM made of the challenge. It is good for one guess, on this connection.
    pub secret: Bytes,
    pub quote: Attested,
    /// The values of the PCRs that were asked for, in that order.
    pub pcrs: Vec<Bytes>,
    /// The firmware's. Empty if the machine has none.
    pub event_log: Bytes,
    /// If the identity key lives in the TPM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<CertifiedKey>,
}

/// Signed by the attestation key, with the binding as its qualifying data.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Attested {
    /// A TPMS_ATTEST.
    pub message: Bytes,
    /// A TPMT_SIGNATURE.
    pub signature: Bytes,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct CertifiedKey {
    /// A TPMT_PUBLIC.
    pub public: Bytes,
    /// From TPM2_Certify.
    pub certification: Attested,
}
