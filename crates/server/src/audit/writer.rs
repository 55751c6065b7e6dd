//! The audit writer records each outcome in the audit log, and then reports it in the process's log
//! and the metrics.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::sys::statvfs::statvfs;
use nodeproof_audit::{
    Attachment, Attempt, Audited, Chain, Event, Head, Log, LogDir, Receipt, Role,
};
use nodeproof_config::Config;
use nodeproof_decision::Refusal;
use nodeproof_protocol::{AuditId, Fingerprint, printable};
use nodeproof_system::{Clock, Error};

use super::attachments::Attachments;
use super::sampling::RefusalSampler;
use super::{blocking, home};
use crate::metrics::Metrics;

/// The disk is low when its free space is below both this and a tenth of its size. Unauthenticated
/// refusals then get no records of their own, which leaves the space for joins.
const LOW_DISK_BYTES: u64 = 1 << 30;

/// A clone writes to the same log, with the same rate limits and metrics.
#[derive(Clone)]
pub struct AuditWriter {
    pub(crate) home: LogDir,
    pub(crate) log: Log,
    attachments: Attachments,
    sampler: Arc<Mutex<RefusalSampler>>,
    pub metrics: Arc<Metrics>,
    clock: Clock,
}

impl AuditWriter {
    pub fn open(config: &Config, clock: Clock) -> Result<Self, Error> {
        Self::at(home(config, Some(Fingerprint::of(&config.terms().to_json())))?, clock)
    }

    /// Returns a writer whose records name this config's policy. The policy is stored first, so that
    /// `audit replay` finds it.
    pub fn under(&self, config: &Config) -> Result<Self, Error> {
        let policy = config.terms().to_json();
        let kept = self.attachments.keep(Attachment::Policy, &policy, "", self.clock.now());
        kept.map_err(|cause| nodeproof_audit::Error::Io {
            path: config.paths.audit.clone(),
            cause,
        })?;
        let (mut home, hash) = (self.home.clone(), Fingerprint::of(&policy));
        home.stamp.policy = Some(hash);
        Ok(Self { home, log: self.log.under(hash), ..self.clone() })
    }

    /// Makes this writer's policy the one that records name if they belong to no decision.
    pub async fn take_effect(&self) {
        let (log, policy) = (self.log.clone(), self.home.stamp.policy);
        let _cannot_fail =
            blocking(move || Ok(log.with_chain(|chain| chain.set_policy(policy)))).await;
    }

    fn at(home: LogDir, clock: Clock) -> Result<Self, Error> {
        Ok(Self {
            log: Log::start(Chain::open(&home, Role::Verifier)?),
            attachments: Attachments::beside(&home.directory),
            sampler: Arc::new(RefusalSampler::new(clock.now()).into()),
            clock,
            metrics: Arc::default(),
            home,
        })
    }

    pub fn head(&self) -> Head {
        self.log.head()
    }

    pub fn check_writable(&self) -> Result<(), Refusal> {
        self.log.failure().map_or(Ok(()), |failure| Err(Refusal::Unavailable(failure.to_string())))
    }

