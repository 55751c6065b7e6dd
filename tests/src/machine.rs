//! This module holds a machine's disk, and runs the agent's commands on it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{CLUSTER, Finished, Host, Run, Site, binary};

pub struct Machine {
    root: TempDir,
    pub host: Host,
    /// The flags of `join` are split into three fields, so that a test can change each separately.
    pub servers: String,
    pub trust: String,
    pub claim: String,
}

impl Machine {
    pub const KUBECONFIG: &str = "etc/kubernetes/kubelet.conf";
    pub const CLIENT: &str = "var/lib/kubelet/pki/kubelet-client-current.pem";
    pub const SERVING: &str = "var/lib/kubelet/pki/kubelet.crt";
    pub const ENVIRONMENT: &str = "etc/kubernetes/nodeproof-kubelet.env";

    pub fn new(site: &Site, host: &Host, claim: &str) -> Self {
        Self {
            root: tempfile::tempdir().unwrap(),
            host: host.clone(),
            servers: site.server.to_string(),
            trust: format!("--cluster {CLUSTER} --ca-hash {}", site.pin),
            claim: claim.into(),
        }
    }

    pub fn join_flags(&self) -> String {
        let Self { servers, trust, claim, host, .. } = self;
        // Machines on loopback share one set of ports.
        let only = host.address.is_loopback().then(|| format!("--address {}", host.address));
        format!("--server {servers} {trust} {claim} {}", only.unwrap_or_default())
    }

    pub fn agent(&self, words: &str) -> Command {
        let mut command = self.host.command(binary("nodeproof-agent"));
        command.words(words).arg("--root").arg(self.root.path());
        command
    }

    /// Returns a `join` command that retries, as it does at boot.
    pub fn join_with_retries(&self) -> Command {
        self.agent(&format!("join {} --timeout 100s", self.join_flags()))
    }

    /// Tries to join once.
    pub fn join(&self) -> Finished {
        self.agent(&format!("join {} --timeout 0", self.join_flags())).run()
    }

    pub fn renew(&self) -> Finished {
        self.agent("renew --force --timeout 0").run()
    }

    pub fn status(&self) -> serde_json::Value {
        self.agent("status --json").run().json()["status"].take()
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.root.path().join(file)
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    pub fn wipe(&mut self) {
        self.root = tempfile::tempdir().unwrap();
    }

    pub fn clone_disk_from(&self, other: &Self) {
        Command::new("cp")
            .arg("-a")
            .arg(other.path("."))
            .arg(self.root.path())
            .run()
            .assert_success();
    }

    /// Returns every file with its mode and inode. Rewriting a file changes its inode.
    pub fn files(&self) -> BTreeMap<String, (u32, u64)> {
        fn walk(path: &Path) -> Vec<PathBuf> {
            let Ok(entries) = path.read_dir() else { return vec![path.into()] };
            entries.flat_map(|entry| walk(&entry.unwrap().path())).collect()
        }
        let describe = |path: PathBuf| {
            let name = path.strip_prefix(self.root.path()).unwrap().display().to_string();
            let file = path.metadata().unwrap();
            (name, (file.mode() & 0o777, file.ino()))
        };
        walk(self.root.path()).into_iter().map(describe).collect()
    }

    /// Returns the addresses and names in the machine's serving certificate.
    pub fn certified_names(&self) -> Vec<String> {
        use x509_parser::extensions::GeneralName;
        let (_, pem) =
            x509_parser::pem::parse_x509_pem(self.read(Self::SERVING).as_bytes()).unwrap();
        let certificate = pem.parse_x509().unwrap();
        let names = &certificate.subject_alternative_name().unwrap().unwrap().value.general_names;
        let text = |name: &GeneralName| match *name {
            GeneralName::DNSName(name) => name.to_owned(),
            GeneralName::IPAddress(&[a, b, c, d]) => format!("{a}.{b}.{c}.{d}"),
            GeneralName::IPAddress(v6) => {
                std::net::Ipv6Addr::from(<[u8; 16]>::try_from(v6).unwrap()).to_string()
            }
            _ => panic!("{name:?}"),
        };
        names.iter().map(text).collect()
    }
}
