//! Finds credentials in the same order as the SDK: a client secret, a workload identity, and the
//! managed identity of the verifier's own VM.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use azure_core::credentials::{AccessToken, TokenCredential};
use azure_core::http::{ClientMethodOptions, ClientOptions, RetryOptions};
use azure_identity::{
    ClientAssertion, ClientAssertionCredential, ClientAssertionCredentialOptions,
    ClientSecretCredential, ClientSecretCredentialOptions, ManagedIdentityCredential,
    ManagedIdentityCredentialOptions, UserAssignedId,
};
use nodeproof_evidence::metadata::{LINK_LOCAL, Metadata};
use nodeproof_protocol::printable;
use reqwest::{Client, RequestBuilder};

use super::transport::Transport;
use crate::lookup::{Access, Problem, Secret, Settings, read_secret, time_until, variable};
use crate::{CallError, error_chain};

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

    /// The credential is made anew for each sign-in, so that a rotated file is read again.
    fn credential(&self, http: &Client) -> Result<(Arc<dyn TokenCredential>, String), CallError> {
        let transport = Transport {
            http: http.clone(),
            login: self.login.clone(),
            metadata: Metadata(self.metadata.0.clone()),
        };
        let client_options = ClientOptions {
            transport: Some(azure_core::http::Transport::new(Arc::new(transport))),
            retry: RetryOptions::none(),
            // The transport picks the host. With none given, the library would parse the variable.
            cloud: Some(Arc::default()),
            ..ClientOptions::default()
        };
        let ids = || {
            let missing = "set tenant_id and client_id, or AZURE_TENANT_ID and AZURE_CLIENT_ID";
            self.tenant.clone().zip(self.client.clone()).ok_or(CallError::Failed(missing.into()))
        };
        let secret = self.secret_file.as_deref().map(read_secret).transpose()?;
        let secret = secret.or_else(|| variable("AZURE_CLIENT_SECRET"));
        let scope = format!("{}/.default", self.resource);
        Ok(match (secret, variable("AZURE_FEDERATED_TOKEN_FILE")) {
            (Some(secret), _) => {
                let (tenant, client) = ids()?;
                let options = Some(ClientSecretCredentialOptions { client_options });
                (
                    ClientSecretCredential::new(&tenant, client, secret.into(), options)
                        .map_err(failed)?,
                    scope,
                )
            }
            (None, Some(file)) => {
                let (tenant, client) = ids()?;
                let token = FederatedToken(read_secret(file.as_ref())?.into());
                let options = Some(ClientAssertionCredentialOptions { client_options });
                (
                    ClientAssertionCredential::new(tenant, client, token, options)
                        .map_err(failed)?,
                    scope,
                )
            }
            (None, None) => {
                let user_assigned_id = self.client.clone().map(UserAssignedId::ClientId);
                let options =
                    Some(ManagedIdentityCredentialOptions { user_assigned_id, client_options });
                // The metadata service documents this resource with a slash at its end.
                (
                    ManagedIdentityCredential::new(options).map_err(failed)?,
                    format!("{}//.default", self.resource),
                )
            }
        })
    }
}

#[async_trait]
impl Access for Credentials {
    type Grant = Secret;

    async fn sign_in(&self, http: &Client) -> Result<(Secret, Duration), CallError> {
        let (credential, scope) = self.credential(http)?;
        let AccessToken { token, expires_on } =
            credential.get_token(&[&scope], None).await.map_err(failed)?;
        let expiry = jiff::Timestamp::from_second(expires_on.unix_timestamp()).unwrap_or_default();
        Ok((Secret(token.secret().into()), time_until(expiry)))
    }

    fn authorize(&self, token: &Secret, request: RequestBuilder) -> RequestBuilder {
        request.bearer_auth(&token.0)
    }
}

#[derive(Debug)]
struct FederatedToken(azure_core::credentials::Secret);

#[async_trait]
impl ClientAssertion for FederatedToken {
    async fn secret(&self, _: Option<ClientMethodOptions<'_>>) -> azure_core::Result<String> {
        Ok(self.0.secret().into())
    }
}

fn failed(error: azure_core::Error) -> CallError {
    CallError::Failed(printable(&error_chain(&error).replace('\n', " ")))
}
