//! The copy of the audit log in the cluster, through which every replica and command sees every record.
//!
//! Each writer appends its own chains. The copy is limited in size and drops its oldest files, so each
//! verifier also keeps the other replicas' files on its own disk. Both copies have the files byte for byte,
//! so they are verified like the original.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use nodeproof_audit::{FileInfo, LogDir, Role, SegmentName, Store};
use nodeproof_config::Config;
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::audit_chunks::{CHUNK_BYTES, Chunk, Consistency};
use nodeproof_system::Error;
use nodeproof_system::files::{make_directory, no_links, open_or_create};
use tokio::runtime::Handle;

use super::Writer;

/// The other replicas' files are kept in this directory inside the audit log's.
pub const REPLICAS: &str = "replicas";
const LISTING_LIFE: Duration = Duration::from_secs(5);
const READS_AT_ONCE: usize = 8;
/// A chain's last file is dropped only after this time, since its writer would otherwise upload it again.
const ABANDONED: SignedDuration = SignedDuration::from_hours(30 * 24);

pub struct ClusterCopy {
    cluster: Cluster,
    most_bytes: u64,
    consistency: Consistency,
    runtime: Handle,
    listing: Mutex<Option<(Instant, Listing)>>,
}

/// Each file's chunks, in order.
#[derive(Clone, Default)]
struct Listing(BTreeMap<SegmentName, Vec<Chunk>>);

impl ClusterCopy {
    /// Returns `None` if the config has no copy.
    pub fn of(config: &Config, cluster: Option<&Cluster>) -> Option<Self> {
        let most_bytes = config.audit.cluster_bytes;
        let cluster = cluster.filter(|_| config.has_ledger_in_cluster() && most_bytes > 0)?.clone();
        let (consistency, runtime) = (Consistency::Latest, Handle::current());
        Some(Self { cluster, most_bytes, consistency, runtime, listing: None.into() })
    }

    /// Returns a view of the same copy that is cheap to list, and may lag.
    pub(crate) fn cached(&self) -> Self {
        let (cluster, runtime) = (self.cluster.clone(), self.runtime.clone());
        Self { cluster, runtime, consistency: Consistency::Cached, listing: None.into(), ..*self }
    }

    /// Fails if the copy cannot be read.
    pub async fn check(&self) -> Result<(), Error> {
        self.listing().await.map(drop)
    }

    /// Appends what the copy lacks of one chain.
    pub(crate) async fn upload(
        &self,
        home: &LogDir,
        chain: &str,
        writer: &Writer,
    ) -> Result<(), Error> {
        let listing = self.listing().await?;
        if listing.lacking(sizes(home, chain)?, self.most_bytes).is_empty() {
            return Ok(());
        }
        // While the chain is locked, no file ends in a record that a failed write could still take back.
        let (own_home, own_chain) = (home.clone(), chain.to_owned());
        let durable = writer.with(move |_| sizes(&own_home, &own_chain)).await?;
        self.lock().take();
        for (file, size) in listing.lacking(durable, self.most_bytes) {
            let path = home.directory.join(file.to_string());
            let local = no_links().open(&path).map_err(|cause| Error::file(&path, cause))?;
            for index in listing.size(&file) / CHUNK_BYTES..size.div_ceil(CHUNK_BYTES) {
                let mut bytes = vec![0; (size - index * CHUNK_BYTES).min(CHUNK_BYTES) as usize];
                local
                    .read_exact_at(&mut bytes, index * CHUNK_BYTES)
                    .map_err(|cause| Error::file(&path, cause))?;
                self.cluster.write_audit_chunk(&file, index, &bytes).await?;
            }
        }
        Ok(())
    }

    /// Appends what this host lacks of the other replicas' files. No byte is ever overwritten, so whoever
    /// can edit the objects still cannot change what a host has seen.
    pub(crate) async fn download(&self, home: &LogDir) -> Result<(), Error> {
        let (listing, directory) = (self.listing().await?, home.directory.join(REPLICAS));
        for file in listing.0.keys().filter(|file| !home.signer.public().owns(&file.chain)) {
            let path = directory.join(file.to_string());
            let (kept, failed) =
                (path.metadata().map_or(0, |found| found.len()), |cause| Error::file(&path, cause));
            if kept < listing.size(file) {
                let bytes = self.read(file, kept, listing.size(file)).await?;
                let local = make_directory(&directory)
                    .and_then(|()| open_or_create(&path, 0o640))
                    .map_err(failed)?;
                local
                    .write_all_at(&bytes, kept)
                    .and_then(|()| local.sync_data())
                    .map_err(failed)?;
            }
        }
        Ok(())
    }

