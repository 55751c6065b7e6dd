//! One machine's session of continuous attestation. Each step takes the verifier that is then in force, since
//! a session outlives many reloads.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nodeproof_audit::{Attempt, Step};
use nodeproof_decision::continuous::{Closed, Context, Round, Session};
use nodeproof_decision::{Health, LookupResult, Owner, Refusal};
use nodeproof_kubernetes::replicas::Replica;
use nodeproof_protocol::attestation::{Answer, Challenge, Declined, Open};
use nodeproof_protocol::{Claim, Exporter, Fingerprint, NodeName};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::change;
use crate::limits;
use crate::verifier::Verifier;

/// An embedded ledger has no watch, so a machine's record is read again after this time.
const REREAD: Duration = Duration::from_secs(10);

pub struct Attester {
    /// The lock only lets another thread judge a large answer.
    session: Arc<Mutex<Session>>,
    node: NodeName,
    source: SocketAddr,
    key: limits::attestation::Attester,
    owner: Arc<Owner>,
    read_at: Instant,
    _permit: OwnedSemaphorePermit,
}

/// What the agent is told when its session ends.
pub struct Ended(pub Declined);

impl Attester {
    pub async fn open(
        verifier: &Verifier,
        open: Open,
        exporter: &Exporter,
        source: SocketAddr,
    ) -> Result<Self, Ended> {
        let owner = read_owner(verifier, &open.node).await?;
        let opened = Session::open(&open, exporter, &verifier.policy, owner.as_deref());
        let (session, owner) = match (opened, owner) {
            (Ok(session), Some(owner)) => (session, owner),
            (opened, owner) => {
                return Err(end(
                    verifier,
                    opened.err().unwrap_or(Closed::NotAdmitted),
                    source,
                    owner.as_deref(),
                )
                .await);
            }
        };
        let is_at_its_address = owner.record.registration.as_ref().is_some_and(|own| {
            own.address == source.ip() || own.profile.addresses.contains(&source.ip())
        });
        // A machine with a new lease must not keep its old address alive, or two that have swapped would block each other.
        if !is_at_its_address
            && matches!(owner.instance, Claim::Inventory { .. })
            && let Ok(LookupResult::Found(machine)) =
                verifier.providers.look_up(&owner.instance).await
            && machine.subnet().is_some()
        {
            return Err(end(verifier, Closed::MustRejoin, source, None).await);
        }
        let key = (owner.instance.clone(), is_at_its_address);
        let permit = verifier
            .limits
            .attestation
            .session(&key)
            .ok_or_else(|| Ended::busy("this machine has too many sessions"))?;
        Ok(Self {
            session: Mutex::new(session).into(),
            node: open.node,
            source,
            key,
            owner,
            read_at: Instant::now(),
            _permit: permit,
        })
    }

    pub async fn challenge(&mut self, verifier: &Verifier) -> Result<Challenge, Ended> {
        // The other replicas take the machines of one that is not ready for silent, so these must move.
        if verifier.replica_watch().is_some() && verifier.health().readiness != Replica::READY {
            return Err(Ended::busy("this verifier is not ready"));
        }
        let heard = verifier.heard.counters(&self.owner.instance);
        let challenge = lock(&self.session).challenge(&context(verifier, &self.owner), heard);
        match challenge {
            Ok(challenge)
                if challenge.wants_event_log
                    && !Box::pin(verifier.limits.attestation.may_send_whole(&self.key)).await =>
            {
                Err(Ended::busy("this machine has sent its whole evidence too often"))
            }
            Ok(challenge) => Ok(challenge),
            Err(closed) => {
                Err(Box::pin(end(verifier, closed, self.source, Some(&self.owner))).await)
            }
        }
    }

    /// This must run to its end, or a change could be left with no record. A large answer is judged on
    /// a thread that no join waits for.
    pub async fn check(
        &mut self,
        verifier: &Arc<Verifier>,
        answer: Answer,
        is_large: bool,
    ) -> Result<(), Ended> {
        self.follow_ledger(verifier).await?;
        let (session, shared, owner) = (self.session.clone(), verifier.clone(), self.owner.clone());
        let check = move || lock(&session).check(answer, &context(&shared, &owner));
        let round = match is_large {
            true => tokio::task::spawn_blocking(check)
                .await
                .map_err(|cause| Refusal::Unavailable(cause.to_string()))?,
            false => check(),
        };
        let outcome = match round {
            Ok(Round::Unchanged(counters)) => {
                verifier.heard.quote(
                    &self.owner.instance,
                    counters,
                    verifier.interval_of(&self.owner.record),
                );
                "unchanged"
            }
            Ok(Round::NeedsEvidence) => return Ok(()),
            Ok(Round::Changed(change)) => {
                let ((health, evidence), Owner { instance, record }) = (*change, &*self.owner);
                let (&Health { counters, went_back, .. }, interval) =
                    (&health, verifier.interval_of(record));
                match went_back {
                    true => verifier.heard.rollback(instance, counters, interval),
                    false => verifier.heard.quote(instance, counters, interval),
                }
                let changed = Box::pin(change::apply(
                    verifier,
                    instance,
                    record,
                    Some(health),
                    Some(evidence),
                ))
                .await?;
                if went_back && changed.is_some() {
                    verifier.heard.quote(instance, counters, interval);
                }
                verifier.heard.changed.notify_one();
                let record = match changed {
                    Some(record) => record,
                    None => verifier.ledger.record(instance).await.map_err(Refusal::from)?.value,
                };
                self.owner = Owner { instance: instance.clone(), record }.into();
                "changed"
            }
            Err(closed) => {
                return Err(Box::pin(end(verifier, closed, self.source, Some(&self.owner))).await);
            }
        };
        verifier.audit_writer.metrics.attestation(outcome);
        Ok(())
    }

