//! These tests cover machines that leave their provider or their group.

use nodeproof_tests::lab::{Enforced, FakeAws, FakeInstance};
use nodeproof_tests::{Machine, Run, wait_until};
use serde_json::json;

fn list_only(world: &Enforced, workers: &[u8]) {
    let rows = workers
        .iter()
        .map(|n| json!({ "name": format!("worker-{n}"), "address": format!("198.18.0.1{n}") }));
    world.site.write("inventory.yaml", &json!({ "nodes": Vec::from_iter(rows) }).to_string());
}

fn reads(world: &Enforced, machine: &Machine) -> bool {
    world.kubectl_as(machine, "get services").code == Some(0)
}

#[test]
fn a_machine_that_leaves_the_inventory_is_out_and_an_emptied_one_empties_nothing() {
    let mut world = Enforced::new("ledger: cluster,");
    world.install();
    let (Enforced { site, cluster, .. }, verifier, _followers) =
        (&world, world.serve(), world.follow());
    let workers = [1, 2, 3].map(|n| world.worker(n));
    for worker in &workers {
        worker.join().assert_success();
        world.register(worker).assert_success();
    }

    cluster.kubectl("delete node worker-1").assert_success();
    list_only(&world, &[2, 3]);
    world.register(&workers[0]).fails(1, "no longer lists it");
    site.wait_for_record("listing_changed", json!({ "node": "worker-1", "action": "removed" }));
    wait_until("it is on the deny list", || {
        cluster.read("authorization.yaml").contains("worker-1")
    });
    verifier.stop().assert_success();
    wait_until("it is out", || !reads(&world, &workers[0]));

    list_only(&world, &[]);
    let _verifier = world.serve();
    for node in ["worker-2", "worker-3"] {
        site.wait_for_record("listing_changed", json!({ "node": node, "action": "held" }));
    }
    world.wait_for_event("worker-3", "NodeproofRemovalHeld");
    site.run("check").fails(1, "nodes remove --held");
    assert!(reads(&world, &workers[1]) && reads(&world, &workers[2]));

    list_only(&world, &[1, 2]);
    wait_until("the listed ones are back", || {
        reads(&world, &workers[0])
            && site.run("nodes show worker-2 --json").json()["state"] == "joined"
    });
    site.run("nodes remove --held").assert_success();
    assert_eq!(workers.each_ref().map(|one| reads(&world, one)), [true, true, false]);
    site.run("nodes remove --held").fails(1, "no removal is held");
}

#[test]
fn an_instance_that_its_cloud_has_ended_is_out_with_no_verifier() {
    let mut world = Enforced::new("");
    let aws = FakeAws::start();
    aws.serve_site(&mut world.site, "");
    world.site.prepend("collection: {interval: 1s}");
    world.install();
    let (verifier, _followers, host) = (world.serve(), world.follow(), world.host(21));
    let instance = aws.launch(1, FakeInstance::at(host.address));
    let machine = instance.machine(&world.site, &host);
    machine.join().assert_success();
    assert!(reads(&world, &machine));
    aws.edit(&instance, |instance| instance.state = "terminated");
    wait_until("it is on the deny list", || {
        world.cluster.read("authorization.yaml").contains(&instance.instance_id)
    });
    verifier.stop().assert_success();
    wait_until("it is out", || !reads(&world, &machine));
}

#[test]
fn a_machine_that_moves_gets_its_new_group_s_taints_with_its_labels_and_taints_follow_the_config() {
    let mut world = Enforced::new("");
    world.site.configure(
        "  - {name: pci, taints: ['pci=1:NoSchedule'], startup_taints: ['new=1:NoSchedule']}\n",
    );
    world.install();
    let (Enforced { site, cluster, .. }, verifier, worker) =
        (&world, world.serve(), world.worker(1));
    let taints = |node: &serde_json::Value| {
        let all = node["spec"]["taints"].as_array().unwrap().iter();
        Vec::from_iter(all.filter_map(|taint| {
            Some(format!("{}={}", taint["key"].as_str()?, taint["value"].as_str()?))
        }))
    };
    worker.join().assert_success();
    world.register(&worker).assert_success();
    cluster.kubectl("taint node worker-1 own=1:NoExecute").assert_success();
    let _resident = worker.agent("renew --resident --interval 1s").start();

    site.append("inventory.yaml", "    group: pci\n");
    let mut node = json!(null);
    wait_until("it has the group's label", || {
        node = cluster.get("node worker-1");
        node["metadata"]["labels"]["node-restriction.kubernetes.io/group"] == "pci"
    });
    assert_eq!(taints(&node), ["own=1", "pci=1"]);
    wait_until("that is noted", || {
        site.run("nodes show worker-1 --json").json()["tainted"]["taints"][0]["key"] == "pci"
    });

    verifier.stop().assert_success();
    site.edit("nodeproof.yaml", "pci=1:", "card=2:");
    let _verifier = world.serve();
    wait_until("the taint has changed", || {
        taints(&cluster.get("node worker-1")) == ["own=1", "card=2"]
    });
    cluster.kubectl("delete node worker-1").assert_success();
    world.register(&worker).assert_success();
    assert_eq!(taints(&cluster.get("node worker-1")), ["card=2", "new=1"]);
}
