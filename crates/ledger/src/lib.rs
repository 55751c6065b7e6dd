//! The ledger records which key each instance joined with, and which instance owns each name. It
//! also keeps the head of each audit chain.
//!
//! The trait asks only for compare-and-swap on one object at a time, so that a store with no
//! transactions can implement it. [`plan`] orders the swaps so that every prefix is safe.

pub mod cluster;
pub mod file;
pub mod plan;
pub mod reserve;
mod sqlite;
#[cfg(test)]
mod tests;
pub mod write;

use std::collections::HashMap;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use nodeproof_audit::Checkpoint;
use nodeproof_config::{Config, Paths};
use nodeproof_decision::{Lock, Owner, Record, Refusal};
use nodeproof_kubernetes::Cluster;
use nodeproof_protocol::{Claim, Fingerprint, NodeName};
use tokio::sync::Notify;

use self::cluster::InCluster;
use self::sqlite::{Sharing, Sqlite};

#[async_trait]
pub trait Ledger: Send + Sync {
    /// Returns an empty record for an instance that the ledger has never seen.
    async fn record(&self, instance: &Claim) -> Result<Stored<Record>, Error>;

    async fn owner(&self, name: &NodeName) -> Result<Stored<Option<Claim>>, Error>;

    /// Returns the instance that owns an endorsement key.
    async fn tpm_owner(&self, key: Fingerprint) -> Result<Stored<Option<Claim>>, Error>;

    async fn listing(&self) -> Result<Listing, Error>;
    /// Answers from a live watch, if there is one. The answer may be stale, so no change may rest
    /// on it alone.
    async fn recent_listing(&self) -> Result<Listing, Error> {
        self.listing().await
    }
    /// Returns the records that can be read.
    async fn records(&self) -> Result<Vec<(Claim, Record)>, Error> {
        Ok(self.listing().await?.records)
    }
    /// Returns the owner of each name and each TPM, skipping locks that cannot be read.
    async fn locks(&self) -> Result<HashMap<Lock, Claim>, Error>;
    /// Returns a number that changes whenever the store may have been restored while this process
    /// runs.
    async fn epoch(&self) -> Result<u64, Error>;

    /// Returns when a ledger that replicas share was created. Earlier audit records do not apply to it.
    async fn created_at(&self) -> Result<Option<Timestamp>, Error> {
        Ok(None)
    }
    /// Of one audit chain.
    async fn checkpoint(&self, chain: &str) -> Result<Stored<Option<Checkpoint>>, Error>;

    async fn checkpoints(&self) -> Result<Vec<Checkpoint>, Error>;

    /// Makes the swaps durable, in order. After an error, any prefix of them may have been made.
    async fn swap(&self, swaps: Vec<Swap>) -> Result<(), Error>;

    /// Returns the owner against whose record a name's requests are checked, or `None` if the name
    /// is not managed.
    async fn managed_owner(&self, name: &NodeName) -> Result<Option<Owner>, Error> {
        let Some(instance) = self.owner(name).await?.value else { return Ok(None) };
        let owner = Owner { record: self.record(&instance).await?.value, instance };
        // A store with transactions never has a lock without its record.
        Ok(owner.manages_name(false).then_some(owner))
    }

    /// Starts to keep a copy for `cached`, if this store is read over the network.
    fn watch(&self, _changed: Arc<Notify>) {}

    /// Answers from a live watch, if there is one. Only a swap from its revision shows that the answer was current.
    fn watched_record(&self, _instance: &Claim) -> Option<Stored<Record>> {
        None
    }

    fn watched_owner(&self, _name: &NodeName) -> Option<Stored<Option<Claim>>> {
        None
    }

    fn cached(&self, _name: &NodeName) -> Option<Cached> {
        None
    }
}

#[derive(Default)]
pub struct Listing {
    pub records: Vec<(Claim, Record)>,
    /// There is one error for each record that cannot be read. Only that record's machine is
    /// affected.
    pub unreadable: Vec<Error>,
}

