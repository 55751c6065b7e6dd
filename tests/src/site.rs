//! A site is a verifier's directory, as `init` creates it. Tests run the operator's commands on it.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use nodeproof_protocol::{Fingerprint, JOIN_PORT};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Daemon, Finished, Host, Machine, Run, binary, wait_until};

/// kOps takes this suffix to mean gossip DNS. nodeproof must not treat it specially.
pub const CLUSTER: &str = "lab.k8s.local";

pub struct Site {
    dir: TempDir,
    pub host: Host,
    pub server: SocketAddr,
    pub pin: Fingerprint,
    /// `init` printed this command.
    pub join_command: String,
    /// Every `nodeproof` command gets these variables.
    pub environment: Vec<(&'static str, String)>,
}

impl Site {
    pub fn init(host: &Host, flags: &str) -> Self {
        let (dir, address) = (tempfile::tempdir().unwrap(), host.address);
        let mut init = host.command(binary("nodeproof"));
        init.words(&format!("init --json --cluster {CLUSTER} {flags} --dir")).arg(dir.path());
        if address.is_loopback() {
            init.words(&format!("--allow-loopback --listen {address}"));
        }
        let made = init.run().json();
        Self {
            dir,
            host: host.clone(),
            server: SocketAddr::new(address, JOIN_PORT),
            pin: made["ca_hashes"][0].as_str().unwrap().parse().unwrap(),
            join_command: made["join_command"].as_str().unwrap().into(),
            environment: Vec::new(),
        }
    }

    /// Returns a site whose directory is empty.
    pub fn empty(host: &Host, port: u16) -> Self {
        Self {
            dir: tempfile::tempdir().unwrap(),
            host: host.clone(),
            server: SocketAddr::new(host.address, port),
            pin: Fingerprint::of(b""),
            join_command: String::new(),
            environment: Vec::new(),
        }
    }

    /// Returns another verifier of this cluster, with no files except the config and the inventory.
    pub fn replica(&self, host: &Host) -> Self {
        let replica = Self {
            dir: tempfile::tempdir().unwrap(),
            host: host.clone(),
            server: SocketAddr::new(host.address, JOIN_PORT),
            pin: self.pin,
            join_command: self.join_command.clone(),
            environment: self.environment.clone(),
        };
        for file in ["nodeproof.yaml", "inventory.yaml"] {
            replica.write(file, &self.read(file));
        }
        replica
    }

    pub fn replica_with_keys(&self, host: &Host) -> Self {
        let replica = self.replica(host);
        for file in ["join-ca.crt", "join-ca.key", "cluster-ca.crt", "cluster-ca.key"] {
            replica.write(file, &self.read(file));
        }
        replica
    }

    /// Puts top-level keys at the start of the config.
    pub fn prepend(&self, keys: &str) {
        self.write("nodeproof.yaml", &format!("{keys}\n{}", self.read("nodeproof.yaml")));
    }

