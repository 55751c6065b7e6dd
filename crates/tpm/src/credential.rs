//! Implements TPM2_MakeCredential. It encrypts a secret that only the TPM with this endorsement key
//! can decrypt, and only if that TPM also holds the attestation key. Every step uses the
//! endorsement key's algorithms.

use aes::cipher::KeyIvInit;
use nodeproof_protocol::random;
use ring::agreement::{self, EphemeralPrivateKey, UnparsedPublicKey};
use ring::hmac;
use ring::rand::SystemRandom;
use rsa::{Oaep, sha2};

use crate::key::{Kind, rsa_public_key};
use crate::reader::sized;
use crate::{AttestationKey, Endorsement, Hash, Result, ensure, error};

const IDENTITY: &[u8] = b"IDENTITY\0";

/// The arguments of TPM2_ActivateCredential, each without its size prefix.
pub struct Challenge {
    pub credential: Vec<u8>,
    pub seed: Vec<u8>,
}

/// The secret inside a challenge. It has no `Debug` and no `Clone`, and checking one answer
/// consumes it.
pub struct Secret([u8; 32]);

impl Secret {
    pub fn check(self, answer: &[u8]) -> Result<()> {
        // The values are compared through an HMAC, whose verification takes constant time.
        let key = hmac::Key::new(hmac::HMAC_SHA256, &random::<32>());
        let is_right = hmac::verify(&key, answer, hmac::sign(&key, &self.0).as_ref()).is_ok();
        ensure!(is_right, "the attestation key is not in the TPM that has this endorsement key");
        Ok(())
    }
}

impl Endorsement {
    pub fn challenge(&self, key: &AttestationKey) -> Result<(Challenge, Secret)> {
        let (hash, name, secret) = (self.public.name_hash, &key.public.name, random());
        let (seed, wrapped_seed) = self.share_seed()?;

        let mut sealed = sized(&secret);
        let storage = kdfa(hash, &seed, b"STORAGE\0", name, self.aes_bytes);
        let encrypted = match self.aes_bytes {
            16 => cfb_mode::Encryptor::<aes::Aes128>::new_from_slices(&storage, &[0; 16])
                .map(|c| c.encrypt(&mut sealed)),
            _ => cfb_mode::Encryptor::<aes::Aes256>::new_from_slices(&storage, &[0; 16])
                .map(|c| c.encrypt(&mut sealed)),
        };
        encrypted.map_err(|_| error!("the endorsement key's hash is too short for its cipher"))?;
        let integrity =
            hmac::Key::new(hash.hmac(), &kdfa(hash, &seed, b"INTEGRITY\0", &[], hash.size()));
        let tag = hmac::sign(&integrity, &[&sealed[..], name].concat());
        Ok((
            Challenge { credential: [sized(tag.as_ref()), sealed].concat(), seed: wrapped_seed },
            Secret(secret),
        ))
    }

    /// Returns a fresh seed, and the encrypted form from which the TPM can recover it.
    fn share_seed(&self) -> Result<(Vec<u8>, Vec<u8>)> {
        let hash = self.public.name_hash;
        let (curve, point) = match &self.public.key.0 {
            Kind::P256(point) => (&agreement::ECDH_P256, point),
            Kind::P384(point) => (&agreement::ECDH_P384, point),
            Kind::Rsa { modulus, exponent } => {
                let (key, seed) =
                    (rsa_public_key(modulus, *exponent)?, random::<64>()[..hash.size()].to_vec());
                let rng = &mut getrandom::SysRng;
                let wrapped = match hash {
                    Hash::Sha256 => {
                        key.encrypt(rng, Oaep::<sha2::Sha256>::new_with_label(IDENTITY), &seed)
                    }
                    Hash::Sha384 => {
                        key.encrypt(rng, Oaep::<sha2::Sha384>::new_with_label(IDENTITY), &seed)
                    }
                    Hash::Sha1 | Hash::Sha512 => {
                        return Err(error!("an RSA endorsement key must use SHA-256 or SHA-384"));
                    }
                };
                return Ok((
                    seed,
                    wrapped.map_err(|cause| {
                        error!("cannot encrypt to the endorsement key: {cause}")
                    })?,
                ));
            }
        };
        let off_curve = |_| error!("the endorsement key is not on its curve");
        let private =
            EphemeralPrivateKey::generate(curve, &SystemRandom::new()).map_err(off_curve)?;
        let own = private.compute_public_key().map_err(off_curve)?;
        let (x, y) = own.as_ref()[1..].split_at(point.len() / 2);
        // This is the TPM's KDFe function. Only its first block is needed.
        let kdfe = |shared: &[u8]| {
            hash.of(&[&1_u32.to_be_bytes(), shared, IDENTITY, x, &point[1..=x.len()]])
        };
        let seed = agreement::agree_ephemeral(private, &UnparsedPublicKey::new(curve, point), kdfe)
            .map_err(off_curve)?;
        Ok((seed.as_ref().to_vec(), [sized(x), sized(y)].concat()))
    }
}

/// Implements the TPM's KDFa (SP 800-108 in counter mode), for at most one block of output.
fn kdfa(hash: Hash, seed: &[u8], label: &[u8], context: &[u8], bytes: usize) -> Vec<u8> {
    let input = [&1_u32.to_be_bytes(), label, context, &(bytes as u32 * 8).to_be_bytes()].concat();
    hmac::sign(&hmac::Key::new(hash.hmac(), seed), &input)
        .as_ref()
        .iter()
        .take(bytes)
        .copied()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kdfa_agrees_with_openssl_s_kbkdf() {
        let derived = kdfa(Hash::Sha256, b"seed", b"STORAGE\0", b"name", 16);
        assert_eq!(hex::encode(derived), "79f9abeb5a577bee60b4a69ad068a71a");
    }
}
