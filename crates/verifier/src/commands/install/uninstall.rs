//! `uninstall` takes nodeproof off this host. The first host also turns enforcement off, since its API
//! server is about to lose its verifier. The last host also stops the agents, and cleans the cluster up.

use super::changes::KINDS_IN_USE;
use super::signer;
use super::steps::set_signer_rate;
use nodeproof_kubernetes::replicas::Replica;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use nodeproof_config::{Config, Method};
use nodeproof_decision::Unadopted;
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::names::{API_VERSION, NAME};
use nodeproof_kubernetes::objects::{name_of, reference};
use nodeproof_ledger::Ledger;
use nodeproof_ledger::cluster::InCluster;
use nodeproof_protocol::NodeName;
use nodeproof_revoker::authorizers::CONFIG_FILE;
use nodeproof_server::enforcement;
use nodeproof_system::Error;
use nodeproof_system::files::write_whole;
use serde_json::{Value, json};

use super::changes::{Changes, delete};
use super::host::{self, AUTHORIZATION_DIR, ApiServer, CONFIG_DIR, MANIFEST, STATE_DIR, UNITS};
use super::steps::set_kubeadm_config;
use super::{config_text, dry_run, numbered, undone};
use crate::CONFIG;
use crate::cli::cluster::Uninstall;
use crate::commands::authorization::{authorizers, yaml};
use crate::commands::{Report, config, enforce, ledger, on_nodes, print_to_stderr, retried};

const RETRY: Duration = Duration::from_secs(30);

/// Stopping `nodeproof-join` would stop the kubelet, so it is only disabled. No stock cluster approves a
/// serving certificate, so the kubelet goes back to signing its own.
const RELEASE: &str = r#"set -eu
for unit in join.service kubeadm.service resident.service renew.timer; do systemctl disable "nodeproof-$unit" 2>/dev/null || true; done
systemctl daemon-reload
for unit in resident.service renew.timer; do systemctl stop "nodeproof-$unit" 2>/dev/null || true; done
[ ! -e /var/lib/nodeproof/state.json ] || nodeproof-agent release
for file in /var/lib/kubelet/kubeadm-flags.env /etc/kubernetes/nodeproof-kubelet.env; do
  [ ! -e "$file" ] || sed -i 's/ *--rotate-server-certificates=true//' "$file"
done
systemctl --no-block try-restart kubelet
"#;

#[derive(Clone, Copy)]
enum Step {
    TurnOff,
    ReleaseNodes,
    Save,
    Signer,
    ApiServer,
    Units,
    Objects,
    Files,
}

struct Plan<'a> {
    cluster: Cluster,
    config: Config,
    options: &'a Uninstall,
    /// The nodes whose agents are to be stopped.
    nodes: Vec<NodeName>,
    /// The host's files are moved here.
    kept: PathBuf,
    /// The authorizers that stay in the authorization config, if the operator has added any.
    own_authorizers: Option<Vec<Value>>,
}

pub async fn run(options: Uninstall) -> Result<Report, Error> {
    let cluster = host::connect(&options.host.kubeconfig).await?;
    let config = Path::new(CONFIG)
        .exists()
        .then(|| config::alone(CONFIG.as_ref()))
        .transpose()?
        .filter(config_text::is_complete);
    let config = config.ok_or_else(|| Error::Usage("`nodeproof install` did not set this host up. docs/rollout.md says how to remove nodeproof by hand".into()))?;
    let name = config.audit.replica.as_ref().map_or_else(host::name, ToString::to_string);
    let others = other_hosts(&cluster, &name, options.force).await?;
    // An earlier run may have got as far as deleting the ledger.
    let has_ledger = !cluster.all_of(API_VERSION, "NodeLedger").await?.is_empty();
    let nodes = if has_ledger {
        admitted_nodes(&cluster, &config, options.force).await?
    } else {
        Vec::new()
    };

    let is_last = others.is_empty();
    let steps = [
        has_ledger.then_some(Step::TurnOff),
        (is_last && !nodes.is_empty()).then_some(Step::ReleaseNodes),
        (is_last && has_ledger).then_some(Step::Save),
        signer::Edits::find(&cluster, false).await?.map(|_| Step::Signer),
        Some(Step::ApiServer),
        Some(Step::Units),
        is_last.then_some(Step::Objects),
        Some(Step::Files),
    ];
    let steps = Vec::from_iter(steps.into_iter().flatten());
    let kept =
        format!("/var/lib/nodeproof-removed-{}", Timestamp::now().strftime("%Y%m%dT%H%M%SZ"))
            .into();
    let plan = Plan {
        cluster,
        config,
        options: &options,
        nodes,
        kept,
        own_authorizers: own_authorizers()?,
    };
    let described = Vec::from_iter(steps.iter().map(|step| plan.describe(*step)));
    if options.host.dry_run {
        return Ok(dry_run(&described));
    }
    print_to_stderr(&numbered(&described));
    for (index, step) in steps.iter().enumerate() {
        print_to_stderr(&format!("[{}/{}] {}", index + 1, steps.len(), described[index]));
        plan.take(*step, &name).await?;
    }
    let state = match is_last {
        true => {
            "The cluster is a stock kubeadm cluster again. Its Nodes keep their labels and taints."
                .into()
        }
        false => {
            format!("Enforcement is off. To finish, run this command on: {}.", others.join(", "))
        }
    };
    let text = format!(
        "nodeproof is removed from this host. Its files and its audit log are in {}.\n{state}",
        plan.kept.display()
    );
    Ok(Report::done(text, json!({ "kept": plan.kept, "remaining_hosts": others })))
}

