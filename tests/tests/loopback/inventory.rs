//! These tests cover an inventory in another format, a machine with several names, and the join
//! window.

use std::thread::sleep;
use std::time::Duration;

use crate::World;

#[test]
fn a_kubespray_host_is_one_machine_under_each_of_its_names() {
    let World { site, net, .. } =
        &World::with(|site| site.configure("  - {name: kube_node, node_name: short_hostname}\n"));
    let host = net.host(17);
    site.write(
        "inventory.yaml",
        &format!("[kube_node]\nnode1 ansible_host=srv17.dc.example ip={}\n", host.address),
    );

    let machine = site.claimant("srv17.dc.example", &host);
    machine.join().assert_success();
    assert_eq!(machine.certified_names(), ["srv17".into(), host.address.to_string()]);
    assert_eq!(site.records("joined")[0]["instance"], "inventory/node1");
    machine.renew().assert_success();

    // None of the machine's other names bypasses its registration or its revocation.
    let names = ["node1", "srv17", "srv17.dc.example"];
    names
        .iter()
        .for_each(|name| drop(site.claimant(name, &host).join().fails(1, "identity_conflict")));
    site.run("nodes revoke srv17.dc.example").assert_success();
    names.iter().for_each(|name| drop(site.claimant(name, &host).join().fails(1, "revoked")));
}

#[test]
fn what_init_writes_admits_no_ansible_host_of_another_group() {
    let World { site, net, .. } = &World::start();
    let [worker, bastion] = [17, 18].map(|last| net.host(last));
    site.write(
        "inventory.yaml",
        &format!("[workers]\na ip={}\n[bastions]\nb ip={}\n", worker.address, bastion.address),
    );
    site.claimant("a", &worker).join().assert_success();
    site.claimant("b", &bastion).join().fails(3, "instance_not_found");
}

#[test]
#[ignore = "long"]
fn a_listed_address_can_be_claimed_only_for_a_while_and_an_outage_does_not_count() {
    let World { site, net, worker, verifier } =
        World::with(|site| site.configure_workers("join_window: 15s"));
    let late = site.list("worker-2", &net.host(12));
    site.wait_for_record("inventory_loaded", serde_json::json!({ "nodes": 2 }));
    verifier.stop().assert_success();
    sleep(Duration::from_secs(21));
    let verifier = site.serve();
    worker.join().assert_success();

    // A restart does not reopen the join window.
    sleep(Duration::from_secs(16));
    verifier.stop().assert_success();
    let _verifier = site.serve();
    late.join().fails(3, "window_closed");
    site.run("audit replay").assert_success();
    worker.renew().assert_success();
    site.run("nodes enroll worker-2").assert_success();
    late.join().assert_success();
}
