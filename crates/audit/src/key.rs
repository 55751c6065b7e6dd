//! Each state directory has an Ed25519 key, which is used only to sign its audit chains.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use nodeproof_protocol::{Bytes, Fingerprint, random};
use nodeproof_system::files::write_whole;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use crate::Error;

/// In DER, these headers precede the 32 bytes of the private and the public key (RFC 8410).
const PRIVATE_HEADER: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const PUBLIC_HEADER: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

pub struct Signer(Ed25519KeyPair);

/// An Ed25519 public key, encoded as a SubjectPublicKeyInfo.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Bytes")]
pub struct PublicKey(Bytes);

impl Signer {
    /// Loads the key, creating it if it is missing, and makes sure that the `.pub` file next to it
    /// contains the public key.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if !path.try_exists().map_err(Error::at(path))? {
            let new = to_pem("PRIVATE KEY", &[PRIVATE_HEADER, &random::<32>()].concat());
            match write_whole(path, new.as_bytes(), 0o600, false) {
                Err(cause) if cause.kind() != ErrorKind::AlreadyExists => {
                    return Err(Error::at(path)(cause));
                }
                _ => {}
            }
        }
        let pem = pem::parse(std::fs::read(path).map_err(Error::at(path))?).ok();
        let pair =
            pem.and_then(|pem| Ed25519KeyPair::from_pkcs8_maybe_unchecked(pem.contents()).ok());
        let wanted = "an Ed25519 private key in PEM. Move this file away, and a new key is made";
        let signer = Self(pair.ok_or(Error::Key { path: path.into(), wanted })?);

        // Earlier keys stay in the `.pub` file, because their chains must still be verifiable.
        let public = Self::public_path(path);
        let mut keys = if public.exists() { PublicKey::read_all(&public)? } else { Vec::new() };
        if !keys.contains(&signer.public()) {
            keys.push(signer.public());
            let text: String = keys.iter().map(PublicKey::to_pem).collect();
            write_whole(&public, text.as_bytes(), 0o644, true).map_err(Error::at(&public))?;
        }
        Ok(signer)
    }

    pub fn public_path(key: &Path) -> PathBuf {
        key.with_extension("pub")
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(Bytes([PUBLIC_HEADER, self.0.public_key().as_ref()].concat()))
    }

    pub(crate) fn sign(&self, message: &[u8]) -> Bytes {
        Bytes(self.0.sign(message).as_ref().into())
    }
}

impl PublicKey {
    pub fn read_all(path: &Path) -> Result<Vec<Self>, Error> {
        let blocks = pem::parse_many(std::fs::read(path).map_err(Error::at(path))?);
        let key = |block: pem::Pem| Bytes(block.into_contents()).try_into().ok();
        let keys: Option<Vec<_>> = blocks.unwrap_or_default().into_iter().map(key).collect();
        let wanted = "Ed25519 public keys in PEM, as in audit.pub or from `nodeproof audit keys`";
        keys.filter(|keys| !keys.is_empty()).ok_or(Error::Key { path: path.into(), wanted })
    }

    pub fn to_pem(&self) -> String {
        to_pem("PUBLIC KEY", &self.0.0)
    }

    /// Returns the suffix of this key's chain names, which keeps the names unique across replicas.
    pub fn id(&self) -> String {
        Fingerprint::of(&self.0.0).hex()[..12].into()
    }

    /// Returns whether `chain` is named after this key. One replica's key must not be accepted for
    /// another replica's chain.
    pub fn owns(&self, chain: &str) -> bool {
        chain.rsplit_once('.').is_some_and(|(_, id)| id == self.id())
    }

    pub(crate) fn signed(&self, message: &[u8], signature: &[u8]) -> bool {
        let point = &self.0.0[PUBLIC_HEADER.len()..];
        UnparsedPublicKey::new(&ED25519, point).verify(message, signature).is_ok()
    }
}

impl TryFrom<Bytes> for PublicKey {
    type Error = &'static str;

    fn try_from(spki: Bytes) -> Result<Self, Self::Error> {
        let fits = spki.0.strip_prefix(PUBLIC_HEADER).is_some_and(|point| point.len() == 32);
        fits.then_some(Self(spki)).ok_or("expected an Ed25519 public key")
    }
}

fn to_pem(tag: &str, der: &[u8]) -> String {
    let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(tag, der), style)
}
