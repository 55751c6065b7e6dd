//! Small JSON files in the state directory. They only supplement the ledger, so failing to read or
//! write one is logged and is not fatal. Their serialized forms are stored: add optional fields
//! only.

use std::io::ErrorKind;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(tag = "version", content = "state")]
enum Versioned<T> {
    #[serde(rename = "1")]
    One(T),
}

pub fn read<T: DeserializeOwned + Default>(path: &Path) -> T {
    match std::fs::read(path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)) {
        Ok(Versioned::One(value)) => value,
        Err(cause) => {
            if cause.kind() != ErrorKind::NotFound {
                tracing::warn!("going on without {}: {cause}", path.display());
            }
            T::default()
        }
    }
}

pub fn write(path: &Path, value: &impl Serialize) {
    let bytes = serde_json::to_vec(&Versioned::One(value)).map_err(Into::into);
    if let Err(cause) = bytes.and_then(|all| crate::files::write_whole(path, &all, 0o640, true)) {
        tracing::warn!("cannot write {}: {cause}", path.display());
    }
}
