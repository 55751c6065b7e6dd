//! Reloads the config when its files, its custom resources or its CAs' Secrets change, or on request.
//!
//! The new config is checked and set up beside the running one, and replaces it in one step. A config
//! that fails on the way changes nothing.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nodeproof_audit::Event;
use nodeproof_config::resources::Verdicts;
use nodeproof_config::yaml::Source;
use nodeproof_config::{Config, Files as Reading};
use nodeproof_inventory::Rules;
use nodeproof_inventory::files::Files;
use nodeproof_inventory::writers::Writers;
use nodeproof_pki::Authorities;
use nodeproof_protocol::Fingerprint;
use nodeproof_system::{Error, LastError};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::shared::{Current, ListenerSettings, Shared};
use crate::audit::blocking;
use crate::enforcement;
use crate::enforcement::credential::Credential;
use crate::providers::check_supported;
use crate::resources::status::Reporter;
use crate::resources::{Objects, Watch};

const POLL: Duration = Duration::from_millis(500);
/// Files are read once they have been unchanged for this long, so that a program can write several.
const SETTLE_DELAY: Duration = Duration::from_secs(1);
/// A rejected config is tried again this often, since its fault may be in the inventory or the cluster.
const RETRY: Duration = Duration::from_secs(10);
const SECRET_POLL: Duration = Duration::from_secs(5);
const STATUS_POLL: Duration = Duration::from_secs(2);

/// Applies the flags of `serve` to a config.
type Adjust = Arc<dyn Fn(&mut Config) + Send + Sync>;

pub struct Reloader {
    /// The config that is in force.
    pub config: Config,
    path: PathBuf,
    /// The config file as it was last read, and as it was last accepted.
    latest: Result<Source, Error>,
    accepted: Source,
    adjust: Adjust,
    requests: Arc<Notify>,
    watches_files: bool,
    files: Files,
    writers: Writers,
    resources: Option<Arc<Watch>>,
    objects: Objects,
    in_force: Fingerprint,
    /// When the config was last rejected, if it has not been loaded since.
    rejected_at: Option<Instant>,
}

impl Reloader {
    /// Loads the config file. Each notification of `requests` causes a reload, whether or not anything has changed.
    pub fn open(
        path: &Path,
        adjust: impl Fn(&mut Config) + Send + Sync + 'static,
        requests: Arc<Notify>,
        watches_files: bool,
    ) -> Result<Self, Error> {
        let source = Source::read(path)?;
        let mut config = Config::parse(&source)?;
        adjust(&mut config);
        let mut reloader = Self {
            in_force: config.fingerprint(),
            config,
            path: path.into(),
            latest: Ok(source.clone()),
            accepted: source,
            adjust: Arc::new(adjust),
            requests,
            watches_files,
            files: Files::default(),
            writers: Writers::default(),
            resources: None,
            objects: Vec::new(),
            rejected_at: None,
        };
        // A write that begins while the verifier starts must be seen too.
        reloader.note_files(&reloader.config.watched_files());
        Ok(reloader)
    }

    /// Adds the custom resources. It waits for the API server, since starting without them would refuse
    /// every machine and might change the mode.
    pub async fn load_resources(&mut self) -> Result<(), Error> {
        Credential::of(&self.config).create_file();
        let cluster = if self.config.has_resources() {
            enforcement::connect(&self.config).await?
        } else {
            None
        };
        let Some(watch) = cluster.as_ref().map(Watch::start) else { return Ok(()) };
        self.objects = loop {
            match watch.changed() {
                Some(objects) => break objects,
                None => sleep(POLL / 10).await,
            }
        };
        (self.config, self.resources) =
            (self.load(self.accepted.clone()).await?, Some(watch.into()));
        self.in_force = self.config.fingerprint();
        Ok(())
    }

    pub(super) async fn run(mut self, current: &Current) {
        let (verdicts, resources) =
            (watch::Sender::new(self.config.verdicts.clone()), self.resources.clone());
        tokio::join!(
            self.follow(current, &verdicts),
            report_status(resources, current, verdicts.subscribe())
        );
    }

