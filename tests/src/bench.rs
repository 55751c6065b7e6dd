//! The benchmarks share these helpers.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::unistd::{SysconfVar, sysconf};
use nodeproof_agent::keys::PrivateKey;
use nodeproof_agent::{AttemptInputs, Listen, Settings, attempt};
use nodeproof_protocol::Claim;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::Run;
use crate::{Daemon, Site};

pub fn warn_if_debug() {
    if cfg!(debug_assertions) {
        println!("This is a debug build; use --release for figures that mean something.");
    }
}

/// Puts `node-N` in the inventory, each at an address on loopback.
pub fn list(site: &Site, nodes: Range<u32>) {
    let entry = |n| format!("  - name: node-{n}\n    address: {}\n", address(n));
    site.append("inventory.yaml", &nodes.map(entry).collect::<String>());
}

/// Returns how long each first join took.
pub async fn join(site: &Site, nodes: Range<u32>, at_once: usize) -> Vec<Duration> {
    let (room, mut joins) = (Arc::new(Semaphore::new(at_once)), JoinSet::new());
    for n in nodes {
        let joining = join_one(site, n);
        let turn = room.clone().acquire_owned().await;
        joins.spawn(async move {
            let start = Instant::now();
            joining.await;
            drop(turn);
            start.elapsed()
        });
    }
    joins.join_all().await
}

/// Joins as `node-N`, and returns its identity key.
pub fn join_one(site: &Site, n: u32) -> impl Future<Output = PrivateKey> + use<> {
    let settings = Settings { listen: Listen::Address(address(n)), ..site.settings() };
    join_as(settings, format!("node-{n}"))
}

pub async fn join_as(settings: Settings, name: String) -> PrivateKey {
    let (claim, identity) =
        (Claim::Inventory { name: name.parse().unwrap() }, PrivateKey::generate());
    attempt(settings.servers[0], &settings, &claim, AttemptInputs::only(&identity)).await.unwrap();
    identity
}

/// Returns an address in 127.255.0.0/16, which no `Subnet` uses.
fn address(n: u32) -> IpAddr {
    Ipv4Addr::from(0x7fff_0001 + n).into()
}

pub fn latency(mut times: Vec<Duration>) -> String {
    times.sort();
    let percentile = |p: usize| times[(times.len() * p).div_ceil(100) - 1];
    format!("median {:.1?}, p99 {:.1?}", percentile(50), percentile(99))
}

pub fn memory(process: &Daemon, field: &str) -> String {
    format!("{:.1} MiB", kibibytes(process.id(), field).unwrap() as f64 / 1024.0)
}

pub fn kibibytes(process: u32, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find(|line| line.starts_with(field))?.split_whitespace().nth(1)?.parse().ok()
}

/// Returns the user and system time of all the process's threads, and of its running children.
pub fn cpu_time(process: &Daemon) -> Duration {
    cpu_time_of(&process.id().to_string())
}

fn cpu_time_of(id: &str) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{id}/stat")).unwrap();
    let children = Command::new("pgrep").args(["-P", id]).run().stdout;
    let after_name = stat.rsplit_once(')').unwrap().1.split_whitespace();
    let ticks: u32 = after_name.skip(11).take(2).map(|ticks| ticks.parse::<u32>().unwrap()).sum();
    children.split_whitespace().map(cpu_time_of).sum::<Duration>()
        + Duration::from_secs(1) * ticks / sysconf(SysconfVar::CLK_TCK).unwrap().unwrap() as u32
}
