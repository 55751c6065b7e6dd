//! These tests cover what the `audit` commands report about a log.

use std::process::Stdio;

use nodeproof_audit::{Chain, Role};
use nodeproof_tests::sample::{self, Sample};
use nodeproof_tests::{Machine, Run, Site, Subnet, wait_until};
use serde_json::{Value, json};

use crate::World;

/// `worker-1` has joined, an impostor and a reinstall were refused, and `worker-2` was revoked.
fn eventful() -> World {
    let world = World::start();
    let World { site, worker, net, .. } = &world;
    worker.join().assert_success();
    site.claimant("worker-1", &net.host(66)).join().fails(3, "callback_unreachable");
    site.claimant("worker-1", &worker.host).join().fails(1, "identity_conflict");
    site.claimant("nobody", &net.host(67)).join().fails(3, "instance_not_found");
    site.list("worker-2", &net.host(12)).join().assert_success();
    site.run("nodes revoke worker-2 --note stolen").assert_success();
    world
}

/// Returns each matching record's reason, or its event if it has no reason.
#[track_caller]
fn query(site: &Site, flags: &str) -> String {
    let records = site.run(&format!("audit query --json {flags}")).json();
    let word =
        |record: &Value| record["reason"].as_str().or(record["event"].as_str()).unwrap().to_owned();
    records.as_array().unwrap().iter().map(word).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_record_says_who_asked_what_the_provider_said_and_how_each_check_went() {
    let World { site, worker, .. } = &eventful();
    let (joined, started) = (&site.records("joined")[0], &site.records("started")[0]);
    assert_eq!(joined["cloud"]["addresses"], json!([worker.host.address]));
    assert_eq!(
        (&joined["cloud"]["state"], &joined["cloud"]["facts"]["group"]),
        (&json!("running"), &json!("workers"))
    );
    let passed = |record: &Value| {
        record["checks"]["passed"]
            .as_object()
            .unwrap()
            .keys()
            .cloned()
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        passed(joined),
        "callback cluster evidence group identity_key join_window look_up name requests revocation signature"
    );
    let failed: Vec<_> = site
        .records("refused")
        .iter()
        .map(|record| {
            record["checks"]["failed"].as_object().unwrap().keys().next().cloned().unwrap()
        })
        .collect();
    assert_eq!(failed, ["callback", "identity_key", "group"]);

    let hash =
        |file: &str| nodeproof_protocol::Fingerprint::of(site.read(file).as_bytes()).to_string();
    let policy = joined["policy"].as_str().unwrap();
    assert_eq!(hash(&format!("audit/policies/{}.json", &policy[7..])), policy);
    assert_eq!(started["config"], hash("nodeproof.yaml"));
    assert_eq!(joined["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(
        joined["replica"],
        std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim()
    );
}

#[test]
fn a_query_finds_records_by_each_thing_that_people_know() {
    let World { site, net, .. } = &eventful();
    let certificate = site.records("joined")[1]["certificates"][0].take();
    let serial = certificate["serial"].as_str().unwrap();
    let as_openssl: Vec<_> = serial
        .to_uppercase()
        .as_bytes()
        .chunks(2)
        .map(|pair| String::from_utf8_lossy(pair).into_owned())
        .collect();
    for (flags, expected) in [
        ("--node Worker-1", "admitted joined callback_unreachable identity_conflict"),
        ("--node system:node:worker-2", "inventory_loaded admitted joined operator"),
        ("--node worker", ""),
        ("--instance inventory/nobody", "instance_not_found"),
        ("--instance nobody", "instance_not_found"),
        (&format!("--address {}", net.host(12).address), "admitted joined"),
        (&format!("--address {}/31", net.host(12).address), "admitted joined"),
        (&format!("--serial {}", as_openssl.join(":")), "joined"),
        (&format!("--serial {}", u128::from_str_radix(serial, 16).unwrap()), "joined"),
        (&format!("--serial {}", certificate["fingerprint"].as_str().unwrap()), "joined"),
        ("--reason identity-conflict", "identity_conflict"),
        ("--outcome refused --node worker-1", "callback_unreachable identity_conflict"),
        ("--outcome joined --group workers", "joined joined"),
        ("--outcome joined --event started", ""),
        ("--findings", "callback_unreachable identity_conflict"),
        ("--event started,operator --since 2h", "started operator"),
        ("--event started --since yesterday --until now", "started"),
        ("--until 2h", ""),
        ("--reason impersonation", "callback_unreachable"),
        ("--user nobody-by-this-name", ""),
        ("--last 2", "joined operator"),
        ("--replica elsewhere", ""),
    ] {
        assert_eq!(query(site, flags), expected, "{flags}");
    }
    let time = site.records("operator")[0]["time"].take();
    assert_eq!(query(site, &format!("--since {}", time.as_str().unwrap())), "operator");

    site.run("audit query --since 12/03/2026").fails(2, "2026-12-24");
    site.run("audit query --event revoke").fails(2, "operator");
    site.run("audit query --node worker-*").fails(2, "no wildcard");
    site.run("audit query --since 1h --until 2h").fails(2, "swap them");
    site.run("audit query --reason callback_mismach")
        .fails(0, "Did you mean --reason callback_mismatch?");
    site.offline("audit query --log /nonexistent").fails(2, "/nonexistent");
    let table = site.run("audit query --node worker-2").assert_success();
    assert!(
        table.starts_with("TIME") && table.contains("revoke by") && table.contains("stolen"),
        "{table}"
    );
}

#[test]
fn replicas_logs_are_read_as_one_and_with_a_key_only_if_they_verify() {
    let (first, second) = (World::start(), World::start());
    for world in [&first, &second, &first] {
        world.worker.join().assert_success();
        world.worker.renew().assert_success();
    }
    let flags = |site: &Site| {
        format!("--log {} --key {}", site.path("audit").display(), site.path("audit.pub").display())
    };
    let both = format!(
        "audit query --json --outcome joined {} {}",
        flags(&first.site),
        flags(&second.site)
    );
    let (records, own) =
        (first.site.offline(&both).json(), first.site.records("started")[0]["chain"].take());
    let is_own: Vec<_> =
        records.as_array().unwrap().iter().map(|record| record["chain"] == own).collect();
    assert_eq!(is_own, [true, true, false, false, true]);

    second.site.edit(&second.site.log_file(), "worker-1", "worker-9");
    first.site.offline(&both).fails(1, "was edited");
}

#[test]
fn following_shows_new_records_across_rotation() {
    let World { site, worker, .. } =
        &World::with(|site| site.configure("audit: {segment_size: 1KiB}\n"));
    let mut follower = site.command("audit query --follow --json --outcome joined").start();
    worker.join().assert_success();
    follower.wait_for("\"first_join\":true");
    (0..3).for_each(|_| drop(worker.renew().assert_success()));
    wait_until("it has shown all four", || follower.log().lines().count() == 4);
    assert!(site.log_files("verifier").len() >= 4);
    let ids = |records: Vec<Value>| {
        records.into_iter().map(|mut record| record["id"].take()).collect::<Vec<_>>()
    };
    assert_eq!(
        ids(follower.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect()),
        ids(site.records("joined"))
    );
}

#[test]
fn a_decision_and_a_node_are_explained_with_the_fix() {
    let World { site, worker, .. } = &eventful();
    let conflict = site.records("refused")[1]["id"].take();
    let story =
        site.run(&format!("audit explain {}", &conflict.as_str().unwrap()[..8])).assert_success();
    for words in [
        "claimed to be inventory/worker-1",
        &format!("It proved that by answering at {}:3987", worker.host.address),
        "The machine is running",
        "ms  no other identity key is registered",
        "FAILED",
        "nodeproof nodes forget inventory/worker-1",
    ] {
        assert!(story.contains(words), "no {words:?} in: {story}");
    }

    assert!(
        site.run("audit explain worker-1")
            .assert_success()
            .contains("nodeproof nodes forget inventory/worker-1")
    );
    (0..3).for_each(|_| drop(worker.renew().assert_success()));
    let life = site.run("audit explain inventory/worker-1 --json").json();
    let story: Vec<_> = life["story"]
        .as_array()
        .unwrap()
        .iter()
        .map(|episode| json!([episode["count"], episode["finding"]]))
        .collect();
    assert_eq!(
        json!(story),
        json!([[1, null], [1, "impersonation"], [1, "identity_conflict"], [3, null]])
    );
    assert_eq!(life["fix"], Value::Null, "it has renewed since");
    assert!(
        site.run("audit explain worker-2")
            .assert_success()
            .lines()
            .nth(1)
            .unwrap()
            .contains("revoke by")
    );
    site.run("audit explain worker-3").fails(1, "the log has nothing on worker-3");
    site.run(&format!("audit explain {}", "0".repeat(24))).fails(1, "another replica");
}

#[test]
fn text_in_a_record_stays_text_in_the_terminal_the_csv_and_the_page() {
    const HOSTILE: &str =
        "=cmd|' /c calc'!A1;@SUM(1)\u{1b}]0;x\u{7}\u{9b}2J\u{202e}\n</script><img src=x>{data}";
    let site = Site::init(&Subnet::fresh().host(1), "");
    let mut chain =
        Chain::open(&sample::home(&site.path("audit"), HOSTILE), Role::Verifier).unwrap();
    for event in Sample::of_fleet(9).every_event(HOSTILE, &chain.head().clone()) {
        chain.record(event).unwrap();
    }
    let ids = site
        .records("operator")
        .into_iter()
        .chain(site.records("refused"))
        .map(|record| format!("explain {}", record["id"].as_str().unwrap()));
    let commands = [
        "query",
        "query --json",
        "query --csv",
        "export",
        "verify",
        "verify --json",
        "replay",
        "replay --json",
        "report --out -",
    ];
    for command in commands
        .map(String::from)
        .into_iter()
        .chain(ids)
        .chain([format!("explain {}", Sample::name(3))])
    {
        let ran = site.run(&format!("audit {command}"));
        let printed = ran.stdout + &ran.stderr;
        assert!(
            printed.len() > 100
                && printed.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n' | b'\r')),
            "{command}: {printed}"
        );
    }
    assert_eq!(
        site.run("audit query --json --event inventory_rejected").json()[0]["detail"],
        HOSTILE
    );
    assert!(!site.run("audit report --out -").stdout.contains("<img"));

    let csv = site.run("audit query --csv").assert_success();
    assert_eq!(csv.lines().count(), 1 + 34);
    assert!(csv.contains(",'=cmd|") && csv.contains(";'@SUM"));
    for separator in [',', ';'] {
        assert!(
            csv.split(separator)
                .all(|cell| !cell.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']))
        );
    }
}

#[test]
fn a_replay_lists_the_joins_that_a_proposed_policy_would_end_otherwise() {
    let World { site, verifier, net, .. } = eventful();
    let replay = |flags: &str| {
        serde_json::from_str::<Value>(&site.run(&format!("audit replay --json {flags}")).stdout)
            .unwrap()
    };
    let counts = |report: &Value| {
        ["replayed", "changed", "undecided", "not_replayed"]
            .map(|key| report[key].as_u64().unwrap())
    };
    assert_eq!(counts(&replay("")), [3, 0, 0, 2]);

    // The current config differs from the config under which the records were written.
    verifier.stop().assert_success();
    site.write("before.yaml", &site.read("nodeproof.yaml"));
    site.configure_workers("tpm: required");
    let _verifier = site.serve();
    site.list("worker-3", &net.host(13)).join().fails(1, "tpm_required");
    site.run("audit replay").assert_success();

    let under = |file| format!("--policy {}", site.path(file).display());
    let stricter = replay(&under("nodeproof.yaml"));
    assert_eq!(counts(&stricter), [4, 2, 0, 2]);
    assert_eq!(
        (&stricter["changes"][0]["node"], &stricter["changes"][0]["would_be"]["reason"]),
        (&json!("worker-1"), &json!("tpm_required"))
    );
    site.run(&format!("audit replay {}", under("before.yaml")))
        .fails(1, "past that check, as worker-3");
    site.run(&format!("audit replay {}", under("inventory.yaml")))
        .fails(2, "a whole nodeproof.yaml");

    for (from, to, words) in [
        ("name: workers", "name: metal", "not known: its group is gone"),
        ("lab.k8s.local", "other", "wrong_cluster"),
    ] {
        site.write("proposed.yaml", &site.read("before.yaml").replace(from, to));
        site.run(&format!("audit replay {}", under("proposed.yaml"))).fails(1, words);
    }

    let policy = site.records("joined")[0]["policy"].take();
    site.edit(
        &format!("audit/policies/{}.json", &policy.as_str().unwrap()[7..]),
        "workers",
        "others",
    );
    assert_eq!(counts(&replay("")), [4, 0, 3, 2]);
}

#[test]
fn reconciling_finds_a_machine_that_is_gone_and_a_credential_that_was_never_issued() {
    let World { site, worker, .. } = &eventful();
    assert!(
        site.run("audit reconcile")
            .assert_success()
            .contains("Instances with live certificates: 2")
    );

    let issued = site.records("joined")[0]["certificates"][0]["fingerprint"].take();
    let event = |user: &str, id: &str| json!({ "auditID": "1", "user": { "username": user, "extra": { "authentication.kubernetes.io/credential-id": [id] } } });
    let (own, other) = (
        issued.as_str().unwrap().replace("sha256:", "X509SHA256="),
        format!("X509SHA256={}", "0".repeat(64)),
    );
    let events = [
        event("system:node:worker-1", &own),
        event("system:node:worker-1", &other),
        event("system:node:x", "JTI=1"),
        event("admin", &other),
        event("system:bootstrap:abcdef", ""),
    ];
    site.write("api.log", &(events.map(|event| format!("{event}\r\n")).concat() + "{\"auditID"));
    site.edit(
        "inventory.yaml",
        &format!("  - name: worker-1\n    address: {}\n", worker.host.address),
        "",
    );

    let mut command = site.command("audit reconcile --json --api-audit-log -");
    let ran = command.stdin(Stdio::from(std::fs::File::open(site.path("api.log")).unwrap())).run();
    let report: Value = serde_json::from_str(&ran.stdout).unwrap();
    let found: Vec<_> = report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| json!([one["kind"], one["node"]]))
        .collect();
    assert_eq!(
        json!(found),
        json!([
            ["instance_gone", "worker-1"],
            ["unknown_credential", "system:bootstrap:abcdef"],
            ["unknown_credential", "worker-1"],
            ["unknown_credential", "x"]
        ])
    );
    ran.fails(1, "nodeproof nodes revoke inventory/worker-1");
    std::fs::remove_file(site.path(&site.log_file())).unwrap();
    site.run("audit reconcile").fails(1, "instance_gone");
    site.run(&format!(
        "audit reconcile --api-audit-log {}",
        worker.path(Machine::KUBECONFIG).display()
    ))
    .fails(2, "line 1 is not an event");
}

#[test]
fn a_report_overwrites_only_a_page_and_says_first_if_the_log_is_damaged() {
    let World { site, .. } = &eventful();
    let to = |file| site.run(&format!("audit report --out {}", site.path(file).display()));
    assert!(
        to("r.html").assert_success().contains("Findings: 2")
            && site.read("r.html").contains("\"is_intact\":true")
    );
    to("audit.key").fails(2, "is not an HTML page");
    site.edit(&site.log_file(), "worker-1", "worker-9");
    to("r.html").fails(1, "damaged");
    assert!(site.read("r.html").contains("\"is_intact\":false"));
}
