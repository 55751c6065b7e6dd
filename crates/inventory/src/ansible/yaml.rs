//! Reads Ansible's YAML format, and the JSON that `ansible-inventory --list` and inventory scripts
//! print.

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;

use nodeproof_config::yaml::{Entries, Source, Spanned, line_of};
use nodeproof_system::Error;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::Hosts;
use super::groups::{ALL, Id};
use super::value::{Value, Variables};
use crate::row::{Cell, Line};

/// The members of a group. The YAML format describes each member in place. The JSON format only
/// lists names, and such a list may also stand for a whole group.
#[derive(Default)]
enum Members<T> {
    #[default]
    None,
    Described(T),
    Named(Vec<Spanned<Value>>),
}

type Groups = Entries<Members<Box<Group>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Group {
    #[serde(default)]
    hosts: Members<Entries<Value>>,
    #[serde(default)]
    children: Members<Groups>,
    vars: Option<Entries<Value>>,
    /// Only the JSON format's `_meta` entry has `hostvars` and `profile`.
    hostvars: Option<Entries<Value>>,
    #[serde(rename = "profile")]
    _profile: Option<Value>,
}

struct Reader<'a> {
    hosts: &'a mut Hosts,
    source: &'a Source,
}

impl Hosts {
    pub fn read_yaml(&mut self, source: &Source) -> Result<(), Error> {
        let Entries(mut groups): Groups = source.parse_as_ansible()?;
        // `_meta` is read last, because it sets variables of hosts that the groups introduce.
        groups.sort_by_key(|(name, _)| name.value == "_meta");
        Reader { hosts: self, source }.groups(Entries(groups), None)
    }
}

impl Reader<'_> {
    fn groups(&mut self, groups: Groups, parent: Option<Id>) -> Result<(), Error> {
        for (name, group) in groups.0 {
            let name = self.cell(name);
            let id = self.define(&name, parent)?;
            match group {
                Members::None => {}
                Members::Described(group) => self.group(id, *group)?,
                Members::Named(hosts) => self.members(id, Members::Named(hosts))?,
            }
        }
        Ok(())
    }

    fn group(
        &mut self,
        id: Id,
        Group { hosts, children, vars, hostvars, .. }: Group,
    ) -> Result<(), Error> {
        for (name, value) in vars.unwrap_or_default().0 {
            let Cell { text, line } = self.cell(name);
            self.hosts.budget.store(text.len() + value.size());
            self.hosts.budget.check(&line)?;
            self.hosts.groups[id].variables.set(text, value, &line);
        }
        for (name, value) in hostvars.unwrap_or_default().0 {
            let name = self.cell(name);
            let variables = self.variables(value, &name.line)?;
            if self.hosts.by_name.contains_key(&name.text) {
                self.hosts.add(name, ALL, Some(Rc::new(variables)))?;
            }
        }
        self.members(id, hosts)?;
        match children {
            Members::None => Ok(()),
            Members::Described(groups) => self.groups(groups, Some(id)),
            Members::Named(names) => names
                .into_iter()
                .try_for_each(|name| self.define(&self.name(name)?, Some(id)).map(drop)),
        }
    }

    fn members(&mut self, group: Id, hosts: Members<Entries<Value>>) -> Result<(), Error> {
        match hosts {
            Members::None => Ok(()),
            Members::Named(names) => {
                names.into_iter().try_for_each(|name| self.hosts.add(self.name(name)?, group, None))
            }
            Members::Described(hosts) => hosts.0.into_iter().try_for_each(|(pattern, value)| {
                let pattern = self.cell(pattern);
                self.hosts.add_pattern(&pattern, group, self.variables(value, &pattern.line)?)
            }),
        }
    }

    fn define(&mut self, name: &Cell, parent: Option<Id>) -> Result<Id, Error> {
        let id = self.hosts.group(&name.text, &name.line)?;
        self.hosts.groups[id].is_defined = true;
        self.hosts.groups[id].parents.extend(parent);
        Ok(id)
    }

    /// Returns a host's variables. All get the host's line number, because finding each variable's
    /// own line would double the parsing time.
    fn variables(&self, value: Value, line: &Line) -> Result<Variables, Error> {
        self.hosts.budget.store(value.size());
        self.hosts.budget.check(line)?;
        let mut variables = Variables::default();
        match value {
            Value::Map(entries) => {
                entries.into_iter().for_each(|(name, value)| variables.set(name, value, line))
            }
            Value::Null => {}
            _ => {
                return Err(
                    line.error("a host takes variables, each as `name: value` on a line below it")
                );
            }
        }
        Ok(variables)
    }

    fn cell(&self, typed: Spanned<String>) -> Cell {
        Line::of(self.source, line_of(&typed)).cell(typed.value)
    }

    fn name(&self, typed: Spanned<Value>) -> Result<Cell, Error> {
        let line = Line::of(self.source, line_of(&typed));
        match typed.value {
            Value::Text(name) | Value::Unsafe(name) => Ok(line.cell(name)),
            _ => Err(line.error(
                "a list here takes only names. To give variables, write `name:` with no dash",
            )),
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Members<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MembersVisitor(PhantomData))
    }
}

struct MembersVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for MembersVisitor<T> {
    type Value = Members<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("names, each with a colon after it")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        Ok(Members::None)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, names: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(names)).map(Members::Named)
    }

    fn visit_map<A: MapAccess<'de>>(self, keys: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(keys)).map(Members::Described)
    }
}
