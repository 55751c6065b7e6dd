//! Loads the key of a kubelet that is already running. A signature by that key lets the verifier
//! adopt the kubelet's Node.

use std::path::Path;

use nodeproof_protocol::message::Adoption;
use nodeproof_protocol::{Binding, Bytes};
use nodeproof_system::tls::crypto_provider;
use rustls::SignatureScheme;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::Signer;

use crate::{Error, Kubelet, kubelet};

const SCHEMES: [SignatureScheme; 4] = [
    SignatureScheme::ECDSA_NISTP256_SHA256,
    SignatureScheme::ECDSA_NISTP384_SHA384,
    SignatureScheme::RSA_PKCS1_SHA256,
    SignatureScheme::ED25519,
];

pub struct KubeletKey {
    certificates: Vec<Bytes>,
    signer: Box<dyn Signer>,
}

impl KubeletKey {
    /// Looks for the kubelet's certificate and key. Files given by `--kubelet-cert` and
    /// `--kubelet-key` must be valid at the first join, but may have been deleted by a later join.
    pub(crate) fn find(
        root: &Path,
        settings: &Kubelet,
        is_first: bool,
    ) -> Result<Option<Self>, Error> {
        let Some((cert, key)) = settings.earlier.as_ref().filter(|_| is_first) else {
            let read = |cert: &Path, key: &Path| {
                Self::from_pem(&std::fs::read(cert).ok()?, &std::fs::read(key).ok()?)
            };
            let usual = root.join(kubelet::CLIENT);
            return Ok(read(&usual, &usual)
                .or_else(|| settings.earlier.as_ref().and_then(|(cert, key)| read(cert, key))));
        };
        let read = |path| std::fs::read(path).map_err(Error::file(path));
        let problem = "--kubelet-cert and --kubelet-key need a certificate and a key in PEM, with no passphrase";
        Self::from_pem(&read(cert)?, &read(key)?)
            .map(Some)
            .ok_or_else(|| Error::Usage(problem.into()))
    }

    pub fn from_pem(certificates: &[u8], key: &[u8]) -> Option<Self> {
        let certificates =
            CertificateDer::pem_slice_iter(certificates).map(|der| Some(Bytes(der.ok()?.to_vec())));
        let certificates =
            certificates.collect::<Option<Vec<_>>>().filter(|found| !found.is_empty())?;
        let key = crypto_provider()
            .key_provider
            .load_private_key(PrivateKeyDer::from_pem_slice(key).ok()?);
        Some(Self { certificates, signer: key.ok()?.choose_scheme(&SCHEMES)? })
    }

    pub fn prove(&self, binding: Binding) -> Option<Adoption> {
        let signature = Bytes(self.signer.sign(&binding.for_adoption()).ok()?);
        Some(Adoption { certificates: self.certificates.clone(), signature })
    }
}
