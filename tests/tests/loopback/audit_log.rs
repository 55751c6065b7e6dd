//! These tests cover what `serve` does for the audit log besides writing it: rotation, chain heads
//! and live copies.

use std::fs;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use nodeproof_tests::{Run, Site, Subnet, wait_until};
use serde_json::Value;

use crate::World;

/// This records whether a webhook's receiver is up, how often it was called, and what it accepted.
#[derive(Default)]
struct Received {
    is_up: bool,
    calls: usize,
    bodies: Vec<Value>,
}

async fn receiver(net: &Subnet) -> (String, Arc<Mutex<Received>>) {
    let (listener, received) = (
        tokio::net::TcpListener::bind((net.host(9).address, 0)).await.unwrap(),
        Arc::<Mutex<Received>>::default(),
    );
    let (url, shared) =
        (format!("http://{}/s3cret-path", listener.local_addr().unwrap()), received.clone());
    let take = async move |headers: HeaderMap, body: String| {
        let mut received = shared.lock().unwrap();
        received.calls += 1;
        if !received.is_up || headers["authorization"] != "Bearer t0ken" {
            return StatusCode::SERVICE_UNAVAILABLE;
        }
        received.bodies.push(serde_json::from_str(&body).unwrap());
        StatusCode::NO_CONTENT
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(take)).into_future());
    (url, received)
}

#[test]
fn files_are_rotated_and_removed_by_age_and_what_is_left_verifies() {
    let World { site, worker, verifier, .. } =
        World::with(|site| site.configure("audit: {segment_age: 1s, retention: 3s}\n"));
    worker.join().assert_success();
    let first = site.log_file();
    wait_until("the join's file is gone", || {
        !site.path(&first).exists() && site.records("joined").is_empty()
    });
    worker.renew().assert_success();
    wait_until("there are two files", || site.log_files("verifier").len() > 1);
    verifier.stop().assert_success();
    assert!(site.run("audit verify").assert_success().contains("intact and signed from record"));
    fs::remove_file(site.path(&site.log_file())).unwrap();
    site.run("audit verify").fails(1, "missing");
}

#[test]
fn a_restart_does_not_hide_a_cut_and_a_new_key_is_the_way_on() {
    let World { site, worker, verifier, .. } = World::start();
    worker.join().assert_success();
    verifier.stop().assert_success();
    assert!(!site.run("check").assert_success().contains("records it as cut"));
    let (log, chain) = (site.log_file(), site.records("started")[0]["chain"].take());
    site.write(&log, site.read(&log).split_inclusive('\n').next().unwrap());
    assert!(site.run("check").assert_success().contains("records it as cut"));

    let mut verifier = site.serve();
    verifier.wait_for("does not continue from");
    (0..3).for_each(|_| drop(worker.renew().assert_success()));
    verifier.stop().assert_success();
    site.run("audit verify").fails(1, "the chain had lost record 4");
    assert_eq!(site.run("audit query --findings --json").json()[0]["event"], "head_mismatch");

    let retire = format!("audit retire {} --note restored", chain.as_str().unwrap());
    site.run(&retire).fails(2, "still written here");
    fs::rename(site.path("audit.key"), site.path("old.key")).unwrap();
    assert!(site.run("check").assert_success().contains("audit.key is gone"));
    fs::rename(site.path(&log), site.path("evidence")).unwrap();
    site.serve().stop().assert_success();
    site.run("audit verify").fails(1, "line 1 is missing");
    site.run(&retire).assert_success();
    assert!(site.run("audit verify").assert_success().contains("1 chain_retired"));
    assert_eq!(site.run("audit query --reason state_dropped --json").json()[0]["note"], "restored");
    assert_eq!(site.run("audit keys").assert_success(), site.read("audit.pub"));
}

#[test]
fn a_command_s_record_cannot_be_cut_off_either() {
    let site = Site::init(&Subnet::fresh().host(1), "");
    let revoke = |name| site.run(&format!("nodes revoke inventory/{name}")).assert_success();
    revoke("a");
    let (log, before) = (site.log_files("admin").remove(0), site.audit_text());
    revoke("b");
    site.write(&log, &before);
    site.run("audit verify").fails(1, "line 2 is missing");
    revoke("c");
    site.run("audit verify").fails(1, "had lost record 2");
}

#[test]
fn a_running_verifier_does_not_sign_a_cut_of_the_commands_chain_away() {
    let World { site, mut verifier, .. } =
        World::with(|site| site.configure("audit: {segment_age: 1s}\n"));
    site.run("nodes enroll worker-1").assert_success();
    wait_until("the verifier has seen that chain", || site.log_files("admin").len() == 2);
    let files = site.log_files("verifier").len();
    site.list("worker-2", &Subnet::fresh().host(1));
    wait_until("and another round has passed", || site.log_files("verifier").len() > files);
    site.write(&site.log_files("admin")[0], "");
    verifier.wait_for("does not continue from");
    verifier.stop().assert_success();
    site.run("audit verify").fails(1, "had lost record 1");
    assert!(
        site.run("audit query --node worker-2").assert_success().contains("worker-2 was added")
    );
}

