//! Finds the config that a command works with: in a file on this host, or in the cluster.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use nodeproof_config::certificates::{certificates_in, read_certificates};
use nodeproof_config::resources::Resource;
use nodeproof_config::yaml::Source;
use nodeproof_config::{Config, Files, UserKubeconfig};
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::ledger::LedgerMarker;
use nodeproof_kubernetes::names::API_VERSION;
use nodeproof_kubernetes::objects::reference;
use nodeproof_kubernetes::replicas::Replica;
use nodeproof_protocol::{Fingerprint, printable};
use nodeproof_server::enforcement;
use nodeproof_server::resources::{self, Objects};
use nodeproof_system::Error;
use serde_json::Value;

use crate::cli::{ConfigSource, Kubeconfig, ResourceFiles};
use crate::{ADMIN_KUBECONFIG, CONFIG};

/// Directories nest at most this deep, which also ends a loop of symbolic links.
const MAX_DEPTH: usize = 16;

impl ConfigSource {
    pub(crate) fn file(path: &Path) -> Self {
        Self { config: Some(path.into()), ..Self::default() }
    }

    /// Returns `None` if the cluster is to be asked.
    pub(super) fn path(&self) -> Option<PathBuf> {
        let Kubeconfig { kubeconfig, context } = &self.kubeconfig;
        let usual = || std::fs::File::open(CONFIG).is_ok().then(|| CONFIG.into());
        self.config.clone().or_else(usual).filter(|_| kubeconfig.is_none() && context.is_none())
    }

    /// Loads the config with its custom resources.
    pub(super) async fn load(&self, objects: &ResourceFiles) -> Result<Config, Error> {
        match self.path() {
            Some(path) => with_resources(&path, Files::Skipped, objects).await,
            None => self.kubeconfig.load(objects).await,
        }
    }

    /// Loads the config for a command that does not depend on groups or the mode. With a file, it needs no API server.
    pub(super) async fn load_alone(&self) -> Result<Config, Error> {
        match self.path() {
            Some(path) => alone(&path),
            None => self.kubeconfig.load(&ResourceFiles::default()).await,
        }
    }
}

/// Loads the file without custom resources or boot policies.
pub fn alone(path: &Path) -> Result<Config, Error> {
    Config::parse_with(&Source::read(path)?, Files::Skipped)
}

pub async fn with_resources(
    path: &Path,
    files: Files,
    objects: &ResourceFiles,
) -> Result<Config, Error> {
    let source = Source::read(path)?;
    let of_file = Config::parse_with(&source, files)?;
    if !of_file.has_resources() {
        return objects.filenames.first().map_or(Ok(of_file), |_| {
            Err(Error::file(path, "-f needs `kubernetes.resources: true`"))
        });
    }
    let cluster =
        if objects.filenames.is_empty() { enforcement::connect(&of_file).await? } else { None };
    objects.add_to(&source, files, cluster.as_ref()).await
}

impl Kubeconfig {
    fn user(&self) -> UserKubeconfig {
        let is_admin_s = std::env::var_os("KUBECONFIG").is_none()
            && self.context.is_none()
            && std::fs::File::open(ADMIN_KUBECONFIG).is_ok();
        let path = self.kubeconfig.clone().or(is_admin_s.then(|| ADMIN_KUBECONFIG.into()));
        UserKubeconfig { path, context: self.context.clone() }
    }

