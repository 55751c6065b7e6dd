//! `demo` runs the real verifier and the real agent on loopback, and prints the actual results.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeproof_agent::keys::PrivateKey;
use nodeproof_agent::{Agent, AttemptInputs, Joined, Listen, Machine, Settings, Status, attempt};
use nodeproof_config::NODE_PORTS;
use nodeproof_protocol::message::Refused;
use nodeproof_protocol::{Claim, NodeName};
use nodeproof_server::listeners::Server;
use nodeproof_system::{Clock, Error};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::init::{self, Directory};
use super::{Report, audit, shell_word};
use crate::cli::{self, Init};

const CLUSTER: &str = "demo";
const NODE: &str = "worker-1";
const NODE_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 11));
const IMPOSTOR_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 66));

pub async fn run(keep_in: Option<PathBuf>) -> Result<Report, Error> {
    let scratch = tempfile::tempdir().map_err(failed)?;
    let dir = std::path::absolute(keep_in.as_deref().unwrap_or(scratch.path())).map_err(failed)?;
    let Directory { mut config, config_path, pins, .. } = set_up(&dir)?;
    config.listen.set_port(0);
    let server = Server::start(&config, Clock::System).await?;
    let (verifier, port) = (server.address, config.policy.callback_port);

    let name: NodeName = NODE.parse().map_err(failed)?;
    let settings_at = |address| Settings {
        cluster: config.policy.cluster.clone(),
        servers: vec![verifier],
        pins: pins.clone(),
        machine: Machine::Inventory { name: name.clone() },
        listen: Listen::Address(address),
        kubelet: Default::default(),
        tpm: None,
    };
    let done = CancellationToken::new();
    let both = async {
        let agent = Agent {
            root: dir.join(NODE),
            timeout: Duration::ZERO,
            log_line: &|_| {},
            open_tpm: None,
        };
        let honest = agent.join(settings_at(NODE_ADDRESS)).await.map(|(_, status)| status);
        let (claim, key) = (Claim::Inventory { name: name.clone() }, PrivateKey::generate());
        let impostor =
            attempt(verifier, &settings_at(IMPOSTOR_ADDRESS), &claim, AttemptInputs::only(&key))
                .await;
        done.cancel();
        (honest, impostor)
    };
    let ((), (honest, impostor)) = tokio::join!(server.run(done.cancelled(), None), both);
    let honest =
        honest.map_err(|error| failed(format!("the honest node did not join: {error}")))?;
    let refused = refusal_of(impostor)?;
    let log = audit::Log::open(cli::audit::Log {
        config: cli::ConfigSource::file(&config_path),
        ..Default::default()
    })
    .await?;
    let log = audit::verify::run(&log, &[], true).await?;
    log.verdict?;

    let Status { node, expires_at, audit_id, .. } = &honest;
    let (user, reason) = (node.kubernetes_user(), &refused.reason);
    let refusal_id = refused.audit_id.as_ref().map(ToString::to_string).unwrap_or_default();
    let log_lines = log.text.replace(&format!("{}/", dir.display()), "").replace('\n', "\n   ");
    let next = match keep_in {
        None => "To keep the files and look at them, run this with --dir DIR.".to_owned(),
        Some(_) => {
            let config = shell_word(&config_path.to_string_lossy());
            format!("The files are kept. Try: nodeproof audit explain {NODE} --config {config}")
        }
    };
    let text = format!(
        "\
1. A verifier starts on {verifier}. Its inventory says: {NODE} is at {NODE_ADDRESS}.
   Machines get no secret: only that address, the cluster's name and the hash of a CA.

2. The machine at {NODE_ADDRESS} says \"I am {NODE}\".
   The verifier calls {NODE_ADDRESS}:{port} back, and the same machine answers.
   JOINED as {user}, until {expires_at:.0} (audit ID {audit_id})

3. An impostor at {IMPOSTOR_ADDRESS} knows all that too, and says \"I am {NODE}\".
   The verifier calls {NODE_ADDRESS}:{port} again, not the impostor, which cannot answer there.
   REFUSED: {reason} (audit ID {refusal_id})

4. Both are in the audit log, where each record is signed, and holds the hash of the one before it.
   VERIFIED {log_lines}

{next}"
    );
    Ok(Report::done(text, json!({ "node": honest, "impostor": refused, "audit": log.json })))
}

fn set_up(dir: &Path) -> Result<Directory, Error> {
    let directory = init::create(&Init {
        cluster: Some(CLUSTER.parse().map_err(failed)?),
        dir: dir.to_owned(),
        allow_loopback: true,
        listen: Some((Ipv4Addr::LOCALHOST, nodeproof_protocol::JOIN_PORT).into()),
        callback_port: Some(free_port()?),
        ..Init::default()
    })?;
    let inventory = format!("nodes:\n  - name: {NODE}\n    address: {NODE_ADDRESS}\n");
    std::fs::write(&directory.inventory_path, inventory).map_err(failed)?;
    Ok(directory)
}

/// Picks a free callback port, so that a demo can run beside another demo or a real agent.
fn free_port() -> Result<u16, Error> {
    let any_port = |_| Some(TcpListener::bind((NODE_ADDRESS, 0)).ok()?.local_addr().ok()?.port());
    let port = (0..100).filter_map(any_port).find(|port| !NODE_PORTS.contains(port));
    port.ok_or_else(|| failed(format!("cannot listen on {NODE_ADDRESS}; is loopback up?")))
}

fn refusal_of(result: Result<Joined, nodeproof_agent::Error>) -> Result<Refused, Error> {
    match result {
        Err(nodeproof_agent::Error::Refused { refused, .. }) => Ok(refused),
        Err(other) => Err(failed(format!("the impostor never got an answer: {other}"))),
        Ok(_) => Err(failed("the impostor was let in")),
    }
}

fn failed(cause: impl ToString) -> Error {
    Error::Failed(cause.to_string())
}
