//! The ledger in the cluster, which any number of verifiers share with no leader.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use nodeproof_audit::Checkpoint;
use nodeproof_decision::{Lock, Owner, Record};
use nodeproof_kubernetes::ledger::{
    Entry, LedgerMarker, NameLock, Objects, Read, TpmLock, Unreadable, identity_name,
};
use nodeproof_kubernetes::{Cache, Cluster, ledger as objects};
use nodeproof_protocol::{Claim, ClusterName, Fingerprint, NodeName};
use tokio::sync::Notify;

use crate::{Cached, Error, Ledger, Listing, Revision, Stored, Swap};

const WRITES_AT_ONCE: usize = 16;

pub struct InCluster {
    identities: Objects<Owner>,
    names: Objects<NameLock>,
    tpms: Objects<TpmLock>,
    checkpoints: Objects<Checkpoint>,
    seals: Objects<LedgerMarker>,
    seal: LedgerMarker,
    is_sealed: AtomicBool,
    copy: OnceLock<Copy>,
}

struct Copy {
    identities: Cache<objects::Cached<Owner>>,
    names: Cache<objects::Cached<NameLock>>,
}

/// Holds all the records and locks of a ledger.
#[derive(Default, PartialEq)]
pub struct Contents {
    pub records: BTreeMap<Claim, Record>,
    pub names: BTreeMap<NodeName, Claim>,
    /// The map's key is the endorsement key's hash, in hex.
    pub tpms: BTreeMap<String, Claim>,
}

impl InCluster {
    pub fn new(cluster: &Cluster, name: &ClusterName) -> Self {
        Self {
            identities: Objects::new(cluster),
            names: Objects::new(cluster),
            tpms: Objects::new(cluster),
            checkpoints: Objects::new(cluster),
            seals: Objects::new(cluster),
            seal: LedgerMarker(name.clone()),
            is_sealed: false.into(),
            copy: OnceLock::new(),
        }
    }

    /// Lets this process write a ledger that is not complete yet, and that no verifier uses.
    pub fn under_construction(self) -> Self {
        Self { is_sealed: true.into(), ..self }
    }

    /// Returns whether the ledger is marked as complete, and so may be in use.
    pub async fn is_sealed(&self) -> Result<bool, Error> {
        if !self.is_sealed.load(Ordering::Relaxed) {
            match self.seals.get(LedgerMarker::NAME).await?.transpose()? {
                None => return Ok(false),
                Some((seal, _)) if seal == self.seal => {
                    self.is_sealed.store(true, Ordering::Relaxed)
                }
                Some((LedgerMarker(other), _)) => {
                    return Err(Error::Failed(format!(
                        "the one in this cluster is for {other}; check the kubeconfig"
                    )));
                }
            }
        }
        Ok(true)
    }

    /// Marks the ledger as complete, which lets verifiers use it.
    pub async fn seal(&self) -> Result<(), Error> {
        if self.is_sealed().await? {
            return Ok(());
        }
        Ok(self.seals.swap(LedgerMarker::NAME, None, Some(&self.seal)).await?)
    }

    pub async fn contents(&self) -> Result<Contents, Error> {
        let records = all(&self.identities).await?.map(|(_, held)| (held.instance, held.record));
        let names = all(&self.names).await?;
        let names = names.filter_map(|(name, lock)| Some((name.parse().ok()?, lock.instance)));
        let tpms = all(&self.tpms).await?.map(|(key, lock)| (key, lock.0));
        Ok(Contents { records: records.collect(), names: names.collect(), tpms: tpms.collect() })
    }

    /// Makes the ledger hold exactly `contents`, whatever an earlier attempt left. Call this only
    /// before the ledger is marked as complete.
    pub async fn fill(&self, Contents { records, names, tpms }: &Contents) -> Result<(), Error> {
        let identity = |(instance, record): (&Claim, &Record)| {
            (identity_name(instance), Owner { instance: instance.clone(), record: record.clone() })
        };
        replace_all(
            &self.tpms,
            tpms.iter().map(|(key, owner)| (key.clone(), TpmLock(owner.clone()))).collect(),
        )
        .await?;
        replace_all(&self.identities, records.iter().map(identity).collect()).await?;
        replace_all(
            &self.names,
            names
                .iter()
                .map(|(name, owner)| {
                    (name.to_string(), NameLock { instance: owner.clone(), is_first: false })
                })
                .collect(),
        )
        .await
    }

    /// Makes the ledger hold exactly these checkpoints. Call this only before the ledger is marked
    /// as complete.
    pub async fn fill_checkpoints(&self, all: Vec<Checkpoint>) -> Result<(), Error> {
        replace_all(
            &self.checkpoints,
            all.into_iter().map(|one| (one.head.chain.clone(), one)).collect(),
        )
        .await
    }

