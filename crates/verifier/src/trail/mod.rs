//! The audit log, from the verifier's side: what is written to it, and where it goes from there.
//!
//! Only `journal` is on a join's path. Everything else reads the files back in its own time, so none
//! of it can hold up a join, and each catches up after an outage.

mod admin;
pub mod archive;
mod attachments;
mod clock;
mod evidence;
mod heads;
mod journal;
mod junk;

pub mod sinks;
mod upkeep;

use std::sync::Arc;

use nodeproof_audit::{Chain, Home, Log, Role, Signer, Stamp};
use nodeproof_protocol::Fingerprint;

pub use self::admin::Admin;
pub use self::evidence::Shown;
pub use self::journal::Journal;
pub use self::junk::PERIOD as SUMMARY_PERIOD;

pub use self::upkeep::Upkeep;
use crate::config::Config;
use crate::{Error, VERSION};

/// A way to get at one chain.
#[derive(Clone)]
enum Writer {
    Live(Log),
    /// It is opened for each use, since commands share it.
    Admin(Home),
}

/// Makes the key, if there is none.
pub fn home(config: &Config, policy: Option<Fingerprint>) -> Result<Home, Error> {
    let host_name = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into();
    let replica = config.audit.replica.as_ref().map_or_else(host_name, ToString::to_string);
    Ok(Home {
        folder: config.paths.audit.clone(),
        signer: Arc::new(Signer::open(&config.paths.audit_key)?),
        stamp: Stamp { replica, version: VERSION, policy },
        segment_bytes: config.audit.segment_bytes,
    })
}

impl Writer {
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Chain) -> Result<T, nodeproof_audit::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let writer = self.clone();
        blocking(move || Ok(writer.blocking_with(work)?)).await
    }

    fn blocking_with<T>(
        &self,
        work: impl FnOnce(&mut Chain) -> Result<T, nodeproof_audit::Error>,
    ) -> Result<T, nodeproof_audit::Error> {
        match self {
            Self::Live(log) => log.with_chain(work),
            Self::Admin(home) => work(&mut Chain::open(home, Role::Admin)?),
        }
    }
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| Error::Temporary(cause.to_string()))?
}
