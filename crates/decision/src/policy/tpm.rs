//! What a group requires of a TPM.

use nodeproof_tpm::{Boot, Policy, Roots, ima};
use serde::{Deserialize, Serialize};
use std::time::Duration;

use crate::record::health::Consequence;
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
    /// The group's machines are not called back, so each needs a TPM that is known to be its own.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub waives_callback: bool,
    /// This is `None` if the group's machines attest only when they join.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub continuous: Option<ContinuousRules>,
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

/// Says how a group's machines keep attesting between their joins.
#[derive(Debug, Serialize, Deserialize)]
pub struct ContinuousRules {
    pub interval: Duration,
    pub stale_after: Duration,
    pub on_stale: Consequence,
    pub on_bad: Consequence,
    /// At most this percentage of the group, or else one machine, is tainted or denied for each state.
    pub max_affected: u8,
    pub ima_policy: Option<ima::Policy>,
    pub ima_trial_policy: Option<ima::Policy>,
}

impl ContinuousRules {
    pub fn wants_ima(&self) -> bool {
        self.ima_policy.is_some() || self.ima_trial_policy.is_some()
    }
}

impl TpmRules {
    pub(crate) fn check_boot(&self, boot: &Boot) -> Result<(), Refusal> {
        let verdict = self.policy.as_ref().map_or(Ok(()), |policy| policy.check(boot));
        verdict.map_err(|why| Refusal::tpm(TpmFault::Policy, why))
    }
}
