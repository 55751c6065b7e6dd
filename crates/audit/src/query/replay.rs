//! This module evaluates past joins again, using only their records and attachments.

use std::collections::HashMap;
use std::fmt;
use std::rc::Rc;

use nodeproof_decision::continuous::Evidence;
use nodeproof_decision::replay::{Past, PastQuote, PastTpm, ReplayError};
use nodeproof_decision::{Check, EvidenceKind};
use nodeproof_protocol::tpm::TpmOffer;
use nodeproof_protocol::{Bytes, Claim, Fingerprint};
use serde::Serialize;

use crate::{Attachment, Attempt, Error, Event, PolicySnapshot, Record, Sources, TpmEvidence};
use crate::{AttestationChange, AttestationEvidence};

/// These refusals are transient and unrelated to the policy, whichever check they occurred in.
const TRANSIENT_REASONS: [&str; 3] = ["unavailable", "cloud_unavailable", "rate_limited"];

pub struct Replay<'a> {
    sources: &'a Sources,
    proposed: Option<Rc<PolicySnapshot>>,
    /// This caches by hash the policies that past joins ran under. `None` means that the policy is
    /// not stored.
    past_policies: HashMap<Fingerprint, Option<Rc<PolicySnapshot>>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "verdict", rename_all = "snake_case")]
pub enum Verdict {
    Joined {
        node: String,
        group: String,
    },
    Refused {
        reason: String,
        detail: String,
    },
    /// The join would pass the check that refused it. The later checks never ran, so their result
    /// is unknown.
    GetsFurther {
        node: String,
        group: String,
    },
    Undecided {
        why: String,
    },
    /// These two are about a quote between joins.
    Good,
    Bad {
        problem: String,
    },
}

#[derive(Debug, Serialize)]
pub struct Replayed {
    pub was: Verdict,
    pub would_be: Verdict,
}

