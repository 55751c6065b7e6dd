//! The inventory in nodeproof's own YAML.

use serde::Deserialize;

use super::machines::{Cell, Row};
use crate::Error;
use crate::yaml::{Source, Spanned, Texts, line_of, or_empty, present};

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
    name: Spanned<String>,
    #[serde(alias = "fqdn")]
    hostname: Option<Spanned<String>>,
    address: Spanned<Texts>,
    group: Option<Spanned<String>>,
    provider_id: Option<Spanned<String>>,
    extra_addresses: Option<Spanned<Texts>>,
    #[serde(default, deserialize_with = "present")]
    endorsement_key: Option<Spanned<String>>,
}

pub fn rows(source: &Source) -> Result<Vec<Row>, Error> {
    let cells = |texts: Spanned<Texts>| {
        let line = line_of(&texts);
        (line, texts.value.0.into_iter().map(|text| Cell { text, line }).collect::<Vec<_>>())
    };
    let row = |entry: Entry| {
        let (line, addresses) = cells(entry.address);
        if addresses.is_empty() {
            return Err(source.error_on(line, "`address` takes one address, or one of each family"));
        }
        Ok(Row {
            name: entry.name.into(),
            hostname: entry.hostname.map(Cell::from),
            addresses,
            extra_addresses: entry.extra_addresses.map(|texts| cells(texts).1).unwrap_or_default(),
            group: entry.group.map(Cell::from),
            provider_id: entry.provider_id.map(Cell::from),
            endorsement_key: entry.endorsement_key.map(Cell::from),
        })
    };
    source.parse::<File>()?.nodes.into_iter().map(row).collect()
}

impl From<Spanned<String>> for Cell {
    fn from(typed: Spanned<String>) -> Self {
        Self { line: line_of(&typed), text: typed.value }
    }
}
