//! These tests inject faults at seeded points of a storm, and then run `check_invariants`. In every
//! wave, one node joins uncontested, two keys race for one instance, and two instances race for one
//! name.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use nodeproof_tests::lab::fleet::{Fleet, Member, Outcome, check_invariants};
use nodeproof_tests::lab::{Enforced, FakeAws, Lab};
use nodeproof_tests::{Daemon, Machine, Run, Site};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::crashes::traced;

const BY_DNS_NAME: &str = "node_name: private_dns_name";

struct Storm {
    fleet: Fleet,
    random: fastrand::Rng,
    waves: u32,
    joins: JoinSet<Outcome>,
    runtime: Runtime,
}

impl Storm {
    fn on(sites: &[&Site]) -> Self {
        let seed = std::env::var("NODEPROOF_SEED").map_or(1, |seed| seed.parse().unwrap());
        let (random, runtime) = (fastrand::Rng::with_seed(seed), Runtime::new().unwrap());
        Self { fleet: Fleet::of(sites), random, waves: 0, joins: JoinSet::new(), runtime }
    }

    fn wave(&mut self, aws: &FakeAws) {
        let n = 4 * self.waves;
        let launched = [(n, n), (n + 1, n + 1), (n + 2, n + 2), (n + 3, n + 2)]
            .map(|(number, name)| Member::launch(aws, number, name));
        for member in launched.into_iter().chain([Member::claiming(n + 1)]) {
            self.joins.spawn_on(self.fleet.clone().insist(member), self.runtime.handle());
        }
        self.waves += 1;
    }

    fn pause(&mut self, most_millis: u64) {
        sleep(Duration::from_micros(self.random.u64(..most_millis * 1000)));
    }

    /// Waits for every node. Returns how many tries failed.
    #[track_caller]
    fn end(self, sites: &[&Site], verifiers: impl IntoIterator<Item = Daemon>) -> u32 {
        let outcomes = self.runtime.block_on(self.joins.join_all());
        verifiers.into_iter().for_each(|verifier| drop(verifier.stop()));
        let joined = check_invariants(sites, &outcomes);
        for n in (0..self.waves).map(|wave| 4 * wave) {
            let got_in = [n, n + 1, n + 2, n + 3].map(|number| joined.contains(&number));
            let errors = outcomes
                .iter()
                .filter(|one| one.member.number / 4 == n / 4)
                .filter_map(|one| one.result.as_ref().err());
            assert!(
                matches!(got_in, [true, true, a, b] if a != b),
                "{n}: {got_in:?} {:?}",
                errors.collect::<Vec<_>>()
            );
        }
        outcomes.iter().map(|outcome| outcome.tries - 1).sum()
    }
}

fn one_verifier() -> (Lab, FakeAws, Site) {
    let (lab, aws) = (Lab::new(), FakeAws::start());
    let mut site = Site::init(&lab.host("198.18.0.5"), "");
    aws.serve_site(&mut site, BY_DNS_NAME);
    // Small segments make faults also occur between two audit files.
    site.prepend("audit: {segment_size: 8KiB}\ncallback: {timeout: 1s}");
    site.edit("nodeproof.yaml", "callback:\n  port: 3987\n  allow_loopback: false\n", "");
    (lab, aws, site)
}

#[test]
fn a_verifier_that_is_killed_in_a_storm_loses_nothing() {
    kill_during_a_storm(20);
}

#[test]
#[ignore = "long"]
fn a_verifier_that_is_killed_at_200_points_of_a_storm_loses_nothing() {
    kill_during_a_storm(200);
}

fn kill_during_a_storm(kills: usize) {
    let (_lab, aws, site) = one_verifier();
    let mut storm = Storm::on(&[&site]);
    for kill in 0..kills {
        let mut verifier = site.serve();
        if kill % 2 == 0 {
            storm.wave(&aws);
        }
        storm.pause(200);
        verifier.signal(Signal::SIGKILL);
        verifier.wait();
    }
    assert!(!site.records("joined").is_empty(), "the kills fell among joins");
    storm.end(&[&site], [site.serve()]);
    assert_eq!(site.records("started").len(), kills + 1);
}

#[test]
fn a_disk_that_is_full_read_only_or_cannot_sync_now_and_then_loses_nothing() {
    for (calls, error) in
        [("fsync,fdatasync", "EIO"), ("pwrite64", "ENOSPC"), ("pwrite64", "EROFS")]
    {
        let (_lab, aws, site) = one_verifier();
        let mut storm = Storm::on(&[&site]);
        let (first, step) = (storm.random.u32(8..12), storm.random.u32(20..30));
        // A sync that fails during startup ends the process, so the first failure comes after those.
        let (first, step) = if calls == "pwrite64" { (first, step) } else { (first + 8, step / 4) };
        let flags = format!(
            "-D -o /dev/null --seccomp-bpf -e trace={calls} -e inject={calls}:error={error}:when={first}+{step}"
        );
        let mut verifier = traced(&site.host, &flags, &site.command("serve"))
            .envs(site.environment.clone())
            .start();
        verifier.wait_for("listening");
        for _ in 0..15 {
            storm.wave(&aws);
            storm.pause(150);
        }
        storm.end(&[&site], [verifier]);
        let met = site.records("refused").iter().any(|record| record["reason"] == "unavailable");
        assert!(met || !site.records("resumed").is_empty(), "no {error} was met");
    }
}

