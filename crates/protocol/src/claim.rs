//! A claim says which machine the caller is, and evidence supports the claim. The claim only
//! identifies the machine: every fact about the machine comes from the provider.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::aws::aws_parts;
use crate::text::{is_lower_hex, is_word};
use crate::{
    AwsAccount, AwsInstanceId, AwsRegion, Bytes, CloudEvidence, CloudInstance, Invalid, NodeName,
};

/// Names one machine. IDs from different providers, accounts and regions never collide.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "WireClaim", try_from = "WireClaim")]
pub enum Claim {
    Inventory { name: NodeName },
    Cloud { instance: CloudInstance },
}

/// Names one machine. IDs from different providers, accounts and regions never collide.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "Claim"))]
#[serde(tag = "provider", rename_all = "snake_case")]
pub(crate) enum WireClaim {
    Inventory { name: NodeName },
    Aws { account: AwsAccount, region: AwsRegion, instance_id: AwsInstanceId },
    Cloud { instance: CloudInstance },
}

impl From<Claim> for WireClaim {
    fn from(claim: Claim) -> Self {
        match claim {
            Claim::Inventory { name } => Self::Inventory { name },
            Claim::Cloud { instance } => match aws_parts(instance.as_str()) {
                Some((account, region, instance_id)) => Self::Aws { account, region, instance_id },
                None => Self::Cloud { instance },
            },
        }
    }
}

impl TryFrom<WireClaim> for Claim {
    type Error = &'static str;

    fn try_from(claim: WireClaim) -> Result<Self, Self::Error> {
        match claim {
            WireClaim::Inventory { name } => Ok(Self::Inventory { name }),
            WireClaim::Aws { account, region, instance_id } => {
                Ok(CloudInstance::aws(&account, &region, &instance_id).into())
            }
            WireClaim::Cloud { instance } if instance.cloud() == "aws" => {
                Err("an EC2 instance has the provider aws")
            }
            WireClaim::Cloud { instance } => Ok(instance.into()),
        }
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for Claim {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        WireClaim::schema_name()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        WireClaim::json_schema(generator)
    }
}

impl From<CloudInstance> for Claim {
    fn from(instance: CloudInstance) -> Self {
        Self::Cloud { instance }
    }
}

impl Claim {
    /// The provider of Cluster API's Machines.
    pub const CLUSTER_API: &str = "cluster-api";

    /// Returns `None` for a name that is too long.
    pub fn of_machine(name: &NodeName) -> Option<Self> {
        CloudInstance::of(&[Self::CLUSTER_API, name.as_str()]).map(Self::from)
    }

    pub fn provider(&self) -> &str {
        match self {
            Self::Inventory { .. } => "inventory",
            Self::Cloud { instance } => instance.cloud(),
        }
    }

    /// Returns the scope to which a group applies: `inventory`, `aws/ACCOUNT/REGION`, or a
    /// [`CloudInstance::scope`].
    pub fn scope(&self) -> String {
        match self {
            Self::Inventory { .. } => self.provider().to_owned(),
            Self::Cloud { instance } => instance.scope().to_owned(),
        }
    }

    pub fn aws_scope(account: &AwsAccount, region: &AwsRegion) -> String {
        format!("aws/{account}/{region}")
    }

    /// Returns the provider's own ID for the machine.
    pub fn id(&self) -> &str {
        match self {
            Self::Inventory { name } => name.as_str(),
            Self::Cloud { instance } => instance.id(),
        }
    }
}

/// This text form is used in the binding, the ledger, the audit log and commands.
impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cloud { instance } => f.write_str(instance.as_str()),
            Self::Inventory { .. } => write!(f, "{}/{}", self.scope(), self.id()),
        }
    }
}

impl FromStr for Claim {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.split('/').collect::<Vec<_>>()[..] {
            ["inventory", name] => Ok(Self::Inventory { name: name.parse()? }),
            ["aws", account, region, id] => {
                Ok(CloudInstance::aws(&account.parse()?, &region.parse()?, &id.parse()?).into())
            }
            _ => Ok(Self::Cloud { instance: text.parse()? }),
        }
    }
}

/// The proof of identity that a provider gives to a machine. The inventory gives none.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "provider", rename_all = "snake_case")]
pub enum Evidence {
    Inventory,
    Aws(AwsEvidence),
    Cloud(CloudEvidence),
}

/// The signature of a GetCallerIdentity request. The verifier builds the request itself.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct AwsEvidence {
    pub access_key_id: String,
    pub session_token: String,
    /// The SigV4 signature, in hex.
    pub signature: String,
    /// The instance identity document, as the PKCS#7 of the `rsa2048` metadata path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub document: Option<Bytes>,
}

impl AwsEvidence {
    /// Returns whether each field can go into its HTTP header without changing the header's
    /// meaning.
    #[must_use]
    pub fn is_well_formed(&self) -> bool {
        // IAM documents key IDs as 16 to 128 characters, and tokens as "typically" under 4 KiB.
        is_word(&self.access_key_id, 16..=128, "")
            && is_word(&self.session_token, 1..=16 * 1024, "+/=")
            && self.signature.len() == 64
            && is_lower_hex(&self.signature)
    }
}

impl fmt::Debug for AwsEvidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AwsEvidence").finish_non_exhaustive()
    }
}

/// The host and region for which the agent signs the GetCallerIdentity request. The signature
/// covers both, so the agent must use the verifier's values.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct StsTarget {
    /// The value of the `Host` header.
    pub host: String,
    pub signing_region: AwsRegion,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_reads_back_from_its_text() {
        for text in [
            "inventory/worker-1",
            "gce/p/z/7",
            "aws/012345678901/eusc-de-east-1/i-0123456789abcdef0",
        ] {
            assert_eq!(text.parse::<Claim>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn a_claim_cannot_carry_a_wildcard_a_path_or_a_host() {
        for bad in [
            "aws/012345678901/us-east-1/i-*",
            "aws/012345678901/us-east-1/i-0123456?",
            "aws/012345678901/us-east-1/i-012345678",
            "aws/012345678901/evil.example#-1/i-01234567",
            "aws/12345678901/us-east-1/i-01234567",
            "inventory/../x",
        ] {
            assert!(bad.parse::<Claim>().is_err(), "{bad}");
        }
    }

    #[test]
    fn evidence_cannot_add_to_the_authorization_header_and_is_never_printed() {
        let evidence = |key: &str, token: &str, signature: &str| AwsEvidence {
            access_key_id: key.into(),
            session_token: token.into(),
            signature: signature.into(),
            document: None,
        };
        let (key, signature) = ("ASIA0123456789ABCDEF", "ab".repeat(32));
        let good = evidence(key, "c2VjcmV0+/=", &signature);
        assert!(good.is_well_formed());
        assert_eq!(format!("{good:?}"), "AwsEvidence { .. }");

        let smuggled = format!("{key}, SignedHeaders=host");
        assert!(!evidence(&smuggled, "t", &signature).is_well_formed());
        assert!(!evidence(key, "t\r\nHost: x", &signature).is_well_formed());
        assert!(!evidence(key, "", &signature).is_well_formed());
        assert!(evidence(key, &"t".repeat(16_384), &signature).is_well_formed());
        assert!(!evidence(key, &"t".repeat(16_385), &signature).is_well_formed());
        assert!(!evidence(key, "t", &format!("{:<64}", "ab, SignedHeaders=host")).is_well_formed());
    }
}