    /// Checks readiness. The error contains no details, so it is safe to show to anyone.
    pub fn check_ready(&self) -> Result<(), &'static str> {
        if self.is_disk_full() {
            return Err("the audit log cannot be written: its disk is full");
        }
        self.log.failure().map_or(Ok(()), |_| Err("the audit log cannot be written"))
    }

    pub fn is_disk_low(&self) -> bool {
        self.sampler().is_disk_low
    }

    pub fn is_disk_full(&self) -> bool {
        self.log.failure().is_some_and(|failure| failure.is_disk_full)
            || self.disk_space().is_some_and(|(free, _)| free == 0)
    }

    /// Reserves disk space for the records that commands write, if the disk has any left.
    pub fn reserve(&self) {
        let _short_stops_nothing = self.home.reserve();
    }

    /// Records a change that must not happen without its record.
    pub async fn record(&self, event: Event) -> Result<AuditId, Refusal> {
        let appended = self.log.append(AuditId::fresh(), event).await;
        appended.map_err(|failure| Refusal::Unavailable(failure.to_string()))
    }

    /// Only `commit` has a use for the receipt.
    pub(crate) async fn record_decision<D: Audited>(
        &self,
        decision: D,
    ) -> Result<Receipt<D>, Refusal> {
        self.log.record(decision).await.map_err(|failure| Refusal::Unavailable(failure.to_string()))
    }

    /// Records a refusal. Returns the ID of its record, or of the summary that will count it, or
    /// `None` if the write failed.
    pub async fn refused(&self, attempt: &Attempt, refusal: &Refusal) -> Option<AuditId> {
        let (reason, detail) = (refusal.code().as_str(), refusal.to_string());
        self.metrics.refused(refusal.code());
        let event = |mut attempt: Attempt| {
            attempt.checks.fail();
            Event::Refused { attempt, reason: reason.into(), detail: detail.clone() }
        };
        let id = match self.note_within_budget(attempt, reason, event).await {
            Ok(id) => id,
            Err(summary) => return Some(summary),
        };
        let (claimed, audit_id) = (attempt.instance.as_deref(), id.as_ref().map(AuditId::as_str));
        tracing::warn!(reason, source = %attempt.source, claimed, audit_id, "refused: {}", printable(&detail));
        id
    }

    /// Records a kOps node's reboot, which is normal and so logs no warning. A pod can send the
    /// same request, so these records are rate limited like refusals.
    pub async fn rebooted(&self, attempt: &Attempt) -> Option<AuditId> {
        self.note_within_budget(attempt, "rebooted", |attempt| Event::Rebooted { attempt })
            .await
            .unwrap_or_else(Some)
    }

    pub async fn abandoned(&self, attempt: &Attempt) {
        self.metrics.abandoned();
        if let Ok(id) = self
            .note_within_budget(attempt, "abandoned", |attempt| Event::Abandoned { attempt })
            .await
        {
            let (claimed, audit_id) =
                (attempt.instance.as_deref(), id.as_ref().map(AuditId::as_str));
            tracing::info!(source = %attempt.source, claimed, audit_id, "the caller left in mid-join");
        }
    }

    /// Writes a record that grants nothing. A failed write is logged and does not stop the caller.
    pub async fn note(&self, event: Event) -> Option<AuditId> {
        self.write(AuditId::fresh(), event).await
    }

    /// Refills the budgets for refusal records, and writes a summary of the refusals that got no
    /// record.
    pub async fn summarise(&self) {
        let tally = self.sampler().end_period(self.clock.now());
        let Some(summary) = tally.summary() else { return };
        match self.write(tally.id.clone(), summary).await {
            Some(audit_id) => {
                tracing::warn!(%audit_id, "some refusals were only counted; see the summary")
            }
            None => self.sampler().carry_over(tally),
        }
    }

    /// Checks the free disk space, and retries the log after a failed write. The retry is needed
    /// because a verifier that is not ready may get no requests that would cause a write.
    pub async fn tick(&self) {
        self.sampler().is_disk_low =
            self.disk_space().is_some_and(|(free, all)| free < LOW_DISK_BYTES.min(all / 10));
        if let Some(failure) = self.log.failure().map(|failure| failure.to_string())
            && self.log.append(AuditId::fresh(), Event::Resumed { failure }).await.is_ok()
        {
            tracing::info!("the audit log can be written again");
        }
    }

    /// Stores an attachment. Call this before writing the record that contains its hash. Each
    /// `owner` has a daily quota of new files.
    pub async fn attach(
        &self,
        kind: Attachment,
        bytes: Vec<u8>,
        owner: String,
    ) -> Result<(), Refusal> {
        let (attachments, directory) = (self.attachments.clone(), kind.directory());
        let now = self.clock.now();
        let keep = move || {
            let is_kept = attachments.keep(kind, &bytes, &owner, now);
            if !is_kept.map_err(|cause| Error::Temporary(cause.to_string()))? {
                tracing::warn!(
                    instance = owner,
                    "the machine has sent too many files today; this one is not stored in {directory}"
                );
            }
            Ok(())
        };
        blocking(keep).await.map_err(|cause| {
            Refusal::Unavailable(format!("cannot store a file in {directory}: {cause}"))
        })
    }

    /// Writes the event if the rate limit allows. Otherwise, returns the ID of the summary that
    /// will count it as the error.
    async fn note_within_budget(
        &self,
        attempt: &Attempt,
        reason: &'static str,
        event: impl FnOnce(Attempt) -> Event,
    ) -> Result<Option<AuditId>, AuditId> {
        self.sampler().charge(attempt, reason).map_or(Ok(()), Err)?;
        let id = self.note(event(attempt.clone())).await;
        if id.is_none() {
            self.sampler().count(attempt, reason);
        }
        Ok(id)
    }

    async fn write(&self, id: AuditId, event: Event) -> Option<AuditId> {
        let written = self.log.append(id, event).await;
        let written = written.inspect_err(|failure| tracing::error!("a record is lost: {failure}"));
        written.ok()
    }

    /// Returns the bytes that are available to this user, and the disk's total size.
    fn disk_space(&self) -> Option<(u64, u64)> {
        let disk = statvfs(&self.home.directory).ok().filter(|disk| disk.blocks() > 0)?;
        let free = if nix::unistd::geteuid().is_root() {
            disk.blocks_free()
        } else {
            disk.blocks_available()
        };
        Some((free * disk.fragment_size(), disk.blocks() * disk.fragment_size()))
    }

    fn sampler(&self) -> MutexGuard<'_, RefusalSampler> {
        self.sampler.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
