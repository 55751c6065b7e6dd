//! Loads the two CAs. The join CA signs only verifiers' certificates, and the cluster CA only
//! kubelets'.

mod authority;
mod issuer_name;
mod key;
mod kms;
pub mod kops;
mod pkcs11;
mod tls;

use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use nodeproof_config::certificates::{certificates_in, read_certificates};
use nodeproof_config::{Config, KeyLocation, Kubernetes, Method};
use nodeproof_kubernetes::Cluster;
use nodeproof_protocol::Fingerprint;
use nodeproof_system::tls::pin_of;
use rustls::pki_types::CertificateDer;

pub use self::authority::{Authority, generate, serial};
use self::key::CaKey;
pub use self::tls::{RenewingCertificate, server_config, server_crypto};
use nodeproof_system::Error;

#[derive(Clone)]
pub struct Authorities {
    pub join: Arc<Authority>,
    pub cluster: ClusterCa,
    /// This is the join CA, unless the webhooks have a CA of their own.
    pub webhooks: Arc<Authority>,
}

#[derive(Clone)]
pub struct ClusterCa {
    pub bundle: Vec<CertificateDer<'static>>,
    pub expires_at: Timestamp,
    /// This is set only if the verifier signs certificates itself.
    pub signer: Option<Arc<Authority>>,
}

impl Authorities {
    pub async fn load(config: &Config, cluster: Option<&Cluster>) -> Result<Self, Error> {
        let join = join_ca(config, cluster).await?;
        Self::checked(config, cluster, join, cluster_ca(config, cluster).await?).await
    }

    /// A PKCS#11 module can be opened only once in a process, so its key is kept.
    pub async fn reload(&self, config: &Config, cluster: Option<&Cluster>) -> Result<Self, Error> {
        let Method::Direct(KeyLocation::Pkcs11(_)) = config.issuing.method else {
            return Self::load(config, cluster).await;
        };
        let path = &config.paths.cluster_ca.cert;
        if read_certificates(path)? != self.cluster.bundle {
            return Err(Error::file(
                path,
                "with a key in PKCS#11, a change of this file needs a restart",
            ));
        }
        Self::checked(config, cluster, join_ca(config, cluster).await?, self.cluster.clone()).await
    }

    async fn checked(
        config: &Config,
        access: Option<&Cluster>,
        join: Authority,
        cluster: ClusterCa,
    ) -> Result<Self, Error> {
        access.map_or(Ok(()), |access| cluster.check_matches_kubeconfig(access))?;
        // Nodes have a CA pin for every certificate in the join CA's file. If one of those CAs also
        // signed for kubelets, a node's serving certificate could pass for a verifier's.
        if join.pins().iter().any(|pin| pins_of(&cluster.bundle).contains(pin)) {
            let problem = "the join CA shares a key with the cluster's CA, so a node could pose as the \
                           verifier. Use a join CA of its own, such as `nodeproof init` makes";
            return Err(Error::Usage(problem.into()));
        }
        let name = config.policy.cluster.verifier_name();
        if !join.may_certify(&name) {
            return Err(Error::Usage(format!(
                "the join CA's name constraints forbid {name}, so no agent would trust a verifier. Use a \
                 join CA of its own, such as `nodeproof init` makes"
            )));
        }
        let join = Arc::new(join);
        let webhooks =
            match config.kubernetes.as_ref().and_then(Kubernetes::webhook_ca_secret).zip(access) {
                Some((secret, access)) => in_secret(access, &secret).await?.into(),
                None => join.clone(),
            };
        Ok(Self { join, cluster, webhooks })
    }
}

impl ClusterCa {
    pub fn pins(&self) -> Vec<Fingerprint> {
        pins_of(&self.bundle)
    }

    /// Checks that the bundle includes one of the kubeconfig's CAs. Nodes verify the API server
    /// against this bundle, so a wrong bundle would break each node at its next renewal.
    fn check_matches_kubeconfig(&self, cluster: &Cluster) -> Result<(), Error> {
        let known: Vec<_> = cluster.ca().iter().filter_map(|der| pin_of(der)).collect();
        if known.is_empty() || pins_of(&self.bundle).iter().any(|pin| known.contains(pin)) {
            return Ok(());
        }
        let problem = "cluster_ca.cert has none of the CAs in the kubeconfig, so nodes could not check \
                       the API server. Use the cluster's own CA, or add that one to the file";
        Err(Error::Usage(problem.into()))
    }
}

