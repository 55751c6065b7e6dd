//! Bringing ledger records up to date from what the audit log says happened.
//!
//! A record may already have a change, or a later one from another replica's log. Such a change is
//! skipped, so the same history can be applied twice. A machine may stay denied if replicas apply theirs out of order.

use std::collections::{BTreeMap, HashMap};

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::{Claim, Fingerprint, LabelKey, NodeName};

use super::health::Health;
use crate::{Action, Certificate, Command, Departure, Lock, Record, Registration};

/// Describes one change to one machine's record.
#[derive(Debug, Clone)]
pub struct Entry {
    pub at: Timestamp,
    pub instance: Claim,
    pub change: Change,
}

#[derive(Debug, Clone)]
pub enum Change {
    Joined(Box<Join>),
    /// Kubernetes signed a kubelet's own request.
    Issued(Certificate),
    /// The machine failed a TPM check, and its certificates were withdrawn.
    Decertified,
    /// The instance is gone.
    Collected,
    Departed(Departure),
    Health(Option<Health>),
    AdminAction(Command),
}

#[derive(Debug, Clone)]
pub struct Join {
    pub registration: Registration,
    pub listed_as: Option<NodeName>,
    /// The machine's Node may have been given these labels.
    pub labelled: Vec<LabelKey>,
    /// The join issued or adopted these certificates.
    pub certificates: Vec<Certificate>,
    pub token_id: Option<String>,
    /// The kubelet continued to use this earlier client certificate.
    pub keeps: Option<Fingerprint>,
}

/// Holds records in which no two machines are registered with the same name or the same TPM.
#[derive(Default)]
pub struct Records {
    records: BTreeMap<Claim, Record>,
    /// Maps each name and TPM to the instance that last registered with it. That registration may
    /// have been dropped since.
    owners: HashMap<Lock, Claim>,
}

impl Records {
    /// Adds a copy of a record, unless a later copy is here already.
    pub fn merge(&mut self, instance: Claim, record: Record) {
        if self.records.get(&instance).is_some_and(|own| own.changed_at() >= record.changed_at()) {
            return;
        }
        let is_outdated = record
            .registration
            .as_ref()
            .is_some_and(|registration| !self.take_over(&instance, registration));
        self.records.insert(instance, if is_outdated { record.unregistered() } else { record });
    }

    pub fn apply(&mut self, Entry { at, instance, change }: &Entry) {
        let record = self.records.get(instance).cloned().unwrap_or_default();
        let has_joined_since =
            record.registration.as_ref().is_some_and(|registration| registration.renewed_at >= *at);
        let next = match change {
            Change::AdminAction(command) => {
                apply_admin_action(instance, record, command, *at, has_joined_since)
            }
            // A join leaves the health as it is, so a later one does not supersede it.
            Change::Health(health)
                if record.registration.as_ref().is_some_and(|own| own.joined_at < *at)
                    && record.health.as_ref().is_none_or(|own| own.changed_at < *at) =>
            {
                record.with_health(health.clone())
            }
            Change::Health(_) => return,
            _ if has_joined_since => return,
            Change::Joined(join) if record.is_past(join, *at) => return,
            Change::Joined(join) if self.take_over(instance, &join.registration) => {
                record.after(join, *at)
            }
            Change::Joined(_) => return,
            Change::Collected if record.enrolled_at < Some(*at) => record.collected(),
            Change::Collected => return,
            _ if record.registration.is_none() => return,
            Change::Issued(certificate) if record.has_had(certificate) => return,
            Change::Issued(certificate) => record.listing(std::slice::from_ref(certificate), *at),
            Change::Decertified => record.decertified(),
            Change::Departed(_) if record.changed_at() >= Some(*at) => return,
            Change::Departed(departure) => departure.applied_to(record, *at),
        };
        self.records.insert(instance.clone(), next);
    }

    pub fn into_map(self) -> BTreeMap<Claim, Record> {
        self.records
    }

    /// Unregisters any other machine that has this registration's name or TPM. Returns false, and
    /// changes nothing, if one of them joined later.
    fn take_over(&mut self, instance: &Claim, registration: &Registration) -> bool {
        let rival = |wanted: Lock| {
            let owner = self.owners.get(&wanted).filter(|owner| *owner != instance)?;
            let theirs = self.records.get(owner)?.registration.as_ref()?;
            exclusives(theirs).any(|own| own == wanted).then(|| (owner.clone(), theirs.renewed_at))
        };
        let rivals = Vec::from_iter(exclusives(registration).filter_map(rival));
        if rivals.iter().any(|(_, renewed_at)| *renewed_at > registration.renewed_at) {
            return false;
        }
        for (rival, _) in rivals {
            self.records.entry(rival).and_modify(|record| *record = record.clone().unregistered());
        }
        self.owners.extend(exclusives(registration).map(|own| (own, instance.clone())));
        true
    }
}

