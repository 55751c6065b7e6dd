//! What the ledger knows about one machine, and every change that is not a join.
//!
//! The serialized form is stored. Add optional fields only.

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::message::Node;
use nodeproof_protocol::{
    AgentVersion, Claim, DnsName, Fingerprint, GroupName, LabelKey, Labels, NodeName, ProviderId,
};
use serde::{Deserialize, Serialize};

use crate::stock::StockPin;
use crate::{Identifiers, Taint, TpmPin};

/// Of each usage. A node that renews in a loop must not grow its record without end; an honest one
/// has two client certificates alive.
const MAX_CERTIFICATES: usize = 32;
/// A kubelet that has just asked for a certificate may not have stored it yet.
const STORING: SignedDuration = SignedDuration::from_mins(2);
/// A kubelet keeps connections that were made with its previous certificate for a while.
const SWITCHING: SignedDuration = SignedDuration::from_mins(6);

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
    /// Absent in a record from a release that did not follow taints.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tainted: Option<Tainted>,
    /// Live client certificates that were taken from the machine. They go on the deny list.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped: Vec<Certificate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub removal: Option<Removal>,
    /// Since when its provider has not listed it, while its removal is held.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub missing_since: Option<Timestamp>,
    /// When a revocation was last lifted. It tells that from one that a restore has lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reinstated_at: Option<Timestamp>,
    /// The same for an operator's removal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readmitted_at: Option<Timestamp>,
    /// The name of its inventory entry at its latest join, if that has been renamed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listed_as: Option<NodeName>,
    /// What a machine with no pin is recognised by, should its inventory entry be renamed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub known_by: Option<Identifiers>,
    /// When an operator last forgot the machine. A restore must not replay an earlier join.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forgotten_at: Option<Timestamp>,
    /// When an operator last set or cleared `enrolled_key`. A restore must not replay an earlier change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enrolled_key_at: Option<Timestamp>,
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
    /// No certificate that its kubelet asks for outlasts this. Absent where kubelets ask for none,
    /// and for an agent that has not said that it will join again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub join_by: Option<Timestamp>,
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
    /// Present if a kubelet asked for it with an earlier certificate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renewal: Option<Renewal>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Renewal {
    pub of: Fingerprint,
    pub at: Timestamp,
}

