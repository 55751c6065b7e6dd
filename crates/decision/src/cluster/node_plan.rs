//! What the Node controller must change so that a Node agrees with the ledger and the config.

use std::collections::{BTreeMap, BTreeSet};

use nodeproof_protocol::{Claim, LabelKey};
use serde::Serialize;

use crate::policy::labels::LabelRules;
use crate::record::health::Consequence;
use crate::taint::Effect;
use crate::{
    ANNOTATION_PREFIX, ClusterRules, Denial, Edits, NodeMetadata, Owner, Policy, Record,
    Registration, Taint, TaintEdits, Tainted,
};

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct NodeEdits {
    pub labels: Edits,
    pub annotations: Edits,
    /// The taint changes, in kubectl's syntax.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<String>,
}

/// The changes that one Node needs. The controller stores `record_before`, edits the Node, and then
/// stores `record_after`.
///
/// A label's key is so in the ledger from before the label is set until after it is removed. A crash
/// then leaves no label behind, and a label that somebody else sets later is not taken for ours.
pub struct NodePlan<'a> {
    pub node: &'a NodeMetadata,
    pub owner: &'a Owner,
    pub edits: NodeEdits,
    pub taints: TaintEdits,
    keys: BTreeSet<LabelKey>,
    /// What the record must say of taints afterwards, if it does not yet.
    tainted: Option<Tainted>,
}

/// A change to the labels and taints that a record says its Node has.
pub struct RecordEdit<'a> {
    registration: &'a Option<Registration>,
    labelled: BTreeSet<LabelKey>,
    tainted: Option<Tainted>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CordonAction {
    Cordon,
    Uncordon,
}

impl<'a> NodePlan<'a> {
    /// Returns `None` if no machine is admitted under the Node's name.
    pub fn new(policy: &Policy, node: &'a NodeMetadata, owner: &'a Owner) -> Option<Self> {
        let registration = owner.registration_for(node.name.as_str()).ok()?;
        let NodeEdits { mut labels, annotations, .. } =
            wanted(policy, &owner.instance, registration);
        for ours in &owner.record.labelled {
            labels.entry(ours.to_string()).or_insert(None);
        }
        let for_health = follow_health(node, &owner.record, &mut labels);
        let missing = |edits: Edits, from: &BTreeMap<String, String>| {
            edits.into_iter().filter(|(key, value)| from.get(key) != value.as_ref()).collect()
        };
        let wanted = policy.taints_for(registration);
        let given = given_taints(node, &owner.record, wanted);
        let lacking = |all: &[Taint], from: &[Taint]| {
            Vec::from_iter(all.iter().filter(|taint| !from.contains(taint)).cloned())
        };
        let taints = TaintEdits {
            add: [lacking(wanted, &given), for_health.add].concat(),
            remove: [lacking(&given, wanted), for_health.remove].concat(),
        };
        let tainted = Tainted { node_uid: node.uid.clone(), taints: wanted.to_vec() };
        let is_known =
            owner.record.tainted.as_ref().is_some_and(|known| {
                *known == tainted || known.taints.is_empty() && wanted.is_empty()
            });
        let edits = NodeEdits {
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
            owner,
            taints,
            tainted: (!is_known).then_some(tainted),
            keys: policy.labels_for(registration).into_keys().collect(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.edits == NodeEdits::default()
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

    pub fn record_before(&self) -> Option<RecordEdit<'a>> {
        let Record { registration, labelled, .. } = &self.owner.record;
        let is_needed = !self.keys.is_subset(labelled);
        is_needed.then(|| RecordEdit {
            registration,
            labelled: &self.keys | labelled,
            tainted: None,
        })
    }

    pub fn record_after(&self) -> Option<RecordEdit<'a>> {
        let Record { registration, labelled, .. } = &self.owner.record;
        let is_needed = !labelled.is_subset(&self.keys) || self.tainted.is_some();
        is_needed.then(|| RecordEdit {
            registration,
            labelled: self.keys.clone(),
            tainted: self.tainted.clone(),
        })
    }
}

impl RecordEdit<'_> {
    /// Returns `None` if the machine has joined again since the plan was made.
    pub fn applied_to(&self, record: Record) -> Option<Record> {
        (record.registration == *self.registration).then(|| Record {
            labelled: self.labelled.clone(),
            tainted: self.tainted.clone().or(record.tainted),
            ..record
        })
    }
}

impl ClusterRules {
    /// A Node is cordoned while its machine is revoked or removed.
    pub fn cordon_action(&self, node: &NodeMetadata, owner: &Owner) -> Option<CordonAction> {
        let is_out = |denial: &Denial| {
            (denial.is_from_admin_action() || *denial == Denial::Unlisted) && self.applies(denial)
        };
        match (owner.registration_for(node.name.as_str()), node.is_cordoned_by_us()) {
            (Ok(_), true) => Some(CordonAction::Uncordon),
            (Err(denial), false) if is_out(&denial) => Some(CordonAction::Cordon),
            _ => None,
        }
    }
}

/// Adds the labels of continuous attestation to `labels`, and returns the changes to its taint. The taint is
/// set in one write with a label that no kubelet can change, so that label tells whether it was applied.
fn follow_health(node: &NodeMetadata, record: &Record, labels: &mut Edits) -> TaintEdits {
    let [state_key, key] = [LabelRules::STATE, LabelRules::UNATTESTED]
        .map(|name| LabelKey::trusted(name).expect("this is a label's name"));
    let state = record.attestation_state();
    let (wanted, given) = (
        state.filter(|_| record.consequence() >= Consequence::Taint),
        node.labels.get(key.as_str()).map(String::as_str),
    );
    labels.extend([
        (state_key.to_string(), state.map(Into::into)),
        (key.to_string(), wanted.map(Into::into)),
    ]);
    let taint = |state: Option<&str>| {
        Vec::from_iter(state.and_then(|state| state.parse().ok()).map(|value| Taint {
            key: key.clone(),
            value,
            effect: Effect::NoSchedule,
        }))
    };
    if wanted == given {
        TaintEdits::default()
    } else {
        TaintEdits { add: taint(wanted), remove: taint(given) }
    }
}

/// Returns the group's taints that were already applied to this Node. The kubelet can edit the
/// Node's annotation, so the annotation never causes a taint to be removed.
fn given_taints(node: &NodeMetadata, record: &Record, wanted: &[Taint]) -> Vec<Taint> {
    match (&record.tainted, node.first_taints()) {
        (Some(known), _) if known.node_uid == node.uid => known.taints.clone(),
        (_, Some(first)) => first.into_iter().filter(|taint| wanted.contains(taint)).collect(),
        // An earlier release applied the taints, and somebody may have removed one since.
        (None, None) => wanted.to_vec(),
        (Some(_), None) => Vec::new(),
    }
}

fn wanted(policy: &Policy, instance: &Claim, registration: &Registration) -> NodeEdits {
    let labels = policy
        .labels_for(registration)
        .into_iter()
        .map(|(key, value)| (key.to_string(), Some(value.to_string())));
    let annotations = [
        ("instance", Some(instance.to_string())),
        ("agent-version", registration.profile.agent_version.as_ref().map(ToString::to_string)),
    ];
    let annotations =
        annotations.map(|(name, value)| (format!("{ANNOTATION_PREFIX}{name}"), value));
    NodeEdits { labels: labels.collect(), annotations: annotations.into(), taints: Vec::new() }
}
