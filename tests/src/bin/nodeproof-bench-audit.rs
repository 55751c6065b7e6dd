//! Measures the `audit` commands of the `nodeproof` binary in the same directory, on a synthetic
//! log. `docs/benchmarks.md` describes the method.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use clap::Parser;
use nodeproof_tests::sample::{self, Sample};
use nodeproof_tests::{Run, bench, binary};

/// Prints the time and the peak memory of each command.
#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..))]
    records: u32,
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..=60_000))]
    nodes: u32,
    /// Runs of each command; the median is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Keep the log and its report in this directory, and reuse an existing log
    #[arg(long)]
    dir: Option<PathBuf>,
}

fn main() {
    let Options { records, nodes, runs, dir } = Options::parse();
    bench::warn_if_debug();
    let scratch = tempfile::tempdir().unwrap();
    let dir = dir.unwrap_or(scratch.path().into());
    if !dir.join("audit").exists() {
        Sample::of_fleet(nodes).write(&sample::home(&dir.join("audit"), "control-1"), records);
    }
    let bytes = nodeproof_audit::Sources::directory(&dir.join("audit")).size().unwrap();
    println!("{records} records, {} MiB", bytes >> 20);

    let audit = |words: &str| {
        let mut command = Command::new(binary("nodeproof"));
        command.current_dir(&dir).words(&format!("audit {words} --log audit"));
        command
    };
    let joins = audit("query --event joined --last 1 --json").run().json();
    let node = joins[0]["node"].as_str().expect("the log has no join; give more --records");
    for words in [
        "verify --key audit.pub",
        &format!("query --node {node}"),
        "query --serial 4123456789abcdef",
        "query --address 198.19.3.7 --json",
        "query --since 2h --csv",
        "query --outcome refused",
        "query --last 10",
        &format!("query --last 10 --node {node}"),
        "query",
        &format!("explain {node}"),
        "report --key audit.pub",
    ] {
        let mut results: Vec<_> = (0..runs).map(|_| measure(&mut audit(words))).collect();
        results.sort();
        let (time, peak) = results[results.len() / 2];
        println!("{time:8.2?} {:6.1} MiB  {words}", peak as f64 / 1024.0);
    }
}

/// Returns the command's run time, and its peak memory in KiB as last sampled before it exited.
fn measure(command: &mut Command) -> (Duration, u64) {
    let (start, mut peak) = (Instant::now(), 0);
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while child.try_wait().unwrap().is_none() {
        peak = bench::kibibytes(child.id(), "VmHWM").unwrap_or(peak);
        std::thread::sleep(Duration::from_millis(5));
    }
    assert!(child.wait().unwrap().success(), "{command:?}");
    (start.elapsed(), peak)
}
