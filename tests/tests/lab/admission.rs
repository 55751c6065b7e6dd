//! These tests cover what may be written to a Node, and who may take the callback port.

use nodeproof_tests::lab::{Enforced, FakeAws, FakeInstance, Kubernetes};
use nodeproof_tests::{Run, Site, wait_until};
use serde_json::{Value, json};

fn node(name: &str, provider_id: &str, address: &str) -> Value {
    let status = json!({ "addresses": [{ "type": "InternalIP", "address": address }] });
    json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name }, "spec": { "providerID": provider_id }, "status": status })
}

/// Returns kubectl arguments for a raw write. `kubectl patch` would read the status first, which a
/// node is not allowed to do.
fn edit_status(cluster: &Kubernetes, edit: impl Fn(&mut Value)) -> String {
    let mut node = cluster.get("node worker-1");
    node["metadata"]["resourceVersion"].take();
    edit(&mut node["status"]);
    cluster.write("node.json", &node.to_string());
    "replace --validate=false --raw /api/v1/nodes/worker-1/status -f node.json".into()
}

fn add_address(cluster: &Kubernetes, address: &str) -> String {
    let entry = json!({ "type": "ExternalIP", "address": address });
    edit_status(cluster, |status| status["addresses"].as_array_mut().unwrap().push(entry.clone()))
}

fn service(name: &str, mut spec: Value) -> Value {
    spec["ports"] = json!([{ "port": 3987 }]);
    json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": name }, "spec": spec })
}

