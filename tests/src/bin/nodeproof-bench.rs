//! Real first joins against the `nodeproof` binary beside this one, on loopback.
//! `docs/benchmarks.md` has the method.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Parser;
use nix::unistd::{SysconfVar, sysconf};
use nodeproof_agent::keys::PrivateKey;
use nodeproof_agent::{Listen, Settings, attempt};
use nodeproof_protocol::Claim;
use nodeproof_tests::{Daemon, Site, Subnet};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

/// Prints joins per second, the verifier's CPU per join, latency and memory.
#[derive(Parser)]
struct Options {
    /// Joins in each of the two rounds
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..=30_000))]
    joins: u32,
    /// Joins in flight in the second round
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    at_once: u16,
    /// Whole runs of the agent's binary
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u8).range(1..=200))]
    agent_runs: u8,
}

#[tokio::main]
async fn main() {
    let Options { joins, at_once, agent_runs } = Options::parse();
    if cfg!(debug_assertions) {
        println!("This is a debug build; use --release for figures that mean something.");
    }
    let net = Subnet::fresh();
    let site = Site::init(&net.host(1), "");
    let machines: Vec<_> =
        (0..agent_runs).map(|n| site.list(&format!("agent-{n}"), &net.host(n + 2))).collect();
    let verifier = site.serve();
    println!("idle verifier, {agent_runs} machines listed: {}", memory(&verifier, "VmRSS"));

    let runs = machines.iter().map(|machine| {
        let start = Instant::now();
        machine.join().ok();
        start.elapsed()
    });
    println!("{agent_runs} agent runs, from start to files synced: {}", latency(runs.collect()));

    verifier.stop().ok();
    let entry = |n| format!("  - name: node-{n}\n    address: {}\n", address(n));
    site.append("inventory.yaml", &(0..2 * joins).map(entry).collect::<String>());
    let verifier = site.serve();
    println!("idle verifier, {} more listed: {}", 2 * joins, memory(&verifier, "VmRSS"));

    for (nodes, at_once) in [(0..joins, 1), (joins..2 * joins, at_once)] {
        let (start, cpu_before) = (Instant::now(), cpu_time(&verifier));
        let times = round(&site, nodes, at_once.into()).await;
        let rate = f64::from(joins) / start.elapsed().as_secs_f64();
        let cpu = (cpu_time(&verifier) - cpu_before) / joins;
        println!(
            "{joins} joins, {at_once} at once: {rate:.0}/s, verifier CPU {cpu:.2?} each, {}",
            latency(times)
        );
    }
    println!("verifier at its peak: {}", memory(&verifier, "VmHWM"));

    verifier.stop().ok();
    site.run("audit verify").ok();
    assert_eq!(site.records("joined").len(), 2 * joins as usize + machines.len());
}

async fn round(site: &Site, nodes: Range<u32>, at_once: usize) -> Vec<Duration> {
    let (room, mut joins) = (Arc::new(Semaphore::new(at_once)), JoinSet::new());
    for n in nodes {
        let settings = Settings { listen: Listen::Address(address(n)), ..site.settings() };
        let claim = Claim::Inventory { name: format!("node-{n}").parse().unwrap() };
        let turn = room.clone().acquire_owned().await;
        joins.spawn(async move {
            let start = Instant::now();
            attempt(settings.servers[0], &settings, &claim, &PrivateKey::generate(), None)
                .await
                .unwrap();
            drop(turn);
            start.elapsed()
        });
    }
    joins.join_all().await
}

/// In 127.255/16, which no `Subnet` is in.
fn address(n: u32) -> IpAddr {
    Ipv4Addr::from(0x7fff_0001 + n).into()
}

fn latency(mut times: Vec<Duration>) -> String {
    times.sort();
    let percentile = |p: usize| times[(times.len() * p).div_ceil(100) - 1];
    format!("median {:.1?}, p99 {:.1?}", percentile(50), percentile(99))
}

/// User and system time, of all threads.
fn cpu_time(process: &Daemon) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap();
    let after_name = stat.rsplit_once(')').unwrap().1.split_whitespace();
    let ticks: u32 = after_name.skip(11).take(2).map(|ticks| ticks.parse::<u32>().unwrap()).sum();
    Duration::from_secs(1) * ticks / sysconf(SysconfVar::CLK_TCK).unwrap().unwrap() as u32
}

fn memory(process: &Daemon, field: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    let kibibytes: f64 = line.split_whitespace().nth(1).unwrap().parse().unwrap();
    format!("{:.1} MiB", kibibytes / 1024.0)
}
