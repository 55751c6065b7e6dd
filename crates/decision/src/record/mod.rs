//! The ledger's record of one machine, and every change to it other than a join.
//!
//! The serialized form is stored. Add optional fields only.

pub(crate) mod absence;
pub(crate) mod admin_action;
pub(crate) mod departure;
pub(crate) mod health;
pub mod history;
pub(crate) mod identifiers;
pub(crate) mod kops;
pub(crate) mod ownership;
pub(crate) mod prior;
pub(crate) mod tpm;

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::message::Node;
use nodeproof_protocol::{
    AgentVersion, Claim, DnsName, Fingerprint, GroupName, LabelKey, Labels, NodeName, ProviderId,
};
use serde::{Deserialize, Serialize};

use self::health::{Health, RefusedBoot};
use crate::{Identifiers, KopsRegistration, Taint, TpmRegistration};

/// A record keeps at most this many certificates of each usage, so that a node that renews in a
/// loop cannot grow it without end. An honest node has two valid client certificates.
const MAX_CERTIFICATES: usize = 32;
/// A kubelet that has just asked for a certificate may not have stored it yet.
const TIME_TO_STORE: SignedDuration = SignedDuration::from_mins(2);
/// A kubelet keeps connections that were made with its previous certificate for a while.
const TIME_TO_SWITCH: SignedDuration = SignedDuration::from_mins(6);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    #[serde(rename = "pin")]
    pub registration: Option<Registration>,
    /// The allow list holds the certificates that were still valid when the latest was added,
    /// oldest first.
    pub certificates: Vec<Certificate>,
    /// This is when an operator last opened the join window. A join closes the window.
    pub enrolled_at: Option<Timestamp>,
    /// An operator has enrolled this endorsement key for the machine's TPM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enrolled_key: Option<Fingerprint>,
    pub revocation: Option<Revocation>,
    /// This is the node name of a machine that has no registration. While the ledger keeps the
    /// name, its certificates are denied instead of being taken for those of a node that was never
    /// adopted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_name: Option<NodeName>,
    /// The last client certificate for the machine's name expires at this time, whether or not it
    /// is on the allow list.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certified_until: Option<Timestamp>,
    /// This is the only bootstrap token that may still request a certificate for the machine's
    /// name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<Token>,
    /// These are the UIDs of approved signing requests whose certificates are not on the allow list
    /// yet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approved: Vec<String>,
    /// nodeproof may have put these labels on the Node. They are kept here because a kubelet can
    /// rewrite its Node's annotations and field managers.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub labelled: BTreeSet<LabelKey>,
    /// This is absent in a record written by a release that did not track taints.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tainted: Option<Tainted>,
    /// These unexpired client certificates were withdrawn from the machine. They go on the deny
    /// list.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped: Vec<Certificate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub removal: Option<Removal>,
    /// The provider has not reported the machine since this time. It is set while the machine's
    /// removal waits for an operator to confirm it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub missing_since: Option<Timestamp>,
    /// This is when a revocation was last lifted. It distinguishes a lifted revocation from one
    /// that was lost in a restore.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reinstated_at: Option<Timestamp>,
    /// This is when an operator's removal was last lifted. It serves the same purpose as
    /// `reinstated_at`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readmitted_at: Option<Timestamp>,
    /// If the machine's inventory entry has been renamed, this is the entry's name at the latest
    /// join.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listed_as: Option<NodeName>,
    /// These identify a machine that has no registration, in case its inventory entry is renamed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub known_by: Option<Identifiers>,
    /// When an operator last forgot the machine. A restore must not replay an earlier join.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forgotten_at: Option<Timestamp>,
    /// When an operator last set or cleared `enrolled_key`. A restore must not replay an earlier change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enrolled_key_at: Option<Timestamp>,
    /// Until this time, one join may replace the registered identity key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reimage_until: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused_boot: Option<RefusedBoot>,
}

