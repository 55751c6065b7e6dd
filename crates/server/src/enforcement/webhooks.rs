//! The webhook handlers. A request is allowed from the watch cache. A denial is first confirmed
//! with an uncached read of the ledger, because the cache may not yet show a join on another
//! replica.

use std::sync::Arc;
use std::time::Duration;

use nodeproof_audit::Denied;
use nodeproof_decision::{Denial, LookupResult, NodeChange, Owner, Requester};
use nodeproof_kubernetes::review::{Access, Admission, Csr, Node};
use nodeproof_ledger::Cached;
use nodeproof_protocol::{Claim, NodeName, printable};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, SemaphorePermit};
use tokio::time::{sleep, timeout};

use super::Enforcer;

/// This fits within the two seconds that the API server allows the authorization webhook.
const READ_TIMEOUT: Duration = Duration::from_millis(1500);
/// A kubelet can use a certificate just before the approver adds it to the allow list, so the
/// webhook polls for it briefly.
const ALLOW_LIST_POLL: Duration = Duration::from_millis(100);
const ALLOW_LIST_POLLS: usize = 10;
const CLOUD_TIMEOUT: Duration = Duration::from_secs(5);

/// A verdict, with the name's owner that it was based on.
type Judgement = (Option<Arc<Owner>>, Result<(), Denial>);
/// After an error, the webhook's failure policy decides the outcome.
type Reply = Result<Value, nodeproof_ledger::Error>;

impl Enforcer {
    pub async fn authorize(&self, review: Access) -> Reply {
        let requester = review.requester();
        if review.is_probe() {
            return Ok(Access::reply(Some(Access::probe_answer(self.settings.enforces))));
        }
        let name = requester.node().and_then(|name| name.parse().ok());
        let (owner, verdict) = match &name {
            Some(name) => {
                self.judge(name, |owner| self.policy_for(name, owner).authorize(&requester, owner))
                    .await?
            }
            None => (None, self.policy.authorize(&requester, None)),
        };
        self.audit_writer.metrics.reviewed("request", verdict.is_ok());
        let denied = verdict.err().and_then(|denial| {
            let message = self.report("request", &requester, name, owner.is_some(), &denial);
            self.rules.applies(&denial).then_some(message)
        });
        Ok(Access::reply(denied))
    }

    pub fn unreadable(&self) -> Value {
        self.audit_writer.metrics.reviewed("request", false);
        let denial = Denial::Malformed("is too large, or cannot be read".into());
        let denied = self.report("request", &Requester::default(), None, false, &denial);
        Access::reply(self.settings.enforces.then_some(denied))
    }

    pub async fn validate_node(&self, review: Admission<Node>) -> Reply {
        let (requester, change) = (review.requester(), review.change());
        let (owner, verdict) = match &change {
            Some(change) => self.judge_node(&requester, change).await?,
            None => (None, Err(Denial::NotAdmitted)),
        };
        self.audit_writer.metrics.reviewed("node", verdict.is_ok());
        let Err(denial) = verdict else { return Ok(review.allow(None)) };
        // A kubelet tries to create its Node at every start, which changes nothing if the Node
        // exists.
        let exists = change
            .as_ref()
            .is_some_and(|change| change.is_new && self.nodes.get(change.name.as_str()).is_some());
        let message = match review.is_dry_run() || exists {
            true => message(&denial),
            false => self.report(
                "node",
                &requester,
                change.map(|change| change.name),
                owner.is_some(),
                &denial,
            ),
        };
        Ok(match (self.rules.applies(&denial), exists) {
            (true, true) => review.already_exists(message),
            (true, false) => review.deny(message),
            (false, _) => review.allow(Some(message)),
        })
    }

    /// Adds taints and the provider ID to a new Node. It denies nothing, because `validate_node`
    /// sees the Node after all mutations. It sets no labels, because NodeRestriction runs again
    /// after a mutation and would treat them as the kubelet's.
    pub async fn mutate_node(&self, review: Admission<Node>) -> Reply {
        let Some(NodeChange { name, .. }) = review.change() else {
            return Ok(review.add(&[], None));
        };
        // This read is uncached: a Node is created only once, and its taints must be those of the
        // latest join.
        let lock_state = self.ledger.lock_state(&name).await?;
        Ok(match lock_state.owner().and_then(|owner| owner.registration_for(name.as_str()).ok()) {
            Some(registration) => review.add(
                &self.policy.first_taints_for(registration),
                registration.profile.provider_id.as_ref(),
            ),
            None => review.add(&[], None),
        })
    }

    /// Limits the lifetime in a signing request. A kubelet requests no lifetime, and Kubernetes
    /// would then default to a year.
    pub async fn mutate_request(&self, review: Admission<Csr>) -> Reply {
        let Some(request) = review.signing_request() else { return Ok(review.allow(None)) };
        let owner = match request.node() {
            // The API server queues tokens' requests with the verifier's own. In a storm, those that wait for this
            // webhook would take every place, and a read would never get its turn.
            Some(name) => match self.ledger.cached(&name) {
                Some(Cached { owner: Some(owner), is_live: true }) => Some(owner),
                _ => self.ledger.managed_owner(&name).await?.map(Arc::new),
            },
            None => None,
        };
        let Some(Owner { record, .. }) = owner.as_deref() else { return Ok(review.allow(None)) };
        let configured = self.rules.lifetime(request.usage);
        let longest = record.registration.as_ref().map_or(configured, |registration| {
            registration.longest_life(request.usage, configured, self.clock.now())
        });
        let is_too_long = request.lifetime.is_none_or(|life| life > longest);
        Ok(if is_too_long { review.limit(longest) } else { review.allow(None) })
    }

