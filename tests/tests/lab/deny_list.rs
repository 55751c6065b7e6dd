//! These tests cover revocation that works without a verifier.

use std::io::Write;
use std::net::TcpStream;

use nix::sys::signal::Signal;
use nodeproof_tests::lab::{Enforced, Kubernetes};
use nodeproof_tests::{Machine, Run, wait_until};
use serde_json::json;

fn reads(world: &Enforced, machine: &Machine) -> bool {
    world.kubectl_as(machine, "get services").code == Some(0)
}

fn joined<const N: usize>(world: &Enforced) -> [Machine; N] {
    std::array::from_fn(|n| {
        let worker = world.worker(n as u8 + 1);
        worker.join().assert_success();
        world.register(&worker).assert_success();
        worker
    })
}

#[test]
fn in_audit_mode_too_and_with_a_stalled_verifier_revocations_hold_and_can_be_lifted() {
    let mut world = Enforced::new("mode: audit,");
    world.install();
    world.cluster.start_controllers("");
    let (Enforced { site, cluster, .. }, mut verifier, _followers) =
        (&world, world.serve(), world.follow());
    let [revoked, forgotten, removed, honest] = joined(&world);
    cluster.apply(&Kubernetes::pod("pod", "worker-1")).assert_success();
    let uid = cluster.get("pod pod")["metadata"]["uid"].take();
    let create = format!(
        "create token default --bound-object-kind Pod --bound-object-name pod --bound-object-uid {}",
        uid.as_str().unwrap()
    );
    wait_until("the node gets its pod's token", || {
        world.kubectl_as(&revoked, &create).code == Some(0)
    });
    let token = format!("--token {}", world.kubectl_as(&revoked, &create).assert_success());
    let mut watch = cluster
        .kubectl_with(&revoked.caller(), "get --raw /api/v1/services?watch=1&resourceVersion=0")
        .start();
    watch.wait_for("ADDED");

    let spec = json!({ "externalIPs": ["198.18.0.11"], "ports": [{ "port": 3987 }] });
    cluster.apply(&json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": "trap" }, "spec": spec })).fails(1, "nodeproof-services");

    verifier.signal(Signal::SIGSTOP);
    site.run("nodes revoke worker-1 wroker-4").fails(1, "no machine is called wroker-4");
    assert!(reads(&world, &revoked));
    for order in ["revoke worker-1", "forget worker-2", "remove worker-3"] {
        let done = site.run(&format!("nodes {order} --json")).json();
        assert_eq!(done["effect"]["in_effect"], true, "{done:#}");
    }
    watch.wait();
    assert_eq!(
        [&revoked, &forgotten, &removed, &honest].map(|one| reads(&world, one)),
        [false, false, false, true]
    );
    cluster.kubectl_with(&token, "get --raw /api").run().fails(1, "nodeproof-revoked");
    assert_eq!(cluster.get("node worker-1")["spec"]["unschedulable"], true);
    cluster.kubectl("get node worker-3").fails(1, "not found");

    verifier.signal(Signal::SIGCONT);
    revoked.agent("status").run().fails(1, "was revoked");
    removed.renew().fails(3, "removed");
    site.run("nodes reinstate worker-1").assert_success();
    assert_eq!(cluster.get("node worker-1")["spec"]["unschedulable"], json!(null));
    site.run("nodes enroll worker-3").assert_success();
    let old = forgotten.read(Machine::CLIENT);
    for machine in [&forgotten, &removed] {
        machine.renew().assert_success();
    }
    wait_until("all are back", || {
        [&revoked, &forgotten, &removed].iter().all(|one| reads(&world, one))
    });
    cluster.write("old.pem", &old);
    cluster.kubectl_as(&cluster.path("old.pem"), "get services").fails(1, "nodeproof-revoked");

    let all = site.run("nodes revoke --group workers --json").json();
    assert_eq!(all["results"].as_array().unwrap().len(), 4);
    assert!(!reads(&world, &honest));
}

#[test]
fn a_restore_of_etcd_lifts_nothing() {
    let mut world = Enforced::new("ledger: cluster,");
    world.install();
    let (verifier, _followers) = (world.serve(), world.follow());
    let [revoked, removed, honest] = joined(&world);
    world.cluster.while_stopped("cp -r etcd backup");
    world.site.run("nodes revoke worker-1").assert_success();
    world.site.run("nodes remove worker-2").assert_success();
    verifier.stop().assert_success();

    world.cluster.while_stopped("rm -r etcd; mv backup etcd");
    assert_eq!(world.cluster.get("nodeidentity worker-1.inventory")["spec"]["state"], "joined");
    assert_eq!([&revoked, &removed, &honest].map(|one| reads(&world, one)), [false, false, true]);
    wait_until("the cluster has the list again", || {
        world.cluster.get("-n kube-system configmap nodeproof-deny-list")["data"]["denied"]
            == " worker-1 worker-2 "
    });
    let _verifier = world.serve();
    revoked.renew().fails(1, "revoked");
    removed.renew().fails(3, "removed");
    wait_until("it is cordoned again", || {
        world.cluster.get("node worker-1")["spec"]["unschedulable"] == true
    });
}

#[test]
fn check_and_the_metric_fail_for_each_protection_that_is_off() {
    let mut world = Enforced::new("");
    world.install();
    let (site, verifier) = (&world.site, world.serve());
    let wait_for_metric = |protection: &str, value: u8| {
        let line = format!("nodeproof_protection_ok{{protection=\"{protection}\"}} {value}");
        wait_until(&line, || {
            site.host
                .command("curl")
                .words("-sk https://127.0.0.1:3988/metrics")
                .run()
                .stdout
                .contains(&line)
        });
    };
    site.run("check").fails(1, "start nodeproof-follow and nodeproof-revoker");
    wait_for_metric("reads", 0);
    let [follower, revoker] = world.follow();
    site.run("check").assert_success();
    wait_for_metric("reads", 1);

    drop(revoker);
    let mut on_another_port = site.host.command(nodeproof_tests::binary("nodeproof-revoker"));
    on_another_port
        .words("--port 443 --list")
        .arg(site.path("revoked"))
        .arg("--authorization-dir")
        .arg(world.cluster.path(""));
    let _revoker = on_another_port.start();
    site.run("check").fails(1, "leaves revoked nodes' watches open");

    follower.stop().assert_success();
    site.run("check").fails(1, "lets revoked nodes read");
    let _follower = site.command("follow").start();
    site.edit("nodeproof.yaml", "control-*]", "control-*, other]");
    site.run("check").fails(1, "stale authorization config");
    verifier.stop().assert_success();
    site.run("check").fails(1, "asks no verifier");
}

#[test]
fn a_local_process_cannot_fill_the_webhook_port() {
    let mut world = Enforced::new("");
    world.install();
    // With this file limit, the verifier's connection limit is 100.
    let mut serve = world.site.host.command("prlimit");
    serve.arg("--nofile=264").arg(nodeproof_tests::binary("nodeproof")).words("serve --config");
    let mut verifier = serve.arg(world.site.path("nodeproof.yaml")).start();
    verifier.wait_for("listening");
    world.worker(1).join_with_retries().run().assert_success();
    let _visit = world.site.host.visit();
    let stall = |_| {
        let mut tcp = TcpStream::connect("127.0.0.1:3990").unwrap();
        let _ = tcp.write_all(&[22]);
        tcp
    };
    let _held = Vec::from_iter((0..400).map(stall));
    world
        .cluster
        .kubectl_as(&world.cluster.certify_node("worker-1"), "get services")
        .fails(1, "unknown_credential");
}

#[test]
fn the_verifier_s_credential_makes_only_its_own_tokens_and_outlives_its_certificate() {
    let mut world = Enforced::new("");
    world.issue_by("token", "");
    world.install();
    let (Enforced { site, cluster, .. }, verifier) = (&world, world.serve());
    let own = "--kubeconfig verifier.conf";
    let secret = |name: &str, kind: &str, data| {
        let metadata = json!({ "name": name, "namespace": "kube-system", "annotations": { "kubernetes.io/service-account.name": "default" } });
        json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": kind, "stringData": data })
    };
    let in_kubeadm_group =
        json!({ "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token" });
    let theirs =
        secret("bootstrap-token-abcdef", "bootstrap.kubernetes.io/token", in_kubeadm_group);
    for object in [&theirs, &secret("admin", "kubernetes.io/service-account-token", json!({}))] {
        cluster.create_with(own, object).fails(1, "only bootstrap tokens of its own");
    }
    cluster.apply(&theirs).assert_success();
    cluster
        .kubectl_with(own, "-n kube-system delete secret bootstrap-token-abcdef")
        .run()
        .fails(1, "only bootstrap tokens of its own");

    wait_until("it has a token", || !site.read("verifier.token").is_empty());
    verifier.stop().assert_success();
    let expired = "-f -2d openssl req -x509 -newkey rsa:2048 -nodes -keyout old.key -out old.crt -days 1 \
                   -subj /O=nodeproof:verifiers/CN=nodeproof -CA ca.crt -CAkey ca.key";
    cluster.command("faketime", expired).run().assert_success();
    let replace = "config set-credentials nodeproof --embed-certs --client-certificate old.crt --client-key old.key";
    cluster.command("kubectl", &format!("{own} {replace}")).run().assert_success();
    cluster.kubectl_with(own, "get nodes").run().fails(1, "logged in");
    let _verifier = world.serve();
    world.worker(1).join().assert_success();
    assert!(
        site.run("check")
            .stdout
            .contains("the verifier is system:serviceaccount:kube-system:nodeproof")
    );
}
