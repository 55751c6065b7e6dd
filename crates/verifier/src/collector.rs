//! Drops the records of instances that are gone. `decision` says what may go; a look-up that fails
//! says nothing. Every replica does this, and the ledger's swaps keep them apart.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use nodeproof_audit::Event;
use nodeproof_decision::{Absences, Gone, Presence, Record, Refusal};
use nodeproof_protocol::Claim;

use crate::inventory;
use crate::ledger::plan;
use crate::verifier::Verifier;

/// Enough to fill a provider's batches, and far from filling its queue.
const LOOK_UPS_AT_ONCE: usize = 200;
/// Often enough for `Absences` to count a silence as unbroken.
const WHILE_SILENT: Duration = Duration::from_secs(30);
const SILENT_ROUNDS: usize = 5;

pub async fn run(verifier: &Verifier, interval: Duration) {
    loop {
        tokio::time::sleep(interval.mul_f64(0.8 + fastrand::f64() / 5.0)).await;
        if let Err(failure) = collect(verifier, interval.min(WHILE_SILENT)).await {
            tracing::warn!("records were not collected: {failure}");
        }
    }
}

async fn collect(verifier: &Verifier, pause: Duration) -> Result<(), Refusal> {
    let mut doubtful = BTreeMap::new();
    for (instance, record) in verifier.ledger.records().await? {
        if record.pin.is_none() && (record == Record::default() || lapse(record.clone()).is_some())
        {
            plan::edit(&*verifier.ledger, &instance, |now| Some(now.lapsed(Timestamp::now())))
                .await?;
        }
        // A line that has left the inventory may come back, and no cloud says that its machine is gone.
        if instance.scope() != inventory::SCOPE
            && (record.pin.is_some() || record.enrolled_at.is_some())
        {
            doubtful.insert(instance, record);
        }
    }

    let mut absences = Absences::default();
    for round in 0..=SILENT_ROUNDS {
        if round > 0 && !doubtful.is_empty() {
            tokio::time::sleep(pause).await;
        }
        let look_up = async |(instance, record): (Claim, Record)| {
            let presence =
                async { verifier.providers.of(&instance)?.look_up(&instance).await }.await;
            (instance, record, presence)
        };
        let answers = stream::iter(std::mem::take(&mut doubtful))
            .map(look_up)
            .buffer_unordered(LOOK_UPS_AT_ONCE);
        let mut is_trusted = BTreeMap::new();
        for (instance, record, presence) in answers.collect::<Vec<_>>().await {
            let Ok(presence) = presence else { continue };
            let is_silent = presence == Presence::NotListed;
            match absences.judge(instance.clone(), &presence, Timestamp::now()) {
                Some(gone)
                    if !is_silent
                        || hears_its_account(verifier, &instance, &mut is_trusted).await =>
                {
                    drop_pin(verifier, &gone, &record).await?;
                }
                None if is_silent && !record.is_certified(Timestamp::now()) => {
                    drop(doubtful.insert(instance, record))
                }
                _ => {}
            }
        }
    }
    Ok(())
}

fn lapse(record: Record) -> Option<Record> {
    Some(record.clone().lapsed(Timestamp::now())).filter(|lapsed| *lapsed != record)
}

/// With credentials for another account, every instance is silent.
async fn hears_its_account(
    verifier: &Verifier,
    instance: &Claim,
    known: &mut BTreeMap<String, bool>,
) -> bool {
    let scope = instance.scope();
    if let (false, Ok(provider)) = (known.contains_key(&scope), verifier.providers.of(instance)) {
        known.insert(scope.clone(), provider.check().await.is_ok());
    }
    known.get(&scope) == Some(&true)
}

async fn drop_pin(verifier: &Verifier, gone: &Gone, seen: &Record) -> Result<(), Refusal> {
    let (instance, now) = (gone.instance(), Timestamp::now());
    // Only the record that was looked up: one that has changed since is of a machine that lives.
    let collected = |record: Record| gone.collect(&record, now).filter(|_| record == *seen);
    if collected(verifier.ledger.record(instance).await?.value).is_none() {
        return Ok(());
    }
    verifier
        .journal
        .record(Event::Collected { instance: instance.to_string(), node: seen.name().cloned() })
        .await?;
    plan::edit(&*verifier.ledger, instance, |record| Some(collected(record)?.lapsed(now))).await?;
    tracing::info!(%instance, "collected the record of an instance that is gone");
    Ok(())
}
