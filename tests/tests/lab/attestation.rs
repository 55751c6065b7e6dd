//! These tests run the resident agent against swtpm, and follow what becomes of its Node.

use nodeproof_protocol::Bytes;
use nodeproof_tests::firmware::{Firmware, ImaList};
use nodeproof_tests::lab::{Enforced, Lab, Openssl, Swtpm};
use nodeproof_tests::{Daemon, Machine, Run, Site, wait_until};
use nodeproof_tpm::Sha256;
use serde_json::{Value, json};

const STATE: &str = "node-restriction.kubernetes.io/attestation-state";

struct Worker {
    machine: Machine,
    tpm: Swtpm,
    list: ImaList,
}

impl Worker {
    fn new(mut machine: Machine) -> Self {
        let tpm = Swtpm::new(&machine.host, 2321, Swtpm::BLANK);
        machine.claim += &format!(" {} --tpm-ima-list {}", tpm.flags(), tpm.path("ima"));
        let mut worker = Self { machine, tpm, list: ImaList(Vec::new()) };
        worker.boot(&Firmware::good());
        worker
    }

    fn boot(&mut self, firmware: &Firmware) {
        self.tpm.boot(firmware);
        self.list.0.clear();
        ImaList::after(firmware)
            .running(&["/bin/a", "/bin/b"])
            .0
            .into_iter()
            .for_each(|entry| self.measure(entry));
    }

    /// The entry is logged before the PCR is extended, as the kernel does it.
    fn measure(&mut self, entry: Vec<u8>) {
        let digest = hex::encode(Sha256::of(&entry).0);
        self.list.0.push(entry);
        self.show(&self.list);
        self.tpm.command(&format!("tpm2_pcrextend 10:sha256={digest}")).run().assert_success();
    }

    fn show(&self, list: &ImaList) {
        self.tpm.write("ima.new", list.bytes());
        std::fs::rename(self.tpm.path("ima.new"), self.tpm.path("ima")).unwrap();
    }

    fn run(&mut self, path: &str) {
        self.measure(ImaList::entry(path, path.as_bytes(), &[]));
    }

    fn resident(&self) -> Daemon {
        self.machine.agent("renew --resident").start()
    }
}

fn configure(site: &Site, continuous: &str) {
    allow(site, &["/bin/a", "/bin/b"]);
    for line in [
        "tpm: required",
        "endorsement: {trust: [first_use]}",
        "ima: {policy: ima.yaml}",
        &format!("continuous: {{interval: 1s, {continuous}}}"),
    ] {
        site.configure_workers(line);
    }
}

fn allow(site: &Site, paths: &[&str]) {
    site.write(
        "ima.yaml",
        &json!({ "digests": Vec::from_iter(paths.iter().map(|path| Sha256::of(path.as_bytes()))) })
            .to_string(),
    );
}

fn taints(world: &Enforced, node: &str) -> Vec<Value> {
    let all = world.cluster.get(&format!("node {node}"))["spec"]["taints"]
        .as_array()
        .cloned()
        .unwrap_or_default();
    all.into_iter()
        .filter(|taint| taint["key"] == "node-restriction.kubernetes.io/unattested")
        .collect()
}

fn set_heartbeat(world: &Enforced, node: &str, day: &str) {
    let (metadata, spec) = (
        json!({ "name": node, "namespace": "kube-node-lease" }),
        json!({ "renewTime": format!("{day}T00:00:00.000000Z") }),
    );
    let lease = json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec });
    world.cluster.apply(&lease).assert_success();
}

fn state(world: &Enforced, node: &str) -> Value {
    world.cluster.get(&format!("node {node}"))["metadata"]["labels"][STATE].take()
}

