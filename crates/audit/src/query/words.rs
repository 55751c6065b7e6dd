//! This module describes a record in one sentence. The text is not escaped, so callers must make it
//! safe to print.

use std::collections::BTreeMap;
use std::fmt::Display;

use nodeproof_protocol::ReasonCode;

use super::Finding;
use crate::Record;

impl Record {
    pub fn headline(&self) -> String {
        let Self { detail, count, .. } = self;
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        let (reason, user, operator) = (text(&self.reason), text(&self.user), self.operator());
        match self.event.as_str() {
            "admitted" if self.new_identity_key => {
                "passed every check, with a new identity key".into()
            }
            "admitted" => format!(
                "passed every check{}",
                clause(", and takes the name of ", self.replaces.as_ref())
            ),
            "joined" => {
                let verb = if self.first_join { "joined" } else { "renewed" };
                format!("{verb} in group {} (proof: {})", text(&self.group), self.attestation())
            }
            "configured" => "was given its kOps config".into(),
            "rebooted" => "asked through kOps's protocol, and was told that it has joined".into(),
            "refused" => format!("{reason}: {detail}"),
            "abandoned" => format!("the caller left at the step {}", self.step),
            "summary" => {
                format!("{count} more, not recorded individually: {}", counts(&self.by_reason))
            }
            "approved" => {
                format!("the request of {user} for a {} certificate was approved", self.usage)
            }
            "issued" => format!("Kubernetes signed a {} certificate for {user}", self.usage),
            "denied" => {
                let verb = if self.enforced { "was" } else { "would have been" };
                let times = if *count > 1 { format!(" {count} times") } else { String::new() };
                format!("{reason}: a {} of {user} {verb} denied{times}: {detail}", self.gate)
            }
            "published" if self.labels.is_empty() => {
                "its Node's annotations or taints were updated".into()
            }
            "published" => format!("its Node's labels were changed: {}", list(self.labels.keys())),
            "collected" => "its registration was deleted, as the instance is gone".into(),
            "listing_changed" => match self.action.as_str() {
                "removed" => "was removed, as its provider no longer reports it".into(),
                "held" => {
                    "went missing from its provider with many others, so its removal is held".into()
                }
                _ => "is reported by its provider again".into(),
            },
            "operator" => format!("{} by {operator}", self.action),
            "migrated" => {
                format!("{} records were moved into the cluster by {operator}", self.records)
            }
            "ledger_created" => format!("an empty ledger was made by {operator}"),
            "ledger_restored" => {
                let by = if self.user.is_some() { &operator } else { "the verifier" };
                format!("{} records of the ledger were restored by {by}", self.records)
            }
            "chain_retired" => {
                format!("the chain{} was retired by {operator}", clause(" ", self.head.as_ref()))
            }
            "started" => format!("nodeproof {} started on {}", self.version, self.replica),
            "stopped" => format!("nodeproof stopped on {}", self.replica),
            "inventory_loaded" => {
                let changes =
                    list(self.changes.iter().map(|(name, change)| format!("{name} {change}")));
                format!(
                    "the inventory was reloaded, with {} machines{}",
                    self.nodes,
                    clause(": ", Some(changes).filter(|all| !all.is_empty()))
                )
            }
            "inventory_rejected" => format!("a changed inventory was rejected: {detail}"),
            "torn_line" if self.by_a_crash => "a crash had left part of a line".into(),
            "torn_line" => "the file ended in bytes that no crash could have left".into(),
            "resumed" => format!("the log can be written again, after: {}", self.failure),
            "pruned" => format!(
                "retention removed the records{}",
                clause(" up to ", self.through.as_ref().map(|head| head.seq))
            ),
            "head_mismatch" => format!(
                "the chain does not continue from the saved head{}",
                clause(" ", self.head.as_ref())
            ),
            _ => "an event of a later release".into(),
        }
    }

    /// Returns the fix for a refused join. A denial needs none, because its `detail` includes the
    /// fix.
    pub fn fix(&self) -> Option<String> {
        let reason = self.reason.as_deref().filter(|_| self.event == "refused")?;
        let code = ReasonCode::ALL.iter().find(|code| code.as_str() == reason)?;
        let verb = match code {
            ReasonCode::IdentityConflict => Some("forget"),
            ReasonCode::WindowClosed | ReasonCode::Removed => Some("enroll"),
            ReasonCode::Revoked => Some("reinstate"),
            _ => None,
        };
        // The instance is validated first, because people will paste the command into a shell.
        let instance =
            self.instance.as_ref().and_then(|text| text.parse::<nodeproof_protocol::Claim>().ok());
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

    fn operator(&self) -> String {
        let in_kubernetes = clause(", in Kubernetes ", self.kubernetes_user.as_ref());
        format!(
            "{}{in_kubernetes}{}",
            self.user.as_deref().unwrap_or_default(),
            clause(": ", self.note.as_ref())
        )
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
