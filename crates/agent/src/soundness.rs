//! Checks that the saved credentials can be given to the kubelet: they must be unchanged since they
//! were received, and valid now.

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::Fingerprint;

use crate::Error;
use crate::keys::PrivateKey;
use crate::state::State;

/// Kubernetes backdates its certificates by this much to allow for clock skew.
const SKEW: SignedDuration = SignedDuration::from_mins(5);
/// A certificate is replaced only if its validity starts more than this far in the future, so that
/// a node whose clock is slightly behind does not renew in a loop.
const FAR_AHEAD: SignedDuration = SignedDuration::from_hours(1);

impl State {
    /// Returns a hash of the values that are copied to the kubelet's files and that only a join can
    /// provide.
    pub fn checksum_of_credentials(&self) -> Fingerprint {
        let (grant, node) = (&self.grant, &self.node);
        let certificates =
            (&grant.client_certificate, &grant.serving_certificate, &grant.cluster_ca);
        let secrets = (&self.client_key, &self.serving_key, &grant.bootstrap_token);
        let all = (
            certificates,
            secrets,
            &self.settings.cluster,
            &node.name,
            &node.node_ips,
            &node.provider_id,
        );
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
                own.is_none()
                    || first(pem).and_then(|der| nodeproof_system::tls::pin_of(&der)) != own
            })
        };
        pairs.into_iter().any(is_mismatched) || first(&self.grant.cluster_ca).is_none()
    }

    /// Returns the start of the client certificate's validity, if that is in the future by this
    /// machine's clock.
    pub fn not_valid_until(&self) -> Option<Timestamp> {
        self.validity().map(|(from, _)| from).filter(|from| *from > Timestamp::now() + SKEW)
    }

    /// Returns whether the saved credentials are unusable, so that the machine must join again.
    pub fn is_unusable(&self) -> bool {
        self.is_damaged() || self.not_valid_until() > Some(Timestamp::now() + FAR_AHEAD)
    }

    /// Fails if this state would replace a currently valid certificate with one that is not valid
    /// now.
    pub fn check_may_replace(&self, earlier: &Self) -> Result<(), Error> {
        // This machine's clock may have a constant offset, so the time is also tried with the
        // offset that was seen at the earlier join.
        let offset = earlier.grant.issued_at.duration_since(earlier.received_at);
        let times = [Timestamp::now(), Timestamp::now() + offset];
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
