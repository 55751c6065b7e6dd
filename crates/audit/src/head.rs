//! Names the last record of a chain.

use std::fmt;
use std::str::FromStr;

use nodeproof_protocol::{Fingerprint, Invalid};
use serde::{Deserialize, Serialize};

/// A position in a chain, written as `CHAIN:SEQ:HEX`. Its hash covers every record up to that
/// position.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Head {
    pub chain: String,
    pub seq: u64,
    pub hash: Fingerprint,
}

impl fmt::Display for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.chain, self.seq, self.hash.hex())
    }
}

impl FromStr for Head {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            let [chain, seq, hash] = text.split(':').collect::<Vec<_>>()[..] else { return None };
            let hash = format!("sha256:{hash}").parse().ok()?;
            Some(Self { chain: chain.to_owned(), seq: seq.parse().ok()?, hash })
        };
        let rule = "write CHAIN:SEQ:HEX, as `audit verify` prints it";
        parse().ok_or_else(|| Invalid::new("head", text, rule))
    }
}

impl TryFrom<String> for Head {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}