    /// Loads the config that the verifiers have published. Nothing in it can make the command read a
    /// file, write one elsewhere than in the user's own state directory, or call anything but the cluster.
    pub(super) async fn load(&self, objects: &ResourceFiles) -> Result<Config, Error> {
        let user = self.user();
        let no_config = |problem: String| {
            Error::Usage(format!("{problem}; or give --config a verifier's nodeproof.yaml"))
        };
        let cluster = Cluster::connect_as_user(user.path.as_deref(), user.context.as_deref())
            .await
            .map_err(no_config)?;
        let source = published(&cluster.replicas().await?)?.ok_or_else(|| {
            no_config(format!(
                "no verifier has its ledger in the cluster at {}. Run `nodeproof install`",
                cluster.url()
            ))
        })?;
        let has_resources = Config::parse_with(&source, Files::Absent)?.has_resources();
        let mut config = objects
            .add_to(&source, Files::Absent, Some(&cluster).filter(|_| has_resources))
            .await?;

        let (paths, state) = (&mut config.paths, state_directory(&cluster).await?);
        (paths.audit, paths.audit_key, paths.ledger) =
            (state.join("audit"), state.join("audit.key"), state.join("ledger.db"));
        // Whoever can write a `Verifier` object must not get to run a program here.
        (paths.state, paths.inventory, paths.inventory_command) = (state, None, None);
        config.cluster_api = None;
        (config.audit.archive, config.audit.replica) = (None, None);
        let settings = config.kubernetes.as_mut().filter(|settings| settings.holds_ledger);
        settings
            .ok_or_else(|| Error::file(&source.path, "it has no ledger in the cluster"))?
            .user = Some(user);
        Ok(config)
    }
}

/// Returns the replica whose policy the cluster follows or, if none runs, the one that ran last.
pub fn leader(replicas: &[Replica]) -> Option<&Replica> {
    Replica::leader(replicas.iter(), Timestamp::now())
        .or_else(|| replicas.iter().max_by_key(|one| one.seen_at))
}

/// Returns the config file that the verifiers have published.
pub fn published(replicas: &[Replica]) -> Result<Option<Source>, Error> {
    let source = |Replica { host, config, .. }: &Replica| {
        let name = PathBuf::from(format!("the config of {}", printable(host)));
        let text = config.clone().ok_or_else(|| {
            Error::file(&name, "it is too large to be shared; give --config a copy")
        })?;
        Ok(Source::new(&name, text))
    };
    leader(replicas).map(source).transpose()
}

/// The directory is named after this very ledger, so that its deny list never reaches a rebuilt cluster.
async fn state_directory(cluster: &Cluster) -> Result<PathBuf, Error> {
    let ledger = cluster
        .get(&reference(API_VERSION, "NodeLedger", None, LedgerMarker::NAME))
        .await?
        .unwrap_or_default();
    let id = Fingerprint::of(ledger["metadata"]["uid"].to_string().as_bytes()).hex();
    let home = std::env::var_os("XDG_STATE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(home
        .ok_or_else(|| Error::Usage("set HOME or XDG_STATE_HOME".into()))?
        .join("nodeproof")
        .join(&id[..16]))
}

/// Which CA's certificates a command needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Ca {
    Join,
    Webhooks,
}

/// Returns a CA's certificates in PEM. It reads a private key only if that is in a Secret, and no verifier runs.
pub async fn certificates(config: &Config, ca: Ca, given: Option<&Path>) -> Result<String, Error> {
    let secret = config.kubernetes.as_ref().and_then(|settings| {
        settings
            .webhook_ca_secret()
            .filter(|_| ca == Ca::Webhooks)
            .or_else(|| settings.join_ca_secret())
    });
    let is_in_cluster = given.is_none() && (secret.is_some() || config.is_from_cluster());
    let Some(cluster) = (if is_in_cluster { enforcement::connect(config).await? } else { None })
    else {
        return Ok(nodeproof_pki::to_pem(&read_certificates(
            given.unwrap_or(&config.paths.join_ca.cert),
        )?));
    };
    let replicas =
        if config.has_ledger_in_cluster() { cluster.replicas().await? } else { Vec::new() };
    match (leader(&replicas), secret) {
        (Some(replica), secret) if secret.is_none() || replica.is_running(Timestamp::now()) => {
            Ok(if ca == Ca::Join { replica.join_ca.clone() } else { replica.webhook_ca.clone() })
        }
        (_, Some(secret)) => Ok(nodeproof_pki::in_secret(&cluster, &secret).await?.bundle_pem()),
        (_, None) => Err(Error::Usage("no verifier has published its CA; give --ca-cert".into())),
    }
}

