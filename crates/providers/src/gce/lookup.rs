//! The verifier's side of GCE, for one project. Instances are identified by ID, because a managed
//! instance group reuses their names.

use std::collections::{HashMap, HashSet};

use async_trait::async_trait;
use nodeproof_decision::{EvidenceKind, Refusal};
use nodeproof_protocol::{CloudInstance, Fingerprint};
use rustls_pki_types::SubjectPublicKeyInfoDer;
use rustls_pki_types::pem::PemObject;
use serde::Deserialize;
use serde_json::Value;

use super::credentials::Credentials;
use super::identity::GoogleKeys;
use super::instance::Instance;
use super::{NAME, rs256};
use crate::kops::{KopsEvidence, wrong_provider_refusal};
use crate::lookup::{
    Account, Api, Budget, FactKind, Items, Kind, Page, Presented, Problem, Server, Settings,
    all_pages, is_name, is_number, last_part, signed,
};
use crate::verified::Verified;
use crate::{CallError, Caller};

const GROUP: &str = "instance_group";

pub const KIND: Kind = Kind {
    name: NAME,
    keys: &["project", "network", "credentials_file", "keys_endpoint", "metadata_endpoint"],
    facts: &[
        (GROUP, FactKind::Narrow),
        ("service_account", FactKind::Narrow),
        ("labels", FactKind::Pairs),
        ("metadata", FactKind::Pairs),
    ],
    has_evidence: true,
    has_endorsement_keys: true,
    open,
};

/// GCE allows a project 1,500 reads a minute.
const BUDGET: Budget = Budget { per_minute: 600, burst: 150 };

struct Project {
    api: Api<Credentials>,
    url: String,
    id: String,
    networks: Vec<String>,
    /// These are the instance groups that the config matches on. No other group is worth a call.
    groups: Vec<String>,
    keys: GoogleKeys,
}

