//! Ansible's YAML format.

use serde::Deserialize;

use super::{Hosts, VARIABLES, Variables};
use crate::Error;
use crate::yaml::{Entries, Source, Spanned, or_empty, present};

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

/// In the order of [`VARIABLES`].
#[derive(Deserialize, Default)]
struct Typed {
    ip: Option<Spanned<String>>,
    ip6: Option<Spanned<String>>,
    access_ip: Option<Spanned<String>>,
    ansible_host: Option<Spanned<String>>,
    ansible_ssh_host: Option<Spanned<String>>,
    fqdn: Option<Spanned<String>>,
    hostname: Option<Spanned<String>>,
    provider_id: Option<Spanned<String>>,
    #[serde(default, deserialize_with = "present")]
    endorsement_key: Option<Spanned<String>>,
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
    for (Spanned { value: name, .. }, group) in groups.0 {
        let Group { hosts: own, children, vars } = group.unwrap_or_default();
        hosts.group(&name).parents.extend(parent.map(String::from));
        hosts.group(&name).variables.extend(vars.variables());
        for (pattern, typed) in own.0 {
            hosts.add(
                &pattern.into(),
                &name,
                &typed.map(|typed| typed.variables()).unwrap_or_default(),
                source,
            )?;
        }
        add(hosts, children, Some(&name), source)?;
    }
    Ok(())
}

impl Typed {
    fn variables(self) -> Variables {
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
            .filter_map(|(key, value)| Some((key, value?.into())))
            .collect()
    }
}
