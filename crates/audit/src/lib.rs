//! The audit log: JSON lines in which each record holds the hash of the one before it.
//!
//! A folder holds one chain per writer, so that writers never share a file. [`Log::append`]
//! returns a [`Receipt`] only once the record is on disk, and [`verify`] finds the first record
//! that was edited, removed or moved. `docs/audit.md` has the format and what it can prove.

mod chain;
mod event;
mod line;
mod log;
mod verify;

pub use chain::{Chain, Error};
pub use event::{
    Attempt, Denied, Event, IssuedCertificate, RefusedBoot, Signing, Step, TpmEvidence,
};
pub use line::{FORMAT_VERSION, Head};
pub use log::{Log, Receipt};
pub use verify::{ChainReport, Damage, files, verify};
