//! The verifier's side of Scaleway, for one project in one region. Private addresses come from a
//! second API, IPAM.

use async_trait::async_trait;
use jiff::Timestamp;
use nodeproof_protocol::CloudInstance;
use serde::Deserialize;

use super::{NAME, profile};
use crate::CallError;
use crate::lookup::{
    Account, Api, Budget, FactKind, Items, Kind, Page, Problem, Server, Settings, StaticToken,
    all_pages, fact, is_name, is_uuid, next_page,
};

pub const KIND: Kind = Kind {
    name: NAME,
    keys: &["project", "zone", "private_network", "token_file"],
    facts: &[("tags", FactKind::Words), ("image", FactKind::Narrow)],
    has_evidence: false,
    has_endorsement_keys: false,
    open,
};

/// Scaleway documents no rate limit.
const BUDGET: Budget = Budget { per_minute: 240, burst: 60 };
const PAGE_SIZE: usize = 100;

struct Project {
    api: Api<StaticToken>,
    endpoint: String,
    id: String,
    region: String,
    zones: Vec<String>,
    networks: Vec<String>,
}

fn open(settings: &Settings) -> Result<Box<dyn Account>, Problem> {
    let is_zone = |text: &str| is_name(text) && text.split('-').count() == 3;
    let zones = settings.several("zone", (is_zone, "its zones, like fr-par-1"))?;
    let region_of = |zone: &String| zone.rsplit_once('-').unwrap_or_default().0.to_owned();
    if zones.iter().any(|zone| region_of(zone) != region_of(&zones[0])) {
        return Err(Problem {
            key: "zone",
            text: "these zones are in several regions. Give each region an entry".into(),
        });
    }
    let mut token = StaticToken::new(settings, &["SCW_SECRET_KEY"])?;
    (token.header, token.fallback) = (Some("x-auth-token"), profile::secret_key);
    Ok(Box::new(Project {
        api: Api::new(settings, token, BUDGET)?,
        endpoint: settings.url_or("endpoint", "https://api.scaleway.com")?,
        id: settings.one("project", (is_uuid, "the project's UUID"))?,
        networks: settings.several("private_network", (is_uuid, "the Private Network's UUID"))?,
        region: region_of(&zones[0]),
        zones,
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
        let [_, _, zone, id] = instance.parts()[..] else { return None };
        self.zones.iter().find(|own| *own == zone && is_uuid(id)).cloned()
    }

    fn default_list_scope(&self) -> Option<&str> {
        Some(&self.zones[0])
    }

    async fn get(&self, instance: &CloudInstance) -> Result<Option<Server>, CallError> {
        let url = format!("{}/{}", self.servers_in(instance.parts()[2]), instance.id());
        let found = self.api.get(&url, &[]).await?.json_if_found::<One>()?;
        Ok(self.describe(found.map(|one| one.server).into_iter().collect()).await?.pop())
    }

    async fn list(
        &self,
        wanted: &[CloudInstance],
        cursor: Option<&str>,
    ) -> Result<Page, CallError> {
        let (size, page) = (PAGE_SIZE.to_string(), cursor.unwrap_or("1"));
        let query = [("project", self.id.as_str()), ("per_page", &size), ("page", page)];
        let reply = self.api.get(&self.servers_in(wanted[0].parts()[2]), &query).await?;
        let Items(mut servers) = reply.json::<List>()?.servers;
        let total = reply.header("x-total-count").and_then(|total| total.parse().ok());
        let next = next_cursor(cursor, servers.len(), total);
        servers.retain(|server| wanted.iter().any(|instance| instance.id() == server.id));
        Ok(Page { servers: self.describe(servers).await?, next })
    }

    async fn check(&self) -> Result<(), CallError> {
        let Self { endpoint, region, .. } = self;
        for network in &self.networks {
            let url = format!("{endpoint}/vpc/v2/regions/{region}/private-networks/{network}");
            self.api
                .get(&url, &[])
                .await?
                .shows(&format!("Private Network {network} in {region}"))?;
        }
        for zone in &self.zones {
            self.api
                .get(&self.servers_in(zone), &[("project", &self.id), ("per_page", "1")])
                .await?
                .json::<List>()?;
        }
        self.addresses(&[], None).await.map(drop)
    }
}

impl Project {
    fn servers_in(&self, zone: &str) -> String {
        format!("{}/instance/v1/zones/{zone}/servers", self.endpoint)
    }

    fn nic<'a>(&self, server: &'a Described) -> Option<&'a Nic> {
        self.networks.iter().find_map(|network| {
            server.private_nics.iter().find(|nic| nic.private_network_id == *network)
        })
    }

    async fn addresses(
        &self,
        nics: &[&Nic],
        cursor: Option<String>,
    ) -> Result<(Vec<Ip>, Option<String>), CallError> {
        let (size, cursor) = (PAGE_SIZE.to_string(), cursor.as_deref());
        let mut query = vec![
            ("project_id", self.id.as_str()),
            ("resource_type", "instance_private_nic"),
            ("page_size", &size),
            ("page", cursor.unwrap_or("1")),
        ];
        query.extend(nics.iter().map(|nic| ("resource_ids", nic.id.as_str())));
        let url = format!("{}/ipam/v1/regions/{}/ips", self.endpoint, self.region);
        let Ips { ips, total_count } = self.api.get(&url, &query).await?.json()?;
        let next = next_cursor(cursor, ips.len(), Some(total_count));
        Ok((ips, next))
    }

    async fn describe(&self, found: Vec<Described>) -> Result<Vec<Server>, CallError> {
        let nics: Vec<_> = found.iter().filter_map(|server| self.nic(server)).collect();
        let ips = if nics.is_empty() {
            Vec::new()
        } else {
            all_pages(|cursor| self.addresses(&nics, cursor)).await?
        };
        Ok(found.iter().filter_map(|found| self.server(found, &ips)).collect())
    }

    fn server(&self, found: &Described, ips: &[Ip]) -> Option<Server> {
        let Described { id, project, zone, .. } = found;
        let (claim, provider_id) = (
            CloudInstance::of(&[NAME, project, zone, id])?,
            format!("scaleway://instance/{zone}/{id}"),
        );
        let mut server = Server::new(claim, &found.name, provider_id, &found.state, "running");
        server.started = found.creation_date;
        found.hostname.iter().for_each(|name| server.add_name(name));
        for side in ["pub", "priv"] {
            server.add_name(&format!("{id}.{side}.instances.scw.cloud"));
        }
        if let Some(nic) = self.nic(found) {
            let own =
                ips.iter().filter(|ip| ip.resource.as_ref().is_some_and(|of| of.id == nic.id));
            server
                .set_network_addresses(&nic.private_network_id, own.map(|ip| ip.address.as_str()));
        }
        server
            .add_public_addresses(found.public_ips.iter().flatten().map(|ip| ip.address.as_str()));
        server.set(fact::ZONE, zone);
        server.set(fact::TYPE, &found.commercial_type);
        server.set("image", found.image.as_ref().map_or("", |image| &image.id));
        server.set_words("tags", &found.tags);
        Some(server)
    }
}

