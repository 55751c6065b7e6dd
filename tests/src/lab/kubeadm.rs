//! Runs a cluster as `kubeadm init` creates it: static pods on hosts with a real systemd. etcd has
//! its own host, and a load balancer with a DNS name hides every client's address.

use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nodeproof_protocol::Fingerprint;
use serde_json::json;

use super::release::dist;
use super::{Booted, Lab};
use crate::{Daemon, Host, Machine, Run, Site};

const COMPONENTS: [&str; 3] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"];

pub struct Kubeadm {
    /// The site's directory holds the image and etcd's data.
    pub site: Site,
    pub version: String,
    balancer: Balancer,
    _etcd: Daemon,
    pub lab: Lab,
}

impl Kubeadm {
    pub const ENDPOINT: &str = "api.lab.invalid:6443";

    #[expect(clippy::new_without_default, reason = "it moves the thread, which a default must not")]
    pub fn new() -> Self {
        let lab = Lab::new();
        let site = Site::empty(&lab.host("198.18.0.2"), 3988);
        let mut etcd = site.host.command("etcd");
        etcd.current_dir(site.path("")).words(
            "--data-dir etcd --unsafe-no-fsync --listen-client-urls http://198.18.0.2:2379 \
             --advertise-client-urls http://198.18.0.2:2379",
        );
        let version = Command::new("kubeadm")
            .words("version -o short")
            .run()
            .assert_success()
            .trim()
            .to_owned();
        make_image(&site, &version);
        Self {
            balancer: Balancer::start(&lab.host("198.18.0.3")),
            _etcd: etcd.start(),
            site,
            version,
            lab,
        }
    }

    /// Returns a machine at 198.18.0.`last` that can resolve the control plane's endpoint.
    pub fn machine(&self, last: u8) -> Machine {
        let machine = Machine::new(&self.site, &self.lab.host(&format!("198.18.0.{last}")), "");
        // kubeadm looks for a default route. The hub forwards nothing.
        machine.host.ip(&format!("route add default via {}", super::HUB));
        machine.put("hosts", "198.18.0.3 api.lab.invalid\n");
        machine
    }

    /// Boots the machine, imports the image, and links the release's files into /run/release.
    pub fn boot(&self, machine: &Machine, name: &str) -> Booted {
        let booted = machine.boot_systemd(name);
        booted.script(&format!(
            "ctr -n k8s.io images import {}; mkdir /run/release; cp -s {}/* /run/release",
            self.site.path("image.tar").display(),
            dist().display()
        ));
        booted
    }

    pub fn balance_to(&self, host: &Host) {
        self.balancer.servers.lock().unwrap().push(host.address);
    }

    pub fn init(&self, machine: &Machine, name: &str) -> Booted {
        let programs = Command::new("sh")
            .args(["-c", "dirname $(realpath $(command -v kube-apiserver))"])
            .run()
            .assert_success();
        let mounts = json!({ "extraVolumes": [{ "name": "programs", "hostPath": programs.trim(), "mountPath": "/k8s", "readOnly": true }] });
        let config = [
            json!({
                "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "InitConfiguration",
                "nodeRegistration": { "imagePullPolicy": "Never" }, "skipPhases": ["preflight", "addon"],
            }),
            json!({
                "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration",
                "kubernetesVersion": self.version, "imageRepository": "lab.invalid", "controlPlaneEndpoint": Self::ENDPOINT,
                "etcd": { "external": { "endpoints": ["http://198.18.0.2:2379"] } },
                "networking": { "serviceSubnet": "198.19.0.0/24" }, "dns": { "disabled": true }, "proxy": { "disabled": true },
                "apiServer": mounts, "controllerManager": mounts, "scheduler": mounts,
            }),
            json!({
                "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
                "cgroupDriver": "cgroupfs", "failSwapOn": false, "evictionHard": { "memory.available": "10Mi" }, "failCgroupV1": false, "serverTLSBootstrap": true,
            }),
        ];
        machine
            .put("etc/kubernetes/lab.yaml", &config.map(|part| format!("---\n{part}\n")).concat());
        self.balance_to(&machine.host);
        let booted = self.boot(machine, name);
        booted.script(
            "systemctl enable kubelet; HOME=/run kubeadm init --config /etc/kubernetes/lab.yaml",
        );
        booted
    }
}

