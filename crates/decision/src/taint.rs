//! A taint on a Node.

use std::fmt;
use std::str::FromStr;

use nodeproof_protocol::{Invalid, LabelKey, LabelValue};
use serde::{Deserialize, Serialize};

/// A taint is serialized in Kubernetes' own format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taint {
    pub key: LabelKey,
    pub value: LabelValue,
    pub effect: Effect,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Effect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}:{:?}", self.key, self.value, self.effect)
    }
}

/// Parses `KEY[=VALUE]:EFFECT`, as kubectl does.
impl FromStr for Taint {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (label, effect) = match text.rsplit_once(':') {
            Some((label, "NoSchedule")) => (label, Effect::NoSchedule),
            Some((label, "PreferNoSchedule")) => (label, Effect::PreferNoSchedule),
            Some((label, "NoExecute")) => (label, Effect::NoExecute),
            _ => {
                let rule = "write KEY=VALUE:EFFECT or KEY:EFFECT, where EFFECT is NoSchedule, \
                            PreferNoSchedule or NoExecute";
                return Err(Invalid::new("taint", text, rule));
            }
        };
        let (key, value) = label.split_once('=').unwrap_or((label, ""));
        Ok(Self { key: key.parse()?, value: value.parse()?, effect })
    }
}
