//! Manages bootstrap tokens, which are Secrets in kube-system.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use nodeproof_audit::{JoinResult, Receipt};
use nodeproof_decision::SigningRequest;
use nodeproof_protocol::BootstrapToken;

use crate::cluster::{call, find, list};
use crate::{Cluster, Error};

pub(crate) const NAMESPACE: &str = "kube-system";
const TYPE: &str = "bootstrap.kubernetes.io/token";

impl Cluster {
    pub async fn create_token(
        &self,
        receipt: &Receipt<JoinResult<'_>>,
        token: &BootstrapToken,
        until: Timestamp,
    ) -> Result<(), Error> {
        let data = [
            (
                "description",
                format!("nodeproof: for {} alone", receipt.decision().admitted.node().name),
            ),
            ("token-id", token.id().into()),
            ("token-secret", token.secret().into()),
            ("expiration", format!("{until:.0}")),
            ("usage-bootstrap-authentication", "true".into()),
            ("auth-extra-groups", SigningRequest::TOKEN_GROUP.into()),
        ];
        let secret = Secret {
            metadata: ObjectMeta { name: Some(secret_name(token.id())), ..ObjectMeta::default() },
            type_: Some(TYPE.into()),
            string_data: Some(data.map(|(key, value)| (key.to_owned(), value)).into()),
            ..Secret::default()
        };
        call(self.tokens().create(&PostParams::default(), &secret)).await.map(drop)
    }

    pub async fn delete_token(&self, id: &str) -> Result<(), Error> {
        find(self.tokens().delete(&secret_name(id), &DeleteParams::default())).await.map(drop)
    }

    /// Returns the ID and the groups of each usable bootstrap token that nodeproof did not create.
    pub async fn other_tokens(&self) -> Result<Vec<(String, Vec<String>)>, Error> {
        let secrets =
            list(&self.tokens(), ListParams::default().fields(&format!("type={TYPE}"))).await?;
        let other = |secret: Secret| {
            let data = secret.data?;
            let text = |key: &str| {
                data.get(key).map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned())
            };
            let until = text("expiration").and_then(|time| time.parse::<Timestamp>().ok());
            let is_live = text("usage-bootstrap-authentication")? == "true"
                && until.is_none_or(|until| until > Timestamp::now());
            let groups = text("auth-extra-groups").unwrap_or_default();
            let listed = groups.split(',').filter(|group| !group.is_empty()).map(String::from);
            (is_live && groups != SigningRequest::TOKEN_GROUP)
                .then_some((text("token-id")?, listed.collect()))
        };
        Ok(secrets.into_iter().filter_map(other).collect())
    }

    fn tokens(&self) -> Api<Secret> {
        Api::namespaced(self.client.clone(), NAMESPACE)
    }
}

fn secret_name(id: &str) -> String {
    format!("bootstrap-token-{id}")
}
