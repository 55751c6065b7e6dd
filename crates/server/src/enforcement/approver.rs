//! The controller that approves kubelets' own signing requests. `decision` returns an action for
//! each request, and this module performs it.

use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;
use nodeproof_audit::{Event, Signing};
use nodeproof_decision::{
    Approver, Certificate, CsrAction, CsrFact, CsrFacts, Denial, Record, Refusal,
};
use nodeproof_kubernetes::Requeue;
use nodeproof_kubernetes::signing::{Csr, Stage};
use nodeproof_ledger::{LockState, plan};
use tokio::time::sleep;

use super::Enforcer;

/// Each request is assigned to one replica, so that usually only one does the work and records it. Another that
/// has time takes up a request that is still pending after this long.
const TAKE_OVER_PENDING: SignedDuration = SignedDuration::from_secs(10);
/// A certificate is taken up sooner, because the webhook waits only a second for it to be allowed.
const TAKE_OVER_SIGNED: Duration = Duration::from_millis(400);
/// The kubelet needs its token once more, to fetch the certificate.
const TOKEN_GRACE: Duration = Duration::from_secs(5);

pub async fn run(enforcer: &Arc<Enforcer>) {
    enforcer
        .cluster
        .reconcile_requests(&enforcer.requests, |csr| reconcile(enforcer.clone(), csr))
        .await;
}

async fn reconcile(enforcer: Arc<Enforcer>, csr: Csr) -> Result<(), Requeue> {
    let certificate = match &csr.stage {
        Stage::Pending => None,
        Stage::Signed(der) => match Certificate::from_der(csr.request.usage, der) {
            None => return Ok(()),
            certificate => certificate,
        },
        Stage::Approved | Stage::Closed(_) => return Ok(()),
    };
    if !enforcer.is_assigned(&csr.request.uid) {
        if let Some(certificate) = &certificate
            && becomes_allowed(&enforcer, &csr, certificate).await
        {
            return Ok(());
        }
        let is_young =
            enforcer.clock.now().duration_since(csr.created_at).abs() < TAKE_OVER_PENDING;
        if enforcer.approvals.is_busy() || is_young && certificate.is_none() {
            return Err(Requeue);
        }
    }
    let _own = enforcer.approvals.try_take_for(&csr.request.requester.user).ok_or(Requeue)?;
    match decide(&enforcer, &csr, certificate.as_ref()).await {
        Ok(()) => {}
        Err(Refusal::LostRace) => return Err(Requeue),
        Err(cause) => {
            tracing::warn!(request = csr.name, "a signing request must wait: {cause}");
            return Err(Requeue);
        }
    }
    if let Some(id) =
        csr.request.token_id().filter(|_| certificate.is_some() && csr.request.has_own_token())
    {
        tokio::spawn(delete_spent_token(enforcer, id.into()));
    }
    Ok(())
}

async fn becomes_allowed(enforcer: &Enforcer, csr: &Csr, certificate: &Certificate) -> bool {
    let name = csr.request.node();
    let is_allowed = || {
        let owner = name.as_ref().and_then(|name| enforcer.ledger.cached(name)?.owner);
        owner.is_some_and(|owner| {
            owner.record.allows_certificate(certificate.usage, certificate.fingerprint)
        })
    };
    if !is_allowed() {
        sleep(TAKE_OVER_SIGNED.mul_f64(1.0 + fastrand::f64() / 2.0)).await;
    }
    is_allowed()
}

