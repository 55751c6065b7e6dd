//! A finding is a record that a security team should look at. It depends on that one record alone,
//! so the webhook, the report and an export always agree.

use nodeproof_decision::HealthState;
use serde::{Deserialize, Serialize};

use crate::{Attempt, Event, Record};

/// The variants are ordered by severity, most severe first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    LogTampering,
    IdentityConflict,
    Impersonation,
    RevokedMachine,
    BootRefused,
    AttestationFailed,
    StateDropped,
    AttestationStale,
    BootChanged,
    Reimaged,
    Flood,
}

impl Finding {
    /// Only these events can be findings.
    pub const EVENTS: &[&str] = &[
        "admitted",
        "attestation_changed",
        "joined",
        "refused",
        "denied",
        "summary",
        "head_mismatch",
        "torn_line",
        "chain_retired",
        "ledger_created",
        "ledger_restored",
    ];

    pub fn of(record: &Record) -> Option<Self> {
        Some(match &record.event {
            Event::HeadMismatch { .. } | Event::TornLine { by_a_crash: false, .. } => {
                Self::LogTampering
            }
            Event::Refused { attempt, reason, .. } => Self::of_refusal(attempt, reason)?,
            Event::Denied { denied, .. } => match denied.reason.as_str() {
                "unknown_credential" | "unknown_token" | "wrong_requester" => Self::Impersonation,
                "revoked" | "removed" => Self::RevokedMachine,
                _ => return None,
            },
            Event::Joined { .. } if record.tpm()?.boot_changed => Self::BootChanged,
            Event::Admitted { new_identity_key: true, adopts: None, .. } => Self::Reimaged,
            Event::ChainRetired { .. } | Event::LedgerCreated(_) => Self::StateDropped,
            Event::LedgerRestored { gaps, .. } if !gaps.is_empty() => Self::StateDropped,
            Event::Summary { .. } => Self::Flood,
            Event::AttestationChanged(change) => match change
                .health
                .as_ref()
                .map(|health| health.state)
                .filter(|state| Some(*state) != change.was)?
            {
                HealthState::Bad => Self::AttestationFailed,
                HealthState::Stale => Self::AttestationStale,
                HealthState::Good => return None,
            },
            _ => return None,
        })
    }

    fn of_refusal(attempt: &Attempt, reason: &str) -> Option<Self> {
        let source = attempt.source.ip();
        let is_from_the_machine = attempt.cloud.as_ref().is_some_and(|cloud| {
            cloud.addresses.contains(&source) || cloud.other_addresses.contains(&source)
        });
        Some(match reason {
            "identity_conflict" => Self::IdentityConflict,
            "callback_unreachable" if !is_from_the_machine => Self::Impersonation,
            "callback_mismatch"
            | "callback_intercepted"
            | "evidence_invalid"
            | "tpm_untrusted"
            | "tpm_taken" => Self::Impersonation,
            "tpm_required" if attempt.ledger.tpm.is_some() => Self::Impersonation,
            "revoked" | "removed" => Self::RevokedMachine,
            "tpm_policy" => Self::BootRefused,
            _ => return None,
        })
    }

    /// Parses the name that a finding has in JSON.
    pub fn named(kind: &str) -> Option<Self> {
        serde_json::from_value(kind.into()).ok()
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::LogTampering => "The log was changed",
            Self::IdentityConflict => "Identity conflict",
            Self::Impersonation => "Possible impersonation",
            Self::RevokedMachine => "A revoked machine tried again",
            Self::BootRefused => "Boot refused",
            Self::AttestationFailed => "A running machine failed attestation",
            Self::AttestationStale => "A machine stopped attesting",
            Self::StateDropped => "A ledger was reset or a chain retired",
            Self::BootChanged => "Boot changed",
            Self::Reimaged => "New identity key",
            Self::Flood => "Flood of refusals",
        }
    }

    /// Returns the harmless explanations of the finding, and what to do about it.
    pub fn advice(self) -> &'static str {
        match self {
            Self::StateDropped => {
                "A new ledger has no registrations, revocations or saved heads, and damage to a retired chain no longer fails verification. Unless the cluster is new, ask that operator why."
            }
            Self::LogTampering => {
                "Records are gone, or something else wrote to the file. A restored backup or a copied audit key does this too. Run `nodeproof audit verify`."
            }
            Self::IdentityConflict => {
                "Something on a machine that has joined asked again with another key. Unless the machine was reinstalled, look at what runs on its host network."
            }
            Self::Impersonation => {
                "A caller could not prove the identity that it claimed. A wrong --node-name, or a firewall with NAT, looks the same. Find out what is at its source address."
            }
            Self::RevokedMachine => "It is still running. Shut it down.",
            Self::AttestationFailed => {
                "It runs something that a policy does not allow, or its TPM went back in time. Unless it was upgraded or the policy changed, revoke it."
            }
            Self::AttestationStale => {
                "It sent no quote in time. A machine that is switched off, a stopped agent and a blocked port look the same. Check nodeproof-resident on it."
            }
            Self::BootRefused => {
                "Its TPM quoted a boot that the policy does not allow. Unless it was upgraded, revoke it."
            }
            Self::BootChanged => {
                "Its TPM quoted other values than at its last join, and the policy allows them. An upgrade does this."
            }
            Self::Reimaged => {
                "A machine registered a new identity key, as after a reimage. Its TPM attested to it, or an operator had allowed it."
            }
            Self::Flood => "Too many joins were refused to record each one. Look at the sources.",
        }
    }

    pub fn is_grave(self) -> bool {
        self <= Self::StateDropped
    }
}
