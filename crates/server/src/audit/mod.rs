//! This module writes the verifier's audit log and copies it to the archive and the sinks.
//!
//! A join waits only for the audit writer, [`AuditWriter`]. Everything else reads the files back in the
//! background, so it cannot delay a join and catches up after an outage.

mod admin;
pub(crate) mod attachments;
pub mod copy;
mod evidence;
pub(crate) mod heads;
mod sampling;
mod writer;

use std::sync::Arc;

use nodeproof_audit::{Chain, Log, LogDir, Role, Signer, WriterInfo};
use nodeproof_protocol::Fingerprint;

pub use self::admin::Admin;
pub use self::sampling::PERIOD as SUMMARY_PERIOD;
pub use self::writer::AuditWriter;

use crate::VERSION;
use nodeproof_config::Config;
use nodeproof_system::Error;

/// A handle for writing to one chain.
#[derive(Clone)]
pub(crate) enum Writer {
    Live(Log),
    /// The admin chain is opened and locked for each use, because commands share it.
    Admin(LogDir),
}

/// Returns the settings for writing this replica's chains, and creates the audit key if it is
/// missing.
pub fn home(config: &Config, policy: Option<Fingerprint>) -> Result<LogDir, Error> {
    let host_name = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into();
    let replica = config.audit.replica.as_ref().map_or_else(host_name, ToString::to_string);
    Ok(LogDir {
        directory: config.paths.audit.clone(),
        signer: Arc::new(Signer::open(&config.paths.audit_key)?),
        stamp: WriterInfo { replica, version: VERSION, policy },
        segment_bytes: config.audit.segment_bytes,
    })
}

impl Writer {
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Chain) -> Result<T, nodeproof_audit::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let writer = self.clone();
        blocking(move || Ok(writer.blocking_with(work)?)).await
    }

    pub fn blocking_with<T>(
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
