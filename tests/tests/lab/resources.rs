//! These tests manage groups and machines with kubectl alone.

use nodeproof_tests::lab::{ACCOUNT, Enforced, FakeAws, FakeInstance, VPC};
use nodeproof_tests::{Daemon, Machine, Run, wait_until};
use serde_json::{Value, json};

/// Returns a cluster whose config has no group and no inventory.
pub fn with_resources() -> Enforced {
    let mut world = Enforced::new("ledger: cluster, resources: true,");
    let config = world.site.read("nodeproof.yaml");
    let without_groups = config
        .split("\ngroups:")
        .next()
        .unwrap()
        .lines()
        .filter(|line| !line.starts_with("inventory:"));
    world.site.write(
        "nodeproof.yaml",
        &String::from_iter(without_groups.map(|line| format!("{line}\n"))),
    );
    std::fs::rename(world.site.path("inventory.yaml"), world.site.path("unused.yaml")).unwrap();
    world.install();
    world
}

#[track_caller]
pub fn apply(world: &Enforced, kind: &str, name: &str, spec: Value) {
    let object = json!({ "apiVersion": "nodeproof.io/v1", "kind": kind, "metadata": { "name": name }, "spec": spec });
    world.cluster.apply(&object).assert_success();
}

/// Returns the condition's message, once it has this status for the object's latest spec.
#[track_caller]
fn wait_for(world: &Enforced, object: &str, kind: &str, status: &str) -> String {
    let find = || {
        let object = world.cluster.get(object);
        let is_it = |one: &&Value| {
            one["type"] == kind
                && one["status"] == status
                && one["observedGeneration"] == object["metadata"]["generation"]
        };
        Some(object["status"]["conditions"].as_array()?.iter().find(is_it)?["message"].to_string())
    };
    wait_until(&format!("{object} has {kind}={status}"), || find().is_some());
    find().unwrap()
}

pub fn list(world: &Enforced, n: u8, group: &str) -> Machine {
    let (name, host) = (format!("worker-{n}"), world.host(10 + n));
    apply(world, "InventoryMachine", &name, json!({ "group": group, "address": host.address }));
    world.site.claimant(&name, &host)
}

fn labels(world: &Enforced) -> String {
    world.cluster.get("node worker-1")["metadata"]["labels"].to_string()
}

fn with_a_node() -> (Enforced, Daemon, Machine) {
    let world = with_resources();
    let (verifier, worker) = (world.serve(), list(&world, 1, "web"));
    assert!(
        wait_for(&world, "inventorymachine worker-1", "Accepted", "False").contains("no group")
    );
    apply(&world, "NodeGroup", "web", json!({ "labels": { "tier": "blue" } }));
    wait_for(&world, "inventorymachine worker-1", "Accepted", "True");
    worker.join().assert_success();
    wait_until("it has registered", || world.register(&worker).code == Some(0));
    (world, verifier, worker)
}

#[test]
fn objects_take_effect_at_once_and_a_broken_one_changes_nothing_even_after_a_restart() {
    let (world, verifier, worker) = with_a_node();
    wait_for(&world, "inventorymachine worker-1", "Joined", "True");
    wait_until("it has its label", || labels(&world).contains("blue"));
    apply(&world, "NodeGroup", "web", json!({ "labels": { "tier": "green" } }));
    wait_until("the label follows", || labels(&world).contains("green"));
    wait_for(&world, "nodegroup web", "Accepted", "True");
    let table = world.cluster.kubectl("get nodeproof").assert_success();
    assert!(
        ["ACCEPTED", "MACHINES", "joined", "198.18.0.11"].iter().all(|word| table.contains(word)),
        "{table}"
    );

    apply(&world, "NodeGroup", "web", json!({ "lables": { "tier": "red" } }));
    apply(
        &world,
        "InventoryMachine",
        "worker-1",
        json!({ "group": "web", "address": "198.18.0.311" }),
    );
    apply(
        &world,
        "InventoryMachine",
        "squatter",
        json!({ "group": "web", "address": "198.18.0.11" }),
    );
    assert!(wait_for(&world, "nodegroup web", "Accepted", "False").contains("lables"));
    for name in ["worker-1", "squatter"] {
        wait_for(&world, &format!("inventorymachine {name}"), "Accepted", "False");
    }
    world.wait_for_event("web", "stays in force");
    assert!(world.site.run("status").stdout.contains("NodeGroup web is not accepted"));
    verifier.stop().assert_success();
    let _verifier = world.serve();
    worker.renew().assert_success();
    list(&world, 2, "web").join_with_retries().run().assert_success();
    assert!(labels(&world).contains("green"));
    assert!(
        world.site.run("audit replay").assert_success().contains("Would change: 0. Not known: 0.")
    );
}

