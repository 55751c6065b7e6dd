//! `audit reconcile` finds the Nodes, instances and credentials that the audit log does not account
//! for, by comparing the log with the cluster, the cloud and the API server's audit log.

pub mod api_log;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use nodeproof_audit::query::Filter;
use nodeproof_audit::{Event, IssuedCertificate, Record};
use nodeproof_config::Config;
use nodeproof_decision::{Action, LookupResult};
use nodeproof_kubernetes::Cluster;
use nodeproof_ledger::Ledger;
use nodeproof_protocol::{Claim, NodeName, printable};
use nodeproof_server::enforcement;
use nodeproof_server::providers::Providers;
use nodeproof_system::Error;
use serde::Serialize;
use serde_json::json;

use self::api_log::Uses;
use super::Log;
use crate::commands::{Report, table};

const CONCURRENT_LOOKUPS: usize = 200;

#[derive(Serialize)]
struct Mismatch {
    kind: &'static str,
    node: String,
    detail: String,
}

/// The state of the nodes according to the audit log.
#[derive(Default)]
struct LoggedState {
    /// For each node name, this is true after a join and false once its registration was deleted.
    admitted: HashMap<String, bool>,
    /// This maps each instance to its node name and its unexpired certificates.
    live: BTreeMap<String, (String, Vec<IssuedCertificate>)>,
}

#[derive(Default)]
struct Outcome {
    mismatches: Vec<Mismatch>,
    compared: Vec<String>,
    /// These are the errors of the lookups that failed.
    failures: Vec<String>,
}

pub async fn run(log: &Log, api_logs: &[PathBuf]) -> Result<Report, Error> {
    let config = log
        .config
        .as_ref()
        .ok_or_else(|| Error::Usage("give --config, to reach the cluster and the cloud".into()))?;
    let cluster = enforcement::connect(config).await?;
    let (ledger, mut outcome) =
        (nodeproof_ledger::open(config, cluster.as_ref())?, Outcome::default());
    // The credentials and Nodes are read before the audit log, so that the log already has the
    // record for each of them.
    let mut uses = Uses::read(api_logs, &config.policy.exemptions)?;
    let nodes = outcome.nodes(cluster.as_ref(), config).await;

    let (mut logged, now) = (LoggedState::default(), Timestamp::now());
    let events = ["admitted", "joined", "issued", "operator", "collected"].map(String::from).into();
    log.each(&Filter { events, ..Filter::default() }, |record, _| {
        record.all_certificates().for_each(|one| uses.explain(one.fingerprint));
        record.token_id().into_iter().for_each(|id| uses.explain_token(id));
        logged.add(record, now);
        Ok(())
    })?;

    // The ledger's certificates are added too, because retention may have removed their audit
    // records.
    for (instance, record) in ledger.records().await? {
        let name = record.name().map(ToString::to_string).unwrap_or_default();
        record
            .certificates
            .iter()
            .for_each(|one| logged.add_certificate(&instance.to_string(), &name, &one.into(), now));
    }
    for name in nodes {
        outcome.check_node(&name, &logged, &*ledger).await?;
    }
    outcome.check_instances(config, cluster.as_ref(), logged, &*ledger).await?;
    if !api_logs.is_empty() {
        outcome.compared.push(uses.summary());
        outcome.mismatches.extend(uses.unexplained().map(|(node, detail)| Mismatch {
            kind: "unknown_credential",
            node,
            detail,
        }));
    }
    Ok(outcome.report())
}

impl LoggedState {
    fn add(&mut self, record: Record, now: Timestamp) {
        let Some((name, instance)) = record.node().zip(record.instance()) else {
            return;
        };
        let has_joined = matches!(record.event, Event::Joined { .. });
        let has_left = matches!(record.event, Event::Collected { .. })
            || matches!(record.action(), Some(Action::Forget { .. } | Action::Remove));
        if has_joined || has_left {
            self.admitted.insert(name.into(), has_joined);
        }
        record.all_certificates().for_each(|one| self.add_certificate(instance, name, one, now));
    }

    fn add_certificate(
        &mut self,
        instance: &str,
        name: &str,
        certificate: &IssuedCertificate,
        now: Timestamp,
    ) {
        if certificate.expires_at > now {
            let (_, live) =
                self.live.entry(instance.into()).or_insert_with(|| (name.into(), Vec::new()));
            if !live.iter().any(|known| known.fingerprint == certificate.fingerprint) {
                live.push(certificate.clone());
            }
        }
    }
}

impl Outcome {
    /// Returns the names of all Nodes except the control plane's, which are exempt from
    /// enforcement.
    async fn nodes(&mut self, cluster: Option<&Cluster>, config: &Config) -> Vec<NodeName> {
        let Some(cluster) = cluster else {
            self.compared.push("Nodes: none, as the config has no `kubernetes` section.".into());
            return Vec::new();
        };
        let found = cluster
            .nodes()
            .await
            .inspect_err(|cause| self.failures.push(format!("the Nodes were not listed: {cause}")));
        let names = found.unwrap_or_default().into_iter().map(|node| node.name);
        let (outside, inside): (Vec<_>, Vec<_>) =
            names.partition(|name| config.policy.exemptions.is_control_plane(name.as_str()));
        self.compared.push(format!(
            "Nodes: {}, and {} more in control_plane_nodes.",
            inside.len(),
            outside.len()
        ));
        inside
    }

