//! The embedded ledger. Admin commands open the same file while `serve` runs, so nothing is cached.

use std::fs::{DirBuilder, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::thread::JoinHandle;
use std::time::Duration;

use async_trait::async_trait;
use nodeproof_audit::Checkpoint;
use nodeproof_decision::Record;
use nodeproof_protocol::{Claim, Fingerprint, NodeName};
use rusqlite::{Connection, ErrorCode, OptionalExtension, TransactionBehavior};
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};

use super::{Error, Ledger, Revision, Stored, Swap};

const FORMAT_VERSION: i32 = 1;
/// "NPRF", so that another program's database is never taken for ours.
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

/// Callers past this many wait for room.
const QUEUE: usize = 1024;
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// The fields drop in order, so the reader closes last, and that folds the WAL into the file.
pub struct Sqlite {
    jobs: mpsc::Sender<Job>,
    _writer: Worker,
    queries: mpsc::Sender<Query>,
    _reader: Worker,
}

/// Waits for a thread, which ends once its queue is dropped.
struct Worker(Option<JoinHandle<()>>);

type Query = Box<dyn FnOnce(Result<&Connection, Error>) + Send>;

/// The database and its WAL, each with the device and inode that were opened.
struct Files([(PathBuf, Option<(u64, u64)>); 2]);

struct Job {
    swaps: Vec<Swap>,
    done: oneshot::Sender<Result<(), Error>>,
}

impl Sqlite {
    /// Makes the file first, if there is none, so that it has our mode and not SQLite's.
    pub fn create(path: &Path) -> Result<Self, Error> {
        if let Some(folder) = path.parent() {
            DirBuilder::new().recursive(true).mode(0o750).create(folder).map_err(failed)?;
        }
        if !path.exists() {
            OpenOptions::new().append(true).create(true).mode(0o600).open(path).map_err(failed)?;
        }
        Self::open(path)
    }

    pub fn open(path: &Path) -> Result<Self, Error> {
        let mut connection = connect(path)?;
        prepare(&mut connection)?;
        let reader = connect(path)?;
        // The WAL exists from the first read on.
        reader.pragma_query(None, "schema_version", |_| Ok(()))?;
        let files = Files::at(path).map_err(failed)?;
        let ((jobs, to_write), (queries, to_read)) = (mpsc::channel(QUEUE), mpsc::channel(QUEUE));
        let _writer = Worker(Some(std::thread::spawn(move || write(connection, to_write))));
        let _reader = Worker(Some(std::thread::spawn(move || read(&reader, &files, to_read))));
        Ok(Self { jobs, _writer, queries, _reader })
    }

