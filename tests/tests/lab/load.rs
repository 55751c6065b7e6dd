//! These tests check who can join under hostile load. The benchmarks measure how fast.

use std::time::Duration;

use nodeproof_tests::lab::fleet::{Fleet, Member, check_invariants, dial};
use nodeproof_tests::lab::flood::Flood;
use nodeproof_tests::lab::{FakeAws, Lab};
use nodeproof_tests::{Daemon, Run, Site, reason_of, wait_until};
use tokio::runtime::Runtime;

struct World {
    verifier: Daemon,
    site: Site,
    aws: FakeAws,
    fleet: Fleet,
    runtime: Runtime,
}

impl World {
    /// The verifier keeps 64 of `files` for itself, and allows one connection for every two others.
    fn new(files: u32) -> Self {
        let (lab, aws) = (Lab::new(), FakeAws::start());
        let mut site = Site::init(&lab.host("198.18.0.5"), "");
        aws.serve_site(&mut site, "");
        let (serve, mut limited) = (site.command("serve"), site.host.command("prlimit"));
        limited
            .envs(site.environment.clone())
            .arg(format!("--nofile={files}"))
            .args(serve.get_args().skip(1));
        let mut verifier = limited.start();
        verifier.wait_for("listening");
        Self { verifier, fleet: Fleet::of(&[&site]), site, aws, runtime: Runtime::new().unwrap() }
    }

    /// Joins all members, and returns the most tries that any member needed.
    #[track_caller]
    fn all_join(self, members: Vec<Member>, at_once: usize, flood: Option<Flood>) -> u32 {
        let count = members.len();
        let outcomes = self.runtime.block_on(self.fleet.storm(members, at_once, Duration::ZERO));
        drop(flood);
        self.verifier.stop().assert_success();
        assert_eq!(check_invariants(&[&self.site], &outcomes).len(), count);
        outcomes.iter().map(|outcome| outcome.tries).max().unwrap()
    }

    fn launch(&self, count: u32) -> Vec<Member> {
        (1..=count).map(|n| Member::launch(&self.aws, n, n)).collect()
    }
}

#[test]
fn nodes_join_while_idle_connections_hold_every_seat_and_invented_instances_never_reach_ec2() {
    let world = World::new(64 + 2 * 200);
    let (inside, mut flood) = (world.runtime.enter(), Flood::on(&world.fleet));
    flood.hold(400, 2);
    flood.invent(20, 1);
    wait_until("the room has been full", || flood.connections() > 600 && flood.claims() > 30);
    assert_eq!(world.aws.state().batches, [] as [usize; 0]);
    let members = world.launch(40);
    drop(inside);
    world.all_join(members, 10, Some(flood));
}

#[test]
fn idle_connections_from_as_many_addresses_lose_their_seats_too() {
    let world = World::new(64 + 2 * 40);
    let held = world.runtime.block_on(async {
        let mut held = Vec::new();
        for n in 1000..1040 {
            held.push(dial(Member::address(n), world.site.server).await.unwrap());
        }
        let hello = r#"{"cluster": "lab.k8s.local", "agent_version": "1"}"#;
        let request = format!(
            "POST /v1/hello HTTP/1.1\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{hello}",
            hello.len()
        );
        let reply = world.site.send(request).await;
        assert!(
            reply.starts_with("HTTP/1.1 429") && reply.contains("retry-after: 2\r\n"),
            "{reply}"
        );
        held
    });
    let members = world.launch(3);
    world.all_join(members, 1, None);
    drop(held);
}

#[test]
fn more_nodes_than_seats_behind_one_address_all_join() {
    let world = World::new(64 + 2 * 40);
    let behind_nat = world
        .launch(150)
        .into_iter()
        .map(|member| Member { source: Member::address(9000), ..member })
        .collect();
    assert!(world.all_join(behind_nat, 150, None) > 1, "some were told to come back");
}

