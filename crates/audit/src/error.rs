//! What can be wrong with a log, and with reaching one.

use std::io;
use std::path::{Path, PathBuf};

use serde::Serialize;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("audit log {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("another process is writing {}; each verifier needs its own state folder", path.display())]
    InUse { path: PathBuf },
    #[error(
        "the last record of {} {damage}. Keep the file as evidence, and move the audit key away: \
         a new chain will start",
        path.display()
    )]
    Damaged { path: PathBuf, damage: Damage },
    #[error("another command has held {} for too long; end it", path.display())]
    Busy { path: PathBuf },
    #[error("{}: expected {wanted}", path.display())]
    Key { path: PathBuf, wanted: &'static str },
    /// It may answer later.
    #[error("{0}")]
    Archive(String),
}

/// Each reads as what is said of one record.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Damage {
    #[error("is not an audit record")]
    NotARecord,
    #[error("has format version {version}, which this release does not know")]
    UnknownVersion { version: u32 },
    #[error("was edited: it does not match its hash")]
    Edited,
    #[error(
        "has a CRLF or a byte order mark, so it was changed on its way; copy the file as binary"
    )]
    Reencoded,
    #[error("is of another chain: files were joined or renamed, or this is a query's output")]
    OtherChain,
    #[error("is not as in {copy}, which is meant to be the same file")]
    CopiesDiffer { copy: String },
    #[error("comes after the head that was kept, at record {head}, so that proves nothing of it")]
    HeadRemoved { head: u64 },
    #[error("has no signature")]
    Unsigned,
    #[error("was forged: its hash fits, but this chain's key did not sign it")]
    Forged,
    #[error("is signed by no key that was given: add its replica's audit.pub, or distrust it")]
    UnknownKey,
    #[error("is record {found}: records were removed, repeated or moved")]
    OutOfOrder { found: u64 },
    #[error("does not follow the record before it: one of the two was replaced")]
    BrokenLink,
    #[error("is record {found}, and retention did not remove those before it: a file is missing")]
    StartMissing { found: u64 },
    #[error("breaks off, in a file that was closed: it was cut")]
    CutInside,
    #[error("differs from the head that was kept: the chain was written anew up to here")]
    Rewritten,
    #[error("is missing: the head that was kept is at record {head}")]
    CutShort { head: u64 },
    #[error("says that the chain had lost record {head}, which was kept as its head")]
    Lost { head: u64 },
    #[error("says that the file ended in bytes which no crash could have left; it holds them")]
    WrittenOver,
}

impl Error {
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    pub fn is_disk_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
    }
}
