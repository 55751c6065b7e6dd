//! Implements `tpm policy learn` and `tpm policy try`, using the evidence in the audit log.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;

use nodeproof_audit::query::Filter;
use nodeproof_audit::{Attachment, Record};
use nodeproof_protocol::printable;
use nodeproof_system::Error;
use nodeproof_tpm::{Boot, EventLog, Hash, Learned, Sha256};
use serde_json::json;

use super::{every_pcr, failed, read};
use crate::cli;
use crate::cli::tpm::Policy;
use crate::commands::audit::Log;
use crate::commands::{Report, table};

/// PCR values, and the event log that came with them.
type BootEvidence = (BTreeMap<u8, Sha256>, Vec<u8>);

pub async fn run(command: Policy) -> Result<Report, Error> {
    match command {
        Policy::Learn { node, config, eventlog, pcrs, refused } => {
            let (values, log) = match eventlog {
                Some(path) => boot_from_event_log(&path)?,
                None => {
                    boot_from_latest_join(&open(config).await?, &node.unwrap_or_default(), refused)?
                }
            };
            let learned = Boot::recorded(values, &log).learn(&pcrs).map_err(failed)?;
            Ok(Report::done(
                to_yaml(&learned),
                json!({ "policy": learned.rules, "notes": learned.notes }),
            ))
        }
        Policy::Try { file, config, group } => {
            try_on_all(&file, &open(config).await?, group.as_deref())
        }
    }
}

async fn open(config: cli::ConfigSource) -> Result<Log, Error> {
    Log::open(cli::audit::Log { config, ..Default::default() }).await
}

fn boot_from_event_log(path: &Path) -> Result<BootEvidence, Error> {
    let log = read(path)?;
    let values = every_pcr(&EventLog::parse(&log).map_err(failed)?).remove(&Hash::Sha256);
    let values = values.ok_or_else(|| failed("this log has no SHA-256 bank"))?.into_iter();
    Ok((
        values.filter_map(|(index, value)| Some((index, Sha256(value.try_into().ok()?)))).collect(),
        log,
    ))
}

fn boot_from_latest_join(
    log: &Log,
    typed: &str,
    even_refused: bool,
) -> Result<BootEvidence, Error> {
    let latest =
        latest_joins(log, Filter { node: Some(Filter::name(typed)), ..Filter::default() })?
            .pop_first();
    match latest.filter(|(_, join)| join.tpm().is_some()) {
        Some((node, join)) if join.reason().is_some() && !even_refused => Err(failed(format!(
            "the latest boot of {node} was refused. If you know it to be good, add --refused"
        ))),
        Some((_, join)) => booted(log, &join),
        None => Err(failed(format!(
            "this verifier's audit log has no join of {} with a TPM. With replicas, try the one that it joined through",
            printable(typed)
        ))),
    }
}

fn booted(log: &Log, join: &Record) -> Result<BootEvidence, Error> {
    let tpm = join.tpm().ok_or_else(|| failed("it joined with no TPM"))?;
    let value = |(index, digits): (&u8, &String)| {
        Some((*index, Sha256(hex::decode(digits).ok()?.try_into().ok()?)))
    };
    let events = tokio::task::block_in_place(|| {
        log.sources().attachment(Attachment::EventLog, tpm.event_log)
    })?;
    let missing = || {
        let name = Attachment::EventLog.path(tpm.event_log);
        Error::Usage(format!(
            "{name} was removed or changed, or its machine was over the limit of 8 new event logs a day"
        ))
    };
    Ok((tpm.pcrs.iter().filter_map(value).collect(), events.ok_or_else(missing)?))
}

fn try_on_all(file: &Path, log: &Log, group: Option<&str>) -> Result<Report, Error> {
    let policy = nodeproof_config::tpm::policy(file)?;
    let (mut rows, mut nodes) = (vec![["NODE", "GROUP", "RESULT"].map(String::from)], Vec::new());
    let all = latest_joins(log, Filter::default())?;
    for (node, join) in all.iter().filter(|(_, join)| group.is_none() || group == join.group()) {
        let is_refused = join.reason().is_some();
        let verdict = booted(log, join)
            .and_then(|(pcrs, log)| policy.check(&Boot::recorded(pcrs, &log)).map_err(failed));
        let failure = verdict.err().map(|why| why.to_string());
        let passes = if is_refused { "passes, with the boot that was refused" } else { "passes" };
        rows.push([
            node.clone(),
            printable(join.group().unwrap_or_default()),
            failure.as_deref().map_or(passes.into(), printable),
        ]);
        nodes.push(json!({ "node": join.node(), "group": join.group(), "failure": failure, "was_refused": is_refused }));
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

/// Returns each node's latest join that either succeeded or was refused by a boot policy.
fn latest_joins(log: &Log, filter: Filter) -> Result<BTreeMap<String, Record>, Error> {
    let mut latest = BTreeMap::new();
    log.each(
        &Filter { events: vec!["joined".into(), "refused".into()], ..filter },
        |record, _| {
            if record.reason().is_none_or(|reason| reason == "tpm_policy") {
                latest.insert(printable(record.subject().unwrap_or_default()), record);
            }
            Ok(())
        },
    )?;
    Ok(latest)
}

/// Writes the policy as YAML without serde, so that the output can have comments.
fn to_yaml(Learned { rules, hints, notes }: &Learned) -> String {
    let mut text = "# A boot policy; docs/tpm.md has every key. Comments come from the event log, and are not verified.\n".to_owned();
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
