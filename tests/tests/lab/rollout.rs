//! These tests add nodeproof to a live cluster, and remove it again.

use nodeproof_tests::lab::{Enforced, Kubernetes};
use nodeproof_tests::{Run, wait_until};
use serde_json::{Value, json};

/// This command comes from `docs/kubernetes.md`.
const BREAK_GLASS: &str = "delete validatingadmissionpolicybinding/nodeproof-approvals \
                           validatingwebhookconfiguration/nodeproof mutatingwebhookconfiguration/nodeproof";

fn states(world: &Enforced) -> Vec<String> {
    let table = world.site.run("nodes list").assert_success();
    table
        .lines()
        .skip(1)
        .map(|row| row.split_whitespace().take(2).collect::<Vec<_>>().join(" "))
        .collect()
}

#[test]
#[ignore = "long"]
fn a_live_cluster_is_audited_then_adopted_and_then_closed() {
    let mut world = Enforced::new("mode: audit, ledger: cluster,");
    world.install();
    world.cluster.start_controllers("");
    let (old, new, verifier) = (world.worker(1), world.worker(2), world.serve());
    assert!(world.site.run("check").stdout.contains("only revoked and removed nodes are denied"));

    // Joining with a bootstrap token still works, and is recorded in the audit log.
    let mut booted = world.boot_the_old_way(&old, "worker-1", &world.kubeadm_token(""));
    world.cluster.wait_for_node("worker-1", &mut booted);
    for (gate, reason) in [("certificate", "unknown_token"), ("node", "not_admitted")] {
        world.site.wait_for_record(
            "denied",
            json!({ "gate": gate, "reason": reason, "node": "worker-1", "enforced": false }),
        );
    }
    world
        .cluster
        .apply(&json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "control" } }))
        .assert_success();
    assert_eq!(states(&world), ["control control_plane", "worker-1 unadopted", "worker-2 listed"]);

    // Joins are checked as usual. Certificates that controller-manager approves without a join are
    // not added to the allow list.
    world.site.claimant("worker-2", &world.host(66)).join().fails(3, "callback_unreachable");
    new.join().assert_success();
    let renewed =
        world.cluster.outcome(&world.cluster.request(&new.caller(), "worker-2", &[])).unwrap();
    world.site.wait_for_record("denied", json!({ "node": "worker-2", "reason": "join_required" }));
    let left_alone = world.cluster.request(&new.caller(), "worker-2", &["198.18.0.200"]);
    world
        .site
        .wait_for_record("denied", json!({ "reason": "unverified_address", "enforced": false }));
    assert_eq!(world.cluster.get(&left_alone.name)["status"], json!({}));
    let unlisted = world.cluster.certify_node("worker-2");
    world.cluster.kubectl_as(&unlisted, "get services").assert_success();
    world.site.wait_for_record(
        "denied",
        json!({ "gate": "request", "reason": "unknown_credential", "enforced": false }),
    );

    // Another process on the node cannot become the node, even with another node's key.
    let mut pod = world.site.claimant("worker-1", &old.host);
    pod.join().fails(3, "adoption_required");
    pod.claim += &format!(" --kubelet-cert {}", unlisted.display());
    pod.join().fails(3, "not that Node's");
    let adopted = booted.agent(&format!("join {}", old.join_flags())).run();
    assert!(adopted.stderr.contains("adopted the running kubelet"), "{adopted:?}");
    assert!(
        world.site.wait_for_record("admitted", json!({ "node": "worker-1" }))["adopts"]["serial"]
            .is_string()
    );
    assert_eq!(states(&world), ["worker-1 joined", "worker-2 joined", "control control_plane"]);

    verifier.stop().assert_success();
    world.site.edit("nodeproof.yaml", "mode: audit,", "unadopted_nodes: deny,");
    world.install();
    let _verifier = world.serve();
    assert!(world.site.run("check").stdout.contains("all are covered"));
    world.cluster.kubectl_as(&renewed, "get services").fails(1, "unknown_credential");
    world.cluster.kubectl_as(&unlisted, "get services").fails(1, "unknown_credential");
    world
        .cluster
        .kubectl_as(&world.cluster.certify_node("worker-9"), "get services")
        .fails(1, "not_admitted");

    // The adopted kubelet keeps using its old certificate, and uses the new one after a restart.
    let heartbeat =
        || world.cluster.get("lease -n kube-node-lease worker-1")["spec"]["renewTime"].take();
    for restarts in [false, true] {
        if restarts {
            booted.restart_kubelet();
        }
        let before = heartbeat();
        wait_until("a heartbeat", || heartbeat() != before);
    }
    let of_it = |record: &Value| record["node"] == "worker-1" && record["enforced"] == true;
    assert!(!world.site.records("denied").iter().any(of_it));
}

