//! These tests run the agent's TPM build against swtpm.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};

use nodeproof_protocol::Bytes;
use nodeproof_tests::firmware::{self, Event, Firmware};
use nodeproof_tests::lab::{Enforced, FakeAws, FakeInstance, Lab, Openssl, Swtpm};
use nodeproof_tests::{Daemon, Host, Machine, Run, Site, wait_until};
use nodeproof_tpm::tools;
use serde_json::{Value, json};

const PORT: u16 = 2321;
const FIRST_USE: &str = "endorsement: {trust: [first_use]}";

/// `worker-1` has a TPM that has measured a good boot, and is in a group that requires a TPM.
struct World {
    site: Site,
    worker: Machine,
    tpm: Swtpm,
}

impl World {
    fn new(setup: &str, group_keys: &[&str]) -> Self {
        let lab = Lab::new();
        let site = Site::init(&lab.host("198.18.0.5"), "");
        ["tpm: required"].iter().chain(group_keys).for_each(|line| site.configure_workers(line));
        let mut worker = site.list("worker-1", &lab.host("198.18.0.11"));
        let mut tpm = Swtpm::new(&worker.host, PORT, setup);
        tpm.boot(&Firmware::good());
        worker.claim += &format!(" {}", tpm.flags());
        Self { site, worker, tpm }
    }

    /// Returns the same machine with an empty disk, and with `flags` instead of the TPM flags.
    fn reinstalled(&self, flags: &str) -> Machine {
        let mut machine = self.site.claimant("worker-1", &self.worker.host);
        machine.claim += &format!(" {flags}");
        machine
    }

    fn record(&self) -> Value {
        self.site.run("nodes show worker-1 --json").json()
    }

    /// Learns a policy from a join, and starts a verifier that enforces it.
    fn enforce(&self, more: &str) -> Daemon {
        let verifier = self.site.serve();
        self.worker.join().assert_success();
        verifier.stop().assert_success();
        self.site.write("boot.yaml", &self.site.run("tpm policy learn worker-1").assert_success());
        self.site.configure_workers(&format!("boot: {{policy: boot.yaml, {more}}}"));
        self.site.serve()
    }
}

fn key_of(machine: &Machine, tpm: &Swtpm, flags: &str) -> Value {
    machine.agent(&format!("tpm --json {} {flags}", tpm.device())).run().json()
}

fn latest_tpm(site: &Site) -> Value {
    site.records("joined").pop().unwrap()["tpm"].take()
}

