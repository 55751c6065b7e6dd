//! The nodes and certificates that API servers deny by themselves, with no verifier.
//!
//! The list is derived from the ledger. It also repeats admin actions, and each control-plane host
//! keeps a copy, so that an admin action survives a restore of the ledger or of etcd.
//!
//! The serialized form is stored. Add optional fields only.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::{Claim, Fingerprint, NodeName};
use serde::{Deserialize, Serialize};

use crate::record::health::Consequence;
use crate::{Exemptions, Record, Revocation};

/// At most this many names of terminated instances are denied, which keeps the list inside etcd's
/// size limit for one object.
const MAX_GONE: usize = 5000;
/// The ledger remembers a lifted admin action for ever, so the deny list needs to keep it only
/// until every host has seen it.
const KEEP_LIFTED: SignedDuration = SignedDuration::from_hours(90 * 24);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DenyList {
    /// The serial rises with each write. It is roughly the time of that write, in milliseconds.
    pub serial: u64,
    /// This is the latest serial after which open connections must be closed.
    pub disconnect: u64,
    pub nodes: BTreeMap<NodeName, Exclusion>,
    /// These certificates are denied one by one, because another machine may use their name. Each
    /// maps to its expiry.
    pub certificates: BTreeMap<Fingerprint, Timestamp>,
    /// Revocations and removals are keyed by instance.
    pub revocations: BTreeMap<String, AdminAction>,
    pub removals: BTreeMap<String, AdminAction>,
}

/// Says why a name is denied. The weakest reason comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exclusion {
    /// The cloud has terminated the instance, so it has no connections.
    Gone,
    Unattested,
    Unlisted,
    Forgotten,
    Removed,
    Revoked,
}

/// Describes the latest revocation or removal of one machine.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AdminAction {
    pub at: Timestamp,
    /// This is false once the action has been lifted.
    pub stands: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeName>,
}

impl DenyList {
    /// Returns the newer of two copies, extended with whatever only the older one has.
    #[must_use]
    pub fn merged(self, other: Self) -> Self {
        let (mut newer, older) =
            if self.serial >= other.serial { (self, other) } else { (other, self) };
        newer.disconnect = newer.disconnect.max(older.disconnect);
        for (actions, more, why) in [
            (&mut newer.removals, older.removals, Exclusion::Removed),
            (&mut newer.revocations, older.revocations, Exclusion::Revoked),
        ] {
            for (instance, action) in more {
                let is_news = actions.get(&instance) < Some(&action);
                if is_news && action.stands {
                    let denied = action.node.iter().filter(|name| older.nodes.contains_key(name));
                    newer.nodes.extend(denied.map(|name| (name.clone(), why)));
                    actions.insert(instance, action);
                } else if is_news && actions.contains_key(&instance) {
                    actions.insert(instance, action);
                }
            }
        }
        // A certificate may be missing from the newer copy only if it had expired when that copy
        // was written.
        let is_live = |(_, until): &(_, Timestamp)| serial_at(*until) > newer.serial;
        newer.certificates.extend(older.certificates.into_iter().filter(is_live));
        newer
    }

    /// Returns the instances for which a revocation or removal is in effect.
    pub fn denied_instances(&self) -> BTreeSet<Claim> {
        let in_effect = self.revocations.iter().chain(&self.removals).filter(|(_, by)| by.stands);
        in_effect.filter_map(|(instance, _)| instance.parse().ok()).collect()
    }

    /// Returns the record with any admin actions that it has lost put back.
    pub fn repaired(&self, instance: &Claim, record: Record) -> Record {
        self.repair(instance, &record).unwrap_or(record)
    }

    /// Returns the record with its lost admin actions put back, or `None` if it has lost none.
    pub fn repair(&self, instance: &Claim, before: &Record) -> Option<Record> {
        let key = instance.to_string();
        let lost = |actions: &BTreeMap<String, AdminAction>, is_there: bool, lifted_at| {
            actions
                .get(&key)
                .filter(|by| by.stands && !is_there && Some(by.at) > lifted_at)
                .cloned()
        };
        let named = |record: Record, action: AdminAction| {
            action.node.into_iter().fold(record, Record::known_as)
        };
        let mut record = before.clone();
        if let Some(action) =
            lost(&self.revocations, record.revocation.is_some(), record.reinstated_at)
        {
            let note = Some("put back from the deny list, after a restore".into());
            record = record.revoked(Revocation { at: action.at, by: "nodeproof".into(), note });
            record = named(record, action);
        }
        if let Some(action) =
            lost(&self.removals, record.removed_at().is_some(), record.readmitted_at)
        {
            record = named(record.removed(action.at), action);
        }
        (record != *before).then_some(record)
    }