#[test]
fn a_file_that_was_packed_or_a_key_that_is_gone_is_not_passed_over() {
    let World { site, verifier, .. } = World::start();
    verifier.stop().assert_success();
    site.run("nodes enroll worker-1").assert_success();
    let log = site.log_file();
    fs::rename(site.path(&log), site.path(&format!("{log}.gz"))).unwrap();
    site.offline(&format!(
        "audit verify --log {} --key {}",
        site.path("audit").display(),
        site.path("audit.pub").display()
    ))
    .fails(1, "unpack it");
    site.run("audit query").fails(0, "was skipped");
    fs::remove_file(site.path("audit.pub")).unwrap();
    site.run("audit verify").fails(2, "audit.pub");
}

#[test]
fn a_log_that_another_key_signed_does_not_verify() {
    let (World { site, .. }, World { site: forger, .. }) = (&World::start(), &World::start());
    let forged = forger.log_file();
    fs::copy(forger.path(&forged), site.path(&forged)).unwrap();
    site.run("audit verify").fails(1, "signed by an unknown key");
    site.offline(&format!("audit verify --log {}", site.path("audit").display()))
        .fails(2, "give --key");
    site.run(&format!("audit verify --key {}", site.path("audit.key").display()))
        .fails(2, "public keys in PEM");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_webhook_that_was_down_gets_each_finding_once_it_is_back_also_after_a_restart() {
    let (url, received) = receiver(&Subnet::fresh()).await;
    let World { site, worker, mut verifier, .. } = World::with(|site| {
        site.write("hook.url", &format!("{url}\n"));
        site.write("hook.token", "t0ken\r\n");
        site.configure(
            "audit: {webhook: {url_file: hook.url, token_file: hook.token, insecure_http: true}}\n",
        );
    });
    let conflict = || site.claimant("worker-1", &worker.host).join().fails(1, "identity_conflict");
    worker.join().assert_success();
    conflict();
    verifier.wait_for("answered 503");
    worker.renew().assert_success();
    conflict();
    let mut log = verifier.stop().assert_success();

    received.lock().unwrap().is_up = true;
    let verifier = site.serve();
    wait_until("it has caught up", || !received.lock().unwrap().bodies.is_empty());
    log += &verifier.stop().assert_success();
    let verifier = site.serve();
    conflict();
    log += &verifier.stop().assert_success();

    let received = received.lock().unwrap();
    let findings: Vec<_> =
        received.bodies.iter().flat_map(|body| body["findings"].as_array().unwrap()).collect();
    assert_eq!(
        findings.iter().map(|finding| finding["record"].clone()).collect::<Vec<_>>(),
        site.records("refused")
    );
    assert!(
        findings.iter().all(|finding| finding["kind"] == "identity_conflict")
            && received.calls > received.bodies.len()
    );
    let written = log + &site.audit_text() + &site.run("check").assert_success();
    assert!(!written.contains("s3cret-path") && !written.contains("t0ken"));
}

#[test]
fn a_stdout_that_nobody_reads_holds_up_no_join_and_no_stop_and_gets_all_later() {
    let net = Subnet::fresh();
    let site = Site::init(&net.host(1), "");
    site.configure("audit: {stdout: true}\n");
    let machines: Vec<_> = (2..72).map(|n| site.list(&format!("n{n}"), &net.host(n))).collect();
    let mut blocked =
        site.command("serve").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    machines.iter().for_each(|machine| drop(machine.join_with_retries().run().assert_success()));
    assert!(site.audit_text().len() > 2 * 65_536, "more than a pipe holds");
    nix::sys::signal::kill(
        nix::unistd::Pid::from_raw(blocked.id() as i32),
        nix::sys::signal::SIGTERM,
    )
    .unwrap();
    wait_until("it has stopped", || blocked.try_wait().unwrap().is_some());
    let first = String::from_utf8(blocked.wait_with_output().unwrap().stdout).unwrap();

    let second = site.serve().stop().assert_success();
    for line in site.audit_text().lines() {
        assert!(first.contains(line) || second.contains(line), "{line}");
    }
    assert!(
        !first.contains("\"stopped\"")
            && !site.serve().stop().assert_success().contains("\"joined\"")
    );
}

#[test]
fn settings_that_would_weaken_the_log_are_refused_with_their_line() {
    for (keys, words) in [
        ("{key: audit/k}", "inside the log's directory"),
        ("{key: k.pub}", "are both"),
        ("{segment_size: 1GiB}", "from 1KiB to 16MiB"),
        ("{retention: 30}", "with its unit"),
        ("{retension: 30d}", "retention"),
        ("{webhook: {url: 'http://198.18.0.1/'}}", "use https"),
        ("{webhook: {}}", "one of url and url_file"),
        ("{archive: {url: bucket}}", "s3://BUCKET/PATH"),
        ("{archive: }", "nodeproof.yaml:1"),
    ] {
        let site = Site::init(&Subnet::fresh().host(1), "");
        site.prepend(&format!("audit: {keys}"));
        site.run("check").fails(2, words);
    }
}
