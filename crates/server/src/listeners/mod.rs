//! The listeners, and the order in which the verifier starts and stops.

mod api;
mod attestation;
mod connection;
mod kops;
mod monitoring;
mod reload;
mod shared;

mod webhooks;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nodeproof_config::Config;
use nodeproof_pki::Authorities;
use nodeproof_ratelimit::{ConnectionLimiter, ConnectionPermit};
use nodeproof_system::socket::listen;
use nodeproof_system::{Clock, Error};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub use self::reload::Reloader;
use self::shared::{Current, ListenerSettings, Shared};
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
    current: Current,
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
        let listeners = ListenerSettings::open(config, &authorities).await?;
        let bind_if = |address: Option<SocketAddr>| {
            address.map(|address| Ok::<_, Error>(bind(address)?.0)).transpose()
        };
        let webhooks = bind_if(
            config.kubernetes.as_ref().and_then(|section| Some(section.webhooks.as_ref()?.listen)),
        )?;
        let nodeup = bind_if(config.kops.as_ref().map(|kops| kops.listen))?;
        let (joins, address) = bind(config.listen)?;
        let monitoring = bind_if(config.monitoring)?;
        let verifier = Verifier::start(config, address.port(), authorities, cluster, clock).await?;
        let current = Current::new(Shared::new(listeners, verifier, None).into());
        Ok(Self { address, joins, monitoring, webhooks, nodeup, current })
    }

    /// Returns once `stop` has completed and every join is in the audit log.
    pub async fn run(self, stop: impl Future<Output = ()>, reloader: Option<Reloader>) {
        let Self { joins, monitoring, webhooks, nodeup, current, .. } = self;
        let (tasks, draining, stopping) = {
            let Shared { tasks, draining, stopping, .. } = &**current.borrow();
            (tasks.clone(), draining.clone(), stopping.clone())
        };
        let (draining, stopping) = (&draining, &stopping);
        let limit = (connection_limit() / if nodeup.is_some() { 2 } else { 1 }).max(1);
        let connections = |size| ConnectionLimiter::new(size, STALLED);
        let sessions = attestation::Sessions {
            current: current.subscribe(),
            permits: Semaphore::new(limit * 3 / 4).into(),
        };
        let serve_joins =
            accept(joins, connections(limit), draining, &current, |shared, tcp, source, permit| {
                connection::serve(sessions.clone(), shared, tcp, source, permit)
            });
        let serve_nodeup = async {
            if let Some(listener) = nodeup {
                accept(listener, connections(limit), draining, &current, kops::serve).await;
            }
        };
        let serve_monitoring = async {
            if let Some(listener) = monitoring {
                // At the limit, a new connection always evicts the oldest. Otherwise any pod could
                // block the liveness probe and get the verifier restarted.
                let connections =
                    ConnectionLimiter::new(MAX_MONITORING_CONNECTIONS, Duration::ZERO);
                accept(listener, connections, stopping, &current, monitoring::serve).await;
            }
        };
        let serve_webhooks = async {
            if let Some(listener) = webhooks {
                // Any local process can connect, so at the limit a new connection always evicts the
                // oldest.
                let connections =
                    ConnectionLimiter::new(MAX_WEBHOOK_CONNECTIONS.min(limit), Duration::ZERO);
                let serve = |shared, tcp, source, permit| {
                    webhooks::serve(current.subscribe(), shared, tcp, source, permit)
                };
                accept(listener, connections, draining, &current, serve).await;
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
            let (current, draining, stopping) =
                (current.clone(), draining.clone(), stopping.clone());
            async move {
                // These futures are boxed, or moving them would overflow a worker thread's stack.
                let reload =
                    OptionFuture::from(reloader.map(|reloader| Box::pin(reloader.run(&current))));
                tokio::join!(
                    Box::pin(shared::run_background(&current, &stopping)),
                    draining.run_until_cancelled(reload)
                );
            }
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
        let last = current.borrow().clone();
        background::stop(&last.verifier).await;
    }
}

async fn accept<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    connections: Arc<ConnectionLimiter>,
    until: &CancellationToken,
    current: &Current,
    serve: impl Fn(Arc<Shared>, TcpStream, SocketAddr, ConnectionPermit) -> F,
) {
    let mut is_failing = false;
    while let Some(accepted) = until.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, peer)) => {
                // An IPv4 caller gets the same address whether the listener is IPv4 or IPv6.
                let source = SocketAddr::new(peer.ip().to_canonical(), peer.port());
                let shared = current.borrow().clone();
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
