//! Requests a token for the verifier's own service account. Unlike a client certificate, the token
//! can be renewed without a permission that could also approve an administrator's certificate, and
//! deleting the account revokes it.

use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Api;
use kube::api::PostParams;

use crate::cluster::call;
use crate::names::NAME;
use crate::{Cluster, Error};

/// The token lasts a year, so that a host that was switched off for months can still authenticate.
const SECONDS: i64 = 365 * 86_400;

impl Cluster {
    /// Returns a new token and its expiry, which the API server may have set earlier than
    /// requested.
    pub async fn own_token(&self, namespace: &str) -> Result<(String, Timestamp), Error> {
        let spec = TokenRequestSpec { expiration_seconds: Some(SECONDS), ..Default::default() };
        let request = TokenRequest { spec, ..Default::default() };
        let accounts = Api::<ServiceAccount>::namespaced(self.client.clone(), namespace);
        let made =
            call(accounts.create_token_request(NAME, &PostParams::default(), &request)).await?;
        let status = made.status.ok_or_else(|| Error::Failed("the reply has no token".into()))?;
        Ok((status.token, status.expiration_timestamp.0))
    }
}
