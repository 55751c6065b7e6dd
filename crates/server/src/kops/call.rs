//! One nodeup request from start to end.
//!
//! nodeup repeats a refused first call with no pause. So retryable failures are retried within the
//! request, and the refusal of a first call is delayed until the request's deadline.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use nodeproof_audit::{Attempt, Cloud, Event, IssuedCertificate, Step};
use nodeproof_decision::kops::{Bootstrap, Proven, Reach, StockCircumstances, StockProof};
use nodeproof_decision::{Check, Refusal};
use nodeproof_kops::{Reply, Request, Wanted, parse_token};
use nodeproof_ledger::plan::{self, Change, Lock};
use nodeproof_ledger::{Holding, Revision};
use nodeproof_protocol::{AuditId, Claim, Fingerprint};
use nodeproof_providers::{Caller, Standing};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{Kops, Served};
use crate::enforcement::Gate;
use crate::verifier::Verifier;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct Call<'a> {
    verifier: &'a Verifier,
    gate: &'a Gate,
    kops: &'a Kops,
    served: Arc<Served>,
    /// This is cancelled when the caller disconnects or the verifier stops, and it ends every wait.
    unwanted: &'a CancellationToken,
    began: Instant,
    /// The content of the audit record, filled in as the request proceeds.
    attempt: Attempt,
    wants_certificates: bool,
}

impl<'a> Call<'a> {
    pub fn new(
        verifier: &'a Verifier,
        kops: &'a Kops,
        unwanted: &'a CancellationToken,
        source: SocketAddr,
    ) -> Self {
        let gate = verifier.gate.as_ref().expect("a valid config with `kops` has `kubernetes`");
        let attempt = Attempt { kops: Some("unproven"), ..Attempt::from_source(source) };
        Self {
            verifier,
            gate,
            kops,
            unwanted,
            served: kops.served(),
            began: Instant::now(),
            attempt,
            wants_certificates: false,
        }
    }

    /// The future must run to completion: dropping it halfway would leave an outcome with no audit
    /// record.
    pub async fn serve(
        &mut self,
        token: &str,
        body: &[u8],
        on_proven: impl FnOnce(&Claim),
    ) -> Result<Reply, Refusal> {
        let request = Request::parse(body)?;
        if let Wanted::Certificates { keys, keypair_ids } = &request.wanted {
            self.wants_certificates = true;
            keys.keys().try_for_each(|kind| self.served.pki.check_wanted(*kind, keypair_ids))?;
        }
        self.attempt.identity_key = request.hash_of_keys();
        let proven = self.prove(token, &request).await?;
        on_proven(&proven.instance().id);

        self.attempt.step = Step::Finish;
        self.attempt.checks.begin(Check::Need);
        match &request.wanted {
            Wanted::Config => self.keep_trying(|| self.configure(&proven, token, body)).await,
            Wanted::Certificates { .. } => {
                self.keep_trying(|| self.certify(&proven, &request)).await
            }
        }
    }

    /// Records a refusal. Returns the ID of the audit record, and whether to delay the reply.
    pub async fn refuse(&self, refusal: &Refusal) -> (Option<AuditId>, bool) {
        let (journal, is_first_call) = (&self.verifier.journal, !self.wants_certificates);
        if is_first_call && matches!(refusal, Refusal::AlreadyJoined { .. }) {
            return (journal.rebooted(&self.attempt).await, false);
        }
        (journal.refused(&self.attempt, refusal).await, is_first_call)
    }

