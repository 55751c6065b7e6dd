//! Writes a change of a machine's health to the ledger and the audit log, and announces it.

use nodeproof_audit::{Attachment, AttestationChange, AttestationEvidence, Event};
use nodeproof_decision::continuous::Evidence;
use nodeproof_decision::{Health, HealthState, Record, Refusal};
use nodeproof_ledger::plan;
use nodeproof_protocol::{Bytes, Claim, Fingerprint, printable};

use crate::verifier::Verifier;

/// Returns the new record, or `None` if the machine's health is no longer as in `seen`.
pub async fn apply(
    verifier: &Verifier,
    instance: &Claim,
    seen: &Record,
    health: Option<Health>,
    evidence: Option<Evidence>,
) -> Result<Option<Record>, Refusal> {
    let Some(registration) = &seen.registration else { return Ok(None) };
    let is_news = match (&seen.health, &health) {
        (Some(before), Some(after)) => !before.says_the_same_as(after),
        _ => true,
    };
    verifier.audit_writer.check_writable()?;
    let evidence = match evidence.filter(|_| is_news) {
        // Each state has its own quota, so that a good machine cannot use up the one for what makes it bad.
        Some(evidence) => Some(
            store(
                verifier,
                format!(
                    "{instance}, {}",
                    health.as_ref().map_or("", |health| health.state.as_str())
                ),
                evidence,
            )
            .await?,
        ),
        None => None,
    };
    let edit = |record: Record| {
        let is_same_machine = record
            .registration
            .as_ref()
            .is_some_and(|own| own.identity_key == registration.identity_key);
        (is_same_machine && record.health == seen.health)
            .then(|| record.with_health(health.clone()))
    };
    let changed = plan::edit(&*verifier.ledger, instance, edit).await?;
    if changed.is_none() || !is_news {
        return Ok(changed);
    }

    let (node, group) = (registration.name.clone(), registration.group.clone());
    if let Some(Health { state, problem: Some(problem), consequence, .. }) = &health {
        let message = format!("its attestation is {}: {}", state.as_str(), printable(problem));
        tracing::warn!(%node, ?consequence, "{message}");
        if let Some(enforcer) = &verifier.enforcer {
            enforcer.reports.warn(&node, "NodeproofAttestation", state.as_str(), message);
        }
    }
    verifier.enforcer.iter().for_each(|enforcer| enforcer.record_changed());
    verifier.deny_lists.ledger_changed();
    let was = seen.health.as_ref().map(|health| health.state);
    let change =
        AttestationChange { instance: instance.to_string(), node, group, was, health, evidence };
    verifier.audit_writer.record(Event::AttestationChanged(change.into())).await?;
    Ok(changed)
}

/// A refused boot makes a machine bad at once, since its resident agent may never start.
pub async fn boot_refused(
    verifier: &Verifier,
    instance: &Claim,
    record: &Record,
    why: &str,
) -> Result<(), Refusal> {
    if let Some(health) = record.health.as_ref().filter(|health| health.state != HealthState::Bad) {
        apply(
            verifier,
            instance,
            record,
            Some(health.becoming(HealthState::Bad, Some(why.into()), verifier.clock.now())),
            None,
        )
        .await?;
        verifier.heard.changed.notify_one();
    }
    Ok(())
}

/// On a disk that is low, the files are left out, which leaves the space for joins.
async fn store(
    verifier: &Verifier,
    owner: String,
    evidence: Evidence,
) -> Result<AttestationEvidence, Refusal> {
    let Evidence { attestation_key, quote, nonce, pcrs, event_log, ima } = evidence;
    let stored = AttestationEvidence {
        attestation_key,
        quote,
        nonce: Bytes(nonce),
        pcrs,
        event_log: Fingerprint::of(&event_log),
        ima: ima.as_deref().map(Fingerprint::of),
    };
    let files = [(Attachment::EventLog, event_log)]
        .into_iter()
        .chain(ima.map(|list| (Attachment::ImaList, list)));
    for (kind, bytes) in files.filter(|_| !verifier.audit_writer.is_disk_low()) {
        verifier.audit_writer.attach(kind, bytes, owner.clone()).await?;
    }
    Ok(stored)
}
