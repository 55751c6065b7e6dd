//! The few calls that nodeproof makes to S3, or to a store with its API.
//!
//! Each `path` is `BUCKET/KEY`, with nothing that needs escaping.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, sign,
};
use aws_sigv4::sign::v4;
use jiff::Timestamp;
use nodeproof_protocol::{AwsRegion, Bytes, Fingerprint, printable};
use reqwest::{Client, Method, StatusCode};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::Partition;
use super::sts::parse_xml;
use crate::lookup::{Reply, variable};
use crate::{CallError, error_chain};

const TIMEOUT: Duration = Duration::from_secs(5);
/// Credentials are refreshed this long before they expire.
const MARGIN: Duration = Duration::from_secs(300);

pub struct S3 {
    http: Client,
    timeout: Duration,
    /// `None` selects the endpoint of AWS itself.
    endpoint: Option<String>,
    /// The bucket may be in another region than the cluster. S3's reply then names the right one.
    region: Mutex<String>,
    provider: SharedCredentialsProvider,
    credentials: tokio::sync::Mutex<Option<Credentials>>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Object {
    #[serde(rename = "Key")]
    pub name: String,
    pub size: u64,
    pub last_modified: Timestamp,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Version {
    #[serde(rename = "Key")]
    pub name: String,
    pub is_latest: bool,
    pub last_modified: Timestamp,
    version_id: String,
}

/// One page of ListObjectVersions, in which versions and delete markers are interleaved.
#[derive(Deserialize)]
struct VersionPage {
    #[serde(rename = "$value")]
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
enum Entry {
    Version(Version),
    IsTruncated(bool),
    NextKeyMarker(String),
    NextVersionIdMarker(String),
    #[serde(other)]
    Other,
}

/// A bucket's Object Lock setting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ObjectLock {
    Off,
    OnRequest,
    ByDefault,
}

#[derive(Debug, Clone, Copy)]
pub struct Retention {
    /// The mode is `GOVERNANCE` or `COMPLIANCE`.
    pub mode: &'static str,
    pub until: Timestamp,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page {
    #[serde(default)]
    contents: Vec<Object>,
    is_truncated: bool,
    next_continuation_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct LockSettings {
    object_lock_enabled: Option<String>,
    rule: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Fault {
    code: String,
}

impl S3 {
    pub fn new(
        endpoint: Option<String>,
        region: String,
        provider: SharedCredentialsProvider,
    ) -> Result<Self, String> {
        let http = Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(TIMEOUT)
            .build();
        Ok(Self {
            http: http.map_err(|error| error_chain(&error))?,
            timeout: TIMEOUT,
            endpoint,
            region: region.into(),
            provider,
            credentials: None.into(),
        })
    }

    /// Returns this client with another timeout for each call.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Reads credentials from `PREFIX_ACCESS_KEY_ID` and the related variables. For a store outside
    /// AWS, kOps gives its controller variables with the prefix `S3`.
    pub fn keys_in_environment(prefix: &str) -> Option<SharedCredentialsProvider> {
        let read = |name| variable(&format!("{prefix}_{name}"));
        let (id, secret) = read("ACCESS_KEY_ID").zip(read("SECRET_ACCESS_KEY"))?;
        let keys = Credentials::new(id, secret, read("SESSION_TOKEN"), None, "environment");
        Some(SharedCredentialsProvider::new(keys))
    }

    pub async fn get(&self, path: &str) -> Result<Option<Vec<u8>>, CallError> {
        let reply = self.call(Method::GET, path, &[], &[]).await?;
        match reply.status {
            StatusCode::OK => Ok(Some(reply.body)),
            StatusCode::NOT_FOUND => Ok(None),
            _ => Err(failure(&reply, "s3:GetObject and s3:ListBucket")),
        }
    }

    pub async fn put(
        &self,
        path: &str,
        body: &[u8],
        lock: Option<Retention>,
    ) -> Result<(), CallError> {
        // S3 refuses to lock an object that comes without a checksum.
        let checksum = Bytes(Fingerprint::of(body).as_bytes().into());
        let mut headers = vec![
            ("content-type", "application/octet-stream".into()),
            ("x-amz-sdk-checksum-algorithm", "SHA256".into()),
            ("x-amz-checksum-sha256", checksum.into()),
        ];
        if let Some(Retention { mode, until }) = lock {
            headers.push(("x-amz-object-lock-mode", mode.into()));
            headers.push(("x-amz-object-lock-retain-until-date", format!("{until:.0}")));
        }
        let reply = self.call(Method::PUT, path, &headers, body).await?;
        let needs =
            if lock.is_some() { "s3:PutObject and s3:PutObjectRetention" } else { "s3:PutObject" };
        if reply.status.is_success() { Ok(()) } else { Err(failure(&reply, needs)) }
    }

    /// Returns the objects directly in a directory, with names relative to it. `path` ends in a
    /// slash.
    pub async fn list(&self, path: &str) -> Result<Vec<Object>, CallError> {
        let (bucket, directory) = path.split_once('/').unwrap_or((path, ""));
        let (mut objects, mut token) = (Vec::new(), None::<String>);
        loop {
            let query = url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs(token.iter().map(|token| ("continuation-token", token)))
                .extend_pairs([("delimiter", "/"), ("list-type", "2"), ("prefix", directory)])
                .finish();
            let reply = self.call(Method::GET, &format!("{bucket}?{query}"), &[], &[]).await?;
            let page: Page = read(&reply, "ListBucketResult", "s3:ListBucket")?;
            objects.extend(page.contents.into_iter().filter_map(|object| {
                Some(Object { name: object.name.strip_prefix(directory)?.into(), ..object })
            }));
            match (page.is_truncated, page.next_continuation_token) {
                (false, _) => return Ok(objects),
                (true, Some(next)) if Some(&next) != token.as_ref() => token = Some(next),
                (true, _) => {
                    return Err(CallError::Failed(format!("the list of {path} is incomplete")));
                }
            }
        }
    }

    /// Works like `list`, but returns every version and no delete markers. The result is empty if
    /// the store does not implement versions.
    pub async fn versions(&self, path: &str) -> Result<Vec<Version>, CallError> {
        let (bucket, directory) = path.split_once('/').unwrap_or((path, ""));
        let (mut versions, mut markers) = (Vec::new(), Vec::new());
        loop {
            let query = url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs(&markers)
                .extend_pairs([("delimiter", "/"), ("prefix", directory), ("versions", "")])
                .finish();
            let reply = self.call(Method::GET, &format!("{bucket}?{query}"), &[], &[]).await?;
            if error_code(&reply).is_some_and(|code| code == "NotImplemented") {
                return Ok(Vec::new());
            }
            let (page, mut next, mut is_truncated): (VersionPage, _, _) =
                (read(&reply, "ListVersionsResult", "s3:ListBucketVersions")?, Vec::new(), false);
            for entry in page.entries {
                match entry {
                    Entry::Version(one) => versions.extend(
                        one.name
                            .strip_prefix(directory)
                            .map(|name| Version { name: name.into(), ..one.clone() }),
                    ),
                    Entry::IsTruncated(is) => is_truncated = is,
                    Entry::NextKeyMarker(marker) => next.push(("key-marker", marker)),
                    Entry::NextVersionIdMarker(marker) => next.push(("version-id-marker", marker)),
                    Entry::Other => {}
                }
            }
            if !is_truncated {
                return Ok(versions);
            } else if next.is_empty() || next == markers {
                return Err(CallError::Failed(format!("the versions of {path} are incomplete")));
            }
            markers = next;
        }
    }

    pub async fn get_version(
        &self,
        path: &str,
        version: &Version,
    ) -> Result<Option<Vec<u8>>, CallError> {
        let id: String =
            url::form_urlencoded::byte_serialize(version.version_id.as_bytes()).collect();
        self.get(&format!("{path}?versionId={id}")).await
    }

    pub async fn object_lock(&self, bucket: &str) -> Result<ObjectLock, CallError> {
        let reply = self.call(Method::GET, &format!("{bucket}?object-lock="), &[], &[]).await?;
        if error_code(&reply).is_some_and(|code| {
            ["ObjectLockConfigurationNotFoundError", "NotImplemented"].contains(&code.as_str())
        }) {
            return Ok(ObjectLock::Off);
        }
        let found: LockSettings =
            read(&reply, "ObjectLockConfiguration", "s3:GetBucketObjectLockConfiguration")?;
        Ok(match (found.object_lock_enabled.as_deref(), found.rule) {
            (Some("Enabled"), Some(_)) => ObjectLock::ByDefault,
            (Some("Enabled"), None) => ObjectLock::OnRequest,
            _ => ObjectLock::Off,
        })
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        headers: &[(&str, String)],
        body: &[u8],
    ) -> Result<Reply, CallError> {
        let region = || self.region.lock().unwrap_or_else(PoisonError::into_inner);
        let asked = region().clone();
        let reply = self.call_in(&asked, method.clone(), path, headers, body).await?;
        let named =
            reply.header("x-amz-bucket-region").and_then(|text| text.parse::<AwsRegion>().ok());
        let Some(own) = named.filter(|own| own.as_str() != asked && !reply.status.is_success())
        else {
            return Ok(reply);
        };
        *region() = own.to_string();
        self.call_in(own.as_str(), method, path, headers, body).await
    }

    /// Puts the bucket in the URL's path and not in its host, since bucket names often contain
    /// dots.
    async fn call_in(
        &self,
        region: &str,
        method: Method,
        path: &str,
        headers: &[(&str, String)],
        body: &[u8],
    ) -> Result<Reply, CallError> {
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
        let own_headers = || headers.iter().map(|(name, value)| (*name, value.as_str()));
        let signed = || {
            let parameters = v4::SigningParams::builder()
                .identity(&identity)
                .region(region)
                .name("s3")
                .time(SystemTime::now())
                .settings(settings);
            let request = SignableRequest::new(
                method.as_str(),
                &url,
                own_headers(),
                SignableBody::Bytes(body),
            )
            .ok()?;
            Some(sign(request, &parameters.build().ok()?.into()).ok()?.into_parts().0)
        };
        let instructions = signed()
            .ok_or_else(|| CallError::Failed(format!("cannot sign a request for {url:?}")))?;
        let mut request = self.http.request(method.clone(), &url).timeout(self.timeout);
        for (name, value) in own_headers().chain(instructions.headers()) {
            request = request.header(name, value);
        }
        Reply::to(if body.is_empty() { request } else { request.body(body.to_vec()) }).await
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

fn read<T: DeserializeOwned>(reply: &Reply, root: &str, permission: &str) -> Result<T, CallError> {
    let xml = str::from_utf8(&reply.body).ok().filter(|_| reply.status.is_success());
    xml.and_then(|xml| parse_xml(xml, root)).ok_or_else(|| failure(reply, permission))
}

/// Returns only the error's code, because its message can quote the signed request.
fn error_code(reply: &Reply) -> Option<String> {
    parse_xml(str::from_utf8(&reply.body).ok()?, "Error").map(|Fault { code }| printable(&code))
}

fn failure(reply: &Reply, permission: &str) -> CallError {
    let said =
        reply.failure().replace("()", &format!("({})", error_code(reply).unwrap_or_default()));
    CallError::Failed(if reply.status == StatusCode::FORBIDDEN {
        format!("{said}; this needs {permission}")
    } else {
        said
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recorded::Recorded;

    #[test]
    fn a_recorded_page_gives_its_objects_and_the_token_of_the_next() {
        let Some(aws) = Recorded::of("aws") else { return };
        let reply = aws.reply(200, "s3-list-objects-v2.xml");
        let page: Page = read(&reply, "ListBucketResult", "s3:ListBucket").unwrap();
        let line = |one: &Object| format!("{} {} {}", one.last_modified, one.size, one.name);
        assert_eq!(
            Vec::from_iter(page.contents.iter().map(line)),
            [
                "2020-01-27T20:56:51Z 386910 0431cddc-a418-4a79-a34d-6c041394e8e4/\
                 a6ddcc84-8e4d-4c68-885c-2d51168eec97.FPKM-UQ.txt.gz",
                "2020-01-27T20:56:50Z 388349 04a0a508-459a-4758-ac40-c3e8cb966683/\
                 30520ecd-c6bd-4039-9b1a-d3f999235598.FPKM-UQ.txt.gz",
                "2020-01-27T20:56:51Z 396626 0541851c-ac0c-496e-93d2-3c03921fa6bd/\
                 c92f3dc4-24ea-457b-b90a-d6d599b14a73.rna_seq.star_gene_counts.tsv.gz",
            ]
        );
        assert!(page.is_truncated);
        assert_eq!(
            page.next_continuation_token.unwrap(),
            "1SL9nYFaimMAwnR9dJnF4M5NMfm3Em6/ClPUVLEH3GOSw5yjeI+wCBLj3THB8DuJSUFhKNy5cGK5QBb/SvE+\
             MKMZurarr0ZhOhQae2SQ8B4QQPkqQHKp9MeJXsYe4UH8/okpqJUZNS2AQt7gXrz7mFdIJXPuSckj02e06tvx\
             ZAOkHu7ER4xTJ+odI774K2xB+pcD3H0pqTUt+TebzB83BzA=="
        );
    }
}
