//! The agent's side of Alibaba Cloud: it fetches the signed identity document, with the binding as
//! its audience.

use std::net::SocketAddr;

use async_trait::async_trait;
use nodeproof_protocol::{Binding, Bytes, CloudEvidence, CloudInstance};

use super::{IdentityDocument, METADATA, NAME, read_metadata};
use crate::evidence::{self, from_base64};
use crate::metadata::{Error, Metadata};

const DOCUMENT: &str = "/latest/dynamic/instance-identity/document";

pub struct Host;

#[async_trait]
impl evidence::Host for Host {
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
        binding: Binding,
    ) -> Result<CloudEvidence, Error> {
        let path = format!("/latest/dynamic/instance-identity/pkcs7?audience={}", binding.hex());
        Ok(CloudEvidence {
            signed: Some(from_base64(&read_metadata(metadata, &path).await?, &path)?),
            document: Some(Bytes(read_metadata(metadata, DOCUMENT).await?.into())),
        })
    }
}
