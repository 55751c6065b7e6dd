//! `check` tests everything that `serve` will need, and reports every result.

mod audit;
pub mod cluster;
mod protection;
mod storage;

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use nodeproof_config::{Config, Files, KOPS_PORTS, KeyLocation, Method};
use nodeproof_decision::{Loopback, Record, Registration, TpmNeed};
use nodeproof_inventory::{Machines, Renames};
use nodeproof_kubernetes::Cluster;
use nodeproof_pki::{Authorities, Authority};
use nodeproof_protocol::{Claim, Fingerprint};
use nodeproof_server::kops::{self, Kops};
use nodeproof_server::providers::Providers;
use nodeproof_server::{departures, enforcement};
use nodeproof_system::Error;
use serde::Serialize;
use serde_json::json;

use self::cluster::Probe;
use super::serve::NO_KUBERNETES_ACCESS;
use super::{Report, config, table};
use crate::cli::ResourceFiles;

const EXPIRY_WARNING: SignedDuration = SignedDuration::from_hours(90 * 24);

#[derive(Default)]
struct Checks {
    rows: Vec<Row>,
    first_failure: Option<Error>,
}

#[derive(Serialize)]
struct Row {
    status: &'static str,
    name: String,
    detail: String,
}

pub async fn run(path: &Path, admin_kubeconfig: Option<&Path>) -> Result<Report, Error> {
    let (of_file, mut checks) = (Config::load(path)?, Checks::default());
    let config = config::with_resources(path, Files::Read, &ResourceFiles::default())
        .await
        .unwrap_or_else(|error| {
            checks.add("custom resources", Err(error));
            of_file
        });
    let Config { policy, paths, .. } = &config;
    let groups: Vec<_> = policy.groups.iter().map(|group| group.name.as_str()).collect();
    checks.add("config", Ok(format!("cluster {}; groups: {}", policy.cluster, groups.join(", "))));
    if policy.loopback == Loopback::Allowed {
        checks.warn("config", "callback.allow_loopback is for trying things out on one machine");
    }
    for group in policy
        .groups
        .iter()
        .filter(|group| group.tpm.need == TpmNeed::Optional && group.tpm.policy.is_some())
    {
        checks.warn("config", &format!("in group {}, a new machine passes the boot policy by showing no TPM; set `tpm: required`", group.name));
    }
    let machines = config.has_inventory().then(|| nodeproof_inventory::read_afresh(&config));
    let of_machines = machines.iter().flatten().flat_map(|machines| &machines.verdicts);
    for ((kind, name), verdict) in config.verdicts.iter().chain(of_machines) {
        verdict.problem.iter().for_each(|problem| {
            checks.fail("custom resources", format!("{kind:?} {name}: {problem}"))
        });
    }
    if let Some(read) = &machines {
        checks.add("inventory", read.as_ref().map(ToString::to_string).map_err(Error::clone));
        for machines in read.iter() {
            machines.notes.iter().for_each(|note| checks.warn("inventory", note));
            for problem in machines.problems().take(nodeproof_inventory::PROBLEMS_SHOWN) {
                checks.add("inventory", Err(problem.clone()));
            }
            if let Some(more @ 1..) =
                machines.problems().len().checked_sub(nodeproof_inventory::PROBLEMS_SHOWN)
            {
                checks.fail("inventory", format!("{more} more machines cannot join"));
            }
        }
    }
    let cluster = enforcement::connect(&config).await?;
    if config.is_agentless {
        checks.clouds(&config, cluster.as_ref()).await;
        checks.warn("Kubernetes", "the permission to approve requests is not checked");
        return Ok(checks.report(&[]));
    }
    let authorities = Authorities::load(&config, cluster.as_ref()).await;
    let join_ca = authorities.as_ref().ok().map(|authorities| authorities.join.clone());
    let webhook_ca = authorities.as_ref().ok().map(|authorities| authorities.webhooks.bundle_pem());
    let pins = join_ca.as_ref().map(|ca| ca.pins()).unwrap_or_default();
    match authorities {
        Ok(Authorities { join, cluster, .. }) => {
            checks.authority("join CA", join.expires_at, &paths.join_ca.key);
            for pin in &pins {
                let role = if *pin == join.pin { "" } else { " (announced; it signs nothing)" };
                checks.add("join CA", Ok(format!("--ca-hash {pin}{role}")));
            }
            checks.authority("cluster CA", cluster.expires_at, &paths.cluster_ca.key);
            if cluster.signer.as_deref().is_some_and(Authority::has_name_constraints) {
                checks.warn("cluster CA", "it has name constraints: no client will verify the serving certificate of a node whose name or address is outside them. `serve` logs each such node");
            }
        }
        Err(error) => checks.add("CAs", Err(error)),
    }
    if !matches!(config.issuing.method, Method::Direct(KeyLocation::File))
        && paths.cluster_ca.key.exists()
    {
        checks.warn(
            "cluster CA",
            &format!("this config does not use {}; remove it", paths.cluster_ca.key.display()),
        );
    }

    let ledger = nodeproof_ledger::open(&config, cluster.as_ref());
    let opened = ledger.as_ref().ok().cloned();
    let stored = checks.ledger(&config, ledger).await;
    checks.renewals(&config, &stored);
    checks.renamed(machines.as_ref().and_then(|read| read.as_ref().ok()), &stored);
    checks.nodes_needing_attention(&config, &stored);
    checks.audit_log(&config, opened.as_deref()).await;
    checks.clouds(&config, cluster.as_ref()).await;
    checks.kops(&config, &stored, cluster.as_ref()).await;
    match config.kubernetes.as_ref().zip(cluster.as_ref()) {
        None => checks.warn("Kubernetes", NO_KUBERNETES_ACCESS),
        Some((settings, cluster)) => {
            let installation = enforcement::installation(&config, settings, webhook_ca);
            let probe = Probe {
                config: &config,
                cluster,
                installation,
                ledger: opened.as_deref(),
                checks: &mut checks,
            };
            probe.run(admin_kubeconfig).await?;
        }
    }

    Ok(checks.report(&pins))
}

