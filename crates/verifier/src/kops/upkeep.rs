//! What stock nodes need between their requests.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use nodeproof_decision::{Holder, Pin, Record, Refusal};
use nodeproof_kubernetes::Cluster;
use nodeproof_protocol::{Claim, NodeName};

use crate::ledger::{Ledger, plan};
use crate::verifier::Verifier;

/// A plain reboot renews nothing, so an operator needs time for a rolling update.
const NOTICE: SignedDuration = SignedDuration::from_hours(60 * 24);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(6 * 3600);

/// So that deleting the Node does not open its machine to certificates again.
pub async fn note_registration(
    cluster: &Cluster,
    ledger: &dyn Ledger,
    holder: &Holder,
) -> Result<(), Refusal> {
    let Some(Pin { name, .. }) = holder.record.pin.as_ref().filter(|pin| pin.awaits_its_node())
    else {
        return Ok(());
    };
    if let Some(node) = cluster.seen_node(name).await? {
        plan::edit(ledger, &holder.instance, |record| record.registered(&node)).await?;
    }
    Ok(())
}

/// Each stock node whose certificate ends soon, with the warning for it.
pub fn expiring(records: &[(Claim, Record)], now: Timestamp) -> Vec<(NodeName, String)> {
    let soon = |(_, record): &(Claim, Record)| {
        let name = &record
            .pin
            .as_ref()
            .filter(|pin| pin.stock.is_some() && record.revocation.is_none())?
            .name;
        let until = record.certified_until.filter(|until| until.duration_since(now) < NOTICE)?;
        Some((
            name.clone(),
            format!(
                "the kubelet's certificate of {name} ends at {until:.0}; replace the node, or run `nodeproof nodes enroll {name}` and reboot it"
            ),
        ))
    };
    records.iter().filter_map(soon).collect()
}

pub async fn warn_of_expiry(verifier: &Verifier) {
    loop {
        for (name, warning) in
            expiring(&verifier.ledger.records().await.unwrap_or_default(), Timestamp::now())
        {
            tracing::warn!("{warning}");
            verifier.gate.iter().for_each(|gate| {
                gate.reports.warn(&name, "NodeproofExpiring", "expiring", warning.clone())
            });
        }
        tokio::time::sleep(BETWEEN_WARNINGS).await;
    }
}

#[cfg(test)]
mod tests {
    use nodeproof_decision::stock::StockPin;
    use nodeproof_protocol::Fingerprint;

    use super::*;
    use crate::ledger::tests::pinned;

    #[test]
    fn only_a_stock_node_is_warned_of_and_only_in_its_last_60_days() {
        let warnings = |is_stock: bool, days: i64| {
            let (mut record, now) = (pinned(&"a".parse().unwrap()), Timestamp::UNIX_EPOCH);
            let pin = StockPin { started: None, seed: Fingerprint::of(b""), has_registered: true };
            record.pin.as_mut().unwrap().stock = is_stock.then_some(pin);
            record.certified_until = Some(now + SignedDuration::from_hours(days * 24));
            expiring(&[("inventory/a".parse().unwrap(), record)], now).len()
        };
        assert_eq!([59, -1, 61].map(|days| warnings(true, days)), [1, 1, 0]);
        assert_eq!(warnings(false, 1), 0);
    }
}
