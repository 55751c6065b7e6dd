//! A CA's private key: in PEM (PKCS#1 as kubeadm writes it, SEC1 as k3s does, or PKCS#8), or in a
//! device that signs for us.

use std::path::Path;

use nodeproof_config::certificates::read_pem;
use nodeproof_system::Error;
use nodeproof_system::tls::crypto_provider;
use rcgen::{PublicKeyData, SignatureAlgorithm, SubjectPublicKeyInfo};
use ring::signature::{self, UnparsedPublicKey, VerificationAlgorithm};
use rustls::SignatureScheme;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

static ALGORITHMS: [(SignatureScheme, &SignatureAlgorithm); 4] = [
    (SignatureScheme::ECDSA_NISTP256_SHA256, &rcgen::PKCS_ECDSA_P256_SHA256),
    (SignatureScheme::ECDSA_NISTP384_SHA384, &rcgen::PKCS_ECDSA_P384_SHA384),
    (SignatureScheme::RSA_PKCS1_SHA256, &rcgen::PKCS_RSA_SHA256),
    (SignatureScheme::ED25519, &rcgen::PKCS_ED25519),
];

/// This message is signed to test a key. It is not DER, so its signature cannot be used as that of
/// a certificate.
const PROBE: &[u8] = b"nodeproof: which certificate is this key's?";

/// A key that never leaves its token or its service.
pub trait Device: Send + Sync + 'static {
    fn name(&self) -> String;

    /// Signs `message`, blocking the thread. An ECDSA signature is returned in ASN.1.
    fn sign(&self, scheme: Scheme, message: &[u8]) -> Result<Vec<u8>, String>;
}

/// A signature scheme. RSA is PKCS#1 v1.5 with SHA-256, and each curve uses the hash of the same
/// size.
#[derive(Clone, Copy)]
pub enum Scheme {
    P256,
    P384,
    Rsa,
}

type Sign = Box<dyn Fn(&[u8]) -> Result<Vec<u8>, String> + Send + Sync>;

pub struct CaKey {
    pub origin: String,
    sign: Sign,
    pub(super) algorithm: &'static SignatureAlgorithm,
    pub(super) public: Vec<u8>,
}

impl CaKey {
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::from_pem(path, &read_pem(path)?)
    }

    /// Signing uses rustls, because rustls reads all three key formats and rcgen reads only one.
    pub fn from_pem(origin: &Path, pem: &[u8]) -> Result<Self, Error> {
        let read = || {
            // The format is detected from the bytes, because Talos puts PKCS#8 under a PEM label of
            // its own.
            let mut blocks = nodeproof_protocol::pem::blocks(pem).ok()?.into_iter();
            let der = PrivateKeyDer::try_from(
                blocks.find(|block| block.label.ends_with("PRIVATE KEY"))?.der,
            )
            .ok()?;
            let key = crypto_provider().key_provider.load_private_key(der).ok()?;
            let public =
                SubjectPublicKeyInfo::from_der(&key.public_key()?).ok()?.der_bytes().to_vec();
            let (signer, algorithm) = ALGORITHMS.iter().find_map(|(scheme, algorithm)| {
                Some((key.choose_scheme(&[*scheme])?, *algorithm))
            })?;
            let sign = Box::new(move |message: &[u8]| {
                signer.sign(message).map_err(|error| error.to_string())
            });
            Some(Self { origin: origin.display().to_string(), sign, algorithm, public })
        };
        let problem = "expected a private key in PEM with no passphrase: RSA of 2048 to 4096 bits, \
                       ECDSA P-256 or P-384, or Ed25519";
        read().ok_or_else(|| Error::file(origin, problem))
    }

    /// Finds the key's certificate in `bundle` by checking a test signature, so the device only
    /// needs to be able to sign.
    pub fn remote(device: impl Device, bundle: &[CertificateDer]) -> Result<Self, Error> {
        let origin = device.name();
        let sign_with = move |scheme: Scheme, message: &[u8]| {
            tokio::task::block_in_place(|| device.sign(scheme, message))
        };
        let mut problem =
            Error::Usage(format!("no certificate of cluster_ca.cert is for {origin}"));
        for (scheme, public) in bundle.iter().filter_map(|der| public_key(der)) {
            let (algorithm, verification) = scheme.algorithms();
            let key = UnparsedPublicKey::new(verification, public.clone());
            match sign_with(scheme, PROBE) {
                Ok(signature) if key.verify(PROBE, &signature).is_ok() => {
                    // Every signature is verified, because an alias or a label can be pointed at
                    // another key while the verifier runs.
                    let sign = Box::new(move |message: &[u8]| {
                        let signature = sign_with(scheme, message)?;
                        key.verify(message, &signature)
                            .map_err(|_| "the key is no longer the CA's")?;
                        Ok(signature)
                    });
                    return Ok(Self { origin, sign, algorithm, public });
                }
                Ok(_) => {}
                Err(cause) => problem = Error::Failed(format!("{origin} does not sign: {cause}")),
            }
        }
        Err(problem)
    }

    pub(super) fn sign(&self, message: &[u8]) -> Result<Vec<u8>, String> {
        (self.sign)(message).map_err(|cause| format!("{}: {cause}", self.origin))
    }
}

impl Scheme {
    fn algorithms(self) -> (&'static SignatureAlgorithm, &'static dyn VerificationAlgorithm) {
        match self {
            Self::P256 => (&rcgen::PKCS_ECDSA_P256_SHA256, &signature::ECDSA_P256_SHA256_ASN1),
            Self::P384 => (&rcgen::PKCS_ECDSA_P384_SHA384, &signature::ECDSA_P384_SHA384_ASN1),
            Self::Rsa => (&rcgen::PKCS_RSA_SHA256, &signature::RSA_PKCS1_2048_8192_SHA256),
        }
    }
}

fn public_key(certificate: &[u8]) -> Option<(Scheme, Vec<u8>)> {
    use x509_parser::public_key::PublicKey;
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let scheme = match certificate.public_key().parsed().ok()? {
        PublicKey::RSA(_) => Scheme::Rsa,
        PublicKey::EC(point) if point.key_size() == 256 => Scheme::P256,
        PublicKey::EC(point) if point.key_size() == 384 => Scheme::P384,
        _ => return None,
    };
    Some((scheme, certificate.public_key().subject_public_key.data.to_vec()))
}
