//! These are the audit log's background tasks in `serve`. Each task has its own loop, so a slow or
//! failing task does not delay the others.

pub mod archive;
mod retention_clock;
pub mod sinks;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use nodeproof_audit::{Checkpoint, LogDir, Role};
use nodeproof_config::{Config, audit};
use nodeproof_kubernetes::Cluster;
use nodeproof_ledger::Ledger;
use nodeproof_ratelimit::{Busy, RateLimiter};
use nodeproof_system::{Backoff, Clock, Error};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::archive::{Archive, Uploader};
use self::retention_clock::RetentionClock;
use self::sinks::{Sink, Webhook};
use crate::audit::copy::ClusterCopy;
use crate::audit::{AuditWriter, Writer, attachments, blocking, heads};
use crate::restore::Recovery;

/// The head is saved in the ledger within this time after a record is written.
const PERIOD: Duration = Duration::from_secs(5);
/// A command saves its own head within this time after writing its record.
const COMMAND_TIME: Duration = Duration::from_secs(2);
const SINK_PERIOD: Duration = Duration::from_millis(250);
const COPY_PERIOD: Duration = Duration::from_secs(2);
/// An API server's cache can stay wrong, as when etcd is restored under it. So a verifier bypasses it this often.
const UNCACHED_COPY_PERIOD: Duration = Duration::from_mins(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const CHECKPOINT_PERIOD: Duration = Duration::from_secs(60);
/// These two timeouts apply at shutdown. Unfinished work is done at the next start.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);
const SHUTDOWN_UPLOAD_TIMEOUT: Duration = Duration::from_secs(15);

pub struct AuditTasks {
    settings: audit::Audit,
    home: LogDir,
    audit_writer: Arc<AuditWriter>,
    ledger: Arc<dyn Ledger>,
    recovery: Arc<Recovery>,
    /// This is present only if the config sets a retention period.
    retention_clock: Option<Mutex<RetentionClock>>,
    clock: Clock,
    chains: [ChainState; 2],
    uploader: Option<Mutex<Uploader>>,
    copy: Option<ClusterCopy>,
    sinks: Vec<Sink>,
}

struct ChainState {
    name: String,
    writer: Writer,
    /// The archive has this many of the chain's records.
    archived: AtomicU64,
    in_ledger: Mutex<Option<Checkpoint>>,
    in_archive: Mutex<Option<(Checkpoint, Instant)>>,
}

impl AuditTasks {
    /// Call this before the first record is written, because a new sink starts at the current end
    /// of the log. It makes no network requests.
    pub async fn new(
        config: &Config,
        cluster: Option<&Cluster>,
        audit_writer: Arc<AuditWriter>,
        ledger: Arc<dyn Ledger>,
        recovery: Arc<Recovery>,
        clock: Clock,
    ) -> Result<Self, Error> {
        let (settings, home) = (config.audit.clone(), audit_writer.home.clone());
        let for_commands = LogDir {
            stamp: nodeproof_audit::WriterInfo { policy: None, ..home.stamp.clone() },
            ..home.clone()
        };
        let writers = [
            (Role::Verifier, Writer::Live(audit_writer.log.clone())),
            (Role::Admin, Writer::Admin(for_commands)),
        ];
        let chains = writers.map(|(role, writer)| ChainState {
            name: home.chain(role),
            writer,
            archived: 0.into(),
            in_ledger: None.into(),
            in_archive: None.into(),
        });
        let archive = OptionFuture::from(settings.archive.as_ref().map(Archive::connect))
            .await
            .transpose()?;
        let mut sinks = Vec::new();
        if settings.stdout {
            sinks.push(Sink::stdout(&home.directory)?);
        }
        if let Some(webhook) = &settings.webhook {
            sinks.push(Sink::webhook(
                &home.directory,
                Webhook::new(webhook, &config.policy.cluster)?,
            )?);
        }
        let uploader = archive.map(|archive| Uploader::new(archive).into());
        // The host's clock may already be wrong at startup, so the retention clock starts from the
        // previous run's last record.
        let first = home.end(&home.chain(Role::Verifier))?.map_or(clock.now(), |(_, time)| time);
        let open =
            |_| RetentionClock::open(config.paths.state.join("retention.json"), first).into();
        let retention_clock = settings.retention.map(open);
        Ok(Self {
            settings,
            home,
            audit_writer,
            ledger,
            recovery,
            retention_clock,
            clock,
            chains,
            uploader,
            copy: ClusterCopy::of(config, cluster),
            sinks,
        })
    }

    pub async fn run(&self, until: &CancellationToken) {
        let period = PERIOD.min(self.settings.segment_age);
        let archive = self
            .uploader
            .as_ref()
            .map(|uploader| self.repeat("archive", period, || self.archive(uploader, false)));
        let sinks = self.sinks.iter().map(|sink| {
            self.repeat(sink.name(), SINK_PERIOD, || sink.deliver(&self.audit_writer.log))
        });
        let retention =
            self.settings.retention.zip(self.retention_clock.as_ref()).map(|(retention, clock)| {
                self.repeat("retention", period, move || self.prune(retention, clock))
            });
        let copy = self.copy.as_ref().map(|copy| Box::pin(self.keep_exchanging(copy)));
        let all = async {
            tokio::join!(
                self.repeat("rotation", period, || self.rotate(self.settings.segment_age)),
                self.repeat("ledger", period, || self.keep_heads()),
                OptionFuture::from(retention),
                OptionFuture::from(copy),
                OptionFuture::from(archive),
                join_all(sinks),
            )
        };
        until.run_until_cancelled(all).await;
    }

    /// Runs the tasks one last time at shutdown. Call this after the last record is written.
    pub async fn finish(&self) {
        let archive = async |uploader| {
            let closed = self.rotate(Duration::ZERO).await;
            self.archive(uploader, true).await.and(closed)
        };
        let elsewhere = async {
            if let Some(uploader) = &self.uploader {
                last("archive", SHUTDOWN_UPLOAD_TIMEOUT, archive(uploader)).await;
            }
            last("ledger", SHUTDOWN_TIMEOUT, self.keep_heads()).await;
        };
        let sinks = self
            .sinks
            .iter()
            .map(|sink| last(sink.name(), SHUTDOWN_TIMEOUT, sink.deliver(&self.audit_writer.log)));
        let copy =
            self.copy.as_ref().map(|copy| last("cluster", SHUTDOWN_TIMEOUT, self.upload(copy)));
        tokio::join!(elsewhere, OptionFuture::from(copy), join_all(sinks));
    }

    async fn repeat<F: Future<Output = Result<(), Error>>>(
        &self,
        job: &'static str,
        period: Duration,
        round: impl Fn() -> F,
    ) {
        let (mut backoff, mut failure) = (Backoff::new(2 * period, LONGEST_PAUSE), None);
        loop {
            let now = round().await.err().map(|error| error.to_string());
            self.audit_writer.metrics.audit_job(job, now.is_none());
            match (&failure, &now) {
                (_, Some(cause)) if failure != now => {
                    tracing::warn!("audit {job}: {cause}; trying again")
                }
                (Some(_), None) => tracing::info!("audit {job}: caught up"),
                _ => {}
            }
            failure = now;
            if failure.is_some() {
                backoff.wait().await
            } else {
                backoff.reset();
                sleep(period).await
            }
        }
    }

    /// Returns the chains that exist. The admin chain exists only once a command has written to it.
    fn existing_chains(&self) -> Result<Vec<&ChainState>, Error> {
        let has_commands = !self.home.segments(&self.chains[1].name)?.is_empty();
        Ok(self.chains.iter().take(1 + usize::from(has_commands)).collect())
    }

    async fn upload(&self, copy: &ClusterCopy) -> Result<(), Error> {
        for ChainState { name, writer, .. } in self.existing_chains()? {
            copy.upload(&self.home, name, writer).await?;
        }
        Ok(())
    }

    async fn keep_exchanging(&self, copy: &ClusterCopy) {
        let (cached, uncached) = (copy.cached(), RateLimiter::new(UNCACHED_COPY_PERIOD, 1));
        let round = || async {
            match uncached.try_acquire() {
                Ok(()) => self.exchange(copy).await.inspect_err(|_| uncached.refund()),
                Err(Busy) => self.exchange(&cached).await,
            }
        };
        self.repeat("cluster", COPY_PERIOD, round).await
    }

    async fn exchange(&self, copy: &ClusterCopy) -> Result<(), Error> {
        self.upload(copy).await?;
        // This verifier's own joins need the space more.
        if !self.audit_writer.is_disk_low() {
            copy.download(&self.home).await?;
        }
        let expired_before = match self.settings.retention.zip(self.retention_clock.as_ref()) {
            Some((retention, clock)) => Some(
                clock.lock().await.read(self.clock.now(), Instant::now().into_std()) - retention,
            ),
            None => None,
        };
        copy.prune(&self.home, self.clock.now(), expired_before).await
    }

    async fn keep_heads(&self) -> Result<(), Error> {
        self.recovery.catch_up().await?;
        for ChainState { writer, archived, in_ledger, .. } in self.existing_chains()? {
            let mut known = in_ledger.lock().await;
            if self.ledger_is_behind(writer, known.as_ref()).await? {
                self.recovery.apply_log().await?;
            }
            *known = Some(
                heads::keep(writer, &*self.ledger, archived.load(Ordering::Relaxed), known.clone())
                    .await?,
            );
        }
        Ok(())
    }

    /// A watch can show a restore late. To save a head before then would hide what the restore undid,
    /// so the stored head is looked at too.
    async fn ledger_is_behind(
        &self,
        writer: &Writer,
        saved: Option<&Checkpoint>,
    ) -> Result<bool, Error> {
        let head = writer.with(|chain| Ok(chain.head().clone())).await?;
        if saved.is_some_and(|saved| saved.head == head) {
            return Ok(false);
        }
        let is_before = async |seq| {
            let stored = self.ledger.checkpoint(&head.chain).await?.value;
            Ok::<_, Error>(stored.map_or(0, |stored| stored.head.seq) < seq)
        };
        match (writer, saved) {
            (Writer::Live(_), None) => Ok(false),
            (Writer::Live(_), Some(saved)) => is_before(saved.head.seq).await,
            (Writer::Admin(_), _) if !is_before(head.seq).await? => Ok(false),
            (Writer::Admin(_), _) => {
                sleep(COMMAND_TIME).await;
                is_before(head.seq).await
            }
        }
    }

    async fn rotate(&self, age: Duration) -> Result<(), Error> {
        let now = self.clock.now();
        for ChainState { writer, .. } in self.existing_chains()? {
            let is_due = move |since| age.is_zero() || since <= now - age;
            writer
                .with(move |chain| {
                    if chain.open_since()?.is_some_and(is_due) {
                        chain.close_segment()
                    } else {
                        Ok(())
                    }
                })
                .await?;
        }
        Ok(())
    }

    async fn prune(&self, retention: Duration, clock: &Mutex<RetentionClock>) -> Result<(), Error> {
        let now = clock.lock().await.read(self.clock.now(), Instant::now().into_std());
        // The heads are saved first. Otherwise the ledger would seem to be missing the changes in
        // the removed records.
        if let Err(error) = self.keep_heads().await
            && !self.audit_writer.is_disk_full()
        {
            return Err(error);
        }
        for ChainState { name, writer, archived, .. } in self.existing_chains()? {
            let archived = self.uploader.as_ref().map(|_| archived.load(Ordering::Relaxed));
            let (home, name, writer) = (self.home.clone(), name.clone(), writer.clone());
            let work = blocking(move || {
                let record = |event| writer.blocking_with(|chain| chain.record(event));
                let removed = home.prune(&name, (now, retention), archived, record)?;
                if removed > 0 && matches!(writer, Writer::Live(_)) {
                    attachments::prune(&home, &name, now - retention)
                } else {
                    Ok(())
                }
            });
            work.await?;
        }
        Ok(())
    }

    async fn archive(&self, uploader: &Mutex<Uploader>, is_last: bool) -> Result<(), Error> {
        let (mut uploader, open) =
            (uploader.lock().await, self.chains.each_ref().map(|kept| kept.name.as_str()));
        uploader.upload_closed(&self.home.directory, &open).await?;
        for ChainState { name, writer, archived, in_archive, .. } in self.existing_chains()? {
            let segments = self.home.segments(name)?;
            if let Some(last) =
                segments.iter().take_while(|segment| uploader.has(segment)).last().cloned()
            {
                let home = self.home.clone();
                let end = blocking(move || Ok(home.last_record(&last)?)).await?;
                archived.fetch_max(end.map_or(0, |(head, _)| head.seq), Ordering::Relaxed);
            }
            let (count, mut sent) = (archived.load(Ordering::Relaxed), in_archive.lock().await);
            let head = writer.with(|chain| Ok(chain.head().clone())).await?;
            let kept = match &*sent {
                None => uploader.checkpoint(name).await?,
                Some((old, at))
                    if old.archived < count
                        || old.head != head && (is_last || at.elapsed() >= CHECKPOINT_PERIOD) =>
                {
                    Some(old.clone())
                }
                Some(_) => continue,
            };
            let new = heads::successor(writer, kept.as_ref(), sent.is_some(), count).await?;
            uploader.upload_checkpoint(&new).await?;
            *sent = Some((new, Instant::now()));
        }
        uploader.check_no_clash()
    }
}

async fn last(job: &str, time_limit: Duration, work: impl Future<Output = Result<(), Error>>) {
    let result = timeout(time_limit, work).await;
    if let Err(error) =
        result.unwrap_or_else(|_| Err(Error::Temporary(format!("timed out after {time_limit:?}"))))
    {
        tracing::warn!("audit {job}: {error}; the next start will catch up");
    }
}
