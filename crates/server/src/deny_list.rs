//! Keeps the copies of the deny list in sync: one in the cluster, and one on each control-plane
//! host.
//!
//! The hosts' copies are not part of any backup of etcd or of the ledger, so a restore cannot undo
//! a revocation or removal.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::OptionFuture;
use nodeproof_config::Config;
use nodeproof_decision::{DenyList, Exemptions, Record};
use nodeproof_kubernetes::{Cluster, Error as ApiError};
use nodeproof_ledger::{Ledger, Listing, plan};
use nodeproof_protocol::{Claim, NodeName};
use nodeproof_system::{Clock, Error, LastError, state_file};
use tokio::sync::Notify;
use tokio::time::timeout;

const POLL: Duration = Duration::from_secs(5);
/// The list gets a new serial this often, which exposes a host where `nodeproof follow` has
/// stopped.
const HEARTBEAT: Duration = Duration::from_secs(300);
const TRIES: usize = 20;

pub struct DenyLists {
    file: PathBuf,
    cluster: Option<Cluster>,
    exemptions: Exemptions,
    enforces: bool,
    clock: Clock,
    latest: Mutex<Arc<DenyList>>,
    /// This lock lets joins that wait for the same change share one read of the ledger.
    syncing: tokio::sync::Mutex<()>,
    changed: Notify,
}

/// The result of an update.
pub struct Updated {
    pub list: DenyList,
    /// The error that kept the list from being published to the cluster, if any.
    pub unpublished: Option<ApiError>,
}

/// A reason to give the list a new serial even if no entry changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Force {
    Nothing,
    Serial,
    Disconnect,
}

impl DenyLists {
    pub fn new(config: &Config, cluster: Option<&Cluster>, clock: Clock) -> Self {
        let file = config.paths.state.join("deny-list.json");
        Self {
            latest: Mutex::new(Arc::new(state_file::read(&file))),
            file,
            cluster: cluster.cloned(),
            exemptions: config.policy.exemptions.clone(),
            enforces: config.kubernetes.as_ref().is_some_and(|section| section.enforces),
            syncing: tokio::sync::Mutex::default(),
            changed: Notify::new(),
            clock,
        }
    }

    /// Returns the most recent list that this process has seen.
    pub fn latest(&self) -> Arc<DenyList> {
        self.lock().clone()
    }

    /// Merges the host's copy and the cluster's copy into each other, without reading the ledger.
    pub async fn merge(&self, force: Force) -> Result<Updated, Error> {
        self.update(force, |known| async { Ok(known) }).await
    }

    /// Restores lost revocations and removals to the ledger, then derives the list from the ledger.
    pub async fn sync(&self, ledger: &dyn Ledger, force: Force) -> Result<Updated, Error> {
        let derive = |known: DenyList| async move {
            let mut listing = ledger.listing().await?;
            if restore(&known, &listing.records, ledger).await? {
                listing = ledger.listing().await?;
            }
            Ok(self.derived(&known, &listing))
        };
        self.update(force, derive).await
    }

    /// Restores lost revocations and removals to the ledger from this host's copy of the list. It
    /// does not read the cluster's copy.
    pub async fn restore_admin_actions(&self, ledger: &dyn Ledger) -> Result<(), Error> {
        restore(&self.latest(), &ledger.records().await?, ledger).await.map(drop)
    }

    /// Takes a name off the list after a successful join under that name. If this fails,
    /// [`Self::run`] catches up later.
    pub async fn lift(&self, name: &NodeName, ledger: &dyn Ledger) {
        if self.latest().nodes.contains_key(name) {
            let _alone = self.syncing.lock().await;
            if self.latest().nodes.contains_key(name) {
                let _ = timeout(POLL, self.sync(ledger, Force::Nothing)).await;
            }
        }
    }

    pub fn ledger_changed(&self) {
        self.changed.notify_one();
    }

