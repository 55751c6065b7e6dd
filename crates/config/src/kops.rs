//! Settings of the listener for kOps nodes.

use std::collections::BTreeMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use nodeproof_decision::kops::KopsRules;
use nodeproof_decision::{Policy, TpmNeed};
use nodeproof_kops::Kind;
use nodeproof_protocol::CALLBACK_PORT;
use nodeproof_providers::kops::KopsEvidence;
use nodeproof_system::Error;

use crate::file::{self, File};
use crate::yaml::{Source, Spanned};
use crate::{Kubernetes, MINUTE, SECOND, YEAR, aws, listener};

/// kOps's own components listen on these ports on control-plane hosts.
pub const TAKEN_PORTS: RangeInclusive<u16> = 3986..=4006;
pub const PORT: u16 = 3979;

pub const MONITORING_PORT: u16 = 3981;

#[derive(Clone)]
pub struct Kops {
    pub listen: SocketAddr,
    pub pki: PathBuf,
    pub rules: KopsRules,
    /// This maps each provider to its scope. A nodeup token does not name an account, so a provider
    /// can have only one scope.
    pub scopes: BTreeMap<String, String>,
    pub kinds: Vec<Kind>,
    pub state: Option<Place>,
    pub secrets: Option<Place>,
    pub s3_endpoint: Option<String>,
    pub controller: Option<SocketAddr>,
    pub hold: Duration,
    pub max_skew: Duration,
}

#[derive(Clone)]
pub enum Place {
    Directory(PathBuf),
    /// The path has the form `BUCKET/PREFIX`.
    S3(String),
}

impl Kops {
    /// `ports` are the ports that are already in use for other purposes.
    pub(super) fn new(
        source: &Source,
        file: &File,
        policy: &Policy,
        kubernetes: Option<&Kubernetes>,
        ports: &[Option<u16>],
    ) -> Result<Option<Self>, Error> {
        let is_served = |group: &&file::Group| {
            file.kops.as_ref().is_some_and(|kops| {
                kops.value.groups.value.0.contains(&group.name.value.to_string())
            })
        };
        if let Some(unserved) =
            file.groups().iter().find(|group| group.uses_kops_hosts() && !is_served(group))
        {
            return Err(
                source.error(&unserved.name, "a group with kops_hosts must be in kops.groups")
            );
        }
        let Some(at @ Spanned { value: typed, .. }) = &file.kops else { return Ok(None) };
        let check = |holds: bool, problem: &str| {
            if holds { Ok(()) } else { Err(source.error(at, problem)) }
        };
        let kubernetes = kubernetes.ok_or_else(|| {
            source.error(at, "`kops` needs a `kubernetes` section, to see which Node objects exist")
        })?;
        let listen =
            listener(source, &typed.listen, PORT)?.unwrap_or((Ipv6Addr::UNSPECIFIED, PORT).into());
        let hooks = kubernetes.webhooks.as_ref().map(|hooks| hooks.listen.port());
        check(
            !ports.contains(&Some(listen.port())) && hooks != Some(listen.port()),
            "kops.listen needs a port of its own, such as 3979",
        )?;
        check(
            policy.callback_port == CALLBACK_PORT,
            "nodeup listens on port 3987. Remove callback.port",
        )?;
        check(typed.certificates.contains(&Kind::Kubelet), "kops.certificates must have kubelet")?;

        let (groups, scopes) = groups(source, typed, policy)?;
        let roles = typed.roles.as_ref().map(|roles| roles.value.0.clone()).unwrap_or_default();
        check(
            scopes.contains_key("aws") != roles.is_empty(),
            "set kops.roles to the nodes' IAM roles if a group is on AWS, and otherwise remove it",
        )?;
        let has_hosts = scopes.contains_key(KopsEvidence::HOSTS);
        check(
            !(has_hosts && hooks.is_some() && kubernetes.enforces),
            "a Host's addresses cannot be verified, so the webhooks would deny its Node. Use `mode: audit`, or no webhooks",
        )?;

        let (state, controller) = (
            place(source, &typed.state)?,
            listener(source, &typed.controller, nodeproof_kops::PORT)?,
        );
        check(
            controller.is_some() || !has_hosts,
            "kOps computes a Host's config, so set kops.controller to the unmodified kops-controller's address",
        )?;
        check(
            controller.is_none_or(|address| address.port() != listen.port()),
            "kops.controller has the port of kops.listen",
        )?;
        // Only these providers' requests can be forwarded to kops-controller. On the others, nodeup
        // answers only one callback per request, or must itself be the caller.
        let can_pass_on = scopes
            .keys()
            .all(|provider| ["aws", "gce", KopsEvidence::HOSTS].contains(&provider.as_str()));
        check(
            state.is_some() || controller.is_some() && can_pass_on,
            "set kops.state: on this cloud, or with no kops.controller, nodes' configs come from there",
        )?;
        let endpoint = |text: &Spanned<String>| {
            aws::endpoint(&text.value, typed.insecure_http == Some(true))
                .map_err(|problem| source.error(text, problem))
        };
        Ok(Some(Self {
            listen,
            pki: source.resolve(&typed.pki),
            rules: KopsRules { groups, roles },
            scopes,
            kinds: typed.certificates.clone(),
            state,
            secrets: place(source, &typed.secrets)?,
            s3_endpoint: typed.s3_endpoint.as_ref().map(endpoint).transpose()?.map(String::from),
            controller,
            // The delay and the callback together must end within nodeup's 15-second timeout.
            hold: source
                .duration("kops.hold", &typed.hold, SECOND / 10..=SECOND * 12)?
                .unwrap_or(SECOND * 11),
            max_skew: source
                .duration("kops.max_skew", &typed.max_skew, SECOND..=YEAR * 100)?
                .unwrap_or(MINUTE * 5),
        }))
    }
}