    async fn prove(&mut self, token: &str, request: &Request) -> Result<Proven, Refusal> {
        let (verifier @ Verifier { policy, providers, ledger, .. }, Kops { settings, dialer, .. }) =
            (self.verifier, self.kops);
        let Served { rules, pki } = &*self.served.clone();
        let source = self.attempt.source.ip();

        self.attempt.step = Step::Evidence;
        self.attempt.checks.begin(Check::Evidence);
        let evidence = parse_token(token, request.hash, Timestamp::now(), settings.max_skew)?;
        let scope =
            settings.scopes.get(evidence.provider()).map_or(evidence.provider(), String::as_str);
        let provider =
            providers.in_scope(scope).filter(|_| settings.scopes.contains_key(evidence.provider()));
        let provider = provider.ok_or_else(|| Refusal::UnknownScope {
            scope: format!("{scope} and in kops.groups"),
        })?;
        let attestation = self
            .keep_trying(|| self.in_time(provider.attest_stock(&evidence, request.hash, source)))
            .await?;
        self.attempt.instance = Some(attestation.instance.to_string());
        self.attempt.evidence = Some(attestation.voucher.to_string());

        self.attempt.step = Step::LookUp;
        // This holds the audit details from the latest attempt that got an answer.
        let seen = Mutex::new(None);
        self.attempt.checks.begin(Check::LookUp);
        let locate = || async {
            let (presence, record) = (
                provider.look_up(&attestation.instance).await?,
                ledger.record(&attestation.instance).await?.value,
            );
            let cloud = Cloud::new(&presence, &attestation.voucher, policy);
            *seen.lock().await = Some((Some(cloud.into()), (&record).into()));
            policy.locate_stock(rules, &attestation, presence, &record, source)
        };
        let reach = self.keep_trying(|| self.in_time(locate())).await;
        let seen = seen.into_inner();
        if seen.is_some() {
            self.attempt.checks.begin(Check::Group);
        }
        (self.attempt.cloud, self.attempt.ledger) = seen.unwrap_or_default();

        let reach = reach?;
        (self.attempt.node, self.attempt.group) =
            (Some(reach.node().name.clone()), Some(reach.node().group.clone()));

        // The callback is not retried, because nodeup answers each request's challenge only once.
        let proven = match reach {
            Reach::Proven(proven) => proven,
            Reach::Callback(callback) => {
                (self.attempt.step, self.attempt.callback) =
                    (Step::Callback, Some(callback.target().address()));
                self.attempt.checks.begin(Check::Callback);
                let challenge = request.challenge.as_ref().ok_or_else(|| {
                    Refusal::BadRequest("callback failed: the request has no challenge".into())
                })?;
                let own = pki.caller.current().ok_or_else(|| {
                    Refusal::Unavailable("no certificate for the callback".into())
                })?;
                let caller = Caller { standing: Standing::Stranger, source };
                let _turn = verifier.limits.callback(callback.target(), caller).await?;
                let target = callback.target();
                target.check_clear(&verifier.diversions(target).await?)?;
                let answer = dialer.dial(&callback, challenge, own).await?;
                callback.check_answer(
                    &challenge.secret.0,
                    &answer,
                    &verifier.diversions(target).await?,
                )?
            }
        };
        (self.attempt.kops, self.attempt.proven) =
            (Some(proven.by().as_str()), proven.by() == StockProof::Callback);
        Ok(proven)
    }

    async fn configure(&self, proven: &Proven, token: &str, body: &[u8]) -> Result<Reply, Refusal> {
        let (bootstrap, ..) = self.judge(proven, None).await?;
        let mut config = self.kops.configs.of(proven, token, body).await?;
        if bootstrap.is_reboot() {
            config = config.without_secrets();
        }
        self.verifier.journal.record(Event::Configured { attempt: self.passed() }).await?;
        Ok(Reply { config: Some(config), ..Reply::default() })
    }

