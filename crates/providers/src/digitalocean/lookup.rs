//! The verifier's side of DigitalOcean, for one team. The list call cannot filter by ID.

use async_trait::async_trait;
use jiff::Timestamp;
use nodeproof_protocol::CloudInstance;
use serde::Deserialize;
use serde_json::Value;

use super::NAME;
use crate::CallError;
use crate::lookup::{
    Account, Api, Budget, FactKind, Items, Kind, Page, Problem, Server, Settings, StaticToken,
    fact, is_uuid, next_page, numeric_id_scope,
};

pub const KIND: Kind = Kind {
    name: NAME,
    keys: &["vpc", "token_file"],
    facts: &[("tags", FactKind::Words), ("image", FactKind::Narrow)],
    has_evidence: false,
    has_endorsement_keys: false,
    open,
};

/// DigitalOcean allows a token 5,000 calls an hour, and 250 a minute.
const BUDGET: Budget = Budget { per_minute: 40, burst: 85 };
const VARIABLES: &[&str] = &["DIGITALOCEAN_ACCESS_TOKEN", "DO_ACCESS_TOKEN", "DIGITALOCEAN_TOKEN"];

struct Team {
    api: Api<StaticToken>,
    endpoint: String,
    vpcs: Vec<String>,
}

fn open(settings: &Settings) -> Result<Box<dyn Account>, Problem> {
    Ok(Box::new(Team {
        api: Api::new(settings, StaticToken::new(settings, VARIABLES)?, BUDGET)?,
        endpoint: settings.url_or("endpoint", "https://api.digitalocean.com")?,
        vpcs: settings.several("vpc", (is_uuid, "the VPC's UUID"))?,
    }))
}

#[async_trait]
impl Account for Team {
    fn is_held_back(&self) -> bool {
        self.api.is_held_back()
    }

    fn networks(&self) -> &[String] {
        &self.vpcs
    }

    fn place(&self, instance: &CloudInstance) -> Option<String> {
        numeric_id_scope(instance)
    }

    async fn get(&self, instance: &CloudInstance) -> Result<Option<Server>, CallError> {
        let reply =
            self.api.get(&format!("{}/v2/droplets/{}", self.endpoint, instance.id()), &[]).await?;
        Ok(reply.json_if_found::<One>()?.and_then(|one| one.droplet.describe()))
    }

    /// Droplets with GPUs have a list of their own, which is read after the ordinary list.
    async fn list(&self, _: &[CloudInstance], cursor: Option<&str>) -> Result<Page, CallError> {
        let (kind, page) =
            cursor.and_then(|cursor| cursor.split_once(' ')).unwrap_or(("droplets", "1"));
        let query = [("type", kind), ("per_page", "100"), ("page", page)];
        let List { droplets, links } =
            self.api.get(&format!("{}/v2/droplets", self.endpoint), &query).await?.json()?;
        let next = match links["pages"]["next"].is_string() {
            true => Some(format!("{kind} {}", next_page(Some(page)))),
            false => (kind != "gpus").then(|| "gpus 1".into()),
        };
        Ok(Page { servers: droplets.0.into_iter().filter_map(Droplet::describe).collect(), next })
    }

    async fn check(&self) -> Result<(), CallError> {
        for vpc in &self.vpcs {
            self.api
                .get(&format!("{}/v2/vpcs/{vpc}", self.endpoint), &[])
                .await?
                .shows(&format!("VPC {vpc}"))?;
        }
        self.list(&[], None).await.map(drop)
    }
}

impl Droplet {
    fn describe(self) -> Option<Server> {
        let id = CloudInstance::of(&[NAME, &self.id.to_string()])?;
        let mut server = Server::new(
            id,
            &self.name,
            format!("digitalocean://{}", self.id),
            &self.status,
            "active",
        );
        server.started = Some(self.created_at);
        server.add_name(&self.name);
        let of_type = |kind| {
            let all = self.networks.v4.iter().chain(&self.networks.v6);
            all.filter(move |address| address.r#type == kind)
                .map(|address| address.ip_address.as_str())
        };
        server.set_network_addresses(&self.vpc_uuid.unwrap_or_default(), of_type("private"));
        server.add_public_addresses(of_type("public"));
        server.set(fact::ZONE, self.region["slug"].as_str().unwrap_or_default());
        server.set(fact::TYPE, self.size_slug);
        server.set("image", self.image["id"].as_u64().map(|id| id.to_string()).unwrap_or_default());
        server.set_words("tags", &self.tags.unwrap_or_default());
        Some(server)
    }
}

#[derive(Deserialize)]
struct One {
    droplet: Droplet,
}

#[derive(Deserialize)]
struct List {
    droplets: Items<Droplet>,
    #[serde(default)]
    links: Value,
}

/// If the token lacks the scope for a field, that field is empty or missing.
#[derive(Deserialize)]
struct Droplet {
    id: u64,
    name: String,
    status: String,
    created_at: Timestamp,
    size_slug: String,
    networks: Networks,
    vpc_uuid: Option<String>,
    tags: Option<Vec<String>>,
    #[serde(default)]
    region: Value,
    #[serde(default)]
    image: Value,
}

#[derive(Deserialize)]
struct Networks {
    #[serde(default)]
    v4: Vec<Address>,
    #[serde(default)]
    v6: Vec<Address>,
}

#[derive(Deserialize)]
struct Address {
    ip_address: String,
    r#type: String,
}

#[cfg(test)]
mod tests;