    async fn get<T>(&self, kind: &'static str, key: String) -> Result<Stored<T>, Error>
    where
        T: DeserializeOwned + Default + Send + 'static,
    {
        self.read(move |db| {
            let sql = "SELECT revision, value FROM objects WHERE kind = ?1 AND key = ?2";
            let row = db.prepare_cached(sql)?.query_row((kind, key), |row| row.try_into());
            let Some::<(i64, String)>((revision, json)) = row.optional()? else {
                return Ok(Stored::default());
            };
            let value = serde_json::from_str(&json).map_err(failed)?;
            Ok(Stored { value, revision: Revision(Some(revision.to_string())) })
        })
        .await
    }

    async fn all<K, T>(&self, kind: &'static str) -> Result<Vec<(K, T)>, Error>
    where
        K: FromStr<Err: ToString> + Send + 'static,
        T: DeserializeOwned + Send + 'static,
    {
        self.read(move |db| {
            let mut all =
                db.prepare("SELECT key, value FROM objects WHERE kind = ?1 ORDER BY key")?;
            let parse = |row: rusqlite::Result<(String, String)>| {
                let (key, json) = row?;
                Ok((key.parse().map_err(failed)?, serde_json::from_str(&json).map_err(failed)?))
            };
            all.query_map([kind], |row| row.try_into())?.map(parse).collect()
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

    async fn holder(&self, name: &NodeName) -> Result<Stored<Option<Claim>>, Error> {
        self.get(NAME, name.to_string()).await
    }

    async fn tpm_holder(&self, key: Fingerprint) -> Result<Stored<Option<Claim>>, Error> {
        self.get(TPM, key.to_string()).await
    }

    async fn records(&self) -> Result<Vec<(Claim, Record)>, Error> {
        self.all(INSTANCE).await
    }

    async fn checkpoint(&self, chain: &str) -> Result<Stored<Option<Checkpoint>>, Error> {
        self.get(CHECKPOINT, chain.into()).await
    }

    async fn checkpoints(&self) -> Result<Vec<Checkpoint>, Error> {
        Ok(self.all::<String, _>(CHECKPOINT).await?.into_iter().map(|(_, one)| one).collect())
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
    fn at(path: &Path) -> std::io::Result<Self> {
        // SQLite puts the WAL beside a link's target.
        let mut wal = path.canonicalize()?.into_os_string();
        wal.push("-wal");
        Ok(Self([path.to_owned(), wal.into()].map(|path| (path.clone(), identity(&path)))))
    }

    /// Commands would write a revocation to the new file, and this process would never see it.
    fn check_in_place(&self) -> Result<(), Error> {
        if self.0.iter().all(|(path, opened)| identity(path) == *opened) {
            return Ok(());
        }
        Err(failed("its file was moved or replaced while in use; restart the verifier"))
    }
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|file| (file.dev(), file.ino()))
}

fn connect(path: &Path) -> Result<Connection, Error> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.pragma_update(None, "synchronous", "FULL")?;
    Ok(connection)
}

/// Sets up an empty file, and refuses to touch one that is not a ledger of this format.
fn prepare(connection: &mut Connection) -> Result<(), Error> {
    let setup = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let pragma = |name| setup.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    match (pragma("application_id")?, pragma("user_version")?, pragma("schema_version")?) {
        (0, 0, 0) => {
            setup.execute_batch(SCHEMA)?;
            setup.pragma_update(None, "application_id", APPLICATION_ID)?;
            setup.pragma_update(None, "user_version", FORMAT_VERSION)?;
        }
        (APPLICATION_ID, FORMAT_VERSION, _) => {}
        (APPLICATION_ID, version, _) => {
            return Err(failed(format!("it has format version {version}; use a newer release")));
        }
        _ => return Err(failed("this is another program's database; give `ledger` a new path")),
    }
    setup.commit()?;
    Ok(connection.pragma_update(None, "journal_mode", "WAL")?)
}

/// One thread for all, as a storm would otherwise start hundreds that wait for each other. Queries
/// that wait together share a snapshot, which is taken after the last of them was made.
fn read(connection: &Connection, files: &Files, mut queries: mpsc::Receiver<Query>) {
    let mut batch = Vec::new();
    while queries.blocking_recv_many(&mut batch, QUEUE) > 0 {
        let snapshot =
            files.check_in_place().and_then(|()| Ok(connection.unchecked_transaction()?));
        batch.drain(..).for_each(|query| query(snapshot.as_deref().map_err(Error::clone)));
    }
}

/// Group commit: the jobs that wait at one moment share one transaction and one fsync.
fn write(mut connection: Connection, mut jobs: mpsc::Receiver<Job>) {
    let mut batch = Vec::new();
    while jobs.blocking_recv_many(&mut batch, QUEUE) > 0 {
        let results =
            commit(&mut connection, &batch).unwrap_or_else(|error| vec![Err(error); batch.len()]);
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
    // A new row starts anywhere, so that one which was deleted and made again repeats no revision.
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
                failed(format!("{cause}; restore it as docs/recovery.md says"))
            }
            _ => failed(cause),
        }
    }
}
