//! All processes of one test run share the files that are slow to create.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::binary;

/// Returns a directory that `make` has filled. nextest runs each test in a process of its own, so a
/// static would not do.
pub fn once_per_run(name: &str, make: impl FnOnce(&Path)) -> PathBuf {
    let run = std::env::var("NEXTEST_RUN_ID").unwrap_or_else(|_| std::process::id().to_string());
    let directory = binary("nodeproof").with_file_name(format!("lab-{name}"));
    let marker = directory.with_added_extension("run");
    let lock = File::create(directory.with_added_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !fs::read_to_string(&marker).is_ok_and(|made_by| made_by == run) {
        let _absent = fs::remove_dir_all(&directory);
        fs::create_dir(&directory).unwrap();
        make(&directory);
        fs::write(marker, run).unwrap();
    }
    directory
}
