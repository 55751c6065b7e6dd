//! `init --from-kops` writes a config that serves a kOps cluster's nodes as kops-controller does.
//! The config refers to the controller's key files; none is copied.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use nodeproof_config::yaml::Source;
use nodeproof_config::{Config, Place};
use nodeproof_kops::Kind;
use nodeproof_kops::controller::Controller;
use nodeproof_pki::kops::Pki;
use nodeproof_system::Error;
use serde_json::{Map, Value, json};

use super::{PUBLIC, SECRET, advertised, new_ca, write_all};
use crate::cli::Init;
use crate::commands::{Report, shell_word};

/// The verifier listens for agents on this port, because kops-controller already uses the usual
/// one.
const NATIVE_PORT: u16 = 3978;

pub fn run(options: &Init, path: &Path) -> Result<Report, Error> {
    let source = Source::read(path)?;
    let controller = Controller::new(source.parse()?).map_err(|cause| {
        let fix = "Give the value of config.yaml in the ConfigMap kube-system/kops-controller";
        Error::file(path, format!("this is not kops-controller's config: {cause}. {fix}"))
    })?;
    let config_path = options.dir.join("nodeproof.yaml");
    let sections = sections(options, &controller, &source)?;
    let lines = sections
        .iter()
        .map(|(key, value)| format!("{key}: {}\n", format!("{value:#}").replace('\n', "\n  ")));
    let text = format!(
        "# Made from kops-controller's config. docs/kops.md has the keys.\n{}",
        String::from_iter(lines)
    );
    let config = Config::parse(&Source::new(&config_path, text.clone())).map_err(|error| {
        let error = error.to_string();
        let cause = error.split_once(": ").map_or(&*error, |(_, cause)| cause);
        let cause = cause.replace(" in the section that has this line", "");
        Error::Usage(format!(
            "this makes no valid config: {cause}. Give or correct it with --set KEY=VALUE"
        ))
    })?;
    config.kops.iter().try_for_each(|kops| Pki::load(kops, "trial").map(drop))?;

    let ((join_ca, join_key), paths) = (new_ca("nodeproof join CA")?, &config.paths);
    let files = [
        (&*paths.join_ca.key, &*join_key, SECRET),
        (&paths.join_ca.cert, join_ca.as_bytes(), PUBLIC),
        (&config_path, text.as_bytes(), PUBLIC),
    ];
    write_all(&options.dir, &files)?;
    let shown = shell_word(&config_path.to_string_lossy());
    let text = format!(
        "Wrote the config and a join CA to {}. Nothing is redirected yet.\nRead its groups, then go on with docs/kops.md:\n\n   \
         nodeproof manifests --config {shown} | kubectl apply -f -",
        options.dir.display()
    );
    Ok(Report::done(text, json!({ "config": config_path.to_string_lossy() })))
}

