//! These tests switch from kops-controller to nodeproof, and back.

use nodeproof_tests::Run;

use super::*;

const ADDON: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/kops/addon.yaml");

#[test]
fn the_addon_s_rule_takes_port_3988_over_and_removing_it_is_the_way_back() {
    let (mut world, aws) = (KopsCluster::new(), FakeAws::start());
    world.init_on_aws(&aws, &HUB.to_string(), QUICK);
    let (control, cluster, node) =
        (world.control(), &world.enforced.cluster, world.enforced.host(11));
    cluster.kubectl(&format!("apply --validate=strict -f {ADDON}")).assert_success();
    cluster.kubectl("-n kube-system get serviceaccount nodeproof").assert_success();
    world.enforced.site.write(
        "rule",
        cluster.get("-n kube-system configmap nodeproof-redirect")["data"]["redirect.nft"]
            .as_str()
            .unwrap(),
    );
    let load = || {
        control
            .command("nft")
            .arg("-f")
            .arg(world.enforced.site.path("rule"))
            .run()
            .assert_success()
    };
    let (verifier, _imds) = (world.enforced.serve(), aws.launch(1, FakeInstance::at(node.address)));
    let visit = control.visit();
    kops_controller(&world.controller);
    drop(visit);
    let nodeup = Nodeup {
        server: (control.address, 3988).into(),
        ..world.controller.nodeup(aws_token(&aws, 1))
    };
    let is_kops_node_for = |host: &nodeproof_tests::Host| {
        let _visit = host.visit();
        run(nodeup.send("GET /healthz", "", "")).ok().map(|(_, body)| body != "ok")
    };

    assert_eq!(is_kops_node_for(&node), Some(true));
    // Each start of the pod loads the rules again.
    load();
    load();
    assert_eq!((is_kops_node_for(&node), is_kops_node_for(control)), (Some(false), Some(true)));
    let visit = node.visit();
    certificates(run(nodeup.boot(&Key::rsa())));
    drop(visit);
    assert!(
        world.enforced.site.records("joined")[0]["source"]
            .as_str()
            .unwrap()
            .starts_with("198.18.0.11:")
    );
    verifier.stop().assert_success();
    assert_eq!(is_kops_node_for(&node), None, "nobody goes around a verifier that is down");
    control.nft("delete table inet nodeproof");
    assert_eq!(is_kops_node_for(&node), Some(true));

    std::fs::remove_dir_all(world.controller.0.path("igconfig")).unwrap();
    assert!(world.enforced.site.run("check").stdout.contains("has no igconfig/node"));
}

#[test]
fn init_names_what_the_controller_s_files_lack_and_writes_nothing_until_all_is_there() {
    let world = KopsCluster::new();
    let (site, files) = (&world.enforced.site, &world.controller.0);
    let config = world.controller.config("aws", json!({ "AWS": { "NODESROLES": ["nodes"], "region": "eu-west-1", "useIPBasedNodeNames": true } }));
    let flags = "--set account=011122223333 --set vpc=vpc-1";
    world.try_init(&json!({ "kind": "Pod" }), "").fails(2, "not kops-controller's config");
    world.try_init(&config, "--set vpc=vpc-1").fails(2, "missing field `account`");
    world.try_init(&config, &format!("{flags} --kops-pki absent")).fails(2, "control-plane host");
    world.try_init(&world.controller.config("metal", json!({})), flags).fails(2, "no setting");
    let mut on_azure = world.controller.config("azure", json!({}));
    on_azure["configBase"] = "azureblob://container/lab".into();
    let azure = "--set subscription=00000001-0000-4abc-8def-0123456789ab --set resource_group=a --set network=a/b";
    world.try_init(&on_azure, azure).fails(2, "set kops.state");
    std::fs::rename(files.path("kops-controller.key"), files.path("aside")).unwrap();
    world.try_init(&config, flags).fails(2, "kops-controller.key");
    assert_eq!(site.path("").read_dir().unwrap().count(), 1);

    std::fs::rename(files.path("aside"), files.path("kops-controller.key")).unwrap();
    world.try_init(&config, flags).assert_success();
    let text = site.read("nodeproof.yaml");
    assert!(
        text.contains("ip_name") && text.contains("011122223333") && !text.contains("PRIVATE"),
        "{text}"
    );
}

#[test]
fn what_kops_adds_to_its_controller_s_config_is_served_and_its_ports_are_left_alone() {
    let (mut world, aws) = (KopsCluster::new(), FakeAws::start());
    world.init_on_aws(&aws, &HUB.to_string(), QUICK);
    let (site, cluster) = (&world.enforced.site, &world.enforced.cluster);
    site.edit("nodeproof.yaml", "\"mode\":", "webhooks: {}, \"mode\":");
    site.edit("nodeproof.yaml", "\"kube-router\",", "");
    site.edit("nodeproof.yaml", "\"nodes.demo.example.com\"", "");
    site.configure("monitoring: {listen: 127.0.0.1}\n");
    let _visit = world.control().visit();
    let _kops_only =
        [3989, 3990].map(|port| std::net::TcpListener::bind(("127.0.0.1", port)).unwrap());
    let (_verifier, _imds) =
        (world.enforced.serve(), aws.launch(1, FakeInstance::at("198.18.0.11")));
    aws.state()
        .sessions
        .insert(FakeAws::identity(1).1.access_key_id, format!("gpus/{}", FakeAws::identity(1).0));
    let (nodeup, key) =
        (Nodeup { kinds: KINDS.into(), ..world.controller.nodeup(aws_token(&aws, 1)) }, Key::rsa());
    assert_says(run(nodeup.call(Some(&key))), 400, "not in kops.certificates");
    assert_eq!(run(nodeup.call(None)).0, 403);

    let config =
        world.controller.config("aws", json!({ "aws": { "nodesRoles": ["nodes", "gpus"] } }));
    let metadata = json!({ "name": "kops-controller", "namespace": "kube-system" });
    cluster.apply(&json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": { "config.yaml": config.to_string() } })).assert_success();
    wait_until("the new role gets the new certificate", || run(nodeup.call(Some(&key))).0 == 200);

    site.edit("nodeproof.yaml", "listen: 127.0.0.1}", "listen: '127.0.0.1:3989'}");
    assert!(site.run("check").stdout.contains("port 3989 is among kOps's own"));
}
