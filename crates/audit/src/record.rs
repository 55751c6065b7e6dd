//! A record as it is read back: the same [`Event`] that was written, and the fields around it.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use jiff::Timestamp;
use nodeproof_decision::{Action, EvidenceKind};
use nodeproof_protocol::{Fingerprint, NodeName};
use serde::Deserialize;

use crate::{Attempt, Cloud, Denied, Event, IssuedCertificate, Operator, Signing, TpmEvidence};

/// Any text in a record may be an attacker's.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Record {
    pub chain: String,
    pub seq: u64,
    pub id: String,
    pub time: Timestamp,
    /// The event's name, which an [`Event::Unknown`] has too.
    #[serde(rename = "event")]
    pub name: String,
    #[serde(skip)]
    pub event: Event,
    pub replica: String,
    pub version: String,
    pub policy: Option<Fingerprint>,
    /// The machine that an [`Event::Unknown`] is about, if it names one as other events do.
    #[serde(skip)]
    unknown: Subject,
}

#[derive(Debug, Clone, Default, Deserialize)]
struct Subject {
    instance: Option<String>,
    node: Option<String>,
}

impl Record {
    /// Fields of later releases are ignored.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let line = str::from_utf8(line).ok()?;
        let mut record: Self = serde_json::from_str(line).ok()?;
        if Event::NAMES.contains(&record.name.as_str()) {
            record.event = serde_json::from_str(line).ok()?;
        } else {
            record.unknown = serde_json::from_str(line).unwrap_or_default();
        }
        Some(record)
    }

    /// Returns the node's name or, while that is not known, the instance that was claimed.
    pub fn subject(&self) -> Option<&str> {
        let registered = self.attempt().and_then(|attempt| attempt.ledger.name.as_ref());
        self.node().or(registered.map(NodeName::as_str)).or(self.instance())
    }

    pub fn attempt(&self) -> Option<&Attempt> {
        match &self.event {
            Event::Admitted { attempt, .. }
            | Event::Joined { attempt, .. }
            | Event::Configured { attempt }
            | Event::Rebooted { attempt }
            | Event::Refused { attempt, .. }
            | Event::Abandoned { attempt } => Some(attempt),
            _ => None,
        }
    }

    pub fn instance(&self) -> Option<&str> {
        match &self.event {
            Event::Approved(signing) | Event::Issued { signing, .. } => signing.instance.as_deref(),
            Event::Collected { instance, .. }
            | Event::ListingChanged { instance, .. }
            | Event::Operator { instance, .. } => Some(instance),
            Event::AttestationChanged(change) => Some(&change.instance),
            Event::Unknown => self.unknown.instance.as_deref(),
            _ => self.attempt()?.instance.as_deref(),
        }
    }

    pub fn node(&self) -> Option<&str> {
        let node = match &self.event {
            Event::Approved(Signing { node, .. })
            | Event::Issued { signing: Signing { node, .. }, .. }
            | Event::Published { node, .. } => node,
            Event::Denied { denied: Denied { node, .. }, .. }
            | Event::Collected { node, .. }
            | Event::ListingChanged { node, .. }
            | Event::Operator { node, .. } => node.as_ref()?,
            Event::AttestationChanged(change) => &change.node,
            Event::Unknown => return self.unknown.node.as_deref(),
            _ => self.attempt()?.node.as_ref()?,
        };
        Some(node.as_str())
    }

    pub fn group(&self) -> Option<&str> {
        match &self.event {
            Event::AttestationChanged(change) => Some(change.group.as_str()),
            _ => Some(self.attempt()?.group.as_ref()?.as_str()),
        }
    }

    pub fn source(&self) -> Option<SocketAddr> {
        Some(self.attempt()?.source)
    }

    pub fn cloud(&self) -> Option<&Cloud> {
        self.attempt()?.cloud.as_deref()
    }

    pub fn tpm(&self) -> Option<&TpmEvidence> {
        self.attempt()?.tpm.as_deref()
    }

    /// Returns the code of a refusal or a denial.
    pub fn reason(&self) -> Option<&str> {
        match &self.event {
            Event::Refused { reason, .. } | Event::Denied { denied: Denied { reason, .. }, .. } => {
                Some(reason)
            }
            _ => None,
        }
    }

    /// Returns how many refusals or denials of each reason the record stands for.
    pub fn reasons(&self) -> BTreeMap<&str, u64> {
        match &self.event {
            Event::Refused { reason, .. } => [(reason.as_str(), 1)].into(),
            Event::Denied { denied, count } => [(denied.reason.as_str(), *count)].into(),
            Event::Summary { by_reason, .. } => {
                by_reason.iter().map(|(reason, count)| (reason.as_str(), *count)).collect()
            }
            _ => BTreeMap::new(),
        }
    }

    pub fn operator(&self) -> Option<&Operator> {
        match &self.event {
            Event::Migrated { by, .. }
            | Event::LedgerCreated(by)
            | Event::ChainRetired { by, .. }
            | Event::Operator { by, .. } => Some(by),
            Event::Published { by, .. } | Event::LedgerRestored { by, .. } => by.as_ref(),
            _ => None,
        }
    }

    /// Returns the Kubernetes user that made a request, or the user that ran a command.
    pub fn user(&self) -> Option<&str> {
        match &self.event {
            Event::Approved(signing) | Event::Issued { signing, .. } => Some(&signing.user),
            Event::Denied { denied, .. } => Some(&denied.user),
            _ => Some(&self.operator()?.user),
        }
    }

    /// Returns what a `nodes` command did.
    pub fn action(&self) -> Option<Action> {
        let Event::Operator { action, endorsement_key, until, .. } = &self.event else {
            return None;
        };
        Action::named(action, *endorsement_key, *until)
    }

    /// Returns the instance whose name a join takes over.
    pub fn replaces(&self) -> Option<&str> {
        let Event::Admitted { replaces, .. } = &self.event else { return None };
        replaces.as_deref()
    }

    pub fn token_id(&self) -> Option<&str> {
        let Event::Joined { token_id, .. } = &self.event else { return None };
        token_id.as_deref()
    }

    /// Returns the certificates that the event issues or adopts.
    pub fn all_certificates(&self) -> impl Iterator<Item = &IssuedCertificate> {
        let all = match &self.event {
            Event::Joined { certificates, .. } => certificates,
            Event::Issued { certificate, .. } => std::slice::from_ref(certificate),
            Event::Admitted { adopts, .. } => adopts.as_slice(),
            _ => &[],
        };
        all.iter()
    }
}

impl Attempt {
    /// Returns the strongest thing that tied the caller to its machine, as the Node's label has it.
    pub fn attestation(&self) -> &'static str {
        if self.kops.is_some() {
            return "kops";
        }
        let trust = self.tpm.as_ref().and_then(|tpm| tpm.trust);
        let evidence_kind = self.cloud.as_ref().and_then(|cloud| cloud.evidence_kind.as_ref());
        evidence_kind.unwrap_or(&EvidenceKind::Nobody).attestation(trust, self.callback_waived)
    }
}
