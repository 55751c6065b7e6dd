//! These tests check that each issuer produces a certificate that the API server accepts.

use std::process::Command;

use nodeproof_protocol::Bytes;
use nodeproof_tests::lab::{Enforced, Kubernetes, Lab, Moto, Openssl, REGION};
use nodeproof_tests::{Host, Machine, Run, Site, wait_until};
use serde_json::json;

const SOFTHSM: &str = "/usr/lib/softhsm/libsofthsm2.so";
const BOOTSTRAP: &str = "etc/kubernetes/bootstrap-kubelet.conf";

/// Returns a verifier whose CA certificates are `bundle`, and whose CA key is in `place`.
fn site_with(host: &Host, bundle: &str, place: &str) -> Site {
    let site = Site::init(host, "");
    site.write("cluster-ca.crt", bundle);
    std::fs::remove_file(site.path("cluster-ca.key")).unwrap();
    site.prepend(&format!("cluster_ca: {{{place}}}"));
    site
}

#[track_caller]
fn assert_is_worker_1(cluster: &Kubernetes, worker: &Machine) {
    let who = cluster.kubectl_as(&worker.path(Machine::CLIENT), "auth whoami -o json").json();
    assert_eq!(who["status"]["userInfo"]["username"], "system:node:worker-1");
}

fn token_in(kubeconfig: &str) -> String {
    kubeconfig.split_once("token: \"").unwrap().1[..23].into()
}

#[test]
fn a_ca_key_in_a_pkcs11_token_signs() {
    let (lab, ssl) = (Lab::new(), Openssl::default());
    std::fs::create_dir(ssl.path("tokens")).unwrap();
    ssl.write("softhsm.conf", &format!("directories.tokendir = {}\n", ssl.path("tokens")));
    let hsm = |words: &str| {
        Command::new("softhsm2-util")
            .env("SOFTHSM2_CONF", ssl.path("softhsm.conf"))
            .words(words)
            .run()
            .assert_success()
    };
    hsm("--init-token --free --label cluster --so-pin 0000 --pin s3cret-pin");
    let kinds = [
        ("p256", "ec -pkeyopt ec_paramgen_curve:P-256"),
        ("p384", "ec -pkeyopt ec_paramgen_curve:P-384"),
        ("rsa", "rsa:2048"),
    ];
    let mut bundle = String::new();
    for (id, (name, kind)) in kinds.into_iter().enumerate() {
        ssl.run(&format!(
            "req -x509 -nodes -newkey {kind} -subj /CN={name} -keyout {name}.key -out {name}.crt"
        ));
        hsm(&format!(
            "--import {} --token cluster --label {name} --id 0{id} --pin s3cret-pin",
            ssl.path(&format!("{name}.key"))
        ));
        bundle += &ssl.read(&format!("{name}.crt"));
    }

    let (control, host) = (lab.host("198.18.0.5"), lab.host("198.18.0.11"));
    let cluster = Kubernetes::start(&control, &bundle);
    let site = |key: &str, token: &str, pin: &str, bundle: &str| {
        let mut site = site_with(
            &control,
            bundle,
            &format!("pkcs11: {{module: {SOFTHSM}, token: {token}, key: {key}, pin_file: pin}}"),
        );
        site.environment.push(("SOFTHSM2_CONF", ssl.path("softhsm.conf")));
        site.write("pin", pin);
        site
    };
    for (name, _) in kinds {
        let site = site(name, "cluster", "s3cret-pin\r\n", &bundle);
        let (worker, verifier) = (site.list("worker-1", &host), site.serve());
        worker.join().assert_success();
        assert_is_worker_1(&cluster, &worker);
        assert!(!verifier.stop().assert_success().contains("s3cret"));
    }
    site("p256", "cluster", "wrong", &bundle).run("check").fails(2, "refused the PIN");
    site("p256", "other", "s3cret-pin", &bundle).run("check").fails(2, "no token has the label");
    site("none", "cluster", "s3cret-pin", &bundle).run("check").fails(2, "0 private keys");
    site("rsa", "cluster", "s3cret-pin", &cluster.read("ca.crt"))
        .run("check")
        .fails(2, "no certificate of cluster_ca.cert");
}