    async fn check_node(
        &mut self,
        name: &NodeName,
        logged: &LoggedState,
        ledger: &dyn Ledger,
    ) -> Result<(), Error> {
        let last_word = logged.admitted.get(name.as_str());
        if last_word == Some(&true) {
            return Ok(());
        }
        let registered = ledger
            .managed_owner(name)
            .await?
            .filter(|owner| owner.record.registration_for(name).is_some());
        let (kind, detail) = match (registered, last_word) {
            (Some(owner), _) => (
                "unrecorded_node",
                format!("the ledger has it registered to {}, and this log has no such join. Add the other replicas' logs; if none has it, the ledger was edited", owner.instance),
            ),
            (None, Some(_)) => ("unadmitted_node", "its machine was forgotten or is gone, and has not joined since. Delete the Node".into()),
            (None, None) => ("unadmitted_node", "nodeproof never admitted this Node. Adopt it by running the agent there, or delete it".into()),
        };
        self.mismatches.push(Mismatch { kind, node: name.to_string(), detail });
        Ok(())
    }

    async fn check_instances(
        &mut self,
        config: &Config,
        cluster: Option<&Cluster>,
        logged: LoggedState,
        ledger: &dyn Ledger,
    ) -> Result<(), Error> {
        let machines =
            config.has_inventory().then(|| nodeproof_inventory::read(config)).transpose()?;
        let records = ledger.records().await?;
        let renames = machines
            .as_ref()
            .map(|machines| nodeproof_inventory::Renames::new(machines, &records, Timestamp::now()))
            .unwrap_or_default();
        let providers = Providers::new(config, None, cluster).await?;
        let look_up = async |instance: &str| {
            let claim: Claim = instance
                .parse()
                .map_err(|invalid: nodeproof_protocol::Invalid| invalid.to_string())?;
            if let Some(machines) =
                machines.as_ref().filter(|_| claim.scope() == nodeproof_config::inventory::SCOPE)
            {
                let is_in_inventory =
                    claim.id().parse().is_ok_and(|name| machines.has(renames.listed_as(&name)));
                return Ok((!is_in_inventory).then_some((claim, "is no longer in the inventory")));
            }
            let Ok(provider) = providers.of(&claim) else {
                return Ok(Some((claim, "is in no group's account")));
            };
            // A list call can miss an instance, so a "not found" is confirmed with a lookup of that
            // instance alone.
            let lookup = match provider.look_up(&claim).await {
                Ok(LookupResult::NotListed) => provider.look_up_directly(&claim).await,
                other => other,
            };
            Ok::<_, String>(match lookup.map_err(|refusal| refusal.to_string())? {
                LookupResult::Found(_) => None,
                LookupResult::Terminated => Some((claim, "is terminated")),
                LookupResult::NotListed => Some((claim, "is not found by its provider")),
            })
        };
        self.compared.push(format!("Instances with live certificates: {}.", logged.live.len()));
        let answers: Vec<_> = stream::iter(logged.live.keys())
            .map(|instance| look_up(instance))
            .buffered(CONCURRENT_LOOKUPS)
            .collect()
            .await;
        for ((instance, (node, certificates)), answer) in logged.live.iter().zip(answers) {
            match answer {
                Ok(None) => {}
                Err(cause) => self.failures.push(format!("{instance} was not looked up: {cause}")),
                Ok(Some((claim, fate))) => {
                    let record = ledger.record(&claim).await?.value;
                    let is_allowed =
                        !record.is_revoked_or_removed() && !record.certificates.is_empty();
                    let remedy = match is_allowed {
                        true => format!("Run `nodeproof nodes revoke {instance}`"),
                        false => "They are no longer on the allow list, but that blocks them only where the authorization webhook is enforcing".into(),
                    };
                    let until =
                        certificates.iter().map(|one| one.expires_at).max().unwrap_or_default();
                    let serials: Vec<_> =
                        certificates.iter().rev().take(4).map(|one| one.serial.as_str()).collect();
                    let detail = format!(
                        "{instance} {fate}, and has {} certificates, until {until:.0} (the latest: {}). {remedy}",
                        certificates.len(),
                        serials.join(", ")
                    );
                    self.mismatches.push(Mismatch {
                        kind: "instance_gone",
                        node: node.clone(),
                        detail,
                    });
                }
            }
        }
        Ok(())
    }

    fn report(self) -> Report {
        let Self { mismatches, compared, failures } = self;
        let rows: Vec<_> = mismatches
            .iter()
            .map(|one| [one.kind, &one.node, &one.detail].map(printable))
            .collect();
        let found = if rows.is_empty() {
            "Nothing that was compared is at odds with the log.".into()
        } else {
            table(&rows)
        };
        let verdict = match (mismatches.len(), failures.first()) {
            (0, None) => Ok(()),
            (0, Some(failure)) => {
                Err(Error::Temporary(format!("not all was compared: {}", printable(failure))))
            }
            (count, _) => Err(Error::Failed(format!("at odds with the log: {count}"))),
        };
        let notes: Vec<_> =
            compared.iter().chain(failures.iter().take(10)).map(|line| printable(line)).collect();
        let json = json!({ "ok": verdict.is_ok(), "findings": mismatches, "compared": compared, "failures": failures });
        Report { text: format!("{found}\n\n{}", notes.join("\n")), json, verdict }
    }
}
