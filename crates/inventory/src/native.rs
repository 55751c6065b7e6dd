//! Reads an inventory in nodeproof's own YAML format.

use std::sync::Arc;

use nodeproof_config::resources::{Resource, Verdicts};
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
    address: Option<Spanned<Texts>>,
    subnet: Option<Spanned<String>>,
    callback_address: Option<Spanned<String>>,
    group: Option<Spanned<String>>,
    provider_id: Option<Spanned<String>>,
    extra_addresses: Option<Spanned<Texts>>,
    #[serde(default, deserialize_with = "present")]
    endorsement_key: Option<Spanned<String>>,
}

pub fn read(source: &Source, builder: &mut Builder) -> Result<(), Error> {
    source.parse::<File>()?.nodes.into_iter().try_for_each(|entry| add(source, entry, builder))
}

/// Adds the InventoryMachine objects. An invalid object affects no other machine, and its own machine
/// does not count as removed.
pub fn read_objects(builder: &mut Builder) -> Verdicts {
    let mut objects = builder.rules.objects.clone();
    objects.sort_by(|a, b| a.seniority().cmp(&b.seniority()));
    let judge = |object: Arc<Resource>| {
        let (added, verdict) = object.judge(|spec| {
            let source = object.named(spec)?;
            let entry: Entry = source.parse()?;
            entry.group.as_ref().ok_or_else(|| Error::Usage("spec.group is missing".into()))?;
            add(&source, entry, builder).inspect_err(|_| builder.take_back(&source))
        });
        if let (None, Some(problem)) = (added, &verdict.problem) {
            let name = Line::of(&Source::of_object(object.to_string().as_ref(), &().into()), 0)
                .cell(&object.name);
            let _the_name_may_be_taken =
                builder.add_unusable(&name, Error::Usage(format!("{object}: {problem}")));
        }
        ((object.kind, object.name.clone()), verdict)
    };
    objects.into_iter().map(judge).collect()
}

fn add(source: &Source, entry: Entry, builder: &mut Builder) -> Result<(), Error> {
    let cell = |typed: Spanned<String>| Line::of(source, line_of(&typed)).cell(typed.value);
    let cells = |texts: Spanned<Texts>| {
        let line = Line::of(source, line_of(&texts));
        Vec::from_iter(texts.value.0.into_iter().map(|text| line.cell(text)))
    };

    match (&entry.address, &entry.subnet) {
        (Some(address), _) if address.value.0.is_empty() => {
            return Err(source.error(address, "`address` takes one address, or one of each family"));
        }
        (Some(_), None) | (None, Some(_)) => {}
        _ => return Err(source.error(&entry.name, "an entry needs either `address` or `subnet`")),
    }
    builder.add(&Row {
        hostname: entry.hostname.map(cell),
        addresses: entry.address.map(cells).unwrap_or_default(),
        subnet: entry.subnet.map(cell),
        callback_address: entry.callback_address.map(cell),
        extra_addresses: entry.extra_addresses.map(cells).unwrap_or_default(),
        group: entry.group.map(cell),
        provider_id: entry.provider_id.map(cell),
        endorsement_key: entry.endorsement_key.map(cell),
        ..Row::named(cell(entry.name))
    })
}
