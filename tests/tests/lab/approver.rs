//! These tests request certificates directly from Kubernetes, on a cluster with kubeadm's bindings.

use nodeproof_tests::lab::{Enforced, Kubernetes};
use nodeproof_tests::wait_until;
use serde_json::{Value, json};

#[test]
fn a_node_gets_only_its_own_name_and_verified_addresses_for_no_longer_than_a_join_gives() {
    let mut world = Enforced::new("");
    world.install();
    world.cluster.start_controllers("");
    let Enforced { site, cluster, .. } = &world;
    let worker = world.worker(1);
    site.append("inventory.yaml", "    extra_addresses: [198.18.9.9]\n");
    let (other, verifier) = (world.worker(2), world.serve());
    worker.join().assert_success();
    other.join().assert_success();
    world.register(&worker).assert_success();
    let ask =
        |node, names: &[&str]| cluster.outcome(&cluster.request(&worker.caller(), node, names));

    let elsewhere =
        cluster.request_from(&worker.caller(), "worker-1", &[], "example.com/other", "client auth");
    ask("worker-1", &["198.18.9.9"]).unwrap();
    ask("worker-1", &["worker-1", "198.18.0.11", "198.18.9.9"]).unwrap();
    let denial = ask("worker-1", &["198.18.0.11", "198.18.0.200"]).unwrap_err();
    assert!(denial.contains("198.18.0.200") && denial.contains("extra_addresses"), "{denial}");
    let by_admin = cluster.request("--kubeconfig super-admin.conf", "worker-2", &[]);
    assert!(cluster.outcome(&by_admin).unwrap_err().contains("wrong_requester"));
    world.wait_for_event("worker-1", "198.18.0.200");
    site.wait_for_record(
        "denied",
        json!({ "gate": "certificate", "reason": "unverified_address", "enforced": true }),
    );

    assert!(ask("worker-1", &[]).unwrap_err().contains("join_required"), "its agent renews it");
    let issued = site.wait_for_record("issued", json!({ "usage": "serving" }));
    let expires: jiff::Timestamp =
        issued["certificate"]["expires_at"].as_str().unwrap().parse().unwrap();
    assert!((718..=720).contains(&expires.duration_since(jiff::Timestamp::now()).as_hours()));
    assert_eq!(cluster.get(&elsewhere.name)["status"], json!({}), "another signer's is left alone");

    // Both requests are made while the verifier is down. The first gets no lifetime limit, and the
    // second is from a node that is revoked before the verifier returns.
    verifier.stop().assert_success();
    let (unlimited, of_revoked) = (
        cluster.request(&worker.caller(), "worker-1", &["worker-1"]),
        cluster.request(&other.caller(), "worker-2", &[]),
    );
    site.run("nodes revoke worker-2").assert_success();
    let _verifier = world.serve();
    assert!(cluster.outcome(&unlimited).unwrap_err().contains("lifetime_too_long"));
    assert!(cluster.outcome(&of_revoked).unwrap_err().contains("revoked"));
}

#[test]
fn kubeadm_s_open_doors_are_reported_and_then_give_nothing() {
    let mut world = Enforced::new("unadopted_nodes: deny,");
    world.cluster.start_controllers("");
    world.install_rbac();
    let admin =
        format!("check --admin-kubeconfig {}", world.cluster.path("super-admin.conf").display());
    let token = world.kubeadm_token("");
    let callers =
        [format!("--token {token}"), Kubernetes::pem(&world.cluster.certify_node("worker-1"))];

    // Both callers get a one-year certificate that nodeproof never saw.
    for caller in &callers {
        world.cluster.outcome(&world.cluster.request(caller, "worker-1", &[])).unwrap();
    }
    let report = world
        .site
        .run(&admin)
        .fails(1, "default-node-token gets any node's certificate (nodeclient)");
    assert!(
        report.contains("(selfnodeclient)") && report.contains(&format!("{} is live", &token[..6])),
        "{report}"
    );
    assert!(!report.contains(&token[7..]));

    world.cluster.kubectl("delete csr --all").assert_success();
    world.install();
    // `kubeadm upgrade` recreates the bindings like this, whatever was done to them.
    world
        .cluster
        .kubectl("delete clusterrolebinding kubeadm:node-autoapprove-bootstrap")
        .assert_success();
    world.cluster.kubeadm("init phase bootstrap-token --config kubeadm.yaml").assert_success();
    assert!(world.site.run(&admin).stdout.contains("the policy nodeproof-approvals closes 2"));

    // No verifier denies the requests first, so controller-manager tries to approve them, and the
    // policy stops it.
    let requests = callers.each_ref().map(|caller| world.cluster.request(caller, "worker-1", &[]));
    let refused = || {
        world.cluster.kubectl("get --raw /metrics").stdout.lines().any(|line| {
            line.starts_with("apiserver_validating_admission_policy_check_total")
                && line.contains("nodeproof-approvals")
                && line.contains("deny")
        })
    };
    wait_until("the policy has refused an approval", refused);
    world
        .cluster
        .kubectl(&format!("certificate approve {}", requests[0].name))
        .fails(1, "nodeproof:break-glass");
    let _verifier = world.serve();
    for (request, reason) in requests.iter().zip(["unknown_token", "not_admitted"]) {
        assert!(world.cluster.outcome(request).unwrap_err().contains(reason));
    }
    assert_eq!(world.site.records("approved"), [] as [Value; 0]);
}

#[test]
fn what_a_trusted_controller_manager_adds_is_certified_but_never_an_api_server_s_address() {
    let mut world = Enforced::new("trusted_users: [cloud-controller],");
    world.install();
    world.cluster.start_controllers("");
    let (cluster, worker, _verifier) = (&world.cluster, world.worker(1), world.serve());
    worker.join().assert_success();
    world.register(&worker).assert_success();
    let addresses = ["198.18.7.7", "198.18.0.5"]
        .map(|address| json!({ "type": "ExternalIP", "address": address }));
    let patch = json!({ "status": { "addresses": addresses } });
    cluster.kubectl(&format!("--as cloud-controller --as-group system:masters patch node worker-1 --subresource status --type merge -p {patch}")).assert_success();
    let ask = |name| cluster.outcome(&cluster.request(&worker.caller(), "worker-1", &[name]));
    ask("198.18.7.7").unwrap();
    assert!(ask("198.18.0.5").unwrap_err().contains("unverified_address"));

    let of_an_operator =
        cluster.request("--kubeconfig super-admin.conf", "tenant", &["tenant.example"]);
    cluster.kubectl(&format!("certificate approve {}", of_an_operator.name)).assert_success();
    cluster.outcome(&of_an_operator).unwrap();
}