    async fn follow(&mut self, current: &Current, verdicts: &watch::Sender<Verdicts>) {
        let mut secrets_read_at = Instant::now();
        let (mut is_due, mut is_forced, mut has_new_objects) = (self.watches_files, false, false);
        loop {
            let is_requested = timeout(POLL, self.requests.notified()).await.is_ok();
            let running = current.borrow().clone();
            self.writers.poll();
            if self.watches_files && self.files.has_changed() && !is_requested {
                self.note_files(&Vec::from_iter(self.files.paths().map(PathBuf::from)));
                is_due = true;
                sleep(SETTLE_DELAY - POLL).await;
                continue;
            }
            if let Some(objects) = self.resources.as_ref().and_then(|watch| watch.changed()) {
                has_new_objects |= std::mem::replace(&mut self.objects, objects) != self.objects;
            }
            if secrets_read_at.elapsed() >= SECRET_POLL {
                is_forced |= has_new_ca(&running, &self.config).await;
                secrets_read_at = Instant::now();
            }
            let retries = self.watches_files || self.resources.is_some();
            is_due |= retries && self.rejected_at.is_some_and(|at| at.elapsed() >= RETRY);
            if !(is_due || has_new_objects || is_forced || is_requested) {
                continue;
            }

            if self.watches_files || is_requested {
                self.latest = Source::read(&self.path);
            }
            let loaded = async { self.load(self.latest.clone()?).await }.await;
            let is_settled = !self.watches_files || !self.files.has_changed();
            let named = loaded.iter().flat_map(Config::watched_files);
            let has_new_files =
                named.clone().any(|path| !self.files.paths().any(|known| known == path));
            if has_new_files {
                self.note_files(&Vec::from_iter(named));
            }
            let loaded = match self.writers.still_writing(&self.files) {
                None if is_requested || is_settled && !has_new_files => loaded,
                Some(path) if is_requested => {
                    Err(Error::Temporary(format!("{} is being written", path.display())))
                }
                _ => {
                    is_due = true;
                    continue;
                }
            };
            // After a rejection even the config in force is loaded again, so that the recovery is recorded.
            let is_anew = is_forced || is_requested || self.rejected_at.is_some();
            let result = async { Box::pin(self.apply(loaded?, is_anew, current)).await }.await;
            match (&result, &self.latest) {
                (Ok(()), Ok(source)) => self.accepted = source.clone(),
                // A mistake in one host's file must not hold back a change to the whole cluster.
                _ if has_new_objects || is_forced => {
                    let config = self.load(self.accepted.clone()).await;
                    let _is_reported_with_the_file =
                        async { Box::pin(self.apply(config?, is_forced, current)).await }.await;
                }
                _ => {}
            }
            (is_due, is_forced, has_new_objects) = (false, false, false);
            verdicts.send_replace(self.config.verdicts.clone());
            self.report(result, is_requested, &running).await;
        }
    }

    fn note_files(&mut self, paths: &[PathBuf]) {
        self.files = Files::at(paths);
        self.writers.watch(Some(&self.path), &self.files);
    }

    async fn load(&self, source: Source) -> Result<Config, Error> {
        let (objects, adjust) = (self.objects.clone(), self.adjust.clone());
        let load = move || {
            let mut config =
                Config::with_resources(&source, Reading::Read, &objects, check_supported)?;
            adjust(&mut config);
            Ok(config)
        };
        blocking(load).await
    }

    async fn apply(
        &mut self,
        config: Config,
        is_anew: bool,
        current: &Current,
    ) -> Result<(), Error> {
        if let Some(key) = self.config.needs_restart_for(&config) {
            return Err(Error::Usage(format!(
                "`{key}` has changed, which needs a restart. Restart the verifier, or undo that change"
            )));
        }
        let (running, hash) = (current.borrow().clone(), config.fingerprint());
        if is_anew || hash != self.in_force {
            current.send_replace(replacement(&running, &config).await?.into());
            tracing::info!("reloaded the config");
        } else if let Some(inventory) =
            running.verifier.inventory.as_ref().filter(|_| config.machines != self.config.machines)
        {
            inventory.adopt(inventory.reread(Rules::new(&config)).await?).await;
        }
        (self.config, self.in_force) = (config, hash);
        Ok(())
    }

