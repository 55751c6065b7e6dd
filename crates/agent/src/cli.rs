//! Defines the command line and converts it to `Settings`.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{PossibleValuesParser, Resettable};
use clap::{Arg, Args, Parser, Subcommand, ValueEnum};
use nodeproof_evidence::aws::Signer;
use nodeproof_evidence::{HOSTS, named};
use nodeproof_protocol::message::Finish;
use nodeproof_protocol::{
    Claim, ClusterName, Fingerprint, Invalid, JOIN_PORT, LabelKey, LabelValue, Labels, NodeName,
    parse_endpoint, parse_ip,
};

use crate::tpm::{KeyKind, TpmSettings};
use crate::{Error, Kubelet, Listen, Machine, Settings, detect_provider, responder};

const EXIT_CODES: &str = "Exit codes: 0 done; 1 refused; 2 usage or configuration; 3 gave up on \
                          something temporary.";
const JOIN_EXAMPLE: &str = "Example:\n  nodeproof-agent join --server 198.18.0.1 --cluster prod \
                            --ca-hash sha256:HEX";

/// Gets this machine its kubelet credentials, with no secret and no DNS.
#[derive(Parser)]
#[command(version, after_help = format!("{JOIN_EXAMPLE}\n\n{EXIT_CODES}"))]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Prefix for every file that the agent reads and writes
    #[arg(long, global = true, value_name = "DIR", default_value = "/")]
    pub root: PathBuf,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Join the cluster. Safe to run at every boot
    #[command(after_help = JOIN_EXAMPLE)]
    Join(Box<Join>),
    /// Try each step of a join once, without changing anything, and report what to fix. Exits with
    /// 1 if a step fails
    ///
    /// This command takes the same flags as `join`. Without flags, it uses the flags of the latest
    /// join.
    #[command(after_help = JOIN_EXAMPLE.replace(" join ", " doctor "), mut_args = all_or_none)]
    Doctor(Box<Join>),
    /// Renew the certificates if they are due, and update the control plane's addresses
    #[command(after_help = "Example:\n  nodeproof-agent renew --resident")]
    Renew(Renew),
    /// Show this machine's credentials. Exits with 1 if they are missing, expired, incomplete or
    /// denied
    #[command(after_help = "Example:\n  nodeproof-agent status --json")]
    Status,
    /// Print the client certificate as a client-go exec plugin, renewing it first if it is due
    #[command(after_help = "Example:\n  nodeproof-agent credential")]
    Credential,
    /// Leave nodeproof: let the kubelet renew its own certificate through Kubernetes
    #[command(after_help = "Example:\n  nodeproof-agent release")]
    Release,
    /// Print the hash of this machine's endorsement key, for the inventory
    #[command(after_help = "Example:\n  nodeproof-agent tpm")]
    Tpm(TpmDevice),
}

