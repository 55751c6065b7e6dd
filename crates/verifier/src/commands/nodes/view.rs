//! Formats ledger records for people and for scripts.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Display;

use jiff::{SignedDuration, Timestamp};
use nodeproof_config::Config;
use nodeproof_decision::{Record, Removal, RemovalCause};
use nodeproof_kubernetes::replicas::Listed;
use nodeproof_ledger::Listing;
use nodeproof_protocol::{Claim, GroupName, NodeName, printable};
use nodeproof_system::Error;
use serde::Serialize;
use serde_json::json;

use super::Context;
use crate::commands::audit::Log;
use crate::commands::{Report, print_to_stderr, table};

#[derive(Serialize)]
pub struct View {
    /// `None` for a Node that the ledger does not know.
    pub instance: Option<String>,
    pub node: Option<NodeName>,
    pub state: &'static str,
    pub expires_at: Option<Timestamp>,
    /// The state in continuous attestation, for a machine with a TPM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attestation: Option<&'static str>,
    /// The inventory's entry, for a machine that the ledger has no record of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listed: Option<Listed>,
    #[serde(skip_serializing_if = "Option::is_none")]
    latest_refusal: Option<LatestRefusal>,
    #[serde(flatten)]
    pub record: Record,
}

#[derive(Serialize)]
struct LatestRefusal {
    reason: String,
    time: Timestamp,
    audit_id: String,
}

/// Older refusals are not searched for.
const REFUSALS_SINCE: SignedDuration = SignedDuration::from_hours(30 * 24);
pub const UNADOPTED: &str = "unadopted";

pub(super) async fn list(site: Context) -> Result<Report, Error> {
    let (mut views, verdict) = all(&site).await?;
    if let Err(error) = add_refusals(site.config, &mut views).await {
        print_to_stderr(&format!("warning: the latest refusals are left out: {error}"));
    }
    let head = [
        "NODE",
        "STATE",
        "GROUP",
        "ADDRESS",
        "EXPIRES",
        "INSTANCE",
        "ATTESTATION",
        "LATEST REFUSAL",
    ];
    let mut rows: Vec<_> =
        [head.map(String::from)].into_iter().chain(views.iter().map(View::row)).collect();
    let is_used = [
        views.iter().any(|view| view.attestation.is_some()),
        views.iter().any(|view| view.latest_refusal.is_some()),
    ];
    for row in &mut rows {
        let used = Vec::from_iter(
            row[6..].iter_mut().map(std::mem::take).zip(is_used).filter(|(_, is_used)| *is_used),
        );
        row[6..].iter_mut().zip(used).for_each(|(cell, (text, _))| *cell = text);
    }
    let text = if views.is_empty() { "No machine has joined yet.".into() } else { table(&rows) };
    Ok(Report { text, json: json!(views), verdict })
}

/// Returns every machine and every Node. The inner error says what had to be left out.
pub async fn all(site: &Context) -> Result<(Vec<View>, Result<(), Error>), Error> {
    let Listing { records, unreadable } = site.ledger.listing().await?;
    let unrecorded = site.unrecorded(&records).await.unwrap_or_else(|error| {
        print_to_stderr(&format!("warning: machines that have not joined are left out: {error}"));
        Vec::new()
    });
    let kept = records.into_iter().filter(|(_, record)| !record.is_blank());
    let mut views: Vec<_> = kept.map(|(instance, record)| View::new(&instance, record)).collect();
    let others = other_nodes(site, &views).await;
    let verdict = others.map(|others| views.extend(others)).map_err(|error| {
        let message = format!("Nodes that are not in the ledger are left out: {error}");
        error.reworded(message)
    });
    let mut unrecorded =
        BTreeMap::from_iter(unrecorded.into_iter().map(|listed| (listed.name.clone(), listed)));
    for view in views.iter_mut().filter(|view| view.instance.is_none()) {
        view.listed = view.node.as_ref().and_then(|name| unrecorded.remove(name));
    }
    views.extend(unrecorded.into_values().map(|listed| {
        let instance = Claim::Inventory { name: listed.name.clone() };
        View {
            node: Some(listed.name.clone()),
            state: "listed",
            listed: Some(listed),
            ..View::new(&instance, Record::default())
        }
    }));
    let left_out = Vec::from_iter(unreadable.iter().map(ToString::to_string));
    let verdict = match left_out.is_empty() {
        true => verdict,
        false => Err(Error::Failed(format!("records are left out:\n{}", left_out.join("\n")))),
    };
    Ok((views, verdict))
}

