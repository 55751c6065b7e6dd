use serde_json::{Value, json};

use super::*;
use crate::recorded::{Recorded, summary_of_server};

const PROJECT: &str = "002229b9-ad96-4c26-896f-50d6986b7a6a";
const NETWORK: &str = "87a05e2f-e75a-421a-a68a-6138f418e8e8";
const SERVER: &str = "1e667cec-32aa-4024-8e0a-752deaf3a258";

fn describe(scaleway: &Recorded, found: &Described) -> Value {
    let settings = Settings::default();
    let project = Project {
        api: Api::new(&settings, StaticToken::new(&settings, &[]).unwrap(), BUDGET).unwrap(),
        endpoint: String::new(),
        id: PROJECT.into(),
        region: "fr-par".into(),
        zones: vec!["fr-par-1".into()],
        networks: vec![NETWORK.into()],
    };
    let Ips { ips, total_count } = scaleway.json("ipam-ips.json");
    assert_eq!(next_cursor(None, ips.len(), Some(total_count)), None);
    summary_of_server(project.server(found, &ips))
}

#[test]
fn a_recorded_server_is_described_with_its_addresses_from_ipam() {
    let Some(scaleway) = Recorded::of("scaleway") else { return };
    assert_eq!(
        describe(&scaleway, &scaleway.json::<One>("server.json").server),
        json!({
            "id": format!("scaleway/{PROJECT}/fr-par-1/{SERVER}"),
            "state": "not running: stopped",
            "started": "2026-07-30T12:53:15.329168Z",
            "launched": null,
            "primary": ["172.16.16.2", "fdfc:26c2:136f:b3d4:31df:4a1b:e114:9e82"],
            "other": [],
            "names": [
                "tf-server-datasource-private-ips-0",
                format!("{SERVER}.pub.instances.scw.cloud"),
                format!("{SERVER}.priv.instances.scw.cloud"),
            ],
            "provider_id": format!("scaleway://instance/fr-par-1/{SERVER}"),
            "facts": {
                "address": "172.16.16.2",
                "cloud": "own",
                "image": "fc4d4e26-849d-4e03-b933-cb1626ca8cad",
                "instance_id": SERVER,
                "name": "tf-server-datasource-private-ips-0",
                "network": NETWORK,
                "tags:data_scaleway_instance_servers": "set",
                "tags:private-ips": "set",
                "tags:terraform-test": "set",
                (fact::ZONE): "fr-par-1",
                (fact::TYPE): "DEV1-S",
            },
        })
    );
}

#[test]
fn each_server_of_a_recorded_list_gets_only_its_own_addresses() {
    let Some(scaleway) = Recorded::of("scaleway") else { return };
    let Items(servers) = scaleway.json::<List>("server-list.json").servers;
    let [other, own] = &servers[..] else { panic!("{} servers", servers.len()) };
    let alone = scaleway.json::<One>("server.json").server;
    assert_eq!(describe(&scaleway, own), describe(&scaleway, &alone));
    let other = describe(&scaleway, other);
    assert_eq!(other["facts"]["instance_id"], "43028dac-0f63-4b11-849a-cc7c2e07f4c5");
    assert_eq!(other["facts"]["network"], NETWORK);
    assert_eq!(other["primary"], json!([]));
}

#[test]
fn the_recorded_404_means_absent_and_the_recorded_network_passes_the_check() {
    let Some(scaleway) = Recorded::of("scaleway") else { return };
    assert!(scaleway.reply(404, "server-not-found.json").json_if_found::<One>().unwrap().is_none());
    assert_eq!(scaleway.reply(200, "private-network.json").shows("the network"), Ok(()));
}
