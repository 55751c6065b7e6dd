//! Removes the machines that their provider no longer reports. `decision` chooses which are removed
//! and which removals are held for confirmation. Every replica does this; the ledger's
//! compare-and-swap keeps them from conflicting.

use std::time::Duration;

use nodeproof_audit::Event;
use nodeproof_decision::{Departure, Record, Refusal, Sighting, departures};
use nodeproof_ledger::{Listing, plan};
use nodeproof_protocol::Claim;
use nodeproof_system::{Error, LastError};

use crate::verifier::Verifier;

const POLL: Duration = Duration::from_secs(3);
pub const HELD: &str = "missing from their provider with many others, and so not removed. Add \
                        them back, or confirm with `nodeproof nodes remove --held`";

/// Polls for machines that have left the inventory. The garbage collector handles cloud machines.
pub async fn run(verifier: &Verifier) {
    let mut last_error = LastError::default();
    loop {
        tokio::time::sleep(POLL).await;
        let Ok(listing) = verifier.ledger.recent_listing().await else { continue };
        let Listing { records, unreadable } = &listing;
        if let Some(problem) = last_error
            .if_new(unreadable.first().map_or(Ok(()), |first| Err(Error::from(first.clone()))))
        {
            tracing::error!(records = unreadable.len(), "{problem}");
        }
        let held = records.iter().filter(|(_, record)| record.missing_since.is_some());
        verifier.audit_writer.metrics.removals_held(held.count());
        let (Some(inventory), mut seen) = (&verifier.inventory, Vec::new()) else { continue };
        inventory.follow(&listing).await;
        for (instance, record) in listing.records {
            if let Claim::Inventory { name } = &instance {
                let is_reported = inventory.is_reported(name, &record).await;
                seen.push((instance, record, is_reported));
            }
        }
        if let Err(cause) = apply(verifier, seen).await {
            tracing::warn!("machines that have left the inventory are not removed yet: {cause}");
        }
    }
}

/// Applies removals for one provider. `seen` must hold all of that provider's records, each with
/// whether the provider still reports the machine (`None` if unknown).
pub async fn apply(
    verifier: &Verifier,
    seen: Vec<(Claim, Record, Option<bool>)>,
) -> Result<(), Refusal> {
    let (Some(enforcer), now) = (&verifier.enforcer, verifier.clock.now()) else { return Ok(()) };
    let sighting = |(instance, record, is_reported): (Claim, Record, _)| Sighting {
        has_node: record.name().is_some_and(|name| enforcer.may_have_node(name)),
        instance,
        record,
        is_reported,
    };
    let all = Vec::from_iter(seen.into_iter().map(sighting));
    for (Sighting { instance, record: seen, .. }, departure) in departures(&all, now) {
        // Only an unchanged record is edited: a change since the decision may mean that the machine
        // is alive.
        let change = |record: Record| (record == *seen).then(|| departure.applied_to(record, now));
        if change(verifier.ledger.record(instance).await?.value).is_none() {
            continue;
        }
        let (action, node) = (departure.as_str(), seen.name().cloned());
        let event =
            Event::ListingChanged { action: action.into(), instance: instance.to_string(), node };
        verifier.audit_writer.record(event).await?;
        plan::edit(&*verifier.ledger, instance, change).await?;
        tracing::warn!(%instance, action, "the provider's report of this machine has changed");
        if let (Departure::Held, Some(name)) = (departure, seen.name()) {
            enforcer.reports.warn(
                name,
                "NodeproofRemovalHeld",
                "held",
                format!("machines are {HELD}"),
            );
        }
        verifier.deny_lists.ledger_changed();
        enforcer.record_changed();
    }
    Ok(())
}
