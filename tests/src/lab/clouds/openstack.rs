//! This fake serves Keystone v3, Nova 2.47 and Neutron. Every network has the same name, which a
//! project member can arrange.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Answer, Call, Traits, Vendor, Vm, World, uuid};
use crate::Site;

pub struct OpenStack;

impl OpenStack {
    pub const PROJECT: &str = "6f70656e737461636b20342065766572";
}

impl Vendor for OpenStack {
    fn traits(&self) -> Traits {
        Traits {
            provider: "openstack",
            members: "metadata: {role: worker}",
            signs: false,
            has_unique_names: false,
            limits: &[],
            burst: 15,
        }
    }

    fn keys(&self, _: &Site, _: &str) -> String {
        format!("project: {}, network: {}", Self::PROJECT, uuid(1, 1))
    }

    fn credentials(&self, World { url, secret, .. }: &World) -> (&'static str, String) {
        let auth = format!(
            "auth_url: '{url}/identity/v3', application_credential_id: app, application_credential_secret: {secret}"
        );
        (
            "clouds_file: credentials",
            format!(
                "clouds: {{lab: {{auth_type: v3applicationcredential, identity_api_version: 3, region_name: One, auth: {{{auth}}}}}}}"
            ),
        )
    }

    fn identity(&self, vm: &Vm) -> [String; 3] {
        let id = uuid(2, vm.n);
        [
            format!("openstack/{}/{id}", project(vm.is_foreign)),
            vm.name.clone(),
            format!("openstack:///{id}"),
        ]
    }

    fn metadata(&self, vm: &Vm, call: &Call) -> Option<Answer> {
        let item = json!({ "uuid": uuid(2, vm.n), "name": vm.name, "project_id": project(vm.is_foreign), "launch_index": 0 });
        (call.path == "/openstack/latest/meta_data.json").then(|| Answer::json(item))
    }

    fn public(&self, world: &mut World, call: &Call) -> Option<Answer> {
        let body: Value = serde_json::from_str(&call.body)
            .ok()
            .filter(|_| call.path == "/identity/v3/auth/tokens")?;
        let by_application = json!({ "methods": ["application_credential"], "application_credential": { "id": "app", "secret": world.secret } });
        let user = json!({ "name": "verifier", "domain": { "name": "Default" }, "password": world.secret });
        let by_password = json!({ "identity": { "methods": ["password"], "password": { "user": user } }, "scope": { "project": { "id": Self::PROJECT } } });
        if ![json!({ "identity": by_application }), by_password].contains(&body["auth"]) {
            return Some(self.error(401));
        }
        let service = |kind: &str, path: &str| {
            let at = |region, interface, path| json!({ "region_id": region, "region": region, "interface": interface, "url": format!("{}/{path}", world.url) });
            json!({ "type": kind, "endpoints": [at("Two", "public", "elsewhere"), at("One", "admin", "elsewhere"), at("One", "public", path)] })
        };
        let token = json!({
            "project": { "id": project(world.is_secret_foreign) }, "expires_at": format!("{:.6}", Timestamp::now() + world.session_life),
            "catalog": [service("image", "glance"), service("compute", "nova/v2.1"), service("network", "neutron/")],
        });
        Some(
            Answer::json(json!({ "token": token }))
                .with_status(201)
                .with_header("x-subject-token", world.open_session()),
        )
    }

    fn is_authentic(&self, world: &World, call: &Call) -> bool {
        world.has_session(call.header("x-auth-token"))
    }

    fn api(&self, world: &mut World, call: &Call) -> Option<Answer> {
        let (kind, items, size): (_, Vec<_>, _) = match call.parts()[..] {
            ["neutron", "v2.0", "networks", id] if id == uuid(1, 1) => {
                return Some(Answer::json(json!({ "network": { "id": id } })));
            }
            ["nova", "v2.1", "servers", "detail"] => (
                "servers",
                world.visible().iter().map(server).collect(),
                call.number("limit", 1000),
            ),
            ["nova", "v2.1", "servers", id] => {
                return Some(Answer::json(
                    json!({ "server": server(&world.find(|vm| uuid(2, vm.n) == id)?) }),
                ));
            }
            ["neutron", "v2.0", "ports"] => {
                let wanted = call.all("device_id");
                (
                    "ports",
                    world
                        .visible()
                        .iter()
                        .filter(|vm| wanted.contains(&uuid(2, vm.n)))
                        .flat_map(ports)
                        .collect(),
                    1000,
                )
            }
            _ => return None,
        };
        let start =
            items.iter().position(|item| item["id"] == call.query("marker")).map_or(0, |at| at + 1);
        let (page, _) = world.page(items, start, size);
        // A full page has a `next` link, even if nothing follows it.
        let last = page.last().filter(|_| page.len() == size.min(world.largest_page));
        let link = last.map(|last| json!({ "rel": "next", "href": format!("http://nova.invalid/?limit={size}&marker={}", last["id"].as_str().unwrap()) }));
        let mut list = json!({ kind: page });
        link.into_iter().for_each(|link| list[format!("{kind}_links")] = json!([link]));
        Some(Answer::json(list))
    }

    fn error(&self, status: u16) -> Answer {
        let (kind, status) = match status {
            401 => ("error", 401),
            403 => ("forbidden", 403),
            404 => ("itemNotFound", 404),
            429 => ("overLimit", 413),
            _ => ("computeFault", status),
        };
        Answer::json(json!({ kind: { "code": status, "message": "The request failed." } }))
            .with_status(status)
    }
}

fn project(is_foreign: bool) -> &'static str {
    if is_foreign { "0123456789abcdef0123456789abcdef" } else { OpenStack::PROJECT }
}

fn server(vm: &Vm) -> Value {
    let all = [
        (Some(vm.pod_address), "fixed"),
        (Some(vm.public_address), "floating"),
        (vm.private(), "fixed"),
    ];
    let addresses = all.into_iter().filter_map(|(ip, kind)| {
        Some(json!({ "addr": ip?, "version": 4, "OS-EXT-IPS:type": kind }))
    });
    json!({
        "id": uuid(2, vm.n), "name": vm.name, "status": if vm.is_running { "ACTIVE" } else { "SHUTOFF" },
        "tenant_id": project(vm.is_foreign), "user_id": "fake", "created": format!("{:.0}", vm.started),
        "OS-SRV-USG:launched_at": vm.started.strftime("%FT%T%.6f").to_string(), "OS-EXT-AZ:availability_zone": "nova",
        "flavor": { "original_name": "m1.large", "vcpus": 4 }, "image": "", "metadata": vm.pairs(),
        "addresses": { "private": Value::from_iter(addresses) },
    })
}

/// Returns the server's ports. The first belongs to someone else, and only claims to be attached to
/// this server.
fn ports(vm: &Vm) -> Vec<Value> {
    let all = [
        (3, 1, Some(vm.metadata)),
        (4, 9, Some(vm.pod_address)),
        (5, if vm.is_in_network { 1 } else { 2 }, vm.private()),
    ];
    let port = |(kind, network, ip): (u8, u32, Option<std::net::IpAddr>)| {
        Some(json!({
            "id": uuid(kind, vm.n), "device_id": uuid(2, vm.n), "device_owner": "compute:nova", "network_id": uuid(1, network),
            "fixed_ips": [{ "subnet_id": uuid(6, network), "ip_address": ip? }], "allowed_address_pairs": [{ "ip_address": vm.pod_address }],
        }))
    };
    all.into_iter().filter_map(port).collect()
}
