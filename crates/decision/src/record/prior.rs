//! The part of a machine's record that a policy's verdict depends on. The audit log stores it.

use jiff::Timestamp;
use nodeproof_protocol::{Fingerprint, GroupName, NodeName};
use serde::{Deserialize, Serialize};

use crate::{Outage, Record, Trust};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Prior {
    /// `name` and `group` are present if the machine is registered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<NodeName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<GroupName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tpm: Option<PriorTpm>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enrolled_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enrolled_key: Option<Fingerprint>,
    /// The verifier's outages are recorded for a first join.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub outages: Vec<Outage>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PriorTpm {
    pub endorsement_key: Fingerprint,
    pub trust: Trust,
}

impl Prior {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl From<&Record> for Prior {
    fn from(record: &Record) -> Self {
        let (name, group) = record
            .registration
            .as_ref()
            .map(|registration| (&registration.name, &registration.group))
            .unzip();
        Self {
            name: name.cloned(),
            group: group.cloned(),
            tpm: record
                .tpm()
                .map(|tpm| PriorTpm { endorsement_key: tpm.endorsement_key, trust: tpm.trust }),
            enrolled_at: record.enrolled_at,
            enrolled_key: record.enrolled_key,
            outages: Vec::new(),
        }
    }
}
