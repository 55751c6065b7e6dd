//! The checks of the ledger, and of the disks that it and the audit log are on.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use nodeproof_config::Config;
use nodeproof_decision::Record;
use nodeproof_ledger::{Ledger, Listing};
use nodeproof_protocol::{Claim, random};
use nodeproof_server::restore::OwnLog;
use nodeproof_system::{Clock, Error};

use super::Checks;

/// A first join writes less than this.
const TRIAL_BYTES: usize = 64 * 1024;

impl Checks {
    /// Returns the records that can be read.
    pub(super) async fn ledger(
        &mut self,
        config: &Config,
        opened: Result<Arc<dyn Ledger>, Error>,
    ) -> Vec<(Claim, Record)> {
        let read = async {
            let ledger = opened?;
            Ok::<_, Error>((ledger.listing().await?, ledger))
        };
        let (Listing { records, unreadable }, ledger) = match read.await {
            Ok(read) => read,
            Err(error) => {
                self.add("ledger", Err(error));
                return Vec::new();
            }
        };
        if unreadable.is_empty() {
            self.add("ledger", Ok(format!("records: {}", records.len())));
        }
        unreadable.iter().for_each(|damage| self.fail("ledger", damage.to_string()));
        let history = OwnLog::of(config, Clock::System).changes_after_checkpoints(&*ledger).await;
        match async { history?.pending_in(&*ledger).await }.await {
            Ok(0) => {}
            Ok(count) => {
                let fix = "`serve` brings them up to date, as does `nodeproof ledger restore`";
                self.warn(
                    "ledger",
                    &format!("{count} records are older than the audit log. {fix}"),
                );
            }
            Err(error) => self.add("ledger", Err(error)),
        }
        if let Some(directory) =
            config.paths.ledger.parent().filter(|_| !config.has_ledger_in_cluster())
        {
            let directory = &Path::new(".").join(directory);
            if let Err(error) = writable(
                directory,
                &config.paths.ledger,
                "let the verifier's user write its directory",
            ) {
                self.add("ledger", Err(error));
            }
        }
        records
    }
}

/// Tests that a new file in `directory` can be written and synced to disk. The error names `wanted`.
pub(super) fn writable(directory: &Path, wanted: &Path, fix: &str) -> Result<(), Error> {
    use std::io::ErrorKind::{QuotaExceeded, StorageFull};
    let trial = tempfile::tempfile_in(directory).and_then(|mut file| {
        file.write_all(&random::<TRIAL_BYTES>()).and_then(|()| file.sync_data())
    });
    trial.map_err(|cause| match cause.kind() {
        StorageFull | QuotaExceeded => Error::Failed(format!(
            "{}: its disk is full, so no join can pass; free some space",
            wanted.display()
        )),
        kind => Error::file(wanted, format!("{kind}; {fix}")),
    })
}
