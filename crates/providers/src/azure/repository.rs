//! Fetches intermediate certificates from Microsoft's repository. Anyone can present a certificate
//! that names a file there, so each answer is cached, and each source address has a low rate limit
//! for fetches.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use nodeproof_ratelimit::{KeyedRateLimiter, RateLimiter, Source};
use rustls_pki_types::CertificateDer;
use tokio::sync::OnceCell;
use tokio::time::Instant;
use x509_parser::extensions::{GeneralName, ParsedExtension};

use crate::CallError;
use crate::lookup::{Http, Problem, Reply, Settings};

/// The verifier follows a certificate's issuer URL only if it points here.
const PUBLISHED_AT: &str = "www.microsoft.com/pkiops/certs/";
/// These two lifetimes and the rate limit on fetches bound the size of the cache.
const KEEP_FOR: Duration = Duration::from_secs(3600);
const KEEP_FAILURE_FOR: Duration = Duration::from_secs(10);

type Fetched = Result<CertificateDer<'static>, CallError>;
/// A cache entry, with the time at which the file was first requested.
type File = (Instant, Arc<OnceCell<Fetched>>);

pub struct Repository {
    url: String,
    files: Mutex<HashMap<String, File>>,
    all: RateLimiter,
    sources: KeyedRateLimiter<Source>,
}

impl Repository {
    pub fn new(settings: &Settings) -> Result<Self, Problem> {
        Ok(Self {
            url: settings.url_or(
                "intermediates_endpoint",
                &format!("https://{}", PUBLISHED_AT.trim_end_matches('/')),
            )?,
            files: Mutex::default(),
            all: RateLimiter::new(Duration::from_millis(500), 20),
            sources: KeyedRateLimiter::new(Duration::from_secs(15), 4),
        })
    }

    /// Creates a repository that has only these files. It has no URL, so it can fetch no others.
    #[cfg(test)]
    pub fn with_cached_files<const N: usize>(files: [(&str, CertificateDer<'static>); N]) -> Self {
        let held =
            |(file, der): (&str, _)| (file.into(), (Instant::now(), Arc::new(Ok(der).into())));
        let files = Mutex::new(files.map(held).into());
        Self { url: String::new(), files, ..Self::new(&Settings::default()).unwrap() }
    }

    pub async fn get(&self, http: &Http, file: String, source: IpAddr) -> Fetched {
        let cell = {
            let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
            files.retain(|_, (since, cell)| match cell.get() {
                Some(fetched) => {
                    since.elapsed() < if fetched.is_ok() { KEEP_FOR } else { KEEP_FAILURE_FOR }
                }
                None => Arc::strong_count(cell) > 1,
            });
            files.entry(file.clone()).or_insert_with(|| (Instant::now(), Arc::default())).1.clone()
        };
        // A rate limit error is not cached, so another caller can still fetch the file.
        let fetch = async || {
            let spent =
                |_| CallError::Throttled("too many certificates were fetched just now".into());
            self.sources.of(source.into()).acquire(Duration::ZERO).await.map_err(spent)?;
            self.all.acquire(Duration::ZERO).await.map_err(spent)?;
            Ok(self.fetch(http, &file).await)
        };
        cell.get_or_try_init(fetch).await.and_then(Clone::clone)
    }

    async fn fetch(&self, http: &Http, file: &str) -> Fetched {
        let reply = Reply::to(http.client()?.get(format!("{}/{file}", self.url))).await?;
        let is_certificate =
            reply.status.is_success() && x509_parser::parse_x509_certificate(&reply.body).is_ok();
        if is_certificate { Ok(reply.body.into()) } else { Err(CallError::Failed(reply.failure())) }
    }
}

/// Returns the name of a certificate's issuer, and the issuer's file name if Microsoft publishes
/// it.
pub fn issuer_of(der: &[u8]) -> Option<(String, Option<String>)> {
    let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
    let places =
        certificate.extensions().iter().flat_map(|extension| match extension.parsed_extension() {
            ParsedExtension::AuthorityInfoAccess(access) => access.accessdescs.as_slice(),
            _ => &[],
        });
    let file = places.into_iter().find_map(|place| match place.access_location {
        GeneralName::URI(url) => published_file(url),
        _ => None,
    });
    Some((certificate.issuer().to_string(), file))
}

fn published_file(url: &str) -> Option<String> {
    let file =
        url.strip_prefix("http://").or(url.strip_prefix("https://"))?.strip_prefix(PUBLISHED_AT)?;
    let is_plain =
        file.replace("%20", " ").chars().all(|c| c.is_ascii_alphanumeric() || " -_.()".contains(c));
    (is_plain && file.ends_with(".crt")).then(|| file.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_can_point_only_at_a_file_in_microsoft_s_repository() {
        let file = "Microsoft%20TLS%20RSA%20Root%20G2%20-%20xsign.crt";
        assert_eq!(published_file(&format!("http://{PUBLISHED_AT}{file}")).unwrap(), file);
        for path in ["../../a.crt", "%2e%2e%2fa.crt", "a?b.crt", "a#.crt", "..\\a.crt", "a.html"] {
            assert_eq!(published_file(&format!("http://{PUBLISHED_AT}{path}")), None, "{path}");
        }
        assert_eq!(published_file("http://www.microsoft.com.example/pkiops/certs/a.crt"), None);
    }
}
