//! Decides which machines are tainted or denied.
//!
//! Many machines that fail at once more likely show a mistaken policy or a blocked port than an attack. So
//! only a share of each group is affected, and the others are only labelled. Stale and bad machines are
//! counted apart, so that machines that are switched off cannot shield one that is bad.

use std::cmp::Reverse;
use std::collections::HashMap;

use jiff::Timestamp;
use nodeproof_protocol::{Claim, GroupName};

use crate::policy::Policy;
use crate::record::Record;
use crate::record::health::Consequence;
use crate::record::health::{Health, HealthState};

#[derive(Debug, Default, PartialEq)]
pub struct Review<'a> {
    /// These machines must get another consequence.
    pub changes: Vec<(&'a Claim, &'a Health, Consequence)>,
    /// These machines are spared, because too many of their group have failed.
    pub held: Vec<&'a Claim>,
}

/// Takes the whole ledger. A machine whose certificates have expired counts no longer.
/// `enforces` is false in `mode: audit`, where machines are only labelled.
pub fn consequences<'a>(
    records: &'a [(Claim, Record)],
    policy: &Policy,
    enforces: bool,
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
            failing
                .entry((&registration.group, health.state))
                .or_default()
                .push((instance, health));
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
        // Every replica sorts alike, and a machine that is affected stays so.
        machines.sort_by_key(|(instance, health)| {
            (Reverse(health.consequence), health.since, *instance)
        });
        for (rank, (instance, health)) in machines.into_iter().enumerate() {
            let given = if rank < limit { wanted } else { Consequence::Label };
            review.held.extend((given < wanted).then_some(instance));
            review
                .changes
                .extend((given != health.consequence).then_some((instance, health, given)));
        }
    }
    review
}
