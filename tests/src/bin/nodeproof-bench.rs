//! Measures real first joins on loopback against the `nodeproof` binary in the same directory.
//! `docs/benchmarks.md` describes the method.

use std::process::Command;
use std::time::Instant;

use clap::Parser;
use nodeproof_tests::bench::{self, cpu_time, latency, memory};
use nodeproof_tests::{Run, Site, Subnet};

/// Prints joins per second, the verifier's CPU per join, latency and memory.
#[derive(Parser)]
struct Options {
    /// Joins in each of the two rounds
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..=30_000))]
    joins: u32,
    /// Joins in flight in the second round
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    at_once: u16,
    /// Complete runs of the agent's binary
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u8).range(1..=200))]
    agent_runs: u8,
}

#[tokio::main]
async fn main() {
    let Options { joins, at_once, agent_runs } = Options::parse();
    bench::warn_if_debug();
    let net = Subnet::fresh();
    let site = Site::init(&net.host(1), "");
    let machines: Vec<_> =
        (0..agent_runs).map(|n| site.list(&format!("agent-{n}"), &net.host(n + 2))).collect();
    let verifier = site.serve();
    println!("idle verifier, {agent_runs} machines listed: {}", memory(&verifier, "VmRSS"));

    let runs = machines.iter().map(|machine| {
        let start = Instant::now();
        machine.join().assert_success();
        start.elapsed()
    });
    println!("{agent_runs} agent runs, from start to files synced: {}", latency(runs.collect()));

    let (renewal, mut timed) = (machines[0].agent("renew --force"), Command::new("time"));
    let peak =
        timed.words("-f %M").arg(renewal.get_program()).args(renewal.get_args()).run().stderr;
    println!("the agent at its peak, by GNU time: {} KiB", peak.lines().last().unwrap());

    verifier.stop().assert_success();
    bench::list(&site, 0..2 * joins);
    let verifier = site.serve();
    println!("idle verifier, {} more listed: {}", 2 * joins, memory(&verifier, "VmRSS"));

    for (nodes, at_once) in [(0..joins, 1), (joins..2 * joins, at_once)] {
        let (start, cpu_before) = (Instant::now(), cpu_time(&verifier));
        let times = bench::join(&site, nodes, at_once.into()).await;
        let rate = f64::from(joins) / start.elapsed().as_secs_f64();
        let cpu = (cpu_time(&verifier) - cpu_before) / joins;
        println!(
            "{joins} joins, {at_once} at once: {rate:.0}/s, verifier CPU {cpu:.2?} each, {}",
            latency(times)
        );
    }
    println!("verifier at its peak: {}", memory(&verifier, "VmHWM"));

    verifier.stop().assert_success();
    site.run("audit verify").assert_success();
    assert_eq!(site.records("joined").len(), 2 * joins as usize + machines.len() + 1);
}
