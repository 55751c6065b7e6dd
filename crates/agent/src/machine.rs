//! Identifies this machine according to its provider.

use std::net::SocketAddr;

use nodeproof_evidence::Host;
use nodeproof_evidence::aws::{Imds, Signer};
use nodeproof_evidence::metadata::Metadata;
use nodeproof_protocol::message::Welcome;
use nodeproof_protocol::{Binding, Claim, Evidence, NodeName};
use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "provider", rename_all = "snake_case")]
pub enum Machine {
    Inventory {
        name: NodeName,
    },
    Aws {
        metadata: Vec<SocketAddr>,
        signer: Signer,
    },
    /// The machine runs in one of the clouds in `nodeproof_providers::registry`.
    Cloud {
        cloud: String,
        metadata: Vec<SocketAddr>,
    },
}

impl Machine {
    pub async fn claim(&self) -> Result<Claim, Error> {
        match self {
            Self::Inventory { name } => Ok(Claim::Inventory { name: name.clone() }),
            Self::Aws { metadata, .. } => Ok(Imds::connect(metadata).await?.claim().await?),
            Self::Cloud { cloud, metadata } => Ok(Claim::Cloud {
                instance: host(cloud)?.claim(&Metadata(metadata.clone())).await?,
            }),
        }
    }

    /// Returns whether the machine is in a warm pool: it was started only to be prepared, and
    /// should not join yet.
    pub(crate) async fn is_parked(&self) -> Result<bool, Error> {
        match self {
            Self::Inventory { .. } | Self::Cloud { .. } => Ok(false),
            Self::Aws { metadata, .. } => Ok(Imds::connect(metadata).await?.is_parked().await?),
        }
    }

    pub async fn evidence(&self, welcome: &Welcome, binding: Binding) -> Result<Evidence, Error> {
        match self {
            Self::Inventory { .. } => Ok(Evidence::Inventory),
            Self::Aws { metadata, signer } => {
                let no_host = || Error::NotYet("the verifier named no STS host".into());
                let sts = welcome.sts.as_ref().ok_or_else(no_host)?;
                let imds = Imds::connect(metadata).await?;
                Ok(Evidence::Aws(imds.evidence(*signer, sts, binding, welcome.time).await?))
            }
            Self::Cloud { cloud, metadata } => Ok(Evidence::Cloud(
                host(cloud)?.evidence(&Metadata(metadata.clone()), binding).await?,
            )),
        }
    }
}

fn host(cloud: &str) -> Result<&'static dyn Host, Error> {
    nodeproof_evidence::named(cloud).ok_or_else(|| {
        Error::Usage(format!("this agent does not know the cloud {cloud:?}; use a newer one"))
    })
}

/// Detects the provider from firmware strings, without probing the network. `read` returns the
/// content of the file at a path.
pub fn detect_provider(read: impl Fn(&str) -> Option<String>) -> &'static str {
    if on_ec2(&read) {
        "aws"
    } else {
        nodeproof_evidence::detect(read).map_or("inventory", Host::name)
    }
}

fn on_ec2(read: impl Fn(&str) -> Option<String>) -> bool {
    let is_nitro = read("/sys/class/dmi/id/sys_vendor").is_some_and(|v| v.trim() == "Amazon EC2");
    // One UUID in 4,096 starts with "ec2" by chance, so Xen's BIOS version must also contain
    // "amazon".
    let is_xen = read("/sys/class/dmi/id/bios_version").is_some_and(|v| v.contains("amazon"))
        && read("/sys/hypervisor/uuid").is_some_and(|id| id.to_lowercase().starts_with("ec2"));
    is_nitro || is_xen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ec2_is_told_from_its_firmware() {
        let with = |files: &[(&str, &str)]| {
            on_ec2(|path| files.iter().find(|f| path.ends_with(f.0)).map(|f| f.1.to_owned()))
        };
        assert!(with(&[("sys_vendor", "Amazon EC2\n")]));
        assert!(with(&[("bios_version", "4.11.amazon\n"), ("uuid", "EC2E1916-9099\n")]));
        assert!(!with(&[("sys_vendor", "Xen\n"), ("uuid", "ec2e1916-9099\n")]));
        assert!(!with(&[]));
    }
}
