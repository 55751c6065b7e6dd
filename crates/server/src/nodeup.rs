//! One nodeup request from start to end.
//!
//! nodeup repeats a refused first call with no pause. So retryable failures are retried within the
//! request, and the refusal of a first call is delayed until the request's deadline.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use nodeproof_audit::{Attempt, Lookup};
use nodeproof_decision::kops::{Bootstrap, KopsCallback, KopsCheck, KopsContext, Proven};
use nodeproof_decision::{Attestation, Check, Lock, Record, Refusal};
use nodeproof_kops::{Reply, Request, RequestKind, parse_token};
use nodeproof_ledger::JoinState;
use nodeproof_protocol::{AuditId, Claim, Fingerprint};
use nodeproof_providers::{Caller, CallerClass, Provider};
use nodeproof_system::Backoff;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::commit::Basis;
use crate::join::by;
use crate::kops::{Kops, Served};
use crate::limits::permit::Permit;
use crate::takeover;
use crate::verifier::Verifier;

const FIRST_PAUSE: Duration = Duration::from_millis(300);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

pub struct Call<'a> {
    verifier: &'a Verifier,
    kops: &'a Kops,
    served: Arc<Served>,
    deadline: Deadline<'a>,
    began: Instant,
    attempt: Attempt,
    wants_certificates: bool,
}

impl<'a> Call<'a> {
    /// `unwanted` is cancelled when the caller has left or the verifier is stopping.
    pub fn new(
        verifier: &'a Verifier,
        kops: &'a Kops,
        cancellation: &'a CancellationToken,
        source: SocketAddr,
    ) -> Self {
        let (began, hold) = (Instant::now(), kops.settings.hold);
        Self {
            verifier,
            kops,
            served: kops.served(),
            deadline: Deadline { at: began + hold, hold, cancellation },
            began,
            attempt: Attempt { kops: Some("unproven".into()), ..Attempt::from_source(source) },
            wants_certificates: false,
        }
    }

    /// This must run to its end. If it were dropped halfway, an outcome would have no record.
    pub async fn serve(
        &mut self,
        token: &str,
        body: &[u8],
        on_proven: impl FnOnce(&Claim),
    ) -> Result<Reply, Refusal> {
        let request = Request::parse(body)?;
        if let RequestKind::Certificates { keys, keypair_ids } = &request.wanted {
            self.wants_certificates = true;
            keys.keys().try_for_each(|kind| self.served.pki.check_wanted(*kind, keypair_ids))?;
        }
        self.attempt.identity_key = request.hash_of_keys();

        let (attestation, provider) = self.attest(token, &request).await?;

        // The later steps are boxed, so that the thousands that wait for the cloud in a storm stay small.
        let mut retry = self.deadline.retry();
        let reach = loop {
            match Box::pin(self.locate(provider, &attestation)).await {
                Ok(reach) => break reach,
                Err(refusal) => retry.after(refusal, &mut self.attempt).await?,
            }
        };
        // This is not retried, since nodeup answers each request's challenge once.
        let proven = match reach {
            KopsCheck::Proven(proven) => proven,
            KopsCheck::Callback(callback) => Box::pin(self.call_back(callback, &request)).await?,
        };
        on_proven(&proven.instance().id);

        let mut retry = self.deadline.retry();
        loop {
            // A request for the config makes no swap that would catch a stale watch. A retry may be due to one.
            let may_watch = self.wants_certificates && retry.earlier.is_none();
            let answer = async {
                let permit = by(self.deadline.at, self.verifier.limits.finishing());
                let permit = self.deadline.bound(permit).await?;
                Box::pin(self.answer(&proven, &request, (token, body), permit, may_watch)).await
            };
            match answer.await {
                Ok(reply) => return Ok(reply),
                Err(refusal) => retry.after(refusal, &mut self.attempt).await?,
            }
        }
    }

    /// Records a refusal. Returns the ID of the audit record, and whether to delay the reply.
    pub async fn refuse(&self, refusal: &Refusal) -> (Option<AuditId>, bool) {
        let (audit_writer, is_first_call) = (&self.verifier.audit_writer, !self.wants_certificates);
        if is_first_call && matches!(refusal, Refusal::AlreadyJoined { .. }) {
            return (audit_writer.rebooted(&self.attempt).await, false);
        }
        (audit_writer.refused(&self.attempt, refusal).await, is_first_call)
    }