#[test]
fn each_kind_of_endorsement_key_is_the_certified_one_from_its_handle_or_its_template() {
    let world =
        World::new(Swtpm::CERTIFIED, &["endorsement: {trust: [manufacturer], roots: roots.pem}"]);
    let (World { site, worker, tpm, .. }, ssl) = (&world, Openssl::default());
    ssl.run(&format!("x509 -in {} -outform DER -out maker.der", tpm.path("maker.crt")));
    let intermediate = std::fs::read(ssl.path("maker.der")).unwrap();
    site.write("roots.pem", &String::from_utf8(tpm.read("swtpm-localca-rootca-cert.pem")).unwrap());
    let _verifier = site.serve();
    worker.join().fails(1, "is not among the roots");
    tpm.provision("0x1c00100", &intermediate[..700]);
    tpm.provision("0x1c00101", &intermediate[700..]);

    // swtpm certifies no P-256 key, so the test does. This key has a nonce and a template with
    // noDA. Its certificate has a header and padding, and takes two reads.
    let template = |x: &str| {
        let policy = "837197674484b3f81a90cc8d46a5d724fd52d76e06520b64f2a1da1b331469aa";
        format!("0023000b000304b20020{policy}0006008000430010000300100020{x:0<64}0020{:0<64}", "")
    };
    // A raw TPM2_CreatePrimary creates the key, with the nonce where the TCG's profile puts it.
    let body = format!(
        "000001314000000b00000009400000090000000000000400000000007a{}000000000000",
        template("abcdef")
    );
    tpm.write("command", hex::decode(format!("8002{:08x}{body}", body.len() / 2 + 6)).unwrap());
    tpm.command("tpm2_send -o reply command").run().assert_success();
    tpm.tool("readpublic -c 0x80000000 -f pem -o ek.pem");
    tpm.provision("0x1c0000b", &[0xab, 0xcd, 0xef]);
    tpm.provision("0x1c0000c", &hex::decode(template("")).unwrap());
    ssl.write("extensions", "keyUsage=critical,keyAgreement\nbasicConstraints=CA:FALSE\n");
    let (key, maker) = (tpm.path("ek.pem"), tpm.path("maker"));
    ssl.run(&format!("x509 -new -subj /CN=ek -force_pubkey {key} -CA {maker}.crt -CAkey {maker}.key -extfile extensions -outform DER -out ek.der"));
    tpm.provision(
        "0x1c0000a",
        &[vec![0x10, 0x01, 0, 0, 0], std::fs::read(ssl.path("ek.der")).unwrap(), vec![0xff; 900]]
            .concat(),
    );

    for from_template in [false, true] {
        for (flag, kind) in
            [("", "rsa-2048"), ("--tpm-key p256", "p256"), ("--tpm-key p384", "p384")]
        {
            let key = key_of(worker, tpm, flag);
            assert_eq!(
                (&key["kind"], &key["certificate"]),
                (&json!(kind), &json!("matches")),
                "{from_template}"
            );
            world.reinstalled(&format!("{} {flag}", tpm.flags())).join().assert_success();
            let logged = latest_tpm(site);
            assert_eq!(
                (&logged["endorsement_key"], &logged["trust"]),
                (&key["endorsement_key"], &json!("manufacturer"))
            );
            site.run("nodes forget worker-1").assert_success();
        }
        // The usual handle then holds some other key.
        tpm.tool("evictcontrol -c 0x81010001");
        tpm.command("tpm2_evictcontrol -c 0x81010016").run();
        tpm.tool("createprimary -c other.ctx");
        tpm.tool("evictcontrol -c other.ctx 0x81010001");
    }

    for index in ["0x1c0000b", "0x1c0000c"] {
        tpm.tool(&format!("nvundefine -C p {index}"));
    }
    tpm.tool("createek -G ecc -c ek.ctx -u ek.pub");
    let standard = tools::key(&tpm.read("ek.pub")).unwrap().fingerprint().unwrap();
    assert_eq!(key_of(worker, tpm, "--tpm-key p256")["endorsement_key"], standard.to_string());
    assert_eq!(key_of(worker, tpm, "--tpm-key p256")["certificate"], "for another key");
    world
        .reinstalled(&format!("{} --tpm-key p256", tpm.flags()))
        .join()
        .fails(1, "its template may be wrong");
}

#[test]
fn a_listed_key_is_the_only_one_that_its_machine_joins_with() {
    let world = World::new(Swtpm::BLANK, &[]);
    let World { site, worker, tpm, .. } = &world;
    let (other, verifier) = (Swtpm::new(&worker.host, PORT + 10, Swtpm::BLANK), site.serve());
    let key = key_of(worker, tpm, "")["endorsement_key"].as_str().unwrap().to_owned();
    tpm.tool("createek -G rsa -c ek.ctx -u ek.pub");
    assert!(
        site.offline(&format!("tpm endorsement {}", tpm.path("ek.pub")))
            .assert_success()
            .contains(&key)
    );
    worker.join().fails(1, &format!("{key} is unknown"));
    world.reinstalled("").join().fails(1, "its group requires a TPM");

    // A machine's configured endorsement key is required, however little the group demands.
    verifier.stop().assert_success();
    site.edit("nodeproof.yaml", "tpm: required", &format!("tpm: optional\n    {FIRST_USE}"));
    let (inventory, _verifier) = (site.read("inventory.yaml"), site.serve());
    site.append("inventory.yaml", &format!("    endorsement_key: {key}\n"));
    for place in ["in the inventory", "by `nodes enroll`"] {
        world
            .reinstalled(&other.flags())
            .join()
            .fails(1, &format!("not the one set for this machine {place}"));
        world.reinstalled("").join().fails(1, "tpm_required");
        world.reinstalled(&tpm.flags()).join().assert_success();
        assert_eq!(latest_tpm(site)["trust"], "listed");
        site.write("inventory.yaml", &inventory);
        site.run(&format!("nodes enroll worker-1 --endorsement-key {key}")).assert_success();
        assert!(
            site.run("nodes forget worker-1").assert_success().contains(&format!("{key} stays"))
        );
    }
    site.run("nodes forget worker-1 --enrolled-key").assert_success();
    world.reinstalled("").join().assert_success();
}

