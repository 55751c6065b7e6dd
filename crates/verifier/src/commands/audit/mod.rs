//! The `audit` command locates the log and passes its records to the chosen subcommand.

mod explain;
mod heads;
mod keys;
mod query;
pub mod reconcile;
mod replay;
mod report;
pub mod verify;

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nodeproof_audit::query::{Filter, Format};
use nodeproof_audit::{Cursor, Directory, PublicKey, Record, Sources, Store};
use nodeproof_config::{Config, Files, audit};
use nodeproof_protocol::printable;
use nodeproof_server::audit::copy::{ClusterCopy, REPLICAS};
use nodeproof_server::enforcement;
use nodeproof_server::export::archive::Archive;
use nodeproof_system::Error;
use tokio::task::block_in_place;

use super::{Report, config, print_to_stderr};
use crate::cli::audit::Audit;
use crate::cli::{ResourceFiles, audit as cli};

/// The locations of a log, with the config and keys needed to verify it.
pub struct Log {
    config: Option<Config>,
    directories: Sources,
    archives: Vec<Arc<Archive>>,
    /// The copies of the other replicas' chains: on this host, and in the cluster.
    replicas: Sources,
    /// This is true if the locations come from the config and not from `--log`. This replica's
    /// chains must then be complete.
    is_from_config: bool,
    /// These keys come from `--key`.
    keys: Vec<PublicKey>,
}

/// Whose records a command reads.
#[derive(PartialEq)]
enum Scope {
    Host,
    Cluster,
}

/// Returns `None` if the subcommand has already printed its output.
pub async fn run(command: Audit, json: bool) -> Result<Option<Report>, Error> {
    let report = match command {
        Audit::Verify { log, head, complete } => {
            let log = Log::open(log).await?;
            // Away from the verifiers' hosts, the copy in the cluster is all that there is.
            let is_away = log.config.as_ref().is_some_and(Config::is_from_cluster);
            verify::run(&if is_away { log.with_replicas().await? } else { log }, &head, complete)
                .await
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
            return query::run(
                &Log::checked(log, Scope::Cluster).await?,
                &filter,
                format,
                last,
                follow,
            )
            .map(|()| None);
        }
        Audit::Export { log, wanted, follow, .. } => {
            let filter = wanted.filter()?;
            return query::run(
                &Log::checked(log, Scope::Cluster).await?,
                &filter,
                Format::Ocsf,
                None,
                follow,
            )
            .map(|()| None);
        }
        Audit::Explain { subject, log } => {
            explain::run(&Log::checked(log, Scope::Cluster).await?, &subject)
        }
        Audit::Reconcile { log, api_audit_log } => {
            let path =
                log.config.path().filter(|_| log.places.is_empty() || log.config.config.is_some());
            let mut log = Log::checked(log, Scope::Cluster).await?;
            log.config = match path {
                Some(path) => Some(
                    config::with_resources(&path, Files::Skipped, &ResourceFiles::default())
                        .await?,
                ),
                // A config from the cluster must not choose which clouds this host calls.
                None => None,
            };
            reconcile::run(&log, &api_audit_log).await
        }
        Audit::Replay { log, policy, resources, wanted } => {
            let proposed =
                match policy.or_else(|| resources.filenames.first().and(log.config.path())) {
                    Some(path) => {
                        Some(config::with_resources(&path, Files::Read, &resources).await.map_err(
                            |error| {
                                error.clone().reworded(format!(
                                    "--policy takes a whole nodeproof.yaml: {error}"
                                ))
                            },
                        )?)
                    }
                    None if resources.filenames.is_empty() => None,
                    None => return Err(Error::Usage("-f needs --policy or --config".into())),
                };
            replay::run(&Log::checked(log, Scope::Host).await?, proposed.as_ref(), wanted.filter()?)
        }
        Audit::Report { log, out, wanted } => {
            return report::run(
                &Log::open(log).await?.with_replicas().await?,
                &wanted.filter()?,
                &out,
            )
            .await;
        }
        Audit::Keys(config) => keys::print(&config.load_alone().await?).await,
        Audit::Retire { chain, config, note } => keys::retire(&config.path, &chain, note).await,
    };
    report.map(Some)
}

impl Log {
    pub async fn open(cli::Log { config, places, keys }: cli::Log) -> Result<Self, Error> {
        let is_named = config.config.is_some()
            || config.kubeconfig.kubeconfig.is_some()
            || config.kubeconfig.context.is_some();
        Self::of(
            if places.is_empty() || is_named { Some(config.load_alone().await?) } else { None },
            places,
            keys,
        )
        .await
    }

