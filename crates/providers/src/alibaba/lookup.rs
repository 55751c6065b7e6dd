//! The verifier's side of Alibaba Cloud, for one account in one region.

use async_trait::async_trait;
use nodeproof_decision::Refusal;
use nodeproof_protocol::{CloudEvidence, CloudInstance, Evidence};
use serde::Deserialize;
use serde_json::{Value, json};

use super::credentials::{Credentials, STS_VERSION};
use super::{NAME, document};
use crate::CallError;
use crate::lookup::{
    Account, Api, Budget, FactKind, Kind, Page, Presented, Problem, Reply, Server, Settings,
    all_pages, fact, is_name, is_number, parse_utc_time, signed,
};
use crate::pkcs7::rsa_key;
use crate::verified::Verified;

pub const KIND: Kind = Kind {
    name: NAME,
    keys: &[
        "account",
        "region",
        "vpc",
        "identity_certificate",
        "credentials_file",
        "profile",
        "sts_endpoint",
        "metadata_endpoint",
    ],
    facts: &[("tags", FactKind::Pairs), ("image", FactKind::Narrow), ("vswitch", FactKind::Narrow)],
    has_evidence: true,
    has_endorsement_keys: false,
    open,
};

/// An account's rate limit is shown only in its own Quota Center. One call serves 100 joins.
const BUDGET: Budget = Budget { per_minute: 150, burst: 50 };

struct Region {
    api: Api<Credentials>,
    ecs: String,
    sts: String,
    account: String,
    name: String,
    vpcs: Vec<String>,
    keys: Vec<Vec<u8>>,
}

fn open(settings: &Settings) -> Result<Box<dyn Account>, Problem> {
    let account = settings.one("account", (is_number, "the account's ID, a number"))?;
    let is_region = |text: &str| is_name(text) && text.contains('-') && !text.contains(['.', ':']);
    let name = settings.one("region", (is_region, "the region's ID, like cn-beijing"))?;
    let vpcs = settings.several(
        "vpc",
        (|text| text.starts_with("vpc-"), "the VPC's ID, which starts with vpc-"),
    )?;
    let key = "identity_certificate";
    let keys: Option<Vec<_>> = settings.certificates(key)?.iter().map(|der| rsa_key(der)).collect();
    let text = format!(
        "{key} must name a file with the RSA certificate from the ECS documentation's page on instance identities"
    );
    let sts = settings.url_or("sts_endpoint", &format!("https://sts.{name}.aliyuncs.com"))?;
    Ok(Box::new(Region {
        keys: keys
            .filter(|keys| !keys.is_empty() || settings.lacks_files)
            .ok_or(Problem { key, text })?,
        api: Api::new(settings, Credentials::new(settings, &sts)?, BUDGET)?,
        ecs: settings.url_or("endpoint", &format!("https://ecs.{name}.aliyuncs.com"))?,
        sts,
        account,
        name,
        vpcs,
    }))
}

#[async_trait]
impl Account for Region {
    fn id(&self) -> Option<&str> {
        Some(&self.account)
    }

    fn is_held_back(&self) -> bool {
        self.api.is_held_back()
    }

    fn networks(&self) -> &[String] {
        &self.vpcs
    }

    fn place(&self, instance: &CloudInstance) -> Option<String> {
        matches!(instance.parts()[..], [_, _, region, id] if region == self.name && id.starts_with("i-")).then(String::new)
    }

    async fn attest(
        &self,
        Presented { evidence, binding, .. }: Presented<'_>,
    ) -> Result<Verified, Refusal> {
        let detached = match evidence {
            Evidence::Cloud(CloudEvidence { document: Some(bytes), .. }) => {
                Some(bytes.0.as_slice())
            }
            _ => None,
        };
        let attested = document::verify(signed(evidence)?, detached, &binding.hex(), &self.keys);
        attested
            .map(Verified::by_document)
            .map_err(|problem| Refusal::BadEvidence(format!("the identity document {problem}")))
    }

    async fn get(&self, instance: &CloudInstance) -> Result<Option<Server>, CallError> {
        let Page { servers, .. } = self.list(std::slice::from_ref(instance), None).await?;
        Ok(servers.into_iter().find(|server| server.id == *instance))
    }

