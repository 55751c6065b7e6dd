//! One join, from top to bottom: hello, claim, finish.
//!
//! Each step takes the stage that the one before it left, and puts the next in its place only if
//! it passes. So after a refusal, or a request out of order, no later step can run.

use std::net::SocketAddr;
use std::sync::{Arc, PoisonError};
use std::time::Instant;

use jiff::Timestamp;
use nodeproof_audit::{Attempt, Step};
use nodeproof_clouds::Standing;
use nodeproof_decision::{
    Admitted, Answered, Circumstances, Claimed, Gone, Holder, Presence, Record, Refusal,
    TpmCircumstances, TpmFault,
};
use nodeproof_kubernetes::nodes::Registered;
use nodeproof_protocol::message::{
    Finish, Grant, Hello, MAX_ATTESTING_BYTES, MAX_REQUEST_BYTES, Proof, Recognised, Refused,
    Welcome,
};
use nodeproof_protocol::{AuditId, Claim, Exporter, NodeName, Session};

use crate::callback;
use crate::ledger::Holding;
use crate::ledger::plan::{self, Change, Lock};
use crate::verifier::Verifier;

pub struct Join {
    verifier: Arc<Verifier>,
    began: Instant,
    /// What the audit record will say.
    attempt: Attempt,
    /// The claimed machine's Node, if it has one. It is told of a refusal.
    known_as: Option<NodeName>,
    stage: Stage,
}

#[derive(Default)]
enum Stage {
    Connected(Exporter),
    Greeted(Session, Timestamp),
    Answered(Box<Answered>),
    #[default]
    Over,
}

impl Join {
    pub fn new(verifier: Arc<Verifier>, source: SocketAddr, exporter: Exporter) -> Self {
        let (attempt, stage) = (Attempt::from_source(source), Stage::Connected(exporter));
        Self { verifier, began: Instant::now(), attempt, known_as: None, stage }
    }

    pub fn hello(&mut self, hello: Hello) -> Result<Welcome, Refusal> {
        let Stage::Connected(exporter) = std::mem::take(&mut self.stage) else {
            return Err(out_of_order());
        };
        let Verifier { policy, providers, control_plane, .. } = &*self.verifier;
        let Hello { cluster, agent_version, claim } = hello;
        self.attempt.agent_version = Some(agent_version);
        self.attempt.instance = claim.as_ref().map(Claim::to_string);
        policy.check_cluster(&cluster)?;

        let (time, mut sts) = (Timestamp::now(), None);
        if let Some(claim) = claim {
            sts = providers.of(&claim)?.sts_target();
            self.stage = Stage::Greeted(Session { cluster, claim, exporter }, time);
        }
        Ok(Welcome {
            version: nodeproof_protocol::VERSION,
            time,
            callback_port: policy.callback_port,
            control_plane: control_plane.clone(),
            sts,
        })
    }

    /// Changes nothing outside this join, so it may be dropped at any point.
    pub async fn claim(&mut self, proof: Proof) -> Result<Recognised, Refusal> {
        let Stage::Greeted(session, dated) = std::mem::take(&mut self.stage) else {
            return Err(out_of_order());
        };
        let verifier @ Verifier { policy, providers, ledger, callback_timeout, .. } =
            &*self.verifier;
        let (attempt, Proof { keys, evidence, signature, tpm }) = (&mut self.attempt, proof);

        attempt.step = Step::Evidence;
        attempt.identity_key = Some(keys.identity.fingerprint());
        let mut claimed = Claimed::check(session, keys, &signature.0, policy)?;
        let provider = providers.of(claimed.claim())?;
        if let Some(name) = provider.listed_name(claimed.claim()).await {
            claimed = claimed.listed_as(name);
            attempt.instance = Some(claimed.claim().to_string());
        }
        let record = ledger.record(claimed.claim()).await?.value;
        let pin = &record.pin;
        self.known_as = pin.as_ref().map(|pin| pin.name.clone());
        let standing = if pin.is_some() { Standing::Known } else { Standing::Stranger };
        let attestation = provider.attest(&claimed, &evidence, dated, standing).await?;
        attempt.evidence = Some(attestation.voucher.to_string());

        attempt.step = Step::LookUp;
        let presence = provider.look_up(claimed.claim()).await?;
        let located = claimed.locate(attestation, presence, pin.as_ref(), policy)?;
        attempt.node = Some(located.node().name.clone());
        attempt.group = Some(located.node().group.clone());

        attempt.step = Step::Callback;
        let target = located.callback_target();
        attempt.callback = Some(target.address());
        target.check_clear(&verifier.diversions().await?)?;
        let answer = callback::dial(target, located.challenge(), *callback_timeout).await?;
        let mut answered = located.check_answer(&answer, &verifier.diversions().await?)?;
        attempt.proven = true;

        let reply =
            Recognised { tpm: answered.challenge(tpm, &record)?, node: answered.node().clone() };
        self.stage = Stage::Answered(answered.into());
        Ok(reply)
    }

