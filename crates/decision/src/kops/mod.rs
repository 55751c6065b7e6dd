//! Checks the joins of kOps nodes. Their nodeup keeps no key and, on some clouds, takes no
//! callback. They therefore have stages of their own, none of which leads to an
//! [`Admitted`](crate::Admitted).
//!
//! | Stage | Made by | Shows that |
//! |---|---|---|
//! | [`KopsCheck`] | [`Policy::locate_kops`] | the evidence matches, and the machine runs in a group that is open to kOps |
//! | [`Proven`] | the same call, or [`KopsCallback::check_answer`] | the caller has given all the proof that its cloud's nodeup can |
//! | [`Bootstrap`] | [`Proven::judge`] | the machine needs credentials, and did not join with the agent |

mod bootstrap;

use std::net::IpAddr;

use nodeproof_protocol::message::Node;
use nodeproof_protocol::{Fingerprint, GroupName, random};
use serde::{Deserialize, Serialize};

pub use self::bootstrap::{Bootstrap, KopsContext, SeenNode};
use crate::policy::placement::{Placed, describe, name, running};
use crate::{
    Attestation, CallbackTarget, EvidenceKind, Group, Instance, LookupResult, Membership, Policy,
    PortConflict, Prior, Record, Refusal, TpmFault, TpmNeed,
};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct KopsRules {
    /// Only these groups are served, because a pod could use the kOps listener to skip the
    /// callback.
    pub groups: Vec<GroupName>,
    /// A session of one of these AWS roles is trusted to be the instance that it is named after.
    pub roles: Vec<String>,
}

pub enum KopsCheck {
    Callback(KopsCallback),
    Proven(Proven),
}

/// Holds a callback that nodeup has yet to answer, on a cloud where nodeup listens for one.
pub struct KopsCallback {
    pending: Proven,
    target: CallbackTarget,
    random: [u8; 16],
}

pub struct Proven {
    instance: Box<Instance>,
    group: Box<Group>,
    /// This is the group that the record had when the node's name and group were chosen.
    registered_group: Option<GroupName>,
    node: Box<Node>,
    findings: Vec<String>,
    by: KopsProof,
}

/// Says what ties the caller to the machine, besides any evidence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KopsProof {
    Callback,
    /// The request came from the machine's address. Any pod whose traffic is masqueraded has that
    /// address too.
    SourceAddress,
    /// The only proof is the role's credentials, which any pod may have, or a key on the machine.
    EvidenceAlone,
}

impl Policy {
    pub fn locate_kops(
        &self,
        rules: &KopsRules,
        attestation: &Attestation,
        lookup: LookupResult,
        record: &Record,
        source: IpAddr,
    ) -> Result<KopsCheck, Refusal> {
        let (claim, evidence_kind) = (attestation.instance(), attestation.evidence_kind());
        let mut instance = running(lookup, claim)?;
        // This comes before the group check, because nodeup still runs at each boot of a node that
        // has moved to the agent, and must be told to stop.
        if record.registration.as_ref().is_some_and(|registration| registration.kops.is_none()) {
            return Err(Refusal::AlreadyJoined {
                instance: claim.clone(),
                why: "it joined with the agent",
            });
        }
        let (Placed { group, node, findings }, by) =
            self.place_kops(rules, &mut instance, evidence_kind, &record.into(), source)?;
        let (instance, group) = (instance.into(), group.clone().into());
        let registered_group =
            record.registration.as_ref().map(|registration| registration.group.clone());
        let pending = Proven { instance, group, registered_group, node: node.into(), findings, by };
        if by != KopsProof::Callback {
            return Ok(KopsCheck::Proven(pending));
        }
        let target = self.target(&pending.instance, &pending.node)?;
        Ok(KopsCheck::Callback(KopsCallback { pending, target, random: random() }))
    }

    pub(crate) fn place_kops(
        &self,
        rules: &KopsRules,
        instance: &mut Instance,
        evidence_kind: &EvidenceKind,
        prior: &Prior,
        source: IpAddr,
    ) -> Result<(Placed<'_>, KopsProof), Refusal> {
        let group = self.group_for(instance, prior.group.as_ref())?;
        if !rules.groups.contains(&group.name) {
            return Err(Refusal::NoGroup {
                reasons: vec![format!("its group {} is not in kops.groups", group.name)],
            });
        }
        check_needs_no_tpm(group, prior.enrolled_key)?;
        let by = match evidence_kind {
            EvidenceKind::Role(role) if rules.roles.contains(role) => KopsProof::EvidenceAlone,
            EvidenceKind::MachineKey => KopsProof::EvidenceAlone,
            EvidenceKind::Nobody if instance.id.provider() == "openstack" => {
                KopsProof::SourceAddress
            }
            EvidenceKind::Nobody | EvidenceKind::Document => KopsProof::Callback,
            EvidenceKind::Role(_) | EvidenceKind::Instance => {
                return Err(Refusal::EvidenceNotAccepted {
                    group: group.name.clone(),
                    evidence_kind: evidence_kind.clone(),
                });
            }
        };

        // A Host object has no address. The caller's address is recorded for the operator, but not
        // put in a certificate.
        let is_unaddressed = group.membership == Membership::Listed
            && by == KopsProof::EvidenceAlone
            && instance.primary_addresses.is_empty();
        instance.primary_addresses.extend(is_unaddressed.then_some(source));
        let mut findings = Vec::new();
        let name = name(instance, group, prior.name.as_ref(), &mut findings)?;
        let mut node = describe(instance, group, name, self, &mut findings)?;
        node.addresses.retain(|_| !is_unaddressed);

        let address = node.node_ips[0];
        if by == KopsProof::SourceAddress && !instance.primary_addresses.contains(&source) {
            return Err(Refusal::OtherSource { caller: source, address });
        }
        Ok((Placed { group, node, findings }, by))
    }
}

impl KopsCheck {
    /// Returns the node for the audit log.
    pub fn node(&self) -> &Node {
        match self {
            Self::Callback(KopsCallback { pending: proven, .. }) | Self::Proven(proven) => {
                &proven.node
            }
        }
    }
}

impl KopsCallback {
    pub fn target(&self) -> CallbackTarget {
        self.target
    }

    pub fn random(&self) -> &[u8] {
        &self.random
    }

    /// `secret` comes from the request, so a correct answer shows that the request's sender is at
    /// the target address.
    pub fn check_answer(
        self,
        secret: &[u8],
        answer: &[u8],
        port_conflicts: &[PortConflict],
    ) -> Result<Proven, Refusal> {
        self.target.check_no_port_conflict(port_conflicts)?;
        if Fingerprint::of(&[secret, &self.random].concat()).as_bytes() != answer {
            return Err(Refusal::CallbackMismatch { dialed: self.target.address() });
        }
        Ok(self.pending)
    }
}

impl Proven {
    pub fn instance(&self) -> &Instance {
        &self.instance
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn by(&self) -> KopsProof {
        self.by
    }
}

impl KopsProof {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Callback => "callback",
            Self::SourceAddress => "source_address",
            Self::EvidenceAlone => "evidence_alone",
        }
    }
}

fn check_needs_no_tpm(group: &Group, enrolled_key: Option<Fingerprint>) -> Result<(), Refusal> {
    if group.tpm.need == TpmNeed::Required || enrolled_key.is_some() {
        return Err(Refusal::tpm(TpmFault::Required, "nodeup gives no quote; use the agent"));
    }
    Ok(())
}
