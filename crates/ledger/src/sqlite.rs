//! The embedded ledger. Admin commands open the same file while `serve` runs, so nothing is cached.

use std::collections::HashMap;
use std::fs::{DirBuilder, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use async_trait::async_trait;
use nodeproof_audit::Checkpoint;
use nodeproof_decision::{Lock, Record};
use nodeproof_protocol::{Claim, Fingerprint, NodeName, printable};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, Row, TransactionBehavior};
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};

use crate::{Error, Ledger, Listing, Revision, Stored, Swap, reserve};

const FORMAT_VERSION: i32 = 1;
/// This spells "NPRF". It keeps another program's database from being mistaken for a ledger.
const APPLICATION_ID: i32 = 0x4e50_5246;
/// Values are JSON.
const SCHEMA: &str = "CREATE TABLE objects (
    kind TEXT NOT NULL, key TEXT NOT NULL, revision INTEGER NOT NULL, value TEXT NOT NULL,
    PRIMARY KEY (kind, key)
) STRICT";
const INSTANCE: &str = "instance";
const NAME: &str = "name";
const TPM: &str = "tpm";
const CHECKPOINT: &str = "checkpoint";

/// A queue holds this many requests. Further callers wait.
const QUEUE: usize = 1024;
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// The fields drop in order, so the reader closes last, which merges the WAL into the file.
pub struct Sqlite {
    jobs: mpsc::Sender<Job>,
    _writer: Worker,
    queries: mpsc::Sender<Query>,
    _reader: Worker,
}

/// Joins its thread when dropped. The thread ends once its queue is dropped.
struct Worker(Option<JoinHandle<()>>);

type Query = Box<dyn FnOnce(Result<&Connection, Error>) + Send>;

/// Holds the paths of the database, its WAL and its shared memory file, each with the device and
/// inode that were opened.
struct Files([(PathBuf, Option<(u64, u64)>); 3]);

/// Wraps a connection that is used only while the files that it opened are still in place.
#[derive(Clone)]
struct Database {
    connection: Arc<Mutex<Connection>>,
    files: Arc<Files>,
}

/// Says whether other processes can use the database at the same time, which needs a shared memory
/// file.
#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    Always,
    UnlessDiskIsFull,
}

struct Job {
    swaps: Vec<Swap>,
    done: oneshot::Sender<Result<(), Error>>,
}

impl Sqlite {
    /// Creates the file first, if there is none, so that it gets mode 0600 instead of SQLite's
    /// default.
    pub fn create(path: &Path) -> Result<Self, Error> {
        if let Some(directory) = path.parent() {
            DirBuilder::new().recursive(true).mode(0o750).create(directory).map_err(failed)?;
        }
        if !path.exists() {
            OpenOptions::new().append(true).create(true).mode(0o600).open(path).map_err(failed)?;
        }
        // The length is checked here because SQLite treats a one-byte file as empty, although such
        // a file is a truncated ledger.
        if path.metadata().map_err(failed)?.len() == 0 {
            initialise(&mut connect(path, "NORMAL")?)?;
        }
        Self::open(path, Sharing::Always)
    }

    pub fn open(path: &Path, sharing: Sharing) -> Result<Self, Error> {
        let _sqlite_makes_its_own = reserve::link_as_wal(path, &side_file(path, "-wal")?);
        let (writer, reader) = match connect(path, "NORMAL") {
            Err(cause) if sharing == Sharing::UnlessDiskIsFull && may_be_a_full_disk(&cause) => {
                let only = Arc::new(Mutex::new(connect(path, "EXCLUSIVE")?));
                (only.clone(), only)
            }
            first => (Arc::new(first?.into()), Arc::new(connect(path, "NORMAL")?.into())),
        };
        check_intact(&lock(&writer), path)?;
        // The WAL exists from a connection's first read on.
        schema_version(&lock(&reader))?;
        let files = Arc::new(Files::at(path)?);
        let [writer, reader] =
            [writer, reader].map(|connection| Database { connection, files: files.clone() });
        let ((jobs, to_write), (queries, to_read)) = (mpsc::channel(QUEUE), mpsc::channel(QUEUE));
        let _writer = Worker(Some(std::thread::spawn(move || write(&writer, to_write))));
        let _reader = Worker(Some(std::thread::spawn(move || read(&reader, to_read))));
        Ok(Self { jobs, _writer, queries, _reader })
    }

