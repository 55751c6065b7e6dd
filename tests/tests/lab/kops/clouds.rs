//! These tests cover every token except AWS's, and what nodeup can prove on each cloud.

use std::sync::Arc;

use nodeproof_tests::Site;
use nodeproof_tests::lab::Openssl;
use nodeproof_tests::lab::clouds::*;

use super::*;

/// Returns the tags that kOps gives a node in the instance group `nodes`.
pub fn tags(cloud: &str, cluster: &str) -> Vec<(String, String)> {
    let word = |text: String| (text, String::new());
    let pair = |key: &str, value: &str| (key.into(), value.into());
    match cloud {
        "gce" => {
            vec![pair("cluster-name", cluster), pair("kops-k8s-io-instance-group-name", "nodes")]
        }
        "azure" => {
            vec![pair("KubernetesCluster", cluster), pair("kops.k8s.io_instancegroup", "nodes")]
        }
        "hetzner" => {
            vec![pair("kops.k8s.io/cluster", cluster), pair("kops.k8s.io/instance-group", "nodes")]
        }
        "openstack" => vec![pair("KubernetesCluster", cluster), pair("KopsInstanceGroup", "nodes")],
        "digitalocean" => vec![
            word(format!("KubernetesCluster:{}", cluster.replace('.', "-"))),
            word("kops-instancegroup:nodes".into()),
        ],
        "scaleway" => vec![
            word(format!("noprefix=kops.k8s.io/cluster={cluster}")),
            word("noprefix=kops.k8s.io/instance-group=nodes".into()),
        ],
        _ => vec![
            word(format!("kops.k8s.io/cluster:{cluster}")),
            word("kops.k8s.io/instance-group:nodes".into()),
        ],
    }
}

/// Creates a new site, and passes the fake's config keys to `init --from-kops`.
pub fn init(world: &mut KopsCluster, cloud: &FakeCloud) {
    world.enforced.site = Site::empty(world.control(), 3978);
    let (site, url) = (&world.enforced.site, cloud.world().url.clone());
    let keys = format!(
        "insecure_http: true, {}, {}",
        cloud.vendor.keys(site, &url),
        cloud.install_credentials(site, "credentials")
    );
    let keys = keys
        .replace("[12, 123]", "123")
        .replace("[fr-par-1, fr-par-2]", "fr-par-1")
        .replace('\'', "");
    let flags: String =
        keys.split(", ").map(|pair| format!(" --set {}", pair.replacen(": ", "=", 1))).collect();
    world.init(&world.controller.config(cloud.vendor.traits().provider, json!({})), &flags, QUICK);
}

type Token = Arc<dyn Fn(&Vm, &[u8]) -> String + Send + Sync>;

fn bare(vendor: Arc<dyn Vendor>, prefix: &'static str) -> (Arc<dyn Vendor>, Token) {
    (
        vendor.clone(),
        Arc::new(move |vm, _| {
            format!("{prefix} {}", vendor.identity(vm)[0].rsplit('/').next().unwrap())
        }),
    )
}

#[test]
fn on_each_cloud_a_node_boots_and_no_other_machine_passes_for_it() {
    let (gce, azure) = (Arc::new(Gce::default()), Arc::new(Azure::new(Mode::Uniform)));
    let clouds: [(Arc<dyn Vendor>, Token); 7] = [
        bare(Arc::new(Hetzner), "x-hetzner-id"),
        bare(Arc::new(DigitalOcean), "x-digitalocean-droplet-id"),
        bare(Arc::new(Scaleway), "x-scaleway-instance-server-id"),
        bare(Arc::new(Linode), "x-linode-instance-id"),
        bare(Arc::new(OpenStack), "x-openstack-id"),
        (
            azure.clone(),
            Arc::new(move |vm, body| {
                let document = Azure::document(vm, &Fingerprint::of(body).hex()[..32]);
                format!(
                    "x-azure-id {} {}",
                    azure.id(vm),
                    azure.signer.pkcs7(&document, &[&azure.signer])
                )
            }),
        ),
        (
            gce.clone(),
            Arc::new(move |vm, body| {
                let said = json!({ "gcpProjectID": "lab-project", "zone": "europe-west4-a", "instance": vm.name });
                // A VM that is not a member plays a VM with a different TPM.
                let other = (!vm.is_member).then(|| Signer::new("other", None, ""));
                format!(
                    "x-gce-tpm {}",
                    statement(said, body, |data| other
                        .as_ref()
                        .unwrap_or(&gce.attestation_key)
                        .sign(data))
                )
            }),
        ),
    ];
    let (mut world, key) = (KopsCluster::new(), Key::rsa());
    for ((vendor, token), n) in clouds.into_iter().zip((10..).step_by(10)) {
        let (cloud, provider) = (FakeCloud::start(vendor.clone()), vendor.traits().provider);
        init(&mut world, &cloud);
        let vm = Vm::new(n).with(|vm| vm.tags = tags(provider, CLUSTER));
        let foreign = Vm::new(n + 1).with(|vm| vm.tags = tags(provider, "other.k8s.local"));
        cloud.world().vms.extend([vm.clone(), foreign.clone()]);
        let (site, _verifier, _visit) =
            (&world.enforced.site, world.enforced.serve(), world.control().visit());
        let nodeup = |vm: &Vm, address: IpAddr| {
            let (vm, token) = (vm.clone(), token.clone());
            let takes_callback = !["gce", "openstack"].contains(&provider);
            Nodeup {
                address: Some(address),
                takes_callback,
                ..world.controller.nodeup(move |body| token(&vm, body))
            }
        };

        assert_says(run(nodeup(&foreign, foreign.address).call(Some(&key))), 403, "no_group");
        match provider {
            "gce" => assert_says(
                run(nodeup(&Vm { is_member: false, ..vm.clone() }, vm.address).call(Some(&key))),
                403,
                "evidence_invalid",
            ),
            _ => assert_says(
                run(nodeup(&vm, vm.pod_address).call(Some(&key))),
                400,
                "callback failed",
            ),
        }
        if vendor.traits().signs {
            let honest = nodeup(&vm, vm.address);
            let body = honest.body(Some(&key), Some(&Challenge::fresh())).to_string();
            assert_says(
                run(honest.send("POST /bootstrap", &token(&vm, b"another body"), &body)).unwrap(),
                403,
                "evidence_invalid",
            );
        }
        assert_eq!(site.records("joined").len(), 0, "{provider}");

        certificates(run(nodeup(&vm, vm.address).boot(&key)));
        let (record, [claim, name, _]) = (site.records("joined").remove(0), vendor.identity(&vm));
        let name = if provider == "digitalocean" { vm.address.to_string() } else { name };
        let proof = match provider {
            "gce" => "evidence_alone",
            "openstack" => "source_address",
            _ => "callback",
        };
        assert_eq!([&record["instance"], &record["node"], &record["kops"]], [&claim, &name, proof]);
    }
}

