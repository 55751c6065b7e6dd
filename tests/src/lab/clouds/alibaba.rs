//! This fake serves ECS 2014-05-26 and STS 2015-04-01, and checks the V3 signature.

use jiff::Timestamp;
use nodeproof_protocol::Fingerprint;
use ring::hmac;
use serde_json::{Value, json};

use super::{Answer, Call, Signer, Traits, Vendor, Vm, World};
use crate::Site;

const REGION: &str = "cn-beijing";
const METADATA_TOKEN: &str = "hardened";

pub struct Alibaba(pub Signer);

impl Default for Alibaba {
    fn default() -> Self {
        Self(Signer::new("Unknown", None, ""))
    }
}

impl Alibaba {
    pub fn document(vm: &Vm) -> String {
        json!({ "zone-id": "cn-beijing-h", "instance-id": id(vm), "region-id": REGION, "owner-account-id": account(vm.is_foreign), "private-ipv4": vm.address }).to_string()
    }

    /// Returns the VM's document with `audience` inserted unescaped.
    pub fn with_audience(vm: &Vm, audience: &str) -> String {
        format!(r#"{},"audience":"{audience}"}}"#, Self::document(vm).trim_end_matches('}'))
    }
}

impl Vendor for Alibaba {
    fn traits(&self) -> Traits {
        Traits {
            provider: "alibaba",
            members: "tags: {role: worker}",
            signs: true,
            has_unique_names: false,
            limits: &[],
            burst: 50,
        }
    }

    fn keys(&self, site: &Site, url: &str) -> String {
        site.write("alibaba.crt", &self.0.pem());
        let metadata = url.trim_start_matches("http://");
        format!(
            "endpoint: '{url}', sts_endpoint: '{url}', metadata_endpoint: '{metadata}', account: {}, region: {REGION}, vpc: vpc-2ze1, identity_certificate: alibaba.crt",
            account(false)
        )
    }

    fn credentials(&self, world: &World) -> (&'static str, String) {
        let profile = json!({ "name": "lab", "mode": "AK", "access_key_id": format!("LTAI{}", key_id(&world.secret)), "access_key_secret": world.secret, "sts_token": "" });
        ("credentials_file: credentials", json!({ "current": "lab", "profiles": [{ "name": "other", "mode": "External" }, profile] }).to_string())
    }

    fn identity(&self, vm: &Vm) -> [String; 3] {
        let name = format!("{REGION}.{}", id(vm));
        [format!("alibaba/{}/{REGION}/{}", account(vm.is_foreign), id(vm)), name.clone(), name]
    }

    fn metadata(&self, vm: &Vm, call: &Call) -> Option<Answer> {
        metadata_token(call).or_else(|| {
            match call.path.strip_prefix("/latest/dynamic/instance-identity/")? {
                "document" => Some(Answer::text(Self::document(vm))),
                "pkcs7" => Some(Answer::text(
                    self.0.pkcs7(&Self::with_audience(vm, &vm.bound(call.query("audience"))), &[]),
                )),
                _ => None,
            }
        })
    }

    fn public(&self, world: &mut World, call: &Call) -> Option<Answer> {
        let mut keys = || {
            let token = world.open_session();
            json!({ "Code": "Success", "AccessKeyId": "STS.1", "AccessKeySecret": token, "SecurityToken": token, "Expiration": format!("{:.0}", Timestamp::now() + world.session_life) })
        };
        if call.query("Action") == "AssumeRoleWithOIDC" {
            let is_whole = ["RoleArn", "OIDCProviderArn", "RoleSessionName"]
                .iter()
                .all(|key| !call.form(key).is_empty());
            return Some(if is_whole && call.form("OIDCToken") == "jwt" {
                Answer::json(json!({ "Credentials": keys() }))
            } else {
                self.error(403)
            });
        }
        call.path.strip_prefix("/latest/")?;
        metadata_token(call).or_else(|| {
            match call.path.strip_prefix("/latest/meta-data/ram/security-credentials/")? {
                "" => Some(Answer::text("verifier")),
                "verifier" => Some(Answer::json(keys())),
                _ => None,
            }
        })
    }

