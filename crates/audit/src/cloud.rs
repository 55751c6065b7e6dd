//! [`Cloud`] is what the provider reported about a machine. Its serialized form is a stored format.
//!
//! People put secrets in tags and metadata. So if no group has a condition on a tag, only a hash of
//! its value is stored. That is enough to replay the join against a later policy.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use nodeproof_decision::{Condition, EvidenceKind, Instance, LookupResult, Policy, State};
use nodeproof_protocol::{Claim, Fingerprint};
use serde::{Deserialize, Serialize};

/// AWS allows 50 tags, but some clouds allow hundreds. Without a limit, any caller could make the
/// verifier write them all to the log repeatedly.
const MAX_HASHED: usize = 64;
const RUNNING: &str = "running";
const NOT_FOUND_STATE: &str = "not_listed";
const GONE: &str = "gone";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cloud {
    /// The state is `running`, `not_listed`, `gone`, or the provider's own name for another state.
    pub state: String,
    /// This is the kind of evidence that the caller presented.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "voucher")]
    pub evidence_kind: Option<EvidenceKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launched: Option<Timestamp>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpAddr>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_addresses: Vec<IpAddr>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dns_names: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub facts: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub hashed: BTreeMap<String, String>,
    /// This is true if `hashed` omits tags because there were more than `MAX_HASHED`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_cut: bool,
    /// The provider failed to look up these facts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unknown: Vec<String>,
}

impl Cloud {
    pub fn new(lookup: &LookupResult, evidence_kind: &EvidenceKind, policy: &Policy) -> Self {
        let bare = |state: &str| Self {
            state: state.into(),
            evidence_kind: Some(evidence_kind.clone()),
            ..Self::default()
        };
        let instance = match lookup {
            LookupResult::Found(instance) => instance,
            LookupResult::Terminated => return bare(GONE),
            LookupResult::NotListed => return bare(NOT_FOUND_STATE),
        };
        let scope = instance.id.scope();
        let (shown, hidden): (Vec<_>, Vec<_>) = instance
            .facts
            .iter()
            .partition(|(fact, _)| !is_a_tag(fact) || asks(policy, &scope, fact));
        Self {
            started: instance.started,
            launched: instance.launched,
            addresses: instance.primary_addresses.clone(),
            other_addresses: instance.other_addresses.clone(),
            dns_names: instance.dns_names.clone(),
            provider_id: instance.provider_id.clone(),
            facts: shown.into_iter().map(|(fact, value)| (fact.clone(), value.clone())).collect(),
            hashed: hidden
                .iter()
                .take(MAX_HASHED)
                .map(|(fact, value)| ((*fact).clone(), hash(value)))
                .collect(),
            is_cut: hidden.len() > MAX_HASHED,
            unknown: instance.unknown_facts.keys().cloned().collect(),
            ..bare(match &instance.state {
                State::Running => RUNNING,
                State::Other(word) => word,
            })
        }
    }

    pub fn is_known_to_provider(&self) -> bool {
        self.state != NOT_FOUND_STATE
    }

    /// Rebuilds the provider's answer, with the facts that the policy `wanted` has conditions on.
    /// `then` is the policy at the time of the join. It matters because some facts cost an extra
    /// API call, and were looked up only if that policy used them.
    pub fn lookup(&self, id: &Claim, wanted: &Policy, then: Option<&Policy>) -> LookupResult {
        let state = match self.state.as_str() {
            NOT_FOUND_STATE => return LookupResult::NotListed,
            GONE => return LookupResult::Terminated,
            RUNNING => State::Running,
            word => State::Other(word.into()),
        };
        let (scope, mut facts, mut unknown) =
            (id.scope(), self.facts.clone(), self.unknown.clone());
        for Condition { fact, any_of } in conditions(wanted, &scope) {
            let may_be_unrecorded = match is_a_tag(fact) {
                true => self.is_cut,
                false => then.is_none_or(|then| !asks(then, &scope, fact)),
            };
            if let Some(stored) = self.hashed.get(fact) {
                let other = || format!("a value with the hash {stored}");
                let value = facts.entry(fact.clone()).or_insert_with(other);
                any_of
                    .iter()
                    .filter(|one| hash(one) == *stored)
                    .for_each(|one| value.clone_from(one));
            } else if may_be_unrecorded && !facts.contains_key(fact) {
                unknown.push(fact.clone());
            }
        }
        LookupResult::Found(Box::new(Instance {
            id: id.clone(),
            state,
            started: self.started,
            launched: self.launched,
            primary_addresses: self.addresses.clone(),
            other_addresses: self.other_addresses.clone(),
            dns_names: self.dns_names.clone(),
            provider_id: self.provider_id.clone(),
            facts,
            unknown_facts: unknown
                .into_iter()
                .map(|fact| (fact, "the record lacks it".into()))
                .collect(),
        }))
    }
}

/// Returns whether the fact is a tag, a label or a metadata entry. These have the form `KIND:KEY`.
fn is_a_tag(fact: &str) -> bool {
    fact.contains(':')
}

fn conditions<'a>(policy: &'a Policy, scope: &'a str) -> impl Iterator<Item = &'a Condition> {
    policy
        .groups
        .iter()
        .filter(move |group| group.scope == scope)
        .flat_map(|group| &group.conditions)
}

fn asks(policy: &Policy, scope: &str, fact: &str) -> bool {
    conditions(policy, scope).any(|condition| condition.fact == fact)
}

fn hash(value: &str) -> String {
    hex::encode(&Fingerprint::of(value.as_bytes()).as_bytes()[..8])
}
