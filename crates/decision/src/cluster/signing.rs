//! Checks the certificate signing requests that kubelets send to Kubernetes. A request comes with
//! no evidence and no callback, so the decision rests on a credential from a join and on what the
//! provider reports now.

use std::time::Duration;

use jiff::Timestamp;
use nodeproof_protocol::{Claim, NodeName};

use crate::csr::{Asked, Csr};
use crate::record::health::HealthState;
use crate::{
    Denial, LookupResult, Owner, Policy, Record, Refusal, Registration, Requester, Unadopted, Usage,
};

const TOKEN_USER_PREFIX: &str = "system:bootstrap:";
/// Kubernetes refuses a request for a shorter lifetime.
pub const SHORTEST_LIFETIME: Duration = Duration::from_secs(600);
/// An honest kubelet has one request of each kind open.
const MAX_OPEN_APPROVALS: usize = 8;

/// Describes a CertificateSigningRequest for one of the two kubelet signers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SigningRequest {
    pub uid: String,
    pub requester: Requester,
    pub usage: Usage,
    pub der: Vec<u8>,
    /// This is `spec.usages`.
    pub purposes: Vec<String>,
    pub lifetime: Option<Duration>,
}

/// Holds the state against which a signing request is checked.
pub struct SigningContext<'a> {
    /// This is the owner of the node name that the request is for.
    pub owner: Option<&'a Owner>,
    /// This is true if a Node object of that name exists.
    pub has_node: bool,
    /// These are that Node's addresses. They are given only where nobody but a trusted user can
    /// have written an unverified one.
    pub node_addresses: &'a [String],
    /// This is true if an API server runs on a host of that name now.
    pub runs_api_server: bool,
    /// A managed node may request at most this lifetime. It is `None` if no webhook is there to set
    /// a lifetime on requests.
    pub longest: Option<Duration>,
    /// This is true if joins give tokens, so that a signing request is a kubelet's only way to
    /// renew.
    pub kubelets_renew: bool,
    pub now: Timestamp,
}

pub enum Verdict {
    /// The request is left for others to approve, because it is not from a node, or no provider can
    /// confirm that node's addresses.
    LeaveAlone,
    /// The request is from a node that is not managed: a control-plane node, or one that is not
    /// adopted yet.
    Unmanaged(Approval),
    Managed(Box<Entitled>),
}

/// Shows that the requester is the machine that owns the name. The provider has not been asked yet.
pub struct Entitled {
    request: SigningRequest,
    asked: Asked,
    owner: Owner,
}

/// Proves that one request may be approved.
pub struct Approval {
    request: Box<SigningRequest>,
    node: NodeName,
    instance: Option<Claim>,
    next_record: Option<Box<Record>>,
    is_agentless: bool,
}

impl SigningRequest {
    /// nodeproof's own tokens are in this group.
    pub const TOKEN_GROUP: &str = "system:bootstrappers:nodeproof";
    /// An operator puts the token for a new control-plane node in this group.
    pub const CONTROL_PLANE_TOKEN_GROUP: &str = "system:bootstrappers:nodeproof:control-plane";

    /// Returns the node that the request is for, or `None` if it is not a kubelet's request.
    pub fn node(&self) -> Option<NodeName> {
        Some(Csr::parse(&self.der).ok()?.asked(self.usage).ok()?.name)
    }

    pub fn token_id(&self) -> Option<&str> {
        self.requester.user.strip_prefix(TOKEN_USER_PREFIX)
    }

    /// Returns whether the request was made with a token from a join.
    pub fn has_own_token(&self) -> bool {
        self.token_id().is_some() && self.requester.is_in(Self::TOKEN_GROUP)
    }

    fn is_from_a_machine(&self) -> bool {
        self.requester.node().is_some() || self.token_id().is_some()
    }

    pub(super) fn read(&self) -> Result<Asked, String> {
        let allowed = ["digital signature", "key encipherment", self.usage.purpose()];
        if !self.purposes.iter().all(|purpose| allowed.contains(&purpose.as_str())) {
            return Err(format!("has a usage other than {}", allowed.join(", ")));
        }
        let csr = Csr::parse(&self.der)?;
        csr.check_signature()?;
        csr.asked(self.usage)
    }
}

impl Policy {
    pub fn judge_signing(
        &self,
        request: &SigningRequest,
        found: &SigningContext,
    ) -> Result<Verdict, Denial> {
        // Some operators use this signer for servers of their own, and approve those requests
        // themselves.
        if request.usage == Usage::Serving && !request.is_from_a_machine() {
            return Ok(Verdict::LeaveAlone);
        }
        let on_node = |entry: &&String| !entry.parse().is_ok_and(|name| self.is_api_name(&name));
        let on_node = Vec::from_iter(found.node_addresses.iter().filter(on_node));
        let asked = request.read().map_err(Denial::Malformed)?.without(&on_node);
        let (requester, name) = (&request.requester, asked.name.as_str());
        let by_token = request.token_id().is_some() && request.usage == Usage::Client;
        match requester.node() {
            Some(own) if own == name => {}
            Some(_) => return Err(Denial::OtherName { asked: asked.name }),
            None if by_token => {}
            None => return Err(Denial::NotANode),
        }

        let outside = || {
            Verdict::Unmanaged(Approval {
                request: request.clone().into(),
                node: asked.name.clone(),
                instance: None,
                next_record: None,
                is_agentless: false,
            })
        };
        if self.exemptions.is_control_plane(name) {
            // A new control-plane host may use any token except a worker's, once the host is seen
            // to run an API server.
            let is_new_host = found.runs_api_server && !found.has_node && !request.has_own_token();
            if by_token
                && !is_new_host
                && !requester.is_in(SigningRequest::CONTROL_PLANE_TOKEN_GROUP)
            {
                return Err(Denial::UnknownToken);
            }
            asked.check_each(|_| false, |_| false)?;
            return Ok(outside());
        }
        let owner = match found.owner {
            Some(owner) => owner,
            None if by_token => return Err(Denial::UnknownToken),
            None if found.has_node && self.exemptions.unadopted == Unadopted::Allow => {
                return Ok(if request.usage == Usage::Client {
                    outside()
                } else {
                    Verdict::LeaveAlone
                });
            }
            None => return Err(Denial::NotAdmitted),
        };

        let registration = owner.registration_for(name)?;
        if by_token {
            check_token(request, &owner.record, found.now)?;
        } else {
            owner.check_allow_list(requester)?;
        }
        if request.usage == Usage::Client && !by_token {
            self.check_renewal(registration, found)?;
        }
        if let Some(longest) = found.longest {
            let limit = registration.longest_life(request.usage, longest, found.now);
            // The limit shrinks while the request waits, so some slack is allowed.
            let most = longest.min(limit + SHORTEST_LIFETIME);
            if request.lifetime.is_none_or(|life| life > most) {
                return Err(Denial::TooLong { limit: limit.as_secs() });
            }
        }
        Ok(Verdict::Managed(
            Entitled { request: request.clone(), asked, owner: owner.clone() }.into(),
        ))
    }

