//! Compute Engine's description of an instance.

use std::collections::BTreeMap;

use jiff::Timestamp;
use nodeproof_protocol::CloudInstance;
use serde::Deserialize;

use super::NAME;
use crate::lookup::{Server, fact, last_part};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Instance {
    pub id: String,
    name: String,
    zone: String,
    status: String,
    machine_type: String,
    creation_timestamp: Timestamp,
    last_start_timestamp: Option<Timestamp>,
    network_interfaces: Vec<Interface>,
    #[serde(default)]
    service_accounts: Vec<ServiceAccount>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    metadata: Metadata,
}

/// A network interface. Its alias ranges belong to pods, and are never read.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Interface {
    name: String,
    network: Option<String>,
    #[serde(rename = "networkIP")]
    network_ip: Option<String>,
    ipv6_address: Option<String>,
    #[serde(default)]
    access_configs: Vec<AccessConfig>,
    #[serde(default)]
    ipv6_access_configs: Vec<AccessConfig>,
}

#[derive(Deserialize)]
struct AccessConfig {
    #[serde(rename = "natIP")]
    nat_ip: Option<String>,
    #[serde(rename = "externalIpv6")]
    external_ipv6: Option<String>,
}

#[derive(Deserialize)]
struct ServiceAccount {
    email: String,
}

#[derive(Deserialize, Default)]
struct Metadata {
    #[serde(default)]
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    key: String,
    value: Option<String>,
}

impl Instance {
    /// A list call asks for only these fields. The other fields make up most of a reply's size.
    pub const LIST_FIELDS: &str = "kind,nextPageToken,items(id,name,zone,status,machineType,creationTimestamp,\
                              lastStartTimestamp,networkInterfaces,serviceAccounts,labels,metadata)";

    /// Returns the managed instance group that the instance's metadata names, as a path in its
    /// project. Anyone who can write the metadata can forge that entry, so only the group's name is
    /// taken from it.
    pub fn alleged_group(&self) -> Option<String> {
        let creator =
            self.metadata.items.iter().find(|item| item.key == "created-by")?.value.as_ref()?;
        let zone = last_part(&self.zone);
        match creator.split('/').collect::<Vec<_>>()[..] {
            ["projects", _, "zones", _, "instanceGroupManagers", name] => {
                Some(format!("zones/{zone}/instanceGroupManagers/{name}"))
            }
            ["projects", _, "regions", _, "instanceGroupManagers", name] => {
                Some(format!("regions/{}/instanceGroupManagers/{name}", zone.rsplit_once('-')?.0))
            }
            _ => None,
        }
    }

    pub fn describe(&self, project: &str) -> Option<Server> {
        let zone = last_part(&self.zone);
        let id = CloudInstance::of(&[NAME, project, zone, &self.id])?;
        let mut server = Server::new(
            id,
            &self.name,
            format!("gce://{project}/{zone}/{}", self.name),
            &self.status,
            "RUNNING",
        );
        server.started = self.last_start_timestamp.or(Some(self.creation_timestamp));
        // A managed instance group may keep the instance stopped in a standby pool, so its creation
        // time is not used as its launch.
        server.launched = self.alleged_group().is_none().then_some(self.creation_timestamp);
        let configs = self.network_interfaces.iter().flat_map(|nic| &nic.access_configs);
        server.add_public_addresses(configs.filter_map(|config| config.nat_ip.as_deref()));
        // Other interfaces may be handed to pods.
        if let Some(nic) = self.network_interfaces.iter().find(|nic| nic.name == "nic0") {
            let external =
                nic.ipv6_access_configs.first().and_then(|config| config.external_ipv6.as_ref());
            let own = nic.network_ip.iter().chain(nic.ipv6_address.as_ref().or(external));
            server.set_network_addresses(
                &nic.network_in(project).unwrap_or_default(),
                own.map(String::as_str),
            );
        }
        server.set(fact::ZONE, zone);
        server.set(fact::TYPE, last_part(&self.machine_type));
        server.set(
            "service_account",
            self.service_accounts.first().map_or("", |account| &account.email),
        );
        server.set_pairs("labels", &self.labels);
        // Long values, such as scripts and keys, are left out.
        let short = |item: &Item| {
            Some((item.key.clone(), item.value.clone().filter(|value| value.len() < 256)?))
        };
        server.set_pairs("metadata", &self.metadata.items.iter().filter_map(short).collect());
        Some(server)
    }
}

impl Interface {
    /// Returns `NAME`, or `PROJECT/NAME` for a Shared VPC, since the VM's own project may have a
    /// network with the same name.
    fn network_in(&self, project: &str) -> Option<String> {
        let (host, name) =
            self.network.as_ref()?.split_once("projects/")?.1.split_once("/global/networks/")?;
        Some(if host == project { name.into() } else { format!("{host}/{name}") })
    }
}

#[cfg(test)]
mod tests;
