//! These tests use strace to inject kills and faults at exact system calls.

use std::fs::File;
use std::io::Write;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use nix::sys::signal::Signal;
use nodeproof_tests::lab::{FakeAws, FakeInstance, Lab};
use nodeproof_tests::{Daemon, Host, Machine, Run, Site, wait_until};

/// Wraps `command` in strace. The command must come from `host`.
pub fn traced(host: &Host, flags: &str, command: &Command) -> Command {
    let mut strace = host.command("strace");
    // The first argument belongs to nsenter.
    strace.words(&format!("-f -qq {flags}")).args(command.get_args().skip(1));
    strace
}

/// Starts a verifier that hits `fault` when it syncs `joined`, after `started` and `admitted`.
fn verifier_with_fault(site: &Site, fault: &str) -> Daemon {
    // The audit file is named after the key, which the first start creates.
    site.serve().stop().assert_success();
    let log = site.path(&site.log_file());
    let flags =
        format!("-D -P {} -e trace=fdatasync -e inject=fdatasync:{fault}:when=3", log.display());
    let mut verifier = traced(&site.host, &flags, &site.command("serve")).start();
    verifier.wait_for("listening");
    verifier
}

fn set_up() -> (Site, Machine) {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "--api-name api.lab");
    let worker = site.list("worker-1", &lab.host("198.18.0.11"));
    (site, worker)
}

#[test]
fn an_agent_that_is_killed_at_any_point_finishes_the_same_join_at_its_next_run() {
    let (site, mut worker) = set_up();
    let _verifier = site.serve();
    worker.join().assert_success();
    let whole: Vec<_> = worker.files().into_iter().map(|(file, (mode, _))| (file, mode)).collect();

    // Together, these system calls mark the boundaries of every disk change and every message.
    for call in ["/^mkdir", "write", "fchmod", "/^rename", "fsync", "writev", "recvfrom"] {
        let mut kills = 0;
        loop {
            assert!(kills < 100, "no end of {call}");
            site.run("nodes forget worker-1").assert_success();
            worker.wipe();
            let flags = format!(
                "-o /dev/null -e trace={call} -e inject={call}:signal=KILL:when={}",
                kills + 1
            );
            if traced(&worker.host, &flags, &worker.join_with_retries()).run().code == Some(0) {
                break;
            }
            kills += 1;
            let left = worker.files();
            for (file, (mode, _)) in &left {
                assert!(*mode == 0o600 || !worker.read(file).contains("PRIVATE KEY"), "{file}");
            }
            assert!(
                !left.contains_key(Machine::KUBECONFIG) || left.len() == whole.len(),
                "{left:?}"
            );

            worker.join_with_retries().run().assert_success();
            let files: Vec<_> =
                worker.files().into_iter().map(|(file, (mode, _))| (file, mode)).collect();
            assert_eq!(files, whole, "after {call} {kills}");
        }
        assert!(kills > 0, "the agent never calls {call}");
    }
    assert!(site.records("refused").iter().all(|record| record["reason"] != "identity_conflict"));
}

#[test]
fn a_verifier_that_restarts_in_mid_join_ends_in_a_join() {
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        let (lab, aws) = (Lab::new(), FakeAws::start());
        let (mut site, host) = (Site::init(&lab.host("198.18.0.5"), ""), lab.host("198.18.0.11"));
        aws.serve_site(&mut site, "");
        let instance = aws.launch(1, FakeInstance::at(host.address));
        aws.state().stalled = true;
        let (mut verifier, node) = (site.serve(), instance.machine(&site, &host));
        let agent = node.join_with_retries().start();
        wait_until("the join is at its look-up", || aws.state().sts_calls == 1);
        verifier.signal(signal);
        verifier.wait();
        if signal == Signal::SIGTERM {
            assert_eq!(site.records("refused")[0]["step"], "look_up");
        }

        aws.state().stalled = false;
        let _verifier = site.serve();
        assert!(agent.wait().assert_success().contains("Joined"));
        site.run("audit verify").assert_success();
    }
}