impl<'a> Replay<'a> {
    pub const EVENTS: &'static [&'static str] = &["joined", "refused", "attestation_changed"];

    /// If `proposed` is `None`, each join is evaluated against the policy in force at the time.
    pub fn new(sources: &'a Sources, proposed: Option<PolicySnapshot>) -> Self {
        Self { sources, proposed: proposed.map(Rc::new), past_policies: HashMap::new() }
    }

    /// Evaluates a join again. Returns `None` if it was refused by a check that replay does not
    /// repeat.
    pub fn judge(&mut self, record: &Record) -> Result<Option<Replayed>, Error> {
        let (attempt, refusal) = match &record.event {
            Event::Joined { attempt, .. } => (attempt, None),
            Event::Refused { attempt, reason, detail } => {
                (attempt, Some((reason.clone(), detail.clone())))
            }
            Event::AttestationChanged(change) => return self.judge_quote(record, change),
            _ => return Ok(None),
        };
        let text = |field: Option<&str>| field.unwrap_or_default().to_owned();
        let ended_at = attempt.checks.failure();
        let was = match refusal {
            None => Verdict::Joined { node: text(record.node()), group: text(record.group()) },
            Some((reason, _)) if TRANSIENT_REASONS.contains(&reason.as_str()) => return Ok(None),
            Some(_) if attempt.instance.is_none() => return Ok(None),
            // The ledger, not the policy, says whether a kOps node has already joined.
            Some((reason, _)) if reason == "identity_conflict" => return Ok(None),
            Some((reason, _))
                if reason != "no_group" && !ended_at.is_some_and(Check::depends_on_policy) =>
            {
                return Ok(None);
            }
            Some((reason, detail)) => Verdict::Refused { reason, detail },
        };
        let would_be = match self.judge_again(record, attempt)? {
            Ok((node, group)) if ended_at.is_none() => Verdict::Joined { node, group },
            Ok((node, group)) => Verdict::GetsFurther { node, group },
            Err(ReplayError::Refused(refusal)) => {
                Verdict::Refused { reason: refusal.code().to_string(), detail: refusal.to_string() }
            }
            Err(ReplayError::Undecided(why)) => Verdict::Undecided { why },
        };
        Ok(Some(Replayed { was, would_be }))
    }

    /// Returns `None` for silence and for counters that went back, which no policy decides.
    fn judge_quote(
        &mut self,
        record: &Record,
        change: &AttestationChange,
    ) -> Result<Option<Replayed>, Error> {
        let Some((health, evidence)) =
            change.health.as_ref().filter(|health| !health.went_back).zip(change.evidence.as_ref())
        else {
            return Ok(None);
        };
        let verdict = |problem: Option<String>| {
            problem.map_or(Verdict::Good, |problem| Verdict::Bad { problem })
        };
        let (then, whole) = (self.terms_of(record)?, self.whole(evidence)?);
        let terms = self.proposed.clone().or(then);
        let again = || {
            let group = terms
                .as_ref()
                .ok_or("the policy in force at the time is not stored, or was changed")?
                .policy
                .group(&change.group)
                .ok_or("its group is gone")?;
            let whole = whole.ok_or("its event log or IMA list is not stored, or was changed")?;
            if whole.ima.is_none()
                && group.tpm.continuous.as_ref().is_some_and(|rules| rules.ima_policy.is_some())
            {
                return Err("it was not asked for its IMA list");
            }
            Ok(whole.problem(&group.tpm).map_or_else(
                |refusal| Verdict::Refused {
                    reason: refusal.code().to_string(),
                    detail: refusal.to_string(),
                },
                verdict,
            ))
        };
        Ok(Some(Replayed {
            was: verdict(health.problem.clone()),
            would_be: again().unwrap_or_else(|why| Verdict::Undecided { why: why.into() }),
        }))
    }

    fn whole(&self, evidence: &AttestationEvidence) -> Result<Option<Evidence>, Error> {
        let AttestationEvidence { attestation_key, quote, nonce, pcrs, event_log, ima } =
            evidence.clone();
        let list =
            ima.map(|hash| self.sources.attachment(Attachment::ImaList, hash)).transpose()?;
        let event_log = self
            .sources
            .attachment(Attachment::EventLog, event_log)?
            .filter(|_| list != Some(None));
        Ok(event_log.map(|event_log| Evidence {
            attestation_key,
            quote,
            nonce: nonce.0,
            pcrs,
            event_log,
            ima: list.flatten(),
        }))
    }

    /// Returns the node's name and group if the join passes.
    fn judge_again(
        &mut self,
        record: &Record,
        attempt: &Attempt,
    ) -> Result<Result<(String, String), ReplayError>, Error> {
        let undecided = |why: &str| Ok(Err(ReplayError::Undecided(why.into())));
        let then = self.terms_of(record)?;
        let Some(terms) = self.proposed.clone().or(then.clone()) else {
            return undecided("the policy in force at the time is not stored, or was changed");
        };
        let claim = attempt.instance.as_ref().and_then(|text| text.parse::<Claim>().ok());
        let Some(claim) = claim else { return undecided("the record has no claim") };
        let cluster =
            then.as_ref().map_or(Ok(()), |then| terms.policy.check_cluster(&then.policy.cluster));
        if let Err(refusal) = cluster.and_then(|()| terms.policy.check_scope(&claim)) {
            return Ok(Err(refusal.into()));
        }
        let Some(cloud) = &attempt.cloud else {
            return undecided("the provider was not asked about it");
        };
        let is_gone =
            |group: &String| !terms.policy.groups.iter().any(|own| own.name.as_str() == group);
        if matches!(claim, Claim::Inventory { .. }) && cloud.facts.get("group").is_some_and(is_gone)
        {
            return undecided("its group is gone, and its new group would depend on the inventory");
        }
        let past = Past {
            lookup: cloud.lookup(&claim, &terms.policy, then.as_ref().map(|then| &then.policy)),
            claim,
            evidence_kind: cloud.evidence_kind.clone().unwrap_or(EvidenceKind::Nobody),
            prior: attempt.ledger.clone(),
            kops_caller: attempt.kops.is_some().then(|| attempt.source.ip()),
            tpm: match &attempt.tpm {
                Some(tpm) => self.quote(tpm)?,
                None if attempt.offers_tpm => {
                    PastTpm::Unknown("it offered a TPM, which was not asked for a quote".into())
                }
                None => PastTpm::None,
            },
            is_adopted: attempt.checks.passed.contains_key(&Check::Adoption),
            ended_at: attempt.checks.failure(),
            at: record.time,
        };
        Ok(terms
            .policy
            .replay(&terms.kops, past)
            .map(|node| (node.name.to_string(), node.group.to_string())))
    }

    fn terms_of(&mut self, record: &Record) -> Result<Option<Rc<PolicySnapshot>>, Error> {
        let Some(hash) = record.policy else { return Ok(None) };
        if !self.past_policies.contains_key(&hash) {
            let stored = self.sources.attachment(Attachment::Policy, hash)?;
            self.past_policies.insert(
                hash,
                stored.and_then(|json| PolicySnapshot::from_json(&json)).map(Rc::new),
            );
        }
        Ok(self.past_policies[&hash].clone())
    }

    fn quote(&self, tpm: &TpmEvidence) -> Result<PastTpm, Error> {
        let stored = self.sources.attachment(Attachment::Endorsement, tpm.endorsement)?;
        let Some(offer) = stored.and_then(|json| serde_json::from_slice::<TpmOffer>(&json).ok())
        else {
            return Ok(PastTpm::Unknown(
                "its endorsement key is not stored, or was changed".into(),
            ));
        };
        let event_log = self.sources.attachment(Attachment::EventLog, tpm.event_log)?;
        // Invalid hex becomes an empty value, which fails the check of the quote.
        let bytes = |digits: &String| hex::decode(digits).unwrap_or_default();
        Ok(PastTpm::Quoted(Box::new(PastQuote {
            offer: TpmOffer { attestation_key: tpm.attestation_key.clone(), ..offer },
            quote: tpm.quote.clone(),
            nonce: bytes(&tpm.nonce),
            pcrs: tpm.pcrs.values().map(bytes).map(Bytes).collect(),
            holds_identity: tpm.holds_identity,
            asked_the_cloud: tpm.asked_the_cloud,
            reported: tpm.reported.clone().map(|key| key.0),
            event_log: event_log.ok_or("its event log is not stored, or was changed".into()),
        })))
    }
}

impl Replayed {
    /// Returns whether the outcome changed. Refusals with the same reason code count as equal,
    /// whatever their text.
    pub fn differs(&self) -> bool {
        match (&self.was, &self.would_be) {
            (Verdict::Refused { reason: was, .. }, Verdict::Refused { reason, .. }) => {
                was != reason
            }
            (Verdict::Bad { .. }, Verdict::Bad { .. }) => false,
            (was, would_be) => was != would_be,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Joined { node, group } => write!(f, "joined as {node} in group {group}"),
            Self::Refused { reason, detail } => write!(f, "refused: {reason}: {detail}"),
            Self::GetsFurther { node, group } => {
                write!(f, "past that check, as {node} in group {group}; the later checks never ran")
            }
            Self::Good => f.write_str("good"),
            Self::Bad { problem } => write!(f, "bad: {problem}"),
            Self::Undecided { why } => write!(f, "not known: {why}"),
        }
    }
}