async fn decide(
    enforcer: &Enforcer,
    csr: &Csr,
    signed: Option<&Certificate>,
) -> Result<(), Refusal> {
    let (name, mut permit) = (csr.request.node(), enforcer.approvals.take().await?);
    let owner = match &name {
        Some(name) => enforcer.ledger.lock_state(name).await?,
        None => LockState::default(),
    };
    let mut facts = CsrFacts {
        owner: owner.owner().cloned(),
        is_api_server_host: name.as_ref().is_some_and(|name| enforcer.is_api_server_host(name)),
        ..CsrFacts::default()
    };
    let report = |denial: &Denial, is_enforced| {
        if signed.is_none() {
            enforcer.audit_writer.metrics.reviewed("certificate", false);
        }
        enforcer.report_as(
            "certificate",
            &csr.request.requester,
            name.clone(),
            owner.owner.is_some(),
            denial,
            is_enforced,
        );
    };
    loop {
        let approver = Approver {
            policy: &enforcer.policy,
            rules: &enforcer.rules,
            request: &csr.request,
            facts: &facts,
            now: enforcer.clock.now(),
        };
        let action = match signed {
            None => approver.on_pending(),
            Some(certificate) => approver.on_signed(certificate.clone(), csr.created_at),
        };
        match action {
            CsrAction::Fetch(fact @ (CsrFact::Instance(_) | CsrFact::Candidates(_))) => {
                permit.release_while(fetch(enforcer, fact, &mut facts)).await?;
                continue;
            }
            CsrAction::Fetch(fact) => {
                fetch(enforcer, fact, &mut facts).await?;
                continue;
            }
            CsrAction::Ignore => {}
            CsrAction::Approve(approval) => {
                enforcer.committer.csr_approval(&enforcer.cluster, csr, approval, &owner).await?
            }
            CsrAction::Deny(denial) => {
                report(&denial, true);
                enforcer.cluster.deny(csr, &denial).await?;
            }
            CsrAction::Report(denial) => report(&denial, false),
            CsrAction::RetryLater(denial) => return Err(Refusal::Unavailable(denial.to_string())),
            CsrAction::Allow(certificate, record) => {
                allow(enforcer, csr, &owner, &certificate, *record).await?
            }
        }
        return Ok(());
    }
}

async fn fetch(enforcer: &Enforcer, fact: CsrFact, facts: &mut CsrFacts) -> Result<(), Refusal> {
    let cluster = &enforcer.cluster;
    match fact {
        CsrFact::Node(name) => facts.node = Some(cluster.node(&name).await?),
        CsrFact::ApiServerLease(name) => {
            facts.api_server_lease = Some(cluster.api_server_hosts().await?.get(&name).copied())
        }
        CsrFact::NodeAddresses(name) => {
            facts.node_addresses = Some(cluster.node_addresses(&name).await?)
        }
        CsrFact::ApiAddresses => {
            let in_service = cluster.api_server_addresses().await?;
            facts.api_addresses = Some(
                in_service.iter().chain(&enforcer.api_servers).map(|server| server.ip()).collect(),
            );
        }
        CsrFact::Candidates(name) => {
            // A machine that the ledger knows, such as a revoked one, must show its own credentials.
            let mut unknown = Vec::new();
            for (claim, lookup) in enforcer.providers.candidates(cluster, &name).await? {
                let record = enforcer.ledger.record(&claim).await?.value;
                if record.registration.is_none()
                    && record.enrolled_key.is_none()
                    && !record.is_revoked_or_removed()
                {
                    unknown.push((claim, lookup));
                }
            }
            facts.candidates = Some(unknown);
        }
        CsrFact::Instance(instance) => {
            facts.instance = Some(enforcer.providers.look_up(&instance).await?)
        }
    }
    Ok(())
}

/// Puts a certificate on its machine's allow list.
async fn allow(
    enforcer: &Enforcer,
    csr: &Csr,
    owner: &LockState,
    certificate: &Certificate,
    record: Record,
) -> Result<(), Refusal> {
    let (name, instance) = csr.request.node().zip(owner.owner()).ok_or(Refusal::LostRace)?;
    let signing = Signing::new(&csr.name, &csr.request, &name, Some(&instance.instance));
    enforcer
        .audit_writer
        .record(Event::Issued { signing, certificate: certificate.into() })
        .await?;
    Ok(enforcer.ledger.swap(plan::amend_owner(&*enforcer.ledger, owner, record).await?).await?)
}

async fn delete_spent_token(enforcer: Arc<Enforcer>, id: String) {
    sleep(TOKEN_GRACE).await;
    if let Err(error) = enforcer.cluster.delete_token(&id).await {
        tracing::warn!("the spent token {id} stays until it expires: {error}");
    }
}
