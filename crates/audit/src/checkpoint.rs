//! A signed head, for keeping away from the log. The serialized form is stored.

use jiff::Timestamp;
use nodeproof_protocol::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Head, Home, PublicKey};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub v: u32,
    pub head: Head,
    /// How many of the chain's records are in the archive.
    pub archived: u64,
    pub replica: String,
    pub time: Timestamp,
    pub key: PublicKey,
    sig: Bytes,
    /// By `audit retire`. It is not signed, and counts only in the ledger.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_retired: bool,
}

impl Checkpoint {
    /// In an archive. Apart from the chains' files, as each of these has many versions.
    pub const FOLDER: &str = "checkpoints/";

    pub fn path(chain: &str) -> String {
        format!("{}{chain}.json", Self::FOLDER)
    }

    pub(crate) fn new(head: Head, archived: u64, Home { signer, stamp, .. }: &Home) -> Self {
        let (replica, time, key) = (stamp.replica.clone(), Timestamp::now(), signer.public());
        let unsigned = Self {
            v: 1,
            head,
            archived,
            replica,
            time,
            key,
            sig: Bytes(Vec::new()),
            is_retired: false,
        };
        Self { sig: signer.sign(unsigned.message().as_bytes()), ..unsigned }
    }

    /// Whether the key that it names owns its chain, and signed it. Whether to trust that key is the
    /// reader's to say.
    pub fn is_genuine(&self) -> bool {
        self.key.owns(&self.head.chain) && self.key.signed(self.message().as_bytes(), &self.sig.0)
    }

    /// No JSON, so that it can never pass for a record.
    fn message(&self) -> String {
        let Self { v, head, archived, replica, time, .. } = self;
        format!("nodeproof checkpoint {v}\n{head}\n{archived}\n{}\n{replica}", time.as_second())
    }
}
