//! Recognising an inventory's machine after its entry has been renamed.
//!
//! The ledger knows such a machine by the first name that its entry had. An address or TPM that the
//! operator puts in the inventory carries the record over to the new entry. A key or TPM that a
//! caller presents can only get the caller refused: otherwise a stolen key would move a node to the
//! thief's machine.

use std::net::IpAddr;

use jiff::Timestamp;
use nodeproof_protocol::Fingerprint;
use serde::{Deserialize, Serialize};

use crate::Record;

/// Identifies a machine apart from its name. The serialized form is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identifiers {
    pub address: IpAddr,
    pub identity_key: Option<Fingerprint>,
    pub endorsement_key: Option<Fingerprint>,
}

impl Record {
    /// Returns whether the record holds a restriction that the machine could evade under a new
    /// name.
    pub fn has_restrictions(&self) -> bool {
        self.registration.is_some() || self.is_denied_by_operator() || self.enrolled_key.is_some()
    }

    /// Returns whether an operator has revoked or removed the machine.
    pub fn is_denied_by_operator(&self) -> bool {
        self.revocation.is_some() || self.removed_at().is_some()
    }

    pub fn identifiers(&self) -> Option<Identifiers> {
        let Some(registration) = &self.registration else { return self.known_by };
        let endorsement_key = registration.tpm.as_ref().map(|tpm| tpm.endorsement_key);
        Some(Identifiers {
            address: registration.address,
            identity_key: Some(registration.identity_key),
            endorsement_key,
        })
    }

    /// Returns the address at which any machine is assumed to be this one. Addresses are reused, so
    /// the reservation ends when an operator removes the machine or its last certificate expires.
    pub fn reserved_address(&self, now: Timestamp) -> Option<IpAddr> {
        let is_live =
            self.registration.is_some() && (self.is_certified(now) || self.token.is_some());
        let is_awaited =
            self.enrolled_key.is_some() && self.registration.is_none() && self.removal.is_none();
        let is_reserved = self.revocation.is_some() || is_live || is_awaited;
        self.identifiers().filter(|_| is_reserved).map(|known| known.address)
    }
}
