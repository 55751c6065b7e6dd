//! `serve` sets up logging and signal handling, and runs the server.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use nodeproof_config::{Config, LogFormat, LogLevel};
use nodeproof_server::listeners::{Reloader, Server};
use nodeproof_system::{Clock, Error};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Notify;
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::VERSION;

pub const NO_KUBERNETES_ACCESS: &str = "this verifier does not read the cluster, so it cannot see \
    a Service whose externalIPs divert a callback; add a `kubernetes` section, or enable \
    the DenyServiceExternalIPs admission plugin";

pub async fn run(
    path: &Path,
    listen: Option<SocketAddr>,
    publishes: bool,
    watches: bool,
    json: bool,
) -> Result<(), Error> {
    // This comes first, because SIGHUP ends a process that does not handle it.
    let (mut hangups, requests) = (watch(SignalKind::hangup())?, Arc::new(Notify::new()));
    let adjust = move |config: &mut Config| {
        config.listen = listen.unwrap_or(config.listen);
        config.kubernetes.iter_mut().for_each(|kubernetes| kubernetes.publishes = publishes);
    };
    let mut reloader = Reloader::open(path, adjust, requests.clone(), watches)?;
    start_log(&reloader.config, json);
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            requests.notify_one();
        }
    });
    let mut stop = std::pin::pin!(stop_signal()?);
    if reloader.config.is_agentless {
        return Box::pin(nodeproof_server::agentless::run(&reloader.config, Clock::System, stop))
            .await;
    }
    let start = async {
        reloader.load_resources().await?;
        Server::start(&reloader.config, Clock::System).await
    };
    let server = tokio::select! {
        biased;
        started = start => started?,
        () = &mut stop => return Ok(()),
    };
    let config = &reloader.config;
    match &config.kubernetes {
        None => tracing::warn!("{NO_KUBERNETES_ACCESS}"),
        Some(kubernetes) if !kubernetes.enforces => {
            tracing::warn!(
                "in `mode: audit` the webhooks and the approver deny only revoked and removed nodes"
            )
        }
        Some(_) => {}
    }
    let cluster = &config.policy.cluster;
    tracing::info!(address = %server.address, %cluster, version = VERSION, "listening");
    if let Some(kops) = &config.kops {
        tracing::info!(address = %kops.listen, "serving kOps nodes");
    }
    server.run(stop, Some(reloader)).await;
    Ok(())
}

pub fn stop_signal() -> Result<impl Future<Output = ()>, Error> {
    let (mut terminate, mut interrupt) =
        (watch(SignalKind::terminate())?, watch(SignalKind::interrupt())?);
    // People send SIGHUP to reload, so it must not end a process that has nothing to reload.
    let _hangup = watch(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

fn watch(kind: SignalKind) -> Result<Signal, Error> {
    signal(kind).map_err(|cause| Error::Temporary(cause.to_string()))
}

pub fn start_log(config: &Config, json: bool) {
    let format = if json { LogFormat::Json } else { config.log_format };
    let level = match config.log_level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    // The level applies only to nodeproof's own logs, because below the warning level the AWS SDK
    // logs the requests that it signs.
    let filter = Targets::new()
        .with_target("nodeproof", level)
        .with_default(level.min(Level::WARN))
        // kube logs every failed attempt, whereas nodeproof reports the failure once.
        .with_target("kube", LevelFilter::OFF);
    let (registry, lines) =
        (tracing_subscriber::registry().with(filter), tracing_subscriber::fmt::layer());
    // Reporting a failed write would panic if stderr is a closed pipe.
    let lines = lines.with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    match format {
        LogFormat::Text => registry.with(lines.with_ansi(std::io::stderr().is_terminal())).init(),
        LogFormat::Json => registry.with(lines.json().flatten_event(true)).init(),
    }
}
