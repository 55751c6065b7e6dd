//! These tests run `nodeproof-agent doctor` with one thing broken at a time.

use nodeproof_tests::lab::{FakeAws, FakeInstance, Imds, Lab, Swtpm};
use nodeproof_tests::{Finished, Machine, Run, Site};
use serde_json::Value;

fn doctor(machine: &Machine) -> Finished {
    machine.agent(&format!("doctor --json {}", machine.join_flags())).run()
}

/// Asserts that the check `name` is the only one that reports a problem.
#[track_caller]
fn assert_finds(ran: Finished, status: &str, name: &str, words: &str) {
    assert_eq!(ran.code, Some((status == "fail").into()), "{ran:?}");
    let report: Value = serde_json::from_str(&ran.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap().iter();
    let found: Vec<_> =
        checks.filter(|check| check["status"] != "ok" && check["status"] != "skip").collect();
    let [check] = found[..] else { panic!("{report:#}") };
    assert_eq!([&check["status"], &check["name"]], [status, name], "{check}");
    assert!(check["detail"].as_str().unwrap().contains(words), "{check}");
}

#[test]
fn it_names_each_thing_that_would_stop_a_join_and_changes_nothing() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    site.edit("nodeproof.yaml", "  port: 3987\n", "  port: 3987\n  timeout: 500ms\n");
    let mut worker = site.list("worker-1", &lab.host("198.18.0.11"));
    assert_finds(doctor(&worker), "fail", "verifier", "198.18.0.5:3988: Connection refused");
    worker.agent("doctor").run().fails(2, "doctor $NODEPROOF_JOIN_FLAGS");
    for part in ["--tpm", &worker.trust, "--server 198.18.0.5", "--server 198.18.0.5 --cluster a"] {
        worker.agent(&format!("doctor {part}")).run().fails(2, "required arguments");
    }
    let _verifier = site.serve();
    assert!(doctor(&worker).assert_success().contains("as worker-1 in group workers"));

    let trust = worker.trust.clone();
    worker.trust = trust.replace(&site.pin.hex(), &"0".repeat(64));
    assert_finds(doctor(&worker), "fail", "verifier", "must name the join CA");
    worker.trust = trust;
    assert_finds(
        doctor(&site.claimant("typo", &worker.host)),
        "fail",
        "callback",
        "add it to the inventory",
    );
    worker.host.nft(
        "table ip wall { chain c { type filter hook input priority 0; tcp dport 3987 drop; }; }",
    );
    assert_finds(doctor(&worker), "fail", "callback", "Allow the callback port");
    worker.host.nft("delete table ip wall");
    let squatter = {
        let _visit = worker.host.visit();
        std::net::TcpListener::bind("0.0.0.0:3987").unwrap()
    };
    assert_finds(doctor(&worker), "fail", "port", "holds that port");
    drop(squatter);
    let command = worker.agent(&format!("doctor --json {}", worker.join_flags()));
    let mut late = worker.host.command("faketime");
    late.env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
        .args(["-f", "-20m"])
        .args(command.get_args().skip(1));
    assert_finds(late.run(), "warn", "clock", "behind the verifier's");

    assert_eq!(worker.path("").read_dir().unwrap().count(), 0);
    site.assert_nobody_joined();

    worker.join().assert_success();
    let (files, _resident) = (worker.files(), worker.agent("renew --resident").start());
    assert!(doctor(&worker).assert_success().contains("it has joined as worker-1"));
    assert!(worker.agent("doctor").run().assert_success().contains("as worker-1 in group workers"));
    assert_eq!((worker.files(), site.records("joined").len()), (files.clone(), 1));
    let key = files.keys().find(|file| file.contains("identity-")).unwrap();
    std::fs::write(worker.path(key), "junk").unwrap();
    assert_finds(doctor(&worker), "fail", "identity", "is damaged");
    std::fs::remove_file(worker.path(key)).unwrap();
    assert_finds(doctor(&worker), "fail", "identity", "nodes forget inventory/worker-1");
    worker.claim = site.list("worker-2", &lab.host("198.18.0.12")).claim;
    assert!(doctor(&worker).stdout.contains("this disk joined as inventory/worker-1"));
}

#[test]
fn it_takes_no_callback_from_a_join_that_waits() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    let worker = site.list("worker-1", &lab.host("198.18.0.11"));
    let mut join = worker.join_with_retries().start();
    join.wait_for("is `nodeproof serve` running there?");
    doctor(&worker).fails(3, "journalctl -u nodeproof-join");
}

#[test]
fn it_tries_the_metadata_service_and_the_tpm() {
    let (lab, aws) = (Lab::new(), FakeAws::start());
    let (mut site, host) = (Site::init(&lab.host("198.18.0.5"), ""), lab.host("198.18.0.11"));
    aws.serve_site(&mut site, "");
    site.configure_ec2_group("tpm: required");
    let (instance, _verifier) = (aws.launch(1, FakeInstance::at(host.address)), site.serve());
    let mut node = instance.machine(&site, &host);
    instance.set(Imds::LIFECYCLE, "Warmed:Stopped");
    assert_finds(doctor(&node), "warn", "machine", "warm pool");
    instance.set(Imds::LIFECYCLE, "InService");

    let tpm = Swtpm::new(&host, 2321, Swtpm::BLANK);
    node.claim += &format!(" --tpm {}", tpm.device());
    assert!(doctor(&node).assert_success().contains("it met the challenge"));
    drop(instance);
    assert_finds(doctor(&node), "fail", "machine", "no metadata service answers");
    drop(tpm);
    assert!(doctor(&node).fails(1, r#""name":"tpm""#).matches(r#""fail""#).count() == 2);
    site.assert_nobody_joined();
}
