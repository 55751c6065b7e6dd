//! The label controller. It keeps each Node's trusted labels, annotations, taints and cordon in
//! line with the ledger and the config.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use nodeproof_audit::{Event, Operator};
use nodeproof_decision::{
    CordonAction, Holder, Marks, NodePlan, Pin, RecordEdit, Refusal, Registered,
};
use nodeproof_kubernetes::Cluster;
use nodeproof_ledger::{Ledger, plan};
use nodeproof_protocol::NodeName;
use tokio::time::{Instant, sleep, timeout};

use super::Gate;

/// A periodic resync catches what no watch reports: a command's change to an embedded ledger, or a
/// failed write.
const LONGEST_REST: Duration = Duration::from_secs(30);
/// This minimum pause also limits the audit records that a kubelet can cause by repeatedly undoing
/// an annotation.
const SHORTEST_REST: Duration = Duration::from_secs(1);

pub(super) async fn run(gate: &Gate) {
    let mut shown = HashMap::new();
    loop {
        let _ = timeout(LONGEST_REST, gate.relabel.notified()).await;
        let began = Instant::now();
        for node in gate.nodes.values().iter().filter(|_| gate.nodes.is_live()) {
            if let Err(cause) = publish(gate, node, &mut shown).await {
                tracing::warn!(node = %node.name, "cannot update the Node yet: {cause}");
            }
        }
        sleep(SHORTEST_REST.max(began.elapsed().min(LONGEST_REST))).await;
    }
}

async fn publish(
    gate: &Gate,
    node: &Registered,
    shown: &mut HashMap<NodeName, Marks>,
) -> Result<(), Refusal> {
    let holder = match gate.ledger.cached(&node.name).filter(|cached| cached.is_live) {
        Some(cached) => cached.holder,
        None => gate.ledger.holding(&node.name).await?.holder.map(|stored| Arc::new(stored.value)),
    };
    if let Some(holder) = &holder {
        note_registration(&gate.cluster, &*gate.ledger, holder).await?;
        follow_cordon(gate, node, holder).await?;
    }
    let Some(plan) = holder.as_deref().and_then(|holder| NodePlan::new(&gate.policy, node, holder))
    else {
        return Ok(());
    };
    if !gate.settings.publishes {
        if !plan.is_empty()
            && shown.insert(node.name.clone(), plan.edits.clone()).as_ref() != Some(&plan.edits)
        {
            tracing::info!(node = %node.name, "would publish: {}", plan.lines().join(", "));
        }
        return Ok(());
    }
    if !plan.is_empty() {
        gate.journal.record(event(&plan, None)).await?;
    }
    match carry_out(&plan, &gate.cluster, &*gate.ledger).await {
        Err(Refusal::LostRace) => Ok(()),
        result => result,
    }
}

/// Cordons or uncordons the Node to match its record. Commands cordon immediately; this covers a
/// command that failed to, and changes that no command made.
async fn follow_cordon(gate: &Gate, node: &Registered, holder: &Holder) -> Result<(), Refusal> {
    let Some(action) = gate.rules.cordon_action(node, holder) else { return Ok(()) };
    // The watch of Nodes can be ahead of the ledger's, so the ledger itself must agree.
    let fresh = gate.ledger.governor(&node.name).await?;
    if fresh.and_then(|owner| gate.rules.cordon_action(node, &owner)) == Some(action) {
        match action {
            CordonAction::Cordon => drop(gate.cluster.cordon(&node.name).await?),
            CordonAction::Uncordon => gate.cluster.uncordon(node).await?,
        }
    }
    Ok(())
}

pub fn event(plan: &NodePlan, by: Option<Operator>) -> Event {
    let Marks { labels, annotations, taints } = plan.edits.clone();
    Event::Published { node: plan.node.name.clone(), labels, annotations, taints, by }
}

pub async fn carry_out(
    plan: &NodePlan<'_>,
    cluster: &Cluster,
    ledger: &dyn Ledger,
) -> Result<(), Refusal> {
    let store = async |edit: RecordEdit<'_>| {
        let stored =
            plan::edit(ledger, &plan.holder.instance, |record| edit.applied_to(record)).await?;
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
    holder: &Holder,
) -> Result<(), Refusal> {
    let Some(Pin { name, .. }) = holder.record.pin.as_ref().filter(|pin| pin.awaits_its_node())
    else {
        return Ok(());
    };
    if let Some(node) = cluster.seen_node(name).await? {
        plan::edit(ledger, &holder.instance, |record| record.registered(&node)).await?;
    }
    Ok(())
}
