//! The agent's side of Alibaba Cloud: it fetches the signed identity document, with the binding as
//! its audience.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use async_trait::async_trait;
use nodeproof_protocol::{Bytes, CloudEvidence, CloudInstance, Evidence};
use serde::Deserialize;

use crate::metadata::{Error, Metadata};
use crate::{Request, from_base64};

pub const NAME: &str = "alibaba";
pub const METADATA: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)), 80);

/// serde rejects a document that has any of these fields twice. That matters because the metadata
/// service pastes the audience in as the caller gave it, so a caller could inject fields.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct IdentityDocument {
    owner_account_id: String,
    region_id: String,
    instance_id: String,
    pub audience: Option<String>,
}

impl IdentityDocument {
    pub fn instance(&self) -> Option<CloudInstance> {
        CloudInstance::of(&[NAME, &self.owner_account_id, &self.region_id, &self.instance_id])
    }
}

/// Reads a metadata item with a session token, which works in both the hardened and the normal mode
/// of the service.
pub async fn read_metadata(metadata: &Metadata, path: &str) -> Result<String, Error> {
    let token = metadata
        .put("/latest/api/token", &[("x-aliyun-ecs-metadata-token-ttl-seconds", "60")])
        .await?;
    metadata.get(path, &[("x-aliyun-ecs-metadata-token", token.trim())]).await
}

const DOCUMENT: &str = "/latest/dynamic/instance-identity/document";

pub struct Host;

#[async_trait]
impl crate::Host for Host {
    fn name(&self) -> &'static str {
        NAME
    }

    fn firmware(&self) -> &'static [(&'static str, &'static str)] {
        &[("product_name", "Alibaba Cloud ECS")]
    }

    fn endpoints(&self) -> &'static [SocketAddr] {
        &[METADATA]
    }

    async fn claim(&self, metadata: &Metadata) -> Result<CloudInstance, Error> {
        let document =
            serde_json::from_str::<IdentityDocument>(&read_metadata(metadata, DOCUMENT).await?);
        document
            .ok()
            .and_then(|document| document.instance())
            .ok_or_else(|| Error::malformed(DOCUMENT))
    }

    async fn evidence(
        &self,
        metadata: &Metadata,
        &Request { binding, .. }: &Request,
    ) -> Result<Evidence, Error> {
        let path = format!("/latest/dynamic/instance-identity/pkcs7?audience={}", binding.hex());
        Ok(Evidence::Cloud(CloudEvidence {
            signed: Some(from_base64(&read_metadata(metadata, &path).await?, &path)?),
            document: Some(Bytes(read_metadata(metadata, DOCUMENT).await?.into())),
        }))
    }
}