    async fn attest(
        &mut self,
        token: &str,
        request: &Request,
    ) -> Result<(Attestation, &'a dyn Provider), Refusal> {
        let (verifier, settings, deadline) = (self.verifier, &self.kops.settings, self.deadline);
        let (source, now) = (self.source(), verifier.clock.now());
        let attest = async || {
            let evidence = parse_token(token, request.hash, now, settings.max_skew)?;
            let scope = settings.scopes.get(evidence.provider());
            let provider =
                scope.and_then(|scope| verifier.providers.in_scope(scope)).ok_or_else(|| {
                    let scope = scope.map_or(evidence.provider(), String::as_str);
                    Refusal::UnknownScope { scope: format!("{scope} and in kops.groups") }
                })?;
            Ok((
                deadline.bound(provider.attest_kops(&evidence, request.hash, source)).await?,
                provider,
            ))
        };
        let mut retry = deadline.retry();
        loop {
            match self.attempt.run(Check::Evidence, attest()).await {
                Ok(attested) => return Ok(attested),
                Err(refusal) => retry.after(refusal, &mut self.attempt).await?,
            }
        }
    }

    async fn locate(
        &mut self,
        provider: &dyn Provider,
        attestation: &Attestation,
    ) -> Result<KopsCheck, Refusal> {
        let Verifier { policy, ledger, .. } = self.verifier;
        let (instance, source) = (attestation.instance(), self.source());
        let look_up = self.deadline.bound(async {
            let lookup = provider.look_up(instance).await?;
            // The last checks read the record again, and refuse the request if this missed anything.
            let record =
                ledger.recent_record(instance, |record| *record == Record::default()).await?;
            Ok((Lookup { attestation: attestation.clone(), lookup, policy }, record))
        });
        let (Lookup { lookup, .. }, record) = self.attempt.run(Check::LookUp, look_up).await?;
        self.attempt.add(&record);
        let locate =
            async { policy.locate_kops(&self.served.rules, attestation, lookup, &record, source) };
        self.attempt.run(Check::Group, locate).await
    }

    async fn call_back(
        &mut self,
        callback: KopsCallback,
        request: &Request,
    ) -> Result<Proven, Refusal> {
        let caller = Caller { class: CallerClass::Stranger, source: self.source() };
        let call_back = async {
            let challenge = request.challenge.as_ref().ok_or_else(|| {
                Refusal::BadRequest("callback failed: the request has no challenge".into())
            })?;
            let own =
                self.served.pki.caller.current().ok_or_else(|| {
                    Refusal::Unavailable("no certificate for the callback".into())
                })?;
            let dial = self.kops.dialer.dial(&callback, challenge, own);
            let (answer, port_conflicts) =
                self.verifier.call_back(callback.target(), caller, dial).await?;
            callback.check_answer(&challenge.secret.0, &answer, &port_conflicts)
        };
        self.attempt.run(Check::Callback, call_back).await
    }

    async fn answer(
        &mut self,
        proven: &Proven,
        request: &Request,
        (token, body): (&str, &[u8]),
        mut permit: Permit<'_>,
        may_watch: bool,
    ) -> Result<Reply, Refusal> {
        let verifier @ Verifier { committer, clock, .. } = self.verifier;

        let judge = judge(verifier, proven, request.hash_of_keys(), &mut permit, may_watch);
        let (bootstrap, basis) = self.attempt.run(Check::Need, judge).await?;
        if !self.wants_certificates {
            drop(permit);
            let config = self.kops.configs.of(proven, token, body).await?;
            return committer.kops_config(&self.attempt, &bootstrap, config).await;
        }
        let to_sign = (&self.served.pki, request);
        let reply = committer
            .kops_certificates(&self.attempt, &bootstrap, basis, to_sign, clock.now())
            .await?;
        verifier.joined(bootstrap.is_first_join(), self.began);
        Ok(reply)
    }

    fn source(&self) -> IpAddr {
        self.attempt.source.ip()
    }
}

