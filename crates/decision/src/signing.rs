//! A certificate that a kubelet asks Kubernetes for. It carries no evidence and no callback: it
//! rests on a credential that a join gave, and on what the provider says now.

use std::time::Duration;

use jiff::Timestamp;
use nodeproof_protocol::{Claim, NodeName};

use crate::csr::{Asked, Csr};
use crate::{Denial, Holder, Policy, Presence, Record, Refusal, Requester, Unadopted, Usage};

const TOKEN_USER_PREFIX: &str = "system:bootstrap:";
/// An honest kubelet has one request of each kind open.
const MAX_OPEN_APPROVALS: usize = 8;

/// A CertificateSigningRequest for one of the two kubelet signers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SigningRequest {
    pub uid: String,
    pub requester: Requester,
    pub usage: Usage,
    pub der: Vec<u8>,
    /// `spec.usages`.
    pub purposes: Vec<String>,
    pub lifetime: Option<Duration>,
}

/// What a request is judged against.
pub struct Judged<'a> {
    /// Of the name that the request is for.
    pub holder: Option<&'a Holder>,
    /// Whether the cluster has a Node of that name.
    pub is_registered: bool,
    /// For a governed node. `None` if nothing is there to make requests say a lifetime.
    pub longest: Option<Duration>,
    /// Whether joins give tokens, so that a kubelet has no other way to renew.
    pub kubelets_renew: bool,
    pub now: Timestamp,
}

pub enum Verdict {
    /// No provider speaks for this node's addresses, so it is for an administrator to approve.
    LeaveAlone,
    /// The control plane, or a node that is not adopted yet.
    Outside(Approval),
    Governed(Box<Entitled>),
}

/// The requester is the machine that holds the name. The provider has not been asked yet.
pub struct Entitled {
    request: SigningRequest,
    asked: Asked,
    holder: Holder,
}

/// Proof that one request may be approved.
pub struct Approval {
    uid: String,
    next_record: Option<Box<Record>>,
}

impl SigningRequest {
    /// nodeproof's own tokens are in this group.
    pub const TOKEN_GROUP: &str = "system:bootstrappers:nodeproof";
    /// An operator puts the token for a new control-plane node in this one.
    pub const CONTROL_PLANE_TOKEN_GROUP: &str = "system:bootstrappers:nodeproof:control-plane";

    /// The node that it is for, if it is a kubelet's request at all.
    pub fn node(&self) -> Option<NodeName> {
        Some(Csr::parse(&self.der).ok()?.asked(self.usage).ok()?.name)
    }

    pub fn token_id(&self) -> Option<&str> {
        self.requester.user.strip_prefix(TOKEN_USER_PREFIX)
    }

    /// Whether it was made with a token from a join.
    pub fn has_own_token(&self) -> bool {
        self.token_id().is_some() && self.requester.is_in(Self::TOKEN_GROUP)
    }

    fn read(&self) -> Result<Asked, String> {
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
        found: &Judged,
    ) -> Result<Verdict, Denial> {
        let asked = request.read().map_err(Denial::Malformed)?;
        let (requester, name) = (&request.requester, asked.name.as_str());
        let by_token = request.token_id().is_some() && request.usage == Usage::Client;
        match requester.node() {
            Some(own) if own == name => {}
            Some(_) => return Err(Denial::OtherName { asked: asked.name }),
            None if by_token => {}
            None => return Err(Denial::NotANode),
        }

        let outside = || match request.usage {
            Usage::Client => {
                Verdict::Outside(Approval { uid: request.uid.clone(), next_record: None })
            }
            Usage::Serving => Verdict::LeaveAlone,
        };
        if self.rollout.is_control_plane(name) {
            let passes = !by_token || requester.is_in(SigningRequest::CONTROL_PLANE_TOKEN_GROUP);
            return if passes { Ok(outside()) } else { Err(Denial::UnknownToken) };
        }
        let holder = match found.holder {
            Some(holder) => holder,
            None if by_token => return Err(Denial::UnknownToken),
            None if found.is_registered && self.rollout.unadopted == Unadopted::Allow => {
                return Ok(outside());
            }
            None => return Err(Denial::NotAdmitted),
        };

        holder.pin_on(name)?;
        if by_token {
            check_token(request, &holder.record, found.now)?;
        } else {
            holder.check_lists(requester)?;
            // Or a copy of its certificate could renew for ever, with no TPM.
            if request.usage == Usage::Client
                && holder.record.tpm().is_some()
                && !found.kubelets_renew
            {
                return Err(Denial::MustAttest);
            }
        }
        if let Some(longest) =
            found.longest.filter(|most| request.lifetime.is_none_or(|life| life > *most))
        {
            return Err(Denial::TooLong { limit: longest.as_secs() });
        }
        Ok(Verdict::Governed(
            Entitled { request: request.clone(), asked, holder: holder.clone() }.into(),
        ))
    }
}

/// Kubernetes cannot scope a token to a name, so the ledger does: one name, one request.
fn check_token(request: &SigningRequest, record: &Record, now: Timestamp) -> Result<(), Denial> {
    let token = record.token.as_ref().filter(|token| token.expires_at > now);
    let is_unused = token.is_some_and(|token| Some(token.id.as_str()) == request.token_id());
    // A replica that stopped after spending the token has left the request to us.
    let is_spent_on_this = record.approved.contains(&request.uid);
    if request.has_own_token() && (is_unused || is_spent_on_this) {
        Ok(())
    } else {
        Err(Denial::UnknownToken)
    }
}

impl Entitled {
    pub fn instance(&self) -> &Claim {
        &self.holder.instance
    }

    pub fn confirm(self, presence: Presence, policy: &Policy) -> Result<Approval, Denial> {
        let Self { request, asked, holder } = self;
        let pin = holder.pin_on(asked.name.as_str())?;
        let node = policy.describe_again(&holder.instance, pin, presence);
        asked.check_within(&node.map_err(Denial::NoLongerAdmissible)?)?;

        let mut record = holder.record;
        let next_record = (!record.approved.contains(&request.uid)).then(|| {
            record.approved.push(request.uid.clone());
            record.approved.drain(..record.approved.len().saturating_sub(MAX_OPEN_APPROVALS));
            record.token.take_if(|_| request.token_id().is_some());
            record.into()
        });
        Ok(Approval { uid: request.uid, next_record })
    }
}

impl Approval {
    pub fn uid(&self) -> &str {
        &self.uid
    }

    /// What the ledger must hold before the request is approved, if it does not already.
    pub fn next_record(&self) -> Option<&Record> {
        self.next_record.as_deref()
    }
}

impl Denial {
    /// A denied request stays denied, so a cloud that lags must only delay it.
    pub fn can_mend(&self) -> bool {
        matches!(
            self,
            Self::NoLongerAdmissible(
                Refusal::NotListed { .. } | Refusal::Missing(_) | Refusal::CloudUnavailable(_)
            )
        )
    }
}
