//! Names the checks of a join for the audit log. The names are stored, so new ones may be added but
//! none may change.

use serde::{Deserialize, Serialize};

/// The checks are declared in the order in which they run. A join skips those that do not apply.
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
    Address,
    Adoption,
    JoinWindow,
    /// This covers every check of a kOps node against the ledger and the cluster.
    Need,
    /// This stands for any check that a later release added.
    #[serde(other)]
    Other,
}

/// An observer is called as each check begins, which also means that the previous check has passed.
pub type Observer<'a> = &'a mut dyn FnMut(Check);

impl Check {
    /// Describes what passing this check shows.
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Cluster => "it asked for this cluster, and for a provider that a group names",
            Self::Signature => "its identity key signed this session",
            Self::Evidence => "the provider accepts its evidence",
            Self::LookUp => "the provider answered",
            Self::Group => "the machine is found and running, and a group admits it",
            Self::Callback => "it answered at the machine's primary address",
            Self::TpmKeys => "its TPM's keys are fit for attesting",
            Self::Requests => "it holds the keys to certify",
            Self::Revocation => "the machine is not revoked",
            Self::TpmQuote => "its TPM quoted this session",
            Self::TpmTrust => "it has the TPM that this machine must have",
            Self::IdentityKey => "no other identity key is registered for the machine",
            Self::TpmUnshared => "no other machine owns its TPM",
            Self::Boot => "what it booted meets the policy",
            Self::Name => "no other machine owns its name",
            Self::Address => "no other machine has the address that it has leased",
            Self::Adoption => "it holds the running kubelet's key",
            Self::JoinWindow => "its first join is inside the window",
            Self::Need => "the machine needs credentials, and may have them",
            Self::Other => "a check of a later release",
        }
    }

    /// Returns whether a change to the config's groups can make a failed check pass.
    pub fn depends_on_policy(self) -> bool {
        matches!(self, Self::Group | Self::TpmTrust | Self::Boot | Self::JoinWindow)
    }
}
