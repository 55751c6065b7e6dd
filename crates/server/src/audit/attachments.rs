//! This module stores the attachments that records refer to by hash. A kernel command line can
//! contain a secret, so only the verifier's user can read these files, and no record quotes them.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use nodeproof_audit::{Attachment, LogDir};
use nodeproof_protocol::Fingerprint;
use nodeproof_ratelimit::KeyedRateLimiter;
use nodeproof_system::Error;
use nodeproof_system::files::write_whole;

/// This quota applies to each owner and kind of attachment. A machine's event log normally changes
/// only with its software, but a malicious machine could send a new one at each renewal, and a full
/// disk stops every join.
const NEW_FILES_A_DAY: u32 = 8;

#[derive(Clone)]
pub struct Attachments {
    directory: PathBuf,
    quotas: Arc<KeyedRateLimiter<(Attachment, String)>>,
}

impl Attachments {
    pub fn beside(audit: &Path) -> Self {
        Self {
            directory: audit.into(),
            quotas: KeyedRateLimiter::new(
                Duration::from_hours(24) / NEW_FILES_A_DAY,
                NEW_FILES_A_DAY,
            )
            .into(),
        }
    }

    /// Stores the file durably and returns true, or returns false if `owner` has used up its quota.
    pub fn keep(
        &self,
        kind: Attachment,
        bytes: &[u8],
        owner: &str,
        now: Timestamp,
    ) -> io::Result<bool> {
        let path = self.directory.join(kind.path(Fingerprint::of(bytes)));
        // The modification time records the file's latest use, which `prune` relies on.
        if File::open(&path).and_then(|file| file.set_modified(now.into())).is_ok() {
            return Ok(true);
        }
        // Only the operator makes policies.
        if kind == Attachment::Policy {
            return write_whole(&path, bytes, 0o600, true).map(|()| true);
        }
        let quota = self.quotas.of((kind, owner.into()));
        if quota.try_acquire().is_err() {
            return Ok(false);
        }
        // A failed write is refunded. Otherwise failures would use up the quota, and the next join
        // would be admitted without its file being stored.
        write_whole(&path, bytes, 0o600, true).map(|()| true).inspect_err(|_| quota.refund())
    }
}

/// Removes the TPM attachments that were last used before both `cutoff` and the oldest record of
/// `chain`. Policies are kept, because there are few of them.
pub fn prune(home: &LogDir, chain: &str, cutoff: Timestamp) -> Result<(), Error> {
    /// The margin is needed because a file is stored before its record is written.
    const MARGIN: Duration = Duration::from_secs(3600);
    let segments = home.segments(chain)?;
    let Some(oldest) = segments.first().map(|first| home.first_time(first)).transpose()?.flatten()
    else {
        return Ok(());
    };
    for kind in [Attachment::EventLog, Attachment::Endorsement, Attachment::ImaList] {
        for entry in
            home.directory.join(kind.directory()).read_dir().into_iter().flatten().flatten()
        {
            // The directory may be a symlink to another one, so files that are not attachments are
            // left alone.
            if kind.hash_of(&entry.file_name().to_string_lossy()).is_none() {
                continue;
            }
            let used = entry.metadata().and_then(|file| file.modified());
            if used.is_ok_and(|used| used + MARGIN < SystemTime::from(oldest.min(cutoff))) {
                std::fs::remove_file(entry.path())
                    .map_err(|cause| Error::file(&entry.path(), cause))?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn one_instance_stores_only_its_share_of_a_day() {
        let directory = tempfile::tempdir().unwrap();
        let logs = Attachments::beside(directory.path());
        let keep = |log: u16, instance, day: i64| {
            logs.keep(
                Attachment::EventLog,
                &log.to_be_bytes(),
                instance,
                Timestamp::from_second(day * 86_400).unwrap(),
            )
            .unwrap()
        };
        assert_eq!((0..300).filter(|log| keep(*log, "a", 1)).count(), 8);
        assert_eq!(logs.directory.join("eventlogs").read_dir().unwrap().count(), 8);
        assert!(keep(0, "a", 1) && keep(300, "b", 1));
        tokio::time::advance(Duration::from_hours(24)).await;
        assert_eq!((301..400).filter(|log| keep(*log, "a", 2)).count(), 8);
    }

    #[test]
    fn a_write_that_fails_uses_up_no_share() {
        let directory = tempfile::tempdir().unwrap();
        let logs = Attachments::beside(directory.path());
        std::fs::write(logs.directory.join("eventlogs"), "in the way").unwrap();
        assert!(
            (0..20).all(|_| logs
                .keep(Attachment::EventLog, b"log", "a", Timestamp::UNIX_EPOCH)
                .is_err())
        );
        std::fs::remove_file(logs.directory.join("eventlogs")).unwrap();
        assert!(logs.keep(Attachment::EventLog, b"log", "a", Timestamp::UNIX_EPOCH).unwrap());
    }
}
