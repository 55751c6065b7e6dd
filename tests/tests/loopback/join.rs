use std::fs;

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::Fingerprint;
use nodeproof_tests::{Machine, Run, Site, Subnet, binary, wait_until};
use x509_parser::pem::{Pem, parse_x509_pem};

use crate::World;

fn first_pem(text: &str) -> Pem {
    parse_x509_pem(text.as_bytes()).unwrap().1
}

#[test]
fn the_command_that_init_prints_joins_as_it_stands() {
    let World { site, worker, .. } = &World::start();
    let line = format!(
        "{} --node-name worker-1 --address {} --root {}",
        site.join_command,
        worker.host.address,
        worker.path("").display()
    );
    let path = binary("nodeproof-agent").parent().unwrap().to_owned();
    let printed =
        worker.host.command("/bin/sh").env("PATH", path).arg("-c").arg(line).run().assert_success();
    assert!(printed.contains("Joined lab.k8s.local as worker-1"), "{printed}");
}

#[test]
fn a_join_gets_two_certificates_that_the_audit_log_knows() {
    let World { site, worker, .. } = &World::start();
    worker.join().assert_success();
    let [record] = &site.records("joined")[..] else { panic!("not one record") };
    assert_eq!(record["id"], worker.status()["audit_id"]);
    assert_eq!(record["agent_version"], env!("CARGO_PKG_VERSION"));
    assert_eq!((&record["proven"], &record["first_join"]), (&true.into(), &true.into()));

    let ca = first_pem(&site.read("cluster-ca.crt"));
    for (index, file) in [Machine::CLIENT, Machine::SERVING].into_iter().enumerate() {
        let pem = first_pem(&worker.read(file));
        let (certificate, logged) = (pem.parse_x509().unwrap(), &record["certificates"][index]);
        certificate.verify_signature(Some(ca.parse_x509().unwrap().public_key())).unwrap();
        assert_eq!(certificate.subject.to_string(), "O=system:nodes, CN=system:node:worker-1");
        assert!(!certificate.is_ca());
        let usage = certificate.extended_key_usage().unwrap().unwrap().value;
        assert_eq!((usage.client_auth, usage.server_auth), (index == 0, index == 1));
        let life = certificate.validity.not_after - certificate.validity.not_before;
        assert_eq!(
            life.unwrap().whole_hours(),
            [7, 365][index] * 24 + 1,
            "a kubelet never reloads the second"
        );
        assert_eq!(logged["serial"], hex::encode(certificate.raw_serial()));
        assert_eq!(logged["fingerprint"], Fingerprint::of(&pem.contents).to_string());
    }
    assert_eq!(worker.certified_names(), ["worker-1".into(), worker.host.address.to_string()]);
    assert_eq!(worker.read("etc/kubernetes/pki/ca.crt"), site.read("cluster-ca.crt"));
}

#[test]
fn every_file_with_a_key_is_for_its_owner_alone() {
    let World { worker, .. } = &World::start();
    worker.join().assert_success();
    let files = worker.files().into_iter();
    let secret = files.filter(|(file, _)| worker.read(file).contains("PRIVATE KEY"));
    assert_eq!(secret.map(|(_, (mode, _))| mode).collect::<Vec<_>>(), [0o600; 4]);
}

#[test]
fn the_kubelet_is_told_its_name_address_and_provider_id() {
    let World { worker, .. } =
        &World::with(|site| site.append("inventory.yaml", "    provider_id: metal://rack-2/7\n"));
    worker.join().assert_success();
    let address = worker.host.address;
    let flags =
        format!("--hostname-override=worker-1 --node-ip={address} --provider-id=metal://rack-2/7");
    assert!(worker.read(Machine::ENVIRONMENT).contains(&flags));
}

#[test]
fn a_reboot_asks_nothing_and_changes_nothing() {
    let World { verifier, site, worker, .. } = World::start();
    worker.join().assert_success();
    let before = worker.files();
    assert!(worker.join().assert_success().contains("nothing to do"));
    verifier.stop().assert_success();
    assert!(worker.join().assert_success().contains("nothing to do"));
    assert_eq!(worker.files(), before);
    assert_eq!((site.records("joined").len(), site.records("refused").len()), (1, 0));
}