    /// Only a caller that has answered the callback may send an event log.
    pub fn max_request_bytes(&self) -> usize {
        match &self.stage {
            Stage::Answered(answered) if answered.endorsement_key().is_some() => {
                MAX_ATTESTING_BYTES
            }
            _ => MAX_REQUEST_BYTES,
        }
    }

    /// Must run to its end: dropped halfway, it would leave an outcome with no record.
    pub async fn finish(&mut self, finish: Finish) -> Result<Grant, Refusal> {
        let Stage::Answered(answered) = std::mem::take(&mut self.stage) else {
            return Err(out_of_order());
        };
        self.attempt.step = Step::Finish;
        let Verifier { ledger, issuer, journal, gate, .. } = &*self.verifier;

        let name = answered.node().name.clone();
        let (record, holding) =
            tokio::try_join!(ledger.record(answered.claim()), ledger.holding(&name))?;
        let registered = match gate.as_ref().filter(|_| record.value.pin.is_none()) {
            Some(gate) => gate.cluster.node(&name).await?,
            None => None,
        };
        self.known_as = self.known_as.take().or(registered.as_ref().map(|_| name.clone()));
        let (instance, pinned) = (answered.claim().clone(), record.value.pin.clone());
        let (tpm, tpm_lock) = self.tpm_circumstances(&answered, &record.value).await?;
        let found = Circumstances {
            tpm,
            record: record.value,
            gone: self.is_gone(holding.holder(), &instance, &Lock::Name(name.clone())).await?,
            holder: holding.holder().cloned(),
            is_registered: registered.is_some(),
            cluster_ca: &issuer.cluster_ca,
            agent_version: self.attempt.agent_version.clone(),
            now: Timestamp::now(),
        };
        let boot = finish.tpm.as_ref().map(|proof| (proof.pcrs.clone(), proof.event_log.clone()));
        let admitted = answered.admit(finish, found);
        if let Err(Refusal::Tpm { drops_certificates: true, .. }) = &admitted {
            // Not those of a join that has passed meanwhile.
            plan::edit(&**ledger, &instance, |record| {
                (record.pin == pinned).then(|| record.decertified())
            })
            .await?;
        }
        // A policy is asked only once the quote has passed, so these values are the TPM's.
        if let (Err(Refusal::Tpm { fault: TpmFault::Policy, .. }), Some((pcrs, log))) =
            (&admitted, boot)
        {
            self.attempt.refused_boot = journal.refused_boot(&pcrs, log, &instance).await;
        }
        let admitted = admitted?;
        let mut credentials = issuer.prepare(&admitted).await?;

        // Otherwise nothing leaves this process before `joined`, and a log that works is enough.
        if admitted.is_first_join() || admitted.has_new_key() || issuer.signs_through_kubernetes() {
            journal.admitted(&self.attempt, &admitted).await?;
        }
        journal.check_writable()?;
        self.remove_stale_node(&admitted, registered, &holding).await?;
        let next = admitted.next_record(&credentials.certificates, credentials.token());
        let change = Change { instance: admitted.claim().clone(), from: record.revision, to: next };
        let tpm_lock = tpm_lock.filter(|_| admitted.tpm().is_some());
        ledger
            .swap(plan::join(
                change,
                [(Lock::Name(name), holding)].into_iter().chain(tpm_lock).collect(),
            ))
            .await?;

        issuer.complete(&admitted, &mut credentials).await?;
        let receipt = journal.joined(&self.attempt, &admitted, &credentials).await?;
        if issuer.signs_through_kubernetes() {
            let list = |record| admitted.listing_later(record, &credentials.certificates);
            plan::edit(&**ledger, admitted.claim(), list).await?.ok_or(Refusal::LostRace)?;
        }
        gate.iter().for_each(|gate| gate.record_changed());
        journal.metrics.joined(admitted.is_first_join(), self.began.elapsed());
        Ok(issuer.grant(&admitted, credentials, &receipt))
    }

