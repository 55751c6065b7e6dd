//! A node recovers in one step, and a copy of its credential stays denied.

use nodeproof_tests::lab::release::dist;
use nodeproof_tests::lab::{Enforced, Kubernetes, Lab};
use nodeproof_tests::{Machine, Run, Site, wait_until};
use serde_json::json;

fn with_tokens() -> Enforced {
    let mut world = Enforced::new("");
    world.issue_by("token", "lifetime: 1h");
    world.install();
    world.cluster.start_controllers("");
    world
}

#[test]
#[ignore = "long"]
fn after_a_refusal_a_reset_and_a_new_address_the_node_needs_no_login() {
    let world = with_tokens();
    let (Enforced { site, cluster, .. }, _verifier, worker) =
        (&world, world.serve(), world.worker(1));
    site.run("nodes revoke worker-1").assert_success();
    let mut booted = worker.boot_systemd("worker-1");
    booted.script(&format!(
        "dpkg -i {}/nodeproof-agent_*.deb
         printf '%s\\n' 'NODEPROOF_JOIN_FLAGS=\"--kubeadm {}\"' NODEPROOF_RETRY_REFUSALS=2s >/etc/default/nodeproof-agent
         systemctl enable kubelet
         systemctl enable --now --no-block nodeproof-join nodeproof-kubeadm nodeproof-resident",
        dist().display(),
        worker.join_flags()
    ));
    booted.wait_for("waiting for an operator");
    site.run("nodes reinstate worker-1").assert_success();
    cluster.wait_for_node("worker-1", &mut booted);
    booted.script("systemctl is-active nodeproof-resident");

    booted.script("systemctl stop nodeproof-resident; kubeadm reset --force");
    cluster.kubectl("delete node worker-1").assert_success();
    drop(booted);
    let mut booted = worker.boot_systemd("worker-1");
    cluster.wait_for_node("worker-1", &mut booted);
    assert_eq!(site.records("joined").len(), 2);

    worker.host.ip("address del 198.18.0.11/16 dev eth0");
    worker.host.ip("address add 198.18.0.31/16 dev eth0");
    booted.agent("status").run().fails(1, "no longer has 198.18.0.11");
    drop(booted);
    site.edit("inventory.yaml", "198.18.0.11\n", "198.18.0.31\n");
    let booted = worker.boot_systemd("worker-1");
    wait_until("its Node has the new address", || {
        cluster.get("node worker-1")["status"]["addresses"][0]["address"] == "198.18.0.31"
    });
    booted.agent("status").run().assert_success();
}

#[test]
fn a_thief_s_line_of_certificates_ends_at_the_machine_s_next_join() {
    let world = with_tokens();
    let (Enforced { site, cluster, .. }, verifier, worker) =
        (&world, world.serve(), world.worker(1));
    let mut booted = worker.boot();
    cluster.wait_for_node("worker-1", &mut booted);
    cluster.write("copy.pem", &booted.script(&format!("cat /{}", Machine::CLIENT)));
    let renew = |pem: &std::path::Path| {
        let next =
            cluster.outcome(&cluster.request(&Kubernetes::pem(pem), "worker-1", &[])).unwrap();
        cluster.kubectl_as(&next, "get services").assert_success();
        next
    };
    let grandchild = renew(&renew(&cluster.path("copy.pem")));
    let record = site.run("nodes show worker-1 --json").json();
    let time =
        |value: &serde_json::Value| value.as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let clients =
        record["certificates"].as_array().unwrap().iter().filter(|one| one["usage"] == "client");
    let last = clients.map(|one| time(&one["expires_at"])).max().unwrap();
    assert!(last.duration_since(time(&record["pin"]["join_by"])).as_secs() < 10, "{record:#}");

    // Kubernetes dates requests only to the second, so the renewal must happen in a later second.
    std::thread::sleep(std::time::Duration::from_secs(1));
    booted.agent("renew --force").run().assert_success();
    assert_eq!(site.records("joined")[1]["token_id"], json!(null));
    verifier.stop().assert_success();
    let verifier = world.serve();
    wait_until("the thief is out", || {
        cluster.kubectl_as(&grandchild, "get services").stderr.contains("unknown_credential")
    });
    assert!(!site.records("denied").iter().any(|record| record["gate"] == "certificate"));
    assert_eq!(site.records("issued").iter().filter(|one| one["usage"] == "client").count(), 3);
    booted.agent("status").run().assert_success();

    verifier.stop().assert_success();
    site.edit("nodeproof.yaml", "\napi:\n", "\napi:\n  endpoint: api.lab.invalid:443\n");
    site.configure_workers("cloud_provider: external");
    let _verifier = world.serve();
    let before = booted.script("cat /etc/kubernetes/kubelet.conf");
    assert!(booted.agent("renew --force").run().stderr.contains("restart the kubelet"));
    assert_eq!(
        booted.script("cat /etc/kubernetes/kubelet.conf"),
        before.replace("198.18.0.5:6443", "api.lab.invalid:443")
    );
    assert!(
        before.contains("198.18.0.5:6443")
            && booted
                .script(&format!("cat /{}", Machine::ENVIRONMENT))
                .contains("--cloud-provider=external")
    );

    // This simulates a renewal by controller-manager while no verifier ran.
    let missed = cluster.certify_node("worker-1");
    booted.script(&format!("cp {} /{}", missed.display(), Machine::CLIENT));
    booted.agent("status").run().fails(1, "Admitted   no");
    booted.agent("renew").run().assert_success();
    wait_until("it is listed", || cluster.kubectl_as(&missed, "get services").code == Some(0));
}

