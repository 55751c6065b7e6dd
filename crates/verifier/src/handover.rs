//! A name or a TPM that another instance holds: finding out whether that is gone, and clearing up.

use std::sync::PoisonError;
use std::time::Duration;

use jiff::Timestamp;
use nodeproof_clouds::lookup::fact;
use nodeproof_decision::{Gone, Holder, Presence, Record, Refusal};
use nodeproof_kubernetes::nodes::Registered;
use nodeproof_protocol::message::Node;
use nodeproof_protocol::{Claim, NodeName};
use tokio::time::timeout;

use crate::ledger::Holding;
use crate::ledger::plan::Lock;
use crate::verifier::Verifier;

/// Absence shows only at the end of a sweep, which strangers can make slow.
const SWEEP_PATIENCE: Duration = Duration::from_secs(4);

impl Verifier {
    pub async fn is_name_s_holder_gone(
        &self,
        holder: Option<&Holder>,
        own: &Claim,
        node: &Node,
    ) -> Result<Option<Gone>, Refusal> {
        let is_cloud_s_name =
            self.policy.group(&node.group).is_some_and(|group| group.name_from == fact::NAMES[0]);
        self.is_gone(holder, own, &Lock::Name(node.name.clone()), is_cloud_s_name).await
    }

    /// Asks the provider of another instance that is pinned to the lock whether it is still there.
    pub async fn is_gone(
        &self,
        holder: Option<&Holder>,
        own: &Claim,
        lock: &Lock,
        is_cloud_s_name: bool,
    ) -> Result<Option<Gone>, Refusal> {
        let rival = holder.filter(|holder| holder.instance != *own && lock.is_in(&holder.record));
        let rival = rival.filter(|rival| self.is_account_known(&rival.instance, &rival.record));
        // With no provider to ask, nobody says that it is gone.
        let Some((rival, Ok(provider))) =
            rival.map(|rival| (&rival.instance, self.providers.of(&rival.instance)))
        else {
            return Ok(None);
        };
        let presence = match timeout(SWEEP_PATIENCE, provider.look_up(rival)).await {
            Ok(presence) => presence?,
            Err(_) => provider.look_up_alone(rival).await?,
        };
        let gone = self.absences.lock().unwrap_or_else(PoisonError::into_inner).judge(
            rival.clone(),
            &presence,
            Timestamp::now(),
        );
        let is_replaced = is_cloud_s_name && provider.keeps_names_apart(own, rival);
        if presence != Presence::NotListed || (gone.is_none() && !is_replaced) {
            return Ok(gone);
        }
        // A list can skip an instance, and another account's credentials see none.
        let is_absent = provider.look_up_alone(rival).await? == Presence::NotListed
            && self.providers.could_see(rival).await;
        Ok(gone.or_else(|| Gone::replaced(rival.clone(), &presence)).filter(|_| is_absent))
    }

    /// Some clouds' claims name no account, and then only its group says which entry found it. To
    /// the other entries it looks deleted.
    pub fn is_account_known(&self, instance: &Claim, record: &Record) -> bool {
        !matches!(instance, Claim::Cloud { .. })
            || record.pin.as_ref().is_none_or(|pin| self.policy.group(&pin.group).is_some())
    }

    /// The new kubelet would take it over, with its pods and a provider ID that cannot be changed.
    /// This comes before the swap, after which a retry would no longer know whose Node it is.
    pub async fn remove_stale_node(
        &self,
        old: &Claim,
        name: &NodeName,
        registered: Option<Registered>,
        holding: &Holding,
    ) -> Result<(), Refusal> {
        let Some(gate) = &self.gate else {
            tracing::warn!("if the Node of {old} is left over, run `kubectl delete node {name}`");
            return Ok(());
        };
        let Some(stale) = registered else { return Ok(()) };
        // A machine that was only forgotten may have joined again meanwhile.
        if self.ledger.holding(name).await?.holder != holding.holder {
            return Err(Refusal::LostRace);
        }
        if !gate.cluster.delete_node(&stale).await? {
            return Err(Refusal::NodeLingers { name: name.clone(), holder: old.clone() });
        }
        tracing::info!("removed the Node {name} of {old}");
        Ok(())
    }
}
