//! Garbage collection of the ledger. `decision::gc` says what may be dropped, and a lookup that
//! fails says nothing. Every replica runs this, and the ledger's swaps keep them apart.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use nodeproof_audit::Event;
use nodeproof_decision::gc::{self, InstanceAction, LockAction, RecordAction};
use nodeproof_decision::{Absence, Gone, Lock, Record, Refusal};
use nodeproof_ledger::plan;
use nodeproof_protocol::{Claim, NodeName};
use nodeproof_providers::Provider;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::departures;
use crate::verifier::Verifier;

/// `Absences` counts a run of lookups as unbroken if they are this close together.
const NOT_FOUND_POLL: Duration = Duration::from_secs(30);

pub async fn run(verifier: &Verifier, interval: Duration) {
    let mut last = verifier.last_gc_round.lock().await;
    loop {
        let (ended, is_due_soon) = *last;
        let pause = if is_due_soon { interval.min(NOT_FOUND_POLL) } else { interval };
        tokio::time::sleep_until(ended + pause.mul_f64(0.8 + fastrand::f64() / 5.0)).await;
        let round = collect(verifier).await;
        let round =
            round.inspect_err(|failure| tracing::warn!("garbage collection failed: {failure}"));
        *last = (Instant::now(), round == Ok(true));
    }
}

/// Returns whether the next round should come soon.
async fn collect(verifier: &Verifier) -> Result<bool, Refusal> {
    let Verifier { policy, ledger, providers, clock, .. } = verifier;
    let listing = ledger.listing().await?;
    // A lock that seems unused may belong to a record that cannot be read.
    if listing.unreadable.is_empty() {
        collect_locks(verifier, &listing.records).await?;
    }
    let mut by_scope = BTreeMap::<_, Vec<_>>::new();
    for (instance, record) in listing.records {
        let has_node = may_have_node(verifier, record.name());
        match gc::record_action(policy, &instance, &record, has_node, clock.now()) {
            RecordAction::Keep => {}
            RecordAction::Lapse => {
                plan::edit(&**ledger, &instance, |record| Some(record.lapsed(clock.now()))).await?;
            }
            RecordAction::LookUp => {
                by_scope.entry(instance.scope()).or_default().push((instance, record))
            }
        }
    }
    let mut retry_soon = false;
    for (scope, provider) in providers.iter() {
        let records = by_scope.remove(scope).unwrap_or_default();
        retry_soon |= collect_instances(verifier, provider, records).await?;
    }
    Ok(retry_soon)
}

async fn collect_locks(verifier: &Verifier, records: &[(Claim, Record)]) -> Result<(), Refusal> {
    let (ledger, now) = (&*verifier.ledger, verifier.clock.now());
    let known = BTreeMap::from_iter(records.iter().map(|(instance, record)| (instance, record)));
    for (lock, owner) in ledger.locks().await? {
        // Nearly every lock is in use, and is not worth a fresh read.
        if known.get(&owner).is_some_and(|record| lock.is_needed_by(record, now)) {
            continue;
        }
        let owner = ledger.lock_owner_at_revision(&lock).await?;
        let has_node = matches!(&lock, Lock::Name(name) if may_have_node(verifier, Some(name)));
        if let LockAction::Release { heir } =
            gc::lock_action(&lock, owner.owner(), records, has_node, now)
        {
            ledger.swap(plan::release(lock, owner, heir)).await?;
        }
    }
    Ok(())
}

async fn collect_instances(
    verifier: &Verifier,
    provider: &dyn Provider,
    records: Vec<(Claim, Record)>,
) -> Result<bool, Refusal> {
    let look_up = |(instance, record): (Claim, Record)| async move {
        let lookup = provider.look_up(&instance).await.ok();
        let absence =
            lookup.map(|seen| verifier.absences().judge(&instance, &seen, verifier.clock.now()));
        (instance, record, absence)
    };
    let lookups =
        stream::iter(records).map(look_up).buffer_unordered(provider.lookup_concurrency());
    let (mut retry_soon, mut kept, sees_account) = (false, Vec::new(), OnceCell::new());
    for (instance, record, absence) in lookups.collect::<Vec<_>>().await {
        let absence = match absence {
            Some(Absence::Suspected(suspected)) => {
                let sees_account =
                    *sees_account.get_or_init(|| verifier.providers.could_see(&instance)).await;
                // With credentials for another account, a whole fleet would be asked for in vain.
                let direct = if sees_account {
                    provider.look_up_directly(&instance).await.ok()
                } else {
                    None
                };
                direct
                    .and_then(|direct| suspected.confirm(&direct, sees_account))
                    .map(Absence::Gone)
            }
            absence => absence,
        };
        match gc::instance_action(&record, absence, verifier.clock.now()) {
            InstanceAction::Delete(gone) => delete_registration(verifier, &gone, &record).await?,
            InstanceAction::Keep { is_found, retry_soon: soon } => {
                retry_soon |= soon;
                kept.push((instance, record, is_found));
            }
        }
    }
    departures::apply(verifier, kept).await?;
    Ok(retry_soon)
}

fn may_have_node(verifier: &Verifier, name: Option<&NodeName>) -> bool {
    verifier
        .enforcer
        .as_ref()
        .zip(name)
        .is_some_and(|(enforcer, name)| enforcer.may_have_node(name))
}

async fn delete_registration(
    verifier: &Verifier,
    gone: &Gone,
    seen: &Record,
) -> Result<(), Refusal> {
    let (instance, now) = (gone.instance(), verifier.clock.now());
    // Only an unchanged record is deleted: a change since the lookup means that the machine is
    // alive.
    let collected = |record: Record| gone.collect(&record, now).filter(|_| record == *seen);
    if collected(verifier.ledger.record(instance).await?.value).is_none() {
        return Ok(());
    }
    verifier
        .audit_writer
        .record(Event::Collected { instance: instance.to_string(), node: seen.name().cloned() })
        .await?;
    plan::edit(&*verifier.ledger, instance, collected).await?;
    verifier.deny_lists.ledger_changed();
    tracing::info!(%instance, "deleted the record of an instance that no longer exists");
    Ok(())
}
