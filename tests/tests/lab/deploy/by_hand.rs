//! These tests run the commands of `docs/by-hand.md` verbatim, with the release's packages and a
//! real systemd. `kubeadm.rs` runs the commands for bare metal and for revocation.

use nodeproof_tests::lab::release::{self, artifact, dist, python};
use nodeproof_tests::lab::{ACCOUNT, Booted, Kubernetes, Lab, Moto};
use nodeproof_tests::{Machine, Run, Site, wait_until};

use super::userdata::serve_file;

struct World {
    control: Booted,
    _disk: Machine,
    cluster: Kubernetes,
    /// The site only identifies a host.
    site: Site,
    lab: Lab,
}

fn blocks(heading: &str) -> Vec<String> {
    release::blocks("by-hand.md", heading)
}

impl World {
    /// Sets up a cluster as `kubeadm init` leaves it, and runs the page's first steps.
    fn new() -> Self {
        let lab = Lab::new();
        let host = lab.host("198.18.0.5");
        let (mut cluster, site) = (Kubernetes::start(&host, ""), Site::empty(&host, 3988));
        cluster.start_controllers("");
        let disk = Machine::new(&site, &host, "");
        disk.put("etc/kubernetes/admin.conf", &cluster.read("super-admin.conf"));
        let control = disk.boot_systemd("control");
        control.script(&format!("mkdir /run/release; cp -s {}/* /run/release", dist().display()));
        let world = Self { control, _disk: disk, cluster, site, lab };
        world.on_control(&blocks("The control plane").concat());
        world
    }

    #[track_caller]
    fn on_control(&self, block: &str) -> String {
        self.control.administer(block)
    }

    #[track_caller]
    fn start_enforcing(&self, name: &str, node: &mut Booted) {
        self.cluster.wait_for_node(name, node);
        let printed = self.on_control(&blocks("Turning enforcement on").concat());
        assert!(
            printed.lines().any(|row| row.starts_with(name) && row.contains(" joined ")),
            "{printed}"
        );
        let intruder = serde_json::json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "intruder" } });
        let caller = Kubernetes::pem(&self.cluster.certify_node("intruder"));
        wait_until("the verifier has reloaded", || {
            self.on_control("nodeproof audit query --event config_loaded --json")
                .contains("enforce")
        });
        self.cluster.create_with(&caller, &intruder).fails(1, "not_admitted");
        let metrics = self.control.script("curl -sk https://127.0.0.1:3988/metrics");
        assert!(metrics.contains(r#"ca_expiry_timestamp_seconds{ca="kubeconfig"}"#), "{metrics}");
        assert_eq!(
            self.control.script("ps -o user:20= -C nodeproof | sort -u").trim(),
            "nodeproof"
        );
    }
}

#[test]
fn kubeadm_on_aws() {
    let (world, moto) = (World::new(), Moto::start());
    let host = world.lab.host("198.18.0.11");
    let instance = moto.launch(&host, "IamInstanceProfile.Name=nodes");
    moto.allow("Role", "other", &["ec2:DescribeInstances"]);
    let own = moto.assume("other", "control");
    let (_web, url) = serve_file(&artifact("nodeproof-agent", ""));

    // The verifier needs the lab's credentials and the endpoints of the fake AWS services.
    let credentials = format!(
        "AWS_ACCESS_KEY_ID={} AWS_SECRET_ACCESS_KEY={} AWS_SESSION_TOKEN={} AWS_EC2_METADATA_DISABLED=true",
        own.access_key_id, own.secret, own.token
    );
    world.on_control(&format!(
        "printf '%s\\n' {credentials} >/etc/default/nodeproof; systemctl restart nodeproof"
    ));
    let endpoints = format!(
        "\naws: [{{account: '{ACCOUNT}', region: eu-west-1, insecure_http: true, sts_endpoint: '{0}', ec2_endpoint: '{0}'}}]\nEND\n",
        Moto::url()
    );
    let commands = blocks("AWS")
        .concat()
        .replace("111122223333", ACCOUNT)
        .replace("vpc-0123456789abcdef0", &moto.vpc)
        .replace("\nEND\n", &endpoints)
        .replace(
            "https://example.com/nodeproof-agent",
            &format!("{url} --metadata-endpoint {}", instance.endpoint(&host)),
        );
    world.site.write("user-data", &world.on_control(&format!("{commands}cat user-data.yaml")));

    let unwrap =
        "import sys, yaml; print(yaml.safe_load(open(sys.argv[1]))['write_files'][0]['content'])";
    let script = python(unwrap).arg(world.site.path("user-data")).run().assert_success();
    let node = Machine::new(&world.site, &host, "");
    let mut booted = node.boot_systemd("ip-198-18-0-11");
    booted.command("sh -c").arg(script).run().assert_success();
    world.start_enforcing(&instance.instance_id, &mut booted);
}