#[test]
fn the_cloud_s_word_on_a_key_is_asked_once_and_never_falls_through() {
    let (lab, aws) = (Lab::new(), FakeAws::start());
    let (mut site, host) = (Site::init(&lab.host("198.18.0.5"), ""), lab.host("198.18.0.11"));
    aws.serve_site(&mut site, "");
    site.configure_ec2_group("tpm: required");
    site.configure_ec2_group("endorsement: {trust: [cloud, first_use]}");
    let (instance, _verifier) = (aws.launch(1, FakeInstance::at(host.address)), site.serve());
    let [tpm, other] = [0, 10].map(|n| Swtpm::new(&host, PORT + n, Swtpm::CERTIFIED));
    let with = |flags: String| {
        let mut machine = instance.machine(&site, &host);
        machine.claim += &format!(" {flags}");
        machine
    };
    with(tpm.flags()).join().fails(3, "cloud_unavailable");
    for (key_type, handle) in [("rsa-2048", "0x81010001"), ("ecc-sec-p384", "0x81010016")] {
        tpm.tool(&format!("readpublic -c {handle} -f der -o ek.der"));
        aws.state()
            .endorsement_keys
            .insert((instance.instance_id.clone(), key_type.into()), tpm.read("ek.der"));
    }
    with(other.flags()).join().fails(1, "the cloud reports another endorsement key");
    with(format!("{} --tpm-key p256", other.flags())).join().fails(1, "evidence_invalid");
    assert!(site.run("check").assert_success().contains("may describe instances"));

    for flag in ["--tpm-key p384", ""] {
        site.run(&format!("nodes forget {}", instance.claim())).assert_success();
        let node = with(format!("{} {flag}", tpm.flags()));
        node.join().assert_success();
        let known = std::mem::take(&mut aws.state().endorsement_keys);
        node.renew().assert_success();
        assert_eq!(latest_tpm(&site)["trust"], "cloud");
        aws.state().endorsement_keys = known;
    }
}

#[test]
fn a_registered_tpm_serves_one_machine_never_drops_out_and_admits_a_new_disk_after_a_reboot() {
    let mut world = World::new(Swtpm::BLANK, &[FIRST_USE]);
    let verifier = world.site.serve();
    world.worker.join().assert_success();
    world.site.append("inventory.yaml", "  - name: worker-2\n    address: 198.18.0.12\n");
    world.worker.host.ip("address add 198.18.0.12/16 dev eth0");
    let mut second = world.site.claimant("worker-2", &world.worker.host);
    second.claim += &format!(" {}", world.tpm.flags());
    second.join().fails(3, "tpm_taken");

    verifier.stop().assert_success();
    world.site.edit(
        "nodeproof.yaml",
        &format!("    {FIRST_USE}\n    tpm: required"),
        "    tpm: off",
    );
    let (_verifier, other) =
        (world.site.serve(), Swtpm::new(&world.worker.host, PORT + 10, Swtpm::BLANK));
    for (flags, words) in
        [("".into(), "joined with a TPM before"), (other.flags(), "joined with another TPM")]
    {
        let copy = world.reinstalled(&flags);
        copy.clone_disk_from(&world.worker);
        copy.join().fails(1, words);
    }

    let fresh = world.reinstalled(&world.tpm.flags());
    fresh.join().fails(1, "identity_conflict");
    world.tpm.boot(&Firmware::good());
    fresh.join().assert_success();
    assert_eq!(world.site.records("admitted").pop().unwrap()["new_identity_key"], true);
    assert_eq!(
        world.record()["certificates"].as_array().unwrap().len(),
        2,
        "the old disk's are dropped"
    );
    world.worker.renew().fails(1, "identity_conflict");

    // The TPM is not asked to attest if the group does not use TPMs and none is registered.
    second.join().assert_success();
    assert!(latest_tpm(&world.site).is_null());
}

