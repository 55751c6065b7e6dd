//! These tests back up and restore the ledger in the cluster, with two replicas that each have
//! their own audit log.

use nodeproof_tests::lab::Enforced;
use nodeproof_tests::{Run, wait_until};

#[test]
fn a_ledger_that_is_deleted_comes_back_from_a_backup_and_both_replicas_logs() {
    let mut world = Enforced::new("ledger: cluster,");
    world.install();
    let [kept, revoked, mut late] = [1, 2, 3].map(|n| world.worker(n));
    let (first, cluster) = (&world.site, &world.cluster);
    let second = first.replica_with_keys(&world.host(6));
    let verifiers = [first.serve_ready(), second.serve_ready()];
    [&kept, &revoked].iter().for_each(|machine| drop(machine.join().assert_success()));
    wait_until("both replicas have stored a head", || {
        cluster.kubectl("get auditheads -o name").assert_success().matches("verifier").count() == 2
    });
    let backup = first.path("backup.db").display().to_string();
    first.run(&format!("ledger backup --out {backup}")).assert_success();
    late.servers = second.server.to_string();
    late.join().assert_success();
    second.run("nodes revoke worker-2").assert_success();
    verifiers.into_iter().for_each(|verifier| drop(verifier.stop().assert_success()));

    cluster
        .kubectl("delete nodeidentities,nodenames,auditheads,nodeledgers --all")
        .assert_success();

    first.run(&format!("ledger restore --from {backup}")).fails(1, "are missing");
    first.run("nodes list").fails(3, "the cluster has none");
    first
        .run(&format!("ledger restore --from {backup} --log {}", second.path("audit").display()))
        .assert_success();
    let _verifier = first.serve_ready();
    kept.renew().assert_success();
    revoked.renew().fails(1, "revoked");
    first.claimant("worker-3", &late.host).join().fails(1, "identity_conflict");
    world.kubectl_as(&late, "get services").assert_success();
}

#[test]
fn a_damaged_object_stops_no_other_machine_and_is_restored_while_the_verifier_runs() {
    let mut world = Enforced::new("ledger: cluster,");
    world.install();
    let ([other, damaged], site, _verifier) =
        ([1, 2].map(|n| world.worker(n)), &world.site, world.serve());
    [&other, &damaged].iter().for_each(|machine| drop(machine.join().assert_success()));

    world.cluster.kubectl(r#"patch nodeidentity worker-2.inventory --type merge -p {"spec":{"record":{"pin":7}}}"#).assert_success();

    site.run("nodes list").fails(1, "the NodeIdentity worker-2.inventory is damaged");
    site.run("nodes revoke worker-1").assert_success();
    damaged.renew().fails(3, "unavailable");
    site.run("ledger restore").assert_success();
    damaged.renew().assert_success();
    other.renew().fails(1, "revoked");
}

#[test]
fn a_running_verifier_catches_up_a_ledger_that_has_gone_back_while_the_api_server_was_down() {
    let mut world = Enforced::new("ledger: cluster,");
    world.install();
    let ([early, enrolled], mut verifier) = ([1, 2].map(|n| world.worker(n)), world.serve());
    early.join().assert_success();
    let old = world.cluster.get("auditheads")["items"].take();
    world
        .site
        .run(&format!("nodes enroll worker-2 --endorsement-key sha256:{}", "ab".repeat(32)))
        .assert_success();

    verifier.signal(nix::sys::signal::Signal::SIGSTOP);
    world.cluster.kubectl("delete nodeidentity worker-2.inventory").assert_success();
    for head in old.as_array().unwrap() {
        let patch = serde_json::json!({ "spec": head["spec"] }).to_string();
        let name = head["metadata"]["name"].as_str().unwrap();
        world
            .cluster
            .kubectl(&format!("patch audithead {name} --type merge -p {patch}"))
            .assert_success();
    }
    world.cluster.crash_api();
    world.cluster.start_api();
    verifier.signal(nix::sys::signal::Signal::SIGCONT);

    verifier.wait_for("the ledger was older than the audit log");
    enrolled.join_with_retries().run().fails(1, "tpm_required");
}

#[test]
fn a_replica_that_has_no_head_in_a_restored_ledger_applies_its_log() {
    let mut world = Enforced::new("ledger: cluster,");
    world.install();
    let (enrolled, verifier) = (world.worker(1), world.serve());
    let created = world.cluster.get("nodeledger ledger")["metadata"]["creationTimestamp"].take();
    let created: jiff::Timestamp = serde_json::from_value(created).unwrap();
    wait_until("the ledger's second is over", || {
        jiff::Timestamp::now().as_second() > created.as_second()
    });
    world
        .site
        .run(&format!("nodes enroll worker-1 --endorsement-key sha256:{}", "ab".repeat(32)))
        .assert_success();
    verifier.stop().assert_success();
    world.cluster.kubectl("delete nodeidentities,auditheads --all").assert_success();
    let _verifier = world.serve();
    enrolled.join().fails(1, "tpm_required");
}
