//! The reasons for denying a node's request to Kubernetes. The caller has been authenticated, so it
//! gets the whole text, with the fix.

use jiff::Timestamp;
use nodeproof_protocol::{LabelKey, NodeName, printable};

use crate::Refusal;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("this node was revoked at {at:.0}")]
    Revoked { at: Timestamp },
    #[error("an operator removed this node at {at:.0}; see `nodeproof nodes enroll`")]
    Removed { at: Timestamp },
    #[error("this node's provider no longer lists it; it is allowed again once the provider does")]
    Unlisted,
    #[error(
        "no machine is admitted under this name; run `nodeproof-agent join` on it or, if it was forgotten, `renew --force`"
    )]
    NotAdmitted,
    #[error(
        "this credential is not one that nodeproof has on record for this node; run \
         `nodeproof-agent renew --force` on it, and restart its kubelet"
    )]
    UnknownCredential,
    #[error(
        "this is not the unused token that nodeproof made for that node; run `nodeproof-agent join`"
    )]
    UnknownToken,
    #[error("a node may ask only for its own name, not for {asked}")]
    OtherName { asked: NodeName },
    #[error("only a node, or the token that nodeproof made for it, may ask for its certificate")]
    NotANode,
    #[error("this node's group requires a TPM; run `nodeproof-agent join --tpm` on it")]
    MustAttest,
    #[error(
        "this node's attestation is {state}; `nodeproof nodes show` says why. It is allowed again once it is good"
    )]
    Unattested { state: &'static str },
    #[error(
        "this node renews only by a join, which its agent makes; restart the kubelet with \
         NODEPROOF_KUBELET_ARGS, which has --rotate-certificates=false"
    )]
    RenewsByJoin,
    #[error(
        "this node has been due to join again since {since:.0}; start nodeproof-resident on it"
    )]
    JoinOverdue { since: Timestamp },
    #[error("the Node lacks its group's taint {key}; the kubelet will try again")]
    MissingTaint { key: LabelKey },
    #[error("the request {0}")]
    Malformed(String),
    #[error(
        "the request must set expirationSeconds to {limit} or less. nodeproof's mutating webhook \
         does that; if it was down, the kubelet will ask again"
    )]
    TooLong { limit: u64 },
    #[error(
        "the provider does not report {} for this machine. Set the kubelet's --node-ip, or list \
         the address under extra_addresses in the inventory",
        printable(address)
    )]
    UnverifiedAddress { address: String },
    #[error(
        "the provider ID {} is not the verified one. Use NODEPROOF_PROVIDER_ID, or set provider_id \
         in the inventory",
        printable(id)
    )]
    UnverifiedProviderId { id: String },
    #[error("the machine would not be admitted now: {0}")]
    NoLongerAdmissible(Refusal),
    #[error("this node's names and addresses cannot be confirmed: {0}")]
    UnknownMachine(String),
}

impl Denial {
    /// Returns whether an admin action caused the denial. Such a denial is enforced in
    /// `mode: audit` too.
    pub fn is_from_admin_action(&self) -> bool {
        matches!(self, Self::Revoked { .. } | Self::Removed { .. })
    }

    /// Returns a code that is stable across releases, as a reason code is.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Revoked { .. } => "revoked",
            Self::Removed { .. } | Self::Unlisted => "removed",
            Self::RenewsByJoin | Self::JoinOverdue { .. } => "join_required",
            Self::MissingTaint { .. } => "missing_taint",
            Self::NotAdmitted => "not_admitted",
            Self::UnknownCredential => "unknown_credential",
            Self::UnknownToken => "unknown_token",
            Self::OtherName { .. } | Self::NotANode => "wrong_requester",
            Self::MustAttest => "tpm_required",
            Self::Unattested { .. } => "unattested",
            Self::UnknownMachine(_) => "unknown_machine",
            Self::Malformed(_) => "bad_request",
            Self::TooLong { .. } => "lifetime_too_long",
            Self::UnverifiedAddress { .. } => "unverified_address",
            Self::UnverifiedProviderId { .. } => "unverified_provider_id",
            Self::NoLongerAdmissible(refusal) => refusal.code().as_str(),
        }
    }
}