#[test]
fn the_same_key_is_the_same_join_after_a_lost_reply() {
    let World { site, worker, .. } = &World::start();
    worker.join().assert_success();
    fs::remove_file(worker.path("var/lib/nodeproof/state.json")).unwrap();
    assert!(worker.join().assert_success().contains("Joined"));
    assert_eq!(site.records("joined")[1]["first_join"], false);
}

#[test]
fn renew_waits_for_half_life_and_then_runs_every_check_again() {
    let World { site, worker, net, .. } = &World::start();
    worker.join().assert_success();
    let first = worker.read(Machine::CLIENT);
    assert!(worker.agent("renew").run().assert_success().contains("nothing to do"));
    worker.renew().assert_success();
    assert_ne!(worker.read(Machine::CLIENT), first);

    let renewed = worker.files();
    site.edit(
        "inventory.yaml",
        &worker.host.address.to_string(),
        &net.host(12).address.to_string(),
    );
    worker.renew().fails(3, "callback_unreachable");
    assert_eq!(worker.files(), renewed);
}

#[test]
fn a_node_comes_back_after_its_certificate_and_the_verifier_s_have_expired() {
    let World { worker, .. } =
        &World::with(|site| site.configure("certificates: {lifetime: 4s, backdate: 0s}\n"));
    let expiry = || {
        let shown = worker.agent("status --json").run().stdout;
        let status: serde_json::Value = serde_json::from_str(&shown).unwrap();
        status["status"]["expires_at"].as_str().unwrap().parse::<Timestamp>().unwrap()
    };
    worker.join_with_retries().run().assert_success();
    let first = expiry();
    wait_until("both have expired", || Timestamp::now() > first + SignedDuration::from_secs(2));
    worker.agent("status").run().fails(1, "expired");
    assert!(worker.agent("renew --timeout 60s").run().assert_success().contains("Renewed"));
    assert!(expiry() > first);
}

#[test]
fn dead_and_foreign_servers_are_passed_over() {
    let World { site, worker, net, .. } = &mut World::start();
    let foreign = Site::init(&net.host(3), "");
    let _foreign = foreign.serve();
    worker.servers = format!("{},{},{}", net.host(2).address, foreign.server, site.server);
    worker.join().assert_success();
    assert_eq!(site.records("joined").len(), 1);
    assert_eq!(foreign.records("refused").len(), 0);
}

#[test]
fn an_agent_that_boots_first_says_why_it_waits_and_then_joins() {
    let net = Subnet::fresh();
    let site = Site::init(&net.host(1), "");
    let worker = site.claimant("worker-1", &net.host(11));
    let mut agent = worker.join_with_retries().start();
    agent.wait_for("Connection refused");
    let _verifier = site.serve();
    agent.wait_for("instance_not_found");
    site.list("worker-1", &worker.host);
    assert!(agent.wait().assert_success().contains("Joined"));
}

#[test]
fn the_timeout_ends_a_join_that_keeps_failing_with_the_latest_reason() {
    let World { site, net, .. } = &World::start();
    let unlisted = site.claimant("worker-2", &net.host(12));
    let join = format!("join {} --timeout 3s", unlisted.join_flags());
    assert!(unlisted.agent(&join).run().fails(3, "instance_not_found").contains("gave up"));
}

#[test]
fn the_wrong_cluster_or_the_wrong_ca_ends_at_once() {
    let World { site, worker, .. } = &mut World::start();
    let by_file = |ca| format!("--cluster lab.k8s.local --ca-cert {}", site.path(ca).display());
    worker.trust = format!("--cluster other --ca-hash {}", site.pin);
    worker.join_with_retries().run().fails(1, "wrong_cluster");
    worker.trust = by_file("cluster-ca.crt");
    worker.join_with_retries().run().fails(1, "not the cluster's CA");
    site.assert_nobody_joined();
    worker.trust = by_file("join-ca.crt");
    worker.join().assert_success();
}

