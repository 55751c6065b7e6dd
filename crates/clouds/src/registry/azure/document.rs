//! The attested document. Its signer chains to the public web's roots, under which anyone can get a
//! certificate: so the signer's name is the whole of the security.

use std::sync::{OnceLock, PoisonError, RwLock};
use std::time::Duration;

use nodeproof_decision::Refusal;
use nodeproof_protocol::printable;
use rustls_pki_types::{CertificateDer, TrustAnchor, UnixTime};
use serde::Deserialize;
use tokio::sync::Mutex;
use webpki::{EndEntityCert, KeyUsage};
use x509_parser::extensions::{GeneralName, ParsedExtension};

use crate::CallError;
use crate::lookup::{Http, Problem, Reply, Settings};
use crate::pace::Pacer;
use crate::pkcs7::{Hash, Signed, rsa_key};

/// The only place that a certificate can send the verifier to.
const PUBLISHED_AT: &str = "www.microsoft.com/pkiops/certs/";
/// The issuing CA, a cross-signed root, and two to spare.
const MAX_HOPS: usize = 4;
const MAX_LEARNED: usize = 64;
const FETCH_PATIENCE: Duration = Duration::from_secs(12);

type Der = CertificateDer<'static>;

pub struct Signers {
    domain: String,
    own_roots: Vec<Der>,
    roots: OnceLock<Vec<TrustAnchor<'static>>>,
    /// The config's, and those that were fetched and led to a root. None is trusted by itself.
    intermediates: RwLock<Vec<Der>>,
    repository: String,
    /// Anyone can bring a certificate that names an issuer, so fetches are few, and one at a time.
    fetches: Mutex<Pacer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attested {
    pub subscription_id: String,
    pub vm_id: String,
    nonce: String,
}

impl Signers {
    pub fn new(settings: &Settings, domain: &str) -> Result<Self, Problem> {
        Ok(Self {
            domain: domain.into(),
            own_roots: settings.certificates("roots")?,
            roots: OnceLock::new(),
            intermediates: settings.certificates("intermediates")?.into(),
            repository: settings.url_or(
                "intermediates_endpoint",
                &format!("https://{}", PUBLISHED_AT.trim_end_matches('/')),
            )?,
            fetches: Pacer::new(Duration::from_secs(2), 2 * MAX_HOPS as u32).into(),
        })
    }

    /// The document's times are not read: its nonce is of this session.
    pub async fn verify(
        &self,
        http: &Http,
        pkcs7: &[u8],
        nonce: &str,
    ) -> Result<Attested, Refusal> {
        let signed = Signed::parse(pkcs7).map_err(bad)?;
        let (signer, others) =
            signed.certificates().ok_or_else(|| bad("lacks its signer's certificate"))?;
        let content = signed.content.as_ref().ok_or_else(|| bad("has no content"))?;
        signed
            .verify(content, rsa_key(&signer).as_slice(), Hash::Sha256)
            .map_err(|_| bad("does not match its signature"))?;
        let attested: Attested = serde_json::from_slice(content).map_err(|_| bad("names no VM"))?;
        if attested.nonce != nonce {
            return Err(bad("is for another session"));
        }

        let signer = Der::from(signer);
        let leaf =
            EndEntityCert::try_from(&signer).map_err(|_| bad("has a malformed certificate"))?;
        let under = format!(".{}", self.domain);
        if !leaf.valid_dns_names().any(|name| name == self.domain || name.ends_with(&under)) {
            return Err(bad(&format!("is not signed by {}", self.domain)));
        }
        let others: Vec<_> = others.into_iter().map(Der::from).collect();
        if !self.chains(&leaf, &others)? {
            let late = |_| {
                Err(Refusal::CloudUnavailable(
                    "the signer's issuers were not fetched in time".into(),
                ))
            };
            tokio::time::timeout(FETCH_PATIENCE, self.fetch_chain(http, &leaf, others))
                .await
                .unwrap_or_else(late)?;
        }
        Ok(attested)
    }

    /// `false` if an issuer is unknown.
    fn chains(&self, leaf: &EndEntityCert, brought: &[Der]) -> Result<bool, Refusal> {
        let roots = self.roots.get_or_init(|| {
            let all = rustls_native_certs::load_native_certs()
                .certs
                .into_iter()
                .chain(self.own_roots.clone());
            all.filter_map(|root| Some(webpki::anchor_from_trusted_cert(&root).ok()?.to_owned()))
                .collect()
        });
        let all =
            [brought, &self.intermediates.read().unwrap_or_else(PoisonError::into_inner)].concat();
        match leaf.verify_for_usage(
            webpki::ALL_VERIFICATION_ALGS,
            roots,
            &all,
            UnixTime::now(),
            KeyUsage::server_auth(),
            None,
            None,
        ) {
            Ok(_) => Ok(true),
            Err(webpki::Error::UnknownIssuer) => Ok(false),
            Err(error) => Err(bad(&format!("has a signer whose chain is refused: {error}"))),
        }
    }

    /// A chain that ends nowhere is no final no: Azure may have changed its root, and the operator
    /// can add that.
    async fn fetch_chain(
        &self,
        http: &Http,
        leaf: &EndEntityCert<'_>,
        brought: Vec<Der>,
    ) -> Result<(), Refusal> {
        let (pacer, mut fetched) = (self.fetches.lock().await, Vec::new());
        while !self.chains(leaf, &[&brought[..], &fetched].concat())? {
            let (issuer, file) =
                issuer_of(fetched.last().unwrap_or(&leaf.der())).unwrap_or_default();
            let unknown = |cause: &str| {
                Refusal::CloudUnavailable(printable(&format!(
                    "the signer's chain ends at the unknown issuer {issuer:?}{cause}; if that is Azure's, add it to roots or intermediates"
                )))
            };
            let file = file.filter(|_| fetched.len() < MAX_HOPS).ok_or_else(|| unknown(""))?;
            pacer
                .turn(Duration::ZERO)
                .await
                .map_err(|_| unknown(", and too many were fetched just now"))?;
            fetched.push(
                self.fetch(http, &file).await.map_err(|error| unknown(&format!(" ({error})")))?,
            );
        }
        let mut known = self.intermediates.write().unwrap_or_else(PoisonError::into_inner);
        fetched.retain(|der| !known.contains(der) && known.len() < MAX_LEARNED);
        known.extend(fetched);
        Ok(())
    }

    async fn fetch(&self, http: &Http, file: &str) -> Result<Der, CallError> {
        let reply = Reply::to(http.client()?.get(format!("{}/{file}", self.repository))).await?;
        let is_certificate =
            reply.status.is_success() && x509_parser::parse_x509_certificate(&reply.body).is_ok();
        if is_certificate { Ok(reply.body.into()) } else { Err(CallError::Failed(reply.failure())) }
    }
}

/// Its name, and its file if Microsoft publishes that.
fn issuer_of(der: &[u8]) -> Option<(String, Option<String>)> {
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

fn bad(problem: &str) -> Refusal {
    Refusal::BadEvidence(format!("the attested document {problem}"))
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
