//! The checks of a join by name, for the audit log. The names are stored: add some, change none.

use serde::{Deserialize, Serialize};

/// In the order in which they run. One that does not apply to a join is left out of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Cluster,
    Signature,
    Evidence,
    LookUp,
    Group,
    Callback,
    TpmKeys,
    Requests,
    Revocation,
    TpmQuote,
    TpmTrust,
    IdentityKey,
    TpmUnshared,
    Boot,
    Name,
    Adoption,
    JoinWindow,
    /// All that the ledger and the cluster say of a stock kOps node.
    Need,
    /// Of a later release.
    #[serde(other)]
    Other,
}

/// Is told of each check as it begins, and so that the one before it has passed.
pub type Observer<'a> = &'a mut dyn FnMut(Check);

impl Check {
    /// What it means to have passed.
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Cluster => "it asked for this cluster, and for a provider that a group names",
            Self::Signature => "its identity key signed this session",
            Self::Evidence => "the provider accepts its evidence",
            Self::LookUp => "the provider answered",
            Self::Group => "the machine is listed and running, and a group admits it",
            Self::Callback => "it answered at the machine's primary address",
            Self::TpmKeys => "its TPM's keys are fit for attesting",
            Self::Requests => "it holds the keys to certify",
            Self::Revocation => "the machine is not revoked",
            Self::TpmQuote => "its TPM quoted this session",
            Self::TpmTrust => "it has the TPM that this machine must have",
            Self::IdentityKey => "no other identity key is pinned for the machine",
            Self::TpmUnshared => "its TPM serves no other machine",
            Self::Boot => "what it booted meets the policy",
            Self::Name => "no other machine holds its name",
            Self::Adoption => "it holds the running kubelet's key",
            Self::JoinWindow => "its first join is inside the window",
            Self::Need => "the machine needs credentials, and may have them",
            Self::Other => "a check of a later release",
        }
    }

    /// Whether a change to the config's groups can turn its no into a yes.
    pub fn is_of_the_policy(self) -> bool {
        matches!(self, Self::Group | Self::TpmTrust | Self::Boot | Self::JoinWindow)
    }
}
