//! These tests cover revocation that Kubernetes enforces.

use nodeproof_tests::lab::{Enforced, FakeAws, FakeInstance, Kubernetes, Webhook};
use nodeproof_tests::{Machine, Run, wait_until};
use serde_json::json;

#[test]
fn a_revoked_certificate_is_denied_also_under_its_replacement_s_name() {
    let mut world = Enforced::new("ledger: cluster,");
    let aws = FakeAws::start();
    aws.serve_site(&mut world.site, "node_name: private_dns_name");
    world.install();
    let Enforced { site, cluster, .. } = &world;
    let (host, _verifier) = (world.host(21), world.serve());
    let [(old, stolen), (new, replacement)] = [1, 2].map(|n| {
        let instance = aws.launch(
            n,
            FakeInstance { private_dns_name: "reused".into(), ..FakeInstance::at(host.address) },
        );
        let machine = instance.machine(site, &host);
        (instance, machine)
    });
    stolen.join().assert_success();
    world.register(&stolen).assert_success();
    cluster
        .kubectl_as(&cluster.certify_node("reused"), "get services")
        .fails(1, "unknown_credential");
    world.kubectl_as(&stolen, "get secret none").fails(1, "no relationship found");
    world.kubectl_as(&stolen, "get services").assert_success();

    // The revocation comes from another host, so the webhook can learn of it only through the
    // watch.
    site.replica(&world.host(6)).run("nodes revoke reused").assert_success();
    wait_until("the webhook denies it", || {
        world.kubectl_as(&stolen, "get services").code == Some(1)
    });
    world.kubectl_as(&stolen, "get services").fails(1, "revoked");
    site.wait_for_record(
        "denied",
        json!({ "gate": "request", "reason": "revoked", "node": "reused" }),
    );
    world.wait_for_event("reused", "revoked");

    // A caller controls the size of its review, and a webhook that fails counts as having no
    // opinion.
    let huge = format!("get --raw /api/v1/services?labelSelector={}!a", "!a,".repeat(30_000));
    world.kubectl_as(&stolen, &huge).fails(1, "too large");

    // The stale Node must be gone before the takeover, however long a finalizer holds it.
    aws.edit(&old, |instance| instance.state = "shutting-down");
    replacement.join().fails(3, "name_taken");
    aws.edit(&old, |instance| instance.state = "terminated");
    cluster
        .kubectl(r#"patch node reused -p {"metadata":{"finalizers":["example.com/hold"]}}"#)
        .assert_success();
    replacement.join().fails(3, "is being deleted");
    cluster
        .kubectl(r#"patch node reused --type merge -p {"metadata":{"finalizers":null}}"#)
        .assert_success();
    replacement.join().assert_success();
    world.register(&replacement).assert_success();
    assert_eq!(
        cluster.get("node reused")["spec"]["providerID"],
        format!("aws:///eu-west-1a/{}", new.instance_id)
    );

    world.kubectl_as(&replacement, "get node reused").assert_success();
    world.kubectl_as(&stolen, "get node reused").fails(1, "unknown_credential");
    assert!(
        site.run(&format!("nodes revoke {} --evict", old.claim()))
            .assert_success()
            .contains("nothing was evicted")
    );
    world.kubectl_as(&replacement, "get node reused").assert_success();
}

#[test]
fn evicting_ends_the_tokens_of_its_pods_and_of_no_others() {
    let mut world = Enforced::new("");
    world.install();
    world.cluster.start_controllers("");
    let (Enforced { site, cluster, .. }, _verifier) = (&world, world.serve());
    let [(stolen, _), (honest, _)] = [1, 2].map(|n| {
        let (worker, name) = (world.worker(n), format!("worker-{n}"));
        worker.join().assert_success();
        world.register(&worker).assert_success();
        cluster.apply(&Kubernetes::pod(&name, &name)).assert_success();
        let uid = cluster.get(&format!("pod {name}"))["metadata"]["uid"].take();
        let create = format!("create token default --bound-object-kind Pod --bound-object-name {name} --bound-object-uid {}", uid.as_str().unwrap());
        let mut token = String::new();
        wait_until("the node gets its pod's token", || {
            token = world.kubectl_as(&worker, &create).stdout;
            !token.is_empty()
        });
        (format!("--token {token}"), worker)
    });
    let works = |caller: &str| cluster.kubectl_with(caller, "get --raw /api").run().code == Some(0);

    site.run("nodes revoke worker-1").assert_success();
    assert!(works(&stolen));
    assert!(
        site.run("nodes revoke worker-1 --evict")
            .assert_success()
            .contains("Deleted the Node worker-1 and its pods: 1")
    );
    wait_until("the token has ended", || !works(&stolen));
    assert!(works(&honest));
    assert_eq!(
        cluster.kubectl("get nodes,pods -o name").assert_success(),
        "node/worker-2\npod/worker-2\n"
    );
    site.wait_for_record("operator", json!({ "action": "revoke_and_evict" }));
}

#[test]
#[ignore = "long"]
fn with_no_revoker_writes_are_still_refused_and_the_operator_chooses_about_reads() {
    let mut world = Enforced::new("");
    world.install();
    let ([revoked, forgotten, honest], verifier) =
        ([1, 2, 3].map(|n| world.worker(n)), world.serve());
    for machine in [&revoked, &forgotten, &honest] {
        machine.join().assert_success();
    }
    let node = json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "worker-4" } });
    world.cluster.create_with("--kubeconfig super-admin.conf --as me --as-group nodeproof:break-glass --as-group system:masters", &node).assert_success();
    world.site.run("nodes revoke inventory/control").fails(2, "exempt from enforcement");
    world.site.run("nodes revoke inventory/wroker --evict").fails(1, "there is no Node wroker");
    let (control, unadopted) =
        (world.cluster.certify_node("control"), world.cluster.certify_node("worker-4"));
    for order in ["revoke worker-1", "forget worker-2", "revoke worker-4"] {
        world.site.run(&format!("nodes {order}")).assert_success();
    }
    world.kubectl_as(&revoked, "get services").fails(1, "revoked");
    world.kubectl_as(&forgotten, "get services").fails(1, "not_admitted");
    world.cluster.kubectl_as(&unadopted, "get services").fails(1, "revoked");
    world.site.run("nodes reinstate worker-4").assert_success();
    world.cluster.kubectl_as(&unadopted, "get runtimeclasses").assert_success();

    let passes = |world: &Enforced, machine: &Machine| {
        world.kubectl_as(machine, "get services").code == Some(0)
    };
    verifier.stop().assert_success();
    // The deny list applies as soon as an API server has started.
    world.cluster.crash_api();
    world.cluster.start_api();
    let event = json!({ "apiVersion": "v1", "kind": "Event", "metadata": { "generateName": "a-" }, "involvedObject": { "namespace": "default" } });
    for machine in [&revoked, &forgotten] {
        world.cluster.create_with(&machine.caller(), &event).fails(1, "on the deny list");
    }
    world.cluster.create_with(&honest.caller(), &event).assert_success();
    assert!(
        world
            .site
            .run("nodes revoke worker-1")
            .assert_success()
            .contains("PARTLY in effect: it refuses writes")
    );
    wait_until("with no opinion, everyone passes", || {
        passes(&world, &revoked) && passes(&world, &honest)
    });

    world.site.edit("nodeproof.yaml", "webhooks: {}", "webhooks: {when_down: deny}");
    world.install();
    assert!(!passes(&world, &revoked) && !passes(&world, &honest));
    world.cluster.kubectl_as(&control, "get services").assert_success();
    let _verifier = world.serve();
    assert!(passes(&world, &honest) && !passes(&world, &revoked));
}

