//! Which labels and taints a Node gets.

use nodeproof_protocol::{GroupName, LabelKey, LabelValue, Labels};
use regex_lite::Regex;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{EvidenceKind, Instance, Policy, Registration, Taint, Trust};

/// With one of these labels, a node would attract the control plane's pods and their secrets.
const CONTROL_PLANE_ROLES: [&str; 2] =
    ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];

/// Holds one group's rules for labels and taints.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct LabelRules {
    /// The operator sets these labels. They are all in the trusted domain.
    pub set: Labels,
    /// A node may ask for a label if one of these patterns matches the whole `KEY=VALUE`.
    #[serde(serialize_with = "as_texts", deserialize_with = "from_texts")]
    pub allowed: Vec<Regex>,
    pub taints: Vec<Taint>,
    /// A Node gets these taints only when the kubelet creates it. Something other than nodeproof
    /// removes them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub startup_taints: Vec<Taint>,
    /// This leaves out the zone label, which would make cluster-autoscaler treat similar groups as
    /// different.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hides_zone: bool,
}

impl Policy {
    /// Returns the labels under the current config, so that a config change does not wait for each
    /// node's renewal.
    pub fn labels_for(&self, registration: &Registration) -> Labels {
        let unknown = LabelRules::default();
        self.group(&registration.group)
            .map_or(&unknown, |group| &group.labels)
            .labels_for(registration)
    }

    /// Returns all the taints that a Node gets when the kubelet creates it.
    pub fn first_taints_for(&self, registration: &Registration) -> Vec<Taint> {
        let startup =
            self.group(&registration.group).map_or(&[][..], |group| &group.labels.startup_taints);
        [self.taints_for(registration), startup].concat()
    }

    pub fn taints_for(&self, registration: &Registration) -> &[Taint] {
        self.group(&registration.group).map_or(&[], |group| &group.labels.taints)
    }
}

impl LabelRules {
    /// nodeproof itself fills in these names in the trusted domain.
    pub const VERIFIED: [&str; 4] = ["group", "zone", "instance-type", "attestation"];
    /// This label has the state of continuous attestation.
    pub const STATE: &str = "attestation-state";
    /// A Node has a label of this name for as long as it has the taint of this name.
    pub const UNATTESTED: &str = "unattested";

    pub fn pattern(text: &str) -> Result<Regex, regex_lite::Error> {
        // The pattern is first compiled without anchors: `a)|(b` is valid only inside them, and
        // would defeat them.
        Regex::new(text).and_then(|_| Regex::new(&format!("^(?:{text})$")))
    }

    pub fn allows(&self, key: &LabelKey, value: &LabelValue) -> bool {
        let label = format!("{key}={value}");
        !key.is_trusted()
            && !CONTROL_PLANE_ROLES.contains(&key.as_str())
            && self.allowed.iter().any(|pattern| pattern.is_match(&label))
    }

    pub(crate) fn labels_for(&self, Registration { profile, .. }: &Registration) -> Labels {
        let asked = profile.asked_labels.iter().filter(|(key, value)| self.allows(key, value));
        let all = asked.chain(&self.set).chain(&profile.verified_labels);
        let hidden = LabelKey::trusted("zone").ok().filter(|_| self.hides_zone);
        let shown = all.filter(|(key, _)| Some(*key) != hidden.as_ref());
        shown.map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

impl EvidenceKind {
    /// Returns the value of the attestation label.
    pub fn attestation(&self, tpm: Option<Trust>, waives_callback: bool) -> &'static str {
        match (tpm, self) {
            (Some(Trust::Listed), _) if waives_callback => "tpm-listed-no-callback",
            (Some(Trust::Cloud), _) if waives_callback => "tpm-cloud-no-callback",
            (Some(Trust::Listed), _) => "tpm-listed",
            (Some(Trust::Cloud), _) => "tpm-cloud",
            (Some(Trust::Manufacturer), _) => "tpm-manufacturer",
            (Some(Trust::FirstUse), _) => "tpm-first-use",
            (None, Self::Nobody) => "callback",
            (None, Self::Role(_)) => "cloud-role",
            (None, Self::Instance | Self::Document | Self::MachineKey) => "cloud",
        }
    }
}

impl LabelRules {
    /// A fact that is missing, or that Kubernetes would not take as a value, gives no label.
    pub fn verified(instance: &Instance, group: &GroupName, attestation: &str) -> Labels {
        let values = [
            Some(group.as_str()),
            instance.fact(Instance::ZONE),
            instance.fact(Instance::TYPE),
            Some(attestation),
        ];
        let label = |(name, value): (_, Option<&str>)| {
            Some((LabelKey::trusted(name).ok()?, value?.parse().ok()?))
        };
        Self::VERIFIED.into_iter().zip(values).filter_map(label).collect()
    }
}

fn as_texts<S: Serializer>(patterns: &[Regex], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(patterns.iter().map(Regex::as_str))
}

fn from_texts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Regex>, D::Error> {
    let texts = Vec::<String>::deserialize(deserializer)?;
    texts.iter().map(|text| Regex::new(text).map_err(D::Error::custom)).collect()
}
