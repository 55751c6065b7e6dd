//! Runs a real control plane, with the certificates, bindings and ConfigMaps that kubeadm creates.

use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use nodeproof_protocol::Bytes;
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use super::Booted;
use crate::{Daemon, Finished, Host, Run, once_per_run, wait_until};

/// This name is in the API server's certificate, but not in DNS.
pub const API_NAME: &str = "api.internal.lab.k8s.local";

/// The fields drop in order, so each program stops before the programs that it depends on.
pub struct Kubernetes {
    others: Vec<Daemon>,
    api: Option<Daemon>,
    etcd: Daemon,
    dir: TempDir,
    host: Host,
}

/// This identifies a CertificateSigningRequest that a test created, and holds its key.
pub struct Request {
    pub name: String,
    key: String,
}

impl Kubernetes {
    /// Starts etcd and the API server, which accepts client certificates from its CA and
    /// `other_cas`.
    pub fn start(host: &Host, other_cas: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let etcd = start_etcd(host, dir.path());
        let mut cluster = Self { others: Vec::new(), api: None, etcd, dir, host: host.clone() };
        let (dir, address) = (cluster.dir.path().display().to_string(), host.address);
        // With a version given, kubeadm does not try to look one up.
        let version = Command::new("kubeadm").words("version -o short").run().assert_success();
        let config = format!(
            "\
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {{advertiseAddress: {address}}}
nodeRegistration: {{name: control, criSocket: 'unix://{dir}/none.sock'}}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: {version}
certificatesDir: {dir}
controlPlaneEndpoint: {address}:6443
networking: {{serviceSubnet: 198.19.0.0/24}}
apiServer: {{certSANs: [{API_NAME}]}}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
failSwapOn: false
failCgroupV1: false
"
        );
        std::fs::write(format!("{dir}/kubeadm.yaml"), config).unwrap();
        // RSA keys take seconds to generate, so clusters with the same address share their keys.
        let pki = once_per_run(&format!("pki-{address}"), |pki| {
            for phase in [
                "certs ca",
                "certs apiserver",
                "certs apiserver-kubelet-client",
                "kubeconfig super-admin --kubeconfig-dir .",
                "kubeconfig controller-manager --kubeconfig-dir .",
            ] {
                cluster
                    .command("kubeadm", &format!("init phase {phase} --config kubeadm.yaml"))
                    .run()
                    .assert_success();
            }
            cluster.command("openssl", "genrsa -out sa.key").run().assert_success();
            cluster
                .command("sh", "-c")
                .arg("cp -p *.crt *.key *.conf $0")
                .arg(pki)
                .run()
                .assert_success();
        });
        cluster.command("cp", "-rp").arg(pki.join(".")).arg(".").run().assert_success();
        let own_ca = std::fs::read_to_string(format!("{dir}/ca.crt")).unwrap();
        std::fs::write(format!("{dir}/client-cas.crt"), own_ca + other_cas).unwrap();

        let authorizers = "[{type: Node, name: node}, {type: RBAC, name: rbac}]";
        cluster.write("authorization.yaml", &format!(
            "apiVersion: apiserver.config.k8s.io/v1\nkind: AuthorizationConfiguration\nauthorizers: {authorizers}"
        ));
        let nodes =
            "[{level: Metadata, userGroups: ['system:nodes'], omitStages: [RequestReceived]}]";
        cluster.write(
            "audit.yaml",
            &format!("apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: {nodes}"),
        );
        cluster.start_api();
        cluster
    }

    pub fn start_api(&mut self) {
        let flags = format!(
            "--etcd-servers=http://127.0.0.1:2379 --advertise-address={} \
             --tls-cert-file=apiserver.crt --tls-private-key-file=apiserver.key --client-ca-file=client-cas.crt \
             --service-account-key-file=sa.key --service-account-signing-key-file=sa.key \
             --service-account-issuer=https://kubernetes.default.svc --service-cluster-ip-range=198.19.0.0/24 \
             --authorization-config=authorization.yaml --enable-admission-plugins=NodeRestriction \
             --audit-policy-file=audit.yaml --audit-log-path=audit.log \
             --enable-bootstrap-token-auth --service-node-port-range=20000-22767 \
             --kubelet-client-certificate=apiserver-kubelet-client.crt --kubelet-client-key=apiserver-kubelet-client.key \
             --kubelet-certificate-authority=client-cas.crt --kubelet-preferred-address-types=InternalIP",
            self.host.address
        );
        let mut api = self.command("kube-apiserver", &flags).start();
        wait_until("the API server is ready", || {
            assert!(!api.has_ended(), "the API server went down");
            self.kubectl("get --raw /readyz").code == Some(0)
        });
        self.api = Some(api);
    }

    pub fn crash_api(&mut self) {
        self.signal_api(Signal::SIGKILL);
        self.api = None;
    }

    /// Stops the control plane, runs a script in its directory, and starts it again.
    pub fn while_stopped(&mut self, script: &str) {
        self.crash_api();
        self.etcd.signal(Signal::SIGTERM);
        wait_until("etcd has ended", || self.etcd.has_ended());
        self.command("sh", "-c").arg(script).run().assert_success();
        self.etcd = start_etcd(&self.host, self.dir.path());
        self.start_api();
    }

