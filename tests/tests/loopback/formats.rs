//! Everything that version 1 stored and sent must stay readable. The files are in
//! `tests/fixtures/v1`.

use nodeproof_protocol::message::{Finish, Grant, Hello, Proof, Recognised, Refused, Welcome};
use nodeproof_tests::{Host, Run, Site, Subnet, fixtures};
use serde_json::{from_value, to_value};

/// Returns a host at an address that the fixtures contain and no `Subnet` uses.
fn host(last: u8) -> Host {
    Host::here([127, 255, 1, last].into())
}

#[test]
fn a_verifier_s_directory_and_its_machines_carry_on() {
    let site = Site::empty(&host(1), 3988);
    fixtures::copy("verifier", &site.path(""));
    fixtures::assert_ledger(&site);
    site.run("audit verify --complete").assert_success();
    let count = |words: &str| {
        site.run(&format!("audit query --csv {words}")).assert_success().lines().count() - 1
    };
    assert_eq!(
        ["joined", "refused", "operator"].map(|kind| count(&format!("--event {kind}"))),
        [5, 1, 2]
    );
    assert!(site.run("audit explain worker-2").assert_success().contains("lost in transit"));
    assert!(site.run("tpm policy learn worker-4 --pcrs 7").assert_success().contains("pcrs"));

    let [pinned, attested] = [("worker-1", 11), ("worker-4", 14)].map(|(name, last)| {
        let machine = site.claimant(name, &host(last));
        fixtures::copy(name, &machine.path(""));
        machine
    });
    assert!(attested.agent("status").run().stdout.contains("worker-4"));
    let verifier = site.serve();
    pinned.renew().assert_success();
    let mut stranger = site.claimant("worker-1", &pinned.host);
    stranger.trust =
        format!("--cluster lab.k8s.local --ca-cert {}", site.path("join-ca.crt").display());
    stranger.join().fails(1, "identity_conflict");
    verifier.stop().assert_success();
    site.run("audit verify --complete").assert_success();
    assert_eq!(
        site.log_files("verifier").iter().filter(|file| file.ends_with("01.jsonl")).count(),
        1,
        "one chain"
    );
}

#[test]
fn no_field_of_a_message_is_lost_or_changed() {
    let names = fixtures::path("wire").read_dir().unwrap().map(|file| file.unwrap().file_name());
    let names = Vec::from_iter(names.map(|name| name.into_string().unwrap()));
    assert_eq!(names.len(), 17);
    for name in names {
        let sent = fixtures::json(&format!("wire/{name}"));
        macro_rules! again {
            ($message:ty) => {
                to_value(from_value::<$message>(sent.clone()).expect(&name)).unwrap()
            };
        }
        let read = match name.split(['-', '.']).next().unwrap() {
            "hello" => again!(Hello),
            "welcome" => again!(Welcome),
            "proof" => again!(Proof),
            "recognised" => again!(Recognised),
            "finish" => again!(Finish),
            "grant" => again!(Grant),
            _ => again!(Refused),
        };
        fixtures::assert_kept(&sent, &read);
    }
}

#[test]
fn version_1_of_the_state_directory_s_files_is_read() {
    let net = Subnet::fresh();
    let site = Site::init(&net.host(1), "");
    let [late, revoked, removed, waiting] =
        [1, 2, 3, 4].map(|n| site.list(&format!("worker-{n}"), &net.host(10 + n)));
    let own_net = net.host(1).address.to_string();
    for file in ["deny-list.json", "listed.json", "outages.json"] {
        let text = std::fs::read_to_string(format!(
            "{}/fixtures/state-v1/{file}",
            env!("CARGO_MANIFEST_DIR")
        ))
        .unwrap();
        site.write(file, &text.replace("127.0.0.1", &own_net));
    }
    let _verifier = site.serve();
    late.join().fails(3, "window_closed");
    revoked.join().fails(1, "revoked");
    removed.join().fails(3, "removed");
    waiting.join().assert_success();
}
