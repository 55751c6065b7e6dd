//! Implements `tpm policy learn` and `tpm policy try`, using the evidence in the audit log.

use std::collections::BTreeMap;
use std::path::Path;

use nodeproof_audit::{Attachment, Record};
use nodeproof_config::yaml::Source;
use nodeproof_protocol::printable;
use nodeproof_system::Error;
use nodeproof_tpm::{Boot, EventLog, Hash, Learned, Sha256, SigningKey};
use serde_json::json;

use super::evidence::{self, Kind};
use super::yaml;
use super::{every_pcr, failed, read};
use crate::cli::tpm::Policy;
use crate::commands::audit::Log;
use crate::commands::{Report, table};

/// PCR values, and the event log that came with them.
type BootEvidence = (BTreeMap<u8, Sha256>, Vec<u8>);

/// A join that either succeeded or was refused by a boot policy.
const JOINS: Kind = Kind {
    events: &["joined", "refused"],
    counts: |join| join.reason().is_none_or(|reason| reason == "tpm_policy"),
    has_evidence: |join| join.tpm().is_some(),
    is_refused: |join| join.reason().is_some(),
    lacking: ["no join of", "with a TPM"],
};

pub async fn run(command: Policy) -> Result<Report, Error> {
    match command {
        Policy::Learn { good, eventlog, signed_by, pcrs } => {
            let keys = signed_by
                .iter()
                .map(|path| {
                    SigningKey::try_from(Source::read(path)?.text)
                        .map_err(|problem| Error::file(path, problem))
                })
                .collect::<Result<_, _>>()?;
            let mut notes = Vec::new();
            let mut all = evidence::of_good(good, &JOINS, &mut notes, booted).await?;
            for path in &eventlog {
                all.push(boot_from_event_log(path)?);
            }
            let boots =
                Vec::from_iter(all.iter().map(|(values, log)| Boot::recorded(values.clone(), log)));
            let mut learned = Learned::from_boots(&boots, &pcrs, keys).map_err(failed)?;
            learned.notes.extend(notes);
            Ok(Report::done(
                yaml::boot_policy(&learned),
                json!({ "policy": learned.rules, "notes": learned.notes }),
            ))
        }
        Policy::Try { file, config, group } => {
            try_on_all(&file, &evidence::open(config).await?, group.as_deref())
        }
    }
}

fn boot_from_event_log(path: &Path) -> Result<BootEvidence, Error> {
    let log = read(path)?;
    let values = every_pcr(&EventLog::parse(&log).map_err(failed)?).remove(&Hash::Sha256);
    let values = values
        .ok_or_else(|| failed(format!("{}: this log has no SHA-256 bank", path.display())))?
        .into_iter();
    Ok((
        values.filter_map(|(index, value)| Some((index, Sha256(value.try_into().ok()?)))).collect(),
        log,
    ))
}

fn booted(log: &Log, join: &Record) -> Result<BootEvidence, Error> {
    let tpm = join.tpm().ok_or_else(|| failed("it joined with no TPM"))?;
    let value = |(index, digits): (&u8, &String)| {
        Some((*index, Sha256(hex::decode(digits).ok()?.try_into().ok()?)))
    };
    Ok((
        tpm.pcrs.iter().filter_map(value).collect(),
        evidence::attachment(log, Attachment::EventLog, tpm.event_log)?,
    ))
}

fn try_on_all(file: &Path, log: &Log, group: Option<&str>) -> Result<Report, Error> {
    let policy = nodeproof_config::tpm::policy(file)?;
    let (mut rows, mut nodes) = (vec![["NODE", "GROUP", "RESULT"].map(String::from)], Vec::new());
    let all = evidence::latest(log, &JOINS, None)?;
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
        _ if nodes.is_empty() => Err(failed("the audit log has no such join; check any --group")),
        0 => Ok(()),
        count => Err(failed(format!("nodes that would fail: {count} of {}", nodes.len()))),
    };
    Ok(Report { text: table(&rows), json: json!(nodes), verdict })
}