    async fn get<T>(&self, kind: &'static str, key: String) -> Result<Stored<T>, Error>
    where
        T: DeserializeOwned + Default + Send + 'static,
    {
        self.read(move |db| {
            let sql = "SELECT key, revision, value FROM objects WHERE kind = ?1 AND key = ?2";
            let mut one = db.prepare_cached(sql)?;
            let found =
                one.query_row((kind, key), |row| parse::<String, T>(kind, row)).optional()?;
            found.map_or_else(|| Ok(Stored::default()), |parsed| Ok(parsed?.1))
        })
        .await
    }

    /// Returns a result for each row, so that a damaged row does not hide the others.
    async fn all<K, T>(&self, kind: &'static str) -> Result<Vec<Result<(K, T), Error>>, Error>
    where
        K: FromStr + Send + 'static,
        T: DeserializeOwned + Send + 'static,
    {
        self.read(move |db| {
            let sql = "SELECT key, revision, value FROM objects WHERE kind = ?1 ORDER BY key";
            let value = |row: &Row| Ok(parse(kind, row)?.map(|(key, stored)| (key, stored.value)));
            Ok(db.prepare(sql)?.query_map([kind], value)?.collect::<Result<_, _>>()?)
        })
        .await
    }

    async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (done, result) = oneshot::channel();
        let query: Query = Box::new(move |db| drop(done.send(db.and_then(query))));
        self.queries.send(query).await.map_err(failed)?;
        result.await.map_err(failed)?
    }
}

#[async_trait]
impl Ledger for Sqlite {
    async fn record(&self, instance: &Claim) -> Result<Stored<Record>, Error> {
        self.get(INSTANCE, instance.to_string()).await
    }

    async fn owner(&self, name: &NodeName) -> Result<Stored<Option<Claim>>, Error> {
        self.get(NAME, name.to_string()).await
    }

    async fn tpm_owner(&self, key: Fingerprint) -> Result<Stored<Option<Claim>>, Error> {
        self.get(TPM, key.to_string()).await
    }

    async fn listing(&self) -> Result<Listing, Error> {
        Ok(self.all(INSTANCE).await?.into_iter().collect())
    }

    async fn locks(&self) -> Result<HashMap<Lock, Claim>, Error> {
        let names = self.all(NAME).await?.into_iter().flatten();
        let tpms = self.all(TPM).await?.into_iter().flatten();
        let names = names.map(|(name, owner)| (Lock::Name(name), owner));
        let all = names.chain(tpms.map(|(key, owner)| (Lock::Tpm(key), owner)));
        Ok(all.filter_map(|(lock, owner): (_, Option<Claim>)| Some((lock, owner?))).collect())
    }

    /// SQLite raises the schema's version when it restores a backup into an open database.
    async fn epoch(&self) -> Result<u64, Error> {
        self.read(|db| Ok(schema_version(db)?.into())).await
    }

    async fn checkpoint(&self, chain: &str) -> Result<Stored<Option<Checkpoint>>, Error> {
        self.get(CHECKPOINT, chain.into()).await
    }

    async fn checkpoints(&self) -> Result<Vec<Checkpoint>, Error> {
        self.all::<String, _>(CHECKPOINT).await?.into_iter().map(|row| Ok(row?.1)).collect()
    }

    async fn swap(&self, swaps: Vec<Swap>) -> Result<(), Error> {
        let (done, result) = oneshot::channel();
        self.jobs.send(Job { swaps, done }).await.map_err(failed)?;
        result.await.map_err(failed)?
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.take().map(JoinHandle::join);
    }
}

impl Files {
    fn at(path: &Path) -> Result<Self, Error> {
        let all = [path.to_owned(), side_file(path, "-wal")?, side_file(path, "-shm")?];
        Ok(Self(all.map(|path| (path.clone(), identity(&path)))))
    }

