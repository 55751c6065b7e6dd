//! The reasons for refusing a join. `Display` is for the audit log; the caller gets
//! [`Refusal::message`].

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use jiff::Timestamp;
use nodeproof_protocol::{
    Claim, ClusterName, DnsName, Fingerprint, GroupName, Invalid, NodeName, ReasonCode,
};

use crate::EvidenceKind;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    BadRequest(String),
    #[error("the {which} certificate request {problem}")]
    BadCsr { which: &'static str, problem: String },
    #[error("{0}")]
    Incomplete(String),
    #[error("the caller asked for cluster {asked}")]
    WrongCluster { asked: ClusterName },

    #[error("the identity key did not sign this session's binding")]
    BadSignature,
    #[error("{0}")]
    BadEvidence(String),
    /// The cloud does not know the credentials. This is retryable, because the cloud also says so
    /// of credentials that it has only just made.
    #[error("{0}")]
    UnknownCredentials(String),
    #[error("the evidence is that of {attested}")]
    EvidenceOfAnother { attested: Claim },
    #[error("group {group} does not accept this evidence from this machine: {evidence_kind}")]
    EvidenceNotAccepted { group: GroupName, evidence_kind: EvidenceKind },

    #[error("the provider does not list {instance}")]
    NotListed { instance: Claim },
    #[error("the instance is {state:?}")]
    NotRunning { state: String },
    #[error("the provider reports no {0}")]
    Missing(String),
    #[error("in the provider's answer, {0}")]
    Unusable(Invalid),
    #[error("{name} is a name of the API server; rename the machine")]
    ReservedName { name: DnsName },

    #[error("{name} is reserved for the control plane; rename the machine")]
    ControlPlaneName { name: NodeName },

    #[error("no group is in {scope}")]
    UnknownScope { scope: String },
    #[error("no group matches: {}", reasons.join("; "))]
    NoGroup { reasons: Vec<String> },
    #[error(
        "the instance matches both group {0} and group {1}; give one of them a higher `priority`"
    )]
    TwoGroups(GroupName, GroupName),
    #[error(
        "the node no longer matches its group: {why}; to move it, run `nodeproof nodes forget`"
    )]
    LeftGroup { why: String },

    #[error("the primary address {address} is {kind}")]
    ForbiddenAddress { address: IpAddr, kind: &'static str },
    #[error("no answer from {dialed} in {waited:?}; allow that port from the verifiers")]
    CallbackTimedOut { dialed: SocketAddr, waited: Duration },
    #[error(
        "no connection to {dialed} ({cause}): no agent listens there, or a firewall rejects it"
    )]
    CallbackFailed { dialed: SocketAddr, cause: String },
    #[error("{dialed} answered, but not for this session")]
    CallbackMismatch { dialed: SocketAddr },
    #[error("the request came from {caller}, and the instance is at {address}")]
    OtherSource { caller: IpAddr, address: IpAddr },
    #[error("the Service {service} could answer for {dialed}; change or delete it")]
    CallbackIntercepted { dialed: SocketAddr, service: String },

    #[error("{why}{}", if *drops_certificates { Refusal::DECERTIFIED } else { "" })]
    Tpm {
        fault: TpmFault,
        why: String,
        /// The caller is the registered machine, and not just something on it.
        is_own: bool,
        drops_certificates: bool,
    },
    #[error("the endorsement key {key} is owned by {owner}, which is not known to be gone")]
    TpmTaken { key: Fingerprint, owner: Claim },

    #[error("the join window of {instance} opened at {opened:.0} and has closed")]
    WindowClosed { instance: Claim, opened: Timestamp },
    #[error("another identity key has been registered for {instance} since {since:.0}")]
    IdentityConflict { instance: Claim, since: Timestamp },
    #[error("the name {name} is owned by {owner}, which is not known to be gone")]
    NameTaken { name: NodeName, owner: Claim },
    #[error("it asks from {address}, which belongs to {owner}")]
    AddressTaken { address: IpAddr, owner: String },
    #[error("the Node {name} of {owner} is being deleted, and a finalizer still holds it")]
    NodeLingers { name: NodeName, owner: Claim },
    #[error("a Node {name} exists that nodeproof did not admit, and {why}")]
    AdoptionRequired { name: NodeName, why: String },
    #[error("{instance} has credentials: {why}. If it has lost them, run `nodeproof nodes forget`")]
    AlreadyJoined { instance: Claim, why: &'static str },
    #[error("a Node {name} exists that may be an earlier instance's; delete it if it is")]
    NodeInTheWay { name: NodeName },
    #[error("this machine has the {by} of {instance}: {cause}")]
    SameMachine { instance: Claim, by: &'static str, cause: Box<Refusal> },
    #[error("revoked at {at:.0}")]
    Revoked { at: Timestamp },
    #[error("an operator removed {instance} at {at:.0}")]
    Removed { instance: Claim, at: Timestamp },

    #[error("{0}")]
    RateLimited(String),
    #[error("{0}")]
    CloudUnavailable(String),
    #[error("the ledger changed during the join")]
    LostRace,
    #[error("{0}")]
    Unavailable(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TpmFault {
    Required,
    Untrusted,
    Policy,
}

impl Refusal {
    /// This text ends the `detail` of an audit record whose refusal dropped the machine's
    /// certificates.
    pub const DECERTIFIED: &str = "; its certificates are dropped";

    pub(crate) fn tpm(fault: TpmFault, why: impl ToString) -> Self {
        Self::Tpm { fault, why: why.to_string(), is_own: false, drops_certificates: false }
    }

    pub fn code(&self) -> ReasonCode {
        match self {
            Self::BadRequest(_) | Self::BadCsr { .. } => ReasonCode::BadRequest,
            Self::Incomplete(_) => ReasonCode::RequestIncomplete,
            Self::WrongCluster { .. } => ReasonCode::WrongCluster,
            Self::BadSignature
            | Self::BadEvidence(_)
            | Self::UnknownCredentials(_)
            | Self::EvidenceOfAnother { .. }
            | Self::EvidenceNotAccepted { .. } => ReasonCode::EvidenceInvalid,
            Self::NotListed { .. } => ReasonCode::InstanceNotFound,
            Self::AddressTaken { .. } => ReasonCode::AddressTaken,
            Self::NotRunning { .. } => ReasonCode::InstanceNotRunning,
            Self::Missing(_)
            | Self::Unusable(_)
            | Self::ReservedName { .. }
            | Self::ControlPlaneName { .. } => ReasonCode::InstanceIncomplete,
            Self::UnknownScope { .. }
            | Self::NoGroup { .. }
            | Self::TwoGroups(..)
            | Self::LeftGroup { .. } => ReasonCode::NoGroup,
            Self::ForbiddenAddress { .. }
            | Self::CallbackTimedOut { .. }
            | Self::CallbackFailed { .. } => ReasonCode::CallbackUnreachable,
            Self::CallbackMismatch { .. } | Self::OtherSource { .. } => {
                ReasonCode::CallbackMismatch
            }
            Self::CallbackIntercepted { .. } => ReasonCode::CallbackIntercepted,
            Self::AdoptionRequired { .. } => ReasonCode::AdoptionRequired,
            Self::Tpm { fault: TpmFault::Required, .. } => ReasonCode::TpmRequired,
            Self::Tpm { fault: TpmFault::Untrusted, .. } => ReasonCode::TpmUntrusted,
            Self::Tpm { fault: TpmFault::Policy, .. } => ReasonCode::TpmPolicy,
            Self::TpmTaken { .. } => ReasonCode::TpmTaken,
            Self::WindowClosed { .. } => ReasonCode::WindowClosed,
            Self::IdentityConflict { .. } | Self::AlreadyJoined { .. } => {
                ReasonCode::IdentityConflict
            }
            Self::NameTaken { .. } | Self::NodeLingers { .. } | Self::NodeInTheWay { .. } => {
                ReasonCode::NameTaken
            }
            Self::SameMachine { cause, .. } => cause.code(),
            Self::Revoked { .. } => ReasonCode::Revoked,
            Self::Removed { .. } => ReasonCode::Removed,
            Self::RateLimited(_) => ReasonCode::RateLimited,
            Self::CloudUnavailable(_) => ReasonCode::CloudUnavailable,
            Self::LostRace | Self::Unavailable(_) => ReasonCode::Unavailable,
        }
    }

    pub fn is_retryable(&self) -> bool {
        self.code().is_retryable() || matches!(self, Self::UnknownCredentials(_))
    }

    /// Returns the message for the caller: the reason code's advice, and at most what the caller
    /// itself sent.
    pub fn message(&self) -> String {
        let advice = self.code().advice();
        let command = |verb: &str, instance: &Claim| {
            format!("{advice} On the verifier: nodeproof nodes {verb} {instance} --config FILE")
        };
        match self {
            Self::BadRequest(_) | Self::BadCsr { .. } | Self::Tpm { .. } => {
                format!("{advice} Cause: {self}.")
            }
            Self::AdoptionRequired { why, .. } => format!("{advice} Cause: {why}."),
            Self::NodeLingers { .. } => {
                "The Node of this name's previous owner is being deleted.".into()
            }
            Self::SameMachine { instance, by, cause } => {
                format!("This machine has the {by} of {instance}. {}", cause.message())
            }
            Self::NotListed { instance } => format!("{advice} The claim was {instance}."),
            Self::IdentityConflict { instance, .. } => command("forget", instance),
            Self::WindowClosed { instance, .. } | Self::Removed { instance, .. } => {
                command("enroll", instance)
            }
            _ => advice.to_owned(),
        }
    }
}
