//! The only way that a credential, a secret or an approval leaves the verifier.
//!
//! An agent's join, a kOps node's request and a kubelet's signing request all go through
//! [`Committer::commit`]. Whatever is signed stays in this module until the audit log has given a
//! [`Receipt`] for that very decision.

mod agent;
mod csr;
mod issuer;
mod kops;

use std::sync::Arc;

use nodeproof_audit::{Audited, Receipt};
use nodeproof_decision::{Lock, NodeMetadata, Record, Refusal};
use nodeproof_kubernetes::Cluster;
use nodeproof_ledger::plan::{self, Change};
use nodeproof_ledger::{Ledger, LockState, Revision, Swap};
use nodeproof_protocol::{Claim, NodeName};

pub use self::csr::agentless_approval;
pub use self::issuer::Issuer;
use crate::audit::AuditWriter;
use crate::deny_list::DenyLists;

pub struct Committer {
    pub ledger: Arc<dyn Ledger>,
    pub audit_writer: Arc<AuditWriter>,
    pub deny_lists: Arc<DenyLists>,
    pub cluster: Option<Cluster>,
    pub issuer: Issuer,
}

/// What a join was decided on. Its commit fails if the ledger's part has changed since.
pub struct Basis {
    pub revision: Revision,
    pub name: LockState,
    pub tpm: Option<(Lock, LockState)>,
    /// The Node object of that name. Only a join that may replace it reads it.
    pub node: Option<NodeMetadata>,
}

/// The parts of a commit that differ between kinds of decision.
trait Decision {
    type Intent: Audited;
    type Record: Audited;
    type Released;

    /// Returns a record to write first, if the commit would otherwise leave no trace of itself
    /// when it is interrupted.
    fn intent(&self) -> Option<Self::Intent> {
        None
    }

    async fn swaps(&mut self, committer: &Committer) -> Result<Vec<Swap>, Refusal>;

    /// Writes the decision's record, after any signing that has to wait for the ledger.
    async fn record(
        &mut self,
        committer: &Committer,
        intent: Option<Receipt<Self::Intent>>,
    ) -> Result<Receipt<Self::Record>, Refusal>;

    async fn release(
        self,
        committer: &Committer,
        receipt: Receipt<Self::Record>,
    ) -> Result<Self::Released, Refusal>;
}

impl Committer {
    async fn commit<D: Decision>(&self, mut decision: D) -> Result<D::Released, Refusal> {
        // Step 1: record the intent. After a crash between steps 2 and 3, the retry of a first join
        // looks like a renewal, and only this record shows that it was not.
        let intent = match decision.intent() {
            Some(intent) => Some(self.audit_writer.record_decision(intent).await?),
            None => None,
        };
        self.audit_writer.check_writable()?;

        // Step 2: change the ledger by compare-and-swap. Of two rivals, only one gets past this.
        let swaps = decision.swaps(self).await?;
        if !swaps.is_empty() {
            self.ledger.swap(swaps).await?;
        }

        // Step 3: write the record to disk.
        let receipt = decision.record(self, intent).await?;

        // Step 4: spend the receipt.
        decision.release(self, receipt).await
    }

    /// Returns the swaps that register `instance` as `record` says.
    async fn register(
        &self,
        instance: &Claim,
        name: &NodeName,
        record: Record,
        replaces: Option<&Claim>,
        basis: Basis,
    ) -> Result<Vec<Swap>, Refusal> {
        if let Some(previous) = replaces {
            self.remove_stale_node(previous, name, &basis).await?;
        }
        let tpm = basis.tpm.filter(|(lock, _)| lock.is_in(&record));
        let locks = [(Lock::Name(name.clone()), basis.name)].into_iter().chain(tpm).collect();
        Ok(plan::join(
            Change { instance: instance.clone(), from: basis.revision, to: record },
            locks,
        ))
    }

    /// The new kubelet would otherwise take over that Node, with its pods and a provider ID that
    /// cannot be changed. This comes before the swap, after which a retry would no longer know
    /// whose Node it is.
    async fn remove_stale_node(
        &self,
        previous: &Claim,
        name: &NodeName,
        basis: &Basis,
    ) -> Result<(), Refusal> {
        let Some(cluster) = &self.cluster else {
            tracing::warn!(
                "if the Node of {previous} is left over, run `kubectl delete node {name}`"
            );
            return Ok(());
        };
        let Some(stale) = &basis.node else { return Ok(()) };
        // A machine that was only forgotten may have joined again meanwhile.
        if self.ledger.lock_state(name).await?.owner != basis.name.owner {
            return Err(Refusal::LostRace);
        }
        if !cluster.delete_node(stale).await? {
            return Err(Refusal::NodeLingers { name: name.clone(), owner: previous.clone() });
        }
        tracing::info!("removed the Node {name} of {previous}");
        Ok(())
    }
}
