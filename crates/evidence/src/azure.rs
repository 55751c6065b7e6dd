//! The agent's side of Azure: it fetches the attested document, with 128 bits of the binding as its
//! nonce.

use std::time::Duration;

use async_trait::async_trait;
use nodeproof_protocol::{Binding, CloudEvidence, CloudInstance, Evidence};
use serde::Deserialize;

use crate::metadata::{Error, Metadata};
use crate::{Request, from_base64};

pub const NAME: &str = "azure";
pub const METADATA_HEADER: &[(&str, &str)] = &[("metadata", "true")];

/// The metadata service accepts a nonce of 32 characters, which holds half of the binding.
pub fn nonce(binding: Binding) -> String {
    hex::encode(&binding.as_bytes()[..16])
}

/// Builds the claim `azure/SUBSCRIPTION/GROUP/NAME/VM-ID`. In a uniform scale set, `SET/INDEX`
/// replaces `NAME`.
pub fn instance(resource: &str, vm_id: &str) -> Option<CloudInstance> {
    let resource = resource.to_ascii_lowercase();
    let [
        "",
        "subscriptions",
        subscription,
        "resourcegroups",
        group,
        "providers",
        "microsoft.compute",
        ref rest @ ..,
    ] = resource.split('/').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let name = match *rest {
        ["virtualmachinescalesets", set, "virtualmachines", index]
            if index.parse::<u64>().is_ok() =>
        {
            vec![set, index]
        }
        // The VMs of a flexible scale set are looked up as plain VMs, whichever path they are
        // given.
        ["virtualmachines", name] | ["virtualmachinescalesets", _, "virtualmachines", name] => {
            vec![name]
        }
        _ => return None,
    };
    CloudInstance::of(&[&[NAME, subscription, group], &name[..], &[vm_id]].concat())
}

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
impl crate::Host for Host {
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
        &Request { binding, .. }: &Request,
    ) -> Result<Evidence, Error> {
        let nonce = nonce(binding);
        let path = format!("/metadata/attested/document?{VERSION}&nonce={nonce}");
        for _ in 0..TRIES {
            let signed = from_base64(
                &metadata.json::<Attested>(&path, METADATA_HEADER).await?.signature,
                &path,
            )?;
            if signed.0.windows(nonce.len()).any(|window| window == nonce.as_bytes()) {
                return Ok(Evidence::Cloud(CloudEvidence { signed: Some(signed), document: None }));
            }
            tokio::time::sleep(BETWEEN_TRIES).await;
        }
        Err(Error::malformed("the attested document: it has another nonce"))
    }
}
