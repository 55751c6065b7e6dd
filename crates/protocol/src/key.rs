//! Defines public keys, hashes and raw bytes, with their encodings on the wire.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::rand::SystemRandom;
use ring::{digest, signature};
use serde::{Deserialize, Serialize};

use crate::Invalid;

/// An ECDSA P-256 public key: the base64 of its SubjectPublicKeyInfo.
// Only one key type and size is accepted, so a caller cannot make verification expensive.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "Bytes")]
pub struct PublicKey(Bytes);

/// The DER prefix that comes before the curve point in every P-256 key (RFC 5480).
const P256_HEADER: &[u8] = b"\x30\x59\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\
                             \x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x03\x42\x00";

impl PublicKey {
    pub fn spki(&self) -> &[u8] {
        &self.0.0
    }

    /// Returns the uncompressed curve point.
    pub fn point(&self) -> &[u8] {
        &self.spki()[P256_HEADER.len()..]
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(self.spki())
    }

    /// Returns whether this key made `signature` (in ASN.1, with SHA-256) over `message`.
    #[must_use]
    pub fn signed(&self, message: &[u8], signature: &[u8]) -> bool {
        signature::UnparsedPublicKey::new(&signature::ECDSA_P256_SHA256_ASN1, self.point())
            .verify(message, signature)
            .is_ok()
    }
}

impl TryFrom<Bytes> for PublicKey {
    type Error = Invalid;

    fn try_from(spki: Bytes) -> Result<Self, Invalid> {
        match spki.0.strip_prefix(P256_HEADER) {
            Some([0x04, coordinates @ ..]) if coordinates.len() == 64 => Ok(Self(spki)),
            _ => {
                let rule = "send an uncompressed ECDSA P-256 SubjectPublicKeyInfo";
                Err(Invalid::new("public key", &String::from(spki), rule))
            }
        }
    }
}

/// A SHA-256 hash, written `sha256:HEX`. A CA pin is the hash of a SubjectPublicKeyInfo, as in
/// kubeadm.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Fingerprint([u8; 32]);

impl Fingerprint {
    pub fn of(bytes: &[u8]) -> Self {
        let mut hash = [0; 32];
        hash.copy_from_slice(digest::digest(&digest::SHA256, bytes).as_ref());
        Self(hash)
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    /// Parses lower-case hex, exactly as [`Self::hex`] writes it.
    pub fn from_hex(digits: &[u8]) -> Option<Self> {
        let mut hash = [0; 32];
        hex::decode_to_slice(digits, &mut hash).ok()?;
        (!digits.iter().any(u8::is_ascii_uppercase)).then_some(Self(hash))
    }
}

impl FromStr for Fingerprint {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut hash = [0; 32];
        text.strip_prefix("sha256:")
            .and_then(|digits| hex::decode_to_slice(digits, &mut hash).ok())
            .ok_or_else(|| Invalid::new("hash", text, "write sha256: and then 64 hex digits"))?;
        Ok(Self(hash))
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl From<Fingerprint> for String {
    fn from(hash: Fingerprint) -> Self {
        hash.to_string()
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Bytes, in standard base64 with padding.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String", into = "String")]
pub struct Bytes(pub Vec<u8>);

impl TryFrom<String> for Bytes {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        STANDARD.decode(text).map(Self).map_err(|_| "expected standard base64 with padding")
    }
}

impl From<Bytes> for String {
    fn from(bytes: Bytes) -> Self {
        STANDARD.encode(bytes.0)
    }
}

/// Returns bytes from the operating system's random number generator.
///
/// # Panics
/// Panics if the system has no generator, because nothing can safely continue without one.
pub fn random<const N: usize>() -> [u8; N] {
    ring::rand::generate(&SystemRandom::new()).expect("the system has no random source").expose()
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn key(fill: u8) -> PublicKey {
        Bytes([P256_HEADER, &[4], &[fill; 64]].concat()).try_into().unwrap()
    }

    #[test]
    fn only_an_uncompressed_p256_key_is_accepted() {
        let good = key(1).spki().to_vec();
        let edited = |at: usize| {
            let mut spki = good.clone();
            spki[at] ^= 1;
            spki
        };
        for bad in [vec![], good[..90].to_vec(), [&good[..], &[0]].concat(), edited(22), edited(26)]
        {
            assert!(PublicKey::try_from(Bytes(bad)).is_err());
        }
    }

    #[test]
    fn a_hash_is_read_in_either_case_and_needs_its_prefix() {
        let hash = Fingerprint::of(b"x");
        assert_eq!(format!("sha256:{}", hash.hex().to_uppercase()).parse(), Ok(hash));
        assert!(hash.hex().parse::<Fingerprint>().is_err());
        assert!("sha256:abcd".parse::<Fingerprint>().is_err());
    }

    #[test]
    fn a_hash_and_bytes_have_one_spelling() {
        const ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        let hash = Fingerprint::of(b"abc");
        assert_eq!(hex::encode(hash.as_bytes()), ABC);
        for shown in [String::from(hash), format!("{hash:?}")] {
            assert_eq!(shown, format!("sha256:{ABC}"));
        }
        assert_eq!(Fingerprint::from_hex(ABC.as_bytes()), Some(hash));
        assert_eq!(Fingerprint::from_hex(ABC.to_uppercase().as_bytes()), None);
        assert_eq!(String::from(Bytes(vec![0xfb, 0xff])), "+/8=");
    }

    #[test]
    fn a_signature_is_of_one_message_by_one_key() {
        use signature::{EcdsaKeyPair, KeyPair};
        let (kind, random) = (&signature::ECDSA_P256_SHA256_ASN1_SIGNING, SystemRandom::new());
        let [(pair, public), (_, other)] = [(); 2].map(|()| {
            let pkcs8 = EcdsaKeyPair::generate_pkcs8(kind, &random).unwrap();
            let pair = EcdsaKeyPair::from_pkcs8(kind, pkcs8.as_ref(), &random).unwrap();
            let spki = Bytes([P256_HEADER, pair.public_key().as_ref()].concat());
            (pair, PublicKey::try_from(spki).unwrap())
        });
        let signature = pair.sign(&random, b"yes").unwrap();
        assert!(public.signed(b"yes", signature.as_ref()));
        assert!(!public.signed(b"no", signature.as_ref()));
        assert!(!other.signed(b"yes", signature.as_ref()));
    }
}
