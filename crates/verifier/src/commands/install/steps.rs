//! The steps of `install`. Each can be taken again without harm.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use nix::unistd::User;
use nodeproof_config::{API_PORT, Config, Files, Kubernetes};
use nodeproof_kubernetes::ledger::LedgerMarker;
use nodeproof_kubernetes::manifests::Installation;
use nodeproof_kubernetes::names::API_VERSION;
use nodeproof_kubernetes::names::{NAME, VERIFIER_GROUP};
use nodeproof_kubernetes::objects::{name_of, ours, reference};
use nodeproof_kubernetes::replicas::Replica;
use nodeproof_pki::Authority;
use nodeproof_protocol::{Bytes, printable};
use nodeproof_revoker::authorizers::KUBECONFIG_FILE;
use nodeproof_server::{enforcement, resources};
use nodeproof_system::Error;
use serde_json::{Value, json};

use super::changes::Changes;
use super::host::{self, AUTHORIZATION_DIR, CONFIG_DIR, MANIFEST, STATE_DIR, UNITS};
use super::plan::Plan;
use super::signer;
use crate::CONFIG;
use crate::commands::authorization::{self, in_kubeadm_config, yaml};
use crate::commands::{ledger, retried};

/// A new definition or role takes effect within this time.
const PROPAGATION: Duration = Duration::from_secs(30);
/// It is outside the manifests' directory, where the kubelet would run it.
const MANIFEST_BACKUP: &str = "/etc/kubernetes/kube-apiserver.yaml.before-nodeproof";
const ROOT: (u32, u32) = (0, 0);

#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    Definitions,
    Resources,
    Cas,
    Config,
    Credential,
    CreateLedger,
    MigrateLedger,
    Units,
    Admission,
    Signer,
    ApiServer,
    KubeadmConfig,
}

impl Step {
    pub fn describe(self, plan: &Plan) -> String {
        match self {
            Self::Definitions => "Apply the custom resource definitions, and the verifier's account and roles".into(),
            Self::Resources => {
                let names = plan.resources.iter().map(|one| format!("the {} {}", one["kind"].as_str().unwrap_or_default(), name_of(one)));
                format!("Create {}", Vec::from_iter(names).join(" and "))
            }
            Self::Cas if plan.by_hand.is_some() => "Store this host's join CA, and a new CA for the webhooks, in Secrets".into(),
            Self::Cas => "Create the join CA and the webhooks' CA, in Secrets".into(),
            Self::Config if plan.by_hand.is_some() => format!("Edit {CONFIG} to use these, and keep a copy of it as it is"),
            Self::Config => format!("Write {CONFIG} for the cluster {}, and create {STATE_DIR}", plan.config.policy.cluster),
            Self::Credential => "Have Kubernetes sign a client certificate for this host's verifier".into(),
            Self::CreateLedger => "Create an empty ledger in the cluster".into(),
            Self::MigrateLedger => "Stop the verifier, and move its ledger into the cluster. This is never taken back".into(),
            Self::Units => format!("Write {AUTHORIZATION_DIR}, and start or restart the units {}", UNITS.join(", ")),
            Self::Admission => "Apply the admission policies and the webhooks".into(),
            Self::Signer => format!("Restart controller-manager with --kube-api-qps={}, so that it signs kubelets' certificates faster", signer::RATE),
            Self::ApiServer => "RESTART this host's API server with the authorization config. It is down for up to a minute".into(),
            Self::KubeadmConfig => "Add the authorization config to kubeadm's ClusterConfiguration, so that upgrades keep it".into(),
        }
    }

