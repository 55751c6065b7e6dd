//! These tests cover `init` and `check`. The CA formats that installers write are tested in the
//! lab, which has openssl.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use nodeproof_tests::{Finished, Run, Site, Subnet, binary};

fn init(dir: &Path, flags: &str) -> Finished {
    let mut command = Command::new(binary("nodeproof"));
    command.words(&format!("init --cluster c --allow-loopback {flags} --dir")).arg(dir).run()
}

fn site() -> Site {
    Site::init(&Subnet::fresh().host(1), "")
}

#[test]
fn a_new_directory_passes_check_and_its_keys_are_private() {
    let site = site();
    assert_eq!(site.run("check --json").json()["ok"], true);
    for secret in ["join-ca.key", "cluster-ca.key", "ledger.db"] {
        assert_eq!(site.path(secret).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    fs::set_permissions(site.path("join-ca.key"), fs::Permissions::from_mode(0o644)).unwrap();
    assert!(site.run("check").assert_success().contains("every user can open"));
}

#[test]
fn init_overwrites_nothing_and_leaves_nothing_when_it_stops() {
    for file in ["join-ca.key", "cluster-ca.key", "inventory.yaml", "nodeproof.yaml"] {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(file), "mine").unwrap();
        init(dir.path(), "").fails(2, &format!("{file}: this exists"));
        assert_eq!(fs::read_to_string(dir.path().join(file)).unwrap(), "mine");
        assert_eq!(dir.path().read_dir().unwrap().count(), 1);
    }
}

#[test]
fn flags_that_cannot_work_write_nothing() {
    let other = site();
    let (dir, path) = (other.path("new"), |file| other.path(file).display().to_string());
    let ca = |cert, key| format!("--cluster-ca-cert {} --cluster-ca-key {}", path(cert), path(key));
    for (flags, words) in [
        ("--callback-port 31000".into(), "nodePort range"),
        ("--advertise 0.0.0.0".into(), "nodes cannot dial"),
        ("--api-server api.example:6443".into(), "host names are not resolved"),
        (ca("cluster-ca.crt", "join-ca.key"), "no certificate in here is for the key"),
        (ca("cluster-ca.key", "cluster-ca.crt"), "expected certificates"),
        (ca("cluster-ca.crt", "missing"), "No such file"),
    ] {
        init(&dir, &flags).fails(2, words);
        assert!(!dir.exists());
    }
}

#[test]
fn a_key_in_the_certificate_s_file_stays_out_of_the_public_copy() {
    let old = site();
    old.write("both.pem", &(old.read("cluster-ca.key") + &old.read("cluster-ca.crt")));
    let both = old.path("both.pem").display().to_string();
    init(&old.path("new"), &format!("--cluster-ca-cert {both} --cluster-ca-key {both}"))
        .assert_success();
    assert_eq!(old.read("new/cluster-ca.crt"), old.read("cluster-ca.crt"));
}

#[test]
fn one_ca_for_both_jobs_is_refused() {
    let site = site();
    site.append("join-ca.crt", &site.read("cluster-ca.crt"));
    site.run("check").fails(2, "a node could pose as the verifier");
    site.command("serve").start().wait().fails(2, "a node could pose as the verifier");
}

#[test]
fn check_and_serve_name_the_line_of_a_mistake() {
    let site = site();
    site.append("inventory.yaml", "  - name: a\n    adress: 198.18.0.11\n");
    for command in ["check", "serve"] {
        site.command(command).start().wait().fails(2, "inventory.yaml:7: unknown field `adress`");
    }
    site.edit("nodeproof.yaml", "port: 3987", "port: 31000");
    site.run("check").fails(2, "nodeproof.yaml:14: callback.port 31000 is in the nodePort range");
}

#[test]
fn kubeadm_s_config_gets_the_flag_and_the_directory_once_and_loses_no_authorizer() {
    let site = Site::init(&Subnet::fresh().host(1), "");
    site.prepend("kubernetes: {webhooks: {}}");
    let dir = site.path("authorization").display().to_string();
    let edit = |config: &str| {
        site.write(
            "map.json",
            &serde_json::json!({ "data": { "ClusterConfiguration": config } }).to_string(),
        );
        site.run(&format!(
            "manifests --json --authorization-dir {dir} --kubeadm-config {}",
            site.path("map.json").display()
        ))
    };
    let with = |name: &str, value: &str| {
        format!(
            "apiVersion: kubeadm.k8s.io/v1beta4\napiServer:\n  extraArgs: [{{name: v, value: '2'}}, {{name: {name}, value: '{value}'}}]"
        )
    };
    edit(&with("authorization-mode", "Node,RBAC,Webhook"))
        .fails(2, "has its own --authorization-mode");
    edit("apiVersion: kubeadm.k8s.io/v1beta3").fails(2, "v1beta4");
    assert!(!site.path("authorization").exists());

    let text = |config: &str| {
        edit(config).json()["data"]["ClusterConfiguration"].as_str().unwrap().to_owned()
    };
    let once = text(&with("authorization-mode", "Node,RBAC"));
    assert!(
        once.contains("name: v")
            && !once.contains("authorization-mode")
            && once.matches(&dir).count() == 3,
        "{once}"
    );
    assert_eq!(text(&once), once);
}
