//! Reading one object from S3, or from a store with its API.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, sign,
};
use aws_sigv4::sign::v4;
use nodeproof_protocol::AwsRegion;
use reqwest::{Client, StatusCode};

use super::Partition;
use crate::lookup::{Reply, variable};
use crate::{CallError, error_chain};

const TIMEOUT: Duration = Duration::from_secs(5);
/// Credentials are asked for again this long before they expire.
const MARGIN: Duration = Duration::from_secs(300);

pub struct S3 {
    http: Client,
    /// Unless it is AWS's.
    endpoint: Option<String>,
    /// A bucket's need not be the cluster's; S3 says which it is.
    region: Mutex<String>,
    provider: SharedCredentialsProvider,
    credentials: tokio::sync::Mutex<Option<Credentials>>,
}

impl S3 {
    pub fn new(
        endpoint: Option<String>,
        region: String,
        provider: SharedCredentialsProvider,
    ) -> Result<Self, String> {
        let http =
            Client::builder().redirect(reqwest::redirect::Policy::none()).timeout(TIMEOUT).build();
        Ok(Self {
            http: http.map_err(|error| error_chain(&error))?,
            endpoint,
            region: region.into(),
            provider,
            credentials: None.into(),
        })
    }

    /// Those that kOps gives its controller for a store outside AWS.
    pub fn keys_in_environment() -> Option<SharedCredentialsProvider> {
        let (id, secret) = variable("S3_ACCESS_KEY_ID").zip(variable("S3_SECRET_ACCESS_KEY"))?;
        Some(SharedCredentialsProvider::new(Credentials::new(
            id,
            secret,
            None,
            None,
            "environment",
        )))
    }

    /// `path` is `BUCKET/KEY`, with nothing that needs escaping.
    pub async fn get(&self, path: &str) -> Result<Option<Vec<u8>>, CallError> {
        let region = || self.region.lock().unwrap_or_else(PoisonError::into_inner);
        let asked = region().clone();
        let mut reply = self.get_in(&asked, path).await?;
        let named =
            reply.header("x-amz-bucket-region").and_then(|text| text.parse::<AwsRegion>().ok());
        if let Some(own) = named.filter(|own| own.as_str() != asked && !reply.status.is_success()) {
            *region() = own.to_string();
            reply = self.get_in(own.as_str(), path).await?;
        }
        match reply.status {
            StatusCode::OK => Ok(Some(reply.body)),
            StatusCode::NOT_FOUND => Ok(None),
            _ => Err(CallError::Failed(format!(
                "{}; the verifier needs s3:GetObject and s3:ListBucket",
                reply.failure()
            ))),
        }
    }

    /// The bucket is in the path, since its name often has dots.
    async fn get_in(&self, region: &str, path: &str) -> Result<Reply, CallError> {
        let on_aws =
            || Some(format!("https://s3.{region}.{}", Partition::of(&region.parse().ok()?).domain));
        let url = format!(
            "{}/{path}",
            self.endpoint.clone().or_else(on_aws).unwrap_or_default().trim_end_matches('/')
        );
        let (identity, mut settings) =
            (self.credentials().await?.into(), SigningSettings::default());
        (settings.payload_checksum_kind, settings.percent_encoding_mode) =
            (PayloadChecksumKind::XAmzSha256, PercentEncodingMode::Single);
        let signed = || {
            let parameters = v4::SigningParams::builder()
                .identity(&identity)
                .region(region)
                .name("s3")
                .time(SystemTime::now())
                .settings(settings);
            let request =
                SignableRequest::new("GET", &url, std::iter::empty(), SignableBody::Bytes(b""))
                    .ok()?;
            Some(sign(request, &parameters.build().ok()?.into()).ok()?.into_parts().0)
        };
        let instructions = signed()
            .ok_or_else(|| CallError::Failed(format!("cannot sign a request for {url:?}")))?;
        Reply::to(
            instructions
                .headers()
                .fold(self.http.get(&url), |request, (name, value)| request.header(name, value)),
        )
        .await
    }

    async fn credentials(&self) -> Result<Credentials, CallError> {
        let mut held = self.credentials.lock().await;
        let is_fresh =
            |held: &Credentials| held.expiry().is_none_or(|end| SystemTime::now() + MARGIN < end);
        let fresh =
            match held.take().filter(is_fresh) {
                Some(fresh) => fresh,
                None => self.provider.provide_credentials().await.map_err(|error| {
                    CallError::Failed(format!("no credentials for S3: {error}"))
                })?,
            };
        Ok(held.insert(fresh).clone())
    }
}
