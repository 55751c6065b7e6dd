//! What the CSR approver does next with one CertificateSigningRequest.
//!
//! The answer follows from the request and the current facts alone, so any replica can finish what
//! another began. A fact that costs a call is fetched only when an action asks for it.

use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::{Claim, NodeName};

use crate::{
    Approval, Certificate, ClusterRules, Denial, LookupResult, NodeMetadata, Owner, Policy, Record,
    Renewal, SigningContext, SigningRequest, Usage, Verdict,
};

/// An API server renews its lease every ten seconds.
const LEASE_AGE: SignedDuration = SignedDuration::from_mins(1);

pub enum CsrAction {
    Ignore,
    /// Add this fact to the [`CsrFacts`], and ask again.
    Fetch(CsrFact),
    Approve(Approval),
    Deny(Denial),
    /// Record the denial and leave the request alone, as in `mode: audit`.
    Report(Denial),
    /// A denial is final, so a cloud or an agent that lags only delays the request.
    RetryLater(Denial),
    /// Store this record, which has the signed certificate on its allow list.
    Allow(Certificate, Box<Record>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CsrFact {
    Node(NodeName),
    ApiServerLease(NodeName),
    NodeAddresses(NodeName),
    ApiAddresses,
    Instance(Claim),
    /// The machines that a Node which joined without nodeproof may be.
    Candidates(NodeName),
}

/// Each field that a [`CsrFact`] stands for is `None` until it has been fetched.
#[derive(Default)]
pub struct CsrFacts {
    /// The owner of the name that the request is for.
    pub owner: Option<Owner>,
    /// A watch shows an API server on a host of that name.
    pub is_api_server_host: bool,
    pub node: Option<Option<NodeMetadata>>,
    /// When an API server on a host of that name last renewed its lease, if one ever did.
    pub api_server_lease: Option<Option<Timestamp>>,
    pub node_addresses: Option<Vec<String>>,
    pub api_addresses: Option<Vec<IpAddr>>,
    pub instance: Option<LookupResult>,
    pub candidates: Option<Vec<(Claim, LookupResult)>>,
}

pub struct Approver<'a> {
    pub policy: &'a Policy,
    pub rules: &'a ClusterRules,
    pub request: &'a SigningRequest,
    pub facts: &'a CsrFacts,
    pub now: Timestamp,
}

/// Why a request cannot be approved, or not yet.
enum Stop {
    Fetch(CsrFact),
    Denied(Denial),
}

impl Approver<'_> {
    pub fn on_pending(&self) -> CsrAction {
        // Only the mutating webhook makes a kubelet's request state a lifetime.
        match self.judge(self.rules.has_webhooks) {
            Ok(Some(approval)) => CsrAction::Approve(approval),
            Ok(None) => CsrAction::Ignore,
            Err(Stop::Fetch(fact)) => CsrAction::Fetch(fact),
            Err(Stop::Denied(denial)) if denial.is_retryable() => CsrAction::RetryLater(denial),
            Err(Stop::Denied(denial)) if self.rules.applies(&denial) => CsrAction::Deny(denial),
            Err(Stop::Denied(denial)) => CsrAction::Report(denial),
        }
    }

    /// A request that something else approved, as controller-manager does in `mode: audit`, is
    /// judged now. Its node then keeps its access when the mode changes.
    pub fn on_signed(&self, certificate: Certificate, created_at: Timestamp) -> CsrAction {
        let (request, now) = (self.request, self.now);
        let record =
            self.facts.owner.as_ref().map(|owner| owner.record.clone()).unwrap_or_default();
        if certificate.expires_at <= now
            || record.allows_certificate(certificate.usage, certificate.fingerprint)
        {
            return CsrAction::Ignore;
        }
        let parent = request.requester.certificate.filter(|_| request.usage == Usage::Client);
        let certificate =
            Certificate { renewal: parent.map(|of| Renewal { of, at: now }), ..certificate };
        let allow = |record: Record| {
            let next = record.signed(&request.uid, &certificate, now)?;
            Some(CsrAction::Allow(certificate.clone(), next.into()))
        };
        // Kubernetes dates a request to the second.
        let is_later = |time: Timestamp| time.as_second() > created_at.as_second();
        let has_joined_since = record
            .registration
            .as_ref()
            .is_some_and(|registration| is_later(registration.renewed_at));
        if let Some(action) = allow(record) {
            return action;
        }
        // That join showed which certificate the machine has, and may have dropped this one.
        if has_joined_since {
            return CsrAction::Ignore;
        }
        // To refuse the lifetime of a certificate that is already signed would deny its node.
        match self.judge(false) {
            Ok(approval) => {
                let approved = approval.and_then(|approval| approval.next_record().cloned());
                approved.and_then(allow).unwrap_or(CsrAction::Ignore)
            }
            Err(Stop::Fetch(fact)) => CsrAction::Fetch(fact),
            Err(Stop::Denied(denial)) if denial.is_retryable() => CsrAction::RetryLater(denial),
            // What was true of the requester before this verifier started is no longer known.
            Err(Stop::Denied(_)) if is_later(self.rules.started_at) => CsrAction::Ignore,
            Err(Stop::Denied(denial)) => CsrAction::Report(denial),
        }
    }

