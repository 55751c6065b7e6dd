//! The agent's side of Azure: it fetches the attested document, with 128 bits of the binding as its
//! nonce.

use std::time::Duration;

use async_trait::async_trait;
use nodeproof_protocol::{Binding, CloudEvidence, CloudInstance};
use serde::Deserialize;

use super::{METADATA_HEADER, NAME, instance, nonce};
use crate::evidence::{self, from_base64};
use crate::metadata::{Error, Metadata};

const VERSION: &str = "api-version=2021-02-01";
const TRIES: usize = 3;
/// The metadata service allows five requests a second.
const BETWEEN_TRIES: Duration = Duration::from_millis(300);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Compute {
    resource_id: String,
    vm_id: String,
}

#[derive(Deserialize)]
struct Attested {
    signature: String,
}

pub struct Host;

#[async_trait]
impl evidence::Host for Host {
    fn name(&self) -> &'static str {
        NAME
    }

    fn firmware(&self) -> &'static [(&'static str, &'static str)] {
        &[
            // Azure's vendor and product names are those of any Hyper-V machine, so only the asset
            // tag identifies it.
            ("chassis_asset_tag", "7783-7084-3265-9085-8269-3286-77"),
        ]
    }

    async fn claim(&self, metadata: &Metadata) -> Result<CloudInstance, Error> {
        let path = format!("/metadata/instance/compute?{VERSION}");
        let Compute { resource_id, vm_id } = metadata.json(&path, METADATA_HEADER).await?;
        let path =
            "the VM's resource ID; its names may have only ASCII letters, digits, '-', '_' and '.'";
        instance(&resource_id, &vm_id).ok_or_else(|| Error::malformed(path))
    }

    /// Retries until the document has this session's nonce. The service has been seen to answer
    /// from a cache, and the verifier's refusal of a stale document would be final.
    async fn evidence(
        &self,
        metadata: &Metadata,
        binding: Binding,
    ) -> Result<CloudEvidence, Error> {
        let nonce = nonce(binding);
        let path = format!("/metadata/attested/document?{VERSION}&nonce={nonce}");
        for _ in 0..TRIES {
            let signed = from_base64(
                &metadata.json::<Attested>(&path, METADATA_HEADER).await?.signature,
                &path,
            )?;
            if signed.0.windows(nonce.len()).any(|window| window == nonce.as_bytes()) {
                return Ok(CloudEvidence { signed: Some(signed), document: None });
            }
            tokio::time::sleep(BETWEEN_TRIES).await;
        }
        Err(Error::malformed("the attested document: it has another nonce"))
    }
}
