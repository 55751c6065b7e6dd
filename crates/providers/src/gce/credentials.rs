//! Application Default Credentials: a file, gcloud's file, or the verifier's own VM.

use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use nodeproof_evidence::metadata::{LINK_LOCAL, Metadata};
use reqwest::{Client, RequestBuilder, StatusCode};
use rustls_pki_types::PrivatePkcs8KeyDer;
use rustls_pki_types::pem::PemObject;
use serde::Deserialize;
use serde_json::json;

use super::METADATA_FLAVOR;
use crate::CallError;
use crate::lookup::{
    Access, Issued, Problem, Reply, Secret, Settings, home, oauth, read_secret, variable,
};

const SCOPE: &str = "https://www.googleapis.com/auth/compute.readonly";
const TOKEN_URL: &str = "https://oauth2.googleapis.com/token";

pub struct Credentials {
    file: Option<PathBuf>,
    metadata: Metadata,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum File {
    ServiceAccount {
        client_email: String,
        private_key_id: Option<String>,
        private_key: Secret,
        token_uri: Option<String>,
    },
    AuthorizedUser {
        client_id: String,
        client_secret: Secret,
        refresh_token: Secret,
        token_uri: Option<String>,
    },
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
        token.map(Into::into).map_err(|cause| {
            CallError::Failed(format!(
                "no credentials_file and no GOOGLE_APPLICATION_CREDENTIALS, and {cause}"
            ))
        })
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
    let unusable = || {
        CallError::Failed(format!(
            "{} is not a service_account's key or an authorized_user's file",
            path.display()
        ))
    };
    match serde_json::from_str(&read_secret(path)?).map_err(|_| unusable())? {
        File::AuthorizedUser { client_id, client_secret, refresh_token, token_uri } => {
            let fields = [
                ("grant_type", "refresh_token"),
                ("client_id", &client_id),
                ("client_secret", &client_secret.0),
                ("refresh_token", &refresh_token.0),
            ];
            oauth(http, token_uri.as_deref().unwrap_or(TOKEN_URL), &fields).await
        }
        File::ServiceAccount { client_email, private_key_id, private_key, token_uri } => {
            let (url, now) =
                (token_uri.as_deref().unwrap_or(TOKEN_URL), jiff::Timestamp::now().as_second());
            let claims = json!({ "iss": client_email, "scope": SCOPE, "aud": url, "iat": now, "exp": now + 600 });
            let key = PrivatePkcs8KeyDer::from_pem_slice(private_key.0.as_bytes())
                .map_err(|_| unusable())?;
            let mut header = Header::new(Algorithm::RS256);
            header.kid = private_key_id;
            let assertion = jsonwebtoken::encode(
                &header,
                &claims,
                &EncodingKey::from_rsa_der(key.secret_pkcs8_der()),
            )
            .map_err(|_| unusable())?;
            oauth(
                http,
                url,
                &[
                    ("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"),
                    ("assertion", &assertion),
                ],
            )
            .await
        }
    }
}