    /// Drops the oldest files until the copy is within its size, and those that are older than `expired_before`.
    pub(crate) async fn prune(
        &self,
        home: &LogDir,
        now: Timestamp,
        expired_before: Option<Timestamp>,
    ) -> Result<(), Error> {
        let listing = self.listing().await?;
        for chunk in listing.surplus(self.most_bytes, now, expired_before) {
            self.lock().take();
            self.cluster.delete_audit_chunk(chunk).await?;
        }
        let kept = home.directory.join(REPLICAS).read_dir().into_iter().flatten().flatten();
        for (entry, before) in kept.zip(expired_before.into_iter().cycle()) {
            let written_at = entry
                .metadata()
                .and_then(|file| file.modified())
                .ok()
                .and_then(|at| Timestamp::try_from(at).ok());
            let file = entry.file_name().to_str().and_then(SegmentName::parse);
            if file.is_some_and(|file| !listing.0.contains_key(&file))
                && written_at.is_some_and(|at| at < before)
            {
                std::fs::remove_file(entry.path())
                    .map_err(|cause| Error::file(&entry.path(), cause))?;
            }
        }
        Ok(())
    }

    async fn read(&self, file: &SegmentName, from: u64, to: u64) -> Result<Vec<u8>, Error> {
        let reads = Vec::from_iter(
            (from / CHUNK_BYTES..to.div_ceil(CHUNK_BYTES))
                .map(|index| self.cluster.read_audit_chunk(file, index)),
        );
        let bytes: Vec<u8> = stream::iter(reads).buffered(READS_AT_ONCE).try_concat().await?;
        let wanted = bytes
            .get((from % CHUNK_BYTES) as usize..)
            .and_then(|rest| rest.get(..(to - from) as usize));
        wanted.map(Vec::from).ok_or_else(|| {
            Error::Temporary(format!("the copy of {file} in the cluster has shrunk"))
        })
    }

    async fn listing(&self) -> Result<Listing, Error> {
        if let Some((_, listing)) =
            self.lock().as_ref().filter(|(at, _)| at.elapsed() < LISTING_LIFE)
        {
            return Ok(listing.clone());
        }
        let listing = Listing::of(self.cluster.audit_chunks(self.consistency).await?);
        *self.lock() = Some((Instant::now(), listing.clone()));
        Ok(listing)
    }

    fn lock(&self) -> MutexGuard<'_, Option<(Instant, Listing)>> {
        self.listing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Listing {
    fn of(chunks: Vec<Chunk>) -> Self {
        let mut files = BTreeMap::<_, Vec<_>>::new();
        chunks
            .into_iter()
            .for_each(|chunk| files.entry(chunk.file.clone()).or_default().push(chunk));
        Self(files)
    }

    /// Counts a file's bytes up to its first gap. A file that is being dropped lacks its start, and so has none.
    fn size(&self, file: &SegmentName) -> u64 {
        let chunks = self.0.get(file).into_iter().flatten();
        chunks.fold(0, |size, chunk| {
            if chunk.index.checked_mul(CHUNK_BYTES) == Some(size) {
                size + chunk.bytes
            } else {
                size
            }
        })
    }

    /// Returns the files of one chain that are longer than their copies, without those that were dropped.
    /// A chain that is new to the copy starts with as many of its last files as fit.
    fn lacking(
        &self,
        mut files: Vec<(SegmentName, u64)>,
        most_bytes: u64,
    ) -> Vec<(SegmentName, u64)> {
        let mut total = 0;
        let fitting = files.iter().rev().take_while(|(_, size)| {
            total += size;
            total - size < most_bytes
        });
        let first_new = files.len() - fitting.count();
        files.drain(..files.iter().position(|(file, _)| self.size(file) > 0).unwrap_or(first_new));
        files.retain(|(file, size)| self.size(file) < *size);
        files
    }

    /// Returns the chunks to delete, in order. Admin actions are few and matter most, so they go last.
    fn surplus(
        &self,
        most_bytes: u64,
        now: Timestamp,
        expired_before: Option<Timestamp>,
    ) -> Vec<&Chunk> {
        let mut total: u64 = self.0.values().flatten().map(|chunk| chunk.stored_bytes).sum();
        let mut droppable = Vec::new();
        for (file, chunks) in &self.0 {
            // No record in a file is later than the start of the next one.
            let next = self.0.range(file..).nth(1).filter(|(next, _)| next.chain == file.chain);
            let abandoned_at =
                chunks.last().map(|last| last.created_at + ABANDONED).filter(|at| *at < now);
            let closed_at = next.map(|(_, chunks)| chunks[0].created_at).or(abandoned_at);
            droppable
                .extend(closed_at.map(|at| (Role::Admin.writes(&file.chain), at, file, chunks)));
        }
        droppable.sort_by_key(|(is_admin, closed_at, file, _)| (*is_admin, *closed_at, *file));
        droppable.retain(|(_, closed_at, file, chunks)| {
            let goes =
                total > most_bytes || Some(*closed_at) < expired_before || self.size(file) == 0;
            total -= chunks.iter().filter(|_| goes).map(|chunk| chunk.stored_bytes).sum::<u64>();
            goes
        });
        droppable.into_iter().flat_map(|(.., chunks)| chunks).collect()
    }
}

fn sizes(home: &LogDir, chain: &str) -> Result<Vec<(SegmentName, u64)>, nodeproof_audit::Error> {
    let size = |file: SegmentName| {
        Some((home.directory.join(file.to_string()).metadata().ok()?.len(), file))
    };
    Ok(home
        .segments(chain)?
        .into_iter()
        .filter_map(size)
        .map(|(size, file)| (file, size))
        .collect())
}

impl Store for ClusterCopy {
    fn locate(&self, name: &str) -> String {
        format!("the cluster's copy of {name}")
    }

