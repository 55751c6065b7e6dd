//! These tests load Cluster API's real definitions from `../shared/cluster-api`. None of its controllers runs.

use std::path::PathBuf;

use axum::Router;
use nodeproof_tests::lab::release::source;
use nodeproof_tests::lab::{Enforced, HUB, Kubeadm, Kubernetes, Lab, Web};
use nodeproof_tests::{Machine, Run, Site, wait_until};
use serde_json::{Value, json};

fn definitions() -> Option<PathBuf> {
    let shared = source("../shared");
    if !shared.exists() {
        eprintln!("skipped: there is no ../shared");
    }
    shared.exists().then(|| shared.join("cluster-api"))
}

fn machine(name: &str, cluster: &str, mut labels: Value) -> Value {
    labels["cluster.x-k8s.io/cluster-name"] = cluster.into();
    let infrastructure = json!({ "apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "LabMachine", "name": name });
    json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine", "metadata": { "name": name, "labels": labels },
        "spec": { "clusterName": cluster, "providerID": format!("lab://{name}"), "bootstrap": { "dataSecretName": "none" }, "infrastructureRef": infrastructure },
    })
}

fn provisioned(last: u8) -> String {
    let addresses = [
        ("InternalIP", format!("198.18.0.{last}")),
        ("InternalIP", format!("198.18.9.{last}")),
        ("Hostname", format!("host-{last}")),
    ];
    json!({ "status": { "phase": "Provisioned", "addresses": addresses.map(|(kind, address)| json!({ "type": kind, "address": address })) } }).to_string()
}

#[test]
fn a_machine_of_a_management_cluster_joins_and_its_deletion_ends_it() {
    let Some(definitions) = definitions() else { return };
    let mut world = Enforced::new("");
    let management = Kubernetes::start(&world.host(7), "");
    management
        .kubectl(&format!(
            "apply --server-side -f {}/machines.yaml -f {}",
            definitions.display(),
            source("deploy/cluster-api/rbac.yaml").display()
        ))
        .assert_success();
    management.kubectl("wait --for condition=established crd --all").assert_success();
    world.site.write("management.conf", &management.kubeconfig("nodeproof", "nodeproof:verifiers"));
    world.site.prepend("cluster_api: {cluster: prod, namespace: default, kubeconfig: management.conf}\ncollection: {interval: 1s}");
    world.site.configure("  - {name: capi, machine_labels: {pool: a}}\n");
    world.install();
    let (site, _verifier) = (&world.site, world.serve());
    let host = |last: u8| {
        Machine::new(
            site,
            &world.host(last),
            &format!("--provider cluster-api --node-name host-{last}"),
        )
    };
    let add = |name: &str, cluster: &str, labels: Value, last: u8| {
        management.apply(&machine(name, cluster, labels)).assert_success();
        management
            .kubectl(&format!(
                "patch machine {name} --subresource status --type merge -p {}",
                provisioned(last)
            ))
            .assert_success();
        host(last)
    };
    let control =
        add("cp-abc", "prod", json!({ "pool": "a", "cluster.x-k8s.io/control-plane": "" }), 12);
    let (other_pool, other_cluster) = (
        add("md-b", "prod", json!({ "pool": "b" }), 13),
        add("md-test", "test", json!({ "pool": "a" }), 14),
    );
    let worker = add("md-a", "prod", json!({ "pool": "a" }), 11);

    worker.join_with_retries().run().assert_success();
    let node = worker.status()["node"].take();
    assert_eq!(
        json!([node["dns_names"], node["addresses"]]),
        json!([["md-a", "host-11"], ["198.18.0.11"]])
    );
    assert_eq!(
        (&site.ledger()[0]["instance"], &worker.status()["node"]["provider_id"]),
        (&json!("cluster-api/md-a"), &json!("lab://md-a"))
    );
    worker.renew().assert_success();
    for refused in [&control, &other_pool] {
        assert_ne!(refused.join().code, Some(0));
        site.refusal("no_group", "group capi wants");
    }
    other_cluster.join().fails(3, "instance_not_found");
    let mut pretender = other_cluster;
    for name in ["md-test", "md-a"] {
        pretender.claim = format!("--provider cluster-api --node-name {name}");
        assert_ne!(pretender.join().code, Some(0));
    }
    assert_eq!(site.ledger().as_array().unwrap().len(), 1);
    assert!(site.run("check").stdout.contains("can read this cluster's Machines"));

    management.kubectl("delete machine md-a").assert_success();
    worker.renew().fails(3, "instance_not_found");
    let successor = Machine::new(
        site,
        &worker.host,
        "--provider cluster-api --node-name unknown-to-the-provider",
    );
    management.apply(&machine("md-next", "prod", json!({ "pool": "a" }))).assert_success();
    management
        .kubectl(&format!(
            "patch machine md-next --subresource status --type merge -p {}",
            provisioned(11)
        ))
        .assert_success();
    successor.join_with_retries().run().assert_success();
    // A Machine counts as gone once it has been missing for two minutes.
    std::thread::sleep(std::time::Duration::from_secs(45));
    wait_until("the deleted Machine's kubelet is denied", || {
        world.kubectl_as(&worker, "get services").code != Some(0)
    });
    world.kubectl_as(&successor, "get services").assert_success();
}

