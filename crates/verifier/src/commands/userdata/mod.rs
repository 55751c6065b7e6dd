//! `userdata` prints what a new machine needs in order to join. None of it is secret.

mod cluster_api;
mod formats;

use std::net::SocketAddr;
use std::path::Path;

use nodeproof_config::{Config, Method};
use nodeproof_decision::{Group, TpmNeed};
use nodeproof_protocol::{Claim, Fingerprint, GroupName};
use nodeproof_providers::kops::KopsEvidence;
use nodeproof_server::agent_binary;
use nodeproof_system::Error;
use serde_json::json;
use url::Url;

use super::Report;
use super::config::{Ca, certificates, pins_in};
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
pub(super) struct Plan {
    /// Machines try these in order.
    urls: Vec<Url>,
    checksum: Fingerprint,
    flags: String,
    /// Each file is a path and its contents.
    files: Vec<(String, String)>,
    /// Each unit is a name and its contents. All are enabled and started.
    units: Vec<(&'static str, String)>,
}

impl Plan {
    /// Returns the agent, with the units that join at each boot and that renew.
    pub fn new(urls: Vec<Url>, checksum: Fingerprint, flags: &str) -> Self {
        Self {
            urls,
            checksum,
            flags: flags.into(),
            files: vec![(FLAGS_FILE.into(), format!("NODEPROOF_JOIN_FLAGS=\"{flags}\"\n"))],
            units: vec![unit!("nodeproof-join.service"), unit!("nodeproof-resident.service")],
        }
    }
}

pub async fn run(mut options: Userdata) -> Result<Report, Error> {
    let is_template = matches!(options.format, Format::ClusterApi);
    options.kubeadm |= is_template;
    let config = options.config.load(&options.offline.resources).await?;
    let flags = join_flags(&config, &options).await?;
    let checksum = match (&options.agent, options.agent_sha256) {
        (_, Some(checksum)) => checksum,
        (path, None) => checksum_of(&path.clone().unwrap_or_default())?,
    };

    if flags.contains(" --tpm") {
        check_has_tpm_support(options.agent.as_deref(), checksum)?;
    }
    let mut plan = Plan::new(vec![options.agent_url], checksum, &flags);
    if options.kubeadm {
        plan.units.extend((!is_template).then(|| unit!("nodeproof-kubeadm.service")));
    } else {
        let (name, text) = unit!("kubelet.service.d/20-nodeproof.conf");
        plan.files.push((format!("/etc/systemd/system/{name}"), text));
    }

    let text = match options.format {
        Format::CloudInit => plan.cloud_init(),
        Format::Ignition => plan.ignition(),
        Format::Shell => plan.shell(),
        Format::ClusterApi => cluster_api::template(
            &plan,
            group(&config, options.group.as_ref())?,
            &options.kubelet_arg,
        ),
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

/// With only a checksum, the one agent that can be recognised is the one in the verifier's package.
fn check_has_tpm_support(agent: Option<&Path>, checksum: Fingerprint) -> Result<(), Error> {
    const LIBRARY: &[u8] = b"libtss2-esys.so";
    let known = agent
        .and_then(|path| std::fs::read(path).ok())
        .or_else(|| agent_binary::BYTES.as_deref().map(Vec::from));
    match known.filter(|bytes| Fingerprint::of(bytes) == checksum) {
  Some(bytes) if !bytes.windows(LIBRARY.len()).any(|part| part == LIBRARY) => Err(Error::Usage("this agent has no TPM support, so no machine could join with it; give nodeproof-agent-tpm".into())),
  _ => Ok(()),
 }
}

/// Returns the flags for `nodeproof-agent join`. They need no quoting, because no value's type
/// allows spaces or quotes.
async fn join_flags(config: &Config, options: &Userdata) -> Result<String, Error> {
    let usage = |problem: &str| Error::file(&config.files[0], problem);
    let group = group(config, options.group.as_ref())?;
    let provider = group.scope.split('/').next().unwrap_or_default();
    if group.scope == KopsEvidence::HOSTS {
        return Err(usage("a group with `kops_hosts` is for kOps nodes, which run no agent"));
    }
    if options.kubeadm && !matches!(config.issuing.method, Method::Token { .. }) {
        return Err(usage("--kubeadm needs `certificates.issuer: token`"));
    }
    if !options.kubeadm && !options.kubelet_arg.is_empty() {
        return Err(Error::Usage("--kubelet-arg needs --kubeadm".into()));
    }
    if options.tpm && group.tpm.need == TpmNeed::Off {
        return Err(usage("--tpm needs a group with `tpm: optional`"));
    }
    if options.metadata_endpoint.is_some() && ["inventory", Claim::CLUSTER_API].contains(&provider)
    {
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

    let pins = pins_in(&certificates(config, Ca::Join, options.offline.ca_cert.as_deref()).await?)?;
    let mut flags = vec![required_flags(config, provider, &verifiers, &pins)];
    flags.extend(options.label.iter().map(|(key, value)| format!("--label {key}={value}")));
    flags.extend(options.metadata_endpoint.map(|at| format!("--metadata-endpoint {at}")));
    flags.extend(options.kubeadm.then(|| "--kubeadm".into()));
    if !matches!(options.format, Format::ClusterApi) {
        flags.extend(
            options.kubelet_arg.iter().map(|(name, value)| format!("--kubelet-arg {name}={value}")),
        );
    }
    Ok(flags.join(" ") + tpm_flags(group, options.tpm))
}

pub(super) fn required_flags(
    config: &Config,
    provider: &str,
    verifiers: &[SocketAddr],
    pins: &[Fingerprint],
) -> String {
    let servers = Vec::from_iter(verifiers.iter().map(ToString::to_string)).join(",");
    let hashes = String::from_iter(pins.iter().map(|pin| format!(" --ca-hash {pin}")));
    format!("--server {servers} --cluster {} --provider {provider}{hashes}", config.policy.cluster)
}

/// Each flag comes after a space.
pub(super) fn tpm_flags(group: &Group, is_asked_for: bool) -> &'static str {
    match (is_asked_for || group.tpm.need == TpmNeed::Required, group.tpm.holds_identity) {
        (true, true) => " --tpm --tpm-identity",
        (true, false) => " --tpm",
        (false, _) => "",
    }
}

pub(super) fn group<'a>(config: &'a Config, name: Option<&GroupName>) -> Result<&'a Group, Error> {
    let found = match (name, &config.policy.groups[..]) {
        (_, []) => return Err(Error::Usage("there is no group; create a NodeGroup first".into())),
        (Some(name), _) => config.policy.group(name),
        (None, [only]) => Some(only),
        (None, _) => None,
    };
    found.ok_or_else(|| {
        let names = Vec::from_iter(config.policy.groups.iter().map(|group| group.name.as_str()));
        Error::Usage(format!("give --group one of: {}", names.join(", ")))
    })
}
