//! One join from start to end: hello, claim, finish.
//!
//! Each step takes the stage that the previous step left, and stores the next stage only if it
//! succeeds. So no later step can run after a refusal or an out-of-order request.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nodeproof_audit::{Attempt, Cloud, Step};
use nodeproof_decision::{
    Admitted, Answered, Check, Circumstances, Claimed, Located, Prior, Record, Refusal,
    TpmCircumstances,
};
use nodeproof_kubernetes::nodes::Registered;
use nodeproof_ledger::plan::{self, Change, Lock};
use nodeproof_ledger::{Holding, Revision};
use nodeproof_protocol::message::{
    Finish, Grant, Hello, MAX_ATTESTING_BYTES, MAX_REQUEST_BYTES, Proof, Recognised, Refused,
    Welcome,
};
use nodeproof_protocol::tpm::TpmOffer;
use nodeproof_protocol::{AuditId, Claim, Exporter, NodeName, Session};
use nodeproof_providers::{Caller, Standing};
use tokio::sync::OwnedSemaphorePermit;

use crate::audit::Shown;
use crate::callback;
use crate::limits::permit::Turn;
use crate::verifier::Verifier;

/// Issuing cannot be cancelled, so it starts only if at least this much time is left.
const ISSUING: Duration = Duration::from_secs(15);

pub struct Join {
    verifier: Arc<Verifier>,
    began: Instant,
    /// The content of the audit record, filled in as the join proceeds.
    attempt: Attempt,
    /// The name of the claimed machine's Node, if it has one. A refusal is reported as an Event on
    /// that Node.
    known_as: Option<NodeName>,
    /// The caller's source address and the addresses that it reports. They are used only to find an
    /// inventory entry, and prove nothing.
    addresses: Vec<IpAddr>,
    stage: Stage,
}

#[derive(Default)]
enum Stage {
    Connected(Exporter),
    Greeted(Session, Timestamp),
    Answered(Box<Answered>, Option<TpmOffer>, OwnedSemaphorePermit),
    #[default]
    Over,
}

/// The state that a decision was based on. The compare-and-swap fails if any of the ledger's part
/// has changed since.
struct Read {
    revision: Revision,
    holding: Holding,
    tpm_lock: Option<(Lock, Holding)>,
    registered: Option<Registered>,
}

impl Join {
    pub fn new(verifier: Arc<Verifier>, source: SocketAddr, exporter: Exporter) -> Self {
        let (attempt, stage) = (Attempt::from_source(source), Stage::Connected(exporter));
        Self {
            verifier,
            began: Instant::now(),
            attempt,
            known_as: None,
            addresses: vec![source.ip()],
            stage,
        }
    }

    pub async fn hello(&mut self, hello: Hello) -> Result<Welcome, Refusal> {
        let Stage::Connected(exporter) = std::mem::take(&mut self.stage) else {
            return Err(out_of_order());
        };
        let Verifier { policy, providers, .. } = &*self.verifier;
        let Hello { cluster, agent_version, claim, status_of, addresses, .. } = hello;
        self.addresses.extend(addresses.into_iter().take(Hello::MAX_ADDRESSES));
        self.attempt.agent_version = Some(agent_version);
        self.attempt.instance = claim.as_ref().map(Claim::to_string);
        self.attempt.checks.begin(Check::Cluster);
        policy.check_cluster(&cluster)?;

        let (time, mut sts) = (Timestamp::now(), None);
        if let Some(claim) = claim {
            sts = providers.of(&claim)?.sts_target();
            self.stage = Stage::Greeted(Session { cluster, claim, exporter }, time);
        }
        self.attempt.checks.pass();
        Ok(Welcome {
            version: nodeproof_protocol::VERSION,
            time,
            callback_port: policy.callback_port,
            control_plane: self.verifier.control_plane(),
            sts,
            status: match status_of {
                Some(query) => Box::pin(self.verifier.status_of(&query)).await,
                None => None,
            },
        })
    }

