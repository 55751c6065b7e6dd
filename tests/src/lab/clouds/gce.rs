//! This fake serves Compute Engine's API v1, and Google's token endpoint and public keys. Every VM
//! claims that the managed instance group `workers` created it.

use std::sync::Mutex;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Answer, Call, MINUTE, Signer, Traits, Vendor, Vm, World};
use crate::Site;

const ZONE: &str = "europe-west4-a";

pub struct Gce {
    /// Each key is paired with its ID. The last key signs.
    pub keys: Mutex<Vec<(&'static str, Signer)>>,
    /// All VMs share this key, which is in PEM.
    pub endorsement_key: Mutex<Option<String>>,
    /// All VMs share this key.
    pub attestation_key: Signer,
    service_account: Signer,
}

impl Default for Gce {
    fn default() -> Self {
        let key = || Signer::new("google", None, "");
        Self {
            keys: vec![("first", key())].into(),
            endorsement_key: None.into(),
            attestation_key: key(),
            service_account: key(),
        }
    }
}

impl Gce {
    pub fn claims(vm: &Vm, audience: &str) -> Value {
        let now = Timestamp::now().as_second();
        let own = json!({ "project_id": project(vm), "project_number": 7391, "zone": ZONE, "instance_id": id(vm), "instance_name": vm.name });
        json!({ "iss": "https://accounts.google.com", "aud": audience, "iat": now, "exp": now + 3600, "sub": "1075", "google": { "compute_engine": own } })
    }
}

impl Vendor for Gce {
    fn traits(&self) -> Traits {
        Traits {
            provider: "gce",
            members: "instance_group: workers, labels: {env: lab}",
            signs: true,
            has_unique_names: true,
            limits: &[(1500, MINUTE)],
            burst: 150,
        }
    }

    fn keys(&self, _: &Site, url: &str) -> String {
        let metadata = url.trim_start_matches("http://");
        format!(
            "endpoint: '{url}', keys_endpoint: '{url}/oauth2/v3/certs', metadata_endpoint: '{metadata}', project: lab-project, network: k8s"
        )
    }

    fn credentials(&self, World { url, secret, .. }: &World) -> (&'static str, String) {
        let key = self.service_account.files.read("own.key");
        let file = json!({ "type": "service_account", "private_key_id": "1", "private_key": key, "client_email": secret, "token_uri": format!("{url}/token") });
        ("credentials_file: credentials", file.to_string())
    }

    fn identity(&self, vm: &Vm) -> [String; 3] {
        [
            format!("gce/{}/{ZONE}/{}", project(vm), id(vm)),
            vm.name.clone(),
            format!("gce://{}/{ZONE}/{}", project(vm), vm.name),
        ]
    }

    fn metadata(&self, vm: &Vm, call: &Call) -> Option<Answer> {
        let item = call
            .path
            .strip_prefix("/computeMetadata/v1/")
            .filter(|_| call.header("metadata-flavor") == "Google")?;
        Some(Answer::text(match item {
            "project/project-id" => project(vm).into(),
            "instance/zone" => format!("projects/7391/zones/{ZONE}"),
            "instance/id" => id(vm),
            "instance/service-accounts/default/identity" if call.query("format") == "full" => {
                let keys = self.keys.lock().unwrap();
                let (id, key) = keys.last()?;
                key.jwt(
                    &json!({ "alg": "RS256", "kid": id, "typ": "JWT" }),
                    &Self::claims(vm, &vm.bound(call.query("audience"))),
                )
            }
            _ => return None,
        }))
    }

    fn public(&self, world: &mut World, call: &Call) -> Option<Answer> {
        let is_known = match (call.path.as_str(), call.form("grant_type").as_str()) {
            ("/oauth2/v3/certs", _) => {
                let keys = self
                    .keys
                    .lock()
                    .unwrap()
                    .iter()
                    .map(|(id, key)| key.jwk(id))
                    .collect::<Value>();
                return Some(Answer::json(json!({ "keys": keys })));
            }
            ("/computeMetadata/v1/instance/service-accounts/default/token", _) => {
                call.header("metadata-flavor") == "Google"
            }
            ("/token", "urn:ietf:params:oauth:grant-type:token-exchange") => {
                call.form("subject_token") == world.secret
            }
            ("/token", "refresh_token") => {
                call.form("refresh_token") == world.secret && call.form("client_secret") == "cs"
            }
            ("/token", "urn:ietf:params:oauth:grant-type:jwt-bearer") => {
                let claims =
                    self.service_account.claims(&call.form("assertion")).unwrap_or_default();
                claims["iss"] == world.secret
                    && claims["aud"] == format!("{}/token", world.url)
                    && claims["scope"].is_string()
            }
            _ => return None,
        };
        Some(match is_known {
            true => Answer::json(
                json!({ "access_token": world.open_session(), "expires_in": world.session_life.as_secs(), "token_type": "Bearer" }),
            ),
            false => Answer::json(
                json!({ "error": "invalid_grant", "error_description": "account not found" }),
            )
            .with_status(400),
        })
    }

    fn is_authentic(&self, world: &World, call: &Call) -> bool {
        world.has_session(call.bearer())
    }

