//! What "the first join wins" can mean for a node that makes new keys at each boot.
//!
//! A rebooted node and a pod on it send the same request. But no pod runs before the kubelet has
//! been heard from; so certificates are given until then, and likewise after each new start.
//! Otherwise the answer is [`Refusal::AlreadyJoined`], on which nodeup stops for good. That must
//! never reach a machine with no credentials, so every doubtful case is a refusal that it retries.

use jiff::Timestamp;
use nodeproof_protocol::message::Node;
use nodeproof_protocol::{Claim, Fingerprint, random};
use serde::{Deserialize, Serialize};

use super::Proven;
use crate::answered::Title;
use crate::{
    Certificate, Gone, Holder, LabelRules, Membership, Outage, Pin, Profile, Record, Refusal,
    window,
};

/// Marks a pin as made by the kOps listener. Its `identity_key` is the hash of the keys last certified.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StockPin {
    /// The instance's start, as the cloud had it then.
    pub started: Option<Timestamp>,
    /// When the window for certificates opened. Asking again does not move it.
    pub opened: Timestamp,
    /// Of the serials, so that the same keys get the same certificates again.
    pub seed: Fingerprint,
    /// Kept here, since a Node can be deleted.
    pub has_registered: bool,
}

/// A Node object, as it is now.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SeenNode {
    pub created_at: Timestamp,
    /// Its kubelet's latest report.
    pub heartbeat: Option<Timestamp>,
    pub is_ready: bool,
    pub provider_id: Option<String>,
}

pub struct StockCircumstances {
    pub record: Record,
    /// Of the node's name.
    pub holder: Option<Holder>,
    /// If the provider says that of the holder.
    pub gone: Option<Gone>,
    pub node: Option<SeenNode>,
    pub outages: Vec<Outage>,
    pub now: Timestamp,
}

/// The request may be served.
pub struct Bootstrap<'a> {
    proven: &'a Proven,
    record: Record,
    title: Title,
    /// With the keys that were asked for, if any.
    pin: Option<Pin>,
    is_repeat: bool,
    is_reboot: bool,
}