    pub(super) async fn of(
        config: Option<Config>,
        places: Vec<PathBuf>,
        keys: Vec<PathBuf>,
    ) -> Result<Self, Error> {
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
            replicas: Sources::default(),
            is_from_config: places.is_empty(),
            keys: keys?.concat(),
        })
    }

    /// Adds the other replicas' records, unless `--log` says what to read.
    pub(super) async fn with_replicas(mut self) -> Result<Self, Error> {
        let Some(config) = self
            .config
            .as_ref()
            .filter(|config| self.is_from_config && config.has_ledger_in_cluster())
        else {
            return Ok(self);
        };
        let kept = config.paths.audit.join(REPLICAS);
        self.replicas
            .0
            .extend(kept.is_dir().then(|| Arc::new(Directory::at(&kept)) as Arc<dyn Store>));
        let in_cluster = async {
            let Some(copy) = ClusterCopy::of(config, enforcement::connect(config).await?.as_ref())
            else {
                return Ok(None);
            };
            copy.check().await.map(|()| Some(Arc::new(copy) as Arc<dyn Store>))
        };
        match in_cluster.await {
            Ok(copy) => self.replicas.0.extend(copy),
            Err(error) if config.is_from_cluster() => return Err(error),
            Err(error) => print_to_stderr(&format!(
                "warning: the other replicas' newest records are left out: {error}"
            )),
        }
        for (chain, files) in block_in_place(|| self.sources().chains())? {
            if config.is_from_cluster() && files.first().is_some_and(|first| first.number > 1) {
                print_to_stderr(&format!(
                    "warning: the oldest records of {chain} are only on the verifiers' hosts"
                ));
            }
        }
        Ok(self)
    }

    /// Opens the log. If `--key` was given, this fails unless the log verifies.
    async fn checked(flags: cli::Log, scope: Scope) -> Result<Self, Error> {
        let log = Self::open(flags).await?;
        let log = if scope == Scope::Cluster { log.with_replicas().await? } else { log };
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
        Sources(
            self.directories
                .0
                .iter()
                .cloned()
                .chain(archives)
                .chain(self.replicas.0.clone())
                .collect(),
        )
    }

    /// Calls `take` on each replica's records of one event, from `within` ago until now. The archive
    /// is not read.
    pub async fn each_recent(
        mut config: Config,
        event: &str,
        within: jiff::SignedDuration,
        take: impl FnMut(Record, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        config.audit.archive = None;
        let since = Some(jiff::Timestamp::now() - within);
        let filter = Filter { events: vec![event.into()], since, ..Filter::default() };
        Self::of(Some(config), Vec::new(), Vec::new())
            .await?
            .with_replicas()
            .await?
            .each(&filter, take)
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

    /// Returns the last `count` matching records before the cursor, in time order.
    fn last(
        &self,
        count: usize,
        cursor: &Cursor,
        filter: &Filter,
        bar: &ProgressBar,
    ) -> Result<Vec<(Record, Vec<u8>)>, Error> {
        let mut found = Vec::new();
        let read = |take: TakeLine| {
            self.sources().read_backwards(
                cursor,
                &filter.prefilter(),
                &|bytes| bar.inc(bytes),
                take,
            )
        };
        each_match(read, filter, bar, |record, line| {
            found.extend((found.len() < count).then(|| (record, line.to_vec())));
            if found.len() < count { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        found.reverse();
        Ok(found)
    }

    fn each_past(
        &self,
        cursor: &mut Cursor,
        filter: &Filter,
        bar: &ProgressBar,
        mut take: impl FnMut(Record, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut result = Ok(());
        let read = |take: TakeLine| {
            self.sources().read(cursor, &filter.prefilter(), &|bytes| bar.inc(bytes), take)
        };
        each_match(read, filter, bar, |record, line| {
            result = take(record, line);
            if result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        result
    }
}

type TakeLine<'a> = &'a mut dyn FnMut(&[u8]) -> ControlFlow<()>;

/// Calls `take` on each matching record among the lines that `read` gives, and warns of those that are no records.
fn each_match(
    read: impl FnOnce(TakeLine) -> Result<u64, nodeproof_audit::Error>,
    filter: &Filter,
    bar: &ProgressBar,
    mut take: impl FnMut(Record, &[u8]) -> ControlFlow<()>,
) -> Result<(), Error> {
    let mut unparsed = 0;
    let mut parse_line = |line: &[u8]| match Record::parse(line) {
        Some(record) if filter.matches(&record) => take(record, line),
        other => {
            unparsed += u64::from(other.is_none());
            ControlFlow::Continue(())
        }
    };
    if let unreadable @ 1.. = block_in_place(|| read(&mut parse_line))? + unparsed {
        bar.suspend(|| print_to_stderr(&format!("warning: lines skipped because they are not audit records: {unreadable}. Run `nodeproof audit verify`")));
    }
    Ok(())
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
