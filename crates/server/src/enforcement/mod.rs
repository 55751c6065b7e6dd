//! Enforcement in a running cluster: the webhooks, the CSR approver and the label controller. As in
//! a join, this code fetches facts for `decision` and acts on the result.

mod approver;
pub mod credential;
pub(crate) mod denials;
pub mod labels;
pub mod protection;

mod webhooks;

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use jiff::Timestamp;
use nodeproof_config::{Config, Kubernetes, Method, UserKubeconfig};
use nodeproof_decision::{
    ClusterRules, NodeMetadata, Owner, Policy, PortConflict, Refusal, Unadopted,
};
use nodeproof_kubernetes::manifests::{Installation, Webhooks};
use nodeproof_kubernetes::permissions::Needs;
use nodeproof_kubernetes::replicas::Probed;
use nodeproof_kubernetes::services::Services;
use nodeproof_kubernetes::{Cache, Cluster, WatchStatus};
use nodeproof_ledger::Ledger;
use nodeproof_pki::Authority;
use nodeproof_protocol::{Fingerprint, NodeName};
use nodeproof_ratelimit::KeyedSemaphore;
use nodeproof_system::{Clock, Error};
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

use self::credential::Credential;
use self::denials::Reports;
use crate::audit::AuditWriter;
use crate::commit::Committer;
use crate::deny_list::DenyLists;
use crate::limits::approver::ApproverLimits;
use crate::providers::Providers;

/// A kubelet that starts opens about ten watches at once.
const UNCACHED_READS_PER_NODE: usize = 16;
const UNCACHED_READS: usize = 128;

pub struct Enforcer {
    pub cluster: Cluster,
    pub reports: Arc<Reports>,
    settings: Kubernetes,
    policy: Policy,
    installation: Installation,
    credential: Credential,
    api_servers: Vec<SocketAddr>,
    /// The API servers that were behind the `kubernetes` Service at the last check.
    in_service: Arc<Mutex<Vec<SocketAddr>>>,
    rules: ClusterRules,
    clock: Clock,
    uncached_reads: Semaphore,
    approvals: ApproverLimits,
    uncached_reads_by_node: KeyedSemaphore<NodeName>,
    committer: Arc<Committer>,
    ledger: Arc<dyn Ledger>,
    deny_lists: Arc<DenyLists>,
    providers: Arc<Providers>,
    audit_writer: Arc<AuditWriter>,
    services: Arc<Services>,
    nodes: Arc<Cache<Arc<NodeMetadata>>>,
    requests: WatchStatus,
    api_server_hosts: Arc<Cache<NodeName>>,
    /// This is notified when a Node or a record changes.
    relabel: Arc<Notify>,
    /// While replicas disagree, only those with the newest policy change Nodes, or they would undo each other's edits.
    has_newest_policy: AtomicBool,
    is_leader: AtomicBool,
    /// This replica's position among the ready ones that agree with it, and their number.
    position: Mutex<(usize, usize)>,
    probed: Arc<Mutex<Option<Probed>>>,
    probe_again: Notify,
}

/// Returns `None` if the config has no `kubernetes` section.
pub async fn connect(config: &Config) -> Result<Option<Cluster>, Error> {
    let Some(Kubernetes { kubeconfig, user, .. }) = &config.kubernetes else { return Ok(None) };
    let connected = match user {
        Some(UserKubeconfig { path, context }) => {
            Cluster::connect_as_user(path.as_deref(), context.as_deref()).await
        }
        None => Cluster::connect(kubeconfig.as_deref(), Some(Credential::of(config).file())).await,
    };
    connected.map(Some).map_err(Error::Usage)
}

