//! What a provider says about a machine. Nothing in here comes from the caller.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use jiff::Timestamp;
use nodeproof_protocol::{Claim, NodeName};
use serde::{Deserialize, Serialize};

/// The result of a look-up. Not knowing is its own case: a lagging cloud lists nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Presence {
    Found(Box<Instance>),
    Terminated,
    NotListed,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Instance {
    pub id: Claim,
    pub state: State,
    /// The latest start; for an inventory, when the machine was first listed at its address.
    pub started: Option<Timestamp>,
    /// The first start, where that is known and no pool keeps the machine stopped until it is needed.
    pub launched: Option<Timestamp>,
    /// At most one per family, the provider's first choice first. Never an address of a pod.
    pub primary_addresses: Vec<IpAddr>,
    /// Certified, but never called back.
    pub other_addresses: Vec<IpAddr>,
    pub dns_names: Vec<String>,
    pub provider_id: Option<String>,
    /// What groups match on and take names from. One that the machine lacks is absent.
    pub facts: BTreeMap<String, String>,
    /// Facts that the provider failed to find out, each with the cause. These are not absent.
    pub unknown_facts: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum State {
    Running,
    /// In the provider's own word.
    Other(String),
}

/// What a provider found the evidence to say.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attestation {
    pub instance: Claim,
    pub voucher: Voucher,
}

/// Whose word the evidence is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Voucher {
    /// The provider has no evidence, so the callback is the whole proof.
    Nobody,
    /// Credentials that the cloud gives to that instance alone.
    Instance,
    /// A document that the cloud signs for that instance alone.
    Document,
    /// A key on the machine, whose public half its provider has. Only kOps's nodeup uses one.
    MachineKey,
    /// A session of this role, named after the instance by whoever assumed the role.
    Role(String),
}

impl Instance {
    /// The fact that holds the name of the instance's role.
    pub const ROLE: &str = "role";
    /// The hash of the key that the operator has listed for its TPM.
    pub const ENDORSEMENT_KEY: &str = "endorsement_key";
    /// The name of a machine's inventory entry, if that is no longer the one in its ID.
    pub const ENTRY: &str = "entry";
    /// Present if the inventory says that the kubelet uses an address of each family.
    pub const DUAL_STACK: &str = "dual_stack";
    /// Facts that become trusted labels.
    pub const ZONE: &str = "zone";
    pub const TYPE: &str = "instance_type";

    pub fn listed_as(&self) -> Option<NodeName> {
        self.fact(Self::ENTRY)?.parse().ok()
    }

    pub fn fact(&self, name: &str) -> Option<&str> {
        self.facts.get(name).map(String::as_str)
    }
}

impl fmt::Display for Voucher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nobody => f.write_str("none"),
            Self::Instance => f.write_str("instance credentials"),
            Self::Document => f.write_str("signed document"),
            Self::MachineKey => f.write_str("machine key"),
            Self::Role(role) => write!(f, "credentials of role {role:?}"),
        }
    }
}
