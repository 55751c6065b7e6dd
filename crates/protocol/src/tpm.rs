//! Defines the TPM's part of a join. Structures are in the TPM's own encoding, without the size
//! prefix of a TPM2B.

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// The keys of the caller's TPM.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct TpmOffer {
    /// A TPMT_PUBLIC.
    pub endorsement_key: Bytes,
    /// The TPMT_PUBLIC of the attestation key, which is either a primary key of the endorsement
    /// hierarchy or a child of the endorsement key.
    pub attestation_key: Bytes,
    /// The endorsement key's certificate, exactly as it is stored in the TPM's NV memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate: Option<Bytes>,
    /// The intermediate certificates that the TPM stores, as concatenated DER.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub intermediates: Option<Bytes>,
}

/// The inputs for TPM2_ActivateCredential and TPM2_Quote.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct TpmChallenge {
    pub credential: Bytes,
    pub seed: Bytes,
    /// The PCRs to quote from the SHA-256 bank, in ascending order.
    pub pcrs: Vec<u8>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct TpmProof {
    /// The secret that TPM2_ActivateCredential recovered from the challenge. The caller gets one
    /// attempt, on this connection only.
    pub secret: Bytes,
    pub quote: Attested,
    /// The values of the requested PCRs, in the order of the challenge.
    pub pcrs: Vec<Bytes>,
    /// The firmware's event log. It is empty if the machine has none.
    pub event_log: Bytes,
    /// The certification of the identity key. It is present if that key is held in the TPM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<CertifiedKey>,
}

/// A statement that the attestation key has signed, with the binding as its qualifying data.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Attested {
    /// A TPMS_ATTEST.
    pub message: Bytes,
    /// A TPMT_SIGNATURE.
    pub signature: Bytes,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct CertifiedKey {
    /// A TPMT_PUBLIC.
    pub public: Bytes,
    /// The output of TPM2_Certify for this key.
    pub certification: Attested,
}
