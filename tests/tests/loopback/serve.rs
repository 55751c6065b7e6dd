//! These tests cover the verifier as a service: its probes, its log, its files, and how it stops.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, SystemTime};

use nix::sys::signal::Signal;
use nodeproof_protocol::Evidence;
use nodeproof_tests::{Caller, Machine, Run, Site, wait_until};
use serde_json::Value;

use crate::World;

fn monitor_on_its_address(site: &Site) {
    site.configure(&format!("monitoring:\n  listen: {}\n", site.host.address));
}

fn with_monitoring() -> World {
    World::with(monitor_on_its_address)
}

impl World {
    fn monitor(&self, request: &str) -> String {
        let mut tcp = TcpStream::connect((self.site.host.address, 3989)).unwrap();
        tcp.write_all(format!("{request} HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
        let mut reply = String::new();
        tcp.read_to_string(&mut reply).unwrap();
        reply
    }

    #[track_caller]
    fn wait_for_metric(&self, line: &str) {
        wait_until(line, || {
            self.monitor("GET /metrics").contains(&format!("\nnodeproof_{line}\n"))
        });
    }
}

#[tokio::test]
async fn every_route_of_the_openapi_document_answers_as_it_says() {
    let World { site, .. } = &World::start();
    let document: Value =
        serde_json::from_str(include_str!("../../../proto/openapi.json")).unwrap();
    let paths = document["paths"].as_object().unwrap();
    assert_eq!(paths.len(), 7);
    for (path, operations) in paths {
        let (method, status) = match path.as_str() {
            // Only a package has the agent beside the verifier.
            "/v1/agent" => ("GET", 404),
            _ if operations["post"].is_null() => ("GET", 200),
            _ => ("POST", 400),
        };
        let reply = site.send(format!("{method} {path} HTTP/1.1\r\n\r\n")).await;
        assert!(reply.starts_with(&format!("HTTP/1.1 {status} ")), "{path}: {reply}");
    }
}

#[test]
fn the_metrics_count_what_happened_and_the_manual_lists_them() {
    let world = with_monitoring();
    world.worker.join().assert_success();
    world.worker.renew().assert_success();
    world.site.claimant("worker-2", &world.net.host(12)).join().fails(3, "instance_not_found");
    for line in [
        r#"joins_total{kind="first"} 1"#,
        r#"joins_total{kind="renewal"} 1"#,
        r#"refusals_total{reason="instance_not_found"} 1"#,
        r#"refusals_total{reason="revoked"} 0"#,
        "join_duration_seconds_count 2",
        "audit_records 5",
    ] {
        world.wait_for_metric(line);
    }
    let metrics = world.monitor("GET /metrics");
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(include_str!("../../../docs/operations.md").contains(name), "{name}");
    }
    assert!(world.monitor("POST /v1/hello").starts_with("HTTP/1.1 404"), "no join without TLS");
}

#[test]
fn a_load_balancer_s_health_checks_are_only_a_counter() {
    let world = with_monitoring();
    let quiet = world.verifier.log();
    for _ in 0..200 {
        drop(TcpStream::connect(world.site.server).unwrap());
    }
    world.wait_for_metric(r#"connections_total{outcome="empty"} 200"#);
    world.wait_for_metric("audit_records 1");
    assert_eq!(world.verifier.log(), quiet);
}

#[test]
fn idle_connections_keep_no_probe_from_the_monitoring_port() {
    let world = with_monitoring();
    let _idle = [(); 100].map(|()| TcpStream::connect((world.site.host.address, 3989)).unwrap());
    let probe = || {
        let (mut tcp, mut reply) =
            (TcpStream::connect((world.site.host.address, 3989))?, String::new());
        tcp.write_all(b"GET /healthz HTTP/1.1\r\n\r\n")?;
        tcp.read_to_string(&mut reply).map(|_| reply)
    };
    // The idle connections time out only after ten seconds.
    let passes = |_| {
        std::thread::sleep(Duration::from_millis(100));
        probe().is_ok_and(|reply| reply.ends_with("ok\n"))
    };
    assert!((0..25).any(passes));
}

#[test]
fn check_warns_of_a_node_that_does_not_renew_and_of_a_ca_that_ends_soon() {
    let World { site, worker, .. } = &World::start();
    worker.join().assert_success();
    assert!(!site.run("check").assert_success().contains("renew"));
    site.prepend("certificates: {lifetime: 30d}");
    assert!(site.run("check").assert_success().contains("worker-1 has not renewed"));

    let (mut ca, key) = (rcgen::CertificateParams::default(), rcgen::KeyPair::generate().unwrap());
    ca.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    ca.not_after = (SystemTime::now() + Duration::from_secs(80 * 86_400)).into();
    site.write("join-ca.crt", &ca.self_signed(&key).unwrap().pem());
    site.write("join-ca.key", &key.serialize_pem());
    assert!(site.run("check").assert_success().contains("which is soon; renew it"));
}

#[test]
fn a_node_that_has_lost_every_verifier_is_told_how_to_find_one() {
    let World { verifier, site: _site, worker, .. } = World::start();
    worker.join().assert_success();
    verifier.stop().assert_success();
    worker.agent("renew").run().fails(0, "with a current --server");
}

#[test]
fn the_json_log_is_one_object_a_line() {
    let World { verifier, site: _site, worker, .. } =
        World::with(|site| site.configure("log: {format: json}\n"));
    worker.join().assert_success();
    let log = verifier.stop().assert_success();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let joined = lines.iter().find(|line| line["message"] == "joined").unwrap();
    assert_eq!(joined["audit_id"], worker.status()["audit_id"]);
}

#[test]
fn a_broken_inventory_keeps_the_last_good_one_and_says_so() {
    let mut world = with_monitoring();
    world.site.append("inventory.yaml", "  - name: worker-1\n    address: 198.18.0.1\n");
    world.verifier.wait_for("the name worker-1 is also on line");
    world.wait_for_metric("inventory_ok 0");
    world.worker.join().assert_success();
    let rejected = world.site.records("inventory_rejected");
    assert!(rejected.last().unwrap()["detail"].as_str().unwrap().contains("inventory.yaml:8:"));

    fs::remove_file(world.site.path("inventory.yaml")).unwrap();
    world.worker.renew().assert_success();

    let second = world.net.host(12);
    let from_windows =
        format!("\u{feff}nodes:\r\n\r\n- name: WORKER-2  \r\n  address: {} \r\n", second.address);
    world.site.write("inventory.yaml", &from_windows);
    world.site.claimant("Worker-2", &second).join().assert_success();
    world.worker.renew().fails(3, "instance_not_found");
    world.wait_for_metric("inventory_ok 1");
}

#[tokio::test]
async fn a_join_that_is_given_up_is_recorded_with_who_and_how_far() {
    let World { verifier, site, worker, .. } = World::start();
    drop(Caller::hello(&site, "inventory/worker-9").await);
    let mut proven = Caller::hello(&site, "inventory/worker-1").await;
    proven.claim(&worker.host, Evidence::Inventory).await.unwrap();
    drop(proven);
    tokio::task::spawn_blocking(|| verifier.stop().assert_success()).await.unwrap();

    let mut records = site.records("abandoned");
    records.sort_by_key(|record| record["instance"].to_string());
    let summary =
        |r: &Value| format!("{} {} {}", r["instance"], r["step"], r["proven"]).replace('"', "");
    let expected = ["inventory/worker-1 callback true", "inventory/worker-9 hello false"];
    assert_eq!(records.iter().map(summary).collect::<Vec<_>>(), expected);
    assert!(records[1]["source"].as_str().unwrap().starts_with("127."));
}

#[tokio::test]
async fn sigterm_lets_a_join_under_way_finish_and_closes_the_log() {
    let mut world = with_monitoring();
    let mut caller = Caller::hello(&world.site, "inventory/worker-1").await;
    let node = caller.claim(&world.worker.host, Evidence::Inventory).await.unwrap();
    world.verifier.signal(Signal::SIGHUP);
    world.verifier.signal(Signal::SIGTERM);
    wait_until("it drains", || world.monitor("GET /readyz").ends_with("shutting down\n"));
    caller.finish(&node).await.unwrap();

    // The caller never disconnects, but that cannot keep the verifier running.
    let log = world.verifier.wait().assert_success();
    let report = world.site.run("audit verify --json").json();
    assert_eq!(report["chains"][0]["events"]["stopped"], 1);
    assert!(log.contains(report["chains"][0]["head"].as_str().unwrap()), "{log}");
}

#[test]
fn with_no_audit_log_nothing_is_issued_until_it_is_back() {
    let world = with_monitoring();
    let (site, log) = (&world.site, world.site.path(&world.site.log_file()));
    world.worker.join().assert_success();
    let ledger = site.ledger();
    fs::rename(&log, site.path("away")).unwrap();
    let second = site.list("worker-2", &world.net.host(12));
    second.join().fails(3, "unavailable");
    assert!(!second.path(Machine::CLIENT).exists());
    assert!(world.monitor("GET /readyz").ends_with("the audit log cannot be written\n"));
    world.worker.renew().fails(3, "unavailable");
    assert_eq!(site.ledger(), ledger);

    fs::rename(site.path("away"), &log).unwrap();
    wait_until("it is ready", || world.monitor("GET /readyz").starts_with("HTTP/1.1 200"));
    second.join().assert_success();
    assert_eq!(site.records("resumed").len(), 1);
    site.run("audit verify").assert_success();
}

#[test]
fn pins_outlive_a_crash_and_a_lost_ledger_stops_the_verifier() {
    let World { mut verifier, site, mut worker, .. } = World::start();
    worker.join().assert_success();
    verifier.signal(Signal::SIGKILL);
    verifier.wait();
    site.append(&site.log_file(), "{\"v\":1,\"cha");
    let verifier = site.serve();
    worker.wipe();
    worker.join().fails(1, "identity_conflict");
    assert!(site.run("audit verify").assert_success().contains("1 torn_line"));

    verifier.stop().assert_success();
    site.configure("state_dir: not-mounted\n");
    for command in ["serve", "check", "nodes list"] {
        site.command(command).start().wait().fails(2, "the ledger is missing");
    }
    site.run("ledger create").assert_success();
    let _verifier = site.serve();
    worker.join().assert_success();
    site.run("ledger create").assert_success();
    assert_eq!(site.run("nodes show worker-1 --json").json()["state"], "joined");
}

#[test]
fn a_ledger_that_is_replaced_under_the_verifier_stops_every_join() {
    for file in ["ledger.db", "ledger.db-wal"] {
        let world = with_monitoring();
        world.worker.join().assert_success();
        fs::copy(world.site.path(file), world.site.path("copy")).unwrap();
        fs::rename(world.site.path("copy"), world.site.path(file)).unwrap();
        world.worker.renew().fails(3, "unavailable");
        assert!(world.monitor("GET /readyz").ends_with("the ledger cannot be read\n"));
    }
}

#[test]
fn after_a_clean_stop_the_ledger_is_one_file() {
    let World { verifier, site, worker, .. } = World::start();
    worker.join().assert_success();
    verifier.stop().assert_success();
    for _ in 0..20 {
        site.serve().stop().assert_success();
        assert!(!site.path("ledger.db-wal").exists());
        site.run("nodes revoke worker-1").assert_success();
        assert!(!site.path("ledger.db-wal").exists());
    }
}

#[test]
fn a_second_verifier_cannot_take_the_port_or_the_log() {
    let World { site, net, .. } = &World::start();
    site.command("serve").start().wait().fails(2, "cannot listen on");
    let elsewhere = format!("serve --listen {}", net.host(2).address);
    site.command(&elsewhere).start().wait().fails(2, "another process is writing");
}

#[test]
fn once_the_cluster_s_ca_has_expired_the_verifier_is_not_ready_and_issues_nothing() {
    let world = World::with(|site| {
        let (key, mut ca) =
            (rcgen::KeyPair::generate().unwrap(), rcgen::CertificateParams::default());
        ca.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        ca.not_after = (SystemTime::now() + Duration::from_secs(8)).into();
        site.write("cluster-ca.crt", &ca.self_signed(&key).unwrap().pem());
        site.write("cluster-ca.key", &key.serialize_pem());
        monitor_on_its_address(site);
    });
    wait_until("it has expired", || world.monitor("GET /readyz").ends_with("a CA has expired\n"));
    world.worker.join().fails(3, "unavailable");
    world.site.assert_nobody_joined();
}
