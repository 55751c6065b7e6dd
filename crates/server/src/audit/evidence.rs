//! This module converts the TPM data from a join into the form that the audit log stores.

use nodeproof_audit::{Attachment, TpmEvidence};
use nodeproof_decision::{Admitted, Refusal, TpmFault};
use nodeproof_protocol::tpm::{TpmOffer, TpmProof};
use nodeproof_protocol::{Binding, Bytes, Claim, Fingerprint};
use nodeproof_tpm::QUOTED_PCRS;

use super::Journal;

pub struct Shown {
    pub offer: TpmOffer,
    pub proof: TpmProof,
    pub endorsement_key: Fingerprint,
    pub asked_the_cloud: bool,
    pub reported: Option<Vec<u8>>,
    pub binding: Binding,
}

impl Journal {
    /// Builds the record's TPM evidence and stores its attachments. Call this only for a quote that
    /// was verified. A storage failure fails an admitted join, but does not replace an existing
    /// refusal.
    pub async fn tpm_evidence(
        &self,
        Shown { mut offer, proof, endorsement_key, asked_the_cloud, reported, binding }: Shown,
        instance: &Claim,
        outcome: &Result<Admitted, Refusal>,
    ) -> Result<Box<TpmEvidence>, Refusal> {
        let (admitted, attestation_key) = (
            outcome.as_ref().ok(),
            std::mem::replace(&mut offer.attestation_key, Bytes(Vec::new())),
        );
        let (endorsement, pin) = (
            serde_json::to_vec(&offer).expect("an offer is plain data"),
            admitted.and_then(Admitted::tpm).map(|tpm| tpm.pin()),
        );
        let evidence = TpmEvidence {
            endorsement_key,
            trust: pin.map(|pin| pin.trust),
            reset_count: pin.map(|pin| pin.reset_count),
            holds_identity: proof.identity.is_some(),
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
        let is_the_machine_s =
            matches!(outcome, Ok(_) | Err(Refusal::Tpm { fault: TpmFault::Policy, .. }));
        let stored = async {
            if !is_the_machine_s {
                return self
                    .attach(Attachment::Endorsement, endorsement, format!("a caller on {instance}"))
                    .await;
            }
            self.attach(Attachment::Endorsement, endorsement, instance.to_string()).await?;
            self.attach(Attachment::EventLog, proof.event_log.0, instance.to_string()).await
        };
        match stored.await {
            Err(failure) if admitted.is_some() => Err(failure),
            _ => Ok(evidence.into()),
        }
    }
}
