//! This fake serves DigitalOcean's API v2. Every seventh droplet has GPUs, so the default list call
//! omits it.

use serde_json::{Value, json};

use super::{Answer, Call, HOUR, MINUTE, Traits, Vendor, Vm, World, uuid};
use crate::Site;

pub struct DigitalOcean;

impl Vendor for DigitalOcean {
    fn traits(&self) -> Traits {
        Traits {
            provider: "digitalocean",
            members: "tags: [k8s, worker]",
            signs: false,
            has_unique_names: false,
            limits: &[(5000, HOUR), (250, MINUTE)],
            burst: 85,
        }
    }

    fn keys(&self, _: &Site, url: &str) -> String {
        format!("endpoint: '{url}', vpc: {}", uuid(1, 1))
    }

    fn identity(&self, vm: &Vm) -> [String; 3] {
        [format!("digitalocean/{}", vm.n), vm.name.clone(), format!("digitalocean://{}", vm.n)]
    }

    fn metadata(&self, vm: &Vm, call: &Call) -> Option<Answer> {
        (call.path == "/metadata/v1/id").then(|| Answer::text(vm.n.to_string()))
    }

    fn api(&self, world: &mut World, call: &Call) -> Option<Answer> {
        Some(Answer::json(match call.parts()[..] {
            ["v2", "vpcs", id] if id == uuid(1, 1) && !world.is_secret_foreign => {
                json!({ "vpc": { "id": id } })
            }
            ["v2", "droplets", id] => {
                json!({ "droplet": droplet(&world.find(|vm| vm.n.to_string() == id)?) })
            }
            ["v2", "droplets"] => {
                let (mut vms, page) = (world.visible(), call.number("page", 1));
                vms.retain(|vm| (vm.n % 7 == 0) == (call.query("type") == "gpus"));
                let total = vms.len();
                let (vms, last) =
                    world.numbered_page(vms, page, call.number("per_page", 20).min(200));
                let next =
                    format!("https://api.digitalocean.invalid/v2/droplets?page={}", page + 1);
                let links =
                    if page < last { json!({ "pages": { "next": next } }) } else { json!({}) };
                json!({ "droplets": vms.iter().map(droplet).collect::<Value>(), "links": links, "meta": { "total": total } })
            }
            _ => return None,
        }))
    }

    fn error(&self, status: u16) -> Answer {
        let id = match status {
            401 => "unauthorized",
            403 => "forbidden",
            404 => "not_found",
            429 => "too_many_requests",
            _ => "server_error",
        };
        Answer::json(json!({ "id": id, "message": id.replace('_', " ") })).with_status(status)
    }
}

fn droplet(vm: &Vm) -> Value {
    let address = |ip, kind| json!({ "ip_address": ip, "netmask": "255.255.240.0", "gateway": "", "type": kind });
    let v4 = [address(vm.public_address, "public")]
        .into_iter()
        .chain(vm.private().map(|ip| address(ip, "private")));
    json!({
        "id": vm.n, "name": vm.name, "status": if vm.is_running { "active" } else { "off" }, "memory": 4096, "locked": false,
        "created_at": format!("{:.0}", vm.started), "size_slug": "s-2vcpu-4gb", "region": { "slug": "fra1", "name": "Frankfurt 1" },
        "image": { "id": 63663980, "slug": "debian-13-x64" }, "tags": vm.words(), "networks": { "v4": Value::from_iter(v4), "v6": [] },
        "vpc_uuid": uuid(1, if vm.is_in_network { 1 } else { 2 }),
    })
}
