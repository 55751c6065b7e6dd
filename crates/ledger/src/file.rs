//! Reads and writes a whole ledger as one file. A backup of either store has the embedded ledger's
//! format.

use std::fs;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use nodeproof_audit::Checkpoint;
use nodeproof_system::files::write_whole;
use rusqlite::Connection;

use crate::sqlite::{Sharing, Sqlite, side_file};
use crate::write::{self, Records};
use crate::{Error, Ledger, Revision, Swap, reserve};

const WAL: &str = "-wal";

/// Holds everything in a ledger except the locks, which follow from the records.
#[derive(Default)]
pub struct Snapshot {
    /// Only a backup names its cluster.
    pub cluster: Option<String>,
    pub records: Records,
    pub checkpoints: Vec<Checkpoint>,
    /// There is one error for each object that could not be read and is left out.
    pub unreadable: Vec<Error>,
}

impl Snapshot {
    pub async fn of(ledger: &dyn Ledger) -> Result<Self, Error> {
        // The checkpoints are read first, so that the records have every change up to them.
        let (checkpoints, mut unreadable) = match ledger.checkpoints().await {
            Err(damage @ Error::DamagedObject { .. }) => (Vec::new(), vec![damage]),
            read => (read?, Vec::new()),
        };
        let listing = ledger.listing().await?;
        unreadable.extend(listing.unreadable);
        Ok(Self {
            cluster: None,
            records: listing.records.into_iter().collect(),
            checkpoints,
            unreadable,
        })
    }

    /// Copies the file into `scratch` and reads the copy, because SQLite writes to any file that it
    /// opens.
    pub async fn read(path: &Path, scratch: &Path) -> Result<Self, nodeproof_system::Error> {
        let directory = tempfile::tempdir_in(scratch)
            .map_err(|cause| nodeproof_system::Error::file(scratch, cause))?;
        let copy = directory.path().join("ledger.db");
        let read = async {
            let copied =
                |from: &Path, to: &Path| fs::read(from).and_then(|bytes| fs::write(to, bytes));
            copied(path, &copy).map_err(|cause| cause.to_string())?;
            let wals = side_file(path, WAL).and_then(|wal| Ok((wal, side_file(&copy, WAL)?)));
            if let Some((from, to)) = wals.ok().filter(|(wal, _)| wal.exists()) {
                copied(&from, &to).map_err(|cause| cause.to_string())?;
            }
            let snapshot = async { Self::of(&Sqlite::open(&copy, Sharing::Always)?).await }.await;
            let cluster = Connection::open(&copy)
                .and_then(|db| db.query_row("SELECT cluster FROM backup", [], |row| row.get(0)))
                .ok();
            snapshot.map(|snapshot| Self { cluster, ..snapshot }).map_err(|error| match error {
                Error::DamagedFile(why) => {
                    format!("this is not a complete backup ({why}); give another, or none")
                }
                error => error.to_string(),
            })
        };
        read.await.map_err(|problem| nodeproof_system::Error::file(path, problem))
    }

    /// Writes a new file atomically.
    pub async fn write(&self, path: &Path) -> Result<(), nodeproof_system::Error> {
        let directory =
            std::path::absolute(path).ok().and_then(|path| Some(path.parent()?.to_owned()));
        let draft = tempfile::tempdir_in(directory.unwrap_or_default());
        let draft = draft.map_err(|cause| {
            nodeproof_system::Error::file(
                path,
                format!("cannot write in its directory: {}", cause.kind()),
            )
        })?;
        let file = draft.path().join("ledger.db");
        let ledger = Sqlite::create(&file)?;
        write::all(&ledger, &Records::new(), &self.records).await?;
        let keep = |one: &Checkpoint| Swap::Checkpoint {
            chain: one.head.chain.clone(),
            from: Revision::default(),
            to: Some(one.clone().into()),
        };
        ledger.swap(self.checkpoints.iter().map(keep).collect()).await?;
        // Closing merges the WAL into the file, unless the disk is full.
        drop(ledger);
        if let Some(cluster) = &self.cluster {
            let named = Connection::open(&file).and_then(|db| {
                db.execute("CREATE TABLE backup AS SELECT ?1 AS cluster", [cluster])
            });
            named.map_err(|cause| nodeproof_system::Error::file(path, cause))?;
        }
        if side_file(&file, WAL)?.exists() {
            return Err(nodeproof_system::Error::file(path, "there is no space for it"));
        }
        let written = fs::read(&file).and_then(|bytes| write_whole(path, &bytes, 0o600, false));
        written.map_err(|cause| nodeproof_system::Error::file(path, cause))
    }

    /// Replaces a lost embedded ledger with this snapshot. Returns where the old file was moved, if
    /// there was one.
    pub async fn replace(&self, ledger: &Path) -> Result<Option<PathBuf>, nodeproof_system::Error> {
        let ledger = &ledger.canonicalize().unwrap_or_else(|_| ledger.into());
        let kept =
            ledger.with_added_extension(format!("damaged-{}", Timestamp::now().as_millisecond()));
        let beside = |path: &Path, suffix| PathBuf::from(format!("{}{suffix}", path.display()));
        for suffix in [WAL, "-shm", ""] {
            let from = beside(ledger, suffix);
            if from.exists() {
                fs::rename(&from, beside(&kept, suffix))
                    .map_err(|cause| nodeproof_system::Error::file(&from, cause))?;
            }
        }
        self.write(ledger).await?;
        reserve::fill(ledger);
        Ok(kept.exists().then_some(kept))
    }
}

/// Returns whether an embedded ledger is missing or damaged as a whole, as opposed to merely
/// inaccessible.
pub fn is_lost(ledger: &Path) -> bool {
    matches!(ledger.try_exists(), Ok(false))
        || matches!(Sqlite::open(ledger, Sharing::Always), Err(Error::DamagedFile(_)))
}
