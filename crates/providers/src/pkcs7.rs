//! Verifies PKCS#7 signatures by RSA, as AWS, Azure and Alibaba Cloud make them. The caller
//! supplies the key and the hash algorithm. The algorithms that a message names are never read.

use cms::cert::CertificateChoices;
use cms::content_info::ContentInfo;
use cms::signed_data::{SignedData, SignerIdentifier, SignerInfo};
use der::asn1::{Any, ObjectIdentifier, OctetStringRef};
use der::{Decode, Encode, Reader, SliceReader};
use ring::{digest, signature};
use x509_parser::public_key::PublicKey;

const MESSAGE_DIGEST: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.9.4");
/// AWS's messages are about 1,100 bytes. Azure's include a certificate and are about 3,000.
pub const MAX_BYTES: usize = 12 * 1024;

/// A parsed PKCS#7 message that has not been verified yet.
pub struct Signed {
    /// The content is `None` if the signature is detached.
    pub content: Option<Vec<u8>>,
    signer: SignerInfo,
    data: SignedData,
}

#[derive(Clone, Copy)]
pub enum Hash {
    Sha256,
    Sha1,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Mismatch {
    Key,
    Content,
}

impl Signed {
    /// Parses BER, including indefinite lengths. The error says what is wrong with the message.
    pub fn parse(pkcs7: &[u8]) -> Result<Self, &'static str> {
        if pkcs7.len() > MAX_BYTES {
            return Err("is too large");
        }
        let parse = || {
            let info = ContentInfo::from_ber(pkcs7).ok()?;
            let data = SignedData::from_ber(&info.content.to_der().ok()?).ok()?;
            let [signer] = data.signer_infos.0.as_slice() else { return None };
            let content = match &data.encap_content_info.econtent {
                Some(content) => Some(octets(content)?),
                None => None,
            };
            Some(Self { content, signer: signer.clone(), data })
        };
        parse().ok_or("is not PKCS#7 with one signer")
    }

    /// `keys` are from [`rsa_key`].
    pub fn verify(&self, content: &[u8], keys: &[Vec<u8>], hash: Hash) -> Result<(), Mismatch> {
        let (padding, hash) = match hash {
            Hash::Sha256 => (&signature::RSA_PKCS1_2048_8192_SHA256, &digest::SHA256),
            Hash::Sha1 => (
                &signature::RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY,
                &digest::SHA1_FOR_LEGACY_USE_ONLY,
            ),
        };
        let check = |message: &[u8]| {
            let signed_by = |key| {
                signature::UnparsedPublicKey::new(padding, key)
                    .verify(message, self.signer.signature.as_bytes())
                    .is_ok()
            };
            keys.iter().any(signed_by).then_some(()).ok_or(Mismatch::Key)
        };
        let Some(attributes) = &self.signer.signed_attrs else { return check(content) };
        check(&attributes.to_der().map_err(|_| Mismatch::Key)?)?;
        let signed = attributes.iter().find(|attribute| attribute.oid == MESSAGE_DIGEST);
        let signed = signed.and_then(|attribute| attribute.values.iter().next()).map(Any::value);
        (signed == Some(digest::digest(hash, content).as_ref()))
            .then_some(())
            .ok_or(Mismatch::Content)
    }

    /// Returns the signer's certificate and the other enclosed certificates, in DER.
    pub fn certificates(&self) -> Option<(Vec<u8>, Vec<Vec<u8>>)> {
        let SignerIdentifier::IssuerAndSerialNumber(named) = &self.signer.sid else { return None };
        let (mut signers, mut others) = (None, Vec::new());
        for choice in self.data.certificates.as_ref()?.0.iter() {
            let CertificateChoices::Certificate(certificate) = choice else { continue };
            let (body, der) = (certificate.tbs_certificate(), certificate.to_der().ok()?);
            if (body.issuer(), body.serial_number()) == (&named.issuer, &named.serial_number) {
                signers = Some(der);
            } else {
                others.push(der);
            }
        }
        Some((signers?, others))
    }
}

/// Returns the public key of a DER certificate, if it is an RSA key of 2048 bits or more.
pub fn rsa_key(certificate: &[u8]) -> Option<Vec<u8>> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let key = certificate.public_key();
    let fits = matches!(key.parsed(), Ok(PublicKey::RSA(rsa)) if rsa.key_size() > 2040);
    fits.then(|| key.subject_public_key.data.to_vec())
}

/// Returns the content's bytes. The content is either one string or a list of chunks, and `Any`
/// does not say which. Guessing from the first byte is safe: JSON never starts with a chunk's tag,
/// and the signature is checked against whatever this function returns.
fn octets(content: &Any) -> Option<Vec<u8>> {
    if content.value().first() != Some(&0x04) {
        return Some(content.value().to_vec());
    }
    let (mut pieces, mut whole) = (SliceReader::new(content.value()).ok()?, Vec::new());
    while !pieces.is_finished() {
        whole.extend(pieces.decode::<&OctetStringRef>().ok()?.as_bytes());
    }
    Some(whole)
}
