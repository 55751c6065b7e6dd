//! Whose TPM it is, and what it says has booted. `nodeproof-tpm` does the cryptography; this says
//! what is enough.

use std::collections::BTreeMap;

use jiff::Timestamp;
use nodeproof_protocol::tpm::{Attested, TpmChallenge, TpmOffer, TpmProof};
use nodeproof_protocol::{Bytes, Fingerprint};
use nodeproof_tpm::{
    AttestationKey, Boot, Endorsement, Hash, Key, Policy, QUOTED_PCRS, Quote, Quoted, Roots, Secret,
};
use serde::{Deserialize, Serialize};

use crate::claimed::Subject;
use crate::{Gone, Holder, Instance, Record, Refusal, TpmFault};

/// Of one group.
#[derive(Debug, Default)]
pub struct TpmRules {
    pub need: TpmNeed,
    /// The ways besides `Listed`, which always counts.
    pub trusts: Vec<Trust>,
    pub roots: Roots,
    pub holds_identity: bool,
    pub policy: Option<Policy>,
    /// Judged and reported, and refuses nobody.
    pub trial_policy: Option<Policy>,
    pub drops_certificates: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TpmNeed {
    #[default]
    Off,
    Optional,
    Required,
}

/// Why an endorsement key is taken for this machine's. Only the first two tie it to the machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trust {
    Listed,
    Cloud,
    /// Some real TPM.
    Manufacturer,
    /// Anything that acts as a TPM.
    FirstUse,
}

/// What the ledger keeps of a machine's TPM.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TpmPin {
    pub endorsement_key: Fingerprint,
    pub trust: Trust,
    pub reset_count: u32,
    pub holds_identity: bool,
    /// Why the group's trial policy would have refused the latest join.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trial_failure: Option<String>,
}

/// What the cloud and the ledger say of the endorsement key that was offered.
#[derive(Default)]
pub struct TpmCircumstances {
    /// The cloud's key for this instance: a SubjectPublicKeyInfo.
    pub reported: Option<Vec<u8>>,
    pub holder: Option<Holder>,
    /// If the provider says that of the holder.
    pub gone: Option<Gone>,
}

/// A challenge that is out. Answering uses it up.
pub(crate) struct Challenged {
    offer: TpmOffer,
    pub endorsement: Endorsement,
    key: AttestationKey,
    secret: Secret,
}

/// A TPM that is trusted for this machine has quoted this session.
pub struct Vouched {
    pub(crate) pin: TpmPin,
    quoted: Quoted,
    attestation_key: Bytes,
    proof: TpmProof,
}

impl Trust {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Listed => "listed",
            Self::Cloud => "cloud",
            Self::Manufacturer => "manufacturer",
            Self::FirstUse => "first_use",
        }
    }
}

impl Subject {
    /// `None` if no TPM is offered, or none is wanted.
    pub(crate) fn challenge(
        &self,
        offer: Option<TpmOffer>,
        record: &Record,
    ) -> Result<Option<(Challenged, TpmChallenge)>, Refusal> {
        let is_wanted = self.tpm_rules.need != TpmNeed::Off || self.why_required(record).is_some();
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

    /// A key never changes, so the cloud is asked once for each instance.
    pub(crate) fn asks_the_cloud(&self, record: &Record) -> bool {
        self.tpm_rules.trusts.contains(&Trust::Cloud)
            && self.listed_keys(record).next().is_none()
            && record.tpm().is_none_or(|pinned| pinned.trust != Trust::Cloud)
    }

    pub(crate) fn vouch(
        &self,
        attested: Option<(Challenged, TpmProof)>,
        record: &Record,
        reported: Option<&[u8]>,
        now: Timestamp,
    ) -> Result<Option<Vouched>, Refusal> {
        let Some((Challenged { offer, endorsement, key, secret }, proof)) = attested else {
            return self
                .why_required(record)
                .map_or(Ok(None), |why| Err(Refusal::tpm(TpmFault::Required, why)));
        };
        secret.check(&proof.secret.0).map_err(untrusted)?;
        if proof.pcrs.len() != QUOTED_PCRS.len() {
            return Err(untrusted("the PCR values are not those that were asked for"));
        }
        let values: BTreeMap<_, _> =
            QUOTED_PCRS.into_iter().zip(proof.pcrs.iter().map(|value| value.0.clone())).collect();
        let nonce = self.binding.as_bytes();
        let quoted = key
            .check_quote(quote(&proof.quote), nonce, &[(Hash::Sha256, values)].into())
            .map_err(untrusted)?;

        if let Some(identity) = &proof.identity {
            let certified =
                key.check_certified(quote(&identity.certification), nonce, &identity.public.0);
            if certified.and_then(|key| key.spki()).map_err(untrusted)? != self.keys.identity.spki()
            {
                return Err(untrusted("the key that the TPM certified is not the identity key"));
            }
        } else if self.tpm_rules.holds_identity {
            return Err(Refusal::tpm(
                TpmFault::Required,
                "its group wants the identity key in the TPM: add --tpm-identity",
            ));
        }

        let pin = TpmPin {
            endorsement_key: endorsement.fingerprint,
            trust: self.trust(&offer, &endorsement, record, reported, now).map_err(untrusted)?,
            reset_count: quoted.reset_count(),
            holds_identity: proof.identity.is_some(),
            trial_failure: None,
        };
        Ok(Some(Vouched { pin, quoted, attestation_key: offer.attestation_key, proof }))
    }

    fn why_required(&self, record: &Record) -> Option<&'static str> {
        if record.tpm().is_some() {
            Some("this machine joined with a TPM before")
        } else if self.listed_keys(record).next().is_some() {
            Some("an endorsement key is listed for this machine")
        } else {
            (self.tpm_rules.need == TpmNeed::Required).then_some("its group requires a TPM")
        }
    }

