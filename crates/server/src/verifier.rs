//! The state that all joins under one config share.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::OptionFuture;
use nodeproof_audit::Event;
use nodeproof_config::Config;
use nodeproof_decision::{
    AbsenceTracker, CallbackTarget, JoinCaPins, Policy, PortConflict, Record, Refusal,
};
use nodeproof_inventory::{Reread, Rules};
use nodeproof_kubernetes::ledger::Cached;
use nodeproof_kubernetes::replicas::Replica;
use nodeproof_kubernetes::replicas::readable;
use nodeproof_kubernetes::{Cache, Cluster};
use nodeproof_ledger::{JoinState, Ledger};
use nodeproof_pki::Authorities;
use nodeproof_protocol::message::ControlPlane;
use nodeproof_protocol::{Claim, Fingerprint, GroupName, NodeName};
use nodeproof_providers::Caller;
use nodeproof_system::{Clock, Error};
use tokio::time::Instant;

use crate::audit::AuditWriter;
use crate::callback;
use crate::commit::{Committer, Issuer};
use crate::deny_list::DenyLists;
use crate::enforcement::Enforcer;
use crate::export::AuditTasks;
use crate::heard::Heard;
use crate::limits::Limits;
use crate::outages::Outages;
use crate::providers::{Inventory, Providers};
use crate::restore::Recovery;

pub struct Verifier {
    pub policy: Policy,
    control_plane: ControlPlane,
    port: u16,
    pub callback_timeout: Duration,
    pub providers: Arc<Providers>,
    pub ledger: Arc<dyn Ledger>,
    pub committer: Arc<Committer>,
    pub clock: Clock,
    pub audit_writer: Arc<AuditWriter>,
    pub limits: Arc<Limits>,
    pub deny_lists: Arc<DenyLists>,
    pub heard: Arc<Heard>,
    /// The hash of each group's TPM rules. A reload that leaves them alone asks no machine for new evidence.
    pub tpm_rules: HashMap<GroupName, Fingerprint>,
    /// This replica's ID, which is that of its audit key.
    pub id: String,

    pub outages: Arc<Outages>,
    /// `None` unless the config has a `kubernetes` section.
    pub enforcer: Option<Arc<Enforcer>>,
    pub audit_tasks: Arc<AuditTasks>,
    pub recovery: Arc<Recovery>,
    /// The path of an embedded ledger.
    pub embedded: Option<PathBuf>,
    pub inventory: Option<Arc<Inventory>>,
    pub has_inventory_file: bool,
    pub config_text: Option<String>,
    pub join_ca_pins: JoinCaPins,
    pub gc_interval: Duration,
    pub authorities: Authorities,
    /// When the last round of garbage collection ended, and whether it asked for the next one soon.
    pub last_gc_round: Arc<tokio::sync::Mutex<(Instant, bool)>>,
    /// The inventory under this config, until the config takes effect.
    reread: Mutex<Option<Reread>>,
    lasting: Lasting,
}

/// What the process keeps when the config is reloaded.
#[derive(Clone)]
struct Lasting {
    port: u16,
    cluster: Option<Cluster>,
    clock: Clock,
    ledger: Arc<dyn Ledger>,
    audit_writer: Arc<AuditWriter>,
    audit_tasks: Arc<AuditTasks>,
    recovery: Arc<Recovery>,
    limits: Arc<Limits>,
    absences: Arc<Mutex<AbsenceTracker>>,
    heard: Arc<Heard>,
    outages: Arc<Outages>,
    replicas: Option<Arc<Cache<Cached<Replica>>>>,
    health: Arc<Mutex<Health>>,
}

#[derive(Clone)]
pub struct Health {
    /// The result of the latest check: `ready`, or the problem.
    pub readiness: &'static str,
    /// Says why the latest config is not in force.
    pub rejection: Option<String>,
}

