//! Alibaba Cloud ECS. `docs/clouds/alibaba.md` describes the claim's format and what a join proves.

#[cfg(feature = "lookup")]
mod credentials;
#[cfg(feature = "lookup")]
mod document;
#[cfg(feature = "evidence")]
pub mod evidence;
#[cfg(feature = "lookup")]
pub mod lookup;
#[cfg(feature = "lookup")]
mod signing;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use nodeproof_protocol::CloudInstance;
use serde::Deserialize;

use crate::metadata::{Error, Metadata};

const NAME: &str = "alibaba";
const METADATA: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)), 80);

/// serde rejects a document that has any of these fields twice. That matters because the metadata
/// service pastes the audience in as the caller gave it, so a caller could inject fields.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct IdentityDocument {
    owner_account_id: String,
    region_id: String,
    instance_id: String,
    #[cfg(feature = "lookup")]
    audience: Option<String>,
}

impl IdentityDocument {
    fn instance(&self) -> Option<CloudInstance> {
        CloudInstance::of(&[NAME, &self.owner_account_id, &self.region_id, &self.instance_id])
    }
}

/// Reads a metadata item with a session token, which works in both the hardened and the normal mode
/// of the service.
async fn read_metadata(metadata: &Metadata, path: &str) -> Result<String, Error> {
    let token = metadata
        .put("/latest/api/token", &[("x-aliyun-ecs-metadata-token-ttl-seconds", "60")])
        .await?;
    metadata.get(path, &[("x-aliyun-ecs-metadata-token", token.trim())]).await
}
