//! Resource Manager's descriptions of a VM and of its network interface. IDs may come in upper,
//! lower or mixed case.

use std::collections::BTreeMap;

use jiff::Timestamp;
use nodeproof_protocol::CloudInstance;
use serde::Deserialize;
use serde_json::Value;

use crate::lookup::{Server, fact, last_part};

#[derive(Deserialize)]
pub struct Resource<P> {
    pub id: String,
    #[serde(default)]
    location: String,
    zones: Option<Vec<String>>,
    tags: Option<BTreeMap<String, String>>,
    #[serde(default)]
    sku: Value,
    pub properties: P,
}

pub type Vm = Resource<VmProperties>;
pub type Nic = Resource<NicProperties>;
pub type PublicIp = Resource<Value>;
/// An entry of the list that has only the VMs' states.
pub type Status = Resource<StatusProperties>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VmProperties {
    vm_id: String,
    time_created: Option<Timestamp>,
    network_profile: NetworkProfile,
    virtual_machine_scale_set: Option<Reference>,
    pub instance_view: Option<InstanceView>,
    #[serde(default)]
    os_profile: Value,
    #[serde(default)]
    hardware_profile: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusProperties {
    pub instance_view: Option<InstanceView>,
}

#[derive(Deserialize)]
pub struct InstanceView {
    #[serde(default)]
    statuses: Vec<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NetworkProfile {
    network_interfaces: Vec<Reference>,
}

#[derive(Deserialize)]
struct Reference {
    id: String,
    #[serde(default)]
    properties: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NicProperties {
    primary: Option<bool>,
    ip_configurations: Vec<IpConfiguration>,
}

#[derive(Deserialize)]
struct IpConfiguration {
    properties: Ip,
}

#[derive(Deserialize)]
struct Ip {
    primary: Option<bool>,
    #[serde(rename = "privateIPAddress")]
    address: Option<String>,
    subnet: Option<Reference>,
    #[serde(rename = "publicIPAddress")]
    public: Option<Reference>,
}

impl Vm {
    pub fn instance(&self) -> Option<CloudInstance> {
        super::instance(&self.id, &self.properties.vm_id)
    }

    /// Returns the IDs of the interfaces that may be the VM's primary interface. A VM in a uniform
    /// scale set does not say which one is.
    pub fn candidate_nics(&self) -> Vec<&str> {
        let all = &self.properties.network_profile.network_interfaces;
        let marked = all.iter().find(|nic| nic.properties["primary"] == true);
        marked
            .map_or(&all[..], std::slice::from_ref)
            .iter()
            .map(|nic| nic.id.as_str())
            .filter(|id| id.starts_with("/subscriptions/"))
            .collect()
    }

    /// Returns the IDs of the primary interface's public addresses.
    pub fn public_ips<'a>(&self, nics: &'a [Nic]) -> impl Iterator<Item = &'a str> {
        let all =
            self.primary_nic(nics).into_iter().flat_map(|nic| &nic.properties.ip_configurations);
        all.filter_map(|one| Some(one.properties.public.as_ref()?.id.as_str()))
            .filter(|id| id.starts_with("/subscriptions/"))
    }

    pub fn describe(&self, nics: &[Nic], public: &[PublicIp]) -> Option<Server> {
        let (instance, properties) = (self.instance()?, &self.properties);
        let (group, name, uniform_set) = match instance.parts()[..] {
            [_, _, group, set, index, _] => {
                (group.to_owned(), index.to_owned(), Some(set.to_owned()))
            }
            [_, _, group, name, _] => (group.to_owned(), name.to_owned(), None),
            _ => return None,
        };
        let set = uniform_set.or(properties
            .virtual_machine_scale_set
            .as_ref()
            .map(|set| last_part(&set.id).to_lowercase()));
        let name = if set.is_some() {
            properties.os_profile["computerName"].as_str().unwrap_or_default()
        } else {
            &name
        };
        // The controller manager lower-cases the subscription and the group, and nothing else.
        let compute = self.id.splitn(6, '/').last()?;
        let provider_id = format!(
            "azure:///subscriptions/{}/resourceGroups/{group}/{compute}",
            instance.parts()[1]
        );
        let codes = properties
            .instance_view
            .iter()
            .flat_map(|view| &view.statuses)
            .filter_map(|status| status["code"].as_str());
        // The provisioning state is not used, because it may be waiting for the script that runs
        // the agent.
        let power = codes
            .into_iter()
            .find_map(|code| code.strip_prefix("PowerState/"))
            .unwrap_or("of unknown power");

        let mut server = Server::new(instance.clone(), name, provider_id, power, "running");
        server.started = properties.time_created;
        if let Some((network, addresses)) =
            self.primary_nic(nics).and_then(|nic| nic.properties.own_addresses())
        {
            server.set_network_addresses(&network, addresses);
        }
        let own = self
            .public_ips(nics)
            .filter_map(|id| public.iter().find(|ip| id.eq_ignore_ascii_case(&ip.id)));
        server.add_public_addresses(own.filter_map(|ip| ip.properties["ipAddress"].as_str()));
        let zone = self.zones.iter().flatten().next();
        server.set(
            fact::ZONE,
            zone.map_or(self.location.clone(), |zone| format!("{}-{zone}", self.location)),
        );
        server.set(
            fact::TYPE,
            properties.hardware_profile["vmSize"]
                .as_str()
                .or(self.sku["name"].as_str())
                .unwrap_or_default(),
        );
        server.set("resource_group", group);
        server.set("scale_set", set.unwrap_or_default());
        server.set_pairs("tags", &self.tags.clone().unwrap_or_default());
        Some(server)
    }

    fn primary_nic<'a>(&self, nics: &'a [Nic]) -> Option<&'a Nic> {
        let candidates = self.candidate_nics();
        let mut found =
            nics.iter().filter(|nic| candidates.iter().any(|id| id.eq_ignore_ascii_case(&nic.id)));
        found.find(|nic| candidates.len() == 1 || nic.properties.primary == Some(true))
    }
}

impl NicProperties {
    /// Returns the network, as `GROUP/NAME`, and the interface's own addresses. Under Azure CNI,
    /// the IPv4 addresses other than the primary one belong to pods. An IPv6 address is never
    /// marked as primary.
    fn own_addresses(&self) -> Option<(String, Vec<&str>)> {
        let ips = self.ip_configurations.iter().map(|configuration| &configuration.properties);
        let (v6, v4): (Vec<_>, Vec<_>) =
            ips.partition(|ip| ip.address.as_ref().is_some_and(|text| text.contains(':')));
        let primary = v4.iter().find(|ip| v4.len() == 1 || ip.primary == Some(true))?;
        let subnet = primary.subnet.as_ref()?.id.to_lowercase();
        let [_, _, _, _, group, _, _, "virtualnetworks", name, ..] =
            subnet.split('/').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let addresses = v6.iter().chain([primary]).filter_map(|ip| ip.address.as_deref());
        // An address with a prefix length is a block for pods.
        Some((format!("{group}/{name}"), addresses.filter(|text| !text.contains('/')).collect()))
    }
}
