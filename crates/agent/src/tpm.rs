//! Defines the TPM operations that a join needs. The only real implementation is in the binary, so
//! that other users of this library do not link libtss2.

use std::path::PathBuf;

use nodeproof_protocol::attestation::{Answer, Challenge};
use nodeproof_protocol::tpm::{TpmChallenge, TpmOffer, TpmProof};
use nodeproof_protocol::{Binding, Bytes, PublicKey};
use serde::{Deserialize, Serialize};

use crate::Error;

/// Represents a TPM whose keys stay loaded until the value is dropped. Every call blocks.
pub trait Tpm: Sync {
    fn offer(&self) -> TpmOffer;

    /// Returns the TPM's identity key, if the TPM was opened with a seed for that key.
    fn identity(&self) -> Option<PublicKey>;

    /// Signs `binding` with the TPM's identity key, and returns the signature in ASN.1 DER.
    fn sign(&self, binding: Binding) -> Result<Bytes, Error>;

    fn prove(&self, challenge: &TpmChallenge, binding: Binding) -> Result<TpmProof, Error>;
}

/// Opens a TPM. The identity key is derived from the optional seed and the TPM's own secret, so
/// both are needed to use the key.
pub type OpenTpm = fn(&TpmSettings, Option<[u8; 32]>) -> Result<Box<dyn Tpm>, Error>;

/// Answers a challenge of continuous attestation. It holds the TPM only meanwhile.
pub type Attest = fn(&TpmSettings, &Challenge, Binding) -> Result<Answer, Error>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TpmSettings {
    /// The device is a path or `swtpm:host=IP,port=PORT`. The default is the kernel's resource
    /// manager.
    pub device: Option<String>,
    pub endorsement_key: Option<KeyKind>,
    pub holds_identity: bool,
    pub password_file: Option<PathBuf>,
    pub event_log: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ima_list: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum KeyKind {
    Rsa,
    P256,
    P384,
}

pub fn unsupported() -> Error {
    let problem =
        "this build has no TPM support. Use nodeproof-agent-tpm, or build with `--features tpm`";
    Error::Usage(problem.into())
}