/// Describes what this config needs in the cluster. Without their CA's certificates in PEM, the result has no webhooks.
pub fn installation(
    config: &Config,
    settings: &Kubernetes,
    webhook_ca: Option<String>,
) -> Installation {
    let webhooks = settings.webhooks.as_ref().zip(webhook_ca);
    Installation {
        needs: Needs {
            ledger: settings.holds_ledger,
            own_requests: matches!(config.issuing.method, Method::Csr),
            tokens: matches!(config.issuing.method, Method::Token { .. }),
            kops: config.kops.is_some(),
            hosts: config.has_kops_hosts(),
            own_token: settings.kubeconfig.as_ref().map(|_| settings.namespace.clone()),
            secrets: settings.secrets(),
            resources: settings.has_resources,
        },
        namespace: settings.namespace.clone(),
        callback_port: config.policy.callback_port,
        enforces: settings.enforces,
        exemptions: config.policy.exemptions.clone(),
        webhooks: webhooks.map(|(webhooks, ca)| Webhooks {
            url: format!("https://{}", webhooks.address),
            ca,
            fails_closed: settings.enforces && webhooks.fails_closed,
            authorizes: webhooks.authorizes,
        }),
    }
}

impl Enforcer {
    /// Starts the watches, and waits for none of them.
    pub(crate) fn open(
        config: &Config,
        (settings, cluster): (&Kubernetes, Cluster),
        webhook_ca: &Authority,
        committer: Arc<Committer>,
        providers: Arc<Providers>,
        clock: Clock,
        earlier: Option<&Self>,
    ) -> Self {
        // A reload keeps the watches and what they have seen, such as a Service that has just gone.
        let (relabel, reports) = earlier
            .map(|earlier| (earlier.relabel.clone(), earlier.reports.clone()))
            .unwrap_or_default();
        let in_service = earlier.map(|earlier| earlier.in_service.clone()).unwrap_or_default();
        let on_node_change = relabel.clone();
        committer.ledger.watch(relabel.clone());
        let api_host =
            config.api_endpoint.as_ref().and_then(|endpoint| endpoint.as_str().rsplit_once(':'));
        let rules = ClusterRules {
            enforces: settings.enforces,
            has_webhooks: settings.webhooks.is_some(),
            kubelets_renew: matches!(config.issuing.method, Method::Token { .. }),
            client_lifetime: config.validity.lifetime,
            serving_lifetime: config.issuing.serving_lifetime,
            api_host: api_host.map(|(host, _)| host.trim_matches(['[', ']']).into()),
            started_at: earlier.map_or(clock.now(), |earlier| earlier.rules.started_at),
        };
        Self {
            services: earlier.map_or_else(
                || cluster.watch_services(config.policy.callback_port).into(),
                |earlier| earlier.services.clone(),
            ),
            nodes: earlier.map_or_else(
                || cluster.watch_nodes(move || on_node_change.notify_one()).into(),
                |earlier| earlier.nodes.clone(),
            ),
            requests: WatchStatus::default(),
            has_newest_policy: (!settings.holds_ledger).into(),
            is_leader: false.into(),
            position: (0, 1).into(),
            probed: earlier.map(|earlier| earlier.probed.clone()).unwrap_or_default(),
            probe_again: Notify::new(),
            api_server_hosts: earlier.map_or_else(
                || cluster.watch_api_server_hosts().into(),
                |earlier| earlier.api_server_hosts.clone(),
            ),
            reports,
            installation: installation(config, settings, Some(webhook_ca.bundle_pem())),
            credential: Credential::of(config),
            api_servers: config.api_servers.clone(),
            in_service,
            settings: settings.clone(),
            policy: config.policy.clone(),
            uncached_reads: Semaphore::new(UNCACHED_READS),
            approvals: ApproverLimits::default(),
            uncached_reads_by_node: KeyedSemaphore::new(UNCACHED_READS_PER_NODE),
            ledger: committer.ledger.clone(),
            deny_lists: committer.deny_lists.clone(),
            audit_writer: committer.audit_writer.clone(),
            rules,
            clock,
            cluster,
            committer,
            providers,
            relabel,
        }
    }

