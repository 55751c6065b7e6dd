//! A TPM's challenge and its answer. `nodeproof-tpm` does the cryptography, and this module says
//! what is enough.

use jiff::Timestamp;
use nodeproof_protocol::tpm::{Attested, TpmChallenge, TpmOffer, TpmProof};
use nodeproof_protocol::{Binding, Bytes, Fingerprint};
use nodeproof_tpm::{
    AttestationKey, Boot, Endorsement, Hash, Pcrs, QUOTED_PCRS, Quote, Quoted, Secret,
};

use super::claimed::Subject;
use super::endorsement::Endorser;
use crate::{JoinContext, Record, Refusal, TpmFault, TpmRegistration};

/// A challenge that has been sent. Answering it uses it up.
pub(super) struct OpenChallenge {
    pub message: TpmChallenge,
    pub endorsement: Endorsement,
    offer: TpmOffer,
    key: AttestationKey,
    secret: Secret,
}

/// The TPM that was challenged has quoted this session. It is not yet known to be this machine's.
pub struct VerifiedQuote {
    pub offer: TpmOffer,
    pub proof: TpmProof,
    pub binding: Binding,
    pub asked_the_cloud: bool,
    /// The endorsement key that the cloud reported for the instance.
    pub reported: Option<Vec<u8>>,
    endorsement: Endorsement,
    quoted: Quoted,
}

impl Subject {
    /// Returns `None` if no TPM is wanted of this machine.
    pub(super) fn challenge(
        &self,
        offer: TpmOffer,
        record: &Record,
    ) -> Result<Option<OpenChallenge>, Refusal> {
        if !self.endorser(record).wants_a_tpm() {
            return Ok(None);
        }
        let endorsement = Endorsement::parse(&offer.endorsement_key.0).map_err(untrusted)?;
        let key =
            AttestationKey::parse(&offer.attestation_key.0, &endorsement).map_err(untrusted)?;
        let (challenge, secret) = endorsement.challenge(&key).map_err(untrusted)?;
        let message = TpmChallenge {
            credential: Bytes(challenge.credential),
            seed: Bytes(challenge.seed),
            pcrs: QUOTED_PCRS.into(),
        };
        Ok(Some(OpenChallenge { message, endorsement, offer, key, secret }))
    }

    pub(super) fn endorser(&self, record: &Record) -> Endorser<'_> {
        Endorser { rules: &self.tpm_rules, instance: &self.instance, prior: record.into() }
    }
}

impl OpenChallenge {
    pub fn check_answer(
        self,
        proof: TpmProof,
        subject: &Subject,
        context: &JoinContext,
    ) -> Result<VerifiedQuote, Refusal> {
        let Self { endorsement, offer, key, secret, .. } = self;
        secret.check(&proof.secret.0).map_err(untrusted)?;
        let nonce = subject.binding.as_bytes();
        let quoted = check_quote(&key, &proof.quote, nonce, &proof.pcrs)?;
        if let Some(identity) = &proof.identity {
            let certified =
                key.check_certified(quote(&identity.certification), nonce, &identity.public.0);
            if certified.and_then(|key| key.spki()).map_err(untrusted)?
                != subject.keys.identity.spki()
            {
                return Err(untrusted("the key that the TPM certified is not the identity key"));
            }
        }
        Ok(VerifiedQuote {
            offer,
            proof,
            binding: subject.binding,
            asked_the_cloud: subject.endorser(&context.record).asks_the_cloud(),
            reported: context.tpm.reported.clone(),
            endorsement,
            quoted,
        })
    }
}

impl VerifiedQuote {
    pub fn endorsement_key(&self) -> Fingerprint {
        self.endorsement.fingerprint
    }

    pub(super) fn check_trust(
        &self,
        endorser: &Endorser,
        now: Timestamp,
    ) -> Result<TpmRegistration, Refusal> {
        let holds_identity = self.proof.identity.is_some();
        let reported = self.reported.as_deref();

        Ok(TpmRegistration {
            endorsement_key: self.endorsement_key(),
            trust: endorser.trust(&self.offer, &self.endorsement, holds_identity, reported, now)?,
            attestation_key: Some(self.offer.attestation_key.clone()),
            reset_count: self.quoted.counters().reset_count,
            holds_identity,
            boot: Some(self.boot().fingerprint()),
            trial_failure: None,
        })
    }

    pub(super) fn boot(&self) -> Boot<'_> {
        Boot::quoted(&self.quoted, &self.proof.event_log.0)
    }
}

pub(crate) fn check_quote(
    key: &AttestationKey,
    attested: &Attested,
    nonce: &[u8],
    pcrs: &[Bytes],
) -> Result<Quoted, Refusal> {
    key.check_quote(quote(attested), nonce, &values(&QUOTED_PCRS, pcrs)?).map_err(untrusted)
}

pub(crate) fn values(indices: &[u8], pcrs: &[Bytes]) -> Result<Pcrs, Refusal> {
    if pcrs.len() != indices.len() {
        return Err(untrusted("the PCR values are not those that were asked for"));
    }
    Ok([(
        Hash::Sha256,
        indices.iter().copied().zip(pcrs.iter().map(|value| value.0.clone())).collect(),
    )]
    .into())
}

pub(crate) fn quote(attested: &Attested) -> Quote<'_> {
    Quote { message: &attested.message.0, signature: &attested.signature.0 }
}

pub(crate) fn untrusted(why: impl ToString) -> Refusal {
    Refusal::tpm(TpmFault::Untrusted, why)
}
