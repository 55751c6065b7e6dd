//! A machine's TPM is swtpm on that machine's own loopback interface, with no resource manager.

use std::net::TcpStream;
use std::process::Command;

use tempfile::TempDir;

use crate::firmware::{Firmware, NO_ACTION};
use crate::{Daemon, Host, Run, wait_until};

pub struct Swtpm {
    server: Option<Daemon>,
    dir: TempDir,
    host: Host,
    port: u16,
    is_2: bool,
}

impl Swtpm {
    /// This setup creates persistent RSA and P-384 endorsement keys, certified by a manufacturer CA
    /// that only this TPM uses.
    pub const CERTIFIED: &str = "--tpm2 --create-ek-cert --pcr-banks sha1,sha256";
    pub const BLANK: &str = "--tpm2 --pcr-banks sha256";

    /// Creates a TPM on `port` and the next port. `setup` holds the flags of swtpm_setup.
    pub fn new(host: &Host, port: u16, setup: &str) -> Self {
        let mut tpm = Self {
            server: None,
            dir: tempfile::tempdir().unwrap(),
            host: host.clone(),
            port,
            is_2: setup.contains("--tpm2"),
        };
        let dir = tpm.dir.path().display();
        tpm.write("ca.conf", format!("statedir = {dir}\nsigningkey = {dir}/maker.key\nissuercert = {dir}/maker.crt\ncertserial = {dir}/serial\n"));
        tpm.write(
            "ca.options",
            "--platform-manufacturer lab\n--platform-version 1\n--platform-model lab\n",
        );
        tpm.write("setup.conf", format!(
            "create_certs_tool = /usr/bin/swtpm_localca\ncreate_certs_tool_config = {dir}/ca.conf\ncreate_certs_tool_options = {dir}/ca.options\n"
        ));
        tpm.command(&format!("swtpm_setup --tpmstate {dir} --config setup.conf {setup}"))
            .run()
            .assert_success();
        tpm.boot(&Firmware { events: Vec::new() });
        tpm
    }

    /// Resets the TPM, and extends its PCRs as `firmware` would.
    pub fn boot(&mut self, firmware: &Firmware) {
        self.server = None;
        let (port, version) = (self.port, if self.is_2 { "--tpm2" } else { "" });
        let words = format!(
            "swtpm socket {version} --tpmstate dir=. --server type=tcp,port={port} --ctrl type=tcp,port={} --flags not-need-init,startup-clear",
            port + 1
        );
        self.server = Some(self.command(&words).start());
        let _visit = self.host.visit();
        wait_until("swtpm listens", || TcpStream::connect(("127.0.0.1", port + 1)).is_ok());
        let measured = firmware.events.iter().filter(|event| event.kind != NO_ACTION);
        let digests: String = measured
            .map(|event| format!(" {}:sha256={}", event.pcr, hex::encode(event.digest.0)))
            .collect();
        if !digests.is_empty() {
            self.tool(&format!("pcrextend{digests}"));
        }
        self.write("eventlog", firmware.log());
    }

    /// Returns the TPM flags for the agent's `join`.
    pub fn flags(&self) -> String {
        format!("--tpm {} --tpm-event-log {}", self.device(), self.path("eventlog"))
    }

    pub fn device(&self) -> String {
        format!("--tpm-device swtpm:host=127.0.0.1,port={}", self.port)
    }

    /// Runs `tpm2_WORDS`, and flushes the objects that it leaves loaded.
    #[track_caller]
    pub fn tool(&self, words: &str) -> String {
        let printed = self.command(&format!("tpm2_{words}")).run().assert_success();
        if !words.starts_with("getcap") {
            self.command("tpm2_flushcontext -t").run().assert_success();
        }
        printed
    }

    /// Returns a command that runs in the TPM's directory, with tpm2-tools pointed at this TPM.
    pub fn command(&self, words: &str) -> Command {
        let (program, words) = words.split_once(' ').unwrap();
        let mut command = self.host.command(program);
        command.env("TPM2TOOLS_TCTI", format!("swtpm:host=127.0.0.1,port={}", self.port));
        command.current_dir(self.dir.path()).words(words);
        command
    }

    pub fn path(&self, file: &str) -> String {
        self.dir.path().join(file).display().to_string()
    }

    pub fn read(&self, file: &str) -> Vec<u8> {
        std::fs::read(self.path(file)).unwrap()
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(file), content).unwrap();
    }

    /// Stores `content` as a manufacturer would.
    pub fn provision(&self, index: &str, content: &[u8]) {
        self.command(&format!("tpm2_nvundefine -C p {index}")).run();
        let attributes = "ppwrite|writedefine|ppread|ownerread|authread|no_da|platformcreate";
        self.tool(&format!("nvdefine -C p -s {} -a {attributes} {index}", content.len()));
        self.write("nv", content);
        self.tool(&format!("nvwrite -C p -i nv {index}"));
    }
}
