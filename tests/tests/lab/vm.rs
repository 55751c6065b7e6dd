//! These tests boot a virtual machine with real firmware, real boot loaders and a real kernel.

use std::time::Instant;

use axum::Router;
use nodeproof_protocol::Bytes;
use nodeproof_tests::lab::images::{COMMAND_LINE, Image};
use nodeproof_tests::lab::{Enforced, HUB, Lab, Openssl, Vm, Web};
use nodeproof_tests::{Daemon, Finished, Machine, Run, Site, binary, wait_until};
use nodeproof_tpm::Sha256;
use serde_json::{Value, json};

const RESIDENT: &str = "nodeproof-agent renew --resident --root /state >/dev/console 2>&1 &";

fn require_a_tpm(site: &Site) {
    for line in [
        "tpm: required",
        "endorsement: {trust: [first_use]}",
        "continuous: {interval: 2s, stale_after: 1h}",
    ] {
        site.configure_workers(line);
    }
}

fn site(lab: &Lab) -> Site {
    let site = Site::init(&lab.host("198.18.0.5"), "");
    require_a_tpm(&site);
    site
}

fn join(vm: &Vm, machine: &Machine) -> Finished {
    vm.run(&format!(
        "nodeproof-agent join {} --tpm --timeout 0 --root /state",
        machine.join_flags()
    ))
}

fn enforce(site: &Site, verifier: &mut Daemon, learn: &str) -> String {
    let policy = site.run(&format!("tpm policy learn {learn}")).assert_success();
    site.write("boot.yaml", &policy);
    site.configure_workers("boot: {policy: boot.yaml}");
    site.reload(verifier).unwrap();
    policy
}

#[test]
fn an_unknown_program_taints_its_node_and_an_allowed_upgrade_does_not() {
    let mut world = Enforced::new("mode: enforce,");
    require_a_tpm(&world.site);
    world.site.write("ima.yaml", "version: 1");
    world.site.configure_workers("ima: {trial_policy: ima.yaml}");
    world.install();
    let (site, mut verifier, mut vm) = (&world.site, world.serve(), Vm::new(11));
    let machine = site.list("worker-1", &vm.host());
    vm.boot(&Image::direct(COMMAND_LINE));
    join(&vm, &machine).assert_success();
    site.write("client.pem", &vm.run(&format!("cat /state/{}", Machine::CLIENT)).assert_success());
    let node = json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "worker-1" } });
    world
        .cluster
        .create_with(&nodeproof_tests::lab::Kubernetes::pem(&site.path("client.pem")), &node)
        .assert_success();
    vm.run(RESIDENT).assert_success();
    site.wait_for_health("worker-1", "good");

    // The policy has what the node has run, and the next version of a program from an image.
    let upgrade = "#!/bin/sh\necho version 2\n";
    std::fs::create_dir(site.path("image")).unwrap();
    site.write("image/tool", upgrade);
    site.host.command("chmod").arg("+x").arg(site.path("image/tool")).run().assert_success();
    site.write(
        "ima.yaml",
        &site
            .run(&format!("tpm ima learn worker-1 --root {}", site.path("image").display()))
            .assert_success(),
    );
    site.edit("nodeproof.yaml", "trial_policy: ima.yaml", "policy: ima.yaml");
    enforce(site, &mut verifier, "worker-1");
    wait_until("the trial has ended", || site.health("worker-1")["trial_failure"].is_null());
    let records = site.records("attestation_changed").len();
    let run = |path: &str, text: &str| {
        let encoded = String::from(Bytes(text.into()));
        vm.run(&format!("echo {encoded} | base64 -d >{path}; chmod +x {path}; {path}"))
            .assert_success();
    };
    run("/bin/tool", upgrade);
    vm.run("sleep 5; nodeproof-agent renew --force --root /state").assert_success();
    assert_eq!(site.records("attestation_changed").len(), records, "{}", site.health("worker-1"));

    run("/tmp/miner", "#!/bin/sh\n");
    let began = Instant::now();
    wait_until("it is tainted", || {
        world.cluster.get("node worker-1")["spec"]["taints"].to_string().contains("unattested")
    });
    println!("tainted after {:.1?}, with an interval of 2 s", began.elapsed());
    let named =
        format!("the IMA policy does not allow /tmp/miner ({})", Sha256::of(b"#!/bin/sh\n"));
    assert_eq!(site.wait_for_health("worker-1", "bad"), named);
    site.run("audit replay").assert_success();

    vm.boot(&Image::direct(COMMAND_LINE));
    join(&vm, &machine).assert_success();
    vm.run(RESIDENT).assert_success();
    wait_until("a reboot has healed it", || {
        !world.cluster.get("node worker-1")["spec"]["taints"].to_string().contains("unattested")
    });
    assert_eq!(site.health("worker-1")["state"], "good");
}