impl Checks {
    fn report(self, pins: &[Fingerprint]) -> Report {
        let Self { rows, first_failure } = self;
        let cells = |row: &Row| [row.status.to_owned(), row.name.clone(), row.detail.clone()];
        Report {
            text: table(&rows.iter().map(cells).collect::<Vec<_>>()),
            json: json!({ "ok": first_failure.is_none(), "ca_hashes": pins, "checks": rows }),
            verdict: first_failure.map_or(Ok(()), Err),
        }
    }

    fn expiry(&mut self, name: &str, expires_at: Timestamp) {
        let until = format!("valid until {expires_at:.0}");
        if expires_at.duration_since(Timestamp::now()) < EXPIRY_WARNING {
            self.warn(name, &format!("{until}, which is soon; renew it"));
        } else {
            self.add(name, Ok(until));
        }
    }

    /// Warns about nodes that are late to renew. kOps nodes never renew, and have a separate
    /// warning.
    fn renewals(&mut self, config: &Config, records: &[(Claim, Record)]) {
        const NAMED: usize = 10;
        // At the latest, an agent renews with 45% of the lifetime left, and a kubelet with 10%.
        let share = if matches!(config.issuing.method, Method::Token { .. }) { 10 } else { 3 };
        let late_before = Timestamp::now() + config.validity.lifetime / share;
        let late = |(_, record): &(Claim, Record)| {
            let registration =
                record.registration.as_ref().filter(|registration| registration.kops.is_none())?;
            let end = record.certified_until.filter(|end| *end < late_before)?;
            (!record.is_revoked_or_removed()).then(|| (end, registration.name.clone()))
        };
        let mut late = Vec::from_iter(records.iter().filter_map(late));
        late.sort();
        for (end, name) in late.iter().take(NAMED) {
            let fix = "run `nodeproof-agent doctor` there, or `nodes forget` if it is gone";
            self.warn("nodes", &format!("{name} has not renewed, and ends at {end:.0}; {fix}"));
        }
        if let Some(more @ 1..) = late.len().checked_sub(NAMED) {
            self.warn("nodes", &format!("{more} more have not renewed; see `nodes list`"));
        }
    }

    fn renamed(&mut self, machines: Option<&Machines>, records: &[(Claim, Record)]) {
        let Some(machines) = machines else { return };
        let renames = Renames::new(machines, records, Timestamp::now());
        for (known, entry) in renames.unconfirmed() {
            let fix =
                format!("If it is another machine, run `nodeproof nodes forget inventory/{known}`");
            self.warn(
                "inventory",
                &format!("{entry} is taken for the machine that was listed as {known}. {fix}"),
            );
        }
    }