#[test]
fn a_ca_key_in_aws_kms_signs_for_as_long_as_it_is_allowed_and_is_the_ca_s() {
    let (lab, ssl, moto) = (Lab::new(), Openssl::default(), Moto::start());
    // The roots' own signatures are never checked, so a throwaway key signs them.
    ssl.run("genrsa -out scratch.key 2048");
    let new_ca = |spec: &str| {
        let made = moto.kms("CreateKey", &json!({ "KeySpec": spec, "KeyUsage": "SIGN_VERIFY" }));
        let id = made["KeyMetadata"]["KeyId"].as_str().unwrap().to_owned();
        let Bytes(public) = serde_json::from_value(
            moto.kms("GetPublicKey", &json!({ "KeyId": id }))["PublicKey"].take(),
        )
        .unwrap();
        std::fs::write(ssl.path("public.der"), public).unwrap();
        ssl.write("extensions", "basicConstraints=critical,CA:TRUE\n");
        let certificate = ssl.run(&format!(
            "x509 -new -subj /CN={id} -key scratch.key -force_pubkey public.der -extfile extensions"
        ));
        (id, certificate)
    };
    let keys = ["ECC_NIST_P256", "ECC_NIST_P384", "RSA_2048"].map(new_ca);
    let (control, host) = (lab.host("198.18.0.5"), lab.host("198.18.0.11"));
    let cluster = Kubernetes::start(
        &control,
        &keys.iter().map(|(_, certificate)| certificate.as_str()).collect::<String>(),
    );

    let place = format!(
        "aws_kms: {{key: alias/ca, region: {REGION}, endpoint: '{}', insecure_http: true}}",
        Moto::url()
    );
    let mut site = site_with(&control, "", &place);
    moto.serve_site(&mut site, &["kms:Sign"], &format!("image: {}", Moto::IMAGE));
    let point_alias_at =
        |id: &str| moto.kms("CreateAlias", &json!({ "AliasName": "alias/ca", "TargetKeyId": id }));
    let worker = site.list("worker-1", &host);
    for (id, certificate) in &keys {
        point_alias_at(id);
        site.write("cluster-ca.crt", certificate);
        let _verifier = site.serve();
        worker.join().assert_success();
        worker.renew().assert_success();
        assert_is_worker_1(&cluster, &worker);

        moto.kms("DeleteAlias", &json!({ "AliasName": "alias/ca" }));
        point_alias_at(&new_ca(if *id == keys[2].0 { "RSA_2048" } else { "ECC_NIST_P256" }).0);
        worker.renew().fails(3, "unavailable");
        site.refusal("unavailable", "the KMS key \"alias/ca\"");
        moto.kms("DeleteAlias", &json!({ "AliasName": "alias/ca" }));
    }
    site.refusal("unavailable", "no longer the CA's");
    point_alias_at(&keys[2].0);
    moto.allow("User", "verifier", &["ec2:DescribeInstances"]);
    site.run("check").fails(1, "kms:Sign");
}

