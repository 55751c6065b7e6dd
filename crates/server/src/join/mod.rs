//! One join, from top to bottom: hello, claim, finish.
//!
//! Each request takes the stage that the one before it left, and puts the next stage in its place
//! only if it passes. So after a refusal, or a request out of order, no later step can run.
//! `Attempt::run` derives the audit record from the stages as they pass.

mod context;
mod pending;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;
use nodeproof_audit::{Attempt, Lookup};
use nodeproof_decision::{
    Admission, Admitted, Challenged, Check, Claimed, Located, LookupResult, Record, Refusal,
    Requested, TpmFault,
};
use nodeproof_ledger::{JoinState, plan};
use nodeproof_protocol::message::{
    Finish, Grant, Hello, MAX_ATTESTING_BYTES, MAX_REQUEST_BYTES, Proof, Recognised, Refused,
    Welcome,
};
use nodeproof_protocol::tpm::TpmOffer;
use nodeproof_protocol::{AuditId, Claim, Exporter, NodeName, Session};
use nodeproof_providers::{Caller, CallerClass};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use crate::attestation;
use crate::commit::Basis;
use crate::limits::permit::Permit;
use crate::verifier::Verifier;
use crate::{callback, status};

/// A commit cannot be interrupted, so it begins only with this much time left.
const TIME_TO_ISSUE: Duration = Duration::from_secs(15);

pub struct Join {
    verifier: Arc<Verifier>,
    began: Instant,
    attempt: Attempt,
    /// The claimed machine's Node, if it has one. A refusal is reported as an Event on it.
    known_as: Option<NodeName>,
    /// The caller's source address and those that it says it has. They only select an entry.
    addresses: Vec<IpAddr>,
    stage: Stage,
}

#[derive(Default)]
enum Stage {
    Connected(Exporter),
    Greeted(Session, Timestamp),
    Challenged(Box<Challenged>, OwnedSemaphorePermit),
    #[default]
    Over,
}

impl Join {
    pub fn new(verifier: Arc<Verifier>, source: SocketAddr, exporter: Exporter) -> Self {
        Self {
            verifier,
            began: Instant::now(),
            attempt: Attempt::from_source(source),
            known_as: None,
            addresses: vec![source.ip()],
            stage: Stage::Connected(exporter),
        }
    }

    pub async fn hello(&mut self, hello: Hello) -> Result<Welcome, Refusal> {
        let Stage::Connected(exporter) = std::mem::take(&mut self.stage) else {
            return Err(out_of_order());
        };
        let verifier @ Verifier { policy, providers, clock, .. } = &*self.verifier;
        self.attempt.add(&hello);
        let Hello { cluster, claim, status_of, addresses, .. } = hello;
        self.addresses.extend(addresses.into_iter().take(Hello::MAX_ADDRESSES));

        let find_provider = async {
            policy.check_cluster(&cluster)?;
            Ok(((), claim.as_ref().map(|claim| providers.of(claim)).transpose()?))
        };
        let ((), provider) = self.attempt.run(Check::Cluster, find_provider).await?;

        let time = clock.now();
        if let Some(claim) = claim {
            self.stage = Stage::Greeted(Session { cluster, claim, exporter }, time);
        }
        Ok(Welcome {
            version: nodeproof_protocol::VERSION,
            time,
            callback_port: policy.callback_port,
            control_plane: verifier.control_plane(),
            sts: provider.and_then(|provider| provider.sts_target()),
            status: match status_of {
                Some(query) => Box::pin(status::of(verifier, &query)).await,
                None => None,
            },
        })
    }

