//! An attachment is data that is too large to repeat in each record. It is stored once, next to the
//! chains, and named after its hash. Records contain that hash, so their signatures cover the
//! attachment too.

use std::io::Read;

use nodeproof_decision::Policy;
use nodeproof_decision::kops::KopsRules;
use nodeproof_protocol::Fingerprint;
use serde::{Deserialize, Serialize};

use crate::{Error, Sources};

/// This is many times the size of the largest event log that an agent may send, or of a bundle of
/// root certificates.
const MAX_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Attachment {
    /// This is a TPM's event log. The kernel command line in it can contain a secret.
    EventLog,
    /// This is an agent's `TpmOffer` without the attestation key.
    Endorsement,
    /// This is a machine's binary IMA list.
    ImaList,
    /// This is a serialized [`PolicySnapshot`].
    Policy,
}

/// A snapshot of every setting that decides who may join. The serialized form is a stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PolicySnapshot {
    v: u32,
    pub policy: Policy,
    pub kops: KopsRules,
}

impl Attachment {
    pub const ALL: [Self; 4] = [Self::EventLog, Self::Endorsement, Self::ImaList, Self::Policy];

    pub fn directory(self) -> &'static str {
        match self {
            Self::EventLog => "eventlogs",
            Self::Endorsement => "endorsements",
            Self::ImaList => "ima",
            Self::Policy => "policies",
        }
    }

    /// Returns the hash in a file's name, or `None` if the name is not that of an attachment of
    /// this kind.
    pub fn hash_of(self, name: &str) -> Option<Fingerprint> {
        Fingerprint::from_hex(name.as_bytes().get(..64)?)
            .filter(|hash| self.path(*hash).ends_with(name))
    }

    /// Returns the attachment's path, relative to the log's directory.
    pub fn path(self, hash: Fingerprint) -> String {
        let extension = if matches!(self, Self::EventLog | Self::ImaList) { "bin" } else { "json" };
        format!("{}/{}.{extension}", self.directory(), hash.hex())
    }
}

impl PolicySnapshot {
    pub fn new(policy: Policy, kops: KopsRules) -> Self {
        Self { v: 1, policy, kops }
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a policy's keys are all texts or numbers")
    }

    pub fn from_json(json: &[u8]) -> Option<Self> {
        serde_json::from_slice(json).ok().filter(|terms: &Self| terms.v == 1)
    }
}

impl Sources {
    /// Reads an attachment. A file that does not match its hash is treated as missing.
    pub fn attachment(
        &self,
        kind: Attachment,
        hash: Fingerprint,
    ) -> Result<Option<Vec<u8>>, Error> {
        let name = kind.path(hash);
        for store in &self.0 {
            let (Some(file), mut bytes) = (store.open(&name)?, Vec::new()) else { continue };
            file.take(MAX_BYTES)
                .read_to_end(&mut bytes)
                .map_err(Error::at(store.locate(&name).as_ref()))?;
            if Fingerprint::of(&bytes) == hash {
                return Ok(Some(bytes));
            }
        }
        Ok(None)
    }
}
