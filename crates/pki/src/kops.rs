//! kops-controller's PKI directory, and the certificates that are signed with its CAs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use nodeproof_config::yaml::Source;
use nodeproof_config::{CaFiles, Kops, Validity};
use nodeproof_decision::Refusal;
use nodeproof_kops::{BACKDATE, Kind};
use nodeproof_protocol::printable;
use nodeproof_system::Error;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::NoServerSessionStorage;

use crate::{Authority, RenewingCertificate};

const CALLER: Validity = Validity { lifetime: Duration::from_secs(3600), backdate: BACKDATE };

pub struct Pki {
    /// The TLS config with kops-controller's own certificate, which is what nodeup expects.
    pub tls: Arc<ServerConfig>,
    /// The client certificate for callbacks. It is reused, whereas kOps generates an RSA key for
    /// each callback.
    pub caller: RenewingCertificate,
    kinds: Vec<Kind>,
    /// The CAs by name, each with its keypair ID.
    authorities: BTreeMap<&'static str, (Arc<Authority>, String)>,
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
        let caller =
            RenewingCertificate::client(authorities[Kind::CLUSTER_CA].0.clone(), caller, CALLER)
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

    /// Returns the CA that signs this kind, which `check_wanted` has accepted.
    pub fn authority(&self, kind: Kind) -> &Authority {
        &self.authorities[kind.ca()].0
    }
}

fn server_config(files: &CaFiles) -> Result<Arc<ServerConfig>, Error> {
    let chain = nodeproof_config::certificates::read_certificates(&files.cert)?;
    let key =
        PrivateKeyDer::from_pem_file(&files.key).map_err(|cause| Error::file(&files.key, cause))?;
    let config = ServerConfig::builder_with_provider(crate::server_crypto())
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
        let (directory, made) =
            (tempfile::tempdir().unwrap(), rcgen::generate_simple_self_signed([]).unwrap());
        let files =
            CaFiles { cert: directory.path().join("crt"), key: directory.path().join("key") };
        std::fs::write(&files.cert, made.cert.pem()).unwrap();
        std::fs::write(&files.key, made.signing_key.serialize_pem()).unwrap();
        let config = server_config(&files).unwrap();
        let groups = config.crypto_provider().kx_groups.iter().map(|group| group.name());
        assert_eq!(Vec::from_iter(groups), [NamedGroup::X25519, NamedGroup::secp256r1]);
    }
}
