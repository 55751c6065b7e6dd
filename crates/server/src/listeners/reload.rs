//! Reloads the config when its files change, or on request.
//!
//! The new config is checked and set up beside the running one, and replaces it in one step. A
//! config that fails on the way changes nothing.

use std::sync::Arc;
use std::time::Duration;

use nodeproof_audit::Event;
use nodeproof_config::Config;
use nodeproof_protocol::Fingerprint;
use nodeproof_system::Error;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::shared::{Current, Front, Shared};
use crate::audit::blocking;

/// The files must be the same at two polls in a row, since a half-written file can be valid.
const POLL: Duration = Duration::from_secs(2);
/// A rejected config is tried again this often, since its fault may be in the inventory or the cluster.
const RETRY: Duration = Duration::from_secs(10);

type Load = Arc<dyn Fn() -> Result<Config, Error> + Send + Sync>;
/// What one reading of the files found: their hash, or why they are invalid.
type Reading = Result<Fingerprint, String>;

pub struct Reloader {
    /// The config that the process started with.
    pub config: Config,
    /// Each notification causes a reload, whether or not a file has changed.
    pub requests: Arc<Notify>,
    load: Load,
    watches: bool,
    in_force: Fingerprint,
    rejected: Option<Rejected>,
}

struct Rejected {
    reading: Reading,
    cause: String,
    at: Instant,
}

impl Reloader {
    /// With `watches` false, only a request causes a reload.
    pub fn open(
        load: impl Fn() -> Result<Config, Error> + Send + Sync + 'static,
        watches: bool,
    ) -> Result<Self, Error> {
        let config = load()?;
        let (in_force, load) = (config.fingerprint(), Arc::new(load));
        Ok(Self { config, requests: Arc::default(), load, watches, in_force, rejected: None })
    }

    pub(super) async fn run(mut self, current: &Current) {
        let mut previous = Ok(self.in_force);
        loop {
            let is_requested = timeout(POLL, self.requests.notified()).await.is_ok();
            if !is_requested && !self.watches {
                continue;
            }
            let load = self.load.clone();
            let loaded =
                blocking(move || load().map(|config| (config.fingerprint(), config))).await;
            let reading = loaded.as_ref().map(|(hash, _)| *hash).map_err(ToString::to_string);
            let is_settled = std::mem::replace(&mut previous, reading.clone()) == reading;
            let was_just_tried = self.rejected.as_ref().is_some_and(|rejected| {
                rejected.reading == reading && rejected.at.elapsed() < RETRY
            });
            // After a rejection even the files in force are loaded again, so that the recovery is recorded.
            let is_in_force = reading == Ok(self.in_force) && self.rejected.is_none();

            if is_requested || is_settled && !is_in_force && !was_just_tried {
                let result = async { Box::pin(self.apply(loaded?, current)).await }.await;
                self.report(reading, result, is_requested, current).await;
            }
            current.borrow().verifier.audit_writer.metrics.config_ok(self.rejected.is_none());
        }
    }

    async fn apply(
        &mut self,
        (hash, config): (Fingerprint, Config),
        current: &Current,
    ) -> Result<(), Error> {
        if let Some(key) = self.config.needs_restart_for(&config) {
            return Err(Error::Usage(format!(
                "`{key}` has changed, which needs a restart. Restart the verifier, or undo that change"
            )));
        }
        let running = current.borrow().clone();
        let authorities =
            running.verifier.authorities.reload(&config, running.verifier.cluster()).await?;
        let front = Front::open(&config, &authorities).await?;
        if let Some((kops, cluster)) = front.kops.as_ref().zip(running.verifier.cluster()) {
            // Nodes may need the roles that only kops-controller's config names.
            kops.follow(cluster, &mut None).await?;
        }
        let (join_ca, cluster_ca) = (authorities.join.pin, authorities.cluster.pins());
        let verifier = running.verifier.reloaded(&config, authorities).await?;

        verifier
            .take_effect(&config, |inventory| Event::ConfigLoaded {
                config: config.hash,
                inventory,
                join_ca,
                cluster_ca,
            })
            .await?;
        current.send_replace(Shared::new(front, verifier, Some(&running)).into());
        self.in_force = hash;
        Ok(())
    }

    async fn report(
        &mut self,
        reading: Reading,
        result: Result<(), Error>,
        is_requested: bool,
        current: &Current,
    ) {
        let before = self.rejected.take();
        let Err(error) = result else { return tracing::info!("reloaded the config") };
        let cause = error.to_string();
        if is_requested || before.is_none_or(|before| before.cause != cause) {
            tracing::error!("keeping the last good config: {cause}");
            let audit_writer = current.borrow().verifier.audit_writer.clone();
            audit_writer.note(Event::ConfigRejected { detail: cause.clone() }).await;
        }
        self.rejected = Some(Rejected { reading, cause, at: Instant::now() });
    }
}