    async fn judge_node(
        &self,
        requester: &Requester,
        change: &NodeChange,
    ) -> Result<Judgement, nodeproof_ledger::Error> {
        let judgement = self
            .judge(&change.name, |owner| {
                self.policy_for(&change.name, owner).check_node(requester, change, owner, None)
            })
            .await?;
        // A machine that has left the inventory is removed only once the file has settled. A
        // kubelet that restarts could create its Node before then.
        if let (Some(owner), Ok(())) = &judgement
            && change.is_new
            && requester.node().is_some()
            && matches!(owner.instance, Claim::Inventory { .. })
            && self.providers.look_up(&owner.instance).await == Ok(LookupResult::NotListed)
        {
            return Ok((judgement.0, Err(Denial::Unlisted)));
        }
        let (
            Some(owner),
            Err(Denial::UnverifiedAddress { .. } | Denial::UnverifiedProviderId { .. }),
        ) = &judgement
        else {
            return Ok(judgement);
        };
        // An address may have changed since the latest join, as a public address does at each
        // start.
        let look_up = async {
            let lookup = self.providers.look_up(&owner.instance).await.ok()?;
            self.policy
                .describe_again(&owner.instance, owner.record.registration.as_ref()?, lookup)
                .ok()
        };
        let fresh = timeout(CLOUD_TIMEOUT, look_up).await.ok().flatten();
        Ok((
            Some(owner.clone()),
            self.policy.check_node(requester, change, Some(owner), fresh.as_ref()),
        ))
    }

    async fn judge(
        &self,
        name: &NodeName,
        verdict: impl Fn(Option<&Owner>) -> Result<(), Denial>,
    ) -> Result<Judgement, nodeproof_ledger::Error> {
        // This holds the latest denial, which is returned if the ledger cannot be read.
        let mut denied = None;
        if let Some(Cached { owner, is_live }) = self.ledger.cached(name) {
            match verdict(owner.as_deref()) {
                settled @ (Ok(()) | Err(Denial::Revoked { .. } | Denial::Removed { .. }))
                    if is_live =>
                {
                    return Ok((owner, settled));
                }
                Ok(()) => {}
                no => denied = Some((owner, no)),
            }
        }
        let permits = self.uncached_read_permits(name);
        if let Some(no) = denied.take_if(|_| permits.is_none()) {
            return Ok(no);
        }
        let read = async {
            for _ in 0..ALLOW_LIST_POLLS {
                let owner = self.ledger.managed_owner(name).await?.map(Arc::new);
                let verdict = verdict(owner.as_deref());
                let is_listing =
                    owner.as_ref().is_some_and(|owner| !owner.record.approved.is_empty());
                if verdict != Err(Denial::UnknownCredential) || !is_listing {
                    return Ok((owner, verdict));
                }
                denied = Some((owner, verdict));
                sleep(ALLOW_LIST_POLL).await;
            }
            Err(nodeproof_ledger::Error::Conflict)
        };
        let late =
            |_| Err(nodeproof_ledger::Error::Failed(format!("no answer in {READ_TIMEOUT:?}")));
        timeout(READ_TIMEOUT, read).await.unwrap_or_else(late).or_else(|error| denied.ok_or(error))
    }

    /// Reports a denial, and returns the message for the caller.
    fn report(
        &self,
        review_kind: &'static str,
        requester: &Requester,
        node: Option<NodeName>,
        is_held: bool,
        denial: &Denial,
    ) -> String {
        self.report_as(review_kind, requester, node, is_held, denial, self.rules.applies(denial));
        message(denial)
    }

    /// Uncached reads are bounded, so that a flood of denied requests is no flood of reads. They are
    /// bounded for each node too, so that one node's flood denies no other.
    fn uncached_read_permits(
        &self,
        name: &NodeName,
    ) -> Option<(OwnedSemaphorePermit, SemaphorePermit<'_>)> {
        Some((
            self.uncached_reads_by_node.try_take(name.clone())?,
            self.uncached_reads.try_acquire().ok()?,
        ))
    }

    pub(super) fn report_as(
        &self,
        review_kind: &'static str,
        requester: &Requester,
        node: Option<NodeName>,
        is_held: bool,
        denial: &Denial,
        enforced: bool,
    ) {
        let is_known =
            is_held || node.as_ref().is_some_and(|name| self.nodes.get(name.as_str()).is_some());
        let (user, credential) = (printable(&requester.user), requester.certificate);
        let (reason, detail) = (denial.code(), printable(&denial.to_string()));
        self.reports.denied(
            Denied {
                gate: review_kind.into(),
                user,
                credential,
                node,
                reason: reason.into(),
                detail,
                enforced,
            },
            is_known,
        );
    }
}

fn message(denial: &Denial) -> String {
    format!("nodeproof: {}: {denial}", denial.code())
}
