//! [`Record`] is a record of any event, as it is read back. It tolerates events and fields that
//! later releases add.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use nodeproof_decision::{Prior, Voucher};
use nodeproof_protocol::Fingerprint;
use serde::Deserialize;

use crate::{Checks, Cloud, Head, IssuedCertificate, Pinned, TpmEvidence};

/// [`Event`](crate::Event) documents the fields. An attacker may control any of the strings.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Record {
    pub chain: String,
    pub seq: u64,
    pub id: String,
    pub time: Timestamp,
    pub event: String,
    pub replica: String,
    pub version: String,
    pub policy: Option<Fingerprint>,

    pub source: Option<SocketAddr>,
    pub step: String,
    pub proven: bool,
    pub instance: Option<String>,
    pub agent_version: Option<String>,
    pub identity_key: Option<Fingerprint>,
    pub evidence: Option<String>,
    pub node: Option<String>,
    pub group: Option<String>,
    pub callback: Option<SocketAddr>,
    pub kops: Option<String>,
    pub cloud: Option<Box<Cloud>>,
    pub ledger: Prior,
    pub offers_tpm: bool,
    pub tpm: Option<Box<TpmEvidence>>,
    pub checks: Checks,

    pub first_join: bool,
    pub new_identity_key: bool,
    pub replaces: Option<String>,
    pub adopts: Option<IssuedCertificate>,
    pub certificates: Vec<IssuedCertificate>,
    pub certificate: Option<IssuedCertificate>,
    pub token_id: Option<String>,
    pub findings: Vec<String>,
    pub pinned: Option<Pinned>,
    pub reason: Option<String>,
    pub detail: String,

    pub count: u64,
    pub by_reason: BTreeMap<String, u64>,
    pub by_source: BTreeMap<IpAddr, u64>,
    pub by_instance: BTreeMap<String, u64>,

    pub user: Option<String>,
    pub kubernetes_user: Option<String>,
    pub action: String,
    pub note: Option<String>,
    pub address: Option<IpAddr>,
    pub endorsement_key: Option<Fingerprint>,
    pub gate: String,
    pub usage: String,
    pub credential: Option<Fingerprint>,
    pub enforced: bool,
    pub labels: BTreeMap<String, Option<String>>,

    pub nodes: u64,
    pub changes: BTreeMap<String, String>,
    pub records: u64,
    pub gaps: Vec<String>,
    pub failure: String,
    pub by_a_crash: bool,
    pub head: Option<Head>,
    pub through: Option<Head>,
}

impl Record {
    pub fn parse(line: &[u8]) -> Option<Self> {
        serde_json::from_str(str::from_utf8(line).ok()?).ok()
    }

    /// Returns the node's name, or the claimed instance if the name is not known.
    pub fn subject(&self) -> Option<&str> {
        let pinned = self.ledger.name.as_ref().map(|name| name.as_str());
        self.node.as_deref().or(pinned).or(self.instance.as_deref())
    }

    /// Returns the certificates that this record issues or adopts.
    pub fn all_certificates(&self) -> impl Iterator<Item = &IssuedCertificate> {
        self.certificates.iter().chain(&self.certificate).chain(&self.adopts)
    }

    /// Returns the strongest evidence that tied the caller to its machine, as the Node's label
    /// names it.
    pub fn attestation(&self) -> &'static str {
        let trust = self.tpm.as_ref().and_then(|tpm| tpm.trust);
        let voucher = self.cloud.as_ref().and_then(|cloud| cloud.voucher.as_ref());
        if self.kops.is_some() {
            "kops"
        } else {
            voucher.unwrap_or(&Voucher::Nobody).attestation(trust)
        }
    }
}
