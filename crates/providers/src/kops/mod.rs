//! The evidence that kOps's nodeup sends. Signed evidence is bound to the hash of one request's
//! body, and not to a session.

mod sts;

use nodeproof_decision::{Attestation, EvidenceKind, Refusal};
use nodeproof_protocol::CloudInstance;
use ring::signature::{
    ECDSA_P256_SHA256_ASN1, ECDSA_P384_SHA256_ASN1, UnparsedPublicKey, VerificationAlgorithm,
};
use rustls_pki_types::SubjectPublicKeyInfoDer;
use rustls_pki_types::pem::PemObject;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};

pub use self::sts::StsSignature;
use crate::verified::Verified;

/// This type has no `Debug`, because some of the evidence could be replayed if it were logged.
pub enum KopsEvidence {
    /// An unsigned instance ID from the metadata service.
    Id {
        cloud: &'static str,
        id: String,
    },
    Sts(StsSignature),
    Attested {
        resource: String,
        pkcs7: Vec<u8>,
    },
    /// A statement signed by a Shielded VM's attestation key.
    GceTpm {
        project: String,
        zone: String,
        signed: Statement,
    },
    /// A statement signed by the key in a kOps Host object.
    Host(Statement),
}

/// A machine's signed statement that it sent this request. Its fields have been checked, but its
/// signature has not.
pub struct Statement {
    pub instance: String,
    pub data: Vec<u8>,
    pub signature: Vec<u8>,
}

impl KopsEvidence {
    /// The claim of a kOps Host starts with this provider name.
    pub const HOSTS: &str = "kops-host";

    /// Returns the provider's name, as [`Claim::provider`](nodeproof_protocol::Claim::provider)
    /// does.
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
    /// Verifies the statement of a kOps Host, whose object has `key`.
    pub fn verify_host(&self, instance: CloudInstance, key: &str) -> Result<Attestation, Refusal> {
        let curves = [&ECDSA_P256_SHA256_ASN1, &ECDSA_P384_SHA256_ASN1];
        if instance.id() != self.instance.to_ascii_lowercase()
            || !curves.into_iter().any(|curve| self.is_signed_by(key, curve))
        {
            return Err(Refusal::BadEvidence(format!(
                "the token is not signed by the key of {instance}"
            )));
        }
        Ok(Verified { instance, evidence_kind: EvidenceKind::MachineKey }.into())
    }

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

pub fn wrong_provider_refusal() -> Refusal {
    Refusal::BadEvidence("it is for another provider".into())
}
