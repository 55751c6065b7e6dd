//! These tests follow a kOps node through its life on AWS, where nodeup takes no callback.

use std::time::Duration;

use nodeproof_tests::lab::{Enforced, Kubernetes, Moto, REGION};
use nodeproof_tests::{Machine, Run};

use super::*;

#[test]
fn a_kops_node_goes_ready_reboots_gives_its_pods_nothing_and_moves_on_to_the_agent() {
    let (mut world, aws) =
        (Enforced::new("ledger: cluster, unadopted_nodes: deny,"), FakeAws::start());
    let (controller, host) = (Controller::new(&world.cluster), world.host(11));
    aws.serve_site(&mut world.site, "");
    aws.state().tags = vec![("kops.k8s.io/instancegroup", "nodes".into())];
    let state = controller.0.path("");
    world.site.prepend(&controller.section(&format!(
        "{QUICK} groups: ec2, roles: nodes, state: '{state}', secrets: '{state}secrets'"
    )));
    world.install();
    world.cluster.start_controllers("");
    let (site, cluster, _verifier, imds) =
        (&world.site, &world.cluster, world.serve(), aws.launch(1, FakeInstance::at(host.address)));
    let (name, key, visit) = (&imds.instance_id, Key::rsa(), site.host.visit());
    let nodeup = Nodeup { kinds: KINDS.into(), ..controller.nodeup(aws_token(&aws, 1)) };

    // nodeup's first run loses a reply and starts over. Its second run loses a reply and asks
    // again.
    certificates(run(nodeup.boot(&Key::rsa())));
    let (lost, given) =
        (certificates(run(nodeup.boot(&key))), certificates(run(nodeup.boot(&key))));
    assert_eq!(lost, given);
    let machine = Machine::new(site, &host, "");
    let user = json!({ "client-certificate-data": Bytes(given["kubelet"].clone().into()), "client-key-data": Bytes(key.private.clone().into()) });
    machine.put(Machine::KUBECONFIG, &json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "a", "contexts": [{ "name": "a", "context": { "cluster": "a", "user": "a" } }],
        "clusters": [{ "name": "a", "cluster": { "server": "https://198.18.0.5:6443", "certificate-authority": "/etc/kubernetes/pki/ca.crt" } }],
        "users": [{ "name": "a", "user": user }],
    }).to_string());
    machine.put("etc/kubernetes/pki/ca.crt", &cluster.read("ca.crt"));
    machine.put(Machine::SERVING, &given["kubelet-server"]);
    machine.put("var/lib/kubelet/pki/kubelet.key", &key.private);
    machine.put(
        Machine::ENVIRONMENT,
        &format!("NODEPROOF_KUBELET_ARGS='--hostname-override={name} --node-ip={}'", host.address),
    );
    let mut booted = machine.boot_with_no_agent();
    cluster.wait_for_node(name, &mut booted);
    cluster.apply(&Kubernetes::pod("hello", name)).assert_success();
    wait_until("the API server gets a pod's log", || {
        cluster.kubectl("logs hello").stdout == "hello\n"
    });
    assert_eq!(
        cluster.get(&format!("node {name}"))["metadata"]["labels"]["node-restriction.kubernetes.io/attestation"],
        "kops"
    );

    // A reboot is not recorded as a refusal. A request from a pod, which has the same role, is.
    assert_eq!(run(nodeup.boot(&Key::rsa())), (Boot::Stopped, 1));
    assert_eq!((site.records("rebooted").len(), site.records("refused").len()), (1, 0));
    let pod = || run(nodeup.call(Some(&Key::rsa())));
    assert_says(pod(), 409, "already registered");
    drop(booted);
    let unknown = json!({ "status": { "conditions": [{ "type": "Ready", "status": "Unknown" }] } });
    cluster
        .kubectl(&format!("patch node {name} --subresource status -p {unknown}"))
        .assert_success();
    let (status, config) = run(nodeup.call(None));
    assert!(
        status == 200 && config.contains("nodeupConfig") && !config.contains("nodeSecrets"),
        "{config}"
    );
    assert_says(pod(), 409, "already registered");
    cluster.kubectl(&format!("delete node {name}")).assert_success();
    assert_says(pod(), 409, "already registered");
    site.refusal("identity_conflict", "its kubelet has created its Node");
    assert_eq!(
        serde_json::from_str::<Value>(&run(nodeup.call(Some(&key))).1).unwrap()["Certs"],
        json!(given),
        "a replay"
    );

    aws.edit(&imds, |instance| instance.launched = jiff::Timestamp::now());
    assert_ne!(certificates(run(nodeup.boot(&Key::rsa()))), given, "after a stop and a start");

    drop(visit);
    let mut native = imds.machine(site, &host);
    native.join().fails(3, "adoption_required");
    std::fs::write(native.path("kubelet.pem"), given["kubelet"].clone() + &key.private).unwrap();
    let with = |pem: &std::path::Path| {
        format!("join {} --timeout 0 --kubelet-cert {}", native.join_flags(), pem.display())
    };
    native
        .agent(&with(&cluster.certify_node(name)))
        .run()
        .fails(3, "not one that this instance was given");
    native.claim += &format!(" --kubelet-cert {}", native.path("kubelet.pem").display());
    std::fs::create_dir_all(native.path("var/lib/kubelet")).unwrap();
    std::fs::write(native.path("var/lib/kubelet/kubeconfig"), "from nodeup").unwrap();
    native.join().assert_success();
    assert_eq!(native.read("var/lib/kubelet/kubeconfig"), native.read(Machine::KUBECONFIG));
    assert_eq!(native.read("var/lib/kubelet/kubeconfig.before-nodeproof"), "from nodeup");
    aws.edit(&imds, |instance| instance.launched = jiff::Timestamp::now());
    site.run(&format!("nodes enroll {name}")).assert_success();
    let _visit = site.host.visit();
    assert_says(pod(), 409, "already registered");
    site.refusal("identity_conflict", "it joined with the agent");
}