#[test]
fn a_control_plane_node_joins_with_a_token_of_its_own_kind() {
    let mut world = Enforced::new("unadopted_nodes: deny,");
    world.install();
    world.cluster.start_controllers("");
    let (host, _verifier) = (world.host(6), world.serve());
    let listed = world.site.list("control-2", &host);
    listed.join().fails(3, "instance_incomplete");
    world.site.refusal("instance_incomplete", "reserved for the control plane");

    let plain = format!("--token {}", world.kubeadm_token(""));
    assert!(world.cluster.outcome(&world.cluster.request(&plain, "control-2", &[])).is_err());
    let token = world.kubeadm_token(",system:bootstrappers:nodeproof:control-plane");
    assert!(
        world
            .cluster
            .outcome(&world.cluster.request(&format!("--token {token}"), "worker-1", &[]))
            .is_err()
    );
    world
        .cluster
        .wait_for_node("control-2", &mut world.boot_the_old_way(&listed, "control-2", &token));
    world.site.wait_for_record("approved", json!({ "node": "control-2" }));

    let own = Kubernetes::pem(&world.cluster.certify_node("control-2"));
    world.cluster.outcome(&world.cluster.request(&own, "control-2", &[])).unwrap();
}

#[test]
#[ignore = "long"]
fn with_no_verifier_the_glass_breaks_and_nodeproof_can_be_removed() {
    let mut world = Enforced::new("ledger: cluster,");
    world.site.prepend("certificates: {lifetime: 90s, backdate: 1h}");
    world.install();
    world.cluster.start_controllers("");
    let (mut worker, verifier) = (world.worker(1), world.serve());
    worker.claim += " --exec-plugin";
    let mut booted = worker.boot();
    world.cluster.wait_for_node("worker-1", &mut booted);
    verifier.stop().assert_success();
    let cluster = &world.cluster;

    // The break-glass group can approve a single request.
    let token = world.kubeadm_token("");
    let request = cluster.request(&format!("--token {token}"), "spare", &[]);
    cluster
        .kubectl(&format!(
            "--as me --as-group nodeproof:break-glass certificate approve {}",
            request.name
        ))
        .assert_success();
    cluster.outcome(&request).unwrap();
    let spare = json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "spare" } });
    cluster.create_with("--kubeconfig super-admin.conf --as me --as-group nodeproof:break-glass --as-group system:masters", &spare).assert_success();

    // Enforcement can also be removed entirely: a released kubelet renews through Kubernetes, and
    // new nodes join with bootstrap tokens.
    cluster.kubectl(BREAK_GLASS).assert_success();
    booted.agent("release").run().assert_success();
    booted.agent("status").run().fails(1, "has not joined");
    booted.restart_kubelet();
    let pki = worker.on_disk("var/lib/kubelet/pki");
    wait_until("the kubelet has a certificate of its own", || {
        pki.join("kubelet-client-current.pem")
            .read_link()
            .unwrap()
            .to_string_lossy()
            .contains("kubelet-client-2")
    });

    let kinds = "validatingadmissionpolicybindings,validatingadmissionpolicies,validatingwebhookconfigurations,\
                 mutatingwebhookconfigurations,clusterrolebindings,clusterroles,rolebindings,roles,serviceaccounts,configmaps,crds";
    cluster
        .kubectl(&format!("delete {kinds} --all-namespaces -l app.kubernetes.io/part-of=nodeproof"))
        .assert_success();
    assert!(
        !cluster
            .kubectl(&format!("get {kinds} --all-namespaces"))
            .assert_success()
            .contains("nodeproof")
    );
    let fresh = world.site.claimant("worker-2", &world.host(12));
    cluster.wait_for_node("worker-2", &mut world.boot_the_old_way(&fresh, "worker-2", &token));
    let heartbeat = || cluster.get("lease -n kube-node-lease worker-1")["spec"]["renewTime"].take();
    let before = heartbeat();
    wait_until("the released node lives on", || heartbeat() != before);
}
