//! Renders a `Plan` as a shell script, a cloud-init config or an Ignition config.

use nodeproof_protocol::Bytes;
use serde_json::{Value, json};

use super::{AGENT, Plan};
use crate::commands::shell_word;

impl Plan {
    pub fn shell(&self) -> String {
        let (download, (units, names)) =
            (self.download("--retry 20 --retry-connrefused"), self.write_units());
        // The units are started with `--no-block`, because a join retries through any outage and
        // must not delay the rest of the boot.
        format!(
            "{download}{units}systemctl enable {names} kubelet.service\nsystemctl --no-block restart {names} kubelet.service\n"
        )
    }

    /// Returns a script for a node whose kubelet runs, and goes on running. The kubelet comes to depend
    /// on the agent only once the machine has joined.
    pub fn adoption(&self) -> String {
        // curl cannot check a verifier's certificate, and the checksum makes that unnecessary.
        let (download, (units, names)) =
            (self.download("--insecure --connect-timeout 10 --retry 3"), self.write_units());
        format!(
            "{download}{AGENT} join --timeout 60s {}\n{units}systemctl enable --now {names}\n",
            self.flags
        )
    }

    /// Returns a script that ends once the machine has joined. cloud-init runs it, so it waits for no unit.
    pub fn before_kubeadm(&self) -> String {
        let (download, (units, names)) =
            (self.download("--retry 20 --retry-connrefused"), self.write_units());
        format!(
            "{download}{AGENT} join --timeout 30m {}\n{units}systemctl enable {names}\nsystemctl --no-block start {names}\n",
            self.flags
        )
    }

    fn download(&self, options: &str) -> String {
        let curl = |url: &url::Url| {
            format!(
                r#"curl --fail --silent --show-error --location --globoff {options} --output "$download" {}"#,
                shell_word(url.as_str())
            )
        };
        let (fetch, checksum) =
            (Vec::from_iter(self.urls.iter().map(curl)).join(" ||\n  "), self.checksum.hex());
        format!(
            r#"#!/bin/sh
set -eu
download=$(mktemp)
trap 'rm -f "$download"' EXIT
{fetch}
echo "{checksum}  $download" | sha256sum -c - >/dev/null ||
  {{ echo 'nodeproof: the agent does not have the expected checksum; nothing is installed' >&2; exit 1; }}
install -D -m 755 "$download" {AGENT}
"#
        )
    }

    /// Returns the commands that write the files and the units, and the units' names.
    fn write_units(&self) -> (String, String) {
        let unit_files =
            self.units.iter().map(|(name, text)| (format!("/etc/systemd/system/{name}"), text));
        let files = self.files.iter().map(|(path, text)| (path.clone(), text)).chain(unit_files);
        // User-data runs only once, so a power cut in the next seconds would leave these files empty for good.
        let paths = Vec::from_iter(files.clone().map(|(path, _)| path)).join(" ");
        let writes = files.map(|(path, text)| {
            format!("install -D -m 644 /dev/stdin {path} <<'END_OF_FILE'\n{text}END_OF_FILE\n")
        });
        (
            String::from_iter(writes) + &format!("sync {AGENT} {paths}\nsystemctl daemon-reload\n"),
            Vec::from_iter(self.units.iter().map(|(name, _)| *name)).join(" "),
        )
    }

    pub fn cloud_init(&self) -> String {
        const SCRIPT: &str = "/run/nodeproof-install.sh";
        let script: String = self.shell().lines().map(|line| format!("      {line}\n")).collect();
        format!(
            "\
#cloud-config
write_files:
  - path: {SCRIPT}
    permissions: '0600'
    content: |
{script}runcmd:
  - [sh, {SCRIPT}]
"
        )
    }

    pub fn ignition(&self) -> String {
        let hash = format!("sha256-{}", self.checksum.hex());
        let agent = json!({ "source": self.urls[0].as_str(), "verification": { "hash": hash } });
        let inline = |text: &str| json!({ "source": format!("data:;base64,{}", String::from(Bytes(text.into()))) });
        let file = |path: &str, mode: u32, contents: Value| json!({ "path": path, "mode": mode, "overwrite": true, "contents": contents });
        let files = self.files.iter().map(|(path, text)| file(path, 0o644, inline(text)));
        let units = self
            .units
            .iter()
            .map(|(name, text)| json!({ "name": name, "enabled": true, "contents": text }));
        let kubelet = json!({ "name": "kubelet.service", "enabled": true });
        let config = json!({
            "ignition": { "version": "3.3.0" },
            "storage": { "files": Value::from_iter(files.chain([file(AGENT, 0o755, agent)])) },
            "systemd": { "units": Value::from_iter(units.chain([kubelet])) },
        });
        format!("{config:#}\n")
    }
}