#[test]
fn a_node_exists_only_for_an_admitted_identity_with_its_verified_id_and_addresses() {
    let mut world = Enforced::new("ledger: cluster, trusted_users: [cloud-controller],");
    let aws = FakeAws::start();
    aws.serve_site(&mut world.site, "");
    world.site.edit(
        "nodeproof.yaml",
        "webhooks: {}",
        "webhooks: {listen: 0.0.0.0, address: 198.18.0.5}",
    );
    world.install();
    let Enforced { site, cluster, .. } = &world;
    let (host, metal, verifier) = (world.host(21), world.worker(1), world.serve());
    let instance = aws.launch(1, FakeInstance::at(host.address));
    let (id, ec2) = (&instance.instance_id, instance.machine(site, &host));
    ec2.join().assert_success();
    metal.join().assert_success();

    let stranger = Kubernetes::pem(&cluster.certify_node("stranger"));
    cluster.create_with(&stranger, &node("stranger", "", "198.18.0.66")).fails(1, "not_admitted");
    cluster.apply(&node("stranger", "", "198.18.0.66")).fails(1, "not_admitted");
    cluster
        .create_with(&ec2.caller(), &node(id, "aws:///eu-west-1a/i-other", "198.18.0.21"))
        .fails(1, "unverified_provider_id");
    cluster.create_with(&ec2.caller(), &node(id, "", "198.18.0.5")).fails(1, "unverified_address");
    cluster.create_with(&ec2.caller(), &node(id, "", "198.18.0.21")).assert_success();
    assert_eq!(
        cluster.get(&format!("node {id}"))["spec"]["providerID"],
        format!("aws:///eu-west-1a/{id}")
    );
    site.wait_for_record(
        "denied",
        json!({ "gate": "node", "reason": "not_admitted", "user": "system:node:stranger" }),
    );

    // The same rules apply to updates.
    world.register(&metal).assert_success();
    // The edits below send the whole Node, so its labels must have stopped changing.
    wait_until("it is labelled", || {
        cluster.get("node worker-1")["metadata"]["labels"].to_string().contains("/group")
    });
    world
        .kubectl_as(&metal, r#"patch node worker-1 -p {"spec":{"providerID":"aws:///a/i-1"}}"#)
        .fails(1, "unverified_provider_id");
    world.kubectl_as(&metal, &add_address(cluster, "198.18.9.9")).fails(1, "unverified_address");
    cluster.kubectl(&add_address(cluster, "198.18.9.9")).fails(1, "unverified_address");
    world.wait_for_event("worker-1", "198.18.9.9");
    site.append("inventory.yaml", "    extra_addresses: [198.18.9.9]\n");
    world.kubectl_as(&metal, &add_address(cluster, "198.18.9.9")).assert_success();
    cluster
        .kubectl(&format!(
            "--as cloud-controller --as-group system:masters {}",
            add_address(cluster, "198.18.9.1")
        ))
        .assert_success();

    // Only the API server may call the webhooks.
    metal
        .host
        .command("openssl")
        .words("s_client -connect 198.18.0.5:3990")
        .run()
        .fails(1, "no peer certificate");

    // Without a verifier, heartbeats and the control plane keep working, but no other Node can be
    // created.
    verifier.stop().assert_success();
    world
        .kubectl_as(
            &metal,
            &edit_status(cluster, |status| status["nodeInfo"]["bootID"] = "new".into()),
        )
        .assert_success();
    cluster
        .create_with(
            &Kubernetes::pem(&cluster.certify_node("control-2")),
            &node("control-2", "x", "198.18.0.6"),
        )
        .assert_success();
    cluster
        .create_with(&stranger, &node("stranger", "", "198.18.0.66"))
        .fails(1, "no nodeproof verifier has answered");
    let mut forged = node("stranger", "", "198.18.0.66");
    forged["metadata"]["annotations"] = json!({ "nodeproof.io/reviewed": "" });
    cluster.create_with(&stranger, &forged).fails(1, "failed calling webhook");
    world
        .kubectl_as(&metal, &add_address(cluster, "198.18.0.5"))
        .fails(1, "failed calling webhook");
}

#[test]
fn a_callback_that_a_service_diverts_wins_without_enforcement_and_loses_with_it() {
    let mut world = Enforced::new("");
    world.cluster.start_controllers("");
    world.cluster.start_proxy();
    let (tenant, config) = (world.host(66), world.site.read("nodeproof.yaml"));
    let victim = world.worker(1);
    let impostor = world.site.claimant("worker-1", &tenant);
    world
        .cluster
        .apply(&service("trap", json!({ "externalIPs": ["198.18.0.11"] })))
        .assert_success();
    world.cluster.apply(&json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": { "name": "trap", "labels": { "kubernetes.io/service-name": "trap" } },
        "ports": [{ "name": "", "port": 3987 }], "endpoints": [{ "addresses": ["198.18.0.66"] }],
    })).assert_success();

    world.site.write("nodeproof.yaml", config.split_once('\n').unwrap().1);
    let verifier = world.site.serve();
    impostor.join_with_retries().run().assert_success();
    world.kubectl_as(&impostor, "get services").assert_success();
    verifier.stop().assert_success();
    world.site.run("nodes forget worker-1").assert_success();

    // The Service existed before the policy did, so the policy does not stop it.
    world.site.write("nodeproof.yaml", &config);
    world.install();
    let (Enforced { site, cluster, .. }, _verifier) = (&world, world.serve());
    impostor.renew().fails(3, "callback_intercepted");
    site.refusal("callback_intercepted", "default/trap");
    site.run("check").fails(1, "the Service default/trap takes it on 198.18.0.11");
    cluster.kubectl("label service trap a=b").assert_success();
    cluster.kubectl("delete service trap").assert_success();
    impostor.renew().fails(3, "callback_intercepted");
    victim.join_with_retries().run().assert_success();

    cluster
        .apply(&service("again", json!({ "externalIPs": ["198.18.0.12"] })))
        .fails(1, "nodeproof-services");
    cluster.apply(&service("inner", json!({ "type": "LoadBalancer" }))).assert_success();
    cluster
        .kubectl(r#"patch service inner -p {"spec":{"externalIPs":["198.18.0.12"]}}"#)
        .fails(1, "nodeproof-services");
    let ingress = r#"patch service inner --subresource status -p {"status":{"loadBalancer":{"ingress":[{"ip":"198.18.0.12"}]}}}"#;
    cluster.kubectl(ingress).fails(1, "nodeproof-services");

    for (place, host_network, port, passes) in [
        ("containers", false, json!({ "containerPort": 80, "hostPort": 3987 }), false),
        ("initContainers", false, json!({ "containerPort": 80, "hostPort": 3987 }), false),
        ("containers", true, json!({ "containerPort": 3987 }), false),
        ("containers", false, json!({ "containerPort": 3987, "hostPort": 80 }), true),
    ] {
        let mut pod = Kubernetes::pod("squatter", "worker-1");
        pod["spec"]["hostNetwork"] = host_network.into();
        pod["spec"][place] = json!([{ "name": "other", "image": "none", "ports": [port] }]);
        let made = cluster.apply(&pod);
        assert_eq!(
            (made.code == Some(0), made.stderr.contains("nodeproof-host-ports")),
            (passes, !passes),
            "{made:?}"
        );
    }
}

