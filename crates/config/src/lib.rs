//! Parses the configuration once, into values that are valid and consistent with each other.

pub mod audit;
mod aws;
pub mod certificates;
mod clouds;
pub mod cluster_api;
mod file;
mod groups;
pub mod inventory;
mod issuing;
mod kops;
mod kubernetes;
mod labels;
mod paths;
mod reload;
pub mod resources;
mod shared;
#[cfg(test)]
mod tests;
pub mod tpm;
pub mod yaml;

use std::net::{Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nodeproof_audit::PolicySnapshot;
use nodeproof_decision::{Loopback, Policy, Trust, check_dialable};
use nodeproof_protocol::message::ControlPlane;
use nodeproof_protocol::{
    ApiEndpoint, CALLBACK_PORT, Claim, DnsName, Fingerprint, GroupName, JOIN_PORT, parse_endpoint,
};
use nodeproof_providers::aws::Scope;
use nodeproof_providers::kops::KopsEvidence;
use nodeproof_providers::lookup::Configured;
use serde::Deserialize;

use crate::resources::{Kind, Resource, Verdicts};

pub use self::file::{LockMode, Pkcs11};
pub use self::issuing::{Issuing, KeyLocation, Method};
pub use self::kops::{Kops, Place, TAKEN_PORTS as KOPS_PORTS};
pub use self::kubernetes::{Kubernetes, UserKubeconfig, Webhooks};
pub use self::paths::{CaFiles, Paths};
pub use self::shared::HIDDEN_URL;
pub use self::tpm::Files;
use crate::yaml::{Source, Spanned, Texts};
use nodeproof_system::Error;

const FORMAT_VERSION: u32 = 1;
pub const API_PORT: u16 = 6443;
/// Kubernetes' default for `--service-node-port-range`.
pub const NODE_PORTS: RangeInclusive<u16> = 30000..=32767;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);
const YEAR: Duration = Duration::from_secs(366 * 86_400);

pub struct Config {
    /// This is the hash of the config file's text.
    pub hash: Fingerprint,
    /// The config file's text as other hosts may see it, or `None` if its secrets cannot be left out.
    pub shared_text: Option<String>,
    /// The config file, and the files of boot policies and certificates that it names.
    pub files: Vec<PathBuf>,
    /// The InventoryMachine objects, which the inventory checks.
    pub machines: Vec<Arc<Resource>>,
    /// Says which NodeGroup and Enforcement objects are in force.
    pub verdicts: Verdicts,
    pub policy: Policy,
    pub audit: audit::Audit,
    pub listen: SocketAddr,
    /// Port 0 stands for the port on which the verifier listens.
    advertise: Vec<SocketAddr>,
    pub api_servers: Vec<SocketAddr>,
    pub api_endpoint: Option<ApiEndpoint>,
    pub paths: Paths,
    pub callback_timeout: Duration,
    pub validity: Validity,
    pub issuing: Issuing,
    pub gc_interval: Duration,
    pub kubernetes: Option<Kubernetes>,
    pub kops: Option<Kops>,
    pub log_format: LogFormat,
    pub log_level: LogLevel,
    pub monitoring: Option<SocketAddr>,
    /// There is one scope for each account and region that a group uses.
    pub aws: Vec<Scope>,
    pub clouds: Vec<Configured>,
    pub cluster_api: Option<cluster_api::ClusterApi>,
    /// The verifier only approves serving certificates.
    pub is_agentless: bool,
    /// The inventory group of a machine whose entry names none.
    pub default_group: Option<GroupName>,
}

#[derive(Debug, Clone, Copy)]
pub struct Validity {
    pub lifetime: Duration,
    pub backdate: Duration,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

impl Config {
    /// Loads the file alone, without any custom resources.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::parse(&Source::read(path)?)
    }

    pub fn parse(source: &Source) -> Result<Self, Error> {
        Self::parse_with(source, Files::Read)
    }

    pub fn parse_with(source: &Source, files: Files) -> Result<Self, Error> {
        Self::build(source, source.parse()?, files)
    }

    /// Adds the objects to the file's config, if that has `kubernetes.resources`.
    ///
    /// An object that is invalid, or that `is_usable` refuses,
    /// gets a verdict that says so, and has no effect on the others.
    pub fn with_resources(
        source: &Source,
        files: Files,
        objects: &[Arc<Resource>],
        is_usable: impl Fn(&Self) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        if !Self::parse_with(source, Files::Absent)?.has_resources() {
            return Self::parse_with(source, files);
        }
        let check = |source: &Source, file| is_usable(&Self::build(source, file, Files::Absent)?);
        let (file, verdicts) = resources::merged(source, objects, check)?;
        let machines =
            objects.iter().filter(|one| one.kind == Kind::InventoryMachine).cloned().collect();
        Ok(Self { machines, verdicts, ..Self::build(source, file, files)? })
    }

