//! What the ledger stores of a kOps node.

use jiff::Timestamp;
use nodeproof_protocol::Fingerprint;
use serde::{Deserialize, Serialize};

/// Marks a registration as made by the kOps listener. The `identity_key` of such a registration is
/// the hash of the keys that were last certified.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KopsRegistration {
    /// This is the instance's start time, as the cloud reported it at the join.
    pub started: Option<Timestamp>,
    /// The window for getting certificates opened at this time. Asking again does not move it.
    pub opened: Timestamp,
    /// The serial numbers are derived from this seed, so that the same keys get the same
    /// certificates again.
    pub seed: Fingerprint,
    /// This is true once the kubelet has created or updated its Node. It is kept here because a
    /// Node can be deleted.
    pub has_registered: bool,
}