#[test]
fn with_the_csr_api_the_verifier_holds_no_ca_key() {
    let mut world = Enforced::new("");
    world.issue_by("csr", "serving: agent, serving_lifetime: 2h, lifetime: 1h");
    world.install();
    let (worker, _verifier) = (world.worker(1), world.serve());
    worker.join().fails(3, "unavailable");
    world.site.refusal("unavailable", "--cluster-signing-key-file");
    assert_eq!(world.cluster.get("csr")["items"], json!([]));

    world.cluster.start_controllers("");
    let mut booted = world.site.claimant("worker-2", &world.worker(2).host);
    booted.claim += " --exec-plugin";
    world.cluster.wait_for_node("worker-2", &mut booted.boot());
    worker.join_with_retries().run().assert_success();
    world.register(&worker).assert_success();
    assert_eq!(worker.certified_names(), ["worker-1", "198.18.0.11"]);
    assert_eq!(worker.read("etc/kubernetes/pki/ca.crt"), world.cluster.read("ca.crt"));
    let status = worker.status();
    let time = |field: &str| status[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    assert!((59..=60).contains(&time("expires_at").duration_since(time("issued_at")).as_mins()));

    // A renewal is also written to the audit log before Kubernetes signs the certificate.
    let before = world.site.records("admitted").len();
    worker.renew().assert_success();
    assert_eq!(world.site.records("admitted").len(), before + 1);
    world.kubectl_as(&worker, "get node worker-1").assert_success();
}

#[test]
fn a_token_gets_its_own_node_s_certificate_once_and_is_then_deleted() {
    let mut world = Enforced::new("ledger: cluster,");
    world.issue_by("token", "");
    world.install();
    world.cluster.start_controllers("");
    let Enforced { site, cluster, .. } = &world;
    let (worker, other, _verifier) = (world.worker(1), world.worker(2), world.serve());
    other.join().assert_success();
    assert!(worker.join().assert_success().contains("works once"));
    let earlier = token_in(&worker.read(BOOTSTRAP));
    worker.join().assert_success();
    assert_eq!(token_in(&worker.read(BOOTSTRAP)), earlier, "a repeated join asks for nothing");
    worker.renew().assert_success();
    let token = token_in(&worker.read(BOOTSTRAP));
    let (caller, secret) = (format!("--token {token}"), |token: &str| {
        format!("-n kube-system get secret bootstrap-token-{}", &token[..6])
    });
    cluster.kubectl(&secret(&earlier)).fails(1, "NotFound");

    for name in ["worker-2", "control", "unknown"] {
        assert!(
            cluster
                .outcome(&cluster.request(&caller, name, &[]))
                .unwrap_err()
                .contains("unknown_token"),
            "{name}"
        );
    }
    let both = [(); 2].map(|()| cluster.request(&caller, "worker-1", &[]));
    let issued: Vec<_> = both.iter().filter_map(|request| cluster.outcome(request).ok()).collect();
    assert_eq!(issued.len(), 1);
    cluster.kubectl_as(&issued[0], "get services").assert_success();
    wait_until("the token is deleted", || {
        cluster.kubectl(&secret(&token)).stderr.contains("NotFound")
    });

    site.wait_for_record("joined", json!({ "node": "worker-1", "token_id": token[..6] }));
    site.wait_for_record(
        "approved",
        json!({ "node": "worker-1", "user": format!("system:bootstrap:{}", &token[..6]) }),
    );
    site.wait_for_record("issued", json!({ "node": "worker-1", "usage": "client" }));
    let everything =
        site.audit_text() + &cluster.get("nodeidentities").to_string() + &_verifier.log();
    assert!(!everything.contains(&token[7..]));
}

#[test]
#[ignore = "long"]
fn a_kubelet_bootstraps_with_its_token_and_gets_another_after_its_certificate_has_expired() {
    let mut world = Enforced::new("");
    world.issue_by("token", "token_lifetime: 30s");
    world.install();
    world.cluster.start_controllers("--cluster-signing-duration=60s");
    let (worker, _verifier) = (world.worker(1), world.serve());
    let mut booted = worker.boot();
    world.cluster.wait_for_node("worker-1", &mut booted);
    assert!(booted.agent("renew").run().assert_success().contains("up to date"));
    assert!(!worker.on_disk(BOOTSTRAP).exists(), "a spent token is removed");
    let status = booted.agent("status --json").run().json()["status"].take();
    assert_eq!(status["renewed_by_kubelet"], true);
    drop(booted);

    world.cluster.kubectl("delete node worker-1").assert_success();
    let all_expired = || world.site.run("nodes show worker-1 --json").json()["state"] == "expired";
    wait_until("its certificates have expired", all_expired);
    world.cluster.wait_for_node("worker-1", &mut worker.boot());
    assert_eq!(world.site.records("joined").len(), 2);
}

#[test]
fn kubeadm_joins_with_a_pinned_ca_and_upgrades_the_node_later() {
    let mut world = Enforced::new("ledger: cluster, unadopted_nodes: deny,");
    world.issue_by("token", "");
    world.install();
    world.cluster.start_controllers("");
    let (mut worker, _verifier) = (world.worker(1), world.serve());
    worker.claim += " --kubeadm";
    worker.join().assert_success();
    let config = worker.read("etc/kubernetes/nodeproof-kubeadm.yaml");
    assert!(!config.to_lowercase().contains("unsafe"), "{config}");
    let ca = String::from(Bytes(world.cluster.read("ca.crt").into()));
    assert!(worker.read("etc/kubernetes/nodeproof-discovery.conf").contains(&ca));
    world.site.run("nodes forget worker-1").assert_success();

    let mut booted = worker.boot();
    booted.wait_for("lab: kubeadm joined");
    world.cluster.wait_for_node("worker-1", &mut booted);
    world.cluster.apply(&Kubernetes::pod("hello", "worker-1")).assert_success();
    wait_until("the API server gets a pod's log by IP", || {
        world.cluster.kubectl("logs hello").stdout == "hello\n"
    });

    booted.command("kubeadm upgrade node").run().assert_success();
    drop(booted);
    world.cluster.kubectl("delete node worker-1").assert_success();
    world.cluster.wait_for_node("worker-1", &mut worker.boot());
    assert_eq!(world.site.records("joined").len(), 2, "a reboot is no new join");
}
