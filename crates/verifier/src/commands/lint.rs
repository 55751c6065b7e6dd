//! `lint` checks the files that people write. It reads no key and no secret, and makes no call.

use std::path::Path;

use nodeproof_config::yaml::Source;
use nodeproof_config::{Config, Files};
use nodeproof_protocol::printable;
use nodeproof_system::Error;
use serde_json::json;

use super::Report;
use crate::cli::ResourceFiles;

/// Objects are checked against this config if none is given. Its paths are under a name that is no directory.
const LIKE_INSTALLED: &str = "{cluster: any, api: {servers: 198.18.0.1}, kubernetes: {ledger: cluster, resources: true, webhooks: {}}}";

pub fn run(path: Option<&Path>, files: &ResourceFiles) -> Result<Report, Error> {
    let source = path.map_or_else(
        || Ok(Source::new("/dev/null/config".as_ref(), LIKE_INSTALLED.into())),
        Source::read,
    )?;
    let objects = files.read()?;
    let config = Config::with_resources(&source, Files::Read, &objects, |_| Ok(()))?;
    if !objects.is_empty() && !config.has_resources() {
        return Err(Error::file(
            &source.path,
            "it has no `kubernetes.resources: true`, so the objects would have no effect",
        ));
    }
    let machines = nodeproof_inventory::read(&config)?;
    let verdicts = config.verdicts.iter().chain(&machines.verdicts);
    let mut problems = Vec::from_iter(verdicts.filter_map(|((kind, name), verdict)| {
        Some(format!("{kind:?} {}: {}", printable(name), verdict.problem.as_ref()?))
    }));
    let others = Vec::from_iter(
        machines.problems().map(ToString::to_string).filter(|problem| !problems.contains(problem)),
    );
    problems.extend(others);

    let (groups, notes) = (config.policy.groups.len(), &machines.notes);
    let summary = problems.is_empty().then(|| {
        format!(
            "No mistake found. Groups: {groups}. Machines in the inventory: {}.",
            machines.len()
        )
    });
    let lines = problems
        .iter()
        .cloned()
        .chain(notes.iter().map(|note| format!("warning: {note}")))
        .chain(summary);
    Ok(Report {
        text: Vec::from_iter(lines).join("\n"),
        json: json!({ "ok": problems.is_empty(), "problems": problems, "warnings": notes, "groups": groups, "machines": machines.len() }),
        verdict: problems
            .first()
            .map_or(Ok(()), |_| Err(Error::Usage(format!("mistakes: {}", problems.len())))),
    })
}
