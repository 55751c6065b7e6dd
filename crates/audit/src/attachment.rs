//! What is too large to repeat in each record. It is stored once, beside the chains, under the hash
//! that records give; so their signatures cover it.

use std::io::Read;

use nodeproof_decision::Policy;
use nodeproof_decision::stock::StockRules;
use nodeproof_protocol::Fingerprint;
use serde::{Deserialize, Serialize};

use crate::{Error, Sources};

/// Many times the largest event log that an agent may send, or bundle of roots.
const MAX_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Attachment {
    /// A TPM's. Its kernel command line can hold a secret.
    EventLog,
    /// An agent's `TpmOffer`, with no attestation key.
    Endorsement,
    /// [`Terms`].
    Policy,
}

/// All that the config has to say on who may join. The serialized form is stored.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Terms {
    v: u32,
    pub policy: Policy,
    pub kops: StockRules,
}

impl Attachment {
    pub const ALL: [Self; 3] = [Self::EventLog, Self::Endorsement, Self::Policy];

    pub fn folder(self) -> &'static str {
        match self {
            Self::EventLog => "eventlogs",
            Self::Endorsement => "endorsements",
            Self::Policy => "policies",
        }
    }

    /// What a file in its folder is named after, if it is one of ours.
    pub fn hash_of(self, name: &str) -> Option<Fingerprint> {
        Fingerprint::from_hex(name.as_bytes().get(..64)?)
            .filter(|hash| self.path(*hash).ends_with(name))
    }

    /// From the log's folder.
    pub fn path(self, hash: Fingerprint) -> String {
        let extension = if self == Self::EventLog { "bin" } else { "json" };
        format!("{}/{}.{extension}", self.folder(), hash.hex())
    }
}

impl Terms {
    pub fn new(policy: Policy, kops: StockRules) -> Self {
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
    /// A file that does not match its hash is as good as none.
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
