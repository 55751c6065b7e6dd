//! Decides whether a TPM belongs to a machine, and whether what the machine booted is acceptable.
//! `nodeproof-tpm` does the cryptography.

use nodeproof_protocol::tpm::{Attested, TpmChallenge, TpmOffer, TpmProof};
use nodeproof_protocol::{Bytes, Fingerprint};
use nodeproof_tpm::{AttestationKey, Boot, Endorsement, Hash, QUOTED_PCRS, Quote, Quoted, Secret};

use super::claimed::Subject;
use super::endorsement::Endorser;
use crate::{
    Check, Circumstances, Gone, Holder, Instance, Observer, Record, Refusal, TpmFault, TpmPin,
    TpmRules,
};

/// Holds what the cloud and the ledger say about the endorsement key that was offered.
#[derive(Default)]
pub struct TpmCircumstances {
    /// The cloud reports this key for the instance, as a SubjectPublicKeyInfo.
    pub reported: Option<Vec<u8>>,
    pub holder: Option<Holder>,
    /// This is set if the provider shows that the key's owner no longer exists.
    pub gone: Option<Gone>,
}

/// Holds a challenge that was sent and awaits its answer. It can be answered only once.
pub(crate) struct Challenged {
    offer: TpmOffer,
    pub endorsement: Endorsement,
    key: AttestationKey,
    secret: Secret,
}

/// Shows that a TPM that is trusted for this machine has quoted this session.
pub struct Vouched {
    pub(crate) pin: TpmPin,
    quoted: Quoted,
    event_log: Bytes,
}

impl Subject {
    /// Returns `None` if no TPM is offered, or none is wanted.
    pub(crate) fn challenge(
        &self,
        offer: Option<TpmOffer>,
        record: &Record,
    ) -> Result<Option<(Challenged, TpmChallenge)>, Refusal> {
        let is_wanted = self.endorser(record).wants_a_tpm();
        let Some(offer) = offer.filter(|_| is_wanted) else { return Ok(None) };
        let endorsement = Endorsement::parse(&offer.endorsement_key.0).map_err(untrusted)?;
        let key =
            AttestationKey::parse(&offer.attestation_key.0, &endorsement).map_err(untrusted)?;
        let (challenge, secret) = endorsement.challenge(&key).map_err(untrusted)?;
        let (credential, seed) = (Bytes(challenge.credential), Bytes(challenge.seed));
        Ok(Some((
            Challenged { offer, endorsement, key, secret },
            TpmChallenge { credential, seed, pcrs: QUOTED_PCRS.into() },
        )))
    }

    pub(crate) fn endorser(&self, record: &Record) -> Endorser<'_> {
        Endorser { rules: &self.tpm_rules, instance: &self.instance, prior: record.into() }
    }

    pub(crate) fn vouch(
        &self,
        attested: Option<(Challenged, TpmProof)>,
        Circumstances { record, tpm, now, .. }: &Circumstances,
        begin: Observer,
    ) -> Result<Option<Vouched>, Refusal> {
        let endorser = self.endorser(record);
        let Some((Challenged { offer, endorsement, key, secret }, proof)) = attested else {
            return endorser
                .check_needs_none()
                .map(|()| None)
                .inspect_err(|_| begin(Check::TpmTrust));
        };
        begin(Check::TpmQuote);
        secret.check(&proof.secret.0).map_err(untrusted)?;
        let nonce = self.binding.as_bytes();
        let quoted = check_quote(&key, &proof.quote, nonce, &proof.pcrs)?;
        if let Some(identity) = &proof.identity {
            let certified =
                key.check_certified(quote(&identity.certification), nonce, &identity.public.0);
            if certified.and_then(|key| key.spki()).map_err(untrusted)? != self.keys.identity.spki()
            {
                return Err(untrusted("the key that the TPM certified is not the identity key"));
            }
        }

        begin(Check::TpmTrust);
        let (holds_identity, reported) = (proof.identity.is_some(), tpm.reported.as_deref());
        let values: Vec<_> = proof.pcrs.into_iter().flat_map(|value| value.0).collect();
        let pin = TpmPin {
            endorsement_key: endorsement.fingerprint,
            trust: endorser.trust(&offer, &endorsement, holds_identity, reported, *now)?,
            reset_count: quoted.reset_count(),
            holds_identity,
            boot: Some(Fingerprint::of(&values)),
            trial_failure: None,
        };
        Ok(Some(Vouched { pin, quoted, event_log: proof.event_log }))
    }
}

impl Vouched {
    pub fn pin(&self) -> &TpmPin {
        &self.pin
    }

    /// Any process that can open the TPM device can have the TPM attest for it. A new identity key
    /// therefore needs a reboot since the latest join, because the agent is the first to run at
    /// boot.
    pub(crate) fn has_rebooted_since(&self, pinned: &TpmPin) -> bool {
        self.pin.reset_count > pinned.reset_count
    }

    pub(crate) fn check_boot(&mut self, rules: &TpmRules) -> Result<(), Refusal> {
        let boot = Boot::quoted(&self.quoted, &self.event_log.0);
        rules.check_boot(&boot)?;
        let trial = rules.trial_policy.as_ref().and_then(|policy| policy.check(&boot).err());
        self.pin.trial_failure = trial.map(|why| why.to_string());
        Ok(())
    }

    /// Checks that no other instance owns the endorsement key. Otherwise one clean machine could
    /// attest for a whole fleet.
    pub(crate) fn check_unshared(
        &self,
        own: &Instance,
        found: &TpmCircumstances,
    ) -> Result<(), Refusal> {
        let key = self.pin.endorsement_key;
        let is_rival = |holder: &&Holder| {
            holder.instance != own.id
                && holder.record.tpm().is_some_and(|pinned| pinned.endorsement_key == key)
                && found.gone.as_ref().is_none_or(|gone| *gone.instance() != holder.instance)
        };
        found
            .holder
            .as_ref()
            .filter(is_rival)
            .map_or(Ok(()), |rival| Err(Refusal::TpmTaken { key, holder: rival.instance.clone() }))
    }
}

pub(crate) fn check_quote(
    key: &AttestationKey,
    attested: &Attested,
    nonce: &[u8],
    pcrs: &[Bytes],
) -> Result<Quoted, Refusal> {
    if pcrs.len() != QUOTED_PCRS.len() {
        return Err(untrusted("the PCR values are not those that were asked for"));
    }
    let values = QUOTED_PCRS.into_iter().zip(pcrs.iter().map(|value| value.0.clone())).collect();
    key.check_quote(quote(attested), nonce, &[(Hash::Sha256, values)].into()).map_err(untrusted)
}

fn quote(attested: &Attested) -> Quote<'_> {
    Quote { message: &attested.message.0, signature: &attested.signature.0 }
}

pub(crate) fn untrusted(why: impl ToString) -> Refusal {
    Refusal::tpm(TpmFault::Untrusted, why)
}
