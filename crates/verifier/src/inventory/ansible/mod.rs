//! An Ansible or kubespray inventory. Only this one file is read: no `host_vars`, and no plugin.

mod ini;
mod pattern;
mod scope;
mod yaml;

use std::collections::HashMap;

use nodeproof_protocol::printable;

pub use self::ini::from_ini;
use self::scope::Scope;
pub use self::yaml::from_yaml;
use super::NAMES;
use super::machines::{Cell, Row, Rules, some};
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
    /// With notes. A host that is in no group of the config need not be valid.
    pub(super) fn rows(
        &self,
        source: &Source,
        rules: &Rules,
    ) -> Result<(Vec<Row>, Vec<String>), Error> {
        check_spelling(source)?;
        let (mut rows, mut lineages, mut unnamed) = (Vec::new(), HashMap::new(), Vec::new());
        // Ansible's own machine is in many an inventory, and is never a node under that name.
        for host in self.hosts.iter().filter(|host| host.name.text != "localhost") {
            let lineage =
                lineages.entry(&host.groups).or_insert_with(|| self.lineage(&host.groups));
            let named = rules.groups.iter().find(|(name, _)| lineage.contains(&name.as_str()));
            unnamed.extend(named.is_none().then_some(host.name.text.as_str()));
            if let Some((group, name_from)) = named.or_else(|| {
                rules.groups.iter().find(|(name, _)| Some(name) == rules.default.as_ref())
            }) {
                let groups = lineage
                    .iter()
                    .filter_map(|name| Some((*name, self.groups.get(*name)?)))
                    .collect();
                rows.push(
                    Scope { host, groups, source }.row(group.as_str(), name_from != NAMES[0])?,
                );
            }
        }
        if unnamed.is_empty() {
            return Ok((rows, Vec::new()));
        }
        let fate = match &rules.default {
            Some(group) => format!("may join only because {group} has `default: true`"),
            None => "are in no group of the config, and left out".into(),
        };
        let mut groups: Vec<_> = lineages.into_values().flatten().collect();
        groups.sort_unstable();
        groups.dedup();
        Ok((
            rows,
            vec![format!(
                "these hosts {fate}: {}. The file's groups: {}",
                some(&unnamed),
                some(&groups)
            )],
        ))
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
        lineage.retain(|name| !["all", "ungrouped"].contains(name));
        lineage.extend(lineage.is_empty().then_some("ungrouped"));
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

/// Unknown variables are ignored, and a slip in this one would let a machine in with no TPM.
fn check_spelling(source: &Source) -> Result<(), Error> {
    let is_slip =
        |word: &str| word != "endorsement_key" && word.to_ascii_lowercase().contains("endors");
    for (text, line) in source.text.lines().zip(1..).filter(|(text, _)| text.contains("sha256:")) {
        let code = text.split('#').next().unwrap_or_default();
        if let Some(word) = code
            .split(|c: char| !c.is_alphanumeric() && !"_-".contains(c))
            .find(|word| is_slip(word))
        {
            return Err(
                source.error_on(line, format!("{word:?} is not read. Write endorsement_key"))
            );
        }
    }
    Ok(())
}