    pub fn doing(self) -> &'static str {
        match self {
            Self::Definitions => "Applying definitions and roles",
            Self::Resources => "Creating custom resources",
            Self::Cas => "Storing the CAs",
            Self::Config => "Writing the config",
            Self::Credential => "Getting the verifier's credential",
            Self::CreateLedger => "Creating the ledger",
            Self::MigrateLedger => "Moving the ledger",
            Self::Units => "Starting the verifier",
            Self::Admission => "Applying policies and webhooks",
            Self::Signer => "Raising controller-manager's rate",
            Self::ApiServer => "Waiting for the API server to restart",
            Self::KubeadmConfig => "Updating kubeadm's configuration",
        }
    }

    pub fn is_kept_after_migration(self) -> bool {
        matches!(self, Self::MigrateLedger | Self::Units | Self::Admission)
    }

    pub async fn take(
        self,
        plan: &Plan,
        changes: &mut Changes,
        time_limit: Duration,
    ) -> Result<(), Error> {
        match self {
            Self::Definitions => definitions(plan, changes).await,
            Self::Resources => {
                for object in &plan.resources {
                    changes.object_if_missing(object).await?;
                }
                Ok(())
            }
            Self::Cas => store_cas(plan, changes).await,
            Self::Config => {
                directories(plan, changes)?;
                if plan.by_hand.is_some() {
                    let before = std::fs::read_to_string(CONFIG)
                        .map_err(|cause| Error::file(CONFIG.as_ref(), cause))?;
                    changes.file(format!("{CONFIG}.before-install").as_ref(), &before, 0o640)?;
                }
                changes.file(CONFIG.as_ref(), &plan.source.text, 0o640)
            }
            Self::Credential => credential(plan, changes).await,
            Self::CreateLedger => {
                directories(plan, changes)?;
                changes.expect_object(reference(
                    API_VERSION,
                    "NodeLedger",
                    None,
                    LedgerMarker::NAME,
                ));
                retried(PROPAGATION, async || ledger::create(CONFIG.as_ref()).await).await.map(drop)
            }
            Self::MigrateLedger => {
                changes.stop_verifier()?;
                retried(PROPAGATION, async || ledger::migrate(CONFIG.as_ref()).await)
                    .await
                    .map(drop)
            }
            Self::Units => units(plan, changes, time_limit).await,
            Self::Admission => {
                let mut installation = installation(plan).await?;
                if let Some((webhooks, ca)) =
                    installation.webhooks.as_mut().zip(ca_of_other_hosts(plan).await?)
                {
                    webhooks.ca += &ca;
                }
                for object in installation.admission_objects() {
                    changes.object(&object).await?;
                }
                Ok(())
            }
            Self::Signer => set_signer_rate(&plan.cluster, changes, true).await,
            Self::ApiServer => {
                let (server, digest) = (
                    plan.api_server.as_ref().expect("the plan has one"),
                    installation(plan).await?.authorization_digest(),
                );
                let before = std::fs::read_to_string(MANIFEST)
                    .map_err(|cause| Error::file(MANIFEST.as_ref(), cause))?;
                changes.file(MANIFEST_BACKUP.as_ref(), &before, 0o600)?;
                changes.file(
                    MANIFEST.as_ref(),
                    &yaml(&server.changed(true)?.expect("the plan changes it")),
                    0o600,
                )?;
                server.wait(&plan.cluster, digest.as_deref(), time_limit).await?;
                std::fs::remove_file(MANIFEST_BACKUP)
                    .map_err(|cause| Error::file(MANIFEST_BACKUP.as_ref(), cause))
            }
            // A load balancer may not have noticed yet that the API server is back.
            Self::KubeadmConfig => {
                retried(PROPAGATION, async || {
                    set_kubeadm_config(&plan.cluster, changes, true).await
                })
                .await
            }
        }
    }
}

fn settings(config: &Config) -> &Kubernetes {
    config.kubernetes.as_ref().expect("the config is complete")
}