#[test]
fn a_cut_reordered_or_edited_ima_list_is_bad_and_another_tpm_is_refused() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    configure(&site, "stale_after: 1h");
    let mut worker = Worker::new(site.list("worker-1", &lab.host("198.18.0.11")));
    worker.machine.claim += " --tpm-identity";
    let _verifier = site.serve();
    worker.machine.join().assert_success();
    let edits: [fn(&mut Vec<Vec<u8>>); 4] = [
        |list| _ = list.pop(),
        |list| _ = list.remove(0),
        |list| list.swap(1, 2),
        |list| list[2] = list[1].clone(),
    ];
    for edit in edits {
        let resident = worker.resident();
        site.wait_for_health("worker-1", "good");
        resident.stop().assert_success();
        let mut shown = worker.list.clone();
        edit(&mut shown.0);
        worker.show(&shown);
        let _resident = worker.resident();
        assert!(site.wait_for_health("worker-1", "bad").contains("cut, reordered or edited"));
        worker.show(&worker.list);
    }

    let honest = Worker::new(site.list("worker-2", &lab.host("198.18.0.12")));
    honest.machine.join().assert_success();
    let _resident = honest.resident();
    site.wait_for_health("worker-2", "good");
    // A copy of the disk has the identity key, and reaches another TPM at the same port.
    let copy = site.claimant("worker-2", &worker.machine.host);
    copy.clone_disk_from(&honest.machine);
    let state = copy.path("var/lib/nodeproof/state.json");
    let mut saved: Value = serde_json::from_slice(&std::fs::read(&state).unwrap()).unwrap();
    saved.as_object_mut().unwrap().remove("place");
    std::fs::write(state, saved.to_string()).unwrap();
    let _thief = copy.agent("renew --resident").start();
    site.wait_for_record(
        "refused",
        json!({ "step": "attestation", "node": "worker-2", "reason": "tpm_untrusted" }),
    );
    assert_eq!(site.health("worker-2")["state"], "good");
}

#[test]
fn a_refused_boot_shows_on_the_verifier_and_on_the_machine() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    configure(&site, "stale_after: 1h");
    let mut worker = Worker::new(site.list("worker-1", &lab.host("198.18.0.11")));
    let mut verifier = site.serve();
    worker.machine.join().assert_success();
    site.write("boot.yaml", &site.run("tpm policy learn --group workers").assert_success());
    site.configure_workers("boot: {policy: boot.yaml}");
    site.reload(&mut verifier).unwrap();

    worker.boot(&Firmware::booting("kernel 1", "/vmlinuz init=/bin/sh"));
    worker.machine.join().fails(1, "the command line changed");
    assert!(site.run("nodes list").assert_success().contains("boot_refused"));
    site.run("status").fails(1, "its boot was refused");
    worker.machine.agent("status").run().fails(1, "the command line changed");
    worker.machine.agent("doctor").run().fails(1, "the command line changed");
    verifier.stop().assert_success();
    worker.machine.agent("status").run().fails(1, "did not pass");

    let _verifier = site.serve();
    worker.boot(&Firmware::good());
    worker.machine.join().assert_success();
    assert_eq!(site.ledger()[0]["state"], "joined");
    worker.machine.agent("status").run().assert_success();
    worker.tpm.write("eventlog", "");
    assert!(worker.machine.agent("doctor").run().stdout.contains("there is no event log"));
}