/// Looks up why each machine that has not joined was last refused, by any replica.
async fn add_refusals(config: Config, views: &mut [View]) -> Result<(), Error> {
    let instance = |view: &View| {
        view.instance.clone().or_else(|| {
            Some(Claim::Inventory { name: view.listed.as_ref()?.name.clone() }.to_string())
        })
    };
    let waiting = views
        .iter_mut()
        .filter(|view| view.record.registration.is_none() && !view.record.is_revoked_or_removed());
    let mut waiting =
        HashMap::<_, _>::from_iter(waiting.filter_map(|view| Some((instance(view)?, view))));
    if waiting.is_empty() {
        return Ok(());
    }

    Log::each_recent(config, "refused", REFUSALS_SINCE, |record, _| {
        if let Some((view, reason)) =
            record.instance().and_then(|instance| waiting.get_mut(instance)).zip(record.reason())
        {
            view.latest_refusal = Some(LatestRefusal {
                reason: printable(reason),
                time: record.time,
                audit_id: printable(&record.id),
            });
        }
        Ok(())
    })
    .await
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
            UNADOPTED
        };
        View {
            instance: None,
            node: Some(name),
            state,
            expires_at: None,
            attestation: None,
            listed: None,
            latest_refusal: None,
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
        Self {
            instance: Some(instance.to_string()),
            node: record.name().cloned(),
            state: record.state(Timestamp::now()),
            expires_at: record.expiry(),
            attestation: record.attestation_state(),
            listed: None,
            latest_refusal: None,
            record,
        }
    }

    pub fn group(&self) -> Option<&GroupName> {
        let registered = self.record.registration.as_ref().map(|registration| &registration.group);
        registered.or(self.listed.as_ref().map(|listed| &listed.group))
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
        rows.extend(self.record.refused_boot.as_ref().map(|refused| {
            ("Refused boot", format!("{:.0}: {}", refused.at, printable(&refused.problem)))
        }));
        rows.extend(self.attestation.map(|state| {
            (
                "Attestation",
                self.record
                    .health
                    .as_ref()
                    .map_or(state.into(), |health| format!("{state} since {:.0}", health.since)),
            )
        }));
        if let Some(health) = &self.record.health {
            rows.extend(health.problem.as_ref().map(|problem| ("Problem", printable(problem))));
            rows.extend(
                health.consequence.outcome().map(|outcome| ("Consequence", outcome.into())),
            );
            rows.extend(health.trial_failure.as_ref().map(|why| ("In trial", printable(why))));
        }
        rows.extend(self.record.enrolled_key.map(|key| ("Enrolled TPM", key.to_string())));
        rows.extend(
            self.record
                .reimage_until
                .filter(|until| *until > Timestamp::now())
                .map(|until| ("Reimage", format!("allowed once, until {until:.0}"))),
        );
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

    fn row(&self) -> [String; 8] {
        fn cell(value: Option<impl Display>) -> String {
            value.map_or("-".into(), |value| value.to_string())
        }
        let registration = self.record.registration.as_ref();
        [
            cell(self.node.as_ref()),
            self.state.into(),
            cell(self.group()),
            cell(
                registration
                    .map(|registration| registration.address)
                    .or(self.listed.as_ref().map(|listed| listed.address)),
            ),
            cell(self.expires_at),
            cell(self.instance.as_ref()),
            cell(self.attestation),
            self.latest_refusal.as_ref().map_or(String::new(), |latest| {
                format!("{} at {:.0} (audit ID {})", latest.reason, latest.time, latest.audit_id)
            }),
        ]
    }
}