/// A host whose verifier is down still has an API server that needs the cluster's objects.
async fn other_hosts(cluster: &Cluster, own: &str, is_forced: bool) -> Result<Vec<String>, Error> {
    let (running, silent): (Vec<_>, Vec<_>) = cluster
        .replicas()
        .await?
        .into_iter()
        .filter(|one| one.host != own)
        .partition(|one| one.is_running(Timestamp::now()));
    let names = |all: &[Replica]| {
        Vec::from_iter(all.iter().map(|one| nodeproof_protocol::printable(&one.host)))
    };
    if running.is_empty() && !silent.is_empty() && !is_forced {
        return Err(Error::Failed(format!(
            "these hosts still have nodeproof, and their verifiers are down: {}. Start them; or, if those hosts are gone, give --force",
            names(&silent).join(", ")
        )));
    }
    Ok(names(&running))
}

/// Fails if a machine that an operator has shut out still has a certificate, which a stock cluster accepts.
async fn admitted_nodes(
    cluster: &Cluster,
    config: &Config,
    is_forced: bool,
) -> Result<Vec<NodeName>, Error> {
    let (records, now) =
        (InCluster::new(cluster, &config.policy.cluster).records().await?, Timestamp::now());
    // Nothing is known of the certificates of a Node that was revoked before it was adopted.
    let is_out = |record: &&nodeproof_decision::Record| {
        record.is_denied_by_operator()
            && record.name().is_some()
            && (record.is_certified(now) || record.certified_until.is_none())
    };
    let out = Vec::from_iter(
        records
            .iter()
            .map(|(_, record)| record)
            .filter(is_out)
            .filter_map(|record| Some(record.name()?.as_str())),
    );
    if !out.is_empty() && !is_forced {
        let names = nodeproof_inventory::some(&out);
        return Err(Error::Failed(format!(
            "these revoked or removed machines would get their access back: {names}. To go on regardless, give --force"
        )));
    }
    let admitted = records.into_iter().filter(|(_, record)| !record.is_revoked_or_removed());
    Ok(admitted.filter_map(|(_, record)| Some(record.registration?.name)).collect())
}

fn own_authorizers() -> Result<Option<Vec<Value>>, Error> {
    let file = Path::new(AUTHORIZATION_DIR).join(CONFIG_FILE);
    let mut all = if file.exists() { authorizers(&file)? } else { Vec::new() };
    all.retain(|one| !one["name"].as_str().is_some_and(|name| name.starts_with(NAME)));
    Ok(all.iter().any(|one| one["type"] != "Node" && one["type"] != "RBAC").then_some(all))
}

