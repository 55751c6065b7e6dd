//! Settings for rotating the audit log and for sending copies of it elsewhere.

use std::path::PathBuf;
use std::time::Duration;

use nodeproof_protocol::DnsName;
use nodeproof_system::Error;
use url::Url;

use crate::file::{self, File, LockMode};
use crate::yaml::{PathOr, Source, Spanned};
use crate::{DAY, MINUTE, SECOND, YEAR, aws};

/// The size is limited because a whole file is held in memory while it is uploaded to or downloaded
/// from an archive.
const MAX_SEGMENT_BYTES: u64 = 16 << 20;
/// This is a quarter of etcd's default quota.
const MAX_CLUSTER_BYTES: u64 = 512 << 20;

#[derive(Clone, PartialEq)]
pub struct Audit {
    pub replica: Option<DnsName>,
    pub segment_bytes: u64,
    pub segment_age: Duration,
    /// `None` keeps closed files forever.
    pub retention: Option<Duration>,
    /// The size limit of the copy in the cluster. Zero means no copy.
    pub cluster_bytes: u64,
    pub stdout: bool,
    pub webhook: Option<Webhook>,
    pub archive: Option<Archive>,
}

#[derive(Clone, PartialEq)]
pub struct Webhook {
    pub address: Address,
    pub token_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    allows_http: bool,
}

#[derive(Clone, PartialEq)]
pub enum Address {
    Url(Url),
    /// The URL is read from this file because the URL is itself a secret.
    InFile(PathBuf),
}

#[derive(Clone, PartialEq)]
pub struct Archive {
    /// The path has the form `BUCKET/` or `BUCKET/PREFIX/`.
    pub path: String,
    pub region: Option<String>,
    pub endpoint: Option<String>,
    pub lock: Option<LockMode>,
    pub keep_for: Duration,
    pub has_event_logs: bool,
}

impl Audit {
    pub(super) fn new(source: &Source, file: &File) -> Result<Self, Error> {
        let typed = match &file.audit {
            Some(Spanned { value: PathOr::Section(typed), .. }) => typed,
            _ => &file::Audit::default(),
        };
        let archive =
            typed.archive.as_ref().map(|typed| Archive::new(source, typed)).transpose()?;
        let size = |text: &Spanned<String>| {
            let problem = "audit.segment_size takes a size with its unit, from 1KiB to 16MiB";
            let bytes =
                bytes(&text.value).filter(|bytes| (1000..=MAX_SEGMENT_BYTES).contains(bytes));
            bytes.ok_or_else(|| source.error(text, problem))
        };
        let cluster_size = |text: &Spanned<String>| {
            let bytes = if text.value == "0" { Some(0) } else { bytes(&text.value) };
            let problem = "audit.cluster_size takes 0, or a size with its unit, up to 512MiB";
            bytes
                .filter(|bytes| *bytes <= MAX_CLUSTER_BYTES)
                .ok_or_else(|| source.error(text, problem))
        };
        // Only closed files are archived, so records in the open file are lost if the machine is.
        // Files are therefore closed sooner when there is an archive.
        let usual_age = if archive.is_some() { MINUTE * 10 } else { DAY };
        Ok(Self {
            replica: typed.replica.clone(),
            segment_bytes: typed.segment_size.as_ref().map_or(Ok(MAX_SEGMENT_BYTES), size)?,
            segment_age: source
                .duration("audit.segment_age", &typed.segment_age, SECOND..=YEAR)?
                .unwrap_or(usual_age),
            retention: source.duration("audit.retention", &typed.retention, SECOND..=YEAR * 100)?,
            cluster_bytes: typed.cluster_size.as_ref().map_or(Ok(32 << 20), cluster_size)?,
            stdout: typed.stdout == Some(true),
            webhook: typed.webhook.as_ref().map(|typed| Webhook::new(source, typed)).transpose()?,
            archive,
        })
    }
}

impl Webhook {
    fn new(
        source: &Source,
        at @ Spanned { value: typed, .. }: &Spanned<file::AuditWebhook>,
    ) -> Result<Self, Error> {
        let allows_http = typed.insecure_http == Some(true);
        let resolve = |path: &Option<PathBuf>| path.as_ref().map(|path| source.resolve(path));
        let address = match (&typed.url, resolve(&typed.url_file)) {
            (Some(url), None) => Address::Url(
                webhook_url(&url.value, allows_http)
                    .map_err(|problem| source.error(url, problem))?,
            ),
            (None, Some(path)) => Address::InFile(path),
            _ => return Err(source.error(at, "audit.webhook needs one of url and url_file")),
        };
        Ok(Self {
            address,
            token_file: resolve(&typed.token_file),
            ca_file: resolve(&typed.ca_file),
            allows_http,
        })
    }

    pub fn url(&self) -> Result<Url, Error> {
        match &self.address {
            Address::Url(url) => Ok(url.clone()),
            Address::InFile(path) => {
                let text =
                    nodeproof_system::text::read(path).map_err(|cause| Error::file(path, cause))?;
                webhook_url(&text, self.allows_http).map_err(|problem| Error::file(path, problem))
            }
        }
    }
}

fn webhook_url(text: &str, allows_http: bool) -> Result<Url, &'static str> {
    let url = Url::parse(text.trim()).map_err(|_| "write a URL like https://HOST/PATH")?;
    match url.scheme() {
        "https" => Ok(url),
        "http" if allows_http => Ok(url),
        _ => Err("use https; or, for a receiver on this host, say `insecure_http: true`"),
    }
}

impl Archive {
    fn new(source: &Source, typed: &file::Archive) -> Result<Self, Error> {
        let usual =
            Self::at(&typed.url.value).map_err(|problem| source.error(&typed.url, problem))?;
        let endpoint = |text: &Spanned<String>| {
            aws::endpoint(&text.value, typed.insecure_http == Some(true))
                .map_err(|problem| source.error(text, problem))
        };
        Ok(Self {
            region: typed.region.clone(),
            endpoint: typed.endpoint.as_ref().map(endpoint).transpose()?.map(String::from),
            lock: typed.lock,
            keep_for: source
                .duration("audit.archive.keep_for", &typed.keep_for, DAY..=YEAR * 100)?
                .unwrap_or(usual.keep_for),
            has_event_logs: typed.event_logs != Some(false),
            ..usual
        })
    }

    /// Returns the archive at `url`, with the default for every other setting.
    pub fn at(url: &str) -> Result<Self, &'static str> {
        let is_plain = |part: &str| {
            !part.trim_matches('.').is_empty()
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let path = url.strip_prefix("s3://").map(|path| path.trim_end_matches('/'));
        let path = path.filter(|path| path.split('/').all(is_plain));
        let path =
            path.ok_or("write s3://BUCKET/PATH, with only letters, digits, '-', '_' and '.'")?;
        Ok(Self {
            path: format!("{path}/"),
            region: None,
            endpoint: None,
            lock: None,
            keep_for: DAY * 365,
            has_event_logs: true,
        })
    }
}

fn bytes(text: &str) -> Option<u64> {
    let (number, unit) = text.trim().split_at(text.trim().find(|c: char| !c.is_ascii_digit())?);
    let unit = match unit.trim().to_lowercase().trim_end_matches('b') {
        "k" => 1000,
        "ki" => 1 << 10,
        "m" => 1_000_000,
        "mi" => 1 << 20,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(unit)
}
