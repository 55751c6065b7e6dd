//! What the ledger stores of continuous attestation. It is written when something changes, and not for
//! each quote.

use jiff::Timestamp;
use nodeproof_protocol::Fingerprint;
use nodeproof_protocol::attestation::AttestationStatus;
use nodeproof_tpm::Counters;
use serde::{Deserialize, Serialize};

use super::Record;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HealthState {
    Good,
    Stale,
    Bad,
}

/// What follows for a machine that is stale or bad. Each includes those before it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Consequence {
    #[default]
    Label,
    Taint,
    Deny,
}

impl Consequence {
    /// Returns `None` for a machine that is only labelled.
    pub fn outcome(self) -> Option<&'static str> {
        match self {
            Self::Label => None,
            Self::Taint => Some("tainted"),
            Self::Deny => Some("denied"),
        }
    }
}

/// A machine has this from its first quote between joins. No join clears it, so a machine cannot get
/// out of being watched by acting as an older agent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub state: HealthState,
    /// When the machine entered this state.
    pub since: Timestamp,
    pub changed_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// Says what a trial policy would find wrong.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trial_failure: Option<String>,
    /// This is what is in force, which may be less than the group asks for.
    pub consequence: Consequence,
    /// The ID of the replica that gets the machine's quotes, and so notices when they stop.
    pub replica: String,
    /// No later quote may have lower counters.
    pub counters: Counters,
    /// The counters have gone back in this boot.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub went_back: bool,
    /// The hash of the TPM rules that judged the latest recorded quote.
    pub rules: Fingerprint,
    /// How often the machine has turned bad in this boot, under these rules.
    pub relapses: u32,
}

/// The registered machine itself has shown a boot that the policy does not allow.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RefusedBoot {
    pub at: Timestamp,
    pub problem: String,
}

impl HealthState {
    /// This stands in for the state of a machine that has a TPM, and attests only when it joins.
    pub const AT_JOIN: &str = "at-join";
    pub const NAMES: [&str; 4] = ["good", "stale", "bad", Self::AT_JOIN];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Stale => "stale",
            Self::Bad => "bad",
        }
    }
}

impl Health {
    /// A reinstalled machine's TPM may have been cleared, which resets its counters.
    pub(super) fn reimaged(self) -> Self {
        Self { counters: Counters::default(), went_back: false, ..self }
    }

    /// Returns whether the two differ only in which replica heard the machine, and when.
    pub fn says_the_same_as(&self, other: &Self) -> bool {
        (self.state, self.consequence, &self.problem, &self.trial_failure)
            == (other.state, other.consequence, &other.problem, &other.trial_failure)
    }

    /// A consequence stays until the machine is good, or the next review of its group changes it.
    #[must_use]
    pub fn becoming(&self, state: HealthState, problem: Option<String>, now: Timestamp) -> Self {
        Self {
            state,
            problem,
            since: if state == self.state { self.since } else { now },
            changed_at: now,
            consequence: if state == HealthState::Good {
                Consequence::Label
            } else {
                self.consequence
            },
            ..self.clone()
        }
    }
}

impl Record {
    /// Returns `None` for a machine that has no registered TPM.
    pub fn attestation_state(&self) -> Option<&'static str> {
        self.tpm().map(|_| {
            self.health.as_ref().map_or(HealthState::AT_JOIN, |health| health.state.as_str())
        })
    }

    pub fn attestation_status(&self) -> Option<AttestationStatus> {
        let refused = self.refused_boot.as_ref().map(|refused| {
            format!("its boot was refused at {:.0}: {}", refused.at, refused.problem)
        });
        let problem = self.health.as_ref().and_then(|health| health.problem.clone()).or(refused);
        Some(AttestationStatus { state: self.attestation_state()?.into(), problem })
    }

    pub fn consequence(&self) -> Consequence {
        self.health.as_ref().map(|health| health.consequence).unwrap_or_default()
    }

    #[must_use]
    pub fn with_health(self, health: Option<Health>) -> Self {
        let has_passed = |refused: &RefusedBoot| {
            health.as_ref().is_some_and(|health| {
                health.state == HealthState::Good && health.changed_at > refused.at
            })
        };
        Self {
            refused_boot: self.refused_boot.filter(|refused| !has_passed(refused)),
            health,
            ..self
        }
    }

    #[must_use]
    pub fn with_refused_boot(self, problem: &str, now: Timestamp) -> Self {
        let earlier = self.refused_boot.filter(|earlier| earlier.problem == problem);
        Self {
            refused_boot: earlier.or(Some(RefusedBoot { at: now, problem: problem.into() })),
            ..self
        }
    }
}