    fn build(source: &Source, file: file::File, files: Files) -> Result<Self, Error> {
        if let Some(version) = file.version.as_ref().filter(|v| v.value != FORMAT_VERSION) {
            let problem = format!("this release reads version {FORMAT_VERSION} only");
            return Err(source.error(version, problem));
        }
        let file::File { callback, certificates, .. } = &file;
        let mut aws = aws::scopes(source, &file, files)?;
        let clouds = clouds::entries(source, &file, files)?;
        let policy = Policy {
            cluster: file.cluster.clone(),
            callback_port: callback_port(source, callback)?,
            loopback: match callback.allow_loopback {
                Some(true) => Loopback::Allowed,
                Some(false) | None => Loopback::Refused,
            },
            api_name: api_name(source, &file.api)?,
            groups: groups::groups(source, &file, &aws, &clouds, files)?,
            exemptions: kubernetes::exemptions(source, file.kubernetes.as_ref())?,
        };
        for scope in &mut aws {
            let name = Claim::aws_scope(&scope.account, &scope.region);
            scope.needs_endorsement_keys = policy
                .groups
                .iter()
                .any(|group| group.scope == name && group.tpm.trusts.contains(&Trust::Cloud));
        }
        let everywhere = SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), JOIN_PORT);
        let listen = listener(source, &file.listen, JOIN_PORT)?.unwrap_or(everywhere);
        if let Some(at) = callback.port.as_ref().filter(|port| port.value == listen.port()) {
            let problem = "callback.port is the port of `listen`, so the verifier's own host could \
                           never join. Use another, such as 3987.";
            return Err(source.error(at, problem));
        }
        let port = if file.kops.is_some() { kops::MONITORING_PORT } else { JOIN_PORT + 1 };
        let monitoring = listener(source, &file.monitoring.listen, port)?;
        if let Some((at, address)) = file.monitoring.listen.as_ref().zip(monitoring)
            && address.port() == listen.port()
        {
            return Err(source.error(
                at,
                "monitoring.listen has the port of `listen`. Use another, such as 3989.",
            ));
        }
        let advertise = file.advertise.as_ref().map(|texts| endpoints(source, texts, 0));
        let time = |key, text, range| source.duration(key, text, range);
        let validity = Validity {
            lifetime: time("certificates.lifetime", &certificates.lifetime, SECOND * 2..=YEAR)?
                .unwrap_or(DAY * 7),
            backdate: time("certificates.backdate", &certificates.backdate, Duration::ZERO..=DAY)?
                .unwrap_or(HOUR),
        };
        let api_servers = api_servers(source, &file)?;
        let ports =
            [Some(listen.port()), monitoring.map(|at| at.port()), Some(policy.callback_port)];
        let kubernetes = Kubernetes::new(source, &file, &api_servers, &ports)?;
        Ok(Self {
            kops: Kops::new(source, &file, &policy, kubernetes.as_ref(), &ports)?,
            hash: source.hash(),
            shared_text: shared::text(source, &file),
            files: paths::of_policy(source, &file),
            machines: Vec::new(),
            verdicts: Verdicts::new(),
            audit: audit::Audit::new(source, &file)?,
            listen,
            advertise: advertise.transpose()?.unwrap_or_default(),
            api_servers,
            api_endpoint: file.api.endpoint.as_ref().map(|endpoint| endpoint.value.clone()),
            paths: Paths::new(source, &file, files)?,
            // The timeout is capped because the STS call, the instance lookup and the callback all
            // share the claim's one deadline.
            callback_timeout: time(
                "callback.timeout",
                &callback.timeout,
                SECOND / 10..=SECOND * 15,
            )?
            .unwrap_or(SECOND * 5),
            issuing: Issuing::new(source, &file, validity)?,
            validity,
            gc_interval: time("collection.interval", &file.collection.interval, SECOND..=DAY)?
                .unwrap_or(MINUTE * 10),
            kubernetes,
            log_format: file.log.format.unwrap_or(LogFormat::Text),
            log_level: file.log.level.unwrap_or(LogLevel::Info),
            monitoring,
            default_group: groups::default_group(source, &file)?,
            cluster_api: cluster_api::ClusterApi::new(source, &file)?,
            is_agentless: file.is_agentless(),
            policy,
            aws,
            clouds,
        })
    }

    pub fn terms(&self) -> PolicySnapshot {
        let kops = self.kops.as_ref().map(|kops| kops.rules.clone());
        PolicySnapshot::new(self.policy.clone(), kops.unwrap_or_default())
    }

    pub fn has_kops_hosts(&self) -> bool {
        self.kops.as_ref().is_some_and(|kops| kops.scopes.contains_key(KopsEvidence::HOSTS))
    }

    pub fn has_resources(&self) -> bool {
        self.kubernetes.as_ref().is_some_and(|kubernetes| kubernetes.has_resources)
    }

    pub fn has_inventory(&self) -> bool {
        self.paths.inventory.is_some() || self.has_resources()
    }

    /// Returns whether a command has this config from a `Verifier` object, and not from a file.
    pub fn is_from_cluster(&self) -> bool {
        self.kubernetes.as_ref().is_some_and(|kubernetes| kubernetes.user.is_some())
    }

    pub fn has_ledger_in_cluster(&self) -> bool {
        self.kubernetes.as_ref().is_some_and(|kubernetes| kubernetes.holds_ledger)
    }

    /// Returns the addresses to send to agents, given that the verifier listens on `port`.
    pub fn control_plane(&self, port: u16) -> ControlPlane {
        let with_port = |address: &SocketAddr| match address.port() {
            0 => SocketAddr::new(address.ip(), port),
            _ => *address,
        };
        ControlPlane {
            verifiers: self.advertise.iter().map(with_port).collect(),
            api_servers: self.api_servers.clone(),
            api_name: self.policy.api_name.clone().filter(|_| self.api_endpoint.is_none()),
            api_endpoint: self.api_endpoint.clone(),
        }
    }
}

