//! `manifests` prints the objects that the cluster needs for this config. They contain no secrets.

use std::path::Path;

use nodeproof_config::Config;
use nodeproof_config::yaml::Source;
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::manifests::Installation;
use nodeproof_protocol::printable;
use nodeproof_server::enforcement::{self, installation};
use nodeproof_system::Error;
use serde_json::{Value, json};

use super::Report;

const AUTHORIZATION_FILES: [&str; 2] = ["authorization.yaml", "webhook.conf"];

pub async fn run(
    path: &Path,
    authorization_dir: Option<&Path>,
    kubeadm_config: Option<&Path>,
    rbac_only: bool,
) -> Result<Report, Error> {
    let config = Config::load_without_tpm_files(path)?;
    let settings = config
        .kubernetes
        .as_ref()
        .ok_or_else(|| Error::file(path, "add a `kubernetes` section first"))?;
    if rbac_only {
        return print(installation(&config, settings, None).rbac_objects());
    }
    let join_ca = enforcement::join_ca(&config).await?;
    let installation = installation(&config, settings, Some(&join_ca));
    let Some(dir) = authorization_dir else { return print(installation.objects()) };
    let dir = std::path::absolute(dir).map_err(|cause| Error::file(dir, cause))?;
    let for_kubeadm =
        kubeadm_config.map(|file| with_authorization(&Source::read(file)?, &dir)).transpose()?;
    let written = write_authorization(&installation, &dir)?;
    for_kubeadm.map_or(Ok(written), |map| Ok(Report::done(yaml(&map)?, map)))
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

/// Adds the authorization config to the `kubeadm-config` ConfigMap, from which kubeadm generates
/// each API server's manifest at every join and upgrade.
fn with_authorization(source: &Source, dir: &Path) -> Result<Value, Error> {
    let wrong = || {
        Error::file(
            &source.path,
            "give the output of `kubectl -n kube-system get configmap kubeadm-config -o json`",
        )
    };
    let mut map: Value = source.parse().map_err(|_| wrong())?;
    let text = map.pointer_mut("/data/ClusterConfiguration").ok_or_else(wrong)?;
    let mut config: Value =
        Source::new(&source.path, text.as_str().ok_or_else(wrong)?.into()).parse()?;
    if config["apiVersion"] != "kubeadm.k8s.io/v1beta4"
        || !(config["apiServer"].is_object() || config["apiServer"].is_null())
    {
        return Err(Error::file(
            &source.path,
            "its ClusterConfiguration is not of kubeadm.k8s.io/v1beta4; run `kubeadm upgrade apply` first",
        ));
    }
    let [file, directory] =
        [&dir.join(AUTHORIZATION_FILES[0]), dir].map(|path| json!(path.to_string_lossy()));
    let mut arguments = config["apiServer"]["extraArgs"].as_array().cloned().unwrap_or_default();
    // The new file already covers these two arguments.
    arguments.retain(|one| {
        !(one["name"] == "authorization-mode" && one["value"] == "Node,RBAC"
            || one["name"] == "authorization-config" && one["value"] == file)
    });
    if let Some(own) = arguments
        .iter()
        .filter_map(|one| one["name"].as_str())
        .find(|name| name.starts_with("authorization-"))
    {
        let (own, file) = (printable(own), dir.join(AUTHORIZATION_FILES[0]));
        return Err(Error::file(
            &source.path,
            format!(
                "the API server has its own --{own}. Put those authorizers into {}, and remove the flag",
                file.display()
            ),
        ));
    }
    arguments.push(json!({ "name": "authorization-config", "value": file }));
    let mut volumes = config["apiServer"]["extraVolumes"].as_array().cloned().unwrap_or_default();
    volumes.retain(|one| one["mountPath"] != directory);
    volumes.push(json!({ "name": "nodeproof", "hostPath": directory, "mountPath": directory, "readOnly": true, "pathType": "Directory" }));
    (config["apiServer"]["extraArgs"], config["apiServer"]["extraVolumes"]) =
        (arguments.into(), volumes.into());
    *text = yaml(&config)?.into();
    Ok(map)
}

fn print(objects: Vec<Value>) -> Result<Report, Error> {
    let documents = objects.iter().map(yaml).collect::<Result<Vec<_>, _>>()?;
    Ok(Report::done(
        documents.join("---\n"),
        json!({ "apiVersion": "v1", "kind": "List", "items": objects }),
    ))
}

fn write_authorization(installation: &Installation, dir: &Path) -> Result<Report, Error> {
    let [configuration, kubeconfig] = AUTHORIZATION_FILES.map(|name| dir.join(name));
    let [mut first, second] =
        installation.authorization(&kubeconfig.to_string_lossy()).ok_or_else(|| {
            Error::Usage("the config has no `kubernetes.webhooks`; add that first".into())
        })?;
    if configuration.exists() {
        // The operator's own authorizers are kept, after nodeproof's.
        let earlier: Value = Source::read(&configuration)?.parse()?;
        let ours = first["authorizers"][0].clone();
        let others = earlier["authorizers"]
            .as_array()
            .ok_or_else(|| Error::file(&configuration, "this has no list of authorizers"))?;
        let others = others.iter().filter(|other| other["name"] != ours["name"]).cloned();
        first["authorizers"] = [ours.clone()].into_iter().chain(others).collect();
    }
    std::fs::create_dir_all(dir).map_err(|cause| Error::file(dir, cause))?;
    // The kubeconfig is written first, because the API server reloads the authorization config
    // whenever it changes, and then reads the kubeconfig that it names.
    for (path, content) in [(&kubeconfig, second), (&configuration, first)] {
        nodeproof_system::files::write_whole(path, yaml(&content)?.as_bytes(), 0o644, true)
            .map_err(|cause| Error::file(path, cause))?;
    }
    let text = format!(
        "Wrote {} and {}.\nGive the API server both files, and --authorization-config={0} in place of --authorization-mode.",
        configuration.display(),
        kubeconfig.display()
    );
    Ok(Report::done(
        text,
        json!({ "authorization_config": configuration, "kubeconfig": kubeconfig }),
    ))
}

fn yaml(object: &Value) -> Result<String, Error> {
    serde_saphyr::to_string(object).map_err(|error| Error::Failed(error.to_string()))
}