    /// Derives the deny list from the whole ledger, keeping this list's serial. If `enforces` is
    /// false, only admin actions lead to an entry.
    #[must_use]
    pub fn derived(
        &self,
        records: &[(Claim, Record)],
        exemptions: &Exemptions,
        enforces: bool,
        now: Timestamp,
    ) -> Self {
        let mut next = Self { nodes: BTreeMap::new(), ..self.clone() };
        let (mut admitted, mut gone) = (BTreeSet::new(), Vec::new());
        for (instance, record) in records {
            next.note_admin_actions(instance, record);
            let Some(name) = record.name() else { continue };
            match exclusion(instance, record, now).filter(|why| enforces || why.is_admin_action()) {
                Some(_) if exemptions.is_control_plane(name.as_str()) => {}
                Some(Exclusion::Gone) => gone.push((record.last_expiry(), name)),
                Some(why) => {
                    let strongest = next.nodes.entry(name.clone()).or_insert(why);
                    *strongest = why.max(*strongest);
                }
                None => admitted.extend(record.registration.as_ref().map(|_| name)),
            }
        }
        gone.sort();
        for (_, name) in gone.into_iter().rev().take(MAX_GONE) {
            next.nodes.entry(name.clone()).or_insert(Exclusion::Gone);
        }
        // A name that another machine has taken over must work, so the previous owner's
        // certificates are denied instead.
        next.nodes.retain(|name, _| !admitted.contains(name));
        for (_, record) in records {
            let was_denied = record.name().is_some_and(|name| self.nodes.contains_key(name));
            if record.name().is_some_and(|name| admitted.contains(name))
                && (enforces || record.is_revoked_or_removed() || was_denied)
            {
                next.certificates
                    .extend(record.dropped.iter().map(|c| (c.fingerprint, c.expires_at)));
            }
        }
        next.certificates.retain(|_, until| *until > now);
        for actions in [&mut next.revocations, &mut next.removals] {
            actions
                .retain(|_, action| action.stands || now.duration_since(action.at) < KEEP_LIFTED);
        }
        next
    }

    /// Adds the names in `earlier` that none of `records` mentions. The reason for denying such a
    /// name may be in a record that cannot be read.
    #[must_use]
    pub fn keeping_unexplained(mut self, earlier: &Self, records: &[(Claim, Record)]) -> Self {
        let named = BTreeSet::from_iter(records.iter().filter_map(|(_, record)| record.name()));
        let unexplained = earlier.nodes.iter().filter(|(name, _)| !named.contains(name));
        self.nodes.extend(unexplained.map(|(name, why)| (name.clone(), *why)));
        self
    }

    /// Makes this list the successor of `earlier`. Open connections are closed if `disconnects` is
    /// true, or if the list newly denies a machine that may have some.
    #[must_use]
    pub fn following(self, earlier: &Self, disconnects: bool, now: Timestamp) -> Self {
        let serial = serial_at(now).max(earlier.serial + 1);
        let is_new = |(name, why): (&NodeName, &Exclusion)| {
            *why > Exclusion::Gone && earlier.nodes.get(name) <= Some(&Exclusion::Gone)
        };
        let disconnects = disconnects || self.nodes.iter().any(is_new);
        Self { serial, disconnect: if disconnects { serial } else { earlier.disconnect }, ..self }
    }

    /// Returns how long ago the list was written.
    pub fn age(&self, now: Timestamp) -> std::time::Duration {
        std::time::Duration::from_millis(serial_at(now).abs_diff(self.serial))
    }

    fn note_admin_actions(&mut self, instance: &Claim, record: &Record) {
        let revoked_at = record.revocation.as_ref().map(|revocation| revocation.at);
        for (actions, given_at, lifted_at) in [
            (&mut self.revocations, revoked_at, record.reinstated_at),
            (&mut self.removals, record.removed_at(), record.readmitted_at),
        ] {
            let given =
                given_at.map(|at| AdminAction { at, stands: true, node: record.name().cloned() });
            let Some(action) =
                given.or(lifted_at.map(|at| AdminAction { at, stands: false, node: None }))
            else {
                continue;
            };
            let known = actions.entry(instance.to_string()).or_insert(action.clone());
            *known = action.max(known.clone());
        }
    }
}

impl Exclusion {
    fn is_admin_action(self) -> bool {
        self >= Self::Forgotten
    }
}

fn exclusion(instance: &Claim, record: &Record, now: Timestamp) -> Option<Exclusion> {
    match record {
        Record { revocation: Some(_), .. } => Some(Exclusion::Revoked),
        _ if record.removed_at().is_some() => Some(Exclusion::Removed),
        // The machine is denied even after its certificates expire, because its pods stay bound and
        // their tokens last longer.
        Record { removal: Some(_), .. } if matches!(instance, Claim::Inventory { .. }) => {
            Some(Exclusion::Unlisted)
        }
        Record { removal: None, .. } if record.consequence() == Consequence::Deny => {
            Some(Exclusion::Unattested)
        }
        _ if !record.is_certified(now) => None,
        Record { registration: Some(_), removal: None, .. } => None,
        Record { registration: None, enrolled_at: Some(_), .. } => Some(Exclusion::Forgotten),
        Record { .. } => Some(Exclusion::Gone),
    }
}

fn serial_at(time: Timestamp) -> u64 {
    time.as_millisecond().try_into().unwrap_or_default()
}
