//! One connection to the join port, from its first byte to its audit record. Every wait has an end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::Extensions;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nodeproof_protocol::{EXPORTER_LABEL, Exporter};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;

use super::Shared;
use super::api::Caller;
use super::monitoring::Observer;
use crate::join::Join;
use crate::metrics::Opening;

/// For each of the first byte, the handshake, a request's head and its body.
pub const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// More than all the waits of an honest join together.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(90);
/// hyper's least. An honest head is under 200 bytes.
pub const MAX_HEAD_BYTES: usize = 8192;
const LINGER: Duration = Duration::from_secs(1);
const LINGER_BYTES: u64 = 4 << 20;

pub async fn serve(shared: Arc<Shared>, tcp: TcpStream, source: SocketAddr) {
    let metrics = &shared.verifier.journal.metrics;
    let (mut tls, exporter) = match shared.draining.run_until_cancelled(open(&shared, tcp)).await {
        Some(Ok(opened)) => opened,
        Some(Err(opening)) => return metrics.connection(opening),
        None => return,
    };
    metrics.connection(Opening::Established);

    let join = Arc::new(Mutex::new(Join::new(shared.verifier.clone(), source, exporter)));
    let mut extensions = Extensions::new();
    extensions.insert(Caller { shared: shared.clone(), join: join.clone() });
    extensions.insert(Observer { shared: shared.clone(), sees_metrics: source.ip().is_loopback() });
    let exchange = speak_http(&mut tls, shared.routes.clone(), extensions, MAX_HEAD_BYTES);
    shared.stopping.run_until_cancelled(exchange).await;
    // Waits for a step that is still running.
    join.lock().await.close().await;

    // Closing with unread bytes sends a reset, which can cost the caller its error message.
    let mut unread = tls.into_inner().0.take(LINGER_BYTES);
    let _ = timeout(LINGER, tokio::io::copy(&mut unread, &mut tokio::io::sink())).await;
}

async fn open(
    shared: &Shared,
    tcp: TcpStream,
) -> Result<(TlsStream<TcpStream>, Exporter), Opening> {
    let Ok(Ok(1..)) = timeout(READ_TIMEOUT, tcp.peek(&mut [0])).await else {
        return Err(Opening::Empty);
    };
    let handshake = async {
        tcp.set_nodelay(true)?;
        let tls = timeout(READ_TIMEOUT, shared.tls.accept(tcp)).await??;
        let secret = tls.get_ref().1.export_keying_material([0; 32], EXPORTER_LABEL, None)?;
        Ok::<_, Box<dyn std::error::Error>>((tls, secret.into()))
    };
    handshake.await.map_err(|cause| {
        tracing::debug!("a TLS handshake failed: {cause}");
        Opening::HandshakeFailed
    })
}

/// Serves requests until either end closes. `extensions` tell each whose connection it is on.
pub async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    routes: Router,
    extensions: Extensions,
    max_head_bytes: usize,
) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|mut request: hyper::Request<_>| {
        request.extensions_mut().extend(extensions.clone());
        routes.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT).max_buf_size(max_head_bytes);
    let connection = http.serve_connection(TokioIo::new(stream), service);
    if let Ok(Err(cause)) = timeout(CONNECTION_TIMEOUT, connection).await {
        tracing::debug!("a connection failed: {cause}");
    }
}
