//! These tests run against a real API server and real kubelets.

use nodeproof_tests::lab::{API_NAME, Kubernetes, Lab, Moto, Openssl};
use nodeproof_tests::{Machine, Run, Site};

#[test]
fn an_inventory_node_and_an_aws_node_go_ready_and_are_held_to_their_names() {
    let lab = Lab::new();
    let control = lab.host("198.18.0.5");
    let mut cluster = Kubernetes::start(&control, "");
    cluster.start_controllers("");
    let (moto, mut site) = (Moto::start(), Site::init(&control, &cluster.take_over_flags()));
    moto.serve_site(&mut site, &["ec2:DescribeInstances"], &format!("image: {}", Moto::IMAGE));
    site.run("check").assert_success();

    // The first node dials the API server by address, and the second by a name that only its hosts
    // file has.
    let (verifier, metal) = (site.serve(), site.list("worker-1", &lab.host("198.18.0.11")));
    let mut metal_on = metal.boot();
    let node = cluster.wait_for_node("worker-1", &mut metal_on);
    assert_eq!(node["status"]["addresses"][0]["address"], "198.18.0.11");

    verifier.stop().assert_success();
    site.edit("nodeproof.yaml", "\napi:\n", &format!("\napi:\n  name: {API_NAME}\n"));
    let (_verifier, host) = (site.serve(), lab.host("198.18.0.12"));
    let instance = moto.launch(&host, "");
    let (id, ec2) = (&instance.instance_id, instance.machine(&site, &host));
    let mut ec2_on = ec2.boot();
    let node = cluster.wait_for_node(id, &mut ec2_on);
    let zone = moto.describe(&instance, "availabilityZone");
    assert_eq!(node["spec"]["providerID"], format!("aws:///{zone}/{id}"));
    assert!(ec2.read(&format!("plain/{}", Machine::KUBECONFIG)).contains(API_NAME));

    // As for `kubectl logs`, the API server dials each kubelet by IP and checks its certificate.
    for name in ["worker-1", id] {
        assert_eq!(
            cluster
                .kubectl(&format!("get --raw /api/v1/nodes/{name}/proxy/healthz"))
                .assert_success(),
            "ok"
        );
    }

    let pem = metal.path(&format!("plain/{}", Machine::CLIENT));
    cluster.kubectl("create secret generic prize").assert_success();
    cluster.kubectl_as(&pem, "label node worker-1 mine=yes").assert_success();
    cluster.kubectl_as(&pem, "get secret prize").fails(1, "no relationship found");
    cluster.kubectl_as(&pem, &format!("get node {id}")).fails(1, "Forbidden");
    cluster
        .kubectl_as(&pem, "label node worker-1 node-restriction.kubernetes.io/x=y")
        .fails(1, "is not allowed to modify labels");
    assert_eq!(
        cluster.kubectl("get csr -o name").assert_success(),
        "",
        "nothing went around the verifier"
    );

    // A kubelet that is dialed by IP presents a renewed serving certificate only after a restart.
    let presents_the_file = || {
        let shown = control.command("openssl").words("s_client -connect 198.18.0.11:10250").run();
        assert!(shown.stdout.contains("BEGIN CERTIFICATE"), "{shown:?}");
        shown.stdout.contains(&metal.read(&format!("plain/{}", Machine::SERVING)))
    };
    assert!(presents_the_file());
    metal_on.agent("renew --force").run().assert_success();
    cluster.kubectl_as(&pem, "get node worker-1").assert_success();
    assert!(!presents_the_file());

    drop(metal_on);
    cluster.kubectl("delete node worker-1").assert_success();
    let mut metal_on = metal.boot();
    cluster.wait_for_node("worker-1", &mut metal_on);
    assert!(presents_the_file());
    assert_eq!(site.records("joined").len(), 3, "a reboot is no new join");
}