/// The group's taints that one Node has been given. One that somebody takes off is not put back.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tainted {
    pub node_uid: String,
    pub taints: Vec<Taint>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removal {
    pub at: Timestamp,
    pub cause: RemovalCause,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RemovalCause {
    /// It drops the pin, and stands until the machine is enrolled.
    Operator,
    /// Its provider no longer lists it. That may be a mistake, so it keeps its pin and is back as
    /// soon as it is listed again.
    Unlisted,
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

    /// Whether the machine has this name, or may have live certificates for it from an earlier pin.
    pub fn needs_name(&self, name: &NodeName, now: Timestamp) -> bool {
        self.name() == Some(name) || self.dropped.iter().any(|dropped| dropped.expires_at > now)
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

    pub fn has_dropped(&self, fingerprint: Fingerprint) -> bool {
        self.dropped.iter().any(|dropped| dropped.fingerprint == fingerprint)
    }

    /// When an operator removed the machine, if that stands.
    pub fn removed_at(&self) -> Option<Timestamp> {
        self.removal.filter(|removal| removal.cause == RemovalCause::Operator).map(|by| by.at)
    }

    pub fn is_revoked_or_removed(&self) -> bool {
        self.revocation.is_some() || self.removal.is_some()
    }

    /// Whether it holds nothing but the dates of orders that were lifted.
    pub fn is_blank(&self) -> bool {
        Self { reinstated_at: None, readmitted_at: None, ..self.clone() } == Self::default()
    }

    /// Adds to the allow-list, and drops from it what has expired.
    #[must_use]
    pub fn listing(mut self, issued: &[Certificate], now: Timestamp) -> Self {
        self.certificates.retain(|old| old.expires_at > now);
        self.dropped.retain(|old| old.expires_at > now);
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

    /// Lists the certificate of the signing request `uid`, if that is one that was approved, and
    /// no join has since taken the certificate that asked for it off the list.
    #[must_use]
    pub fn signed(mut self, uid: &str, issued: &Certificate, now: Timestamp) -> Option<Self> {
        self.approved.remove(self.approved.iter().position(|approved| approved == uid)?);
        let is_orphan =
            issued.renewal.is_some_and(|renewal| !self.lists(Usage::Client, renewal.of));
        (!is_orphan).then(|| self.listing(std::slice::from_ref(issued), now))
    }

    /// Leaves on the allow-list only the client certificate that the machine holds, and those that
    /// its kubelet may be changing from or to. What was renewed from a copy ends here.
    #[must_use]
    pub(crate) fn keeping(mut self, held: Option<Fingerprint>, now: Timestamp) -> Self {
        let Some(held) = held else {
            self.certificates.retain(|listed| listed.usage != Usage::Client);
            return self;
        };
        let within = |time| move |renewal: &Renewal| now.duration_since(renewal.at) < time;
        let own = self.certificates.iter().find(|listed| listed.fingerprint == held);
        let previous = own.and_then(|own| own.renewal).filter(within(SWITCHING));
        self.certificates.retain(|listed| {
            listed.usage != Usage::Client
                || listed.fingerprint == held
                || previous.is_some_and(|renewal| renewal.of == listed.fingerprint)
                || listed.renewal.filter(within(STORING)).is_some_and(|next| next.of == held)
        });
        self
    }

    /// Drops what a join that has passed puts an end to.
    #[must_use]
    pub(crate) fn joining(self) -> Self {
        Self {
            enrolled_at: None,
            former_name: None,
            forgotten_at: None,
            known_by: None,
            removal: None,
            missing_since: None,
            tainted: self.tainted.or(self.pin.is_none().then(Tainted::default)),
            ..self
        }
    }

    /// Opens the join window again, and lifts an operator's removal.
    #[must_use]
    pub fn enrolled(mut self, now: Timestamp) -> Self {
        if let Some(removed_at) = self.removed_at() {
            (self.removal, self.readmitted_at) = (None, Some(after(Some(removed_at), now)));
        }
        Self { enrolled_at: Some(now), ..self }
    }

    /// Empties the allow-list, and keeps the pin: a join that passes fills it again.
    #[must_use]
    pub fn decertified(mut self) -> Self {
        self.certified_until = self.last_expiry();
        self.dropped.extend(self.certificates.drain(..).filter(|c| c.usage == Usage::Client));
        // The newest stay. The webhook's allow-list still denies the others.
        self.dropped.drain(..self.dropped.len().saturating_sub(2 * MAX_CERTIFICATES));
        Self { token: None, approved: Vec::new(), ..self }
    }

    /// Drops the key, the TPM, the token and the certificates. An operator's orders stay.
    #[must_use]
    pub fn unpinned(self) -> Self {
        Self {
            former_name: self.name().cloned(),
            known_by: self.identifiers(),
            removal: self.removed_at().and(self.removal),
            pin: None,
            enrolled_at: None,
            missing_since: None,
            ..self.decertified()
        }
    }

    /// Drops all that is of no use once the instance is gone.
    #[must_use]
    pub(crate) fn collected(self) -> Self {
        Self { enrolled_key: None, enrolled_key_at: None, forgotten_at: None, ..self.unpinned() }
    }

    /// Drops a former name that has nothing left to keep out.
    #[must_use]
    pub fn lapsed(self, now: Timestamp) -> Self {
        if self.is_certified(now) || self.pin.is_some() || self.is_revoked_or_removed() {
            return self;
        }
        let Self { enrolled_at, enrolled_key, reinstated_at, readmitted_at, .. } = self;
        let (listed_as, known_by) =
            enrolled_key.map_or((None, None), |_| (self.listed_as, self.known_by));
        Self {
            enrolled_at,
            enrolled_key,
            reinstated_at,
            readmitted_at,
            listed_as,
            known_by,
            forgotten_at: self.forgotten_at,
            enrolled_key_at: self.enrolled_key_at,
            ..Self::default()
        }
    }

    /// Takes the machine out of the cluster, though its provider may still list it.
    #[must_use]
    pub fn removed(self, now: Timestamp) -> Self {
        let at = self.removed_at().unwrap_or(after(self.readmitted_at, now));
        Self { removal: Some(Removal { at, cause: RemovalCause::Operator }), ..self.unpinned() }
    }

    /// Lets the machine make a first join again, with a new key.
    #[must_use]
    pub fn forgotten(self, now: Timestamp) -> Self {
        Self { forgotten_at: Some(now), ..self.unpinned().enrolled(now) }
    }

    /// An earlier revocation is kept, for its date and its note.
    #[must_use]
    pub fn revoked(self, revocation: Revocation) -> Self {
        let revocation = Revocation { at: after(self.reinstated_at, revocation.at), ..revocation };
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
        let lifted = self.revocation.as_ref().map(|revocation| after(Some(revocation.at), now));
        Self { revocation: None, reinstated_at: lifted.or(self.reinstated_at), ..self }.lapsed(now)
    }
}

/// Orders are ranked by their dates, so each is dated after the one that it undoes, whatever the
/// clocks of the two hosts say.
fn after(earlier: Option<Timestamp>, now: Timestamp) -> Timestamp {
    earlier.map_or(now, |earlier| now.max(earlier + SignedDuration::from_millis(1)))
}

impl Pin {
    /// Whether a node that was placed by an earlier read of the record would be placed the same by
    /// this pin. `read` is the group that the record had then.
    pub(crate) fn agrees_with(&self, node: &Node, read: Option<&GroupName>) -> bool {
        self.name == node.name && (self.group == node.group || Some(&self.group) == read)
    }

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
            renewal: None,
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