#[derive(Args)]
pub struct Join {
    /// Verifier addresses, tried in order. The port is 3988 unless given
    #[arg(long, required = true, value_name = "IP[:PORT]", value_delimiter = ',')]
    #[arg(value_parser = |text: &str| parse_endpoint(text.trim(), JOIN_PORT))]
    server: Vec<SocketAddr>,
    /// The cluster's name, as in the verifier's config
    #[arg(long, required = true, value_name = "NAME")]
    cluster: Option<ClusterName>,
    /// The CA pin: the hash of the join CA's public key. Give several while the join CA is being
    /// rotated
    #[arg(long, value_name = "sha256:HEX", value_delimiter = ',', num_args = 1..)]
    #[arg(required_unless_present = "ca_cert", group = "pin")]
    ca_hash: Vec<Fingerprint>,
    /// The join CA's certificates, in place of --ca-hash
    #[arg(long, value_name = "FILE", group = "pin")]
    ca_cert: Option<PathBuf>,
    /// The provider that identifies this machine. auto: the cloud that the firmware names, unless
    /// --node-name is given; otherwise the inventory
    #[arg(long, default_value = "auto", value_parser = providers())]
    provider: String,
    /// This machine's name in the inventory [default: the host name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<NodeName>,
    /// Answer the callback on this address only [default: on all]
    #[arg(long, value_name = "IP", value_parser = parse_ip, conflicts_with = "interface")]
    address: Option<IpAddr>,
    /// Answer the callback only on interfaces whose whole name matches
    #[arg(long, value_name = "REGEX")]
    interface: Option<String>,
    /// AWS: which credentials sign the evidence
    #[arg(long, value_enum, default_value_t = Credentials::Instance)]
    aws_credentials: Credentials,
    /// Addresses of the cloud's metadata service, tried in order [default: the provider's]
    #[arg(long, value_name = "IP[:PORT]", value_delimiter = ',', value_parser = metadata_endpoint)]
    metadata_endpoint: Vec<SocketAddr>,
    /// A label for the Node. It is set only if the node's group allows it
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    label: Vec<(LabelKey, LabelValue)>,
    /// Make the kubelet run `nodeproof-agent credential` instead of reading a certificate file
    #[arg(long, conflicts_with = "kubeadm")]
    exec_plugin: bool,
    /// Write the bootstrap token as a config for `kubeadm join` instead of a bootstrap kubeconfig
    #[arg(long)]
    kubeadm: bool,
    /// One more kubelet argument for that config. Repeat the flag for more
    #[arg(long, value_name = "NAME=VALUE", requires = "kubeadm", value_parser = kubelet_argument)]
    kubelet_arg: Vec<(String, String)>,
    /// The client certificate of a running kubelet to adopt [default: kubelet-client-current.pem]
    #[arg(long, value_name = "FILE")]
    kubelet_cert: Option<PathBuf>,
    /// The private key for --kubelet-cert [default: in the same file]
    #[arg(long, value_name = "FILE", requires = "kubelet_cert")]
    kubelet_key: Option<PathBuf>,
    /// Attest with this machine's TPM 2.0. Requires the agent's TPM build
    #[arg(long)]
    tpm: bool,
    /// Keep the identity key in the TPM
    #[arg(long, requires = "tpm")]
    tpm_identity: bool,
    /// The firmware's event log [default: the kernel's copy]
    #[arg(long, value_name = "FILE", requires = "tpm")]
    tpm_event_log: Option<PathBuf>,
    /// The binary IMA measurement list [default: the kernel's]
    #[arg(long, value_name = "FILE", requires = "tpm")]
    tpm_ima_list: Option<PathBuf>,
    #[command(flatten)]
    device: TpmDevice,
    /// How long to keep trying. 0 tries each verifier once
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// After a final refusal, wait this long and try again, until an operator has fixed the cause
    #[arg(long, value_name = "PAUSE", env = "NODEPROOF_RETRY_REFUSALS", value_parser = humantime::parse_duration)]
    pub retry_refusals: Option<Duration>,
}

#[derive(Args, Default, PartialEq)]
pub struct TpmDevice {
    /// The TPM device: a path, or swtpm:host=IP,port=PORT [default: /dev/tpmrm0, else /dev/tpm0]
    #[arg(long, value_name = "DEVICE")]
    tpm_device: Option<String>,
    /// Which endorsement key to use [default: the first of these with a certificate, else rsa]
    #[arg(long, value_enum)]
    tpm_key: Option<KeyKind>,
    /// A file that contains the password of the TPM's endorsement hierarchy
    #[arg(long, value_name = "FILE")]
    tpm_password_file: Option<PathBuf>,
}

impl TpmDevice {
    pub fn settings(&self) -> Result<TpmSettings, Error> {
        Ok(TpmSettings {
            device: self.tpm_device.clone(),
            endorsement_key: self.tpm_key,
            holds_identity: false,
            password_file: self.tpm_password_file.as_deref().map(absolute).transpose()?,
            event_log: None,
            ima_list: None,
        })
    }
}

/// Saved paths must be absolute, because `renew` may run in another directory.
fn absolute(path: &Path) -> Result<PathBuf, Error> {
    std::path::absolute(path).map_err(|cause| Error::Usage(format!("{}: {cause}", path.display())))
}

