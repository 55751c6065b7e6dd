//! `audit verify`.

use std::path::PathBuf;

use nodeproof_audit::{ChainReport, Head};
use nodeproof_protocol::printable;
use serde_json::json;

use super::Report;
use crate::Error;
use crate::config::Config;

pub fn verify(
    config: Option<PathBuf>,
    log: Option<PathBuf>,
    heads: &[Head],
) -> Result<Report, Error> {
    let is_typed = log.is_some();
    let path = match log {
        Some(path) => path,
        None => Config::load_without_tpm_files(&config.unwrap_or_default())?.paths.audit,
    };
    // The config's log being gone must fail the check, not look like a slip of the keyboard.
    let is_gone = !is_typed && matches!(path.try_exists(), Ok(false));
    let chains = if is_gone { Vec::new() } else { nodeproof_audit::verify(&path, heads)? };
    let verdict = if chains.iter().any(|chain| chain.damage.is_some()) {
        Err(Error::Failed("the audit log is damaged; keep a copy of it as it is".into()))
    } else if chains.iter().all(|chain| chain.head.seq == 0) {
        Err(Error::Failed(format!(
            "there is no record in {}. If the verifier has run, its log was removed",
            path.display()
        )))
    } else {
        Ok(())
    };
    Ok(Report {
        text: chains.iter().map(describe).collect::<Vec<_>>().join("\n"),
        json: json!({ "ok": verdict.is_ok(), "chains": chains }),
        verdict,
    })
}

/// File names and events come from the log, which may be an attacker's work.
fn describe(chain: &ChainReport) -> String {
    let ChainReport { file, head, events, damage, torn_tail } = chain;
    let file = file.display();
    let mut lines = match damage {
        Some(damage) => vec![format!("{file}: line {} {damage}", head.seq + 1)],
        None => {
            let counts: Vec<_> = events.iter().map(|(event, n)| format!("{n} {event}")).collect();
            let counts = counts.join(", ");
            vec![format!("{file}: intact ({counts})"), format!("  head {head}")]
        }
    };
    if *torn_tail {
        lines.push("  it ends in part of a line, as after a crash or during a write".into());
    }
    lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}
