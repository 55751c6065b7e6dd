//! An Ansible or kubespray inventory. Only this one file is read: no `host_vars`, and no plugin.

mod ini;
mod pattern;
mod yaml;

use std::collections::HashMap;

use nodeproof_protocol::{NodeName, parse_ip, printable};

pub use self::ini::from_ini;
pub use self::yaml::from_yaml;
use super::machines::{Cell, Row, Rules};
use crate::Error;
use crate::yaml::Source;

/// The variables that are read. Any other is ignored.
const VARIABLES: [&str; 9] = [
    "ip",
    "ip6",
    "access_ip",
    "ansible_host",
    "ansible_ssh_host",
    "fqdn",
    "hostname",
    "provider_id",
    "endorsement_key",
];
/// Ten times the largest inventory that is measured. A slip in a range must not take all memory.
const MAX_HOSTS: usize = 500_000;

type Variables = Vec<(&'static str, Cell)>;

#[derive(Default)]
pub struct Hosts {
    /// In the file's order.
    hosts: Vec<Host>,
    by_name: HashMap<String, usize>,
    groups: HashMap<String, Group>,
    /// How often a host was named, in any group.
    mentions: usize,
}

struct Host {
    name: Cell,
    groups: Vec<String>,
    variables: Variables,
}

#[derive(Default)]
struct Group {
    parents: Vec<String>,
    variables: Variables,
}

impl Hosts {
    /// With the number of hosts that are in no group of the config. Those need not be valid.
    pub(super) fn rows(&self, source: &Source, rules: &Rules) -> Result<(Vec<Row>, usize), Error> {
        let (mut rows, mut lineages) = (Vec::new(), HashMap::new());
        // Ansible's own machine is in many an inventory, and is never a node under that name.
        for host in self.hosts.iter().filter(|host| host.name.text != "localhost") {
            let lineage =
                lineages.entry(&host.groups).or_insert_with(|| self.lineage(&host.groups));
            let named = rules
                .groups
                .iter()
                .map(|(name, _)| name)
                .find(|name| lineage.contains(&name.as_str()));
            if let Some(group) = named.or(rules.default.as_ref()) {
                let inherited = lineage
                    .iter()
                    .filter_map(|name| self.groups.get(*name))
                    .map(|group| &group.variables);
                let scope = Scope {
                    host,
                    variables: [&host.variables].into_iter().chain(inherited).flatten().collect(),
                    source,
                };
                rows.push(scope.row(group.as_str())?);
            }
        }
        let left_out = self.hosts.len() - rows.len();
        Ok((rows, left_out))
    }

    /// These groups and all above them, the nearest first. A loop of groups is walked once.
    fn lineage<'a>(&'a self, groups: &'a [String]) -> Vec<&'a str> {
        let (mut lineage, mut done) = (Vec::from_iter(groups.iter().map(String::as_str)), 0);
        while let Some(name) = lineage.get(done) {
            for parent in self.groups.get(*name).into_iter().flat_map(|group| &group.parents) {
                if !lineage.contains(&parent.as_str()) {
                    lineage.push(parent);
                }
            }
            done += 1;
        }
        lineage.retain(|name| *name != "all");
        lineage.push("all");
        lineage
    }

    fn group(&mut self, name: &str) -> &mut Group {
        self.groups.entry(name.into()).or_default()
    }

    /// `pattern` may have ranges and a port.
    fn add(
        &mut self,
        pattern: &Cell,
        group: &str,
        variables: &Variables,
        source: &Source,
    ) -> Result<(), Error> {
        let names = pattern::expand(&pattern.text, MAX_HOSTS - self.mentions)
            .map_err(|problem| source.error_on(pattern.line, problem))?;
        self.mentions += names.len();
        for name in names {
            let at = *self.by_name.entry(name.clone()).or_insert(self.hosts.len());
            if at == self.hosts.len() {
                self.hosts.push(Host {
                    name: Cell { text: name, line: pattern.line },
                    groups: Vec::new(),
                    variables: Vec::new(),
                });
            }
            let host = &mut self.hosts[at];
            host.groups.push(group.into());
            for (key, value) in variables {
                // Ansible would take the last. Of two addresses, a guess is one too many.
                if let Some((_, first)) = host
                    .variables
                    .iter()
                    .find(|(own, first)| own == key && first.text != value.text)
                {
                    let problem = format!(
                        "{} has another {key} on line {}. Keep one",
                        printable(&host.name.text),
                        first.line
                    );
                    return Err(source.error_on(value.line, problem));
                }
                host.variables.push((key, value.clone()));
            }
        }
        Ok(())
    }
}

/// A host with its variables: its own first, then those of its groups.
struct Scope<'a> {
    host: &'a Host,
    variables: Vec<&'a (&'static str, Cell)>,
    source: &'a Source,
}

impl Scope<'_> {
    /// kubespray binds the kubelet to `ip`. `ansible_host` is only where SSH goes.
    fn row(&self, group: &str) -> Result<Row, Error> {
        let name = &self.host.name;
        let is_address = |cell: &Cell| parse_ip(&cell.text).is_ok();
        let ssh = self.get("ansible_host").or_else(|| self.get("ansible_ssh_host"));
        let (ip, access_ip, ip6) = (self.get("ip"), self.get("access_ip"), self.get("ip6"));
        let fallback = || {
            [ssh.clone(), Some(name.clone())]
                .into_iter()
                .flatten()
                .find(is_address)
                .filter(|_| ip6.is_none())
        };
        let address = ip.or(access_ip.clone()).or_else(fallback);
        let extra =
            access_ip.filter(|extra| address.as_ref().is_some_and(|own| own.text != extra.text));
        let addresses: Vec<_> = address.into_iter().chain(ip6).collect();
        if let Some(template) = addresses.iter().chain(&extra).find(|cell| cell.text.contains("{{"))
        {
            return Err(self
                .source
                .error_on(template.line, "templates are not run here. Write the address out"));
        }
        if addresses.is_empty() {
            let problem = format!(
                "{:?} has no IP address in this file, and names are not resolved. Give it `ip`; or keep it out of the group {group}",
                name.text
            );
            return Err(self.source.error_on(name.line, problem));
        }
        let is_host_name = |cell: &Cell| cell.text.parse::<NodeName>().is_ok() && !is_address(cell);
        Ok(Row {
            name: name.clone(),
            hostname: [self.get("fqdn"), self.get("hostname"), ssh]
                .into_iter()
                .flatten()
                .find(is_host_name),
            addresses,
            extra_addresses: extra.into_iter().collect(),
            group: Some(Cell { text: group.into(), line: name.line }),
            provider_id: self.get("provider_id"),
            endorsement_key: self.get("endorsement_key"),
        })
    }

    /// Of templates, it knows only one that is just another of these variables.
    fn get(&self, key: &str) -> Option<Cell> {
        let plain = |key: &str| match key {
            "inventory_hostname" => Some(&self.host.name),
            _ => self.variables.iter().find(|(own, _)| *own == key).map(|(_, value)| value),
        };
        let value = plain(key)?;
        let other =
            value.text.strip_prefix("{{").and_then(|rest| plain(rest.strip_suffix("}}")?.trim()));
        Some(other.unwrap_or(value).clone())
    }
}
