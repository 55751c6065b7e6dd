//! These tests run a verifier whose clock is wrong for a while.

use nodeproof_tests::lab::Lab;
use nodeproof_tests::{Daemon, Machine, Run, Site, wait_until};

/// Starts a verifier whose clock is always off by the current content of the file `offset`.
fn serve_with_clock(site: &Site, offset: &str) -> Daemon {
    site.write("offset", offset);
    let library =
        site.host.command("faketime").words("-f +0 printenv LD_PRELOAD").run().assert_success();
    let mut command = site.command("serve");
    command.env("LD_PRELOAD", library.trim()).env("FAKETIME_TIMESTAMP_FILE", site.path("offset"));
    let mut verifier =
        command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1").start();
    verifier.wait_for("listening");
    verifier
}

#[test]
fn a_clock_that_is_a_year_ahead_removes_no_record_also_across_a_restart() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    site.configure("audit: {retention: 90d, segment_age: 1s}\n");
    let (worker, verifier) = (site.list("worker-1", &lab.host("198.18.0.11")), site.serve());
    worker.join().assert_success();
    verifier.stop().assert_success();

    for _ in 0..2 {
        let (verifier, files) =
            (serve_with_clock(&site, "+365d"), site.log_files("verifier").len());
        // Retention runs as often as files are closed.
        wait_until("three more files are closed", || {
            site.append("inventory.yaml", "#\n");
            std::thread::sleep(std::time::Duration::from_millis(1200));
            site.log_files("verifier").len() >= files + 3
        });
        verifier.stop().assert_success();
    }

    assert_eq!((site.records("joined").len(), site.records("pruned").len()), (1, 0));
    site.run("audit verify").assert_success();
}

#[test]
fn a_certificate_that_is_not_valid_yet_replaces_no_good_one_and_is_not_called_healthy() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    let [worker, new] =
        [1, 2].map(|n| site.list(&format!("worker-{n}"), &lab.host(&format!("198.18.0.1{n}"))));
    site.configure_workers("join_window: 30d");
    let _verifier = serve_with_clock(&site, "+0");
    worker.join().assert_success();
    let good = worker.read(Machine::CLIENT);

    site.write("offset", "+2d");
    worker.renew().fails(3, "so the kubelet keeps its own. Check the verifier's clock");
    assert_eq!(worker.read(Machine::CLIENT), good);
    new.join().assert_success();
    new.agent("status").run().fails(1, "its certificate is not valid until");

    site.write("offset", "+0");
    assert!(new.agent("renew").run().assert_success().contains("Renewed"));
    new.agent("status").run().assert_success();
}
