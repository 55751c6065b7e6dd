//! The label controller. It keeps each Node's trusted labels, annotations, taints and cordon in
//! line with the ledger and the config.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use nodeproof_audit::{Event, Operator};
use nodeproof_decision::{Denial, Holder, Pin, Policy, Record, Refusal, Taint, Tainted};
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::nodes::{ANNOTATION_PREFIX, Edits, Registered, TaintEdits};
use nodeproof_ledger::{Ledger, plan};
use nodeproof_protocol::{Claim, LabelKey, NodeName};
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};

use super::Gate;

/// A periodic resync catches what no watch reports: a command's change to an embedded ledger, or a
/// failed write.
const LONGEST_REST: Duration = Duration::from_secs(30);
/// This minimum pause also limits the audit records that a kubelet can cause by repeatedly undoing
/// an annotation.
const SHORTEST_REST: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Marks {
    pub labels: Edits,
    pub annotations: Edits,
    /// The taint changes, in kubectl's syntax.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<String>,
}

/// The changes that one Node needs.
pub struct Plan<'a> {
    pub edits: Marks,
    node: &'a Registered,
    holder: &'a Holder,
    keys: BTreeSet<LabelKey>,
    taints: TaintEdits,
    /// The taints to store in the record afterwards, or `None` if the record is up to date.
    tainted: Option<Tainted>,
}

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
    let Some(plan) = holder.as_deref().and_then(|holder| Plan::new(&gate.policy, node, holder))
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
        gate.journal.record(plan.event(None)).await?;
    }
    match plan.carry_out(&gate.cluster, &*gate.ledger).await {
        Err(Refusal::LostRace) => Ok(()),
        result => result,
    }
}

/// Cordons or uncordons the Node to match its record. Commands cordon immediately; this covers a
/// command that failed to, and changes that no command made.
async fn follow_cordon(gate: &Gate, node: &Registered, holder: &Holder) -> Result<(), Refusal> {
    let is_out = |holder: &Holder| match holder.pin_on(node.name.as_str()) {
        Ok(_) => Some(false),
        Err(denial) => ((denial.is_ordered() || denial == Denial::Unlisted)
            && gate.enforces(&denial))
        .then_some(true),
    };
    let wanted = Some(!node.is_cordoned_by_us());
    // The Node watch can be ahead of the ledger watch, so an uncached read confirms the change.
    if is_out(holder) != wanted
        || gate.ledger.governor(&node.name).await?.as_ref().and_then(is_out) != wanted
    {
        return Ok(());
    }
    if node.is_cordoned_by_us() {
        gate.cluster.uncordon(node).await?
    } else {
        gate.cluster.cordon(&node.name).await?;
    }
    Ok(())
}

/// Returns the group's taints that were already applied to this Node. The kubelet can edit the
/// Node's annotation, so the annotation never causes a taint to be removed.
fn given_taints(node: &Registered, record: &Record, wanted: &[Taint]) -> Vec<Taint> {
    match (&record.tainted, node.first_taints()) {
        (Some(known), _) if known.node_uid == node.uid => known.taints.clone(),
        (_, Some(first)) => first.into_iter().filter(|taint| wanted.contains(taint)).collect(),
        // An earlier release applied the taints, and somebody may have removed one since.
        (None, None) => wanted.to_vec(),
        (Some(_), None) => Vec::new(),
    }
}

fn wanted(policy: &Policy, instance: &Claim, pin: &Pin) -> Marks {
    let labels = policy
        .labels_for(pin)
        .into_iter()
        .map(|(key, value)| (key.to_string(), Some(value.to_string())));
    let annotations = [
        ("instance", Some(instance.to_string())),
        ("agent-version", pin.profile.agent_version.as_ref().map(ToString::to_string)),
    ];
    let annotations =
        annotations.map(|(name, value)| (format!("{ANNOTATION_PREFIX}{name}"), value));
    Marks { labels: labels.collect(), annotations: annotations.into(), taints: Vec::new() }
}