/// A registration ties a machine to its identity key and node name. The first join creates it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    pub identity_key: Fingerprint,
    pub name: NodeName,
    pub group: GroupName,
    /// The machine last answered at this address.
    pub address: IpAddr,
    pub joined_at: Timestamp,
    pub renewed_at: Timestamp,
    pub profile: Profile,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tpm: Option<TpmRegistration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "stock")]
    pub kops: Option<KopsRegistration>,
    /// No client certificate that the kubelet requests outlasts this time. It is absent where
    /// kubelets request none, and for an agent that has not declared that it will join again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub join_by: Option<Timestamp>,
}

/// Holds what the latest join found out, so that the machine's Node can be checked without a call
/// to the cloud.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    pub provider_id: Option<ProviderId>,
    pub dns_names: Vec<DnsName>,
    pub addresses: Vec<IpAddr>,
    /// These labels come from the provider's facts and the evidence.
    pub verified_labels: Labels,
    /// The node asked for these labels, and its group allowed them.
    pub asked_labels: Labels,
    pub agent_version: Option<AgentVersion>,
    /// The machine was given these CA pins, besides the one of the join CA that signed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub announced_pins: Vec<Fingerprint>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Certificate {
    pub usage: Usage,
    /// The serial number is in hex.
    pub serial: String,
    /// This is the hash of the DER encoding.
    pub fingerprint: Fingerprint,
    pub expires_at: Timestamp,
    /// This is present if a kubelet requested the certificate with an earlier one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renewal: Option<Renewal>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Renewal {
    pub of: Fingerprint,
    pub at: Timestamp,
}

/// Records which of the group's taints a Node has been given, so that a taint that somebody removes
/// is not put back.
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
    /// An operator removed the machine. That drops its registration, and lasts until the machine is
    /// enrolled.
    Operator,
    /// The provider no longer reports the machine. That may be a mistake, so the machine keeps its
    /// registration and is allowed again as soon as the provider reports it.
    Unlisted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Usage {
    Client,
    Serving,
}

/// Holds the public part of a bootstrap token.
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

/// The owner of a node name is the instance that the name belongs to in the ledger.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Owner {
    pub instance: Claim,
    pub record: Record,
}

impl Record {
    pub fn name(&self) -> Option<&NodeName> {
        self.registration
            .as_ref()
            .map(|registration| &registration.name)
            .or(self.former_name.as_ref())
    }

    pub fn registration_for(&self, name: &NodeName) -> Option<&Registration> {
        self.registration.as_ref().filter(|registration| registration.name == *name)
    }

    /// Returns whether the machine has this name, or may have unexpired certificates for it from an
    /// earlier registration.
    pub fn needs_name(&self, name: &NodeName, now: Timestamp) -> bool {
        self.name() == Some(name) || self.dropped.iter().any(|dropped| dropped.expires_at > now)
    }

    pub fn tpm(&self) -> Option<&TpmRegistration> {
        self.registration.as_ref()?.tpm.as_ref()
    }

    /// Returns whether a client certificate for the machine's name may still be valid.
    pub fn is_certified(&self, now: Timestamp) -> bool {
        self.last_expiry().is_some_and(|until| until > now)
    }

    pub(crate) fn last_expiry(&self) -> Option<Timestamp> {
        self.expiry().max(self.certified_until)
    }

    pub fn allows_certificate(&self, usage: Usage, fingerprint: Fingerprint) -> bool {
        self.certificates.iter().any(|c| (c.usage, c.fingerprint) == (usage, fingerprint))
    }

    pub fn has_dropped(&self, fingerprint: Fingerprint) -> bool {
        self.dropped.iter().any(|dropped| dropped.fingerprint == fingerprint)
    }

    /// Returns when an operator removed the machine, if that removal is still in effect.
    pub fn removed_at(&self) -> Option<Timestamp> {
        self.removal.filter(|removal| removal.cause == RemovalCause::Operator).map(|by| by.at)
    }

    pub fn is_revoked_or_removed(&self) -> bool {
        self.revocation.is_some() || self.removal.is_some()
    }

    /// Returns when the last client certificate on the allow list expires.
    pub fn expiry(&self) -> Option<Timestamp> {
        let client = self.certificates.iter().filter(|allowed| allowed.usage == Usage::Client);
        client.map(|allowed| allowed.expires_at).max()
    }

