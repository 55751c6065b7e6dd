//! Detects that the ledger is older than this verifier's own audit log, and brings it up to date.
//!
//! The ledger keeps the head of each audit chain. A head advances only once the ledger has every
//! change up to it. So every change that a restore undoes is in the audit log, after the heads in
//! the restored ledger.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use nodeproof_audit::{Checkpoint, Event, PublicKey, Role, SignedChain, Signer, Sources};
use nodeproof_config::Config;
use nodeproof_ledger::Ledger;
use nodeproof_ledger::write::Records;
use nodeproof_system::{Clock, Error, LastError};
use tokio::sync::Mutex;

use super::{Applied, History};
use crate::audit::{AuditWriter, blocking};

const POLL: Duration = Duration::from_secs(1);
/// A verifier stores the head of a new chain well within this time.
const NEW_CHAIN: Duration = Duration::from_secs(60);
const NEVER: u64 = u64::MAX;

pub struct Recovery {
    log: Mutex<OwnLog>,
    ledger: Arc<dyn Ledger>,
    audit_writer: Arc<AuditWriter>,
    /// This is the ledger's epoch at the time when the ledger was last brought up to date.
    epoch: AtomicU64,
    catching_up: Mutex<()>,
}

/// Gives access to the chains in this verifier's audit directory.
#[derive(Clone)]
pub struct OwnLog {
    directory: PathBuf,
    public_keys: PathBuf,

    empty: History,
}

impl Recovery {
    pub fn new(
        config: &Config,
        ledger: Arc<dyn Ledger>,
        audit_writer: Arc<AuditWriter>,
        clock: Clock,
    ) -> Self {
        Self {
            log: OwnLog::of(config, clock).into(),
            ledger,
            audit_writer,
            epoch: NEVER.into(),
            catching_up: Mutex::default(),
        }
    }

    /// Registrations are rebuilt under the policy in force.
    pub async fn follow(&self, config: &Config, clock: Clock) {
        *self.log.lock().await = OwnLog::of(config, clock);
    }

    /// Runs `read` on an up-to-date ledger. If the ledger may have been restored, this catches up
    /// and reads again.
    pub async fn read<T, F: Future<Output = Result<T, nodeproof_ledger::Error>>>(
        &self,
        read: impl Fn() -> F,
    ) -> Result<T, Error> {
        for _ in 0..super::TRIES {
            let caught_up = self.epoch.load(Ordering::Acquire);
            let (value, epoch) = tokio::join!(biased; read(), self.ledger.epoch());
            if epoch? == caught_up {
                return Ok(value?);
            }
            self.catch_up().await?;
        }
        Err(nodeproof_ledger::Error::Conflict.into())
    }

    /// Catches up although the ledger itself has shown no sign of a restore.
    pub async fn apply_log(&self) -> Result<(), Error> {
        self.catch_up_if(true).await
    }

    /// Does nothing unless the ledger may have been restored since the last call.
    pub async fn catch_up(&self) -> Result<(), Error> {
        self.catch_up_if(false).await
    }

    async fn catch_up_if(&self, is_forced: bool) -> Result<(), Error> {
        let _alone = self.catching_up.lock().await;
        let epoch = self.ledger.epoch().await?;
        if !is_forced && epoch == self.epoch.load(Ordering::Acquire) {
            return Ok(());
        }
        let history = self.log.lock().await.changes_after_checkpoints(&*self.ledger).await?;
        if !history.entries.is_empty()
            && let records @ 1.. = history.write(&*self.ledger, &Records::new()).await?
        {
            tracing::warn!(
                records,
                "the ledger was older than the audit log; brought it up to date"
            );
            self.audit_writer
                .note(Event::LedgerRestored { by: None, records, gaps: Vec::new() })
                .await;
        }
        self.epoch.store(epoch, Ordering::Release);
        Ok(())
    }

