use serde_json::{Value, json};

use super::*;
use crate::recorded::{Recorded, summary_of_server};

fn describe(vpc: &str, linode: Linode, addresses: &[VpcAddress]) -> Value {
    let settings = Settings::default();
    let api = Api::new(&settings, StaticToken::new(&settings, VARIABLES).unwrap(), BUDGET).unwrap();
    summary_of_server(
        Customer { api, endpoint: String::new(), vpcs: vec![vpc.into()] }
            .describe(linode, addresses),
    )
}

#[test]
fn a_recorded_instance_is_described_alone_and_in_a_list() {
    let Some(recorded) = Recorded::of("linode") else { return };
    let List { data: Items(mut listed), page, pages } = recorded.json("instance-list.json");
    assert_eq!((listed.len(), page, pages), (1, 1, 1));
    // These addresses belong to another instance, so they must give no address and no network.
    let others = recorded.json::<List<VpcAddress>>("vpc-ips.json").data.0;
    for (linode, id, label) in [
        (recorded.json("instance.json"), "82372947", "go-test-ins-wo-disk-4ho09p1n0kd5"),
        (listed.remove(0), "82372946", "go-test-ins-wo-disk-jwn61up693k2"),
    ] {
        assert_eq!(
            describe("583191", linode, &others),
            json!({
                "id": format!("linode/{id}"),
                "state": "not running: provisioning",
                "started": "2018-01-02T03:04:05Z",
                "launched": null,
                "primary": [],
                "other": ["192.0.2.0", "1234::5678"],
                "names": [label],
                "provider_id": format!("linode://{id}"),
                "facts": {
                    "cloud": "own",
                    "instance_id": id,
                    "name": label,
                    (fact::ZONE): "us-sea",
                    (fact::TYPE): "g6-nanode-1",
                },
            })
        );
    }
}

#[test]
fn a_recorded_vpc_address_is_primary_once_it_is_active() {
    let Some(recorded) = Recorded::of("linode") else { return };
    for (id, vpc, mut addresses) in [
        (82378674, "238166", recorded.json::<Addresses>("instance-ips.json").ipv4.vpc.unwrap()),
        (101623954, "583191", recorded.json::<List<VpcAddress>>("vpc-ips.json").data.0),
    ] {
        // Each recording comes from a different instance, and none of those instances was booted.
        let linode = || Linode { id, ..recorded.json("instance.json") };
        let unbooted = describe(vpc, linode(), &addresses);
        assert_eq!(unbooted["facts"]["network"], vpc);
        assert_eq!(unbooted["primary"], json!([]));
        addresses[0].active = true;
        assert_eq!(describe(vpc, linode(), &addresses)["primary"], json!(["192.168.0.2"]));
    }
}
