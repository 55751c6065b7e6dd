//! [`Damage`] describes what is wrong with a log's contents, and [`Error`] a failure to access it.

use std::io;
use std::path::{Path, PathBuf};

use serde::Serialize;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("audit log {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("another process is writing {}; each verifier needs its own state directory", path.display())]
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
    /// The archive could not be read. A retry may succeed.
    #[error("{0}")]
    Archive(String),
}

/// Each message completes a sentence about one record, such as "line 7 was edited".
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
    #[error(
        "belongs to another chain: files were concatenated or renamed, or this is a query's output"
    )]
    OtherChain,
    #[error("differs from {copy}, which should be a copy of the same file")]
    CopiesDiffer { copy: String },
    #[error("comes after the saved head (record {head}), so that head cannot verify it")]
    HeadRemoved { head: u64 },
    #[error("has no signature")]
    Unsigned,
    #[error("was forged: its hash matches, but this chain's key did not sign it")]
    Forged,
    #[error("is signed by an unknown key: add its replica's audit.pub, or do not trust it")]
    UnknownKey,
    #[error("is record {found}: records were removed, repeated or moved")]
    OutOfOrder { found: u64 },
    #[error("does not follow the record before it: one of the two was replaced")]
    BrokenLink,
    #[error("is record {found}, and retention did not remove those before it: a file is missing")]
    StartMissing { found: u64 },
    #[error("is incomplete, although its file was closed: the file was truncated")]
    CutInside,
    #[error("differs from the saved head: the chain was rewritten up to here")]
    Rewritten,
    #[error("is missing: the saved head is at record {head}")]
    CutShort { head: u64 },
    #[error("says that the chain had lost record {head}, which was its saved head")]
    Lost { head: u64 },
    #[error(
        "says that the file ended in bytes which no crash could have left; this record contains those bytes"
    )]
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

impl From<Error> for nodeproof_system::Error {
    fn from(error: Error) -> Self {
        let is_retryable =
            error.is_disk_full() || matches!(error, Error::Archive(_) | Error::Busy { .. });
        let text = nodeproof_protocol::printable(&error.to_string());
        if is_retryable { Self::Temporary(text) } else { Self::Usage(text) }
    }
}
