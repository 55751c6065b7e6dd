//! This fake serves Hetzner Cloud's API v1.

use serde_json::{Value, json};

use super::{Answer, Call, HOUR, Traits, Vendor, Vm, World};
use crate::Site;

pub struct Hetzner;

impl Vendor for Hetzner {
    fn traits(&self) -> Traits {
        Traits {
            provider: "hetzner",
            members: "labels: {role: worker}",
            signs: false,
            has_unique_names: true,
            limits: &[(3600, HOUR)],
            burst: 600,
        }
    }

    fn keys(&self, _: &Site, url: &str) -> String {
        format!("endpoint: '{url}', network: 4711")
    }

    fn identity(&self, vm: &Vm) -> [String; 3] {
        [format!("hetzner/{}", vm.n), vm.name.clone(), format!("hcloud://{}", vm.n)]
    }

    fn metadata(&self, vm: &Vm, call: &Call) -> Option<Answer> {
        (call.path == "/hetzner/v1/metadata/instance-id").then(|| Answer::text(vm.n.to_string()))
    }

    fn api(&self, world: &mut World, call: &Call) -> Option<Answer> {
        Some(Answer::json(match call.parts()[..] {
            ["v1", "networks", "4711"] if !world.is_secret_foreign => {
                json!({ "network": { "id": 4711, "name": "k8s" } })
            }
            ["v1", "servers", id] => {
                json!({ "server": server(&world.find(|vm| vm.n.to_string() == id)?) })
            }
            ["v1", "servers"] => {
                let page = call.number("page", 1);
                let (vms, last) =
                    world.numbered_page(world.visible(), page, call.number("per_page", 25).min(50));
                let pagination = json!({ "page": page, "next_page": (page < last).then_some(page + 1), "last_page": last });
                json!({ "servers": vms.iter().map(server).collect::<Value>(), "meta": { "pagination": pagination } })
            }
            _ => return None,
        }))
    }

    fn error(&self, status: u16) -> Answer {
        let code = match status {
            401 => "unauthorized",
            403 => "forbidden",
            404 => "not_found",
            429 => "rate_limit_exceeded",
            _ => "server_error",
        };
        Answer::json(
            json!({ "error": { "code": code, "message": code.replace('_', " "), "details": {} } }),
        )
        .with_status(status)
    }
}

fn server(vm: &Vm) -> Value {
    let network = if vm.is_in_network { 4711 } else { 4712 };
    let own = vm.private().map(|ip| json!({ "network": network, "ip": ip, "alias_ips": [vm.pod_address], "mac_address": "86:00:00:00:00:01" }));
    let other = json!({ "network": 1, "ip": vm.pod_address, "alias_ips": [], "mac_address": "86:00:00:00:00:02" });
    json!({
        "id": vm.n, "name": vm.name, "status": if vm.is_running { "running" } else { "off" },
        "created": vm.started.strftime("%FT%T+00:00").to_string(), "locked": false, "labels": vm.pairs(),
        "location": { "id": 1, "name": "fsn1", "network_zone": "eu-central" }, "server_type": { "id": 114, "name": "cx23" }, "image": null,
        "public_net": { "ipv4": { "id": 1, "ip": vm.public_address, "blocked": false }, "ipv6": null, "floating_ips": [] },
        "private_net": Value::from_iter([other].into_iter().chain(own)),
    })
}
