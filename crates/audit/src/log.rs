//! The log uses group commit: records that are queued at the same time share one write and one
//! fsync.

use std::sync::{Arc, Mutex, PoisonError};

use jiff::Timestamp;
use nodeproof_protocol::{AuditId, Fingerprint};
use tokio::sync::{mpsc, oneshot, watch};

use crate::{Chain, Event, Head};

/// Once this many records are queued, further callers wait. That provides back-pressure.
const QUEUE: usize = 1024;

#[derive(Debug, Clone, thiserror::Error)]
#[error("{cause}")]
pub struct Failure {
    cause: String,
    pub is_disk_full: bool,
}

/// A handle to the thread that writes one chain. The thread ends when the last handle is dropped.
#[derive(Clone)]
pub struct Log {
    queue: mpsc::Sender<Job>,
    shared: Arc<Shared>,
    /// The policy that this handle's records name, instead of the chain's.
    policy: Option<Fingerprint>,
}

struct Shared {
    chain: Mutex<Chain>,
    /// The status is outside the chain's mutex, so that reading it never waits for the disk.
    status: watch::Sender<Status>,
}

struct Job {
    record: (AuditId, Event),
    policy: Option<Fingerprint>,
    done: oneshot::Sender<Result<(), Failure>>,
}

struct Status {
    head: Head,
    failure: Option<Failure>,
}

impl Log {
    pub fn start(chain: Chain) -> Self {
        let (queue, jobs) = mpsc::channel(QUEUE);
        let status = watch::Sender::new(Status { head: chain.head().clone(), failure: None });
        let shared = Arc::new(Shared { chain: chain.into(), status });
        let writer = shared.clone();
        std::thread::spawn(move || writer.write(jobs));
        Self { queue, shared, policy: None }
    }

    /// Returns a handle whose records name `policy`, even after the chain has moved on to another.
    #[must_use]
    pub fn under(&self, policy: Fingerprint) -> Self {
        Self { policy: Some(policy), ..self.clone() }
    }

    /// Returns once the record is on disk.
    pub async fn append(&self, id: AuditId, event: Event) -> Result<AuditId, Failure> {
        let ended =
            || Failure { cause: "the audit log's writer has ended".into(), is_disk_full: false };
        let (done, result) = oneshot::channel();
        self.queue
            .send(Job { record: (id.clone(), event), policy: self.policy, done })
            .await
            .map_err(|_| ended())?;
        result.await.map_err(|_| ended())??;
        Ok(id)
    }

    /// Runs `work` with the chain locked. This blocks, and no record is written until `work`
    /// returns.
    pub fn with_chain<T>(&self, work: impl FnOnce(&mut Chain) -> T) -> T {
        self.shared.with_chain(work)
    }

    /// Returns the position of the latest durable record.
    pub fn head(&self) -> Head {
        self.shared.status.borrow().head.clone()
    }

    /// Returns the error of the latest write, if that write failed.
    pub fn failure(&self) -> Option<Failure> {
        self.shared.status.borrow().failure.clone()
    }
}

impl Shared {
    fn write(&self, mut jobs: mpsc::Receiver<Job>) {
        let mut batch = Vec::new();
        while jobs.blocking_recv_many(&mut batch, QUEUE) > 0 {
            while let Some(policy) = batch.first().map(|job| job.policy) {
                let alike = batch.iter().take_while(|job| job.policy == policy).count();
                self.write_under(policy, batch.drain(..alike));
            }
        }
    }

    fn write_under(&self, policy: Option<Fingerprint>, jobs: impl Iterator<Item = Job>) {
        let (records, waiting): (Vec<_>, Vec<_>) = jobs.map(|job| (job.record, job.done)).unzip();
        let result = self.with_chain(|chain| {
            let current = chain.set_policy(None);
            chain.set_policy(policy.or(current));
            let result = chain.append(&records, Timestamp::now());
            chain.set_policy(current);
            result
        });
        let result = result.map_err(|error| Failure {
            cause: error.to_string(),
            is_disk_full: error.is_disk_full(),
        });
        self.status.send_modify(|status| status.failure = result.clone().err());
        for done in waiting {
            // The send fails only if the caller has stopped waiting.
            let _ = done.send(result.clone());
        }
    }

    fn with_chain<T>(&self, work: impl FnOnce(&mut Chain) -> T) -> T {
        let mut chain = self.chain.lock().unwrap_or_else(PoisonError::into_inner);
        let result = work(&mut chain);
        self.status.send_modify(|status| status.head = chain.head().clone());
        result
    }
}
