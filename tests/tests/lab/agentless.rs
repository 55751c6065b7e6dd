//! These tests approve the serving requests of nodes that joined without nodeproof.

use nodeproof_tests::lab::{Enforced, FakeAws, FakeInstance, Kubernetes, Lab};
use nodeproof_tests::{Run, Site};
use serde_json::json;

/// Registers a Node as its kubelet would, and returns the flags that authenticate as it.
fn stock_node(cluster: &Kubernetes, name: &str, provider_id: &str) -> String {
    let caller = Kubernetes::pem(&cluster.certify_node(name));
    cluster.create_with(&caller, &json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name }, "spec": { "providerID": provider_id } })).assert_success();
    caller
}

#[test]
fn an_agentless_node_gets_its_own_machine_s_addresses_whatever_provider_id_it_claims() {
    let lab = Lab::new();
    let host = lab.host("198.18.0.5");
    let (mut cluster, mut site, aws) =
        (Kubernetes::start(&host, ""), Site::init(&host, ""), FakeAws::start());
    cluster.start_controllers("");
    site.list("worker-1", &lab.host("198.18.0.11"));
    aws.serve_site(&mut site, "");
    let _instances = [(1, "198.18.0.21"), (2, "198.18.0.22")]
        .map(|(number, address)| aws.launch(number, FakeInstance::at(address)));
    let [own, other] = [1, 2].map(|number| FakeAws::identity(number).0);
    let config = site.read("nodeproof.yaml");
    site.write(
        "nodeproof.yaml",
        &format!(
            "kubernetes: {{agentless: true, kubeconfig: {}}}\n{config}",
            cluster.path("super-admin.conf").display()
        ),
    );
    ["join-ca.crt", "join-ca.key", "cluster-ca.crt", "cluster-ca.key"]
        .iter()
        .for_each(|file| std::fs::remove_file(site.path(file)).unwrap());
    let mut verifier = site.command("serve").start();
    verifier.wait_for("approving");
    let ask = |caller: &str, node: &str, names: &[&str]| {
        cluster.outcome(&cluster.request(caller, node, names)).map(drop)
    };

    let worker = stock_node(&cluster, "worker-1", &format!("aws:///eu-west-1a/{other}"));
    assert_eq!(ask(&worker, "worker-1", &["worker-1", "198.18.0.11"]), Ok(()));
    for names in [&["198.18.0.22"][..], &["worker-1", "198.18.0.5"], &["kubernetes.default"]] {
        assert!(
            ask(&worker, "worker-1", names).unwrap_err().contains("unverified_address"),
            "{names:?}"
        );
    }
    let thief = stock_node(&cluster, "thief", &format!("aws:///eu-west-1a/{other}"));
    assert!(ask(&thief, "thief", &["198.18.0.22"]).unwrap_err().contains("unknown_machine"));
    assert_eq!(
        ask(
            &stock_node(&cluster, &own, &format!("aws:///eu-west-1a/{own}")),
            &own,
            &["198.18.0.21"]
        ),
        Ok(())
    );

    site.wait_for_record(
        "approved",
        json!({ "node": "worker-1", "instance": "inventory/worker-1", "agentless": true }),
    );
    site.wait_for_record("denied", json!({ "node": "thief", "reason": "unknown_machine" }));
    assert_eq!(site.records("approved").len(), 2);
    verifier.stop().assert_success();
    site.run("audit verify").assert_success();
}

#[test]
fn a_full_verifier_keeps_approving_only_an_agentless_node_until_it_takes_the_agent() {
    let mut world = Enforced::new("mode: audit,");
    world.install();
    world.cluster.start_controllers("");
    let (_worker, _verifier) = (world.worker(1), world.serve());
    let agentless = |name: &str| {
        let caller = stock_node(&world.cluster, name, "");
        world
            .cluster
            .kubectl(&format!(
                "label node {name} node-restriction.kubernetes.io/attestation=agentless"
            ))
            .assert_success();
        caller
    };
    let (caller, _not_joined) = (agentless("worker-1"), world.worker(2));
    world.cluster.request(
        &stock_node(&world.cluster, "worker-2", ""),
        "worker-2",
        &["198.18.0.12"],
    );
    world.cluster.outcome(&world.cluster.request(&caller, "worker-1", &["198.18.0.11"])).unwrap();
    world.site.wait_for_record("approved", json!({ "agentless": true }));

    world.site.append(
        "inventory.yaml",
        &format!(
            "  - {{name: worker-3, address: 198.18.0.13, endorsement_key: 'sha256:{}'}}\n",
            "0".repeat(64)
        ),
    );
    let with_tpm = agentless("worker-3");
    world.cluster.request(&with_tpm, "worker-3", &["worker-3"]);
    world.cluster.outcome(&world.cluster.request(&caller, "worker-1", &["worker-1"])).unwrap();
    assert!(world.site.records("approved").iter().all(|approved| approved["node"] == "worker-1"));
}