#[test]
fn the_template_is_valid_holds_no_token_and_refuses_an_argument_of_ours() {
    let Some(definitions) = definitions() else { return };
    let host = Lab::new().host("198.18.0.5");
    let (cluster, site) = (Kubernetes::start(&host, ""), Site::init(&host, ""));
    let words = format!(
        "userdata --format cluster-api --agent-url http://{HUB}/agent --agent-sha256 {}",
        "0".repeat(64)
    );
    site.run(&words).fails(2, "issuer: token");
    site.prepend(
        "certificates: {issuer: token}\nkubernetes: {kubeconfig: none.conf, webhooks: {}}",
    );
    site.run(&format!("{words} --kubelet-arg node-ip=198.18.0.9"))
        .fails(2, "nodeproof sets node-ip");
    let template = site.run(&format!("{words} --kubelet-arg max-pods=50")).assert_success();
    cluster
        .kubectl(&format!(
            "apply --server-side -f {}/kubeadmconfigtemplates.yaml",
            definitions.display()
        ))
        .assert_success();
    cluster.kubectl("wait --for condition=established crd --all").assert_success();
    cluster.apply(&template).assert_success();
    let join = cluster.get("kubeadmconfigtemplate workers")["spec"]["template"]["spec"]["joinConfiguration"].take();
    assert_eq!(
        join["discovery"],
        json!({ "file": { "kubeConfigPath": "/etc/kubernetes/nodeproof-discovery.conf" } })
    );
    assert!(join["nodeRegistration"]["kubeletExtraArgs"].to_string().contains("max-pods"));
}

#[test]
#[ignore = "long"]
fn real_kubeadm_joins_by_the_template_s_commands_and_join_configuration() {
    let Some(definitions) = definitions() else { return };
    let world = Kubeadm::new();
    let (control_disk, worker_disk) = (world.machine(5), world.machine(11));
    let control = world.init(&control_disk, "first");
    let agent = std::fs::read(std::env::var("NODEPROOF_DEFAULT_AGENT").unwrap()).unwrap();
    let checksum = nodeproof_protocol::Fingerprint::of(&agent).hex();
    let web = Web::serve(Router::new().fallback(async move || agent.clone()));
    world.site.write("machine.json", &machine("md-a", "prod", json!({})).to_string());
    let spec = control.administer(&format!(
        r#"exec 3>&1 >/dev/null 2>&1; dpkg -i nodeproof_*.deb; nodeproof install; nodeproof enforce
        kubectl apply --server-side -f {definitions} -f {rbac}; kubectl wait --for condition=established crd --all
        kubectl apply -f {machine}; kubectl patch machine md-a --subresource status --type merge -p '{status}'
        echo 'cluster_api: {{cluster: prod, namespace: default}}' >>/etc/nodeproof/nodeproof.yaml; systemctl restart nodeproof
        echo '{{"apiVersion": "nodeproof.io/v1", "kind": "NodeGroup", "metadata": {{"name": "capi"}}, "spec": {{"machine_labels": {{}}}}}}' | kubectl apply -f -
        kubectl wait --for condition=Accepted nodegroup capi
        nodeproof userdata --format cluster-api --group capi --kubelet-arg max-pods=57 --agent-url http://{HUB}:{port}/agent --agent-sha256 {checksum} | kubectl apply -f -
        kubectl get kubeadmconfigtemplate capi -o 'jsonpath={{.spec.template.spec}}' >&3"#,
        definitions = definitions.display(), rbac = source("deploy/cluster-api/rbac.yaml").display(), machine = world.site.path("machine.json").display(), status = provisioned(11), port = web.port,
    ));

    // This is what the bootstrap provider has cloud-init do. It writes plain scalars with no quotes.
    let (spec, worker): (Value, _) =
        (serde_json::from_str(&spec).unwrap(), world.boot(&worker_disk, "host-11"));
    let mut join = spec["joinConfiguration"].clone();
    (join["apiVersion"], join["kind"], join["skipPhases"]) =
        (json!("kubeadm.k8s.io/v1beta4"), json!("JoinConfiguration"), json!(["preflight"]));
    let plain = regex_lite::Regex::new(r#""(nodeproof-[a-z-]+)""#)
        .unwrap()
        .replace_all(&format!("---\n{join:#}"), "$1")
        .into_owned();
    world.site.write("join.yaml", &plain);
    world.site.write("script", spec["files"][0]["content"].as_str().unwrap());
    worker.script(&format!(
        "install -D {} /run/kubeadm/kubeadm-join-config.yaml; install {} {}; systemctl enable kubelet
        {}; kubeadm join --config /run/kubeadm/kubeadm-join-config.yaml",
        world.site.path("join.yaml").display(), world.site.path("script").display(), spec["files"][0]["path"], spec["preKubeadmCommands"][0].as_str().unwrap(),
    ));
    let node = control.administer("for state in create condition=Ready; do kubectl wait --for $state node md-a --timeout 90s >/dev/null; done; kubectl get node md-a -o 'jsonpath={.spec.providerID} {.status.capacity.pods}'");
    assert_eq!(node, "lab://md-a 57");
    assert_eq!(worker.script("systemctl is-active nodeproof-resident").trim(), "active");
}
