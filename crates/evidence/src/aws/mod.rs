//! The agent's side of AWS: it reads credentials from IMDSv2 and signs GetCallerIdentity with them.

pub mod request;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use async_trait::async_trait;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4;
use hyper::{Method, StatusCode};
use jiff::Timestamp;
use nodeproof_protocol::{AwsEvidence, Binding, CloudInstance, Evidence, StsTarget};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::metadata::{Error, LINK_LOCAL, Metadata, fetch};
use crate::{Request, from_base64};

/// EC2 serves metadata at these addresses. The IPv6 address works only if it is enabled for the
/// instance.
const ENDPOINTS: [SocketAddr; 2] = [
    LINK_LOCAL,
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)), 80),
];

const TOKEN: &str = "/latest/api/token";
const DOCUMENT: &str = "/latest/dynamic/instance-identity/document";
const SIGNED_DOCUMENT: &str = "/latest/dynamic/instance-identity/rsa2048";
const LIFECYCLE: &str = "/latest/meta-data/autoscaling/target-lifecycle-state";
const ROLES: &str = "/latest/meta-data/iam/security-credentials/";
const INSTANCE_CREDENTIALS: &str =
    "/latest/meta-data/identity-credentials/ec2/security-credentials/ec2-instance";

/// Selects which of the instance's credentials sign the evidence.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Signer {
    /// The instance identity role, which every instance has.
    #[default]
    Instance,
    /// The role in the instance profile.
    Role,
}

/// A session with the metadata service. It is not `Debug`: the token is a secret.
struct Imds {
    endpoint: SocketAddr,
    token: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Credentials {
    access_key_id: String,
    secret_access_key: String,
    token: String,
}

/// The fields of the instance identity document that make a claim.
#[derive(serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IdentityDocument {
    account_id: nodeproof_protocol::AwsAccount,
    region: nodeproof_protocol::AwsRegion,
    instance_id: nodeproof_protocol::AwsInstanceId,
}

impl From<IdentityDocument> for CloudInstance {
    fn from(IdentityDocument { account_id, region, instance_id }: IdentityDocument) -> Self {
        Self::aws(&account_id, &region, &instance_id)
    }
}

/// EC2, with the credentials that sign its evidence.
pub struct Host(pub Signer);

#[async_trait]
impl crate::Host for Host {
    fn name(&self) -> &'static str {
        "aws"
    }

    fn firmware(&self) -> &'static [(&'static str, &'static str)] {
        &[("sys_vendor", "Amazon EC2")]
    }

    fn is_detected(&self, read: &dyn Fn(&str) -> Option<String>) -> bool {
        // One UUID in 4,096 starts with "ec2" by chance, so Xen's BIOS must say "amazon" too.
        let is_xen = read("/sys/class/dmi/id/bios_version")
            .is_some_and(|text| text.contains("amazon"))
            && read("/sys/hypervisor/uuid").is_some_and(|id| id.to_lowercase().starts_with("ec2"));
        is_xen
            || self
                .firmware()
                .iter()
                .any(|(field, value)| crate::firmware_matches(read, field, value))
    }

    fn endpoints(&self) -> &'static [SocketAddr] {
        &ENDPOINTS
    }

    async fn claim(&self, metadata: &Metadata) -> Result<CloudInstance, Error> {
        Ok(Imds::connect(&metadata.0).await?.json::<IdentityDocument>(DOCUMENT, "").await?.into())
    }

    async fn evidence(&self, metadata: &Metadata, request: &Request) -> Result<Evidence, Error> {
        let sts = request.sts.as_ref().ok_or(Error::NoStsHost)?;
        let imds = Imds::connect(&metadata.0).await?;
        imds.evidence(self.0, sts, request.binding, request.time).await.map(Evidence::Aws)
    }

    async fn is_in_warm_pool(&self, metadata: &Metadata) -> Result<bool, Error> {
        let state = Imds::connect(&metadata.0).await?.optional(LIFECYCLE).await?;
        Ok(state.is_some_and(|state| state.starts_with("Warmed:")))
    }
}

