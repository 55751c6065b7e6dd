//! Reads everything that the last checks of a join depend on.

use nodeproof_decision::{Circumstances, Lock, Record, Refusal, Requested, TpmCircumstances};
use nodeproof_ledger::Holding;
use nodeproof_protocol::AgentVersion;

use crate::commit::Basis;
use crate::limits::permit::Turn;
use crate::takeover;
use crate::verifier::Verifier;

/// `permit` is released while a cloud is asked, so that a slow cloud delays only its own joins.
pub async fn read<'a>(
    verifier: &'a Verifier,
    requested: &Requested,
    agent_version: Option<AgentVersion>,
    permit: &mut Turn<'_>,
) -> Result<(Circumstances<'a>, Basis), Refusal> {
    let Verifier { committer, gate, inventory, outages, clock, .. } = verifier;
    let (instance, node) = (requested.claim(), requested.node());
    let (record, name) = verifier.read_for_join(instance, &node.name).await?;

    let (mut others, mut node_object, mut past_outages) = (Vec::new(), None, Vec::new());
    if record.value.pin.is_none() {
        if let Some(inventory) = inventory {
            others = inventory.resembling(requested).await?;
        }
        if let Some(gate) = gate {
            node_object = gate.cluster.node(&node.name).await?;
        }
        past_outages = outages.ready(clock.now());
    }
    let (tpm, tpm_lock) = read_tpm(verifier, requested, &record.value, permit).await?;
    let lock = Lock::Name(node.name.clone());
    let gone =
        permit.lent_during(takeover::owner_gone(verifier, instance, node, &lock, &name)).await?;

    let context = Circumstances {
        record: record.value,
        holder: name.holder().cloned(),
        gone,
        others,
        is_registered: node_object.is_some(),
        cluster_ca: &committer.issuer.cluster_ca,
        tpm,
        agent_version,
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
    permit: &mut Turn<'_>,
) -> Result<(TpmCircumstances, Option<(Lock, Holding)>), Refusal> {
    let Some(key) = requested.endorsement_key() else { return Ok(Default::default()) };
    let (instance, lock) = (requested.claim(), Lock::Tpm(key));
    let reported = match requested.key_to_look_up(record) {
        Some(kind) => {
            permit
                .lent_during(verifier.providers.of(instance)?.endorsement_key(instance, &kind))
                .await?
        }
        None => None,
    };
    let owner = verifier.ledger.lock_holding(&lock).await?;
    let gone = permit
        .lent_during(takeover::owner_gone(verifier, instance, requested.node(), &lock, &owner))
        .await?;
    Ok((TpmCircumstances { reported, holder: owner.holder().cloned(), gone }, Some((lock, owner))))
}
