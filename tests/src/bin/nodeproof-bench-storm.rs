//! Measures storms of AWS nodes joining through the `nodeproof` binary in the same directory.
//! `docs/benchmarks.md` describes the method.

use std::hint::black_box;
use std::process::Command;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use nix::sys::resource::{Resource, getrlimit};
use nodeproof_agent::keys::PrivateKey;
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::ledger::{NameLock, Objects};
use nodeproof_tests::bench::{self, cpu_time, latency, memory};
use nodeproof_tests::lab::fleet::{Fleet, Member, Outcome, check_invariants};
use nodeproof_tests::lab::flood::Flood;
use nodeproof_tests::lab::kubelets::Kubelets;
use nodeproof_tests::lab::{Enforced, FakeAws, Lab, Openssl};
use nodeproof_tests::{Daemon, Run, Site, wait_until};
use ring::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

/// These keys are as `install` and `enforce` leave them.
const ENFORCING: &str = "ledger: cluster, unadopted_nodes: deny,";

/// Prints how long each storm takes, and what it costs.
#[derive(Parser)]
struct Options {
    /// [default: all]
    #[arg(value_enum)]
    storms: Vec<Kind>,
    /// Number of nodes, from 10 to 6000
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(10..=6000))]
    nodes: u32,
    /// controller-manager's --kube-api-qps in `installed`. `install` sets 200, and Kubernetes' default is 20
    #[arg(long, default_value_t = 200)]
    signer_rate: u32,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// One verifier, with an embedded ledger and a P-256 CA
    Ecdsa,
    /// The same with an RSA-2048 CA
    Rsa,
    /// As `ecdsa`, with ten times as many nodes
    Large,
    /// Three replicas, with the ledger in the cluster
    Replicas,
    /// The same with `issuer: token`, as `install` sets it up, until each kubelet has its certificate
    Installed,
    /// A tenth of the nodes, 50 a second, without a flood and then with one
    Flood,
}

fn main() {
    let Options { storms, nodes, signer_rate } = Options::parse();
    bench::warn_if_debug();
    let storms = if storms.is_empty() { Kind::value_variants() } else { &storms };
    let needs_cluster = storms.iter().any(|kind| [Kind::Replicas, Kind::Installed].contains(kind));
    if needs_cluster && Command::new("kubeadm").output().is_err() {
        eprintln!(
            "`replicas` and `installed` need Kubernetes' programs on PATH: see docs/benchmarks.md"
        );
        std::process::exit(2);
    }
    for kind in storms {
        println!("{kind:?}:");
        match kind {
            Kind::Ecdsa => ecdsa(nodes),
            Kind::Rsa => rsa(nodes),
            Kind::Large => ecdsa(10 * nodes),
            Kind::Replicas => replicas(nodes),
            Kind::Installed => installed(nodes, signer_rate),
            Kind::Flood => flood(nodes / 10),
        }
    }
}

fn ecdsa(nodes: u32) {
    let (aws, site) = alone("");
    let (cpu, unit) = (storm(&aws, &[&site], nodes).1, cryptography());
    println!(
        "  the cryptography alone takes {unit:.2?}; a join, {:.1} times that",
        cpu.div_duration_f64(unit)
    );
}

fn rsa(nodes: u32) {
    let ssl = Openssl::default();
    ssl.run("req -x509 -nodes -newkey rsa:2048 -subj /CN=kubernetes -keyout ca.key -out ca.crt");
    let (aws, site) = alone(&format!(
        "--cluster-ca-cert {} --cluster-ca-key {}",
        ssl.path("ca.crt"),
        ssl.path("ca.key")
    ));
    let cpu = storm(&aws, &[&site], nodes).1;
    let speed =
        Command::new("openssl").words("speed -mr -seconds 2 rsa2048").run().assert_success();
    let per_second: f64 = speed
        .lines()
        .find(|line| line.starts_with("+F2"))
        .unwrap()
        .split(':')
        .nth(3)
        .unwrap()
        .parse()
        .unwrap();
    println!(
        "  openssl signs in {:.2} ms; a join takes {:.1} times that",
        1000.0 / per_second,
        cpu.as_secs_f64() * per_second
    );
}

fn replicas(nodes: u32) {
    let (mut world, aws) = (Enforced::new(ENFORCING), FakeAws::start());
    as_in_production(&aws, &mut world.site);
    world.site.prepend("certificates: {serving: agent}");
    world.install();
    let bare = bare_writes(&world, nodes);
    let others = [6, 7].map(|last| world.site.replica_with_keys(&world.host(last)));
    let before = world.cluster.request_count(&[]);
    let took = storm(&aws, &[&world.site, &others[0], &others[1]], nodes).0;
    println!(
        "  {} API requests, with the verifiers' start and stop",
        world.cluster.request_count(&[]) - before
    );
    println!(
        "  {nodes} bare writes take {bare:.1?}; the storm, {:.1} times that",
        took.div_duration_f64(bare)
    );
}