#[test]
fn a_bad_node_is_tainted_and_recovers_and_a_mistaken_policy_spares_the_fleet() {
    let mut world = Enforced::new("mode: enforce, ledger: cluster,");
    configure(&world.site, "stale_after: 1h");
    world.install();
    let (site, mut verifier) = (&world.site, world.serve());
    let mut workers = [1, 2, 3].map(|n| Worker::new(world.worker(n)));
    let names = ["worker-1", "worker-2", "worker-3"];
    for worker in &workers {
        worker.machine.join().assert_success();
        world.register(&worker.machine).assert_success();
    }
    names.iter().for_each(|name| set_heartbeat(&world, name, "2999-01-01"));
    wait_until("an agent that does not keep attesting is shown as such", || {
        state(&world, "worker-1") == "at-join"
    });
    let mut residents = Vec::from_iter(workers.iter().map(Worker::resident));
    wait_until("all are good", || names.iter().all(|name| state(&world, name) == "good"));

    workers[0].run("/tmp/miner");
    wait_until("it is tainted", || !taints(&world, "worker-1").is_empty());
    assert_eq!(
        (&taints(&world, "worker-1")[0]["effect"], state(&world, "worker-1")),
        (&json!("NoSchedule"), json!("bad"))
    );
    world.wait_for_event("worker-1", "/tmp/miner");
    site.run("status").fails(1, "worker-1 is tainted; its attestation is bad");
    workers[0].machine.agent("status").run().fails(1, "/tmp/miner");
    world.kubectl_as(&workers[0].machine, "get services").assert_success();
    let untaint = world.kubectl_as(
        &workers[0].machine,
        "taint node worker-1 node-restriction.kubernetes.io/unattested-",
    );
    assert_ne!(untaint.code, Some(0));
    workers[0].machine.renew().assert_success();
    assert_eq!(site.health("worker-1")["consequence"], "taint", "a join does not clear it");

    drop(residents.remove(0));
    workers[0].boot(&Firmware::good());
    residents.push(workers[0].resident());
    wait_until("it has recovered", || {
        taints(&world, "worker-1").is_empty() && state(&world, "worker-1") == "good"
    });

    allow(site, &["/bin/a"]);
    site.reload(&mut verifier).unwrap();
    let tainted = || names.iter().filter(|name| !taints(&world, name).is_empty()).count();
    wait_until("all are bad", || {
        names.iter().all(|name| state(&world, name) == "bad") && tainted() > 0
    });
    assert_eq!(tainted(), 1);
    let first = names.into_iter().find(|name| !taints(&world, name).is_empty()).unwrap();
    set_heartbeat(&world, first, "2000-01-01");
    wait_until("a machine that is switched off has given up its place", || tainted() == 2);
    allow(site, &["/bin/a", "/bin/b"]);
    site.reload(&mut verifier).unwrap();
    wait_until("all have recovered", || {
        names.iter().all(|name| state(&world, name) == "good") && tainted() == 0
    });
    site.run("audit replay").assert_success();
}

#[test]
fn a_node_that_loses_access_stays_denied_with_the_verifier_down_and_gets_it_back() {
    let mut world = Enforced::new("mode: enforce,");
    configure(&world.site, "on_bad: deny, stale_after: 1h");
    world.install();
    let (verifier, _followers) = (world.serve(), world.follow());
    let mut worker = Worker::new(world.worker(1));
    worker.machine.join().assert_success();
    world.register(&worker.machine).assert_success();
    let resident = worker.resident();
    world.site.wait_for_health("worker-1", "good");
    worker.run("/tmp/miner");
    wait_until("it is denied", || {
        world.kubectl_as(&worker.machine, "get services").code != Some(0)
    });
    wait_until("it is on the deny list", || world.site.read("revoked").contains("worker-1"));
    worker.machine.renew();
    verifier.stop().assert_success();
    wait_until("the API server denies it alone", || {
        world.kubectl_as(&worker.machine, "get services").code != Some(0)
    });

    drop(resident);
    worker.boot(&Firmware::good());
    let (_resident, _verifier) = (worker.resident(), world.serve());
    wait_until("it is allowed again", || {
        world.kubectl_as(&worker.machine, "get services").code == Some(0)
    });
}

