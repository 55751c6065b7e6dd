//! Validates each machine in the same way for every file format.
//!
//! A mistake in a file, such as a duplicate address, makes the whole inventory invalid. An entry
//! that is well formed but unusable only stops that one machine from joining.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt::Display;
use std::hash::Hash;
use std::net::IpAddr;
use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::Arc;

use ipnet::IpNet;
use nodeproof_config::Config;
use nodeproof_config::inventory::{NAMES, SCOPE};
use nodeproof_config::resources::Resource;
use nodeproof_config::yaml::Source;
use nodeproof_decision::{Family, Loopback, check_dialable};
use nodeproof_protocol::{GroupName, NodeName, parse_endpoint, parse_ip};
use nodeproof_system::Error;

use crate::machines::{Machine, Machines, short_name};
use crate::row::{Cell, Line, Row, short, some};

/// This is forty times the number of nodes that Kubernetes supports.
pub const MAX_MACHINES: usize = 200_000;
pub const TOO_MANY: &str = "with this, the inventory is over the limit of 200,000 machines";

/// The settings from the config that apply to the inventory.
#[derive(Clone)]
pub struct Rules {
    /// The groups are in the same order as in the config.
    pub(super) groups: Vec<GroupRules>,
    pub(super) by_name: HashMap<String, usize>,
    pub(super) default: Option<usize>,
    loopback: Loopback,
    /// The InventoryMachine objects, which come after the files.
    pub(super) objects: Vec<Arc<Resource>>,
}

#[derive(Clone)]
pub(super) struct GroupRules {
    pub name: GroupName,
    /// The group's node names are taken from this fact.
    pub name_from: String,
    families: Vec<Family>,
    /// A NodeGroup has no place in an order, so it is never the first group.
    is_object: bool,
}

pub struct Builder<'a> {
    pub rules: &'a Rules,
    machines: Machines,
    /// These four maps give the line on which each value was first seen, to report duplicates.
    names: HashMap<NodeName, Line>,
    nodes: HashMap<NodeName, Line>,
    addresses: HashMap<IpAddr, Line>,
    provider_ids: HashMap<String, Line>,
}

impl Rules {
    pub fn new(Config { policy, default_group, machines, .. }: &Config) -> Self {
        let own =
            policy.groups.iter().filter(|group| group.scope == SCOPE).map(|group| GroupRules {
                name: group.name.clone(),
                name_from: group.name_from.clone(),
                families: group.families.clone(),
                is_object: group.priority.is_some(),
            });
        let groups = Vec::from_iter(own);
        let by_name =
            HashMap::from_iter(groups.iter().map(|group| group.name.to_string()).zip(0..));
        let default = default_group.as_ref().and_then(|name| by_name.get(name.as_str()).copied());
        Self { groups, by_name, default, loopback: policy.loopback, objects: machines.clone() }
    }
}

impl<'a> Builder<'a> {
    pub fn new(rules: &'a Rules) -> Self {
        Self {
            rules,
            machines: Machines::default(),
            names: HashMap::new(),
            nodes: HashMap::new(),
            addresses: HashMap::new(),
            provider_ids: HashMap::new(),
        }
    }

