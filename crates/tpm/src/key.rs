//! Verifies TPM signatures. Only key types and sizes that are cheap to verify are accepted.

use der::Encode;
use der::asn1::UintRef;
use nodeproof_protocol::Fingerprint;
use ring::signature::{self as algorithms, RsaPublicKeyComponents, UnparsedPublicKey};
use rsa::pkcs8::EncodePublicKey;
use rsa::{BoxedUint, Pss, sha2};
use x509_parser::prelude::FromDer;
use x509_parser::public_key::PublicKey;
use x509_parser::x509::SubjectPublicKeyInfo;

use crate::reader::Reader;
use crate::{Hash, Result, ensure, error};

pub(crate) const RSASSA: u16 = 0x14;
pub(crate) const RSAPSS: u16 = 0x16;
pub(crate) const ECDSA: u16 = 0x18;

/// The DER prefix that comes before the point in every key on the curve (RFC 5480).
const P256_HEADER: &[u8] = b"\x30\x59\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x03\x42\x00";
const P384_HEADER: &[u8] =
    b"\x30\x76\x30\x10\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x05\x2b\x81\x04\x00\x22\x03\x62\x00";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Key(pub(crate) Kind);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Kind {
    Rsa {
        modulus: Vec<u8>,
        exponent: u32,
    },
    /// The curve point, uncompressed.
    P256(Vec<u8>),
    P384(Vec<u8>),
}

/// A TPMT_SIGNATURE.
pub(crate) struct Signature {
    pub scheme: u16,
    pub hash: Hash,
    /// The signature itself. An ECDSA signature is in ASN.1.
    bytes: Vec<u8>,
}

impl Key {
    pub(crate) fn rsa(modulus: &[u8], exponent: u32) -> Result<Self> {
        let is_whole =
            modulus.first() >= Some(&0x80) && modulus.last().is_some_and(|last| last % 2 == 1);
        ensure!(
            (256..=512).contains(&modulus.len()) && is_whole,
            "an RSA key must have 2048 to 4096 bits"
        );
        ensure!(exponent >= 3 && exponent % 2 == 1, "the RSA exponent {exponent} is not valid");
        Ok(Self(Kind::Rsa { modulus: modulus.into(), exponent }))
    }

    /// Builds an ECC key. The coordinates are padded, because some TPMs leave out leading zeros.
    pub(crate) fn ecc(curve: u16, x: &[u8], y: &[u8]) -> Result<Self> {
        let (kind, width): (fn(_) -> _, usize) = match curve {
            3 => (Kind::P256, 32),
            4 => (Kind::P384, 48),
            _ => return Err(error!("the curve {curve:#06x} is not supported; use P-256 or P-384")),
        };
        ensure!(x.len() <= width && y.len() <= width, "a point is too large for its curve");
        let pad = |coordinate: &[u8]| [&vec![0; width - coordinate.len()], coordinate].concat();
        Ok(Self(kind([vec![4], pad(x), pad(y)].concat())))
    }

    pub fn from_spki(der: &[u8]) -> Result<Self> {
        for (curve, header, width) in [(3, P256_HEADER, 32), (4, P384_HEADER, 48)] {
            if let Some([4, point @ ..]) = der.strip_prefix(header)
                && point.len() == 2 * width
            {
                return Self::ecc(curve, &point[..width], &point[width..]);
            }
        }
        let unknown = || error!("a key must be RSA, P-256 or P-384");
        let (_, spki) = SubjectPublicKeyInfo::from_der(der).map_err(|_| unknown())?;
        // The key is parsed as RSA whatever its algorithm ID, because some manufacturers label it
        // RSAES-OAEP.
        let (_, key) =
            x509_parser::public_key::RSAPublicKey::from_der(&spki.subject_public_key.data)
                .map_err(|_| unknown())?;
        ensure!(!matches!(spki.parsed(), Ok(PublicKey::EC(_))), "{}", unknown());
        let exponent = key
            .try_exponent()
            .ok()
            .and_then(|exponent| exponent.try_into().ok())
            .ok_or_else(unknown)?;
        Self::rsa(key.modulus.strip_prefix(&[0]).unwrap_or(key.modulus), exponent)
    }

    pub fn spki(&self) -> Result<Vec<u8>> {
        Ok(match &self.0 {
            Kind::Rsa { modulus, exponent } => {
                let der = rsa_public_key(modulus, *exponent)?.to_public_key_der();
                der.map_err(|cause| error!("an RSA key cannot be encoded: {cause}"))?.into_vec()
            }
            Kind::P256(point) => [P256_HEADER, point].concat(),
            Kind::P384(point) => [P384_HEADER, point].concat(),
        })
    }

    /// Returns the hash of the key's SubjectPublicKeyInfo.
    pub fn fingerprint(&self) -> Result<Fingerprint> {
        self.spki().map(|spki| Fingerprint::of(&spki))
    }

    /// Returns the key's type, such as `rsa-2048`, `p256` or `p384`.
    pub fn kind(&self) -> String {
        match &self.0 {
            Kind::Rsa { modulus, .. } => format!("rsa-{}", modulus.len() * 8),
            Kind::P256(_) => "p256".into(),
            Kind::P384(_) => "p384".into(),
        }
    }

