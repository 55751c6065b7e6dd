//! These tests run the chart and the static pod, with the release's image on a real kubelet.

use std::collections::BTreeSet;
use std::process::Command;

use nodeproof_tests::lab::release::{artifact, python, source};
use nodeproof_tests::lab::{Booted, Kubernetes, Lab};
use nodeproof_tests::{CLUSTER, Finished, Machine, Run, Site, wait_until};
use serde_json::{Value, json};

fn values(site: &Site, more: Value) -> String {
    let mut values = json!({
        "config": {
            "cluster": CLUSTER, "advertise": "198.18.0.5", "api": { "servers": "198.18.0.5" },
            "groups": [{ "name": "workers" }], "callback": { "port": 3987 }, "inventory": "inventory.yaml",
            "kubernetes": { "control_plane_nodes": ["control"], "mode": "enforce" },
        },
        "files": { "inventory.yaml": site.read("inventory.yaml") },
    });
    values.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    site.write("values.json", &values.to_string());
    format!(
        "{} --values {}",
        source("deploy/helm/nodeproof").display(),
        site.path("values.json").display()
    )
}

fn render(site: &Site, flags: &str) -> Finished {
    let chart = values(site, json!({}));
    Command::new("helm")
        .words(&format!("template nodeproof {chart} --kube-version 1.34.0 {flags}"))
        .run()
}

/// Returns the set of service accounts, bindings, rules, policies and webhooks in `manifests`.
fn objects(site: &Site, manifests: &str) -> BTreeSet<String> {
    let flatten = "
import json, sys, yaml
for one in filter(None, yaml.safe_load_all(open(sys.argv[1]))):
    if 'Role' in one['kind'] or one['kind'] == 'ServiceAccount' or 'admission' in one['apiVersion']:
        one['metadata'].pop('annotations', None)
        for rule in one.pop('rules', [None]):
            print(json.dumps([one, rule], sort_keys=True))";
    site.write("objects.yaml", manifests);
    python(flatten)
        .arg(site.path("objects.yaml"))
        .run()
        .assert_success()
        .lines()
        .map(String::from)
        .collect()
}

#[test]
fn the_chart_holds_exactly_what_manifests_prints_and_renders_the_same_twice() {
    let site = Site::init(&Lab::new().host("198.18.0.5"), "");
    let ca = site.path("join-ca.crt").display().to_string();
    for flags in [
        "--namespace gate --set config.certificates.issuer=direct",
        "--namespace default --set config.kubernetes.mode=audit,config.callback.port=3986",
        "--namespace kube-system --set config.certificates.issuer=token,config.kubernetes.resources=true \
         --set config.kubernetes.webhooks.ca_secret=hooks,config.kubernetes.webhooks.listen=127.0.0.2:4000",
        "--set config.kubernetes.control_plane_nodes={cp-*,Other},config.kubernetes.trusted_users=robot",
        "--set managed=true,nodeSelector.pool=verifiers",
        "--set config.kubernetes.webhooks=null",
    ] {
        let chart = || render(&site, &format!("{flags} --set-file caCert={ca}")).assert_success();
        let rendered = chart();
        assert_eq!(rendered, chart());
        site.write("chart.yaml", &rendered);
        let config = "import sys, yaml\nfor one in yaml.safe_load_all(open(sys.argv[1])):\n    print(one.get('data', {}).get('nodeproof.yaml', ''))";
        site.write(
            "nodeproof.yaml",
            &python(config).arg(site.path("chart.yaml")).run().assert_success(),
        );
        site.write(
            "group.yaml",
            "{apiVersion: nodeproof.io/v1, kind: NodeGroup, metadata: {name: more}}",
        );
        let resources = if flags.contains("resources") {
            format!("-f {}", site.path("group.yaml").display())
        } else {
            String::new()
        };
        let printed = site.run(&format!("manifests --ca-cert {ca} {resources}")).assert_success();
        let (ours, theirs) = (objects(&site, &printed), objects(&site, &rendered));
        assert!(
            ours.len() > 40 && ours == theirs,
            "{flags}: {:#?}",
            ours.symmetric_difference(&theirs)
        );
    }
}