fn exclusives(registration: &Registration) -> impl Iterator<Item = Lock> {
    let tpm = registration.tpm.as_ref().map(|tpm| Lock::Tpm(tpm.endorsement_key));
    [Lock::Name(registration.name.clone())].into_iter().chain(tpm)
}

fn apply_admin_action(
    instance: &Claim,
    record: Record,
    command: &Command,
    at: Timestamp,
    has_joined_since: bool,
) -> Record {
    // A later join does not supersede a revocation: the join may have happened first and only been
    // recorded later.
    let is_superseded = match command.action {
        Action::Revoke { .. } => record.reinstated_at > Some(at),
        Action::Reinstate => record.revocation.as_ref().is_none_or(|revocation| revocation.at > at),
        Action::Reimage { .. } => has_joined_since,
        Action::Remove => has_joined_since || record.readmitted_at > Some(at),
        Action::Enroll(_) | Action::Forget { .. } => {
            has_joined_since || record.removed_at() > Some(at)
        }
    };
    // Another replica's log may already have given the record a later key.
    let later_key = (record.enrolled_key_at > Some(at)).then_some(record.enrolled_key);
    let with_later_key =
        |next: Record| Record { enrolled_key: later_key.unwrap_or(next.enrolled_key), ..next };
    if is_superseded {
        return with_later_key(command.action.with_enrolled_key(record, at));
    }
    let forgotten_at = record.forgotten_at;
    // The first release dated an enrolment a moment before its record.
    let enrolled_at = record.enrolled_at.filter(|own| *own + SignedDuration::from_secs(1) > at);
    let mut next = command.applied_to(instance, record, at);
    next.enrolled_at = next.enrolled_at.and(enrolled_at.or(next.enrolled_at));
    next.forgotten_at = next.forgotten_at.max(forgotten_at);
    with_later_key(next)
}

impl Record {
    /// Compares two records, apart from the dates that serve only to order a replay. The first release
    /// stored none, and a command takes them a moment before it writes its audit record.
    pub fn has_same_effect_as(&self, other: &Self) -> bool {
        let Self { forgotten_at, enrolled_key_at, .. } = *other;
        Self { forgotten_at, enrolled_key_at, ..self.clone() } == *other
    }

    /// Returns the latest of the dates at which the record says it was changed.
    fn changed_at(&self) -> Option<Timestamp> {
        let dates = [
            self.registration.as_ref().map(|registration| registration.renewed_at),
            self.revocation.as_ref().map(|revocation| revocation.at),
            self.removal.map(|removal| removal.at),
            self.enrolled_at,
            self.missing_since,
            self.reinstated_at,
            self.readmitted_at,
        ];
        dates.into_iter().flatten().max()
    }

    fn has_had(&self, Certificate { usage, fingerprint, .. }: &Certificate) -> bool {
        self.allows_certificate(*usage, *fingerprint) || self.has_dropped(*fingerprint)
    }

    /// Returns whether the record has this join already, or an operator has undone the join since.
    fn is_past(&self, join: &Join, at: Timestamp) -> bool {
        let token_id = self.token.as_ref().map(|token| &token.id);
        // The first release kept no `forgotten_at`.
        let was_forgotten = self.forgotten_at > Some(at)
            || self.former_name.is_some() && self.enrolled_at > Some(at);
        was_forgotten
            || self.removed_at().max(self.readmitted_at) > Some(at)
            || join.certificates.iter().any(|certificate| self.has_had(certificate))
            || token_id.is_some() && token_id == join.token_id.as_ref()
    }

    /// Applies a join to the record. The audit log lacks a token's expiry, so the token is dropped,
    /// and a node that has not used it yet joins again.
    fn after(self, join: &Join, at: Timestamp) -> Self {
        let Join { registration, listed_as, labelled, certificates, keeps, .. } = join.clone();
        let earlier = self.registration.clone();
        let has_new_key =
            earlier.as_ref().is_some_and(|old| old.identity_key != registration.identity_key);
        let record =
            if has_new_key && registration.kops.is_none() { self.reimaged() } else { self };
        let mut record = if registration.join_by.is_some() {
            record.keeping_only_held(keeps, at)
        } else {
            record
        };
        record.labelled.extend(labelled);
        let registration = Some(Registration {
            joined_at: earlier.map_or(at, |old| old.joined_at),
            ..registration
        });
        Self { registration, listed_as, token: None, ..record.cleared_by_join() }
            .listing(&certificates, at)
    }
}
