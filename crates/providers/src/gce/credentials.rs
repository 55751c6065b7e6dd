//! Application Default Credentials: a file, gcloud's file, or the verifier's own VM.

use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use nodeproof_evidence::metadata::{LINK_LOCAL, Metadata};
use nodeproof_protocol::printable;
use reqsign_core::ProvideCredential;
use reqsign_google::{
    AuthorizedUserCredentialProvider, OAuth2Credentials, ServiceAccount,
    ServiceAccountTokenCredentialProvider, StaticCredentialProvider,
};
use reqwest::{Client, RequestBuilder, StatusCode};
use serde::Deserialize;

use super::METADATA_FLAVOR;
use super::host::{self, LastFailure};
use crate::CallError;
use crate::lookup::{
    Access, Problem, Reply, Secret, Settings, home, read_secret, time_until, variable,
};

const SCOPE: &str = "https://www.googleapis.com/auth/compute.readonly";
/// Impersonating a service account takes this wider scope. The account's role still limits it.
const FEDERATION_SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const TOKEN_URL: &str = "https://oauth2.googleapis.com/token";

pub struct Credentials {
    file: Option<PathBuf>,
    metadata: Metadata,
}

/// `reqsign` reads the rest of the file, but ignores its `token_uri`.
#[derive(Deserialize)]
struct File {
    token_uri: Option<String>,
    #[serde(flatten)]
    kind: Kind,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Kind {
    ServiceAccount(ServiceAccount),
    AuthorizedUser(OAuth2Credentials),
    ExternalAccount { credential_source: CredentialSource },
    ImpersonatedServiceAccount {},
}

/// What the metadata service gives.
#[derive(Deserialize)]
struct Issued {
    access_token: Secret,
    expires_in: u64,
}

impl Credentials {
    pub fn new(settings: &Settings) -> Result<Self, Problem> {
        Ok(Self {
            file: settings.path("credentials_file")?,
            metadata: settings.metadata(LINK_LOCAL)?,
        })
    }
}

#[derive(Deserialize)]
struct CredentialSource {
    file: Option<PathBuf>,
}

#[async_trait]
impl Access for Credentials {
    type Grant = Secret;

    async fn sign_in(&self, http: &Client) -> Result<(Secret, Duration), CallError> {
        let file = self
            .file
            .clone()
            .or_else(|| variable("GOOGLE_APPLICATION_CREDENTIALS").map(PathBuf::from));
        if let Some(path) =
            file.or_else(|| home(".config/gcloud/application_default_credentials.json"))
        {
            return with_file(http, &path).await;
        }
        let token = self
            .metadata
            .json::<Issued>(
                "/computeMetadata/v1/instance/service-accounts/default/token",
                METADATA_FLAVOR,
            )
            .await;
        token.map(|token| (token.access_token, Duration::from_secs(token.expires_in))).map_err(
            |cause| {
                CallError::Failed(format!(
                    "no credentials_file and no GOOGLE_APPLICATION_CREDENTIALS, and {cause}"
                ))
            },
        )
    }

    fn authorize(&self, token: &Secret, request: RequestBuilder) -> RequestBuilder {
        request.bearer_auth(&token.0)
    }

    fn is_throttled(reply: &Reply) -> bool {
        reply.status == StatusCode::TOO_MANY_REQUESTS
            || reply
                .has_error(|reason| matches!(reason, "rateLimitExceeded" | "userRateLimitExceeded"))
    }
}

async fn with_file(http: &Client, path: &Path) -> Result<(Secret, Duration), CallError> {
    let failed =
        |cause: &str| CallError::Failed(format!("{}: {}", path.display(), printable(cause)));
    let (text, failure) = (read_secret(path)?, LastFailure::default());
    let context = host::context(http, failure.clone());
    // serde's message is left out, because it may quote a key.
    let File { token_uri, kind } =
        serde_json::from_str(&text).map_err(|_| failed("this is not a Google credentials file"))?;
    let url = token_uri.as_deref().unwrap_or(TOKEN_URL);
    let credential = async {
        match kind {
            Kind::ServiceAccount(account) => {
                let provider =
                    ServiceAccountTokenCredentialProvider::new(account).with_scope(SCOPE);
                provider.with_token_uri(url)?.provide_credential(&context).await
            }
            Kind::AuthorizedUser(user) => {
                let provider = AuthorizedUserCredentialProvider::new(user);
                provider.with_token_uri(url)?.provide_credential(&context).await
            }
            // A metadata URL would be called through the proxy, which would then see the token.
            Kind::ExternalAccount { credential_source } if credential_source.file.is_none() => {
                Err(reqsign_core::Error::config_invalid(
                    "only a credential_source with a `file` is supported",
                ))
            }
            Kind::ExternalAccount { .. } | Kind::ImpersonatedServiceAccount {} => {
                StaticCredentialProvider::new(text)
                    .with_scope(FEDERATION_SCOPE)
                    .provide_credential(&context)
                    .await
            }
        }
    };
    let credential = credential.await;
    let cause = failure.lock().await.take();
    let credential =
        credential.map_err(|error| failed(&cause.unwrap_or_else(|| error.to_string())))?;
    let token = credential
        .and_then(|credential| credential.token)
        .ok_or_else(|| failed("no token came"))?;
    let expiry = token.expires_at.and_then(|at| jiff::Timestamp::from_second(at.as_second()).ok());
    Ok((Secret(token.access_token), expiry.map_or(Duration::from_secs(60), time_until)))
}