impl Proven {
    /// `keys` is the hash of those to certify. nodeup's first call has none, and changes nothing.
    pub fn judge(
        &self,
        keys: Option<Fingerprint>,
        found: StockCircumstances,
    ) -> Result<Bootstrap<'_>, Refusal> {
        let StockCircumstances { record, holder, gone, node, outages, now } = found;
        record.check_orders(&self.instance.id)?;
        if record.pin.as_ref().is_some_and(|pin| {
            !pin.agrees_with(&self.node, self.pinned_group.as_ref()) || pin.stock.is_none()
        }) {
            return Err(Refusal::LostRace);
        }
        let title =
            Title::of(&self.instance.id, &self.node.name, &record, holder.as_ref(), gone.as_ref())?;
        let node = node.filter(|_| !matches!(title, Title::Passes(_)));
        let repeated = record.pin.as_ref().filter(|pin| Some(pin.identity_key) == keys);
        let (is_repeat, is_reboot, pin) = match repeated {
            Some(pin) => (true, false, Some(pin.clone())),
            None => match self.check_need(&record, node.as_ref(), &outages, now) {
                // nodeup loads modules and mounts volumes only after it has its config.
                Err(Refusal::AlreadyJoined { .. })
                    if keys.is_none() && node.is_some_and(|node| !node.is_ready) =>
                {
                    (false, true, None)
                }
                opened => {
                    let opened = opened?;
                    (false, false, keys.map(|keys| self.pin(keys, &record, opened, now)))
                }
            },
        };
        Ok(Bootstrap { proven: self, record, title, pin, is_repeat, is_reboot })
    }

    /// Returns when the window opened that it is served in.
    fn check_need(
        &self,
        record: &Record,
        node: Option<&SeenNode>,
        outages: &[Outage],
        now: Timestamp,
    ) -> Result<Timestamp, Refusal> {
        // Only root on a Host has its key, so no pod can ask.
        let Membership::Matched { join_window } = self.group.membership else { return Ok(now) };
        let is_open = |since| window::is_open(since, join_window, outages, now);
        if let Some(enrolled_at) = record.enrolled_at.filter(|at| is_open(*at)) {
            return Ok(enrolled_at);
        }
        let (instance, name) = (self.instance.id.clone(), self.node.name.clone());
        let started = self.instance.started.ok_or_else(|| Refusal::Missing("start time".into()))?;
        // A kubelet that runs on its old files has credentials, and has pods.
        let is_running = node.is_some_and(|node| node.was_heard_since(started));
        let pin = record.pin.as_ref().and_then(|pin| Some((pin, pin.stock.as_ref()?)));
        let opened = match (pin, node) {
            (Some((_, stock)), _) if stock.started < Some(started) && !is_running => started,
            (Some((pin, _)), _) if pin.has_registered(node) => {
                return Err(Refusal::AlreadyJoined { instance, why: "its Node has registered" });
            }
            (Some((_, stock)), _) => stock.opened,
            // kops-controller served this name. The Node may be that of an instance before this one.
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

    fn pin(&self, keys: Fingerprint, record: &Record, opened: Timestamp, now: Timestamp) -> Pin {
        let Node { name, group, node_ips, provider_id, dns_names, addresses } =
            (*self.node).clone();
        let verified_labels = LabelRules::verified(&self.instance, &self.node.group, "kops");
        Pin {
            identity_key: keys,
            name,
            group,
            address: node_ips[0],
            joined_at: record.pin.as_ref().map_or(now, |pin| pin.joined_at),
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
            stock: Some(StockPin {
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
        self.record.pin.is_none()
    }

    /// Whether its pin is about to take other keys.
    pub fn has_new_keys(&self) -> bool {
        self.pin.is_some() && !self.is_repeat
    }

    /// If so, it has credentials already, and gets its config with no secret in it.
    pub fn is_reboot(&self) -> bool {
        self.is_reboot
    }

    /// The machine whose name this one takes over.
    pub fn replaces(&self) -> Option<&Claim> {
        self.title.passes_from().map(|holder| &holder.instance)
    }

    pub fn findings(&self) -> Vec<String> {
        let again = match (self.is_repeat, self.is_first_join()) {
            (true, _) => Some("it asked again with the same keys, and gets the same certificates"),
            (false, false) => Some("it had certificates, and gets more for new keys"),
            (false, true) => None,
        };
        self.proven.findings.iter().cloned().chain(again.map(String::from)).collect()
    }

    /// The certificates' date and the seed of their serials, if any were asked for.
    pub fn issue(&self) -> Option<(Timestamp, Fingerprint)> {
        let pin = self.pin.as_ref()?;
        Some((pin.renewed_at, pin.stock.as_ref()?.seed))
    }

    /// What the ledger must hold before `issued`, the kubelet's certificates, leave the verifier.
    pub fn next_record(&self, issued: &[Certificate], now: Timestamp) -> Record {
        let mut record = self.record.clone();
        if let Some(pin) = self.pin.as_ref().filter(|_| !self.is_repeat) {
            record.labelled.extend(self.proven.group.labels.labels_for(pin).into_keys());
            record = Record { pin: Some(pin.clone()), ..record.joining() };
        }
        record.certified_until = record
            .certified_until
            .max(self.title.passes_from().and_then(|holder| holder.record.last_expiry()));
        let new: Vec<_> = issued
            .iter()
            .filter(|one| !record.lists(one.usage, one.fingerprint))
            .cloned()
            .collect();
        record.listing(&new, now)
    }
}

impl Pin {
    /// Whether it is a stock node's whose kubelet is not known to have been heard from.
    pub fn awaits_its_node(&self) -> bool {
        self.stock.as_ref().is_some_and(|stock| !stock.has_registered)
    }

    fn has_registered(&self, node: Option<&SeenNode>) -> bool {
        !self.awaits_its_node() || node.is_some_and(|node| node.was_heard_since(self.renewed_at))
    }
}

impl Record {
    /// Notes that a stock node's kubelet has used its certificates, if `node` shows that and it is news.
    #[must_use]
    pub fn registered(mut self, node: &SeenNode) -> Option<Self> {
        let pin = self
            .pin
            .as_mut()
            .filter(|pin| pin.awaits_its_node() && pin.has_registered(Some(node)))?;
        pin.stock.as_mut()?.has_registered = true;
        Some(self)
    }
}

impl SeenNode {
    fn was_heard_since(&self, time: Timestamp) -> bool {
        self.heartbeat.max(Some(self.created_at)) >= Some(whole_second(time))
    }

    /// By the last part alone: controller managers differ in how they write the rest.
    fn is_of_another(&self, node: &Node) -> bool {
        let last = |id: &str| id.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
        self.provider_id
            .as_deref()
            .zip(node.provider_id.as_ref())
            .is_some_and(|(its, own)| last(its) != last(own.as_str()))
    }
}

/// Kubernetes keeps no fractions.
fn whole_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