    /// Records a refusal, and returns what the caller may learn of it.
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
            retry: code.can_mend(),
            message: refusal.message(),
            audit_id,
        }
    }

    /// The connection has ended. A join that got neither a yes nor a no still gets a record.
    pub async fn close(&mut self) {
        if let Stage::Greeted(..) | Stage::Answered(_) = std::mem::take(&mut self.stage) {
            self.verifier.journal.abandoned(&self.attempt).await;
        }
    }

    async fn tpm_circumstances(
        &self,
        answered: &Answered,
        record: &Record,
    ) -> Result<(TpmCircumstances, Option<(Lock, Holding)>), Refusal> {
        let Some(key) = answered.endorsement_key() else { return Ok(Default::default()) };
        let (Verifier { providers, ledger, .. }, own) = (&*self.verifier, answered.claim());
        let reported = match answered.key_to_look_up(record) {
            Some(kind) => providers.of(own)?.endorsement_key(own, &kind).await?,
            None => None,
        };
        let (lock, holding) = (Lock::Tpm(key), ledger.tpm_holding(key).await?);
        let gone = self.is_gone(holding.holder(), own, &lock).await?;
        Ok((
            TpmCircumstances { reported, holder: holding.holder().cloned(), gone },
            Some((lock, holding)),
        ))
    }

    /// Asks the provider of another instance that is pinned to the lock whether it is still there.
    async fn is_gone(
        &self,
        holder: Option<&Holder>,
        own: &Claim,
        lock: &Lock,
    ) -> Result<Option<Gone>, Refusal> {
        let Verifier { providers, absences, .. } = &*self.verifier;
        let rival = holder.filter(|holder| holder.instance != *own && lock.is_in(&holder.record));
        // With no provider to ask, nobody says that it is gone.
        let Some((rival, Ok(provider))) =
            rival.map(|rival| (&rival.instance, providers.of(&rival.instance)))
        else {
            return Ok(None);
        };
        let presence = provider.look_up(rival).await?;
        let judge = |presence| {
            absences.lock().unwrap_or_else(PoisonError::into_inner).judge(
                rival.clone(),
                presence,
                Timestamp::now(),
            )
        };
        let gone = judge(&presence);
        // The cloud has given the name to another, so it need not first be silent for minutes.
        let is_replaced = matches!(lock, Lock::Name(_)) && provider.keeps_names_apart(own, rival);
        if presence != Presence::NotListed || (gone.is_none() && !is_replaced) {
            return Ok(gone);
        }
        // A list can skip an instance, and another account's credentials see none.
        let is_absent = provider.is_absent(rival).await? && provider.check().await.is_ok();
        Ok(gone.or_else(|| judge(&Presence::Terminated)).filter(|_| is_absent))
    }

    /// The new kubelet would take it over, with its pods and a provider ID that cannot be changed.
    /// This comes before the swap, after which a retry would no longer know whose Node it is.
    async fn remove_stale_node(
        &self,
        admitted: &Admitted,
        registered: Option<Registered>,
        holding: &Holding,
    ) -> Result<(), Refusal> {
        let (Some(old), name) = (admitted.replaces(), &admitted.node().name) else { return Ok(()) };
        let Some(gate) = &self.verifier.gate else {
            tracing::warn!("if the Node of {old} is left over, run `kubectl delete node {name}`");
            return Ok(());
        };
        let Some(stale) = registered else { return Ok(()) };
        // A machine that was only forgotten may have joined again meanwhile.
        if self.verifier.ledger.holding(name).await?.holder != holding.holder {
            return Err(Refusal::LostRace);
        }
        if !gate.cluster.delete_node(&stale).await? {
            return Err(Refusal::NodeLingers { name: name.clone(), holder: old.clone() });
        }
        tracing::info!("removed the Node {name} of {old}");
        Ok(())
    }
}

fn out_of_order() -> Refusal {
    let rule = "send hello with a claim, then claim, then finish: each once, on one connection";
    Refusal::BadRequest(rule.into())
}