#[test]
fn a_copy_of_the_disk_restores_nothing_even_under_the_same_name() {
    let world = Enforced::new("");
    world.install_rbac();
    let (worker, _verifier) = (world.worker(1), world.serve());
    let firmware = |machine: &Machine, id: &str| {
        std::fs::create_dir_all(machine.path("sys/class/dmi/id")).unwrap();
        std::fs::write(machine.path("sys/class/dmi/id/product_uuid"), id).unwrap();
    };
    firmware(&worker, "a");
    worker.join().assert_success();

    let elsewhere = world.site.claimant("worker-1", &world.host(66));
    let in_its_place = world.site.claimant("worker-1", &worker.host);
    world.site.run("nodes revoke worker-1").assert_success();
    for (copy, id) in [(&elsewhere, "a"), (&in_its_place, "b")] {
        copy.clone_disk_from(&worker);
        firmware(copy, id);
        std::fs::remove_file(copy.path(Machine::CLIENT)).unwrap();
        assert!(
            copy.join().code != Some(0) && copy.agent("renew --timeout 0").run().code != Some(0)
        );
        assert!(!copy.path(Machine::CLIENT).exists());
    }
}

#[test]
fn an_address_that_is_late_at_a_boot_needs_no_verifier() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    let (worker, verifier) = (site.list("worker-1", &lab.host("198.18.0.11")), site.serve());
    worker.join().assert_success();
    verifier.stop().assert_success();
    worker.host.ip("address del 198.18.0.11/16 dev eth0");
    let mut agent = worker.join_with_retries().start();
    agent.wait_for("waiting");
    worker.host.ip("address add 198.18.0.11/16 dev eth0");
    assert!(agent.wait().assert_success().contains("nothing to do"));
}

#[test]
fn a_node_may_not_choose_its_pod_range_or_keep_its_node_and_an_unadopted_one_may_restart() {
    let mut world = Enforced::new("");
    world.install();
    let (cluster, worker, _verifier) = (&world.cluster, world.worker(1), world.serve());
    worker.join().assert_success();
    let node = |name: &str, more| {
        let mut node: serde_json::Value = more;
        (node["apiVersion"], node["kind"], node["metadata"]["name"]) =
            ("v1".into(), "Node".into(), name.into());
        node
    };
    cluster
        .create_with(
            &worker.caller(),
            &node("worker-1", json!({ "spec": { "podCIDR": "198.18.0.12/32" } })),
        )
        .fails(1, "podCIDR");
    cluster
        .create_with(
            &worker.caller(),
            &node("worker-1", json!({ "metadata": { "finalizers": ["a.b/c"] } })),
        )
        .fails(1, "finalizer");
    world.register(&worker).assert_success();
    cluster
        .kubectl(r#"patch node worker-1 -p {"metadata":{"finalizers":["a.b/c"]}}"#)
        .assert_success();
    assert!(
        world
            .site
            .run("nodes revoke worker-1 --evict")
            .assert_success()
            .contains("waits for its finalizers: a.b/c")
    );

    let admin = "--kubeconfig super-admin.conf --as me --as-group nodeproof:break-glass --as-group system:masters";
    cluster.create_with(admin, &node("old", json!({}))).assert_success();
    let old = Kubernetes::pem(&cluster.certify_node("old"));
    wait_until("it is told that its Node exists", || {
        cluster.create_with(&old, &node("old", json!({}))).stderr.contains("AlreadyExists")
    });
}
