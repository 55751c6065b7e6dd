//! Formats ledger records for people and for scripts.

use std::collections::HashSet;
use std::fmt::Display;

use jiff::Timestamp;
use nodeproof_decision::{Record, Removal, RemovalCause, Token, Usage};
use nodeproof_ledger::Listing;
use nodeproof_protocol::{Claim, NodeName, printable};
use nodeproof_system::Error;
use serde::Serialize;
use serde_json::json;

use super::Context;
use crate::commands::{Report, table};

#[derive(Serialize)]
pub struct View {
    /// `None` for a Node that the ledger does not know.
    instance: Option<String>,
    node: Option<NodeName>,
    state: &'static str,
    expires_at: Option<Timestamp>,
    #[serde(flatten)]
    record: Record,
}

/// Returns when the last of the record's client certificates expires.
pub fn expiry(record: &Record) -> Option<Timestamp> {
    let client =
        record.certificates.iter().filter(|certificate| certificate.usage == Usage::Client);
    client.map(|certificate| certificate.expires_at).max()
}

pub(super) async fn list(site: &Context) -> Result<Report, Error> {
    let Listing { records, unreadable } = site.ledger.listing().await?;
    let kept = records.into_iter().filter(|(_, record)| !record.is_blank());
    let mut views: Vec<_> = kept.map(|(instance, record)| View::new(&instance, record)).collect();
    let others = other_nodes(site, &views).await;
    let verdict = others.map(|others| views.extend(others)).map_err(|error| {
        let message = format!("Nodes that are not in the ledger are left out: {error}");
        error.reworded(message)
    });
    let left_out = Vec::from_iter(unreadable.iter().map(ToString::to_string));
    let verdict = match left_out.is_empty() {
        true => verdict,
        false => Err(Error::Failed(format!("records are left out:\n{}", left_out.join("\n")))),
    };
    let head = ["NODE", "STATE", "GROUP", "ADDRESS", "EXPIRES", "INSTANCE"].map(String::from);
    let rows: Vec<_> = [head].into_iter().chain(views.iter().map(View::row)).collect();
    let text = if views.is_empty() { "No machine has joined yet.".into() } else { table(&rows) };
    Ok(Report { text, json: json!(views), verdict })
}

async fn other_nodes(site: &Context, known: &[View]) -> Result<Vec<View>, Error> {
    if site.config.kubernetes.is_none() {
        return Ok(Vec::new());
    }
    let known: HashSet<_> = known.iter().filter_map(|view| view.node.as_ref()).collect();
    let cluster = site.cluster("listing Nodes")?;
    let (nodes, hosts) =
        (cluster.nodes().await?, cluster.api_server_hosts().await.unwrap_or_default());
    let view = |name: NodeName| {
        let state = if site.config.policy.exemptions.is_control_plane(name.as_str())
            || hosts.contains_key(&name)
        {
            "control_plane"
        } else {
            "unadopted"
        };
        View {
            instance: None,
            node: Some(name),
            state,
            expires_at: None,
            record: Record::default(),
        }
    };
    Ok(nodes
        .into_iter()
        .map(|node| node.name)
        .filter(|name| !known.contains(name))
        .map(view)
        .collect())
}

impl View {
    pub fn new(instance: &Claim, record: Record) -> Self {
        let expires_at = expiry(&record);
        let state = match record {
            Record { revocation: Some(_), .. } => "revoked",
            Record { removal: Some(_), .. } => "removed",
            Record { missing_since: Some(_), .. } => "missing",
            Record { registration: Some(_), .. } if expires_at > Some(Timestamp::now()) => "joined",
            Record { token: Some(Token { expires_at, .. }), .. }
                if expires_at > Timestamp::now() =>
            {
                "has_token"
            }
            Record { registration: Some(_), .. } if record.is_certified(Timestamp::now()) => {
                "decertified"
            }
            Record { registration: Some(_), .. } => "expired",
            Record { enrolled_at: Some(_), .. } => "enrolled",
            Record { .. } => "not_joined",
        };
        Self {
            instance: Some(instance.to_string()),
            node: record.name().cloned(),
            state,
            expires_at,
            record,
        }
    }

    pub fn report(&self) -> Report {
        let Record { registration, certificates, enrolled_at, revocation, .. } = &self.record;
        let mut rows = vec![
            ("Instance", self.instance.clone().unwrap_or_default()),
            ("State", self.state.into()),
        ];
        if let Some(registration) = registration {
            rows.extend([
                ("Node", registration.name.to_string()),
                ("Group", registration.group.to_string()),
                ("Address", registration.address.to_string()),
                ("Identity key", registration.identity_key.to_string()),
                ("First join", format!("{:.0}", registration.joined_at)),
                ("Latest join", format!("{:.0}", registration.renewed_at)),
            ]);
        }
        rows.extend(self.record.listed_as.as_ref().map(|entry| ("Listed as", entry.to_string())));
        if let Some(tpm) = self.record.tpm() {
            rows.push(("TPM", format!("{} (trust: {})", tpm.endorsement_key, tpm.trust.as_str())));
            rows.extend(tpm.holds_identity.then(|| ("Identity", "in the TPM".into())));
            rows.extend(
                tpm.trial_failure
                    .as_ref()
                    .map(|why| ("Trial policy", format!("at the latest join: {}", printable(why)))),
            );
        }
        rows.extend(self.record.enrolled_key.map(|key| ("Enrolled TPM", key.to_string())));
        rows.extend(enrolled_at.map(|at| ("Enrolled", format!("{at:.0}"))));
        rows.extend(self.record.removal.map(|Removal { at, cause }| match cause {
            RemovalCause::Operator => ("Removed", format!("{at:.0} by an operator")),
            RemovalCause::Unlisted => {
                ("Removed", format!("{at:.0}, as its provider no longer reports it"))
            }
        }));
        rows.extend(
            self.record
                .missing_since
                .map(|at| ("Missing", format!("since {at:.0}; its removal is held"))),
        );
        rows.extend(registration.iter().filter_map(|registration| {
            Some(("Must join by", format!("{:.0}", registration.join_by?)))
        }));
        if let Some(revocation) = revocation {
            rows.push((
                "Revoked",
                format!("{:.0} by {}", revocation.at, printable(&revocation.by)),
            ));
            rows.extend(revocation.note.as_ref().map(|note| ("Note", printable(note))));
        }
        rows.extend(certificates.iter().map(|c| {
            ("Certificate", format!("{} {} until {:.0}", c.usage.as_str(), c.serial, c.expires_at))
        }));
        let rows: Vec<_> = rows.into_iter().map(|(label, value)| [label.into(), value]).collect();
        Report::done(table(&rows), json!(self))
    }

    fn row(&self) -> [String; 6] {
        fn cell(value: Option<impl Display>) -> String {
            value.map_or("-".into(), |value| value.to_string())
        }
        let registration = self.record.registration.as_ref();
        [
            cell(self.node.as_ref()),
            self.state.into(),
            cell(registration.map(|registration| &registration.group)),
            cell(registration.map(|registration| registration.address)),
            cell(self.expires_at),
            cell(self.instance.as_ref()),
        ]
    }
}
