//! These tests cover the exec plugin, and the agent's other interactions with a kubelet.

use jiff::{SignedDuration, Timestamp};
use nodeproof_tests::{Machine, Run};
use serde_json::Value;

use crate::World;

const STATE: &str = "var/lib/nodeproof/state.json";

/// Returns the certificate, after checking its expiry as client-go would.
#[track_caller]
fn credential(machine: &Machine) -> String {
    let before = Timestamp::now();
    let status = machine.agent("credential").run().json()["status"].take();
    let expires: Timestamp = status["expirationTimestamp"].as_str().unwrap().parse().unwrap();
    assert!(
        expires > before && expires <= Timestamp::now() + SignedDuration::from_mins(5),
        "{expires}"
    );
    let [certificate, key] =
        ["clientCertificateData", "clientKeyData"].map(|field| status[field].as_str().unwrap());
    assert_eq!(machine.read(Machine::CLIENT), format!("{certificate}{key}"));
    certificate.into()
}

/// Shifts the times at these JSON pointers, which simulates a clock that moved the other way.
fn shift(machine: &Machine, pointers: &[&str], hours: i64) {
    let mut state: Value = serde_json::from_str(&machine.read(STATE)).unwrap();
    for pointer in pointers {
        let field = state.pointer_mut(pointer).unwrap();
        let time: Timestamp = field.as_str().unwrap().parse().unwrap();
        *field = (time + SignedDuration::from_hours(hours)).to_string().into();
    }
    std::fs::write(machine.path(STATE), state.to_string()).unwrap();
}

const BY_THE_NODE: [&str; 2] = ["/renew_at", "/received_at"];
const BY_THE_VERIFIER: [&str; 2] = ["/grant/issued_at", "/grant/expires_at"];

#[test]
fn the_plugin_gives_one_certificate_until_renewal_is_due_whatever_the_clocks_say() {
    let World { site, worker, .. } = &World::start();
    worker.agent("credential").run().fails(2, "has not joined");
    worker.join().assert_success();
    let first = credential(worker);
    shift(worker, &BY_THE_VERIFIER, -6 * 24);
    assert_eq!(
        [credential(worker), credential(worker)],
        [first.clone(), first.clone()],
        "a clock that is ahead"
    );

    shift(worker, &BY_THE_NODE, -4 * 24);
    let all: Vec<_> = (0..4).map(|_| worker.agent("credential").start()).collect();
    all.into_iter().for_each(|plugin| drop(plugin.wait().assert_success()));
    let second = credential(worker);
    assert_ne!(second, first);
    assert_eq!(site.records("joined").len(), 2, "those that ran at once renewed once");

    shift(worker, &BY_THE_NODE, 24);
    assert_ne!(credential(worker), second, "a clock that was set back");
}

#[test]
fn with_no_renewal_the_plugin_gives_the_old_certificate_until_it_has_expired() {
    let World { site, worker, .. } = &World::start();
    worker.join().assert_success();
    let first = credential(worker);
    site.run("nodes revoke worker-1").assert_success();
    shift(worker, &BY_THE_NODE, -8 * 24);
    assert_eq!(credential(worker), first);
    shift(worker, &BY_THE_VERIFIER, -8 * 24);
    assert!(!worker.agent("credential").run().fails(1, "revoked").contains("PRIVATE KEY"));
}

#[test]
fn flags_that_cannot_be_followed_are_said_so() {
    let World { site, worker, .. } = &mut World::start();
    let claim = worker.claim.clone();
    let many: Vec<_> = (0..33).map(|n| format!("a{n}=b")).collect();
    for (flags, words) in [
        ("--label a".into(), "KEY=VALUE"),
        ("--label a=b,a=c".into(), "two values"),
        (format!("--label {}", many.join(",")), "at most 32"),
        ("--kubelet-cert /nonexistent".into(), "/nonexistent"),
        (
            format!("--kubelet-cert {}", site.path("join-ca.crt").display()),
            "a certificate and a key",
        ),
    ] {
        worker.claim = format!("{claim} {flags}");
        worker.join().fails(2, words);
    }
    site.assert_nobody_joined();

    worker.claim = format!("{claim} --kubeadm");
    for _again in 0..2 {
        worker.join().fails(2, "issuer: token");
    }
    worker.claim = format!("{claim} --label a=b");
    assert!(worker.join().stderr.contains("the label a is not set"));
    assert_eq!(site.records("joined").len(), 2, "other labels are a new join");
}
