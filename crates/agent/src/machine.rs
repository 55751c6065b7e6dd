//! Identifies this machine according to its provider.

use std::net::SocketAddr;

use nodeproof_evidence::aws::{self, Signer};
use nodeproof_evidence::metadata::Metadata;
use nodeproof_evidence::{Host, Request};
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
    /// The verifier finds the machine's Machine by this host name, or by its addresses.
    ClusterApi {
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
        match self.provider()? {
            Provider::Named(claim) => Ok(claim),
            Provider::Cloud(host, metadata) => Ok(host.claim(&metadata).await?.into()),
        }
    }

    /// Returns whether the machine was started only to be prepared, and must not join yet.
    pub(crate) async fn is_in_warm_pool(&self) -> Result<bool, Error> {
        match self.provider()? {
            Provider::Named(_) => Ok(false),
            Provider::Cloud(host, metadata) => Ok(host.is_in_warm_pool(&metadata).await?),
        }
    }

    pub async fn evidence(&self, welcome: &Welcome, binding: Binding) -> Result<Evidence, Error> {
        let request = Request { binding, time: welcome.time, sts: welcome.sts.clone() };
        match self.provider()? {
            Provider::Named(_) => Ok(Evidence::Inventory),
            Provider::Cloud(host, metadata) => Ok(host.evidence(&metadata, &request).await?),
        }
    }

    fn provider(&self) -> Result<Provider, Error> {
        let (host, metadata): (&dyn Host, _) = match self {
            Self::Inventory { name } => {
                return Ok(Provider::Named(Claim::Inventory { name: name.clone() }));
            }
            Self::ClusterApi { name } => {
                return Claim::of_machine(name).map(Provider::Named).ok_or_else(|| {
                    Error::Usage("the host name is too long; give a shorter --node-name".into())
                });
            }
            Self::Aws { metadata, signer: Signer::Instance } => {
                (&aws::Host(Signer::Instance), metadata)
            }
            Self::Aws { metadata, signer: Signer::Role } => (&aws::Host(Signer::Role), metadata),
            Self::Cloud { cloud, metadata } => (host(cloud)?, metadata),
        };
        Ok(Provider::Cloud(host, Metadata(metadata.clone())))
    }
}

enum Provider {
    Named(Claim),
    Cloud(&'static dyn Host, Metadata),
}

fn host(cloud: &str) -> Result<&'static dyn Host, Error> {
    nodeproof_evidence::named(cloud).ok_or_else(|| {
        Error::Usage(format!("this agent does not know the cloud {cloud:?}; use a newer one"))
    })
}

/// Detects the provider from firmware strings, without probing the network. `read` returns the
/// content of the file at a path.
pub fn detect_provider(read: impl Fn(&str) -> Option<String>) -> &'static str {
    nodeproof_evidence::detect(read).map_or("inventory", Host::name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ec2_is_told_from_its_firmware() {
        let with = |files: &[(&str, &str)]| {
            detect_provider(|path| {
                files.iter().find(|f| path.ends_with(f.0)).map(|f| f.1.to_owned())
            }) == "aws"
        };
        assert!(with(&[("sys_vendor", "Amazon EC2\n")]));
        assert!(with(&[("bios_version", "4.11.amazon\n"), ("uuid", "EC2E1916-9099\n")]));
        assert!(!with(&[("sys_vendor", "Xen\n"), ("uuid", "ec2e1916-9099\n")]));
        assert!(!with(&[]));
    }
}
