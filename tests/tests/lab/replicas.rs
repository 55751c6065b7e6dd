//! These tests keep the ledger in the cluster.

use std::time::Duration;

use nix::sys::signal::Signal;
use nodeproof_decision::Lock;
use nodeproof_kubernetes::Cluster;
use nodeproof_ledger::Ledger;
use nodeproof_ledger::cluster::InCluster;
use nodeproof_ledger::plan::{self, Change};
use nodeproof_tests::fixtures;
use nodeproof_tests::lab::fleet::{Fleet, Member};
use nodeproof_tests::lab::{ACCOUNT, Enforced, FakeAws, FakeInstance};
use nodeproof_tests::{Daemon, Machine, Run, Site, wait_until};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

const IN_CLUSTER: &str = "ledger: cluster,";
const BY_DNS_NAME: &str = "node_name: private_dns_name";

/// Starts both joins at once, and returns which of them succeeded.
fn race(machines: [&Machine; 2]) -> Vec<bool> {
    let start = |machine: &Machine| {
        machine.agent(&format!("join {} --timeout 3s", machine.join_flags())).start()
    };
    machines.map(start).into_iter().map(|agent| agent.wait().code == Some(0)).collect()
}

fn count(sites: [&Site; 2], event: &str) -> usize {
    sites.iter().map(|site| site.records(event).len()).sum()
}

#[test]
fn replicas_that_race_admit_one_key_for_an_instance_and_one_instance_for_a_name() {
    const ROUNDS: u8 = 6;
    let mut world = Enforced::new(IN_CLUSTER);
    let aws = FakeAws::start();
    aws.serve_site(&mut world.site, BY_DNS_NAME);
    world.issue_by("csr", "");
    let (cert, key) = (world.site.path("join-ca.crt"), world.site.path("join-ca.key"));
    world.site.prepend("join_ca: {secret: nodeproof-join-ca}");
    world.install_rbac();
    world.site.run("check").fails(2, "create secret tls nodeproof-join-ca");
    let create = format!(
        "-n kube-system create secret tls nodeproof-join-ca --cert {} --key {}",
        cert.display(),
        key.display()
    );
    world.cluster.kubectl(&create).assert_success();
    world.install();
    world.cluster.start_controllers("");

    // The second replica has no key and no state. It calls back on another port, so that one host
    // can run two agents.
    let hosts: Vec<_> = (1..=ROUNDS).map(|n| world.worker(n).host).collect();
    let (first, second) = (&world.site, &world.site.replica(&world.host(6)));
    second.edit("nodeproof.yaml", "port: 3987", "port: 3986");
    let _verifiers = (first.serve_ready(), second.serve_ready());

    for (n, host) in (1..).zip(&hosts) {
        let rivals = [first, second].map(|site| site.claimant(&format!("worker-{n}"), host));
        let won = race([&rivals[0], &rivals[1]]);
        assert_ne!(won[0], won[1], "round {n}");

        let rivals = [(first, 2 * n), (second, 2 * n + 1)].map(|(site, id)| {
            let host = world.host(100 + id);
            let instance = aws.launch(
                id.into(),
                FakeInstance {
                    private_dns_name: format!("shared-{n}"),
                    ..FakeInstance::at(host.address)
                },
            );
            (instance.machine(site, &host), instance)
        });
        let won = race([&rivals[0].0, &rivals[1].0]);
        assert_ne!(won[0], won[1], "round {n}");
        // The first replica's webhook knows the winner, whichever replica it joined through.
        world.register(&rivals[usize::from(won[1])].0).assert_success();
    }
    assert_eq!(count([first, second], "joined"), 2 * usize::from(ROUNDS));
    assert_eq!(
        world.cluster.get("csr")["items"],
        json!([]),
        "no loser's request was left to be signed"
    );

    let table = world
        .cluster
        .kubectl("get nodeidentities --field-selector spec.node=worker-1")
        .assert_success();
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row[..5], ["worker-1.inventory", "worker-1", "joined", "workers", "198.18.0.11"]);
    assert_eq!(second.ledger(), first.ledger());
}

