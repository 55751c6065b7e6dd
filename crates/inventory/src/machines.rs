//! A validated inventory, with indexes for finding a machine in it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::net::IpAddr;
use std::net::SocketAddr;

use ipnet::IpNet;
use nodeproof_config::inventory::{GROUP, NAMES};
use nodeproof_config::resources::Verdicts;
use nodeproof_decision::{Instance, State};
use nodeproof_protocol::{Claim, Fingerprint, GroupName, NodeName, ProviderId};
use nodeproof_system::Error;

#[derive(Debug, Default, PartialEq)]
pub struct Machines {
    by_name: HashMap<NodeName, Machine>,
    /// These entries exist but cannot be used. Each maps to the reason.
    unusable: BTreeMap<NodeName, Error>,
    /// These rows have no address. They cannot join, but do not count as removed.
    unaddressed: HashSet<NodeName>,
    /// This maps short and full host names to entries. A host name that several machines share maps
    /// to `None`.
    aliases: HashMap<NodeName, Option<NodeName>>,
    by_address: HashMap<IpAddr, NodeName>,
    by_tpm: HashMap<Fingerprint, NodeName>,
    /// `check` prints these notes about input that was read in a way that may surprise the user.
    pub notes: Vec<String>,
    /// Says which InventoryMachine objects are in force.
    pub verdicts: Verdicts,
}

#[derive(Debug, PartialEq)]
pub(super) struct Machine {
    pub node_name: NodeName,
    pub short: NodeName,
    pub fqdn: Option<NodeName>,
    pub addresses: Vec<IpAddr>,
    pub subnet: Option<IpNet>,
    pub callback: Option<SocketAddr>,
    pub is_dual_stack: bool,
    pub extra_addresses: Vec<IpAddr>,
    pub group: GroupName,
    pub provider_id: Option<ProviderId>,
    pub endorsement_key: Option<Fingerprint>,
}

impl Machines {
    pub(super) fn insert(&mut self, name: NodeName, machine: Machine) {
        for alias in machine.names().into_iter().flatten().filter(|alias| **alias != name) {
            let owner = self.aliases.entry(alias.clone()).or_insert_with(|| Some(name.clone()));
            owner.take_if(|owner| *owner != name);
        }
        self.by_address.extend(machine.addresses.iter().map(|address| (*address, name.clone())));
        self.by_tpm.extend(machine.endorsement_key.map(|key| (key, name.clone())));
        self.by_name.insert(name, machine);
    }

    pub(super) fn insert_unusable(&mut self, name: NodeName, problem: Error) {
        self.unusable.insert(name, problem);
    }

    pub(super) fn insert_unaddressed(&mut self, name: NodeName) {
        self.unaddressed.insert(name);
    }

    pub fn problems(&self) -> impl ExactSizeIterator<Item = &Error> {
        self.unusable.values()
    }

    pub fn problem_of(&self, name: &NodeName) -> Option<&Error> {
        self.unusable.get(name)
    }

    pub fn at(&self, address: IpAddr) -> Option<&NodeName> {
        self.by_address.get(&address)
    }

    pub fn with_tpm(&self, key: Fingerprint) -> Option<&NodeName> {
        self.by_tpm.get(&key)
    }

    pub fn address_of(&self, name: &NodeName) -> Option<IpAddr> {
        self.by_name.get(name)?.addresses.first().copied()
    }

    /// Returns the entry's address, or else its subnet's.
    pub fn place_of(&self, name: &NodeName) -> Option<IpAddr> {
        self.address_of(name).or_else(|| Some(self.by_name.get(name)?.subnet?.addr()))
    }

    /// Returns the entry for the first of `addresses` whose entry has only an IP address as its
    /// name.
    pub fn find_unnamed(&self, addresses: &[IpAddr]) -> Option<NodeName> {
        let is_unnamed = |name: &&NodeName| name.as_str().parse::<IpAddr>().is_ok();
        addresses.iter().find_map(|address| self.at(*address).filter(is_unnamed)).cloned()
    }

