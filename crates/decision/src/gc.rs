//! What garbage collection may drop from the ledger.

use jiff::Timestamp;
use nodeproof_protocol::Claim;

use crate::{Absence, Gone, Lock, Owner, Policy, Record};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RecordAction {
    Keep,
    /// Store [`Record::lapsed`] in its place.
    Lapse,
    /// Ask the provider whether the instance exists, and pass that to [`instance_action`].
    LookUp,
}

#[derive(Debug)]
pub enum InstanceAction {
    /// Store what [`Gone::collect`] leaves of the record.
    Delete(Gone),
    /// `is_found` is `None` if nothing reliable is known. `retry_soon` asks for the next lookup
    /// early enough to continue a run in which the instance is not found.
    Keep { is_found: Option<bool>, retry_soon: bool },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LockAction {
    Keep,
    /// Take the lock from its owner, and give it to `heir` if there is one.
    Release {
        heir: Option<Claim>,
    },
}

/// `has_node` is true unless the record's Node is known not to exist.
pub fn record_action(
    policy: &Policy,
    instance: &Claim,
    record: &Record,
    has_node: bool,
    now: Timestamp,
) -> RecordAction {
    // A name is kept while its Node exists, so that a successor replaces that Node and need not
    // adopt it.
    let has_lapsed = !has_node && record.clone().lapsed(now) != *record;
    // An inventory entry that was removed may come back, so its record stays.
    let is_in_cloud =
        !matches!(instance, Claim::Inventory { .. }) && policy.is_account_known(instance, record);
    if has_lapsed || *record == Record::default() {
        RecordAction::Lapse
    } else if is_in_cloud && (record.registration.is_some() || record.enrolled_at.is_some()) {
        RecordAction::LookUp
    } else {
        RecordAction::Keep
    }
}

/// `absence` is `None` if the lookup failed. A suspicion that was not confirmed counts for nothing.
pub fn instance_action(
    record: &Record,
    absence: Option<Absence>,
    now: Timestamp,
) -> InstanceAction {
    let (is_found, retry_soon) = match absence {
        Some(Absence::Gone(gone)) if gone.collect(record, now).is_some() => {
            return InstanceAction::Delete(gone);
        }
        Some(Absence::Gone(_)) => (Some(false), false),
        Some(Absence::Present) => (Some(true), false),
        Some(Absence::Counting) => (None, record.removal.is_none() || !record.is_certified(now)),
        Some(Absence::Suspected(_)) | None => (None, false),
    };
    InstanceAction::Keep { is_found, retry_soon }
}

/// Frees a lock that its owner does not need, as after an interrupted join. `has_node` is true
/// unless no Node is known to have the lock's name.
pub fn lock_action(
    lock: &Lock,
    owner: Option<&Owner>,
    records: &[(Claim, Record)],
    has_node: bool,
    now: Timestamp,
) -> LockAction {
    if owner.is_none_or(|owner| lock.is_needed_by(&owner.record, now)) {
        return LockAction::Keep;
    }
    let Lock::Name(name) = lock else { return LockAction::Release { heir: None } };
    // The name goes back to the machine that it was being taken from, whose record denies that
    // machine's old certificates.
    match records.iter().find(|(_, record)| record.name() == Some(name)) {
        Some((heir, _)) => LockAction::Release { heir: Some(heir.clone()) },
        None if has_node => LockAction::Keep,
        None => LockAction::Release { heir: None },
    }
}
