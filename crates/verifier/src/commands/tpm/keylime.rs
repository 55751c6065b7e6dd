//! Reads Keylime's runtime policies, signed or not, and its older allowlists.

use std::collections::BTreeMap;

use nodeproof_protocol::Bytes;
use nodeproof_tpm::SigningKey;
use nodeproof_tpm::ima::FileDigest;
use serde::Deserialize;

#[derive(Default)]
pub struct Imported {
    pub files: Vec<(FileDigest, String)>,
    pub keys: Vec<SigningKey>,
    /// Each says what has no counterpart in nodeproof.
    pub notes: Vec<String>,
}

type Digests = BTreeMap<String, Vec<String>>;

#[derive(Deserialize)]
struct Envelope {
    payload: Bytes,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct RuntimePolicy {
    #[serde(alias = "hashes")]
    digests: Digests,
    #[serde(default)]
    excludes: Vec<String>,
    #[serde(default)]
    keyrings: Digests,
    #[serde(default)]
    ima_buf: Digests,
    /// This is JSON inside a string.
    #[serde(default)]
    verification_keys: String,
}

#[derive(Deserialize)]
struct Keyring {
    pubkeys: Vec<Bytes>,
}

pub fn import(text: &str) -> Result<Imported, String> {
    if !text.trim_start().starts_with('{') {
        return allowlist(text);
    }
    let (mut imported, envelope) =
        (Imported::default(), serde_json::from_str::<Envelope>(text).ok());
    let json = envelope.as_ref().map_or(text.as_bytes(), |envelope| &envelope.payload.0);
    let RuntimePolicy { digests, excludes, keyrings, ima_buf, verification_keys } =
        serde_json::from_slice(json)
            .map_err(|cause| format!("this is no Keylime runtime policy: {cause}"))?;
    imported.notes.extend(envelope.map(|_| "the policy's own signature was not verified".into()));
    imported.notes.extend(excludes.iter().map(|pattern| {
        format!("the exclude {pattern} is left out, since no file passes by its path")
    }));
    for (path, digests) in digests.into_iter().chain(keyrings).chain(ima_buf) {
        for digest in digests {
            imported.add(&digest, &path).map_err(|problem| format!("for {path:?}: {problem}"))?;
        }
    }
    if !verification_keys.is_empty() {
        let Keyring { pubkeys } = serde_json::from_str(&verification_keys)
            .map_err(|cause| format!("in verification-keys: {cause}"))?;
        imported.keys = pubkeys
            .iter()
            .map(|der| SigningKey::from_der(&der.0))
            .collect::<Result<_, _>>()
            .map_err(|problem| format!("in verification-keys: {problem}"))?;
    }
    Ok(imported)
}

/// Each line has a digest and a path, as `sha256sum` prints them.
fn allowlist(text: &str) -> Result<Imported, String> {
    let mut imported = Imported::default();
    for (line, number) in text
        .lines()
        .map(str::trim)
        .zip(1..)
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
    {
        let (digest, path) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        imported
            .add(digest.trim_start_matches('\\'), path.trim())
            .map_err(|problem| format!("line {number}: {problem}"))?;
    }
    Ok(imported)
}

impl Imported {
    /// `boot_aggregate` is computed from the quote, and a digest of zeros stands for a violation.
    fn add(&mut self, digest: &str, path: &str) -> Result<(), nodeproof_tpm::Error> {
        let parsed = FileDigest::try_from(digest.to_owned())?;
        if path != "boot_aggregate" && digest.contains(|digit| digit != '0') {
            self.files.push((parsed, path.into()));
        }
        Ok(())
    }
}