#[test]
fn an_identity_key_in_the_tpm_is_on_no_disk() {
    let mut world =
        World::new(Swtpm::BLANK, &["endorsement: {trust: [first_use], holds_identity_key: true}"]);
    let _verifier = world.site.serve();
    world.worker.join().fails(1, "--tpm-identity");
    world.worker.claim += " --tpm-identity";
    world.worker.join().assert_success();
    let pinned = world.record()["pin"]["identity_key"].take();
    let state: serde_json::Value =
        serde_json::from_str(&world.worker.read("var/lib/nodeproof/state.json")).unwrap();
    assert!(
        state["identity_key"].is_string() && state["identity_key"] != pinned,
        "the key on disk"
    );
    assert_eq!(world.worker.status()["admitted"], true);

    let other = Swtpm::new(&world.worker.host, PORT + 10, Swtpm::BLANK);
    let copy = world.reinstalled(&format!("{} --tpm-identity", other.flags()));
    copy.clone_disk_from(&world.worker);
    copy.join().fails(1, "tpm_untrusted");
    assert_ne!(world.site.refusal("tpm_untrusted", "")["identity_key"], pinned);

    // Another process that has the TPM but not the disk gets a different key.
    world
        .reinstalled(&format!("{} --tpm-identity", world.tpm.flags()))
        .join()
        .fails(1, "identity_conflict");
    world.tpm.boot(&Firmware::good());
    world.worker.renew().assert_success();
    assert_eq!(world.record()["pin"]["identity_key"], pinned);
}

#[test]
fn a_learned_policy_refuses_each_changed_boot_and_each_edited_log_in_words() {
    let mut world = World::new(Swtpm::BLANK, &[FIRST_USE]);
    let _verifier = world.enforce("");
    let good = Firmware::good();
    let (kernel, switch) = (good.find(4, "vmlinuz"), good.find(7, "SecureBoot"));
    let other_kernel = Firmware::booting("kernel 2", Firmware::COMMAND_LINE);
    let shell = Firmware::booting("kernel 1", "/vmlinuz init=/bin/sh");
    let relabelled = shell.with(|boot| {
        boot.events.retain(|event| event.pcr != 8);
        boot.events.extend([
            Event::grub("grub_cmd", "/vmlinuz init=/bin/sh"),
            Event::grub("kernel_cmdline", Firmware::COMMAND_LINE),
        ]);
    });
    let off = good.with(|boot| {
        boot.events[switch] =
            Event::variable(firmware::VARIABLE_CONFIG, firmware::GLOBAL, "SecureBoot", &[0])
    });
    let cut = good.log()[..good.log().len() - 9].to_vec();
    for (measured, shown, words) in [
        (
            &other_kernel,
            other_kernel.log(),
            format!("in PCR 4, event {} (\"\\vmlinuz\"", kernel + 1),
        ),
        (&other_kernel, good.log(), "events for PCR 4 do not give its value".into()),
        (
            &other_kernel,
            other_kernel.with(|log| log.events[kernel].kind = firmware::ACTION).log(),
            "not among the policy's applications".into(),
        ),
        (
            &other_kernel,
            other_kernel.with(|log| log.events[kernel].kind = firmware::NO_ACTION).log(),
            "do not give its value".into(),
        ),
        (
            &other_kernel,
            other_kernel.with(|log| log.events.truncate(kernel)).log(),
            "do not give its value".into(),
        ),
        (
            &good,
            good.with(|log| log.events.swap(switch, switch + 1)).log(),
            "events for PCR 7".into(),
        ),
        (&good, cut, "ends too soon".into()),
        (&good, Vec::new(), "sent no event log".into()),
        (&off, off.log(), "Secure Boot is off".into()),
        (
            &off,
            off.with(|log| log.events[switch].data = good.events[switch].data.clone()).log(),
            "other data than was measured".into(),
        ),
        (&relabelled, relabelled.log(), "the command line changed".into()),
    ] {
        world.tpm.boot(measured);
        world.tpm.write("eventlog", shown);
        world.worker.join().fails(1, &words);
        world.site.refusal("tpm_policy", &words);
    }
    assert_eq!(world.site.records("joined").len(), 1);
    assert_eq!(
        world.record()["certificates"].as_array().unwrap().len(),
        2,
        "the group does not drop them"
    );

    // A large event log is accepted, and no event log is stored in a record.
    world.tpm.boot(&good);
    world.tpm.write(
        "eventlog",
        good.with(|log| log.events.push(Event::of(0, firmware::NO_ACTION, vec![1; 500_000]))).log(),
    );
    for _ in 0..2 {
        assert!(world.worker.join().assert_success().contains("Renewed"), "each boot attests");
    }
    assert_eq!(
        world.site.path("audit/eventlogs").read_dir().unwrap().count(),
        1 + 8,
        "the first join's, and its share since the restart"
    );
    assert!(!world.site.audit_text().contains("s3cret"));
    world.site.run("audit verify").assert_success();
}

