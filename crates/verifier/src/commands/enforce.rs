//! `enforce` changes the mode of every replica and of the cluster's policies.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use nodeproof_audit::query::Filter;
use nodeproof_audit::{Denied, Event};
use nodeproof_config::Config;
use nodeproof_config::resources::ENFORCEMENT;
use nodeproof_decision::{Denial, Lock, Owner, Unadopted};
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::manifests::Installation;
use nodeproof_kubernetes::names::API_VERSION;
use nodeproof_kubernetes::objects::reference;
use nodeproof_kubernetes::replicas::Replica;
use nodeproof_protocol::{NodeName, printable};
use nodeproof_system::Error;
use serde_json::{Value, json};

use super::audit::Log;
use super::nodes::Context;
use super::status::{self, Status};
use super::{Report, print_to_stderr, retried};
use crate::cli::ResourceFiles;
use crate::cli::cluster::Enforce;

const TIMEOUT: Duration = Duration::from_secs(30);
/// A kubelet that would be denied gets a record every minute.
const RECENT: SignedDuration = SignedDuration::from_secs(150);

pub async fn run(options: Enforce) -> Result<Report, Error> {
    let load = async || options.kubeconfig.load(&ResourceFiles::default()).await;
    let site = Context::of(load().await?).await?;
    let (cluster, enforces) = (site.cluster("enforce")?, !options.off);
    let unadopted =
        if options.off || options.allow_unadopted { Unadopted::Allow } else { Unadopted::Deny };
    let installation = status::installation(&site)
        .await?
        .expect("a config from the cluster has a `kubernetes` section");

    if enforces && !options.force {
        let obstacles = obstacles(&site, load().await?, &installation, unadopted).await?;
        if !obstacles.is_empty() {
            let verdict = Err(Error::Failed(
                "nothing was changed. Fix the above; or, to go on regardless, give --force".into(),
            ));
            return Ok(Report {
                text: obstacles.join("\n"),
                json: json!({ "obstacles": obstacles }),
                verdict,
            });
        }
    }
    if options.dry_run {
        return Ok(Report::done(
            "No node would be shut out. Nothing was changed.".into(),
            json!({ "obstacles": [] }),
        ));
    }
    if !site.config.has_resources() {
        let problem = "these verifiers take their mode from their config file. Set it there, as docs/rollout.md says";
        return Err(Error::Usage(problem.into()));
    }

    let before = set_mode(cluster, enforces, unadopted).await?;
    let switched = async {
        let config = load().await?;
        if config.kubernetes.is_none_or(|own| own.enforces != enforces)
            || config.policy.exemptions.unadopted != unadopted
        {
            let problem = "the config file sets kubernetes.mode or unadopted_nodes, or the Enforcement object is invalid";
            return Err(Error::Usage(format!(
                "{problem}. Remove those keys from the file, and see `nodeproof status`"
            )));
        }
        // Backing out must work while the verifiers are down.
        if enforces { retried(TIMEOUT, async || all_enforce(&site).await).await } else { Ok(()) }
    };
    if let Err(error) = switched.await {
        let spec = before.map(|object| object["spec"].clone()).unwrap_or_default();
        cluster
            .merge(&enforcement(
                json!({ "mode": spec["mode"], "unadopted_nodes": spec["unadopted_nodes"] }),
            ))
            .await?;
        return Err(error);
    }
    let installation = Installation { enforces, ..installation };
    for object in installation.admission_objects() {
        cluster.apply(&object).await?;
    }

    print_to_stderr(if enforces {
        "Enforcement is on."
    } else {
        "The cluster is in `mode: audit`."
    });
    let site = Context::of(load().await?).await?;
    // A verifier's probe of the API servers may be from the moment of the change.
    if enforces && !options.force {
        let _the_status_says_so =
            retried(TIMEOUT, async || check_api_servers(&site, cluster, &installation).await).await;
    }
    let status = Status::read(&site).await?;
    Ok(Report::done(status.to_text(), json!(status)))
}

pub(super) fn enforcement(spec: Value) -> Value {
    let mut object = reference(API_VERSION, "Enforcement", None, ENFORCEMENT);
    object["spec"] = spec;
    object
}

/// Returns the Enforcement object as it was.
pub(super) async fn set_mode(
    cluster: &Cluster,
    enforces: bool,
    unadopted: Unadopted,
) -> Result<Option<Value>, Error> {
    let mode = if enforces { "enforce" } else { "audit" };
    Ok(cluster.apply(&enforcement(json!({ "mode": mode, "unadopted_nodes": unadopted }))).await?)
}

