//! The listeners, and the order in which the verifier starts and stops.

mod api;
mod connection;
mod kops;
mod monitoring;

mod webhooks;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures_util::future::OptionFuture;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nodeproof_config::Config;
use nodeproof_pki::Authorities;
use nodeproof_ratelimit::{ConnectionLimiter, ConnectionPermit};
use nodeproof_system::socket::listen;
use nodeproof_system::{Clock, Error};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::webhooks::Webhooks;
use crate::kops::{Kops, warn_of_expiry};
use crate::metrics::Opening;
use crate::verifier::Verifier;
use crate::{background, enforcement};

/// Joins in progress get this long after SIGTERM. Those that need longer are told to retry.
const GRACE: Duration = Duration::from_secs(5);
/// This is four times the size of the largest cluster that Kubernetes supports.
const MAX_CONNECTIONS: u64 = 20_000;
const MAX_MONITORING_CONNECTIONS: usize = 16;
/// A legitimate caller sends its claim within this time, unless the verifier is too busy to accept
/// more connections anyway.
const STALLED: Duration = Duration::from_secs(3);
/// The API server opens one connection for each review in progress.
const MAX_WEBHOOK_CONNECTIONS: usize = 4096;
/// These file descriptors are reserved for the ledger, the audit log, cloud calls and monitoring.
const RESERVED_FILES: u64 = 64;

pub struct Server {
    pub address: SocketAddr,
    joins: TcpListener,
    monitoring: Option<TcpListener>,
    webhooks: Option<TcpListener>,
    nodeup: Option<TcpListener>,
    shared: Arc<Shared>,
}

struct Shared {
    verifier: Arc<Verifier>,
    tls: TlsAcceptor,
    routes: Router,
    webhooks: Option<Webhooks>,
    kops: Option<(Kops, Router)>,
    /// Every task that may still write an audit record.
    tasks: TaskTracker,
    /// This is cancelled when the verifier stops accepting connections.
    draining: CancellationToken,
    /// This is cancelled when the grace period ends.
    stopping: CancellationToken,
}

