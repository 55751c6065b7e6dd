//! The audit log is a series of JSON lines. Each record is signed and contains the hash of the
//! previous record.
//!
//! Each writer has its own chain, stored in numbered files. [`Log::record`] returns a [`Receipt`]
//! only once the record is on disk. [`Sources`] reads chains back from directories and archives,
//! and [`Sources::verify`] finds the first record that was edited, removed, moved or forged.
//! [`query`] builds queries, reports and exports from those records. `docs/audit.md` describes
//! the format and what it can prove.

mod attachment;
mod attempt;
mod authentic;
mod chain;
mod checkpoint;
mod cloud;
mod error;
mod event;
pub mod query;

mod head;
mod key;
mod line;
mod log;
mod newest;
mod read;
mod receipt;
mod record;
mod retention;
mod segment;
mod sources;
mod stage;
mod verify;

pub use attachment::{Attachment, PolicySnapshot};
pub use attempt::{Attempt, Checks, Step, TpmEvidence};
pub use authentic::{Gap, SignedChain};
pub use chain::{Chain, LogDir, Role};
pub use checkpoint::Checkpoint;
pub use cloud::Cloud;
pub use error::{Damage, Error};
pub use event::{
    AttestationChange, AttestationEvidence, Denied, Event, IssuedCertificate, Operator, PendingTpm,
    RegistrationDetails, Signing,
};

pub use head::Head;
pub use key::{PublicKey, Signer};
pub use line::{FORMAT_VERSION, WriterInfo, ascii};
pub use log::{Failure, Log};
pub use read::{Cursor, Prefilter};
pub use receipt::{Audited, CsrApproval, JoinIntent, JoinResult, Receipt};
pub use record::Record;
pub use segment::SegmentName;
pub use sources::{Directory, FileInfo, Progress, Segment, Sources, Store};
pub use stage::{Lookup, Stage};
pub use verify::{ChainReport, Expected, Trust};
