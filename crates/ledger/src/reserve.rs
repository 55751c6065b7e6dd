//! Reserves disk space, so that a revocation can be written even while another process keeps the
//! disk full.
//!
//! Space that was freed on demand would go to that other process, so the reserve is never freed.
//! Instead it is a hard link to SQLite's write-ahead log (WAL), and keeps its blocks when SQLite
//! deletes the WAL.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use nodeproof_system::files::{no_links, preallocate};

/// Each revocation takes about 30 KiB, until SQLite starts the WAL again.
const BYTES: i64 = 1 << 20;
/// SQLite treats a WAL with an invalid header as empty.
const WAL_HEADER: [u8; 32] = [0; 32];

/// Allocates as much of the reserve as the disk allows. Errors are ignored, because nothing else
/// needs a full reserve.
pub fn fill(ledger: &Path) {
    // Symbolic links are not followed, because root may run this in a directory that the verifier's
    // user can write to.
    let file = no_links().write(true).create(true).mode(0o600).open(path(ledger));
    let _ = file.and_then(|file| preallocate(&file, BYTES));
}

/// Links the reserve as the WAL, unless a WAL exists already. Without the link, SQLite creates its
/// own.
pub(super) fn link_as_wal(ledger: &Path, wal: &Path) -> io::Result<()> {
    let (reserve, file): (_, File) = (path(ledger), no_links().write(true).open(path(ledger))?);
    file.lock()?;
    if wal.try_exists()? {
        return Ok(());
    }
    if file.metadata()?.nlink() > 1 {
        // The reserve is still linked to a WAL that was moved away, whose changes may still be
        // wanted.
        return fs::remove_file(reserve);
    }
    // The header is cleared because the reserve holds the changes of an earlier WAL, perhaps for a
    // ledger that has been replaced since.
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
        let directory = tempfile::tempdir().unwrap();
        let [ledger, wal, victim] =
            ["ledger.db", "wal", "victim"].map(|name| directory.path().join(name));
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
