//! The garbage collector, which deletes the records of instances that no longer exist. `decision`
//! chooses what may be deleted, and a failed lookup counts as no evidence. Every replica runs the
//! garbage collector; the ledger's compare-and-swap keeps them from conflicting.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use nodeproof_audit::Event;
use nodeproof_decision::{Absences, Gone, Presence, Record, Refusal};
use nodeproof_ledger::plan::{self, Lock};
use nodeproof_protocol::Claim;
use nodeproof_providers::Provider;
use tokio::sync::OnceCell;

use crate::departures;
use crate::verifier::Verifier;

/// While an instance is not found, it is looked up this often, so that `Absences` counts the period
/// as continuous.
const WHILE_SILENT: Duration = Duration::from_secs(30);

pub async fn run(verifier: &Verifier, interval: Duration) {
    let (mut absences, mut pause) = (Absences::default(), interval);
    loop {
        tokio::time::sleep(pause.mul_f64(0.8 + fastrand::f64() / 5.0)).await;
        let round = collect(verifier, &mut absences).await;
        let round =
            round.inspect_err(|failure| tracing::warn!("garbage collection failed: {failure}"));
        pause = if round == Ok(true) { interval.min(WHILE_SILENT) } else { interval };
    }
}

/// Runs one round. Returns whether it is still timing how long some instance has not been found.
async fn collect(verifier: &Verifier, absences: &mut Absences) -> Result<bool, Refusal> {
    let mut in_clouds = BTreeMap::<_, Vec<_>>::new();
    let listing = verifier.ledger.listing().await?;
    // A lock that looks unused may belong to a record that cannot be read.
    if listing.unreadable.is_empty() {
        collect_locks(verifier, &listing.records).await?;
    }
    for (instance, record) in listing.records {
        if record == Record::default() || has_lapsed(verifier, &record) {
            let lapse = |record: Record| Some(record.lapsed(Timestamp::now()));
            plan::edit(&*verifier.ledger, &instance, lapse).await?;
        } else if instance.scope() != nodeproof_config::inventory::SCOPE
            && verifier.is_account_known(&instance, &record)
            && (record.pin.is_some() || record.enrolled_at.is_some())
        {
            // Inventory machines are skipped, because an entry that was deleted may be added again.
            in_clouds.entry(instance.scope()).or_default().push((instance, record));
        }
    }

    let mut is_counting = false;
    for (scope, provider) in verifier.providers.iter() {
        let records = in_clouds.remove(scope).unwrap_or_default();
        is_counting |= collect_from(verifier, provider, records, absences).await?;
    }
    Ok(is_counting)
}

/// Releases the locks on names and TPMs that their owner does not use, for example after an
/// interrupted join.
async fn collect_locks(verifier: &Verifier, records: &[(Claim, Record)]) -> Result<(), Refusal> {
    let (ledger, now) = (&*verifier.ledger, Timestamp::now());
    let uses = |record: &Record, lock: &Lock| match lock {
        Lock::Name(name) => record.needs_name(name, now),
        Lock::Tpm(_) => lock.is_in(record),
    };
    let known = BTreeMap::from_iter(records.iter().map(|(instance, record)| (instance, record)));
    for (lock, holder) in ledger.locks().await? {
        if known.get(&holder).is_some_and(|record| uses(record, &lock)) {
            continue;
        }
        let holding = ledger.lock_holding(&lock).await?;
        if holding.holder().is_none_or(|holder| uses(&holder.record, &lock)) {
            continue;
        }
        // The name returns to the machine that it was being taken over from, so that nodeproof
        // still enforces that machine's record.
        let name = if let Lock::Name(name) = &lock { Some(name) } else { None };
        let heir = records.iter().find(|(_, record)| name.is_some() && record.name() == name);
        let has_node =
            verifier.gate.as_ref().zip(name).is_some_and(|(gate, name)| gate.may_have_node(name));
        if heir.is_some() || !has_node {
            let heir = heir.map(|(instance, _)| instance.clone());
            ledger.swap(plan::release(lock, holding, heir)).await?;
        }
    }
    Ok(())
}

async fn collect_from(
    verifier: &Verifier,
    provider: &dyn Provider,
    records: Vec<(Claim, Record)>,
    absences: &mut Absences,
) -> Result<bool, Refusal> {
    let look_up = |(instance, record): (Claim, Record)| async move {
        let presence = provider.look_up(&instance).await.ok();
        (instance, record, presence)
    };
    let answers: Vec<_> = stream::iter(records)
        .map(look_up)
        .buffer_unordered(provider.look_ups_at_once())
        .collect()
        .await;
    let (mut is_counting, mut seen, now) = (false, Vec::new(), Timestamp::now());
    // The answers are evaluated before any further call, because a slow call could exceed the gap
    // after which `Absences` restarts its timer.
    let judge = |(instance, record, presence): (Claim, Record, Option<Presence>)| {
        let gone = presence.as_ref().and_then(|seen| absences.judge(instance.clone(), seen, now));
        (instance, record, presence, gone)
    };
    let verdicts = Vec::from_iter(answers.into_iter().map(judge));
    // With credentials for the wrong account no instance is found, so the account is checked first.
    let hears_its_account = OnceCell::new();
    for (instance, record, presence, gone) in verdicts {
        let is_listed = match (presence, &gone) {
            (Some(Presence::Found(_)), _) => Some(true),
            (Some(Presence::Terminated), _) => Some(false),
            (Some(Presence::NotListed), Some(_)) => {
                let is_absent =
                    *hears_its_account.get_or_init(async || provider.check().await.is_ok()).await
                        && provider.look_up_alone(&instance).await == Ok(Presence::NotListed);
                is_absent.then_some(false)
            }
            (Some(Presence::NotListed), None) => {
                is_counting |= record.removal.is_none() || !record.is_certified(now);
                None
            }
            (None, _) => None,
        };
        match gone.filter(|gone| is_listed == Some(false) && gone.collect(&record, now).is_some()) {
            Some(gone) => drop_pin(verifier, &gone, &record).await?,
            None => seen.push((instance, record, is_listed)),
        }
    }
    departures::apply(verifier, seen).await?;
    Ok(is_counting)
}

/// Returns whether the record's former name can be dropped. A name is kept while its Node exists,
/// so that the next machine with that name replaces the Node and need not adopt it.
fn has_lapsed(verifier: &Verifier, record: &Record) -> bool {
    let node = verifier.gate.as_ref().zip(record.name());
    record.clone().lapsed(Timestamp::now()) != *record
        && !node.is_some_and(|(gate, name)| gate.may_have_node(name))
}

async fn drop_pin(verifier: &Verifier, gone: &Gone, seen: &Record) -> Result<(), Refusal> {
    let (instance, now) = (gone.instance(), Timestamp::now());
    // Only an unchanged record is deleted: a change since the lookup means that the machine is
    // alive.
    let collected = |record: Record| gone.collect(&record, now).filter(|_| record == *seen);
    if collected(verifier.ledger.record(instance).await?.value).is_none() {
        return Ok(());
    }
    verifier
        .journal
        .record(Event::Collected { instance: instance.to_string(), node: seen.name().cloned() })
        .await?;
    plan::edit(&*verifier.ledger, instance, collected).await?;
    verifier.deny_lists.ledger_changed();
    tracing::info!(%instance, "deleted the record of an instance that no longer exists");
    Ok(())
}
