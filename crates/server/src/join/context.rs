//! Reads everything that the last checks of a join depend on.

use std::net::IpAddr;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use nodeproof_decision::{
    JoinContext, LeaseContext, Lock, Owner, Record, Refusal, Requested, TpmContext,
};
use nodeproof_ledger::{JoinState, LockState};
use nodeproof_protocol::AgentVersion;

use crate::commit::Basis;
use crate::enforcement::Enforcer;
use crate::limits::permit::Permit;
use crate::takeover;
use crate::verifier::Verifier;

/// `permit` is released while a cloud is asked, so that a slow cloud delays only its own joins.
pub async fn read<'a>(
    verifier: &'a Verifier,
    requested: &Requested,
    (record, name): JoinState,
    agent_version: Option<AgentVersion>,
    permit: &mut Permit<'_>,
) -> Result<(JoinContext<'a>, Basis), Refusal> {
    let Verifier { committer, enforcer, inventory, outages, clock, .. } = verifier;
    let (instance, node) = (requested.claim(), requested.node());

    let (mut others, mut node_object, mut past_outages) = (Vec::new(), None, Vec::new());
    if record.value.registration.is_none() {
        if let Some(inventory) = inventory {
            others = inventory.resembling(requested).await?;
        }
        let needs_read = |enforcer: &&Arc<Enforcer>| {
            name.owner.is_some() || !enforcer.rules_out_node(&node.name)
        };
        if let Some(enforcer) = enforcer.as_ref().filter(needs_read) {
            node_object = enforcer.cluster.node(&node.name).await?;
        }
        past_outages = outages.ready(clock.now());
    }
    let (tpm, tpm_lock) = read_tpm(verifier, requested, &record.value, permit).await?;
    let lock = Lock::Name(node.name.clone());
    let gone =
        permit.release_while(takeover::owner_gone(verifier, instance, node, &lock, &name)).await?;

    let lease = match requested.lease() {
        Some(address) => read_lease(verifier, address).await?,
        None => LeaseContext::default(),
    };
    let context = JoinContext {
        lease,
        record: record.value,
        owner: name.owner().cloned(),
        gone,
        others,
        has_node: node_object.is_some(),
        cluster_ca: &committer.issuer.cluster_ca,
        tpm,
        agent_version,
        announced_pins: &verifier.join_ca_pins.announced,
        outages: past_outages,
        kubelet_lifetime: committer.issuer.kubelet_lifetime(),
        now: clock.now(),
    };
    Ok((context, Basis { revision: record.revision, name, tpm: tpm_lock, node: node_object }))
}

async fn read_tpm(
    verifier: &Verifier,
    requested: &Requested,
    record: &Record,
    permit: &mut Permit<'_>,
) -> Result<(TpmContext, Option<(Lock, LockState)>), Refusal> {
    let Some(key) = requested.endorsement_key() else { return Ok(Default::default()) };
    let (instance, lock) = (requested.claim(), Lock::Tpm(key));
    let reported = match requested.key_to_look_up(record) {
        Some(kind) => {
            permit
                .release_while(verifier.providers.of(instance)?.endorsement_key(instance, &kind))
                .await?
        }
        None => None,
    };
    let owner = verifier.ledger.lock_owner_at_revision(&lock).await?;
    let gone = permit
        .release_while(takeover::owner_gone(verifier, instance, requested.node(), &lock, &owner))
        .await?;
    Ok((TpmContext { reported, owner: owner.owner().cloned(), gone }, Some((lock, owner))))
}

async fn read_lease(verifier: &Verifier, address: IpAddr) -> Result<LeaseContext, Refusal> {
    let own = verifier.control_plane();
    let is_control_plane =
        own.api_servers.iter().chain(&own.verifiers).any(|at| at.ip() == address);
    let entry = OptionFuture::from(
        verifier.inventory.as_ref().map(|inventory| inventory.entry_at(address)),
    )
    .await
    .flatten();
    let is_there = |(_, record): &(_, Record)| {
        record
            .registration
            .as_ref()
            .is_some_and(|own| own.address == address || own.profile.addresses.contains(&address))
    };
    let holders = verifier.ledger.recent_listing().await?.records.into_iter().filter(is_there);
    Ok(LeaseContext {
        reserved_for: is_control_plane
            .then(|| "the control plane".into())
            .or(entry.map(|name| format!("the entry {name}"))),
        holders: holders.map(|(instance, record)| Owner { instance, record }).collect(),
    })
}
