//! Signs in to Keystone v3, whose catalog also gives the endpoints of Nova and Neutron.

use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use reqwest::{Client, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, json};

use super::profile::{Profile, Source};
use crate::CallError;
use crate::lookup::{Access, Reply, Secret, time_until};

pub struct Keystone {
    pub source: Source,
    pub project: String,
    /// `auth_url` and `region` override the values in the profile.
    pub auth_url: Option<String>,
    pub region: Option<String>,
}

#[derive(Clone)]
pub struct Session {
    token: Secret,
    pub region: String,
    pub nova: String,
    pub neutron: String,
}

#[async_trait]
impl Access for Keystone {
    type Grant = Session;

    async fn sign_in(&self, http: &Client) -> Result<(Session, Duration), CallError> {
        let profile = self.source.read()?;
        let url = self.auth_url.as_deref().or(profile.get("auth_url"));
        let url =
            url.ok_or_else(|| failed("no Keystone: set clouds_file, OS_CLOUD or OS_AUTH_URL"))?;
        let url = format!("{}/v3/auth/tokens", url.trim_end_matches('/').trim_end_matches("/v3"));
        let body = json!({ "auth": self.credentials(&profile)? }).to_string();
        let reply =
            Reply::to(http.post(url).header("content-type", "application/json").body(body)).await?;

        let Signed { token: Token { project, expires_at, catalog } } = reply.json()?;
        if !project.id.eq_ignore_ascii_case(&self.project) {
            return Err(failed(&format!("the credentials are for project {:?}", project.id)));
        }
        let region = self.region.as_deref().or(profile.get("region_name"));
        let interface = profile.get("interface").unwrap_or("public").trim_end_matches("URL");
        let find = |kind: &str| {
            let all = catalog
                .iter()
                .filter(|service| service.r#type == kind)
                .flat_map(|service| &service.endpoints);
            let fits = |at: &&Endpoint| {
                at.interface == interface
                    && region.is_none_or(|region| at.region_id.as_deref() == Some(region))
            };
            match all.filter(fits).collect::<Vec<_>>()[..] {
                [only] => Ok(only),
                ref found => Err(failed(&format!(
                    "the catalog has {} {interface} endpoints for {kind}; set `region`",
                    found.len()
                ))),
            }
        };
        let (nova, neutron) = (find("compute")?, find("network")?);
        let session = Session {
            token: Secret(
                reply
                    .header("x-subject-token")
                    .ok_or_else(|| failed("Keystone sent no token"))?
                    .into(),
            ),
            region: nova.region_id.clone().unwrap_or_default(),
            nova: nova.url.trim_end_matches('/').into(),
            neutron: format!(
                "{}/v2.0",
                neutron.url.trim_end_matches('/').trim_end_matches("/v2.0")
            ),
        };
        Ok((session, time_until(expires_at)))
    }

    fn authorize(&self, session: &Session, request: RequestBuilder) -> RequestBuilder {
        // From this API version on, a server's description includes the name of its flavor.
        request
            .header("x-auth-token", &session.token.0)
            .header("openstack-api-version", "compute 2.47")
    }

    /// A site's rate limiter may answer 413 instead of 429.
    fn is_throttled(reply: &Reply) -> bool {
        matches!(reply.status.as_u16(), 413 | 429)
    }
}

impl Keystone {
    fn credentials(&self, profile: &Profile) -> Result<Value, CallError> {
        let get = |key| profile.get(key);
        let mut user = match (
            get("user_id"),
            get("user_domain_id").or(get("domain_id")),
            get("user_domain_name").or(get("domain_name")),
        ) {
            (Some(id), _, _) => json!({ "id": id }),
            (_, _, Some(name)) => json!({ "name": get("username"), "domain": { "name": name } }),
            (_, id, _) => {
                json!({ "name": get("username"), "domain": { "id": id.unwrap_or("default") } })
            }
        };
        if let Some(secret) = get("application_credential_secret") {
            let credential = match get("application_credential_id") {
                Some(id) => json!({ "id": id, "secret": secret }),
                None => {
                    json!({ "name": get("application_credential_name"), "user": user, "secret": secret })
                }
            };
            // An application credential is tied to its project, and Keystone refuses a scope with
            // it.
            return Ok(
                json!({ "identity": { "methods": ["application_credential"], "application_credential": credential } }),
            );
        }
        user["password"] = get("password")
            .ok_or_else(|| {
                failed("the credentials have no application credential and no password")
            })?
            .into();
        Ok(json!({
            "identity": { "methods": ["password"], "password": { "user": user } },
            "scope": { "project": { "id": self.project } },
        }))
    }
}

fn failed(cause: &str) -> CallError {
    CallError::Failed(cause.into())
}

#[derive(Deserialize)]
struct Signed {
    token: Token,
}

#[derive(Deserialize)]
struct Token {
    project: Project,
    expires_at: Timestamp,
    catalog: Vec<Service>,
}

#[derive(Deserialize)]
struct Project {
    id: String,
}

#[derive(Deserialize)]
struct Service {
    r#type: String,
    endpoints: Vec<Endpoint>,
}

#[derive(Deserialize)]
struct Endpoint {
    interface: String,
    region_id: Option<String>,
    url: String,
}
