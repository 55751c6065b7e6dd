//! The label controller. It keeps each Node's trusted labels, annotations, taints and cordon in
//! line with the ledger and the config.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use nodeproof_audit::{Event, Operator};
use nodeproof_decision::{
    CordonAction, NodeEdits, NodeMetadata, NodePlan, Owner, RecordEdit, Refusal, Registration,
};
use nodeproof_kubernetes::Cluster;
use nodeproof_ledger::{Ledger, plan};
use nodeproof_protocol::NodeName;
use tokio::time::{Instant, sleep, timeout};

use super::Enforcer;

/// A periodic resync catches what no watch reports: a command's change to an embedded ledger, or a
/// failed write.
const RESYNC_INTERVAL: Duration = Duration::from_secs(30);
/// This minimum pause also limits the audit records that a kubelet can cause by repeatedly undoing
/// an annotation.
const MIN_PAUSE: Duration = Duration::from_secs(1);

pub(super) async fn run(enforcer: &Enforcer) {
    let mut shown = HashMap::new();
    loop {
        let _ = timeout(RESYNC_INTERVAL, enforcer.relabel.notified()).await;
        let began = Instant::now();
        for node in enforcer
            .nodes
            .values()
            .iter()
            .filter(|_| enforcer.nodes.is_live() && enforcer.has_newest_policy())
        {
            if let Err(cause) = publish(enforcer, node, &mut shown).await {
                tracing::warn!(node = %node.name, "cannot update the Node yet: {cause}");
            }
        }
        sleep(MIN_PAUSE.max(began.elapsed().min(RESYNC_INTERVAL))).await;
    }
}

async fn publish(
    enforcer: &Enforcer,
    node: &NodeMetadata,
    shown: &mut HashMap<NodeName, NodeEdits>,
) -> Result<(), Refusal> {
    let owner = match enforcer.ledger.cached(&node.name).filter(|cached| cached.is_live) {
        Some(cached) => cached.owner,
        None => {
            enforcer.ledger.lock_state(&node.name).await?.owner.map(|stored| Arc::new(stored.value))
        }
    };
    if let Some(owner) = &owner {
        note_registration(&enforcer.cluster, &*enforcer.ledger, owner).await?;
        follow_cordon(enforcer, node, owner).await?;
    }
    let Some(plan) =
        owner.as_deref().and_then(|owner| NodePlan::new(&enforcer.policy, node, owner))
    else {
        return Ok(());
    };
    if !enforcer.settings.publishes {
        if !plan.is_empty()
            && shown.insert(node.name.clone(), plan.edits.clone()).as_ref() != Some(&plan.edits)
        {
            tracing::info!(node = %node.name, "would publish: {}", plan.lines().join(", "));
        }
        return Ok(());
    }
    if !plan.is_empty() {
        enforcer.audit_writer.record(event(&plan, None)).await?;
    }
    match apply(&plan, &enforcer.cluster, &*enforcer.ledger).await {
        Err(Refusal::LostRace) => Ok(()),
        result => result,
    }
}

/// Cordons or uncordons the Node to match its record. Commands cordon immediately; this covers a
/// command that failed to, and changes that no command made.
async fn follow_cordon(
    enforcer: &Enforcer,
    node: &NodeMetadata,
    owner: &Owner,
) -> Result<(), Refusal> {
    let Some(action) = enforcer.rules.cordon_action(node, owner) else { return Ok(()) };
    // The watch of Nodes can be ahead of the ledger's, so the ledger itself must agree.
    let fresh = enforcer.ledger.managed_owner(&node.name).await?;
    if fresh.and_then(|owner| enforcer.rules.cordon_action(node, &owner)) == Some(action) {
        match action {
            CordonAction::Cordon => drop(enforcer.cluster.cordon(&node.name).await?),
            CordonAction::Uncordon => enforcer.cluster.uncordon(node).await?,
        }
    }
    Ok(())
}

pub fn event(plan: &NodePlan, by: Option<Operator>) -> Event {
    let NodeEdits { labels, annotations, taints } = plan.edits.clone();
    Event::Published { node: plan.node.name.clone(), labels, annotations, taints, by }
}

pub async fn apply(
    plan: &NodePlan<'_>,
    cluster: &Cluster,
    ledger: &dyn Ledger,
) -> Result<(), Refusal> {
    let store = async |edit: RecordEdit<'_>| {
        let stored =
            plan::edit(ledger, &plan.owner.instance, |record| edit.applied_to(record)).await?;
        stored.map(drop).ok_or(Refusal::LostRace)
    };
    if let Some(edit) = plan.record_before() {
        store(edit).await?;
    }
    if !plan.is_empty() {
        cluster
            .edit_node(plan.node, &plan.edits.labels, &plan.edits.annotations, &plan.taints)
            .await?;
    }
    if let Some(edit) = plan.record_after() {
        store(edit).await?;
    }
    Ok(())
}

/// Records that a kOps node's kubelet has created its Node, so that deleting the Node does not make
/// the machine eligible for certificates again.
async fn note_registration(
    cluster: &Cluster,
    ledger: &dyn Ledger,
    owner: &Owner,
) -> Result<(), Refusal> {
    let Some(Registration { name, .. }) =
        owner.record.registration.as_ref().filter(|registration| registration.awaits_kubelet())
    else {
        return Ok(());
    };
    if let Some(node) = cluster.seen_node(name).await? {
        plan::edit(ledger, &owner.instance, |record| record.registered(&node)).await?;
    }
    Ok(())
}
