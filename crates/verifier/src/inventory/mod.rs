//! The inventory as a provider. Like a cloud's, its answer is never older than the question: each
//! look-up first sees whether the file has changed.

mod ansible;
mod csv;
pub mod format;
mod machines;
mod native;
#[cfg(test)]
mod tests;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use nodeproof_audit::Event;
use nodeproof_clouds::{Caller, Provider};
use nodeproof_decision::{Attestation, Claimed, Presence, Refusal, Voucher};
use nodeproof_protocol::{Claim, Evidence, NodeName};
use tokio::sync::Mutex;

use self::machines::Machines;
pub use self::machines::Rules;
use crate::Error;
use crate::trail::Journal;

pub const SCOPE: &str = "inventory";
/// What a node can be named by: the inventory's name, or its host name without or with the domain.
pub const NAMES: [&str; 3] = ["name", "short_hostname", "fqdn"];
/// The fact that has the config's group.
pub const GROUP: &str = "group";

/// A file is read only if it stays unchanged for this long: half of an address is an address too.
const SETTLE: Duration = Duration::from_millis(100);

pub struct Inventory {
    path: PathBuf,
    rules: Arc<Rules>,
    journal: Arc<Journal>,
    loaded: Mutex<Loaded>,
}

struct Loaded {
    /// Of the file that was last read, good or not.
    stamp: Option<Stamp>,
    /// From the last good file.
    machines: Machines,
}

/// Device, inode, length and time of change. It follows links, so a ConfigMap's swap shows.
type Stamp = (u64, u64, u64, i64, i64);

pub fn read(path: &Path, rules: &Rules) -> Result<Machines, Error> {
    let bytes = std::fs::read(path).map_err(|cause| Error::file(path, cause))?;
    format::parse(path, &bytes, rules)
}

impl Inventory {
    pub fn open(path: &Path, rules: &Rules, journal: Arc<Journal>) -> Result<Self, Error> {
        let loaded = Loaded { stamp: stamp(path), machines: read(path, rules)? };
        journal.metrics.inventory_loaded(loaded.machines.len());
        Ok(Self { path: path.into(), rules: rules.clone().into(), journal, loaded: loaded.into() })
    }

    /// Takes in a changed file. A broken one is reported once, and changes nothing.
    pub async fn refresh(&self) {
        let mut loaded = self.loaded.lock().await;
        let seen = stamp(&self.path);
        if seen == loaded.stamp {
            return;
        }
        tokio::time::sleep(SETTLE).await;
        let (path, rules) = (self.path.clone(), self.rules.clone());
        let Ok(result) = tokio::task::spawn_blocking(move || read(&path, &rules)).await else {
            return;
        };
        if stamp(&self.path) != seen {
            return;
        }
        loaded.stamp = seen;
        let event = match result {
            Ok(machines) => {
                let (nodes, changes) = (machines.len(), machines.changes_since(&loaded.machines));
                loaded.machines = machines;
                tracing::info!(nodes, "reloaded the inventory");
                self.journal.metrics.inventory_loaded(nodes);
                Event::InventoryLoaded { nodes, changes }
            }
            Err(error) => {
                tracing::error!("keeping the last good inventory: {error}");
                self.journal.metrics.inventory_rejected();
                Event::InventoryRejected { detail: error.to_string() }
            }
        };
        self.journal.note(event).await;
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    let file = path.metadata().ok()?;
    Some((file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

#[async_trait]
impl Provider for Inventory {
    async fn listed_name(&self, claim: &Claim) -> Option<NodeName> {
        let Claim::Inventory { name } = claim else { return None };
        self.refresh().await;
        self.loaded.lock().await.machines.find(name)
    }

    async fn attest(
        &self,
        claimed: &Claimed,
        evidence: &Evidence,
        _: Timestamp,
        _: Caller,
    ) -> Result<Attestation, Refusal> {
        match evidence {
            Evidence::Inventory => {
                Ok(Attestation { instance: claimed.claim().clone(), voucher: Voucher::Nobody })
            }
            Evidence::Aws(_) | Evidence::Cloud(_) => {
                Err(nodeproof_clouds::stock::of_another_provider())
            }
        }
    }

    async fn look_up(&self, claim: &Claim) -> Result<Presence, Refusal> {
        self.refresh().await;
        let found = self.loaded.lock().await.machines.describe(claim);
        Ok(found.map_or(Presence::NotListed, |machine| Presence::Found(machine.into())))
    }

    async fn check(&self) -> Result<String, String> {
        Ok(format!("{} machines", self.loaded.lock().await.machines.len()))
    }
}
