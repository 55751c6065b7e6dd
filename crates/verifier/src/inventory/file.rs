//! `inventory.yaml`: the machines that no cloud knows. It is valid as a whole, or not used.

use std::collections::HashMap;
use std::net::IpAddr;

use nodeproof_decision::{Family, Instance, Policy, State, check_dialable};
use nodeproof_protocol::{Claim, Fingerprint, GroupName, NodeName, ProviderId, parse_ip};
use serde::Deserialize;

use super::{GROUP, NAME, SCOPE};
use crate::Error;
use crate::yaml::{Source, Spanned, Texts, line_of, or_empty, present};

pub type Machines = HashMap<Claim, Instance>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    /// Required, so that a file that an editor has just emptied is broken, not a list of nobody.
    #[serde(deserialize_with = "or_empty")]
    nodes: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Spanned<NodeName>,
    address: Spanned<Texts>,
    group: Option<Spanned<GroupName>>,
    provider_id: Option<ProviderId>,
    extra_addresses: Option<Spanned<Texts>>,
    #[serde(default, deserialize_with = "present")]
    endorsement_key: Option<Fingerprint>,
}

pub fn parse(source: &Source, policy: &Policy) -> Result<Machines, Error> {
    let File { nodes } = source.parse()?;
    let mut reader = Reader { source, policy, names: HashMap::new(), addresses: HashMap::new() };
    let machines = nodes.iter().map(|entry| reader.machine(entry));
    machines.map(|machine| machine.map(|machine| (machine.id.clone(), machine))).collect()
}

struct Reader<'a> {
    source: &'a Source,
    policy: &'a Policy,
    /// Each with the line that has it.
    names: HashMap<NodeName, u64>,
    addresses: HashMap<IpAddr, u64>,
}

impl Reader<'_> {
    fn machine(&mut self, entry: &Entry) -> Result<Instance, Error> {
        let name = &entry.name.value;
        if let Some(first) = self.names.insert(name.clone(), line_of(&entry.name)) {
            let problem = format!("the name {name} is also on line {first}. Rename one");
            return Err(self.source.error(&entry.name, problem));
        }
        let primary_addresses = self.addresses(&entry.address)?;
        let families: Vec<_> = primary_addresses.iter().copied().map(Family::of).collect();
        if !Family::fit_one_node(&families) {
            let problem = "`address` takes one address, or one of each family. Others go in \
                           extra_addresses";
            return Err(self.source.error(&entry.address, problem));
        }
        let extra = entry.extra_addresses.as_ref().map(|texts| self.addresses(texts));
        let key =
            entry.endorsement_key.map(|key| (Instance::ENDORSEMENT_KEY.into(), key.to_string()));
        Ok(Instance {
            id: Claim::Inventory { name: name.clone() },
            state: State::Running,
            started: None,
            primary_addresses,
            other_addresses: extra.transpose()?.unwrap_or_default(),
            dns_names: Vec::new(),
            provider_id: entry.provider_id.as_ref().map(ToString::to_string),
            facts: [(NAME.into(), name.to_string()), (GROUP.into(), self.group(entry)?)]
                .into_iter()
                .chain(key)
                .collect(),
            unknown_facts: Default::default(),
        })
    }

    fn addresses(&mut self, texts: &Spanned<Texts>) -> Result<Vec<IpAddr>, Error> {
        let addresses = self.source.each(texts, parse_ip)?;
        for &address in &addresses {
            let error = |problem| self.source.error(texts, format!("{address} is {problem}"));
            check_dialable(address, self.policy.loopback).map_err(|kind| error(kind.to_owned()))?;
            if let Some(first) = self.addresses.insert(address, line_of(texts)) {
                return Err(error(format!(
                    "also on line {first}, so one machine could join as both. Correct one"
                )));
            }
        }
        Ok(addresses)
    }

    fn group(&self, entry: &Entry) -> Result<String, Error> {
        let groups = self.policy.groups.iter().filter(|group| group.scope == SCOPE);
        let known: Vec<_> = groups.map(|group| group.name.as_str()).collect();
        match &entry.group {
            None => Ok(known.first().copied().unwrap_or_default().to_owned()),
            Some(group) if known.contains(&group.value.as_str()) => Ok(group.value.to_string()),
            Some(group) => {
                let (name, known) = (&group.value, known.join(", "));
                let problem = format!(
                    "the config has no inventory group {name}. Use one of {known}; or add it \
                     there, and restart the verifier"
                );
                Err(self.source.error(group, problem))
            }
        }
    }
}
