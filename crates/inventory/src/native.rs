//! Reads an inventory in nodeproof's own YAML format.

use nodeproof_config::yaml::{Source, Spanned, Texts, line_of, or_empty, present};
use nodeproof_system::Error;
use serde::Deserialize;

use crate::builder::Builder;
use crate::row::{Line, Row};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    /// This key is required, so that a file that an editor has just truncated is an error and not
    /// an empty inventory.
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

pub fn read(source: &Source, builder: &mut Builder) -> Result<(), Error> {
    let cell = |typed: Spanned<String>| Line::of(source, line_of(&typed)).cell(typed.value);
    let cells = |texts: Spanned<Texts>| {
        let line = Line::of(source, line_of(&texts));
        Vec::from_iter(texts.value.0.into_iter().map(|text| line.cell(text)))
    };
    for entry in source.parse::<File>()?.nodes {
        if entry.address.value.0.is_empty() {
            return Err(
                source.error(&entry.address, "`address` takes one address, or one of each family")
            );
        }
        builder.add(&Row {
            hostname: entry.hostname.map(cell),
            addresses: cells(entry.address),
            extra_addresses: entry.extra_addresses.map(cells).unwrap_or_default(),
            group: entry.group.map(cell),
            provider_id: entry.provider_id.map(cell),
            endorsement_key: entry.endorsement_key.map(cell),
            ..Row::named(cell(entry.name))
        })?;
    }
    Ok(())
}