    /// Checks the evidence and makes the callback. It changes nothing outside this join, so the
    /// future may be dropped at any point.
    pub async fn claim(&mut self, proof: Proof) -> Result<Recognised, Refusal> {
        let Stage::Greeted(session, dated) = std::mem::take(&mut self.stage) else {
            return Err(out_of_order());
        };
        let verifier = Arc::clone(&self.verifier);
        let Verifier { policy, providers, ledger, .. } = &*verifier;
        let (attempt, Proof { keys, evidence, signature, tpm }) = (&mut self.attempt, proof);

        attempt.step = Step::Evidence;
        attempt.identity_key = Some(keys.identity.fingerprint());
        attempt.checks.begin(Check::Signature);
        let mut claimed = Claimed::check(session, keys, &signature.0, policy)?;
        attempt.checks.pass();
        let provider = providers.of(claimed.claim())?;
        if let Some(name) = provider.listed_name(claimed.claim(), &self.addresses).await? {
            claimed = claimed.listed_as(name);
            attempt.instance = Some(claimed.claim().to_string());
        }
        let record = match ledger.seems_to_lack(claimed.claim()) {
            true => Record::default(),
            false => ledger.record(claimed.claim()).await?.value,
        };
        let pin = &record.pin;
        self.known_as = pin.as_ref().map(|pin| pin.name.clone());
        let standing = match pin {
            Some(pin) if Some(pin.identity_key) == attempt.identity_key => Standing::Holder,
            Some(_) => Standing::Known,
            None => Standing::Stranger,
        };
        let caller = Caller { standing, source: attempt.source.ip() };
        attempt.ledger = (&record).into();
        attempt.checks.begin(Check::Evidence);
        let attestation = provider.attest(&claimed, &evidence, dated, caller).await?;
        attempt.evidence = Some(attestation.voucher.to_string());

        attempt.step = Step::LookUp;
        attempt.checks.begin(Check::LookUp);
        let presence = provider.look_up(claimed.claim()).await?;
        attempt.cloud = Some(Cloud::new(&presence, &attestation.voucher, policy).into());
        attempt.checks.begin(Check::Group);
        let located = claimed.locate(attestation, presence, record.pin.as_ref(), policy)?;
        // The future is boxed so that the thousands of joins that wait for the cloud above, in a
        // join storm, do not hold memory for it yet.
        Box::pin(self.call_back(located, record, caller, tpm)).await
    }

    /// Sends the challenge to the address that the provider reported.
    async fn call_back(
        &mut self,
        located: Located,
        record: Record,
        caller: Caller,
        tpm: Option<TpmOffer>,
    ) -> Result<Recognised, Refusal> {
        let verifier @ Verifier { callback_timeout, .. } = &*self.verifier;
        let attempt = &mut self.attempt;
        attempt.node = Some(located.node().name.clone());
        attempt.group = Some(located.node().group.clone());

        attempt.step = Step::Callback;
        attempt.checks.begin(Check::Callback);
        let target = located.callback_target();
        attempt.callback = Some(target.address());
        let turn = verifier.limits.callback(target, caller).await?;
        target.check_clear(&verifier.diversions(target).await?)?;
        let answer = callback::dial(target, located.challenge(), *callback_timeout).await?;
        drop(turn);
        let mut answered = located.check_answer(&answer, &verifier.diversions(target).await?)?;
        attempt.proven = true;
        let place = verifier.limits.proven(answered.claim(), caller.standing).await?;

        attempt.offers_tpm = tpm.is_some();
        if tpm.is_some() {
            attempt.checks.begin(Check::TpmKeys);
        }
        let challenge = answered.challenge(tpm.clone(), &record)?;
        attempt.checks.pass();
        let reply = Recognised { tpm: challenge, node: answered.node().clone() };
        self.stage = Stage::Answered(answered.into(), tpm, place);
        Ok(reply)
    }

    /// Returns the size limit for the next request. Only a caller that has answered the callback
    /// may send a TPM event log.
    pub fn max_request_bytes(&self) -> usize {
        match &self.stage {
            Stage::Answered(answered, ..) if answered.endorsement_key().is_some() => {
                MAX_ATTESTING_BYTES
            }
            _ => MAX_REQUEST_BYTES,
        }
    }

