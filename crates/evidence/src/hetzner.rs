//! The agent's side of Hetzner. The metadata names the instance, but proves nothing.

use std::net::SocketAddr;

use async_trait::async_trait;
use nodeproof_protocol::CloudInstance;

use crate::instance;
use crate::metadata::{Error, LINK_LOCAL, LINK_LOCAL_IPV6, Metadata};

pub const NAME: &str = "hetzner";

pub struct Host;

#[async_trait]
impl crate::Host for Host {
    fn name(&self) -> &'static str {
        NAME
    }

    fn firmware(&self) -> &'static [(&'static str, &'static str)] {
        &[("sys_vendor", "Hetzner")]
    }

    fn endpoints(&self) -> &'static [SocketAddr] {
        &[LINK_LOCAL, LINK_LOCAL_IPV6]
    }

    async fn claim(&self, metadata: &Metadata) -> Result<CloudInstance, Error> {
        const ID: &str = "/hetzner/v1/metadata/instance-id";
        instance(&[NAME, metadata.get(ID, &[]).await?.trim()], ID)
    }
}