pub fn pins_in(pem: &str) -> Result<Vec<Fingerprint>, Error> {
    Ok(nodeproof_pki::pins_of(&certificates_in("the join CA".as_ref(), pem.as_bytes())?))
}

impl ResourceFiles {
    /// Adds the objects in the files or, if none was given, in the cluster. An invalid object in a file is an error.
    async fn add_to(
        &self,
        source: &Source,
        files: Files,
        cluster: Option<&Cluster>,
    ) -> Result<Config, Error> {
        let objects = match cluster.filter(|_| self.filenames.is_empty()) {
            Some(cluster) => resources::parsed(&cluster.resources().await?),
            None => self.read()?,
        };
        let config = Config::with_resources(source, files, &objects, |_| Ok(()))?;
        let mut problems = config
            .verdicts
            .iter()
            .filter_map(|((kind, name), verdict)| Some((kind, name, verdict.problem.as_ref()?)));
        match problems.next().filter(|_| !self.filenames.is_empty()) {
            Some((kind, name, problem)) => {
                Err(Error::Usage(format!("{kind:?} {}: {problem}", printable(name))))
            }
            None => Ok(config),
        }
    }

    /// Returns nodeproof's objects in the files. Other programs' objects are skipped.
    pub(super) fn read(&self) -> Result<Objects, Error> {
        let mut all = Vec::new();
        for path in &self.filenames {
            let before = all.len();
            read_objects(path, 0, &mut all)?;
            if all.len() == before {
                return Err(Error::file(
                    path,
                    format!("it has no object with `apiVersion: {API_VERSION}`"),
                ));
            }
        }
        let (objects, mut seen) = (resources::parsed(&all), BTreeSet::new());
        match objects.iter().find(|object| !seen.insert((object.kind, &object.name))) {
            Some(twice) => Err(Error::Usage(format!("{twice} is given twice. Remove one"))),
            None => Ok(objects.clone()),
        }
    }
}

fn read_objects(path: &Path, depth: usize, all: &mut Vec<Value>) -> Result<(), Error> {
    if path.is_dir() {
        if depth > MAX_DEPTH {
            return Err(Error::file(path, "this is over the limit of 16 nested directories"));
        }
        let entries =
            path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let entries: BTreeSet<PathBuf> = entries.map_err(|cause| Error::file(path, cause))?;
        let is_hidden = |path: &&PathBuf| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
        };
        let is_manifest = |path: &&PathBuf| {
            path.extension()
                .is_some_and(|ending| ["yaml", "yml", "json"].iter().any(|own| ending == *own))
        };
        let mut wanted =
            entries.iter().filter(|path| !is_hidden(path) && (path.is_dir() || is_manifest(path)));
        return wanted.try_for_each(|path| read_objects(path, depth + 1, all));
    }
    for document in Source::read(path)?.parse_documents()? {
        for object in
            document["items"].as_array().map_or(std::slice::from_ref(&document), Vec::as_slice)
        {
            let is_meant = object["apiVersion"]
                .as_str()
                .is_some_and(|version| version.starts_with("nodeproof"))
                || object["kind"] == "InventoryMachine";
            match Resource::of(object) {
                Some(resource) if resource.name.is_empty() => {
                    return Err(Error::file(path, "an object has no metadata.name"));
                }
                Some(_) => all.push(object.clone()),
                None if is_meant => {
                    let problem = format!(
                        "an object needs `apiVersion: {API_VERSION}`, and one of the kinds NodeGroup, InventoryMachine and Enforcement"
                    );
                    return Err(Error::file(path, problem));
                }
                None => {}
            }
        }
    }
    Ok(())
}