    async fn certify(&self, proven: &Proven, request: &Request) -> Result<Reply, Refusal> {
        let (Verifier { ledger, journal, .. }, name) = (self.verifier, &proven.node().name);
        let (bootstrap, from, holding) = self.judge(proven, request.hash_of_keys()).await?;
        let issued = request
            .keys()
            .map(|(kind, key)| self.served.pki.sign(&bootstrap, kind, key))
            .collect::<Result<Vec<_>, _>>()?;

        let (attempt, first_join) = (self.passed(), bootstrap.is_first_join());
        if first_join || bootstrap.has_new_keys() {
            let replaces = bootstrap.replaces().map(ToString::to_string);
            journal
                .record(Event::Admitted {
                    attempt: attempt.clone(),
                    first_join,
                    new_identity_key: false,
                    replaces,
                    adopts: None,
                })
                .await?;
        }
        journal.check_writable()?;
        if let Some(old) = bootstrap.replaces() {
            self.verifier
                .remove_stale_node(old, name, self.gate.cluster.node(name).await?, &holding)
                .await?;
        }
        let own: Vec<_> = issued
            .iter()
            .filter(|one| one.kind.is_the_node_s())
            .map(|one| one.certificate.clone())
            .collect();
        let change = Change {
            instance: bootstrap.claim().clone(),
            from,
            to: bootstrap.next_record(&own, Timestamp::now()),
        };
        ledger.swap(plan::join(change, vec![(Lock::Name(name.clone()), holding)])).await?;

        let certificates = issued
            .iter()
            .map(|one| IssuedCertificate {
                usage: one.kind.name().into(),
                ..(&one.certificate).into()
            })
            .collect();
        let event = Event::Joined {
            attempt,
            first_join,
            certificates,
            token_id: None,
            findings: bootstrap.findings(),
            pinned: None,
        };
        let receipt = journal.record(event).await?;
        tracing::info!(node = %name, instance = %bootstrap.claim(), first_join, audit_id = %receipt.id(), "joined through kOps's protocol");
        self.gate.record_changed();
        self.verifier.deny_lists.lift(name, &**ledger).await;
        journal.metrics.joined(first_join, self.began.elapsed());
        Ok(Reply {
            certificates: issued.into_iter().map(|one| (one.kind, one.pem)).collect(),
            config: None,
        })
    }

    /// Decides on the request. Also returns the ledger revisions that the decision was based on.
    async fn judge<'p>(
        &self,
        proven: &'p Proven,
        keys: Option<Fingerprint>,
    ) -> Result<(Bootstrap<'p>, Revision, Holding), Refusal> {
        let (claim, name) = (&proven.instance().id, &proven.node().name);
        let (record, holding) = self.verifier.read_for_join(claim, name).await?;
        let found = StockCircumstances {
            record: record.value,
            gone: self
                .verifier
                .is_name_s_holder_gone(holding.holder(), claim, proven.node())
                .await?,
            holder: holding.holder().cloned(),
            // A Node that is too new to be in the watch cache cannot have pods yet.
            node: if self.gate.may_have_node(name) {
                self.gate.cluster.seen_node(name).await?
            } else {
                None
            },
            outages: self.verifier.outages.ready(Timestamp::now()),
            now: Timestamp::now(),
        };
        let bootstrap = proven.judge(keys, found)?;
        self.verifier.limits.check_renewal(claim)?;
        Ok((bootstrap, record.revision, holding))
    }

    async fn keep_trying<T, F: Future<Output = Result<T, Refusal>>>(
        &self,
        step: impl Fn() -> F,
    ) -> Result<T, Refusal> {
        let (mut pause, mut earlier) = (FIRST_PAUSE, None);
        loop {
            let refusal = match step().await {
                Err(refusal) if refusal.code().can_mend() => refusal,
                settled => return settled,
            };
            let wait = pause.mul_f64(0.5 + fastrand::f64());
            if Instant::now() >= self.deadline() {
                // The earlier refusal is more informative than that of an attempt cut short by the
                // deadline.
                return Err(earlier.unwrap_or(refusal));
            }
            if Instant::now() + wait >= self.deadline()
                || self.unwanted.run_until_cancelled(sleep(wait)).await.is_none()
            {
                return Err(refusal);
            }
            (pause, earlier) = ((pause * 2).min(LONGEST_PAUSE), Some(refusal));
        }
    }

    /// Runs `step` until the deadline or until the request is cancelled. The step must change
    /// nothing, because it may be dropped.
    async fn in_time<T>(
        &self,
        step: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        let late = || {
            Err(Refusal::CloudUnavailable(format!("no answer in {:?}", self.kops.settings.hold)))
        };
        let ended = self.unwanted.run_until_cancelled(timeout_at(self.deadline(), step)).await;
        let left = || Refusal::Incomplete("the caller left, or the verifier is stopping".into());
        ended.ok_or_else(left)?.unwrap_or_else(|_| late())
    }

    /// Returns a copy of the attempt with its last check marked as passed.
    fn passed(&self) -> Attempt {
        let mut attempt = self.attempt.clone();
        attempt.checks.pass();
        attempt
    }

    fn deadline(&self) -> Instant {
        self.began + self.kops.settings.hold
    }
}
