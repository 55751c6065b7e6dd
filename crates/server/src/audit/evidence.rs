//! This module converts the TPM data from a join into the form that the audit log stores.

use nodeproof_audit::{Attachment, TpmEvidence};
use nodeproof_decision::{Admitted, Refusal, TpmFault, VerifiedQuote};
use nodeproof_protocol::{Bytes, Claim, Fingerprint};
use nodeproof_tpm::QUOTED_PCRS;

use super::AuditWriter;

impl AuditWriter {
    /// Builds the record's TPM evidence and stores its attachments. Call this only for a quote that
    /// was verified. A storage failure fails an admitted join, but does not replace an existing
    /// refusal.
    pub async fn tpm_evidence(
        &self,
        quote: VerifiedQuote,
        instance: &Claim,
        outcome: &Result<Admitted, Refusal>,
    ) -> Result<TpmEvidence, Refusal> {
        let endorsement_key = quote.endorsement_key();
        let VerifiedQuote { mut offer, proof, asked_the_cloud, reported, binding, .. } = quote;
        // The attestation key is new for each join, and the rest of the offer is stored once.
        let attestation_key = std::mem::replace(&mut offer.attestation_key, Bytes(Vec::new()));
        let endorsement = serde_json::to_vec(&offer).expect("an offer is plain data");
        let admitted = outcome.as_ref().ok();
        let registration = admitted.and_then(Admitted::tpm);
        let evidence = TpmEvidence {
            endorsement_key,
            trust: registration.map(|registration| registration.trust),
            reset_count: registration.map(|registration| registration.reset_count),
            holds_identity: proof.identity.is_some(),
            boot: registration.and_then(|registration| registration.boot),
            boot_changed: admitted.is_some_and(Admitted::has_boot_changed),
            pcrs: QUOTED_PCRS
                .into_iter()
                .zip(proof.pcrs.iter().map(|value| hex::encode(&value.0)))
                .collect(),
            event_log: Fingerprint::of(&proof.event_log.0),
            endorsement: Fingerprint::of(&endorsement),
            asked_the_cloud,
            reported: reported.map(Bytes),
            attestation_key,
            quote: proof.quote,
            nonce: binding.hex(),
        };
        // Any pod can present its own software TPM, which must not use up the machine's attachment
        // quota.
        let is_own_tpm =
            matches!(outcome, Ok(_) | Err(Refusal::Tpm { fault: TpmFault::Policy, .. }));
        let stored = async {
            if !is_own_tpm {
                return self
                    .attach(Attachment::Endorsement, endorsement, format!("a caller on {instance}"))
                    .await;
            }
            self.attach(Attachment::Endorsement, endorsement, instance.to_string()).await?;
            self.attach(Attachment::EventLog, proof.event_log.0, instance.to_string()).await
        };
        match stored.await {
            Err(failure) if admitted.is_some() => Err(failure),
            _ => Ok(evidence),
        }
    }
}