/// Builds one image for all components. The programs themselves are mounted at /k8s.
fn make_image(site: &Site, version: &str) {
    let script = r#"
        mkdir -p image/usr/local/bin image/bin && cp "$(command -v busybox)" image/bin
        for file in $(ldd "$(command -v kube-apiserver)" "$(command -v bash)" | grep -o '\s/lib\S*'); do install -D "$file" "image$file"; done
        for name in libm.so.6 libgcc_s.so.1 libresolv.so.2 libpthread.so.0 libdl.so.2; do
          file=$(ldconfig -p | grep -om 1 "/.*/$name$") && install -D "$file" "image$file"
        done"#;
    let run = |script: &str| {
        Command::new("bash").args(["-ec", script]).current_dir(site.path("")).run().assert_success()
    };
    run(script);
    for program in COMPONENTS {
        symlink(Path::new("/k8s").join(program), site.path("image/usr/local/bin").join(program))
            .unwrap();
    }
    run("tar -C image -cf layer.tar .");
    let layer = Fingerprint::of(&std::fs::read(site.path("layer.tar")).unwrap());
    let command =
        json!({ "Cmd": ["/bin/busybox", "sleep", "100000"], "Env": ["PATH=/usr/local/bin:/bin"] });
    let config = json!({ "architecture": std::env::consts::ARCH, "os": "linux", "config": command, "rootfs": { "type": "layers", "diff_ids": [layer] } });
    let components = COMPONENTS.map(|name| format!("lab.invalid/{name}:{version}"));
    let tags = [&components[..], &["lab.invalid/busybox:1".into()]].concat();
    site.write("config.json", &config.to_string());
    site.write(
        "manifest.json",
        &json!([{ "Config": "config.json", "RepoTags": tags, "Layers": ["layer.tar"] }])
            .to_string(),
    );
    run("tar -cf image.tar config.json manifest.json layer.tar");
}

/// The balancer forwards each connection to the next API server that accepts it.
struct Balancer {
    servers: Arc<Mutex<Vec<IpAddr>>>,
    is_stopped: Arc<AtomicBool>,
}

impl Balancer {
    fn start(host: &Host) -> Self {
        let balancer = Self { servers: Arc::default(), is_stopped: Arc::default() };
        let (servers, is_stopped) = (balancer.servers.clone(), balancer.is_stopped.clone());
        // A new thread inherits the network namespace of the thread that spawns it.
        let _visit = host.visit();
        let listener = TcpListener::bind((host.address, 6443)).unwrap();
        listener.set_nonblocking(true).unwrap();
        std::thread::spawn(move || {
            while !is_stopped.load(Ordering::Relaxed) {
                let Ok((client, _)) = listener.accept() else {
                    std::thread::sleep(Duration::from_millis(10));
                    continue;
                };
                let mut servers = servers.lock().unwrap();
                let first = servers.len().min(1);
                servers.rotate_left(first);
                let in_turn = servers.clone();
                std::thread::spawn(move || relay(&client, &in_turn));
            }
        });
        balancer
    }
}

fn relay(client: &TcpStream, servers: &[IpAddr]) {
    let connect = |server: &IpAddr| {
        TcpStream::connect_timeout(&(*server, 6443).into(), Duration::from_secs(1)).ok()
    };
    let Some(server) = servers.iter().find_map(connect) else { return };
    let pipe = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ =
            (to.set_nodelay(true), std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both));
    };
    std::thread::scope(|scope| {
        scope.spawn(|| pipe(client, &server));
        pipe(&server, client);
    });
}

impl Drop for Balancer {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }
}