#[derive(Args)]
pub struct Renew {
    /// Renew now, even if it is not due
    #[arg(long, conflicts_with = "resident")]
    pub force: bool,
    /// Keep running, and repeat at every --interval
    #[arg(long)]
    pub resident: bool,
    /// The pause between the rounds of --resident
    #[arg(long, default_value = "1m", value_parser = humantime::parse_duration, requires = "resident")]
    pub interval: Duration,
    /// How long to keep trying. 0 tries each verifier once
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration, conflicts_with = "resident")]
    pub timeout: Duration,
}

/// Makes the flags that `join` requires optional, as long as no other flag of `join` is given.
fn all_or_none(flag: Arg) -> Arg {
    let flag = flag.required(false).required_unless_present(Resettable::Reset);
    match flag.get_id().as_str() {
        "server" => flag.requires_all(["cluster", "pin"]),
        _ => flag.requires("server"),
    }
}

/// The result needs no quoting in a unit's environment file.
pub fn kubelet_argument(text: &str) -> Result<(String, String), String> {
    const OURS: [&str; 7] = [
        "bootstrap-kubeconfig",
        "hostname-override",
        "kubeconfig",
        "node-ip",
        "provider-id",
        "rotate-certificates",
        "rotate-server-certificates",
    ];
    let is_plain = |part: &str, more: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || more.contains(c))
    };
    match text
        .trim_start_matches("--")
        .split_once('=')
        .filter(|(name, value)| is_plain(name, "-") && is_plain(value, "-_.,:/=@+<%"))
    {
        Some((name, _)) if OURS.contains(&name) => Err(format!("nodeproof sets {name} itself")),
        Some((name, value)) => Ok((name.into(), value.into())),
        None => Err("write NAME=VALUE, with no blanks or quotes".into()),
    }
}

fn providers() -> PossibleValuesParser {
    ["auto", "inventory", Claim::CLUSTER_API]
        .into_iter()
        .chain(HOSTS.iter().map(|host| host.name()))
        .into()
}

#[derive(Clone, Copy, ValueEnum)]
enum Credentials {
    /// The instance's own credentials, which need no IAM role
    Instance,
    /// The credentials of the instance profile, if the machine's group accepts them
    Role,
}

impl Join {
    /// Returns `None` if no flag was given.
    pub fn given(self) -> Result<Option<Settings>, Error> {
        self.cluster.is_some().then(|| self.settings()).transpose()
    }

    pub fn settings(self) -> Result<Settings, Error> {
        let (machine, kubelet, tpm) = (self.machine()?, self.kubelet()?, self.tpm()?);
        let listen = match (self.address, self.interface) {
            (Some(address), _) => Listen::Address(address),
            (_, Some(pattern)) => {
                responder::interface_pattern(&pattern).map(|_| Listen::Interfaces(pattern))?
            }
            (None, None) => Listen::Everywhere,
        };
        let pins = self.ca_cert.as_deref().map_or(Ok(self.ca_hash), pins_in)?;
        Ok(Settings {
            cluster: self.cluster.ok_or_else(|| Error::Usage("give --cluster".into()))?,
            servers: self.server,
            pins,
            machine,
            listen,
            kubelet,
            tpm,
        })
    }

    fn tpm(&self) -> Result<Option<TpmSettings>, Error> {
        if !self.tpm {
            let unused = || Error::Usage("the --tpm-* flags need --tpm".into());
            return (self.device == TpmDevice::default()).then_some(None).ok_or_else(unused);
        }
        let event_log = self.tpm_event_log.as_deref().map(absolute).transpose()?;
        Ok(Some(TpmSettings {
            holds_identity: self.tpm_identity,
            ima_list: self.tpm_ima_list.as_deref().map(absolute).transpose()?,
            event_log,
            ..self.device.settings()?
        }))
    }

    fn kubelet(&self) -> Result<Kubelet, Error> {
        let mut labels = Labels::new();
        for (key, value) in &self.label {
            if labels.insert(key.clone(), value.clone()).is_some_and(|first| first != *value) {
                return Err(Error::Usage(format!("--label gives {key} two values; drop one")));
            }
        }
        if labels.len() > Finish::MAX_LABELS {
            return Err(Error::Usage(format!("give at most {} labels", Finish::MAX_LABELS)));
        }
        let usage =
            |cause: std::io::Error| Error::Usage(format!("cannot make a path absolute: {cause}"));
        let earlier = self.kubelet_cert.as_ref().map(|cert| {
            Ok((
                std::path::absolute(cert)?,
                std::path::absolute(self.kubelet_key.as_ref().unwrap_or(cert))?,
            ))
        });
        Ok(Kubelet {
            labels,
            plugin: self.exec_plugin.then(std::env::current_exe).transpose().map_err(usage)?,
            kubeadm: self.kubeadm,
            arguments: self.kubelet_arg.clone(),
            earlier: earlier.transpose().map_err(usage)?,
        })
    }