#[test]
fn a_refused_boot_can_be_read_learned_and_let_in_by_the_next_renew() {
    let mut world = World::new(Swtpm::BLANK, &[FIRST_USE]);
    let verifier = world.enforce("");
    world.tpm.boot(&Firmware::booting("kernel 2", "/vmlinuz name='it''s' \\x"));
    world.worker.join().fails(1, "tpm_policy");
    let site = &world.site;
    let try_it = format!("tpm policy try {}", site.path("boot.yaml").display());
    site.run(&try_it).fails(1, "not among the policy's applications");

    // A shell's `>` leaves the file empty. That stops a verifier from starting, but no other
    // command.
    site.write("boot.yaml", "");
    site.run("check").fails(2, "no rule");
    site.run("tpm policy learn worker-1").fails(1, "add --refused");
    for command in ["nodes revoke worker-1", "nodes reinstate worker-1", "audit verify"] {
        site.run(command).assert_success();
    }
    site.write("boot.yaml", &site.run("tpm policy learn worker-1 --refused").assert_success());
    assert!(site.run(&try_it).assert_success().contains("passes, with the boot that was refused"));
    verifier.stop().assert_success();
    let _verifier = site.serve();
    assert!(world.worker.agent("renew").run().assert_success().contains("Renewed"));
    assert!(
        site.run("audit replay").assert_success().contains(": 3. Would change: 0. Not known: 0.")
    );
}

#[test]
fn the_log_shows_a_changed_boot_and_replays_its_quote_under_another_policy() {
    let mut world = World::new(Swtpm::BLANK, &[FIRST_USE]);
    let verifier = world.site.serve();
    world.worker.join().assert_success();
    world.site.write("boot.yaml", &world.site.run("tpm policy learn worker-1").assert_success());
    for boot in [Firmware::good(), Firmware::booting("kernel 2", Firmware::COMMAND_LINE)] {
        world.tpm.boot(&boot);
        world.worker.join().assert_success();
    }
    verifier.stop().assert_success();
    let site = &world.site;
    let changed = site.run("audit query --findings --json").json();
    assert_eq!(changed, json!([site.records("joined")[2]]));
    let story =
        site.run(&format!("audit explain {}", changed[0]["id"].as_str().unwrap())).assert_success();
    assert!(story.contains("these PCRs have changed: 4, 9."), "{story}");
    assert!(
        site.run("audit replay").assert_success().contains(": 3. Would change: 0. Not known: 0.")
    );

    let propose = |to: &str| {
        site.write("proposed.yaml", &site.read("nodeproof.yaml").replace(FIRST_USE, to));
        site.run(&format!("audit replay --policy {}", site.path("proposed.yaml").display()))
    };
    let with_policy = format!("{FIRST_USE}\n    boot: {{policy: boot.yaml}}");
    assert!(
        propose(&with_policy)
            .fails(1, "would be: refused: tpm_policy")
            .contains("Would change: 1.")
    );
    assert!(propose("").fails(1, "would be: refused: tpm_untrusted").contains("Would change: 3."));
    std::fs::remove_dir_all(site.path("audit/eventlogs")).unwrap();
    assert!(
        propose(&with_policy).fails(1, "its event log is not stored").contains("Not known: 3.")
    );

    // The PCR values are trusted because the quote covers them, not because the record has them.
    site.edit(&site.log_file(), changed[0]["tpm"]["pcrs"]["4"].as_str().unwrap(), &"0".repeat(64));
    site.run("audit replay").fails(1, "not those that were quoted");
}

