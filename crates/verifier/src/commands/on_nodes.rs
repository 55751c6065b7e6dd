//! Runs scripts on nodes through pods, so that nobody has to log in to them.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::nodes::RunningNode;
use nodeproof_protocol::NodeName;
use nodeproof_system::Error;

use super::print_to_stderr;
use crate::cli::cluster::Image;

const PODS_AT_ONCE: usize = 20;
/// This includes pulling the image.
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// Maps each node to what went wrong there, if anything did.
pub type Results = BTreeMap<NodeName, Result<(), String>>;

/// Prints each node's result as it comes. `done` says what a success means.
pub async fn run(
    cluster: &Cluster,
    image: &Image,
    done: &str,
    scripts: Vec<(&RunningNode, String)>,
) -> Result<Results, Error> {
    if scripts.is_empty() {
        return Ok(Results::new());
    }
    let image = match &image.name {
        Some(name) => name.clone(),
        None => cluster
            .system_image()
            .await?
            .ok_or_else(|| Error::Usage("the cluster has no kube-proxy; give --image".into()))?,
    };
    cluster.delete_leftover_pods().await?;
    let (image, count) = (&image, scripts.len());
    let run = async |(node, script): (&RunningNode, String)| {
        let not_ready = Err("it is not Ready, so it runs no pod".into());
        (
            node.name.clone(),
            if node.is_ready {
                cluster.run_on(node, image, &script, TIME_LIMIT).await
            } else {
                not_ready
            },
        )
    };
    let ends = stream::iter(scripts).map(run).buffer_unordered(PODS_AT_ONCE).enumerate().map(
        |(index, (name, result))| {
            print_to_stderr(&format!(
                "[{}/{count}] {name}: {}",
                index + 1,
                if result.is_ok() { done } else { "failed" }
            ));
            (name, result)
        },
    );
    Ok(ends.collect().await)
}

pub fn failures(results: &Results) -> Vec<String> {
    results
        .iter()
        .filter_map(|(name, result)| Some(format!("{name}: {}", result.as_ref().err()?)))
        .collect()
}