impl FromIterator<Result<(Claim, Record), Error>> for Listing {
    fn from_iter<I: IntoIterator<Item = Result<(Claim, Record), Error>>>(all: I) -> Self {
        let mut listing = Self::default();
        for one in all {
            match one {
                Ok(record) => listing.records.push(record),
                Err(error) => listing.unreadable.push(error),
            }
        }
        listing.records.sort_by(|(a, _), (b, _)| a.cmp(b));
        listing
    }
}

/// Holds the owner of a name, as a watch last saw it.
pub struct Cached {
    pub owner: Option<Arc<Owner>>,
    /// This is false while the watch is down, in which case `owner` may be stale.
    pub is_live: bool,
}

/// Holds the owner of a name or a TPM with its record, and the revisions at which the lock and the
/// record were read.
#[derive(Default)]
pub struct LockState {
    pub owner: Option<Stored<Owner>>,
    revision: Revision,
}

/// A machine's record, and the state of the name that it joins under.
pub type JoinState = (Stored<Record>, LockState);

impl dyn Ledger + '_ {
    /// Returns the record that a live watch shows if `will_do` accepts it, and otherwise reads it. The caller
    /// must check the record again before it changes anything.
    pub async fn recent_record(
        &self,
        instance: &Claim,
        will_do: impl Fn(&Record) -> bool,
    ) -> Result<Record, Error> {
        match self.watched_record(instance).filter(|watched| will_do(&watched.value)) {
            Some(watched) => Ok(watched.value),
            None => Ok(self.record(instance).await?.value),
        }
    }

    pub async fn lock_state(&self, name: &NodeName) -> Result<LockState, Error> {
        self.with_record(self.owner(name).await?).await
    }

    /// Returns what a live watch shows of a join that concerns no other machine: the instance is new and the
    /// name is free, or the instance has that name. The swaps of [`plan::join`] fail unless this is current.
    pub fn watched_join(&self, instance: &Claim, name: &NodeName) -> Option<JoinState> {
        let (record, Stored { value: owner, revision }) =
            (self.watched_record(instance)?, self.watched_owner(name)?);
        let owner = match owner {
            None if record == Stored::default() => None,
            Some(instance_of_name)
                if instance_of_name == *instance
                    && Lock::Name(name.clone()).is_in(&record.value) =>
            {
                let value = Owner { instance: instance_of_name, record: record.value.clone() };
                Some(Stored { value, revision: record.revision.clone() })
            }
            _ => return None,
        };
        Some((record, LockState { owner, revision }))
    }

    pub async fn lock_owner_at_revision(&self, lock: &Lock) -> Result<LockState, Error> {
        self.with_record(self.owner_of(lock).await?).await
    }

    async fn owner_of(&self, lock: &Lock) -> Result<Stored<Option<Claim>>, Error> {
        match lock {
            Lock::Name(name) => self.owner(name).await,
            Lock::Tpm(key) => self.tpm_owner(*key).await,
        }
    }

    async fn with_record(
        &self,
        Stored { value, revision }: Stored<Option<Claim>>,
    ) -> Result<LockState, Error> {
        let Some(instance) = value else { return Ok(LockState { owner: None, revision }) };
        let stored = self.record(&instance).await?;
        let owner =
            Stored { value: Owner { instance, record: stored.value }, revision: stored.revision };
        Ok(LockState { owner: Some(owner), revision })
    }
}

