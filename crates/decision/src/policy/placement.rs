//! Works out a machine's group, name and addresses from what its provider reports.

use std::net::SocketAddr;

use nodeproof_protocol::message::Node;
use nodeproof_protocol::{Claim, DnsName, GroupName, NodeName};

use crate::{
    CallbackTarget, EvidenceKind, Family, Group, Instance, LookupResult, Policy, Refusal,
    Registration, State,
};

/// Holds the group and node identity that a policy assigns to a machine.
pub(crate) struct Placed<'a> {
    pub group: &'a Group,
    pub node: Node,
    pub findings: Vec<String>,
}

impl Policy {
    pub(crate) fn place(
        &self,
        instance: &Instance,
        evidence_kind: &EvidenceKind,
        registered: Option<(&NodeName, &GroupName)>,
    ) -> Result<Placed<'_>, Refusal> {
        let (registered_name, registered_group) = registered.unzip();
        let group = self.group_for(instance, registered_group)?;
        if !group.accepts(evidence_kind, instance) {
            let (group, evidence_kind) = (group.name.clone(), evidence_kind.clone());
            return Err(Refusal::EvidenceNotAccepted { group, evidence_kind });
        }
        let mut findings = Vec::new();
        let name = name(instance, group, registered_name, &mut findings)?;
        let node = describe(instance, group, name, self, &mut findings)?;
        Ok(Placed { group, node, findings })
    }

    pub(crate) fn target(
        &self,
        instance: &Instance,
        node: &Node,
    ) -> Result<CallbackTarget, Refusal> {
        let forwarded =
            instance.fact(Instance::CALLBACK).and_then(|text| text.parse::<SocketAddr>().ok());
        let port = forwarded.map(|at| at.port()).filter(|port| *port != 0);
        CallbackTarget::new(
            forwarded.map_or(node.node_ips[0], |at| at.ip()),
            port.unwrap_or(self.callback_port),
            self.loopback,
        )
    }

    /// Describes a joined machine as the provider reports it now. Fails unless the machine is still
    /// running and still in its group.
    pub fn describe_again(
        &self,
        instance: &Claim,
        registration: &Registration,
        lookup: LookupResult,
    ) -> Result<Node, Refusal> {
        let instance = running(lookup.leasing(registration.address), instance)?;
        let group = self.group_for(&instance, Some(&registration.group))?;
        describe(&instance, group, registration.name.clone(), self, &mut Vec::new())
    }
}

pub(crate) fn running(lookup: LookupResult, claim: &Claim) -> Result<Instance, Refusal> {
    match lookup {
        LookupResult::Found(instance) if instance.id == *claim => match instance.state {
            State::Running => Ok(*instance),
            State::Other(state) => Err(Refusal::NotRunning { state }),
        },
        LookupResult::Found(_) | LookupResult::NotListed => {
            Err(Refusal::NotListed { instance: claim.clone() })
        }
        LookupResult::Terminated => Err(Refusal::NotRunning { state: "terminated".into() }),
    }
}

/// A node keeps its first name: its Node object cannot be renamed, whatever the cloud says later.
pub(crate) fn name(
    instance: &Instance,
    group: &Group,
    registered: Option<&NodeName>,
    findings: &mut Vec<String>,
) -> Result<NodeName, Refusal> {
    let reported = instance.fact(&group.name_from);
    let Some(registered) = registered else {
        let reported = reported.ok_or_else(|| Refusal::Missing(group.name_from.clone()))?;
        return reported.parse().map_err(Refusal::Unusable);
    };
    if let Some(reported) = reported.filter(|name| !name.eq_ignore_ascii_case(registered.as_str()))
    {
        findings.push(format!("{} is now {reported:?}; the node keeps its name", group.name_from));
    }
    Ok(registered.clone())
}

pub(crate) fn describe(
    instance: &Instance,
    group: &Group,
    name: NodeName,
    policy: &Policy,
    findings: &mut Vec<String>,
) -> Result<Node, Refusal> {
    let primaries = &instance.primary_addresses;
    if let Some(subnet) = instance.subnet().filter(|_| primaries.is_empty()) {
        return Err(Refusal::Missing(format!("address in {subnet}, from where it must ask")));
    }
    // There is no fallback to another address family. Otherwise an attacker who holds only the
    // second address would just need the first one not to answer.
    let node_ips = if group.families.is_empty()
        && instance.fact(Instance::DUAL_STACK).is_some()
        && primaries.len() > 1
    {
        primaries.clone()
    } else if group.families.is_empty() {
        vec![*primaries.first().ok_or_else(|| Refusal::Missing("primary address".into()))?]
    } else {
        let primary = |family: &Family| {
            let found = primaries.iter().find(|address| Family::of(**address) == *family);
            found.copied().ok_or_else(|| Refusal::Missing(format!("primary {family:?} address")))
        };
        group.families.iter().map(primary).collect::<Result<_, _>>()?
    };

    if policy.exemptions.is_control_plane(name.as_str()) {
        return Err(Refusal::ControlPlaneName { name });
    }
    let own = DnsName::from(name.clone());
    if policy.is_api_name(&own) {
        return Err(Refusal::ReservedName { name: own });
    }
    // A change to a network's DNS settings reaches every node at once and must not stop their
    // joins, so an unusable name is left out instead of refused.
    let mut dns_names = vec![own];
    for reported in &instance.dns_names {
        match reported.parse().ok().filter(|name| !policy.is_api_name(name)) {
            Some(name) if dns_names.contains(&name) => {}
            Some(name) => dns_names.push(name),
            None => {
                findings.push(format!("the name {reported:?} cannot be certified, and is left out"))
            }
        }
    }

    let provider_id = instance.provider_id.as_deref().map(str::parse).transpose();
    Ok(Node {
        name,
        group: group.name.clone(),
        node_ips,
        provider_id: provider_id.map_err(Refusal::Unusable)?,
        dns_names,
        // With no callback, nothing has shown that the machine has an address, so none is certified.
        addresses: primaries
            .iter()
            .chain(&instance.other_addresses)
            .copied()
            .filter(|_| !group.tpm.waives_callback)
            .collect(),
    })
}
