//! The webhook handlers. A request is allowed from the watch cache. A denial is first confirmed
//! with an uncached read of the ledger, because the cache may not yet show a join on another
//! replica.

use std::sync::Arc;
use std::time::Duration;

use nodeproof_audit::Denied;
use nodeproof_decision::{Denial, Holder, NodeChange, Presence, Requester};
use nodeproof_kubernetes::review::{Access, Admission, Csr, Node};
use nodeproof_ledger::Cached;
use nodeproof_protocol::{Claim, NodeName, printable};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, SemaphorePermit};
use tokio::time::{sleep, timeout};

use super::Gate;

/// This fits within the two seconds that the API server allows the authorization webhook.
const READ_PATIENCE: Duration = Duration::from_millis(1500);
/// A kubelet can use a certificate just before the approver adds it to the allow list, so the
/// webhook polls for it briefly.
const LISTING_POLL: Duration = Duration::from_millis(100);
const LISTING_POLLS: usize = 10;
const CLOUD_PATIENCE: Duration = Duration::from_secs(5);

/// A verdict, with the name's owner that it was based on.
type Judgement = (Option<Arc<Holder>>, Result<(), Denial>);
/// After an error, the webhook's failure policy decides the outcome.
type Reply = Result<Value, nodeproof_ledger::Error>;

impl Gate {
    pub async fn authorize(&self, review: Access) -> Reply {
        let requester = review.requester();
        if review.is_probe() {
            return Ok(Access::reply(Some(Access::probe_answer(self.settings.enforces))));
        }
        let name = requester.node().and_then(|name| name.parse().ok());
        let (holder, verdict) = match &name {
            Some(name) => {
                self.judge(name, |holder| {
                    self.policy_for(name, holder).authorize(&requester, holder)
                })
                .await?
            }
            None => (None, self.policy.authorize(&requester, None)),
        };
        self.journal.metrics.reviewed("request", verdict.is_ok());
        let denied = verdict.err().and_then(|denial| {
            let message = self.report("request", &requester, name, holder.is_some(), &denial);
            self.rules.applies(&denial).then_some(message)
        });
        Ok(Access::reply(denied))
    }

    pub fn unreadable(&self) -> Value {
        self.journal.metrics.reviewed("request", false);
        let denial = Denial::Malformed("is too large, or cannot be read".into());
        let denied = self.report("request", &Requester::default(), None, false, &denial);
        Access::reply(self.settings.enforces.then_some(denied))
    }

    pub async fn validate_node(&self, review: Admission<Node>) -> Reply {
        let (requester, change) = (review.requester(), review.change());
        let (holder, verdict) = match &change {
            Some(change) => self.judge_node(&requester, change).await?,
            None => (None, Err(Denial::NotAdmitted)),
        };
        self.journal.metrics.reviewed("node", verdict.is_ok());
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
                holder.is_some(),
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
        let holding = self.ledger.holding(&name).await?;
        Ok(match holding.holder().and_then(|holder| holder.pin_on(name.as_str()).ok()) {
            Some(pin) => {
                review.add(&self.policy.first_taints_for(pin), pin.profile.provider_id.as_ref())
            }
            None => review.add(&[], None),
        })
    }

    /// Limits the lifetime in a signing request. A kubelet requests no lifetime, and Kubernetes
    /// would then default to a year.
    pub async fn mutate_request(&self, review: Admission<Csr>) -> Reply {
        let Some(request) = review.signing_request() else { return Ok(review.allow(None)) };
        let holder = match request.node() {
            Some(name) => self.ledger.governor(&name).await?,
            None => None,
        };
        let Some(Holder { record, .. }) = holder else { return Ok(review.allow(None)) };
        let configured = self.rules.lifetime(request.usage);
        let longest = record.pin.map_or(configured, |pin| {
            pin.longest_life(request.usage, configured, self.clock.now())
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
            .judge(&change.name, |holder| {
                self.policy_for(&change.name, holder).check_node(requester, change, holder, None)
            })
            .await?;
        // A machine that has left the inventory is removed only once the file has settled. A
        // kubelet that restarts could create its Node before then.
        if let (Some(holder), Ok(())) = &judgement
            && change.is_new
            && requester.node().is_some()
            && matches!(holder.instance, Claim::Inventory { .. })
            && self.providers.look_up(&holder.instance).await == Ok(Presence::NotListed)
        {
            return Ok((judgement.0, Err(Denial::Unlisted)));
        }
        let (
            Some(holder),
            Err(Denial::UnverifiedAddress { .. } | Denial::UnverifiedProviderId { .. }),
        ) = &judgement
        else {
            return Ok(judgement);
        };
        // An address may have changed since the latest join, as a public address does at each
        // start.
        let look_up = async {
            let presence = self.providers.look_up(&holder.instance).await.ok()?;
            self.policy.describe_again(&holder.instance, holder.record.pin.as_ref()?, presence).ok()
        };
        let fresh = timeout(CLOUD_PATIENCE, look_up).await.ok().flatten();
        Ok((
            Some(holder.clone()),
            self.policy.check_node(requester, change, Some(holder), fresh.as_ref()),
        ))
    }

    async fn judge(
        &self,
        name: &NodeName,
        verdict: impl Fn(Option<&Holder>) -> Result<(), Denial>,
    ) -> Result<Judgement, nodeproof_ledger::Error> {
        // This holds the latest denial, which is returned if the ledger cannot be read.
        let mut denied = None;
        if let Some(Cached { holder, is_live }) = self.ledger.cached(name) {
            match verdict(holder.as_deref()) {
                settled @ (Ok(()) | Err(Denial::Revoked { .. } | Denial::Removed { .. }))
                    if is_live =>
                {
                    return Ok((holder, settled));
                }
                Ok(()) => {}
                no => denied = Some((holder, no)),
            }
        }
        let turn = self.uncached_read_permits(name);
        if let Some(no) = denied.take_if(|_| turn.is_none()) {
            return Ok(no);
        }
        let read = async {
            for _ in 0..LISTING_POLLS {
                let holder = self.ledger.governor(name).await?.map(Arc::new);
                let verdict = verdict(holder.as_deref());
                let is_listing =
                    holder.as_ref().is_some_and(|holder| !holder.record.approved.is_empty());
                if verdict != Err(Denial::UnknownCredential) || !is_listing {
                    return Ok((holder, verdict));
                }
                denied = Some((holder, verdict));
                sleep(LISTING_POLL).await;
            }
            Err(nodeproof_ledger::Error::Conflict)
        };
        let late =
            |_| Err(nodeproof_ledger::Error::Failed(format!("no answer in {READ_PATIENCE:?}")));
        timeout(READ_PATIENCE, read).await.unwrap_or_else(late).or_else(|error| denied.ok_or(error))
    }

    /// Reports a denial, and returns the message for the caller.
    fn report(
        &self,
        gate: &'static str,
        requester: &Requester,
        node: Option<NodeName>,
        is_held: bool,
        denial: &Denial,
    ) -> String {
        self.report_as(gate, requester, node, is_held, denial, self.rules.applies(denial));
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
        gate: &'static str,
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
                gate: gate.into(),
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
