//! This control-plane host: where things are on it, its systemd, and its API server.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nodeproof_config::API_PORT;
use nodeproof_config::yaml::Source;
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::objects::reference;
use nodeproof_protocol::printable;
use nodeproof_revoker::Probe;
use nodeproof_system::Error;
use serde_json::Value;

use crate::commands::authorization::in_static_pod;
use crate::commands::retried;

pub const CONFIG_DIR: &str = "/etc/nodeproof";
pub const STATE_DIR: &str = "/var/lib/nodeproof-verifier";
pub const AUTHORIZATION_DIR: &str = "/etc/kubernetes/nodeproof";
pub const MANIFEST: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";
pub const UNITS: [&str; 3] = ["nodeproof", "nodeproof-follow", "nodeproof-revoker"];

/// Checks that this process may change the host, and returns a client with the administrator's kubeconfig.
pub async fn connect(kubeconfig: &Path) -> Result<Cluster, Error> {
    if !nix::unistd::geteuid().is_root() {
        return Err(Error::Usage("run this as root".into()));
    }
    if !kubeconfig.exists() {
        let problem = "it does not exist. Run this on a kubeadm control-plane host; or, before `kubeadm join`, give --kubeconfig";
        return Err(Error::file(kubeconfig, problem));
    }
    Cluster::connect(Some(kubeconfig), None).await.map_err(Error::Usage)
}

pub fn name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into()
}

pub fn run(program: &str, arguments: &[&str]) -> Result<(), Error> {
    let failed = |cause: &str| {
        Error::Failed(format!("{program} {}: {}", arguments.join(" "), printable(cause.trim())))
    };
    let output = Command::new(program)
        .args(arguments)
        .output()
        .map_err(|cause| failed(&cause.to_string()))?;
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| failed(&String::from_utf8_lossy(&output.stderr)))
}

pub fn systemctl(verb: &str, units: &[&str]) -> Result<(), Error> {
    run("systemctl", &Vec::from_iter(verb.split(' ').chain(units.iter().copied())))
}

pub fn drop_in(unit: &str) -> String {
    format!("/etc/systemd/system/{unit}.service.d/50-api-server.conf")
}

pub async fn kubeadm_config(cluster: &Cluster) -> Result<Value, Error> {
    let map =
        cluster.get(&reference("v1", "ConfigMap", Some("kube-system"), "kubeadm-config")).await?;
    map.ok_or_else(|| {
        Error::Usage(
            "kubeadm did not make this cluster. docs/install.md has the other ways to install"
                .into(),
        )
    })
}

/// Returns the patch that gives kubeadm's ConfigMap the data of `map`.
pub fn data_of(map: &Value) -> Value {
    let mut patch = reference("v1", "ConfigMap", Some("kube-system"), "kubeadm-config");
    patch["data"] = map["data"].clone();
    patch
}

/// The API server's static pod.
pub struct ApiServer {
    pod: Value,
}

impl ApiServer {
    /// Returns `None` on a host that has not run `kubeadm join --control-plane` yet.
    pub fn read() -> Result<Option<Self>, Error> {
        let read = |path: &Path| Ok(Self { pod: Source::read(path)?.parse()? });
        Some(Path::new(MANIFEST)).filter(|path| path.exists()).map(read).transpose()
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        let command = self.pod["spec"]["containers"][0]["command"].as_array()?;
        command.iter().rev().find_map(|word| {
            word.as_str()?.strip_prefix("--")?.strip_prefix(name)?.strip_prefix('=')
        })
    }

    /// Returns where a program on this host reaches it.
    pub fn address(&self) -> SocketAddr {
        let bound = self
            .flag("bind-address")
            .and_then(|text| text.parse::<IpAddr>().ok())
            .filter(|ip| !ip.is_unspecified());
        let port = self.flag("secure-port").and_then(|text| text.parse().ok());
        SocketAddr::new(bound.unwrap_or(Ipv4Addr::LOCALHOST.into()), port.unwrap_or(API_PORT))
    }

    /// Returns the pod with or without the authorization config, or `None` if it is so already.
    pub fn changed(&self, has_config: bool) -> Result<Option<Value>, Error> {
        let pod = in_static_pod(self.pod.clone(), AUTHORIZATION_DIR.as_ref(), has_config);
        Ok(Some(pod.map_err(|problem| Error::file(MANIFEST.as_ref(), problem))?)
            .filter(|pod| *pod != self.pod))
    }

    /// Waits until it is ready, and has the authorization config with this digest or, with `None`, has none of ours.
    pub async fn wait(
        &self,
        cluster: &Cluster,
        digest: Option<&str>,
        time_limit: Duration,
    ) -> Result<(), Error> {
        let server = cluster.api_server(self.address())?;
        let is_back = async || {
            server.version().await?;
            let is_as_wanted = match digest {
                Some(digest) => server.has_config(digest).await?,
                None => {
                    !server.has(Probe::List(0)).await?
                        && server.verifier_enforces().await?.is_none()
                }
            };
            is_as_wanted
                .then_some(())
                .ok_or_else(|| Error::Failed("it still has its earlier config".into()))
        };
        retried(time_limit, is_back).await.map_err(|error| {
            let time = humantime::format_duration(time_limit);
            Error::Failed(format!(
                "the API server did not return within {time} ({error}). Its log is in /var/log/pods"
            ))
        })
    }
}
