//! `init` checks everything first, and then writes either all of its files or none.

mod kops;
pub mod template;

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nodeproof_audit::Sources;
use nodeproof_config::yaml::Source;
use nodeproof_config::{CaFiles, Config, Paths};
use nodeproof_pki::Authority;
use nodeproof_protocol::{ApiEndpoint, Fingerprint};
use nodeproof_system::Error;
use serde_json::json;

use super::{Report, host, shell_word};
use crate::cli::Init;

const SECRET: u32 = 0o600;
const PUBLIC: u32 = 0o644;

/// A directory that has everything a verifier needs to serve joins.
pub struct Directory {
    pub config: Config,
    pub config_path: PathBuf,
    pub inventory_path: PathBuf,
    pub pins: Vec<Fingerprint>,
}

pub fn run(options: &Init) -> Result<Report, Error> {
    if let Some(controller) = &options.from_kops {
        return kops::run(options, controller);
    }
    let Directory { config, config_path, inventory_path, pins } = create(options)?;
    let control_plane = config.control_plane(config.listen.port());
    let servers: Vec<_> = control_plane.verifiers.iter().map(ToString::to_string).collect();
    let hashes: String = pins.iter().map(|pin| format!(" --ca-hash {pin}")).collect();
    let join = format!(
        "nodeproof-agent join --server {} --cluster {}{hashes} --provider inventory{}",
        shell_word(&servers.join(",")),
        config.policy.cluster,
        if options.kubeadm { " --kubeadm" } else { "" }
    );
    let new_ca = match options.cluster_ca_cert {
        Some(_) => "",
        None if options.kubeadm => {
            "The verifier still needs verifier.conf, its roles and its ledger: see docs/by-hand.md.\n"
        }
        None => {
            "The cluster CA is new: start the API server with cluster-ca.crt as its client CA, \
                 and a\nserving certificate from it. For a cluster that exists, see --cluster-ca-cert.\n"
        }
    };
    let port = config.listen.port();
    let forwarded = if control_plane.verifiers.iter().all(|at| at.port() == port) {
        String::new()
    } else {
        format!(
            "The verifier listens on port {port}. Forward the advertised port, or change `listen`.\n"
        )
    };
    let text = format!(
        "Wrote the config, the inventory and the keys to {}.\n{new_ca}{forwarded}
1. List your machines in {}.
2. Start the verifier:

   nodeproof serve --config {}

3. On each machine, run this. It holds no secret. Add --node-name if the host name is not the
   machine's name in the inventory.

   {join}",
        options.dir.display(),
        inventory_path.display(),
        shell_word(&config_path.to_string_lossy()),
    );
    let json = json!({
        "config": config_path.to_string_lossy(),
        "servers": servers,
        "ca_hashes": pins,
        "join_command": join,
    });
    Ok(Report::done(text, json))
}

pub fn create(options: &Init) -> Result<Directory, Error> {
    let config_path = options.dir.join("nodeproof.yaml");
    let inventory_path = options.dir.join("inventory.yaml");
    let absolute = |path: &Path| std::path::absolute(path).map_err(|e| Error::file(path, e));
    let state = options.state_dir.as_deref().map(absolute).transpose()?;
    let endpoint =
        options.kubeadm.then(kubeadm_endpoint).flatten().filter(|_| options.api_server.is_empty());
    let text =
        template::config(options, &advertised(options)?, endpoint.as_ref(), state.as_deref());
    let config = Config::parse(&Source::new(&config_path, text.clone()))
        .map_err(|error| Error::Usage(format!("these flags make no valid config: {error}")))?;

    check_state_is_new(&config.paths, state.is_some())?;
    let (join_ca, join_key) = new_ca("nodeproof join CA")?;
    let cluster_ca = match (&options.cluster_ca_cert, &options.cluster_ca_key) {
        (Some(cert), Some(key)) => {
            Some(existing_ca(&CaFiles { cert: cert.clone(), key: key.clone() })?)
        }
        // No cluster CA files are needed: Kubernetes signs the certificates, and the kubeconfig has
        // its CA.
        _ if options.kubeadm => None,
        _ => Some(new_ca("kubernetes")?),
    };
    let paths = &config.paths;
    let mut files = vec![
        (&*paths.join_ca.key, &*join_key, SECRET),
        (&paths.join_ca.cert, join_ca.as_bytes(), PUBLIC),
        (&inventory_path, template::INVENTORY.as_bytes(), PUBLIC),
        (&config_path, text.as_bytes(), PUBLIC),
    ];
    if let Some((certificate, key)) = &cluster_ca {
        files.push((&paths.cluster_ca.key, key, SECRET));
        files.push((&paths.cluster_ca.cert, certificate.as_bytes(), PUBLIC));
    }
    write_all(&options.dir, &files)?;
    if config.has_ledger_in_cluster() {
        nodeproof_ledger::create_audit_directory(paths)?;
    } else {
        nodeproof_ledger::create(paths)?;
    }
    let pins = Authority::load(&paths.join_ca)?.pins();
    Ok(Directory { config, config_path, inventory_path, pins })
}

