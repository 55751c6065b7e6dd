//! These tests run both builds of the agent on a host that has no TSS libraries.

use std::path::Path;
use std::process::Command;

use nodeproof_tests::lab::{Lab, Swtpm};
use nodeproof_tests::{Finished, Machine, Run, Site, binary};

/// Sets up a root directory whose only library is the C library.
fn bare_host(root: &Path) {
    let linked = Command::new("ldd").arg(binary("nodeproof-agent")).run().assert_success();
    let is_libc = |word: &&str| {
        word.starts_with('/')
            && ["/libc.so", "/libm.so", "/ld-"].iter().any(|name| word.contains(name))
    };
    Command::new("cp")
        .words("--parents -L")
        .args(linked.split_whitespace().filter(is_libc))
        .arg(root)
        .run()
        .assert_success();
    std::fs::create_dir(root.join("proc")).unwrap();
}

/// The loader reads /proc to find out where `$ORIGIN` is.
fn join_in(machine: &Machine, agent: &str, flags: &str) -> Finished {
    let root = machine.path("").display().to_string();
    let words = format!(
        "--mount-proc={root}proc --pid --fork chroot {root} {agent} join {} --timeout 0 {flags}",
        machine.join_flags()
    );
    machine.host.command("unshare").words(&words).run()
}

#[test]
fn the_tpm_build_s_tarball_attests_and_the_default_build_names_it() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    site.configure_workers("tpm: optional");
    site.configure_workers("endorsement: {trust: [first_use]}");
    let (worker, _verifier) = (site.list("worker-1", &lab.host("198.18.0.11")), site.serve());
    let tpm = Swtpm::new(&worker.host, 2321, Swtpm::BLANK);
    bare_host(&worker.path(""));

    let default = std::env::var("NODEPROOF_DEFAULT_AGENT").expect("run the lab with tests/run");
    std::fs::copy(default, worker.path("default")).unwrap();
    join_in(&worker, "/default", "--tpm").fails(2, "nodeproof-agent-tpm");
    join_in(&worker, "/default", "").assert_success();

    let pack = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/tpm-agent");
    Command::new(pack)
        .arg(binary("nodeproof-agent"))
        .arg(site.path("agent.tar.gz"))
        .arg("swtpm")
        .run()
        .assert_success();
    Command::new("tar")
        .arg("-C")
        .arg(worker.path(""))
        .arg("-xf")
        .arg(site.path("agent.tar.gz"))
        .run()
        .assert_success();
    assert!(worker.path("nodeproof-agent-tpm/lib/libtss2-tcti-device.so.0").exists());
    join_in(
        &worker,
        "/nodeproof-agent-tpm/bin/nodeproof-agent-tpm",
        &format!("--tpm {}", tpm.device()),
    )
    .assert_success();
    assert_eq!(site.records("joined")[1]["tpm"]["trust"], "first_use");
}