#[test]
#[ignore = "long"]
fn a_first_call_is_held_through_an_outage_and_bad_input_is_told_why() {
    let (mut world, aws) = (KopsCluster::new(), FakeAws::start());
    world.init_on_aws(&aws, &HUB.to_string(), "hold: 4s,");
    let (site, verifier, _visit) =
        (&world.enforced.site, world.enforced.serve(), world.control().visit());
    let (nodeup, key, imds) = (
        world.controller.nodeup(aws_token(&aws, 1)),
        Key::rsa(),
        aws.launch(1, FakeInstance::at("198.18.0.11")),
    );
    assert_eq!(run(nodeup.send("GET /healthz", "", "")).unwrap(), (200, "ok".into()));

    let weak = nodeproof_tests::lab::Openssl::default();
    weak.run("genrsa -out key 1024");
    for (pointer, value, words) in [
        ("/apiVersion", json!("v2"), "unexpected APIVersion"),
        ("/includeNodeConfig", json!(true), "the config or for certificates"),
        ("/certs", json!({ "admin": key.public }), "failed to decode"),
        ("/certs/kubelet", json!(weak.run("pkey -in key -pubout")), "2048 bits"),
        ("/certs/kubelet", json!("x".repeat(40_000)), "over 32768 bytes"),
        ("/keypairIDs", json!({ "other": "1" }), "didn't match server's"),
    ] {
        let mut body = nodeup.body(Some(&key), None);
        *body.pointer_mut(pointer).unwrap() = value;
        let body = body.to_string();
        assert_says(
            run(nodeup.send("POST /bootstrap", &(nodeup.token)(body.as_bytes()), &body)).unwrap(),
            400,
            words,
        );
    }
    let body = nodeup.body(Some(&key), None).to_string();
    assert_says(
        run(nodeup.send("POST /bootstrap", &(nodeup.token)(b"another body"), &body)).unwrap(),
        403,
        "evidence_invalid",
    );

    aws.state().throttling = true;
    let recover = async {
        while aws.state().batches.len() < 3 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        aws.state().throttling = false;
    };
    let (boot, ()) = run(async { tokio::join!(nodeup.boot(&key), recover) });
    assert_eq!(boot.1, 2, "one request for each call");

    // A final refusal is also delayed, or nodeup would retry thousands of times.
    site.run(&format!("nodes revoke {}", imds.instance_id)).assert_success();
    assert!(
        run(async { tokio::time::timeout(Duration::from_secs(2), nodeup.call(None)).await })
            .is_err()
    );
    site.refusal("revoked", "");
    verifier.stop().assert_success();
    site.run("audit verify").assert_success();
    assert!(!site.run("audit replay").assert_success().contains("their day: 0."));
}

