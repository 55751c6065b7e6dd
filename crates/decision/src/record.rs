//! What the ledger knows about one machine, and every change that is not a join.
//!
//! The serialized form is stored. Add optional fields only.

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::Timestamp;
use nodeproof_protocol::message::Node;
use nodeproof_protocol::{
    AgentVersion, Claim, DnsName, Fingerprint, GroupName, LabelKey, Labels, NodeName, ProviderId,
};
use serde::{Deserialize, Serialize};

use crate::TpmPin;
use crate::stock::StockPin;

/// Of each usage. A node that renews in a loop must not grow its record without end; an honest one
/// has two client certificates alive.
const MAX_CERTIFICATES: usize = 32;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub pin: Option<Pin>,
    /// Those that were alive when the latest was added, oldest first. This is the allow-list.
    pub certificates: Vec<Certificate>,
    /// When an operator last opened the join window. A join closes it.
    pub enrolled_at: Option<Timestamp>,
    /// The endorsement key that an operator has enrolled for its TPM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enrolled_key: Option<Fingerprint>,
    pub revocation: Option<Revocation>,
    /// The name of a machine with no pin. While the ledger keeps it, that name's certificates are
    /// denied, and do not pass as those of a node that nodeproof never knew.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_name: Option<NodeName>,
    /// The end of the last client certificate for its name, listed or not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certified_until: Option<Timestamp>,
    /// The one bootstrap token that may still ask for its name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<Token>,
    /// The UIDs of signing requests that were approved, and whose certificates are not listed yet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approved: Vec<String>,
    /// The labels that nodeproof may have put on its Node. Kept here, since a kubelet can rewrite
    /// its Node's annotations and field managers.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub labelled: BTreeSet<LabelKey>,
}

/// Set by the first join.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    pub identity_key: Fingerprint,
    pub name: NodeName,
    pub group: GroupName,
    /// Where the machine last answered.
    pub address: IpAddr,
    pub joined_at: Timestamp,
    pub renewed_at: Timestamp,
    #[serde(default)]
    pub profile: Profile,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tpm: Option<TpmPin>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stock: Option<StockPin>,
}

/// What the latest join found out, for judging the machine's Node with no call to the cloud.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    pub provider_id: Option<ProviderId>,
    pub dns_names: Vec<DnsName>,
    pub addresses: Vec<IpAddr>,
    /// From the provider's facts and the evidence.
    pub verified_labels: Labels,
    /// From the node, as far as its group allowed them.
    pub asked_labels: Labels,
    pub agent_version: Option<AgentVersion>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Certificate {
    pub usage: Usage,
    /// In hex.
    pub serial: String,
    /// Of the DER.
    pub fingerprint: Fingerprint,
    pub expires_at: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Usage {
    Client,
    Serving,
}

/// The public half.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    pub id: String,
    pub expires_at: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocation {
    pub at: Timestamp,
    pub by: String,
    pub note: Option<String>,
}

/// The instance that a node name belongs to in the ledger.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Holder {
    pub instance: Claim,
    pub record: Record,
}

impl Record {
    pub fn name(&self) -> Option<&NodeName> {
        self.pin.as_ref().map(|pin| &pin.name).or(self.former_name.as_ref())
    }

    pub fn pin_on(&self, name: &NodeName) -> Option<&Pin> {
        self.pin.as_ref().filter(|pin| pin.name == *name)
    }

    pub fn tpm(&self) -> Option<&TpmPin> {
        self.pin.as_ref()?.tpm.as_ref()
    }

    /// Whether a client certificate for its name may still be of use.
    pub fn is_certified(&self, now: Timestamp) -> bool {
        self.last_expiry().is_some_and(|until| until > now)
    }

    pub(crate) fn last_expiry(&self) -> Option<Timestamp> {
        let client = self.certificates.iter().filter(|listed| listed.usage == Usage::Client);
        client.map(|listed| listed.expires_at).max().max(self.certified_until)
    }

    pub fn lists(&self, usage: Usage, fingerprint: Fingerprint) -> bool {
        self.certificates.iter().any(|c| (c.usage, c.fingerprint) == (usage, fingerprint))
    }