impl Verifier {
    /// `port` is the port that the join listener is bound to.
    pub async fn start(
        config: &Config,
        port: u16,
        authorities: Authorities,
        cluster: Option<Cluster>,
        clock: Clock,
    ) -> Result<Self, Error> {
        let embedded = embedded_ledger(config);
        if let Some(path) = embedded.as_ref().filter(|path| path.exists()) {
            nodeproof_ledger::reserve::fill(path);
        }
        let ledger = nodeproof_ledger::open(config, cluster.as_ref())?;

        let audit_writer = Arc::new(AuditWriter::open(config, clock)?);
        audit_writer.reserve();
        let recovery = Arc::new(Recovery::new(config, ledger.clone(), audit_writer.clone(), clock));
        let audit_tasks = AuditTasks::new(
            config,
            cluster.as_ref(),
            audit_writer.clone(),
            ledger.clone(),
            recovery.clone(),
            clock,
        )
        .await?;
        // A ledger in the cluster catches up at its first use instead, because the API server may
        // still be down.
        if embedded.is_some() {
            recovery.catch_up().await?;
            DenyLists::new(config, cluster.as_ref(), clock).restore_admin_actions(&*ledger).await?;
        }

        let lasting = Lasting {
            replicas: cluster
                .as_ref()
                .filter(|_| embedded.is_none())
                .map(|cluster| cluster.watch_replicas().into()),
            health: Arc::new(Health { readiness: "starting", rejection: None }.into()),
            port,
            cluster,
            clock,
            ledger,
            audit_writer,
            recovery,
            audit_tasks: audit_tasks.into(),
            limits: Limits::new(config.has_ledger_in_cluster()).into(),
            absences: Arc::default(),
            heard: Arc::default(),
            outages: Outages::open(&config.paths).into(),
        };
        let verifier = Self::new(config, authorities, lasting, None).await?;
        verifier
            .take_effect(config, |inventory| Event::Started { config: config.hash, inventory })
            .await?;
        Ok(verifier)
    }

    /// Returns a verifier for another config, which shares this one's ledger, audit log and limits.
    /// It decides nothing until it is given requests.
    pub async fn reloaded(&self, config: &Config, authorities: Authorities) -> Result<Self, Error> {
        Self::new(config, authorities, self.lasting.clone(), Some(self)).await
    }

    pub fn cluster(&self) -> Option<&Cluster> {
        self.lasting.cluster.as_ref()
    }

    /// While replicas disagree, only those with the newest policy act on what they all share.
    pub fn has_newest_policy(&self) -> bool {
        self.enforcer.as_ref().is_none_or(|enforcer| enforcer.has_newest_policy())
    }

    /// Returns how often the machine should send a quote, or zero if it should not.
    pub fn interval_of(&self, record: &Record) -> Duration {
        self.policy.continuous_rules(record).map(|rules| rules.interval).unwrap_or_default()
    }

    /// Returns `None` unless replicas can share the ledger.
    pub fn replica_watch(&self) -> Option<&Cache<Cached<Replica>>> {
        self.lasting.replicas.as_deref()
    }

    pub fn health(&self) -> MutexGuard<'_, Health> {
        self.lasting.health.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records that this config is in force from now on. `event` is given the inventory's hash.
    pub async fn take_effect(
        &self,
        config: &Config,
        event: impl FnOnce(Option<Fingerprint>) -> Event,
    ) -> Result<(), Error> {
        let Self { audit_writer, authorities, .. } = self;
        let reread = self.reread.lock().unwrap_or_else(PoisonError::into_inner).take();
        let inventory = match &reread {
            Some(reread) => Some(reread.hash()),
            None => OptionFuture::from(self.inventory.as_deref().map(Inventory::hash)).await,
        };
        let recorded = audit_writer.note(event(inventory)).await;
        recorded.ok_or_else(|| Error::Temporary("the audit log cannot be written".into()))?;
        audit_writer.take_effect().await;
        if let Some((inventory, reread)) = self.inventory.as_ref().zip(reread) {
            inventory.adopt(reread).await;
        }
        self.recovery.follow(config, self.clock).await;
        audit_writer.metrics.ca_expires("join", authorities.join.expires_at);
        audit_writer.metrics.ca_expires("cluster", authorities.cluster.expires_at);
        Ok(())
    }

