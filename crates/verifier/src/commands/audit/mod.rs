//! The `audit` command locates the log and passes its records to the chosen subcommand.

mod explain;
mod heads;
mod keys;
mod query;
pub mod reconcile;
mod replay;
mod report;
pub mod verify;

use std::io::Write;
use std::ops::ControlFlow;
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nodeproof_audit::query::{Filter, Format};
use nodeproof_audit::{Cursor, Directory, PublicKey, Record, Sources, Store};
use nodeproof_config::{Config, audit};
use nodeproof_protocol::printable;
use nodeproof_server::export::archive::Archive;
use nodeproof_system::Error;
use tokio::task::block_in_place;

use super::Report;
use crate::cli::audit as cli;
use crate::cli::audit::Audit;

/// The locations of a log, with the config and keys needed to verify it.
pub struct Log {
    config: Option<Config>,
    directories: Sources,
    archives: Vec<Arc<Archive>>,
    /// This is true if the locations come from the config and not from `--log`. This replica's
    /// chains must then be complete.
    is_from_config: bool,
    /// These keys come from `--key`.
    keys: Vec<PublicKey>,
}

/// Returns `None` if the subcommand has already printed its output.
pub async fn run(command: Audit, json: bool) -> Result<Option<Report>, Error> {
    let report = match command {
        Audit::Verify { log, head, complete } => {
            verify::run(&Log::open(log).await?, &head, complete).await
        }
        Audit::Query { log, wanted, format, csv, last, follow } => {
            let format = match format {
                Some(cli::Format::Csv) => Format::Csv,
                Some(cli::Format::Jsonl) => Format::JsonLines,
                Some(cli::Format::Table) => Format::Table,
                None if csv => Format::Csv,
                None if !json => Format::Table,
                _ if follow => Format::JsonLines,
                _ => Format::Json,
            };
            let filter = wanted.filter()?;
            return query::run(&Log::checked(log).await?, &filter, format, last, follow)
                .map(|()| None);
        }
        Audit::Export { log, wanted, follow, .. } => {
            let filter = wanted.filter()?;
            return query::run(&Log::checked(log).await?, &filter, Format::Ocsf, None, follow)
                .map(|()| None);
        }
        Audit::Explain { subject, log } => explain::run(&Log::checked(log).await?, &subject),
        Audit::Reconcile { log, api_audit_log } => {
            reconcile::run(&Log::checked(log).await?, &api_audit_log).await
        }
        Audit::Replay { log, policy, wanted } => {
            replay::run(&Log::checked(log).await?, policy.as_deref(), wanted.filter()?)
        }
        Audit::Report { log, out, wanted } => {
            return report::run(&Log::open(log).await?, &wanted.filter()?, &out).await;
        }
        Audit::Keys(config) => keys::print(&config.path).await,
        Audit::Retire { chain, config, note } => keys::retire(&config.path, &chain, note).await,
    };
    report.map(Some)
}

impl Log {
    pub async fn open(cli::Log { config, places, keys }: cli::Log) -> Result<Self, Error> {
        let config = config.as_deref().map(Config::load_without_tpm_files).transpose()?;
        let own_archive = config.as_ref().and_then(|config| config.audit.archive.clone());
        let (mut directories, mut buckets) = (Vec::new(), Vec::new());
        for place in &places {
            match place.to_str().filter(|text| text.contains("://")).map(audit::Archive::at) {
                Some(Ok(named)) => buckets.push(audit::Archive {
                    path: named.path.clone(),
                    ..own_archive.clone().unwrap_or(named)
                }),
                Some(Err(problem)) => return Err(Error::file(place, problem)),
                None if place.is_file()
                    && place.extension().is_none_or(|extension| extension != "jsonl") =>
                {
                    return Err(Error::file(
                        place,
                        "a log's files end in .jsonl. Give its directory, or unpack this",
                    ));
                }
                None => directories.push(place.clone()),
            }
        }
        if let Some(config) = config.as_ref().filter(|_| places.is_empty()) {
            // A missing directory is skipped here, so that it fails verification instead of being
            // reported as a mistyped path.
            directories.extend(
                Some(config.paths.audit.clone())
                    .filter(|path| !matches!(path.try_exists(), Ok(false))),
            );
            buckets.extend(own_archive);
        }
        let mut archives = Vec::new();
        for bucket in &buckets {
            archives.push(Arc::new(Archive::connect(bucket).await?));
        }
        let keys: Result<Vec<_>, _> = keys.iter().map(|path| PublicKey::read_all(path)).collect();
        Ok(Self {
            config,
            directories: Sources(
                directories
                    .iter()
                    .map(|path| Arc::new(Directory::at(path)) as Arc<dyn Store>)
                    .collect(),
            ),
            archives,
            is_from_config: places.is_empty(),
            keys: keys?.concat(),
        })
    }

    /// Opens the log. If `--key` was given, this fails unless the log verifies.
    async fn checked(flags: cli::Log) -> Result<Self, Error> {
        let log = Self::open(flags).await?;
        if !log.keys.is_empty() {
            let Report { text, verdict, .. } = verify::run(&log, &[], false).await?;
            verdict.inspect_err(|_| print_to_stderr(&text))?;
        } else if block_in_place(|| log.sources().chains())?.is_empty() {
            return Err(Error::Failed(
                "there is no audit log there; check --config or --log".into(),
            ));
        }
        for place in block_in_place(|| log.sources().unreadable_files())? {
            print_to_stderr(&printable(&format!(
                "warning: {place} was skipped; unpack it, or restore its original name"
            )));
        }
        Ok(log)
    }

    pub fn sources(&self) -> Sources {
        let archives = self.archives.iter().map(|archive| archive.clone() as Arc<dyn Store>);
        Sources(self.directories.0.iter().cloned().chain(archives).collect())
    }

    /// Calls `take` on each matching record, in time order.
    pub fn each(
        &self,
        filter: &Filter,
        mut take: impl FnMut(Record, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let bar = progress("reading", &[self.sources()])?;
        self.each_past(&mut Cursor::default(), filter, &bar, &mut take)
    }

    fn each_past(
        &self,
        cursor: &mut Cursor,
        filter: &Filter,
        bar: &ProgressBar,
        mut take: impl FnMut(Record, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (mut result, mut unparsed) = (Ok(()), 0);
        let parse_line = |line: &[u8]| {
            match Record::parse(line) {
                Some(record) if filter.matches(&record) => result = take(record, line),
                Some(_) => {}
                None => unparsed += 1,
            }
            if result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let skipped = block_in_place(|| {
            self.sources().read(cursor, &filter.prefilter(), &|bytes| bar.inc(bytes), parse_line)
        })?;
        if let unreadable @ 1.. = skipped + unparsed {
            bar.suspend(|| print_to_stderr(&format!("warning: lines skipped because they are not audit records: {unreadable}. Run `nodeproof audit verify`")));
        }
        result
    }
}

/// Returns a progress bar that appears only on a terminal and is cleared when dropped.
pub fn progress(doing: &'static str, places: &[Sources]) -> Result<ProgressBar, Error> {
    let bytes = block_in_place(|| places.iter().map(Sources::size).sum::<Result<u64, _>>())?;
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}")
        .expect("the template is valid");
    Ok(ProgressBar::new(bytes)
        .with_style(style)
        .with_message(doing)
        .with_finish(ProgressFinish::AndClear))
}

/// Prints to stderr, so that the text does not mix with the command's output.
fn print_to_stderr(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}
