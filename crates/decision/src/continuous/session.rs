//! One connection over which a machine keeps attesting.
//!
//! Most quotes only confirm that nothing has changed, and come with no more than the new IMA entries. A
//! change is decided on the whole evidence, so that its audit record can be judged again.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::attestation::{Answer, Challenge, ImaPosition, Open};
use nodeproof_protocol::{Binding, Bytes, Exporter, Fingerprint, random};
use nodeproof_tpm::ima::{self, Position};
use nodeproof_tpm::{Counters, Hash, Quoted, Sha256};

use super::evidence::{Evidence, Judgement, ima_value};
use crate::join::tpm::untrusted;
use crate::policy::Policy;
use crate::policy::tpm::{ContinuousRules, TpmRules};
use crate::record::Owner;
use crate::record::health::Consequence;
use crate::record::health::{Health, HealthState};
use crate::refusal::Refusal;

/// More findings in the same state are recorded after this time, and then after twice as long each time.
const FIRST_UPDATE: SignedDuration = SignedDuration::from_mins(10);
const FREE_RELAPSES: u32 = 5;

const WENT_BACK: &str = "its TPM's reset count or clock went back, as when a snapshot is restored or the TPM is cleared. Reboot it";

/// The caller has a machine's identity key, in this TLS session.
pub struct Session {
    binding: Binding,
    identity_key: Fingerprint,
    asked: Option<Asked>,
    known: Option<Known>,
    update_after: SignedDuration,
}

/// A challenge that has been sent. Answering it uses it up.
struct Asked {
    nonce: [u8; 32],
    is_whole: bool,
    has_ima: bool,
    rules: Fingerprint,
    /// The highest counters that were seen before the nonce was made.
    floor: Counters,
}

struct Known {
    rules: Fingerprint,
    boot: Fingerprint,
    ima_value: Sha256,
    judgement: Judgement,
}

/// What the ledger and the config say now.
pub struct Context<'a> {
    pub policy: &'a Policy,
    pub owner: &'a Owner,
    /// The hash of the TPM rules of the machine's group.
    pub rules: Fingerprint,
    /// The ID of this replica.
    pub replica: &'a str,
    pub now: Timestamp,
}

pub enum Round {
    Unchanged(Counters),
    /// Something may have changed, so the next challenge asks for the whole evidence.
    NeedsEvidence,
    Changed(Box<(Health, Evidence)>),
}

/// Why a session cannot begin or go on.
#[derive(Debug)]
pub enum Closed {
    NotAdmitted,
    /// The machine has no registered TPM, or its group attests only at joins.
    NotWanted,
    /// An earlier release registered the machine, and stored no attestation key.
    MustRejoin,
    Refused(Refusal),
}

/// The part of a [`Context`] that is about an admitted machine that should attest.
struct Subject<'a> {
    attestation_key: &'a Bytes,
    reset_count: u32,
    rules: &'a TpmRules,
    continuous: &'a ContinuousRules,
}

impl Session {
    /// `owner` is the owner of the name that the caller gives.
    pub fn open(
        open: &Open,
        exporter: &Exporter,
        policy: &Policy,
        owner: Option<&Owner>,
    ) -> Result<Self, Closed> {
        policy.check_cluster(&open.cluster).map_err(Closed::Refused)?;
        let identity_key = open.identity.fingerprint();
        let registration = owner.and_then(|owner| owner.record.registration_for(&open.node));
        if registration.is_none_or(|registration| registration.identity_key != identity_key) {
            return Err(Closed::NotAdmitted);
        }
        let binding = Binding::of_attestation(&open.cluster, &open.node, &open.identity, exporter);
        if !open.identity.signed(binding.as_bytes(), &open.signature.0) {
            return Err(Closed::Refused(Refusal::BadSignature));
        }
        Ok(Self { binding, identity_key, asked: None, known: None, update_after: FIRST_UPDATE })
    }

