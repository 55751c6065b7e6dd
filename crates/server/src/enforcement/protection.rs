//! Probes what each API server really enforces. `revoke`, `check` and the metrics all use this
//! module.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::PoisonError;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use nodeproof_decision::DenyList;
use nodeproof_kubernetes::api_servers::ApiServer;
use nodeproof_kubernetes::manifests::Installation;
use nodeproof_kubernetes::probe::Installed;
use nodeproof_kubernetes::replicas::{Probed, ProbedServer};
use nodeproof_kubernetes::{Cluster, Error};
use nodeproof_revoker::Probe;
use nodeproof_system::Backoff;
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout_at};

use super::Enforcer;

/// A deny list should be in force everywhere within five seconds, and this timeout leaves a margin.
const TIMEOUT: Duration = Duration::from_secs(8);
/// If an API server has no deny list at all after this time, nothing is set up to deliver one.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(2);
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(150);
const MONITOR_EVERY: Duration = Duration::from_secs(30);

/// How much of a deny list one API server enforces.
#[derive(Debug, Clone, Serialize)]
pub struct Enforcement {
    pub address: SocketAddr,
    /// Whether the server is an endpoint of the `kubernetes` Service. A server that only the config
    /// names may be stopped.
    pub is_in_service: bool,
    /// Whether the server denies every request of a denied node, even when no verifier is running.
    pub reads: bool,
    pub writes: bool,
    /// Whether the connections that were opened before this list have been closed.
    pub connections: bool,
    /// Whether the server still enforces an earlier list.
    pub is_behind: bool,
    /// The reason why the server could not be probed, if any.
    pub error: Option<String>,
}

/// The result of probing one API server for one protection that the config requires.
pub struct ProbeResult {
    pub protection: &'static str,
    pub address: SocketAddr,
    /// A description of what works, or of what is off and how to turn it on.
    pub result: Result<&'static str, String>,
}

/// Returns the value that the revoker's `disconnect` has once connections were closed with `list`
/// in force.
///
/// Each list has two values. If the API server is slow to load the list, `nodeproof follow` first
/// writes the even value just below this one, so that connections are closed now and again once the
/// list is loaded.
pub fn closed_for(list: &DenyList) -> u64 {
    if list.disconnect == 0 { 0 } else { list.disconnect * 2 + 1 }
}

/// Waits until each API server has `list`, or until it is clear that the server will not get it.
pub async fn enforcement(
    cluster: &Cluster,
    configured: &[SocketAddr],
    list: &DenyList,
) -> Vec<Enforcement> {
    let in_service = retried(|| cluster.api_server_addresses()).await;
    let all: BTreeSet<_> = in_service.iter().flatten().chain(configured).copied().collect();
    let ask = |address| {
        let is_in_service =
            in_service.as_ref().map_or(true, |known| known.is_empty() || known.contains(&address));
        let error = Some("it gave no answer".into());
        let unknown = Enforcement {
            address,
            is_in_service,
            reads: false,
            writes: false,
            connections: false,
            is_behind: false,
            error,
        };
        unknown.wait_for(cluster, list)
    };
    let mut found = join_all(all.into_iter().map(ask)).await;
    if let Err(error) = in_service {
        let list_error = format!("there may be other API servers: {error}");
        found.iter_mut().for_each(|one| one.error = one.error.take().or(Some(list_error.clone())));
    }
    found
}

/// Retries a call that may be cut off when the revoker closes the API servers' connections.
pub async fn retried<T, F: Future<Output = Result<T, Error>>>(
    call: impl Fn() -> F,
) -> Result<T, Error> {
    let began = Instant::now();
    loop {
        match call().await {
            Err(Error::Failed(_)) if began.elapsed() < RECONNECT_TIMEOUT => sleep(POLL).await,
            result => return result,
        }
    }
}

impl Enforcement {
    pub fn is_complete(&self) -> bool {
        self.reads && self.writes && self.connections && self.error.is_none()
    }

    /// Returns whether the address is not currently an API server of the cluster, and so serves no
    /// node.
    pub fn is_absent(&self) -> bool {
        !self.is_in_service && self.error.is_some()
    }

    async fn wait_for(mut self, cluster: &Cluster, list: &DenyList) -> Self {
        let began = Instant::now();
        while let Ok(asked) = timeout_at(began + TIMEOUT, self.ask(cluster, list)).await {
            let is_coming = asked.as_ref().map_or(self.is_in_service && self.reads, |is| *is);
            self.error = asked.err().map(|error| error.to_string());
            if self.is_complete() || !is_coming && began.elapsed() >= FIRST_LIST_TIMEOUT {
                break;
            }
            sleep(POLL).await;
        }
        self
    }

    /// Probes the server once. Returns whether it is still catching up with `list`, so that waiting
    /// is worthwhile.
    async fn ask(&mut self, cluster: &Cluster, list: &DenyList) -> Result<bool, Error> {
        let server = cluster.api_server(self.address)?;
        let for_writes = retried(|| server.deny_list_serial()).await?;
        self.writes = for_writes >= Some(list.serial);
        self.reads = retried(|| server.has(Probe::List(list.serial))).await?;
        self.connections = retried(|| server.has(Probe::Closed(closed_for(list)))).await?;
        let has_revoker = retried(|| server.has(Probe::List(0))).await?;
        self.is_behind = for_writes.is_some() && !self.writes || has_revoker && !self.reads;
        Ok(self.is_behind || has_revoker && !self.connections)
    }
}

