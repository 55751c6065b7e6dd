//! Describes this verifier in its `Verifier` object, and learns from the others' whose policy the cluster follows.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use nodeproof_kubernetes::Cache;
use nodeproof_kubernetes::ledger::Cached;
use nodeproof_kubernetes::replicas::{Replica, readable};
use nodeproof_system::LastError;
use tokio::time::{sleep, timeout};

use crate::enforcement::Enforcer;
use crate::verifier::Verifier;
use crate::{VERSION, agent_binary};

const POLL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(2);
/// The object of a host that is gone is deleted after this time.
const FORGET_AFTER: SignedDuration = SignedDuration::from_hours(7 * 24);
const MAX_LISTED: usize = 1000;

pub async fn run(verifier: &Verifier) {
    let (Some(enforcer), Some(replicas)) = (&verifier.enforcer, verifier.replica_watch()) else {
        return;
    };
    // A verifier that cannot see the others goes on as if it were alone.
    replicas.becomes_live(TIMEOUT).await;
    let (mut changed_at, mut published, mut seen) = (None, None::<Replica>, Default::default());
    let mut last_error = LastError::default();
    loop {
        let (all, now) = (readable(replicas), verifier.clock.now());
        let mut own = describe(verifier, enforcer, now).await;
        // A restart does not make a policy new.
        let is_same = |one: &&Arc<Replica>| {
            one.id == own.id && one.policy_and_mode() == own.policy_and_mode()
        };
        own.changed_at = all
            .iter()
            .find(is_same)
            .map_or(*changed_at.get_or_insert(now), |earlier| earlier.changed_at);

        let same_file = all.iter().find(|one| one.id == own.id && one.config == own.config);
        own.config_changed_at =
            same_file.and_then(|earlier| earlier.config_changed_at).or(changed_at);
        let others = all.iter().map(Arc::as_ref).filter(|one| one.id != own.id);
        let leader = Replica::leader(others.clone().chain([&own]), now).unwrap_or(&own);
        enforcer.set_role(leader.policy_and_mode() == own.policy_and_mode(), leader.id == own.id);
        let peers = others.clone().filter(|one| {
            one.is_running(now)
                && one.state == Replica::READY
                && one.policy_and_mode() == own.policy_and_mode()
        });
        enforcer
            .set_position(peers.clone().filter(|one| one.id < own.id).count(), peers.count() + 1);

        let mut running = Vec::from_iter(
            others
                .clone()
                .filter(|one| one.is_running(now))
                .map(|one| (one.id.clone(), one.policy_and_mode())),
        );
        running.sort();
        let state = (running, replicas.breaks());
        if std::mem::replace(&mut seen, state.clone()) != state {
            enforcer.probe_again();
        }

        let is_current = published.as_ref().is_some_and(|last| {
            now.duration_since(last.seen_at).abs() < Replica::HEARTBEAT
                && *last == Replica { seen_at: last.seen_at, ..own.clone() }
        });
        if !is_current {
            let mut result = enforcer.cluster.put_replica(&own.id, Some(&own)).await;
            for gone in others.filter(|one| now.duration_since(one.seen_at) > FORGET_AFTER) {
                result = result.and(enforcer.cluster.put_replica(&gone.id, None).await);
            }
            if let Some(problem) = last_error.if_new(result.map_err(nodeproof_system::Error::from))
            {
                tracing::warn!("`nodeproof status` does not see this verifier: {problem}");
            }
            published = Some(own);
        }
        sleep(POLL).await;
    }
}

pub async fn report_stop(verifier: &Verifier) {
    let Some((enforcer, replicas)) = verifier.enforcer.as_ref().zip(verifier.replica_watch())
    else {
        return;
    };
    if let Some(last) = own_object(verifier, replicas) {
        let stopped = Replica {
            state: Replica::STOPPED.into(),
            seen_at: verifier.clock.now(),
            ..Replica::clone(&last)
        };
        let _counts_as_down_soon =
            timeout(TIMEOUT, enforcer.cluster.put_replica(&last.id, Some(&stopped))).await;
    }
}

fn own_object(verifier: &Verifier, replicas: &Cache<Cached<Replica>>) -> Option<Arc<Replica>> {
    Some(replicas.get(&verifier.id)?.ok()?.0)
}

async fn describe(verifier: &Verifier, enforcer: &Enforcer, now: Timestamp) -> Replica {
    let (home, authorities) = (&verifier.audit_writer.home, &verifier.authorities);
    let (inventory_problem, listed) = match &verifier.inventory {
        Some(inventory) => {
            inventory.report(if verifier.has_inventory_file { MAX_LISTED } else { 0 }).await
        }
        None => Default::default(),
    };
    let expiries = [
        ("the join CA", Some(authorities.join.expires_at)),
        ("the cluster CA", Some(authorities.cluster.expires_at)),
        (
            "the webhooks' CA",
            Some(authorities.webhooks.expires_at)
                .filter(|_| authorities.webhooks.pin != authorities.join.pin),
        ),
        ("the verifier's credential", enforcer.credential_end()),
    ];
    let health = verifier.health().clone();
    Replica {
        id: verifier.id.clone(),
        host: home.stamp.replica.clone(),
        version: VERSION.into(),
        seen_at: now,
        state: health.readiness.into(),
        policy: home.stamp.policy.expect("a verifier's records name its policy"),
        mode: enforcer.mode().into(),
        changed_at: now,
        config: verifier.config_text.clone(),
        config_changed_at: None,
        rejected: health.rejection.into_iter().chain(inventory_problem).collect(),
        pin: authorities.join.pin,
        join_ca: authorities.join.bundle_pem(),
        webhook_ca: authorities.webhooks.bundle_pem(),
        expiries: expiries.into_iter().filter_map(|(what, at)| Some((what.into(), at?))).collect(),
        agent: agent_binary::DESCRIPTION.clone(),
        listed,
        api_servers: enforcer.probed(),
    }
}
