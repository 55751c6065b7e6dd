//! Looks at the host and the cluster, and decides which steps `install` must take. It changes nothing.

use std::net::SocketAddr;
use std::path::Path;

use nodeproof_audit::{Role, Sources};
use nodeproof_config::yaml::Source;
use nodeproof_config::{Config, Files};
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::names::API_VERSION;
use nodeproof_kubernetes::objects::reference;
use nodeproof_pki::Authority;
use nodeproof_protocol::printable;
use nodeproof_system::Error;
use serde_json::{Value, json};

use super::config_text;
use super::host::{self, AUTHORIZATION_DIR, ApiServer, CONFIG_DIR, STATE_DIR, UNITS};
use super::signer;
use super::steps::Step;
use crate::CONFIG;
use crate::cli::cluster::Install;
use crate::commands::authorization::{cluster_configuration, in_kubeadm_config};
use crate::commands::check::cluster::LEAST_MINOR;
use crate::commands::{config, enforce};

pub struct Plan {
    /// It has an administrator's permissions.
    pub cluster: Cluster,
    /// The config file that this host is to have, and its meaning without custom resources.
    pub source: Source,
    pub config: Config,
    /// The host's config, if it was set up by hand.
    pub by_hand: Option<Config>,
    /// These custom resources are created, unless they exist.
    pub resources: Vec<Value>,
    pub api_server: Option<ApiServer>,
    pub steps: Vec<Step>,
}

impl Plan {
    pub async fn make(cluster: Cluster, options: &Install) -> Result<Self, Error> {
        let (kubeadm_config, api_server) =
            (host::kubeadm_config(&cluster).await?, ApiServer::read()?);
        let in_kubeadm = |problem| Error::Usage(format!("the ConfigMap kubeadm-config: {problem}"));
        let with_ours = in_kubeadm_config(kubeadm_config.clone(), AUTHORIZATION_DIR.as_ref(), true)
            .map_err(in_kubeadm)?;
        check_supported(&cluster, api_server.as_ref()).await?;

        let has_ledger = !cluster.all_of(API_VERSION, "NodeLedger").await?.is_empty();
        let own =
            Some(Path::new(CONFIG)).filter(|path| path.exists()).map(Source::read).transpose()?;
        let before = own.as_ref().map(Config::parse).transpose()?;
        let text = match (
            own.as_ref().zip(before.as_ref()),
            config::published(&cluster.replicas().await?),
        ) {
            (Some((own, before)), _) if config_text::is_complete(before) => own.text.clone(),
            (Some((own, before)), _) => config_text::completed(own, before)?,
            (None, published) => {
                match published? {
                    Some(published) => config_text::of_replica(&published)?,
                    None if has_ledger || is_set_up(&cluster).await? => {
                        return Err(Error::Usage("another host has set nodeproof up by hand, or did not finish. Run `nodeproof install` there first".into()));
                    }
                    None if api_server.is_none() => return Err(Error::Usage(
                        "no API server runs on this host. Install on a control-plane host first"
                            .into(),
                    )),
                    None => {
                        first_config(
                            &cluster,
                            options,
                            &cluster_configuration(&kubeadm_config).map_err(in_kubeadm)?,
                        )
                        .await?
                    }
                }
            }
        };
        let source = Source::new(CONFIG.as_ref(), text);
        let config = check_fits_this_host(&source, options, own.is_some())?;
        let by_hand = before.filter(|before| !config_text::is_complete(before));

        let ledger = ledger_step(&config, has_ledger)?;
        let resources =
            first_resources(&cluster, by_hand.as_ref(), ledger == Some(Step::CreateLedger)).await?;
        let changes_pod =
            api_server.as_ref().map(|server| server.changed(true)).transpose()?.flatten().is_some();
        let kubeconfig =
            config.kubernetes.as_ref().and_then(|settings| settings.kubeconfig.as_ref());
        // The mode is in the cluster before it leaves the file, and kubeadm learns of the
        // authorization config only once an API server has started with it.
        let steps = [
            Some(Step::Definitions),
            (!resources.is_empty()).then_some(Step::Resources),
            lacks_a_ca(&cluster, &config, by_hand.as_ref(), has_ledger).await?.then_some(Step::Cas),
            own.is_none_or(|own| own.text != source.text).then_some(Step::Config),
            kubeconfig.is_some_and(|path| !path.exists()).then_some(Step::Credential),
            ledger,
            Some(Step::Units),
            Some(Step::Admission),
            signer::Edits::find(&cluster, true).await?.map(|_| Step::Signer),
            changes_pod.then_some(Step::ApiServer),
            (with_ours != kubeadm_config).then_some(Step::KubeadmConfig),
        ];
        Ok(Self {
            cluster,
            source,
            config,
            by_hand,
            resources,
            api_server,
            steps: steps.into_iter().flatten().collect(),
        })
    }
}