#[test]
fn a_boot_that_was_refused_for_a_forged_log_does_not_pass_a_trial_by_that_log() {
    let mut world = World::new(Swtpm::BLANK, &[FIRST_USE]);
    let _verifier = world.enforce("");
    world.tpm.boot(&Firmware::booting("kernel 2", Firmware::COMMAND_LINE));
    world.tpm.write("eventlog", Firmware::good().log());
    world.worker.join().fails(1, "tpm_policy");
    let try_it = format!("tpm policy try {}", world.site.path("boot.yaml").display());
    world.site.run(&try_it).fails(1, "PCR 4");
}

#[test]
fn a_trial_policy_shows_who_would_fail_and_refuses_nobody() {
    let mut world = World::new(Swtpm::BLANK, &[FIRST_USE]);
    world.enforce("").stop().assert_success();
    world.site.edit("nodeproof.yaml", "{policy:", "{trial_policy:");
    let (site, try_it) =
        (&world.site, format!("tpm policy try {}", world.site.path("boot.yaml").display()));
    assert!(site.run(&try_it).assert_success().contains("passes"));

    // A boot continues without a verifier, and the machine attests as soon as a verifier is up.
    world.tpm.boot(&Firmware::booting("kernel 2", Firmware::COMMAND_LINE));
    assert!(world.worker.join().stderr.contains("not attested yet"));
    let _verifier = site.serve();
    assert!(world.worker.agent("renew").run().assert_success().contains("Renewed"));
    assert!(!world.worker.agent("renew").run().assert_success().contains("Renewed"));

    assert!(
        site.records("joined")[1]["findings"][0]
            .as_str()
            .unwrap()
            .contains("the trial policy would refuse it: in PCR 4")
    );
    assert!(site.run("nodes show worker-1").assert_success().contains("Trial policy"));
    site.run(&try_it).fails(1, "not among the policy's applications");
    site.run(&format!("{try_it} --group other")).fails(1, "no such join");

    // tpm2-tools accept the agent's quote as the audit log stores it.
    let logged = latest_tpm(site);
    let bytes = |value: &Value| serde_json::from_value::<Bytes>(value.clone()).unwrap().0;
    let key = bytes(&logged["attestation_key"]);
    world.tpm.write("ak.pub", [&(key.len() as u16).to_be_bytes(), &key[..]].concat());
    world.tpm.write("q.msg", bytes(&logged["quote"]["message"]));
    world.tpm.write("q.sig", bytes(&logged["quote"]["signature"]));
    world.tpm.tool("pcrread sha256:0,1,2,3,4,5,6,7,8,9,11,12,13,14,15 -F serialized -o q.pcrs");
    world.tpm.tool(&format!(
        "checkquote -u ak.pub -m q.msg -s q.sig -f q.pcrs -g sha256 -q {}",
        logged["nonce"].as_str().unwrap()
    ));
    let values = &tools::pcrs(&world.tpm.read("q.pcrs")).unwrap()[&nodeproof_tpm::Hash::Sha256];
    assert_eq!(logged["pcrs"]["4"], hex::encode(&values[&4]));
}

