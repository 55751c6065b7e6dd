//! Answers a machine's status query. The answer grants nothing, so it gets no audit record.

use std::sync::Arc;

use nodeproof_decision::Holder;
use nodeproof_protocol::Claim;
use nodeproof_protocol::message::{NodeStatus, StatusQuery};

use crate::verifier::Verifier;

impl Verifier {
    /// Returns `None` if the ledger cannot be read. Each node asks every minute, so a healthy
    /// status is served from the watch cache.
    pub async fn status_of(&self, query: &StatusQuery) -> Option<NodeStatus> {
        if let Some(cached) = self.ledger.cached(&query.node).filter(|cached| cached.is_live) {
            let status = self.status_by(query, cached.holder).await;
            if status == NodeStatus::default() {
                return Some(status);
            }
        }
        let turn = self.limits.probe().await;
        let holder = self.ledger.governor(&query.node).await.ok()?;
        drop(turn);
        Some(self.status_by(query, holder.map(Arc::new)).await)
    }

    async fn status_by(&self, query: &StatusQuery, holder: Option<Arc<Holder>>) -> NodeStatus {
        let presence = match holder.as_ref().map(|holder| &holder.instance) {
            Some(instance @ Claim::Inventory { .. }) => self.providers.look_up(instance).await.ok(),
            _ => None,
        };
        let kubelets_renew = self.issuer.kubelet_lifetime().is_some();
        self.policy.status_of(query, holder.as_deref(), presence, kubelets_renew)
    }
}
