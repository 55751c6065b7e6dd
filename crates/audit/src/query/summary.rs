//! This module describes a record in one sentence. The text is not escaped, so callers must make it
//! safe to print.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use nodeproof_decision::Departure;
use nodeproof_protocol::ReasonCode;
use serde_json::json;

use super::Finding;
use crate::{Denied, Event, Operator, Record, Signing};

impl Record {
    /// Every event has an arm here, so a new one does not compile until it can be read.
    pub fn headline(&self) -> String {
        match &self.event {
            Event::Admitted { new_identity_key: true, .. } => {
                "passed every check, with a new identity key".into()
            }
            Event::Admitted { replaces, .. } => format!(
                "passed every check{}",
                clause(", and takes the name of ", replaces.as_ref())
            ),
            Event::Joined { attempt, first_join, .. } => {
                let verb = if *first_join { "joined" } else { "renewed" };
                format!(
                    "{verb}{} (proof: {})",
                    clause(" in group ", self.group()),
                    attempt.attestation()
                )
            }
            Event::Configured { .. } => "was given its kOps config".into(),
            Event::Rebooted { .. } => {
                "asked through kOps's protocol, and was told that it has joined".into()
            }
            Event::Refused { reason, detail, .. } => format!("{reason}: {detail}"),
            Event::Abandoned { attempt } => format!(
                "the caller left at the step {}",
                json!(attempt.step).as_str().unwrap_or_default()
            ),
            Event::Summary { count, by_reason, .. } => {
                format!("{count} more, not recorded individually: {}", counts(by_reason))
            }
            Event::Approved(Signing { user, usage, .. }) => {
                format!("the request of {user} for a {usage} certificate was approved")
            }
            Event::Issued { signing: Signing { user, usage, .. }, .. } => {
                format!("Kubernetes signed a {usage} certificate for {user}")
            }
            Event::Denied {
                denied: Denied { gate, user, reason, detail, enforced, .. },
                count,
            } => {
                let verb = if *enforced { "was" } else { "would have been" };
                let times = if *count > 1 { format!(" {count} times") } else { String::new() };
                format!("{reason}: a {gate} of {user} {verb} denied{times}: {detail}")
            }
            Event::Published { labels, .. } if labels.is_empty() => {
                "its Node's annotations or taints were updated".into()
            }
            Event::Published { labels, .. } => {
                format!("its Node's labels were changed: {}", list(labels.keys()))
            }
            Event::AttestationChanged(change) => match &change.health {
                None => "attests only at its joins again".into(),
                Some(health) => {
                    let consequence = clause(", and it is ", health.consequence.outcome());
                    format!(
                        "its attestation is {}{consequence}{}{}",
                        health.state.as_str(),
                        clause(": ", health.problem.as_ref()),
                        clause("; in trial, ", health.trial_failure.as_ref())
                    )
                }
            },
            Event::TpmPending(pending) => format!(
                "a machine at {} that calls itself {} offers the TPM {}",
                pending.source.ip(),
                pending.claimed,
                pending.endorsement_key
            ),
            Event::Collected { .. } => {
                "its registration was deleted, as the instance is gone".into()
            }
            Event::ListingChanged { action, .. } => match Departure::named(action) {
                Some(Departure::Removed) => {
                    "was removed, as its provider no longer reports it".into()
                }
                Some(Departure::Held) => {
                    "went missing from its provider with many others, so its removal is held".into()
                }
                Some(Departure::Returned) | None => "is reported by its provider again".into(),
            },
            Event::Operator { action, by, note, until, .. } => {
                let until = until.map(|time| format!("{time:.0}"));
                format!(
                    "{action} by {by}{}{}",
                    clause(", until ", until.as_ref()),
                    clause(": ", note.as_ref())
                )
            }
            Event::Migrated { by, records } => {
                format!("{records} records were moved into the cluster by {by}")
            }
            Event::LedgerCreated(by) => format!("an empty ledger was made by {by}"),
            Event::LedgerRestored { by, records, .. } => {
                let by = by.as_ref().map_or("the verifier".into(), ToString::to_string);
                format!("{records} records of the ledger were restored by {by}")
            }
            Event::ChainRetired { by, head, note } => {
                format!("the chain {head} was retired by {by}{}", clause(": ", note.as_ref()))
            }
            Event::Started { .. } => {
                format!("nodeproof {} started on {}", self.version, self.replica)
            }
            Event::Stopped => format!("nodeproof stopped on {}", self.replica),
            Event::InventoryLoaded { nodes, changes } => {
                let changes = list(changes.iter().map(|(name, change)| format!("{name} {change}")));
                let changes = clause(": ", Some(changes).filter(|all| !all.is_empty()));
                format!("the inventory was reloaded, with {nodes} machines{changes}")
            }
            Event::ConfigLoaded { .. } => "the config was reloaded".into(),
            Event::ConfigRejected { detail } => format!("a changed config was rejected: {detail}"),
            Event::InventoryRejected { detail } => {
                format!("a changed inventory was rejected: {detail}")
            }
            Event::TornLine { by_a_crash: true, .. } => "a crash had left part of a line".into(),
            Event::TornLine { .. } => {
                "the file ended in bytes that no crash could have left".into()
            }
            Event::Resumed { failure } => format!("the log can be written again, after: {failure}"),
            Event::Pruned { through, .. } => {
                format!("retention removed the records up to {}", through.seq)
            }
            Event::HeadMismatch { head } => {
                format!("the chain does not continue from the saved head {head}")
            }
            Event::Unknown => "an event of a later release".into(),
        }
    }

    /// Returns the fix for a refused join. A denial needs none, because its `detail` includes the
    /// fix.
    pub fn fix(&self) -> Option<String> {
        let Event::Refused { reason, .. } = &self.event else { return None };
        let code = ReasonCode::ALL.iter().find(|code| code.as_str() == reason)?;
        let verb = match code {
            ReasonCode::IdentityConflict => Some("forget"),
            ReasonCode::WindowClosed | ReasonCode::Removed => Some("enroll"),
            ReasonCode::Revoked => Some("reinstate"),
            _ => None,
        };
        // The instance is validated first, because people will paste the command into a shell.
        let instance =
            self.instance().and_then(|text| text.parse::<nodeproof_protocol::Claim>().ok());
        let command = verb
            .zip(instance)
            .map(|(verb, instance)| format!("nodeproof nodes {verb} {instance} --config FILE"));
        let caveat = if Finding::of(self) == Some(Finding::Impersonation) {
            "None, if the caller is an impostor. Otherwise: "
        } else {
            ""
        };
        Some(format!("{caveat}{}{}", code.advice(), clause(" If you trust the machine: ", command)))
    }
}

impl Display for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.user, clause(", in Kubernetes ", self.kubernetes_user.as_ref()))
    }
}

pub fn clause(lead: &str, value: Option<impl Display>) -> String {
    value.map_or(String::new(), |value| format!("{lead}{value}"))
}

pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Formats the counts, largest first.
pub fn counts(counts: &BTreeMap<impl Display, u64>) -> String {
    let mut sorted: Vec<_> = counts.iter().collect();
    sorted.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    list(sorted.into_iter().map(|(what, count)| format!("{what} ({count})")))
}
