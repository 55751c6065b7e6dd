//! Where outcomes go: the audit log first, then the process's log and the metrics.

use std::sync::{Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;
use nodeproof_audit::{
    Attempt, Chain, Event, Head, IssuedCertificate, Log, Receipt, RefusedBoot, TpmEvidence,
};
use nodeproof_decision::{Admitted, Certificate, Refusal, TpmPin};
use nodeproof_protocol::{AuditId, Bytes, Claim, Fingerprint, printable};
use nodeproof_tpm::QUOTED_PCRS;

use crate::event_logs::EventLogs;
use crate::issuer::Credentials;
use crate::junk::Junk;
use crate::metrics::Metrics;

pub struct Journal {
    log: Log,
    event_logs: EventLogs,
    junk: Mutex<Junk>,
    pub metrics: Metrics,
}

impl Journal {
    pub fn new(chain: Chain, event_logs: EventLogs) -> Self {
        let junk = Junk::new(Timestamp::now()).into();
        Self { log: Log::start(chain), event_logs, junk, metrics: Metrics::default() }
    }

    pub fn head(&self) -> Head {
        self.log.head()
    }

    pub fn check_writable(&self) -> Result<(), Refusal> {
        self.log.failure().map_or(Ok(()), |failure| Err(Refusal::Unavailable(failure)))
    }

    /// For a record that what follows must not happen without.
    pub async fn record(&self, event: Event) -> Result<Receipt, Refusal> {
        self.log.append(AuditId::fresh(), event).await.map_err(Refusal::Unavailable)
    }

    pub async fn admitted(&self, attempt: &Attempt, admitted: &Admitted) -> Result<(), Refusal> {
        let event = Event::Admitted {
            attempt: attempt.clone(),
            first_join: admitted.is_first_join(),
            new_identity_key: admitted.has_new_key(),
            replaces: admitted.replaces().map(ToString::to_string),
            adopts: admitted.adopted().map(logged),
        };
        self.record(event).await.map(drop)
    }

    pub async fn joined(
        &self,
        attempt: &Attempt,
        admitted: &Admitted,
        credentials: &Credentials,
    ) -> Result<Receipt, Refusal> {
        let (node, first_join) = (&admitted.node().name, admitted.is_first_join());
        let event = Event::Joined {
            attempt: attempt.clone(),
            first_join,
            certificates: credentials.certificates.iter().map(logged).collect(),
            token_id: credentials.token().map(|token| token.id),
            tpm: self.tpm_evidence(admitted).await?,
            findings: admitted.findings().to_vec(),
        };
        let receipt = self.record(event).await?;
        let (instance, audit_id) = (admitted.claim(), receipt.id());
        tracing::info!(%node, %instance, first_join, %audit_id, "joined");
        for finding in admitted.findings() {
            tracing::warn!(%node, %audit_id, "{}", printable(finding));
        }
        Ok(receipt)
    }

    /// The ID of the record, or of the summary that will count it. `None` if the log has failed.
    pub async fn refused(&self, attempt: &Attempt, refusal: &Refusal) -> Option<AuditId> {
        let (reason, detail) = (refusal.code().as_str(), refusal.to_string());
        self.metrics.refused(refusal.code());
        if let Some(summary) = self.past_budget(attempt, reason) {
            return Some(summary);
        }
        let shown = printable(&detail);
        let id = self.note(Event::Refused { attempt: attempt.clone(), reason, detail }).await;
        let (claimed, audit_id) = (attempt.instance.as_deref(), id.as_ref().map(AuditId::as_str));
        tracing::warn!(reason, source = %attempt.source, claimed, audit_id, "refused: {shown}");
        id
    }

    /// No alarm: each boot of a stock node causes one. A pod can too, so they have the junk's budget.
    pub async fn rebooted(&self, attempt: &Attempt) -> Option<AuditId> {
        let summary = self.junk().charge(attempt.source.ip(), "rebooted");
        if summary.is_some() {
            summary
        } else {
            self.note(Event::Rebooted { attempt: attempt.clone() }).await
        }
    }

    pub async fn abandoned(&self, attempt: &Attempt) {
        self.metrics.abandoned();
        if self.past_budget(attempt, "abandoned").is_none() {
            let id = self.note(Event::Abandoned { attempt: attempt.clone() }).await;
            let (claimed, audit_id) =
                (attempt.instance.as_deref(), id.as_ref().map(AuditId::as_str));
            tracing::info!(source = %attempt.source, claimed, audit_id, "the caller left in mid-join");
        }
    }

    /// For a record that grants nothing, so that its loss is reported and stops nobody.
    pub async fn note(&self, event: Event) -> Option<AuditId> {
        self.write(AuditId::fresh(), event).await
    }

    /// Starts a new junk budget, and records what was past the old one.
    pub async fn summarise(&self) {
        let past = std::mem::replace(&mut *self.junk(), Junk::new(Timestamp::now()));
        if let Some((audit_id, summary)) = past.into_summary() {
            tracing::warn!(%audit_id, "unproven callers were past their budget; see the summary");
            self.write(audit_id, summary).await;
        }
    }

    /// An unready verifier may get no callers, so something else must try the log again.
    pub async fn retry_after_failure(&self) {
        if let Some(failure) = self.log.failure()
            && self.log.append(AuditId::fresh(), Event::Resumed { failure }).await.is_ok()
        {
            tracing::info!("the audit log can be written again");
        }
    }

    /// The refusal stands whether or not its log can be stored.
    pub async fn refused_boot(
        &self,
        pcrs: &[Bytes],
        log: Bytes,
        instance: &Claim,
    ) -> Option<RefusedBoot> {
        let pcrs = QUOTED_PCRS.into_iter().zip(pcrs.iter().map(|value| hex::encode(&value.0)));
        let event_log = self.keep_event_log(log.0, instance).await.ok()?;
        Some(RefusedBoot { pcrs: pcrs.collect(), event_log })
    }

    /// Comes before the record that gives its hash.
    async fn keep_event_log(&self, log: Vec<u8>, instance: &Claim) -> Result<Fingerprint, Refusal> {
        let (logs, hash, name) =
            (self.event_logs.clone(), Fingerprint::of(&log), instance.to_string());
        let is_kept = tokio::task::spawn_blocking(move || logs.keep(&log, &name, Timestamp::now()))
            .await
            .unwrap_or_else(|cause| Err(cause.into()))
            .map_err(|cause| {
                Refusal::Unavailable(format!("cannot store the event log: {cause}"))
            })?;
        if !is_kept {
            tracing::warn!(%instance, "its event log is not stored: it has sent too many today");
        }
        Ok(hash)
    }

    async fn tpm_evidence(&self, admitted: &Admitted) -> Result<Option<Box<TpmEvidence>>, Refusal> {
        let Some(tpm) = admitted.tpm() else { return Ok(None) };
        let event_log = self.keep_event_log(tpm.event_log().into(), admitted.claim()).await?;
        let TpmPin { endorsement_key, trust, reset_count, holds_identity, .. } = *tpm.pin();
        Ok(Some(Box::new(TpmEvidence {
            endorsement_key,
            trust: trust.as_str(),
            reset_count,
            holds_identity,
            pcrs: tpm
                .boot()
                .pcrs()
                .iter()
                .map(|(index, value)| (*index, hex::encode(value.0)))
                .collect(),
            event_log,
            attestation_key: tpm.attestation_key().clone(),
            quote: tpm.quote().clone(),
            nonce: admitted.binding().hex(),
        })))
    }

    async fn write(&self, id: AuditId, event: Event) -> Option<AuditId> {
        let written = self.log.append(id, event).await;
        let written = written.inspect_err(|failure| tracing::error!("a record is lost: {failure}"));
        written.ok().map(|receipt| receipt.id().clone())
    }

    fn past_budget(&self, attempt: &Attempt, reason: &'static str) -> Option<AuditId> {
        if attempt.proven { None } else { self.junk().charge(attempt.source.ip(), reason) }
    }

    fn junk(&self) -> MutexGuard<'_, Junk> {
        self.junk.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn logged(certificate: &Certificate) -> IssuedCertificate {
    let Certificate { usage, serial, fingerprint, expires_at } = certificate.clone();
    IssuedCertificate { usage: usage.as_str(), serial, fingerprint, expires_at }
}
