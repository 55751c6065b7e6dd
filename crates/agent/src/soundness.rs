//! Whether the credentials in a state can be given to the kubelet: that they are as they were
//! received, and that they are valid now.

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::Fingerprint;

use crate::keys::PrivateKey;
use crate::state::State;
use crate::{Error, trust};

/// Kubernetes dates its certificates this far back, for clocks that differ.
const SKEW: SignedDuration = SignedDuration::from_mins(5);
/// A node whose clock is behind by less than this does not renew in a loop.
const FAR_AHEAD: SignedDuration = SignedDuration::from_hours(1);

impl State {
    /// Returns the hash of all that is copied to the kubelet's files, and that only a join brings.
    pub fn checksum_of_credentials(&self) -> Fingerprint {
        let (grant, node) = (&self.grant, &self.node);
        let certificates =
            (&grant.client_certificate, &grant.serving_certificate, &grant.cluster_ca);
        let secrets = (&self.client_key, &self.serving_key, &grant.bootstrap_token);
        let all = (certificates, secrets, &node.name, &node.node_ips, &node.provider_id);
        Fingerprint::of(&serde_json::to_vec(&all).expect("these are plain data"))
    }

    pub fn is_damaged(&self) -> bool {
        if let Some(checksum) = self.checksum {
            return checksum != self.checksum_of_credentials();
        }
        // The first release wrote no checksum.
        let pairs = [
            (&self.grant.client_certificate, &self.client_key),
            (&self.grant.serving_certificate, &self.serving_key),
        ];
        let is_mismatched = |(certificate, key): (&Option<String>, &String)| {
            let own = PrivateKey::from_pem(key).map(|key| key.public().fingerprint());
            certificate.as_ref().is_some_and(|pem| {
                own.is_none() || first(pem).and_then(|der| trust::pin_of(&der)) != own
            })
        };
        pairs.into_iter().any(is_mismatched) || first(&self.grant.cluster_ca).is_none()
    }

    /// Returns when its client certificate starts, if that is still to come by this machine's clock.
    pub fn not_valid_until(&self) -> Option<Timestamp> {
        self.validity().map(|(from, _)| from).filter(|from| *from > Timestamp::now() + SKEW)
    }

    /// Whether its credentials are of no use, so that only another join helps.
    pub fn is_unsound(&self) -> bool {
        self.is_damaged() || self.not_valid_until() > Some(Timestamp::now() + FAR_AHEAD)
    }

    /// Refuses to put a certificate that is not valid now in the place of one that is.
    pub fn check_may_replace(&self, earlier: &Self) -> Result<(), Error> {
        // This machine's clock may always have been off, by as much as at the earlier join.
        let offset = earlier.received_at.map(|at| earlier.grant.issued_at.duration_since(at));
        let times = [Timestamp::now(), Timestamp::now() + offset.unwrap_or_default()];
        let is_valid_at = |state: &Self, now: Timestamp| {
            state.validity().is_some_and(|(from, until)| from <= now + SKEW && now < until)
        };
        let is_good =
            !earlier.is_damaged() && earlier.claim == self.claim && is_valid_at(earlier, times[0]);
        match self.validity() {
            Some((from, until))
                if is_good && !times.into_iter().any(|now| is_valid_at(self, now)) =>
            {
                Err(Error::NotYet(format!(
                    "the new certificate is valid only from {from:.0} to {until:.0}, and it is {:.0} here, so the kubelet keeps \
                 its own. Check the verifier's clock, and this machine's",
                    times[0]
                )))
            }
            _ => Ok(()),
        }
    }

    fn validity(&self) -> Option<(Timestamp, Timestamp)> {
        let der = first(self.grant.client_certificate.as_ref()?)?;
        let dates = x509_parser::parse_x509_certificate(&der).ok()?.1.validity.clone();
        let [from, until] = [dates.not_before, dates.not_after]
            .map(|date| Timestamp::from_second(date.timestamp()).ok());
        from.zip(until)
    }
}

fn first(pem: &str) -> Option<Vec<u8>> {
    nodeproof_protocol::pem::certificates(pem.as_bytes()).ok()?.into_iter().next()
}
