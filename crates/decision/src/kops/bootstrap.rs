//! Applies the rule "the first join wins" to a kOps node, which makes new keys at each boot.
//!
//! A rebooted node and a pod on it send the same request. But no pod runs before the kubelet has
//! reported to the API server, so certificates are issued until that report, both after the first
//! start and after each later one. Otherwise the answer is [`Refusal::AlreadyJoined`], on which
//! nodeup stops for good. That answer must never reach a machine with no credentials, so every
//! doubtful case gets a refusal that nodeup retries.

use jiff::Timestamp;
use nodeproof_protocol::message::Node;
use nodeproof_protocol::{Claim, Fingerprint, random};

use super::Proven;
use crate::record::ownership::{NameAvailable, NotRevoked};
use crate::{
    Certificate, Gone, KopsRegistration, LabelRules, Membership, Outage, Owner, Profile, Record,
    Refusal, Registration, window,
};

/// Holds the current state of a Node object.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SeenNode {
    pub created_at: Timestamp,
    /// This is the time of the kubelet's latest status report.
    pub heartbeat: Option<Timestamp>,
    pub is_ready: bool,
    pub provider_id: Option<String>,
}

pub struct KopsContext {
    pub record: Record,
    /// This is the current owner of the node's name.
    pub owner: Option<Owner>,
    /// This is set if the provider shows that the name's owner no longer exists.
    pub gone: Option<Gone>,
    pub node: Option<SeenNode>,
    pub outages: Vec<Outage>,
    pub now: Timestamp,
}

/// Proves that nodeup's request may be served.
pub struct Bootstrap<'a> {
    proven: &'a Proven,
    record: Record,
    title: NameAvailable,
    _not_revoked: NotRevoked,
    /// This is the registration for the keys to certify. It is absent if the request has no keys.
    registration: Option<Registration>,
    is_repeat: bool,
    is_reboot: bool,
}

impl Proven {
    /// `keys` is the hash of the keys to certify. nodeup's first call has no keys, and changes
    /// nothing.
    pub fn judge(
        &self,
        keys: Option<Fingerprint>,
        found: KopsContext,
    ) -> Result<Bootstrap<'_>, Refusal> {
        let KopsContext { record, owner, gone, node, outages, now } = found;
        let _not_revoked = record.check_not_revoked_or_removed(&self.instance.id)?;
        if record.registration.as_ref().is_some_and(|registration| {
            !registration.agrees_with(&self.node, self.registered_group.as_ref())
                || registration.kops.is_none()
        }) {
            return Err(Refusal::LostRace);
        }
        // A key may have been enrolled since the machine was located.
        super::check_needs_no_tpm(&self.group, record.enrolled_key)?;
        let title = NameAvailable::check(
            &self.instance.id,
            &self.node.name,
            &record,
            owner.as_ref(),
            gone.as_ref(),
        )?;
        let node = node.filter(|_| title.previous_owner().is_none());
        let repeated = record
            .registration
            .as_ref()
            .filter(|registration| Some(registration.identity_key) == keys);
        let (is_repeat, is_reboot, registration) = match repeated {
            Some(registration) => (true, false, Some(registration.clone())),
            None => match self.check_need(&record, node.as_ref(), &outages, now) {
                // A rebooting node still gets its config, because nodeup loads modules and mounts
                // volumes only after it has that.
                Err(Refusal::AlreadyJoined { .. })
                    if keys.is_none() && node.is_some_and(|node| !node.is_ready) =>
                {
                    (false, true, None)
                }
                opened => {
                    let opened = opened?;
                    (false, false, keys.map(|keys| self.registration(keys, &record, opened, now)))
                }
            },
        };
        Ok(Bootstrap {
            proven: self,
            record,
            title,
            _not_revoked,
            registration,
            is_repeat,
            is_reboot,
        })
    }

    /// Checks that the machine needs credentials, and returns the opening time of the window in
    /// which it gets them.
    fn check_need(
        &self,
        record: &Record,
        node: Option<&SeenNode>,
        outages: &[Outage],
        now: Timestamp,
    ) -> Result<Timestamp, Refusal> {
        // No window applies to a Host: only root on it has its key, so no pod can ask.
        let Membership::Matched { join_window } = self.group.membership else { return Ok(now) };
        let is_open = |since| window::is_open(since, join_window, outages, now);
        if let Some(enrolled_at) = record.enrolled_at.filter(|at| is_open(*at)) {
            return Ok(enrolled_at);
        }
        let (instance, name) = (self.instance.id.clone(), self.node.name.clone());
        let started = self.instance.started.ok_or_else(|| Refusal::Missing("start time".into()))?;
        // A kubelet that has reported since the start, using its old files, already has credentials
        // and pods.
        let is_running = node.is_some_and(|node| node.was_heard_since(started));
        let registration = record
            .registration
            .as_ref()
            .and_then(|registration| Some((registration, registration.kops.as_ref()?)));
        let opened = match (registration, node) {
            (Some((_, kops)), _) if kops.started < Some(started) && !is_running => started,
            (Some((registration, _)), _) if registration.has_registered(node) => {
                return Err(Refusal::AlreadyJoined {
                    instance,
                    why: "its kubelet has created its Node",
                });
            }
            (Some((_, kops)), _) => kops.opened,
            // kops-controller served this name before. The Node may belong to an earlier instance.
            (None, Some(node)) if node.is_of_another(&self.node) => {
                return Err(Refusal::NodeInTheWay { name });
            }
            (None, _) if is_running => {
                return Err(Refusal::AlreadyJoined {
                    instance,
                    why: "it has a Node from before nodeproof",
                });
            }
            (None, Some(node)) if node.is_ready => return Err(Refusal::NodeInTheWay { name }),
            (None, _) => started,
        };
        if is_open(opened) { Ok(opened) } else { Err(Refusal::WindowClosed { instance, opened }) }
    }

    fn registration(
        &self,
        keys: Fingerprint,
        record: &Record,
        opened: Timestamp,
        now: Timestamp,
    ) -> Registration {
        let Node { name, group, node_ips, provider_id, dns_names, addresses } =
            (*self.node).clone();
        let verified_labels = LabelRules::verified(&self.instance, &self.node.group, "kops");
        Registration {
            identity_key: keys,
            name,
            group,
            address: node_ips[0],
            joined_at: record
                .registration
                .as_ref()
                .map_or(now, |registration| registration.joined_at),
            renewed_at: now,
            profile: Profile {
                provider_id,
                dns_names,
                addresses,
                verified_labels,
                ..Profile::default()
            },
            tpm: None,
            join_by: None,
            kops: Some(KopsRegistration {
                started: self.instance.started,
                seed: Fingerprint::of(&random::<32>()),
                has_registered: false,
                opened,
            }),
        }
    }
}