fn callback_port(source: &Source, callback: &file::Callback) -> Result<u16, Error> {
    let range = callback.node_port_range.as_ref().map_or(Ok(NODE_PORTS), |text| {
        let parsed = text
            .value
            .split_once('-')
            .and_then(|(first, last)| Some(first.trim().parse().ok()?..=last.trim().parse().ok()?));
        let problem = "write callback.node_port_range like 30000-32767";
        parsed.filter(|range| !range.is_empty()).ok_or_else(|| source.error(text, problem))
    })?;
    let port = callback.port.as_ref().map_or(CALLBACK_PORT, |port| port.value);
    let problem = if port == 0 {
        "callback.port must be 1 to 65535".to_owned()
    } else if range.contains(&port) {
        let (first, last) = (range.start(), range.end());
        let example = if range.contains(&CALLBACK_PORT) { "" } else { ", such as 3987" };
        format!(
            "callback.port {port} is in the nodePort range {first}-{last}, so a Service could \
             answer for any node. Use a port outside it{example}."
        )
    } else {
        return Ok(port);
    };
    Err(match (&callback.port, &callback.node_port_range) {
        (Some(at), _) => source.error(at, problem),
        (_, Some(at)) => source.error(at, problem),
        _ => Error::file(&source.path, problem),
    })
}

/// Returns the API server's DNS name, for which no node may get a certificate.
fn api_name(source: &Source, api: &file::Api) -> Result<Option<DnsName>, Error> {
    match (&api.name, &api.endpoint) {
        (Some(_), Some(endpoint)) => {
            Err(source
                .error(endpoint, "kubelets use api.name or api.endpoint, not both. Remove one"))
        }
        (Some(name), None) => Ok(Some(name.value.clone())),
        (None, endpoint) => Ok(endpoint.as_ref().and_then(|endpoint| endpoint.value.name())),
    }
}

fn api_servers(source: &Source, file: &file::File) -> Result<Vec<SocketAddr>, Error> {
    let api = &file.api;
    let Some(typed) = &api.servers else {
        return file.is_agentless().then(Vec::new).ok_or_else(|| {
            source.error_on(1, "api.servers is missing. Add addresses like 198.18.0.1:6443")
        });
    };
    let servers = endpoints(source, typed, API_PORT)?;
    let Some(first) = servers.first().filter(|_| servers.iter().all(|server| server.port() != 0))
    else {
        return Err(source.error(typed, "api.servers needs addresses like 198.18.0.1:6443"));
    };
    match &api.name {
        Some(name) if servers.iter().any(|server| server.port() != first.port()) => Err(source
            .error(
                name,
                "with api.name, all api.servers need one port: /etc/hosts cannot map ports",
            )),
        _ => Ok(servers),
    }
}

/// Parses addresses that nodes will connect to, and rejects any that they could not.
fn endpoints(source: &Source, texts: &Spanned<Texts>, port: u16) -> Result<Vec<SocketAddr>, Error> {
    source.each(texts, |text| {
        let endpoint = parse_endpoint(text, port).map_err(|invalid| invalid.to_string())?;
        check_dialable(endpoint.ip(), Loopback::Allowed)
            .map_err(|kind| format!("{} is {kind}, which nodes cannot dial", endpoint.ip()))?;
        Ok::<_, String>(endpoint)
    })
}

fn listener(
    source: &Source,
    texts: &Option<Spanned<Texts>>,
    port: u16,
) -> Result<Option<SocketAddr>, Error> {
    let Some(texts) = texts else { return Ok(None) };
    match source.each(texts, |text| parse_endpoint(text, port))?[..] {
        [address] => Ok(Some(address)),
        _ => Err(source.error(texts, "`listen` takes one address; \"[::]\" stands for all")),
    }
}