    #[must_use]
    pub(crate) fn signed(
        &self,
        message: &[u8],
        Signature { scheme, hash, bytes }: &Signature,
    ) -> bool {
        let ecdsa = |algorithm, point| {
            UnparsedPublicKey::new(algorithm, point).verify(message, bytes).is_ok()
        };
        match (&self.0, *scheme, hash) {
            (Kind::P256(point), ECDSA, Hash::Sha256) => {
                ecdsa(&algorithms::ECDSA_P256_SHA256_ASN1, point)
            }
            (Kind::P256(point), ECDSA, Hash::Sha384) => {
                ecdsa(&algorithms::ECDSA_P256_SHA384_ASN1, point)
            }
            (Kind::P384(point), ECDSA, Hash::Sha256) => {
                ecdsa(&algorithms::ECDSA_P384_SHA256_ASN1, point)
            }
            (Kind::P384(point), ECDSA, Hash::Sha384) => {
                ecdsa(&algorithms::ECDSA_P384_SHA384_ASN1, point)
            }
            (Kind::Rsa { modulus, exponent }, RSASSA, _) => {
                let algorithm = match hash {
                    Hash::Sha1 => &algorithms::RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY,
                    Hash::Sha256 => &algorithms::RSA_PKCS1_2048_8192_SHA256,
                    Hash::Sha384 => &algorithms::RSA_PKCS1_2048_8192_SHA384,
                    Hash::Sha512 => &algorithms::RSA_PKCS1_2048_8192_SHA512,
                };
                let e = &exponent.to_be_bytes()[exponent.leading_zeros() as usize / 8..];
                RsaPublicKeyComponents { n: &modulus[..], e }
                    .verify(algorithm, message, bytes)
                    .is_ok()
            }
            // This does not use ring, which supports only one salt length, while TPMs use several.
            (Kind::Rsa { modulus, exponent }, RSAPSS, _) => rsa_public_key(modulus, *exponent)
                .is_ok_and(|key| {
                    let digest = hash.of(&[message]);
                    match hash {
                        Hash::Sha256 => key
                            .verify(
                                Pss::<sha2::Sha256> { salt_len: None, ..Pss::new() },
                                digest.as_ref(),
                                bytes,
                            )
                            .is_ok(),
                        Hash::Sha384 => key
                            .verify(
                                Pss::<sha2::Sha384> { salt_len: None, ..Pss::new() },
                                digest.as_ref(),
                                bytes,
                            )
                            .is_ok(),
                        Hash::Sha1 | Hash::Sha512 => false,
                    }
                }),
            _ => false,
        }
    }
}

impl Signature {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new("the signature", bytes);
        let (scheme, hash) = (reader.u16()?, Hash::from_id(reader.u16()?)?);
        let bytes = match scheme {
            RSASSA | RSAPSS => reader.sized()?.to_vec(),
            ECDSA => {
                let (r, s) = (reader.sized()?, reader.sized()?);
                let der = UintRef::new(r).and_then(|r| [r, UintRef::new(s)?].to_der());
                der.map_err(|_| error!("the signature is damaged"))?
            }
            _ => return Err(error!("the signature scheme {scheme:#06x} is not supported")),
        };
        reader.finish()?;
        Ok(Self { scheme, hash, bytes })
    }
}

pub(crate) fn rsa_public_key(modulus: &[u8], exponent: u32) -> Result<rsa::PublicKey> {
    rsa::PublicKey::new(
        BoxedUint::from_be_slice_vartime(modulus),
        BoxedUint::from(u64::from(exponent)),
    )
    .map_err(|cause| error!("an RSA key is not valid: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_scheme_passes_its_own_message_and_no_other() {
        let mut checked = 0;
        for block in include_str!("../fixtures/signatures.txt").split("\n\n").skip(1) {
            let lines = block.lines().map(|line| line.split_once(' ').unwrap());
            let mut lines = lines.map(|(name, digits)| (name, hex::decode(digits).unwrap()));
            let (kind, spki) = lines.next().unwrap();
            let key = Key::from_spki(&spki).unwrap();
            assert_eq!((&*key.kind(), key.spki().unwrap()), (kind, spki));
            for (scheme, signature) in lines {
                let signature = Signature::parse(&signature).unwrap();
                assert!(key.signed(b"message", &signature), "{kind} {scheme}");
                assert!(!key.signed(b"massage", &signature), "{kind} {scheme}");
                checked += 1;
            }
        }
        assert_eq!(checked, 12);
    }

    #[test]
    fn an_rsa_key_is_odd_and_of_its_full_size() {
        let passes = |first, len: usize, last, exponent| {
            Key::rsa(&[vec![first; len - 1], vec![last]].concat(), exponent).is_ok()
        };
        assert!(passes(0x80, 256, 1, 3) && passes(0xff, 512, 3, 65537));
        assert!(!passes(0x7f, 256, 1, 3) && !passes(0x80, 256, 2, 3));
        assert!(!passes(0x80, 255, 1, 3) && !passes(0x80, 513, 1, 3));
        assert!(!passes(0x80, 256, 1, 1) && !passes(0x80, 256, 1, 4));
    }

    #[test]
    fn a_coordinate_may_be_short_and_not_long() {
        let padded = [&[0; 31][..], &[7]].concat();
        assert_eq!(Key::ecc(3, &[7], &[7]).unwrap(), Key::ecc(3, &padded, &padded).unwrap());
        assert!(Key::ecc(3, &[7; 33], &[7]).is_err() && Key::ecc(3, &[7], &[7; 33]).is_err());
    }
}