    /// The list depends on the mode and the exemptions, so only replicas with the newest policy derive it.
    pub async fn run(&self, ledger: &dyn Ledger, has_newest_policy: impl Fn() -> bool) {
        let mut last_error = LastError::default();
        loop {
            let result = match has_newest_policy() {
                true => self.refresh(ledger).await,
                false => self.merge(Force::Nothing).await.map(drop),
            };
            if let Some(problem) = last_error.if_new(result) {
                tracing::warn!("the deny list is not up to date: {problem}");
            }
            let _ = timeout(POLL, self.changed.notified()).await;
        }
    }

    /// The ledger's watch cache may lag, so it is used only to decide whether an uncached read is
    /// needed.
    async fn refresh(&self, ledger: &dyn Ledger) -> Result<(), Error> {
        let is_due = self.cluster.is_some() && self.latest().age(self.clock.now()) >= HEARTBEAT;
        let mut updated = self.merge(Force::Nothing).await?;
        let (known, listing) = (&updated.list, ledger.recent_listing().await?);
        if !lost(known, &listing.records).is_empty() || self.derived(known, &listing) != *known {
            updated = self.sync(ledger, Force::Nothing).await?;
        } else if is_due && known.age(self.clock.now()) >= HEARTBEAT {
            updated = self.merge(Force::Serial).await?;
        }
        updated.unpublished.map_or(Ok(()), |error| Err(error.into()))
    }

    /// The cluster's copy is read before `change` runs, so that a slow writer cannot undo a newer
    /// admin action.
    async fn update<F: Future<Output = Result<DenyList, Error>>>(
        &self,
        force: Force,
        change: impl Fn(DenyList) -> F,
    ) -> Result<Updated, Error> {
        for _ in 0..TRIES {
            let read =
                OptionFuture::from(self.cluster.as_ref().map(Cluster::deny_list)).await.transpose();
            let (shared, version) = read.clone().ok().flatten().unzip();
            let own: DenyList = state_file::read(&self.file);
            let known = own.clone().merged(DenyList::clone(&self.latest()));
            let known = shared.clone().into_iter().fold(known, DenyList::merged);

            let mut list = change(known.clone()).await?;
            let is_behind = shared.is_some_and(|shared| shared != known);
            let mut unpublished = read.err();
            if list != known || is_behind || force != Force::Nothing {
                list = list.following(&known, force == Force::Disconnect, self.clock.now());
                if let Some((cluster, version)) = self.cluster.as_ref().zip(version) {
                    match cluster.swap_deny_list(&version, &list).await {
                        Err(ApiError::Conflict) => continue,
                        result => unpublished = result.err(),
                    }
                }
            }
            if list != own {
                state_file::write(&self.file, &list);
            }
            *self.lock() = Arc::new(list.clone());
            return Ok(Updated { list, unpublished });
        }
        Err(ApiError::Conflict.into())
    }

    fn derived(&self, known: &DenyList, Listing { records, unreadable }: &Listing) -> DenyList {
        let list = known.derived(records, &self.exemptions, self.enforces, self.clock.now());
        if unreadable.is_empty() { list } else { list.keeping_unexplained(known, records) }
    }

    fn lock(&self) -> MutexGuard<'_, Arc<DenyList>> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns the instances whose records lack a revocation or removal that is still in force.
fn lost(list: &DenyList, records: &[(Claim, Record)]) -> Vec<Claim> {
    let mut denied_instances = list.denied_instances();
    for (instance, record) in records {
        if denied_instances.contains(instance) && list.repair(instance, record).is_none() {
            denied_instances.remove(instance);
        }
    }
    denied_instances.into_iter().collect()
}

/// Writes lost revocations and removals back to the ledger. Returns whether any were lost.
async fn restore(
    list: &DenyList,
    records: &[(Claim, Record)],
    ledger: &dyn Ledger,
) -> Result<bool, Error> {
    let lost = lost(list, records);
    for instance in &lost {
        match plan::edit(ledger, instance, |record| list.repair(instance, &record)).await {
            Ok(Some(_)) => {
                tracing::warn!(%instance, "the ledger had lost this revocation or removal; it is restored")
            }
            // An unreadable record admits no machine, and the deny list keeps the entry for it.
            Ok(None)
            | Err(
                nodeproof_ledger::Error::DamagedObject { .. }
                | nodeproof_ledger::Error::NewerObject(_),
            ) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(!lost.is_empty())
}
