//! `status` says on one screen whether the cluster is protected, and if it is not, why.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use jiff::Timestamp;
use nodeproof_config::resources::ENFORCEMENT;
use nodeproof_decision::Unadopted;
use nodeproof_kubernetes::names::API_VERSION;
use nodeproof_kubernetes::objects::reference;
use nodeproof_kubernetes::probe::Installed;
use nodeproof_kubernetes::replicas::{Probed, Replica};
use nodeproof_kubernetes::{Cluster, manifests::Installation};
use nodeproof_protocol::{Fingerprint, LabelKey, printable};
use nodeproof_server::enforcement::{self, protection};
use nodeproof_system::Error;
use serde::Serialize;
use serde_json::json;

use super::config::{self, Ca, certificates, pins_in};
use super::nodes::Context;
use super::nodes::view::{self, UNADOPTED, View};
use super::{Report, table};
use crate::cli::ConfigSource;

const EXPIRIES_SHOWN: usize = 3;
const WARNINGS_SHOWN: usize = 10;

#[derive(Default, Serialize)]
pub struct Status {
    cluster: String,
    protected: bool,
    /// Each says what protection is missing, and how to get it.
    missing: Vec<String>,
    /// Each needs attention, and takes no protection away.
    warnings: Vec<String>,
    api_servers: Option<Probed>,
    verifiers: Vec<Verifier>,
    nodes: Counts,
    /// The soonest comes first.
    expiries: Vec<Expiry>,
}

#[derive(Serialize)]
struct Verifier {
    host: String,
    version: String,
    mode: String,
    policy: Fingerprint,
    state: String,
    seen_at: Timestamp,
}

#[derive(Default, Serialize)]
struct Counts {
    by_state: BTreeMap<String, usize>,
    by_group: BTreeMap<String, usize>,
    by_attestation: BTreeMap<String, usize>,
    /// Machines with a TPM, by their state in continuous attestation.
    by_attestation_state: BTreeMap<String, usize>,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
struct Expiry {
    at: Timestamp,
    what: String,
}

pub async fn run(source: &ConfigSource) -> Result<Report, Error> {
    let status = Status::read(&Context::open(source).await?).await?;
    let verdict = if status.protected {
        Ok(())
    } else {
        Err(Error::Failed("the cluster is not protected".into()))
    };
    Ok(Report { text: status.to_text(), json: json!(status), verdict })
}

/// Probes each API server now. Away from the control plane they are out of reach, so it returns the
/// latest probe by a running verifier instead.
pub async fn api_servers(
    site: &Context,
    cluster: &Cluster,
    installation: &Installation,
) -> Result<Option<Probed>, Error> {
    let now = Timestamp::now();
    if site.config.is_from_cluster() {
        let running = site.replicas().await?.into_iter().filter(|one| one.is_running(now));
        return Ok(running.filter_map(|one| one.api_servers).max_by_key(|probed| probed.at));
    }
    let (list, _) = cluster.deny_list().await?;
    Ok(Some(
        protection::probe_cluster(cluster, installation, &site.config.api_servers, &list, now)
            .await
            .0,
    ))
}

pub async fn has_loaded_enforcement(cluster: &Cluster) -> Result<bool, Error> {
    let object = cluster
        .get(&reference(API_VERSION, "Enforcement", None, ENFORCEMENT))
        .await?
        .unwrap_or_default();
    Ok(object["status"]["observedGeneration"] == object["metadata"]["generation"])
}

/// Describes each problem of the API servers. It is a problem too if none was probed.
pub fn problems_of(probed: Option<&Probed>) -> Vec<String> {
    let Some(probed) = probed.filter(|probed| !probed.servers.is_empty()) else {
        return vec!["no API server has been probed; start a verifier".into()];
    };
    let all = probed.servers.iter().flat_map(|(address, server)| {
        server.problems.iter().map(move |problem| (address, problem))
    });
    all.map(|(address, problem)| format!("the API server {address} {}", printable(problem)))
        .collect()
}

/// Returns what the cluster must have for this config.
pub async fn installation(site: &Context) -> Result<Option<Installation>, Error> {
    let Some(settings) = &site.config.kubernetes else { return Ok(None) };
    let ca = certificates(&site.config, Ca::Webhooks, None).await?;
    Ok(Some(enforcement::installation(&site.config, settings, Some(ca))))
}

impl Status {
    pub async fn read(site: &Context) -> Result<Self, Error> {
        let mut status =
            Self { cluster: site.config.policy.cluster.to_string(), ..Self::default() };
        let (views, left_out) = view::all(site).await?;
        status.missing.extend(left_out.err().map(|error| error.to_string()));
        match installation(site).await? {
            Some(installation) => status.add_enforcement(site, &installation, &views).await?,
            None => status.missing.push("the config has no `kubernetes` section, so nothing is checked after a join, and no certificate can be revoked".into()),
        }
        status.add_replicas(site, &site.replicas().await?, &views)?;
        status.add_nodes(&views);
        let machines = site.inventory().ok();
        for ((kind, name), verdict) in site
            .config
            .verdicts
            .iter()
            .chain(machines.iter().flat_map(|machines| &machines.verdicts))
        {
            status.warnings.extend(
                verdict
                    .problem
                    .as_ref()
                    .map(|problem| format!("{kind:?} {name} is not accepted: {problem}")),
            );
        }
        for group in site.config.policy.groups.iter().filter(|group| group.is_closed) {
            status.warnings.push(format!(
                "NodeGroup {0} is being deleted; see `kubectl describe nodegroup {0}`",
                group.name
            ));
        }
        status.expiries.sort();
        status.expiries.dedup();
        status.expiries.truncate(EXPIRIES_SHOWN);
        status.protected = status.missing.is_empty();
        Ok(status)
    }

