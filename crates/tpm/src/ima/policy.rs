//! Defines the IMA policy, which says which files a machine may run.

use std::collections::BTreeSet;
use std::fmt;

use nodeproof_protocol::printable;
use serde::{Deserialize, Serialize};

use super::Entry;
use crate::signing_key::MAX_KEYS;
use crate::{Error, Hash, Result, Sha256, SigningKey, ensure, error};

const FORMAT_VERSION: u32 = 1;
const MAX_NAMED: usize = 5;
const MAX_PATH_BYTES: usize = 200;
/// Once this many files have failed, no more signatures are verified. That bounds the work on a hostile list.
const MAX_FAILURES: usize = 100;
/// The hashes that an IMA signature can name, by the kernel's numbers.
const SIGNED_HASHES: [(u8, Hash); 3] = [(4, Hash::Sha256), (5, Hash::Sha384), (6, Hash::Sha512)];

/// A file's digest as IMA writes it, such as `sha256:HEX`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct FileDigest(String);

/// A policy as the operator writes it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
    pub digests: BTreeSet<FileDigest>,
    /// A file also passes if one of these keys has signed it.
    pub signed_by: Vec<SigningKey>,
    /// These never pass, even with a signature.
    pub denied: BTreeSet<FileDigest>,
    pub allow_violations: bool,
}

/// Rules that have been validated together.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "Rules")]
pub struct Policy(Rules);

/// What a policy has not allowed so far in one boot.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Findings {
    count: usize,
    first: Vec<String>,
}

impl Policy {
    pub fn allows_nothing(&self) -> bool {
        self.0.digests.is_empty() && self.0.signed_by.is_empty()
    }

    pub fn rules(&self) -> &Rules {
        &self.0
    }

    /// Adds the entries that are not allowed to `findings`.
    pub fn check(&self, entries: &[Entry], findings: &mut Findings) {
        let Rules { digests, denied, allow_violations, .. } = &self.0;
        // Root can list one signed file any number of times.
        let mut signed = BTreeSet::new();
        for entry in entries {
            match entry {
                Entry::Violation if *allow_violations => {}
                Entry::Violation => findings.add(|| {
                    "a violation (a file was measured while it was open for writing)".into()
                }),
                Entry::File { digest, signature, .. }
                    if !denied.contains(digest)
                        && (digests.contains(digest)
                            || signed.contains(digest)
                            || findings.count < MAX_FAILURES
                                && self.is_signed(digest, signature)
                                && signed.insert(digest)) => {}
                Entry::File { digest, path, .. } => findings.add(|| {
                    format!(
                        "{} ({digest})",
                        printable(&String::from_utf8_lossy(
                            &path[..path.len().min(MAX_PATH_BYTES)]
                        ))
                    )
                }),
            }
        }
    }

    /// Verifies a signature of type 3 and version 2, as `evmctl ima_sign` makes.
    fn is_signed(&self, digest: &FileDigest, signature: &[u8]) -> bool {
        let [3, 2, hash, _, _, _, _, _, _, signature @ ..] = signature else { return false };
        let Some((_, hash)) = SIGNED_HASHES.iter().find(|(id, _)| id == hash) else { return false };
        let digest =
            digest.0.strip_prefix(&format!("{hash}:")).and_then(|digits| hex::decode(digits).ok());
        digest.is_some_and(|digest| {
            self.0.signed_by.iter().any(|key| key.signed_digest(*hash, &digest, signature))
        })
    }
}

impl Findings {
    pub fn verdict(&self) -> Result<()> {
        let more = match self.count - self.first.len() {
            0 => String::new(),
            more => format!(", and {more} more"),
        };
        ensure!(self.count == 0, "the IMA policy does not allow {}{more}", self.first.join(", "));
        Ok(())
    }

    fn add(&mut self, describe: impl FnOnce() -> String) {
        self.count += 1;
        if self.first.len() < MAX_NAMED {
            self.first.push(describe());
        }
    }
}

impl FileDigest {
    /// Parses `ALGORITHM:`, a NUL and the digest. Newer templates put `ima:` or `verity:` first.
    pub(super) fn from_field(field: &[u8]) -> Result<Self> {
        let nul = field
            .iter()
            .position(|byte| *byte == 0)
            .filter(|_| field.len() <= 100)
            .ok_or_else(|| error!("an entry of the IMA list has no digest"))?;
        let algorithm = String::from_utf8_lossy(&field[..nul]);
        Ok(Self(printable(algorithm.trim_start_matches("ima:")) + &hex::encode(&field[nul + 1..])))
    }
}

impl From<Sha256> for FileDigest {
    fn from(digest: Sha256) -> Self {
        Self(digest.to_string())
    }
}

/// Without a prefix, the length selects the algorithm.
impl TryFrom<String> for FileDigest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let text = text.to_ascii_lowercase();
        let (prefix, digits) = text.split_at(text.rfind(':').map_or(0, |colon| colon + 1));
        let fits = |hash: &Hash| {
            hex::decode(digits).is_ok_and(|digest| digest.len() == hash.size())
                && [String::new(), format!("{hash}:"), format!("verity:{hash}:")]
                    .iter()
                    .any(|own| own == prefix)
        };
        let hash = Hash::ALL.into_iter().find(fits).ok_or_else(|| error!("a file's digest is written as sha256: and 64 hex digits, or likewise for sha1, sha384 or sha512"))?;
        Ok(Self(if prefix.is_empty() { format!("{hash}:{digits}") } else { text }))
    }
}

impl fmt::Display for FileDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl TryFrom<Rules> for Policy {
    type Error = Error;

    fn try_from(rules: Rules) -> Result<Self> {
        ensure!(
            rules.version.is_none_or(|version| version == FORMAT_VERSION),
            "this release reads version {FORMAT_VERSION} only"
        );
        ensure!(rules.signed_by.len() <= MAX_KEYS, "signed_by takes at most {MAX_KEYS} keys");
        Ok(Self(rules))
    }
}