    fn machine(&self) -> Result<Machine, Error> {
        let read = |path: &str| std::fs::read_to_string(path).ok();
        let usage = |message: &str| Error::Usage(message.into());
        let provider = match (self.provider.as_str(), &self.node_name) {
            ("auto", Some(_)) => "inventory",
            ("auto", None) => detect_provider(read),
            (given, _) => given,
        };
        let by_name = |name| {
            if provider == Claim::CLUSTER_API {
                Machine::ClusterApi { name }
            } else {
                Machine::Inventory { name }
            }
        };
        match (provider, named(provider), self.node_name.clone()) {
            ("inventory" | Claim::CLUSTER_API, _, _) if !self.metadata_endpoint.is_empty() => {
                Err(usage("--metadata-endpoint is for a cloud; name it with --provider"))
            }
            ("inventory" | Claim::CLUSTER_API, _, Some(name)) => Ok(by_name(name)),
            ("inventory" | Claim::CLUSTER_API, _, None) => {
                match read("/proc/sys/kernel/hostname").unwrap_or_default().trim().parse() {
                    Ok(name) => Ok(by_name(name)),
                    Err(invalid) => {
                        Err(usage(&format!("the host name {invalid}. Give --node-name")))
                    }
                }
            }
            (_, _, Some(_)) => {
                Err(usage("in a cloud the verifier names the node; drop --node-name"))
            }
            (_, Some(host), None) => {
                let given =
                    Some(self.metadata_endpoint.as_slice()).filter(|given| !given.is_empty());
                let metadata = given.unwrap_or(host.endpoints()).into();
                let is_disabled = std::env::var("AWS_EC2_METADATA_DISABLED")
                    .is_ok_and(|value| value.eq_ignore_ascii_case("true"));
                if provider == "aws" && is_disabled && given.is_none() {
                    return Err(usage(
                        "AWS_EC2_METADATA_DISABLED is set; unset it, or give --metadata-endpoint",
                    ));
                }
                let signer = match self.aws_credentials {
                    Credentials::Instance => Signer::Instance,
                    Credentials::Role => Signer::Role,
                };
                Ok(match provider {
                    "aws" => Machine::Aws { metadata, signer },
                    cloud => Machine::Cloud { cloud: cloud.into(), metadata },
                })
            }
            (unknown, None, None) => Err(usage(&format!("this agent does not know {unknown}"))),
        }
    }
}

pub fn label(text: &str) -> Result<(LabelKey, LabelValue), Invalid> {
    let parts = text.trim().split_once('=');
    let (key, value) = parts.ok_or_else(|| Invalid::new("label", text, "write KEY=VALUE"))?;
    Ok((key.parse()?, value.parse()?))
}

/// Parses an endpoint, and also accepts the `http://IP/` form that AWS's own tools use.
fn metadata_endpoint(text: &str) -> Result<SocketAddr, Invalid> {
    parse_endpoint(text.strip_prefix("http://").unwrap_or(text).trim_end_matches('/'), 80)
}

fn pins_in(path: &Path) -> Result<Vec<Fingerprint>, Error> {
    let usage = |problem: &str| Error::Usage(format!("--ca-cert {}: {problem}", path.display()));
    let file = std::fs::read(path).map_err(|cause| usage(&cause.to_string()))?;
    let certificates = nodeproof_protocol::pem::certificates(&file)
        .map_err(|problem| usage(&format!("{problem}. Give the verifier's join-ca.crt")))?;
    certificates
        .iter()
        .map(|certificate| nodeproof_system::tls::pin_of(certificate))
        .collect::<Option<Vec<_>>>()
        .ok_or_else(|| usage("a certificate is damaged"))
}
