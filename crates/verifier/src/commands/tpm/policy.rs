//! `tpm policy learn` and `try`, on the evidence that this verifier's audit log has kept.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::io::BufRead;
use std::path::Path;

use nodeproof_protocol::{Fingerprint, GroupName, NodeName, printable};
use nodeproof_tpm::{Boot, EventLog, Hash, Learned, Sha256};
use serde::Deserialize;
use serde_json::json;

use super::{every_pcr, failed, read};
use crate::Error;
use crate::cli::tpm::Policy;
use crate::commands::{Report, table};
use crate::config::{self, Config};
use crate::event_logs::EventLogs;

/// The part that is needed here of a `joined` record, or of one that refused a boot.
#[derive(Deserialize)]
struct Joined {
    event: String,
    node: NodeName,
    instance: String,
    group: GroupName,
    tpm: Option<Evidence>,
    refused_boot: Option<Evidence>,
}

#[derive(Deserialize)]
struct Evidence {
    pcrs: BTreeMap<u8, Sha256>,
    event_log: Fingerprint,
}

pub fn run(command: Policy) -> Result<Report, Error> {
    match command {
        Policy::Learn { node, config, eventlog, pcrs, refused } => {
            let (values, log) = match eventlog {
                Some(path) => of_log(&path)?,
                None => of_node(&config.unwrap_or_default(), &node.unwrap_or_default(), refused)?,
            };
            let learned = Boot::recorded(values, &log).learn(&pcrs).map_err(failed)?;
            Ok(Report::done(
                to_yaml(&learned),
                json!({ "policy": without_nulls(&learned), "notes": learned.notes }),
            ))
        }
        Policy::Try { file, config, group } => try_on_all(&file, &config.path, group.as_deref()),
    }
}

fn of_log(path: &Path) -> Result<(BTreeMap<u8, Sha256>, Vec<u8>), Error> {
    let log = read(path)?;
    let values = every_pcr(&EventLog::parse(&log).map_err(failed)?).remove(&Hash::Sha256);
    let values = values.ok_or_else(|| failed("this log has no SHA-256 bank"))?.into_iter();
    Ok((
        values.filter_map(|(index, value)| Some((index, Sha256(value.try_into().ok()?)))).collect(),
        log,
    ))
}

fn of_node(
    config: &Path,
    typed: &str,
    even_refused: bool,
) -> Result<(BTreeMap<u8, Sha256>, Vec<u8>), Error> {
    let audit = Config::load_without_tpm_files(config)?.paths.audit;
    let is_it = |join: &Joined| {
        join.node.as_str() == typed
            || join.instance == typed
            || join.instance.rsplit('/').next() == Some(typed)
    };
    let (latest, logs) =
        (latest_joins(&audit)?.into_values().find(is_it), EventLogs::beside(&audit));
    match latest {
        Some(Joined { refused_boot: Some(_), node, .. }) if !even_refused => Err(failed(format!(
            "the latest boot of {node} was refused. If you know it to be good, add --refused"
        ))),
        Some(Joined { refused_boot: Some(evidence), .. } | Joined { tpm: Some(evidence), .. }) => {
            Ok((evidence.pcrs, logs.read(evidence.event_log)?))
        }
        _ => Err(failed(format!(
            "this verifier's audit log has no join of {} with a TPM. With replicas, try the one that it joined through",
            printable(typed)
        ))),
    }
}

