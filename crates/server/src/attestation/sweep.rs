//! Looks at all machines again and again, for silence and for the consequences that their health has.
//!
//! The replica that has a machine's session notices its silence. For a replica that is down, the others do.
//! Silence counts only while someone was listening, so an outage of the verifiers makes no machine stale.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use nodeproof_decision::continuous::{Heartbeats, Review, Silence, consequences, silence};
use nodeproof_decision::{Health, Record, Refusal};
use nodeproof_kubernetes::replicas::{Replica, readable};
use nodeproof_protocol::Claim;
use nodeproof_system::{Error, LastError};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::change;
use crate::heard::RECONNECT;
use crate::verifier::Verifier;

const PAUSE: Duration = Duration::from_millis(500);

/// In a large fleet the pause is this many times as long as reading the ledger takes.
const PAUSE_FACTOR: u32 = 20;
const STALL: Duration = Duration::from_secs(10);
const WRITES_AT_ONCE: usize = 16;
/// Kubelets renew their Leases this often.
const HEARTBEAT: Duration = Duration::from_secs(10);

type Change<'a> = (&'a Claim, &'a Record, Option<Health>);

/// A change that has begun is finished after `until` is cancelled, so that it gets its record.
pub async fn sweep(verifier: &Verifier, until: &CancellationToken) {
    let (mut down_since, mut last_error) = (HashMap::new(), LastError::default());
    let (mut due, mut leases) = (Instant::now(), Leases::default());
    let is_wanted = verifier.policy.groups.iter().any(|group| group.tpm.continuous.is_some());
    loop {
        let began = Instant::now();
        let Some(listing) = until.run_until_cancelled(verifier.ledger.recent_listing()).await
        else {
            return;
        };
        let (took, is_ready) = (began.elapsed(), verifier.health().readiness == Replica::READY);
        // After a stall, quotes that were sent in time may still wait to be read.
        let has_stalled = due.elapsed() > STALL;
        match listing.ok().filter(|_| is_ready && !has_stalled).map(|listing| listing.records) {
            Some(records) => {
                let Some(review) =
                    until.run_until_cancelled(leases.review(verifier, &records)).await
                else {
                    return;
                };
                let changes = changes(verifier, &records, review, &mut down_since);
                if let Some(problem) = last_error.if_new(
                    apply(verifier, changes, until)
                        .await
                        .map_err(|cause| Error::Temporary(cause.to_string())),
                ) {
                    tracing::warn!("a machine's attestation state is not up to date: {problem}");
                }
                if !is_wanted && records.iter().all(|(_, record)| record.health.is_none()) {
                    return;
                }
            }
            None => {
                verifier.heard.outage();
                down_since.clear();
            }
        }
        let took = took.min(PAUSE);
        due = Instant::now() + PAUSE + took * (4 + PAUSE_FACTOR);
        let pause = async {
            sleep(took * 4).await;
            let _ =
                timeout(PAUSE.max(took * PAUSE_FACTOR), verifier.heard.changed.notified()).await;
        };
        until.run_until_cancelled(pause).await;
    }
}

/// The kubelets' Leases, which are read only while a group has more failing machines than may be affected.
#[derive(Default)]
struct Leases {
    latest: Option<Heartbeats>,
    asked_at: Option<Instant>,
    last_error: LastError,
}

impl Leases {
    async fn review<'a>(
        &mut self,
        verifier: &Verifier,
        records: &'a [(Claim, Record)],
    ) -> Review<'a> {
        let Verifier { policy, enforcer, heard, clock, .. } = verifier;
        let enforcer = enforcer.as_ref().filter(|enforcer| enforcer.enforces());
        let review = consequences(records, policy, enforcer.is_some(), None, clock.now());
        let Some(enforcer) = enforcer.filter(|_| !review.held.is_empty()) else {
            *self = Self::default();
            return review;
        };
        // Just after an outage of the API, every Lease is old.
        if heard.has_settled() && self.asked_at.is_none_or(|at| at.elapsed() >= HEARTBEAT) {
            let (read_at, read) = (clock.now(), enforcer.cluster.heartbeats().await);
            let keep = |renewed_at| self.latest = Some(Heartbeats { renewed_at, read_at });
            if let Some(problem) = self.last_error.if_new(read.map(keep).map_err(Error::from)) {
                tracing::warn!("cannot tell which nodes are switched off: {problem}");
            }
            self.asked_at = Some(Instant::now());
        }
        let mut review = consequences(records, policy, true, self.latest.as_ref(), clock.now());
        // Replicas read the Leases at different times, so they would undo each other's changes.
        let is_leader = enforcer.is_leader() || verifier.replica_watch().is_none();
        review.changes.retain(|(_, health, next)| {
            is_leader && (self.latest.is_some() || *next > health.consequence)
        });
        review
    }
}

fn changes<'a>(
    verifier: &Verifier,
    records: &'a [(Claim, Record)],
    review: Review<'a>,
    down_since: &mut HashMap<String, Instant>,
) -> Vec<Change<'a>> {
    let Verifier { policy, heard, audit_writer, clock, .. } = verifier;
    let (now, is_newest) = (clock.now(), verifier.has_newest_policy());
    let replicas = verifier.replica_watch().map(readable).unwrap_or_default();
    let listening = HashSet::<_>::from_iter(
        replicas
            .iter()
            .filter(|one| one.is_running(now) && one.state == Replica::READY)
            .map(|one| &one.id),
    );
    down_since.retain(|id, _| !listening.contains(id));

    let (mut changes, mut watched) = (HashMap::new(), HashMap::new());
    for (instance, record) in records {
        let Some(Health { replica, .. }) = &record.health else { continue };
        watched.insert(instance, record);
        let lasted = match replica {
            own if *own == verifier.id => heard.silence(instance, verifier.interval_of(record)),
            other if listening.contains(other) => Duration::ZERO,
            down => {
                (*down_since.entry(down.clone()).or_insert_with(Instant::now) + RECONNECT).elapsed()
            }
        };
        match silence(record, policy, lasted, now) {
            Silence::Stale(health) => _ = changes.insert(instance, Some(health)),
            Silence::Expected if is_newest => _ = changes.insert(instance, None),
            Silence::Expected | Silence::Harmless => {}
        }
    }
    heard.retain(|instance, at| watched.contains_key(instance) || at.elapsed() < RECONNECT);

    for (instance, health, consequence) in review.changes.into_iter().filter(|_| is_newest) {
        changes.entry(instance).or_insert(Some(Health {
            consequence,
            changed_at: now,
            ..health.clone()
        }));
    }
    let admitted = records.iter().filter(|(_, record)| !record.is_revoked_or_removed());

    audit_writer.metrics.attested_nodes(
        &Vec::from_iter(admitted.filter_map(|(_, record)| record.attestation_state())),
        review.held.len(),
    );
    changes.into_iter().map(|(instance, health)| (instance, watched[instance], health)).collect()
}

async fn apply(
    verifier: &Verifier,
    changes: Vec<Change<'_>>,
    until: &CancellationToken,
) -> Result<(), Refusal> {
    let mut writes = Vec::new();
    for (instance, seen, health) in changes {
        writes.push(async move {
            if until.is_cancelled() {
                Ok(None)
            } else {
                change::apply(verifier, instance, seen, health, None).await
            }
        });
    }
    let results: Vec<_> = stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).collect().await;
    results.into_iter().try_for_each(|result| result.map(drop))
}
