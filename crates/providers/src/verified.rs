//! The one place where checked evidence becomes an [`Attestation`].

use nodeproof_decision::{Attestation, EvidenceKind};
use nodeproof_protocol::CloudInstance;

/// The instance that some evidence has been verified to belong to. Only this crate makes one.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Verified {
    pub instance: CloudInstance,
    pub evidence_kind: EvidenceKind,
}

impl Verified {
    pub fn by_document(instance: CloudInstance) -> Self {
        Self { instance, evidence_kind: EvidenceKind::Document }
    }
}

impl From<Verified> for Attestation {
    #[expect(
        clippy::disallowed_methods,
        reason = "this is the one place where evidence is accepted"
    )]
    fn from(Verified { instance, evidence_kind }: Verified) -> Self {
        Self::verified(instance.into(), evidence_kind)
    }
}