/// The baseline is the same cluster before nodeproof, where controller-manager approves kubeadm's one token.
fn installed(nodes: u32, signer_rate: u32) {
    let (mut world, aws, runtime) =
        (Enforced::new(ENFORCING), FakeAws::start(), Runtime::new().unwrap());
    as_in_production(&aws, &mut world.site);
    world.issue_by("token", "lifetime: 30d");
    world.cluster.start_controllers(&format!("--kube-api-qps={signer_rate}"));
    let (kubelets, token) =
        (runtime.block_on(Kubelets::of(&world.cluster)), world.kubeadm_token(""));
    let start = Instant::now();
    for n in 0..nodes {
        runtime.spawn(kubelets.clone().ask(format!("stock-{n}"), token.clone()));
    }
    runtime.block_on(kubelets.wait_for(nodes));
    let stock = start.elapsed();
    let all_requests = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
    wait_until("they are deleted", || {
        world.cluster.kubectl(&format!("delete --raw {all_requests}")).code == Some(0)
    });

    world.install();
    runtime.block_on(wait_for_signer(&world));
    let others = [6, 7].map(|last| world.site.replica(&world.host(last)));
    for (replica, file) in
        others.iter().flat_map(|replica| ["join-ca.crt", "join-ca.key"].map(|file| (replica, file)))
    {
        replica.write(file, &world.site.read(file));
    }
    let sites = [&world.site, &others[0], &others[1]];
    let (took, _) = storm_until(&aws, &sites, nodes, async |fleet, members, at_once| {
        let asking = kubelets.clone();
        let ask = move |Outcome { member, result, .. }: &Outcome| {
            let token = result.as_ref().unwrap().bootstrap_token.as_ref().unwrap();
            let token = format!("{}.{}", token.id(), token.secret());
            tokio::spawn(asking.clone().ask(FakeAws::identity(member.number).0, token));
        };
        tokio::join!(
            fleet.storm_then(members, at_once, Duration::ZERO, ask),
            kubelets.wait_for(nodes)
        )
        .0
    });
    let count = |event| sites.iter().map(|site| site.records(event).len()).sum::<usize>();
    println!("  {} records of approvals, {} of denials", count("approved"), count("denied"));
    println!(
        "  controller-manager alone takes {stock:.1?}; the storm, {:.2} times that",
        took.div_duration_f64(stock)
    );
}

/// controller-manager needs a while to watch again after the API server's restart.
async fn wait_for_signer(world: &Enforced) {
    let cluster =
        Cluster::connect(Some(&world.cluster.path("super-admin.conf")), None).await.unwrap();
    let request =
        rcgen::CertificateParams::default().serialize_request(&rcgen::KeyPair::generate().unwrap());
    cluster.sign_for_verifier(request.unwrap().der()).await.unwrap();
}

fn flood(nodes: u32) {
    let ((aws, site), runtime) = (alone(""), Runtime::new().unwrap());
    let (fleet, verifier, _inside) = (Fleet::of(&[&site]), site.serve(), runtime.enter());
    let steady = |first: u32| {
        let members = (first..first + nodes).map(|n| Member::launch(&aws, n, n)).collect();
        let (start, before) = (Instant::now(), calls(&aws));
        let outcomes = runtime.block_on(fleet.storm(members, 1000, Duration::from_millis(20)));
        let rate =
            |after: usize, before: usize| (after - before) as f64 / start.elapsed().as_secs_f64();
        let (ec2, sts) = (rate(calls(&aws).0, before.0), rate(calls(&aws).1, before.1));
        println!(
            "  {}; {} tries; a second, {ec2:.1} DescribeInstances and {sts:.0} STS calls",
            times(&outcomes),
            tries(&outcomes)
        );
        outcomes
    };
    let mut outcomes = steady(0);
    let mut flood = Flood::on(&fleet);
    flood.hold(10_000, 100);
    flood.invent(100, 10);
    wait_until("the flood stands", || flood.connections() >= 10_000 && flood.claims() > 500);
    outcomes.extend(steady(nodes));
    println!(
        "  under {} connections and {} invented claims; peak {}",
        flood.connections(),
        flood.claims(),
        memory(&verifier, "VmHWM")
    );
    drop(flood);
    verifier.stop().assert_success();
    assert_eq!(check_invariants(&[&site], &outcomes).len(), outcomes.len());
}

fn alone(init_flags: &str) -> (FakeAws, Site) {
    let (lab, aws) = (Lab::new(), FakeAws::start());
    let mut site = Site::init(&lab.host("198.18.0.5"), init_flags);
    as_in_production(&aws, &mut site);
    (aws, site)
}

fn as_in_production(aws: &FakeAws, site: &mut Site) {
    aws.serve_site(site, "");
    site.edit("nodeproof.yaml", "    ec2_calls_per_second: 50\n", "");
    let mut cloud = aws.state();
    (cloud.is_limited, cloud.page) = (true, 1000);
}