#[test]
fn with_no_ledger_to_read_the_last_no_stands_and_nothing_else_is_answered() {
    let mut world = Enforced::new("ledger: cluster,");
    world.install();
    let (revoked, _verifier) = (world.worker(1), world.serve());
    revoked.join().assert_success();
    world.site.run("nodes revoke worker-1").assert_success();
    wait_until("it is denied", || world.kubectl_as(&revoked, "get services").code == Some(1));
    // A join that is interrupted between its two writes leaves these objects: one for an adoption,
    // and one for a takeover.
    for (name, first) in [("adopting", true), ("handed-over", false)] {
        let spec =
            json!({ "formatVersion": 1, "instance": format!("inventory/{name}"), "first": first });
        world.cluster.apply(&json!({ "apiVersion": "nodeproof.io/v1", "kind": "NodeName", "metadata": { "name": name }, "spec": spec })).assert_success();
    }
    let mut webhook = Webhook::connect(&world.site);
    let mut is_denied = |name: &str| {
        let review = json!({ "spec": { "user": format!("system:node:{name}") } });
        webhook.ask("/v1/authorize", &review.to_string()).0["status"]["denied"].as_bool()
    };
    wait_until("the hand-over denies", || is_denied("handed-over") == Some(true));
    assert_eq!(is_denied("adopting"), Some(false));

    world.cluster.crash_api();
    wait_until("the cache is not believed", || is_denied("adopting").is_none());
    assert_eq!(is_denied("worker-1"), Some(true));
}

#[test]
#[ignore = "long"]
fn a_first_join_that_keeps_breaking_off_never_shuts_out_a_kubelet_of_that_name() {
    let mut world = Enforced::new("ledger: cluster,");
    world.install();
    let (worker, _verifier) = (world.worker(1), world.serve());
    world.site.run("nodes enroll worker-1").assert_success();
    // With this policy, a join takes the name but cannot write the registration.
    let rule = json!({ "apiGroups": ["nodeproof.io"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["nodeidentities"] });
    for (kind, spec) in [
        (
            "",
            json!({ "matchConstraints": { "resourceRules": [rule] }, "validations": [{ "expression": "false" }] }),
        ),
        ("Binding", json!({ "policyName": "break", "validationActions": ["Deny"] })),
    ] {
        world.cluster.apply(&json!({ "apiVersion": "admissionregistration.k8s.io/v1", "kind": format!("ValidatingAdmissionPolicy{kind}"), "metadata": { "name": "break" }, "spec": spec })).assert_success();
    }
    wait_until("records cannot be written", || {
        world.site.run("nodes enroll worker-1").code != Some(0)
    });

    let old_kubelet = world.cluster.certify_node("worker-1");
    for _ in 0..2 {
        worker.join().fails(3, "unavailable");
        assert_eq!(world.cluster.get("nodenames worker-1")["spec"]["first"], true);
        world.cluster.kubectl_as(&old_kubelet, "get services").assert_success();
    }
}
