//! The verifier's background tasks, and its last steps when it stops.

use std::time::Duration;

use futures_util::future::OptionFuture;
use nodeproof_audit::Event;
use nodeproof_kubernetes::replicas::Replica;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::attestation;
use crate::audit::{SUMMARY_PERIOD, blocking};
use crate::export::AuditTasks;
use crate::restore::Recovery;
use crate::verifier::Verifier;
use crate::{departures, gc, replicas};

const TICK: Duration = Duration::from_secs(1);

const READINESS_POLL: Duration = Duration::from_secs(5);

const RESERVE_POLL: Duration = Duration::from_secs(5);

/// Runs the tasks that a reload leaves alone.
pub async fn run_lasting(audit_tasks: &AuditTasks, recovery: &Recovery, until: &CancellationToken) {
    tokio::join!(audit_tasks.run(until), until.run_until_cancelled(recovery.run()));
}

/// Runs the tasks that depend on the config. A reload starts them again.
pub async fn run(verifier: &Verifier, until: &CancellationToken) {
    let work = until.run_until_cancelled(async {
        tokio::join!(
            Box::pin(gc::run(verifier, verifier.gc_interval)),
            Box::pin(departures::run(verifier)),
            Box::pin(verifier.deny_lists.run(&*verifier.ledger, || verifier.has_newest_policy())),
            Box::pin(replicas::run(verifier)),
            Box::pin(OptionFuture::from(
                verifier.inventory.as_ref().map(|inventory| inventory.follow_program())
            )),
            note_readiness(verifier),
            keep_reserves(verifier)
        )
    });
    let enforcer = OptionFuture::from(
        verifier.enforcer.as_ref().map(|enforcer| Box::pin(enforcer.run(until))),
    );
    tokio::join!(
        tick(verifier, until),
        Box::pin(attestation::sweep(verifier, until)),
        work,
        enforcer
    );
}

async fn keep_reserves(verifier: &Verifier) {
    loop {
        tokio::time::sleep(RESERVE_POLL).await;
        let (audit_writer, embedded) = (verifier.audit_writer.clone(), verifier.embedded.clone());
        let fill = move || {
            audit_writer.reserve();
            if let Some(path) = embedded {
                nodeproof_ledger::reserve::fill(&path);
            }
            Ok(())
        };
        let _nothing_to_report = blocking(fill).await;
    }
}

async fn note_readiness(verifier: &Verifier) {
    // A reload restarts the approver's watch, which must not show as an outage.
    if let Some(enforcer) = &verifier.enforcer {
        let _the_check_says_so =
            tokio::time::timeout(READINESS_POLL, enforcer.approver_becomes_live()).await;
    }
    loop {
        let readiness = verifier.check_ready().await;
        verifier.health().readiness = readiness.err().unwrap_or(Replica::READY);
        if readiness.is_ok() {
            verifier.outages.ready(verifier.clock.now());
        }
        tokio::time::sleep(if readiness.is_ok() { READINESS_POLL } else { TICK }).await;
    }
}

async fn tick(verifier: &Verifier, until: &CancellationToken) {
    let mut summarised = Instant::now();
    share_quotas(verifier);
    while until.run_until_cancelled(tokio::time::sleep(TICK)).await.is_some() {
        verifier.audit_writer.tick().await;
        share_quotas(verifier);
        if let Some(inventory) = &verifier.inventory {
            inventory.refresh().await;
        }
        if summarised.elapsed() >= SUMMARY_PERIOD {
            summarised = Instant::now();
            verifier.audit_writer.summarise().await;
        }
    }
}

fn share_quotas(verifier: &Verifier) {
    let replicas = verifier.replicas();
    verifier.providers.iter().for_each(|(_, provider)| provider.set_replica_count(replicas));
}

/// Call this after the last join has ended.
pub async fn stop(verifier: &Verifier) {
    verifier.outages.save();
    verifier.audit_writer.summarise().await;
    verifier.audit_writer.note(Event::Stopped).await;
    tokio::join!(verifier.audit_tasks.finish(), replicas::report_stop(verifier));
    tracing::info!(audit_head = %verifier.audit_writer.head(), "stopped");
}