impl Server {
    pub async fn start(config: &Config, clock: Clock) -> Result<Self, Error> {
        enforcement::credential::Credential::of(config).create_file();
        let cluster = enforcement::connect(config).await?;
        let authorities = loop {
            match Authorities::load(config, cluster.as_ref()).await {
                // The join CA is in a Secret, and the API server may still be starting.
                Err(Error::Temporary(cause)) => tracing::warn!("waiting for the join CA: {cause}"),
                result => break result?,
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        };
        let tls_for = |name| {
            nodeproof_pki::server_config(authorities.join.clone(), name, config.validity)
                .map_err(|problem| Error::Usage(format!("the join CA: {problem}")))
        };
        let tls = tls_for(config.policy.cluster.verifier_name())?;
        let hooks = config.kubernetes.as_ref().and_then(|kubernetes| kubernetes.webhooks.clone());
        let hook_tls =
            hooks.as_ref().map(|hooks| tls_for(hooks.address.ip().to_string())).transpose()?;
        let webhooks = hooks
            .as_ref()
            .map(|hooks| bind(hooks.listen))
            .transpose()?
            .map(|(listener, _)| listener);
        let kops = Kops::open(config).await?;
        let nodeup = kops
            .as_ref()
            .map(|kops| bind(kops.settings.listen))
            .transpose()?
            .map(|(listener, _)| listener);
        let (joins, address) = bind(config.listen)?;
        let monitoring = config.monitoring.map(bind).transpose()?.map(|(listener, _)| listener);
        let verifier = Verifier::start(config, address.port(), authorities, cluster, clock).await?;
        let hooks = hooks.zip(hook_tls).zip(verifier.enforcer.clone());
        let shared = Shared {
            webhooks: hooks
                .map(|((settings, tls), enforcer)| Webhooks::new(settings, tls.into(), enforcer)),
            kops: kops.map(|kops| (kops, self::kops::routes())),
            verifier: verifier.into(),
            tls: tls.into(),
            routes: api::routes().merge(monitoring::routes()),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
        };
        Ok(Self { address, joins, monitoring, webhooks, nodeup, shared: shared.into() })
    }

    /// Returns once `stop` has completed and every join is in the audit log.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let Self { joins, monitoring, webhooks, nodeup, shared, .. } = self;
        let Shared { verifier, tasks, draining, stopping, .. } = &*shared;
        let limit = (connection_limit() / if nodeup.is_some() { 2 } else { 1 }).max(1);
        let connections = |size| ConnectionLimiter::new(size, STALLED);
        let serve_joins = accept(joins, connections(limit), draining, &shared, connection::serve);
        let serve_nodeup = async {
            if let Some(listener) = nodeup {
                let follow = shared
                    .kops
                    .as_ref()
                    .zip(verifier.enforcer.as_ref())
                    .map(|((kops, _), enforcer)| kops.follow_controller(&enforcer.cluster));
                let warn = draining.run_until_cancelled(async {
                    tokio::join!(warn_of_expiry(verifier), OptionFuture::from(follow))
                });
                tokio::join!(
                    accept(listener, connections(limit), draining, &shared, kops::serve),
                    warn
                );
            }
        };
        let serve_monitoring = async {
            if let Some(listener) = monitoring {
                // At the limit, a new connection always evicts the oldest. Otherwise any pod could
                // block the liveness probe and get the verifier restarted.
                let connections =
                    ConnectionLimiter::new(MAX_MONITORING_CONNECTIONS, Duration::ZERO);
                accept(listener, connections, stopping, &shared, monitoring::serve).await;
            }
        };
        let serve_webhooks = async {
            if let Some(listener) = webhooks {
                // Any local process can connect, so at the limit a new connection always evicts the
                // oldest.
                let connections =
                    ConnectionLimiter::new(MAX_WEBHOOK_CONNECTIONS.min(limit), Duration::ZERO);
                accept(listener, connections, draining, &shared, webhooks::serve).await;
            }
        };
        let shut_down = async {
            stop.await;
            draining.cancel();
            tasks.close();
            let _ = tokio::time::timeout(GRACE, tasks.wait()).await;
            stopping.cancel();
        };
        // In a task of its own, so that a pass over a fleet does not delay the accept loops.
        let tasks_in_background = tokio::spawn({
            let (verifier, stopping) = (verifier.clone(), stopping.clone());
            async move { background::run(&verifier, &stopping).await }
        });
        let tasks_in_background = async {
            tasks_in_background
                .await
                .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
        };
        tokio::join!(
            serve_joins,
            serve_nodeup,
            serve_monitoring,
            serve_webhooks,
            tasks_in_background,
            shut_down
        );
        tasks.wait().await;
        background::stop(verifier).await;
    }
}

async fn accept<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    connections: Arc<ConnectionLimiter>,
    until: &CancellationToken,
    shared: &Arc<Shared>,
    serve: fn(Arc<Shared>, TcpStream, SocketAddr, ConnectionPermit) -> F,
) {
    let mut is_failing = false;
    while let Some(accepted) = until.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, peer)) => {
                // An IPv4 caller gets the same address whether the listener is IPv4 or IPv6.
                let source = SocketAddr::new(peer.ip().to_canonical(), peer.port());
                match connections.enter(source.ip().into(), &shared.stopping) {
                    Some(permit) => {
                        drop(shared.tasks.spawn(serve(shared.clone(), stream, source, permit)))
                    }
                    None => shared.verifier.audit_writer.metrics.connection(Opening::OverLimit),
                }
                is_failing = false;
            }
            Err(cause) => {
                if !std::mem::replace(&mut is_failing, true) {
                    tracing::error!("cannot accept a connection: {cause}");
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

fn bind(address: SocketAddr) -> Result<(TcpListener, SocketAddr), Error> {
    let listener = listen(address).or_else(|cause| {
        // `[::]` means all addresses, so it falls back to IPv4 on a host that has IPv6 disabled.
        if address.ip() == Ipv6Addr::UNSPECIFIED && cause.kind() != ErrorKind::AddrInUse {
            return listen((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        Err(cause)
    });
    listener.and_then(|listener| listener.local_addr().map(|at| (listener, at))).map_err(|cause| {
        Error::Usage(format!("cannot listen on {address}: {cause}. Free it, or change `listen`"))
    })
}

/// Raises the open file limit and derives the connection limit from it. A join needs two file
/// descriptors: one for the agent's connection, and one for the callback.
fn connection_limit() -> usize {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024));
    let files = setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
    (files.saturating_sub(RESERVED_FILES) / 2).clamp(1, MAX_CONNECTIONS) as usize
}
