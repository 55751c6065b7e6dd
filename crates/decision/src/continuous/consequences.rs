//! Decides which machines are tainted or denied.
//!
//! Many machines that fail at once more likely show a mistaken policy or a blocked port than an attack. So
//! only a share of each group is affected, and the others are only labelled. Stale and bad machines are
//! counted apart. The share protects working nodes, so a machine that is switched off gives up its place in it.

use std::cmp::Reverse;
use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::{Claim, GroupName, NodeName};

use crate::policy::Policy;
use crate::record::Record;
use crate::record::health::Consequence;
use crate::record::health::{Health, HealthState};

/// Kubernetes itself takes a node for unreachable after 50 seconds with no heartbeat.
const HEARTBEAT_AGE: SignedDuration = SignedDuration::from_mins(1);

/// When each kubelet last renewed its Lease, as it was read at one time.
pub struct Heartbeats {
    pub renewed_at: HashMap<NodeName, Timestamp>,
    pub read_at: Timestamp,
}

impl Heartbeats {
    fn is_off(&self, name: &NodeName) -> bool {
        self.renewed_at.get(name).is_none_or(|at| self.read_at.duration_since(*at) > HEARTBEAT_AGE)
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Review<'a> {
    /// These machines must get another consequence.
    pub changes: Vec<(&'a Claim, &'a Health, Consequence)>,
    /// These machines are spared, because too many of their group have failed.
    pub held: Vec<&'a Claim>,
}

/// Takes the whole ledger. A machine whose certificates have expired counts no longer.
/// `enforces` is false in `mode: audit`, where machines are only labelled.
/// Without `heartbeats` every machine counts as running. They matter only if some machine is then held.
pub fn consequences<'a>(
    records: &'a [(Claim, Record)],
    policy: &Policy,
    enforces: bool,
    heartbeats: Option<&Heartbeats>,
    now: Timestamp,
) -> Review<'a> {
    let (mut sizes, mut failing) =
        (HashMap::<&GroupName, usize>::new(), HashMap::<_, Vec<_>>::new());
    for (instance, record) in records.iter().filter(|(_, record)| {
        !record.is_revoked_or_removed() && record.last_expiry().is_none_or(|expiry| expiry > now)
    }) {
        let Some(registration) = &record.registration else { continue };
        *sizes.entry(&registration.group).or_default() += 1;
        if let Some(health) =
            record.health.as_ref().filter(|health| health.state != HealthState::Good)
        {
            // A kubelet that is denied cannot renew its Lease, however well it runs.
            let is_off = health.consequence != Consequence::Deny
                && heartbeats.is_some_and(|heartbeats| heartbeats.is_off(&registration.name));
            failing
                .entry((&registration.group, health.state))
                .or_default()
                .push((instance, health, is_off));
        }
    }

    let mut review = Review::default();
    for ((group, state), mut machines) in failing {
        let Some(rules) = policy.group(group).and_then(|group| group.tpm.continuous.as_ref())
        else {
            continue;
        };
        let wanted = match state {
            _ if !enforces => Consequence::Label,
            HealthState::Bad => rules.on_bad,
            HealthState::Stale | HealthState::Good => rules.on_stale,
        };
        let limit = (sizes[group] * usize::from(rules.max_affected) / 100).max(1);
        // A running machine that is affected stays so.
        machines.sort_by_key(|(instance, health, is_off)| {
            (*is_off, Reverse(health.consequence), health.since, *instance)
        });
        for (rank, (instance, health, is_off)) in machines.into_iter().enumerate() {
            let given = match rank < limit {
                true => wanted,
                // A kubelet can stay Ready with no Lease, so seeming to be off must gain it nothing.
                false if is_off => wanted.min(Consequence::Taint),
                false => Consequence::Label,
            };
            review.held.extend((given < wanted).then_some(instance));
            review
                .changes
                .extend((given != health.consequence).then_some((instance, health, given)));
        }
    }
    review
}
