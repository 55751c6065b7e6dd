//! The three ways to a kubelet's credentials. Every name in them comes from an `Admitted`.
//!
//! What `prepare` makes stays in this process, so a join that loses the ledger's swap gets nothing.
//! Each later step takes a receipt from the audit log.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use nodeproof_audit::{JoinIntent, JoinResult, Receipt};
use nodeproof_config::{Config, Method, Validity};
use nodeproof_decision::{Admitted, Certificate, Refusal, SHORTEST_LIFETIME, Token, Usage};
use nodeproof_kubernetes::Cluster;
use nodeproof_pki::{Authorities, Authority, ClusterCa, to_pem};
use nodeproof_protocol::message::{Grant, Node};
use nodeproof_protocol::{BootstrapToken, Fingerprint, PublicKey};
use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, PublicKeyData, SanType,
    SignatureAlgorithm,
};
use rustls::pki_types::CertificateDer;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// By default controller-manager signs 20 requests a second. With more in flight, they would all time
/// out together.
const REQUESTS_AT_ONCE: usize = 32;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Issuer {
    way: Backend,
    validity: Validity,
    serving_lifetime: Option<Duration>,
    pub cluster_ca: Vec<CertificateDer<'static>>,
    join_ca_pins: Vec<Fingerprint>,
}

enum Backend {
    Direct(Arc<Authority>),
    Csr(Cluster, Arc<Semaphore>),
    Token(Cluster, Duration),
}

/// Credentials that have not left this process. Turning them into a `Grant` takes an audit receipt.
#[derive(Default)]
pub(super) struct Credentials {
    client_pem: Option<String>,
    serving_pem: Option<String>,
    token: Option<(BootstrapToken, Timestamp)>,
    /// The details of the certificates that the ledger and the audit log store.
    certificates: Vec<Certificate>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl Issuer {
    pub fn new(config: &Config, authorities: Authorities, cluster: Option<&Cluster>) -> Self {
        let ClusterCa { bundle, signer, .. } = authorities.cluster;
        let way = match (&config.issuing.method, signer, cluster.cloned()) {
            (Method::Direct(_), Some(signer), _) => Backend::Direct(signer),
            (Method::Csr, _, Some(cluster)) => {
                Backend::Csr(cluster, Semaphore::new(REQUESTS_AT_ONCE).into())
            }
            (Method::Token { lifetime }, _, Some(cluster)) => Backend::Token(cluster, *lifetime),
            _ => unreachable!("a valid config has a key or a cluster for its issuer"),
        };
        let (validity, serving_lifetime) = (
            config.validity,
            config.issuing.join_gives_serving.then_some(config.issuing.serving_lifetime),
        );
        Self {
            way,
            validity,
            serving_lifetime,
            cluster_ca: bundle,
            join_ca_pins: authorities.join.pins(),
        }
    }

    /// Returns whether Kubernetes does the signing. In that case the certificates can be read from
    /// the cluster even if the verifier's reply is never sent.
    pub(super) fn signs_through_kubernetes(&self) -> bool {
        matches!(self.way, Backend::Csr(..))
    }

    /// Returns the lifetime of a client certificate.
    pub fn lifetime(&self) -> Duration {
        self.validity.lifetime
    }

    /// Returns the lifetime of a client certificate if kubelets request their own, and otherwise
    /// `None`.
    pub fn kubelet_lifetime(&self) -> Option<Duration> {
        matches!(self.way, Backend::Token(..))
            .then(|| self.validity.lifetime.max(SHORTEST_LIFETIME))
    }

    pub(super) async fn prepare(&self, admitted: &Admitted) -> Result<Credentials, Refusal> {
        let mut credentials = Credentials::default();
        match &self.way {
            Backend::Direct(ca) => {
                for (usage, lifetime) in self.wanted() {
                    let der = sign(ca, admitted, usage, Validity { lifetime, ..self.validity });
                    let der =
                        der.map_err(|cause| Refusal::Unavailable(format!("cannot sign: {cause}")))?;
                    if usage == Usage::Serving && !ca.is_within_constraints(&der) {
                        let node = &admitted.node().name;
                        tracing::warn!(%node, "its serving certificate is outside the cluster CA's name constraints, so no client will verify it");
                    }
                    credentials.add(usage, &der, &ca.intermediates)?;
                }
            }
            Backend::Csr(_, permits) => {
                self.wanted().try_for_each(|(usage, _)| admitted.request(usage).map(drop))?;
                let permit =
                    tokio::time::timeout(QUEUE_TIMEOUT, permits.clone().acquire_owned()).await;
                let busy =
                    |_| Refusal::RateLimited("too many joins wait for Kubernetes' signer".into());
                credentials._permit = permit.map_err(busy)?.ok();
            }
            Backend::Token(..) if admitted.needs_no_token() => {}
            Backend::Token(_, lifetime) => {
                credentials.token = Some((BootstrapToken::fresh(), admitted.at() + *lifetime))
            }
        }
        Ok(credentials)
    }

    /// Does nothing unless Kubernetes is the signer.
    pub(super) async fn sign_through_kubernetes(
        &self,
        receipt: Receipt<JoinIntent<'_>>,
        credentials: &mut Credentials,
    ) -> Result<(), Refusal> {
        if let Backend::Csr(cluster, _) = &self.way {
            for (usage, lifetime) in self.wanted() {
                credentials.add(
                    usage,
                    &cluster.sign(&receipt, usage, lifetime).await?.into(),
                    &[],
                )?;
            }
        }
        Ok(())
    }

    pub(super) async fn grant(
        &self,
        receipt: Receipt<JoinResult<'_>>,
        credentials: Credentials,
    ) -> Result<Grant, Refusal> {
        let admitted = receipt.decision().admitted;
        if let (Backend::Token(cluster, _), Some((token, until))) = (&self.way, &credentials.token)
        {
            if let Some(earlier) = admitted.earlier_token() {
                cluster.delete_token(&earlier.id).await?;
            }
            cluster.create_token(&receipt, token, *until).await?;
        }
        let (bootstrap_token, token_expiry) = credentials.token.unzip();
        let client_expiry = credentials.certificates.first().map(|client| client.expires_at);
        Ok(Grant {
            client_certificate: credentials.client_pem,
            bootstrap_token,
            serving_certificate: credentials.serving_pem,
            cluster_ca: to_pem(&self.cluster_ca),
            join_ca_pins: self.join_ca_pins.clone(),
            refused_labels: admitted.refused_labels().to_vec(),
            adopted: admitted.keeps_certificate(),
            attested: admitted.tpm().is_some(),
            rejoin_by: admitted.join_by(),
            external_cloud_provider: admitted.has_controller_manager(),
            issued_at: admitted.at(),
            expires_at: client_expiry
                .or(token_expiry)
                .or(admitted.join_by())
                .unwrap_or(admitted.at()),
            audit_id: receipt.id().clone(),
        })
    }

    /// Returns the certificates to issue, with the client certificate first.
    fn wanted(&self) -> impl Iterator<Item = (Usage, Duration)> {
        let serving = self.serving_lifetime.map(|lifetime| (Usage::Serving, lifetime));
        [(Usage::Client, self.validity.lifetime)].into_iter().chain(serving)
    }
}

impl Credentials {
    pub fn certificates(&self) -> &[Certificate] {
        &self.certificates
    }

