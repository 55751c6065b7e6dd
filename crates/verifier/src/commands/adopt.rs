//! `adopt` lists the Nodes that joined before nodeproof, and starts the agent on each through a pod.
//!
//! A Node's address is its kubelet's word. The join that follows verifies it: the callback goes to that
//! address, and the caller must have that kubelet's key.

use nodeproof_kubernetes::objects::name_of;
use nodeproof_protocol::{Fingerprint, printable};
use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use nodeproof_config::Method;
use nodeproof_config::inventory::SCOPE;
use nodeproof_decision::{Group, TpmNeed};
use nodeproof_kubernetes::names::API_VERSION;
use nodeproof_kubernetes::nodes::RunningNode;
use nodeproof_kubernetes::objects::reference;
use nodeproof_server::agent_binary;
use nodeproof_system::Error;
use serde_json::{Value, json};
use url::Url;

use super::config::{self, Ca, certificates, pins_in};
use super::nodes::Context;
use super::nodes::view::{self, UNADOPTED, View};
use super::userdata::{self, Plan};
use super::{Report, on_nodes, print_to_stderr, table};
use crate::cli::ResourceFiles;
use crate::cli::cluster::Adopt;

/// What is to be done for one Node.
struct Adoption<'a> {
    node: &'a RunningNode,
    group: &'a Group,
    /// The InventoryMachine to create, unless the inventory or a cloud has the machine.
    machine: Option<Value>,
}

struct Agent {
    urls: Vec<Url>,
    checksum: Fingerprint,
    /// It is not known for an agent from `--agent-url`.
    architecture: Option<String>,
}

pub async fn run(options: Adopt) -> Result<Report, Error> {
    let site = Context::of(options.kubeconfig.load(&ResourceFiles::default()).await?).await?;
    let (config, cluster) = (&site.config, site.cluster("adopt")?);
    if !matches!(config.issuing.method, Method::Token { .. }) {
        return Err(Error::Usage("adopt needs `certificates.issuer: token`, with which no kubelet is restarted. See docs/rollout.md".into()));
    }
    let (views, left_out) = view::all(&site).await?;
    left_out?;
    let unadopted = HashMap::<_, _>::from_iter(
        views
            .iter()
            .filter(|view| view.state == UNADOPTED)
            .filter_map(|view| Some((view.node.as_ref()?, view))),
    );
    if let Some(other) = options.nodes.iter().find(|name| !unadopted.contains_key(name)) {
        return Err(Error::Usage(format!(
            "{other} is not an unadopted Node; see `nodeproof nodes list`"
        )));
    }
    let nodes = cluster.running_nodes().await?;
    let wanted =
        nodes.iter().filter(|node| options.nodes.is_empty() || options.nodes.contains(&node.name));
    let wanted =
        wanted.filter_map(|node| Some(plan(&site, &options, node, unadopted.get(&node.name)?)));
    let adoptions = wanted.collect::<Result<Vec<_>, _>>()?;
    if adoptions.is_empty() {
        return Ok(Report::done(
            "Every Node is adopted. Next, run `nodeproof enforce`.".into(),
            json!({ "nodes": {} }),
        ));
    }

    for machine in adoptions.iter().flat_map(|adoption| &adoption.machine) {
        if cluster.get(machine).await?.is_some() {
            return Err(Error::Usage(format!(
                "the InventoryMachine {0} exists and is not accepted; see `kubectl describe inventorymachine {0}`",
                name_of(machine)
            )));
        }
    }
    let servers = verifiers(&site).await?;
    let agent = agent(&site, &options, &servers).await?;
    adoptions.iter().try_for_each(|adoption| agent.check_fits(adoption))?;
    let heading = ["NODE", "GROUP", "ADDRESS", "PROVIDER ID", "OTHER ADDRESSES"].map(String::from);
    let rows = Vec::from_iter(
        [heading]
            .into_iter()
            .chain(adoptions.iter().map(|adoption| adoption.row(options.all_addresses))),
    );
    if options.dry_run {
        let machines = Vec::from_iter(adoptions.iter().flat_map(|adoption| &adoption.machine));
        return Ok(Report::done(
            format!("{}\nNothing was changed.", table(&rows)),
            json!({ "machines": machines }),
        ));
    }
    print_to_stderr(&table(&rows));

    let (pins, mut scripts) = (pins_in(&certificates(config, Ca::Join, None).await?)?, Vec::new());
    for Adoption { node, group, machine } in &adoptions {
        if let Some(machine) = machine {
            cluster.create(machine).await?;
        }
        let provider = group.scope.split('/').next().unwrap_or_default();
        let name = if group.scope == SCOPE {
            format!(" --node-name {}", node.name)
        } else {
            String::new()
        };
        let flags = userdata::required_flags(config, provider, &servers, &pins)
            + &name
            + userdata::tpm_flags(group, false);
        scripts.push((*node, Plan::new(agent.urls.clone(), agent.checksum, &flags).adoption()));
    }
    Ok(report(&site, on_nodes::run(cluster, &options.image, "adopted", scripts).await?).await)
}

