//! What all joins share, and its upkeep.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use nodeproof_audit::Event;
use nodeproof_decision::{Absences, CallbackTarget, Diversion, Policy, Refusal};
use nodeproof_kubernetes::Cluster;
use nodeproof_protocol::Fingerprint;
use nodeproof_protocol::message::ControlPlane;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::gate::{self, Gate};
use crate::inventory::Inventory;
use crate::issuer::Issuer;
use crate::ledger::{self, Ledger};
use crate::limits::Limits;
use crate::pki::Authorities;
use crate::providers::Providers;
use crate::trail::{Journal, SUMMARY_PERIOD, Upkeep};
use crate::{Error, callback, collector};

const TICK: Duration = Duration::from_secs(1);

pub struct Verifier {
    pub policy: Policy,
    pub control_plane: ControlPlane,
    pub callback_timeout: Duration,
    pub providers: Arc<Providers>,
    pub ledger: Arc<dyn Ledger>,
    pub issuer: Issuer,
    pub journal: Arc<Journal>,
    pub limits: Limits,
    pub absences: Mutex<Absences>,
    /// With a `kubernetes` section.
    pub gate: Option<Arc<Gate>>,
    trail: Upkeep,
    inventory: Option<Arc<Inventory>>,
    collect_every: Duration,
    /// Of the CA that ends first.
    ca_expires_at: Timestamp,
}

impl Verifier {
    /// `port` is the one that is listened on.
    pub async fn start(
        config: &Config,
        port: u16,
        authorities: Authorities,
        cluster: Option<Cluster>,
    ) -> Result<Self, Error> {
        let ledger = ledger::open(config, cluster.as_ref())?;
        crate::trail::check_revocations(config, &*ledger).await?;
        if !config.has_ledger_in_cluster() {
            ledger::reserve::fill(&config.paths.ledger);
        }
        let journal = Arc::new(Journal::open(config)?);
        let trail = Upkeep::new(config, journal.clone(), ledger.clone()).await?;
        let open = |path| Inventory::open(path, &config.inventory, journal.clone()).map(Arc::new);
        let inventory = config.paths.inventory.as_deref().map(open).transpose()?;
        let providers =
            Arc::new(Providers::new(config, inventory.clone(), cluster.as_ref()).await?);

        journal.metrics.ca_expires("join", authorities.join.expires_at);
        journal.metrics.ca_expires("cluster", authorities.cluster.expires_at);
        if let Some(end) = cluster.as_ref().and_then(gate::kubeconfig_end) {
            journal.metrics.ca_expires("kubeconfig", end);
        }
        let listed = config.paths.inventory.as_ref().and_then(|path| std::fs::read(path).ok());
        let started = journal
            .note(Event::Started {
                config: config.hash,
                inventory: listed.as_deref().map(Fingerprint::of),
            })
            .await;
        started.ok_or_else(|| Error::Temporary("the audit log cannot be written".into()))?;
        let ca_expires_at = authorities.join.expires_at.min(authorities.cluster.expires_at);
        let issuer = Issuer::new(config, authorities, cluster.as_ref());
        let open =
            |access| Gate::open(config, access, ledger.clone(), providers.clone(), journal.clone());
        Ok(Self {
            gate: config.kubernetes.as_ref().zip(cluster).map(open).map(Arc::new),
            policy: config.policy.clone(),
            control_plane: config.control_plane(port),
            callback_timeout: config.callback_timeout,
            providers,
            ledger,
            issuer,
            journal,
            limits: Limits::new(config.has_ledger_in_cluster()),
            absences: Mutex::default(),
            trail,
            inventory,
            collect_every: config.collect_every,
            ca_expires_at,
        })
    }

    /// What would stop every join, in words that anyone may read. A cloud is not among them: its
    /// outage hits all replicas alike, and agents should hear of it from one.
    pub async fn check_ready(&self) -> Result<(), &'static str> {
        self.journal.check_ready()?;
        let any_name = "readyz".parse().expect("this is a node name");
        let _turn = self.limits.probe().await;
        self.ledger.holder(&any_name).await.map_err(|_| "the ledger cannot be read")?;
        let is_ledger_live = self.ledger.cached(&any_name).is_none_or(|cached| cached.is_live);
        if !is_ledger_live || self.gate.as_ref().is_some_and(|gate| !gate.is_live()) {
            return Err("the cluster cannot be watched");
        }
        if Timestamp::now() >= self.ca_expires_at {
            return Err("a CA has expired");
        }
        Ok(())
    }

    /// A verifier that does not read the cluster knows only of those on its own host.
    pub async fn diversions(&self, target: CallbackTarget) -> Result<Vec<Diversion>, Refusal> {
        let mut found = match &self.gate {
            Some(gate) => gate.diversions().await?,
            None => Vec::new(),
        };
        found.extend(callback::diversion_by_ipvs(target)?);
        Ok(found)
    }

    pub async fn keep_up(&self, until: &CancellationToken) {
        let collect = until.run_until_cancelled(collector::run(self, self.collect_every));
        let gate = OptionFuture::from(self.gate.as_ref().map(|gate| gate.run(until)));
        tokio::join!(self.tick(until), collect, gate, self.trail.run(until));
    }

    async fn tick(&self, until: &CancellationToken) {
        let mut summarised = Instant::now();
        while until.run_until_cancelled(tokio::time::sleep(TICK)).await.is_some() {
            self.journal.tick().await;
            if let Some(inventory) = &self.inventory {
                inventory.refresh().await;
            }
            if summarised.elapsed() >= SUMMARY_PERIOD {
                summarised = Instant::now();
                self.journal.summarise().await;
            }
        }
    }

    /// Call this once no join is left.
    pub async fn stop(&self) {
        self.journal.summarise().await;
        self.journal.note(Event::Stopped).await;
        self.trail.finish().await;
        tracing::info!(audit_head = %self.journal.head(), "stopped");
    }
}
