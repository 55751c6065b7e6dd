//! Ansible's YAML format.

use serde::Deserialize;

use super::{Hosts, VARIABLES, Variables};
use crate::Error;
use crate::inventory::machines::Cell;
use crate::yaml::{Entries, Source, or_empty, present};

type Groups = Entries<Option<Group>>;

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
struct Group {
    #[serde(default, deserialize_with = "or_empty")]
    hosts: Entries<Option<Box<Typed>>>,
    #[serde(default, deserialize_with = "or_empty")]
    children: Groups,
    #[serde(default, deserialize_with = "or_empty")]
    vars: Box<Typed>,
}

/// In the order of [`VARIABLES`]. They have their host's line: their own would take twice the time.
#[derive(Deserialize, Default)]
struct Typed {
    ip: Option<String>,
    ip6: Option<String>,
    access_ip: Option<String>,
    ansible_host: Option<String>,
    ansible_ssh_host: Option<String>,
    fqdn: Option<String>,
    hostname: Option<String>,
    provider_id: Option<String>,
    #[serde(default, deserialize_with = "present")]
    endorsement_key: Option<String>,
}

pub fn from_yaml(source: &Source) -> Result<Hosts, Error> {
    let mut hosts = Hosts::default();
    add(&mut hosts, source.parse()?, None, source)?;
    Ok(hosts)
}

fn add(
    hosts: &mut Hosts,
    groups: Groups,
    parent: Option<&str>,
    source: &Source,
) -> Result<(), Error> {
    for (name, group) in groups.0 {
        let Cell { text: name, line } = name.into();
        let Group { hosts: own, children, vars } = group.unwrap_or_default();
        hosts.group(&name).parents.extend(parent.map(String::from));
        hosts.group(&name).variables.extend(vars.variables(line));
        for (pattern, typed) in own.0 {
            let pattern = Cell::from(pattern);
            let variables = typed.map(|typed| typed.variables(pattern.line)).unwrap_or_default();
            hosts.add(&pattern, &name, &variables, source)?;
        }
        add(hosts, children, Some(&name), source)?;
    }
    Ok(())
}

impl Typed {
    fn variables(self, line: u64) -> Variables {
        let values = [
            self.ip,
            self.ip6,
            self.access_ip,
            self.ansible_host,
            self.ansible_ssh_host,
            self.fqdn,
            self.hostname,
            self.provider_id,
            self.endorsement_key,
        ];
        VARIABLES
            .into_iter()
            .zip(values)
            .filter_map(|(key, value)| Some((key, Cell { text: value?, line })))
            .collect()
    }
}