    async fn report(&mut self, result: Result<(), Error>, is_requested: bool, running: &Shared) {
        let (verifier, cause) = (&running.verifier, result.err().map(|error| error.to_string()));
        self.rejected_at = cause.as_ref().map(|_| Instant::now());
        let before = std::mem::replace(&mut verifier.health().rejection, cause.clone());
        verifier.audit_writer.metrics.config_ok(cause.is_none());
        if let Some(detail) = cause.filter(|cause| is_requested || before.as_ref() != Some(cause)) {
            tracing::error!("keeping the last good config: {detail}");
            verifier.audit_writer.note(Event::ConfigRejected { detail }).await;
        }
    }
}

/// Sets up everything that depends on `config`, and records that it is in force.
async fn replacement(running: &Shared, config: &Config) -> Result<Shared, Error> {
    let authorities =
        running.verifier.authorities.reload(config, running.verifier.cluster()).await?;
    let listeners = ListenerSettings::open(config, &authorities).await?;
    if let Some((kops, cluster)) = listeners.kops.as_ref().zip(running.verifier.cluster()) {
        // Nodes may need the roles that only kops-controller's config names.
        kops.follow(cluster, &mut None).await?;
    }
    let (join_ca, cluster_ca) = (authorities.join.pin, authorities.cluster.pins());
    let mode = config.kubernetes.as_ref().map(|section| section.mode().into());
    let verifier = running.verifier.reloaded(config, authorities).await?;
    let event = |inventory| Event::ConfigLoaded {
        config: config.hash,
        inventory,
        join_ca,
        cluster_ca,
        mode,
    };
    verifier.take_effect(config, event).await?;
    Ok(Shared::new(listeners, verifier, Some(running)))
}

/// Returns whether a CA's Secret differs from the CA in force. It is polled, since a watch would need the
/// permission to list Secrets.
async fn has_new_ca(running: &Shared, config: &Config) -> bool {
    let Some((cluster, settings)) = running.verifier.cluster().zip(config.kubernetes.as_ref())
    else {
        return false;
    };
    let Authorities { join, webhooks, .. } = &running.verifier.authorities;
    for (secret, own) in
        [(settings.join_ca_secret(), join), (settings.webhook_ca_secret(), webhooks)]
    {
        let Some(secret) = secret else { continue };
        match timeout(SETTLE_DELAY, nodeproof_pki::in_secret(cluster, &secret)).await {
            Ok(Ok(stored)) if (stored.pin, &stored.bundle) != (own.pin, &own.bundle) => {
                return true;
            }
            // The reload then says what is wrong with the Secret.
            Ok(Err(Error::Usage(_))) => return true,
            _ => {}
        }
    }
    false
}

async fn report_status(
    resources: Option<Arc<Watch>>,
    current: &Current,
    mut verdicts: watch::Receiver<Verdicts>,
) {
    let (Some(resources), mut last_error) = (resources, LastError::default()) else { return };
    loop {
        let _ = timeout(STATUS_POLL, verdicts.changed()).await;
        let (verifier, verdicts) =
            (current.borrow().verifier.clone(), verdicts.borrow_and_update().clone());
        let leader = verifier.enforcer.as_ref().filter(|enforcer| enforcer.is_leader());
        let (Some(enforcer), Some(inventory), Some(objects)) =
            (leader, &verifier.inventory, resources.all())
        else {
            continue;
        };
        let report = async {
            let (entries, listing) =
                (inventory.entries().await, verifier.ledger.recent_listing().await?);
            Reporter::new(&enforcer.cluster, verdicts, &entries, &listing, verifier.clock.now())
                .report(objects)
                .await
        };
        if let Some(problem) = last_error.if_new(report.await) {
            tracing::warn!("the status of the custom resources is not up to date: {problem}");
        }
    }
}
