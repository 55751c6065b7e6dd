//! Writes policies as YAML without serde, so that the output can have comments.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use nodeproof_protocol::printable;
use nodeproof_tpm::{Learned, SigningKey, ima};
use serde_json::json;

pub fn boot_policy(Learned { rules, hints, notes }: &Learned) -> String {
    let mut text = heading(
        "A boot policy; docs/tpm.md has every key. Comments come from the event log, and are not verified.",
        notes,
    );
    let nested =
        |items: Vec<String>| String::from_iter(items.iter().map(|item| format!("\n    {item}")));
    let sets =
        rules.pcrs.iter().flatten().map(|set| {
            nested(set.iter().map(|(index, value)| format!("{index}: {value}")).collect())
        });
    text += &list("pcrs", sets);
    if rules.secure_boot {
        text += "secure_boot: true\n";
    }
    let digests = |key, digests: Option<&BTreeSet<_>>| {
        list(key, digests.into_iter().flatten().map(|digest| hinted(digest, hints)))
    };
    text += &digests("authorities", rules.authorities.as_ref());
    let chains = rules.applications.iter().flatten().map(|chain| {
        nested(chain.iter().map(|digest| format!("-{}", hinted(digest, hints))).collect())
    });
    text += &list("applications", chains);
    text += &digests("files", rules.files.as_ref());
    text.extend(
        rules.command_line.iter().map(|pattern| format!("command_line: {}\n", quoted(pattern))),
    );
    text += &digests("loader_events", Some(&rules.loader_events));
    text += &list(
        "grub_commands",
        rules.grub_commands.iter().map(|command| format!(" {}", quoted(command))),
    );
    text += &list(
        "grub_patterns",
        rules.grub_patterns.iter().map(|pattern| format!(" {}", quoted(pattern))),
    );
    text + &keys(rules.signed_by.as_deref().unwrap_or_default())
}

pub fn ima_policy(
    rules: &ima::Rules,
    paths: &BTreeMap<ima::FileDigest, String>,
    notes: &[String],
) -> String {
    let mut text = heading(
        "An IMA policy; docs/ima.md has every key. Paths are only comments: a file passes by its digest.",
        notes,
    );
    if rules.allow_violations {
        text += "allow_violations: true\n";
    }
    text += &keys(&rules.signed_by);
    for (key, digests) in [("denied", &rules.denied), ("digests", &rules.digests)] {
        let mut by_path = Vec::from_iter(digests);
        by_path.sort_by_key(|digest| paths.get(digest));
        text += &list(key, by_path.into_iter().map(|digest| hinted(digest, paths)));
    }
    text
}

fn heading(title: &str, notes: &[String]) -> String {
    format!(
        "# {title}\n{}version: 1\n",
        String::from_iter(notes.iter().map(|note| format!("# {}\n", printable(note))))
    )
}

/// Each item is what follows its dash. An empty list is left out.
fn list(key: &str, items: impl Iterator<Item = String>) -> String {
    let lines = String::from_iter(items.map(|item| format!("  -{item}\n")));
    if lines.is_empty() { lines } else { format!("{key}:\n{lines}") }
}

fn hinted<D: Display + Ord>(digest: &D, hints: &BTreeMap<D, String>) -> String {
    hints
        .get(digest)
        .map_or(format!(" {digest}"), |hint| format!(" {digest} # {}", printable(hint)))
}

fn keys(keys: &[SigningKey]) -> String {
    list(
        "signed_by",
        keys.iter().map(|key| format!(" |\n    {}", key.pem().trim_end().replace('\n', "\n    "))),
    )
}

/// Quotes `text` for YAML using only printable ASCII, so that a node cannot send escape sequences
/// to a terminal.
fn quoted(text: &str) -> String {
    if text.chars().all(|c| matches!(c, ' '..='~')) {
        // Inside single quotes a backslash is literal, which makes a pattern easy to edit.
        return format!("'{}'", text.replace('\'', "''"));
    }
    let escape = |c: char| {
        if matches!(c, ' '..='~') { c.to_string() } else { format!("\\U{:08x}", u32::from(c)) }
    };
    json!(text).to_string().chars().map(escape).collect()
}
