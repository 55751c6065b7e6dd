//! Commits an agent's join.

use nodeproof_audit::{Attempt, JoinIntent, JoinResult, Receipt};
use nodeproof_decision::{Admitted, Refusal};
use nodeproof_ledger::{Swap, plan};
use nodeproof_protocol::message::Grant;
use nodeproof_protocol::printable;

use super::issuer::Credentials;
use super::{Basis, Committer, Decision};

struct AgentJoin<'a> {
    join: JoinIntent<'a>,
    basis: Option<Basis>,
    credentials: Credentials,
    signs_through_kubernetes: bool,
}

impl Committer {
    pub async fn agent_join(
        &self,
        attempt: &Attempt,
        admitted: Admitted,
        basis: Basis,
    ) -> Result<Grant, Refusal> {
        self.commit(AgentJoin {
            credentials: self.issuer.prepare(&admitted).await?,
            join: JoinIntent { attempt, admitted: &admitted },
            basis: Some(basis),
            signs_through_kubernetes: self.issuer.signs_through_kubernetes(),
        })
        .await
    }
}

impl<'a> Decision for AgentJoin<'a> {
    type Intent = JoinIntent<'a>;
    type Record = JoinResult<'a>;
    type Released = Grant;

    /// A certificate that Kubernetes signs can be read from the cluster before step 3.
    fn intent(&self) -> Option<JoinIntent<'a>> {
        let admitted = self.join.admitted;
        (admitted.is_first_join() || admitted.has_new_key() || self.signs_through_kubernetes)
            .then_some(self.join)
    }

    async fn swaps(&mut self, committer: &Committer) -> Result<Vec<Swap>, Refusal> {
        let (admitted, basis) = (self.join.admitted, self.basis.take().ok_or(Refusal::LostRace)?);
        let record =
            admitted.next_record(self.credentials.certificates(), self.credentials.token());
        committer
            .register(admitted.claim(), &admitted.node().name, record, admitted.replaces(), basis)
            .await
    }

    async fn record(
        &mut self,
        committer: &Committer,
        intent: Option<Receipt<JoinIntent<'a>>>,
    ) -> Result<Receipt<JoinResult<'a>>, Refusal> {
        if let Some(intent) = intent {
            committer.issuer.sign_through_kubernetes(intent, &mut self.credentials).await?;
        }
        let result = JoinResult {
            attempt: self.join.attempt,
            admitted: self.join.admitted,
            certificates: self.credentials.certificates().into(),
            token_id: self.credentials.token().map(|token| token.id),
        };
        committer.audit_writer.record_decision(result).await
    }

    async fn release(
        self,
        committer: &Committer,
        receipt: Receipt<JoinResult<'a>>,
    ) -> Result<Grant, Refusal> {
        let (Committer { ledger, deny_lists, issuer, .. }, admitted) =
            (committer, self.join.admitted);
        let (node, instance, audit_id) =
            (&admitted.node().name, admitted.claim(), receipt.id().clone());
        if self.signs_through_kubernetes {
            let allow =
                |record| admitted.with_later_certificates(record, self.credentials.certificates());
            plan::edit(&**ledger, instance, allow).await?.ok_or(Refusal::LostRace)?;
        }
        Box::pin(deny_lists.lift(node, &**ledger)).await;
        let grant = issuer.grant(receipt, self.credentials).await?;
        tracing::info!(%node, %instance, first_join = admitted.is_first_join(), %audit_id, "joined");
        for finding in admitted.findings() {
            tracing::warn!(%node, %audit_id, "{}", printable(finding));
        }
        Ok(grant)
    }
}
