//! Defines the hash algorithms, with the numeric IDs that TPMs use for them.

use std::fmt;
use std::str::FromStr;

use ring::{digest, hmac};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, error};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Hash {
    Sha1 = 0x04,
    Sha256 = 0x0b,
    Sha384 = 0x0c,
    Sha512 = 0x0d,
}

/// A digest in a policy. It may have a `sha256:` or `0x` prefix, and upper- or lower-case digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Sha256(pub [u8; 32]);

impl Hash {
    pub(crate) const ALL: [Self; 4] = [Self::Sha1, Self::Sha256, Self::Sha384, Self::Sha512];

    pub(crate) fn known(id: u16) -> Option<Self> {
        Self::ALL.into_iter().find(|hash| *hash as u16 == id)
    }

    pub(crate) fn from_id(id: u16) -> Result<Self> {
        Self::known(id).ok_or_else(|| error!("the hash algorithm {id:#06x} is not supported"))
    }

    pub fn size(self) -> usize {
        self.hmac().digest_algorithm().output_len()
    }

    pub fn of(self, parts: &[&[u8]]) -> digest::Digest {
        let mut context = digest::Context::new(self.hmac().digest_algorithm());
        parts.iter().for_each(|part| context.update(part));
        context.finish()
    }

    /// Returns the TPM name of the object with these bytes: the algorithm's ID followed by the
    /// hash.
    pub(crate) fn name(self, parts: &[&[u8]]) -> Vec<u8> {
        [&(self as u16).to_be_bytes(), self.of(parts).as_ref()].concat()
    }

    pub(crate) fn hmac(self) -> hmac::Algorithm {
        match self {
            Self::Sha1 => hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY,
            Self::Sha256 => hmac::HMAC_SHA256,
            Self::Sha384 => hmac::HMAC_SHA384,
            Self::Sha512 => hmac::HMAC_SHA512,
        }
    }
}

impl Sha256 {
    /// The value of a PCR that nothing has been measured into.
    pub const ZERO: Self = Self([0; 32]);

    pub fn of(bytes: &[u8]) -> Self {
        Self(*nodeproof_protocol::Fingerprint::of(bytes).as_bytes())
    }

    /// Returns what a PCR with this value holds once `digest` has been measured into it.
    #[must_use]
    pub fn extended(self, digest: Self) -> Self {
        Self::of([self.0, digest.0].as_flattened())
    }

    pub fn from_slice(digest: &[u8]) -> Option<Self> {
        digest.try_into().ok().map(Self)
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Sha256 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", hex::encode(self.0))
    }
}

impl FromStr for Sha256 {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits =
            ["sha256:", "0x"].iter().find_map(|prefix| text.strip_prefix(prefix)).unwrap_or(text);
        let digest = hex::decode(digits).ok().and_then(|digest| Self::from_slice(&digest));
        digest.ok_or_else(|| error!("a SHA-256 digest has 64 hex digits"))
    }
}

impl TryFrom<String> for Sha256 {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Sha256> for String {
    fn from(digest: Sha256) -> Self {
        digest.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_can_be_read_back() {
        assert_eq!(Hash::Sha384.to_string(), "sha384");
        let written = serde_json::to_string(&Sha256([0xab; 32])).unwrap();
        assert_eq!(written, format!("\"sha256:{}\"", "ab".repeat(32)));
        assert_eq!(serde_json::from_str::<Sha256>(&written).unwrap(), Sha256([0xab; 32]));
    }
}