/// Returns the storm's duration, and the verifiers' CPU time per join.
fn storm(aws: &FakeAws, sites: &[&Site], nodes: u32) -> (Duration, Duration) {
    storm_until(aws, sites, nodes, async |fleet, members, at_once| {
        fleet.storm(members, at_once, Duration::ZERO).await
    })
}

fn storm_until(
    aws: &FakeAws,
    sites: &[&Site],
    nodes: u32,
    run: impl AsyncFnOnce(Fleet, Vec<Member>, usize) -> Vec<Outcome>,
) -> (Duration, Duration) {
    let (fleet, verifiers) =
        (Fleet::of(sites), Vec::from_iter(sites.iter().map(|site| site.serve_ready())));
    let members = (0..nodes).map(|n| Member::launch(aws, n, n)).collect();
    // Replicas learn of each other within two seconds.
    std::thread::sleep(Duration::from_secs(sites.len() as u64 - 1));
    // Each node needs three file descriptors in this process: a connection, a listener and a
    // callback.
    let at_once = (getrlimit(Resource::RLIMIT_NOFILE).unwrap().0 as usize / 3).min(20_000);
    let cpu = |verifiers: &[Daemon]| verifiers.iter().map(cpu_time).sum::<Duration>();
    let (runtime, cpu_before, start) = (Runtime::new().unwrap(), cpu(&verifiers), Instant::now());
    let outcomes = runtime.block_on(run(fleet, members, at_once));
    let (took, each, (ec2, sts)) =
        (start.elapsed(), (cpu(&verifiers) - cpu_before) / nodes, calls(aws));
    println!(
        "  {nodes} nodes, at most {at_once} at once, in {took:.1?} and {} tries; {}",
        tries(&outcomes),
        times(&outcomes)
    );
    println!("  {ec2} DescribeInstances, {sts} STS calls, {} throttled", aws.state().throttled);
    println!("  verifier CPU {each:.2?} a join, peak {}", memory(&verifiers[0], "VmHWM"));
    verifiers.into_iter().for_each(|verifier| drop(verifier.stop().assert_success()));
    assert_eq!(check_invariants(sites, &outcomes).len(), nodes as usize);
    (took, each)
}

fn calls(aws: &FakeAws) -> (usize, usize) {
    let state = aws.state();
    (state.batches.len(), state.sts_calls)
}

fn times(outcomes: &[Outcome]) -> String {
    latency(outcomes.iter().map(|outcome| outcome.took).collect())
}

fn tries(outcomes: &[Outcome]) -> u32 {
    outcomes.iter().map(|outcome| outcome.tries).sum()
}

/// Times the verifier's cryptography for one first join: a key exchange; signing for TLS, two
/// certificates and two audit records; and verifying the signatures of the identity key and of two
/// certificate requests.
fn cryptography() -> Duration {
    const ROUNDS: u32 = 2000;
    let (random, key, audit) = (
        SystemRandom::new(),
        PrivateKey::generate(),
        Ed25519KeyPair::from_seed_unchecked(&[1; 32]).unwrap(),
    );
    let session = nodeproof_protocol::Session {
        cluster: "a".parse().unwrap(),
        claim: "inventory/a".parse().unwrap(),
        exporter: [0; 32].into(),
    };
    let binding = session.bind(&nodeproof_protocol::Keys {
        identity: key.public(),
        client: key.public(),
        serving: key.public(),
    });
    let (signature, public, start) = (key.sign(binding), key.public(), Instant::now());
    for _ in 0..ROUNDS {
        let own = EphemeralPrivateKey::generate(&X25519, &random).unwrap();
        let peer = own.compute_public_key().unwrap();
        agree_ephemeral(own, &UnparsedPublicKey::new(&X25519, peer), |secret| {
            black_box(secret.len())
        })
        .unwrap();
        for _ in 0..3 {
            black_box(key.sign(binding));
            assert!(public.signed(binding.as_bytes(), &signature.0));
        }
        black_box([(); 2].map(|()| audit.sign(&[0; 1500])));
    }
    start.elapsed() / ROUNDS
}

/// Times `count` writes of the ledger's smallest object, 64 at once, with no verifier running.
fn bare_writes(world: &Enforced, count: u32) -> Duration {
    let _visit = world.site.host.visit();
    let _ = nodeproof_system::tls::crypto_provider().install_default();
    Runtime::new().unwrap().block_on(async {
        let cluster =
            Cluster::connect(Some(&world.cluster.path("verifier.conf")), None).await.unwrap();
        let write = |first: u32| {
            let (names, lock) = (
                Objects::<NameLock>::new(&cluster),
                NameLock { instance: "inventory/bare".parse().unwrap(), is_first: true },
            );
            async move {
                for n in (first..count).step_by(64) {
                    names.swap(&format!("bare-{n}"), None, Some(&lock)).await.unwrap();
                }
            }
        };
        let start = Instant::now();
        JoinSet::from_iter((0..64).map(write)).join_all().await;
        start.elapsed()
    })
}