impl<'a> Plan<'a> {
    /// Returns `None` if no machine is admitted under the Node's name.
    pub fn new(policy: &Policy, node: &'a Registered, holder: &'a Holder) -> Option<Self> {
        let pin = holder.pin_on(node.name.as_str()).ok()?;
        let Marks { mut labels, annotations, .. } = wanted(policy, &holder.instance, pin);
        for ours in &holder.record.labelled {
            labels.entry(ours.to_string()).or_insert(None);
        }
        let missing = |edits: Edits, from: &BTreeMap<String, String>| {
            edits.into_iter().filter(|(key, value)| from.get(key) != value.as_ref()).collect()
        };
        let wanted = policy.taints_for(pin);
        let given = given_taints(node, &holder.record, wanted);
        let lacking = |all: &[Taint], from: &[Taint]| {
            Vec::from_iter(all.iter().filter(|taint| !from.contains(taint)).cloned())
        };
        let taints = TaintEdits { add: lacking(wanted, &given), remove: lacking(&given, wanted) };
        let tainted = Tainted { node_uid: node.uid.clone(), taints: wanted.to_vec() };
        let is_known =
            holder.record.tainted.as_ref().is_some_and(|known| {
                *known == tainted || known.taints.is_empty() && wanted.is_empty()
            });
        let edits = Marks {
            taints: taints
                .add
                .iter()
                .map(Taint::to_string)
                .chain(taints.remove.iter().map(|taint| format!("{taint}-")))
                .collect(),
            labels: missing(labels, &node.labels),
            annotations: missing(annotations, &node.annotations),
        };
        Some(Self {
            edits,
            node,
            holder,
            taints,
            tainted: (!is_known).then_some(tainted),
            keys: policy.labels_for(pin).into_keys().collect(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.edits == Marks::default()
    }

    /// Returns the changes in kubectl's syntax: `KEY=VALUE`, or `KEY-` to remove.
    pub fn lines(&self) -> Vec<String> {
        let line = |(key, value): (&String, &Option<String>)| {
            value.as_ref().map_or(format!("{key}-"), |value| format!("{key}={value}"))
        };
        self.edits
            .labels
            .iter()
            .chain(&self.edits.annotations)
            .map(line)
            .chain(self.edits.taints.clone())
            .collect()
    }

    pub fn event(&self, by: Option<Operator>) -> Event {
        let Marks { labels, annotations, taints } = self.edits.clone();
        Event::Published { node: self.node.name.clone(), labels, annotations, taints, by }
    }

    /// Applies the changes. A label's key is stored in the ledger before the label is set, and
    /// stays there until after the label is removed. So a crash leaves no label behind, and a label
    /// that somebody else sets later is not mistaken for nodeproof's.
    pub async fn carry_out(&self, cluster: &Cluster, ledger: &dyn Ledger) -> Result<(), Refusal> {
        let Holder { instance, record: seen } = self.holder;
        let edit = async |keys: BTreeSet<LabelKey>, tainted: Option<&Tainted>| {
            let same_join = |now: Record| {
                (now.pin == seen.pin).then(|| Record {
                    labelled: keys.clone(),
                    tainted: tainted.cloned().or(now.tainted),
                    ..now
                })
            };
            plan::edit(ledger, instance, same_join).await?.ok_or(Refusal::LostRace)
        };
        if !self.keys.is_subset(&seen.labelled) {
            edit(&self.keys | &seen.labelled, None).await?;
        }
        if !self.is_empty() {
            cluster
                .edit_node(self.node, &self.edits.labels, &self.edits.annotations, &self.taints)
                .await?;
        }
        if !seen.labelled.is_subset(&self.keys) || self.tainted.is_some() {
            edit(self.keys.clone(), self.tainted.as_ref()).await?;
        }
        Ok(())
    }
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