    /// Decides the join and issues the credentials. The future must run to completion: dropping it
    /// halfway would leave an outcome with no audit record.
    pub async fn finish(
        &mut self,
        finish: Finish,
        deadline: tokio::time::Instant,
    ) -> Result<Grant, Refusal> {
        let Stage::Answered(answered, offer, _place) = std::mem::take(&mut self.stage) else {
            return Err(out_of_order());
        };
        self.attempt.step = Step::Finish;
        let verifier = self.verifier.clone();
        let deadline = deadline - ISSUING;
        let mut turn = by(deadline, verifier.limits.finishing()).await?;
        // The future is boxed so that joins that wait for a permit do not hold memory for it.
        Box::pin(async {
            let (admitted, read) =
                by(deadline, self.judge(*answered, offer, finish, &mut turn)).await?;
            self.issue(admitted, read).await
        })
        .await
    }

    /// Decides whether to admit the machine, from a fresh read of everything that the decision
    /// depends on.
    async fn judge(
        &mut self,
        answered: Answered,
        offer: Option<TpmOffer>,
        finish: Finish,
        turn: &mut Turn<'_>,
    ) -> Result<(Admitted, Read), Refusal> {
        let Verifier { ledger, issuer, journal, gate, inventory, outages, .. } = &*self.verifier;
        let name = answered.node().name.clone();
        let (record, holding) = self.verifier.read_for_join(answered.claim(), &name).await?;
        let others = match inventory.as_ref().filter(|_| record.value.pin.is_none()) {
            Some(inventory) => inventory.resembling(&answered).await?,
            None => Vec::new(),
        };
        let registered = match gate.as_ref().filter(|_| record.value.pin.is_none()) {
            Some(gate) => gate.cluster.node(&name).await?,
            None => None,
        };
        self.known_as = self.known_as.take().or(registered.as_ref().map(|_| name.clone()));
        let (instance, pinned) = (answered.claim().clone(), record.value.pin.clone());
        let (tpm, tpm_lock) = self.tpm_circumstances(&answered, &record.value, turn).await?;
        let shown = offer.zip(finish.tpm.clone()).zip(answered.endorsement_key());
        let shown = shown.map(|((offer, proof), endorsement_key)| Shown {
            offer,
            proof,
            endorsement_key,
            asked_the_cloud: answered.key_to_look_up(&record.value).is_some(),
            reported: tpm.reported.clone(),
            binding: answered.binding(),
        });
        let outages = if pinned.is_none() { outages.ready(Timestamp::now()) } else { Vec::new() };
        self.attempt.ledger = Prior { outages: outages.clone(), ..(&record.value).into() };
        let gone =
            self.verifier.is_name_s_holder_gone(holding.holder(), &instance, answered.node());
        let found = Circumstances {
            tpm,
            record: record.value,
            gone: turn.lent_during(gone).await?,
            holder: holding.holder().cloned(),
            others,
            is_registered: registered.is_some(),
            cluster_ca: &issuer.cluster_ca,
            agent_version: self.attempt.agent_version.clone(),
            outages: &outages,
            kubelet_lifetime: issuer.kubelet_lifetime(),
            now: Timestamp::now(),
        };
        let checks = &mut self.attempt.checks;
        let admitted = answered.admit(finish, found, &mut |check| checks.begin(check));
        if admitted.is_ok() {
            checks.pass()
        } else {
            checks.fail()
        }
        if let Some(shown) = shown.filter(|_| checks.passed.contains_key(&Check::TpmQuote)) {
            self.attempt.tpm = Some(journal.tpm_evidence(shown, &instance, &admitted).await?);
        }
        if let Err(Refusal::Tpm { drops_certificates: true, .. }) = &admitted {
            // The certificates are kept if another join has succeeded in the meantime.
            plan::edit(&**ledger, &instance, |record| {
                (record.pin == pinned).then(|| record.decertified())
            })
            .await?;
        }
        Ok((admitted?, Read { revision: record.revision, holding, tpm_lock, registered }))
    }

