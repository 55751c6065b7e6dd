//! Runs a cluster with a verifier on its API server's host, set up as `docs/kubernetes.md`
//! describes. The verifier has only the permissions that `nodeproof manifests` gives it.

use serde_json::json;

use super::{Kubernetes, Lab};
use crate::{Daemon, Finished, Host, Machine, Run, Site, binary, wait_until};

pub struct Enforced {
    pub site: Site,
    pub cluster: Kubernetes,
    pub lab: Lab,
}

impl Enforced {
    /// `keys` go into the `kubernetes` section, each followed by a comma. Nothing is applied yet.
    pub fn new(keys: &str) -> Self {
        let lab = Lab::new();
        let control = lab.host("198.18.0.5");
        let cluster = Kubernetes::start(&control, "");
        let site = Site::init(&control, &cluster.take_over_flags());
        cluster.write("verifier.conf", &cluster.kubeconfig("nodeproof", "nodeproof:verifiers"));
        let kubeconfig = cluster.path("verifier.conf");
        site.prepend(&format!(
            "kubernetes: {{{keys} kubeconfig: {}, control_plane_nodes: [control, control-*], webhooks: {{}}}}",
            kubeconfig.display()
        ));
        Self { site, cluster, lab }
    }

    /// Switches to `issuer`, and deletes the verifier's copy of the cluster CA.
    pub fn issue_by(&self, issuer: &str, keys: &str) {
        self.site.prepend(&format!("certificates: {{issuer: {issuer}, {keys}}}"));
        for file in ["cluster-ca.key", "cluster-ca.crt"] {
            std::fs::remove_file(self.site.path(file)).unwrap();
        }
    }

    /// Applies all manifests, and returns once the API server enforces them.
    #[track_caller]
    pub fn install(&mut self) {
        self.install_rbac();
        self.site.run("ledger create").assert_success();
        self.cluster.apply(&self.site.run("manifests").assert_success()).assert_success();
        self.site
            .run(&format!("manifests --authorization-dir {}", self.cluster.path("").display()))
            .assert_success();
        // The API server would reload all of this by itself, but only a restart shows when it is
        // done.
        self.cluster.crash_api();
        self.cluster.start_api();
    }

    #[track_caller]
    pub fn install_rbac(&self) {
        self.cluster
            .apply(&self.site.run("manifests --rbac-only").assert_success())
            .assert_success();
        if self.site.read("nodeproof.yaml").contains("ledger: cluster") {
            self.cluster.kubectl("wait --for condition=established crd --all").assert_success();
        }
        let as_verifier = "auth can-i watch services --as nodeproof --as-group nodeproof:verifiers";
        wait_until("the roles count", || self.cluster.kubectl(as_verifier).code == Some(0));
    }

    #[track_caller]
    pub fn serve(&self) -> Daemon {
        self.site.serve_ready()
    }

    /// Starts `nodeproof follow` and the revoker, and waits until the API server has a deny list.
    #[track_caller]
    pub fn follow(&self) -> [Daemon; 2] {
        let (list, dir) = (self.site.path("revoked"), self.cluster.path(""));
        let mut revoker = self.site.host.command(binary("nodeproof-revoker"));
        revoker.arg("--list").arg(list).arg("--authorization-dir").arg(dir);
        let both = [self.site.command("follow").start(), revoker.start()];
        wait_until("the list arrives", || {
            self.site.run("check").stdout.contains("has revoked nodes' connections closed")
        });
        both
    }

    /// Adds `worker-N` to the inventory at 198.18.0.(10 + N).
    pub fn worker(&self, n: u8) -> Machine {
        self.site.list(&format!("worker-{n}"), &self.host(10 + n))
    }

    pub fn host(&self, last: u8) -> Host {
        self.lab.host(&format!("198.18.0.{last}"))
    }

    /// Runs kubectl as a machine that has joined and runs no kubelet.
    pub fn kubectl_as(&self, machine: &Machine, words: &str) -> Finished {
        self.cluster.kubectl_as(&machine.path(Machine::CLIENT), words)
    }

    /// Creates the Node that the machine's kubelet would create.
    pub fn register(&self, machine: &Machine) -> Finished {
        let name = machine.status()["node"]["name"].take();
        let status =
            json!({ "addresses": [{ "type": "InternalIP", "address": machine.host.address }] });
        let node = json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name }, "status": status });
        self.cluster.create_with(&machine.caller(), &node)
    }

    /// Creates a bootstrap token as an operator would, in kubeadm's group and in `more_groups`.
    pub fn kubeadm_token(&self, more_groups: &str) -> String {
        let words = format!(
            "token create --groups system:bootstrappers:kubeadm:default-node-token{more_groups}"
        );
        self.cluster.kubeadm(&words).assert_success().trim().into()
    }

    pub fn boot_the_old_way(&self, machine: &Machine, name: &str, token: &str) -> super::Booted {
        machine.boot_the_old_way(
            name,
            "https://198.18.0.5:6443",
            &self.cluster.read("ca.crt"),
            token,
        )
    }

    #[track_caller]
    pub fn wait_for_event(&self, node: &str, words: &str) {
        let events = || {
            self.cluster
                .kubectl(&format!("get events --field-selector involvedObject.name={node}"))
                .stdout
        };
        wait_until(&format!("{node} has an Event with {words:?}"), || events().contains(words));
    }
}

impl Machine {
    /// Returns the kubectl flags that authenticate with the machine's client certificate.
    pub fn caller(&self) -> String {
        Kubernetes::pem(&self.path(Self::CLIENT))
    }
}

impl Site {
    #[track_caller]
    pub fn serve_ready(&self) -> Daemon {
        let verifier = self.serve();
        wait_until("the verifier is ready", || self.readiness() == "ok");
        verifier
    }

    pub fn readiness(&self) -> String {
        let _visit = self.host.visit();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(self.get("/readyz")).trim().lines().last().unwrap().into()
    }
}
