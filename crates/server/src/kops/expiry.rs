//! Background tasks for kOps nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use nodeproof_decision::Record;
use nodeproof_kubernetes::Cluster;

use nodeproof_protocol::{Claim, NodeName};

use crate::verifier::Verifier;

/// The warning starts 60 days before expiry. A plain reboot renews nothing, so an operator needs
/// time for a rolling update.
const NOTICE: SignedDuration = SignedDuration::from_hours(60 * 24);
/// The shortest lifetime of a certificate that kops-controller issues.
const SHORTEST_LIFE: SignedDuration = SignedDuration::from_hours(455 * 24);
const CLOCK_SKEW: SignedDuration = SignedDuration::from_hours(1);
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
const BETWEEN_WARNINGS: Duration = Duration::from_secs(6 * 3600);

/// Returns each kOps node whose certificate expires soon, with a warning message.
pub async fn expiring(
    records: &[(Claim, Record)],
    cluster: Option<&Cluster>,
    lifetime: Duration,
    now: Timestamp,
) -> Vec<(NodeName, String)> {
    let nodes = match cluster {
        Some(cluster) => cluster.nodes().await.unwrap_or_default(),
        None => Vec::new(),
    };
    let workers = nodes.into_iter().filter(|node| !node.labels.contains_key(CONTROL_PLANE));
    warnings(records, workers.map(|node| (node.name, node.created_at)), lifetime, now)
}

/// A Node from before the switch to nodeproof has no record, so its expiry is estimated from its
/// age. `lifetime` is the lifetime of the agent's certificates.
fn warnings(
    records: &[(Claim, Record)],
    created: impl IntoIterator<Item = (NodeName, Timestamp)>,
    lifetime: Duration,
    now: Timestamp,
) -> Vec<(NodeName, String)> {
    let mut ends: BTreeMap<_, _> =
        created.into_iter().map(|(name, at)| (name, Some(at + SHORTEST_LIFE))).collect();
    for (_, record) in records {
        ends.extend(record.registration.iter().map(|registration| {
            // The agent renews only the kubelet's certificate. kube-proxy's certificate expires
            // together with the certificate that the agent adopted.
            let is_from_nodeup = registration.kops.is_some()
                || record.certified_until > Some(registration.renewed_at + lifetime + CLOCK_SKEW);
            let is_kops_node = is_from_nodeup && !record.is_revoked_or_removed();
            (registration.name.clone(), record.certified_until.filter(|_| is_kops_node))
        }));
    }
    let soon = |(name, until): (NodeName, Option<Timestamp>)| {
        let until = until.filter(|until| until.duration_since(now) < NOTICE)?;
        let warning = format!(
            "kOps's certificates of {name} may end at {until:.0}; replace the node, or run \
             `nodeproof nodes enroll` for it and reboot it"
        );
        Some((name, warning))
    };
    ends.into_iter().filter_map(soon).collect()
}

pub async fn warn_of_expiry(verifier: &Verifier) {
    let cluster = verifier.enforcer.as_ref().map(|enforcer| &enforcer.cluster);
    loop {
        // Without the ledger, every Node would appear to be from before the switch to nodeproof.
        let found = match verifier.ledger.records().await {
            Ok(records) => {
                expiring(
                    &records,
                    cluster,
                    verifier.committer.issuer.lifetime(),
                    verifier.clock.now(),
                )
                .await
            }
            Err(error) => {
                tracing::warn!("the ledger: {error}");
                Vec::new()
            }
        };
        for (name, warning) in found {
            tracing::warn!("{warning}");
            if let Some(enforcer) = &verifier.enforcer {
                enforcer.reports.warn(&name, "NodeproofExpiring", "expiring", warning);
            }
        }
        tokio::time::sleep(BETWEEN_WARNINGS).await;
    }
}

#[cfg(test)]
mod tests {
    use nodeproof_decision::KopsRegistration;
    use nodeproof_protocol::Fingerprint;

    use nodeproof_decision::Registration;

    use super::*;
    fn registered_record(name: &NodeName) -> Record {
        let registration = Registration {
            identity_key: nodeproof_protocol::Fingerprint::of(b"key"),
            name: name.clone(),
            group: "workers".parse().unwrap(),
            address: [198, 18, 0, 11].into(),
            joined_at: Timestamp::UNIX_EPOCH,
            renewed_at: Timestamp::UNIX_EPOCH,
            profile: Default::default(),
            tpm: None,
            kops: None,
            join_by: None,
        };
        Record { registration: Some(registration), ..Record::default() }
    }

    const WEEK: Duration = Duration::from_secs(7 * 86_400);

    #[test]
    fn only_a_certificate_from_nodeup_is_warned_of_and_only_in_its_last_60_days() {
        let count = |is_kops_node: bool, days: i64| {
            let (mut record, now) =
                (registered_record(&"a".parse().unwrap()), Timestamp::UNIX_EPOCH);
            let registration = KopsRegistration {
                started: None,
                opened: now,
                seed: Fingerprint::of(b""),
                has_registered: true,
            };
            record.registration.as_mut().unwrap().kops = is_kops_node.then_some(registration);
            record.certified_until = Some(now + SignedDuration::from_hours(days * 24));
            let old_node = ("a".parse().unwrap(), now - SHORTEST_LIFE);
            warnings(&[("inventory/a".parse().unwrap(), record)], [old_node], WEEK, now).len()
        };
        assert_eq!([59, -1, 61].map(|days| count(true, days)), [1, 1, 0]);
        assert_eq!([1, 59].map(|days| count(false, days)), [0, 1]);
    }

    #[test]
    fn a_node_from_before_the_switch_is_warned_of_by_its_age() {
        let at_age = |days: i64| {
            let created = Timestamp::UNIX_EPOCH;
            let now = created + SignedDuration::from_hours(days * 24);
            warnings(&[], [("a".parse().unwrap(), created)], WEEK, now).len()
        };
        assert_eq!([395, 396].map(at_age), [0, 1]);
    }
}
