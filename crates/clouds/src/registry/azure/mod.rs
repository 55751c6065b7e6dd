//! Microsoft Azure. `docs/clouds/azure.md` describes the claim's format and what a join proves.

#[cfg(feature = "lookup")]
mod credentials;
#[cfg(feature = "lookup")]
mod document;
#[cfg(feature = "evidence")]
pub mod evidence;
#[cfg(feature = "lookup")]
pub mod lookup;
#[cfg(feature = "lookup")]
mod repository;
#[cfg(feature = "lookup")]
mod vm;

use nodeproof_protocol::{Binding, CloudInstance};

const NAME: &str = "azure";
const METADATA_HEADER: &[(&str, &str)] = &[("metadata", "true")];

/// The metadata service accepts a nonce of 32 characters, which holds half of the binding.
fn nonce(binding: Binding) -> String {
    hex::encode(&binding.as_bytes()[..16])
}

/// Builds the claim `azure/SUBSCRIPTION/GROUP/NAME/VM-ID`. In a uniform scale set, `SET/INDEX`
/// replaces `NAME`.
fn instance(resource: &str, vm_id: &str) -> Option<CloudInstance> {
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
