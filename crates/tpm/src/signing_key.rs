//! A public key that a policy trusts to sign kernels or files.

use nodeproof_protocol::pem;
use p256::ecdsa::signature::hazmat::PrehashVerifier;
use rsa::{Pkcs1v15Sign, sha2};
use serde::{Deserialize, Serialize};

use crate::key::{Kind, rsa_public_key};
use crate::{Error, Hash, Key, Result, certified_key, ensure, error};

/// Every key is tried on a signature, so their number bounds the work.
pub(crate) const MAX_KEYS: usize = 16;

/// A policy has it in PEM, as a public key or as a certificate. Only the certificate's key counts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SigningKey {
    pem: String,
    key: Key,
}

impl SigningKey {
    /// Verifies an RSA PKCS#1 v1.5 or ECDSA signature. ring cannot, since it needs the message itself.
    #[must_use]
    pub(crate) fn signed_digest(&self, hash: Hash, digest: &[u8], signature: &[u8]) -> bool {
        macro_rules! verify_on {
            ($curve:ident, $point:expr) => {
                $curve::ecdsa::VerifyingKey::from_sec1_bytes($point)
                    .and_then(|key| {
                        key.verify_prehash(digest, &$curve::ecdsa::Signature::from_der(signature)?)
                    })
                    .is_ok()
            };
        }
        let scheme = match hash {
            Hash::Sha1 => return false,
            Hash::Sha256 => Pkcs1v15Sign::new::<sha2::Sha256>(),
            Hash::Sha384 => Pkcs1v15Sign::new::<sha2::Sha384>(),
            Hash::Sha512 => Pkcs1v15Sign::new::<sha2::Sha512>(),
        };
        digest.len() == hash.size()
            && match &self.key.0 {
                Kind::Rsa { modulus, exponent } => rsa_public_key(modulus, *exponent)
                    .is_ok_and(|key| key.verify(scheme, digest, signature).is_ok()),
                Kind::P256(point) => verify_on!(p256, point),
                Kind::P384(point) => verify_on!(p384, point),
            }
    }

    /// Takes a SubjectPublicKeyInfo or a certificate.
    pub fn from_der(der: &[u8]) -> Result<Self> {
        let key = Key::from_spki(der)
            .or_else(|_| certified_key(der))
            .map_err(|_| error!("this is no RSA, P-256 or P-384 public key or certificate"))?;
        let base64 = String::from(nodeproof_protocol::Bytes(key.spki()?));
        let lines = String::from_iter(
            base64.as_bytes().chunks(64).map(|line| format!("{}\n", String::from_utf8_lossy(line))),
        );
        Ok(Self {
            pem: format!("-----BEGIN PUBLIC KEY-----\n{lines}-----END PUBLIC KEY-----\n"),
            key,
        })
    }

    pub fn pem(&self) -> &str {
        &self.pem
    }
}

impl TryFrom<String> for SigningKey {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let blocks = pem::blocks(text.as_bytes()).unwrap_or_default();
        ensure!(
            blocks.len() == 1 && ["PUBLIC KEY", "CERTIFICATE"].contains(&blocks[0].label.as_str()),
            "give the text of one PUBLIC KEY or CERTIFICATE in PEM, and never a private key"
        );
        Self::from_der(&blocks[0].der)
    }
}

impl From<SigningKey> for String {
    fn from(key: SigningKey) -> Self {
        key.pem
    }
}
