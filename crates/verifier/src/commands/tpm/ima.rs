//! Implements `tpm ima learn` and `tpm ima import`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nodeproof_audit::{Attachment, AttestationEvidence, Event, Record};
use nodeproof_decision::HealthState;
use nodeproof_system::Error;
use nodeproof_tpm::Sha256;
use nodeproof_tpm::ima::{self, Entry, FileDigest, Position, Rules};
use serde_json::json;
use walkdir::WalkDir;

use super::evidence::{self, Kind};
use super::{failed, keylime, read, yaml};
use crate::cli::tpm::Ima;
use crate::commands::Report;
use crate::commands::audit::Log;

const LISTS: Kind = Kind {
    events: &["attestation_changed"],
    counts: |record| evidence_in(record).is_some(),
    has_evidence: |record| evidence_in(record).is_some_and(|evidence| evidence.ima.is_some()),
    is_refused: |record| matches!(&record.event, Event::AttestationChanged(change) if change.health.as_ref().is_some_and(|health| health.state == HealthState::Bad)),
    lacking: [
        "no IMA list of",
        "yet. Its group needs an `ima` section, and it must run nodeproof-resident",
    ],
};

/// Each file's digest and path. `None` stands for a violation.
type Files = Vec<Option<(FileDigest, String)>>;

pub async fn run(command: Ima) -> Result<Report, Error> {
    let mut notes = Vec::new();
    let (mut rules, files) = match command {
        Ima::Learn { good, root, list, add_to } => {
            let earlier = add_to.as_deref().map(nodeproof_config::tpm::ima_policy).transpose()?;
            let mut files =
                evidence::of_good(good, &LISTS, &mut notes, quoted_files).await?.concat();
            let earlier_paths = add_to.as_deref().map(commented).transpose()?.unwrap_or_default();
            files.extend(
                earlier_paths
                    .into_iter()
                    .filter(|(digest, _)| {
                        earlier
                            .as_ref()
                            .is_some_and(|policy| policy.rules().digests.contains(digest))
                    })
                    .map(Some),
            );
            for path in &list {
                files.extend(owned(&ima::files_in(&read(path)?).map_err(|problem| {
                    Error::file(
                        path,
                        format!("{problem}; give binary_runtime_measurements, with no suffix"),
                    )
                })?));
            }
            for directory in &root {
                files.extend(programs_under(directory)?);
            }
            (earlier.map(|policy| policy.rules().clone()).unwrap_or_default(), files)
        }
        Ima::Import { file } => {
            let text =
                nodeproof_system::text::read(&file).map_err(|cause| Error::file(&file, cause))?;
            let imported = keylime::import(&text).map_err(|problem| Error::file(&file, problem))?;
            notes = imported.notes;
            (
                Rules { signed_by: imported.keys, ..Rules::default() },
                imported.files.into_iter().map(Some).collect(),
            )
        }
    };
    if files.contains(&None) && !rules.allow_violations {
        notes.push(
            "a list has violations, which this policy does not allow; see `allow_violations`"
                .into(),
        );
    }
    let paths = BTreeMap::from_iter(files.into_iter().flatten());
    rules.digests.extend(paths.keys().cloned());
    rules.version = Some(1);
    let (text, json) =
        (yaml::ima_policy(&rules, &paths, &notes), json!({ "policy": rules, "notes": notes }));
    if ima::Policy::try_from(rules).map_err(failed)?.allows_nothing() {
        return Err(failed("there is no file to allow in what was given"));
    }
    Ok(Report::done(text, json))
}

/// Returns the paths that a policy file has as comments, so that a new version keeps them.
fn commented(policy: &Path) -> Result<Vec<(FileDigest, String)>, Error> {
    let text = nodeproof_system::text::read(policy).map_err(|cause| Error::file(policy, cause))?;
    let entry = |line: &str| {
        let (digest, path) = line.trim().strip_prefix("- ")?.split_once(" # ")?;
        Some((digest.trim().to_owned().try_into().ok()?, path.into()))
    };
    Ok(text.lines().filter_map(entry).collect())
}

fn evidence_in(record: &Record) -> Option<&AttestationEvidence> {
    let Event::AttestationChanged(change) = &record.event else { return None };
    change.evidence.as_ref()
}

/// Entries that the quote does not cover are left out.
fn quoted_files(log: &Log, record: &Record) -> Result<Files, Error> {
    let quoted = || {
        let evidence = evidence_in(record)?;
        Some((evidence.ima?, Sha256::from_slice(&evidence.pcrs.get(usize::from(ima::PCR))?.0)?))
    };
    let (hash, value) = quoted().ok_or_else(|| failed("the record has no IMA list"))?;
    let list = evidence::attachment(log, Attachment::ImaList, hash)?;
    let (_, entries) = Position::START.advance(&list, value).map_err(failed)?;
    Ok(owned(entries.get(1..).unwrap_or_default()))
}

fn owned(entries: &[Entry]) -> Files {
    let own = |entry: &Entry| match entry {
        Entry::File { digest, path, .. } => {
            Some((digest.clone(), String::from_utf8_lossy(path).into()))
        }
        Entry::Violation => None,
    };
    entries.iter().map(own).collect()
}

/// Links are not followed, since an image's absolute links would lead out of it.
fn programs_under(root: &Path) -> Result<Files, Error> {
    let mut files = Vec::new();
    for entry in WalkDir::new(root).same_file_system(true) {
        let entry = entry.map_err(|cause| Error::file(root, cause))?;
        let path = entry.path();
        if entry.file_type().is_file()
            && is_program(path).map_err(|cause| Error::file(path, cause))?
        {
            let name = Path::new("/").join(path.strip_prefix(root).unwrap_or(path));
            files.push(Some((Sha256::of(&read(path)?).into(), name.display().to_string())));
        }
    }
    Ok(files)
}

/// A library need not be executable, and a kernel module may be compressed.
fn is_program(path: &Path) -> io::Result<bool> {
    let (file, mut start) = (File::open(path)?, Vec::new());
    let is_executable = file.metadata()?.permissions().mode() & 0o111 != 0;
    file.take(4).read_to_end(&mut start)?;
    Ok(is_executable
        || start == b"\x7fELF"
        || path.with_extension("").extension().is_some_and(|inner| inner == "ko"))
}
