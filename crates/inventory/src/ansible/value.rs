//! Ansible's variables, independent of the format of the file that sets them.

use std::collections::HashMap;
use std::fmt;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::row::Line;

pub const VAULT: &str = "$ANSIBLE_VAULT";

pub enum Value {
    Null,
    /// The text may contain templates. Numbers and booleans are stored as Ansible would print them.
    Text(Box<str>),
    /// Ansible does not evaluate templates in this text.
    Unsafe(Box<str>),
    Encrypted,
    List(Vec<Value>),
    Map(Vec<(String, Value)>),
}

/// The variables that one place sets for a host or a group.
#[derive(Default)]
pub struct Variables {
    all: HashMap<String, (Value, Line)>,
    /// This is the name of a variable that looks like a misspelt `endorsement_key`.
    pub near_miss: Option<String>,
}

impl Variables {
    pub fn set(&mut self, name: String, value: Value, line: &Line) {
        let is_a_hash =
            matches!(&value, Value::Text(text) | Value::Unsafe(text) if text.contains("sha256:"));
        if is_a_hash && name.to_ascii_lowercase().contains("endors") {
            self.near_miss = Some(name.clone());
        }
        self.all.insert(name, (value, line.clone()));
    }

    pub fn get(&self, name: &str) -> Option<&(Value, Line)> {
        self.all.get(name)
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }
}

impl Value {
    pub fn text(text: &str) -> Self {
        if text.starts_with(VAULT) { Self::Encrypted } else { Self::Text(text.into()) }
    }

    /// Python prints a float as Rust's `Debug` does: 10.10 is `10.1` in both.
    pub fn float(number: f64) -> Self {
        Self::text(&format!("{number:?}"))
    }

    /// Returns roughly how many bytes the value takes in memory.
    pub fn size(&self) -> usize {
        let inner = match self {
            Self::Null | Self::Encrypted => 0,
            Self::Text(text) | Self::Unsafe(text) => text.len(),
            Self::List(items) => items.iter().map(Self::size).sum(),
            Self::Map(entries) => entries.iter().map(|(key, value)| key.len() + value.size()).sum(),
        };
        inner + 2 * size_of::<Self>()
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E: de::Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Value, E> {
        Ok(Value::text(if value { "True" } else { "False" }))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Value, E> {
        Ok(Value::text(&number.to_string()))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Value, E> {
        Ok(Value::text(&number.to_string()))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Value, E> {
        Ok(Value::float(number))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        Ok(Value::text(text))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let entries: Vec<(String, _)> =
            std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>()?;
        // `ansible-inventory --list` writes the `!unsafe` and `!vault` tags as these mappings.
        Ok(match &entries[..] {
            [(key, Value::Text(text))] if key == "__ansible_unsafe" => Value::Unsafe(text.clone()),
            [(key, _)] if key == "__ansible_vault" => Value::Encrypted,
            _ => Value::Map(entries),
        })
    }
}
