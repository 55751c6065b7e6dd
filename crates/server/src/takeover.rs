//! The takeover of a name or TPM that another instance owns: checking that the previous owner no
//! longer exists, and deleting its Node.

use std::sync::PoisonError;
use std::time::Duration;

use jiff::Timestamp;
use nodeproof_decision::{Gone, Holder, Presence, Record, Refusal};
use nodeproof_kubernetes::nodes::Registered;
use nodeproof_ledger::Holding;
use nodeproof_ledger::plan::Lock;
use nodeproof_protocol::message::Node;
use nodeproof_protocol::{Claim, NodeName};
use nodeproof_providers::lookup::fact;
use tokio::time::timeout;

use crate::verifier::Verifier;

/// A missing instance shows only when a coalesced list call ends, and unauthenticated callers can
/// slow that call down. After this time the instance is looked up on its own.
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

    /// If another instance is registered with the lock's name or TPM, asks that instance's provider
    /// whether it still exists.
    pub async fn is_gone(
        &self,
        holder: Option<&Holder>,
        own: &Claim,
        lock: &Lock,
        is_cloud_s_name: bool,
    ) -> Result<Option<Gone>, Refusal> {
        let rival = holder.filter(|holder| holder.instance != *own && lock.is_in(&holder.record));
        let rival = rival.filter(|rival| self.is_account_known(&rival.instance, &rival.record));
        // With no provider to ask, the owner is assumed to exist.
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
        // A list call can skip an instance, and credentials for the wrong account find none at all.
        let is_absent = provider.look_up_alone(rival).await? == Presence::NotListed
            && self.providers.could_see(rival).await;
        Ok(gone.or_else(|| Gone::replaced(rival.clone(), &presence)).filter(|_| is_absent))
    }

    /// Returns whether the config still covers the instance's account. Some clouds' claims name no
    /// account, so only the instance's group shows which config entry found it. Under any other
    /// entry the instance would look deleted.
    pub fn is_account_known(&self, instance: &Claim, record: &Record) -> bool {
        !matches!(instance, Claim::Cloud { .. })
            || record.pin.as_ref().is_none_or(|pin| self.policy.group(&pin.group).is_some())
    }

    /// Deletes the previous owner's Node. Otherwise the new kubelet would inherit that Node, with
    /// its pods and its immutable provider ID. This must run before the ledger is updated, because
    /// afterwards a retry could no longer tell whose Node it is.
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
        // A machine that was only forgotten (`nodes forget`) may have joined again in the meantime.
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