fn try_on_all(file: &Path, config: &Path, group: Option<&str>) -> Result<Report, Error> {
    let (policy, audit) =
        (config::tpm::policy(file)?, Config::load_without_tpm_files(config)?.paths.audit);
    let (mut rows, mut nodes) = (vec![["NODE", "GROUP", "RESULT"].map(String::from)], Vec::new());
    for join in latest_joins(&audit)?
        .into_values()
        .filter(|join| group.is_none_or(|group| group == join.group.as_str()))
    {
        let (logs, is_refused) = (EventLogs::beside(&audit), join.refused_boot.is_some());
        let evidence = match join.refused_boot.or(join.tpm) {
            Some(Evidence { pcrs, event_log }) => logs.read(event_log).map(|log| (pcrs, log)),
            None => Err(failed("it joined with no TPM")),
        };
        let verdict = evidence
            .and_then(|(pcrs, log)| policy.check(&Boot::recorded(pcrs, &log)).map_err(failed));
        let failure = verdict.err().map(|why| why.to_string());
        let passes = if is_refused { "passes, with the boot that was refused" } else { "passes" };
        rows.push([
            join.node.to_string(),
            join.group.to_string(),
            failure.as_deref().map_or(passes.into(), printable),
        ]);
        nodes.push(json!({ "node": join.node, "group": join.group, "failure": failure, "was_refused": is_refused }));
    }
    let verdict = match nodes.iter().filter(|node| !node["failure"].is_null()).count() {
        _ if nodes.is_empty() => {
            Err(failed("this verifier's audit log has no such join; check any --group"))
        }
        0 => Ok(()),
        count => Err(failed(format!("nodes that would fail: {count} of {}", nodes.len()))),
    };
    Ok(Report { text: table(&rows), json: json!(nodes), verdict })
}

fn latest_joins(audit: &Path) -> Result<BTreeMap<NodeName, Joined>, Error> {
    let mut latest = BTreeMap::new();
    for path in nodeproof_audit::files(audit).map_err(|cause| Error::file(audit, cause))? {
        let file = std::fs::File::open(&path).map_err(|cause| Error::file(&path, cause))?;
        for line in std::io::BufReader::new(file).split(b'\n') {
            let record =
                serde_json::from_slice::<Joined>(&line.map_err(|cause| Error::file(&path, cause))?);
            latest.extend(
                record
                    .ok()
                    .filter(|record| record.event == "joined" || record.refused_boot.is_some())
                    .map(|join| (join.node.clone(), join)),
            );
        }
    }
    Ok(latest)
}

/// By hand, for the comments.
fn to_yaml(Learned { rules, hints, notes }: &Learned) -> String {
    let mut text = "# A boot policy; docs/tpm.md has every key. Comments are what the log says, which nothing vouches for.\n".to_owned();
    notes.iter().for_each(|note| _ = writeln!(text, "# {}", printable(note)));
    _ = writeln!(text, "version: {}", rules.version.unwrap_or(1));
    for set in rules.pcrs.iter().flatten() {
        text += "pcrs:\n  -\n";
        set.iter().for_each(|(index, value)| _ = writeln!(text, "    {index}: {value}"));
    }
    if rules.secure_boot {
        text += "secure_boot: true\n";
    }
    let item = |digest: &Sha256| {
        hints.get(digest).map_or(format!("- {digest}\n"), |hint| format!("- {digest}  # {hint}\n"))
    };
    let list = |text: &mut String, key: &str, digests: Option<&BTreeSet<Sha256>>| {
        let Some(digests) = digests.filter(|digests| !digests.is_empty()) else { return };
        _ = writeln!(text, "{key}:");
        digests.iter().for_each(|digest| _ = write!(text, "  {}", item(digest)));
    };
    list(&mut text, "authorities", rules.authorities.as_ref());
    for chain in rules.applications.iter().flatten() {
        text += "applications:\n  -\n";
        chain.iter().for_each(|digest| _ = write!(text, "    {}", item(digest)));
    }
    list(&mut text, "files", rules.files.as_ref());
    if let Some(pattern) = &rules.command_line {
        _ = writeln!(text, "command_line: {}", quoted(pattern));
    }
    list(&mut text, "loader_events", Some(&rules.loader_events));
    if !rules.grub_commands.is_empty() {
        text += "grub_commands:\n";
        rules
            .grub_commands
            .iter()
            .for_each(|command| _ = writeln!(text, "  - {}", quoted(command)));
    }
    text
}

/// In ASCII, so that nothing from a node reaches a terminal as an escape.
fn quoted(text: &str) -> String {
    if text.chars().all(|c| matches!(c, ' '..='~')) {
        // Where a backslash is itself, which makes a pattern easy to edit.
        return format!("'{}'", text.replace('\'', "''"));
    }
    let escape = |c: char| {
        if matches!(c, ' '..='~') { c.to_string() } else { format!("\\U{:08x}", u32::from(c)) }
    };
    json!(text).to_string().chars().map(escape).collect()
}

fn without_nulls(learned: &Learned) -> serde_json::Value {
    let mut rules = json!(learned.rules);
    rules.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    rules
}
