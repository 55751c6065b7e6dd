//! The CSR approver, which handles the signing requests that kubelets make themselves.
//!
//! It keeps no essential state: each step follows from the current request and ledger. So any
//! replica can finish what another began.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use nodeproof_audit::{Event, Signing};
use nodeproof_decision::{
    Approval, Certificate, Denial, Judged, Policy, Record, Refusal, Renewal, Usage, Verdict,
};
use nodeproof_kubernetes::signing::{Csr, Stage};
use nodeproof_ledger::Holding;
use nodeproof_ledger::plan::{self, Change};
use nodeproof_protocol::NodeName;
use tokio::sync::Semaphore;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;

use super::Gate;

/// This many concurrent requests are enough to fill a cloud's batched lookup.
const AT_ONCE: usize = 200;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Each replica waits a random time up to this long, so that usually only one of them does the work
/// and records it.
const STAGGER: Duration = Duration::from_millis(250);
/// A used token is deleted only after this delay, because the kubelet still needs it to fetch the
/// certificate.
const TOKEN_GRACE: Duration = Duration::from_secs(5);

/// An API server renews its lease every ten seconds, so a lease older than this is stale.
const LEASE_AGE: SignedDuration = SignedDuration::from_mins(1);

/// Runs one task for each signing request, and aborts the task when the request changes.
pub async fn run(gate: &Arc<Gate>) {
    let (mut tasks, room) = (JoinSet::new(), Arc::new(Semaphore::new(AT_ONCE)));
    let mut running = HashMap::<String, (Arc<Csr>, AbortHandle)>::new();
    loop {
        gate.requested.notified().await;
        while tasks.try_join_next().is_some() {}
        let mut before = std::mem::take(&mut running);
        for csr in gate.requests.values() {
            let uid = csr.request.uid.clone();
            let unchanged = before.get(&uid).is_some_and(|(known, _)| *known == csr);
            let entry = match unchanged.then(|| before.remove(&uid)).flatten() {
                Some(entry) => entry,
                None => (csr.clone(), tasks.spawn(see_through(gate.clone(), csr, room.clone()))),
            };
            running.insert(uid, entry);
        }
        before.values().for_each(|(_, task)| task.abort());
        // This pause batches changes during a join storm.
        sleep(Duration::from_millis(20)).await;
    }
}

