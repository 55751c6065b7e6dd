//! `manifests` prints the objects that the cluster needs for this config. They contain no secrets.

use std::path::Path;

use futures_util::future::OptionFuture;
use nodeproof_config::yaml::Source;
use nodeproof_kubernetes::Cluster;
use nodeproof_server::enforcement::installation;
use nodeproof_system::Error;
use nodeproof_system::files::write_whole;
use serde_json::{Value, json};

use super::Report;
use super::authorization::{self, yaml};
use super::config::{Ca, certificates};
use crate::cli::{ConfigSource, Offline};

pub async fn run(
    source: &ConfigSource,
    offline: &Offline,
    authorization_dir: Option<&Path>,
    kubeadm_config: Option<&Path>,
    rbac_only: bool,
) -> Result<Report, Error> {
    // The roles depend on no custom resource, and are needed before those can be read.
    let config = if rbac_only {
        source.load_alone().await?
    } else {
        source.load(&offline.resources).await?
    };
    let settings = config
        .kubernetes
        .as_ref()
        .ok_or_else(|| Error::file(&config.files[0], "add a `kubernetes` section first"))?;
    if rbac_only {
        return print(installation(&config, settings, None).rbac_objects());
    }
    let ca = settings
        .webhooks
        .as_ref()
        .map(|_| certificates(&config, Ca::Webhooks, offline.ca_cert.as_deref()));
    let installation = installation(&config, settings, OptionFuture::from(ca).await.transpose()?);
    let Some(dir) = authorization_dir else { return print(installation.objects()) };
    let dir = std::path::absolute(dir).map_err(|cause| Error::file(dir, cause))?;
    let for_kubeadm = |file: &Path| {
        let map = Source::read(file)?.parse().unwrap_or_default();
        authorization::in_kubeadm_config(map, &dir, true)
            .map_err(|problem| Error::file(file, problem))
    };
    let for_kubeadm = kubeadm_config.map(for_kubeadm).transpose()?;
    let files = authorization::files(&installation, &dir)?;
    std::fs::create_dir_all(&dir).map_err(|cause| Error::file(&dir, cause))?;
    for (path, text) in &files {
        write_whole(path, text.as_bytes(), 0o644, true)
            .map_err(|cause| Error::file(path, cause))?;
    }
    let [(kubeconfig, _), (configuration, _)] = files;
    let text = format!(
        "Wrote {} and {}.\nGive the API server both files, and --authorization-config={0} in place of --authorization-mode.",
        configuration.display(),
        kubeconfig.display()
    );
    let written = Report::done(
        text,
        json!({ "authorization_config": configuration, "kubeconfig": kubeconfig }),
    );
    Ok(for_kubeadm.map_or(written, |map| Report::done(yaml(&map), map)))
}

pub async fn break_glass(kubeconfig: Option<&Path>) -> Result<Report, Error> {
    let not_a_pod = |problem: String| {
        Error::Usage(problem.replace("set kubernetes.kubeconfig", "give --admin-kubeconfig"))
    };
    let deleted =
        Cluster::connect(kubeconfig, None).await.map_err(not_a_pod)?.break_glass().await?;
    let lines = deleted.iter().map(|object| format!("Deleted the {object}.\n"));
    let text = String::from_iter(lines)
        + "Nodes need no verifier now. Applying `nodeproof manifests` turns enforcement back on.";
    Ok(Report::done(text, json!({ "deleted": deleted })))
}

fn print(objects: Vec<Value>) -> Result<Report, Error> {
    let documents = Vec::from_iter(objects.iter().map(yaml));
    Ok(Report::done(
        documents.join("---\n"),
        json!({ "apiVersion": "v1", "kind": "List", "items": objects }),
    ))
}
