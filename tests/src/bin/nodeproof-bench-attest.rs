//! Measures continuous attestation of a fleet, and Keylime's verifier on the same evidence. `docs/benchmarks.md`
//! describes the method.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use clap::Parser;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nodeproof_agent::keys::PrivateKey;
use nodeproof_tests::attester::{Attester, Booted};
use nodeproof_tests::firmware::{Firmware, ImaList};
use nodeproof_tests::lab::Lab;
use nodeproof_tests::lab::keylime::Keylime;
use nodeproof_tests::{Daemon, Site, Subnet, bench};
use tokio::time::sleep;

const INTERVAL: Duration = Duration::from_secs(2);
const FILES: usize = 1000;
const JOINS: u32 = 200;

/// More agents than this would take Keylime's one worker past a core.
const KEYLIME_AGENTS: usize = 40;

#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 5000)]
    nodes: u32,
    /// How long to measure
    #[arg(long, default_value_t = 30)]
    seconds: u64,
    /// The path of keylime_verifier, to measure it too
    #[arg(long)]
    keylime: Option<PathBuf>,
}

fn main() {
    bench::warn_if_debug();
    let (options, _lab) = (Options::parse(), Lab::new());
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let paths =
        Vec::from_iter((0..FILES).map(|n| format!("/usr/lib/x86_64-linux-gnu/library-{n}.so")));
    let list = ImaList::after(&Firmware::good())
        .running(&Vec::from_iter(paths.iter().map(String::as_str)));
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let ours = runtime().block_on(nodeproof(&options, &list));
    if let Some(program) = &options.keylime {
        let theirs = runtime().block_on(keylime(program, &options, &list));
        println!("Keylime takes {:.0} times the CPU", theirs.div_duration_f64(ours));
    }
}

async fn nodeproof(options: &Options, list: &ImaList) -> Duration {
    let (site, nodes) = (Arc::new(Site::init(&Subnet::fresh().host(1), "")), options.nodes);
    let (file, booted) =
        (|name| site.path(name).display().to_string(), Booted::new(&Firmware::good(), list));
    std::fs::write(file("log"), &booted.event_log).unwrap();
    std::fs::write(file("list"), &booted.ima).unwrap();
    site.write(
        "boot.yaml",
        &site.run(&format!("tpm policy learn --eventlog {}", file("log"))).assert_success(),
    );
    site.write(
        "ima.yaml",
        &site.run(&format!("tpm ima learn --list {}", file("list"))).assert_success(),
    );
    for line in [
        "tpm: optional",
        "endorsement: {trust: [first_use]}",
        "boot: {policy: boot.yaml}",
        "ima: {policy: ima.yaml}",
        "continuous: {interval: 2s}",
    ] {
        site.configure_workers(line);
    }
    bench::list(&site, 0..nodes + 2 * JOINS);
    let (verifier, ledger, mut fleet) = (site.serve(), site.open_ledger(), Vec::new());
    for n in 0..nodes {
        let attester =
            Attester::new(&format!("node-{n}"), bench::join_one(&site, n).await, booted.clone());
        attester.register(&*ledger, Some(attester.public())).await;
        fleet.push(attester);
    }
    println!(
        "joins one at a time, with no quotes: {}",
        bench::latency(bench::join(&site, nodes..nodes + JOINS, 1).await)
    );

    let ([quotes, connected], began) =
        ([(); 2].map(|()| Arc::new(AtomicU64::new(0))), Instant::now());
    let mut sessions = tokio::task::JoinSet::new();
    for (attester, n) in fleet.into_iter().zip(0..) {
        sessions.spawn(attest(
            site.clone(),
            attester,
            INTERVAL * 5 * n / nodes,
            [quotes.clone(), connected.clone()],
        ));
    }
    while connected.load(Ordering::Relaxed) < nodes.into() {
        assert!(sessions.try_join_next().is_none(), "a session has ended");
        sleep(Duration::from_millis(100)).await;
    }
    println!("{nodes} nodes have sent their whole evidence after {:.1?}", began.elapsed());
    let cost = measure("nodeproof", &verifier, &quotes, options).await;
    println!(
        "joins one at a time, meanwhile: {}",
        bench::latency(bench::join(&site, nodes + JOINS..nodes + 2 * JOINS, 1).await)
    );
    println!(
        "memory: {}, and at its peak {}",
        bench::memory(&verifier, "VmRSS"),
        bench::memory(&verifier, "VmHWM")
    );
    assert!(sessions.try_join_next().is_none(), "a session has ended");
    let changes = site.records("attestation_changed");
    assert!(
        changes.len() == nodes as usize
            && changes.iter().all(|change| change["health"]["state"] == "good")
    );
    cost
}

async fn attest(
    site: Arc<Site>,
    mut attester: Attester,
    delay: Duration,
    [quotes, connected]: [Arc<AtomicU64>; 2],
) {
    sleep(delay).await;
    let mut session = attester.open(&site).await;
    let mut challenge = attester.settle(&mut session).await;
    connected.fetch_add(1, Ordering::Relaxed);
    loop {
        sleep(Duration::from_millis(challenge.wait_ms.into())).await;
        let answer = attester.answer(&session, &challenge);
        session.send(&answer).await;
        challenge = attester.settle(&mut session).await;
        quotes.fetch_add(1, Ordering::Relaxed);
    }
}

async fn keylime(program: &Path, options: &Options, list: &ImaList) -> Duration {
    let (mut keylime, booted) =
        (Keylime::start(program, INTERVAL), Booted::new(&Firmware::good(), list));
    for _ in 0..KEYLIME_AGENTS {
        keylime.add(Attester::new("node", PrivateKey::generate(), booted.clone()), list);
    }
    sleep(INTERVAL * 5).await;
    let cost = measure("Keylime", &keylime.verifier, &keylime.quotes, options).await;
    keylime.assert_all_pass();
    cost
}

/// Returns the verifier's CPU time for each quote.
async fn measure(name: &str, verifier: &Daemon, quotes: &AtomicU64, options: &Options) -> Duration {
    let (sample, time) = (
        || (bench::cpu_time(verifier), quotes.load(Ordering::Relaxed)),
        Duration::from_secs(options.seconds),
    );
    let before = sample();
    sleep(time).await;
    let after = sample();
    let (cpu, count) = (after.0 - before.0, after.1 - before.1);
    let cost = cpu / count as u32;
    println!(
        "{name}: {} quotes a second, {:.2} cores, {cost:.0?} of CPU for each",
        count / options.seconds,
        cpu.div_duration_f64(time)
    );
    cost
}
