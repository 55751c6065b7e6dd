//! Compares the agent's state with the clock and the kubelet's files, to tell what is due.

use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::message::StatusQuery;

use crate::kubelet;
use crate::state::State;

const CLOCK_SLACK: SignedDuration = SignedDuration::from_mins(1);

impl State {
    /// Records the changes since `earlier` that a running kubelet has not picked up yet.
    #[must_use]
    pub fn with_changes_since(mut self, earlier: &Self) -> Self {
        let has_changed =
            self.api_url() != earlier.api_url() || kubelet::flags(&self) != kubelet::flags(earlier);
        self.flags_changed_at = has_changed.then(Timestamp::now).or(earlier.flags_changed_at);
        self.former_api_urls.clone_from(&earlier.former_api_urls);
        if self.api_url() != earlier.api_url() {
            self.former_api_urls.insert(earlier.api_url());
        }
        self
    }

    /// Builds the status query for a verifier. Returns `None` if the registered identity key is
    /// unknown, because an earlier release did not record a key that the TPM holds.
    pub fn query(&self, root: &Path) -> Option<StatusQuery> {
        let is_in_tpm = self.settings.tpm.as_ref().is_some_and(|tpm| tpm.holds_identity);
        let held = match &self.grant.client_certificate {
            Some(pem) => kubelet::describe(pem.as_bytes()),
            None => kubelet::own_certificate(root, self)
                .and_then(|_| kubelet::certificate_in_place(root)),
        };
        Some(StatusQuery {
            node: self.node.name.clone(),
            identity_key: self.shown_key.or((!is_in_tpm).then_some(self.identity_key))?,
            certificate: held.map(|(fingerprint, _)| fingerprint),
            join_ca_pins: self.grant.join_ca_pins.clone(),
            token_id: self.grant.bootstrap_token.as_ref().map(|token| token.id().into()),
        })
    }

    /// Returns whether the machine should join again now. A kubelet can renew its own certificate
    /// only while its machine keeps joining. A verifier of an earlier release sets no deadline for
    /// that, so a machine with a TPM then joins again halfway to the certificate's expiry.
    pub fn is_due(&self, root: &Path) -> bool {
        if self.owes_attestation || self.is_unusable() {
            return true;
        }
        if !self.kubelet_renews() {
            return self.is_past(self.renew_at);
        }
        let Some(until) = kubelet::own_certificate(root, self) else {
            return self.is_expired(root);
        };
        let halfway = self
            .grant
            .attested
            .then(|| self.received_at + until.duration_since(self.received_at) / 2);
        self.rejoin_at().or(halfway).is_some_and(|time| self.is_past(time))
    }

    pub fn is_expired(&self, root: &Path) -> bool {
        let has_credential =
            self.grant.client_certificate.is_some() || self.grant.bootstrap_token.is_some();
        (!has_credential || Timestamp::now() >= self.expires_at())
            && kubelet::own_certificate(root, self).is_none()
    }

    /// Returns whether a kubelet that starts now can authenticate. A kubelet reads a bootstrap
    /// token only at startup.
    pub fn is_good_for_a_boot(&self, root: &Path) -> bool {
        match self.grant.bootstrap_token {
            _ if self.is_damaged() => kubelet::is_set_up(root),
            None => !self.is_expired(root),
            Some(_) => {
                !self.is_past(self.renew_at) || kubelet::own_certificate(root, self).is_some()
            }
        }
    }

    /// Returns whether `time` has passed. Also returns true if the clock was set back, because the
    /// remaining lifetime is then unknown.
    fn is_past(&self, time: Timestamp) -> bool {
        let now = Timestamp::now();
        now >= time || now + CLOCK_SLACK < self.received_at
    }
}
