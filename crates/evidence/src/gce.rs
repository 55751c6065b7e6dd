//! The agent's side of GCE: it fetches the instance identity token, with the binding as its
//! audience.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use async_trait::async_trait;
use nodeproof_protocol::{Bytes, CloudEvidence, CloudInstance, Evidence};

use crate::metadata::{Error, LINK_LOCAL, Metadata};
use crate::{Request, instance};

pub const NAME: &str = "gce";
pub const METADATA_FLAVOR: &[(&str, &str)] = &[("metadata-flavor", "Google")];

pub struct Host;

#[async_trait]
impl crate::Host for Host {
    fn name(&self) -> &'static str {
        NAME
    }

    fn firmware(&self) -> &'static [(&'static str, &'static str)] {
        &[("product_name", "Google Compute Engine"), ("product_serial", "GoogleCloud-*")]
    }

    fn endpoints(&self) -> &'static [SocketAddr] {
        const IPV6: SocketAddr =
            SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)), 80);
        &[LINK_LOCAL, IPV6]
    }

    async fn claim(&self, metadata: &Metadata) -> Result<CloudInstance, Error> {
        let get = async |item| {
            metadata.get(&format!("/computeMetadata/v1/{item}"), METADATA_FLAVOR).await
        };
        let (project, zone, id) = (
            get("project/project-id").await?,
            get("instance/zone").await?,
            get("instance/id").await?,
        );
        let zone = zone.trim().rsplit('/').next().unwrap_or_default();
        instance(&[NAME, project.trim(), zone, id.trim()], "/computeMetadata/v1")
    }

    async fn evidence(
        &self,
        metadata: &Metadata,
        &Request { binding, .. }: &Request,
    ) -> Result<Evidence, Error> {
        let path = format!(
            "/computeMetadata/v1/instance/service-accounts/default/identity?format=full&audience={}",
            binding.hex()
        );
        let token = metadata.get(&path, METADATA_FLAVOR).await;
        let token = token.map_err(|error| {
            error.with_not_found_hint("; give the VM a service account, which needs no role")
        })?;
        Ok(Evidence::Cloud(CloudEvidence {
            signed: Some(Bytes(token.trim().into())),
            document: None,
        }))
    }
}