/// Runs the last checks. The ledger's watch may let a first join pass, but only a fresh read refuses one.
async fn judge<'p>(
    verifier: &Verifier,
    proven: &'p Proven,
    keys: Option<Fingerprint>,
    permit: &mut Permit<'_>,
    may_watch: bool,
) -> Result<(Bootstrap<'p>, Basis), Refusal> {
    let (instance, name) = (&proven.instance().id, &proven.node().name);
    if may_watch
        && let Some(state) = verifier.watched_for_join(instance, name).await
        && state.0.value == Record::default()
        && let Ok(judged) = judge_on(state, verifier, proven, keys, permit).await
    {
        return Ok(judged);
    }
    judge_on(verifier.read_for_join(instance, name).await?, verifier, proven, keys, permit).await
}

async fn judge_on<'p>(
    (record, name): JoinState,
    verifier: &Verifier,
    proven: &'p Proven,
    keys: Option<Fingerprint>,
    permit: &mut Permit<'_>,
) -> Result<(Bootstrap<'p>, Basis), Refusal> {
    let enforcer = verifier.enforcer.as_ref().expect("a valid config with `kops` has `kubernetes`");
    let (instance, node) = (&proven.instance().id, proven.node());

    let lock = Lock::Name(node.name.clone());
    let context = KopsContext {
        record: record.value,
        gone: permit
            .release_while(takeover::owner_gone(verifier, instance, node, &lock, &name))
            .await?,
        owner: name.owner().cloned(),
        // A Node that the watch does not show yet can have no pods.
        node: match enforcer.may_have_node(&node.name) {
            true => enforcer.cluster.seen_node(&node.name).await?,
            false => None,
        },
        outages: verifier.outages.ready(verifier.clock.now()),
        now: verifier.clock.now(),
    };
    let bootstrap = proven.judge(keys, context)?;
    verifier.limits.check_renewal(instance)?;
    let stale_node = match bootstrap.replaces() {
        Some(_) => enforcer.cluster.node(&node.name).await?,
        None => None,
    };
    Ok((bootstrap, Basis { revision: record.revision, name, tpm: None, node: stale_node }))
}

/// The end of the time that one request is held for.
#[derive(Clone, Copy)]
struct Deadline<'a> {
    at: Instant,
    hold: Duration,
    cancellation: &'a CancellationToken,
}

struct Retry<'a> {
    deadline: Deadline<'a>,
    backoff: Backoff,
    /// The previous try, which says more than one that the deadline cut short.
    earlier: Option<(Refusal, Attempt)>,
}

impl<'a> Deadline<'a> {
    /// Bounds a step that changes nothing, and so may be dropped.
    async fn bound<T>(self, step: impl Future<Output = Result<T, Refusal>>) -> Result<T, Refusal> {
        match self.cancellation.run_until_cancelled(timeout_at(self.at, step)).await {
            Some(Ok(result)) => result,
            Some(Err(_)) => Err(Refusal::CloudUnavailable(format!("no answer in {:?}", self.hold))),
            None => Err(Refusal::Incomplete("the caller left, or the verifier is stopping".into())),
        }
    }

    fn retry(self) -> Retry<'a> {
        Retry {
            deadline: self,
            backoff: Backoff::with_jitter(FIRST_PAUSE, LONGEST_PAUSE),
            earlier: None,
        }
    }
}

impl Retry<'_> {
    /// Waits before the next try, or returns the refusal that ends the request.
    async fn after(&mut self, refusal: Refusal, attempt: &mut Attempt) -> Result<(), Refusal> {
        let Deadline { at, cancellation, .. } = self.deadline;
        if !refusal.code().is_retryable() {
            return Err(refusal);
        }
        if let Some((earlier, its_attempt)) = self.earlier.take().filter(|_| Instant::now() >= at) {
            *attempt = its_attempt;
            return Err(earlier);
        }
        let delay = self.backoff.next_delay();
        if Instant::now() + delay >= at
            || cancellation.run_until_cancelled(sleep(delay)).await.is_none()
        {
            return Err(refusal);
        }
        self.earlier = Some((refusal, attempt.clone()));
        Ok(())
    }
}