    fn live_copy(&self) -> Option<&Copy> {
        self.copy.get().filter(|Copy { identities, names }| identities.is_live() && names.is_live())
    }

    async fn check_sealed(&self) -> Result<(), Error> {
        let problem = "the cluster has none. Run `nodeproof ledger migrate` or `nodeproof ledger restore`; \
                       or, to start with no registrations, `nodeproof ledger create`";
        if self.is_sealed().await? { Ok(()) } else { Err(Error::Failed(problem.into())) }
    }
}

#[async_trait]
impl Ledger for InCluster {
    async fn record(&self, instance: &Claim) -> Result<Stored<Record>, Error> {
        self.check_sealed().await?;
        let name = identity_name(instance);
        match self.identities.get(&name).await?.transpose()? {
            None => Ok(Stored::default()),
            Some((held, version)) if held.instance == *instance => {
                Ok(Stored { value: held.record, revision: Revision(Some(version)) })
            }
            Some((_, version)) => {
                let object = format!("NodeIdentity {name}");
                Err(Error::DamagedObject {
                    object,
                    instance: Some(instance.clone()),
                    revision: Revision(Some(version)),
                })
            }
        }
    }

    async fn owner(&self, name: &NodeName) -> Result<Stored<Option<Claim>>, Error> {
        self.check_sealed().await?;
        let (lock, version) = self.names.get(name.as_str()).await?.transpose()?.unzip();
        Ok(Stored { value: lock.map(|lock| lock.instance), revision: Revision(version) })
    }

    async fn tpm_owner(&self, key: Fingerprint) -> Result<Stored<Option<Claim>>, Error> {
        self.check_sealed().await?;
        let (lock, version) = self.tpms.get(&key.hex()).await?.transpose()?.unzip();
        Ok(Stored { value: lock.map(|lock| lock.0), revision: Revision(version) })
    }

    async fn listing(&self) -> Result<Listing, Error> {
        self.check_sealed().await?;
        let record =
            |(_, read): (_, Read<Owner>)| Ok(read.map(|(held, _)| (held.instance, held.record))?);
        Ok(self.identities.list().await?.into_iter().map(record).collect())
    }

    async fn recent_listing(&self) -> Result<Listing, Error> {
        self.check_sealed().await?;
        let Some(copy) = self.copy.get().filter(|copy| copy.identities.is_live()) else {
            return self.listing().await;
        };
        let record = |held: objects::Cached<Owner>| {
            Ok(held.map(|(held, _)| (held.instance.clone(), held.record.clone()))?)
        };
        Ok(copy.identities.values().into_iter().map(record).collect())
    }

    async fn locks(&self) -> Result<HashMap<Lock, Claim>, Error> {
        self.check_sealed().await?;
        let name = |(name, read): (String, Read<NameLock>)| {
            Some((Lock::Name(name.parse().ok()?), read.ok()?.0.instance))
        };
        let tpm = |(hex, read): (String, Read<TpmLock>)| {
            Some((Lock::Tpm(Fingerprint::from_hex(hex.as_bytes())?), read.ok()?.0.0))
        };
        let names = self.names.list().await?.into_iter().filter_map(name);
        Ok(names.chain(self.tpms.list().await?.into_iter().filter_map(tpm)).collect())
    }

    async fn epoch(&self) -> Result<u64, Error> {
        Ok(self.copy.get().map_or(0, |copy| copy.identities.breaks()))
    }

    async fn created_at(&self) -> Result<Option<Timestamp>, Error> {
        Ok(self.seals.created_at(LedgerMarker::NAME).await?)
    }

    async fn checkpoint(&self, chain: &str) -> Result<Stored<Option<Checkpoint>>, Error> {
        self.check_sealed().await?;
        let (value, version) = self.checkpoints.get(chain).await?.transpose()?.unzip();
        Ok(Stored { value, revision: Revision(version) })
    }

    async fn checkpoints(&self) -> Result<Vec<Checkpoint>, Error> {
        self.check_sealed().await?;
        Ok(all(&self.checkpoints).await?.map(|(_, one)| one).collect())
    }

