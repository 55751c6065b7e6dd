//! Writes many records and their locks, with the same swaps that a join or a command makes. It is
//! therefore safe while verifiers run, and can be repeated after an interruption.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};
use nodeproof_decision::{Lock, Record};
use nodeproof_protocol::Claim;

use crate::plan::{self, Change};
use crate::{Error, Ledger, LockState, Stored};

const AT_ONCE: usize = 16;

pub type Records = BTreeMap<Claim, Record>;

/// Changes the ledger's records from `before` to `after`, and returns how many it changed. A record
/// that another process has changed meanwhile is left alone, and gives [`Error::Conflict`].
pub async fn all(ledger: &dyn Ledger, before: &Records, after: &Records) -> Result<usize, Error> {
    let (locks, none) = (ledger.locks().await?, Record::default());
    let lacks_lock = |instance: &Claim, record: &Record| {
        Lock::of(record).any(|lock| locks.get(&lock) != Some(instance))
    };
    let is_due = |(instance, record): &(&Claim, &Record)| {
        before.get(instance).unwrap_or(&none) != *record || lacks_lock(instance, record)
    };
    let (registered, unregistered): (Vec<_>, Vec<_>) =
        after.iter().filter(is_due).partition(|(_, record)| record.registration.is_some());
    let is_changed = |(instance, record): &&(&Claim, &Record)| {
        !before.get(instance).unwrap_or(&none).has_same_effect_as(record)
            || lacks_lock(instance, record)
    };
    let changed = registered.iter().chain(&unregistered).filter(is_changed).count();
    let mut results = Vec::new();
    // Registrations are dropped before other instances take their names.
    for step in [unregistered, registered] {
        let writes = Vec::from_iter(
            step.into_iter().map(|(instance, to)| one(ledger, before, instance, to)),
        );
        results.extend(stream::iter(writes).buffer_unordered(AT_ONCE).collect::<Vec<_>>().await);
    }
    results.into_iter().try_fold(changed, |changed, result| result.map(|()| changed))
}

async fn one(
    ledger: &dyn Ledger,
    before: &Records,
    instance: &Claim,
    to: &Record,
) -> Result<(), Error> {
    let is_unchanged =
        |instance, now: &Record| *now == before.get(instance).cloned().unwrap_or_default();
    let Stored { value: found, revision } = match ledger.record(instance).await {
        Err(Error::DamagedObject { revision, .. }) => Stored { value: Record::default(), revision },
        read => read?,
    };
    if !is_unchanged(instance, &found) {
        return Err(Error::Conflict);
    }
    let change = Change { instance: instance.clone(), from: revision, to: to.clone() };
    if to.registration.is_none() {
        return ledger.swap(plan::amend(ledger, change, &found).await?).await;
    }
    let mut wanted = Vec::new();
    for lock in Lock::of(to) {
        let lock_state = lock_state(ledger, &lock, instance).await?;
        let rival = lock_state.owner().filter(|owner| lock.is_in(&owner.record));
        if rival.is_some_and(|rival| before.get(&rival.instance) != Some(&rival.record)) {
            return Err(Error::Conflict);
        }
        wanted.push((lock, lock_state));
    }
    ledger.swap(plan::join(change, wanted)).await
}

/// Reads a lock and its owner's record. A lock that is damaged, or that belongs to `own`, is
/// returned with no owner, because there is no rival's record to check.
async fn lock_state(ledger: &dyn Ledger, lock: &Lock, own: &Claim) -> Result<LockState, Error> {
    match ledger.owner_of(lock).await {
        Err(Error::DamagedObject { revision, .. }) => Ok(LockState { owner: None, revision }),
        Ok(Stored { value, revision }) if value.as_ref() == Some(own) => {
            Ok(LockState { owner: None, revision })
        }
        stored => ledger.with_record(stored?).await,
    }
}