    async fn list(&self, wanted: &[CloudInstance], _: Option<&str>) -> Result<Page, CallError> {
        let ids = &json!(wanted.iter().map(CloudInstance::id).collect::<Vec<_>>()).to_string();
        let page = |cursor: Option<String>| async move {
            let mut query = vec![
                ("InstanceIds", ids.as_str()),
                ("MaxResults", "100"),
                ("AdditionalAttributes.1", "NETWORK_PRIMARY_ENI_IP"),
            ];
            query.extend(cursor.as_deref().map(|token| ("NextToken", token)));
            let List { instances, next_token } = self.describe_instances(&query).await?.json()?;
            // The last page may have a token too, and following it would waste a call.
            let is_whole = instances.instance.len() >= wanted.len();
            Ok((instances.instance, next_token.filter(|token| !token.is_empty() && !is_whole)))
        };
        Ok(Page {
            servers: all_pages(page)
                .await?
                .iter()
                .filter_map(|found| self.describe(found))
                .collect(),
            next: None,
        })
    }

    fn ids_per_list(&self) -> Option<usize> {
        Some(100)
    }

    /// Asks STS for the account and makes a dry run, because ECS does not report an instance's
    /// account, and returns an empty list to a caller that lacks the permission.
    async fn check(&self) -> Result<(), CallError> {
        let caller: Value = self
            .api
            .post(&self.sts, &[("Action", "GetCallerIdentity"), ("Version", STS_VERSION)])
            .await?
            .json()?;
        if caller["AccountId"] != *self.account {
            return Err(CallError::Failed(format!(
                "the credentials are for account {}",
                caller["AccountId"]
            )));
        }
        let reply = self.describe_instances(&[("DryRun", "true")]).await?;
        reply
            .has_error(|code| code == "DryRunOperation")
            .then_some(())
            .ok_or_else(|| CallError::Failed(reply.failure()))
    }
}

impl Region {
    async fn describe_instances(&self, more: &[(&str, &str)]) -> Result<Reply, CallError> {
        let fixed =
            [("Action", "DescribeInstances"), ("Version", "2014-05-26"), ("RegionId", &self.name)];
        self.api.post(&self.ecs, &[&fixed, more].concat()).await
    }

    fn describe(&self, found: &Instance) -> Option<Server> {
        fn each<'a>(list: &'a Value, field: &'a str) -> impl Iterator<Item = &'a Value> {
            list[field].as_array().into_iter().flatten()
        }
        let (id, name) = (
            CloudInstance::of(&[NAME, &self.account, &self.name, &found.instance_id])?,
            format!("{}.{}", self.name, found.instance_id),
        );
        let mut server = Server::new(id, &name, name.clone(), &found.status, "Running");
        server.started = parse_utc_time(&found.start_time);
        server.launched = found.creation_time.as_deref().and_then(parse_utc_time);
        // Other interfaces, and the primary interface's other IPv4 addresses, may belong to pods.
        let nic = each(&found.network_interfaces, "NetworkInterface")
            .find(|nic| nic["Type"] == "Primary")
            .unwrap_or(&Value::Null);
        let ipv6 = each(&nic["Ipv6Sets"], "Ipv6Set").map(|set| &set["Ipv6Address"]);
        server.set_network_addresses(
            &found.vpc_attributes.vpc_id,
            ipv6.chain([&nic["PrimaryIpAddress"]]).filter_map(Value::as_str),
        );
        server.add_public_addresses(
            each(&found.public_ip_address, "IpAddress")
                .chain([&found.eip_address["IpAddress"]])
                .filter_map(Value::as_str),
        );
        server.set(fact::ZONE, &found.zone_id);
        server.set(fact::TYPE, &found.instance_type);
        server.set("image", &found.image_id);
        server.set("vswitch", &found.vpc_attributes.v_switch_id);
        let tag = |tag: &Value| {
            Some((
                tag["TagKey"].as_str()?.into(),
                tag["TagValue"].as_str().unwrap_or_default().into(),
            ))
        };
        server.set_pairs("tags", &each(&found.tags, "Tag").filter_map(tag).collect());
        Some(server)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct List {
    instances: Instances,
    next_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Instances {
    instance: Vec<Instance>,
}

/// ECS wraps each list in an object, and leaves out an empty list. No field is required: the list
/// call also serves to read one instance, so an instance that ECS reports must never be dropped as
/// unreadable.
#[derive(Deserialize, Default)]
#[serde(rename_all = "PascalCase", default)]
struct Instance {
    instance_id: String,
    status: String,
    start_time: String,
    creation_time: Option<String>,
    zone_id: String,
    instance_type: String,
    image_id: String,
    vpc_attributes: Vpc,

    network_interfaces: Value,

    public_ip_address: Value,

    eip_address: Value,

    tags: Value,
}

#[derive(Deserialize, Default)]
#[serde(rename_all = "PascalCase", default)]
struct Vpc {
    vpc_id: String,
    v_switch_id: String,
}