#[test]
fn the_chart_refuses_wrong_values_and_restarts_its_pods_only_when_it_must() {
    let site = Site::init(&Lab::new().host("198.18.0.5"), "");
    render(&site, "--set config.kubernetes.mode=enforcing").fails(1, "mode");
    render(&site, "--set replica=3").fails(1, "replica");
    render(&site, "--set config.state_dir=/tmp").fails(1, "state_dir");
    render(&site, "--set probes.initialDelaySeconds=soon").fails(1, "initialDelaySeconds");
    render(&site, &format!("--set-file caCert={}", site.path("join-ca.key").display()))
        .fails(1, "caCert");
    render(&site, "--set managed=true").fails(1, "set nodeSelector");
    render(&site, "--set managed=true,nodeSelector.a=b,authorizationDir=/etc/a")
        .fails(1, "authorizationDir");
    let text = |flags: &str| render(&site, flags).assert_success();
    assert_eq!(text("--set probes.initialDelaySeconds=7").matches("Seconds: 7").count(), 2);
    assert!(text("--set prometheus.podMonitor=true").contains("kind: PodMonitor"));
    assert!(!text("--set evict=false").contains("[pods]"));
    assert!(!text("--is-upgrade --no-hooks").contains("kind: Job"));
    assert!(
        text("").contains("args: [break-glass]")
            && !text("").contains("kind: ValidatingWebhookConfiguration")
    );

    let hash = |flags: &str| {
        text(flags).lines().find(|line| line.contains("nodeproof.io/config")).unwrap().to_owned()
    };
    assert_eq!(
        hash(""),
        hash("--set config.groups[0].name=others,config.kubernetes.mode=audit,files.boot=a")
    );
    assert_ne!(hash(""), hash("--set config.callback.port=3986"));
}

/// Boots a kubelet that has the release's image on the API server's host.
fn control_plane_node(cluster: &Kubernetes, machine: &Machine) -> Booted {
    machine.put("etc/kubernetes/pki/ca.crt", &cluster.read("ca.crt"));
    machine.put(
        "etc/kubernetes/kubelet.conf",
        &cluster.kubeconfig("system:node:control", "system:nodes"),
    );
    machine.put("etc/kubernetes/manifests/.keep", "");
    machine.put(Machine::ENVIRONMENT, &format!(
        "NODEPROOF_KUBELET_ARGS='--hostname-override=control --node-ip=198.18.0.5 --pod-manifest-path=/etc/kubernetes/manifests \
         --tls-cert-file={0}.crt --tls-private-key-file={0}.key'",
        cluster.path("apiserver").display()
    ));
    let mut booted = machine.boot_with_no_agent();
    cluster.wait_for_node("control", &mut booted);
    cluster.kubectl("label node control node-role.kubernetes.io/control-plane=").assert_success();
    booted
        .command("ctr -n k8s.io images import")
        .arg(artifact("nodeproof", ".oci.tar"))
        .run()
        .assert_success();
    booted
}

