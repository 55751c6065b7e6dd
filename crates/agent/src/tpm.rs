//! What a join needs of a TPM. The one real implementation is in the binary, so that nothing else
//! that uses this library links libtss2.

use std::path::PathBuf;

use nodeproof_protocol::tpm::{TpmChallenge, TpmOffer, TpmProof};
use nodeproof_protocol::{Binding, Bytes, PublicKey};
use serde::{Deserialize, Serialize};

use crate::Error;

/// A TPM with its keys loaded, until it is dropped. Every call blocks.
pub trait Tpm: Sync {
    fn offer(&self) -> TpmOffer;

    /// If it was opened with a seed for one.
    fn identity(&self) -> Option<PublicKey>;

    /// With that key, in ASN.1.
    fn sign(&self, binding: Binding) -> Result<Bytes, Error>;

    fn prove(&self, challenge: &TpmChallenge, binding: Binding) -> Result<TpmProof, Error>;
}

/// The identity key follows from the seed and the TPM's own secret, so it needs both.
pub type OpenTpm = fn(&TpmSettings, Option<[u8; 32]>) -> Result<Box<dyn Tpm>, Error>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TpmSettings {
    /// A path, or `swtpm:host=IP,port=PORT`. By default the kernel's resource manager.
    pub device: Option<String>,
    pub endorsement_key: Option<KeyKind>,
    pub holds_identity: bool,
    pub password_file: Option<PathBuf>,
    pub event_log: Option<PathBuf>,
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
