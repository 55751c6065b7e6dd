//! This fake serves Linode's API v4.

use serde_json::{Value, json};

use super::{Answer, Call, MINUTE, Traits, Vendor, Vm, World};
use crate::Site;

pub struct Linode;

impl Vendor for Linode {
    fn traits(&self) -> Traits {
        Traits {
            provider: "linode",
            members: "tags: worker",
            signs: false,
            has_unique_names: true,
            limits: &[(200, MINUTE)],
            burst: 40,
        }
    }

    fn keys(&self, _: &Site, url: &str) -> String {
        format!("endpoint: '{url}', vpc: [12, 123]")
    }

    fn identity(&self, vm: &Vm) -> [String; 3] {
        [format!("linode/{}", vm.n), vm.name.clone(), format!("linode://{}", vm.n)]
    }

    fn metadata(&self, vm: &Vm, call: &Call) -> Option<Answer> {
        let wants_json = call.header("accept") == "application/json";
        match (call.method.as_str(), call.path.as_str()) {
            ("PUT", "/v1/token") if !call.header("metadata-token-expiry-seconds").is_empty() => {
                Some(if wants_json {
                    Answer::json(json!(["e80eb8"]))
                } else {
                    Answer::text("e80eb8\n")
                })
            }
            ("GET", "/v1/instance") if call.header("metadata-token") == "e80eb8" => {
                Some(match wants_json {
                    true => {
                        Answer::json(json!({ "id": vm.n, "label": vm.name, "region": "de-fra-2" }))
                    }
                    false => Answer::text(format!("id: {}\nlabel: {}\n", vm.n, vm.name)),
                })
            }
            _ => None,
        }
    }

    fn api(&self, world: &mut World, call: &Call) -> Option<Answer> {
        let find = |id: &str| world.find(|vm| vm.n.to_string() == id);
        let items: Vec<_> = match call.parts()[..] {
            ["v4", "linode", "instances", id] => return Some(Answer::json(linode(&find(id)?))),
            ["v4", "linode", "instances", id, "ips"] => {
                return Some(Answer::json(
                    json!({ "ipv4": { "public": [], "private": [], "shared": [], "vpc": addresses(&find(id)?) }, "ipv6": null }),
                ));
            }
            ["v4", "linode", "instances"] => world.visible().iter().map(linode).collect(),
            ["v4", "vpcs", id @ ("12" | "123"), "ips"] if !world.is_secret_foreign => {
                let vpc: u32 = id.parse().unwrap();
                let balancer = json!({ "linode_id": null, "nodebalancer_id": 1, "vpc_id": vpc, "active": true, "address": "198.18.9.9" });
                world
                    .visible()
                    .iter()
                    .flat_map(addresses)
                    .chain([balancer])
                    .filter(|entry| entry["vpc_id"] == vpc)
                    .collect()
            }
            _ => return None,
        };
        let (page, results) = (call.number("page", 1), items.len());
        let (data, pages) =
            world.numbered_page(items, page, call.number("page_size", 100).clamp(25, 500));
        Some(Answer::json(
            json!({ "data": data, "page": page, "pages": pages, "results": results }),
        ))
    }

    fn error(&self, status: u16) -> Answer {
        let reason = match status {
            401 => "Invalid Token",
            403 => "Unauthorized",
            404 => "Not found",
            429 => "Too many requests",
            _ => "Please try again",
        };
        Answer::json(json!({ "errors": [{ "reason": reason }] })).with_status(status)
    }
}

/// Describes the VM. The verifier must ignore its address in the data centre's shared network, so
/// that address is never dialed.
fn linode(vm: &Vm) -> Value {
    json!({
        "id": vm.n, "label": vm.name, "status": if vm.is_running { "running" } else { "offline" }, "hypervisor": "kvm",
        "created": vm.started.strftime("%FT%T").to_string(), "region": "de-fra-2", "type": "g6-standard-2", "image": "linode/debian13",
        "tags": vm.words(), "ipv4": ["192.168.128.7", vm.public_address], "ipv6": null, "interface_generation": "legacy_config",
    })
}

fn addresses(vm: &Vm) -> Vec<Value> {
    let vpc = if vm.is_in_network { 123 } else { 124 };
    let entry = |active, address, range| json!({ "linode_id": vm.n, "vpc_id": vpc, "subnet_id": 1, "active": active, "address": address, "address_range": range, "nat_1_1": null });
    let others = [
        entry(false, Some(vm.pod_address), None),
        entry(true, None, Some(format!("{}/32", vm.pod_address))),
    ];
    others.into_iter().chain(vm.private().map(|ip| entry(true, Some(ip), None))).collect()
}
