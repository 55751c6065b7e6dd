//! Fakes one instance's IMDSv2, which moto lacks. It listens on the hub, not at the real address.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use serde_json::json;

use super::{ACCOUNT, HUB, HUB_IPV6, REGION, Web};
use crate::{Host, Machine, Site};

const LIFETIME: &str = "x-aws-ec2-metadata-token-ttl-seconds";
const TOKEN: &str = "AQAEAfake-token==";

pub struct Imds {
    pub instance_id: String,
    items: Arc<Mutex<HashMap<String, String>>>,
    web: Web,
}

#[derive(Clone)]
pub struct Credentials {
    pub access_key_id: String,
    pub secret: String,
    pub token: String,
}

impl Imds {
    pub const DOCUMENT: &str = "dynamic/instance-identity/document";
    pub const SIGNED_DOCUMENT: &str = "dynamic/instance-identity/rsa2048";
    pub const LIFECYCLE: &str = "meta-data/autoscaling/target-lifecycle-state";
    pub const OWN_CREDENTIALS: &str =
        "meta-data/identity-credentials/ec2/security-credentials/ec2-instance";

    pub fn start(instance_id: &str, credentials: &Credentials) -> Self {
        let items = Arc::new(Mutex::new(HashMap::<String, String>::new()));
        let served = items.clone();
        let answer = async move |method: Method, uri: Uri, headers: HeaderMap| {
            let path = uri.path().strip_prefix("/latest/").ok_or(StatusCode::NOT_FOUND)?;
            if (&method, path) == (&Method::PUT, "api/token") {
                let has_lifetime = headers.contains_key(LIFETIME);
                return has_lifetime
                    .then(|| ([(LIFETIME, "21600")], TOKEN.to_owned()))
                    .ok_or(StatusCode::BAD_REQUEST);
            }
            if headers.get("x-aws-ec2-metadata-token").is_none_or(|token| token != TOKEN) {
                return Err(StatusCode::UNAUTHORIZED);
            }
            let item = served.lock().unwrap().get(path).cloned().ok_or(StatusCode::NOT_FOUND)?;
            Ok(([(LIFETIME, "21600")], item))
        };
        let imds = Self {
            instance_id: instance_id.into(),
            items,
            web: Web::serve(Router::new().fallback(answer)),
        };
        let document = json!({ "accountId": ACCOUNT, "region": REGION, "instanceId": instance_id, "version": "2017-09-30" });
        imds.set(Self::DOCUMENT, &format!("{document:#}"));
        imds.set_credentials(Self::OWN_CREDENTIALS, credentials);
        imds
    }

    pub fn get(&self, path: &str) -> String {
        self.items.lock().unwrap()[path].clone()
    }

    pub fn set(&self, path: &str, value: &str) {
        self.items.lock().unwrap().insert(path.into(), value.into());
    }

    pub fn set_credentials(&self, path: &str, credentials: &Credentials) {
        let Credentials { access_key_id, secret, token } = credentials;
        let item = json!({
            "Code": "Success", "AccessKeyId": access_key_id, "SecretAccessKey": secret, "Token": token,
            "Expiration": format!("{:.0}", jiff::Timestamp::now() + jiff::SignedDuration::from_hours(6)),
        });
        self.set(path, &item.to_string());
    }

    pub fn set_role(&self, role: &str, credentials: &Credentials) {
        self.set("meta-data/iam/security-credentials/", role);
        self.set_credentials(&format!("meta-data/iam/security-credentials/{role}"), credentials);
    }

    pub fn claim(&self) -> String {
        format!("aws/{ACCOUNT}/{REGION}/{}", self.instance_id)
    }

    pub fn endpoint(&self, from: &Host) -> std::net::SocketAddr {
        let hub: std::net::IpAddr =
            if from.address.is_ipv4() { HUB.into() } else { HUB_IPV6.into() };
        (hub, self.web.port).into()
    }

    /// Returns a machine on `host` that reads this service: the instance itself, or a pod on it.
    pub fn machine(&self, site: &Site, host: &Host) -> Machine {
        Machine::new(
            site,
            host,
            &format!("--provider aws --metadata-endpoint {}", self.endpoint(host)),
        )
    }
}