    fn is_authentic(&self, world: &World, call: &Call) -> bool {
        let (id, secret) = match call.header("x-acs-security-token") {
            "" => (format!("LTAI{}", key_id(&world.secret)), world.secret.as_str()),
            token if world.has_session(token) => ("STS.1".into(), token),
            _ => return false,
        };
        let mut names: Vec<_> = call
            .headers
            .keys()
            .map(|name| name.as_str())
            .filter(|name| name.starts_with("x-acs-") || ["host", "content-type"].contains(name))
            .collect();
        names.sort();
        let mut pairs: Vec<_> = call.raw_query.split('&').collect();
        pairs.sort();
        let (lines, hash) =
            (names.iter().map(|name| format!("{name}:{}\n", call.header(name))), |text: &str| {
                Fingerprint::of(text.as_bytes()).hex()
            });
        let request = [
            call.method.as_str(),
            &call.path,
            &pairs.join("&"),
            &String::from_iter(lines),
            &names.join(";"),
            &hash(&call.body),
        ]
        .join("\n");
        let signature = hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()),
            format!("ACS3-HMAC-SHA256\n{}", hash(&request)).as_bytes(),
        );
        call.header("authorization")
            == format!(
                "ACS3-HMAC-SHA256 Credential={id},SignedHeaders={},Signature={}",
                names.join(";"),
                hex::encode(signature)
            )
    }

    fn api(&self, world: &mut World, call: &Call) -> Option<Answer> {
        Some(Answer::json(match (call.header("x-acs-action"), call.header("x-acs-version")) {
            ("GetCallerIdentity", "2015-04-01") => {
                json!({ "AccountId": account(world.is_secret_foreign), "IdentityType": "RAMUser" })
            }
            ("DescribeInstances", "2014-05-26") if call.query("DryRun") == "true" => {
                return Some(failure(400, "DryRunOperation"));
            }
            ("DescribeInstances", "2014-05-26") if call.query("RegionId") == REGION => {
                let ids: Vec<String> = serde_json::from_str(&call.query("InstanceIds")).ok()?;
                if ids.len() > 100 {
                    return Some(failure(400, "InvalidParameter"));
                }
                let vms = world.visible().into_iter().filter(|vm| ids.contains(&id(vm))).collect();
                let (vms, next) = world.page(
                    vms,
                    call.number("NextToken", 0),
                    call.number("MaxResults", 10).min(100),
                );
                json!({ "Instances": { "Instance": vms.iter().map(instance).collect::<Value>() }, "NextToken": next.map(|at| at.to_string()).unwrap_or_default() })
            }
            _ => return None,
        }))
    }

    fn error(&self, status: u16) -> Answer {
        match status {
            401 => failure(400, "InvalidAccessKeyId.NotFound"),
            403 => failure(403, "Forbidden.RAM"),
            404 => failure(404, "InvalidAction.NotFound"),
            429 => failure(400, "Throttling.User"),
            _ => failure(status, "InternalError"),
        }
    }
}

fn failure(status: u16, code: &str) -> Answer {
    Answer::json(json!({ "RequestId": "1", "HostId": "ecs", "Code": code, "Message": "The request was: token s3cret" })).with_status(status)
}

/// Returns `None` if the call already has the metadata token.
fn metadata_token(call: &Call) -> Option<Answer> {
    if call.method == "PUT"
        && call.path == "/latest/api/token"
        && !call.header("x-aliyun-ecs-metadata-token-ttl-seconds").is_empty()
    {
        return Some(Answer::text(METADATA_TOKEN));
    }
    (call.header("x-aliyun-ecs-metadata-token") != METADATA_TOKEN)
        .then(|| Answer::text("").with_status(403))
}

fn key_id(secret: &str) -> &str {
    secret.rsplit('-').next().unwrap()
}

fn account(is_foreign: bool) -> &'static str {
    if is_foreign { "1609000000000002" } else { "1609000000000001" }
}

fn id(vm: &Vm) -> String {
    format!("i-2zexq{:015}", vm.n)
}

fn instance(vm: &Vm) -> Value {
    let secondary = json!({ "Type": "Secondary", "PrimaryIpAddress": vm.pod_address });
    let primary = vm.private().map(|ip| json!({ "Type": "Primary", "PrimaryIpAddress": ip, "PrivateIpSets": { "PrivateIpSet": [{ "PrivateIpAddress": vm.pod_address }] } }));
    json!({
        "InstanceId": id(vm), "InstanceName": vm.name, "Status": if vm.is_running { "Running" } else { "Stopped" }, "RegionId": REGION, "ZoneId": "cn-beijing-h",
        "StartTime": Timestamp::now().strftime("%FT%H:%MZ").to_string(), "CreationTime": vm.started.strftime("%FT%H:%MZ").to_string(), "InstanceType": "ecs.g7.large", "ImageId": "m-2ze1",
        "VpcAttributes": { "VpcId": if vm.is_in_network { "vpc-2ze1" } else { "vpc-2ze2" }, "VSwitchId": "vsw-2ze1", "PrivateIpAddress": { "IpAddress": [vm.pod_address, vm.address] } },
        "NetworkInterfaces": { "NetworkInterface": Value::from_iter([secondary].into_iter().chain(primary)) },
        "PublicIpAddress": { "IpAddress": [] }, "EipAddress": { "IpAddress": vm.public_address }, "Tags": { "Tag": [{ "TagKey": "role", "TagValue": vm.pairs()["role"] }] },
    })
}
