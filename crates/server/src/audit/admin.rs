//! Commands write to a separate admin chain, because `serve` is the only writer of the verifier's
//! chain.

use std::time::Duration;

use nodeproof_audit::{Chain, Event, Head, Operator, Role};
use nodeproof_config::Config;
use nodeproof_kubernetes::Cluster;
use nodeproof_ledger::Ledger;
use nodeproof_protocol::AuditId;
use nodeproof_system::{Clock, Error};
use tokio::time::timeout;

use super::copy::ClusterCopy;
use super::{Writer, heads, home};

/// This timeout applies to a command's optional steps: looking up the Kubernetes user and saving
/// the head.
const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Admin<'a> {
    pub config: &'a Config,
    pub cluster: Option<&'a Cluster>,
    /// The chain's new head is saved in this ledger. If that fails, the next command or `serve`
    /// saves it.
    pub ledger: Option<&'a dyn Ledger>,
}

impl Admin<'_> {
    pub async fn record(&self, event: impl FnOnce(Operator) -> Event) -> Result<AuditId, Error> {
        Ok(self.record_before(event, async { Ok(()) }).await?.0)
    }

    /// Writes the record and then makes `change`. The ledger gets the new head only after that, or
    /// a backup could have the head and lack the change.
    pub async fn record_before(
        &self,
        event: impl FnOnce(Operator) -> Event,
        change: impl Future<Output = Result<(), nodeproof_ledger::Error>>,
    ) -> Result<(AuditId, Result<(), nodeproof_ledger::Error>), Error> {
        let asked = async { timeout(TIMEOUT, self.cluster?.whoami()).await.ok()?.ok() };
        let by = Operator {
            user: nodeproof_system::user::name(),
            kubernetes_user: asked.await.map(|who| who.user),
        };
        let home = home(self.config, None)?;
        let (writer, id) = (Writer::Admin(home.clone()), AuditId::fresh());
        let record = (id.clone(), event(by));
        let append = move |chain: &mut Chain| {
            let before = chain.head().clone();
            chain.append(&[record], Clock::System.now()).map(|()| before)
        };
        let before = writer.with(append).await?;
        let changed = change.await;
        // After a conflict, the caller records the same action again.
        if let (Some(ledger), Ok(()) | Err(nodeproof_ledger::Error::Conflict)) =
            (self.ledger, &changed)
        {
            let _ = timeout(TIMEOUT, follow(&writer, ledger, &before)).await;
        }
        // If this fails, the next command or this host's verifier uploads the record.
        if let Some(copy) = ClusterCopy::of(self.config, self.cluster) {
            let _ = timeout(TIMEOUT, copy.upload(&home, &home.chain(Role::Admin), &writer)).await;
        }
        Ok((id, changed))
    }

    /// Stores the chain's head in a ledger that a command has just made or restored.
    pub async fn keep_head(&self, ledger: &dyn Ledger) -> Result<(), Error> {
        heads::keep(&Writer::Admin(home(self.config, None)?), ledger, 0, None).await.map(drop)
    }
}

/// Saves the new head only if the ledger's head had reached `before`. A ledger that is further
/// behind may lack admin actions, so its head is left alone and `serve` applies the missing
/// records.
async fn follow(writer: &Writer, ledger: &dyn Ledger, before: &Head) -> Result<(), Error> {
    let kept = ledger.checkpoint(&before.chain).await?.value;
    if kept.map_or(0, |kept| kept.head.seq) >= before.seq {
        heads::keep(writer, ledger, 0, None).await?;
    }
    Ok(())
}
