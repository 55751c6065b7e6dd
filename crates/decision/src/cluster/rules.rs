//! The settings that the webhooks and the controllers decide by, beside the policy.

use std::time::Duration;

use jiff::Timestamp;

use crate::{Denial, SHORTEST_LIFETIME, Usage};

#[derive(Debug, Clone)]
pub struct ClusterRules {
    /// This is false in `mode: audit`.
    pub enforces: bool,
    pub has_webhooks: bool,
    /// Joins give bootstrap tokens, so kubelets ask for their own client certificates.
    pub kubelets_renew: bool,
    pub client_lifetime: Duration,
    pub serving_lifetime: Duration,
    /// The host part of `api.endpoint`, which no node may have a certificate for.
    pub api_host: Option<String>,
    /// When this verifier started.
    pub started_at: Timestamp,
}

impl ClusterRules {
    /// An operator's revocation or removal applies in `mode: audit` too.
    pub fn applies(&self, denial: &Denial) -> bool {
        self.enforces || denial.is_from_admin_action()
    }

    /// Returns the lifetime of a certificate that a kubelet asks for.
    pub fn lifetime(&self, usage: Usage) -> Duration {
        SHORTEST_LIFETIME.max(match usage {
            Usage::Client => self.client_lifetime,
            Usage::Serving => self.serving_lifetime,
        })
    }
}