#[test]
fn callers_who_keep_claiming_a_booting_node_do_not_keep_it_out() {
    let world = World::new(4096);
    let node = world.launch(1).remove(0);
    // Until the node has booted, each callback hangs until its timeout.
    let firewall = |rule: &str| std::process::Command::new("nft").arg(rule).run().assert_success();
    firewall(
        "add table ip boot { chain in { type filter hook input priority 0; tcp dport 3987 drop; }; }",
    );
    let (inside, mut flood) = (world.runtime.enter(), Flood::on(&world.fleet));
    flood.pose_as(1, 40, 8);
    wait_until("their lane is full", || {
        world.site.records("refused").iter().any(|record| record["reason"] == "rate_limited")
    });
    firewall("delete table ip boot");
    drop(inside);
    assert_eq!(world.all_join(vec![node], 1, Some(flood)), 1);
}

#[test]
fn a_verifier_that_runs_out_of_files_serves_again_once_it_has_some() {
    let mut world = World::new(4096);
    let limit = |files: u32| {
        std::process::Command::new("prlimit")
            .words(&format!("--pid {} --nofile={files}:", world.verifier.id()))
            .run()
            .assert_success()
    };
    let members = world.launch(20);
    // The limit rises from too few files to accept a connection, through too few for the cloud call
    // and the callback.
    let open =
        std::fs::read_dir(format!("/proc/{}/fd", world.verifier.id())).unwrap().count() as u32;
    for spare in 0..4 {
        limit(open - 1 + spare);
        let attempt = async {
            tokio::time::timeout(
                Duration::from_secs(1),
                world.fleet.try_join(&members[0], world.site.server),
            )
            .await
        };
        if let Ok(Err(error)) = world.runtime.block_on(attempt) {
            assert!(error.is_retryable(), "{error}");
        }
    }
    limit(4096);
    world.verifier.wait_for("Too many open files");
    world.all_join(members, 20, None);
}

#[test]
fn a_node_that_renews_in_a_loop_is_slowed_and_no_other_is() {
    let world = World::new(4096);
    let (members, server) = (world.launch(2), world.site.server);
    let join = |n: usize| world.runtime.block_on(world.fleet.try_join(&members[n], server));
    let passed = (0..400).take_while(|_| join(0).is_ok()).count();
    assert!((301..400).contains(&passed), "{passed}");
    world.site.refusal("rate_limited", "renews in a loop");
    join(1).unwrap();
    assert_eq!(
        reason_of(world.runtime.block_on(world.fleet.try_join(&Member::claiming(1), server))),
        "identity_conflict"
    );
}

#[test]
fn a_pod_s_own_good_evidence_takes_no_invented_instance_to_ec2() {
    let world = World::new(4096);
    let (pod, server) = (world.launch(1).remove(0), world.site.server);
    let claim = async {
        let mut caller = world.fleet.hello(&Member::claiming(7), server).await?;
        caller.connection.ask(&caller.proof(pod.evidence())).await
    };
    assert_eq!(reason_of(world.runtime.block_on(claim)), "evidence_invalid");
    assert_eq!(world.aws.state().batches, [] as [usize; 0]);
}

#[test]
fn one_machine_that_answers_its_callbacks_and_stalls_holds_few_seats() {
    let world = World::new(4096);
    let (members, server) = (world.launch(2), world.site.server);
    let claim = |n: usize| world.runtime.block_on(world.fleet.claim(&members[n], server));
    let _stalled = [(); 8].map(|()| claim(0).unwrap());
    assert_eq!(reason_of(claim(0)), "rate_limited");
    claim(1).unwrap();
}

#[test]
#[ignore = "long"]
fn health_checks_use_none_of_their_source_s_budget() {
    let world = World::new(4096);
    let node = world.launch(1).remove(0);
    let counted = |outcome: &str| {
        let metrics = world
            .site
            .host
            .command("curl")
            .words("-sk https://127.0.0.1:3988/metrics")
            .run()
            .assert_success();
        let start = format!("nodeproof_connections_total{{outcome=\"{outcome}\"}} ");
        metrics.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok()).unwrap_or(0)
    };
    for round in 1..=20 {
        for _ in 0..1000 {
            drop(world.runtime.block_on(dial(node.source, world.site.server)).unwrap());
        }
        wait_until("each is counted as empty", || counted("empty") == round * 1000);
    }
    assert_eq!(world.all_join(vec![node], 1, None), 1);
}