fn plan<'a>(
    site: &'a Context,
    options: &Adopt,
    node: &'a RunningNode,
    view: &View,
) -> Result<Adoption<'a>, Error> {
    let group = userdata::group(&site.config, view.group().or(options.group.as_ref()))?;
    if group.scope != SCOPE || view.listed.is_some() {
        return Ok(Adoption { node, group, machine: None });
    }
    if !site.config.has_resources() {
        return Err(Error::Usage(format!(
            "{} is not in the inventory; add it there first",
            node.name
        )));
    }
    let address = node
        .internal_ips
        .first()
        .ok_or_else(|| Error::Failed(format!("the Node {} has no InternalIP", node.name)))?;
    let mut machine = reference(API_VERSION, "InventoryMachine", None, node.name.as_str());
    machine["spec"] = json!({ "group": group.name, "address": address });
    node.provider_id.iter().for_each(|id| machine["spec"]["provider_id"] = json!(id));
    let others = other_addresses(node);
    if options.all_addresses && !others.is_empty() {
        machine["spec"]["extra_addresses"] = json!(others);
    }
    Ok(Adoption { node, group, machine: Some(machine) })
}

fn other_addresses(node: &RunningNode) -> BTreeSet<IpAddr> {
    node.addresses
        .iter()
        .filter_map(|text| text.parse().ok())
        .filter(|ip| Some(ip) != node.internal_ips.first())
        .collect()
}

/// Returns the advertised addresses, and then those of the other control-plane hosts.
pub(super) async fn verifiers(site: &Context) -> Result<Vec<SocketAddr>, Error> {
    let port = site.config.listen.port();
    let mut all = site.config.control_plane(port).verifiers;
    for server in site.cluster("adopt")?.api_server_addresses().await? {
        let address = SocketAddr::new(server.ip(), port);
        all.extend((!all.contains(&address)).then_some(address));
    }
    Ok(all)
}

async fn agent(site: &Context, options: &Adopt, servers: &[SocketAddr]) -> Result<Agent, Error> {
    let replicas = site.replicas().await?;
    let leader = config::leader(&replicas).filter(|one| one.is_running(Timestamp::now()));
    let leader = leader
        .ok_or_else(|| Error::Temporary("no verifier runs; see `nodeproof status`".into()))?;
    if let Some((url, checksum)) = options.agent_url.clone().zip(options.agent_sha256) {
        return Ok(Agent { urls: vec![url], checksum, architecture: None });
    }
    let none = || {
        Error::Usage("the verifiers were installed without an agent to hand out; give --agent-url and --agent-sha256".into())
    };
    let (checksum, architecture) = leader.agent.clone().ok_or_else(none)?;
    let urls = servers
        .iter()
        .filter_map(|server| format!("https://{server}{}", agent_binary::PATH).parse().ok());
    Ok(Agent { urls: urls.collect(), checksum, architecture: Some(architecture) })
}

impl Agent {
    fn check_fits(&self, Adoption { node, group, .. }: &Adoption) -> Result<(), Error> {
        let lack = match &self.architecture {
            Some(own) if *own != node.architecture && node.is_ready => {
                format!("is not an {own} machine")
            }
            Some(_) if group.tpm.need == TpmNeed::Required => "needs the agent's TPM build".into(),
            _ => return Ok(()),
        };
        Err(Error::Usage(format!(
            "{} {lack}. Adopt such Nodes by name, with --agent-url and --agent-sha256",
            node.name
        )))
    }
}

impl Adoption<'_> {
    fn row(&self, lists_others: bool) -> [String; 5] {
        let others =
            Vec::from_iter(other_addresses(self.node).iter().map(ToString::to_string)).join(",");
        let is_left_out = !others.is_empty() && !lists_others && self.machine.is_some();
        [
            self.node.name.to_string(),
            self.group.name.to_string(),
            self.node.internal_ips.first().map_or("-".into(), ToString::to_string),
            self.node.provider_id.as_ref().map_or("-".into(), |id| printable(id.as_ref())),
            if is_left_out { format!("{others} (left out; see --all-addresses)") } else { others },
        ]
    }
}

/// A script's exit code is its node's word, so the ledger has the last one.
async fn report(site: &Context, mut results: on_nodes::Results) -> Report {
    for (name, result) in results.iter_mut().filter(|(_, result)| result.is_ok()) {
        *result = match site.ledger.managed_owner(name).await {
            Ok(Some(_)) => Ok(()),
            Ok(None) => {
                Err("the machine did not join under this name; see its group's node_name".into())
            }
            Err(error) => Err(error.to_string()),
        };
    }
    let failures = on_nodes::failures(&results);
    let next = if failures.is_empty() { " Next, run `nodeproof enforce`." } else { "" };
    let summary =
        format!("Nodes adopted: {} of {}.{next}", results.len() - failures.len(), results.len());
    let nodes = results.iter().map(|(name, result)| {
        (name.to_string(), json!({ "adopted": result.is_ok(), "error": result.as_ref().err() }))
    });
    Report {
        text: [&failures[..], &[summary]].concat().join("\n"),
        json: json!({ "nodes": Value::from_iter(nodes) }),
        verdict: failures.first().map_or(Ok(()), |_| {
            Err(Error::Failed(
                "some Nodes are not adopted. Fix the causes, and run this again".into(),
            ))
        }),
    }
}