pub async fn join_ca(config: &Config, cluster: Option<&Cluster>) -> Result<Authority, Error> {
    let secret = config.kubernetes.as_ref().and_then(|kubernetes| kubernetes.join_ca_secret());
    match secret.zip(cluster) {
        Some((secret, cluster)) => in_secret(cluster, &secret).await,
        None => Authority::load(&config.paths.join_ca),
    }
}

pub async fn in_secret(
    cluster: &Cluster,
    (namespace, name): &(String, String),
) -> Result<Authority, Error> {
    let origin = format!("the Secret {namespace}/{name}");
    let (certificates, key) = cluster.tls_secret(namespace, name).await?.ok_or_else(|| {
        Error::Usage(format!(
            "{origin} is missing, or lacks tls.crt or tls.key. Run: kubectl -n {namespace} create \
             secret tls {name} --cert join-ca.crt --key join-ca.key"
        ))
    })?;
    let origin = Path::new(&origin);
    Authority::new(origin, certificates_in(origin, &certificates)?, CaKey::from_pem(origin, &key)?)
}

async fn cluster_ca(config: &Config, cluster: Option<&Cluster>) -> Result<ClusterCa, Error> {
    let files = &config.paths.cluster_ca;
    let bundle = match cluster.filter(|_| config.issuing.takes_ca_from_kubeconfig) {
        Some(cluster) => cluster.ca().iter().cloned().map(CertificateDer::from).collect(),
        None => read_certificates(&files.cert)?,
    };
    let Method::Direct(place) = &config.issuing.method else {
        let expiry = |der: &CertificateDer| {
            Some(x509_parser::parse_x509_certificate(der).ok()?.1.validity.not_after.timestamp())
        };
        let expires_at =
            bundle.iter().filter_map(expiry).max().and_then(|at| Timestamp::from_second(at).ok());
        let unknown = || {
            Error::Usage("no certificate of the cluster's CA is known; set cluster_ca.cert".into())
        };
        return Ok(ClusterCa { expires_at: expires_at.ok_or_else(unknown)?, bundle, signer: None });
    };
    let key = match place {
        KeyLocation::File => CaKey::load(&files.key)?,
        KeyLocation::Pkcs11(place) => CaKey::remote(pkcs11::Token::open(place)?, &bundle)?,
        KeyLocation::AwsKms { key, region, endpoint } => {
            CaKey::remote(kms::open(key, region, endpoint.as_ref()).await?, &bundle)?
        }
    };
    let signer = Authority::new(&files.cert, bundle.clone(), key)?;
    Ok(ClusterCa { bundle, expires_at: signer.expires_at, signer: Some(signer.into()) })
}

/// Returns one CA pin for each distinct key in the bundle.
pub fn pins_of(bundle: &[CertificateDer]) -> Vec<Fingerprint> {
    let mut pins = Vec::new();
    for pin in bundle.iter().filter_map(|der| pin_of(der)) {
        if !pins.contains(&pin) {
            pins.push(pin);
        }
    }
    pins
}

/// Returns a new key in PEM, and a request in DER for a client certificate of `user` in `group`.
pub fn client_request(user: &str, group: &str) -> Result<(String, Vec<u8>), rcgen::Error> {
    let (key, mut parameters) = (new_key()?, rcgen::CertificateParams::default());
    parameters.distinguished_name = rcgen::DistinguishedName::new();
    parameters.distinguished_name.push(rcgen::DnType::OrganizationName, group);
    parameters.distinguished_name.push(rcgen::DnType::CommonName, user);
    Ok((key.serialize_pem(), parameters.serialize_request(&key)?.der().to_vec()))
}

/// Generates a P-256 key. rcgen's default is P-384, which is many times slower to sign with.
fn new_key() -> Result<rcgen::KeyPair, rcgen::Error> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

pub fn to_pem<'a>(certificates: impl IntoIterator<Item = &'a CertificateDer<'static>>) -> String {
    let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    let encode =
        |der: &CertificateDer| pem::encode_config(&pem::Pem::new("CERTIFICATE", &**der), style);
    certificates.into_iter().map(encode).collect()
}