    pub fn len(&self) -> usize {
        self.by_name.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn addresses(&self) -> impl Iterator<Item = (&NodeName, &[IpAddr])> {
        self.by_name.iter().map(|(name, machine)| (name, &machine.addresses[..]))
    }

    pub fn in_group(&self, group: &GroupName) -> impl Iterator<Item = &NodeName> {
        self.by_name
            .iter()
            .filter(move |(_, machine)| machine.group == *group)
            .map(|(name, _)| name)
    }

    pub fn group_of(&self, name: &NodeName) -> Option<&GroupName> {
        Some(&self.by_name.get(name)?.group)
    }

    pub fn has(&self, name: &NodeName) -> bool {
        self.by_name.contains_key(name)
            || self.unusable.contains_key(name)
            || self.unaddressed.contains(name)
    }

    /// Describes, for the audit log, how machines differ from `before`. At most 1,000 are included.
    pub fn changes_since(&self, before: &Self) -> BTreeMap<NodeName, String> {
        let removed =
            before.by_name.keys().filter(|name| !self.by_name.contains_key(name)).map(|name| {
                (name.clone(), if self.has(name) { "cannot be used" } else { "was removed" }.into())
            });
        let differing =
            self.by_name.iter().filter(|(name, machine)| before.by_name.get(name) != Some(machine));
        let others =
            differing.map(|(name, Machine { addresses, subnet, group, endorsement_key, .. })| {
                let addresses =
                    subnet.map_or_else(|| format!("{addresses:?}"), |subnet| subnet.to_string());
                let verb = if before.by_name.contains_key(name) { "changed" } else { "added" };
                let key =
                    endorsement_key.map_or(String::new(), |key| format!(", with the TPM {key}"));
                (name.clone(), format!("was {verb} (at {addresses}, in {group}{key})"))
            });
        removed.chain(others).take(1000).collect()
    }

    /// Returns the name of the entry for a machine that calls itself `claimed`.
    pub fn find(&self, claimed: &NodeName) -> Option<NodeName> {
        let by = |name: &NodeName| {
            self.has(name).then(|| name.clone()).or_else(|| self.aliases.get(name)?.clone())
        };
        // A full name also matches by its short name, but only if the entry has no domain.
        let has_no_domain =
            |name: &NodeName| self.by_name.get(name).is_none_or(|machine| machine.fqdn.is_none());
        by(claimed).or_else(|| by(&short_name(claimed)).filter(has_no_domain))
    }

    /// Describes the entry `name` as the machine that the ledger knows as `claim`.
    pub fn describe(&self, name: &NodeName, claim: &Claim) -> Option<Instance> {
        let machine = self.by_name.get(name)?;
        let names = NAMES
            .into_iter()
            .zip(machine.names())
            .filter_map(|(fact, name)| Some((fact, name?.to_string())));
        let others = [
            Some((GROUP, machine.group.to_string())),
            machine.endorsement_key.map(|key| (Instance::ENDORSEMENT_KEY, key.to_string())),
            (name.as_str() != claim.id()).then(|| (Instance::ENTRY, name.to_string())),
            machine.subnet.map(|subnet| (Instance::SUBNET, subnet.to_string())),
            machine.callback.map(|at| (Instance::CALLBACK, at.to_string())),
            machine.is_dual_stack.then(|| (Instance::DUAL_STACK, true.to_string())),
        ];
        let facts = names.chain(others.into_iter().flatten());
        Some(Instance {
            id: claim.clone(),
            state: State::Running,
            started: None,
            launched: None,
            primary_addresses: machine.addresses.clone(),
            other_addresses: machine.extra_addresses.clone(),
            dns_names: Vec::new(),
            provider_id: machine.provider_id.as_ref().map(ToString::to_string),
            facts: facts.map(|(fact, value)| (fact.into(), value)).collect(),
            unknown_facts: BTreeMap::new(),
        })
    }
}

impl fmt::Display for Machines {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut counts = BTreeMap::<_, usize>::new();
        self.by_name.values().for_each(|machine| *counts.entry(&machine.group).or_default() += 1);
        write!(f, "machines: {}", self.len())?;
        counts.iter().try_for_each(|(group, count)| write!(f, "; {count} in {group}"))
    }
}

impl Machine {
    /// Returns the machine's names in the order of [`NAMES`].
    pub(super) fn names(&self) -> [Option<&NodeName>; 3] {
        [Some(&self.node_name), Some(&self.short), self.fqdn.as_ref()]
    }
}

/// Returns the first label of a host name. An IP address is returned unchanged.
pub(super) fn short_name(name: &NodeName) -> NodeName {
    let first = name.as_str().split_once('.').filter(|_| name.as_str().parse::<IpAddr>().is_err());
    first.and_then(|(first, _)| first.parse().ok()).unwrap_or_else(|| name.clone())
}