#[test]
fn old_user_data_works_until_the_old_join_ca_is_retired() {
    let World { verifier, site, worker: old_data, net } = World::start();
    let next = Site::init(&net.host(2), "");
    let mut both_pins = site.list("worker-2", &net.host(12));
    both_pins.trust += &format!(" --ca-hash {}", next.pin);

    verifier.stop().assert_success();
    site.append("join-ca.crt", &next.read("join-ca.crt"));
    let pins = &site.run("check --json").json()["ca_hashes"];
    assert_eq!(*pins, serde_json::json!([site.pin, next.pin]));
    assert!(site.run("check").assert_success().contains(&format!("{} (announced", next.pin)));
    let verifier = site.serve();
    old_data.join().assert_success();
    both_pins.join().assert_success();

    verifier.stop().assert_success();
    site.write("join-ca.key", &next.read("join-ca.key"));
    let _verifier = site.serve();
    both_pins.renew().assert_success();
    old_data.renew().assert_success();
    let mut late = site.list("worker-3", &net.host(13));
    late.join().fails(1, "pinned join CA");

    // A CA pin that the command no longer gives is dropped, even though a join had announced it.
    late.trust = both_pins.trust.clone();
    late.join().assert_success();
    late.trust = old_data.trust.clone();
    late.join().assert_success();
    late.renew().fails(1, "pinned join CA");
    both_pins.trust = format!("--cluster lab.k8s.local --ca-hash {}", next.pin);
    assert!(both_pins.join().stderr.contains(&format!("lacks the pin {}", site.pin)));
}

#[tokio::test]
async fn a_clock_that_is_behind_still_trusts_both_new_cas_and_the_verifier() {
    let World { site, .. } = &World::start();
    let tls = site.connect(site.tls()).await;
    let own = tls.get_ref().1.peer_certificates().unwrap()[0].to_vec();
    let cas = ["join-ca.crt", "cluster-ca.crt"].map(|file| first_pem(&site.read(file)).contents);
    for der in cas.iter().chain([&own]) {
        let start = x509_parser::parse_x509_certificate(der).unwrap().1.validity.not_before;
        assert!(start.timestamp() <= Timestamp::now().as_second() - 3600);
    }
}

#[test]
fn a_lost_identity_key_shows_at_once_and_forget_then_registers_a_new_one() {
    let World { site, worker, .. } = &World::start();
    worker.join().assert_success();
    let key = worker.files().into_keys().find(|file| file.contains("identity-")).unwrap();
    fs::remove_file(worker.path(&key)).unwrap();
    worker.agent("renew").run().fails(1, "identity_conflict");
    worker.join().fails(1, "identity_conflict");
    site.run("nodes forget worker-1").assert_success();
    assert!(worker.join().assert_success().contains("Joined"));
}

#[test]
fn a_flag_that_would_break_renewal_is_tried_before_it_is_saved() {
    let World { worker, net, .. } = &mut World::start();
    worker.join().assert_success();
    worker.host = net.host(12);
    worker.join().fails(3, "callback_unreachable");
    worker.renew().assert_success();
}

#[test]
fn status_fails_until_a_missing_file_is_restored() {
    let World { worker, .. } = &World::start();
    worker.join().assert_success();
    for restore in [worker.agent("renew"), worker.join_with_retries()].iter_mut() {
        fs::remove_file(worker.path(Machine::KUBECONFIG)).unwrap();
        worker.agent("status").run().fails(1, "kubelet.conf (run");
        assert!(restore.run().assert_success().contains("brought its files up to date"));
        worker.agent("status").run().assert_success();
    }
}

#[test]
fn status_fails_until_a_lost_identity_key_is_replaced() {
    let World { site, worker, .. } = &World::start();
    worker.join().assert_success();
    let key = worker.files().into_keys().find(|file| file.contains("identity-")).unwrap();
    fs::remove_file(worker.path(&key)).unwrap();
    let status = || worker.agent("status").run();
    status().fails(1, "nodes forget inventory/worker-1");
    worker.agent("renew").run().fails(1, "identity_conflict");
    status().fails(1, "the key that it joined with is gone");
    site.run("nodes forget worker-1").assert_success();
    worker.agent("renew").run().assert_success();
    status().assert_success();
}

#[test]
fn a_script_gets_the_refusal_as_json() {
    let World { site, net, .. } = &World::start();
    let unlisted = site.claimant("worker-2", &net.host(12));
    let ran = unlisted.agent(&format!("join --json --timeout 0 {}", unlisted.join_flags())).run();
    let printed: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!(printed["refusal"]["audit_id"], site.refusal("instance_not_found", "")["id"]);
    assert!(site.run("nodes show worker-2 --json").stdout.contains("\"error\": \"no machine"));
}
