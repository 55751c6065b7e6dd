//! What a group requires of a TPM.

use nodeproof_tpm::{Boot, Policy, Roots};
use serde::{Deserialize, Serialize};

use crate::{Refusal, TpmFault, Trust};

/// Holds one group's TPM rules.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TpmRules {
    pub need: TpmNeed,
    /// The group accepts these sources of trust. `Listed` is always accepted as well.
    pub trusts: Vec<Trust>,
    pub roots: Roots,
    pub holds_identity: bool,
    pub policy: Option<Policy>,
    /// This policy is checked and its failures are reported, but it refuses no join.
    pub trial_policy: Option<Policy>,
    pub drops_certificates: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum TpmNeed {
    #[default]
    Off,
    Optional,
    Required,
}

impl TpmRules {
    pub(crate) fn check_boot(&self, boot: &Boot) -> Result<(), Refusal> {
        let verdict = self.policy.as_ref().map_or(Ok(()), |policy| policy.check(boot));
        verdict.map_err(|why| Refusal::tpm(TpmFault::Policy, why))
    }
}