/// Returns the next page's cursor. The cloud may send smaller pages than were asked for, so a list
/// ends only at an empty page or when the total is reached.
fn next_cursor(cursor: Option<&str>, count: usize, total: Option<usize>) -> Option<String> {
    let page = cursor.and_then(|page| page.parse().ok()).unwrap_or(1_usize);
    (count > 0 && total.is_none_or(|total| page * count < total)).then(|| next_page(cursor))
}

#[derive(Deserialize)]
struct One {
    server: Described,
}

#[derive(Deserialize)]
struct List {
    servers: Items<Described>,
}

#[derive(Deserialize)]
struct Described {
    id: String,
    name: String,
    hostname: Option<String>,
    project: String,
    zone: String,
    state: String,
    creation_date: Option<Timestamp>,
    commercial_type: String,
    image: Option<Identified>,
    tags: Vec<String>,
    public_ips: Option<Vec<Ip>>,
    private_nics: Vec<Nic>,
}

#[derive(Deserialize)]
struct Identified {
    id: String,
}

#[derive(Deserialize)]
struct Nic {
    id: String,
    private_network_id: String,
}

#[derive(Deserialize)]
struct Ips {
    ips: Vec<Ip>,
    total_count: usize,
}

#[derive(Deserialize)]
struct Ip {
    address: String,
    resource: Option<Identified>,
}

#[cfg(test)]
mod tests;
