//! These tests check the audit log with third-party programs: a cluster, a cloud, S3, validators
//! and a browser.

mod archive;
mod formats;
mod report;

use nodeproof_tests::lab::{Enforced, FakeAws, FakeInstance, Imds, Lab};
use nodeproof_tests::{Machine, Site, wait_until};
use serde_json::{Value, json};

fn findings(site: &Site, flags: &str) -> Value {
    let report: Value =
        serde_json::from_str(&site.run(&format!("audit reconcile --json {flags}")).stdout).unwrap();
    report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| json!([one["kind"], one["node"]]))
        .collect()
}

#[test]
fn reconciling_finds_what_got_into_the_cluster_around_enforcement() {
    let mut world = Enforced::new("ledger: cluster,");
    let aws = FakeAws::start();
    aws.serve_site(&mut world.site, "");
    world.install();
    let (site, cluster, worker, _verifier) =
        (&world.site, &world.cluster, world.worker(1), world.serve());
    let instance = aws.launch(1, FakeInstance::at("198.18.0.12"));
    for machine in [&worker, &instance.machine(site, &world.host(12))] {
        machine.join().assert_success();
        world.register(machine).assert_success();
    }
    let with_api_log = format!("--api-audit-log {}", cluster.path("audit.log").display());
    wait_until("the API server has logged both", || {
        cluster.read("audit.log").contains(&instance.instance_id)
    });
    assert!(
        site.run(&format!("audit reconcile {with_api_log}"))
            .assert_success()
            .contains("credentials of nodes in them: 2")
    );

    cluster
        .kubectl("delete mutatingwebhookconfigurations,validatingwebhookconfigurations --all")
        .assert_success();
    for name in ["intruder", "control-1"] {
        let node = json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name } });
        let caller = nodeproof_tests::lab::Kubernetes::pem(&cluster.certify_node(name));
        wait_until("the gate is open", || cluster.create_with(&caller, &node).code == Some(0));
    }
    aws.edit(&instance, |instance| instance.state = "terminated");
    wait_until("the API server has logged them", || {
        cluster.read("audit.log").contains("control-1")
    });
    let expected = json!([
        ["unadmitted_node", "intruder"],
        ["instance_gone", instance.instance_id],
        ["unknown_credential", "intruder"]
    ]);
    assert_eq!(findings(site, &with_api_log), expected);

    cluster.kubectl("delete node intruder").assert_success();
    aws.state().throttling = true;
    site.run("audit reconcile").fails(3, "was not looked up");
}

#[test]
fn each_replica_has_a_chain_and_a_key_of_its_own_and_the_cluster_has_their_heads() {
    let mut world = Enforced::new("ledger: cluster,");
    world.install();
    let (first, worker) = (&world.site, world.worker(1));
    let second = first.replica_with_keys(&world.host(6));
    second.prepend("audit: {replica: second}");
    let (_first, verifier) = (first.serve_ready(), second.serve_ready());
    let machine = second.claimant("worker-1", &worker.host);
    machine.join().assert_success();
    world.register(&machine).assert_success();
    first.run("nodes enroll worker-1").assert_success();
    assert_eq!(first.records("operator")[0]["kubernetes_user"], "nodeproof");
    verifier.stop().assert_success();
    assert!(world.cluster.kubectl("get auditheads").assert_success().contains("second"));

    assert!(
        first
            .run("audit verify")
            .assert_success()
            .contains("are not available here; second wrote them")
    );
    first.run("audit verify --complete").fails(1, "line 1 is missing");
    assert_eq!(
        findings(first, &format!("--log {}", first.path("audit").display())),
        json!([["unrecorded_node", "worker-1"]])
    );
    assert_eq!(findings(first, ""), json!([]));

    let (copy, both) = (
        second.path("audit"),
        format!("--log {} --log {}", first.path("audit").display(), second.path("audit").display()),
    );
    first.run(&format!("audit verify --complete {both}")).assert_success();
    assert_eq!(findings(first, &both), json!([]));
    first.write("keys.pem", &first.run("audit keys").assert_success());
    first
        .offline(&format!(
            "audit verify --log {} --key {}",
            copy.display(),
            first.path("keys.pem").display()
        ))
        .assert_success();

    let log = second.log_file();
    second.write(&log, second.read(&log).split_inclusive('\n').next().unwrap());
    first.run(&format!("audit verify --complete {both}")).fails(1, "line 2 is missing");
}

