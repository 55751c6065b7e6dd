//! Alibaba Cloud ECS. `docs/clouds/alibaba.md` has the claim's form and what is proved.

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

/// serde refuses any of these twice. That matters: the audience is pasted in as the caller gave it.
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

/// Works in the service's hardened mode, and in its normal one.
async fn read_metadata(metadata: &Metadata, path: &str) -> Result<String, Error> {
    let token = metadata
        .put("/latest/api/token", &[("x-aliyun-ecs-metadata-token-ttl-seconds", "60")])
        .await?;
    metadata.get(path, &[("x-aliyun-ecs-metadata-token", token.trim())]).await
}
