use serde_json::json;

use super::*;
use crate::recorded::{Recorded, summary_of_server};

const NETWORK: &str = "00000000-0000-0000-0000-000000000001";
const LISTED: &str = "764e369e-a874-4401-b7ce-43e4760888da";

/// There is no sample reply from Neutron, so the port is made up. Nova reports only the first of
/// the port's addresses.
fn describe(found: &Described) -> Value {
    let fixed_ips = ["192.168.1.30", "198.18.0.1"].map(|text| FixedIp { ip_address: text.into() });
    let port = Port {
        device_id: found.id.clone(),
        network_id: NETWORK.into(),
        fixed_ips: fixed_ips.into(),
    };
    summary_of_server(found.server(&[NETWORK.into()], &[port], ""))
}

#[test]
fn nova_s_sample_of_a_server_is_described() {
    let Some(openstack) = Recorded::of("openstack") else { return };
    let id = "9168b536-cd40-4630-b43f-b259807c6e87";
    assert_eq!(
        describe(&openstack.json::<One>("server.json").server),
        json!({
            "id": format!("openstack/6f70656e737461636b20342065766572/{id}"),
            "state": "running",
            "started": "2017-02-14T19:23:59.895661Z",
            "launched": "2017-02-14T19:23:58Z",
            "primary": ["192.168.1.30"],
            "other": [],
            "names": [],
            "provider_id": format!("openstack:///{id}"),
            "facts": {
                "address": "192.168.1.30",
                "cloud": "own",
                "image": "70a599e0-31e7-49b7-b260-868f441e862b",
                "instance_id": id,
                "metadata:My Server Name": "Apache1",
                "name": "new-server-test",
                "network": NETWORK,
                "user": "admin",
                (fact::ZONE): "us-west",
                (fact::TYPE): "m1.tiny.specs",
            },
        })
    );
}

#[test]
fn nova_s_sample_of_a_list_gives_its_server_and_its_marker() {
    let Some(openstack) = Recorded::of("openstack") else { return };
    let List { servers: Items(servers), servers_links } = openstack.json("server-list.json");
    let all = servers.iter().map(describe);
    assert_eq!(
        Value::from_iter(all.map(|one| json!([one["provider_id"], one["state"], one["primary"]]))),
        json!([[format!("openstack:///{LISTED}"), "running", ["192.168.1.30"]]])
    );
    assert_eq!(marker(&servers_links).as_deref(), Some(LISTED));
}