impl Bootstrap<'_> {
    pub fn claim(&self) -> &Claim {
        &self.proven.instance.id
    }

    pub fn proven(&self) -> &Proven {
        self.proven
    }

    pub fn is_first_join(&self) -> bool {
        self.record.registration.is_none()
    }

    /// Returns whether the registration is about to get different keys.
    pub fn has_new_keys(&self) -> bool {
        self.registration.is_some() && !self.is_repeat
    }

    /// Returns whether the machine is only rebooting. It then has credentials already, and gets its
    /// config without any secret.
    pub fn is_reboot(&self) -> bool {
        self.is_reboot
    }

    /// Returns the machine whose name this one takes over.
    pub fn replaces(&self) -> Option<&Claim> {
        self.title.previous_owner().map(|owner| &owner.instance)
    }

    pub fn findings(&self) -> Vec<String> {
        let again = match (self.is_repeat, self.is_first_join()) {
            (true, _) => Some("it asked again with the same keys, and gets the same certificates"),
            (false, false) => Some("it had certificates, and gets more for new keys"),
            (false, true) => None,
        };
        self.proven.findings.iter().cloned().chain(again.map(String::from)).collect()
    }

    /// Returns the certificates' date and the seed of their serial numbers, if certificates were
    /// requested.
    pub fn issue(&self) -> Option<(Timestamp, Fingerprint)> {
        let registration = self.registration.as_ref()?;
        Some((registration.renewed_at, registration.kops.as_ref()?.seed))
    }

    /// Returns the record that the ledger must hold before `issued`, the kubelet's certificates,
    /// leave the verifier.
    pub fn next_record(&self, issued: &[Certificate], now: Timestamp) -> Record {
        let mut record = self.record.clone();
        if let Some(registration) = self.registration.as_ref().filter(|_| !self.is_repeat) {
            record.labelled.extend(self.proven.group.labels.labels_for(registration).into_keys());
            record =
                Record { registration: Some(registration.clone()), ..record.cleared_by_join() };
        }
        record.certified_until = record
            .certified_until
            .max(self.title.previous_owner().and_then(|owner| owner.record.last_expiry()));
        let new: Vec<_> = issued
            .iter()
            .filter(|one| !record.allows_certificate(one.usage, one.fingerprint))
            .cloned()
            .collect();
        record.listing(&new, now)
    }
}

impl Registration {
    /// Returns whether this registration is for a kOps node whose kubelet has not yet been seen to
    /// report.
    pub fn awaits_kubelet(&self) -> bool {
        self.kops.as_ref().is_some_and(|kops| !kops.has_registered)
    }

    fn has_registered(&self, node: Option<&SeenNode>) -> bool {
        !self.awaits_kubelet() || node.is_some_and(|node| node.was_heard_since(self.renewed_at))
    }
}

impl Record {
    /// Records that a kOps node's kubelet has used its certificates. Returns `None` if `node` does
    /// not show that, or it is already recorded.
    #[must_use]
    pub fn registered(mut self, node: &SeenNode) -> Option<Self> {
        let registration = self.registration.as_mut().filter(|registration| {
            registration.awaits_kubelet() && registration.has_registered(Some(node))
        })?;
        registration.kops.as_mut()?.has_registered = true;
        Some(self)
    }
}

impl SeenNode {
    fn was_heard_since(&self, time: Timestamp) -> bool {
        self.heartbeat.max(Some(self.created_at)) >= Some(whole_second(time))
    }

    /// Compares only the last part of the provider IDs, because cloud controller managers differ in
    /// how they write the rest.
    fn is_of_another(&self, node: &Node) -> bool {
        let last = |id: &str| id.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
        self.provider_id
            .as_deref()
            .zip(node.provider_id.as_ref())
            .is_some_and(|(its, own)| last(its) != last(own.as_str()))
    }
}

/// Kubernetes timestamps have no fractions of a second.
fn whole_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
