//! One connection to the join port, from its first byte to its audit record. Every wait has a
//! timeout.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::Extensions;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nodeproof_protocol::attestation::ALPN;
use nodeproof_protocol::{EXPORTER_LABEL, Exporter};
use nodeproof_ratelimit::ConnectionPermit;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;

use super::Shared;
use super::api::Caller;
use super::attestation::{Connection, Sessions};
use super::monitoring::Observer;
use crate::join::Join;
use crate::metrics::Opening;

/// This applies separately to the first byte, the handshake, a request's head and its body.
pub const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// This is longer than all the waits of a legitimate join together.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(90);
/// This is the smallest buffer that hyper allows. A legitimate request head is under 200 bytes.
pub const MAX_HEAD_BYTES: usize = 8192;
/// This applies to each wait on a connection that is over a limit.
const OVERLOAD_REPLY_TIMEOUT: Duration = Duration::from_secs(1);
const LINGER: Duration = Duration::from_secs(1);
const LINGER_BYTES: u64 = 4 << 20;

pub async fn serve(
    sessions: Sessions,
    shared: Arc<Shared>,
    tcp: TcpStream,
    source: SocketAddr,
    permit: ConnectionPermit,
) {
    let (permit, metrics) = (Arc::new(permit), &shared.verifier.audit_writer.metrics);
    // The boxed futures are large and short-lived. Unboxed, they would use memory for the whole
    // life of each connection.
    let opening = Box::pin(open(&shared, tcp, source, permit.is_over_capacity));
    let opening = permit.lost.run_until_cancelled(opening);
    let Opened { mut tls, exporter, is_over_limit } =
        match shared.draining.run_until_cancelled(opening).await {
            Some(Some(Ok(opened))) => opened,
            Some(Some(Err(opening))) => return metrics.connection(opening),
            Some(None) => return metrics.connection(Opening::Evicted),
            None => return,
        };
    metrics.connection(if is_over_limit { Opening::OverLimit } else { Opening::Established });

    if tls.get_ref().1.alpn_protocol() == Some(ALPN) {
        // In a task of its own, so that a session keeps neither this config nor a join's memory.
        shared.tasks.spawn(sessions.serve(Connection {
            tls,
            exporter,
            source,
            permit,
            is_over_limit,
        }));
        return;
    }

    let join = Arc::new(Mutex::new(Join::new(shared.verifier.clone(), source, exporter)));
    let mut extensions = Extensions::new();
    extensions.insert(Caller {
        shared: shared.clone(),
        join: join.clone(),
        permit: permit.clone(),
        is_over_limit,
    });
    extensions.insert(Observer { shared: shared.clone(), sees_metrics: source.ip().is_loopback() });
    let exchange = speak_http(&mut tls, shared.routes.clone(), extensions, MAX_HEAD_BYTES, &permit);
    match is_over_limit {
        true => drop(timeout(OVERLOAD_REPLY_TIMEOUT, exchange).await),
        false => exchange.await,
    }
    // Taking the lock waits for any step that is still running.
    Box::pin(join.lock().await.close()).await;

    // Closing a socket with unread bytes sends a TCP reset, which can make the caller lose its
    // error message.
    let (mut unread, mut nowhere) = (tls.into_inner().0.take(LINGER_BYTES), tokio::io::sink());
    permit
        .lost
        .run_until_cancelled(timeout(LINGER, tokio::io::copy(&mut unread, &mut nowhere)))
        .await;
}

struct Opened {
    tls: Box<TlsStream<TcpStream>>,
    exporter: Exporter,
    /// Whether the connection is over a limit, in which case the caller is only told to retry
    /// later.
    is_over_limit: bool,
}

async fn open(
    shared: &Shared,
    tcp: TcpStream,
    source: SocketAddr,
    is_over_capacity: bool,
) -> Result<Opened, Opening> {
    let time_limit =
        |is_over_limit| if is_over_limit { OVERLOAD_REPLY_TIMEOUT } else { READ_TIMEOUT };
    let Ok(Ok(1..)) = timeout(time_limit(is_over_capacity), tcp.peek(&mut [0])).await else {
        return Err(if is_over_capacity { Opening::OverLimit } else { Opening::Empty });
    };
    // The rate limit applies only after the first byte, so that a load balancer's health checks do
    // not count against the nodes behind it.
    let limits = &shared.verifier.limits;
    let is_over_limit = is_over_capacity || !limits.may_connect(source.ip());
    if is_over_limit && !limits.may_send_overload_reply() {
        return Err(Opening::OverLimit);
    }
    let handshake = async {
        tcp.set_nodelay(true)?;
        let tls = Box::new(timeout(time_limit(is_over_limit), shared.tls.accept(tcp)).await??);
        let secret = tls.get_ref().1.export_keying_material([0; 32], EXPORTER_LABEL, None)?;
        Ok::<_, Box<dyn std::error::Error>>(Opened { tls, exporter: secret.into(), is_over_limit })
    };
    handshake.await.map_err(|cause| {
        tracing::debug!("a TLS handshake failed: {cause}");
        Opening::HandshakeFailed
    })
}

/// Serves requests until either end closes or the connection is evicted. `extensions` are added to
/// each request to identify its connection.
pub async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    routes: Router,
    extensions: Extensions,
    max_head_bytes: usize,
    permit: &ConnectionPermit,
) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|mut request: hyper::Request<_>| {
        request.extensions_mut().extend(extensions.clone());
        routes.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT).max_buf_size(max_head_bytes);
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service));
    match permit.lost.run_until_cancelled(timeout(CONNECTION_TIMEOUT, connection.as_mut())).await {
        Some(Ok(Err(cause))) => tracing::debug!("a connection failed: {cause}"),
        Some(_) => {}
        // A request that is in progress still gets a reply with the reason.
        None => {
            connection.as_mut().graceful_shutdown();
            let _ = timeout(OVERLOAD_REPLY_TIMEOUT, connection).await;
        }
    }
}