impl LockState {
    pub fn owner(&self) -> Option<&Owner> {
        self.owner.as_ref().map(|stored| &stored.value)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Stored<T> {
    pub value: T,
    pub revision: Revision,
}

/// A revision never repeats for one object. The default value stands for an object that does not
/// exist.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Revision(Option<String>);

/// Describes a compare-and-swap of one object. If `to` is `None`, the object is deleted.
#[derive(Debug, Clone)]
pub enum Swap {
    Record { instance: Claim, from: Revision, to: Option<Box<Record>> },
    Name { name: NodeName, from: Revision, to: Option<Claim> },
    Tpm { key: Fingerprint, from: Revision, to: Option<Claim> },
    Checkpoint { chain: String, from: Revision, to: Option<Box<Checkpoint>> },
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the ledger changed meanwhile")]
    Conflict,
    #[error("ledger: {0}")]
    Failed(String),
    /// One object cannot be read. A swap from `revision` replaces it.
    #[error("ledger: the {object} is damaged; run `nodeproof ledger restore`")]
    DamagedObject { object: String, instance: Option<Claim>, revision: Revision },
    #[error("ledger: the {0} has another format version; use a newer release")]
    NewerObject(String),
    #[error("ledger: it is damaged ({0}); run `nodeproof ledger restore`")]
    DamagedFile(String),
}

/// Opens the ledger, and never creates one. After a wrong path, a missing volume or a skipped
/// migration, an empty ledger would silently drop every registration and every revocation.
pub fn open(
    config: &Config,
    cluster: Option<&Cluster>,
) -> Result<Arc<dyn Ledger>, nodeproof_system::Error> {
    open_as(config, cluster, Sharing::Always)
}

/// Opens the ledger for a short command, which must work on a full disk too.
pub fn open_briefly(
    config: &Config,
    cluster: Option<&Cluster>,
) -> Result<Arc<dyn Ledger>, nodeproof_system::Error> {
    open_as(config, cluster, Sharing::UnlessDiskIsFull)
}

pub fn open_embedded(paths: &Paths) -> Result<Arc<dyn Ledger>, nodeproof_system::Error> {
    open_file(paths, Sharing::Always)
}

fn open_as(
    config: &Config,
    cluster: Option<&Cluster>,
    sharing: Sharing,
) -> Result<Arc<dyn Ledger>, nodeproof_system::Error> {
    match cluster.filter(|_| config.has_ledger_in_cluster()) {
        Some(cluster) => Ok(Arc::new(InCluster::new(cluster, &config.policy.cluster))),
        None => open_file(&config.paths, sharing),
    }
}

fn open_file(paths: &Paths, sharing: Sharing) -> Result<Arc<dyn Ledger>, nodeproof_system::Error> {
    check_not_migrated(paths)?;
    if !paths.ledger.metadata().is_ok_and(|file| file.len() > 0) {
        let problem = "the ledger is missing, or this user cannot reach it. Run `nodeproof ledger \
                       restore`; or, to start with no registrations, `nodeproof ledger create`";
        return Err(nodeproof_system::Error::file(&paths.ledger, problem));
    }
    let opened = Sqlite::open(&paths.ledger, sharing);
    Ok(Arc::new(opened.map_err(|error| nodeproof_system::Error::file(&paths.ledger, error))?))
}

pub fn check_not_migrated(paths: &Paths) -> Result<(), nodeproof_system::Error> {
    if !paths.ledger.exists() && retired_path(paths).exists() {
        let problem =
            "this ledger has been moved into the cluster; set `kubernetes.ledger: cluster`";
        return Err(nodeproof_system::Error::file(&paths.ledger, problem));
    }
    Ok(())
}

/// Returns where the embedded ledger is kept once it has been migrated.
pub fn retired_path(paths: &Paths) -> PathBuf {
    paths.ledger.with_added_extension("migrated")
}

/// Creates an empty embedded ledger and the audit log's directory, unless they exist.
pub fn create(paths: &Paths) -> Result<(), nodeproof_system::Error> {
    create_audit_directory(paths)?;
    Sqlite::create(&paths.ledger)
        .map_err(|error| nodeproof_system::Error::file(&paths.ledger, error))?;
    reserve::fill(&paths.ledger);
    Ok(())
}

pub fn create_audit_directory(paths: &Paths) -> Result<(), nodeproof_system::Error> {
    let directory = DirBuilder::new().recursive(true).mode(0o750).create(&paths.audit);
    directory.map_err(|cause| nodeproof_system::Error::file(&paths.audit, cause))
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Conflict => Self::LostRace,
            Error::Failed(_)
            | Error::DamagedObject { .. }
            | Error::NewerObject(_)
            | Error::DamagedFile(_) => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<Error> for nodeproof_system::Error {
    fn from(error: Error) -> Self {
        Self::Temporary(error.to_string())
    }
}
