//! Reads an Ansible or kubespray inventory as Ansible does, but runs no plugins or programs.

mod budget;
mod groups;
mod ini;
mod machine;
mod pattern;
mod template;
mod value;
mod vars;
mod yaml;

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::rc::Rc;

use nodeproof_config::inventory::NAMES;
use nodeproof_system::Error;

use self::budget::Budget;
use self::groups::{ALL, Groups, Id};
use self::template::Scope;
use self::value::Variables;
use self::vars::{Directory, Loaded};
use crate::builder::{Builder, GroupRules, MAX_MACHINES, Rules, TOO_MANY};
use crate::files::Files;
use crate::row::{Cell, Line, Row, short, some};

/// In practice only a symlink loop nests deeper than this.
pub(super) const MAX_DEPTH: usize = 16;

/// A file names a host once for each of its groups.
const MAX_MENTIONS: usize = 10 * MAX_MACHINES;
const MAX_GROUPS: usize = MAX_MACHINES;

#[derive(Default)]
pub struct Hosts {
    /// The hosts are in the order in which the files name them.
    hosts: Vec<Host>,
    by_name: HashMap<String, usize>,
    groups: Groups,
    mentions: usize,
    budget: Budget,
}

struct Host {
    name: Cell,
    groups: Vec<Id>,
    /// Each mention of the host may set variables, and the last mention wins. The hosts of one
    /// range share their variables.
    variables: Vec<Rc<Variables>>,
}

/// The results that are computed once for all hosts that are in the same set of groups.
struct Membership<'a> {
    lineage: Vec<Id>,
    /// This is the first of the config's groups that is in `lineage`.
    named: Option<&'a GroupRules>,
}

impl Hosts {
    /// Adds each host that may join. Other hosts need not be valid, and their variable files are
    /// not read.
    pub(super) fn finish(
        mut self,
        base: &Path,
        files: &mut Files,
        builder: &mut Builder,
    ) -> Result<(), Error> {
        if self.hosts.is_empty() {
            return Ok(());
        }
        self.groups.finish();
        let (rules, budget) = (builder.rules, &self.budget);
        let host_vars = Directory::open(base.join("host_vars"), files)?;
        let group_vars = Directory::open(base.join("group_vars"), files)?;
        let (mut memberships, mut of_groups, mut unnamed) =
            (HashMap::new(), HashMap::new(), Vec::new());
        // Many inventories include Ansible's control machine as `localhost`, which is never a node
        // under that name.
        for host in self.hosts.iter().filter(|host| host.name.text != "localhost") {
            let Membership { lineage, named } =
                memberships.entry(&host.groups).or_insert_with(|| self.membership(host, rules));
            budget.check(&host.name.line)?;
            unnamed.extend(named.is_none().then_some(host.name.text.as_str()));
            let Some(group) = named.or(rules.default.map(|index| &rules.groups[index])) else {
                continue;
            };
            for &id in lineage.iter() {
                if let Entry::Vacant(unread) = of_groups.entry(id) {
                    unread.insert(group_vars.load(&self.groups[id].name, files, budget)?);
                }
            }
            let own = host_vars.load(&host.name.text, files, budget)?;
            let scope = Scope {
                host: &host.name,
                layers: self.layers(host, &own, lineage, &of_groups),
                budget,
            };
            let row = check_readable(host, &own)
                .and_then(|()| machine::row(&scope, group.name_from != NAMES[0]));
            budget.check(&host.name.line)?;
            match row {
                Ok(row) => builder
                    .add(&Row { group: Some(host.name.line.cell(group.name.as_str())), ..row })?,
                Err(problem) => builder.add_unusable(&host.name, problem)?,
            }
        }
        let encrypted = of_groups.values().filter_map(|loaded| loaded.encrypted.as_ref());
        let note = |line: &Line| {
            line.error("this is encrypted with ansible-vault, and is not read").to_string()
        };
        BTreeSet::from_iter(encrypted.map(note)).into_iter().for_each(|note| builder.note(note));
        if !unnamed.is_empty() {
            let groups = memberships
                .values()
                .flat_map(|membership| &membership.lineage)
                .map(|id| &self.groups[*id]);
            let groups = BTreeSet::from_iter(
                groups.filter(|group| group.is_defined).map(|group| group.name.as_str()),
            );
            builder.note(unnamed_note(rules, &unnamed, &Vec::from_iter(groups)));
        }
        Ok(())
    }