    async fn new(
        config: &Config,
        authorities: Authorities,
        lasting: Lasting,
        earlier: Option<&Self>,
    ) -> Result<Self, Error> {
        let Lasting {
            port,
            cluster,
            clock,
            ledger,
            audit_writer,
            audit_tasks,
            recovery,
            limits,
            outages,
            ..
        } = lasting.clone();
        let audit_writer = Arc::new(audit_writer.under(config)?);
        let deny_lists = Arc::new(DenyLists::new(config, cluster.as_ref(), clock));

        let running = earlier.and_then(|earlier| earlier.inventory.clone());
        let (inventory, reread) = match (config.has_inventory(), running) {
            (false, _) => (None, None),
            // The running inventory knows who is writing its files, and which machines have just left.
            (true, Some(running)) => {
                let reread = running.reread(Rules::new(config)).await?;
                (Some(running), Some(reread))
            }
            (true, None) => (
                Some(
                    Inventory::open(config, lasting.audit_writer.clone(), ledger.clone(), clock)
                        .await?
                        .into(),
                ),
                None,
            ),
        };
        let providers =
            Arc::new(Providers::new(config, inventory.clone(), cluster.as_ref()).await?);

        let committer = Arc::new(Committer {
            issuer: Issuer::new(config, authorities.clone(), cluster.as_ref()),
            ledger: ledger.clone(),
            audit_writer: audit_writer.clone(),
            deny_lists: deny_lists.clone(),
            cluster: cluster.clone(),
        });
        let open = |access| {
            Enforcer::open(
                config,
                access,
                &authorities.webhooks,
                committer.clone(),
                providers.clone(),
                clock,
                earlier.and_then(|earlier| earlier.enforcer.as_deref()),
            )
        };
        Ok(Self {
            enforcer: config.kubernetes.as_ref().zip(cluster).map(open).map(Arc::new),
            heard: lasting.heard.clone(),
            id: audit_writer.home.signer.public().id(),
            tpm_rules: config
                .policy
                .groups
                .iter()
                .map(|group| {
                    (
                        group.name.clone(),
                        Fingerprint::of(
                            &serde_json::to_vec(&*group.tpm).expect("rules are plain data"),
                        ),
                    )
                })
                .collect(),
            policy: config.policy.clone(),
            control_plane: config.control_plane(port),
            port,
            callback_timeout: config.callback_timeout,
            providers,
            ledger,
            committer,
            clock,
            audit_writer,
            limits,
            deny_lists,
            outages,
            audit_tasks,
            recovery,
            embedded: embedded_ledger(config),
            inventory,
            has_inventory_file: config.paths.inventory.is_some(),
            config_text: config.shared_text.clone(),
            join_ca_pins: JoinCaPins {
                signing: authorities.join.pin,
                announced: authorities.join.announced_pins(),
            },
            gc_interval: config.gc_interval,
            authorities,
            last_gc_round: earlier.map_or_else(
                || Arc::new((Instant::now(), false).into()),
                |earlier| earlier.last_gc_round.clone(),
            ),
            reread: reread.into(),
            lasting,
        })
    }