    /// Checks that the node may renew without a join. A request made with a stolen copy of a
    /// certificate looks just like the kubelet's, and only a join tells the two apart.
    fn check_renewal(
        &self,
        registration: &Registration,
        found: &SigningContext,
    ) -> Result<(), Denial> {
        match registration.join_by {
            _ if !found.kubelets_renew || registration.kops.is_some() => Err(Denial::RenewsByJoin),
            _ if self.lacks_required_tpm(registration) => Err(Denial::MustAttest),
            Some(since) if since < found.now => Err(Denial::JoinOverdue { since }),
            _ => Ok(()),
        }
    }
}

impl Registration {
    /// Returns the longest lifetime allowed for a certificate that the kubelet requests now.
    pub fn longest_life(&self, usage: Usage, configured: Duration, now: Timestamp) -> Duration {
        let left = |end: Timestamp| end.duration_since(now).try_into().unwrap_or_default();
        let left = self.join_by.filter(|_| usage == Usage::Client).map_or(configured, left);
        left.min(configured).max(SHORTEST_LIFETIME)
    }
}

/// Kubernetes cannot scope a token to a name, so the ledger does: a token is good for one request
/// for one name.
fn check_token(request: &SigningRequest, record: &Record, now: Timestamp) -> Result<(), Denial> {
    let token = record.token.as_ref().filter(|token| token.expires_at > now);
    let is_unused = token.is_some_and(|token| Some(token.id.as_str()) == request.token_id());
    // Another replica may have spent the token on this request and stopped before approving it.
    let is_spent_on_this = record.approved.contains(&request.uid);
    if request.has_own_token() && (is_unused || is_spent_on_this) {
        Ok(())
    } else {
        Err(Denial::UnknownToken)
    }
}

impl Entitled {
    pub fn instance(&self) -> &Claim {
        &self.owner.instance
    }

    pub fn confirm(self, lookup: LookupResult, policy: &Policy) -> Result<Approval, Denial> {
        let Self { request, asked, owner } = self;
        let registration = owner.registration_for(asked.name.as_str())?;
        let is_stale =
            owner.record.health.as_ref().is_some_and(|health| health.state == HealthState::Stale);
        if is_stale
            && request.usage == Usage::Serving
            && matches!(&lookup, LookupResult::Found(machine) if machine.subnet().is_some())
        {
            return Err(Denial::NoLongerAdmissible(Refusal::Missing(
                "lease while it is stale".into(),
            )));
        }
        let node = policy.describe_again(&owner.instance, registration, lookup);
        asked.check_within(&node.map_err(Denial::NoLongerAdmissible)?)?;

        let mut record = owner.record;
        let next_record = (!record.approved.contains(&request.uid)).then(|| {
            record.approved.push(request.uid.clone());
            record.approved.drain(..record.approved.len().saturating_sub(MAX_OPEN_APPROVALS));
            record.token.take_if(|_| request.token_id().is_some());
            record.into()
        });
        Ok(Approval {
            request: request.into(),
            node: asked.name,
            instance: Some(owner.instance),
            next_record,
            is_agentless: false,
        })
    }
}

impl Approval {
    pub(super) fn agentless(request: &SigningRequest, node: NodeName, instance: Claim) -> Self {
        Self {
            request: request.clone().into(),
            node,
            instance: Some(instance),
            next_record: None,
            is_agentless: true,
        }
    }

    pub fn is_agentless(&self) -> bool {
        self.is_agentless
    }

    pub fn request(&self) -> &SigningRequest {
        &self.request
    }

    pub fn node(&self) -> &NodeName {
        &self.node
    }

    /// Returns `None` for a node that is not managed.
    pub fn instance(&self) -> Option<&Claim> {
        self.instance.as_ref()
    }

    /// Returns the record that the ledger must hold before the request is approved, or `None` if it
    /// holds that record already.
    pub fn next_record(&self) -> Option<&Record> {
        self.next_record.as_deref()
    }
}

impl Denial {
    /// Returns whether the request should be checked again later. A denied request stays denied, so
    /// a cloud or an agent that lags must only delay it.
    pub fn is_retryable(&self) -> bool {
        matches!(
            self,
            Self::JoinOverdue { .. }
                | Self::NoLongerAdmissible(
                    Refusal::NotListed { .. } | Refusal::Missing(_) | Refusal::CloudUnavailable(_)
                )
        )
    }
}