#[test]
fn a_first_join_costs_two_requests_and_a_renewal_one_and_a_watch_that_lags_refuses_nobody() {
    let (mut world, aws) =
        (Enforced::new("ledger: cluster, unadopted_nodes: deny,"), FakeAws::start());
    aws.serve_site(&mut world.site, "");
    world.install();
    let (first, second) = (&world.site, &world.site.replica_with_keys(&world.host(6)));
    let (fleet, _verifiers) =
        (Fleet::of(&[first, second]), (first.serve_ready(), second.serve_ready()));
    let (runtime, member) = (Runtime::new().unwrap(), Member::launch(&aws, 1, 1));
    let count = |resource: &str, verb: &str| {
        world
            .cluster
            .request_count(&[&format!("resource=\"{resource}\""), &format!("verb=\"{verb}\"")])
    };
    let counts = || {
        [
            ("nodeidentities", "GET"),
            ("nodes", "GET"),
            ("nodenames", "POST"),
            ("nodeidentities", "POST"),
            ("nodeidentities", "PUT"),
        ]
        .map(|(resource, verb)| count(resource, verb))
    };
    let reads = counts();
    runtime.block_on(fleet.try_join(&member, first.server)).unwrap();
    assert_eq!(counts(), [reads[0], reads[1], 1, 1, 0]);
    runtime.block_on(fleet.try_join(&member, second.server)).unwrap();
    assert_eq!(counts(), [reads[0], reads[1], 1, 1, 1]);

    // Each of these ends while the other replica has only just written the record.
    for _ in 0..20 {
        runtime.block_on(async {
            let (mut one, node) = fleet.claim(&member, first.server).await.unwrap();
            let (mut other, _) = fleet.claim(&member, second.server).await.unwrap();
            one.finish(&node).await.unwrap();
            other.finish(&node).await.unwrap();
        });
    }
    let (mut late, node) = runtime.block_on(fleet.claim(&member, second.server)).unwrap();
    first.run(&format!("nodes revoke {}", node.name));
    assert_eq!(
        runtime.block_on(late.finish(&node)).unwrap_err().refusal().unwrap().reason,
        "revoked"
    );
}

#[test]
fn replicas_divide_signing_requests_and_take_up_those_of_one_that_is_lost() {
    let mut world = Enforced::new(IN_CLUSTER);
    world.install();
    world.cluster.start_controllers("");
    let worker = world.worker(1);
    let (first, second) = (&world.site, &world.site.replica_with_keys(&world.host(6)));
    let (_verifier, mut other) = (first.serve_ready(), second.serve_ready());
    worker.join().assert_success();
    let ask = || {
        let requests =
            [(); 6].map(|()| world.cluster.request(&worker.caller(), "worker-1", &["worker-1"]));
        requests.iter().for_each(|request| drop(world.cluster.outcome(request).unwrap()));
    };
    wait_until("both are ready", || {
        let all = world.cluster.get("verifiers");
        all["items"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|one| one["spec"]["report"]["state"] == "ready")
            .count()
            == 2
    });
    ask();
    other.signal(Signal::SIGKILL);
    ask();
    assert!(count([first, second], "approved") >= 12);
    wait_until("each certificate is allowed", || count([first, second], "issued") >= 12);
}

#[test]
fn a_swap_from_a_stale_watch_fails() {
    let mut world = Enforced::new(IN_CLUSTER);
    world.install();
    let (joined, _new, _verifier) = (world.worker(1), world.worker(2), world.serve());
    joined.join().assert_success();
    let _ = nodeproof_system::tls::crypto_provider().install_default();
    // This runtime, and so the watch, runs only inside `block_on`.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let ledger: Box<dyn Ledger> = runtime.block_on(async {
        let cluster =
            Cluster::connect(Some(&world.cluster.path("verifier.conf")), None).await.unwrap();
        let ledger = InCluster::new(&cluster, &world.site.settings().cluster);
        ledger.watch(Default::default());
        Box::new(ledger)
    });
    let watched = |name: &str| {
        ledger.watched_join(&format!("inventory/{name}").parse().unwrap(), &name.parse().unwrap())
    };
    let catch_up =
        || runtime.block_on(async { tokio::time::sleep(Duration::from_millis(50)).await });
    wait_until("the watch is live", || {
        catch_up();
        watched("worker-1").is_some()
    });
    assert!(
        ledger
            .watched_join(&"inventory/rival".parse().unwrap(), &"worker-1".parse().unwrap())
            .is_none()
    );

    let (registered, _) = watched("worker-1").unwrap();
    world.site.run("nodes revoke worker-1 worker-2");
    for (name, (record, lock)) in
        ["worker-1", "worker-2"].map(|name| (name, watched(name).unwrap()))
    {
        assert!(record.value.revocation.is_none());
        let change = Change {
            instance: format!("inventory/{name}").parse().unwrap(),
            from: record.revision,
            to: registered.value.clone(),
        };
        let swaps = plan::join(change, vec![(Lock::Name(name.parse().unwrap()), lock)]);
        assert_eq!(
            runtime.block_on(ledger.swap(swaps)),
            Err(nodeproof_ledger::Error::Conflict),
            "{name}"
        );
    }
}