#[test]
fn lost_packets_and_callbacks_that_are_dropped_in_silence_lose_nothing() {
    let (_lab, aws, site) = one_verifier();
    let (mut storm, verifier) = (Storm::on(&[&site]), site.serve());
    site.host.nft(
        "add table ip bad { chain out { type filter hook output priority 0; \
         ip daddr 198.19.0.0/16 numgen inc mod 11 0 drop; tcp dport 3987 tcp flags syn numgen inc mod 5 < 2 drop; }; \
         chain in { type filter hook input priority 0; ip saddr 198.19.0.0/16 numgen inc mod 13 0 drop; }; }",
    );
    (0..8).for_each(|_| storm.wave(&aws));
    storm.end(&[&site], [verifier]);
    assert!(
        site.records("refused")
            .iter()
            .any(|record| record["detail"].as_str().unwrap().contains("no answer from"))
    );
}

#[test]
fn a_cloud_that_throttles_stalls_or_leaves_instances_out_hands_no_name_over() {
    let (_lab, aws, site) = one_verifier();
    let (mut storm, verifier) = (Storm::on(&[&site]), site.serve());
    for round in 0..24 {
        let mut cloud = aws.state();
        (cloud.throttling, cloud.stalled, cloud.omits) =
            (round % 6 == 1, round % 6 == 3, storm.random.f64());
        drop(cloud);
        storm.wave(&aws);
        storm.pause(400);
    }
    aws.state().omits = 0.3;
    storm.end(&[&site], [verifier]);
    assert!(site.records("refused").iter().any(|record| record["reason"] == "instance_not_found"));
}

#[test]
#[ignore = "long"]
fn a_lost_replica_and_an_api_server_or_etcd_that_is_down_or_slow_lose_nothing() {
    let (mut world, aws) = (Enforced::new("ledger: cluster,"), FakeAws::start());
    aws.serve_site(&mut world.site, BY_DNS_NAME);
    world.install();
    let second = world.site.replica_with_keys(&world.host(6));
    let (sites, cluster) = ([&world.site, &second], &mut world.cluster);
    let (mut storm, mut verifiers) = (Storm::on(&sites), sites.map(Site::serve_ready));
    let mut faults = [0, 1, 2, 2, 3, 3, 4];
    storm.random.shuffle(&mut faults);
    for fault in faults {
        (0..2).for_each(|_| storm.wave(&aws));
        storm.pause(300);
        match fault {
            0 | 1 => {
                verifiers[fault].signal(Signal::SIGKILL);
                storm.pause(2000);
                verifiers[fault] = sites[fault].serve();
            }
            2 => {
                cluster.signal_etcd(Signal::SIGSTOP);
                storm.pause(10_000);
                cluster.signal_etcd(Signal::SIGCONT);
            }
            3 => {
                cluster.signal_api(Signal::SIGSTOP);
                storm.pause(10_000);
                cluster.signal_api(Signal::SIGCONT);
            }
            _ => {
                cluster.crash_api();
                cluster.start_api();
            }
        }
    }
    assert!(storm.end(&sites, verifiers) > 0);
}

fn one_agent() -> (Site, Machine, Daemon) {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    let (worker, verifier) = (site.list("worker-1", &lab.host("198.18.0.11")), site.serve());
    (site, worker, verifier)
}

#[test]
fn an_agent_whose_disk_fails_at_any_call_says_so_and_finishes_the_same_join_later() {
    let (site, mut worker, _verifier) = one_agent();
    for (call, error, words) in [
        ("fsync", "EIO", "Input/output"),
        ("/^rename", "EROFS", "Read-only"),
        ("/^mkdir", "ENOSPC", "No space"),
    ] {
        let fails = |at: &u32| {
            site.run("nodes forget worker-1").assert_success();
            worker.wipe();
            let flags =
                format!("-o /dev/null -e trace={call} -e inject={call}:error={error}:when={at}+");
            let ran = traced(
                &worker.host,
                &flags,
                &worker.agent(&format!("join {} --timeout 0", worker.join_flags())),
            )
            .run();
            assert!(
                ran.code == Some(0) || ran.stderr.contains(words),
                "{call} {at}: {}",
                ran.stderr
            );
            worker.join().assert_success();
            ran.code != Some(0)
        };
        assert!((1..100).take_while(fails).count() > 1, "{call}");
    }
    assert!(site.records("refused").is_empty());
}

#[test]
fn an_agent_on_a_disk_that_is_really_full_or_read_only_registers_no_key_that_it_could_not_save() {
    let (site, worker, _verifier) = one_agent();
    // This thread gets its own mount namespace, so that the small disk disappears with the thread.
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    Command::new("mount").words("--make-rprivate /").run().assert_success();
    let mount = |words: &str| {
        Command::new("mount").words(words).arg(worker.path("")).run().assert_success()
    };
    mount("-t tmpfs -o size=1m,ro small");
    worker.join().fails(2, "Read-only file system");
    mount("-o remount,rw");
    std::fs::write(worker.path("junk"), vec![1; 2 << 20]).unwrap_err();
    worker.join().fails(3, "No space left");
    site.assert_nobody_joined();
    std::fs::remove_file(worker.path("junk")).unwrap();
    worker.join().assert_success();
    Command::new("umount").arg(worker.path("")).run().assert_success();
}

#[test]
fn a_node_whose_clock_is_off_joins_or_is_told_of_its_clock() {
    let (site, mut worker, _verifier) = one_agent();
    for (offset, joins) in
        [("-30m", true), ("+9h", true), ("-9h", false), ("-50y", false), ("+3y", false)]
    {
        site.run("nodes forget worker-1").assert_success();
        worker.wipe();
        let join = worker.agent(&format!("join {} --timeout 0", worker.join_flags()));
        let mut late = worker.host.command("faketime");
        let ran = late
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
            .args(["-f", offset])
            .args(join.get_args().skip(1))
            .run();
        if joins {
            ran.assert_success()
        } else {
            ran.fails(3, "check this machine's clock")
        };
        worker.join().assert_success();
    }
}