type Served = (Vec<nodeproof_protocol::GroupName>, BTreeMap<String, String>);

fn groups(source: &Source, typed: &file::Kops, policy: &Policy) -> Result<Served, Error> {
    let groups = source.each(&typed.groups, |name| match policy.groups.iter().find(|group| group.name.as_str() == name) {
        None => Err(format!("no group is called {name:?}")),
        Some(group) if group.scope == crate::inventory::SCOPE => Err(format!("nodeup has no token for the inventory group {name}. For bare metal, give it `kops_hosts: true`")),
        Some(group) if group.tpm.need == TpmNeed::Required => Err(format!("group {name} requires a TPM, and nodeup gives no quote")),
        Some(group) => Ok(group),
    })?;
    let mut scopes = BTreeMap::new();
    for group in &groups {
        let provider = group.scope.split('/').next().unwrap_or_default();
        if scopes
            .insert(provider.to_owned(), group.scope.clone())
            .is_some_and(|other| other != group.scope)
        {
            return Err(source.error(&typed.groups, format!("these groups are in several accounts or regions of {provider}; a kOps cluster has one")));
        }
    }
    if groups.is_empty() {
        return Err(source.error(&typed.groups, "kops.groups needs a group"));
    }
    Ok((groups.into_iter().map(|group| group.name.clone()).collect(), scopes))
}

fn place(source: &Source, typed: &Option<Spanned<String>>) -> Result<Option<Place>, Error> {
    let read = |typed: &Spanned<String>| {
        let problem = "write a directory, or s3://BUCKET/PATH with only letters, digits, '-', '_' and '.'. Copy any other store to a directory";
        Place::parse(&typed.value, source).ok_or_else(|| source.error(typed, problem))
    };
    typed.as_ref().map(read).transpose()
}

impl Place {
    /// Parses a store's location. kOps uses the S3 API for all the bucket schemes accepted here.
    pub fn parse(text: &str, source: &Source) -> Option<Self> {
        match text.trim_end_matches('/').split_once("://") {
            Some(("s3" | "do" | "hos" | "linode" | "scw", path)) => path
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
                .then(|| Self::S3(path.into())),
            Some(("file", path)) => Some(Self::Directory(path.into())),
            Some(_) => None,
            None => Some(Self::Directory(source.resolve(text.as_ref()))),
        }
    }
}