#[test]
fn a_deleted_group_takes_no_new_machine_and_stays_until_its_own_have_moved() {
    let (world, _verifier, worker) = with_a_node();
    let late = list(&world, 2, "web");
    wait_until("it has its finalizer", || {
        world.cluster.get("nodegroup web")["metadata"]["finalizers"].is_array()
    });
    world.cluster.kubectl("delete nodegroup web --wait=false").assert_success();
    assert!(wait_for(&world, "nodegroup web", "DeletionBlocked", "True").contains("worker-1"));
    world.wait_for_event("web", "HasMachines");
    assert_ne!(late.join().code, Some(0));
    world.site.refusal("no_group", "is being deleted");
    worker.renew().assert_success();

    apply(&world, "NodeGroup", "other", json!({}));
    world.cluster.kubectl("delete inventorymachine worker-2").assert_success();
    list(&world, 1, "other");
    wait_until("it has moved", || {
        worker.renew().code == Some(0) && worker.status()["node"]["group"] == "other"
    });
    wait_until("the group is gone", || {
        world.cluster.kubectl("get nodegroup web").stderr.contains("not found")
    });
    world.kubectl_as(&worker, "get services").assert_success();
}

#[test]
fn a_deleted_machine_is_removed_like_one_that_left_the_inventory_file() {
    let (world, _verifier, worker) = with_a_node();
    // A group's last machine would be held for confirmation.
    let other = list(&world, 2, "web");
    other.join_with_retries().run().assert_success();
    world.register(&other).assert_success();
    world.cluster.kubectl("delete inventorymachine worker-1").assert_success();
    wait_until("it cannot renew", || worker.renew().code != Some(0));
    wait_until("it is removed", || world.site.ledger()[0]["state"] == "removed");
}

#[test]
fn a_cloud_group_takes_its_first_instance_with_no_restart_and_a_tie_needs_a_priority() {
    let (mut world, aws) = (with_resources(), FakeAws::start());
    world.site.configure("groups:\n");
    aws.serve_site(&mut world.site, "");
    let config = world.site.read("nodeproof.yaml");
    let (before, group) = config.split_once("groups:\n").unwrap();
    world
        .site
        .write("nodeproof.yaml", &format!("{before}{}", &group[group.find("\naws:").unwrap()..]));
    let (_verifier, host) = (world.serve(), world.host(21));
    let instance = aws.launch(1, FakeInstance::at(host.address));
    let worker = instance.machine(&world.site, &host);
    let conditions = json!({ "account": ACCOUNT, "region": "eu-west-1", "vpc": VPC, "auto_scaling_group": "workers" });
    for name in ["one", "other"] {
        apply(&world, "NodeGroup", name, json!({ "aws": conditions }));
        wait_for(&world, &format!("nodegroup {name}"), "Accepted", "True");
    }
    assert_ne!(worker.join().code, Some(0));
    world.site.refusal("no_group", "both group one and group other");
    apply(&world, "NodeGroup", "other", json!({ "aws": conditions, "priority": 1 }));
    wait_for(&world, "nodegroup other", "Accepted", "True");
    worker.join().assert_success();
    assert_eq!(worker.status()["node"]["group"], "other");
}

#[test]
fn objects_still_take_effect_while_the_file_is_broken() {
    let (world, mut verifier, _worker) = with_a_node();
    world.site.configure("no_such_key: 1\n");
    assert!(world.site.reload(&mut verifier).unwrap_err().contains("no_such_key"));
    apply(&world, "NodeGroup", "web", json!({ "labels": { "tier": "green" } }));
    wait_until("the label follows", || labels(&world).contains("green"));
}

#[test]
fn a_deleted_enforcement_object_stays_in_force_and_one_that_no_verifier_has_loaded_is_reported() {
    let world = with_resources();
    let verifier = world.serve();
    apply(&world, "Enforcement", "cluster", json!({ "unadopted_nodes": "allow" }));
    wait_for(&world, "enforcement cluster", "Accepted", "True");
    world.cluster.kubectl("delete enforcement cluster --wait=false").assert_success();
    assert!(
        wait_for(&world, "enforcement cluster", "DeletionBlocked", "True")
            .contains("stays in force")
    );
    assert!(!world.site.run("status").stdout.contains("has loaded the latest"));

    verifier.stop().assert_success();
    apply(&world, "Enforcement", "cluster", json!({ "unadopted_nodes": "deny" }));
    assert!(world.site.run("status").stdout.contains("no verifier has loaded the latest"));
}
