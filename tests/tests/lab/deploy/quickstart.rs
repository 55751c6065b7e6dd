//! The commands of `docs/quickstart.md` as they stand, with the release's packages and a real systemd.

use nodeproof_tests::lab::release::{artifact, dist, python};
use nodeproof_tests::lab::{ACCOUNT, Booted, Kubernetes, Lab, Moto};
use nodeproof_tests::{Machine, Run, Site};

use super::userdata::serve_file;

const PAGE: &str = include_str!("../../../../docs/quickstart.md");

struct World {
    control: Booted,
    _disk: Machine,
    cluster: Kubernetes,
    /// It only names a host.
    site: Site,
    lab: Lab,
}

/// The blocks under a heading.
fn blocks(heading: &str) -> Vec<&'static str> {
    let section = PAGE.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    section.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect()
}

impl World {
    /// A cluster as `kubeadm init` leaves it, and then the page's first steps. Returns what they print.
    fn new() -> (Self, String) {
        let lab = Lab::new();
        let host = lab.host("198.18.0.5");
        let (mut cluster, site) = (Kubernetes::start(&host, ""), Site::empty(&host, 3988));
        cluster.start_controllers("");
        let disk = Machine::new(&site, &host, "");
        disk.put("etc/kubernetes/admin.conf", &cluster.read("super-admin.conf"));
        let control = disk.boot_systemd("control");
        control.script(&format!("mkdir /run/release; cp -s {}/* /run/release", dist().display()));
        let world = Self { control, _disk: disk, cluster, site, lab };
        let printed = world.on_control(&blocks("The control plane").concat());
        (world, printed)
    }

    #[track_caller]
    fn on_control(&self, block: &str) -> String {
        let exports = PAGE.lines().find(|line| line.starts_with("export KUBECONFIG")).unwrap();
        self.control.script(&format!(
            "export HOME=/run AWS_EC2_METADATA_DISABLED=true; cd /run/release\n{exports}\n{block}"
        ))
    }

    #[track_caller]
    fn close_the_gate(&self, name: &str, node: &mut Booted) {
        self.cluster.wait_for_node(name, node);
        let printed = self.on_control(&blocks("Closing the gate").concat());
        assert!(
            printed.lines().any(|row| row.starts_with(name) && row.contains(" joined ")),
            "{printed}"
        );
        let intruder = serde_json::json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "intruder" } });
        let caller = Kubernetes::pem(&self.cluster.certify_node("intruder"));
        self.cluster.create_with(&caller, &intruder).fails(1, "not_admitted");
        let metrics = self.control.script("curl -sk https://127.0.0.1:3988/metrics");
        assert!(metrics.contains(r#"ca_expiry_timestamp_seconds{ca="kubeconfig"}"#), "{metrics}");
        assert_eq!(self.control.script("ps -o user:20= -C nodeproof").trim(), "nodeproof");
    }
}

#[test]
fn bare_metal() {
    let (world, printed) = World::new();
    let pin = printed.split_whitespace().find(|word| word.starts_with("sha256:")).unwrap();
    let [on_control, on_node] = blocks("Bare metal")[..] else { panic!("two blocks") };
    world.on_control(on_control);
    let worker = Machine::new(&world.site, &world.lab.host("198.18.0.11"), "");
    let mut booted = worker.boot_systemd("worker-1");
    booted.script(&format!("cd {}\n{}", dist().display(), on_node.replace("sha256:HEX", pin)));
    world.close_the_gate("worker-1", &mut booted);
}

#[test]
fn kubeadm_on_aws() {
    let ((world, _), moto) = (World::new(), Moto::start());
    let host = world.lab.host("198.18.0.11");
    let instance = moto.launch(&host, "IamInstanceProfile.Name=nodes");
    moto.allow("Role", "other", &["ec2:DescribeInstances"]);
    let own = moto.assume("other", "control");
    let (_web, url) = serve_file(&artifact("nodeproof-agent", ""));

    // The lab's account, and where its stand-ins for AWS are.
    let credentials = format!(
        "AWS_ACCESS_KEY_ID={} AWS_SECRET_ACCESS_KEY={} AWS_SESSION_TOKEN={} AWS_EC2_METADATA_DISABLED=true",
        own.access_key_id, own.secret, own.token
    );
    world.on_control(&format!("printf '%s\\n' {credentials} >/etc/default/nodeproof"));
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
    let script = python(unwrap).arg(world.site.path("user-data")).run().ok();
    let node = Machine::new(&world.site, &host, "");
    let mut booted = node.boot_systemd("ip-198-18-0-11");
    booted.command("sh -c").arg(script).run().ok();
    world.close_the_gate(&instance.instance_id, &mut booted);
}
