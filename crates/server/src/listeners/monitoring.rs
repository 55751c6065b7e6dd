//! Serves `/healthz`, `/readyz` and `/metrics` on the join port, and over plain HTTP on a separate
//! port.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::http::header::{CONNECTION, CONTENT_TYPE};
use axum::http::{Extensions, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use nodeproof_ratelimit::ConnectionPermit;
use tokio::net::TcpStream;

use super::Shared;
use super::connection::{MAX_HEAD_BYTES, speak_http};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Clone)]
pub struct Observer {
    pub shared: Arc<Shared>,
    /// Whether the caller may read the metrics. Every pod can reach the join port, and the metrics
    /// would show an attacker what was detected.
    pub sees_metrics: bool,
}

pub fn routes() -> Router {
    Router::new()
        .route("/healthz", get(async || last(StatusCode::OK, "ok")))
        .route("/readyz", get(readyz))
        .route("/metrics", get(metrics))
        .fallback(async || last(StatusCode::NOT_FOUND, "no such route"))
}

pub async fn serve(shared: Arc<Shared>, tcp: TcpStream, _: SocketAddr, permit: ConnectionPermit) {
    let mut extensions = Extensions::new();
    extensions.insert(Observer { shared: shared.clone(), sees_metrics: true });
    speak_http(tcp, routes(), extensions, MAX_HEAD_BYTES, &permit).await;
}

async fn readyz(Extension(Observer { shared, .. }): Extension<Observer>) -> Response {
    let running = if shared.draining.is_cancelled() { Err("shutting down") } else { Ok(()) };
    match running.and(shared.verifier.check_ready().await) {
        Ok(()) => last(StatusCode::OK, "ok"),
        Err(problem) => last(StatusCode::SERVICE_UNAVAILABLE, problem),
    }
}

async fn metrics(Extension(observer): Extension<Observer>) -> Response {
    if !observer.sees_metrics {
        return last(StatusCode::NOT_FOUND, "metrics are on loopback, and on monitoring.listen");
    }
    let audit_writer = &observer.shared.verifier.audit_writer;
    let headers = [(CONNECTION, "close"), (CONTENT_TYPE, OPEN_METRICS)];
    (headers, audit_writer.metrics.render(&audit_writer.head())).into_response()
}

/// Builds a reply that closes the connection, so that a probe does not hold a connection permit
/// that a join could use.
fn last(status: StatusCode, text: &str) -> Response {
    (status, [(CONNECTION, "close")], format!("{text}\n")).into_response()
}
