//! The agent's side of Linode. The metadata names the instance, but proves nothing.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use async_trait::async_trait;
use nodeproof_protocol::CloudInstance;
use serde::Deserialize;

use crate::instance;
use crate::metadata::{Error, LINK_LOCAL, Metadata};

pub const NAME: &str = "linode";

const ON_IPV6: SocketAddr =
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1)), 80);

#[derive(Deserialize)]
struct Instance {
    id: u64,
}

pub struct Host;

#[async_trait]
impl crate::Host for Host {
    fn name(&self) -> &'static str {
        NAME
    }

    fn firmware(&self) -> &'static [(&'static str, &'static str)] {
        &[("sys_vendor", "Linode"), ("sys_vendor", "Akamai")]
    }

    fn endpoints(&self) -> &'static [SocketAddr] {
        &[LINK_LOCAL, ON_IPV6]
    }

    async fn claim(&self, metadata: &Metadata) -> Result<CloudInstance, Error> {
        const INSTANCE: &str = "/v1/instance";
        let token = metadata.put("/v1/token", &[("metadata-token-expiry-seconds", "60")]).await?;
        let headers = [("metadata-token", token.trim()), ("accept", "application/json")];
        let Instance { id } = metadata.json(INSTANCE, &headers).await?;
        instance(&[NAME, &id.to_string()], INSTANCE)
    }
}
