//! Commits the approval of a kubelet's own signing request.

use nodeproof_audit::{CsrApproval, Receipt};
use nodeproof_decision::{Approval, Refusal};
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::signing::Csr;
use nodeproof_ledger::{LockState, Swap, plan};

use super::{Committer, Decision};
use crate::audit::AuditWriter;

struct Approve<'a> {
    cluster: &'a Cluster,
    csr: &'a Csr,
    approval: &'a Approval,
    owner: &'a LockState,
}

impl Committer {
    /// `owner` is the owner of the node's name, at the revision that `approval` was decided on.
    pub async fn csr_approval(
        &self,
        cluster: &Cluster,
        csr: &Csr,
        approval: Approval,
        owner: &LockState,
    ) -> Result<(), Refusal> {
        self.commit(Approve { cluster, csr, approval: &approval, owner }).await
    }
}

/// An agentless verifier changes no ledger, so its commit is only the record and the release.
pub async fn agentless_approval(
    audit_writer: &AuditWriter,
    cluster: &Cluster,
    csr: &Csr,
    approval: &Approval,
) -> Result<(), Refusal> {
    let receipt = audit_writer.record_decision(CsrApproval { name: &csr.name, approval }).await?;
    Ok(cluster.approve(csr, receipt).await?)
}

impl<'a> Decision for Approve<'a> {
    type Intent = CsrApproval<'a>;
    type Record = CsrApproval<'a>;
    type Released = ();

    /// The record comes first, so that the ledger never has an approval that the log lacks.
    fn intent(&self) -> Option<CsrApproval<'a>> {
        Some(CsrApproval { name: &self.csr.name, approval: self.approval })
    }

    /// The swap spends a token once, and cannot undo a revocation that came meanwhile.
    async fn swaps(&mut self, committer: &Committer) -> Result<Vec<Swap>, Refusal> {
        let Some(record) = self.approval.next_record() else { return Ok(Vec::new()) };
        Ok(plan::amend_owner(&*committer.ledger, self.owner, record.clone()).await?)
    }

    async fn record(
        &mut self,
        _: &Committer,
        intent: Option<Receipt<CsrApproval<'a>>>,
    ) -> Result<Receipt<CsrApproval<'a>>, Refusal> {
        Ok(intent.expect("`commit` records every intent"))
    }

    async fn release(
        self,
        committer: &Committer,
        receipt: Receipt<CsrApproval<'a>>,
    ) -> Result<(), Refusal> {
        self.cluster.approve(self.csr, receipt).await?;
        committer.audit_writer.metrics.reviewed("certificate", true);
        Ok(())
    }
}
