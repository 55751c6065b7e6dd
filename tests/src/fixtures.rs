//! These helpers read the files in `tests/fixtures/v1`.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::{Run, Site};

pub fn path(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/v1").join(file)
}

pub fn json(file: &str) -> Value {
    serde_json::from_slice(&std::fs::read(path(file)).unwrap()).unwrap()
}

/// Copies fixtures and makes them private, because some are keys and Git does not keep permissions.
pub fn copy(directory: &str, to: &Path) {
    Command::new("cp").arg("-r").arg(path(directory).join(".")).arg(to).run().assert_success();
    Command::new("chmod").words("-R go=").arg(to).run().assert_success();
}

/// Asserts that `new` has every value of `old`. A later release may add fields.
#[track_caller]
pub fn assert_kept(old: &Value, new: &Value) {
    match (old, new) {
        (Value::Object(old), _) => old.iter().for_each(|(key, old)| assert_kept(old, &new[key])),
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| assert_kept(old, new));
        }
        _ => assert_eq!(old, new),
    }
}

/// `nodes.json` leaves out each `state`, which changes as certificates expire.
#[track_caller]
pub fn assert_ledger(site: &Site) {
    assert_kept(&json("nodes.json"), &site.ledger());
}
