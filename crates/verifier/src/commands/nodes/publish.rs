//! `nodes publish` runs one pass of the label controller, which `serve` runs continuously.

use nodeproof_decision::NodePlan;
use nodeproof_server::enforcement::labels;
use nodeproof_system::Error;
use serde_json::{Map, json};

use super::Context;
use crate::commands::Report;

pub async fn run(site: &Context, publishes: bool) -> Result<Report, Error> {
    let cluster = site.cluster("publishing")?;
    let (mut lines, mut changes) = (Vec::new(), Map::new());
    for node in cluster.nodes().await? {
        let lock_state = site.ledger.lock_state(&node.name).await?;
        let Some(plan) =
            lock_state.owner().and_then(|owner| NodePlan::new(&site.config.policy, &node, owner))
        else {
            continue;
        };
        if plan.is_empty() {
            continue;
        }
        if publishes {
            site.admin().record(|by| labels::event(&plan, Some(by))).await?;
            labels::apply(&plan, cluster, &*site.ledger)
                .await
                .map_err(|cause| Error::Temporary(format!("{}: {cause}", node.name)))?;
        }
        lines.extend(plan.lines().iter().map(|line| format!("{}  {line}", node.name)));
        changes.insert(node.name.to_string(), json!(plan.edits));
    }
    lines.push(match (changes.len(), publishes) {
        (0, _) => "Every Node is up to date.".into(),
        (nodes, true) => format!("Nodes changed: {nodes}."),
        (nodes, false) => format!("Nodes that would change: {nodes}. Nothing was published."),
    });
    Ok(Report::done(lines.join("\n"), json!({ "published": publishes, "changes": changes })))
}
