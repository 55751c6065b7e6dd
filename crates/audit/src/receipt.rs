//! The decisions that let something leave the verifier, and the proof that one is recorded.
//!
//! A [`Receipt`] contains the decision that it is for. Only [`Log::record`] makes one, after it has
//! written that decision's own event, so the record of one decision cannot release another.

use nodeproof_decision::{Admitted, Approval, Certificate};
use nodeproof_protocol::AuditId;

use crate::{Attempt, Event, Failure, Log, RegistrationDetails, Signing};

/// A decision that determines its audit record.
pub trait Audited {
    fn event(&self) -> Event;
}

/// Proof that the record of `decision` is on disk.
pub struct Receipt<D> {
    id: AuditId,
    decision: D,
}

impl Log {
    pub async fn record<D: Audited>(&self, decision: D) -> Result<Receipt<D>, Failure> {
        let id = self.append(AuditId::fresh(), decision.event()).await?;
        Ok(Receipt { id, decision })
    }
}

impl<D> Receipt<D> {
    pub fn id(&self) -> &AuditId {
        &self.id
    }

    pub fn decision(&self) -> &D {
        &self.decision
    }
}

/// A join has passed every check, and the ledger or Kubernetes is about to act on it.
#[derive(Clone, Copy)]
pub struct JoinIntent<'a> {
    pub attempt: &'a Attempt,
    pub admitted: &'a Admitted,
}

/// The credentials of a join are about to leave the verifier.
pub struct JoinResult<'a> {
    pub attempt: &'a Attempt,
    pub admitted: &'a Admitted,
    pub certificates: Vec<Certificate>,
    pub token_id: Option<String>,
}

/// A kubelet's CertificateSigningRequest is about to be approved.
pub struct CsrApproval<'a> {
    /// The name of the Kubernetes object.
    pub name: &'a str,
    pub approval: &'a Approval,
}

impl Audited for JoinIntent<'_> {
    fn event(&self) -> Event {
        let Self { attempt, admitted } = *self;
        Event::Admitted {
            // The quote is most of a record's size, and the `joined` record has it.
            attempt: Attempt { tpm: None, ..attempt.clone() },
            first_join: admitted.is_first_join(),
            new_identity_key: admitted.has_new_key(),
            replaces: admitted.replaces().map(ToString::to_string),
            adopts: admitted.adopted().map(Into::into),
        }
    }
}

impl Audited for JoinResult<'_> {
    fn event(&self) -> Event {
        let admitted = self.admitted;
        Event::Joined {
            attempt: self.attempt.clone(),
            first_join: admitted.is_first_join(),
            certificates: self.certificates.iter().map(Into::into).collect(),
            token_id: self.token_id.clone(),
            findings: admitted.findings().to_vec(),
            pinned: Some(RegistrationDetails {
                at: admitted.at(),
                join_by: admitted.join_by(),
                keeps: admitted.kept(),
                adopted: admitted.adopted().map(Into::into),
                labels: admitted.asked_labels().clone(),
                announced_pins: admitted.announced_pins().into(),
            }),
        }
    }
}

impl Audited for CsrApproval<'_> {
    fn event(&self) -> Event {
        let approval = self.approval;
        Event::Approved(Signing {
            agentless: approval.is_agentless(),
            ..Signing::new(self.name, approval.request(), approval.node(), approval.instance())
        })
    }
}