    /// Reports machines that are admitted now but need an operator's attention.
    fn nodes_needing_attention(&mut self, config: &Config, records: &[(Claim, Record)]) {
        let names = |has: &dyn Fn(&Record, &Registration) -> bool| {
            let admitted = records
                .iter()
                .map(|(_, record)| record)
                .filter(|record| !record.is_revoked_or_removed());
            let names = Vec::from_iter(
                admitted
                    .filter_map(|record| {
                        record
                            .registration
                            .as_ref()
                            .filter(|registration| has(record, registration))
                    })
                    .map(|registration| registration.name.as_str()),
            );
            (!names.is_empty()).then(|| nodeproof_inventory::some(&names))
        };
        if let Some(held) = names(&|record, _| record.missing_since.is_some()) {
            self.fail("nodes", format!("{held}: {}", departures::HELD));
        }
        let gives_tokens = matches!(config.issuing.method, Method::Token { .. });
        if let Some(old) = names(&|_, registration| {
            gives_tokens && registration.join_by.is_none() && registration.kops.is_none()
        }) {
            self.warn("nodes", &format!("{old}: a copy of the kubelet's certificate could renew for ever; upgrade the agent there"));
        }
        if let Some(bare) = names(&|_, registration| config.policy.lacks_required_tpm(registration))
        {
            self.warn("nodes", &format!("{bare}: joined before the group required a TPM, and cannot renew; run `nodeproof-agent join --tpm` there"));
        }
    }

    fn authority(&mut self, name: &str, expires_at: Timestamp, key: &Path) {
        self.expiry(name, expires_at);
        self.secret(name, key);
    }

    fn secret(&mut self, name: &str, key: &Path) {
        if key.metadata().is_ok_and(|key| key.permissions().mode() & 0o007 != 0) {
            self.warn(name, &format!("every user can open {}; chmod 600 it", key.display()));
        }
    }

    async fn kops(
        &mut self,
        config: &Config,
        records: &[(Claim, Record)],
        cluster: Option<&Cluster>,
    ) {
        match Kops::open(config).await {
            Ok(None) => return,
            Ok(Some(kops)) => {
                self.add(
                    "kOps",
                    kops.configs.check().await.map_err(|cause| Error::Failed(cause.to_string())),
                );
                if let Some(cluster) = cluster
                    && let Err(error) = kops.follow(cluster, &mut None).await
                {
                    self.fail("kOps", format!("cannot follow kops-controller's config: {error}"));
                }
            }
            Err(error) => self.add("kOps", Err(error)),
        }
        let hooks = config
            .kubernetes
            .iter()
            .flat_map(|section| &section.webhooks)
            .map(|hooks| hooks.listen);
        for port in hooks
            .chain(config.monitoring)
            .map(|at| at.port())
            .filter(|port| KOPS_PORTS.contains(port))
        {
            self.fail(
                "kOps",
                format!(
                    "port {port} is among kOps's own, 3986 to 4006; leave it out for the default"
                ),
            );
        }
        kops::expiring(records, cluster, config.validity.lifetime, Timestamp::now())
            .await
            .iter()
            .for_each(|(_, warning)| self.warn("kOps", warning));
    }

    async fn clouds(&mut self, config: &Config, cluster: Option<&Cluster>) {
        match Providers::new(config, None, cluster).await {
            Ok(providers) => {
                for (scope, provider) in providers.iter() {
                    self.add(scope, provider.check().await.map_err(Error::Failed));
                }
            }
            Err(error) => self.add("clouds", Err(error)),
        }
        for scope in config.aws.iter().filter(|scope| scope.document_keys.is_none()) {
            let detail = format!(
                "{} has no identity_certificate: nodes join on STS alone, and unauthenticated requests cost STS calls",
                scope.region
            );
            self.warn("aws", &detail);
        }
    }

    fn add(&mut self, name: &str, result: Result<String, Error>) {
        match result {
            Ok(detail) => self.rows.push(Row { status: "ok", name: name.into(), detail }),
            Err(error) => {
                self.rows.push(Row {
                    status: "fail",
                    name: name.into(),
                    detail: error.to_string(),
                });
                self.first_failure
                    .get_or_insert(error.reworded(format!("the check of {name} failed")));
            }
        }
    }

    fn fail(&mut self, name: &str, detail: String) {
        self.add(name, Err(Error::Failed(detail)));
    }

    fn warn(&mut self, name: &str, detail: &str) {
        self.rows.push(Row { status: "warn", name: name.into(), detail: detail.into() });
    }
}
