//! The operator's commands, while `serve` runs.

use nodeproof_tests::Run;

use crate::World;

#[test]
fn a_wiped_disk_is_told_the_command_that_lets_it_back_in() {
    let World { site, worker, .. } = &mut World::start();
    worker.join().ok();
    worker.wipe();
    let said = worker.join_patiently().run().fails(1, "identity_conflict");
    assert!(said.contains("`kubectl delete node` is not enough") && !said.contains("waiting"));
    assert!(said.contains(site.refusal("identity_conflict", "registered")["id"].as_str().unwrap()));

    let command = said.split("On the verifier: nodeproof ").nth(1).unwrap();
    site.run(command.split(" --config").next().unwrap()).ok();
    worker.join().ok();
    assert_eq!(site.records("operator")[0]["action"], "forget");
}

#[test]
fn nothing_but_reinstate_lifts_a_revocation() {
    let World { site, worker, .. } = &mut World::start();
    worker.join().ok();
    assert!(
        site.run("nodes revoke WORKER-1")
            .ok()
            .contains("accepts the client certificates that it holds")
    );
    worker.renew().fails(1, "revoked");

    let inventory = site.read("inventory.yaml");
    site.write("inventory.yaml", "nodes: []\n");
    worker.renew().fails(3, "instance_not_found");
    site.write("inventory.yaml", &inventory);
    for command in ["nodes forget worker-1", "nodes enroll worker-1"] {
        assert!(site.run(command).ok().contains("stays revoked"));
        worker.wipe();
        worker.join().fails(1, "revoked");
    }
    site.run("nodes reinstate worker-1").ok();
    worker.join().ok();
    assert!(site.run("audit verify").ok().contains("(4 operator)"));
}

#[test]
fn a_machine_can_be_revoked_before_it_joins() {
    let World { site, worker, .. } = &World::start();
    assert_eq!(site.run("nodes show worker-1 --json").json()["state"], "not_joined");
    site.run("nodes revoke worker-1").ok();
    worker.join().fails(1, "revoked");
}

#[test]
fn list_and_show_have_what_the_join_pinned() {
    let World { site, worker, .. } = &World::start();
    worker.join().ok();
    let (listed, record) = (site.run("nodes list --json").json(), &site.records("joined")[0]);
    assert_eq!(listed[0], site.run("nodes show inventory/worker-1 --json").json());
    assert_eq!(listed[0]["pin"]["identity_key"], record["identity_key"]);
    assert_eq!(listed[0]["certificates"], record["certificates"]);
    assert!(site.run("nodes list").ok().contains("worker-1  joined  workers"));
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
    site.command("nodes revoke worker-1").arg(format!("--note={note}")).run().ok();
    assert_eq!(site.records("operator")[0]["note"], note);
    assert!(!site.run("nodes show worker-1").ok().contains('\u{1b}'));
    site.run("audit verify").ok();
}

#[test]
fn with_no_audit_log_a_machine_can_be_kept_out_but_not_let_in() {
    let World { site, worker, .. } = &World::start();
    nodeproof_tests::wait_until("a folder is in the lock's place", || {
        let _ = std::fs::remove_file(site.path("audit/.admin.lock"));
        std::fs::create_dir(site.path("audit/.admin.lock")).is_ok()
    });
    site.run("nodes revoke worker-1").fails(3, "is revoked, but that is not recorded");
    site.run("nodes reinstate worker-1").fails(2, "audit log");
    worker.join().fails(1, "revoked");
}

#[test]
fn of_two_orders_that_race_the_ledger_ends_in_the_one_that_is_recorded_last() {
    let World { site, worker, verifier, .. } = World::start();
    worker.join().ok();
    verifier.stop().ok();
    let state = || site.run("nodes show worker-1 --json").json()["state"].take();

    for _ in 0..30 {
        let both = ["revoke", "reinstate"]
            .map(|order| site.command(&format!("nodes {order} worker-1")).start());
        both.into_iter().for_each(|order| drop(order.wait().ok()));
        let last = site.records("operator").pop().unwrap();
        assert_eq!(state(), if last["action"] == "revoke" { "revoked" } else { "joined" });
    }

    let before = state();
    site.serve().stop().ok();
    assert_eq!((state(), site.records("ledger_restored").len()), (before, 0));
}

#[test]
fn an_order_for_several_reaches_a_whole_group_or_with_a_typo_nobody() {
    let World { site, worker, net, .. } = &World::start();
    let late = site.list("worker-2", &net.host(12));
    worker.join().ok();
    site.run("nodes remove node/worker-1 inventory/wroker-2")
        .fails(1, "no machine is called wroker-2");
    worker.agent("status").run().ok();

    site.run("nodes remove --group workers").ok();
    late.join().fails(3, "removed");
    worker.agent("status").run().fails(1, "an operator removed this node");
    site.run("nodes enroll --group workers").ok();
    late.join().ok();
    assert!(worker.agent("renew").run().ok().contains("Renewed"));
}
