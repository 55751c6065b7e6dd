//! Reads the credentials for signing in from an entry of `clouds.yaml`, or else from the `OS_*`
//! variables.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::CallError;
use crate::lookup::{Problem, Settings, home, read_secret, variable};

pub struct Source {
    file: Option<PathBuf>,
    cloud: Option<String>,
}

/// The settings, keyed by their names in `clouds.yaml`, including those of its `auth` section. Some
/// of the values are secrets.
pub struct Profile(BTreeMap<String, String>);

#[derive(Deserialize)]
struct File {
    clouds: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(default)]
    auth: BTreeMap<String, Option<String>>,
    region_name: Option<String>,
    #[serde(alias = "endpoint_type")]
    interface: Option<String>,
    cacert: Option<String>,
}

impl Source {
    pub fn new(settings: &Settings) -> Result<Self, Problem> {
        Ok(Self {
            file: settings.path("clouds_file")?,
            cloud: settings.optional("cloud")?.map(String::from),
        })
    }

    pub fn read(&self) -> Result<Profile, CallError> {
        let cloud = self.cloud.clone().or_else(|| variable("OS_CLOUD"));
        if cloud.is_none() && self.file.is_none() {
            let named =
                |name: &str| Some((name.strip_prefix("OS_")?.to_lowercase(), variable(name)?));
            return Ok(Profile(
                std::env::vars_os().filter_map(|(name, _)| named(name.to_str()?)).collect(),
            ));
        }
        let path =
            self.file.clone().or_else(|| variable("OS_CLIENT_CONFIG_FILE").map(PathBuf::from));
        let path = path
            .or_else(|| home(".config/openstack/clouds.yaml"))
            .unwrap_or("/etc/openstack/clouds.yaml".into());
        let mut clouds = parse(&path)?;
        let only = || clouds.keys().next().filter(|_| clouds.len() == 1).cloned();
        let name = cloud.or_else(only).unwrap_or_default();
        let missing =
            || CallError::Failed(format!("{} has no cloud {name:?}; set `cloud`", path.display()));
        let mut entries = vec![clouds.remove(&name).ok_or_else(missing)?];
        if let Some(secrets) = Some(path.with_file_name("secure.yaml")).filter(|path| path.exists())
        {
            entries.extend(parse(&secrets)?.remove(&name));
        }
        let pairs = |Entry { auth, region_name, interface, cacert }| {
            let others =
                [("region_name", region_name), ("interface", interface), ("cacert", cacert)];
            auth.into_iter().chain(others.map(|(key, value)| (key.to_owned(), value)))
        };
        Ok(Profile(
            entries
                .into_iter()
                .flat_map(pairs)
                .filter_map(|(key, value)| Some((key, value?)))
                .collect(),
        ))
    }
}

impl Profile {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }
}

/// Parses a `clouds.yaml`. An error gives only the line number, because the parser's message may
/// quote a password.
fn parse(path: &Path) -> Result<BTreeMap<String, Entry>, CallError> {
    let file = serde_saphyr::from_str::<File>(&read_secret(path)?).map_err(|error| {
        let line = error.location().map_or(1, |location| location.line());
        CallError::Failed(format!("{}:{line}: this is not a clouds.yaml", path.display()))
    });
    Ok(file?.clouds)
}
