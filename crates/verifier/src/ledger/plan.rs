//! The order of swaps. However few of them are made, no two instances are pinned to one name: a
//! pin is dropped before its name is, and a name is taken before its pin is made.

use nodeproof_decision::{Holder, Record};
use nodeproof_protocol::{Claim, NodeName};

use super::{Error, Holding, Ledger, Revision, Stored, Swap};

/// A node that renews in a loop must not be able to outrun its revocation by luck.
const TRIES: usize = 100;

/// One instance's record, from the revision that a decision was based on to what follows from it.
pub struct Change {
    pub instance: Claim,
    pub from: Revision,
    pub to: Record,
}

/// Pins an instance to `name`. `holding` must be what the decision to allow that was based on.
pub fn join(change: Change, name: &NodeName, holding: Holding) -> Vec<Swap> {
    let mut swaps = Vec::new();
    match holding.holder {
        // A rival must change this record before it takes the name, so one swap stops it.
        Some(Stored { value: own, revision })
            if own.instance == change.instance
                && revision == change.from
                && own.record.pin_on(name).is_some() =>
        {
            return vec![change.into()];
        }
        // Also if it has no pin yet: the new revision stops a join of its that is under way.
        Some(Stored { value: Holder { instance, record }, revision })
            if instance != change.instance =>
        {
            let to = if record.pin_on(name).is_some() { record.unpinned() } else { record };
            swaps.push(Change { instance, from: revision, to }.into());
        }
        _ => {}
    }
    // Also if the name is this instance's already: the new revision stops a rival's hand-over.
    let to = Some(change.instance.clone());
    swaps.push(Swap::Name { name: name.clone(), from: holding.revision, to });
    swaps.push(change.into());
    swaps
}

/// A change that pins nothing. The name follows the record: freed when that drops it, and taken
/// when that has a former name which nobody holds. A record with nothing in it is deleted.
pub async fn amend(
    ledger: &dyn Ledger,
    change: Change,
    before: &Record,
) -> Result<Vec<Swap>, Error> {
    let Change { instance, from, to } = change;
    let mut name_swap = None;
    if let Some(name) = to.name().or(before.name()).filter(|_| to.pin.is_none()) {
        let Stored { value: holder, revision } = ledger.holder(name).await?;
        let wanted = to.name().map(|_| instance.clone());
        if holder != wanted && holder.is_none_or(|holder| holder == instance) {
            name_swap = Some(Swap::Name { name: name.clone(), from: revision, to: wanted });
        }
    }
    let to = (to != Record::default()).then(|| to.into());
    Ok([Swap::Record { instance, from, to }].into_iter().chain(name_swap).collect())
}

/// Applies `edit` to the record as it is now, until no other writer comes between. Returns the new
/// record, or `None` if `edit` declined.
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

impl From<Change> for Swap {
    fn from(Change { instance, from, to }: Change) -> Self {
        Self::Record { instance, from, to: Some(to.into()) }
    }
}
