//! Decides which nodes' requests are allowed, and what a Node object may say about itself.
//!
//! A node name that has an owner in the ledger is managed: only the certificates on that machine's
//! allow list work for it. A name with no owner belongs to a node that is not adopted yet.

use std::borrow::Cow;

use nodeproof_protocol::message::Node;
use nodeproof_protocol::{Fingerprint, NodeName};

use crate::csr::{has_address, has_name};
use crate::record::health::Consequence;
use crate::{
    Denial, Exemptions, NamePattern, Owner, Policy, Registration, RemovalCause, Taint, Unadopted,
    Usage,
};

/// Describes the sender of a request, as the API server authenticated it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Requester {
    pub user: String,
    pub groups: Vec<String>,
    /// This is the fingerprint of the client certificate, if the requester used one.
    pub certificate: Option<Fingerprint>,
    /// The API server names no credential at all, as when another user impersonates this one.
    pub is_impersonated: bool,
}

/// Describes what a write does to the Node fields that nodeproof verifies.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeChange {
    pub name: NodeName,
    pub is_new: bool,
    /// This is present if the write sets the provider ID.
    pub provider_id: Option<String>,
    /// These are only the addresses that the write adds, so an adopted Node may keep those that it
    /// had.
    pub addresses: Vec<String>,
    /// These are all the taints that the Node has after the write.
    pub taints: Vec<Taint>,
}

impl Requester {
    /// Returns the part of the user name after `system:node:`, which need not be a valid node name.
    pub fn node(&self) -> Option<&str> {
        self.user.strip_prefix(Node::USER_PREFIX)
    }

    pub(crate) fn is_in(&self, group: &str) -> bool {
        self.groups.iter().any(|own| own == group)
    }
}

impl Policy {
    /// Returns the policy for one node name. A host that runs an API server is a control plane node
    /// whatever its name, unless a machine has joined under that name.
    pub fn for_node(
        &self,
        name: &NodeName,
        owner: Option<&Owner>,
        runs_api_server: bool,
    ) -> Cow<'_, Self> {
        let mut policy = Cow::Borrowed(self);
        if runs_api_server && owner.is_none() {
            policy.to_mut().exemptions.control_plane.push(NamePattern::Exact(name.clone()));
        }
        policy
    }

    /// `Ok` means "no opinion": the Node authorizer still decides. `owner` is the owner of the
    /// requester's node name.
    pub fn authorize(&self, requester: &Requester, owner: Option<&Owner>) -> Result<(), Denial> {
        let Some(name) = requester.node().filter(|name| !self.exemptions.is_control_plane(name))
        else {
            return Ok(());
        };
        match (owner, self.exemptions.unadopted) {
            (Some(owner), _)
                if requester.is_impersonated && !self.exemptions.requires_certificate =>
            {
                owner.registration_for(name).map(drop)
            }
            (Some(owner), _) => {
                owner.registration_for(name).and_then(|_| owner.check_allow_list(requester))
            }
            (None, Unadopted::Allow) => Ok(()),
            (None, Unadopted::Deny) => Err(Denial::NotAdmitted),
        }
    }

    /// `owner` is the owner of the Node's name. If `fresh` is given, it is used instead of what
    /// the latest join found out.
    pub fn check_node(
        &self,
        requester: &Requester,
        change: &NodeChange,
        owner: Option<&Owner>,
        fresh: Option<&Node>,
    ) -> Result<(), Denial> {
        let (exemptions, name) = (&self.exemptions, change.name.as_str());
        if requester.is_in(Exemptions::BREAK_GLASS_GROUP)
            || exemptions.trusted_users.contains(&requester.user)
        {
            return Ok(());
        }
        if requester.node().is_some_and(|own| own != name) {
            return Err(Denial::OtherName { asked: change.name.clone() });
        }
        if exemptions.is_control_plane(name) {
            return Ok(());
        }
        let Some(owner) = owner else {
            let passes = !change.is_new && exemptions.unadopted == Unadopted::Allow;
            return if passes { Ok(()) } else { Err(Denial::NotAdmitted) };
        };
        let registration = owner.registration_for(name)?;
        if requester.node().is_some() {
            owner.check_allow_list(requester)?;
        }
        let lacks = |taint: &&Taint| change.is_new && !change.taints.contains(taint);
        if let Some(taint) = self.taints_for(registration).iter().find(lacks) {
            return Err(Denial::MissingTaint { key: taint.key.clone() });
        }
        change.check_within(&fresh.cloned().unwrap_or_else(|| registration.node()))
    }
}

impl Owner {
    /// Returns the machine's registration, if the machine is admitted under `name` now.
    pub fn registration_for(&self, name: &str) -> Result<&Registration, Denial> {
        if let Some(revocation) = &self.record.revocation {
            return Err(Denial::Revoked { at: revocation.at });
        }
        match self.record.removal.map(|removal| (removal.cause, removal.at)) {
            Some((RemovalCause::Operator, at)) => return Err(Denial::Removed { at }),
            Some((RemovalCause::Unlisted, _)) => return Err(Denial::Unlisted),
            None => {}
        }
        self.record
            .registration
            .as_ref()
            .filter(|registration| registration.name.as_str() == name)
            .ok_or(Denial::NotAdmitted)
    }

    /// Checks that the requester's certificate is on the allow list, and has not lost its access by
    /// continuous attestation. A deny list by name would also
    /// hit a replacement machine, and one by certificate would miss certificates that were issued
    /// without nodeproof's approval.
    pub(crate) fn check_allow_list(&self, requester: &Requester) -> Result<(), Denial> {
        let is_allowed =
            requester.certificate.is_some_and(|c| self.record.allows_certificate(Usage::Client, c));
        match &self.record.health {
            _ if !is_allowed => Err(Denial::UnknownCredential),
            Some(health) if health.consequence == Consequence::Deny => {
                Err(Denial::Unattested { state: health.state.as_str() })
            }
            _ => Ok(()),
        }
    }
}

impl NodeChange {
    fn check_within(&self, node: &Node) -> Result<(), Denial> {
        let verified = node.provider_id.as_ref().map(|id| id.as_str());
        if let Some(id) = self.provider_id.as_deref().filter(|id| Some(*id) != verified) {
            return Err(Denial::UnverifiedProviderId { id: id.into() });
        }
        // The API server dials an address entry's text, whatever the entry's type, so the type is
        // ignored.
        let is_verified = |text: &&String| match text.parse() {
            Ok(address) => has_address(node, address),
            Err(_) => has_name(node, text),
        };
        let unverified = self.addresses.iter().find(|text| !is_verified(text));
        unverified
            .map_or(Ok(()), |address| Err(Denial::UnverifiedAddress { address: address.clone() }))
    }
}
