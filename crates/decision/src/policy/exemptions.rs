//! The nodes and users that enforcement does not apply to.

use std::fmt;
use std::str::FromStr;

use nodeproof_protocol::{Invalid, NodeName};
use serde::{Deserialize, Serialize};

/// Says which nodes and users are exempt from enforcement.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Exemptions {
    /// Control-plane nodes must be able to start without a verifier. No join is given one of their
    /// names.
    pub control_plane: Vec<NamePattern>,
    pub unadopted: Unadopted,
    /// These users' writes to a Node are not checked. A cloud controller manager is an example.
    pub trusted_users: Vec<String>,
    /// If this is true, a node user with no credential ID, such as an impersonated one, is denied.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub requires_certificate: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Unadopted {
    #[default]
    Allow,
    Deny,
}

/// Matches one node name, or every name with a prefix (written with a trailing `*`).
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NamePattern {
    Exact(NodeName),
    Prefix(String),
}

impl Exemptions {
    /// The admission webhooks and the approval policy never stop a member of this group.
    pub const BREAK_GLASS_GROUP: &str = "nodeproof:break-glass";

    pub fn is_control_plane(&self, name: &str) -> bool {
        self.control_plane.iter().any(|pattern| match pattern {
            NamePattern::Exact(exact) => exact.as_str() == name,
            NamePattern::Prefix(prefix) => name.starts_with(prefix),
        })
    }
}

impl FromStr for NamePattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let Some(prefix) = text.strip_suffix('*') else { return text.parse().map(Self::Exact) };
        // An empty prefix would exempt every node from enforcement.
        let is_start = !prefix.is_empty() && format!("{prefix}0").parse::<NodeName>().is_ok();
        let rule = "write a node name, or the start of one and a *";
        is_start
            .then(|| Self::Prefix(prefix.to_ascii_lowercase()))
            .ok_or_else(|| Invalid::new("name pattern", text, rule))
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(name) => write!(f, "{name}"),
            Self::Prefix(prefix) => write!(f, "{prefix}*"),
        }
    }
}
