//! Answers a machine's status query. The answer grants nothing, so it gets no audit record.

use std::sync::Arc;

use nodeproof_decision::Owner;
use nodeproof_protocol::Claim;
use nodeproof_protocol::message::{NodeStatus, StatusQuery};

use crate::verifier::Verifier;

/// Returns `None` if the ledger cannot be read. Each node asks every minute, so a healthy
/// status is served from the watch cache.
pub async fn of(verifier: &Verifier, query: &StatusQuery) -> Option<NodeStatus> {
    if let Some(cached) = verifier.ledger.cached(&query.node).filter(|cached| cached.is_live) {
        let status = status_by(verifier, query, cached.owner).await;
        if status.problem.is_none() && !status.rejoin {
            return Some(status);
        }
    }
    let permit = verifier.limits.probe().await;
    let owner = verifier.ledger.managed_owner(&query.node).await.ok()?;
    drop(permit);
    Some(status_by(verifier, query, owner.map(Arc::new)).await)
}

async fn status_by(
    verifier: &Verifier,
    query: &StatusQuery,
    owner: Option<Arc<Owner>>,
) -> NodeStatus {
    let lookup = match owner.as_ref().map(|owner| &owner.instance) {
        Some(instance @ Claim::Inventory { .. }) => verifier.providers.look_up(instance).await.ok(),
        _ => None,
    };
    let kubelets_renew = verifier.committer.issuer.kubelet_lifetime().is_some();
    let mut status = verifier.policy.status_of(query, owner.as_deref(), lookup, kubelets_renew);
    if let Some(owner) = owner {
        status.rejoin |=
            status.problem.is_none() && verifier.join_ca_pins.are_news_to(query, &owner.record);
    }
    status
}
