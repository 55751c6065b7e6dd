//! Decides what becomes of a machine from which no quote comes.

use std::time::Duration;

use jiff::Timestamp;

use crate::{Health, HealthState, Policy, Record};

#[derive(Debug, PartialEq)]
pub enum Silence {
    Harmless,
    Stale(Health),
    /// The machine's group now attests only at joins, so its health is dropped.
    Expected,
}

/// A bad machine stays bad, or it could escape `on_bad` by falling silent.
pub fn silence(record: &Record, policy: &Policy, lasted: Duration, now: Timestamp) -> Silence {
    let group =
        record.registration.as_ref().and_then(|registration| policy.group(&registration.group));
    let Some((health, group)) = record.health.as_ref().zip(group) else { return Silence::Harmless };
    match &group.tpm.continuous {
        None => Silence::Expected,
        Some(rules)
            if health.state == HealthState::Good
                && lasted > rules.stale_after
                && !record.is_revoked_or_removed() =>
        {
            let problem = format!(
                "it has sent no quote for {} s; check that nodeproof-resident runs on it",
                lasted.as_secs()
            );
            Silence::Stale(health.becoming(HealthState::Stale, Some(problem), now))
        }
        Some(_) => Silence::Harmless,
    }
}