    async fn add_enforcement(
        &mut self,
        site: &Context,
        installation: &Installation,
        views: &[View],
    ) -> Result<(), Error> {
        let (cluster, has_commands) = (site.cluster("status")?, site.config.has_resources());
        let fix = |command: &str, by_hand: &str| {
            if has_commands { format!("run `nodeproof {command}`") } else { by_hand.to_owned() }
        };
        let unadopted = Vec::from_iter(
            views
                .iter()
                .filter(|view| view.state == UNADOPTED)
                .filter_map(|view| Some(view.node.as_ref()?.as_str())),
        );
        if !unadopted.is_empty() {
            let (names, fix) = (
                nodeproof_inventory::some(&unadopted),
                fix("adopt", "run `nodeproof-agent join` on each"),
            );
            self.missing.push(format!("these Nodes are not adopted: {names}; {fix}"));
        }
        if !installation.enforces {
            self.missing.push(format!(
                "in `mode: audit`, a machine can still join without nodeproof; {}",
                fix("enforce", "see docs/rollout.md")
            ));
        } else if installation.exemptions.unadopted == Unadopted::Allow {
            let fix = fix("enforce", "set `unadopted_nodes: deny`");
            self.missing.push(format!(
                "a node certificate for a name that the ledger lacks is still accepted; {fix}"
            ));
        }
        if has_commands && !has_loaded_enforcement(cluster).await? {
            self.missing.push("no verifier has loaded the latest change of the Enforcement object; see `journalctl -u nodeproof`".into());
        }
        if installation.webhooks.is_none() {
            self.missing.push(
                "there are no webhooks, so a Node's name and addresses are not checked".into(),
            );
        }
        if !installation.webhooks.as_ref().is_some_and(|webhooks| webhooks.authorizes) {
            self.missing.push("the API servers have no authorization webhook, so a revoked node can read until its certificate expires".into());
        }
        let stale = cluster
            .installed(installation)
            .await?
            .into_iter()
            .filter(|(.., state)| *state != Installed::UpToDate);
        let stale = BTreeSet::from_iter(stale.map(|(_, name, _)| name));
        if !stale.is_empty() {
            let names =
                nodeproof_inventory::some(&Vec::from_iter(stale.iter().map(String::as_str)));
            self.missing.push(format!("these policies or webhooks are missing or outdated: {names}; apply `nodeproof manifests`"));
        }
        self.api_servers = api_servers(site, cluster, installation).await?;
        self.missing.extend(problems_of(self.api_servers.as_ref()));
        Ok(())
    }

    fn add_replicas(
        &mut self,
        site: &Context,
        replicas: &[Replica],
        views: &[View],
    ) -> Result<(), Error> {
        let (now, leader) = (Timestamp::now(), config::leader(replicas));
        let is_ready = |one: &Replica| one.is_running(now) && one.state == Replica::READY;
        if site.config.has_ledger_in_cluster() && !replicas.iter().any(is_ready) {
            self.missing.push("no verifier is ready, so no machine can join or renew; see `journalctl -u nodeproof`".into());
        }
        for one in replicas {
            let (host, is_running) = (printable(&one.host), one.is_running(now));
            let state = if is_running || one.state == Replica::STOPPED {
                printable(&one.state)
            } else {
                format!("not seen since {:.0}", one.seen_at)
            };
            if let Some(leader) = leader
                .filter(|leader| is_running && leader.policy_and_mode() != one.policy_and_mode())
            {
                self.missing.push(format!("the verifier on {host} has an older policy than the one on {}; give both the same config", printable(&leader.host)));
            }
            let rejected = one.rejected.iter().filter(|_| is_running);
            self.warnings.extend(rejected.map(|cause| {
                format!("the verifier on {host} has rejected a change: {}", printable(cause))
            }));
            let expiries = one.expiries.iter().filter(|_| is_running);
            self.expiries
                .extend(expiries.map(|(what, at)| Expiry { at: *at, what: printable(what) }));
            let (version, mode) = (printable(&one.version), printable(&one.mode));
            self.verifiers.push(Verifier {
                host,
                version,
                mode,
                policy: one.policy,
                state,
                seen_at: one.seen_at,
            });
        }
        if let Some(leader) = leader {
            for pin in pins_in(&leader.join_ca)?.into_iter().filter(|pin| *pin != leader.pin) {
                let lacking = views.iter().filter(|view| view.record.lacks_pin(&pin)).count();
                self.warnings.push(format!("the join CA has a second CA pin, which {lacking} nodes lack; see `nodeproof ca rotate`"));
            }
        }
        Ok(())
    }

