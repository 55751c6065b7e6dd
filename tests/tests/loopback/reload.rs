//! A running verifier takes a changed config, and keeps the last good one if that is broken.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use nodeproof_protocol::Evidence;
use nodeproof_tests::{Caller, Run, Site, wait_until};
use serde_json::json;

use crate::World;

fn metrics(site: &Site) -> String {
    site.host
        .command("curl")
        .words(&format!("-s http://{}:3989/metrics", site.host.address))
        .run()
        .assert_success()
}

#[test]
fn a_new_group_and_its_first_machine_need_no_signal_in_either_order() {
    let World { site, net, verifier, worker } = World::start();
    verifier.stop().assert_success();
    let _verifier = site.serve_with("");
    worker.join().assert_success();

    let gpu = site.list("gpu-1", &net.host(12));
    site.append("inventory.yaml", "    group: gpu\n");
    gpu.join().fails(3, "instance_not_found");
    site.configure("  - name: gpu\n");
    site.wait_for_record("config_loaded", json!({}));
    gpu.join().assert_success();
    assert_eq!(gpu.status()["node"]["group"], "gpu");

    // The group cannot go while the inventory names it, and goes by itself afterwards.
    site.edit("nodeproof.yaml", "  - name: gpu\n", "");
    site.wait_for_record("config_rejected", json!({}));
    gpu.renew().assert_success();
    site.edit("inventory.yaml", "    group: gpu\n", "");
    wait_until("it is tried again", || site.records("config_loaded").len() == 2);
    assert_eq!((site.records("started").len(), site.records("config_rejected").len()), (2, 1));

    // Undoing a broken edit is recorded too.
    site.configure("colour: blue\n");
    wait_until("it is rejected", || site.records("config_rejected").len() == 2);
    site.edit("nodeproof.yaml", "colour: blue\n", "");
    wait_until("it is loaded", || site.records("config_loaded").len() == 3);
}

#[test]
fn each_decision_names_the_policy_that_made_it_and_can_be_replayed() {
    let World { site, worker, verifier, .. } = &mut World::start();
    worker.join().assert_success();
    // Policies are not subject to the quota of eight attachments.
    site.configure_workers("join_window: 1h");
    for _ in 0..9 {
        site.edit("nodeproof.yaml", "join_window: 1h", "join_window: 1h 1m");
        site.reload(verifier).unwrap();
    }
    worker.renew().assert_success();
    site.configure_workers("tpm: required");
    site.reload(verifier).unwrap();
    worker.renew().fails(1, "tpm_required");

    let policies = |event| {
        Vec::from_iter(site.records(event).iter().map(|record| record["policy"].to_string()))
    };
    let decided = [policies("joined"), policies("refused")].concat();
    assert_eq!(decided, [&policies("started"), &policies("config_loaded")[8..]].concat());
    assert_eq!(BTreeSet::from_iter(&decided).len(), 3);
    assert!(site.run("audit replay").assert_success().contains("Would change: 0. Not known: 0."));
    site.run("audit verify").assert_success();
}

#[test]
fn a_broken_edit_changes_nothing_and_says_so() {
    let World { site, worker, verifier, .. } = &mut World::with(|site| {
        site.prepend(&format!("monitoring: {{listen: {}}}", site.host.address))
    });
    let good = site.read("nodeproof.yaml");
    // Each edit would also refuse the worker, if any part of it were taken.
    site.configure_workers("tpm: required");
    let strict = site.read("nodeproof.yaml");
    for (key, words) in [
        ("colour: blue", "unknown field `colour`"),
        ("join_ca: {key: none.key}", "none.key"),
        ("inventory: none.yaml", "`inventory` has changed"),
        ("state_dir: elsewhere", "`state_dir` has changed, which needs a restart"),
        ("audit: {retention: 90d}", "`audit` has changed"),
    ] {
        site.write("nodeproof.yaml", &format!("{key}\n{strict}"));
        let cause = site.reload(verifier).unwrap_err();
        assert!(cause.contains(words), "{cause}");
        worker.join().assert_success();
        worker.renew().assert_success();
    }
    verifier.wait_for("keeping the last good config");
    wait_until("the metric says so", || metrics(site).contains("nodeproof_config_ok 0"));
    site.write("nodeproof.yaml", &good);
    site.reload(verifier).unwrap();
    wait_until("the metric says so", || metrics(site).contains("nodeproof_config_ok 1"));
}

