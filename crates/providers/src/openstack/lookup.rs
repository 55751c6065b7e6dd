//! The verifier's side of OpenStack, for one project in one region.
//!
//! Nova groups a server's addresses by network name, and any project member can reuse a name.
//! Neutron has the network's ID, but lets a port's owner say which server the port belongs to. So
//! an address counts only if both services report it.

use std::collections::BTreeMap;

use async_trait::async_trait;
use nodeproof_protocol::CloudInstance;
use reqwest::Certificate;
use serde::Deserialize;
use serde_json::Value;

use super::NAME;
use super::keystone::Keystone;
use super::profile::Source;
use crate::CallError;
use crate::lookup::{
    Account, Api, Budget, FactKind, Items, Kind, Page, Problem, Server, Settings, all_pages, fact,
    is_name, is_uuid, parse_utc_time,
};

pub const KIND: Kind = Kind {
    name: NAME,
    keys: &["project", "network", "region", "clouds_file", "cloud", "regional_provider_id"],
    facts: &[
        ("metadata", FactKind::Pairs),
        ("image", FactKind::Narrow),
        ("user", FactKind::Narrow),
    ],
    has_evidence: false,
    has_endorsement_keys: false,
    open,
};

/// Each site sets its own rate limits.
const BUDGET: Budget = Budget { per_minute: 240, burst: 60 };
/// Nova is slow with larger pages, and this many IDs fit into one URL for Neutron.
const PAGE_SIZE: &str = "100";

struct Project {
    api: Api<Keystone>,
    id: String,
    networks: Vec<String>,
    has_regional_ids: bool,
}

/// Reads root certificates. A file that does not exist yet is no error here, and shows up at
/// sign-in as an untrusted certificate.
fn roots_in(path: &str) -> Result<Vec<Certificate>, Problem> {
    let Ok(file) = std::fs::read(path) else { return Ok(Vec::new()) };
    let problem =
        |cause: String| Problem { key: "project", text: format!("its cacert {path}: {cause}") };
    let all =
        nodeproof_protocol::pem::certificates(&file).map_err(|cause| problem(cause.to_string()))?;
    all.iter()
        .map(|der| Certificate::from_der(der).map_err(|cause| problem(cause.to_string())))
        .collect()
}

fn open(settings: &Settings) -> Result<Box<dyn Account>, Problem> {
    let (id, source) =
        (settings.one("project", (is_name, "the project's ID"))?, Source::new(settings)?);
    // Whatever is wrong with the profile is reported at sign-in, and stops no other provider.
    let cacert = source.read().ok().and_then(|profile| Some(profile.get("cacert")?.to_owned()));
    let roots = cacert.map(|path| roots_in(&path)).transpose()?;
    let region = settings.optional("region")?.map(String::from);
    let keystone =
        Keystone { source, project: id.clone(), auth_url: settings.url("endpoint")?, region };
    let mut api = Api::new(settings, keystone, BUDGET)?;
    api.http.trust(roots.unwrap_or_default());
    Ok(Box::new(Project {
        api,
        id,
        networks: settings.several("network", (is_uuid, "the network's UUID; names can repeat"))?,
        has_regional_ids: settings.flag("regional_provider_id")?,
    }))
}

#[async_trait]
impl Account for Project {
    fn id(&self) -> Option<&str> {
        Some(&self.id)
    }

    fn is_held_back(&self) -> bool {
        self.api.is_held_back()
    }

    fn networks(&self) -> &[String] {
        &self.networks
    }

    fn place(&self, instance: &CloudInstance) -> Option<String> {
        matches!(instance.parts()[..], [_, _, id] if is_uuid(id)).then(String::new)
    }

    async fn get(&self, instance: &CloudInstance) -> Result<Option<Server>, CallError> {
        let url = format!("{}/servers/{}", self.api.grant().await?.nova, instance.id());
        let found = self.api.get(&url, &[]).await?.json_if_found::<One>()?;
        Ok(self.describe(found.map(|one| one.server).into_iter().collect()).await?.pop())
    }

    async fn list(
        &self,
        wanted: &[CloudInstance],
        cursor: Option<&str>,
    ) -> Result<Page, CallError> {
        let url = format!("{}/servers/detail", self.api.grant().await?.nova);
        let query: Vec<_> =
            [("limit", PAGE_SIZE)].into_iter().chain(cursor.map(|id| ("marker", id))).collect();
        let List { servers: Items(mut servers), servers_links } =
            self.api.get(&url, &query).await?.json()?;
        servers.retain(|server| wanted.iter().any(|instance| instance.id() == server.id));
        Ok(Page { servers: self.describe(servers).await?, next: marker(&servers_links) })
    }

    async fn check(&self) -> Result<(), CallError> {
        for network in &self.networks {
            let url = format!("{}/networks/{network}", self.api.grant().await?.neutron);
            self.api.get(&url, &[]).await?.shows(&format!("network {network}"))?;
        }
        self.list(&[], None).await.map(drop)
    }
}