#[test]
fn check_names_each_missing_permission_and_reads_the_real_node_port_range() {
    let mut world = Enforced::new("ledger: cluster,");
    world.issue_by("token", "");
    world.cluster.start_controllers("");
    let admin =
        format!("check --admin-kubeconfig {}", world.cluster.path("super-admin.conf").display());
    let report = world
        .site
        .run("check")
        .fails(3, "may not watch services, for detecting Service port conflicts");
    for missing in [
        "create secrets in kube-system",
        "approve signers kubernetes.io/kubelet-serving",
        "update nodeidentities",
    ] {
        assert!(report.contains(missing), "{report}");
    }
    world.install_rbac();
    world.site.run("ledger create").assert_success();
    let report =
        world.site.run(&admin).fails(1, "ValidatingWebhookConfiguration nodeproof is missing");
    assert!(report.contains("a dry run of a pod with that hostPort passes"), "{report}");

    world.install();
    let _followers = world.follow();
    assert!(
        world.site.run("check").fails(1, "asks no verifier").contains("give --admin-kubeconfig")
    );
    let _verifier = world.serve();
    assert!(world.site.run("check").assert_success().contains("asks a running verifier"));
    world.site.edit("nodeproof.yaml", "ledger: cluster,", "ledger: cluster, mode: audit,");
    world.site.run("check").fails(1, "in another mode");
    world.site.edit("nodeproof.yaml", " mode: audit,", "");

    // The operator's own authorizers are kept.
    let write = format!("manifests --authorization-dir {}", world.site.path("").display());
    world.site.write(
        "authorization.yaml",
        "authorizers: [{name: nodeproof}, {type: AlwaysDeny, name: theirs}]",
    );
    world.site.run(&write).assert_success();
    let written = world.site.read("authorization.yaml");
    assert!(
        written.contains("theirs") && written.matches("name: nodeproof").count() == 1,
        "{written}"
    );
    let report = world.site.run(&admin).assert_success();
    assert_eq!(report.matches("is refused").count(), 2, "{report}");
    assert!(
        report.contains("20000-22767, which leaves out 3987") && !report.contains("not checked"),
        "{report}"
    );
    assert_eq!(
        world.cluster.kubectl("get services,pods -o name").assert_success(),
        "service/kubernetes\n"
    );

    let narrow = r#"{"spec":{"matchResources":{"objectSelector":{"matchLabels":{"a":"b"}}}}}"#;
    world
        .cluster
        .kubectl(&format!(
            "patch validatingadmissionpolicybinding nodeproof-approvals --type merge -p {narrow}"
        ))
        .assert_success();
    world.site.run("check").fails(1, "nodeproof-approvals is not what this config calls for");

    let config = world.site.read("nodeproof.yaml");
    world.site.write("other.crt", &Site::init(&world.site.host, "").read("cluster-ca.crt"));
    world.site.prepend("cluster_ca: {cert: other.crt}");
    world.site.run("serve").fails(2, "none of the CAs in the kubeconfig");
    world.site.write("nodeproof.yaml", &config);

    // This port is outside the NodePort range that the config assumes, but inside the real one.
    world.site.edit("nodeproof.yaml", "port: 3987", "port: 21000");
    world.site.run(&admin).fails(1, "20000-22767 holds callback.port 21000");
    world.cluster.apply(&world.site.run("manifests").assert_success()).assert_success();
    let mut taken = service("taken", json!({ "type": "NodePort" }));
    taken["spec"]["ports"][0]["nodePort"] = 21000.into();
    wait_until("the policy has the new port", || {
        world.cluster.kubectl("delete service taken --ignore-not-found").assert_success();
        world.cluster.apply(&taken).stderr.contains("nodePort 21000 is where")
    });
}
