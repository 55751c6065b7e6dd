//! The verifier's side of Linode, for one account. An instance's description has no VPC address, so
//! finding the address takes a second call.

use async_trait::async_trait;
use nodeproof_protocol::CloudInstance;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::NAME;
use crate::CallError;
use crate::lookup::{
    Account, Api, Budget, FactKind, Items, Kind, Page, Problem, Server, Settings, StaticToken,
    all_pages, fact, is_number, numeric_id_scope, parse_utc_time,
};

pub const KIND: Kind = Kind {
    name: NAME,
    keys: &["vpc", "token_file"],
    facts: &[("tags", FactKind::Words), ("image", FactKind::Narrow)],
    has_evidence: false,
    has_endorsement_keys: false,
    open,
};

/// Linode allows a user 200 list calls a minute.
const BUDGET: Budget = Budget { per_minute: 60, burst: 40 };
const VARIABLES: &[&str] = &["LINODE_TOKEN", "LINODE_API_TOKEN", "LINODE_CLI_TOKEN"];

struct Customer {
    api: Api<StaticToken>,
    endpoint: String,
    vpcs: Vec<String>,
}

fn open(settings: &Settings) -> Result<Box<dyn Account>, Problem> {
    Ok(Box::new(Customer {
        api: Api::new(settings, StaticToken::new(settings, VARIABLES)?, BUDGET)?,
        endpoint: settings.url_or("endpoint", "https://api.linode.com")?,
        vpcs: settings.several("vpc", (is_number, "the VPC's ID, a number"))?,
    }))
}

#[async_trait]
impl Account for Customer {
    fn is_held_back(&self) -> bool {
        self.api.is_held_back()
    }

    fn networks(&self) -> &[String] {
        &self.vpcs
    }

    fn place(&self, instance: &CloudInstance) -> Option<String> {
        numeric_id_scope(instance)
    }

    /// Instance labels are unique within an account.
    fn enforces_unique_names(&self, _: &CloudInstance, _: &CloudInstance) -> bool {
        true
    }

    async fn get(&self, instance: &CloudInstance) -> Result<Option<Server>, CallError> {
        let url = format!("{}/v4/linode/instances/{}", self.endpoint, instance.id());
        let Some(linode) = self.api.get(&url, &[]).await?.json_if_found::<Linode>()? else {
            return Ok(None);
        };
        let Addresses { ipv4 } = self.api.get(&format!("{url}/ips"), &[]).await?.json()?;
        Ok(self.describe(linode, &ipv4.vpc.unwrap_or_default()))
    }

    async fn list(
        &self,
        wanted: &[CloudInstance],
        cursor: Option<&str>,
    ) -> Result<Page, CallError> {
        let (mut linodes, next) = self.page::<Linode>("linode/instances", cursor).await?;
        linodes.retain(|linode| {
            let id = linode.id.to_string();
            wanted.iter().any(|instance| instance.id() == id)
        });
        let mut addresses = Vec::new();
        for vpc in self.vpcs.iter().filter(|_| !linodes.is_empty()) {
            let path = &format!("vpcs/{vpc}/ips");
            addresses.extend(
                all_pages(|cursor| async move { self.page(path, cursor.as_deref()).await }).await?,
            );
        }
        Ok(Page {
            servers: linodes
                .into_iter()
                .filter_map(|linode| self.describe(linode, &addresses))
                .collect(),
            next,
        })
    }

    async fn check(&self) -> Result<(), CallError> {
        for vpc in &self.vpcs {
            self.api
                .get(&format!("{}/v4/vpcs/{vpc}/ips", self.endpoint), &[])
                .await?
                .shows(&format!("VPC {vpc}"))?;
        }
        self.list(&[], None).await.map(drop)
    }
}

impl Customer {
    async fn page<T: DeserializeOwned>(
        &self,
        path: &str,
        cursor: Option<&str>,
    ) -> Result<(Vec<T>, Option<String>), CallError> {
        let query = [("page_size", "500"), ("page", cursor.unwrap_or("1"))];
        let List { data, page, pages } =
            self.api.get(&format!("{}/v4/{path}", self.endpoint), &query).await?.json()?;
        Ok((data.0, (page < pages).then(|| (page + 1).to_string())))
    }

    fn describe(&self, linode: Linode, addresses: &[VpcAddress]) -> Option<Server> {
        let id = CloudInstance::of(&[NAME, &linode.id.to_string()])?;
        let mut server = Server::new(
            id,
            &linode.label,
            format!("linode://{}", linode.id),
            &linode.status,
            "running",
        );
        server.started = parse_utc_time(&linode.created);
        server.add_name(&linode.label);
        let own = |vpc: &String| {
            let is_own = |entry: &&VpcAddress| {
                entry.linode_id == Some(linode.id) && entry.vpc_id.to_string() == *vpc
            };
            Some(addresses.iter().filter(is_own).collect::<Vec<_>>()).filter(|own| !own.is_empty())
        };
        if let Some(own) = self.vpcs.iter().find_map(own) {
            let active = own.iter().filter(|entry| entry.active);
            server.set_network_addresses(
                &own[0].vpc_id.to_string(),
                active.filter_map(|entry| entry.address.as_deref()),
            );
        }
        // The list also has any private address in the network that a data centre's customers
        // share. Such an address is left out.
        let public = linode.ipv4.iter().filter(|address| !address.starts_with("192.168."));
        server.add_public_addresses(public.chain(&linode.ipv6).map(String::as_str));
        server.set(fact::ZONE, linode.region);
        server.set(fact::TYPE, linode.r#type.unwrap_or_default());
        server.set("image", linode.image.unwrap_or_default());
        server.set_words("tags", &linode.tags);
        Some(server)
    }
}

#[derive(Deserialize)]
#[serde(bound = "T: DeserializeOwned")]
struct List<T> {
    data: Items<T>,
    page: u32,
    pages: u32,
}

#[derive(Deserialize)]
struct Linode {
    id: u64,
    label: String,
    status: String,
    created: String,
    region: String,
    r#type: Option<String>,
    image: Option<String>,
    tags: Vec<String>,
    ipv4: Vec<String>,
    ipv6: Option<String>,
}

#[derive(Deserialize)]
struct Addresses {
    ipv4: Ipv4,
}

#[derive(Deserialize)]
struct Ipv4 {
    vpc: Option<Vec<VpcAddress>>,
}

/// An entry without an `address` is a range, which belongs to pods.
#[derive(Deserialize)]
struct VpcAddress {
    linode_id: Option<u64>,
    vpc_id: u64,
    active: bool,
    address: Option<String>,
}

#[cfg(test)]
mod tests;