impl Project {
    async fn ports(
        &self,
        servers: &[Described],
        cursor: Option<String>,
    ) -> Result<(Vec<Port>, Option<String>), CallError> {
        let query = servers.iter().map(|server| ("device_id", server.id.as_str()));
        let query: Vec<_> = query.chain(cursor.as_deref().map(|id| ("marker", id))).collect();
        let url = format!("{}/ports", self.api.grant().await?.neutron);
        let Ports { ports, ports_links } = self.api.get(&url, &query).await?.json()?;
        Ok((ports, marker(&ports_links)))
    }

    async fn describe(&self, found: Vec<Described>) -> Result<Vec<Server>, CallError> {
        if found.is_empty() {
            return Ok(Vec::new());
        }
        let ports = all_pages(|cursor| self.ports(&found, cursor)).await?;
        let region =
            if self.has_regional_ids { self.api.grant().await?.region } else { String::new() };
        Ok(found.iter().filter_map(|found| found.server(&self.networks, &ports, &region)).collect())
    }
}

impl Described {
    fn server(&self, networks: &[String], ports: &[Port], region: &str) -> Option<Server> {
        let id = CloudInstance::of(&[NAME, &self.tenant_id, &self.id])?;
        let mut server = Server::new(
            id,
            &self.name,
            format!("openstack://{region}/{}", self.id),
            &self.status,
            "ACTIVE",
        );
        // SOFT_DELETED does not count as deleted, because it can be undone.
        server.is_deleted = self.status == "DELETED";
        server.started = parse_utc_time(self.launched_at.as_ref().unwrap_or(&self.created));
        server.launched = parse_utc_time(&self.created);
        let own = |network: &String| {
            Some((network.clone(), self.addresses_in(network, ports)))
                .filter(|(_, own)| !own.is_empty())
        };
        if let Some((network, own)) = networks.iter().find_map(own) {
            server.set_network_addresses(&network, own.iter().copied());
            let beside = self
                .addresses
                .values()
                .filter(|all| all.iter().any(|one| own.contains(&one.addr.as_str())));
            server.add_public_addresses(
                beside.flatten().filter(|one| one.kind == "floating").map(|one| one.addr.as_str()),
            );
        }
        server.set(fact::ZONE, self.zone.as_deref().unwrap_or_default());
        server.set(fact::TYPE, self.flavor["original_name"].as_str().unwrap_or_default());
        server.set("image", self.image["id"].as_str().unwrap_or_default());
        server.set("user", &self.user_id);
        server.set_pairs("metadata", &self.metadata);
        Some(server)
    }

    fn addresses_in<'a>(&self, network: &str, ports: &'a [Port]) -> Vec<&'a str> {
        let is_fixed = |text: &&str| {
            self.addresses.values().flatten().any(|one| one.addr == *text && one.kind == "fixed")
        };
        let own =
            ports.iter().filter(|port| port.device_id == self.id && port.network_id == network);
        own.flat_map(|port| &port.fixed_ips)
            .map(|ip| ip.ip_address.as_str())
            .filter(is_fixed)
            .collect()
    }
}

/// Returns the marker of the next page. The rest of the link is ignored, because behind a proxy its
/// host is often wrong.
fn marker(links: &[Link]) -> Option<String> {
    let (_, query) = links.iter().find(|link| link.rel == "next")?.href.split_once('?')?;
    url::form_urlencoded::parse(query.as_bytes())
        .find(|(key, _)| key == "marker")
        .map(|(_, id)| id.into())
}

#[derive(Deserialize)]
struct One {
    server: Described,
}

#[derive(Deserialize)]
struct List {
    servers: Items<Described>,
    #[serde(default)]
    servers_links: Vec<Link>,
}

#[derive(Deserialize)]
struct Link {
    rel: String,
    href: String,
}

#[derive(Deserialize)]
struct Described {
    id: String,
    name: String,
    status: String,
    tenant_id: String,
    user_id: String,
    created: String,
    #[serde(rename = "OS-SRV-USG:launched_at")]
    launched_at: Option<String>,
    #[serde(rename = "OS-EXT-AZ:availability_zone")]
    zone: Option<String>,
    flavor: Value,
    /// The image is an empty string if the server boots from a volume.
    image: Value,
    metadata: BTreeMap<String, String>,
    addresses: BTreeMap<String, Vec<Address>>,
}

#[derive(Deserialize)]
struct Address {
    addr: String,
    #[serde(rename = "OS-EXT-IPS:type")]
    kind: String,
}

#[derive(Deserialize)]
struct Ports {
    ports: Vec<Port>,
    #[serde(default)]
    ports_links: Vec<Link>,
}

/// A Neutron port. Its allowed address pairs and a trunk's subports may belong to pods, and are
/// never read.
#[derive(Deserialize)]
struct Port {
    device_id: String,
    network_id: String,
    fixed_ips: Vec<FixedIp>,
}

#[derive(Deserialize)]
struct FixedIp {
    ip_address: String,
}

#[cfg(test)]
mod tests;