    /// Checks for problems that would stop every join. The error text is safe for anyone to read.
    /// Clouds are not checked: a cloud outage affects all replicas alike, and agents should still
    /// reach a replica that reports it.
    pub async fn check_ready(&self) -> Result<(), &'static str> {
        self.audit_writer.check_ready()?;
        let any_name = "readyz".parse().expect("this is a node name");
        let _permit = self.limits.probe().await;
        self.ledger.owner(&any_name).await.map_err(|_| "the ledger cannot be read")?;
        self.recovery
            .catch_up()
            .await
            .map_err(|_| "the ledger cannot be checked against the audit log")?;
        let is_ledger_live = self.ledger.cached(&any_name).is_none_or(|cached| cached.is_live);
        if !is_ledger_live || self.enforcer.as_ref().is_some_and(|enforcer| !enforcer.is_live()) {
            return Err("the cluster cannot be watched");
        }
        let Authorities { join, cluster, webhooks } = &self.authorities;
        if self.clock.now() >= join.expires_at.min(cluster.expires_at).min(webhooks.expires_at) {
            return Err("a CA has expired");
        }
        Ok(())
    }

    /// Reads a machine's record and the owner of its name, including any changes that a restore
    /// from backup has rolled back.
    pub async fn read_for_join(
        &self,
        instance: &Claim,
        name: &NodeName,
    ) -> Result<JoinState, Refusal> {
        let read = || async {
            tokio::try_join!(self.ledger.record(instance), self.ledger.lock_state(name))
        };
        let read = self.recovery.read(read).await;
        Ok(self.repaired(instance, read.map_err(|error| Refusal::Unavailable(error.to_string()))?))
    }

    /// Returns the same from the ledger's watch, if that will do. The answer may be stale, so it may lead to a
    /// swap, which proves it, but to no refusal.
    pub async fn watched_for_join(&self, instance: &Claim, name: &NodeName) -> Option<JoinState> {
        // An embedded ledger has no watch, and reading its epoch would cost a query.
        self.replica_watch()?;
        let watched = self.recovery.read(|| async { Ok(self.ledger.watched_join(instance, name)) });
        Some(self.repaired(instance, watched.await.ok()??))
    }

    /// A revocation or removal may be only in another replica's audit log, but the deny list has it too.
    fn repaired(&self, instance: &Claim, (mut record, name): JoinState) -> JoinState {
        record.value = self.deny_lists.latest().repaired(instance, record.value);
        (record, name)
    }

    /// Returns how many verifiers serve this cluster, counted by control-plane hosts, by advertised
    /// addresses, or by those that are running.
    pub fn replicas(&self) -> usize {
        let Some(enforcer) = self.enforcer.as_ref().filter(|_| self.embedded.is_none()) else {
            return 1;
        };
        let advertised = self
            .control_plane
            .verifiers
            .iter()
            .filter(|at| at.is_ipv4() == self.control_plane.verifiers[0].is_ipv4());
        let described = self.replica_watch().map(readable).unwrap_or_default();
        let others =
            described.iter().filter(|one| one.id != self.id && one.is_running(self.clock.now()));
        enforcer.replicas(self.port).len().max(advertised.count()).max(others.count() + 1)
    }

    /// Runs `dial` within the callback limits. Returns its answer, and the Services that may have
    /// taken the target's port meanwhile.
    pub async fn call_back<T>(
        &self,
        target: CallbackTarget,
        caller: Caller,
        dial: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<(T, Vec<PortConflict>), Refusal> {
        let permits = self.limits.callback(target, caller).await?;
        target.check_no_port_conflict(&self.port_conflicts(target).await?)?;
        let answer = dial.await?;
        drop(permits);
        Ok((answer, self.port_conflicts(target).await?))
    }

    /// Notes a join that has been committed.
    pub fn joined(&self, is_first_join: bool, began: Instant) {
        self.audit_writer.metrics.joined(is_first_join, began.elapsed());
        if let Some(enforcer) = &self.enforcer {
            enforcer.record_changed();
        }
    }

    /// Takeovers and garbage collection share what they have seen of missing instances.
    pub fn absences(&self) -> MutexGuard<'_, AbsenceTracker> {
        self.lasting.absences.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the addresses of the control plane that are sent to agents.
    pub fn control_plane(&self) -> ControlPlane {
        let mut announced = self.control_plane.clone();
        // If the config advertises no verifiers, no replicas are added, so that agents first try
        // the addresses that they were given.
        let replicas = self
            .enforcer
            .iter()
            .flat_map(|enforcer| enforcer.replicas(self.port))
            .filter(|_| !self.control_plane.verifiers.is_empty());
        announced
            .verifiers
            .extend(replicas.filter(|at| !self.control_plane.verifiers.contains(at)));
        announced
    }

    /// Returns the Service port conflicts that could intercept a callback. A verifier with no
    /// access to the cluster can detect only the conflicts on its own host.
    async fn port_conflicts(&self, target: CallbackTarget) -> Result<Vec<PortConflict>, Refusal> {
        let mut found = match &self.enforcer {
            Some(enforcer) => enforcer.port_conflicts().await?,
            None => Vec::new(),
        };
        found.extend(callback::ipvs_port_conflict(target)?);
        Ok(found)
    }
}

fn embedded_ledger(config: &Config) -> Option<PathBuf> {
    (!config.has_ledger_in_cluster()).then(|| config.paths.ledger.clone())
}
