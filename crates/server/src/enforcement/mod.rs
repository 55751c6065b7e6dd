//! Enforcement in a running cluster: the webhooks, the CSR approver and the label controller. As in
//! a join, this code fetches facts for `decision` and acts on the result.

mod approver;
pub mod credential;
mod denials;
pub mod labels;
pub mod protection;
mod second_looks;
mod webhooks;

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use nodeproof_config::{Config, Kubernetes, Method};
use nodeproof_decision::{Denial, Diversion, Holder, Policy, Refusal, SHORTEST_LIFETIME, Usage};
use nodeproof_kubernetes::manifests::{Installation, Webhooks};
use nodeproof_kubernetes::nodes::Registered;
use nodeproof_kubernetes::permissions::Needs;
use nodeproof_kubernetes::services::Services;
use nodeproof_kubernetes::signing::Csr;
use nodeproof_kubernetes::{Cache, Cluster};
use nodeproof_ledger::Ledger;
use nodeproof_pki::Authority;
use nodeproof_protocol::NodeName;
use nodeproof_system::Error;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use self::credential::Credential;
use self::denials::Reports;
use self::second_looks::SecondLooks;
use crate::audit::Journal;
use crate::deny_list::DenyLists;
use crate::providers::Providers;

pub struct Gate {
    pub cluster: Cluster,
    pub reports: Reports,
    settings: Kubernetes,
    policy: Policy,
    installation: Installation,
    credential: Credential,
    api_servers: Vec<SocketAddr>,
    /// The host of `api.endpoint`.
    api_host: Option<String>,
    /// The API servers that were behind the `kubernetes` Service at the last check.
    in_service: Mutex<Vec<SocketAddr>>,
    started_at: Timestamp,
    client_lifetime: Duration,
    serving_lifetime: Duration,
    gives_tokens: bool,
    second_looks: SecondLooks,
    ledger: Arc<dyn Ledger>,
    deny_lists: Arc<DenyLists>,
    providers: Arc<Providers>,
    journal: Arc<Journal>,
    services: Services,
    nodes: Cache<Arc<Registered>>,
    requests: Cache<Arc<Csr>>,
    api_server_hosts: Cache<NodeName>,
    /// This is notified when a Node or a record changes.
    relabel: Arc<Notify>,
    requested: Arc<Notify>,
}

/// Returns `None` if the config has no `kubernetes` section.
pub async fn connect(config: &Config) -> Result<Option<Cluster>, Error> {
    let Some(Kubernetes { kubeconfig, .. }) = &config.kubernetes else { return Ok(None) };
    Cluster::connect(kubeconfig.as_deref(), Some(Credential::of(config).file()))
        .await
        .map(Some)
        .map_err(Error::Usage)
}

/// Loads the join CA. It connects to the cluster only if the CA is stored in a Secret.
pub async fn join_ca(config: &Config) -> Result<Authority, Error> {
    let secret = config.kubernetes.as_ref().and_then(Kubernetes::join_ca_secret);
    let cluster = if secret.is_some() { connect(config).await? } else { None };
    nodeproof_pki::join_ca(config, cluster.as_ref()).await
}

/// Describes what this config needs in the cluster. Without `join_ca`, the result has no webhooks.
pub fn installation(
    config: &Config,
    settings: &Kubernetes,
    join_ca: Option<&Authority>,
) -> Installation {
    let webhooks = settings.webhooks.as_ref().zip(join_ca);
    Installation {
        needs: Needs {
            ledger: settings.holds_ledger,
            own_requests: matches!(config.issuing.method, Method::Csr),
            tokens: matches!(config.issuing.method, Method::Token { .. }),
            kops: config.kops.is_some(),
            hosts: config.has_kops_hosts(),
            own_token: settings.kubeconfig.as_ref().map(|_| settings.namespace.clone()),
            secret: settings.join_ca_secret(),
        },
        namespace: settings.namespace.clone(),
        callback_port: config.policy.callback_port,
        enforces: settings.enforces,
        rollout: config.policy.rollout.clone(),
        webhooks: webhooks.map(|(webhooks, ca)| Webhooks {
            url: format!("https://{}", webhooks.address),
            ca: ca.bundle_pem(),
            fails_closed: settings.enforces && webhooks.fails_closed,
            authorizes: webhooks.authorizes,
        }),
    }
}

