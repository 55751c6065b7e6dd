//! `tpm` works on event logs, quotes and endorsement keys in files. It needs no TPM or network.

mod evidence;
mod ima;
pub mod keylime;
mod policy;
mod yaml;

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;
use nodeproof_protocol::printable;
use nodeproof_system::Error;
use nodeproof_tpm::eventlog::Event;
use nodeproof_tpm::{Boot, EventLog, Hash, Pcrs, Quote, Quoted, systemd, tools};
use serde_json::{Value, json};

use super::{Report, table};
use crate::cli::tpm::{Tpm, Verify};

pub async fn run(command: Tpm) -> Result<Report, Error> {
    match command {
        Tpm::Eventlog { file } => eventlog(&file),
        Tpm::Verify(files) => verify(&files),
        Tpm::Endorsement { file, roots, allow_expired } => {
            endorsement(&file, roots.as_deref(), allow_expired)
        }
        Tpm::Policy(command) => policy::run(command).await,
        Tpm::Ima(command) => ima::run(command).await,
    }
}

fn eventlog(path: &Path) -> Result<Report, Error> {
    let bytes = read(path)?;
    let log = EventLog::parse(&bytes)
        .map_err(|problem| Error::Failed(format!("{}: {problem}", path.display())))?;
    let row = |event: &Event| {
        let best = [Hash::Sha256, Hash::Sha384, Hash::Sha1]
            .into_iter()
            .find_map(|hash| event.digest(hash));
        let text: String = event.text().unwrap_or_default().chars().take(100).collect();
        [
            event.number.to_string(),
            event.pcr.to_string(),
            event.type_name(),
            hex::encode(best.unwrap_or_default()),
            printable(&text),
        ]
    };
    let head = ["EVENT", "PCR", "TYPE", "DIGEST", "WHAT THE LOG SAYS"].map(String::from);
    let rows: Vec<_> = [head].into_iter().chain(log.events.iter().map(row)).collect();
    let describe = |event: &Event| {
        let digests: BTreeMap<_, _> =
            event.digests.iter().map(|(hash, digest)| (hash, hex::encode(digest))).collect();
        json!({
            "number": event.number, "pcr": event.pcr, "type": event.type_name(),
            "digests": digests, "text": event.text(), "data": hex::encode(event.data),
        })
    };
    let (text, pcrs) = show(&log.pcrs());
    let events: Vec<_> = log.events.iter().map(describe).collect();
    Ok(Report::done(
        format!("{}\n\n{text}", table(&rows)),
        json!({ "pcrs": pcrs, "events": events }),
    ))
}

fn verify(files: &Verify) -> Result<Report, Error> {
    let key = tools::key(&read(&files.key)?).map_err(|problem| Error::file(&files.key, problem))?;
    let nonce = files.nonce.as_deref().unwrap_or_default();
    let nonce = hex::decode(nonce.trim_start_matches("0x"))
        .map_err(|_| Error::Usage("give --nonce in hex".into()))?;
    let policy = files.policy.as_deref().map(nodeproof_config::tpm::policy).transpose()?;
    let (message, signature) = (read(&files.message)?, read(&files.signature)?);
    let pcr_signature = files.pcr_signature.as_deref().map(read).transpose()?;
    let log_bytes = files
        .eventlog
        .as_deref()
        .map(read)
        .transpose()?
        .map(|log| systemd::complete_log(log, &[], pcr_signature.as_deref()));
    let log = log_bytes.as_deref().map(EventLog::parse).transpose().map_err(failed)?;

    let known = match &files.pcrs {
        Some(path) => pcr_file(path)?,
        None => log.as_ref().map(every_pcr).unwrap_or_default(),
    };
    let quoted = key
        .check_quote(Quote { message: &message, signature: &signature }, &nonce, &known)
        .map_err(failed)?;
    let mut sentences =
        vec!["The key signed these values, with that nonce. The key's owner is not checked."];
    if let Some(policy) = policy {
        policy
            .check(&Boot::quoted(&quoted, log_bytes.as_deref().unwrap_or_default()))
            .map_err(failed)?;
        sentences.push("They meet the policy.");
    } else if let Some(log) = &log {
        check_explained(log, &quoted)?;
        sentences.push("The log explains each of them that it has events for.");
    }
    let (text, pcrs) = show(quoted.pcrs());
    Ok(Report::done(
        format!("{text}\n{}", sentences.join(" ")),
        json!({ "ok": true, "pcrs": pcrs, "reset_count": quoted.counters().reset_count }),
    ))
}

