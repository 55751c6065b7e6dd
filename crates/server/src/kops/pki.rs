//! kops-controller's PKI directory, and the certificates that are signed with its CAs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use nodeproof_config::yaml::Source;
use nodeproof_config::{CaFiles, Kops, Validity};
use nodeproof_decision::kops::Bootstrap;
use nodeproof_decision::{Certificate, Refusal, Usage};
use nodeproof_kops::{BACKDATE, Kind, certified_names, lifetime};
use nodeproof_pki::{Authority, Renewing};
use nodeproof_protocol::{Fingerprint, printable};
use nodeproof_system::Error;
use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, KeyUsagePurpose,
    SanType, SubjectPublicKeyInfo,
};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::NoServerSessionStorage;

const CALLER: Validity = Validity { lifetime: Duration::from_secs(3600), backdate: BACKDATE };

pub struct Pki {
    /// The TLS config with kops-controller's own certificate, which is what nodeup expects.
    pub tls: Arc<ServerConfig>,
    /// The client certificate for callbacks. It is reused, whereas kOps generates an RSA key for
    /// each callback.
    pub caller: Renewing,
    kinds: Vec<Kind>,
    /// The CAs by name, each with its keypair ID.
    authorities: BTreeMap<&'static str, (Arc<Authority>, String)>,
}

pub struct Issued {
    pub kind: Kind,
    pub pem: String,
    pub certificate: Certificate,
}

impl Pki {
    pub fn load(settings: &Kops, caller: &str) -> Result<Self, Error> {
        let files = |name: &str| CaFiles {
            cert: settings.pki.join(format!("{name}.crt")),
            key: settings.pki.join(format!("{name}.key")),
        };
        let ids_file = settings.pki.join("keypair-ids.yaml");
        let ids: BTreeMap<String, String> = Source::read(&ids_file)?.parse()?;
        let mut authorities = BTreeMap::new();
        for name in settings.kinds.iter().map(|kind| kind.ca()) {
            let id = ids
                .get(name)
                .ok_or_else(|| Error::file(&ids_file, format!("{name} is missing")))?;
            authorities.insert(name, (Arc::new(Authority::load(&files(name))?), id.clone()));
        }
        let caller = Renewing::client(authorities[Kind::CLUSTER_CA].0.clone(), caller, CALLER)
            .map_err(Error::Usage)?;
        Ok(Self {
            tls: server_config(&files("kops-controller"))?,
            caller,
            kinds: settings.kinds.clone(),
            authorities,
        })
    }

    pub fn cluster_ca(&self) -> &[CertificateDer<'static>] {
        &self.authorities[Kind::CLUSTER_CA].0.bundle
    }

    /// Checks that this kind of certificate is served, and by the keypair that the node expects.
    /// During a CA rotation, a node must not get a certificate from a key that it does not know.
    pub fn check_wanted(
        &self,
        kind: Kind,
        expected: &BTreeMap<String, String>,
    ) -> Result<(), Refusal> {
        let failed = |problem: &str| {
            Err(Refusal::BadRequest(printable(&format!(
                "failed to issue {:?}: {problem}",
                kind.name()
            ))))
        };
        let Some((_, own)) = self.authorities.get(kind.ca()).filter(|_| self.kinds.contains(&kind))
        else {
            return failed("it is not in kops.certificates");
        };
        match expected.get(kind.ca()).map_or("", String::as_str) {
            id if expected.is_empty() || id == own => Ok(()),
            id => failed(&format!(
                "request's keypair ID {id:?} for {} didn't match server's {own:?}",
                kind.ca()
            )),
        }
    }

    /// With an RSA CA, which kOps uses, the same keys and seed produce an identical certificate.
    pub fn sign(&self, bootstrap: &Bootstrap, kind: Kind, key: &[u8]) -> Result<Issued, Refusal> {
        let failed = |cause: &dyn ToString| {
            Refusal::Unavailable(format!("cannot sign {}: {}", kind.name(), cause.to_string()))
        };
        let ((at, seed), proven) =
            (bootstrap.issue().ok_or_else(|| failed(&"no keys were judged"))?, bootstrap.proven());
        let (mut parameters, (organization, common_name)) =
            (CertificateParams::default(), kind.subject(proven.node()));
        parameters.distinguished_name = DistinguishedName::new();
        organization
            .into_iter()
            .for_each(|name| parameters.distinguished_name.push(DnType::OrganizationName, name));
        parameters.distinguished_name.push(DnType::CommonName, common_name);
        let hash = Fingerprint::of(format!("{seed} {}", kind.name()).as_bytes());
        parameters.serial_number =
            Some(nodeproof_pki::serial(std::array::from_fn(|at| hash.as_bytes()[at])));
        if kind.usage() == Usage::Serving {
            let names = certified_names(proven.instance(), proven.node());
            let names =
                names.iter().filter_map(|name| name.as_str().try_into().ok()).map(SanType::DnsName);
            parameters.subject_alt_names = names
                .chain(proven.node().addresses.iter().copied().map(SanType::IpAddress))
                .collect();
            parameters.key_usages = vec![KeyUsagePurpose::KeyEncipherment];
            parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        } else {
            parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        }
        let key = SubjectPublicKeyInfo::from_der(key).map_err(|_| {
            Refusal::BadRequest(format!(
                "failed to issue {:?}: the key's kind is unknown",
                kind.name()
            ))
        })?;
        let validity = Validity { lifetime: lifetime(&proven.node().name), backdate: BACKDATE };
        let der = self.authorities[kind.ca()]
            .0
            .sign(parameters, &key, validity, at)
            .map_err(|cause| failed(&cause))?;
        let certificate = Certificate::from_der(kind.usage(), &der)
            .ok_or_else(|| failed(&"it cannot be read"))?;
        Ok(Issued { kind, pem: nodeproof_pki::to_pem([&der]), certificate })
    }
}

fn server_config(files: &CaFiles) -> Result<Arc<ServerConfig>, Error> {
    let chain = nodeproof_config::certificates::read_certificates(&files.cert)?;
    let key =
        PrivateKeyDer::from_pem_file(&files.key).map_err(|cause| Error::file(&files.key, cause))?;
    let config = ServerConfig::builder_with_provider(nodeproof_pki::server_crypto())
        .with_safe_default_protocol_versions();
    let mut config = config
        .and_then(|config| config.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|cause| Error::file(&files.cert, cause))?;
    // nodeup never resumes a TLS session.
    (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
    Ok(config.into())
}

#[cfg(test)]
mod tests {
    use rustls::NamedGroup;

    use super::*;

    #[test]
    fn a_caller_cannot_pick_a_dear_key_exchange() {
        let (folder, made) =
            (tempfile::tempdir().unwrap(), rcgen::generate_simple_self_signed([]).unwrap());
        let files = CaFiles { cert: folder.path().join("crt"), key: folder.path().join("key") };
        std::fs::write(&files.cert, made.cert.pem()).unwrap();
        std::fs::write(&files.key, made.signing_key.serialize_pem()).unwrap();
        let config = server_config(&files).unwrap();
        let groups = config.crypto_provider().kx_groups.iter().map(|group| group.name());
        assert_eq!(Vec::from_iter(groups), [NamedGroup::X25519, NamedGroup::secp256r1]);
    }
}
