//! The archive keeps the log's closed files in S3, so that they outlive the machine that wrote
//! them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nodeproof_audit::{Attachment, Checkpoint, Directory, FileInfo, SegmentName, Store};
use nodeproof_config::{LockMode, audit};
use nodeproof_protocol::Fingerprint;
use nodeproof_providers::CallError;
use nodeproof_providers::aws::{Object, ObjectLock, Retention, S3};
use nodeproof_system::Error;
use nodeproof_system::files::no_links;
use tokio::runtime::Handle;

use crate::audit::blocking;
use crate::audit::copy::spilled;

/// This is long enough to transfer a whole file over a slow link.
const TIMEOUT: Duration = Duration::from_secs(120);
/// This allows for a full-size log file plus one more batch of records.
const MAX_BYTES: u64 = 32 << 20;
/// The list of objects is cached, so that `--follow` does not list the bucket four times a second.
const LISTING_LIFE: Duration = Duration::from_secs(15);

pub struct Archive {
    pub settings: audit::Archive,
    s3: S3,
    runtime: Handle,
    listing: Mutex<Option<(Instant, Vec<FileInfo>)>>,
}

pub(super) struct Uploader {
    archive: Archive,
    /// This maps each object in the bucket to its size. The bucket is listed only once.
    stored: Option<HashMap<String, u64>>,
    /// These local files have a different size in the bucket, or do not contain what their names
    /// say.
    clashes: Vec<String>,
    mode: Option<&'static str>,
}

impl Archive {
    pub async fn connect(settings: &audit::Archive) -> Result<Self, Error> {
        let s3 = crate::s3::connect(settings.endpoint.clone(), settings.region.clone()).await?;
        Ok(Self {
            settings: settings.clone(),
            s3: s3.with_timeout(TIMEOUT),
            runtime: Handle::current(),
            listing: None.into(),
        })
    }

    /// Returns a description of the archive for `nodeproof check`, and whether its files are
    /// locked.
    pub async fn check(&self) -> Result<(String, bool), Error> {
        let files = self.objects("").await?.len();
        let (words, is_locked) = match self.lock().await? {
            (_, Some(mode)) => (
                format!(
                    "each is locked in {mode} mode for {} days",
                    self.settings.keep_for.as_secs() / 86_400
                ),
                true,
            ),
            (ObjectLock::ByDefault, None) => {
                ("each is locked by the bucket's default retention".into(), true)
            }
            _ => (
                "none is locked, so whoever has the verifier's credentials can replace them".into(),
                false,
            ),
        };
        Ok((format!("s3://{} has {files} files; {words}", self.settings.path), is_locked))
    }

    /// Returns the chain files that were overwritten or deleted. Object Lock allows both, and only
    /// preserves the earlier versions. So someone with the audit key could otherwise replace the
    /// whole history unnoticed.
    pub fn hidden_files(&self) -> Result<Vec<String>, Error> {
        let (path, kept_since) = (&self.settings.path, bucket_time() - self.settings.keep_for);
        let inspect = async {
            let (mut by_name, mut hidden) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
            let versions = self
                .s3
                .versions(path)
                .await?
                .into_iter()
                .filter(|one| SegmentName::parse(&one.name).is_some());
            versions
                .filter(|one| one.last_modified >= kept_since)
                .for_each(|one| by_name.entry(one.name.clone()).or_default().push(one));
            for (name, versions) in
                by_name.into_iter().filter(|(_, all)| all.len() > 1 || !all[0].is_latest)
            {
                // An upload is repeated if its reply was lost, so several identical versions are
                // normal.
                let mut contents = HashSet::new();
                for version in &versions {
                    contents.insert(
                        self.s3
                            .get_version(&format!("{path}{name}"), version)
                            .await?
                            .map(|bytes| Fingerprint::of(&bytes)),
                    );
                }
                if contents.len() > 1 || !versions.iter().any(|one| one.is_latest) {
                    hidden.push(self.locate(&name));
                }
            }
            Ok(hidden)
        };
        self.runtime.block_on(inspect).map_err(failed)
    }