fn check_explained(log: &EventLog, quoted: &Quoted) -> Result<(), Error> {
    let has_events = |index: u8| log.pcrs().values().any(|values| values.contains_key(&index));
    let all = quoted
        .pcrs()
        .iter()
        .flat_map(|(hash, values)| values.iter().map(move |(index, value)| (*hash, *index, value)));
    let logged: Vec<_> = all.filter(|(_, index, _)| has_events(*index)).collect();
    if logged.is_empty() {
        return Err(failed("the log has no event for any PCR that is quoted"));
    }
    logged
        .into_iter()
        .try_for_each(|(hash, index, value)| log.check_explains(hash, index, value))
        .map_err(failed)
}

fn endorsement(path: &Path, roots: Option<&Path>, allows_expired: bool) -> Result<Report, Error> {
    let chain = nodeproof_config::tpm::certificates(path).unwrap_or_default();
    let key = match chain.first() {
        Some(certificate) => nodeproof_tpm::certified_key(certificate),
        None => tools::key(&read(path)?),
    };
    let key =
        key.map_err(|problem| Error::file(path, format!("no certificate or key: {problem}")))?;
    let fingerprint = key.fingerprint().map_err(failed)?;
    let mut text = format!("endorsement_key: {fingerprint}  # {}", key.kind());
    if let Some(roots) = roots {
        let (certificate, intermediates) =
            chain.split_first().ok_or_else(|| Error::file(path, "--roots needs a certificate"))?;
        nodeproof_config::tpm::roots(roots, allows_expired)?
            .check(&key, certificate, &intermediates.concat(), Timestamp::now())
            .map_err(failed)?;
        text += "; it chains to a root";
    }
    Ok(Report::done(
        text,
        json!({ "endorsement_key": fingerprint, "kind": key.kind(), "chains": roots.map(|_| true) }),
    ))
}

fn pcr_file(path: &Path) -> Result<Pcrs, Error> {
    #[derive(serde::Deserialize)]
    struct File {
        pcrs: BTreeMap<Hash, BTreeMap<u8, String>>,
    }
    let bytes = read(path)?;
    if !bytes.trim_ascii_start().starts_with(b"{") {
        return tools::pcrs(&bytes).map_err(|problem| Error::file(path, problem));
    }
    let File { pcrs } =
        serde_json::from_slice(&bytes).map_err(|problem| Error::file(path, problem))?;
    let value =
        |(index, text): (u8, String)| Ok((index, hex::decode(text.trim_start_matches("0x"))?));
    let bank = |(hash, values): (Hash, BTreeMap<_, _>)| {
        Ok((hash, values.into_iter().map(value).collect::<Result<_, hex::FromHexError>>()?))
    };
    pcrs.into_iter()
        .map(bank)
        .collect::<Result<_, hex::FromHexError>>()
        .map_err(|problem| Error::file(path, problem))
}

/// Replays all 24 PCRs, including those that the log leaves at their initial values.
fn every_pcr(log: &EventLog) -> Pcrs {
    let bank = |&hash: &Hash| {
        (hash, (0..24).filter_map(|index| Some((index, log.replay(hash, index).ok()?))).collect())
    };
    log.banks.iter().map(bank).collect()
}

fn show(pcrs: &Pcrs) -> (String, Value) {
    let (mut lines, mut json) = (Vec::new(), json!({}));
    for (hash, values) in pcrs {
        for (index, value) in values {
            lines.push(format!("{hash:<6} {index:>2}  {}", hex::encode(value)));
            json[hash.to_string()][index.to_string()] = hex::encode(value).into();
        }
    }
    (lines.join("\n"), json)
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    std::fs::read(path).map_err(|cause| Error::file(path, cause))
}

fn failed(problem: impl ToString) -> Error {
    Error::Failed(problem.to_string())
}