    /// A quote grants nothing, and a change is made by compare-and-swap, so a record that is a little old will do.
    async fn follow_ledger(&mut self, verifier: &Verifier) -> Result<(), Ended> {
        let rules = verifier.policy.continuous_rules(&self.owner.record);
        let may_be_stale = rules.is_some_and(|rules| {
            verifier.heard.silence(&self.owner.instance, rules.interval) > rules.stale_after
        });
        let owner = match verifier.ledger.cached(&self.node) {
            Some(cached) => cached.owner,
            None if self.read_at.elapsed() < REREAD && !may_be_stale => return Ok(()),
            None => {
                let (instance, read) = (
                    self.owner.instance.clone(),
                    verifier.ledger.record(&self.owner.instance).await,
                );
                self.read_at = Instant::now();
                Some(Owner { instance, record: read.map_err(Refusal::from)?.value }.into())
            }
        };
        self.owner = owner.ok_or_else(Ended::not_admitted)?;
        Ok(())
    }
}

fn lock(session: &Mutex<Session>) -> MutexGuard<'_, Session> {
    session.lock().unwrap_or_else(PoisonError::into_inner)
}

async fn read_owner(verifier: &Verifier, node: &NodeName) -> Result<Option<Arc<Owner>>, Refusal> {
    if let Some(cached) = verifier.ledger.cached(node).filter(|cached| cached.is_live) {
        return Ok(cached.owner);
    }
    let _permit = verifier.limits.probe().await;
    Ok(verifier.ledger.managed_owner(node).await?.map(Arc::new))
}

fn context<'a>(verifier: &'a Verifier, owner: &'a Owner) -> Context<'a> {
    let rules =
        owner.record.registration.as_ref().and_then(|own| verifier.tpm_rules.get(&own.group));
    Context {
        policy: &verifier.policy,
        owner,
        rules: rules.copied().unwrap_or_else(|| Fingerprint::of(b"")),
        replica: &verifier.id,
        now: verifier.clock.now(),
    }
}

async fn end(
    verifier: &Verifier,
    closed: Closed,
    source: SocketAddr,
    owner: Option<&Owner>,
) -> Ended {
    let refusal = match closed {
        Closed::NotAdmitted => return Ended::not_admitted(),
        Closed::NotWanted => return Ended::new("this machine attests only when it joins", 60),
        Closed::MustRejoin => {
            return Ended(Declined {
                rejoin: true,
                ..Ended::busy("this machine must first join again").0
            });
        }
        Closed::Refused(refusal) => refusal,
    };
    let registration = owner.and_then(|owner| owner.record.registration.as_ref());
    let mut attempt = Attempt::from_source(source);
    attempt.step = Step::Attestation;
    attempt.instance = owner.map(|owner| owner.instance.to_string());
    (attempt.node, attempt.group) =
        registration.map(|own| (own.name.clone(), own.group.clone())).unzip();
    verifier.audit_writer.metrics.attestation("refused");
    let id = verifier.audit_writer.refused(&attempt, &refusal).await;
    Ended::new(
        &format!("{} (audit ID {})", refusal.code(), id.as_ref().map_or("none", |id| id.as_str())),
        10,
    )
}

impl Ended {
    fn new(message: &str, retry_after: u32) -> Self {
        Self(Declined { message: message.into(), retry_after, rejoin: false })
    }

    pub fn busy(message: &str) -> Self {
        Self::new(message, 1)
    }

    fn not_admitted() -> Self {
        Self::new("this machine is not admitted", 10)
    }
}

impl From<Refusal> for Ended {
    fn from(cause: Refusal) -> Self {
        tracing::debug!("a quote cannot be taken: {cause}");
        Self::busy("the verifier cannot use its ledger or its audit log")
    }
}
