//! These tests run the operator's commands while `serve` is running.

use nodeproof_tests::Run;

use crate::World;

#[test]
fn a_wiped_disk_is_told_the_command_that_lets_it_back_in() {
    let World { site, worker, .. } = &mut World::start();
    worker.join().assert_success();
    worker.wipe();
    let said = worker.join_with_retries().run().fails(1, "identity_conflict");
    assert!(said.contains("`kubectl delete node` is not enough") && !said.contains("waiting"));
    assert!(said.contains(site.refusal("identity_conflict", "registered")["id"].as_str().unwrap()));

    let command = said.split("On the verifier: nodeproof ").nth(1).unwrap();
    site.run(command.split(" --config").next().unwrap()).assert_success();
    worker.join().assert_success();
    assert_eq!(site.records("operator")[0]["action"], "forget");
}

#[test]
fn nothing_but_reinstate_lifts_a_revocation() {
    let World { site, worker, .. } = &mut World::start();
    worker.join().assert_success();
    assert!(
        site.run("nodes revoke WORKER-1")
            .assert_success()
            .contains("accepts the client certificates that it holds")
    );
    worker.renew().fails(1, "revoked");

    let inventory = site.read("inventory.yaml");
    site.write("inventory.yaml", "nodes: []\n");
    worker.renew().fails(3, "instance_not_found");
    site.write("inventory.yaml", &inventory);
    for command in ["nodes forget worker-1", "nodes enroll worker-1"] {
        assert!(site.run(command).assert_success().contains("stays revoked"));
        worker.wipe();
        worker.join().fails(1, "revoked");
    }
    site.run("nodes reinstate worker-1").assert_success();
    worker.join().assert_success();
    assert!(site.run("audit verify").assert_success().contains("(4 operator)"));
}

#[test]
fn a_machine_can_be_revoked_before_it_joins() {
    let World { site, worker, .. } = &World::start();
    assert_eq!(site.run("nodes show worker-1 --json").json()["state"], "not_joined");
    site.run("nodes revoke worker-1").assert_success();
    worker.join().fails(1, "revoked");
}

#[test]
fn list_and_show_have_what_the_join_registered() {
    let World { site, worker, .. } = &World::start();
    worker.join().assert_success();
    let (listed, record) = (site.ledger(), &site.records("joined")[0]);
    assert_eq!(listed[0], site.run("nodes show inventory/worker-1 --json").json());
    assert_eq!(listed[0]["pin"]["identity_key"], record["identity_key"]);
    assert_eq!(listed[0]["certificates"], record["certificates"]);
    assert!(site.run("nodes list").assert_success().contains("worker-1  joined  workers"));
}

#[test]
fn a_mistyped_name_changes_nothing() {
    let World { site, .. } = &World::start();
    site.run("nodes revoke wroker-1").fails(1, "no machine is called wroker-1");
    site.run("nodes revoke aws/111122223333/eu-west-1/i-00000001").fails(1, "no group is in");
    site.run("nodes forget a/b").fails(1, "no group is in a");
    site.run("nodes forget aws/b").fails(2, "inventory/NAME");
    site.assert_nobody_joined();
    assert!(site.records("operator").is_empty());
}

#[test]
fn a_note_stays_text() {
    let World { site, .. } = &World::start();
    let note = "\"}\n{\"event\":\"joined\"}\u{1b}[2J'; DROP TABLE objects; --";
    site.command("nodes revoke worker-1").arg(format!("--note={note}")).run().assert_success();
    assert_eq!(site.records("operator")[0]["note"], note);
    assert!(!site.run("nodes show worker-1").assert_success().contains('\u{1b}'));
    site.run("audit verify").assert_success();
}

#[test]
fn with_no_audit_log_a_machine_can_be_kept_out_but_not_let_in() {
    let World { site, worker, .. } = &World::start();
    nodeproof_tests::wait_until("a directory is in the lock's place", || {
        let _ = std::fs::remove_file(site.path("audit/.admin.lock"));
        std::fs::create_dir(site.path("audit/.admin.lock")).is_ok()
    });
    site.run("nodes revoke worker-1").fails(3, "is revoked, but that is not recorded");
    site.run("nodes reinstate worker-1").fails(2, "audit log");
    worker.join().fails(1, "revoked");
}

#[test]
fn of_two_admin_actions_that_race_the_ledger_ends_in_the_one_that_is_recorded_last() {
    let World { site, worker, verifier, .. } = World::start();
    worker.join().assert_success();
    verifier.stop().assert_success();
    let state = || site.run("nodes show worker-1 --json").json()["state"].take();

    for _ in 0..30 {
        let both = ["revoke", "reinstate"]
            .map(|order| site.command(&format!("nodes {order} worker-1")).start());
        both.into_iter().for_each(|order| drop(order.wait().assert_success()));
        let last = site.records("operator").pop().unwrap();
        assert_eq!(state(), if last["action"] == "revoke" { "revoked" } else { "joined" });
    }

    let before = state();
    site.serve().stop().assert_success();
    assert_eq!((state(), site.records("ledger_restored").len()), (before, 0));
}

#[test]
fn an_admin_action_for_several_reaches_a_whole_group_or_with_a_typo_nobody() {
    let World { site, worker, net, .. } = &World::start();
    let late = site.list("worker-2", &net.host(12));
    worker.join().assert_success();
    site.run("nodes remove node/worker-1 inventory/wroker-2")
        .fails(1, "no machine is called wroker-2");
    worker.agent("status").run().assert_success();

    site.run("nodes remove --group workers").assert_success();
    late.join().fails(3, "removed");
    worker.agent("status").run().fails(1, "an operator removed this node");
    site.run("nodes enroll --group workers").assert_success();
    late.join().assert_success();
    assert!(worker.agent("renew").run().assert_success().contains("Renewed"));
}

#[test]
fn one_reimage_can_be_allowed_ahead_of_time() {
    let World { site, worker, .. } = &mut World::start();
    worker.join().assert_success();
    site.run("nodes reimage worker-1 --within 8d").fails(2, "0 to 7d");
    assert!(site.run("nodes reimage worker-1").assert_success().contains("may join once"));
    worker.renew().assert_success();
    worker.wipe();
    worker.join().assert_success();
    site.run("nodes reimage worker-1").assert_success();
    site.run("nodes reimage worker-1 --within 0").assert_success();
    worker.wipe();
    assert_eq!(worker.join().code, Some(1));
    site.run("audit replay").assert_success();
}

#[test]
fn a_machine_that_has_not_joined_is_listed_with_its_latest_refusal() {
    let World { site, net, .. } = &World::start();
    assert!(site.run("nodes list").assert_success().contains("worker-1  listed  workers"));
    assert_ne!(site.claimant("worker-1", &net.host(66)).join().code, Some(0));
    let (listed, refusal) =
        (site.run("nodes list --json").json(), site.records("refused").remove(0));
    assert_eq!(
        listed[0]["latest_refusal"],
        serde_json::json!({ "reason": refusal["reason"], "time": refusal["time"], "audit_id": refusal["id"] })
    );
}
