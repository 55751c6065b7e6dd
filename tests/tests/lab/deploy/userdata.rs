//! These tests run user-data in each format, and the units that it installs, under a real systemd.

use std::path::Path;
use std::process::Command;

use axum::Router;
use nodeproof_protocol::Bytes;
use nodeproof_tests::lab::release::{artifact, dist, python, source};
use nodeproof_tests::lab::{HUB, Kubernetes, Lab, Web};
use nodeproof_tests::{Run, Site, wait_until};
use serde_json::Value;

pub fn serve_file(path: &Path) -> (Web, String) {
    let bytes = axum::body::Bytes::from(std::fs::read(path).unwrap());
    let web = Web::serve(Router::new().fallback(async move || bytes));
    let url = format!("http://{HUB}:{}/nodeproof-agent", web.port);
    (web, url)
}

#[test]
fn each_format_passes_its_own_validator_and_all_say_the_same() {
    let site = Site::init(&Lab::new().host("198.18.0.5"), "");
    let (checksum, url) = ("ab".repeat(32), "http://[fd00::1]/it's/$(agent)");
    let [shell, cloud_init, ignition] = ["shell", "cloud-init", "ignition"].map(|format| {
        let text = site
            .run(&format!("userdata --format {format} --agent-sha256 {checksum} --agent-url {url}"))
            .assert_success();
        assert!(text.len() < 16 * 1024, "EC2 takes no more");
        site.write(format, &text);
        site.path(format)
    });
    Command::new("shellcheck").words("--severity warning").arg(shell).run().assert_success();
    Command::new("ignition-validate").arg(ignition).run().assert_success();
    let validate = "
import sys, yaml
from cloudinit.config import schema
config = yaml.safe_load(open(sys.argv[1]))
schema.validate_cloudconfig_schema(config, schema.get_schema(), strict=True)
assert config['runcmd'] == [['sh', config['write_files'][0]['path']]]
print(config['write_files'][0]['content'], end='')";
    let script = site.read("shell");
    assert_eq!(python(validate).arg(cloud_init).run().assert_success(), script);

    let ignition: Value = serde_json::from_str(&site.read("ignition")).unwrap();
    let [files @ .., agent] = &ignition["storage"]["files"].as_array().unwrap()[..] else {
        panic!()
    };
    assert_eq!(agent["contents"]["verification"]["hash"], format!("sha256-{checksum}"));
    for file in files {
        let base64 = file["contents"]["source"].as_str().unwrap().replace("data:;base64,", "");
        assert!(script.contains(&String::from_utf8(Bytes::try_from(base64).unwrap().0).unwrap()));
    }
    let units = ignition["systemd"]["units"].as_array().unwrap().iter();
    assert_eq!(
        units
            .filter(|unit| unit["contents"].as_str().is_some_and(|text| script.contains(text)))
            .count(),
        2
    );
}

#[test]
fn the_verifier_s_unit_is_rated_as_hardened() {
    let rate = "security --offline=true --threshold=20";
    Command::new("systemd-analyze")
        .words(rate)
        .arg(source("deploy/systemd/nodeproof.service"))
        .run()
        .assert_success();
}

#[test]
fn a_machine_takes_only_the_pinned_agent_and_its_kubelet_waits_for_the_join() {
    let lab = Lab::new();
    let host = lab.host("198.18.0.5");
    let mut cluster = Kubernetes::start(&host, "");
    cluster.start_controllers("");
    let site = Site::init(&host, &cluster.take_over_flags());
    site.prepend("certificates: {lifetime: 1h}");
    let (worker, agent) =
        (site.list("worker-1", &lab.host("198.18.0.11")), artifact("nodeproof-agent", ""));
    let ((_web, url), mut booted) = (serve_file(&agent), worker.boot_systemd("worker-1"));
    let script = |pinned: &Path| {
        site.run(&format!("userdata --format shell --agent-url {url} --agent {}", pinned.display()))
            .assert_success()
    };

    booted.command("sh -c").arg(script(Path::new("/bin/true"))).run().fails(1, "expected checksum");
    booted.script("! test -e /opt/bin/nodeproof-agent");
    booted.command("sh -c").arg(script(&agent)).run().assert_success();
    booted.wait_for("waiting: 198.18.0.5:3988");
    assert!(booted.script("systemctl list-jobs kubelet.service").contains("waiting"));
    let verifier = site.serve();
    cluster.wait_for_node("worker-1", &mut booted);

    // The package's timer replaces the resident agent.
    booted.script(&format!(
        "systemctl disable --now nodeproof-resident; dpkg -i {}/nodeproof-agent_*.deb
         sed -i 's/\"renew_at\": \"2[0-9]*/\"renew_at\": \"2001/' /var/lib/nodeproof/state.json
         systemctl enable --now nodeproof-renew.timer",
        dist().display()
    ));
    wait_until("it has renewed", || site.records("joined").len() == 2);

    // A reboot needs no verifier.
    drop((booted, verifier));
    cluster.kubectl("delete node worker-1").assert_success();
    cluster.wait_for_node("worker-1", &mut worker.boot_systemd("worker-1"));
}
