//! A checkpoint is a signed head that is stored separately from the log. Its serialized form is a
//! stored format.

use jiff::Timestamp;
use nodeproof_protocol::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Head, PublicKey, Signer};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub v: u32,
    pub head: Head,
    /// The archive has this many of the chain's records.
    pub archived: u64,
    pub replica: String,
    pub time: Timestamp,
    pub key: PublicKey,
    sig: Bytes,
    /// `audit retire` sets this flag. The signature does not cover it, so it is honoured only in
    /// the ledger's checkpoints.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_retired: bool,
}

impl Checkpoint {
    /// An archive stores checkpoints in this directory. They are separate from the chains' files
    /// because each checkpoint has many object versions.
    pub const DIRECTORY: &str = "checkpoints/";

    pub fn path(chain: &str) -> String {
        format!("{}{chain}.json", Self::DIRECTORY)
    }

    pub(crate) fn new(head: Head, archived: u64, signer: &Signer, replica: &str) -> Self {
        let (replica, time, key) = (replica.to_owned(), Timestamp::now(), signer.public());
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

    /// Returns whether the checkpoint is signed by `key` and its chain belongs to that key. The
    /// caller must decide whether to trust the key.
    pub fn is_genuine(&self) -> bool {
        self.key.owns(&self.head.chain) && self.key.signed(self.message().as_bytes(), &self.sig.0)
    }

    /// Returns the text to sign. It is not JSON, so a checkpoint's signature can never be mistaken
    /// for a record's.
    fn message(&self) -> String {
        let Self { v, head, archived, replica, time, .. } = self;
        format!("nodeproof checkpoint {v}\n{head}\n{archived}\n{}\n{replica}", time.as_second())
    }
}