    /// Returns `None` for a request that is for others to approve.
    fn judge(&self, limits_lifetime: bool) -> Result<Option<Approval>, Stop> {
        let Self { rules, request, facts, now, .. } = *self;
        let mut context = SigningContext {
            owner: facts.owner.as_ref(),
            has_node: false,
            node_addresses: &[],
            runs_api_server: false,
            longest: limits_lifetime.then(|| rules.lifetime(request.usage)),
            kubelets_renew: rules.kubelets_renew,
            now,
        };
        let Some(name) = request.node() else { return self.verdict(self.policy, &context) };
        if facts.owner.is_none() {
            context.has_node = facts.node.as_ref().ok_or(CsrFact::Node(name.clone()))?.is_some();
        }
        if facts.owner.is_none() && request.token_id().is_some() {
            let lease = facts.api_server_lease.ok_or(CsrFact::ApiServerLease(name.clone()))?;
            context.runs_api_server = lease.is_some_and(|at| now.duration_since(at) < LEASE_AGE);
        }
        let is_api_server_host = context.runs_api_server || facts.is_api_server_host;
        let policy = self.policy.for_node(&name, context.owner, is_api_server_host);
        let node_addresses = self.trusted_addresses(&policy, &name)?;
        self.verdict(&policy, &SigningContext { node_addresses: &node_addresses, ..context })
    }

    fn verdict(&self, policy: &Policy, context: &SigningContext) -> Result<Option<Approval>, Stop> {
        match policy.judge_signing(self.request, context)? {
            Verdict::LeaveAlone => self.as_agentless(policy),
            Verdict::Unmanaged(approval) => Ok(Some(approval)),
            Verdict::Managed(entitled) => {
                let fact = CsrFact::Instance(entitled.instance().clone());
                let instance = self.facts.instance.clone().ok_or(fact)?;
                Ok(Some(entitled.confirm(instance, self.policy)?))
            }
        }
    }

    /// Goes on approving a Node that an agentless verifier has labelled, until it is adopted. A name proves little,
    /// so no other Node is approved by it. Nothing is denied, since another approver may know more.
    fn as_agentless(&self, policy: &Policy) -> Result<Option<Approval>, Stop> {
        let Self { request, facts, .. } = *self;
        let node = facts.node.iter().flatten().find(|node| node.is_agentless());
        let Some(node) = node.filter(|_| request.is_kubelet_serving_request()) else {
            return Ok(None);
        };
        let all = facts.candidates.as_ref().ok_or(CsrFact::Candidates(node.name.clone()))?;
        let plain = all.iter().filter(|(_, lookup)| !policy.must_attest(lookup));
        Ok(policy.judge_agentless(request, &Vec::from_iter(plain.cloned())).ok())
    }

    /// Returns the Node's addresses that no provider needs to confirm: a control plane host's own,
    /// and those that a trusted controller wrote while the webhook stops everybody else.
    fn trusted_addresses(&self, policy: &Policy, name: &NodeName) -> Result<Vec<String>, Stop> {
        let is_control_plane = policy.exemptions.is_control_plane(name.as_str());
        let has_trusted_writer = self.rules.enforces
            && self.rules.has_webhooks
            && !policy.exemptions.trusted_users.is_empty();
        if self.request.usage == Usage::Client || !(is_control_plane || has_trusted_writer) {
            return Ok(Vec::new());
        }
        let mut addresses =
            self.facts.node_addresses.clone().ok_or(CsrFact::NodeAddresses(name.clone()))?;
        if !is_control_plane {
            // A worker with a certificate for the API server's address could pose as it.
            let api = self.facts.api_addresses.as_ref().ok_or(CsrFact::ApiAddresses)?;
            let is_api_host = |text: &str| {
                self.rules.api_host.as_ref().is_some_and(|host| host.eq_ignore_ascii_case(text))
            };
            addresses.retain(|text| {
                !text.parse().is_ok_and(|ip| api.contains(&ip)) && !is_api_host(text)
            });
        }
        Ok(addresses)
    }
}

impl From<CsrFact> for Stop {
    fn from(fact: CsrFact) -> Self {
        Self::Fetch(fact)
    }
}

impl From<Denial> for Stop {
    fn from(denial: Denial) -> Self {
        Self::Denied(denial)
    }
}
