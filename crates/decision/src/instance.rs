//! What a provider says about a machine. Nothing in here comes from the caller.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use nodeproof_protocol::{Claim, NodeName};
use serde::{Deserialize, Serialize};

/// A lookup has one of these results. "Not found" is distinct from "terminated", because a cloud
/// whose API lags also finds nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LookupResult {
    Found(Box<Instance>),
    Terminated,
    NotListed,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Instance {
    pub id: Claim,
    pub state: State,
    /// This is the machine's latest start. For an inventory, it is when the machine first appeared
    /// there with this address.
    pub started: Option<Timestamp>,
    /// This is the machine's first start. It is absent if unknown, or if a warm pool keeps the
    /// machine stopped until it is needed.
    pub launched: Option<Timestamp>,
    /// There is at most one address per family, with the provider's first choice first. A pod's
    /// address is never among them.
    pub primary_addresses: Vec<IpAddr>,
    /// These addresses go into certificates, but never get a callback.
    pub other_addresses: Vec<IpAddr>,
    pub dns_names: Vec<String>,
    pub provider_id: Option<String>,
    /// Groups match on these facts and take node names from them. A fact that the machine lacks is
    /// absent.
    pub facts: BTreeMap<String, String>,
    /// The provider failed to find out these facts, each for the cause given. They do not count as
    /// absent.
    pub unknown_facts: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum State {
    Running,
    /// Any other state is kept under the provider's own name for it.
    Other(String),
}

/// A provider's finding that some evidence is that of one instance.
///
/// Verifying evidence takes I/O and a cloud's own formats, so `nodeproof-providers` does it.
/// `clippy.toml` forbids [`Attestation::verified`] in every other crate.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attestation {
    instance: Claim,
    evidence_kind: EvidenceKind,
}

impl LookupResult {
    /// Gives `address` to a machine that has a subnet in place of an address, if it is in that subnet. This is the
    /// only thing in an [`Instance`] that a caller chooses, and the callback then verifies it.
    #[must_use]
    pub fn leasing(mut self, address: IpAddr) -> Self {
        if let Self::Found(instance) = &mut self
            && instance.subnet().is_some_and(|subnet| subnet.contains(&address))
        {
            instance.primary_addresses = vec![address];
        }
        self
    }
}

impl Attestation {
    pub fn verified(instance: Claim, evidence_kind: EvidenceKind) -> Self {
        Self { instance, evidence_kind }
    }

    /// Stands for a provider that has no evidence. Only a group that expects none accepts it.
    pub fn without_evidence(instance: Claim) -> Self {
        Self { instance, evidence_kind: EvidenceKind::Nobody }
    }

    pub fn instance(&self) -> &Claim {
        &self.instance
    }

    pub fn evidence_kind(&self) -> &EvidenceKind {
        &self.evidence_kind
    }
}

/// Names the kind of evidence that a machine presented.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EvidenceKind {
    /// The provider has no evidence, so the callback is the whole proof.
    Nobody,
    /// The evidence is credentials that the cloud gives to that instance alone.
    Instance,
    /// The evidence is a document that the cloud signs for that instance alone.
    Document,
    /// The evidence is signed by a key on the machine, whose public half the provider has. Only
    /// kOps's nodeup uses this.
    MachineKey,
    /// The evidence is a session of this role. Whoever assumed the role named the session after the
    /// instance.
    Role(String),
}

impl Instance {
    /// This fact holds the name of the instance's role.
    pub const ROLE: &str = "role";
    /// This fact holds the name that the machine has in its cloud or its inventory.
    pub const NAME: &str = "name";
    /// This fact holds the hash of the TPM endorsement key that the operator put in the inventory.
    pub const ENDORSEMENT_KEY: &str = "endorsement_key";
    /// This fact holds the name of the machine's inventory entry, if that is no longer the name in
    /// its ID.
    pub const ENTRY: &str = "entry";
    /// This fact is present if the inventory says that the kubelet uses an address of each family.
    pub const DUAL_STACK: &str = "dual_stack";
    /// This fact and `TYPE` become trusted labels.
    pub const ZONE: &str = "zone";
    pub const TYPE: &str = "instance_type";

    /// This fact takes the place of an address, for a machine that gets its address by DHCP.
    pub const SUBNET: &str = "subnet";
    /// This fact says where to call back a machine whose callback port is forwarded. Port 0 is the usual one.
    pub const CALLBACK: &str = "callback_address";

    pub fn subnet(&self) -> Option<IpNet> {
        self.fact(Self::SUBNET)?.parse().ok()
    }

    pub fn listed_as(&self) -> Option<NodeName> {
        self.fact(Self::ENTRY)?.parse().ok()
    }

    pub fn fact(&self, name: &str) -> Option<&str> {
        self.facts.get(name).map(String::as_str)
    }
}

impl fmt::Display for EvidenceKind {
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
