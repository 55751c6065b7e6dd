//! The verifier's own TLS certificate, which is renewed automatically. Its key is never stored.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use nodeproof_config::Validity;
use nodeproof_system::tls::crypto_provider;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{NamedGroup, ServerConfig};

use crate::{Authority, new_key};

/// Returns a TLS 1.3 config with no session resumption, so that every connection has its own
/// exporter value. `name` is a host name or an IP address.
pub fn server_config(
    join_ca: Arc<Authority>,
    name: String,
    validity: Validity,
) -> Result<Arc<ServerConfig>, String> {
    let own = RenewingCertificate::server(join_ca, name, validity)?;
    let mut config = ServerConfig::builder_with_provider(server_crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(|error| error.to_string())?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(own));
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config.into())
}

/// Returns the crypto provider without the P-384 key exchange. The client picks the key exchange,
/// and with P-384 could triple the server's work. All clients support P-256.
pub fn server_crypto() -> Arc<CryptoProvider> {
    let mut crypto = crypto_provider();
    crypto.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
    crypto.into()
}

/// A certificate that is renewed on use rather than on a timer, so a clock jump or a suspended host
/// does no harm.
pub struct RenewingCertificate {
    recipe: CertificateTemplate,
    current: Mutex<Current>,
}

struct CertificateTemplate {
    ca: Arc<Authority>,
    parameters: CertificateParams,
    validity: Validity,
}

struct Current {
    key: Arc<CertifiedKey>,
    /// This is the first half of the certificate's lifetime. Outside it, the certificate is
    /// renewed.
    fresh: Range<Timestamp>,
}

impl ResolvesServerCert for RenewingCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.current()
    }
}

impl RenewingCertificate {
    fn server(ca: Arc<Authority>, name: String, validity: Validity) -> Result<Self, String> {
        let parameters = CertificateParams::new([name]).map_err(|error| error.to_string())?;
        Self::new(
            CertificateTemplate { ca, parameters, validity },
            "nodeproof verifier",
            ExtendedKeyUsagePurpose::ServerAuth,
        )
    }

    pub fn client(
        ca: Arc<Authority>,
        common_name: &str,
        validity: Validity,
    ) -> Result<Self, String> {
        Self::new(
            CertificateTemplate { ca, parameters: CertificateParams::default(), validity },
            common_name,
            ExtendedKeyUsagePurpose::ClientAuth,
        )
    }

    fn new(
        mut recipe: CertificateTemplate,
        common_name: &str,
        purpose: ExtendedKeyUsagePurpose,
    ) -> Result<Self, String> {
        recipe.parameters.distinguished_name.push(DnType::CommonName, common_name);
        recipe.parameters.extended_key_usages = vec![purpose];
        Ok(Self {
            current: recipe.make(Timestamp::now()).map_err(|error| error.to_string())?.into(),
            recipe,
        })
    }

    pub fn current(&self) -> Option<Arc<CertifiedKey>> {
        let mut current = self.current.lock().ok()?;
        let now = Timestamp::now();
        if !current.fresh.contains(&now) {
            match self.recipe.make(now) {
                Ok(renewed) => *current = renewed,
                Err(error) => tracing::error!("cannot renew the verifier's certificate: {error}"),
            }
        }
        Some(current.key.clone())
    }
}

impl CertificateTemplate {
    fn make(&self, now: Timestamp) -> Result<Current, Box<dyn std::error::Error>> {
        let key = new_key()?;
        let signed = self.ca.sign(self.parameters.clone(), &key, self.validity, now)?;

        // The chain includes the whole bundle, because an agent has only a hash of the CA that it
        // trusts.
        let chain = [signed].into_iter().chain(self.ca.bundle.clone()).collect();
        let private = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let key = CertifiedKey::from_der(chain, private, &crypto_provider())?.into();
        Ok(Current { key, fresh: now..now + self.validity.lifetime / 2 })
    }
}

impl fmt::Debug for RenewingCertificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RenewingCertificate").finish_non_exhaustive()
    }
}
