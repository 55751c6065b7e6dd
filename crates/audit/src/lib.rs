//! The audit log: JSON lines in which each record is signed, and holds the hash of the one before it.
//!
//! Each writer has a chain of its own, in numbered files. [`Log::append`] returns a [`Receipt`] only
//! once the record is on disk. [`Sources`] reads chains back from folders and archives, and
//! [`Sources::verify`] finds the first record that was edited, removed, moved or forged. Everything in
//! [`answers`] is made from what it reads. `docs/audit.md` has the format and what it can prove.

pub mod answers;
mod attachment;
mod attempt;
mod authentic;
mod chain;
mod checkpoint;
mod cloud;
mod error;
mod event;
mod files;
mod key;
mod line;
mod log;
mod read;
mod record;
mod retention;
mod segment;
mod sources;
mod verify;

pub use attachment::{Attachment, Terms};
pub use attempt::{Attempt, Checks, Step, TpmEvidence};
pub use authentic::{Gap, SignedChain};
pub use chain::{Chain, Home, Role};
pub use checkpoint::Checkpoint;
pub use cloud::Cloud;
pub use error::{Damage, Error};
pub use event::{Denied, Event, IssuedCertificate, Operator, Pinned, Signing};
pub use files::{no_links, preallocate, write_whole};
pub use key::{PublicKey, Signer};
pub use line::{FORMAT_VERSION, Head, Stamp, ascii};
pub use log::{Failure, Log, Receipt};
pub use read::{Cursor, Sieve};
pub use record::Record;
pub use segment::SegmentName;
pub use sources::{Folder, Listed, Progress, Segment, Sources, Store};
pub use verify::{ChainReport, Expected, Trust};
