//! Disk space that lets a revocation be written however full another process keeps the disk.
//!
//! Space that is freed for the purpose would go to that process. So the reserve is never freed: it
//! is a second name of SQLite's write-ahead log (WAL), and keeps its blocks when SQLite removes that.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use nodeproof_audit::{no_links, preallocate};

/// Each revocation takes about 30 KiB, until SQLite starts the WAL again.
const BYTES: i64 = 1 << 20;
/// SQLite takes a WAL whose header is not valid for an empty one.
const WAL_HEADER: [u8; 32] = [0; 32];

/// Does as much as the disk allows: a reserve that is short stops nothing else.
pub fn fill(ledger: &Path) {
    // Root may run this, in a folder that the verifier's user can write to.
    let file = no_links().write(true).create(true).mode(0o600).open(path(ledger));
    let _ = file.and_then(|file| preallocate(&file, BYTES));
}

/// Makes the reserve the WAL, unless there is one already. Without it, SQLite makes its own.
pub(super) fn link_as_wal(ledger: &Path, wal: &Path) -> io::Result<()> {
    let (reserve, file): (_, File) = (path(ledger), no_links().write(true).open(path(ledger))?);
    file.lock()?;
    if wal.try_exists()? {
        return Ok(());
    }
    if file.metadata()?.nlink() > 1 {
        // Its other name is a WAL that was moved away, with changes that may still be wanted.
        return fs::remove_file(reserve);
    }
    // It holds the changes of an earlier WAL, perhaps to a ledger that has been replaced since.
    file.write_all_at(&WAL_HEADER, 0)?;
    file.sync_data()?;
    let like = ledger.metadata()?;
    fchown(&file, Some(like.uid()), Some(like.gid()))?;
    file.set_permissions(like.permissions())?;
    fs::hard_link(reserve, wal)
}

fn path(ledger: &Path) -> PathBuf {
    ledger.with_added_extension("reserve")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_never_written_through_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let [ledger, wal, victim] =
            ["ledger.db", "wal", "victim"].map(|name| folder.path().join(name));
        fs::write(&ledger, "").unwrap();
        std::os::unix::fs::symlink(&victim, path(&ledger)).unwrap();
        fill(&ledger);
        assert!(!victim.exists());

        fs::write(&victim, "kept").unwrap();
        assert!(link_as_wal(&ledger, &wal).is_err());
        fs::remove_file(path(&ledger)).unwrap();
        fs::hard_link(&victim, path(&ledger)).unwrap();
        link_as_wal(&ledger, &wal).unwrap();
        assert_eq!((fs::read_to_string(&victim).unwrap().as_str(), wal.exists()), ("kept", false));

        fill(&ledger);
        assert!(path(&ledger).metadata().unwrap().blocks() * 512 >= BYTES as u64);
    }
}
