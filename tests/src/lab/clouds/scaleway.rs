//! This fake serves Scaleway's Instance, IPAM and VPC APIs. The verifier's key spans projects.

use serde_json::{Value, json};

use super::{Answer, Call, Traits, Vendor, Vm, World, uuid};
use crate::Site;

pub struct Scaleway;

impl Vendor for Scaleway {
    fn traits(&self) -> Traits {
        Traits {
            provider: "scaleway",
            members: "tags: [worker]",
            signs: false,
            has_unique_names: false,
            limits: &[],
            burst: 15,
        }
    }

    fn keys(&self, _: &Site, url: &str) -> String {
        format!(
            "endpoint: '{url}', project: {}, zone: [fr-par-1, fr-par-2], private_network: {}",
            uuid(0, 1),
            uuid(1, 1)
        )
    }

    fn identity(&self, vm: &Vm) -> [String; 3] {
        let id = uuid(2, vm.n);
        [
            format!("scaleway/{}/fr-par-1/{id}", project(vm)),
            vm.name.clone(),
            format!("scaleway://instance/fr-par-1/{id}"),
        ]
    }

    fn metadata(&self, vm: &Vm, call: &Call) -> Option<Answer> {
        let mut conf = json!({ "id": uuid(2, vm.n), "name": vm.name, "project": project(vm), "location": { "zone_id": "par1" } });
        if vm.n.is_multiple_of(2) {
            conf["zone"] = "fr-par-1".into();
        }
        (call.path == "/conf" && call.query("format") == "json").then(|| Answer::json(conf))
    }

    fn is_authentic(&self, world: &World, call: &Call) -> bool {
        call.header("x-auth-token") == world.secret
    }

    fn api(&self, world: &mut World, call: &Call) -> Option<Answer> {
        let (mut vms, page) = (world.visible(), call.number("page", 1));
        Some(match call.parts()[..] {
            ["vpc", "v2", "regions", "fr-par", "private-networks", id]
                if id == uuid(1, 1) && !world.is_secret_foreign =>
            {
                Answer::json(json!({ "id": id }))
            }
            ["instance", "v1", "zones", "fr-par-1", "servers", id] => {
                vms.extend(world.vms.iter().filter(|vm| vm.is_foreign).cloned());
                Answer::json(
                    json!({ "server": server(vms.iter().find(|vm| uuid(2, vm.n) == id)?) }),
                )
            }
            ["instance", "v1", "zones", zone, "servers"] => {
                vms.retain(|vm| zone == "fr-par-1" && project(vm) == call.query("project"));
                let total = vms.len();
                let (vms, _) = world.numbered_page(vms, page, call.number("per_page", 50).min(100));
                Answer::json(json!({ "servers": vms.iter().map(server).collect::<Value>() }))
                    .with_header("x-total-count", total)
            }
            ["ipam", "v1", "regions", "fr-par", "ips"] => {
                let wanted = call.all("resource_ids");
                let ips = vms.iter().flat_map(|vm| {
                    [(uuid(3, vm.n), Some(vm.pod_address)), (uuid(4, vm.n), vm.private())]
                });
                let ips = ips.filter(|(nic, _)| wanted.is_empty() || wanted.contains(nic)).filter_map(|(nic, ip)| {
                    Some(json!({ "address": format!("{}/22", ip?), "is_ipv6": false, "resource": { "type": "instance_private_nic", "id": nic } }))
                });
                let ips: Vec<_> = ips.collect();
                let total = ips.len();
                Answer::json(
                    json!({ "total_count": total, "ips": world.numbered_page(ips, page, call.number("page_size", 20).min(100)).0 }),
                )
            }
            _ => return None,
        })
    }

    fn error(&self, status: u16) -> Answer {
        let kind = match status {
            401 => "denied_authentication",
            403 => "permissions_denied",
            404 => "not_found",
            429 => "too_many_requests",
            _ => "internal_server_error",
        };
        Answer::json(json!({ "type": kind, "message": kind.replace('_', " ") })).with_status(status)
    }
}

fn project(vm: &Vm) -> String {
    uuid(0, if vm.is_foreign { 2 } else { 1 })
}

fn server(vm: &Vm) -> Value {
    let nic = |kind, network| json!({ "id": uuid(kind, vm.n), "private_network_id": uuid(1, network), "state": "available" });
    json!({
        "id": uuid(2, vm.n), "name": vm.name, "hostname": vm.name, "project": project(vm), "zone": "fr-par-1",
        "state": if vm.is_running { "running" } else { "stopped in place" }, "creation_date": vm.started.strftime("%FT%T%.6f+00:00").to_string(),
        "commercial_type": "PRO2-XS", "image": { "id": uuid(5, 1), "name": "Debian" }, "tags": vm.words(), "private_ip": null,
        "public_ips": [{ "address": vm.public_address, "family": "inet", "provisioning_mode": "dhcp" }],
        "private_nics": [nic(3, 9), nic(4, if vm.is_in_network { 1 } else { 2 })],
    })
}
