//! The facts that the verifier reads for the last checks of a join.

use std::time::Duration;

use jiff::Timestamp;
use nodeproof_protocol::{AgentVersion, Fingerprint};
use rustls_pki_types::CertificateDer;

use crate::{Gone, Outage, Owner, Record};

/// Holds the current state of the ledger and the cluster, against which a join is checked.
pub struct JoinContext<'a> {
    /// This machine's record is empty if the ledger has never seen the machine.
    pub record: Record,
    /// This is the current owner of the node's name.
    pub owner: Option<Owner>,
    /// This is set if the provider shows that the name's owner no longer exists.
    pub gone: Option<Gone>,
    /// These are other inventory machines that the caller might really be. Only a first join reads
    /// them.
    pub others: Vec<Owner>,
    /// This is true if a Node object of that name exists. Only a first join reads it.
    pub has_node: bool,
    pub cluster_ca: &'a [CertificateDer<'a>],
    /// The CA pins that the grant announces, besides the one of the join CA that signs.
    pub announced_pins: &'a [Fingerprint],
    pub tpm: TpmContext,
    pub lease: LeaseContext,
    pub agent_version: Option<AgentVersion>,
    pub outages: Vec<Outage>,
    /// This is the longest lifetime of a client certificate. It is set if kubelets renew their own.
    pub kubelet_lifetime: Option<Duration>,
    pub now: Timestamp,
}

/// Holds what the cloud and the ledger say about the endorsement key that was offered.
#[derive(Default)]
pub struct TpmContext {
    /// The cloud reports this key for the instance, as a SubjectPublicKeyInfo.
    pub reported: Option<Vec<u8>>,
    pub owner: Option<Owner>,
    /// This is set if the provider shows that the key's owner no longer exists.
    pub gone: Option<Gone>,
}

/// Says who else may have the address that a machine with a subnet asks from.
#[derive(Default)]
pub struct LeaseContext {
    /// The control plane, or an inventory entry, has this address for good.
    pub reserved_for: Option<String>,
    /// These machines last joined at this address.
    pub holders: Vec<Owner>,
}