    pub fn token(&self) -> Option<Token> {
        self.token
            .as_ref()
            .map(|(token, until)| Token { id: token.id().into(), expires_at: *until })
    }

    fn add(
        &mut self,
        usage: Usage,
        der: &CertificateDer<'static>,
        intermediates: &[CertificateDer<'static>],
    ) -> Result<(), Refusal> {
        let unreadable =
            || Refusal::Unavailable("the signer gave a certificate that cannot be read".into());
        self.certificates.push(Certificate::from_der(usage, der).ok_or_else(unreadable)?);
        let pem = if usage == Usage::Client { &mut self.client_pem } else { &mut self.serving_pem };
        *pem = Some(to_pem([der].into_iter().chain(intermediates)));
        Ok(())
    }
}

fn sign(
    ca: &Authority,
    admitted: &Admitted,
    usage: Usage,
    validity: Validity,
) -> Result<CertificateDer<'static>, String> {
    let (node, keys) = (admitted.node(), admitted.keys());
    let (key, purpose, names) = match usage {
        Usage::Client => (&keys.client, ExtendedKeyUsagePurpose::ClientAuth, Vec::new()),
        Usage::Serving => (&keys.serving, ExtendedKeyUsagePurpose::ServerAuth, names_of(node)?),
    };
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::OrganizationName, Node::KUBERNETES_GROUP);
    parameters.distinguished_name.push(DnType::CommonName, node.kubernetes_user());
    parameters.extended_key_usages = vec![purpose];
    parameters.subject_alt_names = names;
    ca.sign(parameters, &P256(key), validity, admitted.at())
}

fn names_of(node: &Node) -> Result<Vec<SanType>, String> {
    let names = node.dns_names.iter().map(|name| name.as_str().try_into().map(SanType::DnsName));
    let addresses = node.addresses.iter().map(|address| Ok(SanType::IpAddress(*address)));
    names.chain(addresses).collect::<Result<_, _>>().map_err(|error| error.to_string())
}

struct P256<'a>(&'a PublicKey);

impl PublicKeyData for P256<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0.point()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}
