//! Replicas agree with each other, and a command anywhere sees all of them.

use nodeproof_tests::lab::Enforced;
use nodeproof_tests::{Finished, Run, wait_until};
use serde_json::json;

use crate::resources::{apply, list, with_resources};

/// Runs a command on a host that has only this kubeconfig.
fn from_a_laptop(world: &Enforced, kubeconfig: &str, words: &str) -> Finished {
    let mut command = world.site.host.command(nodeproof_tests::binary("nodeproof"));
    command
        .env("HOME", world.cluster.path("home"))
        .env("KUBECONFIG", world.cluster.path(kubeconfig))
        .words(words)
        .run()
}

#[test]
fn replicas_with_different_configs_follow_the_newer_one_and_status_says_so() {
    let mut world = Enforced::new("ledger: cluster,");
    world.site.configure_workers("labels: {tier: blue}");
    world.install();
    let worker = world.worker(1);
    let (first, second) = (&world.site, &world.site.replica_with_keys(&world.host(6)));
    let (mut one, mut other) = (first.serve_ready(), second.serve_ready());
    worker.join().assert_success();
    wait_until("it has registered", || world.register(&worker).code == Some(0));
    let node = || world.cluster.get("node worker-1")["metadata"].take();
    let follows = |site: &nodeproof_tests::Site, verifier, label: &str| {
        site.edit("nodeproof.yaml", "tier: blue", &format!("tier: {label}"));
        site.reload(verifier).unwrap();
        wait_until(&format!("the label is {label}"), || {
            node()["labels"].to_string().contains(label)
        });
        wait_until("status says so", || first.run("status").stdout.contains("has an older policy"));
        std::thread::sleep(std::time::Duration::from_secs(2));
        let settled = node();
        std::thread::sleep(std::time::Duration::from_secs(3));
        assert!(node() == settled && settled["labels"].to_string().contains(label), "{settled}");
    };
    follows(second, &mut other, "green");
    follows(first, &mut one, "amber");
    second.write("nodeproof.yaml", &first.read("nodeproof.yaml"));
    second.reload(&mut other).unwrap();
    wait_until("they agree", || !first.run("status").stdout.contains("older policy"));
}

#[test]
fn a_lost_host_s_records_stay_and_a_viewer_reads_them_but_changes_nothing() {
    let mut world = Enforced::new("ledger: cluster,");
    world.install();
    let (worker, _waiting) = (world.worker(1), world.worker(2));
    let (lost, second) = (&world.site, &world.site.replica_with_keys(&world.host(6)));
    let (verifier, _other) = (lost.serve_ready(), second.serve_ready());
    worker.join().assert_success();
    assert_ne!(lost.claimant("worker-2", &world.host(66)).join().code, Some(0));
    lost.run("nodes revoke worker-1 --note stolen");
    let explained =
        |finished: Finished| ["joined", "stolen"].iter().all(|word| finished.stdout.contains(word));
    wait_until("the other replica knows", || explained(second.run("audit explain worker-1")));

    world.cluster.write("viewer.conf", &world.cluster.kubeconfig("alice", "nodeproof:viewers"));
    world.cluster.write("nobody.conf", &world.cluster.kubeconfig("bob", "others"));
    let viewer = |words: &str| from_a_laptop(&world, "viewer.conf", words);
    wait_until("the listing has the refusal", || {
        viewer("nodes list").stdout.contains("callback_unreachable")
    });
    assert!(explained(viewer("audit explain worker-1")));
    assert_eq!(viewer("audit query --event started --json").json().as_array().unwrap().len(), 2);
    viewer(&format!("audit report --out {}", second.path("report.html").display()))
        .assert_success();
    assert!(second.read("report.html").contains("worker-1"));
    viewer("audit verify").assert_success();
    assert_eq!(viewer("status --json").stdout.matches("\"policy\"").count(), 2);
    assert_ne!(viewer("nodes reinstate worker-1").code, Some(0));
    assert_eq!(second.ledger()[0]["state"], "revoked");
    let denied = from_a_laptop(&world, "nobody.conf", "audit explain worker-1");
    assert!(denied.code != Some(0) && !explained(denied));

    // Even with the host and the copy in the cluster gone, the other host has the records.
    let mirror = || {
        second.host.command("grep").words("-r stolen").arg(second.path("audit/replicas")).run().code
            == Some(0)
    };
    wait_until("the other host has them on its disk", mirror);
    // The verifiers list the copy every few seconds, which must not read all of it from etcd.
    let lists = |metric| world.cluster.metric(metric, &["auditchunks"]);
    let (from_etcd, from_cache) =
        (lists("apiserver_storage_list_total"), lists("apiserver_cache_list_total"));
    wait_until("they have listed it again", || {
        lists("apiserver_cache_list_total") > from_cache + 1
    });
    assert_eq!(lists("apiserver_storage_list_total"), from_etcd);
    drop(verifier);
    std::fs::remove_dir_all(lost.path("audit")).unwrap();
    world.cluster.kubectl("delete auditchunks --all").assert_success();
    assert!(explained(second.run("audit explain worker-1")));
}

#[test]
fn enforce_names_each_node_that_it_would_shut_out_and_changes_nothing_until_there_is_none() {
    let world = with_resources();
    apply(&world, "NodeGroup", "workers", json!({}));
    let (_verifier, _revocation) = (world.serve(), world.follow());
    let run = |words: &str| from_a_laptop(&world, "super-admin.conf", words);
    run("enforce --off").assert_success();
    wait_until("it only audits", || {
        let status = run("status").stdout;
        status.contains(" audit ") && !status.contains("another mode")
    });
    let worker = list(&world, 1, "workers");
    worker.join_with_retries().run().assert_success();
    wait_until("it has registered", || world.register(&worker).code == Some(0));
    for name in ["old-1", "old-2"] {
        world
            .cluster
            .apply(&json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name } }))
            .assert_success();
    }

    let refused = run("enforce");
    assert_eq!(refused.code, Some(1));
    let named = refused.stdout.lines().filter_map(|line| line.split_once(" would be shut out"));
    assert_eq!(Vec::from_iter(named.map(|(name, _)| name)), ["old-1", "old-2"], "{refused:?}");
    assert_eq!(world.cluster.get("enforcement cluster")["spec"]["mode"], "audit");
    let status = run("status");
    assert!(
        status.code == Some(1) && status.stdout.contains("not adopted: old-1, old-2"),
        "{status:?}"
    );

    run("enforce --allow-unadopted").assert_success();
    assert_eq!(run("status").code, Some(1));
    world.cluster.kubectl("delete node old-1 old-2").assert_success();
    let printed = run("enforce").assert_success();
    assert!(printed.contains("is protected"), "{printed}");
    world.kubectl_as(&worker, "get services").assert_success();
    let intruder = world.cluster.certify_node("intruder");
    world.cluster.kubectl_as(&intruder, "get services").fails(1, "not_admitted");

    world
        .cluster
        .kubectl("delete validatingadmissionpolicybinding nodeproof-approvals")
        .assert_success();
    let status = run("status");
    assert!(status.code == Some(1) && status.stdout.contains("nodeproof-approvals"), "{status:?}");
}
