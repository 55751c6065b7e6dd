//! Makes changes to the host and the cluster, and remembers how to take each back.

use super::host::MANIFEST;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::objects::name_of;
use nodeproof_system::Error;
use nodeproof_system::files::write_whole;
use serde_json::Value;

use super::host::{UNITS, systemctl};
use crate::commands::{print_to_stderr, retried};

/// The verifiers keep a finalizer on the objects of these kinds.
pub const KINDS_IN_USE: [&str; 2] = ["NodeGroup", "Enforcement"];

pub struct Changes {
    cluster: Cluster,
    made: Vec<Change>,
    has_kept: bool,
}

enum Change {
    NewDirectory(PathBuf),
    /// It holds the earlier content and mode, if the file existed.
    File(PathBuf, Option<(Vec<u8>, u32)>),
    NewObject(Value),
    /// It holds the object as it was.
    Object(Value),
    EnabledUnit(&'static str),
    /// The units that were running must read the files that are put back.
    Restarted,
    Stopped,
}

impl Changes {
    pub fn new(cluster: &Cluster) -> Self {
        Self { cluster: cluster.clone(), made: Vec::new(), has_kept: false }
    }

    /// Keeps what was done so far, whatever fails later. A verifier that was stopped is still started again.
    pub fn keep(&mut self) {
        self.made.retain(|change| matches!(change, Change::Stopped));
        self.has_kept = true;
    }

    pub fn has_kept(&self) -> bool {
        self.has_kept
    }

    /// Leaves a directory that exists as it is.
    pub fn directory(
        &mut self,
        path: &Path,
        (user, group): (u32, u32),
        mode: u32,
    ) -> Result<(), Error> {
        if !path.exists() {
            fs::create_dir_all(path).map_err(|cause| Error::file(path, cause))?;
            self.made.push(Change::NewDirectory(path.into()));
            let set_up = chown(path, Some(user), Some(group))
                .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)));
            set_up.map_err(|cause| Error::file(path, cause))?;
        }
        Ok(())
    }

    /// The file gets its directory's owner.
    pub fn file(&mut self, path: &Path, text: &str, mode: u32) -> Result<(), Error> {
        let mut write = || {
            let before = if path.exists() {
                Some((fs::read(path)?, path.metadata()?.permissions().mode()))
            } else {
                None
            };
            if before.as_ref().is_none_or(|(bytes, _)| bytes != text.as_bytes()) {
                self.made.push(Change::File(path.into(), before));
                write_whole(path, text.as_bytes(), mode, true)?;
            }
            Ok(())
        };

        write().map_err(|cause: std::io::Error| Error::file(path, cause))
    }

    /// Another program is about to create this file.
    pub fn expect_file(&mut self, path: &Path) {
        self.made.extend((!path.exists()).then(|| Change::File(path.into(), None)));
    }

    /// Another command is about to create this object.
    pub fn expect_object(&mut self, object: Value) {
        self.made.push(Change::NewObject(object));
    }

    pub async fn object(&mut self, object: &Value) -> Result<(), Error> {
        let before = self.cluster.apply(object).await?;
        // Only the keys that were written are put back, and not, for example, the deny list's entries.
        let written = |before: Value| {
            let keys = object.as_object().into_iter().flatten();
            Value::from_iter(keys.map(|(key, value)| {
                (key, if key == "metadata" { value.clone() } else { before[key].clone() })
            }))
        };
        self.made.push(
            before.map(written).map_or_else(|| Change::NewObject(object.clone()), Change::Object),
        );
        Ok(())
    }

    /// Creates the object unless one of its name exists.
    pub async fn object_if_missing(&mut self, object: &Value) -> Result<(), Error> {
        if self.cluster.get(object).await?.is_none() {
            self.cluster.create(object).await?;
            self.made.push(Change::NewObject(object.clone()));
        }
        Ok(())
    }

    pub fn stop_verifier(&mut self) -> Result<(), Error> {
        self.made.insert(0, Change::Stopped);
        systemctl("stop", &UNITS[..1])
    }

    /// Enables and restarts the units.
    pub fn units(&mut self) -> Result<(), Error> {
        self.made.insert(0, Change::Restarted);
        for unit in UNITS.into_iter().filter(|unit| systemctl("is-enabled", &[unit]).is_err()) {
            self.made.push(Change::EnabledUnit(unit));
        }
        systemctl("daemon-reload", &[])
            .and_then(|()| systemctl("enable", &UNITS))
            .and_then(|()| systemctl("restart", &UNITS))
    }

    /// Takes every change back, the latest first. A change to the cluster waits for the API server. Returns whether all went well.
    pub async fn undo(self, time_limit: Duration) -> bool {
        let (mut is_clean, mut time_limit) = (true, time_limit);
        for change in self.made.iter().rev() {
            let waits = matches!(change, Change::NewObject(_) | Change::Object(_));
            if let Err(error) =
                retried(if waits { time_limit } else { Duration::ZERO }, async || {
                    self.take_back(change).await
                })
                .await
            {
                print_to_stderr(&format!("could not put back {}: {error}", change.subject()));
                // An API server that still has the new manifest needs all that came before it.
                if matches!(change, Change::File(path, _) if path == Path::new(MANIFEST)) {
                    return false;
                }
                (is_clean, time_limit) = (false, Duration::ZERO);
            }
        }
        is_clean
    }

    async fn take_back(&self, change: &Change) -> Result<(), Error> {
        let on_disk = |path: &Path, result: std::io::Result<()>| {
            result.map_err(|cause| Error::file(path, cause))
        };
        match change {
            Change::NewDirectory(path) => on_disk(path, fs::remove_dir_all(path)),
            Change::File(path, None) if !path.exists() => Ok(()),
            Change::File(path, None) => on_disk(path, fs::remove_file(path)),
            Change::File(path, Some((bytes, mode))) => {
                on_disk(path, write_whole(path, bytes, *mode, true))
            }
            Change::NewObject(object) => delete(&self.cluster, object).await,
            Change::Object(before) => Ok(self.cluster.merge(before).await?),
            Change::EnabledUnit(unit) => systemctl("disable --now", &[unit]),
            Change::Restarted => systemctl("try-restart", &UNITS),
            Change::Stopped => systemctl("start", &UNITS[..1]),
        }
    }
}

impl Change {
    fn subject(&self) -> String {
        match self {
            Self::NewDirectory(path) | Self::File(path, _) => path.display().to_string(),
            Self::NewObject(object) | Self::Object(object) => {
                format!("the {} {}", object["kind"].as_str().unwrap_or_default(), name_of(object))
            }
            Self::EnabledUnit(unit) => format!("the unit {unit}"),
            Self::Restarted | Self::Stopped => "the units".into(),
        }
    }
}

/// Deletes an object while no verifier runs, which would have removed its finalizer.
pub async fn delete(cluster: &Cluster, object: &Value) -> Result<(), Error> {
    if KINDS_IN_USE.iter().any(|kind| object["kind"] == *kind)
        && let Some(found) = cluster.get(object).await?
    {
        cluster.set_in_use(&found, false).await?;
    }
    Ok(cluster.delete(object).await.map(drop)?)
}
