//! Which machine owns a node name or a TPM.

use jiff::Timestamp;
use nodeproof_protocol::{Claim, Fingerprint, NodeName};

use crate::{Gone, Owner, Record, Refusal};

/// Something that only one instance may be registered with.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Lock {
    Name(NodeName),
    Tpm(Fingerprint),
}

impl Lock {
    /// Returns the locks that a record is registered with.
    pub fn of(record: &Record) -> impl Iterator<Item = Self> + use<> {
        let name =
            record.registration.as_ref().map(|registration| Self::Name(registration.name.clone()));
        name.into_iter().chain(record.tpm().map(|tpm| Self::Tpm(tpm.endorsement_key)))
    }

    /// Returns whether the record is registered with this lock.
    pub fn is_in(&self, record: &Record) -> bool {
        match self {
            Self::Name(name) => record.registration_for(name).is_some(),
            Self::Tpm(key) => record.tpm().is_some_and(|tpm| tpm.endorsement_key == *key),
        }
    }

    /// A name stays needed after its registration ends, so that old certificates are still denied.
    pub fn is_needed_by(&self, record: &Record, now: Timestamp) -> bool {
        match self {
            Self::Name(name) => record.needs_name(name, now),
            Self::Tpm(_) => self.is_in(record),
        }
    }
}

impl Owner {
    /// Returns whether nodeproof enforces this owner's record on its node name.
    ///
    /// `is_first` says that the name was not managed when this owner took it. A store with no
    /// transactions writes the lock before the record, and an adoption that is interrupted between
    /// the two must not deny the running kubelet.
    pub fn manages_name(&self, is_first: bool) -> bool {
        !is_first || self.record.name().is_some() || self.record.revocation.is_some()
    }
}

/// Proof that no other machine has a better claim to the node's name.
pub(crate) struct NameAvailable(Ownership);

enum Ownership {
    Free,
    Own,
    /// The previous owner is gone, or an operator has forgotten it.
    Takeover(Box<Owner>),
}

impl NameAvailable {
    pub(crate) fn check(
        own: &Claim,
        name: &NodeName,
        record: &Record,
        owner: Option<&Owner>,
        gone: Option<&Gone>,
    ) -> Result<Self, Refusal> {
        match owner {
            Some(other) if other.instance != *own && other.record.name() == Some(name) => {
                let is_gone = gone.is_some_and(|gone| *gone.instance() == other.instance);
                if other.record.registration.is_some() && !is_gone {
                    return Err(Refusal::NameTaken {
                        name: name.clone(),
                        owner: other.instance.clone(),
                    });
                }
                Ok(Self(Ownership::Takeover(other.clone().into())))
            }
            _ if record.name() == Some(name) => Ok(Self(Ownership::Own)),
            // This includes an owner whose join was interrupted before it wrote its record.
            _ => Ok(Self(Ownership::Free)),
        }
    }

    pub(crate) fn is_free(&self) -> bool {
        matches!(self.0, Ownership::Free)
    }

    pub(crate) fn previous_owner(&self) -> Option<&Owner> {
        match &self.0 {
            Ownership::Takeover(previous) => Some(previous),
            Ownership::Free | Ownership::Own => None,
        }
    }
}

/// Proof that no operator has revoked or removed the machine.
pub(crate) struct NotRevoked(());

impl Record {
    pub(crate) fn check_not_revoked_or_removed(
        &self,
        instance: &Claim,
    ) -> Result<NotRevoked, Refusal> {
        match (&self.revocation, self.removed_at()) {
            (Some(revocation), _) => Err(Refusal::Revoked { at: revocation.at }),
            (None, Some(at)) => Err(Refusal::Removed { instance: instance.clone(), at }),
            (None, None) => Ok(NotRevoked(())),
        }
    }
}
