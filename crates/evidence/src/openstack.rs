//! The agent's side of OpenStack. The metadata names the instance, but proves nothing.

use std::net::SocketAddr;

use async_trait::async_trait;
use nodeproof_protocol::CloudInstance;
use serde::Deserialize;

use crate::instance;
use crate::metadata::{Error, LINK_LOCAL, LINK_LOCAL_IPV6, Metadata};

pub const NAME: &str = "openstack";

#[derive(Deserialize)]
struct Item {
    uuid: String,
    project_id: String,
}

pub struct Host;

#[async_trait]
impl crate::Host for Host {
    fn name(&self) -> &'static str {
        NAME
    }

    fn firmware(&self) -> &'static [(&'static str, &'static str)] {
        &[
            ("product_name", "OpenStack Nova"),
            ("product_name", "OpenStack Compute"),
            ("chassis_asset_tag", "OpenStack Nova"),
            ("chassis_asset_tag", "OpenStack Compute"),
            ("chassis_asset_tag", "OpenTelekomCloud"),
            ("chassis_asset_tag", "SAP CCloud VM"),
            ("chassis_asset_tag", "HUAWEICLOUD"),
            ("chassis_asset_tag", "Samsung Cloud Platform"),
        ]
    }

    fn endpoints(&self) -> &'static [SocketAddr] {
        &[LINK_LOCAL, LINK_LOCAL_IPV6]
    }

    async fn claim(&self, metadata: &Metadata) -> Result<CloudInstance, Error> {
        const ITEM: &str = "/openstack/latest/meta_data.json";
        let Item { uuid, project_id } = metadata.json(ITEM, &[]).await?;
        instance(&[NAME, &project_id, &uuid], ITEM)
    }
}
