//! Measures many kOps nodes joining at once on AWS. `docs/benchmarks.md` describes the method.

use std::time::Instant;

use clap::Parser;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nodeproof_tests::bench::{self, cpu_time, memory};
use nodeproof_tests::lab::kops::{Boot, Key, KopsCluster, aws_token};
use nodeproof_tests::lab::{FakeAws, FakeInstance, HUB};
use tokio::task::JoinSet;

/// Prints how long it takes until all nodes have their certificates, and what that costs.
#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    nodes: u32,
    /// Keep the ledger in SQLite, and not in the cluster
    #[arg(long)]
    embedded: bool,
}

fn main() {
    let Options { nodes, embedded } = Options::parse();
    bench::warn_if_debug();
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let (mut world, aws, key) = (KopsCluster::new(), FakeAws::start(), Key::rsa());
    world.init_on_aws(&aws, &HUB.to_string(), "");
    aws.state().is_limited = true;
    let site = &world.enforced.site;
    if embedded {
        site.edit("nodeproof.yaml", "\"ledger\": \"cluster\"", "\"ledger\": \"embedded\"");
        site.run("ledger create").assert_success();
    }
    let nodeup = |n: u32| {
        let address = std::net::Ipv4Addr::from(0xc613_0000 + n);
        aws.state().instances.insert(FakeAws::identity(n).0, FakeInstance::at(address));
        world.controller.nodeup(aws_token(&aws, n))
    };
    let (fleet, verifier) = (Vec::from_iter((1..=nodes).map(nodeup)), site.serve_ready());

    let _visit = world.control().visit();
    let (start, cpu_before) = (Instant::now(), cpu_time(&verifier));
    let boots =
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(
            async {
                let boot = |nodeup: nodeproof_tests::lab::kops::Nodeup| {
                    let key = key.clone();
                    async move { nodeup.boot(&key).await }
                };
                JoinSet::from_iter(fleet.into_iter().map(boot)).join_all().await
            },
        );
    let (took, cpu, state) = (start.elapsed(), cpu_time(&verifier) - cpu_before, aws.state());
    assert!(boots.iter().all(|(boot, _)| *boot != Boot::Stopped));
    println!(
        "{nodes} nodes in {took:.1?} and {} requests; {} DescribeInstances, {} STS calls, {} throttled; verifier CPU {cpu:.1?}, peak {}",
        boots.iter().map(|(_, requests)| requests).sum::<usize>(),
        state.batches.len(),
        state.sts_calls,
        state.throttled,
        memory(&verifier, "VmHWM"),
    );
}
