//! The agent's side of Scaleway. The metadata names the instance, but proves nothing.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use async_trait::async_trait;
use nodeproof_protocol::CloudInstance;
use serde::Deserialize;

use crate::instance;
use crate::metadata::{Error, Metadata};

pub const NAME: &str = "scaleway";

const ENDPOINTS: [SocketAddr; 2] = [
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(169, 254, 42, 42)), 80),
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42)), 80),
];

#[derive(Deserialize)]
struct Conf {
    id: String,
    project: String,
    zone: Option<String>,
    location: Option<Location>,
}

#[derive(Deserialize)]
struct Location {
    zone_id: String,
}

pub struct Host;

#[async_trait]
impl crate::Host for Host {
    fn name(&self) -> &'static str {
        NAME
    }

    fn firmware(&self) -> &'static [(&'static str, &'static str)] {
        &[("sys_vendor", "Scaleway")]
    }

    fn endpoints(&self) -> &'static [SocketAddr] {
        &ENDPOINTS
    }

    async fn claim(&self, metadata: &Metadata) -> Result<CloudInstance, Error> {
        const CONF: &str = "/conf?format=json";
        let Conf { id, project, zone, location } = metadata.json(CONF, &[]).await?;
        let zone = zone.or(location.map(|location| location.zone_id)).unwrap_or_default();
        let zone = match zone.as_str() {
            "par1" => "fr-par-1",
            "ams1" => "nl-ams-1",
            modern => modern,
        };
        instance(&[NAME, &project, zone, &id], CONF)
    }
}
