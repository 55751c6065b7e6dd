//! The evidence that kOps's nodeup sends. Where it is signed, it is bound to the hash of one
//! request's body, and to no session.

use nodeproof_decision::Refusal;
use ring::signature::{UnparsedPublicKey, VerificationAlgorithm};
use rustls_pki_types::SubjectPublicKeyInfoDer;
use rustls_pki_types::pem::PemObject;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};

use crate::aws::StsSignature;

/// It has no `Debug`: some of it can be used again.
pub enum StockEvidence {
    /// From the metadata service, unsigned.
    Id {
        cloud: &'static str,
        id: String,
    },
    Sts(StsSignature),
    Attested {
        resource: String,
        pkcs7: Vec<u8>,
    },
    /// By a Shielded VM's attestation key.
    GceTpm {
        project: String,
        zone: String,
        signed: Statement,
    },
    /// By the key in a Host object.
    Host(Statement),
}

/// A machine's word that it sent this request. Its fields are checked; its signature is not yet.
pub struct Statement {
    pub instance: String,
    pub data: Vec<u8>,
    pub signature: Vec<u8>,
}

impl StockEvidence {
    /// The first part of a Host's claim.
    pub const HOSTS: &str = "kops-host";

    /// As [`Claim::provider`](nodeproof_protocol::Claim::provider) has it.
    pub fn provider(&self) -> &'static str {
        match self {
            Self::Id { cloud, .. } => cloud,
            Self::Sts(_) => "aws",
            Self::Attested { .. } => "azure",
            Self::GceTpm { .. } => "gce",
            Self::Host(_) => Self::HOSTS,
        }
    }
}

impl Statement {
    /// `key` is a SubjectPublicKeyInfo in PEM.
    pub fn is_signed_by(&self, key: &str, algorithm: &'static dyn VerificationAlgorithm) -> bool {
        let Ok(der) = SubjectPublicKeyInfoDer::from_pem_slice(key.as_bytes()) else { return false };
        SubjectPublicKeyInfo::from_der(&der).is_ok_and(|(_, key)| {
            UnparsedPublicKey::new(algorithm, &key.subject_public_key.data)
                .verify(&self.data, &self.signature)
                .is_ok()
        })
    }
}

pub fn of_another_provider() -> Refusal {
    Refusal::BadEvidence("it is another provider's".into())
}
