//! `follow` passes the deny list from the cluster to the revoker on this host. It is separate from
//! `serve`, so that a revocation takes effect even while `serve` is down, slow or flooded. It opens
//! no listening port.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nodeproof_decision::DenyList;
use nodeproof_kubernetes::api_servers::ApiServer;
use nodeproof_revoker::{List, Probe};
use nodeproof_server::deny_list::{DenyLists, Force};
use nodeproof_server::enforcement;
use nodeproof_server::enforcement::credential::Credential;
use nodeproof_server::enforcement::protection::closed_for;
use nodeproof_system::{Clock, Error, LastError};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::serve::{start_log, stop_signal};
use crate::commands::config;

/// Polling catches what the watch does not show, such as a command that could not reach the
/// cluster.
const POLL: Duration = Duration::from_secs(3);
const RELOAD_TIMEOUT: Duration = Duration::from_secs(3);
const RELOAD_POLL: Duration = Duration::from_millis(100);

struct Follower {
    deny_lists: DenyLists,
    api_server: ApiServer,
    /// The file that the revoker reads.
    file: PathBuf,
}

pub async fn run(path: &Path, api_server: SocketAddr, json: bool) -> Result<(), Error> {
    let config = config::alone(path)?;
    start_log(&config, json);
    let (stop, credential) = (stop_signal()?, Credential::of(&config));
    credential.create_file();
    let cluster = enforcement::connect(&config).await?;
    let cluster = cluster.ok_or_else(|| Error::file(path, "add a `kubernetes` section first"))?;
    let follower = Follower {
        deny_lists: DenyLists::new(&config, Some(&cluster), Clock::System),
        api_server: cluster.api_server(api_server)?,
        file: config.paths.state.join("revoked"),
    };
    let changed = Arc::new(Notify::new());
    let notifier = changed.clone();
    let _watch = cluster.watch_deny_list(move || notifier.notify_one());
    tracing::info!(file = %follower.file.display(), "following the deny list");
    let work = async {
        tokio::join!(follower.run(&changed), credential.keep(&cluster, Clock::System, |_| {}))
    };
    tokio::select! {
        _ = work => Ok(()),
        () = stop => Ok(()),
    }
}

impl Follower {
    async fn run(&self, changed: &Notify) {
        let mut last_error = LastError::default();
        loop {
            if let Some(problem) = last_error.if_new(self.step().await) {
                tracing::warn!("the last deny list stays in force: {problem}");
            }
            let _ = timeout(POLL, changed.notified()).await;
        }
    }

    async fn step(&self) -> Result<(), Error> {
        let updated = self.deny_lists.merge(Force::Nothing).await?;
        self.pass_on(&updated.list).await?;
        updated.unpublished.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Writes the list for the revoker. Connections are closed only after the API server has loaded
    /// the list, because a revoked node could otherwise just reconnect. If the API server does not
    /// confirm the list in time, connections are closed both now and after it does.
    async fn pass_on(&self, list: &DenyList) -> Result<(), Error> {
        let written = List::read(&self.file).unwrap_or_default();
        if list.serial == 0 || list.serial < written.serial {
            return Ok(());
        }
        let mut input = List {
            serial: list.serial,
            disconnect: written.disconnect,
            nodes: list.nodes.keys().map(ToString::to_string).collect(),
            certificates: list.certificates.keys().map(|hash| hash.hex()).collect(),
        };
        if input != written {
            self.write(&input)?;
        }
        if input.disconnect < closed_for(list) {
            let is_loaded = timeout(RELOAD_TIMEOUT, self.wait_for_reload(list)).await.is_ok();
            let disconnect = closed_for(list) - u64::from(!is_loaded);
            if std::mem::replace(&mut input.disconnect, disconnect) != disconnect {
                self.write(&input)?;
            }
        }
        Ok(())
    }

    async fn wait_for_reload(&self, list: &DenyList) {
        while self.api_server.has(Probe::List(list.serial)).await != Ok(true) {
            sleep(RELOAD_POLL).await;
        }
    }

    fn write(&self, input: &List) -> Result<(), Error> {
        nodeproof_system::files::write_whole(&self.file, input.to_string().as_bytes(), 0o644, true)
            .map_err(|cause| Error::file(&self.file, cause))
    }
}
