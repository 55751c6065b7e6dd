//! Settings for the verifier's access to the cluster and for its webhooks.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use ipnet::IpNet;
use nodeproof_decision::Exemptions;
use nodeproof_protocol::message::Node;
use nodeproof_protocol::parse_ip;
use nodeproof_system::Error;

use crate::file::{self, File, LedgerPlace, Mode, WhenDown};
use crate::yaml::Source;
use crate::{endpoints, listener};

const WEBHOOK_PORT: u16 = 3990;
/// The usual port is among kOps's own.
const WEBHOOK_PORT_ON_KOPS: u16 = 3980;

#[derive(Clone)]
pub struct Kubernetes {
    /// `None` means that the pod's service account is used.
    pub kubeconfig: Option<PathBuf>,
    pub namespace: String,
    /// This is false with `mode: audit`.
    pub enforces: bool,
    pub holds_ledger: bool,
    /// Whether groups, machines and the mode also come from custom resources.
    pub has_resources: bool,
    /// A command that has its config from the cluster connects as the person who runs it.
    pub user: Option<UserKubeconfig>,
    /// This is false with `--no-publish`.
    pub publishes: bool,
    pub webhooks: Option<Webhooks>,
    secret: Option<String>,
}

/// Whatever is not given is found as kubectl finds it.
#[derive(Clone, Default)]
pub struct UserKubeconfig {
    pub path: Option<PathBuf>,
    pub context: Option<String>,
}

#[derive(Clone)]
pub struct Webhooks {
    pub listen: SocketAddr,
    /// The API server connects to this address.
    pub address: SocketAddr,
    allow_from: Vec<IpNet>,
    /// Whether nodes' requests are denied while the authorization webhook is down.
    pub fails_closed: bool,
    /// Whether the API servers are meant to have the authorization config.
    pub authorizes: bool,
    ca_secret: Option<String>,
}

impl Kubernetes {
    /// `ports` are the ports that are already in use for other purposes.
    pub(super) fn new(
        source: &Source,
        file: &File,
        api_servers: &[SocketAddr],
        ports: &[Option<u16>],
    ) -> Result<Option<Self>, Error> {
        let file::JoinCa { cert, key, secret } = &file.join_ca;
        if let Some(secret) =
            secret.as_ref().filter(|_| cert.is_some() || key.is_some() || file.kubernetes.is_none())
        {
            return Err(source
                .error(secret, "join_ca.secret needs a `kubernetes` section, and no cert or key"));
        }
        let Some(typed) = &file.kubernetes else { return Ok(None) };
        if let Some(at) = typed
            .resources
            .as_ref()
            .filter(|is| is.value && typed.ledger != Some(LedgerPlace::Cluster))
        {
            return Err(source.error(at, "kubernetes.resources needs `kubernetes.ledger: cluster`"));
        }
        let webhooks = typed
            .webhooks
            .as_ref()
            .map(|typed| Webhooks::new(source, typed, file.kops.is_some(), api_servers, ports));
        Ok(Some(Self {
            kubeconfig: typed.kubeconfig.as_deref().map(|path| source.resolve(path)),
            namespace: typed.namespace.as_ref().map_or("kube-system".into(), ToString::to_string),
            enforces: typed.mode != Some(Mode::Audit),
            holds_ledger: typed.ledger == Some(LedgerPlace::Cluster),
            has_resources: file.has_resources(),
            user: None,
            publishes: true,
            webhooks: webhooks.transpose()?,
            secret: secret.as_ref().map(|name| name.value.to_string()),
        }))
    }

    pub fn mode(&self) -> &'static str {
        if self.enforces { "enforce" } else { "audit" }
    }

    /// Returns the namespace and name of each Secret that holds a CA.
    pub fn secrets(&self) -> Vec<(String, String)> {
        self.join_ca_secret().into_iter().chain(self.webhook_ca_secret()).collect()
    }

    pub fn webhook_ca_secret(&self) -> Option<(String, String)> {
        Some((self.namespace.clone(), self.webhooks.as_ref()?.ca_secret.clone()?))
    }

    /// Returns the namespace and name of the Secret that holds the join CA.
    pub fn join_ca_secret(&self) -> Option<(String, String)> {
        self.secret.clone().map(|name| (self.namespace.clone(), name))
    }
}

impl Webhooks {
    fn new(
        source: &Source,
        typed: &file::Webhooks,
        is_on_kops: bool,
        api_servers: &[SocketAddr],
        ports: &[Option<u16>],
    ) -> Result<Self, Error> {
        let error = |problem: &str| match typed.address.as_ref().or(typed.listen.as_ref()) {
            Some(at) => source.error(at, problem),
            None => Error::file(&source.path, problem),
        };
        let port = if is_on_kops { WEBHOOK_PORT_ON_KOPS } else { WEBHOOK_PORT };
        let listen =
            listener(source, &typed.listen, port)?.unwrap_or((Ipv4Addr::LOCALHOST, port).into());
        if listen.port() == 0 || ports.contains(&Some(listen.port())) {
            return Err(error("kubernetes.webhooks.listen needs a port of its own, such as 3990"));
        }
        let given = typed
            .address
            .as_ref()
            .map(|texts| endpoints(source, texts, listen.port()))
            .transpose()?;
        let address = match given.as_deref() {
            None if !listen.ip().is_unspecified() => listen,
            Some([address]) => *address,
            _ => {
                return Err(error(
                    "kubernetes.webhooks.address needs the one address that the API server dials",
                ));
            }
        };
        let network = |text: &str| {
            let parsed = text.parse().ok().or_else(|| parse_ip(text).ok().map(IpNet::from));
            parsed.ok_or_else(|| {
                format!("{text:?} is not an address or a network like 198.18.0.0/28")
            })
        };
        let allow_from = match &typed.allow_from {
            Some(texts) => source.each(texts, network)?,
            None => api_servers.iter().map(|server| server.ip().into()).collect(),
        };
        Ok(Self {
            listen,
            address,
            allow_from,
            fails_closed: typed.when_down == Some(WhenDown::Deny),
            ca_secret: typed.ca_secret.as_ref().map(ToString::to_string),
            authorizes: typed.authorization.unwrap_or(!is_on_kops),
        })
    }

    /// Whether `caller` may call the webhooks. If anyone could, they could fill the audit log with
    /// denials that never happened, and probe the ledger.
    pub fn admits(&self, caller: IpAddr) -> bool {
        caller.is_loopback() || self.allow_from.iter().any(|network| network.contains(&caller))
    }
}

pub(super) fn exemptions(
    source: &Source,
    typed: Option<&file::Kubernetes>,
) -> Result<Exemptions, Error> {
    let Some(typed) = typed else { return Ok(Exemptions::default()) };
    let control_plane =
        typed.control_plane_nodes.as_ref().map(|texts| source.each(texts, str::parse));
    let user = |text: &str| match text {
        _ if text.starts_with(Node::USER_PREFIX) => {
            Err("a node cannot be a trusted user; see control_plane_nodes")
        }
        _ if text.is_empty() || !text.chars().all(|c| c.is_ascii_graphic()) => {
            Err("write a user's name in ASCII, with no blanks")
        }
        _ => Ok(text.to_owned()),
    };
    let trusted_users = typed.trusted_users.as_ref().map(|texts| source.each(texts, user));
    Ok(Exemptions {
        control_plane: control_plane.transpose()?.unwrap_or_default(),
        unadopted: typed.unadopted_nodes.unwrap_or_default(),
        trusted_users: trusted_users.transpose()?.unwrap_or_default(),
        requires_certificate: typed.require_certificate == Some(true),
    })
}
