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
use crate::CallError;
use crate::lookup::{
    Access, Problem, Reply, Secret, Settings, home, read_secret, time_until, variable,
};

const SCOPE: &str = "https://www.googleapis.com/auth/compute.readonly";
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
    ExternalAccount {},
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
    let (text, context) = (read_secret(path)?, super::host::context(http));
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
            Kind::ExternalAccount {} | Kind::ImpersonatedServiceAccount {} => {
                StaticCredentialProvider::new(text).provide_credential(&context).await
            }
        }
    };
    let credential = credential.await.map_err(|error| failed(&error.to_string()))?;
    let token = credential
        .and_then(|credential| credential.token)
        .ok_or_else(|| failed("no token came"))?;
    let expiry = token.expires_at.and_then(|at| jiff::Timestamp::from_second(at.as_second()).ok());
    Ok((Secret(token.access_token), expiry.map_or(Duration::from_secs(60), time_until)))
}