/// Returns what the cluster needs under the mode and the exemptions that are in force.
async fn installation(plan: &Plan) -> Result<Installation, Error> {
    let objects = resources::parsed(&plan.cluster.resources().await?);
    let config = Config::with_resources(&plan.source, Files::Absent, &objects, |_| Ok(()))?;
    let secret = settings(&config).webhook_ca_secret().expect("the config is complete");
    let ca = nodeproof_pki::in_secret(&plan.cluster, &secret).await?.bundle_pem();
    Ok(enforcement::installation(&config, settings(&config), Some(ca)))
}

/// Other hosts that were set up by hand sign for the webhooks with the join CA, until `install` runs there too.
async fn ca_of_other_hosts(plan: &Plan) -> Result<Option<String>, Error> {
    let (replicas, servers) =
        (plan.cluster.replicas().await?, plan.cluster.api_server_addresses().await?);
    let running = Vec::from_iter(
        replicas
            .iter()
            .filter(|one| one.is_running(Timestamp::now()) && one.webhook_ca != one.join_ca),
    );
    Ok(running
        .first()
        .filter(|_| plan.by_hand.is_some() && running.len() < servers.len())
        .map(|own| own.join_ca.clone()))
}

async fn definitions(plan: &Plan, changes: &mut Changes) -> Result<(), Error> {
    let objects =
        enforcement::installation(&plan.config, settings(&plan.config), None).rbac_objects();
    for object in &objects {
        changes.object(object).await?;
    }
    for definition in objects.iter().filter(|object| object["kind"] == "CustomResourceDefinition") {
        let is_established = async || {
            let found = plan.cluster.get(definition).await?.unwrap_or_default();
            let mut conditions = found["status"]["conditions"].as_array().into_iter().flatten();
            let is = conditions.any(|one| one["type"] == "Established" && one["status"] == "True")
                && found["metadata"]["deletionTimestamp"].is_null();
            is.then_some(()).ok_or_else(|| {
                Error::Temporary(format!(
                    "the definition {} is not established",
                    name_of(definition)
                ))
            })
        };
        retried(PROPAGATION, is_established).await?;
    }
    Ok(())
}

async fn store_cas(plan: &Plan, changes: &mut Changes) -> Result<(), Error> {
    let new = |name: &str| {
        let (certificate, key) =
            nodeproof_pki::generate(name).map_err(|cause| Error::Temporary(cause.to_string()))?;
        Ok::<_, Error>((certificate, key.into_bytes()))
    };
    let join = match plan
        .by_hand
        .as_ref()
        .filter(|before| settings(before).join_ca_secret().is_none())
        .map(|before| &before.paths.join_ca)
    {
        Some(files) => (
            Authority::load(files)?.bundle_pem(),
            nodeproof_config::certificates::read_pem(&files.key)?,
        ),
        None => new("nodeproof join CA")?,
    };
    for ((namespace, name), (certificate, key)) in
        settings(&plan.config).secrets().into_iter().zip([join, new("nodeproof webhook CA")?])
    {
        let content = json!({ "type": "kubernetes.io/tls", "data": { "tls.crt": Bytes(certificate.into()), "tls.key": Bytes(key) } });
        changes
            .object_if_missing(&ours(reference("v1", "Secret", Some(&namespace), &name), content))
            .await?;
    }
    Ok(())
}

/// The verifier can read its config, and cannot change it.
fn directories(plan: &Plan, changes: &mut Changes) -> Result<(), Error> {
    let find = || User::from_name(NAME).ok().flatten();
    let user = find()
        .or_else(|| host::run("systemd-sysusers", &["nodeproof.conf"]).ok().and_then(|()| find()));
    let user = user.ok_or_else(|| {
        Error::Usage("the user nodeproof does not exist; install the package, or create it".into())
    })?;
    let verifier = (user.uid.as_raw(), user.gid.as_raw());
    changes.directory(CONFIG_DIR.as_ref(), (0, verifier.1), 0o750)?;
    // An operator may have created the directory, to copy an inventory into it.
    if !Path::new(CONFIG).exists() {
        host::run("chgrp", &["-R", NAME, CONFIG_DIR])
            .and_then(|()| host::run("chmod", &["-R", "g+rX", CONFIG_DIR]))?;
    }
    changes.directory(STATE_DIR.as_ref(), verifier, 0o750)?;
    changes.directory(&plan.config.paths.audit, verifier, 0o750)
}