    /// Clears the cached list of objects, so that the next reader sees the bucket's current
    /// contents.
    pub fn forget_listing(&self) {
        *self.listing.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    /// Returns the bucket's Object Lock setting, and the lock mode to request for uploads.
    async fn lock(&self) -> Result<(ObjectLock, Option<&'static str>), Error> {
        let bucket = self.settings.path.split('/').next().unwrap_or_default();
        if self.settings.lock == Some(LockMode::None) {
            return Ok((ObjectLock::Off, None));
        }
        let found = self.s3.object_lock(bucket).await.map_err(failed)?;
        let mode = match (found, self.settings.lock) {
            (ObjectLock::Off, Some(_)) => {
                return Err(Error::Usage(format!(
                    "the bucket {bucket} has no Object Lock. Enable it, or remove audit.archive.lock"
                )));
            }
            (_, Some(LockMode::Compliance)) => Some("COMPLIANCE"),
            // Unless the config asks for compliance mode, uploads use the mode that an
            // administrator can undo.
            (_, Some(_)) | (ObjectLock::OnRequest, None) => Some("GOVERNANCE"),
            (ObjectLock::Off | ObjectLock::ByDefault, None) => None,
        };
        Ok((found, mode))
    }

    async fn objects(&self, directory: &str) -> Result<Vec<Object>, Error> {
        self.s3.list(&format!("{}{directory}", self.settings.path)).await.map_err(failed)
    }

    fn attachments(&self) -> impl Iterator<Item = Attachment> + use<> {
        let has_event_logs = self.settings.has_event_logs;
        Attachment::ALL
            .into_iter()
            .filter(move |kind| has_event_logs || *kind != Attachment::EventLog)
    }
}

impl Store for Archive {
    fn locate(&self, name: &str) -> String {
        format!("s3://{}{name}", self.settings.path)
    }

    fn list(&self, directory: &str) -> Result<Vec<FileInfo>, nodeproof_audit::Error> {
        let fresh = || {
            // The extra hour allows for skew between S3's clock and the verifier's.
            let listed = |Object { name, size, last_modified }| FileInfo {
                name,
                size,
                stored_at: Some(last_modified + Duration::from_secs(3600)),
            };
            Ok(self
                .runtime
                .block_on(self.objects(directory))
                .map_err(unreadable)?
                .into_iter()
                .map(listed)
                .collect())
        };
        match &mut *self.listing.lock().unwrap_or_else(PoisonError::into_inner) {
            _ if !directory.is_empty() => fresh(),
            Some((at, listed)) if at.elapsed() < LISTING_LIFE => Ok(listed.clone()),
            listing => Ok(listing.insert((Instant::now(), fresh()?)).1.clone()),
        }
    }

    /// Downloads the object to an unnamed temporary file, so that a reader of many chains does not
    /// hold them in memory.
    fn open(&self, name: &str) -> Result<Option<File>, nodeproof_audit::Error> {
        if !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c)) {
            return Err(unreadable(format!(
                "nodeproof wrote no file called {name:?}; move it away"
            )));
        }
        let fetched = self.runtime.block_on(self.s3.get(&format!("{}{name}", self.settings.path)));
        fetched.map_err(unreadable)?.map(|bytes| spilled(&bytes)).transpose()
    }
}

impl Uploader {
    pub fn new(archive: Archive) -> Self {
        Self { archive, stored: None, clashes: Vec::new(), mode: None }
    }

    pub fn has(&self, segment: &SegmentName) -> bool {
        let name = segment.to_string();
        self.stored.as_ref().is_some_and(|stored| stored.contains_key(&name))
            && !self.clashes.contains(&name)
    }

