//! The signed identity document. Only the certificate in the config is trusted, never one that the
//! document encloses.

use nodeproof_protocol::CloudInstance;

use super::IdentityDocument;
use crate::pkcs7::{Hash, Signed};

/// Returns the instance that the cloud signed the document for. The error says what is wrong with
/// the document.
pub fn verify(
    pkcs7: &[u8],
    detached: Option<&[u8]>,
    audience: &str,
    keys: &[Vec<u8>],
) -> Result<CloudInstance, &'static str> {
    let signed = Signed::parse(pkcs7)?;
    let with_audience = || {
        let open = detached?.trim_ascii_end().strip_suffix(b"}")?;
        Some([open, format!(r#","audience":"{audience}"}}"#).as_bytes()].concat())
    };
    let content = signed.content.clone().or_else(with_audience).ok_or("has no content")?;
    // SHA-1 is accepted because the cloud signs with it.
    if [Hash::Sha256, Hash::Sha1]
        .into_iter()
        .all(|hash| signed.verify(&content, keys, hash).is_err())
    {
        return Err(
            "is not signed by the configured identity_certificate, or not for this session",
        );
    }
    let document: IdentityDocument =
        serde_json::from_slice(&content).map_err(|_| "lacks a field, or has one twice")?;
    if document.audience.as_deref() != Some(audience) {
        return Err("is for another session");
    }
    document.instance().ok_or("names no instance")
}
