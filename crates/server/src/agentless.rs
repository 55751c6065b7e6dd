//! The agentless verifier. It approves or denies kubelets' serving requests, and does nothing else: it has no
//! CA, listens on no port, and registers no machine.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use nodeproof_audit::{Denied, Event};
use nodeproof_config::Config;
use nodeproof_decision::{Denial, Edits, NodeMetadata, Policy, Refusal, TaintEdits};
use nodeproof_kubernetes::signing::{Csr, Stage};
use nodeproof_kubernetes::{Cluster, Requeue, WatchStatus};
use nodeproof_protocol::{NodeName, printable};
use nodeproof_system::{Clock, Error};
use tokio_util::sync::CancellationToken;

use crate::audit::AuditWriter;
use crate::commit::agentless_approval;
use crate::enforcement::{self, denials::Reports};
use crate::export::AuditTasks;
use crate::providers::{Inventory, Providers};
use crate::restore::Recovery;

struct Approver {
    policy: Policy,
    cluster: Cluster,
    providers: Providers,
    audit_writer: Arc<AuditWriter>,
    reports: Reports,
}

pub async fn run(
    config: &Config,
    clock: Clock,
    stop: impl Future<Output = ()>,
) -> Result<(), Error> {
    let cluster = enforcement::connect(config)
        .await?
        .expect("`agentless` is a key of the `kubernetes` section");
    // The ledger only keeps the audit log's head, so one that is lost can be made anew.
    nodeproof_ledger::create(&config.paths)?;
    let ledger = nodeproof_ledger::open_embedded(&config.paths)?;
    let audit_writer = Arc::new(AuditWriter::open(config, clock)?.under(config)?);
    let recovery = Arc::new(Recovery::new(config, ledger.clone(), audit_writer.clone(), clock));
    let audit_tasks =
        AuditTasks::new(config, None, audit_writer.clone(), ledger.clone(), recovery, clock)
            .await?;
    let inventory = OptionFuture::from(
        config
            .has_inventory()
            .then(|| Inventory::open(config, audit_writer.clone(), ledger, clock)),
    )
    .await
    .transpose()?
    .map(Arc::new);
    let providers = Providers::new(config, inventory.clone(), Some(&cluster)).await?;
    let hash = OptionFuture::from(inventory.as_deref().map(Inventory::hash)).await;
    audit_writer.note(Event::Started { config: config.hash, inventory: hash }).await;
    tracing::info!("approving kubelets' serving requests");

    let approver = Arc::new(Approver {
        policy: config.policy.clone(),
        cluster,
        providers,
        audit_writer,
        reports: Reports::default(),
    });
    let (Approver { cluster, audit_writer, reports, .. }, until, status) =
        (&*approver, CancellationToken::new(), WatchStatus::default());
    let work = async {
        tokio::join!(
            cluster.reconcile_requests(&status, |csr| reconcile(approver.clone(), csr)),
            reports.send_events(cluster),
            OptionFuture::from(inventory.as_deref().map(Inventory::follow_program)),
            keep_writable(audit_writer),
        )
    };
    let shut_down = async {
        stop.await;
        until.cancel();
    };
    tokio::join!(
        until.run_until_cancelled(Box::pin(work)),
        reports.write_records(audit_writer, &until),
        Box::pin(audit_tasks.run(&until)),
        shut_down
    );
    audit_writer.note(Event::Stopped).await;
    audit_tasks.finish().await;
    Ok(())
}

async fn keep_writable(audit_writer: &AuditWriter) {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        audit_writer.tick().await;
    }
}

async fn reconcile(approver: Arc<Approver>, csr: Csr) -> Result<(), Requeue> {
    if !matches!(csr.stage, Stage::Pending) || !csr.request.is_kubelet_serving_request() {
        return Ok(());
    }
    approver.decide(&csr).await.map_err(|cause| {
        tracing::warn!(request = csr.name, "a signing request must wait: {cause}");
        Requeue
    })
}

impl Approver {
    async fn decide(&self, csr: &Csr) -> Result<(), Refusal> {
        let node = csr.request.requester.node().and_then(|name| name.parse::<NodeName>().ok());
        let candidates: Option<Vec<_>> = OptionFuture::from(
            node.as_ref().map(|name| self.providers.candidates(&self.cluster, name)),
        )
        .await
        .transpose()?;
        match self.policy.judge_agentless(&csr.request, &candidates.unwrap_or_default()) {
            Ok(approval) => {
                self.label(approval.node()).await?;
                agentless_approval(&self.audit_writer, &self.cluster, csr, &approval).await?;
                tracing::info!(node = %approval.node(), "approved a serving certificate");
                Ok(())
            }
            Err(Denial::NoLongerAdmissible(cause)) => Err(cause),
            Err(denial) => {
                let (user, credential) =
                    (printable(&csr.request.requester.user), csr.request.requester.certificate);
                self.reports.denied(
                    Denied {
                        gate: "certificate".into(),
                        user,
                        credential,
                        node,
                        reason: denial.code().into(),
                        detail: printable(&denial.to_string()),
                        enforced: true,
                    },
                    true,
                );
                Ok(self.cluster.deny(csr, &denial).await?)
            }
        }
    }

    /// A Node that a verifier has already labelled keeps its level.
    async fn label(&self, name: &NodeName) -> Result<(), Refusal> {
        let (key, value) = NodeMetadata::agentless_label();
        let Some(node) =
            self.cluster.node(name).await?.filter(|node| !node.labels.contains_key(&key))
        else {
            return Ok(());
        };
        Ok(self
            .cluster
            .edit_node(&node, &[(key, Some(value))].into(), &Edits::new(), &TaintEdits::default())
            .await?)
    }
}