impl Gate {
    /// Starts the watches without waiting for them to sync.
    pub fn open(
        config: &Config,
        (settings, cluster): (&Kubernetes, Cluster),
        join_ca: &Authority,
        ledger: Arc<dyn Ledger>,
        deny_lists: Arc<DenyLists>,
        providers: Arc<Providers>,
        journal: Arc<Journal>,
    ) -> Self {
        let (relabel, requested) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
        let tell = |changed: &Arc<Notify>| {
            let changed = changed.clone();
            move || changed.notify_one()
        };
        ledger.watch(relabel.clone());
        Self {
            services: cluster.watch_services(config.policy.callback_port),
            nodes: cluster.watch_nodes(tell(&relabel)),
            requests: cluster.watch_requests(tell(&requested)),
            api_server_hosts: cluster.watch_api_server_hosts(),
            reports: Reports::default(),
            installation: installation(config, settings, Some(join_ca)),
            credential: Credential::of(config),
            api_servers: config.api_servers.clone(),
            api_host: config.api_endpoint.as_ref().and_then(|at| {
                Some(at.as_str().rsplit_once(':')?.0.trim_matches(['[', ']']).into())
            }),
            started_at: Timestamp::now(),
            in_service: Mutex::default(),
            deny_lists,
            settings: settings.clone(),
            policy: config.policy.clone(),
            client_lifetime: config.validity.lifetime,
            serving_lifetime: config.issuing.serving_lifetime,
            gives_tokens: matches!(config.issuing.method, Method::Token { .. }),
            second_looks: SecondLooks::default(),
            cluster,
            ledger,
            providers,
            journal,
            relabel,
            requested,
        }
    }

    /// Runs until `until` is cancelled, and returns once every denial is in the audit log.
    pub async fn run(self: &Arc<Self>, until: &CancellationToken) {
        let work = async {
            tokio::join!(
                approver::run(self),
                labels::run(self),
                protection::monitor(self),
                self.credential
                    .keep(&self.cluster, |end| self.journal.metrics.ca_expires("kubeconfig", end)),
                self.reports.send_events(&self.cluster)
            )
        };
        tokio::join!(
            until.run_until_cancelled(work),
            self.reports.write_records(&self.journal, until)
        );
    }

    pub fn is_live(&self) -> bool {
        self.services.is_live() && self.nodes.is_live() && self.requests.is_live()
    }

    pub async fn diversions(&self) -> Result<Vec<Diversion>, Refusal> {
        Ok(self.services.diversions().await?)
    }

    /// Returns the policy for a node name. A host that runs an API server counts as a control-plane
    /// node whatever its name, unless a machine has joined under that name.
    fn policy_for(&self, name: &NodeName, holder: Option<&Holder>) -> Cow<'_, Policy> {
        match holder.is_none() && self.api_server_hosts.values().contains(name) {
            true => Cow::Owned(self.policy.with_control_plane(name)),
            false => Cow::Borrowed(&self.policy),
        }
    }

    fn enforces(&self, denial: &Denial) -> bool {
        self.settings.enforces || denial.is_ordered()
    }

    /// Returns the lifetime of a certificate that a kubelet requests.
    fn lifetime(&self, usage: Usage) -> Duration {
        SHORTEST_LIFETIME.max(if usage == Usage::Client {
            self.client_lifetime
        } else {
            self.serving_lifetime
        })
    }

    /// Returns the addresses where replicas may run, one on each control-plane host. This lets
    /// nodes find a verifier after the hosts that the config names have been replaced.
    pub fn replicas(&self, port: u16) -> Vec<SocketAddr> {
        let servers = self.in_service.lock().unwrap_or_else(PoisonError::into_inner);
        servers
            .iter()
            .filter(|_| self.settings.holds_ledger)
            .map(|at| SocketAddr::new(at.ip(), port))
            .collect()
    }

    /// Returns true unless the Node is known not to exist.
    pub fn may_have_node(&self, name: &NodeName) -> bool {
        !self.nodes.is_live() || self.nodes.get(name.as_str()).is_some()
    }

    /// Wakes the label controller, because an embedded ledger has no watch that would do so.
    pub fn record_changed(&self) {
        self.relabel.notify_one();
    }
}