    /// Adds a key to the group that `init` makes.
    pub fn configure_workers(&self, line: &str) {
        self.edit(
            "nodeproof.yaml",
            "\n  - name: workers\n",
            &format!("\n  - name: workers\n    {line}\n"),
        );
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.dir.path().join(file)
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    pub fn write(&self, file: &str, text: &str) {
        fs::write(self.path(file), text).unwrap();
    }

    pub fn append(&self, file: &str, more: &str) {
        self.write(file, &(self.read(file) + more));
    }

    /// Appends to the config, which ends with the list of groups.
    pub fn configure(&self, more: &str) {
        self.append("nodeproof.yaml", more);
    }

    #[track_caller]
    pub fn edit(&self, file: &str, from: &str, to: &str) {
        let text = self.read(file);
        assert!(text.contains(from), "no {from:?} in {text}");
        self.write(file, &text.replace(from, to));
    }

    /// Puts a machine in the inventory.
    pub fn list(&self, name: &str, host: &Host) -> Machine {
        self.append(
            "inventory.yaml",
            &format!("  - name: {name}\n    address: {}\n", host.address),
        );
        self.claimant(name, host)
    }

    /// Returns a machine that claims to be `name`, whether or not that name is in the inventory.
    pub fn claimant(&self, name: &str, host: &Host) -> Machine {
        Machine::new(self, host, &format!("--provider inventory --node-name {name}"))
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = self.host.command(binary("nodeproof"));
        command.envs(self.environment.clone()).words(words).arg("--config");
        command.arg(self.path("nodeproof.yaml"));
        command
    }

    pub fn run(&self, words: &str) -> Finished {
        self.command(words).run()
    }

    /// Runs a command that takes no config.
    pub fn offline(&self, words: &str) -> Finished {
        self.host.command(binary("nodeproof")).words(words).run()
    }

    /// Returns `nodes list` without the machines that are only in the inventory.
    #[track_caller]
    pub fn ledger(&self) -> Value {
        let all = self.run("nodes list --json").json();
        all.as_array().unwrap().iter().filter(|one| one["state"] != "listed").cloned().collect()
    }

    /// The verifier reloads only on SIGHUP, so that a test can give commands another config meanwhile.
    #[track_caller]
    pub fn serve(&self) -> Daemon {
        self.serve_with("--no-watch")
    }

    pub fn serve_with(&self, flags: &str) -> Daemon {
        let mut verifier = self.command(&format!("serve {flags}")).start();
        verifier.wait_for("listening");
        verifier
    }

    /// Sends SIGHUP, and waits until the config has been loaded or rejected.
    #[track_caller]
    pub fn reload(&self, verifier: &mut Daemon) -> Result<(), String> {
        // The record is written just before the swap, and the log line after it.
        let count = |verifier: &Daemon| {
            [
                verifier.log().matches("reloaded the config").count(),
                self.records("config_rejected").len(),
            ]
        };
        let before = count(verifier);
        verifier.signal(nix::sys::signal::Signal::SIGHUP);
        wait_until("the reload has ended", || count(verifier) != before);
        if count(verifier)[1] > before[1] {
            return Err(self.records("config_rejected").pop().unwrap()["detail"].to_string());
        }
        Ok(())
    }

    /// Returns the text of every audit chain.
    pub fn audit_text(&self) -> String {
        self.log_files("")
            .iter()
            .map(|file| fs::read_to_string(self.path(file)).unwrap_or_default())
            .collect()
    }

    /// Returns the audit files whose names begin with `start`, sorted and relative to the site.
    pub fn log_files(&self, start: &str) -> Vec<String> {
        let directory = if self.path("state/audit").exists() { "state/audit" } else { "audit" };
        let names = self
            .path(directory)
            .read_dir()
            .unwrap()
            .map(|file| file.unwrap().file_name().into_string().unwrap());
        let names = names.filter(|name| name.starts_with(start) && name.ends_with(".jsonl"));
        let mut files: Vec<_> = names.map(|name| format!("{directory}/{name}")).collect();
        files.sort();
        files
    }

    /// Returns the verifier's first audit file.
    pub fn log_file(&self) -> String {
        self.log_files("verifier").remove(0)
    }

    /// Returns the audit records of one kind, from every chain.
    pub fn records(&self, event: &str) -> Vec<Value> {
        let text = self.audit_text();
        let whole_lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let records = whole_lines.map(|line| serde_json::from_str::<Value>(line).unwrap());
        records.filter(|record| record["event"] == event).collect()
    }

    /// Waits for a record of this kind that has all of `fields`.
    #[track_caller]
    pub fn wait_for_record(&self, event: &str, fields: Value) -> Value {
        let fits = |record: &Value| {
            fields.as_object().unwrap().iter().all(|(key, value)| record[key] == *value)
        };
        let find = || self.records(event).into_iter().find(fits);
        wait_until(&format!("the log has {event} {fields}"), || find().is_some());
        find().unwrap()
    }

    /// Checks the latest refusal's reason and details, and returns its record.
    #[track_caller]
    pub fn refusal(&self, reason: &str, detail: &str) -> Value {
        let record = self.records("refused").pop().expect("a refusal");
        assert_eq!(record["reason"], reason, "{record}");
        assert!(record["detail"].as_str().unwrap().contains(detail), "{record}");
        record
    }

    #[track_caller]
    pub fn assert_nobody_joined(&self) {
        assert_eq!(self.records("joined"), [] as [Value; 0]);
        assert_eq!(self.ledger(), serde_json::json!([]));
    }
}
