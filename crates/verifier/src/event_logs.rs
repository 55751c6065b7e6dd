//! TPM event logs, each stored once under its hash, beside the audit log. A kernel command line can
//! hold a secret, so they are for the verifier's user alone, and no record quotes them.

use std::collections::HashMap;
use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;
use nodeproof_protocol::Fingerprint;

/// A machine's log changes when its software does. A bad one could send another at each renewal,
/// and a full disk stops every join.
const NEW_LOGS_A_DAY: u8 = 8;

#[derive(Clone)]
pub struct EventLogs {
    folder: PathBuf,
    stored: Arc<Mutex<Stored>>,
}

/// How many logs of each instance were stored on one day.
#[derive(Default)]
struct Stored {
    day: i64,
    counts: HashMap<String, u8>,
}

impl EventLogs {
    pub fn beside(audit: &Path) -> Self {
        Self { folder: audit.join("eventlogs"), stored: Arc::default() }
    }

    /// Whether the log is stored, durably. It is not if the instance is past its share.
    pub fn keep(&self, log: &[u8], instance: &str, now: Timestamp) -> io::Result<bool> {
        let path = self.path(Fingerprint::of(log));
        if path.exists() {
            return Ok(true);
        }
        if !self.stored().charge(instance, now) {
            return Ok(false);
        }
        // Or failed writes would use up the share, and the next join pass with no log.
        self.write(log, path).map(|()| true).inspect_err(|_| self.stored().refund(instance))
    }

    pub fn read(&self, hash: Fingerprint) -> Result<Vec<u8>, crate::Error> {
        let path = self.path(hash);
        let log = std::fs::read(&path).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => crate::Error::file(&path, format!("this log was removed, or its machine was past its {NEW_LOGS_A_DAY} new logs a day")),
            _ => crate::Error::file(&path, cause),
        })?;
        (Fingerprint::of(&log) == hash)
            .then_some(log)
            .ok_or_else(|| crate::Error::file(&path, "this is not the log that was stored"))
    }

    fn write(&self, log: &[u8], path: PathBuf) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
        draft.write_all(log)?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        File::open(&self.folder)?.sync_all()
    }

    fn stored(&self) -> MutexGuard<'_, Stored> {
        self.stored.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn path(&self, hash: Fingerprint) -> PathBuf {
        self.folder.join(format!("{}.bin", hash.hex()))
    }
}

impl Stored {
    fn charge(&mut self, instance: &str, now: Timestamp) -> bool {
        let day = now.as_second() / 86_400;
        if day != self.day {
            *self = Self { day, ..Self::default() };
        }
        let count = self.counts.entry(instance.into()).or_default();
        let has_room = *count < NEW_LOGS_A_DAY;
        *count += u8::from(has_room);
        has_room
    }

    fn refund(&mut self, instance: &str) {
        if let Some(count) = self.counts.get_mut(instance) {
            *count = count.saturating_sub(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_instance_stores_only_its_share_of_a_day() {
        let folder = tempfile::tempdir().unwrap();
        let logs = EventLogs::beside(folder.path());
        let keep = |log: u16, instance, day: i64| {
            logs.keep(&log.to_be_bytes(), instance, Timestamp::from_second(day * 86_400).unwrap())
                .unwrap()
        };
        assert_eq!((0..300).filter(|log| keep(*log, "a", 1)).count(), 8);
        assert_eq!(logs.folder.read_dir().unwrap().count(), 8);
        assert!(keep(0, "a", 1) && keep(300, "b", 1) && keep(301, "a", 2));
    }

    #[test]
    fn a_write_that_fails_uses_up_no_share() {
        let folder = tempfile::tempdir().unwrap();
        let logs = EventLogs::beside(folder.path());
        std::fs::write(&logs.folder, "in the way").unwrap();
        assert!((0..20).all(|_| logs.keep(b"log", "a", Timestamp::UNIX_EPOCH).is_err()));
        std::fs::remove_file(&logs.folder).unwrap();
        assert!(logs.keep(b"log", "a", Timestamp::UNIX_EPOCH).unwrap());
    }
}