    pub fn signal_etcd(&mut self, signal: Signal) {
        self.etcd.signal(signal);
    }

    pub fn signal_api(&mut self, signal: Signal) {
        self.api.as_mut().unwrap().signal(signal);
    }

    /// Starts controller-manager with kubeadm's bindings, so it approves kubelets' certificates
    /// itself.
    pub fn start_controllers(&mut self, flags: &str) {
        for phase in ["bootstrap-token --skip-token-print", "upload-config all"] {
            self.kubeadm(&format!("init phase {phase} --config kubeadm.yaml")).assert_success();
        }
        let flags = format!(
            "--kubeconfig=controller-manager.conf --leader-elect=false --secure-port=0 \
             --use-service-account-credentials --service-account-private-key-file=sa.key \
             --root-ca-file=ca.crt --flex-volume-plugin-dir=flex --controllers=*,bootstrapsigner,tokencleaner \
             --cluster-signing-cert-file=ca.crt --cluster-signing-key-file=ca.key --kube-api-qps=200 {flags}"
        );
        self.others.push(self.command("kube-controller-manager", &flags).start());
        wait_until("the controllers run", || {
            self.kubectl("get serviceaccount default").code == Some(0)
        });
    }

    /// Returns how many requests the API server has served whose metric has all of `labels`. Watches do not count.
    pub fn request_count(&self, labels: &[&str]) -> u32 {
        self.metric("apiserver_request_total", labels)
    }

