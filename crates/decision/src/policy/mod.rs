//! The operator's rules. A machine that matches no group is refused.
//!
//! The audit log stores the serialized form, so that decisions can be replayed. Add optional fields
//! only.

pub(crate) mod exemptions;
pub(crate) mod labels;
pub(crate) mod placement;
pub(crate) mod tpm;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use nodeproof_protocol::{Claim, ClusterName, DnsName, GroupName};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use self::tpm::ContinuousRules;
use crate::record::Record;
use crate::{EvidenceKind, Exemptions, Instance, LabelRules, Loopback, Refusal, TpmRules};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Policy {
    pub cluster: ClusterName,
    pub callback_port: u16,
    pub loopback: Loopback,
    /// Nodes reach the API server under this name. No node ever gets a certificate for it.
    pub api_name: Option<DnsName>,
    /// The order matters: a new machine goes into the first group that matches.
    pub groups: Vec<Group>,
    #[serde(rename = "rollout")]
    pub exemptions: Exemptions,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Group {
    pub name: GroupName,
    /// This is the provider, account and region, as [`Claim::scope`] writes them.
    pub scope: String,
    /// A machine must meet all of these conditions.
    pub conditions: Vec<Condition>,
    /// The group accepts these kinds of evidence.
    #[serde(rename = "vouchers")]
    pub evidence_kinds: Vec<EvidenceKind>,
    pub membership: Membership,
    /// The node's name is taken from this fact.
    pub name_from: String,
    /// These are the node's address families. The callback goes to the first. If there are none,
    /// the provider's first choice is used.
    pub families: Vec<Family>,
    pub labels: LabelRules,
    #[serde(serialize_with = "unshared", deserialize_with = "shared")]
    pub tpm: Arc<TpmRules>,
    /// In an inventory group, a machine's first join must come within this time of its being added
    /// to the inventory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listing_window: Option<Duration>,
    /// This is true if a cloud controller manager initializes the group's Nodes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_controller_manager: bool,
    /// A group from a NodeGroup object has a priority, since objects have no order. A machine that
    /// matches two groups of the same priority is refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    /// A group that is being deleted keeps its machines, and takes no new one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_closed: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Condition {
    pub fact: String,
    pub any_of: Vec<String>,
}

/// Says who decides that a machine belongs to a group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Membership {
    /// The operator puts each machine in the inventory, so a machine can be moved between groups.
    Listed,
    /// The cloud's facts decide. A node may be able to change some of them, so it keeps the group
    /// of its first join, which must come within `join_window` of its start.
    Matched { join_window: Duration },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl Policy {
    pub fn check_cluster(&self, asked: &ClusterName) -> Result<(), Refusal> {
        if *asked == self.cluster {
            return Ok(());
        }
        Err(Refusal::WrongCluster { asked: asked.clone() })
    }

    /// Refuses a claim that no group could match, before it costs a call to the cloud.
    pub fn check_scope(&self, claim: &Claim) -> Result<(), Refusal> {
        let scope = claim.scope();
        if self.groups.iter().any(|group| group.scope == scope) {
            return Ok(());
        }
        Err(Refusal::UnknownScope { scope })
    }

    pub fn group(&self, name: &GroupName) -> Option<&Group> {
        self.groups.iter().find(|group| group.name == *name)
    }

    pub fn continuous_rules(&self, record: &Record) -> Option<&ContinuousRules> {
        self.group(&record.registration.as_ref()?.group)?.tpm.continuous.as_ref()
    }

    pub(crate) fn group_for(
        &self,
        instance: &Instance,
        registered_group: Option<&GroupName>,
    ) -> Result<&Group, Refusal> {
        let scope = instance.id.scope();
        let in_scope = || self.groups.iter().filter(|group| group.scope == scope);

        // A machine is not held to a registered group that is no longer in the config, so that
        // renaming a group causes no outage.
        let binding = in_scope().find(|group| {
            Some(&group.name) == registered_group && group.membership != Membership::Listed
        });
        if let Some(group) = binding {
            return match group.mismatch(instance)? {
                None => Ok(group),
                Some(why) => Err(Refusal::LeftGroup { why }),
            };
        }

        let is_open = |group: &&Group| !group.is_closed || Some(&group.name) == registered_group;
        let closed = in_scope().filter(|group| !is_open(group));
        let mut reasons =
            Vec::from_iter(closed.map(|group| format!("group {} is being deleted", group.name)));
        let mut candidates = in_scope().filter(is_open);
        while let Some(group) = candidates.next() {
            match group.mismatch(instance)? {
                None => return group.check_alone(candidates, instance).map(|()| group),
                Some(why) => reasons.push(why),
            }
        }
        Err(Refusal::NoGroup { reasons })
    }

    /// The cluster CA also signs the API server's certificate, so a kubelet with a serving
    /// certificate for one of these names could pose as the API server.
    pub fn is_api_name(&self, name: &DnsName) -> bool {
        let text = name.as_str();
        Some(name) == self.api_name.as_ref()
            || matches!(text, "kubernetes" | "kubernetes.default" | "kubernetes.default.svc")
            || text.starts_with("kubernetes.default.svc.")
    }
}

impl Group {
    /// Returns how long a machine has for its first join. A machine whose endorsement key is in the
    /// inventory needs no limit, because nothing else at its address could impersonate it.
    pub(crate) fn join_window(&self, instance: &Instance) -> Option<Duration> {
        match self.membership {
            Membership::Matched { join_window } => Some(join_window),

            Membership::Listed if instance.fact(Instance::ENDORSEMENT_KEY).is_some() => None,
            Membership::Listed => self.listing_window.filter(|_| instance.started.is_some()),
        }
    }

    fn check_alone<'a>(
        &self,
        others: impl Iterator<Item = &'a Self>,
        instance: &Instance,
    ) -> Result<(), Refusal> {
        for other in
            others.filter(|other| self.priority.is_some() && other.priority == self.priority)
        {
            if other.mismatch(instance)?.is_none() {
                return Err(Refusal::TwoGroups(self.name.clone(), other.name.clone()));
            }
        }
        Ok(())
    }

    /// Describes the first condition that fails. Returns an error if the result depends on a fact
    /// that is not known, because going on to the next group could register the machine in the
    /// wrong one.
    fn mismatch(&self, instance: &Instance) -> Result<Option<String>, Refusal> {
        let mut undecided = None;
        for Condition { fact, any_of } in &self.conditions {
            let found = instance.fact(fact);
            if let Some(cause) = instance.unknown_facts.get(fact) {
                undecided =
                    Some(Refusal::CloudUnavailable(format!("{fact} is not known: {cause}")));
            } else if !any_of.iter().any(|wanted| Some(wanted.as_str()) == found) {
                let (group, found) =
                    (&self.name, found.map_or("none".into(), |v| format!("{v:?}")));
                return Ok(Some(format!(
                    "group {group} wants {fact} in {any_of:?}, found {found}"
                )));
            }
        }
        undecided.map_or(Ok(None), Err)
    }

    pub(crate) fn accepts(&self, evidence_kind: &EvidenceKind, instance: &Instance) -> bool {
        let has_role = |role: &str| instance.fact(Instance::ROLE) == Some(role);
        self.evidence_kinds.contains(evidence_kind)
            && match evidence_kind {
                EvidenceKind::Role(role) => has_role(role),
                EvidenceKind::Nobody
                | EvidenceKind::Instance
                | EvidenceKind::Document
                | EvidenceKind::MachineKey => true,
            }
    }
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }

    /// Returns whether a node can have these families: either one of them, or both in any order.
    pub fn are_valid_for_node(families: &[Self]) -> bool {
        matches!(families, [_] | [Self::Ipv4, Self::Ipv6] | [Self::Ipv6, Self::Ipv4])
    }
}

fn unshared<S: Serializer>(rules: &TpmRules, serializer: S) -> Result<S::Ok, S::Error> {
    rules.serialize(serializer)
}

fn shared<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<TpmRules>, D::Error> {
    TpmRules::deserialize(deserializer).map(Arc::new)
}