    fn membership<'a>(&self, host: &Host, rules: &'a Rules) -> Membership<'a> {
        let mut lineage = self.groups.lineage(&host.groups, &self.budget);
        lineage.push(ALL);
        let first = lineage.iter().filter_map(|id| rules.by_name.get(&self.groups[*id].name)).min();
        Membership { named: first.map(|index| &rules.groups[*index]), lineage }
    }

    /// Returns the sets of variables that apply to a host, highest Ansible precedence first.
    fn layers<'a>(
        &'a self,
        host: &'a Host,
        own: &'a Loaded,
        lineage: &[Id],
        of_groups: &'a HashMap<Id, Loaded>,
    ) -> Vec<&'a Variables> {
        self.budget.work(4 * lineage.len());
        let all = [&own.variables]
            .into_iter()
            .chain(host.variables.iter().rev().map(Rc::as_ref))
            .chain(lineage.iter().map(|id| &of_groups[id].variables))
            .chain(lineage.iter().map(|id| &self.groups[*id].variables));
        all.filter(|variables| !variables.is_empty()).collect()
    }

    /// Returns a group's ID, even if no file has defined the group yet.
    fn group(&mut self, name: &str, line: &Line) -> Result<Id, Error> {
        match self.groups.id(name) {
            MAX_GROUPS.. => {
                Err(line.error("with this, the inventory is over the limit of 200,000 groups"))
            }
            id => Ok(id),
        }
    }

    /// `pattern` may have ranges and a port.
    fn add_pattern(
        &mut self,
        pattern: &Cell,
        group: Id,
        variables: Variables,
    ) -> Result<(), Error> {
        let names = pattern::expand(&pattern.text, MAX_MACHINES)
            .map_err(|problem| pattern.line.error(problem))?;
        let variables = Some(variables).filter(|variables| !variables.is_empty()).map(Rc::new);
        names
            .into_iter()
            .try_for_each(|name| self.add(pattern.line.cell(name), group, variables.clone()))
    }

    fn add(
        &mut self,
        name: Cell,
        group: Id,
        variables: Option<Rc<Variables>>,
    ) -> Result<(), Error> {
        self.mentions += 1;
        if self.mentions > MAX_MENTIONS {
            return Err(name
                .line
                .error("with this, hosts are named over 2,000,000 times, which is the limit"));
        }
        let at = *self.by_name.entry(name.text.clone()).or_insert(self.hosts.len());
        if at == MAX_MACHINES {
            return Err(name.line.error(TOO_MANY));
        } else if at == self.hosts.len() {
            self.hosts.push(Host { name, groups: Vec::new(), variables: Vec::new() });
        }
        self.hosts[at].groups.push(group);
        self.hosts[at].variables.extend(variables);
        Ok(())
    }
}

/// Fails if the host's own variable file is encrypted, because that file may set its address or
/// endorsement key. An encrypted group file is tolerated, because those values are specific to one
/// machine.
fn check_readable(host: &Host, own: &Loaded) -> Result<(), Error> {
    let Some(line) = &own.encrypted else { return Ok(()) };
    Err(line.error(format!(
        "this is encrypted with ansible-vault, so the variables of {} are not known. Encrypt only its \
         secret values, or give the output of `ansible-inventory --list`",
        short(&host.name.text)
    )))
}

fn unnamed_note(rules: &Rules, hosts: &[&str], groups: &[&str]) -> String {
    let fate = match rules.default {
        Some(index) => {
            format!("may join only because {} has `default: true`", rules.groups[index].name)
        }
        None => "are in no group of the config, and left out".into(),
    };
    format!("these hosts {fate}: {}. The file's groups: {}", some(hosts), some(groups))
}
