//! These tests cover trusted labels, taints, annotations and Events.

use nodeproof_tests::lab::{Enforced, FakeAws, FakeInstance};
use nodeproof_tests::{Run, wait_until};
use serde_json::{Value, json};

const TRUSTED: &str = "node-restriction.kubernetes.io";

#[test]
fn a_node_registers_with_its_group_s_taints_and_gets_its_labels_beside_its_own() {
    let mut world = Enforced::new("ledger: cluster,");
    let aws = FakeAws::start();
    aws.serve_site(&mut world.site, "");
    for line in [
        "labels: {tier: pci}",
        "allowed_labels: ['node-role\\.kubernetes\\.io/worker=']",
        "taints: ['pci=true:NoSchedule']",
    ] {
        world.site.configure_ec2_group(line);
    }
    world.install();
    world.cluster.start_controllers("");
    let (Enforced { site, cluster, .. }, host, _verifier) = (&world, world.host(21), world.serve());
    let instance = aws.launch(1, FakeInstance::at(host.address));
    let (id, mut worker) = (&instance.instance_id, instance.machine(site, &host));
    worker.claim +=
        &format!(" --label node-role.kubernetes.io/worker=,team=a --label {TRUSTED}/tier=top");
    let theirs = "[{key: karpenter.sh/unregistered, effect: NoExecute}, {key: pci, value: 'no', effect: NoSchedule}]";
    worker.put("etc/kubernetes/more-kubelet.conf", &format!("registerWithTaints: {theirs}\n"));

    let watch = cluster
        .kubectl_with(
            "--kubeconfig super-admin.conf",
            "get --raw /api/v1/nodes?watch=1&resourceVersion=0",
        )
        .start();
    let mut booted = worker.boot();
    cluster.wait_for_node(id, &mut booted);
    assert!(booted.log().contains("the label team is not set"));

    let first: Value = serde_json::from_str(watch.log().lines().next().unwrap()).unwrap();
    let taints = first["object"]["spec"]["taints"].as_array().unwrap();
    let metadata = || cluster.get(&format!("node {id}"))["metadata"].take();
    // The labels are set after the kubelet creates its Node, so the Node can be Ready first.
    wait_until("it has its labels", || !metadata()["labels"][format!("{TRUSTED}/group")].is_null());
    let metadata = metadata();
    for (name, value) in [
        ("group", "ec2"),
        ("zone", "eu-west-1a"),
        ("instance-type", "m7i.large"),
        ("attestation", "cloud"),
        ("tier", "pci"),
    ] {
        assert_eq!(metadata["labels"][format!("{TRUSTED}/{name}")], value);
    }
    let labels = &metadata["labels"];
    assert_eq!(
        (&labels["node-role.kubernetes.io/worker"], &labels["team"], &labels["kubernetes.io/os"]),
        (&json!(""), &Value::Null, &json!("linux"))
    );
    assert_eq!(metadata["annotations"]["nodeproof.io/agent-version"], env!("CARGO_PKG_VERSION"));
    let has = |key: &str, value: Value| {
        taints.iter().any(|taint| taint["key"] == key && taint["value"] == value)
    };
    assert!(
        has("karpenter.sh/unregistered", Value::Null)
            && has("pci", json!("true"))
            && !has("pci", json!("no")),
        "{taints:?}"
    );
}

#[test]
fn stale_labels_of_nodeproof_go_and_nobody_else_s() {
    let mut world = Enforced::new("");
    world.site.configure_workers("labels: {old: a, kept: a}");
    world.install();
    let Enforced { site, cluster, .. } = &world;
    let (worker, verifier) = (world.worker(1), world.serve());
    worker.join().assert_success();
    world.register(&worker).assert_success();
    let metadata = || cluster.get("node worker-1")["metadata"].take();
    let label = |name: &str| metadata()["labels"][format!("{TRUSTED}/{name}")].take();
    wait_until("it has its labels", || label("old") == "a");
    cluster.kubectl(&format!("label node worker-1 {TRUSTED}/theirs=a")).assert_success();

    world
        .kubectl_as(&worker, &format!("label node worker-1 --overwrite {TRUSTED}/group=admin"))
        .fails(1, "not allowed");
    world
        .kubectl_as(&worker, "annotate node worker-1 --overwrite nodeproof.io/agent-version=9.9")
        .assert_success();
    wait_until("the true version is back", || {
        metadata()["annotations"]["nodeproof.io/agent-version"] == env!("CARGO_PKG_VERSION")
    });

    site.claimant("worker-1", &world.host(66)).join().fails(3, "callback_unreachable");
    world.wait_for_event("worker-1", "refused a join by an unproven caller: callback_unreachable");
    assert!(
        cluster.kubectl("describe node worker-1").assert_success().contains("NodeproofRefused")
    );

    verifier.stop().assert_success();
    site.edit("nodeproof.yaml", "old: a", "new: b");
    let mut verifier = site.command("serve --no-publish").start();
    verifier.wait_for(&format!("would publish: {TRUSTED}/new=b, {TRUSTED}/old-"));
    let changes = json!({ "worker-1": { "labels": { format!("{TRUSTED}/new"): "b", format!("{TRUSTED}/old"): null }, "annotations": {} } });
    assert_eq!(site.run("nodes publish --no-publish --json").json()["changes"], changes);
    assert_eq!([label("old"), label("new")], [json!("a"), Value::Null]);

    verifier.stop().assert_success();
    let verifier = world.serve();
    wait_until("the labels have changed", || label("old").is_null());
    assert_eq!(["new", "kept", "theirs"].map(label), ["b", "a", "a"]);
    site.wait_for_record("published", json!({ "labels": changes["worker-1"]["labels"] }));
    wait_until("the key is free", || {
        !site.run("nodes show worker-1 --json").assert_success().contains("/old")
    });

    // nodeproof no longer manages the key `old`, so anyone may set it.
    verifier.stop().assert_success();
    cluster
        .kubectl(&format!("label node worker-1 {TRUSTED}/old=theirs {TRUSTED}/kept-"))
        .assert_success();
    assert!(site.run("nodes publish").assert_success().contains("Nodes changed: 1"));
    assert_eq!(["old", "kept"].map(label), ["theirs", "a"]);
}

#[test]
fn labels_and_the_mode_follow_a_reload_on_the_api_server_s_open_connections() {
    let mut world = Enforced::new("ledger: cluster, mode: audit,");
    world.install();
    let (Enforced { site, cluster, .. }, worker, mut verifier) =
        (&world, world.worker(1), world.serve());
    worker.join().assert_success();
    world.register(&worker).assert_success();
    let forged = cluster.certify_node("worker-1");
    cluster.kubectl_as(&forged, "get services").assert_success();

    site.configure_workers("labels: {tier: gold}");
    site.edit("nodeproof.yaml", "mode: audit", "mode: enforce");
    site.reload(&mut verifier).unwrap();

    wait_until("the Node has the label", || {
        cluster.get("node worker-1")["metadata"]["labels"].to_string().contains("gold")
    });
    cluster.kubectl_as(&forged, "get nodes worker-1").fails(1, "unknown_credential");
    site.wait_for_record("denied", json!({ "reason": "unknown_credential", "enforced": true }));
    world.kubectl_as(&worker, "get services").assert_success();
    wait_until("the verifier is ready", || site.readiness() == "ok");
    worker.renew().assert_success();

    // The ledger's watch is older than the reload.
    site.run("nodes revoke worker-1").assert_success();
    wait_until("the webhook denies it", || {
        world.kubectl_as(&worker, "get services").stderr.contains("revoked")
    });
}
