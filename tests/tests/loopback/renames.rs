//! A machine keeps its identity when its inventory entry is renamed.

use nodeproof_tests::Run;

use crate::World;

#[test]
fn a_renamed_node_keeps_its_name_its_key_and_its_record() {
    for new in ["worker-1.dc.example", "web-7"] {
        let World { site, worker, .. } = &World::start();
        worker.join().assert_success();
        site.edit("inventory.yaml", "name: worker-1\n", &format!("name: {new}\n"));
        assert!(
            site.run("check")
                .assert_success()
                .contains(&format!("{new} is taken for the machine that was listed as worker-1"))
        );

        site.claimant(new, &worker.host).join().fails(1, "identity_conflict");
        worker.renew().assert_success();

        assert_eq!(worker.status()["node"]["name"], "worker-1");
        let nodes = site.run("nodes list --json").json();
        assert_eq!((nodes.as_array().unwrap().len(), &nodes[0]["listed_as"]), (1, &new.into()));
        assert!(!site.run("check").assert_success().contains("is taken for"));
        assert!(
            site.run(&format!("nodes revoke {new}"))
                .assert_success()
                .contains("Revoked inventory/worker-1")
        );
        worker.renew().fails(1, "revoked");
    }
}

#[test]
fn no_new_name_or_address_lifts_a_revocation() {
    let World { site, worker, net, .. } = &mut World::start();
    worker.join().assert_success();
    site.run("nodes revoke worker-1").assert_success();
    site.run("nodes forget worker-1").assert_success();

    for name in ["worker-1.dc.example", "web-7"] {
        site.write(
            "inventory.yaml",
            &format!("nodes:\n- {{name: {name}, address: {}}}\n", worker.host.address),
        );
        worker.renew().fails(1, "revoked");
        site.claimant(name, &worker.host).join().fails(1, "revoked");
    }

    // The old name goes to another machine, so only the address identifies the renamed machine.
    site.append(
        "inventory.yaml",
        &format!("- {{name: worker-1, address: {}}}\n", net.host(12).address),
    );
    site.claimant("web-7", &worker.host)
        .join()
        .fails(1, "This machine has the address of inventory/worker-1");
}

#[test]
fn a_machine_that_was_revoked_before_it_joined_is_known_by_its_address() {
    let World { site, worker, .. } = &World::start();
    site.run("nodes revoke worker-1").assert_success();
    site.edit("inventory.yaml", "name: worker-1\n", "name: web-7\n");

    site.claimant("web-7", &worker.host).join().fails(1, "revoked");
}

#[test]
fn a_renamed_entry_keeps_the_tpm_that_was_enrolled_for_it() {
    let World { site, worker, .. } = &World::start();
    site.run(&format!("nodes enroll worker-1 --endorsement-key sha256:{}", "ab".repeat(32)))
        .assert_success();
    site.edit("inventory.yaml", "name: worker-1\n", "name: web-7\n");

    site.claimant("web-7", &worker.host).join().fails(1, "tpm_required");
}

#[test]
fn an_address_passes_to_a_new_machine_once_an_operator_has_let_go_of_the_old_one() {
    for order in ["forget", "remove"] {
        let World { site, worker, .. } = &World::start();
        worker.join().assert_success();
        site.edit("inventory.yaml", "name: worker-1\n", "name: worker-2\n");
        let successor = site.claimant("worker-2", &worker.host);
        successor.join().fails(1, "nodes forget inventory/worker-1");

        site.run(&format!("nodes {order} worker-1")).assert_success();

        successor.join().assert_success();
        assert_eq!(site.records("joined")[1]["instance"], "inventory/worker-2");
        assert_eq!(successor.status()["node"]["name"], "worker-2");
    }
}

#[test]
fn an_entry_with_no_name_is_found_by_the_agent_that_has_its_address() {
    let World { site, worker, net, .. } = &World::start();
    site.write("inventory.yaml", &format!("[workers]\n{}\n", worker.host.address));

    site.claimant("stranger", &net.host(12)).join().fails(3, "instance_not_found");
    worker.join().assert_success();

    worker.agent("renew --force").run().assert_success();
    assert_eq!(worker.status()["node"]["name"], worker.host.address.to_string());
}

#[test]
fn a_live_node_gets_no_new_key_by_a_rename_that_gives_its_old_name_to_another_machine() {
    let World { site, worker, net, .. } = &World::start();
    worker.join().assert_success();
    let (own, other) = (worker.host.address, net.host(12).address);
    site.write(
        "inventory.yaml",
        &format!(
            "nodes:\n- {{name: db, address: {own}}}\n- {{name: worker-1, address: {other}}}\n"
        ),
    );
    site.claimant("db", &worker.host).join().fails(1, "has the address of inventory/worker-1");
}

#[test]
fn a_damaged_record_is_not_escaped_by_a_rename() {
    let World { site, worker, .. } = &World::start();
    worker.join().assert_success();
    site.run("nodes revoke worker-1").assert_success();
    crate::restore::sql(site, "UPDATE objects SET value = '{}' WHERE key = 'inventory/worker-1'");
    site.edit("inventory.yaml", "name: worker-1\n", "name: web-7\n");
    site.claimant("web-7", &worker.host).join().fails(3, "unavailable");
}

#[test]
fn a_machine_that_claims_its_new_name_keeps_its_key_and_its_revocation() {
    let World { site, worker, .. } = &mut World::start();
    std::fs::create_dir_all(worker.path("sys/class/dmi/id")).unwrap();
    std::fs::write(worker.path("sys/class/dmi/id/product_uuid"), "4c4c4544-0001\n").unwrap();
    worker.join().assert_success();
    site.edit("inventory.yaml", "name: worker-1\n", "name: web-7\n");
    worker.claim = worker.claim.replace("worker-1", "web-7");
    worker.join().assert_success();
    assert_eq!(worker.status()["node"]["name"], "worker-1");

    site.run("nodes revoke web-7").assert_success();
    site.write(
        "inventory.yaml",
        &format!("nodes:\n- {{name: db-1, address: {}}}\n", worker.host.address),
    );
    worker.claim = worker.claim.replace("web-7", "db-1");
    worker.join().fails(1, "revoked");
}

#[test]
fn a_forgotten_name_is_no_way_around_what_is_enrolled_for_the_new_one() {
    let World { site, worker, .. } = &mut World::start();
    worker.join().assert_success();
    site.edit("inventory.yaml", "name: worker-1\n", "name: web-7\n");
    worker.renew().assert_success();
    site.run("nodes forget worker-1").assert_success();
    site.run(&format!("nodes enroll web-7 --endorsement-key sha256:{}", "ab".repeat(32)))
        .assert_success();

    worker.renew().fails(3, "instance_not_found");
    worker.claim = worker.claim.replace("worker-1", "web-7");
    worker.join().fails(1, "tpm_required");
}