/// Fails if another installation's state is already there. An empty ledger next to its audit log
/// would drop every registration and revocation.
fn check_state_is_new(paths: &Paths, has_state_dir: bool) -> Result<(), Error> {
    let has_log = Sources::directory(&paths.audit).chains().is_ok_and(|chains| !chains.is_empty());
    let files =
        [paths.ledger.clone(), nodeproof_ledger::retired_path(paths), paths.audit_key.clone()];
    let Some(found) = files.iter().find(|file| file.exists()).or(has_log.then_some(&paths.audit))
    else {
        return Ok(());
    };
    let fix = match has_state_dir {
        true => "Give --state-dir a new directory; or, to make only a new join CA, leave it out",
        false => "Give --dir a new directory",
    };
    Err(Error::file(
        found,
        format!("this is from another setup, and init overwrites nothing. {fix}"),
    ))
}

/// Returns the API endpoint in kubeadm's `admin.conf`. That is `controlPlaneEndpoint` if it is set,
/// and otherwise this host's address.
fn kubeadm_endpoint() -> Option<ApiEndpoint> {
    let admin: serde_json::Value =
        Source::read("/etc/kubernetes/admin.conf".as_ref()).ok()?.parse().ok()?;
    let server = url::Url::parse(admin["clusters"][0]["cluster"]["server"].as_str()?).ok()?;
    format!("{}:{}", server.host()?, server.port_or_known_default()?).parse().ok()
}

/// Returns the addresses to advertise. Port 0 stands for the port on which the verifier listens.
fn advertised(options: &Init) -> Result<Vec<SocketAddr>, Error> {
    if !options.advertise.is_empty() {
        return Ok(options.advertise.clone());
    }
    let listened = options.listen.map(|listen| listen.ip()).filter(|ip| !ip.is_unspecified());
    let loopback = options.allow_loopback.then_some(Ipv4Addr::LOCALHOST.into());
    let address = listened.or(loopback).or_else(host::address).ok_or_else(|| {
        Error::Usage("this host has no address that nodes could dial; give --advertise".into())
    })?;
    Ok(vec![SocketAddr::new(address, 0)])
}

fn new_ca(name: &str) -> Result<(String, Vec<u8>), Error> {
    let (certificate, key) =
        nodeproof_pki::generate(name).map_err(|e| Error::Temporary(e.to_string()))?;
    Ok((certificate, key.into()))
}

/// Returns a CA's certificates and key. The certificates are re-encoded rather than copied, because
/// their file may also contain the key.
fn existing_ca(files: &CaFiles) -> Result<(String, Vec<u8>), Error> {
    let certificates = Authority::load(files)?.bundle_pem();
    Ok((certificates, fs::read(&files.key).map_err(|cause| Error::file(&files.key, cause))?))
}

fn write_all(dir: &Path, files: &[(&Path, &[u8], u32)]) -> Result<(), Error> {
    let mut created = Vec::new();
    let mut write = |path: &Path, content: &[u8], mode| {
        // `create_new` does not follow symlinks, and checks for an existing file atomically.
        let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
        created.push(path.to_owned());
        file.write_all(content)?;
        file.sync_all()
    };
    let failed = |path: &Path, cause: io::Error| match cause.kind() {
        io::ErrorKind::AlreadyExists => Error::file(
            path,
            "this exists, and init overwrites nothing. Give --dir a new directory",
        ),
        _ => Error::file(path, cause),
    };
    DirBuilder::new().recursive(true).mode(0o750).create(dir).map_err(|e| failed(dir, e))?;
    let written = files
        .iter()
        .try_for_each(|(path, content, mode)| {
            write(path, content, *mode).map_err(|e| failed(path, e))
        })
        .and_then(|()| File::open(dir).and_then(|dir| dir.sync_all()).map_err(|e| failed(dir, e)));
    written.inspect_err(|_| created.iter().for_each(|path| drop(fs::remove_file(path))))
}
