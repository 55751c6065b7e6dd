//! Reports denials as audit records and Kubernetes Events, outside the request path. A denied
//! kubelet retries many times a second, so the first denial is reported immediately and the repeats
//! as one count a minute.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nodeproof_audit::{Denied, Event};
use nodeproof_kubernetes::Cluster;
use nodeproof_protocol::NodeName;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::audit::AuditWriter;

const PERIOD: Duration = Duration::from_secs(60);
/// These limit the distinct denials in one period, for each user and in total. Above the limits,
/// denials are counted with less detail.
const KINDS_PER_USER: usize = 20;
const KINDS: usize = 10_000;
/// At most this many Events wait to be sent. A dropped Event's denial is still in the audit log.
const EVENTS: usize = 1000;

#[derive(Default)]
pub struct Reports {
    state: Mutex<State>,
    to_write: Notify,
    to_send: Notify,
}

#[derive(Default)]
struct State {
    /// The denials of this period, each with the number of repeats that are not recorded yet.
    seen: HashMap<Denied, u64>,
    kinds_by_user: HashMap<String, usize>,
    unwritten: Vec<(Denied, u64)>,
    warned: std::collections::HashSet<(NodeName, String)>,
    unsent: Vec<Warning>,
}

struct Warning {
    node: NodeName,
    kind: &'static str,
    message: String,
}

impl Reports {
    /// `is_known` is whether the node exists in the ledger or the cluster.
    pub fn denied(&self, mut denied: Denied, is_known: bool) {
        if let Some(node) = denied.node.as_ref().filter(|_| is_known) {
            let (kind, verb) = if denied.enforced {
                ("NodeproofDenied", "denied")
            } else {
                ("NodeproofWouldDeny", "would have denied")
            };
            let Denied { gate, reason, detail, .. } = &denied;
            self.warn(node, kind, reason, format!("{verb} a {gate}: {reason}: {detail}"));
        }
        let mut state = self.state();
        if !state.seen.contains_key(&denied) {
            let is_full = state.seen.len() >= KINDS;
            if is_full || state.kinds_by_user.get(&denied.user) >= Some(&KINDS_PER_USER) {
                let user = if is_full { String::new() } else { denied.user };
                denied = Denied {
                    user,
                    credential: None,
                    node: None,
                    detail: "too many kinds to list".into(),
                    ..denied
                };
            }
        }
        if let Some(count) = state.seen.get_mut(&denied) {
            *count += 1;
            return;
        }
        *state.kinds_by_user.entry(denied.user.clone()).or_default() += 1;
        state.seen.insert(denied.clone(), 0);
        state.unwritten.push((denied, 1));
        self.to_write.notify_one();
    }

    /// Queues a warning Event, at most once a minute for each node and reason.
    pub fn warn(&self, node: &NodeName, kind: &'static str, reason: &str, message: String) {
        let mut state = self.state();
        if state.unsent.len() < EVENTS && state.warned.insert((node.clone(), reason.into())) {
            state.unsent.push(Warning { node: node.clone(), kind, message });
            self.to_send.notify_one();
        }
    }

    pub async fn write_records(&self, audit_writer: &AuditWriter, until: &CancellationToken) {
        let mut period_ends = Instant::now() + PERIOD;
        loop {
            let woken = tokio::time::timeout_at(period_ends, self.to_write.notified());
            let is_last = until.run_until_cancelled(woken).await.is_none();
            if is_last || Instant::now() >= period_ends {
                self.end_period();
                period_ends = Instant::now() + PERIOD;
            }
            let unwritten = std::mem::take(&mut self.state().unwritten);
            let write = |(denied, count): (Denied, u64)| {
                let Denied { gate, user, reason, enforced, .. } = &denied;
                tracing::warn!(gate, user, reason, enforced, count, "denied: {}", denied.detail);
                audit_writer.note(Event::Denied { denied, count })
            };
            futures_util::future::join_all(unwritten.into_iter().map(write)).await;
            if is_last {
                return;
            }
        }
    }

    pub async fn send_events(&self, cluster: &Cluster) {
        loop {
            self.to_send.notified().await;
            let unsent = std::mem::take(&mut self.state().unsent);
            for Warning { node, kind, message } in unsent {
                if let Err(error) = cluster.record_warning(&node, kind, &message).await {
                    tracing::warn!(%node, "cannot create an Event: {error}");
                }
            }
        }
    }

    fn end_period(&self) {
        let State { seen, kinds_by_user, unwritten, warned, .. } = &mut *self.state();
        unwritten.extend(seen.drain().filter(|(_, count)| *count > 0));
        kinds_by_user.clear();
        warned.clear();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn denied(user: &str, detail: usize) -> Denied {
        let (user, detail, node) = (user.into(), detail.to_string(), "n".parse().ok());
        Denied {
            gate: "request".into(),
            user,
            credential: None,
            node,
            reason: "revoked".into(),
            detail,
            enforced: true,
        }
    }

    #[test]
    fn a_flood_is_a_few_records_that_keep_its_count_and_bury_nobody_else() {
        let reports = Reports::default();
        for n in 0..3000 {
            reports.denied(denied("loud", n % 1000), true);
        }
        reports.denied(denied("quiet", 7), true);
        assert_eq!(reports.state().unwritten.last(), Some(&(denied("quiet", 7), 1)));
        reports.end_period();

        let state = reports.state();
        assert_eq!(state.unwritten.len(), 2 * (KINDS_PER_USER + 1) + 1);
        assert_eq!(state.unwritten.iter().map(|(_, count)| count).sum::<u64>(), 3001);
        assert_eq!(state.unsent.len(), 1);
    }
}