    /// Records the intent, updates the ledger and records the credentials, in that order. Only then
    /// are the credentials returned.
    async fn issue(&self, admitted: Admitted, read: Read) -> Result<Grant, Refusal> {
        let Verifier { ledger, issuer, journal, gate, .. } = &*self.verifier;
        let Read { revision, holding, tpm_lock, registered } = read;
        let name = admitted.node().name.clone();
        if !admitted.is_first_join() {
            self.verifier.limits.check_renewal(admitted.claim())?;
        }
        let mut credentials = issuer.prepare(&admitted).await?;

        // In the other cases nothing leaves this process before `joined` is recorded, so it is
        // enough to check that the audit log is writable.
        if admitted.is_first_join() || admitted.has_new_key() || issuer.signs_through_kubernetes() {
            journal.admitted(&self.attempt, &admitted).await?;
        }
        journal.check_writable()?;
        if let Some(old) = admitted.replaces() {
            self.verifier.remove_stale_node(old, &name, registered, &holding).await?;
        }
        let next = admitted.next_record(&credentials.certificates, credentials.token());
        let change = Change { instance: admitted.claim().clone(), from: revision, to: next };
        let tpm_lock = tpm_lock.filter(|_| admitted.tpm().is_some());
        ledger
            .swap(plan::join(
                change,
                [(Lock::Name(name.clone()), holding)].into_iter().chain(tpm_lock).collect(),
            ))
            .await?;

        issuer.complete(&admitted, &mut credentials).await?;
        let receipt = journal.joined(&self.attempt, &admitted, &credentials).await?;
        if issuer.signs_through_kubernetes() {
            let list = |record| admitted.listing_later(record, &credentials.certificates);
            plan::edit(&**ledger, admitted.claim(), list).await?.ok_or(Refusal::LostRace)?;
        }
        gate.iter().for_each(|gate| gate.record_changed());
        Box::pin(self.verifier.deny_lists.lift(&name, &**ledger)).await;
        journal.metrics.joined(admitted.is_first_join(), self.began.elapsed());
        let group = self.verifier.policy.group(&admitted.node().group);
        let external_cloud_provider = group.is_some_and(|group| group.has_controller_manager);
        Ok(Grant { external_cloud_provider, ..issuer.grant(&admitted, credentials, &receipt) })
    }

    /// Records a refusal, and returns the part of it that the caller may see.
    pub async fn refuse(&mut self, refusal: &Refusal) -> Refused {
        self.stage = Stage::Over;
        let (code, audit_id) =
            (refusal.code(), self.verifier.journal.refused(&self.attempt, refusal).await);
        if let Some((gate, node)) = self.verifier.gate.as_ref().zip(self.known_as.as_ref()) {
            let who =
                if self.attempt.proven { "a caller on this machine" } else { "an unproven caller" };
            let id = audit_id.as_ref().map_or("none", AuditId::as_str);
            let message =
                format!("refused a join by {who}: {code} (audit ID {id}). {}", code.advice());
            gate.reports.warn(node, "NodeproofRefused", code.as_str(), message);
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
        if let Stage::Greeted(..) | Stage::Answered(..) = std::mem::take(&mut self.stage) {
            self.verifier.journal.abandoned(&self.attempt).await;
        }
    }

    async fn tpm_circumstances(
        &self,
        answered: &Answered,
        record: &Record,
        turn: &mut Turn<'_>,
    ) -> Result<(TpmCircumstances, Option<(Lock, Holding)>), Refusal> {
        let Some(key) = answered.endorsement_key() else { return Ok(Default::default()) };
        let (Verifier { providers, ledger, .. }, own) = (&*self.verifier, answered.claim());
        let reported = match answered.key_to_look_up(record) {
            Some(kind) => turn.lent_during(providers.of(own)?.endorsement_key(own, &kind)).await?,
            None => None,
        };
        let lock = Lock::Tpm(key);
        let holding = ledger.lock_holding(&lock).await?;
        let gone =
            turn.lent_during(self.verifier.is_gone(holding.holder(), own, &lock, false)).await?;
        Ok((
            TpmCircumstances { reported, holder: holding.holder().cloned(), gone },
            Some((lock, holding)),
        ))
    }
}

/// Runs `step` under an overall deadline. Each wait inside a step has its own timeout, but together
/// they could exceed the agent's timeout.
pub async fn by<T>(
    deadline: tokio::time::Instant,
    step: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    let late = |_| Refusal::RateLimited("this step of the join timed out while it waited".into());
    tokio::time::timeout_at(deadline, step).await.map_err(late)?
}

fn out_of_order() -> Refusal {
    let rule = "send hello with a claim, then claim, then finish: each once, on one connection";
    Refusal::BadRequest(rule.into())
}