    fn displaced(&self) -> Option<&Path> {
        self.0.iter().find(|(path, opened)| identity(path) != *opened).map(|(path, _)| &**path)
    }
}

impl Database {
    /// Fails if a file was moved or replaced. Commands would write a revocation to the new file,
    /// and this process would never see it.
    fn lock(&self) -> Result<MutexGuard<'_, Connection>, Error> {
        let Some(path) = self.files.displaced() else { return Ok(lock(&self.connection)) };
        let path = path.display();
        Err(failed(format!("{path} was moved or replaced while in use; restart the verifier")))
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // Closing would copy this process's outdated view of the WAL, and then delete the WAL.
        if self.files.displaced().is_some() {
            let _ = lock(&self.connection)
                .set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
        }
    }
}

fn lock(connection: &Mutex<Connection>) -> MutexGuard<'_, Connection> {
    connection.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the path of the WAL or shared memory file. If `path` is a symbolic link, SQLite puts
/// these files beside its target.
pub(super) fn side_file(path: &Path, suffix: &str) -> Result<PathBuf, Error> {
    let mut name = path.canonicalize().map_err(failed)?.into_os_string();
    name.push(suffix);
    Ok(name.into())
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|file| (file.dev(), file.ino()))
}

fn connect(path: &Path, locking_mode: &str) -> rusqlite::Result<Connection> {
    let connection =
        Connection::open_with_flags(path, OpenFlags::default() - OpenFlags::SQLITE_OPEN_CREATE)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.pragma_update(None, "locking_mode", locking_mode)?;
    connection.pragma_update(None, "synchronous", "FULL")?;
    schema_version(&connection)?;
    Ok(connection)
}

fn may_be_a_full_disk(cause: &rusqlite::Error) -> bool {
    use ErrorCode::{CannotOpen, DiskFull, SystemIoFailure};
    matches!(cause.sqlite_error_code(), Some(CannotOpen | DiskFull | SystemIoFailure))
}

fn schema_version(db: &Connection) -> rusqlite::Result<u32> {
    db.prepare_cached("PRAGMA schema_version")?.query_row([], |row| row.get(0))
}

fn initialise(connection: &mut Connection) -> rusqlite::Result<()> {
    let setup = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // Another process may have created the schema first.
    if schema_version(&setup)? == 0 {
        setup.execute_batch(SCHEMA)?;
        setup.pragma_update(None, "application_id", APPLICATION_ID)?;
        setup.pragma_update(None, "user_version", FORMAT_VERSION)?;
    }
    setup.commit()
}

/// Refuses a file that is not an intact ledger of this format, and leaves that file unchanged.
fn check_intact(db: &Connection, path: &Path) -> Result<(), Error> {
    let pragma = |name| db.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    let is_cut = path.metadata().map_err(failed)?.len() % pragma("page_size")? as u64 != 0;
    match (pragma("application_id")?, pragma("user_version")?) {
        (APPLICATION_ID, FORMAT_VERSION) if !is_cut => {}
        (APPLICATION_ID, FORMAT_VERSION) => {
            return Err(Error::DamagedFile("its end is missing".into()));
        }
        (APPLICATION_ID, version) => {
            return Err(failed(format!("it has format version {version}; use a newer release")));
        }
        _ if schema_version(db)? == 0 => return Err(Error::DamagedFile("it is empty".into())),
        _ => return Err(failed("this is another program's database; give `ledger` a new path")),
    }
    // A damaged index can hide every row with no error.
    let verdict: String = db.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
    if verdict != "ok" {
        return Err(Error::DamagedFile(printable(&verdict)));
    }
    Ok(db.pragma_update(None, "journal_mode", "WAL")?)
}

/// The outer error concerns the database, and the inner error concerns only this row.
fn parse<K: FromStr, T: DeserializeOwned>(
    kind: &str,
    row: &Row,
) -> rusqlite::Result<Result<(K, Stored<T>), Error>> {
    let key = String::from_utf8_lossy(row.get_ref(0)?.as_bytes()?);
    let revision = Revision(Some(row.get::<_, i64>(1)?.to_string()));
    Ok(match (key.parse(), serde_json::from_slice(row.get_ref(2)?.as_bytes()?)) {
        (Ok(key), Ok(value)) => Ok((key, Stored { value, revision })),
        _ => Err(Error::DamagedObject {
            object: format!("{kind} record {}", printable(&key)),
            instance: key.parse().ok(),
            revision,
        }),
    })
}

