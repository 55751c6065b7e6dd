//! The port that kOps nodes are redirected to. It turns each request into a `Call`, and the result
//! into an HTTP status. nodeup acts only on 200 and 409; for any other status it logs the first
//! line of the body.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE};
use axum::http::{Extensions, HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use futures_util::FutureExt;
use nodeproof_decision::Refusal;
use nodeproof_kops::{MAX_REQUEST_BYTES, PATH};
use nodeproof_protocol::{AuditId, Claim, ReasonCode};
use nodeproof_providers::CallerClass;
use nodeproof_ratelimit::ConnectionPermit;
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::Shared;
use super::api::read_body;
use super::connection::{READ_TIMEOUT, speak_http};
use crate::metrics::Opening;
use crate::nodeup::Call;

/// Azure's token, the largest, is about 5 KiB.
const MAX_HEAD_BYTES: usize = 24 * 1024;

pub fn routes() -> Router {
    Router::new().route(PATH, post(bootstrap)).route("/healthz", get("ok"))
}

pub async fn serve(
    shared: Arc<Shared>,
    tcp: TcpStream,
    source: SocketAddr,
    permit: ConnectionPermit,
) {
    let (Some((kops, routes)), metrics) = (&shared.kops, &shared.verifier.audit_writer.metrics)
    else {
        return;
    };
    if permit.is_over_capacity || !shared.verifier.limits.may_connect(source.ip()) {
        return metrics.connection(Opening::OverLimit);
    }
    let _ = tcp.set_nodelay(true);
    let handshake = Box::pin(timeout(
        READ_TIMEOUT,
        TlsAcceptor::from(kops.served().pki.tls.clone()).accept(tcp),
    ));
    let Some(Some(Ok(Ok(tls)))) =
        shared.draining.run_until_cancelled(permit.lost.run_until_cancelled(handshake)).await
    else {
        return metrics.connection(Opening::HandshakeFailed);
    };
    metrics.connection(Opening::Established);
    let (mut extensions, permit) = (Extensions::new(), Arc::new(permit));
    extensions.insert((shared.clone(), source, permit.clone()));
    speak_http(Box::new(tls), routes.clone(), extensions, MAX_HEAD_BYTES, &permit).await;
}

async fn bootstrap(
    Extension((shared, source, permit)): Extension<(
        Arc<Shared>,
        SocketAddr,
        Arc<ConnectionPermit>,
    )>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let (body, began) = (read_body(body, MAX_REQUEST_BYTES).await, Instant::now());
    permit.mark_active();
    let token = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    // The call runs in its own task, so that a disconnect cannot keep an outcome out of the audit
    // log. A disconnect does end every wait, so there are never more requests than connections.
    let cancellation = shared.draining.child_token();
    let _on_hanging_up = cancellation.clone().drop_guard();
    let call = answer(
        shared.clone(),
        cancellation,
        (source, permit),
        token.unwrap_or_default().into(),
        body,
    );
    let failed =
        || ((StatusCode::INTERNAL_SERVER_ERROR, "internal error").into_response(), true, None);
    let (reply, is_held, _place) = shared.tasks.spawn(call).await.unwrap_or_else(|_| failed());
    // The delay is outside the task, so that it ends if the caller disconnects.
    if let Some((kops, _)) = shared.kops.as_ref().filter(|_| is_held) {
        shared.draining.run_until_cancelled(sleep_until(began + kops.settings.hold)).await;
    }
    ([(CONNECTION, "close")], reply).into_response()
}

/// Returns the reply, whether to delay it, and the permit of an authenticated caller.
async fn answer(
    shared: Arc<Shared>,
    cancellation: CancellationToken,
    (source, permit): (SocketAddr, Arc<ConnectionPermit>),
    token: String,
    body: Result<Bytes, Refusal>,
) -> (Response, bool, Option<OwnedSemaphorePermit>) {
    let (kops, _) = shared.kops.as_ref().expect("this listener is open");
    let mut call = Call::new(&shared.verifier, kops, &cancellation, source);
    let mut place = None;
    // Any pod on a machine may be able to authenticate as that machine. So a caller over the
    // machine's limit continues, but can still be evicted.
    let on_proven = |instance: &Claim| {
        place = shared
            .verifier
            .limits
            .proven(instance, CallerClass::Known)
            .now_or_never()
            .and_then(Result::ok);
        if place.is_some() {
            permit.keep();
        }
    };
    match async { call.serve(&token, &body?, on_proven).await }.await {
        Ok(reply) => {
            (([(CONTENT_TYPE, "application/json")], reply.to_line()).into_response(), false, place)
        }
        Err(refusal) => {
            let (audit_id, is_held) = Box::pin(call.refuse(&refusal)).await;
            (failure(&refusal, audit_id).into_response(), is_held, place)
        }
    }
}

/// Each message starts with kops-controller's own wording, which people search their logs for.
fn failure(refusal: &Refusal, audit_id: Option<AuditId>) -> (StatusCode, String) {
    let (status, words) = match (refusal, refusal.code()) {
        (Refusal::AlreadyJoined { .. }, _) => {
            return (StatusCode::CONFLICT, "node already registered".into());
        }
        (Refusal::BadRequest(problem), _) => return (StatusCode::BAD_REQUEST, problem.clone()),
        (
            _,
            ReasonCode::CallbackUnreachable
            | ReasonCode::CallbackMismatch
            | ReasonCode::CallbackIntercepted,
        ) => (StatusCode::BAD_REQUEST, "callback failed"),
        (_, ReasonCode::Unavailable) => (StatusCode::INTERNAL_SERVER_ERROR, "internal error"),
        _ => (StatusCode::FORBIDDEN, "failed to verify token"),
    };
    (
        status,
        format!(
            "{words}: nodeproof says {} (audit ID {})",
            refusal.code(),
            audit_id.as_ref().map_or("none", AuditId::as_str)
        ),
    )
}
