//! `userdata` prints what a new machine needs in order to join. None of it is secret.

mod formats;

use std::path::Path;

use nodeproof_config::{Config, Method};
use nodeproof_decision::{Group, TpmNeed};
use nodeproof_protocol::Fingerprint;
use nodeproof_providers::kops::KopsEvidence;
use nodeproof_server::enforcement;
use nodeproof_system::Error;
use serde_json::json;
use url::Url;

use super::Report;
use crate::cli::userdata::{Format, Userdata};

/// The agent is installed in `/opt` because `/usr` is read-only on Flatcar and Fedora CoreOS.
const AGENT: &str = "/opt/bin/nodeproof-agent";
const PACKAGED_AGENT: &str = "/usr/bin/nodeproof-agent";
const FLAGS_FILE: &str = "/etc/default/nodeproof-agent";

/// Returns the name and text of a file in `deploy/systemd`, with the agent's path changed to
/// `AGENT`.
macro_rules! unit {
    ($name:literal) => {
        ($name, include_str!(concat!("../../../systemd/", $name)).replace(PACKAGED_AGENT, AGENT))
    };
}

/// What to install on a machine, independent of the output format.
struct Plan {
    url: Url,
    checksum: Fingerprint,
    /// Each file is a path and its contents.
    files: Vec<(String, String)>,
    /// Each unit is a name and its contents. All are enabled and started.
    units: Vec<(&'static str, String)>,
}

pub async fn run(options: Userdata) -> Result<Report, Error> {
    let config = Config::load_without_tpm_files(&options.config.path)?;
    let flags = join_flags(&config, &options).await?;
    let checksum = match (&options.agent, options.agent_sha256) {
        (_, Some(checksum)) => checksum,
        (path, None) => checksum_of(&path.clone().unwrap_or_default())?,
    };

    let mut files = vec![(FLAGS_FILE.into(), format!("NODEPROOF_JOIN_FLAGS=\"{flags}\"\n"))];
    let mut units = vec![unit!("nodeproof-join.service"), unit!("nodeproof-resident.service")];
    if options.kubeadm {
        units.push(unit!("nodeproof-kubeadm.service"));
    } else {
        let (name, text) = unit!("kubelet.service.d/20-nodeproof.conf");
        files.push((format!("/etc/systemd/system/{name}"), text));
    }
    let plan = Plan { url: options.agent_url, checksum, files, units };
    let text = match options.format {
        Format::CloudInit => plan.cloud_init(),
        Format::Ignition => plan.ignition(),
        Format::Shell => plan.shell(),
    };
    let json = json!({ "user_data": text, "join_flags": flags, "agent_sha256": checksum.hex() });
    Ok(Report::done(text, json))
}

/// Returns the agent's checksum. The file must be an executable: a package or an archive would be
/// installed without unpacking, and would fail on every machine.
fn checksum_of(agent: &Path) -> Result<Fingerprint, Error> {
    let bytes = std::fs::read(agent).map_err(|cause| Error::file(agent, cause))?;
    if !bytes.starts_with(b"\x7fELF") {
        return Err(Error::file(agent, "this is not a Linux program; give the agent's binary"));
    }
    Ok(Fingerprint::of(&bytes))
}

/// Returns the flags for `nodeproof-agent join`. They need no quoting, because no value's type
/// allows spaces or quotes.
async fn join_flags(config: &Config, options: &Userdata) -> Result<String, Error> {
    let usage = |problem: &str| Error::file(&options.config.path, problem);
    let group = group(config, options)?;
    let provider = group.scope.split('/').next().unwrap_or_default();
    if group.scope == KopsEvidence::HOSTS {
        return Err(usage("a group with `kops_hosts` is for kOps nodes, which run no agent"));
    }
    if options.kubeadm && !matches!(config.issuing.method, Method::Token { .. }) {
        return Err(usage("--kubeadm needs `certificates.issuer: token`"));
    }
    if options.tpm && group.tpm.need == TpmNeed::Off {
        return Err(usage("--tpm needs a group with `tpm: optional`"));
    }
    if options.metadata_endpoint.is_some() && provider == "inventory" {
        return Err(usage("--metadata-endpoint needs a group in a cloud"));
    }
    let verifiers = config.control_plane(config.listen.port()).verifiers;
    if verifiers.is_empty() {
        return Err(usage("set `advertise` to where machines reach the verifiers"));
    }
    if let Some((key, value)) =
        options.label.iter().find(|(key, value)| !group.labels.allows(key, value))
    {
        return Err(usage(&format!("add {key}={value} to the group's `allowed_labels` first")));
    }

    let servers = Vec::from_iter(verifiers.iter().map(ToString::to_string)).join(",");
    let cluster = &config.policy.cluster;
    let mut flags = vec![format!("--server {servers} --cluster {cluster} --provider {provider}")];
    let pins = enforcement::join_ca(config).await?.pins();
    flags.extend(pins.iter().map(|pin| format!("--ca-hash {pin}")));
    flags.extend(options.label.iter().map(|(key, value)| format!("--label {key}={value}")));
    flags.extend(options.metadata_endpoint.map(|at| format!("--metadata-endpoint {at}")));
    let attests = options.tpm || group.tpm.need == TpmNeed::Required;
    let switches = [
        (options.kubeadm, "--kubeadm"),
        (attests, "--tpm"),
        (attests && group.tpm.holds_identity, "--tpm-identity"),
    ];
    flags.extend(switches.into_iter().filter(|(is_on, _)| *is_on).map(|(_, flag)| flag.into()));
    Ok(flags.join(" "))
}

fn group<'a>(config: &'a Config, options: &Userdata) -> Result<&'a Group, Error> {
    let found = match (&options.group, &config.policy.groups[..]) {
        (Some(name), _) => config.policy.group(name),
        (None, [only]) => Some(only),
        (None, _) => None,
    };
    found.ok_or_else(|| {
        let names = Vec::from_iter(config.policy.groups.iter().map(|group| group.name.as_str()));
        Error::Usage(format!("give --group one of: {}", names.join(", ")))
    })
}
