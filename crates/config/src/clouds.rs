//! Validates the `clouds` section and the conditions of the groups that use it. Each cloud's module
//! defines its own keys and facts.

use nodeproof_decision::Condition;
use nodeproof_protocol::{GroupName, printable};
use nodeproof_providers::lookup::{Configured, FactKind, Kind, Settings, fact};
use nodeproof_providers::registry::KINDS;
use nodeproof_system::Error;

use crate::file::{File, Group};
use crate::tpm::Files;
use crate::yaml::{Entries, Source, Spanned, Texts, Wanted};

type Entry = Entries<Spanned<Texts>>;

/// Every cloud has these facts in addition to its own.
const COMMON: [(&str, FactKind); 3] = [
    (fact::NETWORK, FactKind::Broad),
    (fact::ZONE, FactKind::Broad),
    (fact::TYPE, FactKind::Broad),
];

pub fn entries(source: &Source, file: &File, files: Files) -> Result<Vec<Configured>, Error> {
    for name in file.groups().iter().filter_map(|group| group.cloud.as_ref()) {
        if !file.clouds.0.iter().any(|(known, _)| known.value == name.value) {
            let problem = format!(
                "`clouds` has no entry {:?}. Add one, with its provider and its network",
                name.value
            );
            return Err(source.error(name, problem));
        }
    }
    file.clouds.0.iter().map(|(name, entry)| configure(source, file, name, entry, files)).collect()
}

fn configure(
    source: &Source,
    file: &File,
    name: &Spanned<String>,
    entry: &Entry,
    files: Files,
) -> Result<Configured, Error> {
    name.value
        .parse::<GroupName>()
        .map_err(|_| source.error(name, "name a cloud with letters, digits, '-', '_' and '.'"))?;
    let line_of =
        |key: &str| entry.0.iter().map(|(key, _)| key).find(|own| own.value == key).unwrap_or(name);
    let mut settings = Settings {
        directory: source.resolve("".as_ref()),
        lacks_files: files == Files::Absent,
        ..Settings::default()
    };
    for (key, texts) in &entry.0 {
        let values: Vec<_> = texts.value.0.iter().map(|text| text.trim().to_owned()).collect();
        if values.is_empty() || values.contains(&String::new()) {
            return Err(
                source.error(key, format!("give {} a value, or remove it", printable(&key.value)))
            );
        }
        settings.values.insert(key.value.clone(), values);
    }

    let kind = KINDS
        .iter()
        .find(|kind| settings.values.get("provider").is_some_and(|given| *given == [kind.name]));
    let kind = kind.ok_or_else(|| {
        let names: Vec<_> = KINDS.iter().map(|kind| kind.name).collect();
        source.error(
            line_of("provider"),
            format!("provider takes one of {}. AWS has a section in its group", names.join(", ")),
        )
    })?;
    let keys = [kind.keys, &Settings::KEYS].concat();
    if let Some((unknown, _)) = entry.0.iter().find(|(key, _)| !keys.contains(&key.value.as_str()))
    {
        return Err(source.error(
            unknown,
            format!("{} has no key {:?}. It has {}", kind.name, unknown.value, keys.join(", ")),
        ));
    }

    let is_its =
        |group: &&Group| group.cloud.as_ref().is_some_and(|cloud| cloud.value == name.value);
    let groups: Vec<_> = file.groups().iter().filter(is_its).collect();
    if groups.is_empty() && !file.has_resources() {
        return Err(source.error(
            name,
            format!("no group has `cloud: {}`. Add one, or remove this entry", name.value),
        ));
    }
    for group in groups {
        for Condition { fact, any_of } in matched(source, group, kind)? {
            settings.wanted.entry(fact).or_default().extend(any_of);
        }
    }
    Configured::new(&name.value, kind, &settings)
        .map_err(|problem| source.error(line_of(problem.key), problem.text))
}

/// Returns the group's conditions. The account and the network come first, because anyone with
/// write access to the cloud can change most of the other facts.
pub fn conditions(
    source: &Source,
    group: &Group,
    cloud: &Configured,
) -> Result<Vec<Condition>, Error> {
    let account = Condition { fact: fact::CLOUD.into(), any_of: vec![cloud.name.clone()] };
    let network = Condition { fact: fact::NETWORK.into(), any_of: cloud.networks.clone() };
    Ok([account, network].into_iter().chain(matched(source, group, cloud.kind)?).collect())
}

fn matched(source: &Source, group: &Group, kind: &Kind) -> Result<Vec<Condition>, Error> {
    let names = |facts: &[(&str, FactKind)]| {
        facts.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
    };
    let (facts, mut conditions, mut is_narrow) =
        ([kind.facts, &COMMON].concat(), Vec::new(), false);
    for (key, wanted) in group.r#match.iter().flat_map(|entries| &entries.value.0) {
        let unknown = || {
            source.error(
                key,
                format!("{} has no fact {:?}. It has {}", kind.name, key.value, names(&facts)),
            )
        };
        let (name, shape) =
            *facts.iter().find(|(name, _)| *name == key.value).ok_or_else(unknown)?;
        conditions.extend(
            conditions_for_fact(name, shape, wanted)
                .map_err(|form| source.error(key, format!("{name} takes {form}")))?,
        );
        is_narrow |= shape != FactKind::Broad;
    }
    if !is_narrow && !group.every_instance_in_network.as_ref().is_some_and(|every| every.value) {
        let problem = format!(
            "group {} would admit any instance in its network. Give it a `match` on one of {}; or say `every_instance_in_network: true`",
            group.name.value,
            names(kind.facts)
        );
        return Err(source.error(&group.name, problem));
    }
    Ok(conditions)
}

/// Returns the conditions on one fact, or a description of the expected form. An empty value is an
/// error, so that an empty template variable cannot let more instances into the group.
fn conditions_for_fact(
    name: &str,
    shape: FactKind,
    wanted: &Wanted,
) -> Result<Vec<Condition>, &'static str> {
    let member_name = |key: &str, value: &str| Condition {
        fact: fact::member_name(name, key),
        any_of: vec![value.into()],
    };
    let are_whole = |texts: &[String]| {
        !texts.is_empty() && texts.iter().all(|text| !text.is_empty() && !text.contains('*'))
    };
    match (shape, wanted) {
        (FactKind::Pairs, Wanted::Pairs(pairs)) if !pairs.is_empty() => {
            let pairs = pairs.iter().map(|(key, value)| Some(member_name(key, value.as_ref()?)));
            pairs.collect::<Option<_>>().ok_or("a value for each key; write an empty one as \"\"")
        }
        (FactKind::Pairs, _) => Err("`KEY: VALUE` pairs"),
        (FactKind::Words, Wanted::Texts(words)) if are_whole(words) => {
            Ok(words.iter().map(|word| member_name(word, fact::SET)).collect())
        }
        (_, Wanted::Texts(texts)) if are_whole(texts) => {
            let cased = |text: &String| {
                if shape == FactKind::AnyCase { text.to_lowercase() } else { text.clone() }
            };
            Ok(vec![Condition { fact: name.into(), any_of: texts.iter().map(cased).collect() }])
        }
        _ => Err("a value or a list of values, with no wildcard"),
    }
}
