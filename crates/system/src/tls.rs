//! The TLS backend and the CA pin, which the agent and the verifier must agree on.

use nodeproof_protocol::Fingerprint;
use rustls::crypto::{CryptoProvider, ring};

/// Returns the TLS backend that both the agent and the verifier use.
#[expect(
    deprecated,
    reason = "it lacks post-quantum key exchange, but a join sends no lasting secret"
)]
pub fn crypto_provider() -> CryptoProvider {
    // By default rustls would offer P-384 first, which costs each side more than all the other
    // cryptography in a join.
    let kx_groups =
        vec![ring::kx_group::X25519, ring::kx_group::SECP256R1, ring::kx_group::SECP384R1];
    CryptoProvider { kx_groups, ..ring::default_provider() }
}

/// Returns the CA pin in kubeadm's format: the SHA-256 of the certificate's SubjectPublicKeyInfo.
pub fn pin_of(certificate: &[u8]) -> Option<Fingerprint> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    Some(Fingerprint::of(certificate.public_key().raw))
}
