//! Judges the serving request of a kubelet that joined without nodeproof.
//!
//! Nothing shows that such a kubelet runs on the machine whose name it has. What is checked is that it gets
//! that machine's names and addresses, and no others.

use nodeproof_protocol::message::Node;
use nodeproof_protocol::{Claim, LabelKey, NodeName};

use super::signing::{Approval, SigningRequest};
use crate::instance::Instance;
use crate::instance::LookupResult;
use crate::policy::Policy;
use crate::policy::placement::{describe, name, running};
use crate::policy::tpm::TpmNeed;
use crate::{Denial, NodeMetadata, Refusal, Usage};

impl SigningRequest {
    /// Returns whether this is a node's request for a serving certificate. Others are for other approvers.
    pub fn is_kubelet_serving_request(&self) -> bool {
        self.usage == Usage::Serving && self.requester.node().is_some()
    }
}

impl NodeMetadata {
    /// Returns the label of a Node whose request was approved like this. A kubelet cannot set it.
    pub fn agentless_label() -> (String, String) {
        let key = LabelKey::trusted("attestation").expect("this is a label's name");
        (key.to_string(), "agentless".into())
    }

    pub(super) fn is_agentless(&self) -> bool {
        let (key, value) = Self::agentless_label();
        self.labels.get(&key) == Some(&value)
    }
}

impl Policy {
    /// `candidates` are the machines that the Node's name and provider ID point to. The Node chose its provider
    /// ID, so a machine counts only if its group would give it the requester's name.
    pub fn judge_agentless(
        &self,
        request: &SigningRequest,
        candidates: &[(Claim, LookupResult)],
    ) -> Result<Approval, Denial> {
        let asked = request.read().map_err(Denial::Malformed)?;
        if !request.is_kubelet_serving_request()
            || request.requester.node() != Some(asked.name.as_str())
        {
            return Err(Denial::OtherName { asked: asked.name });
        }
        let mut why = "no provider has a machine by its name or its provider ID".to_owned();
        for (claim, lookup) in candidates {
            match self.machine_named(&asked.name, claim, lookup) {
                Ok(Some(node)) => {
                    return asked
                        .check_within(&node)
                        .map(|()| Approval::agentless(request, node.name, claim.clone()));
                }
                Ok(None) => why = format!("{claim} has another name"),
                Err(refusal @ Refusal::CloudUnavailable(_)) => {
                    return Err(Denial::NoLongerAdmissible(refusal));
                }
                Err(refusal) => why = refusal.to_string(),
            }
        }
        Err(Denial::UnknownMachine(why))
    }

    /// Returns whether the operator wants more of this machine than a name.
    pub(super) fn must_attest(&self, lookup: &LookupResult) -> bool {
        let LookupResult::Found(instance) = lookup else { return false };
        instance.fact(Instance::ENDORSEMENT_KEY).is_some()
            || self.group_for(instance, None).is_ok_and(|group| group.tpm.need == TpmNeed::Required)
    }

    fn machine_named(
        &self,
        wanted: &NodeName,
        claim: &Claim,
        lookup: &LookupResult,
    ) -> Result<Option<Node>, Refusal> {
        let instance = running(lookup.clone(), claim)?;
        let group = self.group_for(&instance, None)?;
        let own = name(&instance, group, None, &mut Vec::new())?;
        (own == *wanted).then(|| describe(&instance, group, own, self, &mut Vec::new())).transpose()
    }
}
