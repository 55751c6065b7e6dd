//! Room beside the ledger that a revocation can have when the disk is full.

use std::io::Write;
use std::path::{Path, PathBuf};

/// Many times what a transaction, SQLite's side files and an audit record take.
const BYTES: usize = 1 << 20;

/// As far as there is room: a reserve that is short stops nothing else.
pub fn fill(ledger: &Path) {
    if !path(ledger).metadata().is_ok_and(|file| file.len() >= BYTES as u64) {
        // Random, for a file system that compresses.
        let noise = (0..BYTES / 4096).flat_map(|_| nodeproof_protocol::random::<4096>());
        // Root may run this, in a folder that the verifier's user can write to.
        let file = nodeproof_audit::no_links().write(true).create(true).open(path(ledger));
        let _ = file.and_then(|mut file| file.write_all(&Vec::from_iter(noise)));
    }
}

/// Gives the room to `work`, and takes back what that leaves.
pub async fn lend<T>(ledger: &Path, work: impl Future<Output = T>) -> T {
    let lent = std::fs::remove_file(path(ledger)).is_ok();
    let result = work.await;
    if lent {
        fill(ledger);
    }
    result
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
        let [ledger, victim] = ["ledger.db", "victim"].map(|name| folder.path().join(name));
        std::os::unix::fs::symlink(&victim, path(&ledger)).unwrap();
        fill(&ledger);
        assert!(!victim.exists());

        std::fs::remove_file(path(&ledger)).unwrap();
        fill(&ledger);
        assert_eq!(path(&ledger).metadata().unwrap().len(), BYTES as u64);
    }
}