fn open(settings: &Settings) -> Result<Box<dyn Account>, Problem> {
    rs256::install();
    let is_project = |text: &str| is_name(text) && !is_number(text);
    let id = settings.one("project", (is_project, "the project's ID, not its number"))?;
    let is_network = |text: &str| text.splitn(2, '/').all(is_name);
    let networks = settings.several(
        "network",
        (is_network, "the VPC's name, or HOST-PROJECT/NAME for a Shared VPC"),
    )?;
    let own = format!("{id}/");
    Ok(Box::new(Project {
        api: Api::new(settings, Credentials::new(settings)?, BUDGET)?,
        url: format!(
            "{}/compute/v1/projects/{id}",
            settings.url_or("endpoint", "https://compute.googleapis.com")?
        ),
        networks: networks
            .iter()
            .map(|name| name.strip_prefix(&own).unwrap_or(name).into())
            .collect(),
        groups: settings.wanted.get(GROUP).cloned().unwrap_or_default(),
        keys: GoogleKeys::new(
            settings.url_or("keys_endpoint", "https://www.googleapis.com/oauth2/v3/certs")?,
        ),
        id,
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
        is_number(id).then(|| zone.into())
    }

    async fn attest(
        &self,
        Presented { evidence, binding, .. }: Presented<'_>,
    ) -> Result<Verified, Refusal> {
        self.keys
            .verify(&self.api.http, signed(evidence)?, binding)
            .await
            .map(Verified::by_document)
    }

    /// nodeup sends an instance name. The name is resolved to an ID and the key is fetched by that
    /// ID, so that the signature is known to come from exactly that instance.
    async fn attest_kops(
        &self,
        evidence: &KopsEvidence,
        _: Fingerprint,
        _: Caller,
    ) -> Result<Verified, Refusal> {
        let KopsEvidence::GceTpm { project, zone, signed } = evidence else {
            return Err(wrong_provider_refusal());
        };
        let named = CloudInstance::of(&[NAME, project, zone, &signed.instance])
            .filter(|_| *project == self.id);
        let named = named.ok_or_else(|| {
            Refusal::BadEvidence(format!("the token names no instance in project {}", self.id))
        })?;
        let found: Option<Instance> = self
            .api
            .get_low_priority(&format!("{}/{}", self.zone_instances_url(&named), named.id()))
            .await?
            .json_if_found()?;
        let found = found.and_then(|found| found.describe(&self.id)).map(|server| server.id);
        // This refusal is not retryable, because retries would multiply the calls that an unknown
        // caller causes.
        let instance = found.ok_or_else(|| Refusal::BadEvidence(format!("there is no {named}")))?;
        let key = self.shielded_key(&instance, "signingKey").await?;
        if !signed.is_signed_by(&key, &ring::signature::RSA_PKCS1_2048_8192_SHA256) {
            return Err(Refusal::BadEvidence(format!(
                "the token is not signed by the TPM of {instance}"
            )));
        }
        Ok(Verified { instance, evidence_kind: EvidenceKind::MachineKey })
    }

    /// Instance names are unique within a zone.
    fn enforces_unique_names(&self, one: &CloudInstance, other: &CloudInstance) -> bool {
        self.place(one) == self.place(other)
    }

    async fn get(&self, instance: &CloudInstance) -> Result<Option<Server>, CallError> {
        let found = self
            .api
            .get(&format!("{}/{}", self.zone_instances_url(instance), instance.id()), &[])
            .await?
            .json_if_found()?;
        Ok(self.describe(Vec::from_iter(found)).await.pop())
    }

    async fn list(
        &self,
        wanted: &[CloudInstance],
        cursor: Option<&str>,
    ) -> Result<Page, CallError> {
        let query = [
            ("maxResults", "500"),
            ("orderBy", "creationTimestamp desc"),
            ("fields", Instance::LIST_FIELDS),
        ];
        let query: Vec<_> =
            query.into_iter().chain(cursor.map(|token| ("pageToken", token))).collect();
        let List { items: Items(mut found), next_page_token, .. } =
            self.api.get(&self.zone_instances_url(&wanted[0]), &query).await?.json()?;
        found.retain(|found| wanted.iter().any(|instance| instance.id() == found.id));
        Ok(Page { servers: self.describe(found).await, next: next_page_token })
    }

    async fn endorsement_key(
        &self,
        instance: &CloudInstance,
        kind: &str,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        let field = match kind {
            "rsa-2048" => "encryptionKey",
            "p256" => "eccP256EncryptionKey",
            // Returning `None` would let a machine bypass the cloud's check by offering a key of
            // another kind.
            _ => {
                return Err(Refusal::BadEvidence(format!(
                    "GCE reports no {kind} endorsement key; use --tpm-key rsa"
                )));
            }
        };
        let key = SubjectPublicKeyInfoDer::from_pem_slice(
            self.shielded_key(instance, field).await?.as_bytes(),
        )
        .ok();
        let missing = || Refusal::Missing(format!("{kind} endorsement key"));
        Ok(Some(key.ok_or_else(missing)?.to_vec()))
    }

    /// Each URL names the project, so credentials for another project get an error, and never an
    /// empty list.
    async fn check(&self) -> Result<(), CallError> {
        self.keys.fetch(&self.api.http).await?;
        let reply = self
            .api
            .get(&format!("{}/aggregated/instances", self.url), &[("maxResults", "1")])
            .await?;
        reply.shows(&format!("project {}", self.id))
    }
}

impl Project {
    /// Returns the URL of the instances in this instance's zone.
    fn zone_instances_url(&self, instance: &CloudInstance) -> String {
        format!("{}/zones/{}/instances", self.url, instance.parts()[2])
    }

    /// Returns a Shielded VM's public key in PEM, or an empty string if the reply has none.
    async fn shielded_key(
        &self,
        instance: &CloudInstance,
        field: &str,
    ) -> Result<String, CallError> {
        let url = format!(
            "{}/{}/getShieldedInstanceIdentity",
            self.zone_instances_url(instance),
            instance.id()
        );
        let identity: Value = self.api.get_low_priority(&url).await?.json()?;
        Ok(identity[field]["ekPub"].as_str().unwrap_or_default().into())
    }

    /// Converts instances into servers. If an instance group cannot be read, only the group fact is
    /// unknown, and only for the instances whose metadata names that group.
    async fn describe(&self, found: Vec<Instance>) -> Vec<Server> {
        let (mut servers, mut groups) = (Vec::new(), HashMap::new());
        for instance in found {
            let Some(mut server) = instance.describe(&self.id) else { continue };
            if let Some(path) = instance
                .alleged_group()
                .filter(|path| self.groups.iter().any(|name| name == last_part(path)))
            {
                if !groups.contains_key(&path) {
                    groups.insert(path.clone(), self.members(&path).await);
                }
                match &groups[&path] {
                    Ok(members) if members.contains(&instance.id) => {
                        server.set(GROUP, last_part(&path))
                    }
                    Ok(_) => {}
                    Err(error) => {
                        drop(server.unknown_facts.insert(GROUP.into(), error.to_string()))
                    }
                }
            }
            servers.push(server);
        }
        servers
    }

    async fn members(&self, group: &str) -> Result<HashSet<String>, CallError> {
        let url = &format!("{}/{group}/listManagedInstances", self.url);
        let page = |cursor: Option<String>| async move {
            let query = Vec::from_iter(cursor.as_deref().map(|token| ("pageToken", token)));
            let members: Members =
                self.api.post(url, &query).await?.json_if_found()?.unwrap_or_default();
            Ok((members.managed_instances, members.next_page_token))
        };
        Ok(all_pages(page).await?.into_iter().filter_map(|member| member.id).collect())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct List {
    /// An empty list has no `items`, so this field distinguishes it from any other JSON object.
    #[serde(rename = "kind")]
    _kind: String,
    #[serde(default)]
    items: Items<Instance>,
    next_page_token: Option<String>,
}

#[derive(Deserialize, Default)]
#[serde(rename_all = "camelCase", default)]
struct Members {
    managed_instances: Vec<Member>,
    next_page_token: Option<String>,
}

#[derive(Deserialize)]
struct Member {
    id: Option<String>,
}
