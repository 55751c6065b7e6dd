//! Measures the webhooks' latency, with the ledger in a real cluster. `docs/benchmarks.md`
//! describes the method.

use std::time::Instant;

use clap::Parser;
use nodeproof_protocol::Fingerprint;
use nodeproof_tests::bench;
use nodeproof_tests::lab::{Enforced, Webhook};
use serde_json::{Value, json};

/// Prints the time from a review's first byte to its reply's last. It needs root and the lab.
#[derive(Parser)]
struct Options {
    /// Nodes in the ledger
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..=30_000))]
    nodes: u32,
    /// Reviews of each kind
    #[arg(long, default_value_t = 20_000, value_parser = clap::value_parser!(u32).range(1..))]
    reviews: u32,
}

fn main() {
    let Options { nodes, reviews } = Options::parse();
    bench::warn_if_debug();
    let mut world = Enforced::new("");
    world.install_rbac();
    world.site.edit("nodeproof.yaml", "allow_loopback: false", "allow_loopback: true");
    bench::list(&world.site, 0..nodes);
    let verifier = world.serve();
    {
        // The runtime's threads must start in the verifier's namespace, because the nodes'
        // addresses are on its loopback interface.
        let _visit = world.site.host.visit();
        tokio::runtime::Runtime::new().unwrap().block_on(bench::join(&world.site, 0..nodes, 32));
    }
    verifier.stop().assert_success();

    world.site.edit("nodeproof.yaml", "kubernetes: {", "kubernetes: {ledger: cluster,");
    world.install_rbac();
    let start = Instant::now();
    world.site.run("ledger migrate").assert_success();
    println!("{nodes} records migrated in {:.1?}", start.elapsed());
    world.install();
    let verifier = world.serve();

    let joined = world.site.records("joined");
    let mut webhook = Webhook::connect(&world.site);
    for (what, path, review) in [
        ("authorization", "/v1/authorize", access as fn(&Value) -> Value),
        ("Node admission", "/v1/nodes/validate", registration),
    ] {
        let time = |_| {
            let body = review(&joined[fastrand::usize(..joined.len())]).to_string();
            let (reply, took) = webhook.ask(path, &body);
            assert!(
                reply["status"]["denied"] == false || reply["response"]["allowed"] == true,
                "{reply}"
            );
            took
        };
        println!("{reviews} {what} reviews: {}", bench::latency((0..reviews).map(time).collect()));
    }
    println!("verifier: {}", bench::memory(&verifier, "VmRSS"));
}

fn user(joined: &Value, field: &str) -> Value {
    let certificate: Fingerprint =
        serde_json::from_value(joined["certificates"][0]["fingerprint"].clone()).unwrap();
    json!({
        field: format!("system:node:{}", joined["node"].as_str().unwrap()),
        "groups": ["system:nodes", "system:authenticated"],
        "extra": { "authentication.kubernetes.io/credential-id": [format!("X509SHA256={}", certificate.hex())] },
    })
}

fn access(joined: &Value) -> Value {
    json!({ "spec": user(joined, "user") })
}

fn registration(joined: &Value) -> Value {
    let address = joined["callback"].as_str().unwrap().split(':').next();
    let status = json!({ "addresses": [{ "type": "InternalIP", "address": address }] });
    let node = json!({ "metadata": { "name": joined["node"] }, "status": status });
    json!({ "request": { "uid": "1", "userInfo": user(joined, "username"), "object": node } })
}