async fn check_supported(cluster: &Cluster, api_server: Option<&ApiServer>) -> Result<(), Error> {
    let restricts_nodes = |server: &ApiServer| {
        server
            .flag("enable-admission-plugins")
            .is_some_and(|all| all.split(',').any(|one| one == "NodeRestriction"))
    };
    let problem = if cluster.minor_version().await?.is_none_or(|minor| minor < LEAST_MINOR) {
        format!("nodeproof needs Kubernetes 1.{LEAST_MINOR} or later")
    } else if api_server.is_some_and(|server| !restricts_nodes(server)) {
        "the API server lacks the admission plugin NodeRestriction, so a kubelet could forge trusted labels. Enable it".into()
    } else if let Err(error) = host::systemctl("cat", &UNITS) {
        format!("install nodeproof's package, which has its systemd units, first ({error})")
    } else {
        return Ok(());
    };
    Err(Error::Usage(problem))
}

/// Returns whether the cluster has a verifier's roles, and `install` did not give them.
async fn is_set_up(cluster: &Cluster) -> Result<bool, Error> {
    Ok(cluster
        .get(&reference("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", None, "nodeproof"))
        .await?
        .is_some()
        && cluster.all_of(API_VERSION, "Enforcement").await?.is_empty())
}

async fn first_config(
    cluster: &Cluster,
    options: &Install,
    kubeadm: &Value,
) -> Result<String, Error> {
    let name = options.cluster.clone().or_else(|| kubeadm["clusterName"].as_str()?.parse().ok());
    let name = name.ok_or_else(|| {
        Error::Usage("kubeadm's clusterName cannot be used; give --cluster".into())
    })?;
    let servers = Vec::from_iter(cluster.api_server_addresses().await?);
    let hosts = Vec::from_iter(servers.iter().map(|server| SocketAddr::new(server.ip(), 0)));
    let url = url::Url::parse(&cluster.url()).ok();
    let endpoint = url
        .and_then(|url| format!("{}:{}", url.host()?, url.port_or_known_default()?).parse().ok());
    let endpoint = endpoint.ok_or_else(|| {
        Error::Usage(format!("kubelets cannot use {}, the kubeconfig's server", cluster.url()))
    })?;
    Ok(config_text::new(
        &name,
        if options.advertise.is_empty() { &hosts } else { &options.advertise },
        &servers,
        &endpoint,
    ))
}

/// The units can write only to the state directory. And a config from another host must not make root write elsewhere.
fn check_fits_this_host(source: &Source, options: &Install, is_own: bool) -> Result<Config, Error> {
    let config = Config::parse_with(source, Files::Absent)?;
    let (paths, settings) = (&config.paths, config.kubernetes.as_ref());
    let is_in = |path: &Path, directory: &str| {
        path.starts_with(directory) && !path.iter().any(|part| part == "..")
    };
    let is_kubeconfig_ours = settings
        .and_then(|own| own.kubeconfig.as_ref())
        .is_some_and(|path| is_in(path, CONFIG_DIR));
    let missing = config
        .files
        .iter()
        .skip(1)
        .chain(paths.inventory.as_ref().filter(|_| paths.inventory_command.is_none()))
        .find(|path| !path.exists());
    let problem = if paths.state != Path::new(STATE_DIR)
        || ![&paths.audit, &paths.audit_key].iter().all(|path| is_in(path, STATE_DIR))
    {
        format!("install needs `state_dir: {STATE_DIR}`, with the audit log and its key in it")
    } else if !is_own && !is_kubeconfig_ours {
        format!("a replica needs its kubeconfig in {CONFIG_DIR}")
    } else if config.kops.is_some()
        || settings
            .and_then(|own| own.webhooks.as_ref())
            .is_some_and(|webhooks| !webhooks.authorizes)
    {
        "install is for kubeadm, and gives the API server an authorization config. Remove `kops` and `webhooks.authorization`".into()
    } else if options.cluster.as_ref().is_some_and(|name| *name != config.policy.cluster) {
        format!("the cluster is named {} already. Leave out --cluster", config.policy.cluster)
    } else if !options
        .advertise
        .iter()
        .all(|given| config.control_plane(0).verifiers.contains(given))
    {
        "the cluster has its config already. Leave out --advertise, and edit `advertise` afterwards"
            .into()
    } else if let Some(path) = missing {
        format!(
            "it names {}, which this host lacks. Copy it from another control-plane host",
            printable(&path.to_string_lossy())
        )
    } else {
        return Ok(config);
    };
    Err(Error::Usage(format!("the config: {problem}")))
}

