//! Stage 1: the caller signed this session's binding. It could still be anyone.

use std::sync::Arc;
use std::time::Duration;

use nodeproof_protocol::callback::Challenge;
use nodeproof_protocol::message::Node;
use nodeproof_protocol::{Binding, Claim, GroupName, Keys, NodeName, Session};

use crate::policy::placement::{Placed, running};
use crate::{
    Attestation, EvidenceKind, Instance, LabelRules, Located, LookupResult, Policy, Refusal,
    Registration, TpmRules,
};

pub struct Claimed {
    session: Session,
    keys: Keys,
    binding: Binding,
}

/// Holds the data that is passed on to the later stages.
#[derive(Clone)]
pub(crate) struct Subject {
    pub instance: Instance,
    pub evidence_kind: EvidenceKind,
    /// This is the group that the record had when the node's name and group were chosen.
    pub registered_group: Option<GroupName>,
    pub join_window: Option<Duration>,
    pub label_rules: LabelRules,
    pub has_controller_manager: bool,
    pub tpm_rules: Arc<TpmRules>,
    pub keys: Keys,
    pub binding: Binding,
    pub node: Node,
    pub findings: Vec<String>,
}

impl Claimed {
    pub fn check(
        session: Session,
        keys: Keys,
        signature: &[u8],
        policy: &Policy,
    ) -> Result<Self, Refusal> {
        policy.check_cluster(&session.cluster)?;
        policy.check_scope(&session.claim)?;
        let binding = session.bind(&keys);
        if !keys.identity.signed(binding.as_bytes(), signature) {
            return Err(Refusal::BadSignature);
        }
        Ok(Self { session, keys, binding })
    }

    pub fn claim(&self) -> &Claim {
        &self.session.claim
    }

    /// Replaces the claimed name of an inventory entry or a Machine with
    /// `name`. An inventory knows a machine by several
    /// names, and the ledger by one. The caller gains nothing by this: it has no evidence to give,
    /// so it could have claimed `name` itself.
    #[must_use]
    pub fn listed_as(mut self, name: NodeName) -> Self {
        match &mut self.session.claim {
            Claim::Inventory { name: claimed } => *claimed = name,
            claim if claim.provider() == Claim::CLUSTER_API => {
                *claim = Claim::of_machine(&name).unwrap_or(claim.clone())
            }
            Claim::Cloud { .. } => {}
        }
        self
    }

    /// Returns the binding that the evidence must carry.
    pub fn binding(&self) -> Binding {
        self.binding
    }

    /// Works out, from the provider's answers alone, who the claimed machine is and where it must
    /// answer. `pin` is the machine's registration in the ledger.
    pub fn locate(
        self,
        attestation: Attestation,
        lookup: LookupResult,
        registration: Option<&Registration>,
        policy: &Policy,
    ) -> Result<Located, Refusal> {
        if attestation.instance() != self.claim() {
            return Err(Refusal::EvidenceOfAnother { attested: attestation.instance().clone() });
        }
        let evidence_kind = attestation.evidence_kind().clone();
        let instance = running(lookup, self.claim())?;
        let registered = registration.map(|registration| (&registration.name, &registration.group));
        let Placed { group, node, findings } =
            policy.place(&instance, &evidence_kind, registered)?;
        let target = policy.target(&instance, &node)?;
        let challenge = Challenge::fresh(&self.session.exporter);
        let subject = Subject {
            join_window: group.join_window(&instance),
            instance,
            evidence_kind,
            registered_group: registration.map(|registration| registration.group.clone()),
            label_rules: group.labels.clone(),
            has_controller_manager: group.has_controller_manager,
            tpm_rules: group.tpm.clone(),
            keys: self.keys,
            binding: self.binding,
            node,
            findings,
        };
        Ok(Located { subject, target, challenge })
    }
}