    /// Runs until `until` is cancelled, and returns once every denial is in the audit log.
    pub async fn run(self: &Arc<Self>, until: &CancellationToken) {
        // After a reload, every Node may need other labels.
        self.relabel.notify_one();
        let work = async {
            tokio::join!(
                approver::run(self),
                labels::run(self),
                protection::monitor(self),
                self.credential.keep(&self.cluster, self.clock, |end| self
                    .audit_writer
                    .metrics
                    .ca_expires("kubeconfig", end)),
                self.reports.send_events(&self.cluster)
            )
        };
        tokio::join!(
            until.run_until_cancelled(work),
            self.reports.write_records(&self.audit_writer, until)
        );
    }

    pub fn set_role(&self, has_newest_policy: bool, is_leader: bool) {
        self.is_leader.store(is_leader, Ordering::Relaxed);
        if self.has_newest_policy.swap(has_newest_policy, Ordering::Relaxed) != has_newest_policy {
            self.relabel.notify_one();
            self.deny_lists.ledger_changed();
        }
    }

    pub fn set_position(&self, index: usize, count: usize) {
        *self.position.lock().unwrap_or_else(PoisonError::into_inner) = (index, count);
    }

    /// Returns whether the object with this UID falls to this replica, when the replicas divide such work.
    fn is_assigned(&self, uid: &str) -> bool {
        let (index, count) = *self.position.lock().unwrap_or_else(PoisonError::into_inner);
        usize::from(Fingerprint::of(uid.as_bytes()).as_bytes()[0]) % count == index
    }

    pub fn has_newest_policy(&self) -> bool {
        self.has_newest_policy.load(Ordering::Relaxed)
    }

    pub fn is_leader(&self) -> bool {
        self.is_leader.load(Ordering::Relaxed)
    }

    pub fn enforces(&self) -> bool {
        self.settings.enforces
    }

    pub fn mode(&self) -> &'static str {
        self.settings.mode()
    }

    pub fn credential_end(&self) -> Option<Timestamp> {
        self.credential.end(&self.cluster)
    }

    pub fn probed(&self) -> Option<Probed> {
        self.probed.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Has the API servers probed now, because one of them or another verifier has changed.
    pub fn probe_again(&self) {
        self.probe_again.notify_one();
    }

    pub fn is_live(&self) -> bool {
        self.services.is_live() && self.nodes.is_live() && self.requests.is_live()
    }

    pub async fn approver_becomes_live(&self) {
        self.requests.becomes_live().await
    }

    pub async fn port_conflicts(&self) -> Result<Vec<PortConflict>, Refusal> {
        Ok(self.services.port_conflicts().await?)
    }

    fn policy_for(&self, name: &NodeName, owner: Option<&Owner>) -> Cow<'_, Policy> {
        self.policy.for_node(name, owner, owner.is_none() && self.is_api_server_host(name))
    }

    fn is_api_server_host(&self, name: &NodeName) -> bool {
        self.api_server_hosts.values().contains(name)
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

    /// Returns true if the watch shows no such Node, and no kubelet can have just created it without a join.
    pub fn rules_out_node(&self, name: &NodeName) -> bool {
        let (rules, exemptions) = (&self.rules, &self.policy_for(name, None).exemptions);
        let is_gated =
            rules.enforces && rules.has_webhooks && exemptions.unadopted == Unadopted::Deny;
        is_gated && !exemptions.is_control_plane(name.as_str()) && !self.may_have_node(name)
    }

    /// With `issuer: token`, waits behind the signing requests that are queued. In a storm, joins would otherwise
    /// hand out tokens faster than their certificates are allowed, and those kubelets would be denied for minutes.
    pub async fn yield_to_approver(&self) -> Result<(), Refusal> {
        if self.rules.kubelets_renew {
            self.approvals.wait_for_queue().await?;
        }
        Ok(())
    }

    /// Wakes the label controller, because an embedded ledger has no watch that would do so.
    pub fn record_changed(&self) {
        self.relabel.notify_one();
    }
}