fn sections(
    options: &Init,
    controller: &Controller,
    source: &Source,
) -> Result<Vec<(&'static str, Value)>, Error> {
    let (pki, advertise) = (pki_directory(options, controller)?, advertised(options)?);
    let api_servers: Vec<_> = match &options.api_server[..] {
        // kOps's API server listens on 443.
        [] => advertise.iter().map(|at| SocketAddr::new(at.ip(), 443)).collect(),
        given => given.to_vec(),
    };
    let mut groups = Vec::from_iter(
        controller.server.pki.as_ref().map(|_| json!({ "name": "hosts", "kops_hosts": true })),
    );
    let mut more = Vec::new();
    if controller.cloud != "metal" {
        groups.insert(0, cloud_group(options, controller, &mut more)?);
    } else if let Some((key, _)) = options.set.iter().find(|(key, _)| !is_store_key(key)) {
        return Err(Error::Usage(format!("bare metal has no setting {key:?}; leave it out")));
    }

    let is_readable =
        |place: &&String| controller.cloud != "metal" && Place::parse(place, source).is_some();
    let state = controller.config_base.as_ref().filter(is_readable);
    let port = controller
        .server
        .listen
        .rsplit(':')
        .next()
        .and_then(|port| port.parse().ok())
        .unwrap_or(nodeproof_kops::PORT);
    let passes_on =
        state.is_none() || controller.server.pki.is_some() || controller.has_cluster_api();
    let skew = controller
        .server
        .pki
        .as_ref()
        .map_or(controller.setting("maxtimeskew"), |pki| &pki["maxtimeskew"]);
    let mut kops = json!({
        "pki": pki,
        "groups": groups.iter().map(|group| &group["name"]).collect::<Vec<_>>(),
        "roles": controller.setting("nodesroles"),
        "certificates": controller.server.kinds,
        "state": state,
        "secrets": controller.secret_store.as_ref().filter(is_readable),
        "controller": passes_on.then(|| format!("127.0.0.1:{port}")),
        "max_skew": skew.as_u64().filter(|seconds| *seconds > 0).map(|seconds| format!("{seconds}s")),
    });
    for (key, value) in options.set.iter().filter(|(key, _)| is_store_key(key)) {
        kops[key] = json!(value);
    }
    kops.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    let file = |extension| pki.join(format!("{}.{extension}", Kind::CLUSTER_CA));
    let sections = [
        ("version", json!(1)),
        ("cluster", json!(controller.cluster)),
        (
            "listen",
            json!(options.listen.map_or(format!("[::]:{NATIVE_PORT}"), |at| at.to_string())),
        ),
        ("advertise", json!(Vec::from_iter(advertise.iter().map(super::template::address)))),
        // nodeup gives this name to each kubelet, and it stays valid when a control-plane host is
        // replaced.
        (
            "api",
            json!({ "servers": api_servers, "endpoint": format!("api.internal.{}:443", controller.cluster) }),
        ),
        // Audit records also go to stdout, because each upgrade replaces the host and its disk.
        ("audit", json!({ "stdout": true })),
        ("callback", json!({ "allow_loopback": options.allow_loopback })),
        ("cluster_ca", json!({ "cert": file("crt"), "key": file("key") })),
        // State needs its own directory, because the addon mounts the rest read-only.
        ("state_dir", json!("state")),
        ("kubernetes", json!({ "ledger": "cluster", "mode": "audit" })),
        ("kops", kops),
        ("groups", json!(groups)),
    ];
    Ok(sections.into_iter().chain(more).collect())
}

fn is_store_key(key: &str) -> bool {
    ["state", "secrets"].contains(&key)
}

/// Returns the group for the cluster's cloud. If the group needs a `clouds` section, that section
/// is added to `more`.
fn cloud_group(
    options: &Init,
    controller: &Controller,
    more: &mut Vec<(&'static str, Value)>,
) -> Result<Value, Error> {
    let unknown =
        || Error::Usage(format!("nodeproof does not know the cloud {:?}", controller.cloud));
    let tags = controller.cluster_tags().ok_or_else(unknown)?;
    let known = match controller.cloud.as_str() {
        "aws" => {
            vec![("region", controller.setting("region").clone()), ("tags", tags["tags"].clone())]
        }
        "gce" => {
            vec![("provider", json!("gce")), ("project", controller.setting("projectid").clone())]
        }
        cloud => vec![("provider", json!(cloud))],
    };
    let mut keys: Map<_, _> = known
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| (key.to_owned(), value))
        .collect();
    keys.extend(
        options
            .set
            .iter()
            .filter(|(key, _)| !is_store_key(key))
            .map(|(key, value)| (key.clone(), json!(value))),
    );
    if controller.cloud == "aws" {
        keys.extend(
            (controller.setting("useipbasednodenames") == true)
                .then(|| ("node_name".into(), json!("ip_name"))),
        );
        return Ok(json!({ "name": "nodes", "aws": keys }));
    }
    more.push(("clouds", json!({ "kops": keys })));
    let node_name = if controller.cloud == "digitalocean" { "address" } else { "name" };
    Ok(json!({ "name": "nodes", "cloud": "kops", "match": tags, "node_name": node_name }))
}

/// Returns the PKI directory. The controller's config has the path inside its pod; on the host, the
/// files are in the parent of that path.
fn pki_directory(options: &Init, controller: &Controller) -> Result<PathBuf, Error> {
    let in_pod = &controller.server.ca_base_path;
    let on_host = in_pod.parent().filter(|_| !in_pod.exists());
    let directory = options.kops_pki.as_deref().or(on_host).unwrap_or(in_pod);
    if !directory.is_dir() {
        let problem = "no such directory. Run this on a control-plane host, or give --kops-pki";
        return Err(Error::file(directory, problem));
    }
    std::path::absolute(directory).map_err(|cause| Error::file(directory, cause))
}
