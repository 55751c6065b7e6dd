//! What each `nodes` command does to a machine's record.

use std::net::IpAddr;

use jiff::Timestamp;
use nodeproof_protocol::{Claim, Fingerprint};

use crate::{Identifiers, Record, Revocation};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Enroll(Option<Fingerprint>),
    Revoke { evict: bool },
    Remove,
    Forget { enrolled_key: bool },
    Reimage { until: Timestamp },
    Reinstate,
}

/// Describes an admin action on one machine.
#[derive(Debug, Clone)]
pub struct Command {
    pub action: Action,
    pub by: String,
    pub note: Option<String>,
    /// This is the inventory's address for a machine that has never joined.
    pub address: Option<IpAddr>,
    /// With a cluster, a machine that never joined may still run as a Node.
    pub has_cluster: bool,
}

impl Action {
    pub fn denies_machine(self) -> bool {
        matches!(self, Self::Revoke { .. } | Self::Remove)
    }

    /// The audit log stores this name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Enroll(_) => "enroll",
            Self::Revoke { evict: false } => "revoke",
            Self::Revoke { evict: true } => "revoke_and_evict",
            Self::Forget { enrolled_key: false } => "forget",
            Self::Forget { enrolled_key: true } => "forget_with_enrolled_key",
            Self::Reimage { .. } => "reimage",
            Self::Reinstate => "reinstate",
            Self::Remove => "remove",
        }
    }

    pub fn named(
        name: &str,
        endorsement_key: Option<Fingerprint>,
        until: Option<Timestamp>,
    ) -> Option<Self> {
        let all = [
            Self::Enroll(endorsement_key),
            Self::Revoke { evict: false },
            Self::Revoke { evict: true },
            Self::Forget { enrolled_key: false },
            Self::Forget { enrolled_key: true },
            Self::Reinstate,
            Self::Remove,
        ];
        all.into_iter()
            .chain(until.map(|until| Self::Reimage { until }))
            .find(|action| action.name() == name)
    }

    /// Sets or clears the enrolled key, if this action does either.
    pub(crate) fn with_enrolled_key(self, record: Record, now: Timestamp) -> Record {
        let enrolled_key = match self {
            Self::Enroll(Some(key)) => Some(key),
            Self::Forget { enrolled_key: true } => None,
            _ => return record,
        };
        let enrolled_key_at = record.enrolled_key_at.max(Some(now));
        Record { enrolled_key, enrolled_key_at, ..record }
    }
}

impl Command {
    pub fn applied_to(&self, instance: &Claim, record: Record, now: Timestamp) -> Record {
        // A Node that was never adopted is most likely named after its machine's ID.
        let named = |record: Record| match instance.id().parse() {
            Ok(name) if self.has_cluster => record.known_as(name),
            _ => record,
        };
        let record = self.action.with_enrolled_key(record, now);
        let mut after = match self.action {
            Action::Enroll(_) => record.enrolled(now),
            Action::Revoke { .. } => {
                let (by, note) = (self.by.clone(), self.note.clone());
                named(record.revoked(Revocation { at: now, by, note }))
            }
            Action::Remove => named(record.removed(now)),
            Action::Forget { .. } => record.forgotten(now),
            Action::Reimage { until } => {
                Record { reimage_until: record.registration.is_some().then_some(until), ..record }
            }
            Action::Reinstate => record.reinstated(now),
        };
        if after.has_restrictions() && after.identifiers().is_none() {
            after.known_by = self.address.map(|address| Identifiers {
                address,
                identity_key: None,
                endorsement_key: None,
            });
        }
        after
    }
}
