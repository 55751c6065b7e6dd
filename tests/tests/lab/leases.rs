//! These tests join machines with DHCP or behind NAT, which only their TPMs identify.

use nodeproof_tests::firmware::Firmware;
use nodeproof_tests::lab::{Lab, Swtpm};
use nodeproof_tests::{Host, Machine, Run, Site};
use serde_json::json;

const SUBNET: &str = "subnet: 198.18.0.0/24";

struct Metal {
    machine: Machine,
    tpm: Swtpm,
    key: String,
}

impl Metal {
    fn new(site: &Site, name: &str, host: &Host, setup: &str) -> Self {
        let (mut machine, mut tpm) = (site.claimant(name, host), Swtpm::new(host, 2321, setup));
        tpm.boot(&Firmware::good());
        machine.claim += &format!(" {}", tpm.flags());
        let key =
            machine.agent(&format!("tpm --json {}", tpm.device())).run().json()["endorsement_key"]
                .as_str()
                .unwrap()
                .into();
        Self { machine, tpm, key }
    }

    fn listed(site: &Site, name: &str, host: &Host, place: &str) -> Self {
        let metal = Self::new(site, name, host, Swtpm::BLANK);
        site.append(
            "inventory.yaml",
            &format!("  - {{name: {name}, {place}, endorsement_key: '{}'}}\n", metal.key),
        );
        metal
    }

    fn lease(&self, address: &str) {
        self.machine.host.ip("address flush dev eth0");
        self.machine.host.ip(&format!("address add {address}/16 dev eth0"));
    }
}

#[test]
fn a_lease_is_followed_and_no_machine_takes_a_live_address() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    ["tpm: required", "continuous: {interval: 1s, stale_after: 5s}"]
        .iter()
        .for_each(|line| site.configure_workers(line));
    site.append("inventory.yaml", "  - {name: fixed, address: 198.18.0.20}\n");
    let [one, two] = [1, 2].map(|n| {
        Metal::listed(&site, &format!("w{n}"), &lab.host(&format!("198.18.0.1{n}")), SUBNET)
    });
    let _verifier = site.serve();
    let moved = |metal: &Metal, address| {
        metal.lease(address);
        site.host.ip("neighbour flush all");
        metal.machine.agent("renew --timeout 0").run()
    };
    one.machine.join().assert_success();
    two.machine.join().assert_success();
    assert_eq!(one.machine.certified_names(), ["w1", "198.18.0.11"]);
    moved(&one, "198.18.0.13").assert_success();
    assert_eq!(one.machine.certified_names(), ["w1", "198.18.0.13"]);
    assert_ne!(moved(&one, "198.18.1.13").code, Some(0));
    assert!(
        site.records("refused").pop().unwrap()["detail"]
            .to_string()
            .contains("address in 198.18.0.0/24")
    );
    moved(&one, "198.18.0.20").fails(3, "address_taken");
    site.refusal("address_taken", "the entry fixed");

    let resident = two.machine.agent("renew --resident").start();
    site.wait_for_health("w2", "good");
    drop(resident);
    two.lease("198.18.0.99");
    moved(&one, "198.18.0.12").fails(3, "address_taken");
    site.refusal("address_taken", "inventory/w2");
    site.wait_for_health("w2", "stale");
    moved(&one, "198.18.0.12").assert_success();

    site.append("inventory.yaml", "  - {name: later, address: 198.18.0.12}\n");
    one.machine.renew().fails(3, "address_taken");

    let mut stranger = site.claimant("w1", &two.machine.host);
    stranger.join().fails(1, "tpm_required");
    stranger.claim += &format!(" {}", two.tpm.flags());
    stranger.join().fails(1, "tpm_untrusted");
    site.run("audit replay").assert_success();
    site.append("inventory.yaml", &format!("  - {{name: w3, {SUBNET}}}\n"));
    site.run("check").fails(2, "needs an endorsement_key");
}

#[test]
fn a_forwarded_port_is_called_back_and_only_the_node_s_address_is_certified() {
    let lab = Lab::new();
    let (site, host) = (Site::init(&lab.host("198.18.0.5"), ""), lab.host("198.18.0.11"));
    let metal = Metal::listed(
        &site,
        "w1",
        &host,
        "address: 198.19.0.7, callback_address: '198.18.0.11:4000'",
    );
    let _verifier = site.serve();
    assert_ne!(metal.machine.join().code, Some(0));
    host.nft("table ip nat { chain in { type nat hook prerouting priority -100; tcp dport 4000 redirect to :3987; }; }");
    metal.machine.join().assert_success();
    assert_eq!(metal.machine.certified_names(), ["w1", "198.19.0.7"]);
    assert_eq!(site.records("joined")[0]["callback"], "198.18.0.11:4000");
}

#[test]
fn a_waived_callback_admits_only_the_listed_tpm_and_certifies_no_address() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    site.configure_workers("waive_callback: true");
    site.run("check").fails(2, "Set `tpm: required`");
    ["tpm: required", "endorsement: {trust: [first_use]}"]
        .iter()
        .for_each(|line| site.configure_workers(line));
    let metal = Metal::listed(&site, "w1", &lab.host("198.18.0.11"), "address: 198.19.0.7");
    site.append("inventory.yaml", "  - {name: w2, address: 198.19.0.8}\n");
    let (other, _verifier) =
        (Metal::new(&site, "w2", &lab.host("198.18.0.12"), Swtpm::BLANK), site.serve());

    other.machine.join().fails(1, "with no callback");
    let mut stranger = site.claimant("w1", &other.machine.host);
    stranger.join().fails(1, "tpm_required");
    stranger.claim += &format!(" {}", other.tpm.flags());
    stranger.join().fails(1, "tpm_untrusted");
    assert!(site.records("refused").iter().all(|refused| refused["proven"] == false));

    metal.machine.join().assert_success();
    assert_eq!(metal.machine.certified_names(), ["w1"]);
    let joined = site.records("joined").pop().unwrap();
    assert_eq!(
        json!([joined["callback_waived"], joined["proven"], joined["callback"]]),
        json!([true, true, null])
    );
    assert!(site.ledger().to_string().contains("tpm-listed-no-callback"));
    assert!(site.run("audit explain w1").assert_success().contains("tpm-listed-no-callback"));
    site.run("audit replay").assert_success();
}

#[test]
fn an_unknown_tpm_waits_once_in_the_queue_and_gets_nothing_until_it_is_approved() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    let (metal, _verifier) =
        (Metal::new(&site, "new", &lab.host("198.18.0.11"), Swtpm::CERTIFIED), site.serve());
    (0..3).for_each(|_| _ = metal.machine.join().fails(3, "instance_not_found"));
    assert_eq!(site.records("tpm_pending").len(), 1);
    let pending = site.run("nodes pending").assert_success();
    assert!(
        [&*metal.key, "198.18.0.11", "swtpm-localca"].iter().all(|words| pending.contains(words)),
        "{pending}"
    );
    site.assert_nobody_joined();

    site.run(&format!("nodes approve sha256:{}", "0".repeat(64))).fails(2, "no pending machine");
    let before = site.read("inventory.yaml");
    site.run(&format!("nodes approve {} --address 169.254.0.1", metal.key))
        .fails(2, "nothing was changed");
    assert_eq!(site.read("inventory.yaml"), before);
    site.run(&format!("nodes approve {} --subnet 198.18.0.0/24", metal.key)).assert_success();
    metal.machine.join().assert_success();
    assert_eq!(site.records("joined")[0]["tpm"]["trust"], "listed");
    assert_eq!(site.run("nodes pending --json").json(), json!([]));
}