#[test]
fn every_form_of_ca_gives_certificates_that_the_api_server_and_openssl_take() {
    let (lab, ssl) = (Lab::new(), Openssl::default());
    let ca = |name: &str, key: &str, more: &str| {
        ssl.run(&key.replace("FILE", &format!("-out {name}.key")));
        ssl.run(&format!(
            "req -x509 -new -key {name}.key -subj /O=lab/CN={name} -out {name}.crt {more}"
        ));
    };
    const P256: &str = "ecparam -genkey -name prime256v1 FILE";
    ca("pkcs1", "genrsa -traditional FILE 2048", "");
    ca(
        "pkcs8",
        "genrsa FILE 3072",
        "-addext subjectKeyIdentifier=none -addext authorityKeyIdentifier=none",
    );
    ca("sec1", P256, "");
    ca("p384", "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384 FILE", "");
    ca("ed25519", "genpkey -algorithm ed25519 FILE", "");
    ca("root", P256, "");
    ca("middle", P256, "-CA root.crt -CAkey root.key -days 2");
    ca("signer", P256, "-CA middle.crt -CAkey middle.key");
    let all =
        |names: &str| names.split(' ').map(|n| ssl.read(&format!("{n}.crt"))).collect::<String>();
    let roots = all("pkcs1 pkcs8 sec1 p384 ed25519 root");
    ssl.write("roots.crt", &roots);

    let (control, host) = (lab.host("198.18.0.5"), lab.host("198.18.0.11"));
    let cluster = Kubernetes::start(&control, &roots);
    for (key, bundle) in [
        ("pkcs1", "pkcs1"),
        ("pkcs8", "pkcs8"),
        ("sec1", "pkcs1 sec1 p384"),
        ("p384", "p384"),
        ("ed25519", "ed25519"),
        ("signer", "signer middle root"),
        ("signer", "root signer middle"),
    ] {
        ssl.write("given.crt", &all(bundle).replace('\n', "\r\n"));
        let (certificates, key) = (ssl.path("given.crt"), ssl.path(&format!("{key}.key")));
        let site = Site::init(
            &control,
            &format!("--cluster-ca-cert {certificates} --cluster-ca-key {key}"),
        );
        let (worker, _verifier) = (site.list("worker-1", &host), site.serve());
        worker.join().assert_success();

        let who = cluster.kubectl_as(&worker.path(Machine::CLIENT), "auth whoami -o json").json();
        assert_eq!(who["status"]["userInfo"]["username"], "system:node:worker-1", "{bundle}");
        let serving = worker.path(Machine::SERVING).display().to_string();
        ssl.run(&format!("verify -CAfile roots.crt -untrusted {serving} -purpose sslserver -verify_ip 198.18.0.11 {serving}"));
        assert_eq!(worker.read("etc/kubernetes/pki/ca.crt"), all(bundle));

        let expires: jiff::Timestamp =
            worker.status()["expires_at"].as_str().unwrap().parse().unwrap();
        let days = (expires.duration_since(jiff::Timestamp::now()).as_hours() + 1) / 24;
        assert_eq!(days, if bundle.contains("middle") { 2 } else { 7 }, "never past a CA's end");
    }
}

#[test]
fn a_join_ca_that_is_a_chain_can_be_pinned_at_either_end() {
    let (lab, ssl) = (Lab::new(), Openssl::default());
    let new = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    ssl.run(&format!("{new} -subj /CN=root -keyout root.key -out root.crt"));
    ssl.run(&format!(
        "{new} -subj /CN=signer -keyout signer.key -out signer.crt -CA root.crt -CAkey root.key"
    ));
    let site = Site::init(&lab.host("198.18.0.5"), "");
    site.write("join-ca.crt", &(ssl.read("root.crt") + &ssl.read("signer.crt")));
    site.write("join-ca.key", &ssl.read("signer.key"));
    let _verifier = site.serve();

    for (name, address) in [("root", "198.18.0.11"), ("signer", "198.18.0.12")] {
        // The CA pin is computed as kubeadm documents it.
        ssl.run(&format!("pkey -in {name}.key -pubout -outform DER -out public"));
        let mut worker = site.list(name, &lab.host(address));
        let hash = &ssl.run("dgst -sha256 -r public")[..64];
        worker.trust = format!("--cluster lab.k8s.local --ca-hash sha256:{hash}");
        worker.join().assert_success();
    }
}

#[test]
fn a_ca_that_cannot_work_is_refused_at_the_start() {
    let (lab, ssl) = (Lab::new(), Openssl::default());
    let site = Site::init(&lab.host("198.18.0.5"), "");
    for (flags, words) in [
        (
            "-newkey ed25519 -nodes -subj /CN=a -addext basicConstraints=CA:FALSE",
            "not that of a CA",
        ),
        (
            "-newkey ed25519 -nodes -subj /CN=a -addext keyUsage=digitalSignature",
            "not that of a CA",
        ),
        ("-newkey ed25519 -passout pass:secret -subj /CN=a", "no passphrase"),
        ("-newkey rsa:1024 -nodes -subj /CN=a", "2048 to 4096"),
    ] {
        ssl.run(&format!("req -x509 {flags} -keyout ca.key -out ca.crt"));
        site.write("cluster-ca.crt", &ssl.read("ca.crt"));
        site.write("cluster-ca.key", &ssl.read("ca.key"));
        site.run("check").fails(2, words);
    }
    ssl.run("req -new -newkey ed25519 -nodes -subj /CN=old -keyout ca.key -out ca.csr");
    site.write("cluster-ca.crt", &ssl.run("x509 -req -in ca.csr -key ca.key -days 0"));
    site.write("cluster-ca.key", &ssl.read("ca.key"));
    site.run("check").fails(2, "the CA expired");
}
