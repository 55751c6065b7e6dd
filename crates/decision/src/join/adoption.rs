//! Checks that a caller is a kubelet that joined before nodeproof was installed. The proof is the
//! same that the API server would ask of the kubelet.

use std::time::Duration;

use jiff::Timestamp;
use nodeproof_protocol::message::Adoption;
use nodeproof_protocol::{Binding, NodeName};
use rustls_pki_types::{CertificateDer, SignatureVerificationAlgorithm, UnixTime};
use webpki::{EndEntityCert, KeyUsage, ring};

use crate::csr::node_named_by;
use crate::{Certificate, Usage};

/// This limit bounds the work of building a certificate path. No cluster uses a chain this long.
const MAX_CHAIN: usize = 6;

const PROOF_ALGORITHMS: [&dyn SignatureVerificationAlgorithm; 4] = [
    ring::ECDSA_P256_SHA256,
    ring::ECDSA_P384_SHA384,
    ring::RSA_PKCS1_2048_8192_SHA256,
    ring::ED25519,
];

/// Returns the kubelet's certificate, or an error text that is safe to show to the caller.
pub(crate) fn check(
    Adoption { certificates, signature }: &Adoption,
    binding: Binding,
    name: &NodeName,
    cluster_ca: &[CertificateDer],
    now: Timestamp,
) -> Result<Certificate, String> {
    let unreadable = || "the kubelet's certificate cannot be read".to_owned();
    let chain: Vec<_> =
        certificates.iter().take(MAX_CHAIN).map(|der| CertificateDer::from(&der.0[..])).collect();
    let (der, intermediates) = chain.split_first().ok_or_else(unreadable)?;
    let leaf = EndEntityCert::try_from(der).map_err(|_| unreadable())?;

    let anchors: Vec<_> =
        cluster_ca.iter().filter_map(|ca| webpki::anchor_from_trusted_cert(ca).ok()).collect();
    let time = UnixTime::since_unix_epoch(Duration::from_secs(now.as_second().max(0) as u64));
    let (algorithms, usage) = (webpki::ALL_VERIFICATION_ALGS, KeyUsage::client_auth());
    match leaf.verify_for_usage(algorithms, &anchors, intermediates, time, usage, None, None) {
        Ok(_) => {}
        Err(webpki::Error::CertExpired { .. }) => {
            return Err("the kubelet's certificate has expired".into());
        }
        Err(_) => {
            return Err(
                "the kubelet's certificate is not a client certificate of this cluster".into()
            );
        }
    }

    let (_, parsed) = x509_parser::parse_x509_certificate(der).map_err(|_| unreadable())?;
    if node_named_by(&parsed.subject).as_ref() != Some(name) {
        return Err("the kubelet's certificate is not that Node's".into());
    }
    let message = binding.for_adoption();
    let signed = |algorithm: &_| leaf.verify_signature(*algorithm, &message, &signature.0).is_ok();
    if !PROOF_ALGORITHMS.iter().any(signed) {
        return Err("the kubelet's key did not sign this session's binding".into());
    }
    Certificate::from_der(Usage::Client, der).ok_or_else(unreadable)
}
