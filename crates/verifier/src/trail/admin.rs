//! The chain that commands write, since `serve` is the only writer of its own.

use std::time::Duration;

use jiff::Timestamp;
use nodeproof_audit::{Event, Operator};
use nodeproof_kubernetes::Cluster;
use nodeproof_protocol::AuditId;
use tokio::time::timeout;

use super::{Writer, heads, home};
use crate::Error;
use crate::commands::host;
use crate::config::Config;
use crate::ledger::Ledger;

/// For what a command can do without.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Admin<'a> {
    pub config: &'a Config,
    pub cluster: Option<&'a Cluster>,
    /// Gets the new head. Failing that, it comes with the next command or from `serve`.
    pub ledger: Option<&'a dyn Ledger>,
}

impl Admin<'_> {
    pub async fn record(&self, event: impl FnOnce(Operator) -> Event) -> Result<AuditId, Error> {
        let asked = async { timeout(PATIENCE, self.cluster?.whoami()).await.ok()?.ok() };
        let by = Operator { user: host::user(), kubernetes_user: asked.await.map(|who| who.user) };
        let (writer, id) = (Writer::Admin(home(self.config, None)?), AuditId::fresh());
        let record = (id.clone(), event(by));
        writer.with(|chain| chain.append(&[record], Timestamp::now())).await?;
        if let Some(ledger) = self.ledger {
            let _ = timeout(PATIENCE, heads::keep(&writer, ledger, 0, None)).await;
        }
        Ok(id)
    }
}