    /// Keeps catching up in the background for the webhooks and the controllers, which, unlike
    /// joins, do not wait for an up-to-date ledger.
    pub async fn run(&self) {
        let mut last_error = LastError::default();
        loop {
            if let Some(problem) = last_error.if_new(self.catch_up().await) {
                tracing::warn!("no join can pass: {problem}");
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

impl OwnLog {
    pub fn of(config: &Config, clock: Clock) -> Self {
        Self {
            directory: config.paths.audit.clone(),
            public_keys: Signer::public_path(&config.paths.audit_key),

            empty: History::new(config, clock),
        }
    }

    /// Returns the changes that the ledger may lack. Fails if the audit log no longer has them all.
    pub async fn changes_after_checkpoints(&self, ledger: &dyn Ledger) -> Result<History, Error> {
        if !self.directory.is_dir() || !self.public_keys.exists() {
            return Ok(self.empty.clone());
        }
        let mut heads = BTreeMap::new();
        for chain in Sources::directory(&self.directory).chains()?.into_keys() {
            heads.extend(ledger.checkpoint(&chain).await?.value.map(|head| (chain, head)));
        }
        let own = self.clone();
        // Another replica may have made the ledger empty on purpose, which only its date shows.
        // Kubernetes rounds that down to the second.
        let created_at = if heads.is_empty() { ledger.created_at().await? } else { None };
        let created_at = created_at.map(|at| at + Duration::from_secs(1));
        let history = blocking(move || own.read(&heads, created_at)).await?;
        match history.gaps.first() {
            None => Ok(history),
            Some(gap) => Err(Error::Usage(format!(
                "the ledger is older than the audit log, in which {gap}. Run `nodeproof ledger restore`"
            ))),
        }
    }

    fn read(
        &self,
        heads: &BTreeMap<String, Checkpoint>,
        created_at: Option<Timestamp>,
    ) -> Result<History, Error> {
        let mut history = self.empty.clone();
        let (keys, files) = (
            PublicKey::read_all(&self.public_keys)?,
            Sources::directory(&self.directory).chains()?,
        );
        let chains = Vec::from_iter(files.iter().filter_map(|(name, files)| {
            Some(SignedChain { name, files, key: keys.iter().find(|key| key.owns(name))? })
        }));
        let now = history.clock.now();
        let made_at = made_at(&chains, heads, now)?.max(created_at);
        // A verifier catches up with every chain before it stores its own head.
        let served = heads.values().filter(|head| Role::Verifier.writes(&head.head.chain));
        let served = served.map(|head| head.time).filter(|at| *at <= now).max();
        for chain in &chains {
            let head = heads.get(chain.name);
            let has_its_head_kept = head.is_some() && Some(chain.key) == keys.last();
            let served = served.filter(|_| !has_its_head_kept).map(|at| at - NEW_CHAIN);
            let applied =
                Applied { seq: head.map_or(0, |head| head.head.seq), until: made_at.max(served) };
            if !head.is_some_and(|head| head.is_retired) {
                history.read(chain, applied, applied, &|_| {})?;
            }
        }
        Ok(history)
    }
}

/// Returns when a command created or restored this particular ledger. Audit records from before
/// that time are not applied again.
fn made_at(
    chains: &[SignedChain],
    heads: &BTreeMap<String, Checkpoint>,
    now: Timestamp,
) -> Result<Option<Timestamp>, Error> {
    let mut latest = None;
    for chain in chains.iter().filter(|chain| Role::Admin.writes(chain.name)) {
        let known = heads.get(chain.name).map_or(0, |head| head.head.seq);
        chain.read(0, &["ledger_created", "ledger_restored"], &|_| {}, |record| {
            let is_this_ledger = record.seq <= known
                || heads.is_empty() && matches!(record.event, Event::LedgerCreated(_));
            if is_this_ledger && record.time <= now {
                latest = latest.max(Some(record.time));
            }
        })?;
    }
    Ok(latest)
}