#[test]
fn the_join_ca_rotates_when_its_files_change() {
    let World { site, worker, verifier, net } = World::start();
    verifier.stop().assert_success();
    let _verifier = site.serve_with("");
    worker.join().assert_success();
    let next = Site::init(&net.host(2), "");
    let old = ["join-ca.crt", "join-ca.key"].map(|file| site.read(file));
    let loaded =
        |count| wait_until("it has reloaded", || site.records("config_loaded").len() == count);

    site.append("join-ca.crt", &next.read("join-ca.crt"));
    loaded(1);
    worker.renew().assert_success();
    site.write("join-ca.key", &next.read("join-ca.key"));
    loaded(2);
    assert_eq!(site.records("config_loaded")[1]["join_ca"], json!(next.pin));

    worker.renew().assert_success();
    site.list("worker-2", &net.host(12)).join().fails(1, "pinned join CA");

    // Once the old CA is withdrawn, whoever has stolen its key cannot pose as a verifier.
    site.write("join-ca.crt", &next.read("join-ca.crt"));
    loaded(3);
    worker.renew().assert_success();
    worker.join().assert_success();
    site.write("join-ca.crt", &old[0]);
    site.write("join-ca.key", &old[1]);
    loaded(4);
    worker.join().assert_success();
    worker.renew().fails(1, "pinned join CA");
}

#[test]
fn a_config_that_is_still_being_written_is_not_loaded() {
    let World { site, verifier, .. } = World::start();
    verifier.stop().assert_success();
    let (_verifier, text) = (site.serve_with(""), site.read("nodeproof.yaml"));
    // The first part is a valid config, whose new group would lack its rule.
    let mut file = std::fs::File::create(site.path("nodeproof.yaml")).unwrap();
    writeln!(file, "{text}  - name: gpu").unwrap();
    std::thread::sleep(std::time::Duration::from_secs(5));
    assert_eq!(site.records("config_loaded").len(), 0);
    writeln!(file, "    join_window: 1h").unwrap();
    drop(file);
    site.wait_for_record("config_loaded", json!({}));
}

#[test]
fn no_join_fails_during_reloads() {
    let World { site, worker, verifier, .. } = &mut World::start();
    worker.join().assert_success();
    let is_done = AtomicBool::new(false);
    std::thread::scope(|threads| {
        threads.spawn(|| {
            for _ in (0..500).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                site.reload(verifier).unwrap();
            }
        });
        let renewals = Vec::from_iter((0..15).map(|_| worker.renew()));
        is_done.store(true, Ordering::Relaxed);
        renewals.into_iter().for_each(|renewal| drop(renewal.assert_success()));
    });
    assert!(site.records("config_loaded").len() > 1 && site.records("refused").is_empty());
    site.run("audit verify").assert_success();
}

#[tokio::test]
async fn a_join_in_progress_ends_under_the_policy_that_it_began_with() {
    let World { site, worker, verifier, .. } = &mut World::start();
    let mut caller = Caller::hello(site, "inventory/worker-1").await;
    let node = caller.claim(&worker.host, Evidence::Inventory).await.unwrap();
    site.configure_workers("join_window: 1h");
    site.reload(verifier).unwrap();
    caller.finish(&node).await.unwrap();

    let policy = |event| site.records(event)[0]["policy"].clone();
    assert!(policy("joined") == policy("started") && policy("joined") != policy("config_loaded"));
}

#[test]
fn a_reload_waits_for_an_inventory_that_is_being_written() {
    let World { site, verifier, worker, .. } = &mut World::start();
    let whole = site.read("inventory.yaml");
    let mut file = std::fs::File::create(site.path("inventory.yaml")).unwrap();
    file.write_all(b"nodes: []\n").unwrap();

    assert!(site.reload(verifier).unwrap_err().contains("is being written"));
    worker.join().assert_success();

    site.write("inventory.yaml", &whole);
    drop(file);
    site.reload(verifier).unwrap();
}