#[test]
fn an_embedded_ledger_moves_into_the_cluster_whole_and_is_never_replaced_by_an_empty_one() {
    let world = Enforced::new("");
    let site = &world.site;
    world.install_rbac();
    let verifier = world.serve();
    let [joined, revoked, forgotten] = [1, 2, 3].map(|n| world.worker(n));
    for machine in [&joined, &revoked, &forgotten] {
        machine.join().assert_success();
    }
    for order in ["revoke worker-2 --note 'é\"", "forget worker-3", "revoke inventory/never-joined"]
    {
        site.run(&format!("nodes {order}")).assert_success();
    }
    let (before, old_config) = (site.ledger(), site.read("nodeproof.yaml"));

    site.run("ledger migrate").fails(2, "kubernetes.ledger: cluster");
    site.edit("nodeproof.yaml", "kubernetes: {", "kubernetes: {ledger: cluster,");
    site.run("nodes list").fails(3, "nodeproof manifests");
    world.install_rbac();
    site.run("ledger migrate").fails(2, "stop it first");
    site.run("ledger create").fails(2, "would be lost");
    verifier.stop().assert_success();
    let verifier = site.serve();
    revoked.renew().fails(3, "unavailable");
    site.refusal("unavailable", "nodeproof ledger migrate");
    verifier.stop().assert_success();

    // An interrupted migration may have left such objects.
    let spec = json!({ "formatVersion": 1, "instance": "inventory/stray", "record": { "certificates": [] } });
    let stray = |name| json!({ "apiVersion": "nodeproof.io/v1", "kind": "NodeIdentity", "metadata": { "name": name }, "spec": spec });
    world.cluster.apply(&stray("stray.inventory")).assert_success();
    world.cluster.apply(&stray("worker-2.inventory")).assert_success();
    site.replica(&world.host(6)).run("ledger create").fails(2, "part of a ledger");
    assert_eq!(site.run("ledger migrate --json").json()["records"], 4);
    assert!(site.run("ledger migrate").assert_success().contains("already"));
    assert_eq!(site.ledger(), before);
    assert_eq!(world.cluster.get("nodenames")["items"].as_array().unwrap().len(), 4);

    let verifier = world.serve();
    joined.renew().assert_success();
    revoked.renew().fails(1, "revoked");
    site.claimant("worker-1", &joined.host).join().fails(1, "identity_conflict");

    // An object that is unreadable, or belongs to another instance, must not count as an empty
    // record.
    world.cluster.apply(&stray("worker-2.inventory")).assert_success();
    revoked.renew().fails(3, "unavailable");
    world
        .cluster
        .kubectl(r#"patch nid worker-1.inventory --type merge -p {"spec":{"formatVersion":2}}"#)
        .assert_success();
    joined.renew().fails(3, "unavailable");
    site.refusal("unavailable", "newer release");
    verifier.stop().assert_success();

    site.edit("nodeproof.yaml", "lab.k8s.local", "another");
    site.run("nodes list").fails(3, "is for lab.k8s.local");
    site.write("nodeproof.yaml", &old_config);
    site.run("serve").fails(2, "moved into the cluster");
}

#[test]
#[ignore = "long"]
fn only_records_of_instances_that_the_cloud_calls_gone_are_collected() {
    let mut world = Enforced::new(IN_CLUSTER);
    let aws = FakeAws::start();
    aws.serve_site(&mut world.site, "");
    world.site.prepend("collection: {interval: 1s}\ncertificates: {lifetime: 25s}");
    world.install();
    let (site, _verifier) = (&world.site, world.serve());
    let [terminated, revoked, stopped, silent] = [1, 2, 3, 4].map(|n| {
        let host = world.host(100 + n);
        let instance = aws.launch(n.into(), FakeInstance::at(host.address));
        let machine = instance.machine(site, &host);
        machine.join().assert_success();
        (instance, machine)
    });
    let (inventory, unlisted) = (site.read("inventory.yaml"), world.worker(1));
    unlisted.join().assert_success();
    site.write("inventory.yaml", &inventory);
    world.register(&terminated.1).assert_success();
    site.run(&format!("nodes revoke {}", revoked.0.instance_id)).assert_success();

    aws.state().throttling = true;
    aws.edit(&terminated.0, |instance| instance.state = "terminated");
    aws.edit(&revoked.0, |instance| instance.state = "terminated");
    aws.edit(&stopped.0, |instance| instance.state = "stopped");
    aws.state().instances.remove(&silent.0.instance_id);
    let calls = aws.state().batches.len();
    wait_until("look-ups have failed", || aws.state().batches.len() >= calls + 3);
    assert_eq!(site.records("collected"), [] as [Value; 0]);

    aws.state().throttling = false;
    for (instance, _) in [&terminated, &revoked] {
        site.wait_for_record("collected", json!({ "instance": instance.claim() }));
    }
    wait_until("a collected node is denied, and not taken for an unadopted one", || {
        world.kubectl_as(&terminated.1, "get services").stderr.contains("not_admitted")
    });
    let states = || {
        let nodes = site.ledger();
        nodes
            .as_array()
            .unwrap()
            .iter()
            .map(|node| (node["state"].to_string(), node["pin"].is_object()))
            .collect::<Vec<_>>()
    };
    let state = |name: &str, is_pinned| (format!("{name:?}"), is_pinned);
    let left = [
        state("removed", true),
        state("revoked", false),
        state("expired", true),
        state("expired", true),
    ];
    wait_until("every certificate has expired", || states().ends_with(&left[1..]));
    let calls = aws.state().batches.len();
    wait_until("rounds have passed", || aws.state().batches.len() >= calls + 3);
    assert_eq!(states().len(), 5, "a name is kept while its Node is there");
    world.cluster.kubectl(&format!("delete node {}", terminated.0.instance_id)).assert_success();
    wait_until("the record has gone with its last certificate", || states() == left);
    wait_until("its name has gone too", || {
        world.cluster.get("nodenames")["items"].as_array().unwrap().len() == 4
    });

    // An instance that is not found counts as gone after two minutes, and only if the verifier's
    // credentials are for the right account.
    aws.state().own_account = "999999999999";
    wait_until("the verifier has asked whose its credentials are", || aws.state().own_checks >= 3);
    assert_eq!(site.records("collected").len(), 2);
    aws.state().own_account = ACCOUNT;
    site.wait_for_record("collected", json!({ "instance": silent.0.claim() }));
    wait_until("the stopped and the unlisted stay", || {
        states() == left[..2].iter().chain(&left[3..]).cloned().collect::<Vec<_>>()
    });
}

#[test]
#[ignore = "long"]
fn with_the_api_server_down_a_join_waits_and_then_succeeds() {
    let mut world = Enforced::new(IN_CLUSTER);
    world.issue_by("token", "");
    world.install();
    let (first, second, verifier) = (world.worker(1), world.worker(2), world.serve());
    let waiting = |machine: &Machine| -> Daemon {
        let mut agent = machine.join_with_retries().start();
        agent.wait_for("unavailable");
        assert!(!machine.path("etc").exists());
        agent
    };

    world.cluster.signal_api(Signal::SIGSTOP);
    let agent = waiting(&first);
    world.cluster.signal_api(Signal::SIGCONT);
    agent.wait().assert_success();

    // A verifier can also start before its API server, as in a cold start of the cluster.
    world.cluster.crash_api();
    wait_until("the verifier knows", || world.site.readiness() != "ok");
    verifier.stop().assert_success();
    let _verifier = world.site.serve();
    let agent = waiting(&second);
    world.cluster.start_api();
    agent.wait().assert_success();

    assert_eq!(world.site.records("joined").len(), 2);
    for kind in ["nodeidentities", "nodenames", "secrets -n kube-system"] {
        assert_eq!(world.cluster.get(kind)["items"].as_array().unwrap().len(), 2, "{kind}");
    }
}

#[test]
fn a_ledger_that_version_1_left_in_the_cluster_opens_whole() {
    let world = Enforced::new("ledger: cluster,");
    world.install_rbac();
    world.cluster.apply(&fixtures::json("cluster.json")).assert_success();
    fixtures::assert_ledger(&world.site);
}
