//! Orders the swaps of a change. Wherever the sequence is interrupted, no two instances are
//! registered with the same name or TPM: a registration is dropped before its locks are released,
//! and the locks are taken before a registration is written.

use nodeproof_decision::{Lock, Owner, Record};
use nodeproof_protocol::Claim;

use crate::{Error, Ledger, LockState, Revision, Stored, Swap};

/// An edit is tried this often, so that a node that renews in a loop cannot by luck keep its
/// revocation from being written.
pub const TRIES: usize = 100;

/// Replaces one instance's record. `from` is the revision that the decision was based on.
pub struct Change {
    pub instance: Claim,
    pub from: Revision,
    pub to: Record,
}

/// Plans the swaps that take each lock and register the instance. Each lock's `LockState` must be the
/// one on which the join was decided.
pub fn join(change: Change, wanted: Vec<(Lock, LockState)>) -> Vec<Swap> {
    let locks: Vec<_> = wanted.iter().map(|(lock, _)| lock.clone()).collect();
    let (mut rivals, mut takes) = (Vec::new(), Vec::new());
    for (lock, LockState { owner, revision }) in wanted {
        match owner {
            Some(rival) if rival.value.instance != change.instance && !rivals.contains(&rival) => {
                rivals.push(rival)
            }
            // The lock need not be rewritten. A rival must change this record before it takes the
            // lock, so the swap of the record is enough to stop it.
            Some(own)
                if own.value.instance == change.instance
                    && own.revision == change.from
                    && lock.is_in(&own.value.record) =>
            {
                continue;
            }
            _ => {}
        }
        // The lock is written even if this instance has it already, because the new revision stops
        // a rival's takeover.
        takes.push(swap_lock(lock, revision, Some(change.instance.clone())));
    }
    // A rival's record is written even if it has no registration yet, because the new revision
    // stops any join of the rival that is under way.
    let unpin = |Stored { value: Owner { instance, record }, revision }| {
        let to = if locks.iter().any(|lock| lock.is_in(&record)) {
            record.unregistered()
        } else {
            record
        };
        Change { instance, from: revision, to }.into()
    };
    rivals.into_iter().map(unpin).chain(takes).chain([change.into()]).collect()
}

/// Plans a change that creates no registration. The name's lock follows the record: it is released
/// when the record drops the name, and taken when the record has a former name that nobody owns. An
/// empty record is deleted.
pub async fn amend(
    ledger: &dyn Ledger,
    change: Change,
    before: &Record,
) -> Result<Vec<Swap>, Error> {
    let Change { instance, from, to } = change;
    let mut name_swap = None;
    if let Some(name) = to.name().or(before.name()).filter(|_| to.registration.is_none()) {
        let Stored { value: owner, revision } = ledger.owner(name).await?;
        let wanted = to.name().map(|_| instance.clone());
        if owner != wanted && owner.is_none_or(|owner| owner == instance) {
            name_swap = Some(Swap::Name { name: name.clone(), from: revision, to: wanted });
        }
    }
    let mut tpm_swap = None;
    if let Some(key) =
        before.tpm().filter(|_| to.registration.is_none()).map(|tpm| tpm.endorsement_key)
    {
        let Stored { value: owner, revision } = ledger.tpm_owner(key).await?;
        tpm_swap =
            (owner.as_ref() == Some(&instance)).then(|| swap_lock(Lock::Tpm(key), revision, None));
    }
    let to = (to != Record::default()).then(|| to.into());
    Ok([Swap::Record { instance, from, to }].into_iter().chain(name_swap).chain(tpm_swap).collect())
}

/// Takes a lock from an owner that is not registered with it, and gives it to `heir`. The owner's
/// record is first rewritten unchanged, because its new revision stops a join that has only just
/// taken the lock.
pub fn release(
    lock: Lock,
    LockState { owner, revision }: LockState,
    heir: Option<Claim>,
) -> Vec<Swap> {
    let touch = |Stored { value: Owner { instance, record }, revision }| {
        Change { instance, from: revision, to: record }.into()
    };
    owner.map(touch).into_iter().chain([swap_lock(lock, revision, heir)]).collect()
}

/// Applies `edit` to the current record, and retries if another writer changed the record
/// meanwhile. Returns the new record, or `None` if `edit` declined.
pub async fn edit(
    ledger: &dyn Ledger,
    instance: &Claim,
    edit: impl Fn(Record) -> Option<Record>,
) -> Result<Option<Record>, Error> {
    for _ in 0..TRIES {
        let Stored { value: before, revision } = ledger.record(instance).await?;
        let Some(after) = edit(before.clone()) else { return Ok(None) };
        let change = Change { instance: instance.clone(), from: revision, to: after.clone() };
        match ledger.swap(amend(ledger, change, &before).await?).await {
            Err(Error::Conflict) => {}
            result => return result.map(|()| Some(after)),
        }
    }
    Err(Error::Conflict)
}

/// Returns the swap that gives a lock to `to`, or frees it.
pub(crate) fn swap_lock(lock: Lock, from: Revision, to: Option<Claim>) -> Swap {
    match lock {
        Lock::Name(name) => Swap::Name { name, from, to },
        Lock::Tpm(key) => Swap::Tpm { key, from, to },
    }
}

/// Plans [`amend`] for the owner of a lock, from the revision at which that was read.
pub async fn amend_owner(
    ledger: &dyn Ledger,
    owner: &LockState,
    to: Record,
) -> Result<Vec<Swap>, Error> {
    let Stored { value: Owner { instance, record }, revision } =
        owner.owner.as_ref().ok_or(Error::Conflict)?;
    amend(ledger, Change { instance: instance.clone(), from: revision.clone(), to }, record).await
}

impl From<Change> for Swap {
    fn from(Change { instance, from, to }: Change) -> Self {
        Self::Record { instance, from, to: Some(to.into()) }
    }
}
