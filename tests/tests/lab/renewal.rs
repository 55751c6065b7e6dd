//! These tests run real kubelets for longer than their certificates last.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::time::Duration;

use jiff::Timestamp;
use nodeproof_tests::lab::{Enforced, Kubernetes, Openssl};
use nodeproof_tests::{Machine, Run, wait_until};

/// Returns the times at which a node's lease was renewed, from a watch that misses none.
fn heartbeats(log: &str) -> Vec<Timestamp> {
    let events =
        log.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let times =
        events.filter_map(|event| event["object"]["spec"]["renewTime"].as_str()?.parse().ok());
    times.collect::<BTreeSet<_>>().into_iter().collect()
}

fn logs_work(cluster: &Kubernetes, pod: &str) -> bool {
    cluster.kubectl(&format!("logs {pod}")).stdout == "hello\n"
}

#[test]
#[ignore = "long"]
fn kubelets_live_through_three_lifetimes_with_no_restart_and_their_logs_work_by_ip() {
    let mut world = Enforced::new("ledger: cluster, unadopted_nodes: deny,");
    world.site.prepend("certificates: {lifetime: 25s}");
    world.install();
    world.cluster.start_controllers("--cluster-signing-duration=60s");
    let Enforced { site, cluster, .. } = &world;
    let (mut by_plugin, by_file, _verifier) = (world.worker(1), world.worker(2), world.serve());
    by_plugin.claim += " --exec-plugin";
    let mut booted = [by_plugin.boot(), by_file.boot()];
    let mut watches = Vec::new();
    let mut resident = None;
    for (name, booted) in ["worker-2", "worker-1"].into_iter().zip(booted.iter_mut().rev()) {
        booted.wait_for("lab: the kubelet starts");
        resident.get_or_insert_with(|| booted.agent("renew --resident --interval 1s").start());
        cluster.wait_for_node(name, booted);
        cluster.apply(&Kubernetes::pod(name, name)).assert_success();
        wait_until("its logs work", || logs_work(cluster, name));
        let watch = format!(
            "get --raw /apis/coordination.k8s.io/v1/leases?watch=1&resourceVersion=0&fieldSelector=metadata.name={name}"
        );
        watches.push(cluster.kubectl_with("--kubeconfig super-admin.conf", &watch).start());
    }

    // The wait outlasts three client certificates, and each node's current serving certificate.
    let until = Timestamp::now() + Duration::from_secs(80);
    wait_until("three lifetimes have passed", || Timestamp::now() > until);
    for (name, watch) in ["worker-2", "worker-1"].into_iter().zip(&watches) {
        // The API server's earlier connection would hide an expired certificate.
        cluster.write(
            "now.crt",
            &site
                .host
                .command("openssl")
                .words(&format!("s_client -connect 198.18.0.1{}:10250", &name[7..]))
                .run()
                .stdout,
        );
        site.host
            .command("openssl")
            .current_dir(cluster.path(""))
            .words("verify -CAfile ca.crt now.crt")
            .run()
            .assert_success();
        assert!(logs_work(cluster, name));

        // A heartbeat is due every ten seconds, so a gap of twenty means that one was dropped.
        let beats = heartbeats(&watch.log());
        assert!(beats.len() >= 7, "{name}: {beats:?}");
        assert!(
            beats.windows(2).all(|pair| pair[1].duration_since(pair[0]).as_secs() < 20),
            "{name}: {beats:?}"
        );
        let of_it =
            |event| site.records(event).iter().filter(|record| record["node"] == name).count();
        // The plugin renews only when the kubelet next calls it, so some certificates are renewed
        // late.
        assert!(of_it("joined") >= 4, "{name}: three lifetimes take four certificates");
        assert!(of_it("issued") >= 2, "{name}");
    }
    assert_eq!(booted.each_ref().map(|booted| booted.kubelet_starts()), [1, 1]);
    assert_eq!(site.records("denied"), [] as [serde_json::Value; 0]);

    // Between renewals, nothing else can take the resident agent's port.
    let _visit = by_file.host.visit();
    assert!(TcpListener::bind("198.18.0.12:3987").is_err());
    resident.unwrap().stop().assert_success();
    assert!(TcpListener::bind("198.18.0.12:3987").is_ok());
}

#[test]
#[ignore = "long"]
fn a_node_that_was_off_past_its_certificate_s_end_comes_back_by_itself() {
    let mut world = Enforced::new("");
    world.site.prepend("certificates: {lifetime: 20s}");
    world.install();
    world.cluster.start_controllers("");
    let (mut worker, _verifier) = (world.worker(1), world.serve());
    worker.claim += " --exec-plugin";
    world.cluster.wait_for_node("worker-1", &mut worker.boot());
    world.cluster.kubectl("delete node worker-1").assert_success();
    wait_until("its certificate has expired", || {
        world.site.run("nodes show worker-1 --json").json()["state"] == "expired"
    });
    world.cluster.wait_for_node("worker-1", &mut worker.boot());
}

#[test]
fn a_new_cluster_ca_reaches_a_node_by_renewal_and_its_kubelet_after_a_restart() {
    let (mut world, ssl) = (Enforced::new(""), Openssl::default());
    world.site.prepend("certificates: {serving: agent}");
    world.install();
    world.cluster.start_controllers("");
    let (worker, verifier) = (world.worker(1), world.serve());
    let mut booted = worker.boot();
    world.cluster.wait_for_node("worker-1", &mut booted);

    let new = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    ssl.run(&format!("{new} -subj /CN=next -keyout ca.key -out ca.crt"));
    ssl.run(&format!(
        "{new} -subj /CN=api -keyout api.key -out api.crt -CA ca.crt -CAkey ca.key \
         -addext subjectAltName=IP:198.18.0.5 -addext basicConstraints=CA:FALSE"
    ));
    let bundle = world.cluster.read("ca.crt") + &ssl.read("ca.crt");
    world.cluster.write("client-cas.crt", &bundle);
    let data = |pem: &str| String::from(nodeproof_protocol::Bytes(pem.into()));
    for file in ["super-admin.conf", "verifier.conf"] {
        world.cluster.write(
            file,
            &world.cluster.read(file).replace(&data(&world.cluster.read("ca.crt")), &data(&bundle)),
        );
    }
    verifier.stop().assert_success();
    world.site.write("cluster-ca.crt", &bundle);
    world.site.write("cluster-ca.key", &ssl.read("ca.key"));
    let _verifier = world.serve();

    assert!(booted.agent("renew --force").run().stderr.contains("restart the kubelet"));
    assert!(booted.agent("status").run().assert_success().contains("when the CA bundle changed"));
    assert_eq!(
        std::fs::read_to_string(worker.on_disk("etc/kubernetes/pki/ca.crt")).unwrap(),
        bundle
    );
    ssl.run(&format!("verify -CAfile ca.crt {}", worker.on_disk(Machine::CLIENT).display()));

    world.cluster.crash_api();
    world.cluster.write("apiserver.crt", &ssl.read("api.crt"));
    world.cluster.write("apiserver.key", &ssl.read("api.key"));
    world.cluster.start_api();
    booted.wait_for("certificate signed by unknown authority");
    let renewed =
        || world.cluster.get("lease -n kube-node-lease worker-1")["spec"]["renewTime"].take();
    let stale = renewed();
    booted.restart_kubelet();
    wait_until("its heartbeat is back", || renewed() != stale);
}
