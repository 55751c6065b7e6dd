//! The agent's half of each cloud: it asks the machine's metadata service which instance this is,
//! and for evidence of that. `nodeproof-providers` has the verifier's half.

pub mod alibaba;
pub mod aws;
pub mod azure;
pub mod digitalocean;
pub mod gce;
pub mod hetzner;
pub mod linode;
pub mod metadata;
pub mod openstack;
pub mod scaleway;

use std::net::SocketAddr;

use async_trait::async_trait;
use jiff::Timestamp;
use nodeproof_protocol::{Binding, Bytes, CloudEvidence, CloudInstance, Evidence, StsTarget};

use crate::metadata::{Error, LINK_LOCAL, Metadata};

/// OpenStack is last, because other clouds are built on it and their firmware may say so.
pub const HOSTS: &[&dyn Host] = &[
    &aws::Host(aws::Signer::Instance),
    &alibaba::Host,
    &azure::Host,
    &digitalocean::Host,
    &gce::Host,
    &hetzner::Host,
    &linode::Host,
    &scaleway::Host,
    &openstack::Host,
];

#[async_trait]
pub trait Host: Sync {
    fn name(&self) -> &'static str;

    /// Returns fields of `/sys/class/dmi/id` with their values. Any one match identifies the cloud.
    /// A `*` at the end of a value matches any suffix.
    fn firmware(&self) -> &'static [(&'static str, &'static str)];

    /// Returns the addresses of the cloud's metadata service.
    fn endpoints(&self) -> &'static [SocketAddr] {
        &[LINK_LOCAL]
    }

    async fn claim(&self, metadata: &Metadata) -> Result<CloudInstance, Error>;

    async fn evidence(&self, _: &Metadata, _: &Request) -> Result<Evidence, Error> {
        Ok(Evidence::Cloud(CloudEvidence::default()))
    }

    /// Returns whether the machine was started only to be prepared, and must not join yet.
    async fn is_in_warm_pool(&self, _: &Metadata) -> Result<bool, Error> {
        Ok(false)
    }

    /// Returns whether the firmware is this cloud's. `read` returns the file at a path.
    fn is_detected(&self, read: &dyn Fn(&str) -> Option<String>) -> bool {
        self.firmware().iter().any(|(field, value)| firmware_matches(read, field, value))
    }
}

/// What the evidence must be made for.
pub struct Request {
    pub binding: Binding,
    /// The verifier's time, so that the evidence does not depend on this machine's clock.
    pub time: Timestamp,
    pub sts: Option<StsTarget>,
}

pub fn named(name: &str) -> Option<&'static dyn Host> {
    HOSTS.iter().copied().find(|host| host.name() == name)
}

/// Detects the cloud from the firmware, without probing the network. `read` returns the content of
/// a file.
pub fn detect(read: impl Fn(&str) -> Option<String>) -> Option<&'static dyn Host> {
    HOSTS.iter().copied().find(|host| host.is_detected(&read))
}

fn firmware_matches(read: &dyn Fn(&str) -> Option<String>, field: &str, value: &str) -> bool {
    read(&format!("/sys/class/dmi/id/{field}")).is_some_and(|text| {
        value.strip_suffix('*').map_or(text.trim() == value, |start| text.starts_with(start))
    })
}

/// Builds an instance from `parts`. An error names `path`, the metadata path that the parts came
/// from.
pub(crate) fn instance(parts: &[&str], path: &str) -> Result<CloudInstance, Error> {
    CloudInstance::of(parts).ok_or_else(|| Error::malformed(path))
}

pub(crate) fn from_base64(text: &str, path: &str) -> Result<Bytes, Error> {
    Bytes::try_from(text.split_whitespace().collect::<String>()).map_err(|_| Error::malformed(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cloud_is_told_from_its_firmware_and_a_mere_hypervisor_is_none() {
        for (field, value, cloud) in [
            ("product_name", "Alibaba Cloud ECS", Some("alibaba")),
            ("chassis_asset_tag", "7783-7084-3265-9085-8269-3286-77", Some("azure")),
            ("sys_vendor", "DigitalOcean", Some("digitalocean")),
            ("product_name", "Google Compute Engine", Some("gce")),
            ("product_serial", "GoogleCloud-0123ABCD", Some("gce")),
            ("chassis_asset_tag", "Samsung Cloud Platform", Some("openstack")),
            ("sys_vendor", "Hetzner", Some("hetzner")),
            ("sys_vendor", "Akamai", Some("linode")),
            ("chassis_asset_tag", "OpenStack Nova", Some("openstack")),
            ("sys_vendor", "Scaleway", Some("scaleway")),
            ("sys_vendor", "Microsoft Corporation", None),
            ("product_name", "Hetzner", None),
        ] {
            let found = detect(|path| path.ends_with(field).then(|| format!("{value}\n")));
            assert_eq!(found.map(Host::name), cloud, "{value}");
        }
    }
}