    /// `heard` has the counters of the machine's latest quote to this replica.
    pub fn challenge(
        &mut self,
        context: &Context,
        heard: Option<Counters>,
    ) -> Result<Challenge, Closed> {
        let Subject { continuous, reset_count, .. } = self.subject(context)?;
        let record = &context.owner.record;
        self.known.take_if(|known| known.rules != context.rules);
        let health = record.health.as_ref();
        let heard = heard.filter(|_| {
            health.is_some_and(|health| {
                health.replica == context.replica && health.counters != Counters::default()
            })
        });
        let floor = Counters { reset_count, ..Counters::default() }
            .max(health.map(|health| health.counters).max(heard).unwrap_or_default());
        let asked = Asked {
            nonce: random(),
            is_whole: self.known.is_none(),
            has_ima: continuous.wants_ima(),
            rules: context.rules,
            floor,
        };
        let Position { bytes, value } =
            self.known.as_ref().map_or(Position::START, Known::position);
        let challenge = Challenge {
            nonce: Bytes(asked.nonce.into()),
            wait_ms: if asked.is_whole { Duration::ZERO } else { continuous.interval }.as_millis()
                as u32,
            pcrs: Evidence::indices(asked.has_ima),
            wants_event_log: asked.is_whole,
            ima: asked.has_ima.then(|| ImaPosition { bytes, value: Bytes(value.0.into()) }),
            status: record.attestation_status(),
        };
        self.asked = Some(asked);
        Ok(challenge)
    }

    /// A quote that does not verify changes nothing, or a copy of the disk could make an honest machine bad.
    pub fn check(&mut self, answer: Answer, context: &Context) -> Result<Round, Closed> {
        let subject = self.subject(context)?;
        let asked = self
            .asked
            .take()
            .ok_or_else(|| Closed::Refused(untrusted("the quote answers no challenge")))?;
        let evidence = Evidence {
            attestation_key: subject.attestation_key.clone(),
            quote: answer.quote,
            nonce: self.binding.for_quote(&asked.nonce).as_bytes().into(),
            pcrs: answer.pcrs,
            event_log: answer.event_log.map(|log| log.0).unwrap_or_default(),
            ima: asked.has_ima.then(|| answer.ima.map(|list| list.0).unwrap_or_default()),
        };
        let quoted = evidence.verify().map_err(Closed::Refused)?;

        let known = match self.known.take() {
            _ if asked.rules != context.rules => return Ok(Round::NeedsEvidence),
            None => Known {
                rules: asked.rules,
                boot: boot_of(&quoted),
                ima_value: ima_value(&quoted),
                judgement: evidence.judge(&quoted, subject.rules),
            },
            Some(known) => match known.advanced(&quoted, &evidence, subject.rules) {
                Some(known) => known,
                None => return Ok(Round::NeedsEvidence),
            },
        };
        let recorded = context.owner.record.health.as_ref();
        let health = next_health(
            recorded,
            known.judgement.problems(subject.rules),
            quoted.counters(),
            &asked,
            context,
        );
        if recorded
            .is_some_and(|recorded| !self.is_news(recorded, &health, asked.is_whole, context.now))
        {
            self.known = Some(known);
            return Ok(Round::Unchanged(quoted.counters()));
        }
        if !asked.is_whole {
            return Ok(Round::NeedsEvidence);
        }
        self.known = Some(known);
        Ok(Round::Changed((health, evidence).into()))
    }

    fn is_news(
        &mut self,
        recorded: &Health,
        health: &Health,
        is_whole: bool,
        now: Timestamp,
    ) -> bool {
        let gist = |one: &'_ Health| (one.state, one.went_back, one.trial_failure.is_some());
        if gist(recorded) != gist(health)
            || recorded.replica != health.replica
            || health.counters < recorded.counters
            || recorded.counters == Counters::default()
        {
            return true;
        }
        if (&recorded.problem, &recorded.trial_failure) == (&health.problem, &health.trial_failure)
        {
            return false;
        }
        let is_due = !is_whole && now.duration_since(recorded.changed_at) >= self.update_after;
        if is_due {
            self.update_after = self.update_after.saturating_mul(2);
        }
        is_whole || is_due
    }