    /// Returns whether an admitted machine would stop trusting the verifiers if `pin`, which is only
    /// announced so far, became the only CA pin. A kOps node trusts kOps's own CA.
    pub fn lacks_pin(&self, pin: &Fingerprint) -> bool {
        let registration = self
            .registration
            .as_ref()
            .filter(|_| self.revocation.is_none() && self.removal.is_none());
        registration
            .is_some_and(|own| own.kops.is_none() && !own.profile.announced_pins.contains(pin))
    }

    /// Returns the machine's state, as `nodes list` shows it.
    pub fn state(&self, now: Timestamp) -> &'static str {
        match self {
            Self { revocation: Some(_), .. } => "revoked",
            Self { removal: Some(_), .. } => "removed",
            Self { missing_since: Some(_), .. } => "missing",
            Self { refused_boot: Some(_), .. } if self.expiry() > Some(now) => "boot_refused",
            Self { registration: Some(_), .. } if self.expiry() > Some(now) => "joined",
            Self { token: Some(Token { expires_at, .. }), .. } if *expires_at > now => "has_token",
            Self { registration: Some(_), .. } if self.is_certified(now) => "decertified",
            Self { registration: Some(_), .. } => "expired",
            Self { enrolled_at: Some(_), .. } => "enrolled",
            Self { .. } => "not_joined",
        }
    }

    /// Returns whether the record holds nothing but the dates on which admin actions were lifted.
    pub fn is_blank(&self) -> bool {
        Self { reinstated_at: None, readmitted_at: None, ..self.clone() } == Self::default()
    }

    /// Adds `issued` to the allow list, and drops the certificates that have expired.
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
                // Remove from the middle, because a node that cannot store its renewals still uses
                // an early certificate.
                self.certificates.remove(alike[MAX_CERTIFICATES / 2]);
            }
        }
        self
    }

    /// Adds the certificate of the signing request `uid` to the allow list. Returns `None` if that
    /// request was not approved, or if a join has since taken the certificate that made the request
    /// off the allow list.
    #[must_use]
    pub fn signed(mut self, uid: &str, issued: &Certificate, now: Timestamp) -> Option<Self> {
        self.approved.remove(self.approved.iter().position(|approved| approved == uid)?);
        let is_orphan = issued
            .renewal
            .is_some_and(|renewal| !self.allows_certificate(Usage::Client, renewal.of));
        (!is_orphan).then(|| self.listing(std::slice::from_ref(issued), now))
    }

    /// Keeps only the client certificate that the machine holds, and those that its kubelet may be
    /// switching from or to. This cuts off certificates that were renewed from a stolen copy.
    #[must_use]
    pub(crate) fn keeping_only_held(mut self, held: Option<Fingerprint>, now: Timestamp) -> Self {
        let Some(held) = held else {
            self.certificates.retain(|allowed| allowed.usage != Usage::Client);
            return self;
        };
        let within = |time| move |renewal: &Renewal| now.duration_since(renewal.at) < time;
        let own = self.certificates.iter().find(|allowed| allowed.fingerprint == held);
        let previous = own.and_then(|own| own.renewal).filter(within(TIME_TO_SWITCH));
        self.certificates.retain(|allowed| {
            allowed.usage != Usage::Client
                || allowed.fingerprint == held
                || previous.is_some_and(|renewal| renewal.of == allowed.fingerprint)
                || allowed.renewal.filter(within(TIME_TO_STORE)).is_some_and(|next| next.of == held)
        });
        self
    }

    /// Clears the fields that a successful join makes obsolete.
    #[must_use]
    pub(crate) fn cleared_by_join(self) -> Self {
        Self {
            enrolled_at: None,
            former_name: None,
            forgotten_at: None,
            known_by: None,
            refused_boot: None,
            removal: None,
            missing_since: None,
            tainted: self.tainted.or(self.registration.is_none().then(Tainted::default)),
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

    /// Empties the allow list but keeps the registration, so a successful join fills the list
    /// again.
    #[must_use]
    pub fn decertified(mut self) -> Self {
        self.certified_until = self.last_expiry();
        self.dropped.extend(self.certificates.drain(..).filter(|c| c.usage == Usage::Client));
        // Only the newest are kept. The webhook still denies the others, because they are not on
        // the allow list.
        self.dropped.drain(..self.dropped.len().saturating_sub(2 * MAX_CERTIFICATES));
        Self { token: None, approved: Vec::new(), ..self }
    }

    /// Withdraws the certificates, which are on the machine's old disk, and uses up an allowed reimage.
    #[must_use]
    pub(crate) fn reimaged(self) -> Self {
        Self {
            reimage_until: None,
            health: self.health.clone().map(Health::reimaged),
            ..self.decertified()
        }
    }

    /// Drops the registration (identity key and TPM), the token and the certificates. A revocation
    /// or an operator's removal stays in effect.
    #[must_use]
    pub fn unregistered(self) -> Self {
        Self {
            former_name: self.name().cloned(),
            known_by: self.identifiers(),
            removal: self.removed_at().and(self.removal),
            registration: None,
            enrolled_at: None,
            missing_since: None,
            reimage_until: None,
            health: None,
            refused_boot: None,
            ..self.decertified()
        }
    }

    /// Drops everything that is of no use once the instance is gone.
    #[must_use]
    pub(crate) fn collected(self) -> Self {
        Self {
            enrolled_key: None,
            enrolled_key_at: None,
            forgotten_at: None,
            ..self.unregistered()
        }
    }

    /// Drops a former name once there is nothing left to deny under it.
    #[must_use]
    pub fn lapsed(self, now: Timestamp) -> Self {
        if self.is_certified(now) || self.registration.is_some() || self.is_revoked_or_removed() {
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

    /// Removes the machine from the cluster, even if its provider still reports it.
    #[must_use]
    pub fn removed(self, now: Timestamp) -> Self {
        let at = self.removed_at().unwrap_or(after(self.readmitted_at, now));
        Self { removal: Some(Removal { at, cause: RemovalCause::Operator }), ..self.unregistered() }
    }

    /// Lets the machine make a first join again, with a new key.
    #[must_use]
    pub fn forgotten(self, now: Timestamp) -> Self {
        Self { forgotten_at: Some(now), ..self.unregistered().enrolled(now) }
    }

    /// Revokes the machine. If it is already revoked, the earlier date and note are kept.
    #[must_use]
    pub fn revoked(self, revocation: Revocation) -> Self {
        let revocation = Revocation { at: after(self.reinstated_at, revocation.at), ..revocation };
        Self { revocation: self.revocation.or(Some(revocation)), ..self }
    }

    /// Ties a machine that was never adopted to the Node that it runs as, so that revoking the
    /// machine also denies that Node's certificates.
    #[must_use]
    pub fn known_as(self, name: NodeName) -> Self {
        if self.name().is_some() { self } else { Self { former_name: Some(name), ..self } }
    }

    /// Lifts a revocation. Nothing else does.
    #[must_use]
    pub fn reinstated(self, now: Timestamp) -> Self {
        let lifted = self.revocation.as_ref().map(|revocation| after(Some(revocation.at), now));
        Self { revocation: None, reinstated_at: lifted.or(self.reinstated_at), ..self }.lapsed(now)
    }
}

/// Returns `now`, or a time just after `earlier` if that is later. Admin actions are ranked by
/// date, so each must be dated after the one that it undoes, whatever the two hosts' clocks say.
fn after(earlier: Option<Timestamp>, now: Timestamp) -> Timestamp {
    earlier.map_or(now, |earlier| now.max(earlier + SignedDuration::from_millis(1)))
}

impl Registration {
    /// Returns whether `node`, whose name and group were chosen from an earlier read of the record,
    /// is still consistent with this registration. `read` is the group that the record had then.
    pub(crate) fn agrees_with(&self, node: &Node, read: Option<&GroupName>) -> bool {
        self.name == node.name && (self.group == node.group || Some(&self.group) == read)
    }

    /// Returns the node as it was at its latest join.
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

    /// Returns the value that a signing request of this kind has in `spec.usages`.
    pub fn purpose(self) -> &'static str {
        match self {
            Self::Client => "client auth",
            Self::Serving => "server auth",
        }
    }
}
