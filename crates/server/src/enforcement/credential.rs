//! The verifier's own Kubernetes credential. A kubeconfig's certificate expires after a year, so
//! the verifier also keeps a service account token, and renews it long before it expires.

use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jiff::Timestamp;
use nodeproof_config::Config;
use nodeproof_decision::{Certificate, Usage};
use nodeproof_kubernetes::Cluster;
use nodeproof_system::Clock;
use nodeproof_system::files::write_whole;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

const RENEW_EVERY: Duration = Duration::from_secs(86_400);
const RETRY_AFTER: Duration = Duration::from_secs(15);

pub struct Credential {
    file: PathBuf,
    /// `None` if Kubernetes renews the credential, as it does a pod's.
    namespace: Option<String>,
}

impl Credential {
    pub fn of(config: &Config) -> Self {
        let own = config.kubernetes.as_ref().filter(|section| section.kubeconfig.is_some());
        Self {
            file: config.paths.state.join("verifier.token"),
            namespace: own.map(|section| section.namespace.clone()),
        }
    }

    pub fn file(&self) -> &Path {
        &self.file
    }

    /// Creates an empty token file, because a client reloads only a file that existed when it
    /// connected.
    pub fn create_file(&self) {
        if self.namespace.is_some() && !self.file.exists() {
            let _reported_at_renewal = write_whole(&self.file, b"", 0o600, false);
        }
    }

    /// Returns when the credential expires, or `None` if the kubeconfig has no certificate.
    pub fn end(&self, cluster: &Cluster) -> Option<Timestamp> {
        let der = CertificateDer::from_pem_slice(cluster.client_certificate()?).ok()?;
        let certificate = Certificate::from_der(Usage::Client, &der)?;
        self.token_end().max(Some(certificate.expires_at))
    }

    /// Keeps renewing the token, and calls `renewed` with each new expiry time.
    pub async fn keep(&self, cluster: &Cluster, clock: Clock, renewed: impl Fn(Timestamp)) {
        let Some(namespace) = self.namespace.as_ref().filter(|_| self.end(cluster).is_some())
        else {
            return;
        };
        let mut is_failing = false;
        loop {
            self.end(cluster).into_iter().for_each(&renewed);
            let result = self.renew(cluster, namespace, clock).await;
            if let (Err(problem), false) = (&result, is_failing) {
                tracing::warn!("cannot renew the verifier's own token: {problem}");
            }
            is_failing = result.is_err();
            self.end(cluster).into_iter().for_each(&renewed);
            tokio::time::sleep(result.unwrap_or(RETRY_AFTER)).await;
        }
    }

    /// Returns how long to wait until the next renewal.
    async fn renew(
        &self,
        cluster: &Cluster,
        namespace: &str,
        clock: Clock,
    ) -> Result<Duration, String> {
        let (token, end) = cluster.own_token(namespace).await.map_err(|error| error.to_string())?;
        write_whole(&self.file, token.as_bytes(), 0o600, true)
            .map_err(|cause| format!("{}: {cause}", self.file.display()))?;
        let life = Duration::try_from(end.duration_since(clock.now())).unwrap_or_default();
        Ok((life / 3).clamp(RETRY_AFTER, RENEW_EVERY))
    }

    fn token_end(&self) -> Option<Timestamp> {
        let token = std::fs::read_to_string(&self.file).ok()?;
        let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
        let claims: serde_json::Value = serde_json::from_slice(&claims).ok()?;
        Timestamp::from_second(claims["exp"].as_i64()?).ok()
    }
}