    /// Sums the API server's samples of one counter that have all of `labels`, except those of watches.
    pub fn metric(&self, name: &str, labels: &[&str]) -> u32 {
        let metrics = self.kubectl("get --raw /metrics").assert_success();
        let is_wanted = |line: &&str| {
            line.starts_with(name)
                && !line.contains("WATCH")
                && labels.iter().all(|label| line.contains(label))
        };
        metrics
            .lines()
            .filter(is_wanted)
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap())
            .sum()
    }

    pub fn start_scheduler(&mut self) {
        let flags = "--kubeconfig=super-admin.conf --leader-elect=false --secure-port=0";
        self.others.push(self.command("kube-scheduler", flags).start());
    }

    /// Starts kube-proxy on the control plane's host. It sets only that namespace's rules and
    /// sysctls.
    pub fn start_proxy(&mut self) {
        let status =
            json!({ "addresses": [{ "type": "InternalIP", "address": self.host.address }] });
        self.apply(&json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "control" }, "status": status })).assert_success();
        let flags = "--kubeconfig=super-admin.conf --hostname-override=control --proxy-mode=iptables \
                     --iptables-localhost-nodeports=false --oom-score-adj=0 --conntrack-max-per-core=0 \
                     --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0";
        self.others.push(self.command("kube-proxy", flags).start());
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.dir.path().join(file)
    }

    pub fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.path(file)).unwrap()
    }

    pub fn write(&self, file: &str, text: &str) {
        std::fs::write(self.path(file), text).unwrap();
    }

    pub fn kubeadm(&self, words: &str) -> Finished {
        self.command("kubeadm", &format!("{words} --kubeconfig super-admin.conf")).run()
    }

    /// Returns a kubeconfig that kubeadm generates for a user in `group`.
    pub fn kubeconfig(&self, user: &str, group: &str) -> String {
        self.command(
            "kubeadm",
            &format!("kubeconfig user --client-name {user} --org {group} --config kubeadm.yaml"),
        )
        .run()
        .assert_success()
    }

    /// Returns a file with a node's key and a certificate that nodeproof never saw.
    pub fn certify_node(&self, name: &str) -> PathBuf {
        let file = format!("{name}-{}.pem", fastrand::u32(..));
        let made = self.command("openssl", &format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -subj /O=system:nodes/CN=system:node:{name} -CA ca.crt \
             -CAkey ca.key -days 365 -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=clientAuth"
        )).run().assert_success();
        self.write(&file, &made);
        self.path(&file)
    }

    /// Returns the flags that give the cluster's CA to `nodeproof init`.
    pub fn take_over_flags(&self) -> String {
        format!(
            "--cluster-ca-cert {0}/ca.crt --cluster-ca-key {0}/ca.key",
            self.dir.path().display()
        )
    }

    pub fn kubectl(&self, words: &str) -> Finished {
        self.command("kubectl", &format!("--kubeconfig super-admin.conf --cache-dir cache {words}"))
            .run()
    }

    /// Runs kubectl with the key and certificates in the file `pem`.
    pub fn kubectl_as(&self, pem: &Path, words: &str) -> Finished {
        self.kubectl_with(&Self::pem(pem), words).run()
    }

    /// Returns the kubectl flags that authenticate with the key and certificates in `pem`.
    pub fn pem(pem: &Path) -> String {
        format!("--client-certificate {0} --client-key {0}", pem.display())
    }

    /// Returns a kubectl command. `caller` holds the flags that authenticate it.
    pub fn kubectl_with(&self, caller: &str, words: &str) -> Command {
        let server = format!(
            "--server https://{}:6443 --certificate-authority client-cas.crt",
            self.host.address
        );
        self.command("kubectl", &format!("{server} {caller} --cache-dir cache {words}"))
    }

    pub fn get(&self, words: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {words} -o json")).stdout)
            .unwrap_or_default()
    }

    pub fn apply(&self, manifest: &impl ToString) -> Finished {
        with_file(manifest, |file| self.kubectl(&format!("apply --validate=false -f {file}")))
    }

    pub fn create_with(&self, caller: &str, object: &Value) -> Finished {
        with_file(object, |file| {
            self.kubectl_with(caller, &format!("create --validate=false -o name -f {file}")).run()
        })
    }

    /// Asks for `node`'s client certificate or, with `names`, its serving certificate.
    #[track_caller]
    pub fn request(&self, caller: &str, node: &str, names: &[&str]) -> Request {
        let (signer, usage) = match names {
            [] => ("kube-apiserver-client-kubelet", "client auth"),
            _ => ("kubelet-serving", "server auth"),
        };
        self.request_from(caller, node, names, &format!("kubernetes.io/{signer}"), usage)
    }

    #[track_caller]
    pub fn request_from(
        &self,
        caller: &str,
        node: &str,
        names: &[&str],
        signer: &str,
        usage: &str,
    ) -> Request {
        let (object, key) = Self::signing_request(node, names, signer, usage);
        Request { name: self.create_with(caller, &object).assert_success().trim().into(), key }
    }

    /// Returns a CertificateSigningRequest, and its new key in PEM.
    pub fn signing_request(
        node: &str,
        names: &[&str],
        signer: &str,
        usage: &str,
    ) -> (Value, String) {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let mut parameters = rcgen::CertificateParams::new(
            names.iter().map(ToString::to_string).collect::<Vec<_>>(),
        )
        .unwrap();
        parameters
            .distinguished_name
            .push(rcgen::DnType::CommonName, format!("system:node:{node}"));
        parameters.distinguished_name.push(rcgen::DnType::OrganizationName, "system:nodes");
        let pem = parameters.serialize_request(&key).unwrap().pem().unwrap();
        let object = json!({
            "apiVersion": "certificates.k8s.io/v1",
            "kind": "CertificateSigningRequest",
            "metadata": { "generateName": "test-" },
            "spec": { "request": Bytes(pem.into()), "signerName": signer, "usages": ["digital signature", usage] },
        });
        (object, key.serialize_pem())
    }

    /// Returns a file with the certificate and its key, or the reason for the denial.
    #[track_caller]
    pub fn outcome(&self, request: &Request) -> Result<PathBuf, String> {
        let mut status = Value::Null;
        wait_until("the request is decided", || {
            status = self.get(&request.name)["status"].take();
            status["certificate"].is_string() || status["conditions"][0]["type"] == "Denied"
        });
        let Bytes(pem) = serde_json::from_value(status["certificate"].take())
            .map_err(|_| status["conditions"][0]["message"].to_string())?;
        let file = format!("issued-{}.pem", fastrand::u32(..));
        self.write(&file, &(String::from_utf8(pem).unwrap() + &request.key));
        Ok(self.path(&file))
    }

    /// Returns a pod that prints `hello`. No scheduler runs, so the pod names its node.
    pub fn pod(name: &str, node: &str) -> Value {
        let container = json!({
            "name": "main", "image": "lab.invalid/busybox:1", "imagePullPolicy": "Never",
            "command": ["/bin/busybox", "sh", "-c", "echo hello; exec /bin/busybox sleep 100000"],
        });
        let spec = json!({ "nodeName": node, "hostNetwork": true, "dnsPolicy": "Default", "containers": [container] });
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": spec })
    }

    /// Returns the Node once it is Ready and controller-manager has noticed.
    #[track_caller]
    pub fn wait_for_node(&self, name: &str, machine: &mut Booted) -> Value {
        let mut node = Value::Null;
        wait_until(&format!("{name} is Ready"), || {
            assert!(!machine.has_ended(), "the machine went down");
            node = self.get(&format!("node {name}"));
            let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
            conditions.any(|is| is["type"] == "Ready" && is["status"] == "True")
                && !node["spec"]["taints"].to_string().contains("node.kubernetes.io/")
        });
        node
    }

    /// Returns a command that runs on the control plane's host and in its directory.
    pub fn command(&self, program: &str, words: &str) -> Command {
        let mut command = self.host.command(program);
        command.current_dir(self.dir.path()).words(words);
        command
    }
}

fn start_etcd(host: &Host, dir: &Path) -> Daemon {
    let flags = "--data-dir etcd --unsafe-no-fsync --listen-client-urls http://127.0.0.1:2379 \
                 --advertise-client-urls http://127.0.0.1:2379 --experimental-watch-progress-notify-interval=1s";
    host.command("etcd").current_dir(dir).words(flags).start()
}

fn with_file(
    content: &impl ToString,
    run: impl FnOnce(std::path::Display) -> Finished,
) -> Finished {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, content.to_string()).unwrap();
    run(file.path().display())
}