impl Imds {
    /// Uses the first of `endpoints` that answers.
    async fn connect(endpoints: &[SocketAddr]) -> Result<Self, Error> {
        let mut unreachable_causes = Vec::new();
        for &endpoint in endpoints {
            let lifetime = ("x-aws-ec2-metadata-token-ttl-seconds", "300");
            match fetch(endpoint, Method::PUT, TOKEN, &[lifetime]).await {
                Ok((StatusCode::OK, token)) => return Ok(Self { endpoint, token }),
                Ok((status, _)) => {
                    let hint = "; check that the instance's metadata endpoint is enabled";
                    return Err(Error::Status { status, path: TOKEN.into(), hint });
                }
                Err(Error::Unreachable(cause)) => unreachable_causes.push(cause),
                Err(other) => return Err(other),
            }
        }
        Err(Error::Unreachable(unreachable_causes.join("; ")))
    }

    /// `date` comes from the verifier, so that the evidence does not depend on this machine's
    /// clock.
    async fn evidence(
        &self,
        signer: Signer,
        target: &StsTarget,
        binding: Binding,
        date: Timestamp,
    ) -> Result<AwsEvidence, Error> {
        let credentials = self.credentials(signer).await?;
        let signature = signature(&credentials, target, binding, date)
            .ok_or_else(|| Error::Malformed { path: "the credentials".into() })?;
        let document =
            self.optional(SIGNED_DOCUMENT).await?.map(|text| from_base64(&text, SIGNED_DOCUMENT));
        Ok(AwsEvidence {
            access_key_id: credentials.access_key_id,
            session_token: credentials.token,
            signature,
            document: document.transpose()?,
        })
    }

    async fn credentials(&self, signer: Signer) -> Result<Credentials, Error> {
        match signer {
            Signer::Instance => {
                self.json(INSTANCE_CREDENTIALS, "; credentials can be late in a boot").await
            }
            Signer::Role => {
                let hint = "; the instance's role may be late, or missing";
                let role = self.required(ROLES, hint).await?;
                self.json(&format!("{ROLES}{}", role.trim()), hint).await
            }
        }
    }

    async fn json<T: DeserializeOwned>(&self, path: &str, hint: &'static str) -> Result<T, Error> {
        serde_json::from_str(&self.required(path, hint).await?)
            .map_err(|_| Error::Malformed { path: path.into() })
    }

    async fn required(&self, path: &str, hint: &'static str) -> Result<String, Error> {
        let missing = || Error::Status { status: StatusCode::NOT_FOUND, path: path.into(), hint };
        self.optional(path).await?.ok_or_else(missing)
    }

    async fn optional(&self, path: &str) -> Result<Option<String>, Error> {
        let token = ("x-aws-ec2-metadata-token", self.token.as_str());
        match fetch(self.endpoint, Method::GET, path, &[token]).await? {
            (StatusCode::OK, body) => Ok(Some(body)),
            (StatusCode::NOT_FOUND, _) => Ok(None),
            (status, _) => Err(Error::Status { status, path: path.into(), hint: "" }),
        }
    }
}

fn signature(
    credentials: &Credentials,
    target: &StsTarget,
    binding: Binding,
    date: Timestamp,
) -> Option<String> {
    let Credentials { access_key_id, secret_access_key, token } = credentials;
    let token = Some(token.clone());
    let identity = aws_credential_types::Credentials::new(
        access_key_id,
        secret_access_key,
        token,
        None,
        "imds",
    )
    .into();
    let parameters = v4::SigningParams::builder()
        .identity(&identity)
        .region(target.signing_region.as_str())
        .name("sts")
        .time(date.into())
        .settings(SigningSettings::default())
        .build()
        .ok()?;
    let headers = request::headers(target, binding);
    let signable = SignableRequest::new(
        "POST",
        format!("https://{}/", target.host),
        headers.iter().map(|(name, value)| (*name, value.as_str())),
        SignableBody::Bytes(request::BODY.as_bytes()),
    );
    Some(sign(signable.ok()?, &parameters.into()).ok()?.signature().to_owned())
}