    fn api(&self, world: &mut World, call: &Call) -> Option<Answer> {
        let Some(path) = call
            .path
            .strip_prefix("/compute/v1/projects/lab-project/")
            .filter(|_| !world.is_secret_foreign)
        else {
            return Some(self.error(403));
        };
        let find = |key: &str| world.find(|vm| id(vm) == key || vm.name == key);
        let (field, items): (_, Vec<_>) =
            match (call.method.as_str(), &path.split('/').collect::<Vec<_>>()[..]) {
                ("GET", ["aggregated", "instances"]) => {
                    return Some(Answer::json(
                        json!({ "kind": "compute#instanceAggregatedList", "items": {} }),
                    ));
                }
                ("GET", ["zones", ZONE, "instances", key]) => {
                    return Some(Answer::json(instance(&find(key)?)));
                }
                ("GET", ["zones", ZONE, "instances", key, "getShieldedInstanceIdentity"]) => {
                    let signing = find(key)
                        .map(|_| self.attestation_key.files.run("pkey -in own.key -pubout"))?;
                    let key =
                        json!({ "ekPub": *self.endorsement_key.lock().unwrap(), "ekCert": "" });
                    return Some(Answer::json(
                        json!({ "encryptionKey": key, "signingKey": { "ekPub": signing } }),
                    ));
                }
                ("GET", ["zones", ZONE, "instances"]) => {
                    ("items", world.visible().iter().map(instance).collect())
                }
                (
                    "POST",
                    [
                        "regions",
                        "europe-west4",
                        "instanceGroupManagers",
                        "workers",
                        "listManagedInstances",
                    ],
                ) if call.header("content-length") == "0" => {
                    let members = world.visible().into_iter().filter(|vm| vm.is_member).map(
                        |vm| json!({ "id": id(&vm), "name": vm.name, "currentAction": "NONE" }),
                    );
                    (
                        "managedInstances",
                        members
                            .chain([json!({ "name": "next", "currentAction": "CREATING" })])
                            .collect(),
                    )
                }
                _ => return None,
            };
        let (items, next) =
            world.page(items, call.number("pageToken", 0), call.number("maxResults", 500).min(500));
        let mut list = json!({ "kind": "compute#list", field: items, "nextPageToken": next.map(|at| at.to_string()) });
        let mask = call.query("fields");
        let is_asked =
            |key: &str| mask.is_empty() || mask.split([',', '(', ')']).any(|asked| asked == key);
        for item in list[field].as_array_mut().unwrap() {
            item.as_object_mut().unwrap().retain(|key, _| is_asked(key));
        }
        list.as_object_mut()
            .unwrap()
            .retain(|key, value| is_asked(key) && !value.is_null() && *value != json!([]));
        Some(Answer::json(list))
    }

    fn error(&self, status: u16) -> Answer {
        let (reason, status) = match status {
            401 => ("authError", 401),
            403 => ("forbidden", 403),
            404 => ("notFound", 404),
            429 => ("rateLimitExceeded", 403),
            _ => ("backendError", status),
        };
        let error = json!({ "code": status, "message": "It failed.", "errors": [{ "domain": "global", "reason": reason }] });
        Answer::json(json!({ "error": error })).with_status(status)
    }
}

fn project(vm: &Vm) -> &'static str {
    if vm.is_foreign { "other-project" } else { "lab-project" }
}

/// Returns an ID that is too large for a float to hold exactly.
fn id(vm: &Vm) -> String {
    (9_100_000_000_000_000_000 + u64::from(vm.n)).to_string()
}

/// Describes the VM. The wrong network is in a Shared VPC, and has the same name as the right one.
fn instance(vm: &Vm) -> Value {
    let url = |project: &str, path: &str| {
        format!("https://www.googleapis.com/compute/v1/projects/{project}/{path}")
    };
    let mut nic = json!({
        "name": "nic0", "network": url(if vm.is_in_network { project(vm) } else { "host-project" }, "global/networks/k8s"),
        "aliasIpRanges": [{ "ipCidrRange": format!("{}/32", vm.pod_address) }], "accessConfigs": [{ "type": "ONE_TO_ONE_NAT", "natIP": vm.public_address }],
    });
    vm.private().into_iter().for_each(|ip| nic["networkIP"] = json!(ip));
    let items = vm.pairs().into_iter().chain([(
        "created-by",
        "projects/7391/regions/europe-west4/instanceGroupManagers/workers",
    )]);
    let second = json!({ "name": "nic1", "network": url(project(vm), "global/networks/k8s"), "networkIP": vm.pod_address });
    json!({
        "kind": "compute#instance", "id": id(vm), "name": vm.name, "status": if vm.is_running { "RUNNING" } else { "TERMINATED" },
        "zone": url(project(vm), &format!("zones/{ZONE}")), "machineType": url(project(vm), &format!("zones/{ZONE}/machineTypes/e2-standard-4")),
        "creationTimestamp": format!("{:.3}", vm.started), "lastStartTimestamp": format!("{:.3}", vm.started), "networkInterfaces": [second, nic],
        "serviceAccounts": [{ "email": "nodes@lab-project.iam.gserviceaccount.com", "scopes": [] }], "labels": { "env": "lab" }, "disks": [{ "boot": true }],
        "metadata": { "items": Value::from_iter(items.map(|(key, value)| json!({ "key": key, "value": value }))) },
    })
}
