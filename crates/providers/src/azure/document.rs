//! Verifies Azure's attested document. Its signer chains to the public web's root CAs, from which
//! anyone can get a certificate, so security rests entirely on checking the signer's name.

use std::net::IpAddr;
use std::sync::OnceLock;

use nodeproof_decision::Refusal;
use nodeproof_protocol::printable;
use rustls_pki_types::{CertificateDer, TrustAnchor, UnixTime};
use serde::Deserialize;
use webpki::{EndEntityCert, KeyUsage};

use super::repository::{Repository, issuer_of};
use crate::lookup::{Http, Problem, Settings};
use crate::pkcs7::{Hash, Signed, rsa_key};

/// A chain needs the issuing CA and a cross-signed root. Two more hops are spare.
const MAX_HOPS: usize = 4;

type Der = CertificateDer<'static>;

pub struct Signers {
    domain: String,
    own_roots: Vec<Der>,
    roots: OnceLock<Vec<TrustAnchor<'static>>>,
    /// An intermediate is trusted only if it chains to a root.
    intermediates: Vec<Der>,
    repository: Repository,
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
            intermediates: settings.certificates("intermediates")?,
            repository: Repository::new(settings)?,
        })
    }

    /// Verifies the document. Its timestamps are not read, because the nonce ties it to this
    /// session.
    pub async fn verify(
        &self,
        http: &Http,
        pkcs7: &[u8],
        nonce: &str,
        source: IpAddr,
        now: UnixTime,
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
        let known = others.into_iter().map(Der::from).chain(self.intermediates.clone()).collect();
        self.check_chain(http, &leaf, known, source, now).await.map(|()| attested)
    }

    /// Checks the signer's chain. A chain that reaches no trusted root gives a retryable error:
    /// Azure may have changed its root or renewed an intermediate, and the operator can add the new
    /// certificate.
    async fn check_chain(
        &self,
        http: &Http,
        leaf: &EndEntityCert<'_>,
        mut known: Vec<Der>,
        source: IpAddr,
        now: UnixTime,
    ) -> Result<(), Refusal> {
        let roots = self.roots.get_or_init(|| {
            let all = rustls_native_certs::load_native_certs()
                .certs
                .into_iter()
                .chain(self.own_roots.clone());
            all.filter_map(|root| Some(webpki::anchor_from_trusted_cert(&root).ok()?.to_owned()))
                .collect()
        });
        let (mut top, mut hops) = (leaf.der().into_owned(), 0..MAX_HOPS);
        loop {
            let algorithms = webpki::ALL_VERIFICATION_ALGS;
            let kind = match leaf.verify_for_usage(
                algorithms,
                roots,
                &known,
                now,
                KeyUsage::server_auth(),
                None,
                None,
            ) {
                Ok(_) => return Ok(()),
                Err(webpki::Error::UnknownIssuer) => "unknown",
                Err(webpki::Error::CertExpired { .. }) => "expired or unknown",
                Err(error) => {
                    return Err(bad(&format!("has a signer whose chain is refused: {error}")));
                }
            };
            let (issuer, file) = issuer_of(&top).unwrap_or_default();
            let unknown = |cause: &str| {
                Refusal::CloudUnavailable(printable(&format!(
                    "the signer's chain ends at the {kind} issuer {issuer:?}{cause}; if that is Azure's, add it to roots or intermediates"
                )))
            };
            let file = file.filter(|_| hops.next().is_some()).ok_or_else(|| unknown(""))?;
            top = self
                .repository
                .get(http, file, source)
                .await
                .map_err(|error| unknown(&format!(" ({error})")))?;
            known.push(top.clone());
        }
    }
}

fn bad(problem: &str) -> Refusal {
    Refusal::BadEvidence(format!("the attested document {problem}"))
}

#[cfg(test)]
mod tests;