    pub fn add(&mut self, row: &Row) -> Result<(), Error> {
        let (name, line) = (self.take_name(&row.name)?, &row.name.line);
        let addresses = self.take_addresses(&row.addresses)?;
        let (subnet, callback) = self.indirect(row)?;
        let families = Vec::from_iter(
            addresses.iter().copied().chain(subnet.map(|subnet| subnet.addr())).map(Family::of),
        );
        if !Family::are_valid_for_node(&families) {
            let problem = format!(
                "{name} needs one address, or one of each family. Others go in extra_addresses"
            );
            return Err(row.addresses.first().map_or(line, |cell| &cell.line).error(problem));
        }
        let provider_id = optional(&row.provider_id)?;
        if let Some(first) = row
            .provider_id
            .as_ref()
            .and_then(|id| take(&mut self.provider_ids, id.text.clone(), line))
        {
            let first = first.seen_from(line);
            return Err(line.error(format!(
                "{name} has the provider_id of the machine on {first}. Give each its own"
            )));
        }
        let (host, group) =
            (optional(&row.hostname)?.unwrap_or_else(|| name.clone()), self.group(row)?);
        let machine = Machine {
            node_name: optional(&row.node_name)?.unwrap_or_else(|| name.clone()),
            short: short_name(&host),
            fqdn: [&host, &name].into_iter().find(|name| short_name(name) != **name).cloned(),
            addresses,
            subnet,
            callback,
            is_dual_stack: row.is_dual_stack,
            extra_addresses: self.take_addresses(&row.extra_addresses)?,
            group: group.name.clone(),
            provider_id,
            endorsement_key: optional(&row.endorsement_key)?,
        };
        self.take_node_name(&name, &machine, group, line)?;
        match group.families.iter().find(|family| !families.contains(family)) {
            None => self.machines.insert(name, machine),
            Some(family) => {
                let problem = format!(
                    "{name} has no {family:?} address, which group {} needs. Give it one",
                    group.name
                );
                self.machines.insert_unusable(name, line.error(problem));
            }
        }
        Ok(())
    }

    /// Adds a machine that cannot join, so that it is not treated as removed from the inventory.
    pub fn add_unusable(&mut self, name: &Cell, problem: Error) -> Result<(), Error> {
        let name = self.take_name(name)?;
        self.machines.insert_unusable(name, problem);
        Ok(())
    }

    /// Adds a machine that has no address. Exports routinely include such devices, so this is not
    /// an error.
    pub fn add_unaddressed(&mut self, name: &Cell) -> Result<(), Error> {
        self.machines.insert_unaddressed(parse(name)?);
        Ok(())
    }

    pub fn note(&mut self, note: String) {
        self.machines.notes.push(note);
    }

    /// Frees the names and addresses that `source` took before one of its values was refused.
    pub fn take_back(&mut self, source: &Source) {
        self.names.retain(|_, line| !line.is_in(source));
        self.nodes.retain(|_, line| !line.is_in(source));
        self.addresses.retain(|_, line| !line.is_in(source));
        self.provider_ids.retain(|_, line| !line.is_in(source));
    }

    pub fn finish(self) -> Machines {
        self.machines
    }

    /// Returns the row's subnet and callback address. With either, others can answer at the same address, so
    /// the machine needs a TPM.
    fn indirect(&self, row: &Row) -> Result<(Option<IpNet>, Option<SocketAddr>), Error> {
        let subnet = |cell: &Cell| {
            cell.text
                .trim()
                .parse::<IpNet>()
                .ok()
                .filter(|subnet| subnet.prefix_len() >= 8)
                .map(|subnet| subnet.trunc())
                .ok_or_else(|| {
                    cell.line.error(
                        "write the subnet like 198.18.0.0/24, with a prefix of 8 bits or more",
                    )
                })
        };
        let callback = |cell: &Cell| {
            let address = parse_endpoint(cell.text.trim(), 0)
                .map_err(|invalid| invalid_value(cell, invalid))?;
            check_dialable(address.ip(), self.rules.loopback)
                .map(|()| address)
                .map_err(|kind| cell.line.error(format!("{} is {kind}", address.ip())))
        };
        match (&row.subnet, &row.callback_address) {
  (Some(cell), Some(_)) => Err(cell.line.error("a machine with a subnet is called back where it asks from. Remove callback_address")),
  (Some(cell), None) | (None, Some(cell)) if row.endorsement_key.is_none() => Err(cell.line.error("a machine with a subnet or a callback_address needs an endorsement_key. `nodeproof-agent tpm` prints it")),
  (given, forwarded) => Ok((given.as_ref().map(subnet).transpose()?, forwarded.as_ref().map(callback).transpose()?)),
 }
    }

    fn take_name(&mut self, cell: &Cell) -> Result<NodeName, Error> {
        let (name, line): (NodeName, _) = (parse(cell)?, &cell.line);
        match take(&mut self.names, name.clone(), line) {
            Some(first) => Err(line.error(format!(
                "the name {name} is also on {}. Rename one",
                first.seen_from(line)
            ))),
            None if self.names.len() > MAX_MACHINES => Err(line.error(TOO_MANY)),
            None => Ok(name),
        }
    }