#[test]
fn a_callback_is_answered_only_with_the_request_s_own_certificate_and_secret() {
    let (mut world, cloud) = (KopsCluster::new(), FakeCloud::start(Arc::new(Hetzner)));
    init(&mut world, &cloud);
    let vm = Vm::new(1).with(|vm| vm.tags = tags("hetzner", CLUSTER));
    cloud.world().vms.push(vm.clone());
    let (_verifier, _visit, key) = (world.enforced.serve(), world.control().visit(), Key::rsa());
    let (nodeup, node_s) = (world.controller.nodeup(|_| String::new()), Challenge::fresh());
    // A stranger sends a request while the real node is listening for its callback.
    let ride = |stranger_s: Challenge, token: &str| {
        run(async {
            let (mut listener, _) = node_s.listen(vm.address, nodeup.roots.clone()).await;
            let reply = nodeup
                .send(
                    "POST /bootstrap",
                    token,
                    &nodeup.body(Some(&key), Some(&stranger_s)).to_string(),
                )
                .await;
            listener.shutdown().await;
            reply.unwrap()
        })
    };
    assert_says(
        ride(
            Challenge { certificate: Challenge::fresh().certificate, ..node_s.clone() },
            "x-hetzner-id 1",
        ),
        400,
        "callback_mismatch",
    );
    assert_says(
        ride(Challenge { secret: vec![1; 16], ..node_s.clone() }, "x-hetzner-id 1"),
        400,
        "callback_mismatch",
    );
    // Another cloud's token does not bypass the callback.
    assert_says(ride(node_s.clone(), "x-openstack-id 1"), 403, "no_group");
    assert_says(ride(node_s.clone(), "x-hetzner-id 1/../2"), 403, "evidence_invalid");
    assert_says(ride(node_s.clone(), "x-hetzner-id 1"), 200, "BEGIN CERTIFICATE");
}

#[test]
fn a_host_gets_its_computed_config_from_kops_controller_and_nothing_else_of_it() {
    let (mut world, files) = (KopsCluster::new(), Arc::new(Openssl::default()));
    let mut config = world.controller.config("metal", json!({}));
    config["server"]["pki"] = json!({ "MaxTimeSkew": 300 });
    world.init(&config, "", QUICK);
    ["own", "other"]
        .iter()
        .for_each(|key| drop(files.run(&format!("ecparam -genkey -name prime256v1 -out {key}"))));
    let spec = json!({ "publicKey": files.run("pkey -in own -pubout"), "instanceGroup": "nodes" });
    world.add_host(&json!({ "apiVersion": "kops.k8s.io/v1alpha2", "kind": "Host", "metadata": { "name": "metal-1", "namespace": "kops-system" }, "spec": spec }));
    let nodeup = |name: &'static str, key: &'static str| {
        let files = files.clone();
        let sign = move |data: &[u8]| {
            files.write("data", str::from_utf8(data).unwrap());
            files.run(&format!("dgst -sha256 -sign {key} -out signature data"));
            std::fs::read(files.path("signature")).unwrap()
        };
        world.controller.nodeup(move |body| {
            format!("x-pki-tpm {}", statement(json!({ "instance": name }), body, &sign))
        })
    };
    let (site, _verifier, _visit) =
        (&world.enforced.site, world.enforced.serve(), world.control().visit());
    assert_says(run(nodeup("metal-1", "own").call(None)), 500, "unavailable");
    assert!(site.run("check").stdout.contains("kops.controller: "));

    let status = kops_controller(&world.controller);
    assert_says(run(nodeup("metal-1", "other").call(None)), 403, "evidence_invalid");
    assert_says(run(nodeup("metal-2", "own").call(None)), 403, "instance_not_found");
    assert_eq!(
        run(nodeup("metal-1", "own").call(None)),
        (200, r#"{"nodeConfig":{"nodeupConfig":"{\"computed\":true}"}}"#.to_owned() + "\n")
    );
    status.store(409, Ordering::SeqCst);
    assert_says(run(nodeup("metal-1", "own").call(None)), 409, "already registered");
    status.store(200, Ordering::SeqCst);
    // Only root can read the host's key, so every boot gets certificates.
    for _ in 0..2 {
        assert_says(
            run(nodeup("metal-1", "own").call(Some(&Key::rsa()))),
            200,
            "BEGIN CERTIFICATE",
        );
        world
            .enforced
            .cluster
            .apply(
                &json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "metal-1" } }),
            )
            .assert_success();
    }
    site.run("nodes revoke metal-1").assert_success();
    assert_says(run(nodeup("metal-1", "own").call(None)), 403, "revoked");
}