/// Runs all queries on one thread, because a burst of joins would otherwise start hundreds of
/// threads that wait for each other. Queries that wait together share a snapshot, which is taken
/// after the last of them was made.
fn read(database: &Database, mut queries: mpsc::Receiver<Query>) {
    let mut batch = Vec::new();
    while queries.blocking_recv_many(&mut batch, QUEUE) > 0 {
        let connection = database.lock();
        let snapshot = connection
            .as_ref()
            .map_err(Error::clone)
            .and_then(|db| Ok(db.unchecked_transaction()?));
        batch.drain(..).for_each(|query| query(snapshot.as_deref().map_err(Error::clone)));
    }
}

/// Group commit: the jobs that wait at one moment share one transaction and one fsync.
fn write(database: &Database, mut jobs: mpsc::Receiver<Job>) {
    let mut batch = Vec::new();
    while jobs.blocking_recv_many(&mut batch, QUEUE) > 0 {
        let results = database
            .lock()
            .and_then(|mut db| commit(&mut db, &batch))
            .unwrap_or_else(|error| vec![Err(error); batch.len()]);
        for (job, result) in batch.drain(..).zip(results) {
            // A caller that has left needs no answer.
            let _ = job.done.send(result);
        }
    }
}

fn commit(connection: &mut Connection, batch: &[Job]) -> Result<Vec<Result<(), Error>>, Error> {
    let mut transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let mut results = Vec::new();
    for job in batch {
        let savepoint = transaction.savepoint()?;
        let result = job.swaps.iter().try_for_each(|swap| apply(&savepoint, swap));
        match result {
            Ok(()) => savepoint.commit()?,
            Err(Error::Conflict) => savepoint.finish()?,
            Err(failure) => return Err(failure),
        }
        results.push(result);
    }
    transaction.commit()?;
    Ok(results)
}

fn apply(db: &Connection, swap: &Swap) -> Result<(), Error> {
    let (kind, key, Revision(from), json) = match swap {
        Swap::Record { instance, from, to } => {
            (INSTANCE, instance.to_string(), from, to.as_ref().map(serde_json::to_string))
        }
        Swap::Tpm { key, from, to } => {
            (TPM, key.to_string(), from, to.as_ref().map(serde_json::to_string))
        }
        Swap::Checkpoint { chain, from, to } => {
            (CHECKPOINT, chain.clone(), from, to.as_ref().map(serde_json::to_string))
        }
        Swap::Name { name, from, to } => {
            (NAME, name.to_string(), from, to.as_ref().map(serde_json::to_string))
        }
    };
    let from = from.as_deref().map(str::parse::<i64>).transpose().map_err(failed)?;
    let sql = "SELECT revision FROM objects WHERE kind = ?1 AND key = ?2";
    if db.prepare_cached(sql)?.query_row((kind, &key), |row| row.get(0)).optional()? != from {
        return Err(Error::Conflict);
    }
    // A new row starts at a random revision, so that a row that is deleted and created again
    // repeats no revision.
    let revision = from.map_or_else(|| fastrand::i64(1..i64::MAX / 2), |from| from + 1);
    match json.transpose().map_err(failed)? {
        Some(json) => db
            .prepare_cached("REPLACE INTO objects VALUES (?1, ?2, ?3, ?4)")?
            .execute((kind, key, revision, json))?,
        None => db
            .prepare_cached("DELETE FROM objects WHERE kind = ?1 AND key = ?2")?
            .execute((kind, key))?,
    };
    Ok(())
}

fn failed(cause: impl ToString) -> Error {
    Error::Failed(cause.to_string())
}

impl From<rusqlite::Error> for Error {
    fn from(cause: rusqlite::Error) -> Self {
        match cause.sqlite_error_code() {
            Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => {
                Self::DamagedFile(cause.to_string())
            }
            _ => failed(cause),
        }
    }
}
