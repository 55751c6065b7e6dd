//! The verifier's part in a running cluster: the webhooks, the approver and the labels. As in a
//! join, this fetches facts for `decision` and acts on what comes back.

mod approver;
pub mod publisher;
mod reports;
mod reviews;
mod second_looks;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use nodeproof_decision::{Certificate, Diversion, Policy, Refusal, Usage};
use nodeproof_kubernetes::nodes::Registered;
use nodeproof_kubernetes::services::Services;
use nodeproof_kubernetes::signing::{Csr, SHORTEST_LIFETIME};
use nodeproof_kubernetes::{Cache, Cluster};
use nodeproof_protocol::NodeName;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use self::reports::Reports;
use self::second_looks::SecondLooks;
use crate::Error;
use crate::config::{Config, Kubernetes, Method};
use crate::ledger::Ledger;
use crate::pki::{self, Authority};
use crate::providers::Providers;
use crate::trail::Journal;

pub struct Gate {
    pub cluster: Cluster,
    pub reports: Reports,
    settings: Kubernetes,
    policy: Policy,
    client_lifetime: Duration,
    serving_lifetime: Duration,
    gives_tokens: bool,
    second_looks: SecondLooks,
    ledger: Arc<dyn Ledger>,
    providers: Arc<Providers>,
    journal: Arc<Journal>,
    services: Services,
    nodes: Cache<Arc<Registered>>,
    requests: Cache<Arc<Csr>>,
    /// A Node or a record has changed.
    relabel: Arc<Notify>,
    requested: Arc<Notify>,
}

/// `None` if the config has no `kubernetes` section.
pub async fn connect(config: &Config) -> Result<Option<Cluster>, Error> {
    let Some(Kubernetes { kubeconfig, .. }) = &config.kubernetes else { return Ok(None) };
    connect_with(kubeconfig.as_deref()).await.map(Some)
}

/// Only one that is in a Secret takes a call to the cluster.
pub async fn join_ca(config: &Config) -> Result<Authority, Error> {
    let secret = config.kubernetes.as_ref().and_then(Kubernetes::join_ca_secret);
    let cluster = if secret.is_some() { connect(config).await? } else { None };
    pki::join_ca(config, cluster.as_ref()).await
}

pub async fn connect_with(kubeconfig: Option<&std::path::Path>) -> Result<Cluster, Error> {
    Cluster::connect(kubeconfig).await.map_err(Error::Usage)
}

/// When the verifier's own certificate ends, if its kubeconfig has one.
pub fn kubeconfig_end(cluster: &Cluster) -> Option<Timestamp> {
    let der = CertificateDer::from_pem_slice(cluster.client_certificate()?).ok()?;
    Certificate::from_der(Usage::Client, &der).map(|own| own.expires_at)
}

impl Gate {
    /// Starts the watches, and waits for none of them.
    pub fn open(
        config: &Config,
        (settings, cluster): (&Kubernetes, Cluster),
        ledger: Arc<dyn Ledger>,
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
            reports: Reports::default(),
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

    /// Returns once every denial has its record.
    pub async fn run(self: &Arc<Self>, until: &CancellationToken) {
        let work = async {
            tokio::join!(
                approver::run(self),
                publisher::run(self),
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

    /// Of a certificate that a kubelet asks for.
    fn lifetime(&self, usage: Usage) -> Duration {
        SHORTEST_LIFETIME.max(if usage == Usage::Client {
            self.client_lifetime
        } else {
            self.serving_lifetime
        })
    }

    /// Also if that is not known.
    pub fn may_have_node(&self, name: &NodeName) -> bool {
        !self.nodes.is_live() || self.nodes.get(name.as_str()).is_some()
    }

    /// An embedded ledger has no watch to say so.
    pub fn record_changed(&self) {
        self.relabel.notify_one();
    }
}