    /// This changes nothing outside the join, so it may be dropped at any point.
    pub async fn claim(&mut self, proof: Proof) -> Result<Recognised, Refusal> {
        let Stage::Greeted(session, dated) = std::mem::take(&mut self.stage) else {
            return Err(out_of_order());
        };
        let verifier = Arc::clone(&self.verifier);
        let Verifier { policy, providers, ledger, .. } = &*verifier;
        let attempt = &mut self.attempt;
        attempt.add(&proof);
        let Proof { keys, evidence, signature, tpm } = proof;
        let identity_key = keys.identity.fingerprint();

        // The caller has the key that it names, in this TLS session.
        let check = async { Claimed::check(session, keys, &signature.0, policy) };
        let mut claimed = attempt.run(Check::Signature, check).await?;
        let provider = providers.of(claimed.claim())?;
        if let Some(name) = provider.listed_name(claimed.claim(), &self.addresses).await? {
            claimed = claimed.listed_as(name);
            attempt.add(&claimed);
        }

        // This read picks the caller's rate limits, keeps a node's name and group, and says whether a TPM
        // is challenged. The last checks look at the record again, so the watch will do where no TPM is offered.
        let is_expected = |record: &Record| {
            tpm.is_none()
                && (*record == Record::default()
                    || CallerClass::of(record, identity_key) == CallerClass::Owner)
        };
        let record = ledger.recent_record(claimed.claim(), is_expected).await?;
        attempt.add(&record);
        self.known_as = record.registration.as_ref().map(|registration| registration.name.clone());
        let caller =
            Caller { class: CallerClass::of(&record, identity_key), source: attempt.source.ip() };

        // The provider says whose evidence this is, and where that machine is.
        let attestation = attempt
            .run(Check::Evidence, provider.attest(&claimed, &evidence, dated, caller))
            .await?;
        let look_up = async {
            Ok(Lookup {
                lookup: provider.look_up(claimed.claim()).await?.leasing(caller.source),
                attestation,
                policy,
            })
        };
        let Lookup { attestation, lookup, .. } = attempt.run(Check::LookUp, look_up).await?;

        if let (LookupResult::NotListed, Claim::Inventory { name }, Some(offer)) =
            (&lookup, claimed.claim(), &tpm)
        {
            Box::pin(pending::note(&verifier, name, offer, attempt.source)).await;
        }

        // The rest is boxed, so that the thousands that wait for the cloud in a storm stay small.
        Box::pin(async {
            let locate =
                async { claimed.locate(attestation, lookup, record.registration.as_ref(), policy) };
            let located = self.attempt.run(Check::Group, locate).await?;
            self.challenge(located, &record, caller, tpm).await
        })
        .await
    }

    /// Challenges whoever is at the address that the provider gave, and then the caller's TPM.
    async fn challenge(
        &mut self,
        located: Located,
        record: &Record,
        caller: Caller,
        tpm: Option<TpmOffer>,
    ) -> Result<Recognised, Refusal> {
        let (verifier, attempt) = (&*self.verifier, &mut self.attempt);

        let answered = if located.waives_callback() {
            located.without_callback()?
        } else {
            let call_back = async {
                let target = located.callback_target();
                let dial = callback::dial(target, located.challenge(), verifier.callback_timeout);
                let (answer, port_conflicts) = verifier.call_back(target, caller, dial).await?;
                located.check_answer(&answer, &port_conflicts)
            };
            attempt.run(Check::Callback, call_back).await?
        };
        let permit = verifier.limits.proven(answered.claim(), caller.class).await?;

        let challenged = match tpm {
            Some(offer) => {
                attempt.add(&offer);
                attempt.run(Check::TpmKeys, async { answered.challenge_tpm(offer, record) }).await?
            }
            None => answered.without_tpm(),
        };
        let reply = Recognised {
            tpm: challenged.tpm_challenge().cloned(),
            node: challenged.node().clone(),
        };
        self.stage = Stage::Challenged(challenged.into(), permit);
        Ok(reply)
    }

    /// This must run to its end. If it were dropped halfway, an outcome would have no record.
    pub async fn finish(&mut self, finish: Finish, deadline: Instant) -> Result<Grant, Refusal> {
        let Stage::Challenged(challenged, _permit) = std::mem::take(&mut self.stage) else {
            return Err(out_of_order());
        };
        let (verifier, deadline) = (Arc::clone(&self.verifier), deadline - TIME_TO_ISSUE);

        let check = async { challenged.check_requests(finish) };
        let requested = Box::new(Box::pin(self.attempt.run(Check::Requests, check)).await?);
        let mut permit = by(deadline, verifier.limits.finishing()).await?;
        if let Some(enforcer) = &verifier.enforcer {
            by(deadline, enforcer.yield_to_approver()).await?;
        }

        // The rest is boxed, so that the joins that wait for a permit stay small.
        Box::pin(async {
            if let Some(grant) = self.try_on_watch(&requested, &mut permit, deadline).await? {
                return Ok(grant);
            }
            let admit = async {
                let state =
                    verifier.read_for_join(requested.claim(), &requested.node().name).await?;
                Box::pin(self.admit(*requested, state, &mut permit)).await
            };
            let (admitted, basis) = by(deadline, admit).await?;
            self.commit(admitted, basis).await
        })
        .await
    }

    /// Most joins need no read of the ledger: the watch says what it holds, and the swap fails if that was
    /// stale. Returns `None` if a check or the swap fails, because only a fresh read may refuse a join.
    async fn try_on_watch(
        &mut self,
        requested: &Requested,
        permit: &mut Permit<'_>,
        deadline: Instant,
    ) -> Result<Option<Grant>, Refusal> {
        let state = self.verifier.watched_for_join(requested.claim(), &requested.node().name).await;
        let Some((state, requested)) =
            state.and_then(|state| Some((state, requested.try_clone()?)))
        else {
            return Ok(None);
        };
        let before = self.attempt.clone();
        let read =
            context::read(&self.verifier, &requested, state, before.agent_version.clone(), permit);
        let (context, basis) = by(deadline, read).await?;
        let admitted = self.attempt.admit(requested, context).result;
        // The record of a new key would be a false finding, if the watch has missed the end of a reimage.
        if let Some(admitted) = admitted.ok().filter(|admitted| !admitted.has_new_key()) {
            match self.commit(admitted, basis).await {
                Err(Refusal::LostRace) => {}
                result => return result.map(Some),
            }
        }
        self.attempt = before;
        Ok(None)
    }