#[test]
fn a_node_that_boots_badly_loses_its_certificates_and_no_pod_can_bring_that_about() {
    let mut world = Enforced::new("ledger: cluster,");
    let mut worker = world.worker(1);
    let mut tpm = Swtpm::new(&worker.host, PORT, Swtpm::BLANK);
    tpm.boot(&Firmware::good());
    worker.claim += &format!(" {}", tpm.flags());
    world.site.write(
        "boot.yaml",
        &world
            .site
            .offline(&format!("tpm policy learn --eventlog {}", tpm.path("eventlog")))
            .assert_success(),
    );
    for line in ["tpm: required", FIRST_USE, "boot: {policy: boot.yaml, drop_certificates: true}"] {
        world.site.configure_workers(line);
    }
    world.install();
    let (Enforced { site, cluster, .. }, _verifier) = (&world, world.serve());
    worker.join().assert_success();
    world.register(&worker).assert_success();
    let level = || {
        cluster.get("node worker-1")["metadata"]["labels"]["node-restriction.kubernetes.io/attestation"].take()
    };
    wait_until("the label shows the weaker level", || level() == "tpm-first-use");
    assert_eq!(
        cluster.get("endorsementkeys")["items"][0]["spec"]["instance"],
        "inventory/worker-1"
    );
    let denial = cluster.outcome(&cluster.request(&worker.caller(), "worker-1", &[])).unwrap_err();
    assert!(denial.contains("join_required"), "a copied certificate renews nowhere: {denial}");

    let mut pod = site.claimant("worker-1", &worker.host);
    pod.join().fails(1, "tpm_required");
    pod.claim += &format!(" --tpm {} --tpm-event-log /dev/null", tpm.device());
    pod.join().fails(1, "identity_conflict");
    assert_eq!(site.run("nodes show worker-1 --json").json()["state"], "joined");

    tpm.boot(&Firmware::booting("kernel 2", Firmware::COMMAND_LINE));
    worker.join().fails(1, "its certificates are dropped");
    assert_eq!(site.run("nodes show worker-1 --json").json()["state"], "decertified");
    wait_until("it is denied", || {
        world.kubectl_as(&worker, "get services").stderr.contains("unknown_credential")
    });
    tpm.boot(&Firmware::good());
    worker.join().assert_success();
    world.kubectl_as(&worker, "get services").assert_success();

    site.run("nodes forget worker-1").assert_success();
    assert_eq!(cluster.get("endorsementkeys")["items"], json!([]));
}

#[test]
fn a_tpm_that_cannot_serve_gets_its_own_message() {
    let world =
        World::new(Swtpm::BLANK, &["endorsement: {trust: [manufacturer], roots: cluster-ca.crt}"]);
    let (World { site, worker, tpm, .. }, _verifier) = (&world, world.site.serve());
    worker.join().fails(1, "the TPM holds no EK certificate");
    for (port, setup, words) in
        [(10, "", "TPM 1.2"), (20, "--tpm2 --pcr-banks sha1", "no active SHA-256 bank")]
    {
        let other = Swtpm::new(&worker.host, PORT + port, setup);
        world.reinstalled(&other.flags()).join_with_retries().run().fails(2, words);
    }
    world.reinstalled("--tpm --tpm-device /nonexistent").join().fails(3, "cannot open the TPM");
    world.reinstalled(&tpm.device()).join().fails(2, "need --tpm");
    site.assert_nobody_joined();
}

fn assert_untouched(tpm: &Swtpm) {
    for kind in ["transient", "loaded-session", "saved-session"] {
        assert_eq!(tpm.tool(&format!("getcap handles-{kind}")), "", "{kind}");
    }
    assert!(tpm.tool("getcap properties-variable").contains("TPM2_PT_LOCKOUT_COUNTER: 0x0"));
}

#[test]
fn an_endorsement_password_works_and_a_wrong_one_counts_towards_no_lockout() {
    let world = World::new(Swtpm::CERTIFIED, &[FIRST_USE]);
    let (World { worker, tpm, .. }, _verifier) = (&world, world.site.serve());
    // Only the TPM's owner hierarchy can read this index, and that hierarchy has a password too.
    tpm.tool("nvdefine 0x1c00100 -C o -s 4 -a ownerread|ownerwrite");
    tpm.write("data", "abcd");
    tpm.tool("nvwrite 0x1c00100 -C o -i data");
    tpm.tool("changeauth -c owner other");
    tpm.tool("changeauth -c endorsement s3cret");
    let with_password =
        world.reinstalled(&format!("{} --tpm-password-file {}", tpm.flags(), tpm.path("password")));
    tpm.write("password", "wrong");
    for machine in [worker, &with_password, worker, &with_password] {
        machine.join_with_retries().run().fails(2, "--tpm-password-file");
    }
    assert_untouched(tpm);
    tpm.write("password", "s3cret\n");
    with_password.join().assert_success();
    assert!(!with_password.read("var/lib/nodeproof/state.json").contains("s3cret"));
}