    async fn swap(&self, swaps: Vec<Swap>) -> Result<(), Error> {
        self.check_sealed().await?;
        for swap in swaps {
            match swap {
                Swap::Record { instance, from: Revision(from), to } => {
                    let name = identity_name(&instance);
                    let to = to.map(|record| Owner { instance, record: *record });
                    self.identities.swap(&name, from.as_deref(), to.as_ref()).await?;
                }
                Swap::Tpm { key, from: Revision(from), to } => {
                    self.tpms.swap(&key.hex(), from.as_deref(), to.map(TpmLock).as_ref()).await?;
                }
                Swap::Checkpoint { chain, from: Revision(from), to } => {
                    self.checkpoints.swap(&chain, from.as_deref(), to.as_deref()).await?;
                }
                Swap::Name { name, from: Revision(from), to } => {
                    // A lock also counts as the first if the name is still not managed because
                    // earlier attempts were interrupted.
                    let is_first = from.is_none()
                        || match self.managed_owner(&name).await {
                            Err(Error::DamagedObject { .. }) => false,
                            managed_owner => managed_owner?.is_none(),
                        };
                    let to = to.map(|instance| NameLock { instance, is_first });
                    self.names.swap(name.as_str(), from.as_deref(), to.as_ref()).await?;
                }
            }
        }
        Ok(())
    }

    async fn managed_owner(&self, name: &NodeName) -> Result<Option<Owner>, Error> {
        self.check_sealed().await?;
        let Some((lock, _)) = self.names.get(name.as_str()).await?.transpose()? else {
            return Ok(None);
        };
        let record = self.record(&lock.instance).await?.value;
        let owner = Owner { instance: lock.instance, record };
        Ok(owner.manages_name(lock.is_first).then_some(owner))
    }

    fn watch(&self, changed: Arc<Notify>) {
        let notifier = || {
            let changed = changed.clone();
            move || changed.notify_one()
        };
        self.copy.get_or_init(|| Copy {
            identities: self.identities.watch(notifier()),
            names: self.names.watch(notifier()),
        });
    }

    fn watched_record(&self, instance: &Claim) -> Option<Stored<Record>> {
        match self.live_copy()?.identities.get(&identity_name(instance)).transpose().ok()? {
            None => Some(Stored::default()),
            Some((held, version)) => (held.instance == *instance)
                .then(|| Stored { value: held.record.clone(), revision: Revision(Some(version)) }),
        }
    }

    fn watched_owner(&self, name: &NodeName) -> Option<Stored<Option<Claim>>> {
        let (lock, version) = self.live_copy()?.names.get(name.as_str()).transpose().ok()?.unzip();
        Some(Stored { value: lock.map(|lock| lock.instance.clone()), revision: Revision(version) })
    }

    fn cached(&self, name: &NodeName) -> Option<Cached> {
        let Copy { identities, names } =
            self.copy.get().filter(|_| self.is_sealed.load(Ordering::Relaxed))?;
        let is_live = identities.is_live() && names.is_live();
        let Some(lock) = names.get(name.as_str()) else {
            return Some(Cached { owner: None, is_live });
        };
        let lock @ NameLock { instance, .. } = &*lock.ok()?.0;
        let owner = match identities.get(&identity_name(instance)) {
            Some(held) => held.ok().filter(|(held, _)| held.instance == *instance)?.0,
            None => Owner { instance: instance.clone(), record: Record::default() }.into(),
        };
        Some(Cached { owner: owner.manages_name(lock.is_first).then_some(owner), is_live })
    }
}

/// Fails if any object cannot be read.
async fn all<E: Entry>(objects: &Objects<E>) -> Result<impl Iterator<Item = (String, E)>, Error> {
    let entry = |(name, read): (String, Read<E>)| read.map(|(entry, _)| (name, entry));
    Ok(objects.list().await?.into_iter().map(entry).collect::<Result<Vec<_>, _>>()?.into_iter())
}

async fn replace_all<E: Entry>(
    objects: &Objects<E>,
    wanted: BTreeMap<String, E>,
) -> Result<(), Error> {
    let version = |(name, read): (String, Read<E>)| read.map(|(_, version)| (name, version));
    let found: BTreeMap<_, _> =
        objects.list().await?.into_iter().map(version).collect::<Result<_, _>>()?;
    let names = wanted.keys().chain(found.keys().filter(|name| !wanted.contains_key(*name)));
    let swaps =
        names.map(|name| objects.swap(name, found.get(name).map(String::as_str), wanted.get(name)));
    Ok(stream::iter(swaps).buffer_unordered(WRITES_AT_ONCE).try_collect().await?)
}

impl From<nodeproof_kubernetes::Error> for Error {
    fn from(error: nodeproof_kubernetes::Error) -> Self {
        match error {
            nodeproof_kubernetes::Error::Conflict => Self::Conflict,
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<Unreadable> for Error {
    fn from(Unreadable { object, instance, version, is_newer }: Unreadable) -> Self {
        match is_newer {
            true => Self::NewerObject(object),
            false => Self::DamagedObject {
                object,
                instance: instance.map(|claim| *claim),
                revision: Revision(Some(version)),
            },
        }
    }
}