    /// Adds to the allow-list, and drops from it what has expired.
    #[must_use]
    pub fn listing(mut self, issued: &[Certificate], now: Timestamp) -> Self {
        self.certificates.retain(|old| old.expires_at > now);
        for new in issued {
            if new.usage == Usage::Client {
                self.certified_until = self.certified_until.max(Some(new.expires_at));
            }
            self.certificates.push(new.clone());
            let alike: Vec<_> = (0..self.certificates.len())
                .filter(|&at| self.certificates[at].usage == new.usage)
                .collect();
            if alike.len() > MAX_CERTIFICATES {
                // From the middle: a node that cannot store its renewals still holds an early one.
                self.certificates.remove(alike[MAX_CERTIFICATES / 2]);
            }
        }
        self
    }

    /// Lists the certificate of the signing request `uid`, if that is one that was approved.
    #[must_use]
    pub fn signed(mut self, uid: &str, issued: &Certificate, now: Timestamp) -> Option<Self> {
        self.approved.remove(self.approved.iter().position(|approved| approved == uid)?);
        Some(self.listing(std::slice::from_ref(issued), now))
    }

    /// Opens the join window again.
    #[must_use]
    pub fn enrolled(self, now: Timestamp) -> Self {
        Self { enrolled_at: Some(now), ..self }
    }

    /// Empties the allow-list, and keeps the pin: a join that passes fills it again.
    #[must_use]
    pub fn decertified(self) -> Self {
        Self {
            certified_until: self.last_expiry(),
            certificates: Vec::new(),
            token: None,
            approved: Vec::new(),
            ..self
        }
    }

    /// Drops the key, the TPM, the token and the certificates. A revocation stays.
    #[must_use]
    pub fn unpinned(self) -> Self {
        Self {
            former_name: self.name().cloned(),
            certified_until: self.last_expiry(),
            revocation: self.revocation,
            labelled: self.labelled,
            enrolled_key: self.enrolled_key,
            ..Self::default()
        }
    }

    /// Drops a former name that has nothing left to keep out.
    #[must_use]
    pub fn lapsed(self, now: Timestamp) -> Self {
        if self.is_certified(now) || self.pin.is_some() || self.revocation.is_some() {
            return self;
        }
        Self { enrolled_at: self.enrolled_at, enrolled_key: self.enrolled_key, ..Self::default() }
    }

    /// Lets the machine make a first join again, with a new key.
    #[must_use]
    pub fn forgotten(self, now: Timestamp) -> Self {
        self.unpinned().enrolled(now)
    }

    /// An earlier revocation is kept, for its date and its note.
    #[must_use]
    pub fn revoked(self, revocation: Revocation) -> Self {
        Self { revocation: self.revocation.or(Some(revocation)), ..self }
    }

    /// Ties a machine that was never adopted to the Node that it runs as, so that revoking it
    /// reaches that Node's certificates.
    #[must_use]
    pub fn known_as(self, name: NodeName) -> Self {
        if self.name().is_some() { self } else { Self { former_name: Some(name), ..self } }
    }

    /// The only way to lift a revocation.
    #[must_use]
    pub fn reinstated(self, now: Timestamp) -> Self {
        Self { revocation: None, ..self }.lapsed(now)
    }
}

impl Pin {
    /// The node as it was at its latest join.
    pub fn node(&self) -> Node {
        let Profile { provider_id, dns_names, addresses, .. } = self.profile.clone();
        let (name, group) = (self.name.clone(), self.group.clone());
        Node { name, group, node_ips: vec![self.address], provider_id, dns_names, addresses }
    }
}

impl Certificate {
    pub fn from_der(usage: Usage, der: &[u8]) -> Option<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(der).ok()?;
        Some(Self {
            usage,
            serial: parsed.serial.to_bytes_be().iter().map(|byte| format!("{byte:02x}")).collect(),
            fingerprint: Fingerprint::of(der),
            expires_at: Timestamp::from_second(parsed.validity.not_after.timestamp()).ok()?,
        })
    }
}

impl Usage {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Serving => "serving",
        }
    }

    /// What a signing request of this kind says in `spec.usages`.
    pub fn purpose(self) -> &'static str {
        match self {
            Self::Client => "client auth",
            Self::Serving => "server auth",
        }
    }
}