#[test]
fn no_secret_is_in_the_log_and_a_tag_that_is_hashed_can_still_be_replayed() {
    let mut world = Enforced::new("");
    let aws = FakeAws::start();
    aws.serve_site(&mut world.site, "");
    aws.state().tags = vec![("password", "hunter2-in-a-tag".into()), ("team", "payments".into())];
    world.issue_by("token", "");
    world.install();
    let (site, verifier) = (&world.site, world.serve());
    let instance = aws.launch(1, FakeInstance::at("198.18.0.11"));
    let mut credentials = FakeAws::identity(1).1;
    (credentials.secret, credentials.token) =
        ("the+instance+s+secret".into(), "the+instance+s+session+token".into());
    instance.set_credentials(Imds::OWN_CREDENTIALS, &credentials);
    let machine = instance.machine(site, &world.host(11));
    machine.join().assert_success();
    site.run(&format!("nodes revoke {}", instance.instance_id)).assert_success();
    machine.renew().fails(1, "revoked");

    // The secrets are each line of every private key, and each word that looks like a bootstrap
    // token.
    let on_the_node: String = machine.files().keys().map(|file| machine.read(file)).collect();
    let keys = [on_the_node.clone(), site.read("audit.key"), site.read("join-ca.key")]
        .concat()
        .replace("\\n", "\n");
    let private =
        keys.split("-----BEGIN ").filter(|block| block.lines().next().unwrap().contains("PRIVATE"));
    let mut secrets: Vec<_> =
        private.map(|block| block.lines().nth(1).unwrap().to_owned()).collect();
    let tokens: Vec<_> = on_the_node
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '.')
        .filter(|word| word.len() == 23 && word.find('.') == Some(6))
        .collect();
    assert!(secrets.len() >= 3 && !tokens.is_empty() && !machine.path(Machine::CLIENT).exists());
    secrets.extend(tokens.iter().map(|token| token[7..].to_owned()));
    secrets.extend([
        credentials.secret,
        credentials.token,
        credentials.access_key_id,
        "hunter2".into(),
        "Signature=".into(),
    ]);

    let policies = site
        .path("audit/policies")
        .read_dir()
        .unwrap()
        .map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap());
    let written =
        verifier.stop().assert_success() + &site.audit_text() + &policies.collect::<String>();
    secrets.iter().for_each(|secret| assert!(!written.contains(secret), "{secret}"));

    let propose = |keys: &str| {
        site.write(
            "proposed.yaml",
            &site.read("nodeproof.yaml").replace("auto_scaling_group: workers,", keys),
        );
        site.run(&format!("audit replay --policy {}", site.path("proposed.yaml").display()))
    };
    assert!(propose("tags: {team: payments},").assert_success().contains(": 1. Would change: 0."));
    propose("tags: {team: search},").fails(1, "would be: refused: no_group");
    propose("tags: {tier: any},").fails(1, "would be: refused: no_group");
    propose("role: nodes,").fails(1, "would be: not known: role");
}

#[test]
fn a_replay_judges_the_join_window_as_it_was_then() {
    let (lab, aws) = (Lab::new(), FakeAws::start());
    let mut site = Site::init(&lab.host("198.18.0.5"), "");
    aws.serve_site(&mut site, "");
    let launched = jiff::Timestamp::now() - std::time::Duration::from_secs(1800);
    let (instance, _verifier) =
        (aws.launch(1, FakeInstance { launched, ..FakeInstance::at("198.18.0.11") }), site.serve());
    let machine = instance.machine(&site, &lab.host("198.18.0.11"));
    machine.join().assert_success();
    machine.renew().assert_success();
    site.configure_ec2_group("join_window: 10m");
    let printed = site
        .run(&format!("audit replay --policy {}", site.path("nodeproof.yaml").display()))
        .fails(1, "window_closed");
    assert!(printed.contains(": 2. Would change: 1."), "{printed}");
}
