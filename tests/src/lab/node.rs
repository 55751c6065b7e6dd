//! These machines run a real kubelet. `node.sh` isolates each machine from the host.

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Command;

use crate::{Daemon, Machine, Run, binary, wait_until};

const STARTS: &str = "lab: the kubelet starts";

/// The machine is switched off when this value is dropped.
pub struct Booted(Daemon);

impl Machine {
    /// Boots from the machine's disk: it runs the agent's `join` on the real paths, then a kubelet.
    pub fn boot(&self) -> Booted {
        Booted(
            self.node_sh()
                .arg(binary("nodeproof-agent"))
                .words(&format!("join {}", self.join_flags()))
                .start(),
        )
    }

    /// Boots like a node from before nodeproof: it has no agent, and the kubelet uses a bootstrap
    /// token.
    pub fn boot_the_old_way(&self, name: &str, server: &str, ca: &str, token: &str) -> Booted {
        self.put("etc/kubernetes/pki/ca.crt", ca);
        self.put("etc/kubernetes/bootstrap-kubelet.conf", &format!(
            "---
{{apiVersion: v1, kind: Config, current-context: a, contexts: [{{name: a, context: {{cluster: a, user: a}}}}],
  clusters: [{{name: a, cluster: {{server: '{server}', certificate-authority: /etc/kubernetes/pki/ca.crt}}}}],
  users: [{{name: a, user: {{token: {token}}}}}]}}"
        ));
        self.put(Self::ENVIRONMENT, &format!(
            "NODEPROOF_KUBELET_ARGS='--hostname-override={name} --node-ip={} --rotate-certificates \
             --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf'",
            self.host.address
        ));
        self.boot_with_no_agent()
    }

    /// Boots from the files that `put` wrote.
    pub fn boot_with_no_agent(&self) -> Booted {
        Booted(self.node_sh().arg("true").start())
    }

    /// Boots with a real systemd as PID 1, which starts containerd and the enabled units.
    pub fn boot_systemd(&self, host_name: &str) -> Booted {
        let mut booted = Booted(self.node_sh().args(["systemd", host_name]).start());
        wait_until("systemd runs", || {
            assert!(!booted.has_ended(), "the machine went down");
            let is_up = || booted.command("systemctl is-active containerd").run().code == Some(0);
            !booted.children().is_empty() && is_up()
        });
        booted
    }

    /// Returns the path on this host of a booted machine's file.
    pub fn on_disk(&self, file: &str) -> PathBuf {
        self.path(&format!("plain/{file}"))
    }

    pub fn put(&self, file: &str, text: &str) {
        std::fs::create_dir_all(self.on_disk(file).parent().unwrap()).unwrap();
        std::fs::write(self.on_disk(file), text).unwrap();
    }

    fn node_sh(&self) -> Command {
        let mut boot = self.host.command("bash");
        boot.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/src/lab/node.sh")).arg(self.path(""));
        boot
    }
}

impl Booted {
    /// Returns a command that runs inside the machine.
    pub fn command(&self, words: &str) -> Command {
        self.enter("--pid", words)
    }

    /// Runs the agent outside the machine's PID namespace, so that signals reach it and not
    /// nsenter.
    pub fn agent(&self, words: &str) -> Command {
        self.enter("", &format!("{} {words}", binary("nodeproof-agent").display()))
    }

    pub fn kubelet_starts(&self) -> usize {
        self.log().matches(STARTS).count()
    }

    pub fn restart_kubelet(&self) {
        let before = self.kubelet_starts();
        self.command("sh -c").arg("kill $(cat /run/kubelet.pid)").run().assert_success();
        wait_until("the kubelet starts again", || self.kubelet_starts() > before);
    }

    /// Runs a script until a command fails, and returns all of its output.
    #[track_caller]
    pub fn script(&self, script: &str) -> String {
        self.command("bash -eo pipefail -c")
            .arg(format!("exec 2>&1\n{script}"))
            .run()
            .assert_success()
    }

    /// Runs a script in the release's directory, with an administrator's kubeconfig for kubectl.
    #[track_caller]
    pub fn administer(&self, script: &str) -> String {
        self.script(&format!(
        "export HOME=/run AWS_EC2_METADATA_DISABLED=true KUBECONFIG=/etc/kubernetes/admin.conf; cd /run/release\n{script}"
    ))
    }

    fn children(&self) -> String {
        std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.id())).unwrap()
    }

    fn enter(&self, more: &str, words: &str) -> Command {
        let children = self.children();
        let inside = children.split_whitespace().last().unwrap();
        // The process that created the namespaces is itself outside the new PID namespace.
        let more = more.replace("--pid", &format!("--pid=/proc/{inside}/ns/pid_for_children"));
        let mut enter = Command::new("nsenter");
        enter.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
        enter.words(&format!("--mount --net --uts {more} --target {inside} {words}"));
        enter
    }
}

impl Deref for Booted {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.0
    }
}

impl DerefMut for Booted {
    fn deref_mut(&mut self) -> &mut Daemon {
        &mut self.0
    }
}