async fn see_through(gate: Arc<Gate>, csr: Arc<Csr>, room: Arc<Semaphore>) {
    if matches!(csr.stage, Stage::Approved | Stage::Closed(_)) {
        return;
    }
    if gate.settings.holds_ledger {
        sleep(STAGGER.mul_f64(fastrand::f64())).await;
    }
    let mut pause = FIRST_PAUSE;
    loop {
        let turn = room.acquire().await;
        let result = match &csr.stage {
            Stage::Signed(der) => gate.list(&csr, der).await,
            _ => gate.decide(&csr).await,
        };
        drop(turn);
        match result {
            Ok(()) => break,
            Err(Refusal::LostRace) => {}
            Err(cause) => {
                tracing::warn!(request = csr.name, "a signing request will be retried: {cause}")
            }
        }
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
    if let (Stage::Signed(_), true, Some(id)) =
        (&csr.stage, csr.request.has_own_token(), csr.request.token_id())
    {
        sleep(TOKEN_GRACE).await;
        if let Err(error) = gate.cluster.delete_token(id).await {
            tracing::warn!("the spent token {id} stays until it expires: {error}");
        }
    }
}

impl Gate {
    async fn decide(&self, csr: &Csr) -> Result<(), Refusal> {
        let (name, holding) = self.holding_for(csr).await?;
        let (name, approval) = match (self.judge_request(csr, name.as_ref(), &holding).await?, name)
        {
            (Ok(Some(approval)), Some(name)) => (name, approval),
            (Ok(_), _) => return Ok(()),
            (Err(denial), name) => {
                let enforces = self.enforces(&denial);
                self.journal.metrics.reviewed("certificate", false);
                self.report_as(
                    "certificate",
                    &csr.request.requester,
                    name,
                    holding.holder.is_some(),
                    &denial,
                    enforces,
                );
                return if enforces { Ok(self.cluster.deny(csr, &denial).await?) } else { Ok(()) };
            }
        };
        // If the ledger already has the request, its audit record was written earlier.
        if approval.next_record().is_some() || holding.holder.is_none() {
            self.journal.record(Event::Approved(signing(csr, &name, &holding))).await?;
            self.journal.metrics.reviewed("certificate", true);
        }
        if let Some(record) = approval.next_record() {
            self.swap(holding, record.clone()).await?;
        }
        Ok(self.cluster.approve(csr, approval).await?)
    }

    /// Adds a signed certificate to the record's allow list. If something else approved the
    /// request, as controller-manager does in `mode: audit`, it is checked now, so that the node is
    /// not denied when the mode changes.
    async fn list(&self, csr: &Csr, der: &[u8]) -> Result<(), Refusal> {
        let (request, now) = (&csr.request, Timestamp::now());
        let Some(issued) =
            Certificate::from_der(request.usage, der).filter(|issued| issued.expires_at > now)
        else {
            return Ok(());
        };
        let parent = request.requester.certificate.filter(|_| request.usage == Usage::Client);
        let issued = Certificate { renewal: parent.map(|of| Renewal { of, at: now }), ..issued };
        let (name, holding) = self.holding_for(csr).await?;
        let record = holding.holder().map(|holder| holder.record.clone()).unwrap_or_default();
        if record.lists(issued.usage, issued.fingerprint) {
            return Ok(());
        }
        // A later join has shown which certificates the machine holds, and may have dropped this
        // certificate on purpose.
        let is_outdated = record
            .pin
            .as_ref()
            .is_some_and(|pin| pin.renewed_at.as_second() > csr.created_at.as_second());
        let mut next = record.signed(&request.uid, &issued, now);
        if next.is_none() && !is_outdated {
            match self.judge_request(csr, name.as_ref(), &holding).await? {
                Ok(approval) => {
                    let approved = approval.as_ref().and_then(Approval::next_record).cloned();
                    next = approved.and_then(|record| record.signed(&request.uid, &issued, now));
                }
                // The request is older than this process, so the requester's state at that time is
                // unknown and no denial is reported.
                Err(_) if csr.created_at.as_second() < self.started_at.as_second() => {}
                Err(denial) => self.report_as(
                    "certificate",
                    &request.requester,
                    name.clone(),
                    holding.holder.is_some(),
                    &denial,
                    false,
                ),
            }
        }
        let Some((name, next)) = name.zip(next) else { return Ok(()) };
        self.journal
            .record(Event::Issued {
                signing: signing(csr, &name, &holding),
                certificate: (&issued).into(),
            })
            .await?;
        self.swap(holding, next).await
    }

    /// Decides on a signing request. The outer error is retryable. `None` means that the request is
    /// left alone.
    async fn judge_request(
        &self,
        csr: &Csr,
        name: Option<&NodeName>,
        holding: &Holding,
    ) -> Result<Result<Option<Approval>, Denial>, Refusal> {
        let is_registered = match name.filter(|_| holding.holder.is_none()) {
            Some(name) => self.cluster.node(name).await?.is_some(),
            None => false,
        };
        // The lifetime limit applies only to pending requests. Rejecting a certificate that is
        // already signed, for example after break-glass, would lock its node out.
        let is_limited = self.settings.webhooks.is_some() && csr.stage == Stage::Pending;
        let longest = is_limited.then(|| self.lifetime(csr.request.usage));
        let runs_api_server = match name.filter(|_| holding.holder.is_none()) {
            Some(name) if csr.request.token_id().is_some() => self
                .cluster
                .api_server_hosts()
                .await?
                .get(name)
                .is_some_and(|at| Timestamp::now().duration_since(*at) < LEASE_AGE),
            _ => false,
        };
        let policy = match name {
            Some(name) if runs_api_server => Cow::Owned(self.policy.with_control_plane(name)),
            Some(name) => self.policy_for(name, holding.holder()),
            None => Cow::Borrowed(&self.policy),
        };
        let node_addresses = match name.filter(|_| csr.request.usage == Usage::Serving) {
            Some(name) => self.trusted_addresses(name, &policy).await?,
            None => Vec::new(),
        };
        let found = Judged {
            holder: holding.holder(),
            is_registered,
            node_addresses: &node_addresses,
            runs_api_server,
            longest,
            kubelets_renew: self.gives_tokens,
            now: Timestamp::now(),
        };
        let entitled = match policy.judge_signing(&csr.request, &found) {
            Ok(Verdict::Governed(entitled)) => entitled,
            Ok(Verdict::Outside(approval)) => return Ok(Ok(Some(approval))),
            Ok(Verdict::LeaveAlone) => return Ok(Ok(None)),
            Err(denial) if denial.can_mend() => {
                return Err(Refusal::Unavailable(denial.to_string()));
            }
            Err(denial) => return Ok(Err(denial)),
        };
        let presence = self.providers.look_up(entitled.instance()).await?;
        match entitled.confirm(presence, &self.policy) {
            Err(denial) if denial.can_mend() => Err(Refusal::Unavailable(denial.to_string())),
            verdict => Ok(verdict.map(Some)),
        }
    }

    /// Returns the addresses on a Node that need no confirmation from a provider: those of a
    /// control-plane host, and those that a trusted controller wrote while the webhook blocks all
    /// other writers.
    async fn trusted_addresses(
        &self,
        name: &NodeName,
        policy: &Policy,
    ) -> Result<Vec<String>, Refusal> {
        if policy.rollout.is_control_plane(name.as_str()) {
            return Ok(self.cluster.node_addresses(name).await?);
        }
        if !self.settings.enforces
            || self.settings.webhooks.is_none()
            || policy.rollout.trusted_users.is_empty()
        {
            return Ok(Vec::new());
        }
        let servers = self.cluster.api_server_addresses().await?;
        let is_the_api_s = |text: &String| {
            servers.iter().chain(&self.api_servers).any(|server| text.parse() == Ok(server.ip()))
                || self.api_host.as_ref().is_some_and(|host| host.eq_ignore_ascii_case(text))
        };
        let mut addresses = self.cluster.node_addresses(name).await?;
        addresses.retain(|text| !is_the_api_s(text));
        Ok(addresses)
    }

    async fn holding_for(&self, csr: &Csr) -> Result<(Option<NodeName>, Holding), Refusal> {
        let Some(name) = csr.request.node() else { return Ok((None, Holding::default())) };
        let holding = self.ledger.holding(&name).await?;
        Ok((Some(name), holding))
    }

    /// Updates the record only if it is still the revision that was checked, so that a token is
    /// used only once and no revocation is lost.
    async fn swap(&self, holding: Holding, to: Record) -> Result<(), Refusal> {
        let stored = holding.holder.ok_or(Refusal::LostRace)?;
        let change = Change { instance: stored.value.instance, from: stored.revision, to };
        Ok(self
            .ledger
            .swap(plan::amend(&*self.ledger, change, &stored.value.record).await?)
            .await?)
    }
}

fn signing(csr: &Csr, node: &NodeName, holding: &Holding) -> Signing {
    Signing {
        request: csr.name.clone(),
        user: csr.request.requester.user.clone(),
        node: node.clone(),
        instance: holding.holder().map(|holder| holder.instance.to_string()),
        usage: csr.request.usage.as_str(),
    }
}