    /// Uploads every file except the last of each `open` chain. Attachments go first, because the
    /// records refer to them.
    pub async fn upload_closed(&mut self, directory: &Path, open: &[&str]) -> Result<(), Error> {
        if self.stored.is_none() {
            self.list_bucket().await?;
        }
        let mut files: Vec<_> = local(directory, String::new())
            .await?
            .into_iter()
            .filter_map(|file| Some((SegmentName::parse(&file.name)?, file.size)))
            .collect();
        files.sort();
        let is_closed = |at: usize| {
            let chain = &files[at].0.chain;
            !open.contains(&chain.as_str())
                || files.get(at + 1).is_some_and(|(next, _)| next.chain == *chain)
        };
        let (mut due, mut clashes) = (Vec::new(), Vec::new());
        for (segment, size) in (0..files.len())
            .filter(|at| is_closed(*at))
            .map(|at| &files[at])
            .filter(|(_, size)| *size > 0)
        {
            match self.size_of(&segment.to_string()) {
                None => due.push(segment.to_string()),
                Some(stored) if stored != *size => clashes.push(segment.to_string()),
                Some(_) => {}
            }
        }
        self.clashes = clashes;

        for kind in self.archive.attachments().filter(|_| !due.is_empty()) {
            let files = local(directory, format!("{}/", kind.directory())).await?;
            for hash in files.iter().filter_map(|file| kind.hash_of(&file.name)) {
                self.upload_once(directory, kind.path(hash), |bytes| {
                    Fingerprint::of(bytes) == hash
                })
                .await?;
            }
        }
        for name in due {
            self.upload_once(directory, name, |bytes| bytes.starts_with(br#"{"v":"#)).await?;
        }
        Ok(())
    }

    pub fn check_no_clash(&self) -> Result<(), Error> {
        self.clashes.first().map_or(Ok(()), |name| {
            Err(Error::Failed(format!("{name} has unexpected contents, or differs from its copy in the archive; run `nodeproof audit verify`")))
        })
    }

    pub async fn checkpoint(&self, chain: &str) -> Result<Option<Checkpoint>, Error> {
        let Archive { settings, s3, .. } = &self.archive;
        let json = s3
            .get(&format!("{}{}", settings.path, Checkpoint::path(chain)))
            .await
            .map_err(failed)?;
        Ok(json
            .and_then(|json| serde_json::from_slice(&json).ok())
            .filter(|one: &Checkpoint| one.is_genuine() && one.head.chain == chain))
    }

    /// Overwrites the chain's previous checkpoint. A bucket with Object Lock keeps the earlier ones
    /// as object versions.
    pub async fn upload_checkpoint(&self, checkpoint: &Checkpoint) -> Result<(), Error> {
        let json = serde_json::to_vec(checkpoint).expect("a checkpoint is plain data");
        self.put(&Checkpoint::path(&checkpoint.head.chain), &json).await
    }

    async fn list_bucket(&mut self) -> Result<(), Error> {
        let mut stored = HashMap::new();
        for directory in self
            .archive
            .attachments()
            .map(|kind| format!("{}/", kind.directory()))
            .chain([String::new()])
        {
            let objects = self.archive.objects(&directory).await?;
            stored.extend(
                objects
                    .into_iter()
                    .map(|object| (format!("{directory}{}", object.name), object.size)),
            );
        }
        (self.mode, self.stored) = (self.archive.lock().await?.1, Some(stored));
        Ok(())
    }

    fn size_of(&self, name: &str) -> Option<u64> {
        self.stored.as_ref()?.get(name).copied()
    }

    /// Uploads a file unless the bucket has it. An upload cannot be undone, so a file whose
    /// contents fail `is_ours` is skipped and reported.
    async fn upload_once(
        &mut self,
        directory: &Path,
        name: String,
        is_ours: impl Fn(&[u8]) -> bool,
    ) -> Result<(), Error> {
        if self.size_of(&name).is_some() {
            return Ok(());
        }
        let (path, mut bytes) = (directory.join(&name), Vec::new());
        let read = move || {
            no_links().open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes).map(|_| bytes)
        };
        match blocking(move || Ok(read())).await? {
            Ok(bytes) if bytes.len() as u64 <= MAX_BYTES && is_ours(&bytes) => {
                self.put(&name, &bytes).await?;
                self.stored.get_or_insert_default().insert(name, bytes.len() as u64);
            }
            _ => self.clashes.push(name),
        }
        Ok(())
    }

    async fn put(&self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let Archive { settings, s3, .. } = &self.archive;
        let lock =
            self.mode.map(|mode| Retention { mode, until: bucket_time() + settings.keep_for });
        s3.put(&format!("{}{name}", settings.path), bytes, lock).await.map_err(failed)
    }
}

#[expect(clippy::disallowed_methods, reason = "S3 compares these times with its own clock")]
fn bucket_time() -> Timestamp {
    Timestamp::now()
}

async fn local(top: &Path, directory: String) -> Result<Vec<FileInfo>, Error> {
    let top = Directory::at(top);
    blocking(move || Ok(top.list(&directory)?)).await
}

fn failed(cause: CallError) -> Error {
    Error::Temporary(cause.to_string())
}

fn unreadable(cause: impl std::fmt::Display) -> nodeproof_audit::Error {
    nodeproof_audit::Error::Archive(format!(
        "the archive: {cause}. To do without it, give --log DIR"
    ))
}
