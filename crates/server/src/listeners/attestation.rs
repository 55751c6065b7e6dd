//! Reads and writes the messages of one session of continuous attestation. Every wait has a timeout.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use nodeproof_protocol::Exporter;
use nodeproof_protocol::attestation::{MAX_ANSWER_BYTES, MAX_SMALL_BYTES, Reply};
use nodeproof_ratelimit::ConnectionPermit;
use nodeproof_system::frames;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;

use super::shared::Shared;
use crate::attestation::{Attester, Ended};

/// This applies to sending or receiving one message.
const TIMEOUT: Duration = Duration::from_secs(10);

/// A slow TPM that other programs use too needs a few seconds for a quote.
const QUOTE_TIMEOUT: Duration = Duration::from_secs(30);

/// What all sessions share.
#[derive(Clone)]
pub struct Sessions {
    pub current: watch::Receiver<Arc<Shared>>,
    /// Sessions may take only some of the connections, so that joins always find one.
    pub permits: Arc<Semaphore>,
}

pub struct Connection {
    pub tls: Box<TlsStream<TcpStream>>,
    pub exporter: Exporter,
    pub source: SocketAddr,
    pub permit: Arc<ConnectionPermit>,
    pub is_over_limit: bool,
}

enum Stop {
    Declined(Ended),
    Lost,
}

impl Sessions {
    pub async fn serve(self, mut connection: Connection) {
        let metrics = self.shared().verifier.audit_writer.metrics.clone();
        metrics.attestation_sessions(1);
        let Err(stop) = self.attest(&mut connection).await;
        metrics.attestation_sessions(-1);
        if let Stop::Declined(Ended(declined)) = stop {
            let _is_leaving =
                timeout(TIMEOUT, frames::write(&mut connection.tls, &Reply::Declined(declined)))
                    .await;
        }
    }

    async fn attest(&self, connection: &mut Connection) -> Result<std::convert::Infallible, Stop> {
        let Connection { tls, exporter, source, permit, is_over_limit } = connection;
        let draining = self.shared().draining.child_token();
        let open = within(TIMEOUT, &permit.lost, frames::read(tls, MAX_SMALL_BYTES)).await?;
        if *is_over_limit {
            return Err(Ended::busy("the verifier has too many connections").into());
        }
        let mut attester =
            Box::pin(Attester::open(&self.shared().verifier, open, exporter, *source)).await?;
        let _session = self.permits.try_acquire().map_err(|_| {
            Ended::busy("the verifier has too many sessions; raise its limit of open files")
        })?;
        permit.keep();
        let limits = self.shared().verifier.limits.clone();
        loop {
            let challenge = draining
                .run_until_cancelled(attester.challenge(&self.shared().verifier))
                .await
                .ok_or(Stop::Lost)??;
            let _turn = match challenge.wants_event_log {
                true => draining
                    .run_until_cancelled(limits.attestation.whole_turn())
                    .await
                    .ok_or(Stop::Lost)?,
                false => None,
            };
            let wait = Duration::from_millis(challenge.wait_ms.into());
            within(TIMEOUT, &draining, frames::write(tls, &Reply::Challenge(challenge))).await?;
            let due = Instant::now() + wait;
            let length =
                within(wait + QUOTE_TIMEOUT, &draining, frames::read_length(tls, MAX_ANSWER_BYTES))
                    .await?;
            // An agent that answers early gains nothing.
            let turn = async {
                if Instant::now() < due {
                    sleep_until(due).await;
                }
                limits.attestation.memory(length).await
            };
            let memory = draining.run_until_cancelled(turn).await.ok_or(Stop::Lost)?;
            let answer = within(TIMEOUT, &draining, frames::read_body(tls, length)).await?;
            Box::pin(attester.check(&self.shared().verifier, answer, memory.is_some())).await?;
        }
    }

    fn shared(&self) -> Arc<Shared> {
        self.current.borrow().clone()
    }
}

async fn within<T>(
    limit: Duration,
    until: &CancellationToken,
    step: impl Future<Output = io::Result<T>>,
) -> Result<T, Stop> {
    match until.run_until_cancelled(timeout(limit, step)).await {
        Some(Ok(Ok(done))) => Ok(done),
        Some(Ok(Err(cause))) => {
            tracing::debug!("a session of continuous attestation failed: {cause}");
            Err(Stop::Lost)
        }
        Some(Err(_)) | None => Err(Stop::Lost),
    }
}

impl From<Ended> for Stop {
    fn from(ended: Ended) -> Self {
        Self::Declined(ended)
    }
}
