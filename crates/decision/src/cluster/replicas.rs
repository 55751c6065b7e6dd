//! Which replica's policy the cluster follows while the replicas disagree.

use std::collections::HashMap;

use jiff::Timestamp;
use nodeproof_protocol::Fingerprint;

/// Takes each running replica's policy with the time at which it loaded that policy, and returns the
/// policy that appeared last. A replica that starts with an outdated copy of a policy that another
/// still has therefore does not bring that policy back.
pub fn newest_policy(
    replicas: impl IntoIterator<Item = (Fingerprint, Timestamp)>,
) -> Option<Fingerprint> {
    let mut appeared = HashMap::new();
    for (policy, since) in replicas {
        appeared.entry(policy).and_modify(|first| *first = since.min(*first)).or_insert(since);
    }
    appeared.into_iter().max_by_key(|(policy, since)| (*since, *policy)).map(|(policy, _)| policy)
}
