//! Runs a past join through a policy's checks again, with the same code that checks a live join.
//!
//! The result is only a verdict. No stage is built, so nothing can be issued for it.

use std::net::IpAddr;

use jiff::Timestamp;
use nodeproof_protocol::message::Node;
use nodeproof_protocol::tpm::{Attested, TpmOffer};
use nodeproof_protocol::{Bytes, Claim};
use nodeproof_tpm::{AttestationKey, Boot, Endorsement};

use crate::join::endorsement::Endorser;
use crate::join::tpm::{check_quote, untrusted};
use crate::kops::KopsRules;
use crate::policy::placement::running;
use crate::{Check, EvidenceKind, LookupResult, Policy, Prior, Refusal, TpmRules, window};

/// Holds the inputs on which a past join was decided.
pub struct Past {
    pub claim: Claim,
    pub lookup: LookupResult,
    pub evidence_kind: EvidenceKind,
    pub prior: Prior,
    /// This is the caller's address, if the caller was kOps's nodeup.
    pub kops_caller: Option<IpAddr>,
    pub tpm: PastTpm,
    pub is_adopted: bool,
    /// This is the check that failed, if any. No later check ran.
    pub ended_at: Option<Check>,
    pub at: Timestamp,
}

pub enum PastTpm {
    None,
    /// A TPM was offered, but its quote is not available for the reason given.
    Unknown(String),
    Quoted(Box<PastQuote>),
}

pub struct PastQuote {
    pub offer: TpmOffer,
    pub quote: Attested,
    pub nonce: Vec<u8>,
    pub pcrs: Vec<Bytes>,
    pub holds_identity: bool,
    pub asked_the_cloud: bool,
    /// The cloud reported this endorsement key.
    pub reported: Option<Vec<u8>>,
    /// An error says why the event log is not available.
    pub event_log: Result<Vec<u8>, String>,
}

#[derive(Debug)]
pub enum ReplayError {
    Refused(Refusal),
    /// The policy needs information that the audit record does not have.
    Undecided(String),
}

impl Policy {
    /// Runs the checks that depend on a policy, as far as the join got.
    pub fn replay(&self, kops: &KopsRules, past: Past) -> Result<Node, ReplayError> {
        let Past { claim, lookup, evidence_kind, prior, at, .. } = &past;
        let reached = |check| past.ended_at.is_none_or(|last| check <= last);
        self.check_scope(claim)?;
        let mut instance = running(lookup.clone(), claim)?;
        if let Some(source) = past.kops_caller {
            return Ok(self.place_kops(kops, &mut instance, evidence_kind, prior, source)?.0.node);
        }
        let placed =
            self.place(&instance, evidence_kind, prior.name.as_ref().zip(prior.group.as_ref()))?;
        self.target(&instance, &placed.node)?;
        let rules = &*placed.group.tpm;
        let endorser = Endorser { rules, instance: &instance, prior: prior.clone() };
        if reached(Check::TpmTrust) && endorser.wants_a_tpm() {
            match &past.tpm {
                PastTpm::None => endorser.check_needs_none()?,
                PastTpm::Unknown(why) => return Err(ReplayError::Undecided(why.clone())),
                PastTpm::Quoted(tpm) => tpm.check(&endorser, rules, *at, reached(Check::Boot))?,
            }
        }
        if let Some(length) = placed.group.join_window(&instance)
            && reached(Check::JoinWindow)
            && prior.name.is_none()
            && !past.is_adopted
        {
            window::check(&instance, prior.enrolled_at, length, &prior.outages, *at)?;
        }
        Ok(placed.node)
    }
}

impl PastQuote {
    fn check(
        &self,
        endorser: &Endorser,
        rules: &TpmRules,
        at: Timestamp,
        judges_boot: bool,
    ) -> Result<(), ReplayError> {
        let endorsement = Endorsement::parse(&self.offer.endorsement_key.0).map_err(untrusted)?;
        let key = AttestationKey::parse(&self.offer.attestation_key.0, &endorsement);
        let quoted = check_quote(&key.map_err(untrusted)?, &self.quote, &self.nonce, &self.pcrs)?;
        if endorser.asks_the_cloud() && !self.asked_the_cloud {
            return Err(ReplayError::Undecided(
                "the cloud was not asked for its endorsement key".into(),
            ));
        }
        let reported = self.reported.as_deref();
        endorser.trust(&self.offer, &endorsement, self.holds_identity, reported, at)?;
        if judges_boot && rules.policy.is_some() {
            let log = self.event_log.as_ref().map_err(|why| ReplayError::Undecided(why.clone()))?;
            rules.check_boot(&Boot::quoted(&quoted, log))?;
        }
        Ok(())
    }
}

impl From<Refusal> for ReplayError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::CloudUnavailable(why) => Self::Undecided(why),
            refusal => Self::Refused(refusal),
        }
    }
}
