//! TPM event logs, each stored once under its hash, beside the audit log. A kernel command line can
//! hold a secret, so they are for the verifier's user alone, and no record quotes them.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use nodeproof_protocol::Fingerprint;

#[derive(Clone)]
pub struct EventLogs(PathBuf);

impl EventLogs {
    pub fn beside(audit: &Path) -> Self {
        Self(audit.join("eventlogs"))
    }

    /// Durable when it returns.
    pub fn keep(&self, log: &[u8]) -> io::Result<Fingerprint> {
        let hash = Fingerprint::of(log);
        if !self.path(hash).exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            let mut draft = tempfile::NamedTempFile::new_in(&self.0)?;
            draft.write_all(log)?;
            draft.as_file().sync_all()?;
            draft.persist(self.path(hash))?;
            File::open(&self.0)?.sync_all()?;
        }
        Ok(hash)
    }

    pub fn read(&self, hash: Fingerprint) -> Result<Vec<u8>, crate::Error> {
        let path = self.path(hash);
        let log = std::fs::read(&path).map_err(|cause| crate::Error::file(&path, cause))?;
        (Fingerprint::of(&log) == hash)
            .then_some(log)
            .ok_or_else(|| crate::Error::file(&path, "this is not the log that was stored"))
    }

    fn path(&self, hash: Fingerprint) -> PathBuf {
        self.0.join(format!("{}.bin", hash.hex()))
    }
}
