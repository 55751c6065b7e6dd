//! The join API's routes. Each parses a request, runs a step of `Join`, and turns the result into a
//! reply.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, RETRY_AFTER};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use nodeproof_decision::Refusal;
use nodeproof_protocol::message::{Finish, Hello, Proof, REPLY_TIMEOUT, Request};
use nodeproof_protocol::printable;
use nodeproof_ratelimit::ConnectionPermit;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::Shared;
use super::connection::READ_TIMEOUT;
use crate::agent_binary;
use crate::join::{Join, by};

/// This much time is reserved to record and send a refusal, so that the agent receives the reason.
const REPLY_MARGIN: Duration = Duration::from_secs(5);

/// The state of one connection, which each of its requests can access.
#[derive(Clone)]
pub struct Caller {
    pub shared: Arc<Shared>,
    pub join: Arc<Mutex<Join>>,
    pub permit: Arc<ConnectionPermit>,
    pub is_over_limit: bool,
}

pub fn routes() -> Router {
    Router::new()
        .route(Hello::PATH, post(handle::<Hello>))
        .route(Proof::PATH, post(handle::<Proof>))
        .route(Finish::PATH, post(handle::<Finish>))
        .route(agent_binary::PATH, get(download_agent))
}

async fn download_agent(Extension(caller): Extension<Caller>) -> Response {
    let bytes = tokio::task::spawn_blocking(|| agent_binary::BYTES.clone()).await.ok().flatten();
    let reply = match bytes {
        _ if caller.is_over_limit => StatusCode::TOO_MANY_REQUESTS.into_response(),
        Some(bytes) => bytes.into_response(),
        None => StatusCode::NOT_FOUND.into_response(),
    };
    ([(CONNECTION, "close")], reply).into_response()
}

trait Step: Request<Reply: Send> + Send + 'static {
    fn take(
        self,
        join: &mut Join,
        caller: &Caller,
        deadline: Instant,
    ) -> impl Future<Output = Result<Self::Reply, Refusal>> + Send;
}

impl Step for Hello {
    async fn take(
        self,
        join: &mut Join,
        caller: &Caller,
        _: Instant,
    ) -> Result<Self::Reply, Refusal> {
        if caller.is_over_limit {
            return Err(Refusal::RateLimited(
                "there are too many connections, or too many from its source".into(),
            ));
        }
        join.hello(self).await
    }
}

impl Step for Proof {
    async fn take(
        self,
        join: &mut Join,
        Caller { permit, shared, .. }: &Caller,
        deadline: Instant,
    ) -> Result<Self::Reply, Refusal> {
        permit.mark_active();
        let ended = permit.lost.run_until_cancelled(pin!(by(deadline, join.claim(self)))).await;
        if matches!(ended, Some(Ok(_))) && join.is_proven() {
            permit.keep();
        }
        match ended {
            Some(ended) => ended,
            None if shared.stopping.is_cancelled() => {
                Err(Refusal::Unavailable("the verifier is shutting down".into()))
            }
            None => Err(Refusal::RateLimited(
                "too many connections, and this source has the most".into(),
            )),
        }
    }
}

impl Step for Finish {
    async fn take(
        self,
        join: &mut Join,
        _: &Caller,
        deadline: Instant,
    ) -> Result<Self::Reply, Refusal> {
        join.finish(self, deadline).await
    }
}

async fn handle<S: Step>(Extension(caller): Extension<Caller>, body: Body) -> Response {
    let deadline = Instant::now() + REPLY_TIMEOUT - REPLY_MARGIN;
    let limit = caller.join.lock().await.max_request_bytes();
    // The request is boxed, because otherwise each future that it passes through would reserve
    // memory for it.
    let request = read::<S>(body, limit).await.map(Box::new);
    let (mut join, tasks) = (caller.join.clone().lock_owned().await, caller.shared.tasks.clone());
    // The step runs in its own task, so that a disconnect cannot keep an outcome out of the audit
    // log.
    let step = tasks.spawn(async move {
        match async { request?.take(&mut join, &caller, deadline).await }.await {
            Ok(reply) => Json(reply).into_response(),
            Err(refusal) => {
                let status = StatusCode::from_u16(refusal.code().http_status());
                let (status, refused) = (
                    status.unwrap_or(StatusCode::FORBIDDEN),
                    Box::pin(join.refuse(&refusal)).await,
                );
                let pause = refused.retry_after.map(|seconds| [(RETRY_AFTER, seconds.to_string())]);
                (status, [(CONNECTION, "close")], pause, Json(refused)).into_response()
            }
        }
    });
    step.await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

async fn read<R: Request>(body: Body, limit: usize) -> Result<R, Refusal> {
    serde_json::from_slice(&read_body(body, limit).await?).map_err(|cause| {
        Refusal::BadRequest(format!("in {}, {}", R::PATH, printable(&cause.to_string())))
    })
}

pub async fn read_body(body: Body, limit: usize) -> Result<axum::body::Bytes, Refusal> {
    let too_large = || Refusal::BadRequest(format!("the body is over {limit} bytes"));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let whole = Limited::new(body, limit).collect();
    match tokio::time::timeout(READ_TIMEOUT, whole).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(cause)) if cause.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(cause)) => Err(Refusal::Incomplete(format!("the body broke off: {cause}"))),
        Err(_) => Err(Refusal::Incomplete(format!("no whole body in {READ_TIMEOUT:?}"))),
    }
}