#[test]
fn the_chart_s_pod_and_then_the_static_pod_serve_joins_with_no_root() {
    let lab = Lab::new();
    let host = lab.host("198.18.0.5");
    let (mut cluster, site) = (Kubernetes::start(&host, ""), Site::init(&host, ""));
    cluster.start_controllers("");
    cluster.start_scheduler();
    let (machine, mut worker) =
        (Machine::new(&site, &host, ""), site.list("worker-1", &lab.host("198.18.0.11")));
    let control = control_plane_node(&cluster, &machine);
    let kubectl = |words: &str| cluster.kubectl(&format!("-n kube-system {words}"));
    let helm = |words: &str| {
        cluster
            .command("helm", &format!("{words} -n kube-system --kubeconfig super-admin.conf"))
            .run()
    };
    let nodeproof = |words: &str| kubectl(&format!("exec ds/nodeproof -- nodeproof {words}"));

    let ca = site.path("join-ca").display().to_string();
    kubectl(&format!("create secret tls nodeproof-join-ca --cert {ca}.crt --key {ca}.key"))
        .assert_success();
    let directory = cluster.path("").display().to_string();
    let chart = values(
        &site,
        json!({ "caCert": site.read("join-ca.crt"), "prometheus": { "scrape": true }, "authorizationDir": directory.trim_end_matches('/') }),
    );
    let roll_out = |words: String| {
        helm(&words).assert_success();
        let status = kubectl("rollout status ds/nodeproof --timeout 150s");
        let why = ["get pods,events", "logs ds/nodeproof"];
        assert_eq!(status.code, Some(0), "{status:?} {:?}", why.map(kubectl));
    };
    roll_out(format!("install nodeproof {chart}"));

    worker.join_with_retries().run().assert_success();
    cluster.kubectl_as(&worker.path(Machine::CLIENT), "get services").assert_success();
    let revoked = nodeproof("nodes revoke worker-1");
    // Closing the API server's connections ends `kubectl exec` too.
    wait_until(&format!("it is out: {revoked:?}"), || {
        cluster
            .kubectl_as(&worker.path(Machine::CLIENT), "get services")
            .stderr
            .contains("nodeproof-revoked")
    });
    wait_until("the order has its record", || {
        nodeproof("audit query --event operator").stdout.contains("revoke")
    });
    let orders = nodeproof("audit query --event operator --json").json();
    assert_eq!(orders[0]["kubernetes_user"], "system:serviceaccount:kube-system:nodeproof");
    let checked = nodeproof("check").stdout;
    assert!(checked.contains("has every permission"), "{checked}");
    assert_eq!(control.script("ps -o uid= -C nodeproof | sort -u").trim(), "65532");
    let metrics = worker
        .host
        .command("curl")
        .words("-sf http://198.18.0.5:3989/metrics")
        .run()
        .assert_success();
    assert!(metrics.contains(r#"nodeproof_joins_total{kind="first"} 1"#));
    assert_eq!(cluster.get("-n kube-system pdb nodeproof")["status"]["expectedPods"], 1);

    helm(&format!("upgrade nodeproof {chart} --set caCert=")).fails(1, "Give caCert again");
    roll_out(format!("upgrade nodeproof {chart} --set config.log.level=debug"));
    wait_until("the new pod has the old one's log", || {
        nodeproof("audit query --event started").stdout.lines().count() == 3
    });
    worker.renew().fails(1, "revoked");
    helm("uninstall nodeproof --wait").assert_success();
    let admission = "get validatingadmissionpolicies,validatingadmissionpolicybindings,validatingwebhookconfigurations,mutatingwebhookconfigurations -o name";
    let left = cluster.kubectl(admission).assert_success();
    let is_harmless = |name: &str| {
        name.ends_with("/nodeproof-deny-list") || name.ends_with("/nodeproof-registration")
    };
    assert!(left.lines().all(is_harmless), "{left}");
    cluster
        .create_with(
            &Kubernetes::pem(&cluster.certify_node("stock")),
            &json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "stock" } }),
        )
        .assert_success();
    let has_ended = || control.command("pgrep -x nodeproof").run().code == Some(1);
    wait_until("it has ended", has_ended);

    // The lab has no kube-proxy, through which a pod of a managed cluster reaches the API.
    cluster
        .kubectl("label node control node-role.kubernetes.io/control-plane- pool=verifiers")
        .assert_success();
    let env = json!([{ "name": "KUBERNETES_SERVICE_HOST", "value": "198.18.0.5" }, { "name": "KUBERNETES_SERVICE_PORT", "value": "6443" }]);
    let managed = values(
        &site,
        json!({ "managed": true, "createLedger": false, "nodeSelector": { "pool": "verifiers" }, "env": env }),
    );
    roll_out(format!("install nodeproof {managed}"));
    let status = nodeproof("status");
    assert!(
        status.code == Some(1)
            && status.stdout.contains("there are no webhooks")
            && status.stdout.contains("can read until"),
        "{status:?}"
    );
    nodeproof("nodes reinstate worker-1");
    wait_until("it joins again", || worker.join_with_retries().run().code == Some(0));
    helm("uninstall nodeproof --wait").assert_success();
    wait_until("it has ended", has_ended);

    let made = control.script(&format!(
        "rm -r /var/lib/nodeproof-verifier
         {} init --json --cluster {CLUSTER} --dir /etc/nodeproof --state-dir /var/lib/nodeproof-verifier
         cp {} /etc/nodeproof; chown -R 65532 /etc/nodeproof /var/lib/nodeproof-verifier
         cp {} /etc/kubernetes/manifests",
        nodeproof_tests::binary("nodeproof").display(),
        site.path("inventory.yaml").display(),
        source("deploy/static-pod.yaml").display(),
    ));
    let pin = serde_json::from_str::<Value>(&made).unwrap()["ca_hashes"][0].take();
    worker.trust = format!("--cluster {CLUSTER} --ca-hash {}", pin.as_str().unwrap());
    worker.join_with_retries().run().assert_success();
    wait_until("the static pod is ready", || {
        cluster.get("-n kube-system pod nodeproof-control")["status"]["containerStatuses"][0]["ready"]
            == true
    });
}

