//! Finds credentials in the same order as the SDK: the environment, an OIDC token (RRSA), the
//! `aliyun` command's profile, and the RAM role of the verifier's own instance.

use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use nodeproof_evidence::metadata::{self, Metadata};
use reqwest::{Client, RequestBuilder, StatusCode};
use serde::Deserialize;

use super::{METADATA, read_metadata, signing};
use crate::CallError;
use crate::lookup::{
    self, Access, Problem, Reply, Secret, Settings, form, home, read_secret, time_until,
};

pub const STS_VERSION: &str = "2015-04-01";
const ROLES: &str = "/latest/meta-data/ram/security-credentials/";

pub struct Credentials {
    file: Option<PathBuf>,
    profile: Option<String>,
    sts: String,
    metadata: Metadata,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Keys {
    pub access_key_id: String,
    pub access_key_secret: Secret,
    pub security_token: Option<Secret>,
    pub expiration: Option<Timestamp>,
}

#[async_trait]
impl Access for Credentials {
    type Grant = Keys;

    async fn sign_in(&self, http: &Client) -> Result<(Keys, Duration), CallError> {
        let usual_file =
            || variable("CONFIG_FILE").map(PathBuf::from).or_else(|| home(".aliyun/config.json"));
        let keys = if let Some(file) = &self.file {
            self.keys_from_profile(file).await?
        } else if let Some((id, secret)) =
            variable("ACCESS_KEY_ID").zip(variable("ACCESS_KEY_SECRET"))
        {
            Keys::fixed(id, secret, variable("SECURITY_TOKEN"))
        } else if let Some(token) = variable("OIDC_TOKEN_FILE") {
            self.keys_from_oidc(http, token.as_ref()).await?
        } else if let Some(file) = usual_file() {
            self.keys_from_profile(&file).await?
        } else {
            self.keys_from_role(variable("ECS_METADATA")).await?
        };
        let life = keys.expiration.map_or(Duration::from_secs(60), time_until);
        Ok((keys, life))
    }

    fn authorize(&self, keys: &Keys, request: RequestBuilder) -> RequestBuilder {
        let (client, Ok(mut request)) = request.build_split() else {
            unreachable!("its URL was parsed")
        };
        let nonce = hex::encode(nodeproof_protocol::random::<16>());
        let headers = signing::sign(request.url_mut(), keys, Timestamp::now(), &nonce);
        RequestBuilder::from_parts(client, request)
            .headers(headers)
            .header("accept", "application/json")
    }

    fn is_throttled(reply: &Reply) -> bool {
        reply.status == StatusCode::TOO_MANY_REQUESTS
            || reply.has_error(|code| code.starts_with("Throttling"))
    }

    fn is_auth_failure(reply: &Reply) -> bool {
        reply.has_error(|code| {
            code.starts_with("InvalidSecurityToken") || code.starts_with("InvalidAccessKeyId")
        })
    }
}

impl Credentials {
    pub fn new(settings: &Settings, sts: &str) -> Result<Self, Problem> {
        Ok(Self {
            file: settings.path("credentials_file")?,
            profile: settings.optional("profile")?.map(String::from),
            sts: sts.into(),
            metadata: settings.metadata(METADATA)?,
        })
    }

    async fn keys_from_oidc(&self, http: &Client, token_file: &Path) -> Result<Keys, CallError> {
        let needed = |name| {
            variable(name).ok_or_else(|| {
                CallError::Failed(format!(
                    "ALIBABA_CLOUD_OIDC_TOKEN_FILE needs ALIBABA_CLOUD_{name} too"
                ))
            })
        };
        let url = format!(
            "{}/?Action=AssumeRoleWithOIDC&Format=JSON&Version={STS_VERSION}&Timestamp={:.0}",
            self.sts,
            Timestamp::now()
        );
        let (role, provider, token) =
            (needed("ROLE_ARN")?, needed("OIDC_PROVIDER_ARN")?, read_secret(token_file)?);
        let fields = [
            ("RoleArn", role.as_str()),
            ("OIDCProviderArn", &provider),
            ("OIDCToken", &token),
            ("RoleSessionName", "nodeproof"),
        ];
        Ok(Reply::to(form(http.post(url), &fields)).await?.json::<Assumed>()?.credentials)
    }

    async fn keys_from_profile(&self, path: &Path) -> Result<Keys, CallError> {
        let failed = |problem: &str| CallError::Failed(format!("{}: {problem}", path.display()));
        let Config { current, profiles } = serde_json::from_str(&read_secret(path)?)
            .map_err(|_| failed("this is not a config of the aliyun command"))?;
        let name = self.profile.clone().or_else(|| variable("PROFILE")).unwrap_or(current);
        let profile = profiles
            .into_iter()
            .find(|profile| profile.name == name)
            .ok_or_else(|| failed(&format!("no profile is called {name:?}")))?;
        let given = |text: String| Some(text).filter(|text| !text.is_empty());
        match profile.mode.as_str() {
            "AK" | "StsToken" => Ok(Keys::fixed(
                profile.access_key_id,
                profile.access_key_secret,
                given(profile.sts_token),
            )),
            "EcsRamRole" => self.keys_from_role(given(profile.ram_role_name)).await,
            _ => Err(failed("use a profile in mode AK, StsToken or EcsRamRole")),
        }
    }

    async fn keys_from_role(&self, role: Option<String>) -> Result<Keys, CallError> {
        let failed = |cause: &str| {
            CallError::Failed(format!(
                "no credentials_file and no ALIBABA_CLOUD_ACCESS_KEY_ID, and {cause}"
            ))
        };
        if variable("ECS_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
        {
            return Err(failed("the metadata service is switched off"));
        }
        let read = async {
            let role = match role {
                Some(role) => role,
                None => read_metadata(&self.metadata, ROLES).await?,
            };
            let keys = read_metadata(&self.metadata, &format!("{ROLES}{}", role.trim())).await?;
            serde_json::from_str(&keys).map_err(|_| metadata::Error::malformed(ROLES))
        };
        read.await.map_err(|error| {
            failed(&error.with_not_found_hint("; give the instance a RAM role").to_string())
        })
    }
}

impl Keys {
    fn fixed(id: String, secret: String, token: Option<String>) -> Self {
        Self {
            access_key_id: id,
            access_key_secret: Secret(secret),
            security_token: token.map(Secret),
            expiration: None,
        }
    }
}

fn variable(name: &str) -> Option<String> {
    lookup::variable(&format!("ALIBABA_CLOUD_{name}"))
}

#[derive(Deserialize)]
struct Assumed {
    #[serde(rename = "Credentials")]
    credentials: Keys,
}

#[derive(Deserialize)]
struct Config {
    current: String,
    profiles: Vec<Profile>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Profile {
    name: String,
    mode: String,
    access_key_id: String,
    access_key_secret: String,
    sts_token: String,
    ram_role_name: String,
}
