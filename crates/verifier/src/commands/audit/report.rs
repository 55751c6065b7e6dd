//! `audit report` writes the HTML report.

use std::io::Write;
use std::path::Path;

use jiff::Timestamp;
use nodeproof_audit::query::Filter;
use nodeproof_audit::query::report::{self, Integrity};
use nodeproof_system::Error;
use serde_json::json;

use super::{Log, verify};
use crate::commands::Report;

/// Writes the report even for a damaged log, with a warning at the top. Returns `None` if the page
/// was written to stdout.
pub async fn run(log: &Log, filter: &Filter, out: &Path) -> Result<Option<Report>, Error> {
    let can_verify = log.config.is_some() || !log.keys.is_empty();
    let (integrity, verdict) = if can_verify {
        let Report { text, verdict, .. } = verify::run(log, &[], false).await?;
        let lines = text
            .lines()
            .map(String::from)
            .chain(verdict.as_ref().err().map(ToString::to_string))
            .collect();
        let is_intact =
            Some(verdict.is_ok()).filter(|_| !matches!(verdict, Err(Error::Temporary(_))));
        (Integrity { is_intact, lines }, verdict)
    } else {
        (
            Integrity {
                is_intact: None,
                lines: vec!["To verify it, give --key or --config.".into()],
            },
            Ok(()),
        )
    };

    let mut page =
        report::Report::new(filter.until.unwrap_or(Timestamp::MAX).min(Timestamp::now()));
    log.each(filter, |record, _| {
        page.add(record);
        Ok(())
    })?;
    let title =
        log.config.as_ref().map_or("a copy of the log", |config| config.policy.cluster.as_str());
    let html = page.to_html(title, &integrity);
    if out == "-" {
        std::io::stdout()
            .write_all(html.as_bytes())
            .map_err(|cause| Error::Failed(format!("cannot print the report: {cause}")))?;
        return verdict.map(|()| None);
    }
    write(out, &html)?;

    let (records, findings) = (page.records(), page.finding_totals());
    let total = format!(
        "Wrote {}. Records: {records}. Findings: {}.",
        out.display(),
        findings.values().sum::<u64>()
    );
    let total =
        if can_verify { total } else { format!("{total} The log was not verified: give --key.") };
    let lines = [total]
        .into_iter()
        .chain(findings.iter().map(|(kind, count)| format!("  {}: {count}", kind.title())));
    let json = json!({ "report": out.to_string_lossy(), "records": records, "findings": findings, "is_intact": integrity.is_intact });
    Ok(Some(Report { text: lines.collect::<Vec<_>>().join("\n"), json, verdict }))
}

/// Refuses to overwrite a file that is not named like an HTML page, so that a typo cannot destroy a
/// key or a log.
fn write(path: &Path, html: &str) -> Result<(), Error> {
    let is_a_page =
        path.extension().is_some_and(|extension| extension == "html" || extension == "htm");
    if !is_a_page && path.metadata().is_ok_and(|file| file.len() > 0) {
        return Err(Error::file(
            path,
            "this file exists and is not an HTML page. Give --out a name that ends in .html",
        ));
    }
    std::fs::write(path, html).map_err(|cause| Error::file(path, cause))
}
