//! Measures how long `nodeproof check` takes with a large inventory. `docs/benchmarks.md` describes
//! the method.

use std::net::Ipv4Addr;
use std::time::Instant;

use clap::Parser;
use nodeproof_tests::{Site, Subnet, bench};

/// Prints the median of five runs for each format.
#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 50_000, value_parser = clap::value_parser!(u32).range(1..=130_000))]
    hosts: u32,
}

fn main() {
    let Options { hosts } = Options::parse();
    bench::warn_if_debug();
    let each = |line: &str| {
        let address = |n| Ipv4Addr::from(u32::from(Ipv4Addr::new(198, 18, 0, 1)) + n).to_string();
        (0..hosts)
            .map(|n| {
                line.replace("NAME", &format!("node-{n}.dc.example")).replace("IP", &address(n))
            })
            .collect::<String>()
    };
    let ansible = [
        "all:\n  hosts:\n",
        &each("    NAME:\n      ansible_host: IP\n      ip: IP\n      access_ip: IP\n"),
        "  children:\n    workers:\n      hosts:\n",
        &each("        NAME:\n"),
    ];
    let site = Site::init(&Subnet::fresh().host(1), "");
    for (format, text) in [
        (
            "YAML",
            format!("nodes:\n{}", each("  - name: NAME\n    address: IP\n    group: workers\n")),
        ),
        ("CSV", format!("name,address,group,rack\n{}", each("NAME,IP,workers,7\n"))),
        (
            "Ansible INI",
            format!(
                "[all]\n{}[workers]\n{}",
                each("NAME ansible_host=IP ip=IP access_ip=IP\n"),
                each("NAME\n")
            ),
        ),
        ("Ansible YAML", ansible.concat()),
    ] {
        site.write("inventory.yaml", &text);
        let mut times = [(); 5].map(|()| {
            let start = Instant::now();
            assert!(site.run("check").assert_success().contains(&format!("{hosts} in workers")));
            start.elapsed()
        });
        times.sort();
        println!("{format}: {hosts} hosts in {} KiB, {:.0?}", text.len() / 1024, times[2]);
    }
}
