//! The webhook port, which the API server calls. It parses each review, passes it to `Enforcer`, and
//! returns the verdict.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::http::header::CONNECTION;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use http_body_util::BodyExt;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nodeproof_kubernetes::review::{AUTHORIZE, MUTATE_NODE, MUTATE_REQUEST, VALIDATE_NODE};
use nodeproof_ratelimit::ConnectionPermit;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::Shared;
use super::connection::READ_TIMEOUT;
use crate::enforcement::Enforcer;

/// A review can hold two objects of the largest size that the API server accepts.
const MAX_BODY_BYTES: usize = 8 << 20;
/// The access review of a kubelet's request is under 1 KiB.
const MAX_ACCESS_BYTES: usize = 64 * 1024;
/// This is longer than Go's idle timeout of 90 seconds, so that a connection is never closed just
/// as a new request is sent on it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Webhooks {
    pub settings: nodeproof_config::Webhooks,
    tls: TlsAcceptor,
    routes: Router,
}

impl Webhooks {
    pub fn new(
        settings: nodeproof_config::Webhooks,
        tls: TlsAcceptor,
        enforcer: Arc<Enforcer>,
    ) -> Self {
        type G = State<Arc<Enforcer>>;
        let routes = Router::new()
            .route(AUTHORIZE, post(authorize))
            .route(
                VALIDATE_NODE,
                post(async |enforcer: G, Json(review)| reply(enforcer.validate_node(review).await)),
            )
            .route(
                MUTATE_NODE,
                post(async |enforcer: G, Json(review)| reply(enforcer.mutate_node(review).await)),
            )
            .route(
                MUTATE_REQUEST,
                post(async |enforcer: G, Json(review)| {
                    reply(enforcer.mutate_request(review).await)
                }),
            )
            .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
            .layer(middleware::from_fn(in_time))
            .with_state(enforcer);
        Self { settings, tls, routes }
    }
}

/// The API server keeps its connections open, so each review goes to the config that is in force when
/// it arrives.
pub async fn serve(
    current: watch::Receiver<Arc<Shared>>,
    shared: Arc<Shared>,
    tcp: TcpStream,
    source: SocketAddr,
    permit: ConnectionPermit,
) {
    let Some(Webhooks { settings, tls, .. }) = &shared.webhooks else { return };
    if !settings.admits(source.ip()) {
        return shared.verifier.audit_writer.metrics.webhook_stranger();
    }
    let (tls, draining) = (tls.clone(), shared.draining.clone());
    drop(shared);
    let routes = move || {
        let shared = current.borrow();
        let allowed = shared.webhooks.as_ref().filter(|hooks| hooks.settings.admits(source.ip()));
        allowed.map_or_else(Router::new, |hooks| hooks.routes.clone())
    };
    permit.lost.run_until_cancelled(handle_connection(&draining, &tls, routes, tcp)).await;
}

async fn handle_connection(
    draining: &CancellationToken,
    tls: &TlsAcceptor,
    routes: impl Fn() -> Router,
    tcp: TcpStream,
) {
    let _ = tcp.set_nodelay(true);
    let Some(Ok(Ok(tls))) =
        draining.run_until_cancelled(timeout(READ_TIMEOUT, tls.accept(tcp))).await
    else {
        return;
    };
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    let service = service_fn(|request| TowerToHyperService::new(routes()).call(request));
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(tls), service));
    if draining.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

/// Limits the total time to read a review and answer it. No API server waits longer than this.
async fn in_time(request: Request, next: Next) -> Response {
    let late = |_| (StatusCode::REQUEST_TIMEOUT, [(CONNECTION, "close")]).into_response();
    timeout(READ_TIMEOUT, next.run(request)).await.unwrap_or_else(late)
}

/// A caller controls the size of its access review through its selectors. An HTTP error would leave
/// the outcome to the failure policy, so a review that is too large or unreadable is denied.
async fn authorize(State(enforcer): State<Arc<Enforcer>>, mut body: Body) -> Response {
    let mut kept = Vec::new();
    while let Some(Ok(frame)) = body.frame().await {
        if let Some(data) = frame.data_ref().filter(|_| kept.len() <= MAX_ACCESS_BYTES) {
            kept.extend_from_slice(data);
        }
    }
    match serde_json::from_slice(&kept).ok().filter(|_| kept.len() <= MAX_ACCESS_BYTES) {
        Some(review) => reply(enforcer.authorize(review).await),
        None => Json(enforcer.unreadable()).into_response(),
    }
}

fn reply(result: Result<Value, nodeproof_ledger::Error>) -> Response {
    match result {
        Ok(review) => Json(review).into_response(),
        Err(error) => {
            (StatusCode::SERVICE_UNAVAILABLE, format!("nodeproof: {error}")).into_response()
        }
    }
}
