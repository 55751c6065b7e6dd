//! Implements `credential`, the client-go exec plugin. All of the kubelet's requests wait while the
//! plugin runs, and a new certificate closes the kubelet's connections. The plugin therefore
//! returns quickly, and changes the certificate only when renewal is due.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::state::State;
use crate::{Agent, Error};

/// This timeout is well below the 40 seconds that a Node's lease lasts.
const TIMEOUT: Duration = Duration::from_secs(8);
/// A hardware TPM can take many seconds to create its keys.
const TIMEOUT_WITH_A_TPM: Duration = Duration::from_secs(25);
/// A kubelet cannot work without a valid certificate, so it may as well wait longer.
const TIMEOUT_WHEN_EXPIRED: Duration = Duration::from_secs(60);
/// The kubelet caches the credential for at most this long, so that it soon picks up a certificate
/// that another process renewed.
const MAX_CACHE_TIME: SignedDuration = SignedDuration::from_mins(5);
const CACHE_TIME_AFTER_FAILURE: SignedDuration = SignedDuration::from_mins(1);
/// Kubernetes truncates the expiry to whole seconds, and runs the plugin again at once if that time
/// has passed.
const MIN_CACHE_TIME: SignedDuration = SignedDuration::from_secs(2);

impl Agent<'_> {
    /// Returns an ExecCredential. A failed renewal is an error only if the certificate has expired
    /// or is damaged.
    pub async fn credential(&self) -> Result<Value, Error> {
        let mut state = self.saved()?;
        if state.grant.client_certificate.is_some() && state.is_due(&self.root) {
            let renewed = self.renew_in_time(&state).await;
            state = self.saved()?;
            // The expiry is also compared with the verifier's timestamp, because this machine's
            // clock may have been set forward since the join.
            let is_useless = state.is_damaged()
                || state.is_expired(&self.root) && Timestamp::now() >= state.grant.expires_at;
            match renewed {
                Err(error) if is_useless => return Err(error),
                Err(error) => (self.log_line)(&format!("not renewed yet: {error}")),
                Ok(()) => {}
            }
        }
        let problem = "this node was given a token, and its kubelet keeps its own certificate; restart the kubelet";
        let certificate =
            state.grant.client_certificate.as_ref().ok_or_else(|| Error::Usage(problem.into()))?;

        let now = Timestamp::now();
        let rest = if state.is_due(&self.root) {
            (state.expires_at().duration_since(now) / 4).min(CACHE_TIME_AFTER_FAILURE)
        } else {
            state.renew_at.duration_since(now)
        };
        Ok(json!({
            "apiVersion": "client.authentication.k8s.io/v1",
            "kind": "ExecCredential",
            "status": {
                "clientCertificateData": certificate,
                "clientKeyData": state.client_key,
                "expirationTimestamp": format!("{:.0}", now + rest.clamp(MIN_CACHE_TIME, MAX_CACHE_TIME)),
            },
        }))
    }

    async fn renew_in_time(&self, state: &State) -> Result<(), Error> {
        let (timeout, time_limit) = match state.is_expired(&self.root) {
            true => (TIMEOUT_WHEN_EXPIRED / 2, TIMEOUT_WHEN_EXPIRED),
            false if state.settings.tpm.is_some() => (Duration::ZERO, TIMEOUT_WITH_A_TPM),
            false => (Duration::ZERO, TIMEOUT),
        };
        let agent = Agent { root: self.root.clone(), timeout, ..*self };
        let late = |_| {
            Error::NotYet(format!(
                "none of the verifiers {:?} finished in {time_limit:?}",
                state.verifiers()
            ))
        };
        tokio::time::timeout(time_limit, agent.renew(false)).await.map_err(late)?.map(drop)
    }
}