    fn take_node_name(
        &mut self,
        name: &NodeName,
        machine: &Machine,
        group: &GroupRules,
        line: &Line,
    ) -> Result<(), Error> {
        let mut names = NAMES.into_iter().zip(machine.names());
        let Some(node) = names.find_map(|(fact, name)| name.filter(|_| fact == group.name_from))
        else {
            return Err(line.error(format!(
                "group {} names nodes by their fqdn, and {name} has none. Give it a hostname with a domain",
                group.name
            )));
        };
        take(&mut self.nodes, node.clone(), line).map_or(Ok(()), |first| {
            let first = first.seen_from(line);
            Err(line.error(format!(
                "{name} would be the node {node}, as would the machine on {first}. Rename one"
            )))
        })
    }

    fn take_addresses(&mut self, cells: &[Cell]) -> Result<Vec<IpAddr>, Error> {
        let take = |cell @ Cell { text, line }: &Cell| {
            let address = parse_ip(text.trim()).map_err(|invalid| invalid_value(cell, invalid))?;
            let error = |problem| line.error(format!("{address} is {problem}"));
            check_dialable(address, self.rules.loopback).map_err(|kind| error(kind.to_owned()))?;
            match take(&mut self.addresses, address, line) {
                Some(first) => Err(error(format!(
                    "also on {}, so one machine could join as both. Correct one",
                    first.seen_from(line)
                ))),
                None if self.addresses.len() > 5 * MAX_MACHINES => {
                    Err(error("over the limit of 1,000,000 addresses".into()))
                }
                None => Ok(address),
            }
        };
        cells.iter().map(take).collect()
    }

    /// Returns the row's group. If the row names none and there is no default group, the first
    /// group is used: someone added the row to this file, so it is meant to join.
    fn group(&self, row: &Row) -> Result<&'a GroupRules, Error> {
        let Rules { groups, by_name, default, .. } = self.rules;
        let wanted = row.group.as_ref();
        let index = wanted
            .map_or(default.or(groups.iter().position(|group| !group.is_object)), |cell| {
                by_name.get(&cell.text).copied()
            });
        index.and_then(|index| groups.get(index)).ok_or_else(|| {
            let known = Vec::from_iter(groups.iter().map(|group| group.name.as_str()));
            if known.is_empty() {
                return wanted
                    .unwrap_or(&row.name)
                    .line
                    .error("there is no group for inventory machines. Add one first");
            }
            if wanted.is_none() {
                return row
                    .name
                    .line
                    .error(format!("this machine has no group. Give it one of {}", some(&known)));
            }
            wanted.unwrap_or(&row.name).line.error(format!(
                "the config has no inventory group \"{}\". Use one of {}; or add it there",
                short(wanted.map_or("", |cell| &cell.text)),
                some(&known)
            ))
        })
    }
}

/// Returns the line that has the value already, if there is one.
fn take<K: Eq + Hash>(taken: &mut HashMap<K, Line>, value: K, line: &Line) -> Option<Line> {
    match taken.entry(value) {
        Entry::Occupied(first) => return Some(first.get().clone()),
        Entry::Vacant(free) => free.insert(line.clone()),
    };
    None
}

fn parse<T: FromStr<Err: Display>>(cell: &Cell) -> Result<T, Error> {
    cell.text.parse().map_err(|invalid| invalid_value(cell, invalid))
}

fn optional<T: FromStr<Err: Display>>(cell: &Option<Cell>) -> Result<Option<T>, Error> {
    cell.as_ref().map(parse).transpose()
}

fn invalid_value(cell: &Cell, invalid: impl Display) -> Error {
    match cell.text.contains(char::REPLACEMENT_CHARACTER) {
        true => cell.line.error("a value here is not UTF-8 text. Save the file as UTF-8"),
        false => cell.line.error(invalid),
    }
}