    async fn commit(&self, admitted: Admitted, basis: Basis) -> Result<Grant, Refusal> {
        let (verifier, is_first_join) = (&self.verifier, admitted.is_first_join());
        if !is_first_join {
            verifier.limits.check_renewal(admitted.claim())?;
        }
        let grant = verifier.committer.agent_join(&self.attempt, admitted, basis).await?;
        verifier.joined(is_first_join, self.began);
        Ok(grant)
    }

    /// Reads what else the last checks need, and runs them.
    async fn admit(
        &mut self,
        requested: Requested,
        state: JoinState,
        permit: &mut Permit<'_>,
    ) -> Result<(Admitted, Basis), Refusal> {
        let verifier @ Verifier { audit_writer, ledger, .. } = &*self.verifier;
        let (instance, agent_version) =
            (requested.claim().clone(), self.attempt.agent_version.clone());
        let (context, basis) =
            context::read(verifier, &requested, state, agent_version, permit).await?;
        if let Some(node) = &basis.node {
            self.known_as = Some(node.name.clone());
        }
        let registration = context.record.registration.clone();

        let Admission { result, quote } = self.attempt.admit(requested, context);

        if let Some(quote) = quote {
            self.attempt.add(&audit_writer.tpm_evidence(quote, &instance, &result).await?);
        }
        if let Err(Refusal::Tpm { is_own: true, drops_certificates, fault, why }) = &result {
            // A join that has passed meanwhile stands.
            let note = |record: Record| {
                let mut noted = (record.registration == registration).then(|| record.clone())?;
                if *fault == TpmFault::Policy {
                    noted = noted.with_refused_boot(why, verifier.clock.now());
                }
                Some(if *drops_certificates { noted.decertified() } else { noted })
                    .filter(|noted| *noted != record)
            };
            let noted = plan::edit(&**ledger, &instance, note).await?;
            if let Some(record) = noted.filter(|_| *fault == TpmFault::Policy) {
                Box::pin(attestation::boot_refused(verifier, &instance, &record, why)).await?;
            }
        }
        Ok((result?, basis))
    }

    pub fn is_proven(&self) -> bool {
        self.attempt.proven
    }

    /// Only a caller whose TPM has been challenged may send an event log.
    pub fn max_request_bytes(&self) -> usize {
        match &self.stage {
            Stage::Challenged(challenged, _) if challenged.tpm_challenge().is_some() => {
                MAX_ATTESTING_BYTES
            }
            _ => MAX_REQUEST_BYTES,
        }
    }

    /// Records a refusal, and returns the part of it that the caller may see.
    pub async fn refuse(&mut self, refusal: &Refusal) -> Refused {
        self.stage = Stage::Over;
        let (code, audit_id) =
            (refusal.code(), self.verifier.audit_writer.refused(&self.attempt, refusal).await);
        if let Some((enforcer, node)) = self.verifier.enforcer.as_ref().zip(self.known_as.as_ref())
        {
            let who =
                if self.attempt.proven { "a caller on this machine" } else { "an unproven caller" };
            let id = audit_id.as_ref().map_or("none", AuditId::as_str);
            let message =
                format!("refused a join by {who}: {code} (audit ID {id}). {}", code.advice());
            enforcer.reports.warn(node, "NodeproofRefused", code.as_str(), message);
        }
        Refused {
            reason: code.to_string(),
            retry: refusal.is_retryable(),
            message: refusal.message(),
            audit_id,
            retry_after: code.retry_after(),
        }
    }

    /// Handles the end of the connection. A join that was neither granted nor refused still gets an
    /// audit record.
    pub async fn close(&mut self) {
        if let Stage::Greeted(..) | Stage::Challenged(..) = std::mem::take(&mut self.stage) {
            self.verifier.audit_writer.abandoned(&self.attempt).await;
        }
    }
}

/// Runs `step` under an overall deadline. Each wait inside a step has its own timeout, but together
/// they could exceed the agent's timeout.
pub fn by<T>(
    deadline: Instant,
    step: impl Future<Output = Result<T, Refusal>>,
) -> impl Future<Output = Result<T, Refusal>> {
    // An `async fn` would hold two copies of `step`, in each of thousands of joins.
    let late = |_| Refusal::RateLimited("this step of the join timed out while it waited".into());
    tokio::time::timeout_at(deadline, step).map(move |ended| ended.map_err(late)?)
}

fn out_of_order() -> Refusal {
    let rule = "send hello with a claim, then claim, then finish: each once, on one connection";
    Refusal::BadRequest(rule.into())
}
