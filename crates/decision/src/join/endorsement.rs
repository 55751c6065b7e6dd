//! Decides whether a machine must present a TPM, and why the presented TPM is trusted to be its
//! own.

use jiff::Timestamp;
use nodeproof_protocol::tpm::TpmOffer;
use nodeproof_tpm::{Endorsement, Key};

use super::tpm::untrusted;
use crate::{Instance, Prior, Refusal, TpmFault, TpmNeed, TpmRules, Trust};

/// Gathers every source of trust in one machine's endorsement key.
pub(crate) struct Endorser<'a> {
    pub rules: &'a TpmRules,
    pub instance: &'a Instance,
    pub prior: Prior,
}

impl Endorser<'_> {
    pub fn wants_a_tpm(&self) -> bool {
        self.rules.need != TpmNeed::Off || self.why_required().is_some()
    }

    /// An endorsement key never changes, so the cloud is asked once for each instance.
    pub fn asks_the_cloud(&self) -> bool {
        self.rules.trusts.contains(&Trust::Cloud)
            && self.expected_keys().next().is_none()
            && self.prior.tpm.is_none_or(|registered_tpm| registered_tpm.trust != Trust::Cloud)
    }

    pub fn check_needs_none(&self) -> Result<(), Refusal> {
        self.why_required().map_or(Ok(()), |why| Err(Refusal::tpm(TpmFault::Required, why)))
    }

    pub fn trust(
        &self,
        offer: &TpmOffer,
        endorsement: &Endorsement,
        holds_identity: bool,
        reported: Option<&[u8]>,
        now: Timestamp,
    ) -> Result<Trust, Refusal> {
        if self.rules.holds_identity && !holds_identity {
            let why = "its group wants the identity key in the TPM: add --tpm-identity";
            return Err(Refusal::tpm(TpmFault::Required, why));
        }
        let trust = self.strongest_trust(offer, endorsement, reported, now).map_err(untrusted)?;
        if self.rules.waives_callback && !matches!(trust, Trust::Listed | Trust::Cloud) {
            return Err(untrusted(
                "with no callback, the endorsement key must be in the inventory, enrolled or reported by the cloud",
            ));
        }
        Ok(trust)
    }

    fn why_required(&self) -> Option<&'static str> {
        if self.prior.tpm.is_some() {
            Some("this machine joined with a TPM before")
        } else if self.expected_keys().next().is_some() {
            Some("an endorsement key is in the inventory or enrolled for this machine")
        } else {
            (self.rules.need == TpmNeed::Required || self.rules.waives_callback)
                .then_some("its group requires a TPM")
        }
    }

    /// The strongest source that knows a key decides. A key that the operator or the cloud
    /// contradicts never falls through to a weaker source.
    fn strongest_trust(
        &self,
        offer: &TpmOffer,
        endorsement: &Endorsement,
        reported: Option<&[u8]>,
        now: Timestamp,
    ) -> Result<Trust, String> {
        let (offered, rules, registered_tpm) =
            (endorsement.fingerprint, self.rules, self.prior.tpm);
        if let Some(own) = registered_tpm
            .map(|registered_tpm| registered_tpm.endorsement_key)
            .filter(|own| *own != offered)
        {
            return Err(format!(
                "this machine joined with another TPM, {own}, and now offers {offered}; after a repair, run `nodeproof nodes forget`"
            ));
        }
        if let Some((_, place)) = self.expected_keys().find(|(key, _)| *key != offered.to_string())
        {
            return Err(format!(
                "the endorsement key {offered} is not the one set for this machine {place}"
            ));
        }
        if self.expected_keys().next().is_some() {
            return Ok(Trust::Listed);
        }
        let trusts = |way| rules.trusts.contains(&way);
        if let Some(registered_tpm) = registered_tpm.filter(|registered_tpm| {
            rules.need == TpmNeed::Off
                || registered_tpm.trust == Trust::Cloud && trusts(Trust::Cloud)
        }) {
            return Ok(registered_tpm.trust);
        }
        if let Some(reported) = reported.filter(|_| trusts(Trust::Cloud)) {
            let is_reported = Key::from_spki(reported).is_ok_and(|key| key == *endorsement.key());
            return is_reported.then_some(Trust::Cloud).ok_or(format!(
                "the cloud reports another endorsement key than {offered} for this instance"
            ));
        }

        let mut why = format!(
            "the endorsement key {offered} is unknown, and no cloud reports it; add it to the inventory as endorsement_key, or enroll it"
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
                        "the TPM holds no EK certificate; add its endorsement key {offered} to the inventory, or enroll it"
                    )
                }
            }
        }
        trusts(Trust::FirstUse).then_some(Trust::FirstUse).ok_or(why)
    }

    /// Returns the endorsement keys that the operator has given for this machine, each with where
    /// it was given.
    fn expected_keys(&self) -> impl Iterator<Item = (String, &'static str)> {
        let in_inventory = self
            .instance
            .fact(Instance::ENDORSEMENT_KEY)
            .map(|key| (key.to_owned(), "in the inventory"));
        in_inventory
            .into_iter()
            .chain(self.prior.enrolled_key.map(|key| (key.to_string(), "by `nodes enroll`")))
    }
}