/// Probes one API server for every protection that `installation` requires.
pub async fn probe_all(
    cluster: &Cluster,
    installation: &Installation,
    found: &Enforcement,
) -> Vec<ProbeResult> {
    let holds = |is_on: bool, works, fix: &str| match &found.error {
        None if is_on => Ok(works),
        None => Err(fix.to_owned()),
        Some(error) => Err(format!("could not be probed: {error}")),
    };
    let mut all = vec![(
        "writes",
        holds(
            found.writes,
            "refuses writes from nodes on the deny list",
            "accepts revoked nodes' writes; apply `nodeproof manifests`",
        ),
    )];
    if installation.webhooks.as_ref().is_some_and(|webhooks| webhooks.authorizes) {
        let webhook =
            async { try_webhook(&cluster.api_server(found.address)?, installation).await };
        all.extend([
            ("reads", holds(found.reads, "enforces the deny list without a verifier",
                "lets revoked nodes read while no verifier answers; run `nodeproof install` on its host, or give it --authorization-config and start nodeproof-follow and nodeproof-revoker")),
            ("connections", holds(found.connections, "has revoked nodes' connections closed",
                "leaves revoked nodes' watches open; see the log of nodeproof-revoker on its host")),
            ("webhook", webhook.await.unwrap_or_else(|error| Err(format!("could not be probed: {error}")))),
        ]);
    }
    all.into_iter()
        .map(|(protection, result)| ProbeResult { protection, address: found.address, result })
        .collect()
}

async fn try_webhook(
    server: &ApiServer,
    installation: &Installation,
) -> Result<Result<&'static str, String>, Error> {
    let digest = installation.authorization_digest().unwrap_or_default();
    let problem = match retried(|| server.verifier_enforces()).await? {
        None => {
            "asks no verifier about nodes; start one on its host, and see --authorization-config"
        }
        Some(enforces) if enforces != installation.enforces => {
            "asks a verifier that is in another mode than this config; see the log of that verifier"
        }
        Some(_) if !retried(|| server.has_config(&digest)).await? => {
            "has a stale authorization config; run `nodeproof install` or `nodeproof manifests --authorization-dir` on its host"
        }
        Some(_) => return Ok(Ok("asks a running verifier about each node")),
    };
    Ok(Err(problem.into()))
}

/// Probes every API server that is in service. Returns each single result too.
pub async fn probe_cluster(
    cluster: &Cluster,
    installation: &Installation,
    configured: &[SocketAddr],
    list: &DenyList,
    at: Timestamp,
) -> (Probed, Vec<ProbeResult>) {
    let (mut servers, mut all) = (BTreeMap::new(), Vec::new());
    for found in
        enforcement(cluster, configured, list).await.iter().filter(|found| !found.is_absent())
    {
        let results = probe_all(cluster, installation, found).await;
        let mut problems =
            Vec::from_iter(results.iter().filter_map(|one| one.result.clone().err()));
        problems.dedup();
        let version = async { cluster.api_server(found.address)?.version().await }.await.ok();
        servers.insert(found.address, ProbedServer { version, problems });
        all.extend(results);
    }
    (Probed { at, servers }, all)
}

/// Keeps the `nodeproof_protection_ok` metric up to date, and logs each new problem.
pub(super) async fn monitor(enforcer: &Enforcer) {
    let (Enforcer { cluster, installation, .. }, mut reported) = (enforcer, BTreeSet::new());
    // A problem is often just an API server or a verifier that is starting.
    let mut backoff = Backoff::new(RECONNECT_TIMEOUT, MONITOR_EVERY);
    loop {
        if let Ok(servers) = cluster.api_server_addresses().await {
            *enforcer.in_service.lock().unwrap_or_else(PoisonError::into_inner) =
                servers.into_iter().collect();
        }
        let (list, now) = (enforcer.deny_lists.latest(), enforcer.clock.now());
        let (probed, results) =
            probe_cluster(cluster, installation, &enforcer.api_servers, &list, now).await;
        *enforcer.probed.lock().unwrap_or_else(PoisonError::into_inner) = Some(probed);
        let problem = |ProbeResult { protection, address, result }| {
            (protection, result.err().map(|problem| format!("{address} {problem}")))
        };
        let mut results = Vec::from_iter(results.into_iter().map(problem));
        let is_installed = cluster
            .installed(installation)
            .await
            .is_ok_and(|all| all.iter().all(|(.., state)| *state == Installed::UpToDate));
        results.push((
            "admission",
            (!is_installed).then(|| {
                "the policies or webhooks are not as `nodeproof manifests` prints them".into()
            }),
        ));
        for (protection, _) in &results {
            let is_on =
                results.iter().all(|(other, problem)| other != protection || problem.is_none());
            enforcer.audit_writer.metrics.protection(protection, is_on);
        }
        let problems = BTreeSet::from_iter(results.into_iter().filter_map(|(_, problem)| problem));
        problems.difference(&reported).for_each(|problem| tracing::warn!("{problem}"));
        let pause = if problems.is_empty() { MONITOR_EVERY } else { backoff.next_delay() };
        reported = problems;
        if tokio::time::timeout(pause, enforcer.probe_again.notified()).await.is_ok() {
            backoff.reset();
        }
    }
}