#[test]
#[ignore = "long"]
fn one_learned_policy_serves_grub_with_any_root_uuid_and_no_other_command_line() {
    let lab = Lab::new();
    let (site, mut vms) = (site(&lab), [Vm::new(11), Vm::new(12)]);
    let machines = [site.list("worker-1", &vms[0].host()), site.list("worker-2", &vms[1].host())];
    let mut verifier = site.serve();
    for ((vm, machine), serial) in vms.iter_mut().zip(&machines).zip(["1111aaaa", "2222bbbb"]) {
        vm.boot(&Image::grub(serial, ""));
        join(vm, machine).assert_success();
        vm.power_off();
    }
    let policy = enforce(&site, &mut verifier, "--group workers");
    assert!(
        policy.contains("secure_boot: true")
            && policy.contains("files:")
            && !policy.contains("1111"),
        "{policy}"
    );
    vms[0].boot(&Image::grub("3333cccc", ""));
    join(&vms[0], &machines[0]).assert_success();
    vms[0].boot(&Image::grub("1111aaaa", "selinux=0"));
    join(&vms[0], &machines[0]).fails(1, "the command line changed");
}

#[test]
#[ignore = "long"]
fn a_signed_policy_takes_a_new_image_at_every_phase_and_no_denied_or_foreign_one() {
    let (lab, ssl) = (Lab::new(), Openssl::default());
    let (site, mut vm) = (site(&lab), Vm::new(11));
    let (machine, key) = (site.list("worker-1", &vm.host()), ssl.path("pcr.key"));
    [
        "genrsa -out pcr.key 2048",
        "genrsa -out other.key 2048",
        "pkey -in pcr.key -pubout -out pcr.pem",
    ]
    .iter()
    .for_each(|words| _ = ssl.run(words));
    let mut verifier = site.serve();
    vm.boot(&Image::unified(COMMAND_LINE, key.as_ref()));
    join(&vm, &machine).assert_success();
    let policy = enforce(
        &site,
        &mut verifier,
        &format!("worker-1 --signed-by {}", std::path::Path::new(&ssl.path("pcr.pem")).display()),
    );
    assert!(!policy.contains("applications"), "{policy}");

    let next = Image::unified(&format!("{COMMAND_LINE} release=2"), key.as_ref());
    vm.boot(&next);
    join(&vm, &machine).assert_success();
    vm.run(RESIDENT).assert_success();
    site.wait_for_health("worker-1", "good");
    let calculated: Value =
        serde_json::from_slice(&std::fs::read(next.path("calculated.json")).unwrap()).unwrap();
    for (phase, expected) in ["enter-initrd", "leave-initrd", "sysinit", "ready"]
        .into_iter()
        .zip(calculated["sha256"].as_array().unwrap())
    {
        // This is TPM2_PCR_Extend, as systemd-pcrphase sends it.
        let extend = format!(
            "800200000041000001820000000b0000000940000009000000000000000001000b{}",
            hex::encode(Sha256::of(phase.as_bytes()).0)
        );
        vm.run(&format!("echo {extend} | xxd -r -p >/tmp/extend; dd if=/tmp/extend of=/dev/tpmrm0; nodeproof-agent renew --force --root /state")).assert_success();
        let joined = site.records("joined").pop().unwrap();
        assert_eq!(
            (&joined["tpm"]["pcrs"]["11"], &joined["tpm"]["boot_changed"]),
            (&expected["hash"], &Value::Null),
            "{phase}"
        );
    }
    assert_eq!(site.records("attestation_changed").len(), 1);

    site.append(
        "boot.yaml",
        &format!("denied: ['sha256:{}']\n", calculated["sha256"][0]["hash"].as_str().unwrap()),
    );
    site.reload(&mut verifier).unwrap();
    assert!(site.wait_for_health("worker-1", "bad").contains("denies this unified kernel image"));
    vm.boot(&Image::unified(COMMAND_LINE, ssl.path("other.key").as_ref()));
    join(&vm, &machine).fails(1, "no key in signed_by");
}

#[test]
#[ignore = "long"]
fn debian_joins_by_cloud_init_and_its_reboot_passes_the_policy_of_its_first_boot() {
    let lab = Lab::new();
    let (site, mut vm, image) = (site(&lab), Vm::new(11), Image::debian());
    site.list("worker-1", &vm.host());
    site.host
        .command("install")
        .arg("-s")
        .arg(binary("nodeproof-agent"))
        .arg(site.path("agent"))
        .run()
        .assert_success();
    let agent = std::fs::read(site.path("agent")).unwrap();
    let web = Web::serve(Router::new().fallback(async move || agent.clone()));
    let userdata = |agent: &str| {
        site.run(&format!("userdata --agent-url http://{HUB}:{}/agent --agent {agent}", web.port))
    };
    userdata(&std::env::var("NODEPROOF_DEFAULT_AGENT").unwrap()).fails(2, "no TPM support");
    vm.install_debian(
        &(userdata(site.path("agent").to_str().unwrap()).assert_success() + "hostname: worker-1\n"),
    );
    let mut verifier = site.serve();
    let mut boot = |joins: usize| {
        vm.power_on(&image);
        [
            "Linux version",
            "Run /init",
            "Welcome to \x1b",
            "running 'init-local'",
            "running 'init'",
            "running 'modules:config'",
            "finished at",
        ]
        .iter()
        .for_each(|words| vm.wait_for(words));
        wait_until("it has joined", || site.records("joined").len() >= joins);
        site.wait_for_health("worker-1", "good");
    };
    boot(1);
    enforce(&site, &mut verifier, "worker-1");
    boot(2);
    let last = site.records("joined").pop().unwrap();
    assert_eq!(
        last["tpm"]["reset_count"],
        site.records("joined")[0]["tpm"]["reset_count"].as_u64().unwrap() + 1
    );
    assert_eq!((site.records("refused").len(), site.records("attestation_changed").len()), (0, 1));
}
