//! Finds credentials in the same order as the SDK: a client secret, a workload identity, and the
//! managed identity of the verifier's own VM.

use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use nodeproof_evidence::metadata::{LINK_LOCAL, Metadata};
use reqwest::{Client, RequestBuilder};

use super::METADATA_HEADER;
use crate::CallError;
use crate::lookup::{Access, Issued, Problem, Secret, Settings, oauth, read_secret, variable};

/// One of Azure's clouds.
pub struct Environment {
    pub management: &'static str,
    login: &'static str,
    pub signer: &'static str,
}

impl Environment {
    pub fn of(settings: &Settings) -> Result<Self, Problem> {
        let (management, login, signer) = match settings.optional("environment")? {
            None | Some("public") => (
                "https://management.azure.com",
                "https://login.microsoftonline.com",
                "metadata.azure.com",
            ),
            Some("usgovernment") => (
                "https://management.usgovcloudapi.net",
                "https://login.microsoftonline.us",
                "metadata.azure.us",
            ),
            Some("china") => (
                "https://management.chinacloudapi.cn",
                "https://login.chinacloudapi.cn",
                "metadata.azure.cn",
            ),
            Some(_) => {
                return Err(Problem {
                    key: "environment",
                    text: "environment takes public, usgovernment or china".into(),
                });
            }
        };
        Ok(Self { management, login, signer })
    }
}

pub struct Credentials {
    resource: &'static str,
    login: String,
    tenant: Option<String>,
    client: Option<String>,
    secret_file: Option<PathBuf>,
    metadata: Metadata,
}

impl Credentials {
    pub fn new(settings: &Settings, environment: &Environment) -> Result<Self, Problem> {
        let given =
            |key, name| Ok(settings.optional(key)?.map(String::from).or_else(|| variable(name)));
        let login = settings.url("login_endpoint")?.or_else(|| variable("AZURE_AUTHORITY_HOST"));
        Ok(Self {
            resource: environment.management,
            login: login.as_deref().unwrap_or(environment.login).trim_end_matches('/').into(),
            tenant: given("tenant_id", "AZURE_TENANT_ID")?,
            client: given("client_id", "AZURE_CLIENT_ID")?,
            secret_file: settings.path("client_secret_file")?,
            metadata: settings.metadata(LINK_LOCAL)?,
        })
    }

    async fn of_vm(&self) -> Result<(Secret, Duration), CallError> {
        let resource = format!("{}/", self.resource);
        let pairs = [("api-version", "2018-02-01"), ("resource", &resource)]
            .into_iter()
            .chain(self.client.as_deref().map(|id| ("client_id", id)));
        let query =
            url::form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        let token = self
            .metadata
            .json::<Issued>(&format!("/metadata/identity/oauth2/token?{query}"), METADATA_HEADER)
            .await;
        token.map(Into::into).map_err(|cause| {
            CallError::Failed(format!(
                "no client secret and no federated token, and for a managed identity {cause}"
            ))
        })
    }
}

#[async_trait]
impl Access for Credentials {
    type Grant = Secret;

    async fn sign_in(&self, http: &Client) -> Result<(Secret, Duration), CallError> {
        let secret = self
            .secret_file
            .as_deref()
            .map(read_secret)
            .transpose()?
            .or_else(|| variable("AZURE_CLIENT_SECRET"));
        let proof = match (secret, variable("AZURE_FEDERATED_TOKEN_FILE")) {
            (Some(secret), _) => vec![("client_secret", secret)],
            (None, Some(file)) => vec![
                ("client_assertion", read_secret(file.as_ref())?),
                (
                    "client_assertion_type",
                    "urn:ietf:params:oauth:client-assertion-type:jwt-bearer".into(),
                ),
            ],
            (None, None) => return self.of_vm().await,
        };
        let missing = || {
            CallError::Failed(
                "set tenant_id and client_id, or AZURE_TENANT_ID and AZURE_CLIENT_ID".into(),
            )
        };
        let (tenant, client) =
            self.tenant.as_ref().zip(self.client.as_ref()).ok_or_else(missing)?;
        let scope = format!("{}/.default", self.resource);
        let mut fields =
            vec![("grant_type", "client_credentials"), ("client_id", client), ("scope", &scope)];
        fields.extend(proof.iter().map(|(key, value)| (*key, value.as_str())));
        oauth(http, &format!("{}/{tenant}/oauth2/v2.0/token", self.login), &fields).await
    }

    fn authorize(&self, token: &Secret, request: RequestBuilder) -> RequestBuilder {
        request.bearer_auth(&token.0)
    }
}
