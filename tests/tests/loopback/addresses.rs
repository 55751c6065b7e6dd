//! These tests cover how a node finds the control plane without DNS.

use std::fs;

use nodeproof_tests::{Machine, Run, Site, Subnet, wait_until};

const THEIRS: &str = "127.0.0.1 localhost\n# a comment\r\n198.18.9.9\tprinter   \n";

#[test]
fn with_no_api_name_the_kubeconfig_has_an_address_and_hosts_is_left_alone() {
    let net = Subnet::fresh();
    let site = Site::init(&net.host(1), "--api-server fd00::1");
    let (worker, _verifier) = (site.list("worker-1", &net.host(11)), site.serve());
    worker.join().assert_success();
    assert!(worker.read(Machine::KUBECONFIG).contains("\"https://[fd00::1]:6443\""));
    assert!(!worker.path("etc/hosts").exists());
}

#[test]
fn the_hosts_block_comes_back_at_boot_with_no_verifier() {
    let net = Subnet::fresh();
    let site = Site::init(&net.host(1), "--api-name api.lab --api-server 198.18.0.2,fd00::3");
    let (worker, verifier) = (site.list("worker-1", &net.host(11)), site.serve());
    fs::create_dir(worker.path("etc")).unwrap();
    fs::write(worker.path("etc/hosts"), THEIRS).unwrap();
    worker.join().assert_success();
    let joined = worker.read("etc/hosts");
    assert!(joined.starts_with(THEIRS), "{joined}");
    assert!(joined.contains("\n198.18.0.2 api.lab ") && joined.contains("\nfd00::3 api.lab "));
    assert!(worker.read(Machine::KUBECONFIG).contains("\"https://api.lab:6443\""));

    verifier.stop().assert_success();
    fs::write(worker.path("etc/hosts"), THEIRS).unwrap();
    worker.join().assert_success();
    assert_eq!(worker.read("etc/hosts"), joined);
}

#[test]
fn a_resident_agent_follows_a_control_plane_that_is_replaced() {
    let net = Subnet::fresh();
    let (old, new) = (net.host(2).address, net.host(5).address);
    let site = Site::init(&net.host(2), "--api-name api.lab");
    let (worker, verifier) = (site.list("worker-1", &net.host(11)), site.serve());
    worker.join().assert_success();
    let resident = worker.agent("renew --resident --interval 100ms").start();

    verifier.stop().assert_success();
    site.edit(
        "nodeproof.yaml",
        &format!("advertise: [\"{old}\"]"),
        &format!("advertise: [{old}, {new}]"),
    );
    let verifier = site.serve();
    wait_until("the new verifier is known", || {
        worker.status()["verifiers"][1] == format!("{new}:3988")
    });

    verifier.stop().assert_success();
    site.edit("nodeproof.yaml", &format!("[{old}, "), "[");
    site.edit("nodeproof.yaml", &format!("\"{old}:"), &format!("\"{new}:"));
    let _verifier = site.serve();
    wait_until("the API has moved", || {
        worker.read("etc/hosts").contains(&format!("{new} api.lab"))
    });
    assert!(!worker.read("etc/hosts").contains(&format!("{old} ")));
    resident.stop().assert_success();

    // At the next boot, user-data still names only the old verifier.
    worker.join().assert_success();
    worker.renew().assert_success();
}

#[test]
fn a_hosts_file_that_cannot_be_written_is_reported_and_stops_no_renewal() {
    let net = Subnet::fresh();
    let site = Site::init(&net.host(1), "--api-name api.lab");
    let (worker, _verifier) = (site.list("worker-1", &net.host(11)), site.serve());
    worker.join().assert_success();
    let first = worker.read(Machine::CLIENT);
    fs::remove_file(worker.path("etc/hosts")).unwrap();
    fs::create_dir(worker.path("etc/hosts")).unwrap();
    worker.renew().fails(2, "etc/hosts");
    assert_ne!(worker.read(Machine::CLIENT), first);

    let mut resident = worker.agent("renew --resident --interval 100ms").start();
    resident.wait_for("this round failed");
    fs::remove_dir(worker.path("etc/hosts")).unwrap();
    resident.wait_for("brought its files up to date");
}