#[test]
fn moto_checks_the_token_and_serves_the_state_store() {
    let (mut world, moto) = (Enforced::new(""), Moto::start());
    let (controller, host) = (Controller::new(&world.cluster), world.host(11));
    moto.serve_site(
        &mut world.site,
        &["ec2:DescribeInstances", "s3:GetObject", "s3:ListBucket"],
        "instance_profile: nodes, node_name: ip_name",
    );
    moto.put("state.example.com", "<CreateBucketConfiguration><LocationConstraint>eu-west-1</LocationConstraint></CreateBucketConfiguration>");
    moto.put("state.example.com/lab/igconfig/node/nodes/nodeupconfig.yaml", NODE_CONFIG);
    let store = format!(
        "state: s3://state.example.com/lab, secrets: s3://state.example.com/lab/secrets, s3_endpoint: '{}', insecure_http: true",
        Moto::url()
    );
    world
        .site
        .prepend(&controller.section(&format!("{QUICK} groups: ec2, roles: worker, {store}")));
    world.install_rbac();
    let tag = "TagSpecification.1.ResourceType=instance&TagSpecification.1.Tag.1.Key=kops.k8s.io/instancegroup&TagSpecification.1.Tag.1.Value=nodes";
    let id = moto.launch(&host, &format!("&IamInstanceProfile.Name=nodes&{tag}")).instance_id;
    let nodeup = |role| {
        let (credentials, sts) = (moto.assume(role, &id), Moto::url().replace("http://", ""));
        controller.nodeup(move |body| sigv4::token(&credentials, &sts, REGION, body))
    };
    let (worker, other, _verifier) = (nodeup("worker"), nodeup("other"), world.serve());
    let visit = world.site.host.visit();

    assert_says(run(other.call(None)), 403, "evidence_invalid");
    let body = worker.body(None, None).to_string();
    assert_says(
        run(worker.send("POST /bootstrap", &(worker.token)(b"another body"), &body)).unwrap(),
        403,
        "evidence_invalid",
    );
    assert_eq!(
        run(worker.call(None)),
        (200, format!("{}\n", json!({ "nodeConfig": { "nodeupConfig": NODE_CONFIG } })))
    );
    drop(visit);
    moto.put(
        "state.example.com/lab/secrets/dockerconfig",
        &controller.0.read("secrets/dockerconfig"),
    );
    let _visit = world.site.host.visit();
    wait_until("the secret is read", || run(worker.call(None)).1.contains("dockerconfig"));
    certificates(run(worker.boot(&Key::rsa())));
    assert_eq!(
        world.site.records("joined")[0]["node"],
        "ip-198-18-0-11.eu-west-1.compute.internal"
    );
}

#[test]
fn kops_controller_s_409_never_reaches_an_instance_with_no_credentials() {
    let (mut world, aws) = (KopsCluster::new(), FakeAws::start());
    world.init_on_aws(&aws, &HUB.to_string(), &format!("{QUICK} controller: '127.0.0.1:3988',"));
    let (_verifier, _visit) = (world.enforced.serve(), world.control().visit());
    // The instance has no instance group, like a Cluster API machine.
    aws.state().tags.retain(|(key, _)| *key != "kops.k8s.io/instancegroup");
    let _imds = aws.launch(1, FakeInstance::at("198.18.0.11"));
    let (nodeup, status) =
        (world.controller.nodeup(aws_token(&aws, 1)), kops_controller(&world.controller));
    assert_says(run(nodeup.call(None)), 200, "computed");
    status.store(409, Ordering::SeqCst);
    assert_says(run(nodeup.call(None)), 403, "name_taken");
}