/// Succeeds once every running replica enforces the same policy, and has probed the API servers since.
async fn all_enforce(site: &Context) -> Result<(), Error> {
    if !status::has_loaded_enforcement(site.cluster("enforce")?).await? {
        return Err(Error::Temporary(
            "no verifier has loaded the change, so the mode was put back".into(),
        ));
    }
    let running = Vec::from_iter(
        site.replicas().await?.into_iter().filter(|one| one.is_running(Timestamp::now())),
    );
    let lags = |one: &&Replica| one.mode != "enforce" || one.policy != running[0].policy;
    if let Some(one) = running.iter().find(lags) {
        let host = printable(&one.host);
        return Err(Error::Failed(format!(
            "the verifier on {host} did not follow, so the mode was put back; see `nodeproof status`"
        )));
    }
    let probed =
        running.iter().filter_map(|one| one.api_servers.as_ref()).max_by_key(|probed| probed.at);
    let is_fresh =
        probed.is_some_and(|probed| running.iter().all(|one| one.changed_at <= probed.at));
    is_fresh.then_some(()).ok_or_else(|| {
        Error::Temporary("no verifier has confirmed the change, so the mode was put back".into())
    })
}

/// Describes each node that enforcement would shut out, and each API server that it would break.
async fn obstacles(
    site: &Context,
    config: Config,
    installation: &Installation,
    unadopted: Unadopted,
) -> Result<Vec<String>, Error> {
    let cluster = site.cluster("enforce")?;
    let mut policy = config.policy.clone();
    policy.exemptions.unadopted = unadopted;
    let (hosts, denials, now) =
        (cluster.api_server_hosts().await?, recent_denials(config).await?, Timestamp::now());
    let (records, locks) =
        (HashMap::<_, _>::from_iter(site.ledger.records().await?), site.ledger.locks().await?);

    let mut found = Vec::new();
    for node in cluster.running_nodes().await? {
        let instance = locks.get(&Lock::Name(node.name.clone()));
        let owner = instance.and_then(|instance| {
            Some(Owner { instance: instance.clone(), record: records.get(instance)?.clone() })
        });
        let policy = policy.for_node(&node.name, owner.as_ref(), hosts.contains_key(&node.name));
        let joined_at =
            owner.as_ref().and_then(|owner| Some(owner.record.registration.as_ref()?.renewed_at));
        let denied = denials
            .get(&node.name)
            .filter(|(at, _)| joined_at.is_some_and(|joined_at| joined_at < *at));
        let why = match policy.check_survives(&node.name, &node.addresses, owner.as_ref(), now) {
            Err(Denial::NotAdmitted) if owner.is_none() => {
                Some("it is not adopted; run `nodeproof adopt`".into())
            }
            Err(denial) => Some(denial.to_string()),
            Ok(()) => denied.map(|(at, detail)| {
                format!("at {at:.0}, a request in its name would have been denied: {detail}")
            }),
        };
        let gone = if node.is_ready {
            ""
        } else {
            ". It is not Ready: if its machine is gone, delete the Node"
        };
        found.extend(why.map(|why| format!("{} would be shut out: {why}{gone}", node.name)));
    }

    // The verifiers' latest probe may be from just before the last `install` ended.
    let probe = async || check_api_servers(site, cluster, installation).await;
    let probed = retried(if found.is_empty() { TIMEOUT } else { Duration::ZERO }, probe).await;
    found.extend(
        probed
            .err()
            .iter()
            .flat_map(|error| Vec::from_iter(error.to_string().lines().map(String::from))),
    );
    Ok(found)
}

async fn check_api_servers(
    site: &Context,
    cluster: &Cluster,
    installation: &Installation,
) -> Result<(), Error> {
    let problems =
        status::problems_of(status::api_servers(site, cluster, installation).await?.as_ref());
    problems.is_empty().then_some(()).ok_or_else(|| Error::Failed(problems.join("\n")))
}

/// Only the audit log shows a kubelet that uses a certificate which the ledger does not have.
async fn recent_denials(config: Config) -> Result<BTreeMap<NodeName, (Timestamp, String)>, Error> {
    let recent = Filter {
        events: vec!["denied".into()],
        since: Some(Timestamp::now() - RECENT),
        ..Filter::default()
    };
    let mut denials = BTreeMap::new();
    Log::of(Some(config), Vec::new(), Vec::new()).await?.with_replicas().await?.each(
        &recent,
        |record, _| {
            if let Event::Denied {
                denied: Denied { gate, node: Some(node), detail, enforced: false, .. },
                ..
            } = record.event
                && gate == "request"
            {
                denials.insert(node, (record.time, printable(&detail)));
            }
            Ok(())
        },
    )?;
    Ok(denials)
}
