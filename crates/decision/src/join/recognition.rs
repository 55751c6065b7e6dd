//! Refuses a first join by a machine that the ledger knows under another inventory name.

use jiff::Timestamp;
use nodeproof_protocol::Claim;

use crate::{Owner, Record, Refusal, Requested};

impl Requested {
    /// Returns what the caller has in common with another entry's record, in words.
    pub fn resembles(&self, other: &Record, now: Timestamp) -> Option<&'static str> {
        let known = other.identifiers().filter(|_| other.has_restrictions())?;
        // A lease says nothing of which machine has it.
        let address =
            other.reserved_address(now).filter(|_| self.subject.instance.subnet().is_none());
        if known.identity_key == Some(self.subject.keys.identity.fingerprint())
            && (other.registration.is_some() || other.is_denied_by_operator())
        {
            Some("identity key")
        } else if address.is_some_and(|at| self.subject.instance.primary_addresses.contains(&at)) {
            Some("address")
        } else {
            // A shared TPM counts only if the other machine is revoked or removed. Otherwise a TPM
            // can be taken over in the same way as a name.
            let is_same_tpm =
                known.endorsement_key.is_some() && known.endorsement_key == self.offered_tpm;
            (is_same_tpm && other.is_denied_by_operator()).then_some("TPM")
        }
    }

    /// Refuses a first join by a machine that the ledger knows under another entry's name.
    pub(crate) fn check_is_new(&self, others: &[Owner], now: Timestamp) -> Result<(), Refusal> {
        let is_other = |other: &&Owner| other.instance != *self.claim();
        let found = others
            .iter()
            .filter(is_other)
            .find_map(|other| Some((other, self.resembles(&other.record, now)?)));
        let Some((Owner { instance, record }, by)) = found else { return Ok(()) };
        let cause = record
            .check_not_revoked_or_removed(instance)
            .err()
            .unwrap_or_else(|| conflict(instance, record));
        Err(Refusal::SameMachine { instance: instance.clone(), by, cause: cause.into() })
    }
}

fn conflict(instance: &Claim, record: &Record) -> Refusal {
    let since = record
        .registration
        .as_ref()
        .map(|registration| registration.joined_at)
        .or(record.enrolled_at);
    Refusal::IdentityConflict { instance: instance.clone(), since: since.unwrap_or_default() }
}