#[test]
fn joins_leave_nothing_in_the_tpm() {
    join_repeatedly(20);
}

#[test]
#[ignore = "long"]
fn a_thousand_joins_leave_nothing_in_the_tpm() {
    join_repeatedly(1000);
}

fn join_repeatedly(joins: usize) {
    let mut world = World::new(Swtpm::CERTIFIED, &[FIRST_USE]);
    world.worker.claim += " --tpm-identity";
    let mut verifier = world.site.serve();
    world.worker.join().assert_success();
    for count in 1..joins {
        // The verifier restarts before it concludes that the machine is renewing in a loop.
        if count % 250 == 0 {
            verifier.stop().assert_success();
            verifier = world.site.serve();
        }
        world.worker.renew().assert_success();
    }
    world.site.run("nodes revoke worker-1").assert_success();
    world.worker.renew().fails(1, "revoked");
    assert_untouched(&world.tpm);
    let nonces: std::collections::HashSet<_> = world
        .site
        .records("joined")
        .iter()
        .map(|record| record["tpm"]["nonce"].to_string())
        .collect();
    assert_eq!(nonces.len(), joins);
}

/// Passes the agent's commands from port `from` to `to`, unless `meddle` has a reply for one.
fn interpose(
    host: &Host,
    from: u16,
    to: u16,
    meddle: impl Fn(&[u8]) -> Option<Vec<u8>> + Send + 'static,
) {
    let _visit = host.visit();
    let listener = TcpListener::bind(("127.0.0.1", from)).unwrap();
    std::thread::spawn(move || {
        for mut agent in listener.incoming().take(2000).flatten() {
            let mut command = [0; 4096];
            let Ok(length @ 1..) = agent.read(&mut command) else { continue };
            let reply = meddle(&command[..length]).unwrap_or_else(|| ask(to, &command[..length]));
            agent.write_all(&reply).unwrap();
        }
    });
}

fn ask(port: u16, command: &[u8]) -> Vec<u8> {
    let (mut tpm, mut reply) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), [0; 8192]);
    tpm.write_all(command).unwrap();
    let length = tpm.read(&mut reply).unwrap();
    reply[..length].into()
}

#[test]
fn the_agent_outlasts_a_busy_tpm_and_pcrs_that_move_during_the_quote() {
    static QUOTES: AtomicUsize = AtomicUsize::new(0);
    let world = World::new(Swtpm::BLANK, &[FIRST_USE]);
    let (host, _verifier) = (&world.worker.host, world.site.serve());
    interpose(host, PORT + 11, PORT + 1, |_| None);
    interpose(host, PORT + 10, PORT, |command| {
        let code = |code: &str| Some(hex::decode(format!("80010000000a{code}")).unwrap());
        match (command[6..10] == [0, 0, 1, 0x58]).then(|| QUOTES.fetch_add(1, Ordering::Relaxed))? {
            0..8 => code("00000922"),
            8..16 => code("00000908"),
            16..19 => {
                let extend = format!(
                    "80020000004100000182 0000000f 00000009400000090000000000 00000001000b{}",
                    "ab".repeat(32)
                );
                assert_eq!(
                    ask(PORT, &hex::decode(extend.replace(' ', "")).unwrap())[6..10],
                    [0; 4]
                );
                None
            }
            _ => None,
        }
    });
    world
        .reinstalled(
            &world.tpm.flags().replace(&format!("port={PORT}"), &format!("port={}", PORT + 10)),
        )
        .join()
        .assert_success();
    assert_eq!(QUOTES.load(Ordering::Relaxed), 20);
    assert_untouched(&world.tpm);
}
