//! The agent's side of DigitalOcean. The metadata names the instance, but proves nothing.

use async_trait::async_trait;
use nodeproof_protocol::CloudInstance;

use crate::instance;
use crate::metadata::{Error, Metadata};

pub const NAME: &str = "digitalocean";

pub struct Host;

#[async_trait]
impl crate::Host for Host {
    fn name(&self) -> &'static str {
        NAME
    }

    fn firmware(&self) -> &'static [(&'static str, &'static str)] {
        &[("sys_vendor", "DigitalOcean")]
    }

    async fn claim(&self, metadata: &Metadata) -> Result<CloudInstance, Error> {
        const ID: &str = "/metadata/v1/id";
        instance(&[NAME, metadata.get(ID, &[]).await?.trim()], ID)
    }
}