    /// The best way that has something to say decides: a key that the operator or the cloud
    /// contradicts never falls through to a weaker one.
    fn trust(
        &self,
        offer: &TpmOffer,
        endorsement: &Endorsement,
        record: &Record,
        reported: Option<&[u8]>,
        now: Timestamp,
    ) -> Result<Trust, String> {
        let (offered, rules, pinned) = (endorsement.fingerprint, &self.tpm_rules, record.tpm());
        if let Some(own) = pinned.map(|pinned| pinned.endorsement_key).filter(|own| *own != offered)
        {
            return Err(format!(
                "this machine joined with another TPM, {own}, and now offers {offered}; after a repair, run `nodeproof nodes forget`"
            ));
        }
        if let Some((_, place)) =
            self.listed_keys(record).find(|(key, _)| *key != offered.to_string())
        {
            return Err(format!(
                "the endorsement key {offered} is not the one listed for this machine {place}"
            ));
        }
        if self.listed_keys(record).next().is_some() {
            return Ok(Trust::Listed);
        }
        let trusts = |way| rules.trusts.contains(&way);
        if let Some(pinned) = pinned.filter(|pinned| {
            rules.need == TpmNeed::Off || pinned.trust == Trust::Cloud && trusts(Trust::Cloud)
        }) {
            return Ok(pinned.trust);
        }
        if let Some(reported) = reported.filter(|_| trusts(Trust::Cloud)) {
            let is_reported = Key::from_spki(reported).is_ok_and(|key| key == *endorsement.key());
            return is_reported.then_some(Trust::Cloud).ok_or(format!(
                "the cloud reports another endorsement key than {offered} for this instance"
            ));
        }

        let mut why = format!(
            "the endorsement key {offered} is not listed, and no cloud reports it; add it to the inventory as endorsement_key, or enroll it"
        );
        if trusts(Trust::Manufacturer) {
            let intermediates = offer.intermediates.as_ref().map_or(&[][..], |stored| &stored.0);
            match offer
                .certificate
                .as_ref()
                .map(|stored| rules.roots.check(endorsement.key(), &stored.0, intermediates, now))
            {
                Some(Ok(())) => return Ok(Trust::Manufacturer),
                Some(Err(problem)) => why = problem.to_string(),
                None => {
                    why = format!(
                        "the TPM holds no EK certificate; list its endorsement key {offered}"
                    )
                }
            }
        }
        trusts(Trust::FirstUse).then_some(Trust::FirstUse).ok_or(why)
    }

    /// Each with the place that lists it.
    fn listed_keys(&self, record: &Record) -> impl Iterator<Item = (String, &'static str)> {
        let in_inventory = self
            .instance
            .fact(Instance::ENDORSEMENT_KEY)
            .map(|key| (key.to_owned(), "in the inventory"));
        in_inventory
            .into_iter()
            .chain(record.enrolled_key.map(|key| (key.to_string(), "by `nodes enroll`")))
    }
}

impl Vouched {
    pub fn pin(&self) -> &TpmPin {
        &self.pin
    }

    pub fn attestation_key(&self) -> &Bytes {
        &self.attestation_key
    }

    pub fn quote(&self) -> &Attested {
        &self.proof.quote
    }

    /// As it came. Only a PCR that it replays to is explained by it.
    pub fn event_log(&self) -> &[u8] {
        &self.proof.event_log.0
    }

    pub fn boot(&self) -> Boot<'_> {
        Boot::quoted(&self.quoted, self.event_log())
    }

    /// Anything that can open the device can have the TPM vouch for it, so a new identity key
    /// needs a reboot since the latest join, at which the agent comes first.
    pub(crate) fn has_rebooted_since(&self, pinned: &TpmPin) -> bool {
        self.pin.reset_count > pinned.reset_count
    }

    pub(crate) fn check_boot(&mut self, rules: &TpmRules) -> Result<(), Refusal> {
        let boot = self.boot();
        let failure = |policy: &Option<Policy>| policy.as_ref()?.check(&boot).err();
        if let Some(why) = failure(&rules.policy) {
            return Err(Refusal::tpm(TpmFault::Policy, why));
        }
        self.pin.trial_failure = failure(&rules.trial_policy).map(|why| why.to_string());
        Ok(())
    }

    /// One endorsement key serves one instance, or one clean machine could vouch for a fleet.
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

fn quote(attested: &Attested) -> Quote<'_> {
    Quote { message: &attested.message.0, signature: &attested.signature.0 }
}

fn untrusted(why: impl ToString) -> Refusal {
    Refusal::tpm(TpmFault::Untrusted, why)
}