impl Plan<'_> {
    fn describe(&self, step: Step) -> String {
        match step {
            Step::TurnOff => "Turn enforcement off in the whole cluster".into(),
            Step::ReleaseNodes => format!("Stop the agent and restart the kubelet on each node, through a pod. Nodes: {}", self.nodes.len()),
            Step::Save => "Save the ledger and the custom resources".into(),
            Step::Signer => "Restart controller-manager with its default rate of requests".into(),
            Step::ApiServer if self.own_authorizers.is_some() => "Leave only your own authorizers in the authorization config".into(),
            Step::ApiServer => "RESTART this host's API server without the authorization config, and take that out of kubeadm's".into(),
            Step::Units => format!("Stop and disable the units {}", UNITS.join(", ")),
            Step::Objects => "Delete nodeproof's policies, roles, CAs, custom resources and ledger".into(),
            Step::Files => format!("Move {CONFIG_DIR} and {STATE_DIR} to {}", self.kept.display()),
        }
    }

    async fn take(&self, step: Step, host_name: &str) -> Result<(), Error> {
        let cluster = &self.cluster;
        match step {
            Step::TurnOff => {
                enforce::set_mode(cluster, false, Unadopted::Allow).await?;
                Ok(cluster.break_glass().await.map(drop)?)
            }
            Step::ReleaseNodes => self.release_nodes().await,
            Step::Save => self.save().await,
            Step::Signer => set_signer_rate(cluster, &mut Changes::new(cluster), false).await,
            Step::ApiServer => self.restore_api_server().await,
            Step::Units => {
                host::systemctl("disable --now", &UNITS)?;
                UNITS.iter().for_each(|unit| drop(std::fs::remove_file(host::drop_in(unit))));
                for own in retried(RETRY, async || Ok(cluster.replicas().await?))
                    .await?
                    .iter()
                    .filter(|one| one.host == host_name)
                {
                    cluster.put_replica(&own.id, None).await?;
                }
                Ok(())
            }
            Step::Objects => retried(RETRY, async || self.delete_objects().await).await,
            Step::Files => {
                let kept = self.kept.to_string_lossy();
                host::run("mkdir", &["-m", "700", &kept])?;
                let authorization =
                    self.own_authorizers.is_none().then_some((AUTHORIZATION_DIR, "authorization"));
                let mut all = authorization
                    .into_iter()
                    .chain([(STATE_DIR, "state"), (CONFIG_DIR, "config")])
                    .filter(|(from, _)| Path::new(from).exists());
                all.try_for_each(|(from, to)| host::run("mv", &[from, &format!("{kept}/{to}")]))
            }
        }
    }

    async fn release_nodes(&self) -> Result<(), Error> {
        let nodes = self.cluster.running_nodes().await?;
        let scripts = nodes
            .iter()
            .filter(|node| self.nodes.contains(&node.name))
            .map(|node| (node, RELEASE.into()));
        let failures = on_nodes::failures(
            &on_nodes::run(&self.cluster, &self.options.image, "released", scripts.collect())
                .await?,
        );
        failures.iter().for_each(|failure| print_to_stderr(failure));
        if failures.is_empty() || self.options.force {
            return Ok(());
        }
        let renews = matches!(self.config.issuing.method, Method::Token { .. });
        let harm = if renews {
            "their serving certificates would expire"
        } else {
            "they would lose access when their certificates expire"
        };
        Err(Error::Failed(format!(
            "some nodes were not released, so {harm}. Enforcement is off, and the rest is still there. Start them and run this again; or give --force"
        )))
    }

    async fn save(&self) -> Result<(), Error> {
        let stamp = Timestamp::now().as_second();
        ledger::backup(CONFIG.as_ref(), &Path::new(STATE_DIR).join(format!("ledger-{stamp}.db")))
            .await?;
        let specs = self.cluster.resources().await?.into_iter().map(|object| {
            let mut bare = reference(
                API_VERSION,
                object["kind"].as_str().unwrap_or_default(),
                None,
                name_of(&object),
            );
            bare["spec"] = object["spec"].clone();
            yaml(&bare)
        });
        let path = Path::new(STATE_DIR).join("resources.yaml");
        write_whole(&path, Vec::from_iter(specs).join("---\n").as_bytes(), 0o640, true)
            .map_err(|cause| Error::file(&path, cause))
    }

    async fn restore_api_server(&self) -> Result<(), Error> {
        let (mut changes, time_limit) = (Changes::new(&self.cluster), self.options.host.timeout);
        let restore = async {
            let server = ApiServer::read()?;
            if let Some(authorizers) = &self.own_authorizers {
                // The revoker would put the deny list back.
                host::systemctl("stop", &UNITS[2..])?;
                let config = json!({ "apiVersion": "apiserver.config.k8s.io/v1", "kind": "AuthorizationConfiguration", "authorizers": authorizers });
                changes.file(
                    &Path::new(AUTHORIZATION_DIR).join(CONFIG_FILE),
                    &yaml(&config),
                    0o644,
                )?;
            } else {
                set_kubeadm_config(&self.cluster, &mut changes, false).await?;
                if let Some(pod) =
                    server.as_ref().map(|server| server.changed(false)).transpose()?.flatten()
                {
                    changes.file(MANIFEST.as_ref(), &yaml(&pod), 0o600)?;
                }
            }
            futures_util::future::OptionFuture::from(
                server.as_ref().map(|server| server.wait(&self.cluster, None, time_limit)),
            )
            .await
            .unwrap_or(Ok(()))
        };
        match restore.await {
            Ok(()) => Ok(()),
            Err(error) => Err(undone(changes, error, time_limit).await),
        }
    }

    async fn delete_objects(&self) -> Result<(), Error> {
        let (cluster, settings) =
            (&self.cluster, self.config.kubernetes.as_ref().expect("the config is complete"));
        for kind in KINDS_IN_USE {
            for object in cluster.all_of(API_VERSION, kind).await? {
                delete(cluster, &object).await?;
            }
        }
        let secrets = settings
            .secrets()
            .into_iter()
            .map(|(namespace, name)| reference("v1", "Secret", Some(&namespace), &name));
        let all = Vec::from_iter(secrets.chain(
            enforcement::installation(&self.config, settings, Some(String::new())).objects(),
        ));
        for object in all.iter().rev() {
            delete(cluster, object).await?;
        }
        for definition in all.iter().filter(|object| object["kind"] == "CustomResourceDefinition") {
            if cluster.get(definition).await?.is_some() {
                return Err(Error::Temporary(format!(
                    "the definition {} is still being deleted; run this again",
                    name_of(definition)
                )));
            }
        }
        Ok(())
    }
}