    fn add_nodes(&mut self, views: &[View]) {
        let attestation = LabelKey::trusted("attestation").expect("this is a label's name");
        let count = |counts: &mut BTreeMap<String, usize>, key: Option<&str>| {
            key.into_iter().for_each(|key| *counts.entry(key.into()).or_default() += 1)
        };
        for view in views {
            count(&mut self.nodes.by_state, Some(view.state));
            let Some(registration) =
                view.record.registration.as_ref().filter(|_| !view.record.is_revoked_or_removed())
            else {
                continue;
            };
            count(&mut self.nodes.by_group, Some(registration.group.as_str()));
            count(
                &mut self.nodes.by_attestation,
                registration.profile.verified_labels.get(&attestation).map(|value| value.as_str()),
            );
            count(&mut self.nodes.by_attestation_state, view.attestation);
            if let Some(status) =
                view.record.attestation_status().filter(|status| status.problem.is_some())
            {
                let outcome =
                    view.record.consequence().outcome().unwrap_or("not tainted or denied");
                self.warnings.push(printable(&format!(
                    "{} is {outcome}; its attestation is {status}",
                    registration.name
                )));
            }
            // A kubelet cannot renew past the time by which its machine must join again.
            let end = view.expires_at.map(|at| at.min(registration.join_by.unwrap_or(at)));
            self.expiries.extend(end.filter(|at| *at > Timestamp::now()).map(|at| Expiry {
                at,
                what: format!("the credentials of {}", registration.name),
            }));
        }
        if let Some(count) = self.nodes.by_state.get("missing") {
            self.warnings
                .push(format!("{count} machines are {}", nodeproof_server::departures::HELD));
        }
    }

    pub fn to_text(&self) -> String {
        let items = |heading: String, all: &[String]| {
            String::from_iter(
                [heading].into_iter().chain(all.iter().map(|one| format!("\n- {one}"))),
            )
        };
        let verdict = if self.protected { "is protected." } else { "is NOT protected:" };
        let mut parts =
            vec![items(format!("The cluster {} {verdict}", self.cluster), &self.missing)];
        if let Some(Probed { at, servers }) =
            self.api_servers.as_ref().filter(|probed| !probed.servers.is_empty())
        {
            let age = format!("{}s ago", Timestamp::now().duration_since(*at).as_secs().max(0));
            let rows = servers.iter().map(|(address, server)| {
                let result =
                    if server.problems.is_empty() { "as configured" } else { "incomplete" };
                [
                    address.to_string(),
                    printable(server.version.as_deref().unwrap_or("-")),
                    result.into(),
                    age.clone(),
                ]
            });
            parts.push(with_heading(["API SERVER", "VERSION", "ENFORCEMENT", "PROBED"], rows));
        }
        if !self.verifiers.is_empty() {
            let row = |one: &Verifier| {
                [
                    one.host.clone(),
                    one.version.clone(),
                    one.mode.clone(),
                    one.policy.hex()[..12].into(),
                    one.state.clone(),
                ]
            };
            parts.push(with_heading(
                ["VERIFIER", "VERSION", "MODE", "POLICY", "STATE"],
                self.verifiers.iter().map(row),
            ));
        }
        let counts = |all: &BTreeMap<String, usize>| {
            list(all.iter().map(|(name, count)| format!("{name} {count}")))
        };
        let Counts { by_state, by_group, by_attestation, by_attestation_state } = &self.nodes;
        let next = self.expiries.first().map(|Expiry { at, what }| format!("{what}, at {at:.0}"));
        let rows = [
            ("Nodes", counts(by_state)),
            ("Groups", counts(by_group)),
            ("Proof", counts(by_attestation)),
            ("Attestation", counts(by_attestation_state)),
            ("Expires next", list(next)),
        ];
        parts.push(table(&rows.map(|(label, text)| [label.into(), text])));
        if !self.warnings.is_empty() {
            let shown = &self.warnings[..self.warnings.len().min(WARNINGS_SHOWN)];
            parts.push(items(format!("Warnings: {}", self.warnings.len()), shown));
        }
        parts.join("\n\n")
    }
}

fn with_heading<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    table(&Vec::from_iter([heading.map(String::from)].into_iter().chain(rows)))
}

fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .reduce(|all, next| format!("{all}, {next}"))
        .unwrap_or("none".into())
}
