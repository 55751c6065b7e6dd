//! Predicts whether a running node keeps working once the cluster is in `mode: enforce`.

use jiff::Timestamp;
use nodeproof_protocol::NodeName;

use crate::{Denial, NodeChange, Owner, Policy, Requester, Usage};

impl Policy {
    /// Returns the denial that the node would meet: at once, or when its kubelet next registers its Node
    /// with `addresses`. A node that an operator has shut out is denied in either mode, and so passes.
    pub fn check_survives(
        &self,
        name: &NodeName,
        addresses: &[String],
        owner: Option<&Owner>,
        now: Timestamp,
    ) -> Result<(), Denial> {
        let certificates = owner.iter().flat_map(|owner| &owner.record.certificates);
        let mut allowed =
            certificates.filter(|own| own.usage == Usage::Client && own.expires_at > now);
        let kubelet = Requester {
            user: format!("{}{name}", nodeproof_protocol::message::Node::USER_PREFIX),
            certificate: allowed.next().map(|own| own.fingerprint),
            ..Requester::default()
        };
        let change = NodeChange {
            name: name.clone(),
            is_new: false,
            provider_id: None,
            // A trusted user may have written addresses that the kubelet itself never reports.
            addresses: if self.exemptions.trusted_users.is_empty() {
                addresses.into()
            } else {
                Vec::new()
            },
            taints: Vec::new(),
        };
        match self
            .authorize(&kubelet, owner)
            .and_then(|()| self.check_node(&kubelet, &change, owner, None))
        {
            Err(denial) if denial.is_from_admin_action() => Ok(()),
            verdict => verdict,
        }
    }
}
