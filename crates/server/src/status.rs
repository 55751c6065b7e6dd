//! Answers a machine's status query. The answer grants nothing, so it gets no audit record.

use std::sync::Arc;

use nodeproof_decision::Holder;
use nodeproof_protocol::Claim;
use nodeproof_protocol::message::{NodeStatus, StatusQuery};

use crate::verifier::Verifier;

/// Returns `None` if the ledger cannot be read. Each node asks every minute, so a healthy
/// status is served from the watch cache.
pub async fn of(verifier: &Verifier, query: &StatusQuery) -> Option<NodeStatus> {
    if let Some(cached) = verifier.ledger.cached(&query.node).filter(|cached| cached.is_live) {
        let status = status_by(verifier, query, cached.holder).await;
        if status == NodeStatus::default() {
            return Some(status);
        }
    }
    let turn = verifier.limits.probe().await;
    let holder = verifier.ledger.governor(&query.node).await.ok()?;
    drop(turn);
    Some(status_by(verifier, query, holder.map(Arc::new)).await)
}

async fn status_by(
    verifier: &Verifier,
    query: &StatusQuery,
    holder: Option<Arc<Holder>>,
) -> NodeStatus {
    let presence = match holder.as_ref().map(|holder| &holder.instance) {
        Some(instance @ Claim::Inventory { .. }) => verifier.providers.look_up(instance).await.ok(),
        _ => None,
    };
    let kubelets_renew = verifier.committer.issuer.kubelet_lifetime().is_some();
    verifier.policy.status_of(query, holder.as_deref(), presence, kubelets_renew)
}