async fn credential(plan: &Plan, changes: &mut Changes) -> Result<(), Error> {
    let (key, request) = nodeproof_pki::client_request(NAME, VERIFIER_GROUP)
        .map_err(|cause| Error::Temporary(cause.to_string()))?;
    let (certificate, cas) = (
        plan.cluster.sign_for_verifier(&request).await?,
        Vec::from_iter(plan.cluster.ca().iter().cloned().map(Into::into)),
    );
    let server = json!({ "server": plan.cluster.url(), "certificate-authority-data": Bytes(nodeproof_pki::to_pem(&cas).into()) });
    let user = json!({ "client-certificate-data": Bytes(certificate), "client-key-data": Bytes(key.into()) });
    let kubeconfig = nodeproof_kubernetes::manifests::kubeconfig(server, NAME, user);
    changes.file(
        settings(&plan.config).kubeconfig.as_ref().expect("the config is complete"),
        &yaml(&kubeconfig),
        0o640,
    )
}

async fn units(plan: &Plan, changes: &mut Changes, time_limit: Duration) -> Result<(), Error> {
    directories(plan, changes)?;
    changes.directory(AUTHORIZATION_DIR.as_ref(), ROOT, 0o755)?;
    let installation = installation(plan).await?;
    for (path, text) in authorization::files(&installation, AUTHORIZATION_DIR.as_ref())? {
        changes.file(&path, &text, 0o644)?;
    }
    let usual = SocketAddr::from((Ipv4Addr::LOCALHOST, API_PORT));
    if let Some(address) =
        plan.api_server.as_ref().map(|server| server.address()).filter(|address| *address != usual)
    {
        let commands = [
            format!("nodeproof follow --config {CONFIG} --api-server {address}"),
            format!("nodeproof-revoker --port {}", address.port()),
        ];
        for (unit, command) in UNITS[1..].iter().zip(commands) {
            changes.file(
                host::drop_in(unit).as_ref(),
                &format!("[Service]\nExecStart=\nExecStart=/usr/bin/{command}\n"),
                0o644,
            )?;
        }
    }
    let (began, name) = (
        Timestamp::now(),
        plan.config.audit.replica.as_ref().map_or_else(host::name, ToString::to_string),
    );
    changes.expect_file(&Path::new(AUTHORIZATION_DIR).join(KUBECONFIG_FILE));
    changes.units()?;
    let is_ready = async || match plan
        .cluster
        .replicas()
        .await?
        .iter()
        .find(|one| one.host == name && one.seen_at > began)
    {
        Some(own) if own.state == Replica::READY => Ok(()),
        own => {
            let state = own.map_or("it did not start".into(), |own| printable(&own.state));
            Err(Error::Failed(format!(
                "the verifier is not ready: {state}. See `journalctl -u nodeproof`"
            )))
        }
    };
    retried(time_limit.min(PROPAGATION * 3), is_ready).await
}

pub async fn set_signer_rate(
    cluster: &nodeproof_kubernetes::Cluster,
    changes: &mut Changes,
    is_on: bool,
) -> Result<(), Error> {
    match signer::Edits::find(cluster, is_on).await? {
        Some(edits) => edits.make(changes).await,
        None => Ok(()),
    }
}

pub async fn set_kubeadm_config(
    cluster: &nodeproof_kubernetes::Cluster,
    changes: &mut Changes,
    is_on: bool,
) -> Result<(), Error> {
    let map: Value =
        in_kubeadm_config(host::kubeadm_config(cluster).await?, AUTHORIZATION_DIR.as_ref(), is_on)
            .map_err(Error::Usage)?;
    changes.object(&host::data_of(&map)).await
}