#[test]
fn any_replica_serves_a_node_and_notices_the_silence_of_one_that_a_lost_replica_had() {
    let mut world = Enforced::new("mode: enforce, ledger: cluster,");
    configure(&world.site, "stale_after: 10s, max_affected_percent: 100");
    world.install();
    let mut first = world.serve();
    let workers = [1, 2].map(|n| Worker::new(world.worker(n)));
    let second = world.site.replica_with_keys(&world.host(6));
    second.write("ima.yaml", &world.site.read("ima.yaml"));
    second.write("nodeproof.yaml", &second.read("nodeproof.yaml").replace("webhooks: {}", ""));
    let [mut leaving, mut staying] = workers;
    for worker in [&mut leaving, &mut staying] {
        worker.machine.servers += ",198.18.0.6";
        worker.machine.join().assert_success();
        world.register(&worker.machine).assert_success();
    }
    let (leaves, _stays) = (leaving.resident(), staying.resident());
    ["worker-1", "worker-2"].iter().for_each(|name| _ = world.site.wait_for_health(name, "good"));
    let replica = world.site.health("worker-2")["replica"].take();

    drop(leaves);

    first.signal(nix::sys::signal::Signal::SIGKILL);
    let _second = second.serve_ready();
    wait_until("the other replica has the session", || {
        world.site.health("worker-2")["replica"] != replica
    });
    world.site.wait_for_health("worker-1", "stale");
    wait_until("it is tainted", || world.site.health("worker-1")["consequence"] == "taint");
    assert_eq!(world.site.health("worker-2")["state"], "good");
    assert!(
        second.records("attestation_changed").iter().all(|record| record["node"] == "worker-1")
    );
}

#[test]
fn a_file_that_evmctl_has_signed_passes_by_a_key_from_a_keylime_policy() {
    let (lab, ssl) = (Lab::new(), Openssl::default());
    let site = Site::init(&lab.host("198.18.0.5"), "");
    configure(&site, "stale_after: 1h");
    let mut worker = Worker::new(site.list("worker-1", &lab.host("198.18.0.11")));
    let sign = |name: &str, kind: &str| {
        ssl.run(&format!("genpkey {kind} -out {name}.key"));
        ssl.run(&format!("pkey -in {name}.key -pubout -outform DER -out {name}.der"));
        ssl.write(name, name);
        site.host
            .command("evmctl")
            .words(&format!(
                "ima_sign --sigfile --xattr-user -a sha256 --key {0}.key {0}",
                ssl.path(name)
            ))
            .run()
            .assert_success();
        let read = |extension| std::fs::read(ssl.path(&format!("{name}.{extension}"))).unwrap();
        (Bytes(read("der")), ImaList::entry(name, name.as_bytes(), &read("sig")))
    };
    let [rsa, ec, foreign] = [
        ("rsa", "-algorithm RSA"),
        ("ec", "-algorithm EC -pkeyopt ec_paramgen_curve:P-384"),
        ("foreign", "-algorithm RSA"),
    ]
    .map(|(name, kind)| sign(name, kind));
    let digests = Value::from_iter(
        ["/bin/a", "/bin/b"]
            .map(|path| (path, json!([hex::encode(Sha256::of(path.as_bytes()).0)]))),
    );
    let policy = json!({ "digests": digests, "excludes": ["^/tmp/.*"], "verification-keys": json!({ "pubkeys": [rsa.0, ec.0] }).to_string() });
    site.write(
        "keylime.json",
        &json!({ "payload": Bytes(policy.to_string().into()), "signatures": [] }).to_string(),
    );
    let imported = site
        .offline(&format!("tpm ima import {}", site.path("keylime.json").display()))
        .assert_success();
    assert!(
        imported.contains("the exclude ^/tmp/.* is left out")
            && imported.contains("was not verified"),
        "{imported}"
    );
    site.write("ima.yaml", &imported);

    [rsa.1, ec.1].into_iter().for_each(|entry| worker.measure(entry));
    let _verifier = site.serve();
    worker.machine.join().assert_success();
    let _resident = worker.resident();
    wait_until("it has attested", || !site.health("worker-1").is_null());
    assert_eq!(site.health("worker-1")["problem"], Value::Null);
    worker.measure(foreign.1);
    assert!(site.wait_for_health("worker-1", "bad").contains("does not allow foreign ("));
}