#[test]
fn a_verifier_that_dies_between_the_ledger_and_the_reply_ends_in_the_same_join() {
    let (site, worker) = set_up();
    let (verifier, agent) =
        (verifier_with_fault(&site, "signal=KILL"), worker.join_with_retries().start());
    assert_eq!(verifier.wait().code, None);
    assert_eq!(site.run("nodes show worker-1 --json").json()["state"], "joined");
    assert!(!worker.path(Machine::CLIENT).exists(), "no credential before its record is synced");

    let _verifier = site.serve();
    assert!(agent.wait().assert_success().contains("lost in mid-join"));
    assert_eq!(site.records("admitted").len(), 1, "the pin has its record");
    site.run("audit verify").assert_success();
}

#[test]
fn a_record_that_cannot_be_synced_gives_no_credential() {
    let (site, worker) = set_up();
    let _verifier = verifier_with_fault(&site, "error=ENOSPC");
    worker.join().fails(3, "unavailable");
    assert!(!worker.path(Machine::CLIENT).exists() && site.records("joined").is_empty());
    worker.join_with_retries().run().assert_success();
    site.run("audit verify").assert_success();
}

#[test]
fn the_agent_starts_no_program_resolves_no_name_and_dials_only_what_it_was_given() {
    let (lab, aws) = (Lab::new(), FakeAws::start());
    let (mut site, host) =
        (Site::init(&lab.host("198.18.0.5"), "--api-name api.lab"), lab.host("198.18.0.11"));
    aws.serve_site(&mut site, "");
    let (instance, _verifier) = (aws.launch(1, FakeInstance::at(host.address)), site.serve());
    let node = instance.machine(&site, &host);
    let mut agent = traced(&host, "-e trace=execve,connect,openat", &node.join_with_retries());
    let ran = agent
        .env("HTTPS_PROXY", "http://198.18.0.99")
        .env("http_proxy", "http://198.18.0.99")
        .run();
    let trace = ran.stderr.clone();
    ran.assert_success();

    assert_eq!(trace.matches("execve(").count(), 1);
    for file in ["resolv.conf", "nsswitch", "\"/etc/hosts", "/etc/ssl"] {
        assert!(!trace.contains(file), "{file}");
    }
    let ports =
        [site.server.port(), instance.endpoint(&host).port()].map(|port| format!("htons({port})"));
    let dialled: Vec<_> = trace.lines().filter(|line| line.contains("connect(")).collect();
    assert!(!dialled.is_empty());
    assert!(dialled.iter().all(|line| ports.iter().any(|port| line.contains(port))), "{dialled:?}");
}

#[test]
fn with_a_full_disk_nothing_is_issued_and_a_machine_can_still_be_revoked() {
    let (site, worker) = set_up();
    // This thread gets its own mount namespace, so that the small disk disappears with the thread.
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
    Command::new("mount").words("--make-rprivate /").run().assert_success();
    Command::new("mount")
        .words("-m -t tmpfs -o size=4m small")
        .arg(site.path("state"))
        .run()
        .assert_success();
    site.configure("state_dir: state\n");
    site.run("ledger create").assert_success();
    let verifier = site.serve();
    worker.join().assert_success();

    let fill = |name| std::fs::write(site.path(name), vec![1; 4 << 20]).unwrap_err();
    fill("state/junk");
    worker.renew().fails(3, "unavailable");
    assert_eq!(site.readiness(), "the audit log cannot be written: its disk is full");
    site.run("check").fails(1, "its disk is full");
    // Another process takes each block as soon as it is free.
    let (mut garbage, is_done) = (
        File::options().append(true).open(site.path("state/junk")).unwrap(),
        AtomicBool::new(false),
    );
    let revoke = |n| {
        site.run(&format!("nodes revoke inventory/worker-{n}")).assert_success();
        assert_eq!(
            site.run(&format!("nodes show inventory/worker-{n} --json")).json()["state"],
            "revoked"
        );
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let start = Instant::now();
            while !is_done.load(Ordering::Relaxed) && start.elapsed().as_secs() < 60 {
                let _ = garbage.write_all(&[1; 4096]);
            }
        });
        (1..=10).for_each(revoke);
        verifier.stop().assert_success();
        (11..=20).for_each(revoke);
        is_done.store(true, Ordering::Relaxed);
    });
    assert_eq!(site.records("operator").len(), 20);
    drop(garbage);
    Command::new("umount").arg(site.path("state")).run().assert_success();
}
