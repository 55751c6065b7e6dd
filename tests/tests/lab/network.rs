//! These tests cover network setups that occur in practice.

use nodeproof_tests::lab::Lab;
use nodeproof_tests::{Run, Site};

#[test]
fn the_lab_has_no_route_out() {
    let host = Lab::new().host("198.18.0.11 fd00::11");
    for family in ["-4", "-6"] {
        let routes = host.command("ip").words(&format!("{family} route")).run().assert_success();
        let is_ours =
            |line: &str| ["198.18.", "fd00::", "fe80::"].iter().any(|ours| line.starts_with(ours));
        assert!(!routes.is_empty() && routes.lines().all(is_ours), "{routes}");
    }
}

#[test]
fn a_node_whose_only_address_is_on_lo_joins_with_no_default_route() {
    let lab = Lab::new();
    let (site, host) = (Site::init(&lab.host("198.18.0.5"), ""), lab.host("198.18.0.21"));
    host.ip("address flush dev eth0");
    host.ip("address add 198.18.0.21/32 dev lo");
    host.ip("route add 198.18.0.0/16 dev eth0 src 198.18.0.21");
    let (mut worker, _verifier) = (site.list("worker-1", &host), site.serve());
    worker.join().assert_success();

    worker.claim += " --interface lo";
    assert!(worker.join().assert_success().contains("Joined"));
    worker.claim = worker.claim.replace("--interface lo", "--interface eth.*");
    worker.join().fails(3, "no interface that matches");
}

#[test]
fn every_spelling_of_an_ipv6_server_means_it() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("fd00::5"), "");
    let mut worker = site.list("worker-1", &lab.host("fd00::11"));
    let mut verifier = site.command("serve --listen fd00::5").start();
    verifier.wait_for("listening");
    for (server, address) in
        [("fd00::5", "fd00::11"), ("[fd00::5]", "[fd00::11]"), ("[fd00::5]:3988", "::")]
    {
        worker.servers = format!("{server} --address {address}");
        worker.wipe();
        worker.join().assert_success();
        site.run("nodes forget worker-1").assert_success();
    }
}

#[test]
fn a_firewall_that_drops_the_callback_is_named_and_outwaited() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "--callback-port 987");
    site.edit("nodeproof.yaml", "callback:", "callback:\n  timeout: 2s");
    let (worker, _verifier) = (site.list("worker-1", &lab.host("198.18.0.11")), site.serve());
    worker.host.nft(
        "table inet lab { chain c { type filter hook input priority 0; tcp dport 987 drop; }; }",
    );
    let mut agent = worker.join_with_retries().start();
    agent.wait_for("Allow the callback port");
    site.refusal("callback_unreachable", "no answer from 198.18.0.11:987");
    worker.host.nft("flush ruleset");
    agent.wait().assert_success();
}

#[test]
fn a_node_joins_through_a_load_balancer_that_hides_its_address() {
    let lab = Lab::new();
    let balancer = lab.host("198.18.0.100");
    let site = Site::init(&lab.host("198.18.0.5"), "--advertise 198.18.0.100");
    balancer
        .command("sh")
        .args(["-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"])
        .run()
        .assert_success();
    balancer.nft(
        "table ip lab { chain i { type nat hook prerouting priority -100; tcp dport 3988 dnat to 198.18.0.5; }; \
         chain o { type nat hook postrouting priority 100; masquerade; }; }",
    );
    let (mut worker, _verifier) = (site.list("worker-1", &lab.host("198.18.0.11")), site.serve());
    worker.servers = "198.18.0.100".into();
    worker.join().assert_success();
    assert!(site.records("joined")[0]["source"].as_str().unwrap().starts_with("198.18.0.100:"));
}

#[tokio::test]
async fn the_join_port_shows_others_its_health_but_not_its_metrics() {
    let site = Site::init(&Lab::new().host("198.18.0.5"), "");
    let _verifier = site.serve();
    assert!(site.get("/readyz").await.starts_with("HTTP/1.1 200"));
    assert!(site.get("/metrics").await.starts_with("HTTP/1.1 404"));
}

#[test]
fn an_address_that_ipvs_has_given_to_the_verifier_s_host_is_not_believed() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    let (victim, _verifier) = (site.list("worker-1", &lab.host("198.18.0.11")), site.serve());
    site.host.ip("link add kube-ipvs0 up type veth");
    site.host.ip("address add 198.18.0.11/32 dev kube-ipvs0");
    site.claimant("worker-1", &site.host).join().fails(3, "callback_intercepted");
    site.host.ip("link delete kube-ipvs0");
    victim.join_with_retries().run().assert_success();
}
