//! The flags of `userdata`.

use std::path::PathBuf;

use clap::{ArgGroup, Args, ValueEnum};
use nodeproof_agent::cli::label;
use nodeproof_protocol::{Fingerprint, GroupName, LabelKey, LabelValue};
use url::Url;

use super::{ConfigSource, Offline};

#[derive(Args)]
#[command(group(ArgGroup::new("checksum").required(true)))]
pub struct Userdata {
    #[command(flatten)]
    pub config: ConfigSource,
    #[command(flatten)]
    pub offline: Offline,
    /// The machines' group, which determines the provider and TPM flags [default: the only group]
    #[arg(long, value_name = "NAME")]
    pub group: Option<GroupName>,
    #[arg(long, value_enum, default_value_t = Format::CloudInit)]
    pub format: Format,
    /// Where machines download the agent. Plain HTTP is enough, because its checksum is verified
    #[arg(long, value_name = "URL", value_parser = public_url)]
    pub agent_url: Url,
    /// A local copy of the agent, from which to compute the checksum
    #[arg(long, value_name = "FILE", group = "checksum")]
    pub agent: Option<PathBuf>,
    /// The agent's SHA-256 checksum, instead of --agent
    #[arg(long, value_name = "HEX", group = "checksum", value_parser = checksum)]
    pub agent_sha256: Option<Fingerprint>,
    /// Set up the kubelet with `kubeadm join`. This needs `certificates.issuer: token`
    #[arg(long)]
    pub kubeadm: bool,
    /// One more argument for the kubelet that kubeadm sets up. Repeat the flag for more
    #[arg(long, value_name = "NAME=VALUE", value_parser = nodeproof_agent::cli::kubelet_argument)]
    pub kubelet_arg: Vec<(String, String)>,
    /// Attest with the TPM in a group that has `tpm: optional`. A machine with no TPM then cannot
    /// join
    #[arg(long)]
    pub tpm: bool,
    /// A label for the Node, if the group allows it
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    pub label: Vec<(LabelKey, LabelValue)>,
    /// The cloud's metadata service, if it is not at its usual address
    #[arg(long, value_name = "IP[:PORT]", value_parser = super::endpoint(80))]
    pub metadata_endpoint: Option<std::net::SocketAddr>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    CloudInit,
    Ignition,
    Shell,
    ClusterApi,
}

pub(super) fn public_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or("write http://HOST/PATH or https://HOST/PATH")?;
    let may_hold_a_secret =
        !url.username().is_empty() || url.password().is_some() || url.query().is_some();
    if may_hold_a_secret {
        return Err("pods can read user-data, so give a URL with no login and no query");
    }
    Ok(url)
}

pub(super) fn checksum(text: &str) -> Result<Fingerprint, &'static str> {
    let hex = text.trim().trim_start_matches("sha256:").to_lowercase();
    Fingerprint::from_hex(hex.as_bytes()).ok_or("write the 64 digits that sha256sum prints")
}