/// An empty ledger must never take the place of one that was lost.
fn ledger_step(config: &Config, has_ledger: bool) -> Result<Option<Step>, Error> {
    let chains = Sources::directory(&config.paths.audit).chains().unwrap_or_default();
    if config.paths.ledger.exists() {
        Ok(Some(Step::MigrateLedger))
    } else if has_ledger {
        Ok(None)
    } else if chains.keys().any(|chain| Role::Verifier.writes(chain)) {
        Err(Error::Usage("this host has served a ledger that the cluster lacks. Restore it as docs/recovery.md says".into()))
    } else {
        Ok(Some(Step::CreateLedger))
    }
}

async fn first_resources(
    cluster: &Cluster,
    by_hand: Option<&Config>,
    is_new: bool,
) -> Result<Vec<Value>, Error> {
    if let Some((config, settings)) =
        by_hand.and_then(|config| Some((config, config.kubernetes.as_ref()?)))
    {
        return Ok(vec![enforce::enforcement(
            json!({ "mode": settings.mode(), "unadopted_nodes": config.policy.exemptions.unadopted }),
        )]);
    }
    // A kubelet can neither set nor remove a role label.
    let nodes = cluster
        .nodes()
        .await?
        .into_iter()
        .filter(|node| node.labels.contains_key("node-role.kubernetes.io/control-plane"));
    let spec = json!({ "mode": "audit", "unadopted_nodes": "allow", "control_plane_nodes": Vec::from_iter(nodes.map(|node| node.name)) });
    let mut group = reference(API_VERSION, "NodeGroup", None, "workers");
    group["spec"] = json!({});
    Ok(if is_new { vec![enforce::enforcement(spec), group] } else { Vec::new() })
}

/// Fails rather than give the cluster another join CA than the one that its nodes trust.
async fn lacks_a_ca(
    cluster: &Cluster,
    config: &Config,
    by_hand: Option<&Config>,
    has_ledger: bool,
) -> Result<bool, Error> {
    let settings = config.kubernetes.as_ref().expect("the config is complete");
    let [join, webhooks] = [settings.join_ca_secret(), settings.webhook_ca_secret()]
        .map(|secret| secret.expect("the config is complete"));
    let has_join_ca = cluster.tls_secret(&join.0, &join.1).await?.is_some();
    match by_hand.filter(|before| {
        before.kubernetes.as_ref().is_some_and(|own| own.join_ca_secret().is_none())
    }) {
        Some(before) => {
            let own = Authority::load(&before.paths.join_ca)?;
            if has_join_ca
                && !nodeproof_pki::in_secret(cluster, &join).await?.pins().contains(&own.pin)
            {
                return Err(Error::Usage(format!(
                    "the Secret {} has another join CA than this host. Delete the one that nodes do not trust",
                    join.1
                )));
            }
        }
        None if has_ledger && !has_join_ca => {
            return Err(Error::Usage(format!(
                "the Secret {} is missing, and nodes trust no other CA. Restore it; see docs/recovery.md",
                join.1
            )));
        }
        None => {}
    }
    Ok(!has_join_ca || cluster.tls_secret(&webhooks.0, &webhooks.1).await?.is_none())
}
