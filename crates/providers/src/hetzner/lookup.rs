//! The verifier's side of Hetzner, for one project. The list call cannot filter by ID.

use std::collections::BTreeMap;

use async_trait::async_trait;
use jiff::Timestamp;
use nodeproof_protocol::CloudInstance;
use serde::Deserialize;

use super::NAME;
use crate::CallError;
use crate::lookup::{
    Account, Api, Budget, FactKind, Items, Kind, Page, Problem, Server, Settings, StaticToken,
    fact, is_number, numeric_id_scope,
};

pub const KIND: Kind = Kind {
    name: NAME,
    keys: &["network", "token_file"],
    facts: &[("labels", FactKind::Pairs), ("image", FactKind::Narrow)],
    has_evidence: false,
    has_endorsement_keys: false,
    open,
};

/// Hetzner gives a project a bucket of 3,600 calls, which gains one a second.
const BUDGET: Budget = Budget { per_minute: 30, burst: 600 };

struct Project {
    api: Api<StaticToken>,
    endpoint: String,
    networks: Vec<String>,
}

fn open(settings: &Settings) -> Result<Box<dyn Account>, Problem> {
    Ok(Box::new(Project {
        api: Api::new(settings, StaticToken::new(settings, &["HCLOUD_TOKEN"])?, BUDGET)?,
        endpoint: settings.url_or("endpoint", "https://api.hetzner.cloud")?,
        networks: settings.several("network", (is_number, "the network's ID, a number"))?,
    }))
}

#[async_trait]
impl Account for Project {
    fn is_held_back(&self) -> bool {
        self.api.is_held_back()
    }

    fn networks(&self) -> &[String] {
        &self.networks
    }

    fn place(&self, instance: &CloudInstance) -> Option<String> {
        numeric_id_scope(instance)
    }

    /// Server names are unique within a project.
    fn enforces_unique_names(&self, _: &CloudInstance, _: &CloudInstance) -> bool {
        true
    }

    async fn get(&self, instance: &CloudInstance) -> Result<Option<Server>, CallError> {
        let reply =
            self.api.get(&format!("{}/v1/servers/{}", self.endpoint, instance.id()), &[]).await?;
        Ok(reply.json_if_found::<One>()?.and_then(|one| self.describe(one.server)))
    }

    async fn list(&self, _: &[CloudInstance], cursor: Option<&str>) -> Result<Page, CallError> {
        // The newest servers come first, so that a coalesced list call for booting servers ends
        // early.
        let query = [("sort", "created:desc"), ("per_page", "50"), ("page", cursor.unwrap_or("1"))];
        let List { servers, meta } =
            self.api.get(&format!("{}/v1/servers", self.endpoint), &query).await?.json()?;
        Ok(Page {
            servers: servers.0.into_iter().filter_map(|server| self.describe(server)).collect(),
            next: meta.pagination.next_page.map(|page| page.to_string()),
        })
    }

    async fn check(&self) -> Result<(), CallError> {
        for network in &self.networks {
            self.api
                .get(&format!("{}/v1/networks/{network}", self.endpoint), &[])
                .await?
                .shows(&format!("network {network}"))?;
        }
        Ok(())
    }
}

impl Project {
    fn describe(&self, found: Described) -> Option<Server> {
        let id = CloudInstance::of(&[NAME, &found.id.to_string()])?;
        let mut server = Server::new(
            id,
            &found.name,
            format!("hcloud://{}", found.id),
            &found.status,
            "running",
        );
        server.started = Some(found.created);
        server.add_name(&found.name);
        let in_network =
            |name: &String| found.private_net.iter().find(|net| net.network.to_string() == *name);
        if let Some(net) = self.networks.iter().find_map(in_network) {
            server.set_network_addresses(&net.network.to_string(), net.ip.as_deref());
        }
        let PublicNet { ipv4, ipv6 } = found.public_net;
        // The server has a /64, and the controller manager reports its first address.
        let ipv6 = ipv6.and_then(|net| Some(format!("{}::1", net.ip.strip_suffix("::/64")?)));
        server.add_public_addresses(ipv4.map(|net| net.ip).iter().chain(&ipv6).map(String::as_str));
        server.set(fact::ZONE, found.location.map(|location| location.name).unwrap_or_default());
        server.set(fact::TYPE, found.server_type.name);
        server.set("image", found.image.map(|image| image.id.to_string()).unwrap_or_default());
        server.set_pairs("labels", &found.labels);
        Some(server)
    }
}

#[derive(Deserialize)]
struct One {
    server: Described,
}

#[derive(Deserialize)]
struct List {
    servers: Items<Described>,
    meta: Meta,
}

#[derive(Deserialize)]
struct Meta {
    pagination: Pagination,
}

#[derive(Deserialize)]
struct Pagination {
    next_page: Option<u32>,
}

#[derive(Deserialize)]
struct Described {
    id: u64,
    name: String,
    status: String,
    created: Timestamp,
    location: Option<Named>,
    server_type: Named,
    image: Option<Image>,
    labels: BTreeMap<String, String>,
    public_net: PublicNet,
    private_net: Vec<PrivateNet>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

#[derive(Deserialize)]
struct Image {
    id: u64,
}

#[derive(Deserialize)]
struct PublicNet {
    ipv4: Option<Public>,
    ipv6: Option<Public>,
}

#[derive(Deserialize)]
struct Public {
    ip: String,
}

/// A server's attachment to a private network. Its `alias_ips` may belong to pods, and are never
/// read.
#[derive(Deserialize)]
struct PrivateNet {
    network: u64,
    ip: Option<String>,
}