    fn list(&self, directory: &str) -> Result<Vec<FileInfo>, nodeproof_audit::Error> {
        let listing = if directory.is_empty() {
            self.runtime.block_on(self.listing()).map_err(unreadable)?
        } else {
            Listing::default()
        };
        let info = |file: &SegmentName| FileInfo {
            name: file.to_string(),
            size: listing.size(file),
            stored_at: None,
        };
        Ok(listing.0.keys().map(info).filter(|file| file.size > 0).collect())
    }

    fn open(&self, name: &str) -> Result<Option<File>, nodeproof_audit::Error> {
        let Some(file) = SegmentName::parse(name) else { return Ok(None) };
        let read = async { self.read(&file, 0, self.listing().await?.size(&file)).await };
        let bytes = self.runtime.block_on(read).map_err(unreadable)?;
        (!bytes.is_empty()).then(|| spilled(&bytes)).transpose()
    }
}

fn unreadable(error: Error) -> nodeproof_audit::Error {
    nodeproof_audit::Error::Io {
        path: "the audit log's copy in the cluster".into(),
        cause: std::io::Error::other(error),
    }
}

/// Puts a download in an unnamed temporary file, so that a reader of many chains does not hold them in memory.
pub(crate) fn spilled(bytes: &[u8]) -> Result<File, nodeproof_audit::Error> {
    let spill = || {
        let mut file = tempfile::tempfile()?;
        file.write_all(bytes).and_then(|()| file.rewind()).map(|()| file)
    };
    spill().map_err(|cause| nodeproof_audit::Error::Io { path: std::env::temp_dir(), cause })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(chain: &str, number: u64) -> SegmentName {
        SegmentName { chain: chain.into(), number }
    }

    fn chunk(chain: &str, number: u64, index: u64, bytes: u64, created: i64) -> Chunk {
        let created_at = Timestamp::from_second(created).unwrap();
        Chunk { file: file(chain, number), index, bytes, stored_bytes: 10, created_at }
    }

    #[test]
    fn a_file_ends_at_its_first_gap() {
        let size = |chunks: &[(u64, u64)]| {
            Listing::of(
                chunks.iter().map(|&(index, bytes)| chunk("v.1", 1, index, bytes, 0)).collect(),
            )
            .size(&file("v.1", 1))
        };
        assert_eq!(size(&[(0, CHUNK_BYTES), (1, 5)]), CHUNK_BYTES + 5);
        assert_eq!(size(&[(0, CHUNK_BYTES), (2, 5)]), CHUNK_BYTES);
        assert_eq!(size(&[(0, 7), (1, 5)]), 7);
        assert_eq!(size(&[(1, 5), (u64::MAX, 5)]), 0);
    }

    #[test]
    fn a_dropped_file_is_not_uploaded_again() {
        let local = || Vec::from_iter((1..=4).map(|number| (file("v.1", number), 100)));
        let numbers = |listing: Listing, most| {
            Vec::from_iter(listing.lacking(local(), most).iter().map(|(file, _)| file.number))
        };
        assert_eq!(
            numbers(Listing::of(vec![chunk("v.1", 2, 0, 100, 0), chunk("v.1", 3, 0, 99, 0)]), 1000),
            [3, 4]
        );
        assert_eq!(numbers(Listing::default(), 1000), [1, 2, 3, 4]);
        assert_eq!(numbers(Listing::default(), 150), [3, 4]);
    }

    #[test]
    fn the_oldest_closed_files_go_first_and_admin_actions_last() {
        let listing = Listing::of(vec![
            chunk("admin.1", 1, 0, 1, 0),
            chunk("admin.1", 2, 0, 1, 1),
            chunk("verifier.1", 1, 0, 1, 2),
            chunk("verifier.1", 2, 0, 1, 5),
            chunk("verifier.2", 1, 0, 1, 3),
            chunk("verifier.2", 2, 0, 1, 4),
        ]);
        let at = |second| Timestamp::from_second(second).unwrap();
        let dropped = |most, now, expired: Option<i64>| {
            Vec::from_iter(
                listing
                    .surplus(most, at(now), expired.map(at))
                    .iter()
                    .map(|chunk| format!("{}-{}", chunk.file.chain, chunk.file.number)),
            )
        };
        assert_eq!(dropped(60, 9, None), [] as [&str; 0]);
        assert_eq!(dropped(50, 9, None), ["verifier.2-1"]);
        assert_eq!(dropped(0, 9, None), ["verifier.2-1", "verifier.1-1", "admin.1-1"]);
        assert_eq!(dropped(60, 9, Some(5)), ["verifier.2-1", "admin.1-1"]);
        assert_eq!(dropped(0, 40 * 86_400, None).len(), 6);
    }
}