#[test]
fn one_helm_command_gives_a_stock_kubelet_a_serving_certificate_that_verifies() {
    let lab = Lab::new();
    let host = lab.host("198.18.0.5");
    let (mut cluster, site) = (Kubernetes::start(&host, ""), Site::init(&host, ""));
    cluster.start_controllers("");
    cluster.start_scheduler();
    let (machine, worker) =
        (Machine::new(&site, &host, ""), site.list("worker-1", &lab.host("198.18.0.11")));
    let _control = control_plane_node(&cluster, &machine);
    let token = cluster
        .kubeadm("token create --groups system:bootstrappers:kubeadm:default-node-token")
        .assert_success();
    worker.put("etc/kubernetes/more-kubelet.conf", "serverTLSBootstrap: true\n");
    let mut booted = worker.boot_the_old_way(
        "worker-1",
        "https://198.18.0.5:6443",
        &cluster.read("ca.crt"),
        token.trim(),
    );
    cluster.wait_for_node("worker-1", &mut booted);
    cluster.apply(&Kubernetes::pod("hello", "worker-1")).assert_success();
    assert_ne!(cluster.kubectl("logs hello").code, Some(0));

    // The lab has no pod network, and no kube-proxy.
    let env = json!([{ "name": "KUBERNETES_SERVICE_HOST", "value": "198.18.0.5" }, { "name": "KUBERNETES_SERVICE_PORT", "value": "6443" }]);
    let values = json!({
        "config": { "groups": [{ "name": "workers" }] }, "files": { "inventory.yaml": site.read("inventory.yaml") },
        "hostNetwork": true, "env": env, "nodeSelector": { "kubernetes.io/hostname": "control" },
    });
    cluster.write("values.json", &values.to_string());
    let install = format!(
        "install nodeproof {} -f values.json -n kube-system --kubeconfig super-admin.conf",
        source("deploy/helm/nodeproof-agentless").display()
    );
    cluster.command("helm", &install).run().assert_success();
    let log = || cluster.kubectl("-n kube-system logs deploy/nodeproof-agentless").stdout;
    wait_until("it has approved a request", || {
        log().contains("approved a serving") || log().contains("error")
    });
    assert!(log().contains(r#""agentless":true"#) || !log().contains("error"), "{}", log());
    wait_until("the API server trusts the kubelet", || {
        cluster.kubectl("logs hello").stdout == "hello\n"
    });
    assert_eq!(
        cluster.get("node worker-1")["metadata"]["labels"]["node-restriction.kubernetes.io/attestation"],
        "agentless"
    );
    wait_until("the approval has its record", || log().contains(r#""agentless":true"#));
    let listening = host.command("ss").words("-Hltnp").run().assert_success();
    assert!(!listening.contains("nodeproof"), "{listening}");
}
