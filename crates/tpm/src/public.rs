//! Parses a TPM key's public area, and checks that it suits an endorsement key or an attestation
//! key. The attributes can be trusted only after a TPM has proved, through the key's name, that it
//! holds exactly this public area.

use nodeproof_protocol::Fingerprint;

use crate::key::{ECDSA, RSAPSS, RSASSA};
use crate::reader::Reader;
use crate::{Hash, Key, Result, ensure, error};

const RSA: u16 = 0x01;
const AES: u16 = 0x06;
const NULL: u16 = 0x10;
const ECC: u16 = 0x23;
const CFB: u16 = 0x43;
const ENDORSEMENT_HIERARCHY: [u8; 4] = [0x40, 0, 0, 0x0b];

type Attribute = (u32, &'static str);
const RESTRICTED: Attribute = (1 << 16, "restricted");
const DECRYPT: Attribute = (1 << 17, "decrypt");
pub(crate) const SIGN: Attribute = (1 << 18, "sign");
/// Together, these attributes mean that the key was generated in its TPM and cannot leave it.
const BOUND: [Attribute; 3] =
    [(1 << 1, "fixedTPM"), (1 << 4, "fixedParent"), (1 << 5, "sensitiveDataOrigin")];

/// A TPMT_PUBLIC.
#[derive(Debug, Clone)]
pub struct Public {
    pub key: Key,
    /// The key's TPM name, which is computed here from the original bytes.
    pub name: Vec<u8>,
    pub(crate) name_hash: Hash,
    attributes: u32,
    /// The symmetric cipher's algorithm, key size in bits, and mode.
    symmetric: Option<[u16; 3]>,
    scheme: Option<(u16, Hash)>,
}

/// A key with the attributes of an endorsement key. Which TPM holds it has not been verified yet.
#[derive(Debug, Clone)]
pub struct Endorsement {
    pub(crate) public: Public,
    pub(crate) aes_bytes: usize,
    pub fingerprint: Fingerprint,
}

/// A key with the attributes of an attestation key: it signs only data that the TPM itself
/// produced.
#[derive(Debug, Clone)]
pub struct AttestationKey {
    pub(crate) public: Public,
    pub(crate) scheme: (u16, Hash),
    /// The key's two acceptable qualified names: as a primary key of the endorsement hierarchy, and
    /// as a child of the endorsement key.
    pub(crate) qualified_names: [Vec<u8>; 2],
}

impl Public {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new("a key's public area", bytes);
        let (kind, name_hash, attributes) =
            (reader.u16()?, Hash::from_id(reader.u16()?)?, reader.u32()?);
        ensure!(matches!(kind, RSA | ECC), "a key must be RSA or ECC");
        let _policy = reader.sized()?;
        let symmetric = match reader.u16()? {
            NULL => None,
            algorithm => Some([algorithm, reader.u16()?, reader.u16()?]),
        };
        let scheme = match reader.u16()? {
            NULL => None,
            scheme @ (RSASSA | RSAPSS | ECDSA) => Some((scheme, Hash::from_id(reader.u16()?)?)),
            scheme => return Err(error!("the key's scheme {scheme:#06x} is not supported")),
        };
        let key = if kind == RSA {
            let (_bits, exponent) = (reader.u16()?, reader.u32()?);
            Key::rsa(reader.sized()?, if exponent == 0 { 65537 } else { exponent })?
        } else {
            let curve = reader.u16()?;
            ensure!(reader.u16()? == NULL, "a key with a KDF of its own is not supported");
            Key::ecc(curve, reader.sized()?, reader.sized()?)?
        };
        reader.finish()?;
        Ok(Self { key, name: name_hash.name(&[bytes]), name_hash, attributes, symmetric, scheme })
    }

    pub(crate) fn check_attributes(
        &self,
        role: &str,
        has: &[Attribute],
        lacks: &[Attribute],
    ) -> Result<()> {
        ensure!(self.name_hash != Hash::Sha1, "the {role} is named by SHA-1, which is too weak");
        for (bit, name) in BOUND.iter().chain(has) {
            ensure!(self.attributes & bit != 0, "the {role} lacks the attribute {name}");
        }
        for (bit, name) in lacks {
            ensure!(self.attributes & bit == 0, "the {role} has the attribute {name}");
        }
        Ok(())
    }

    fn qualified_under(&self, parent: &[u8]) -> Vec<u8> {
        self.name_hash.name(&[parent, &self.name])
    }
}

impl Endorsement {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let public = Public::parse(bytes)?;
        public.check_attributes("endorsement key", &[RESTRICTED, DECRYPT], &[SIGN])?;
        let Some([AES, bits @ (128 | 256), CFB]) = public.symmetric else {
            return Err(error!("the endorsement key does not use AES-128 or AES-256 in CFB mode"));
        };
        Ok(Self {
            fingerprint: public.key.fingerprint()?,
            aes_bytes: usize::from(bits / 8),
            public,
        })
    }

    pub fn key(&self) -> &Key {
        &self.public.key
    }
}

impl AttestationKey {
    pub fn parse(bytes: &[u8], endorsement: &Endorsement) -> Result<Self> {
        let public = Public::parse(bytes)?;
        public.check_attributes("attestation key", &[RESTRICTED, SIGN], &[DECRYPT])?;
        let scheme = public.scheme.filter(|(_, hash)| *hash != Hash::Sha1);
        let scheme =
            scheme.ok_or_else(|| error!("the attestation key must sign with SHA-256 or better"))?;
        let under_ek =
            public.qualified_under(&endorsement.public.qualified_under(&ENDORSEMENT_HIERARCHY));
        Ok(Self {
            qualified_names: [public.qualified_under(&ENDORSEMENT_HIERARCHY), under_ek],
            scheme,
            public,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_is_sealed_with_the_endorsement_key_s_own_size_of_aes() {
        for (bits, bytes) in [(128, 16), (256, 32)] {
            let area = format!("0023000b000300b200000006{bits:04x}0043001000030010000107000107");
            assert_eq!(Endorsement::parse(&hex::decode(area).unwrap()).unwrap().aes_bytes, bytes);
        }
    }
}