    /// The machine may have been revoked, forgotten or reimaged since the session began.
    fn subject<'a>(
        &self,
        Context { policy, owner, .. }: &Context<'a>,
    ) -> Result<Subject<'a>, Closed> {
        let registration = owner.record.registration.as_ref().filter(|own| {
            own.identity_key == self.identity_key && !owner.record.is_revoked_or_removed()
        });
        let registration = registration.ok_or(Closed::NotAdmitted)?;
        let (tpm, group) = registration
            .tpm
            .as_ref()
            .zip(policy.group(&registration.group))
            .ok_or(Closed::NotWanted)?;
        Ok(Subject {
            continuous: group.tpm.continuous.as_ref().ok_or(Closed::NotWanted)?,
            rules: &group.tpm,
            attestation_key: tpm.attestation_key.as_ref().ok_or(Closed::MustRejoin)?,
            reset_count: tpm.reset_count,
        })
    }
}

impl Known {
    /// Returns `None` if only the whole evidence can tell what this quote means.
    fn advanced(mut self, quoted: &Quoted, evidence: &Evidence, rules: &TpmRules) -> Option<Self> {
        let is_explained = self.boot == boot_of(quoted)
            && (self.ima_value == ima_value(quoted)
                || self.judgement.advance(quoted, evidence.ima.as_ref()?, rules));
        is_explained.then(|| Self { ima_value: ima_value(quoted), ..self })
    }

    /// A list that is of no use is not asked for again until PCR 10 changes.
    fn position(&self) -> Position {
        self.judgement.position().unwrap_or(Position { bytes: 0, value: self.ima_value })
    }
}

fn next_health(
    recorded: Option<&Health>,
    [problem, trial_failure]: [Option<String>; 2],
    counters: Counters,
    asked: &Asked,
    context: &Context,
) -> Health {
    // The clock soon passes its old value again, so only a reboot ends this.
    let went_back = counters < asked.floor
        || recorded
            .is_some_and(|own| own.went_back && counters.reset_count <= own.counters.reset_count);
    let alike = recorded
        .filter(|own| own.rules == asked.rules && own.counters.reset_count == counters.reset_count);
    let held = alike.filter(|own| {
        own.state == HealthState::Bad && context.now.duration_since(own.since) < hold(own.relapses)
    });
    let problem = went_back.then(|| WENT_BACK.into()).or(problem).or_else(|| held?.problem.clone());
    let relapses = alike.map_or(0, |own| {
        own.relapses + u32::from(own.state != HealthState::Bad && problem.is_some())
    });
    let (state, now) =
        (if problem.is_some() { HealthState::Bad } else { HealthState::Good }, context.now);
    let first = Health {
        state,
        since: now,
        changed_at: now,
        problem,
        trial_failure,
        consequence: Consequence::Label,
        replica: context.replica.into(),
        counters,
        went_back,
        rules: asked.rules,
        relapses,
    };
    let Some(recorded) = recorded else { return first };
    let Health { since, consequence, .. } = recorded.becoming(state, None, now);
    Health { since, consequence, ..first }
}

/// Returns how long a machine stays bad although its evidence passes again. Each change costs writes, and each
/// denial closes connections, so a machine must not cause them at will.
fn hold(relapses: u32) -> SignedDuration {
    relapses
        .checked_sub(FREE_RELAPSES)
        .map_or(SignedDuration::ZERO, |more| SignedDuration::from_mins(5 << more.min(20)))
}

/// Returns a hash of the reset count and of every quoted PCR but IMA's.
fn boot_of(quoted: &Quoted) -> Fingerprint {
    let values = quoted
        .pcrs()
        .get(&Hash::Sha256)
        .into_iter()
        .flatten()
        .filter(|(index, _)| **index != ima::PCR);
    Fingerprint::of(&Vec::from_iter(
        values
            .flat_map(|(_, value)| value)
            .copied()
            .chain(quoted.counters().reset_count.to_be_bytes()),
    ))
}
