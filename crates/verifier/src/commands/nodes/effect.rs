//! The effects of an admin action in the cluster: on the machine's Node, and on each API server.

use nodeproof_decision::Record;
use nodeproof_protocol::{Claim, NodeName};
use nodeproof_server::deny_list::Updated;
use nodeproof_server::enforcement::protection::{self, Enforcement, retried};
use nodeproof_system::Error;
use serde::Serialize;

use super::Context;

/// Where the deny list is in force.
#[derive(Default, Serialize)]
pub struct Effect {
    /// Whether every API server enforces the list, for reads, writes and open watches.
    pub in_effect: bool,
    pub api_servers: Vec<Enforcement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

impl Context {
    pub async fn effect(&self, updated: Result<Updated, Error>) -> Effect {
        let failed = |problem: String| {
            Effect::missing(format!(
                "the deny list could not be published, which a verifier does as soon as it can: {problem}"
            ))
        };
        match (updated, &self.cluster) {
            (_, Ok(None)) => Effect::default(),
            (_, Err(problem)) => failed(problem.clone()),
            (Err(error), _) => failed(error.to_string()),
            (Ok(Updated { unpublished: Some(error), .. }), _) => failed(error.to_string()),
            (Ok(Updated { list, .. }), Ok(Some(cluster))) => {
                let api_servers =
                    protection::enforcement(cluster, &self.config.api_servers, &list).await;
                let in_effect = api_servers.iter().any(Enforcement::is_complete)
                    && api_servers.iter().all(|one| one.is_complete() || one.is_absent());
                Effect { in_effect, api_servers, problem: None }
            }
        }
    }

    /// Returns the machine's node name, or `None` if another machine has taken over the name. That
    /// machine's Node must be left alone.
    async fn own_name<'a>(
        &self,
        instance: &Claim,
        record: &'a Record,
    ) -> Result<Option<&'a NodeName>, Error> {
        let Some(name) = record.name() else { return Ok(None) };
        Ok((self.ledger.owner(name).await?.value.as_ref() == Some(instance)).then_some(name))
    }

    /// Cordons the machine's Node. Returns whether the machine has a Node.
    pub async fn cordon(&self, instance: &Claim, record: &Record) -> Result<bool, Error> {
        match self.reachable().zip(self.own_name(instance, record).await?) {
            Some((cluster, name)) => Ok(retried(|| cluster.cordon(name)).await?),
            None => Ok(false),
        }
    }

    pub async fn uncordon(&self, instance: &Claim, record: &Record) -> Result<(), Error> {
        if let Some((cluster, name)) = self.reachable().zip(self.own_name(instance, record).await?)
            && let Some(node) = cluster.node(name).await?
        {
            cluster.uncordon(&node).await?;
        }
        Ok(())
    }

    /// Deletes the machine's Node and, if `pods` is set, immediately deletes its pods too. Returns
    /// a description of what was done.
    pub async fn evict(
        &self,
        instance: &Claim,
        record: &Record,
        pods: bool,
    ) -> Result<String, Error> {
        let cluster = self.cluster("--evict")?;
        let Some(name) = self.own_name(instance, record).await? else {
            return Ok("It owns no node name, so nothing was evicted.".into());
        };
        // The Node is deleted first, so that nothing new is scheduled on it.
        let node = retried(|| cluster.node(name)).await?;
        let stays = match &node {
            Some(node) => !retried(|| cluster.delete_node(node)).await?,
            None => false,
        };
        let count = if pods { Some(retried(|| cluster.delete_pods_on(name)).await?) } else { None };
        Ok(match (node, count) {
            (Some(node), _) if stays => format!(
                "The Node {name} is being deleted, and waits for its finalizers: {}. Their controller may terminate the instance.{}",
                nodeproof_protocol::printable(&node.finalizers.join(", ")),
                count.map_or(String::new(), |count| format!(" Deleted its pods: {count}."))
            ),
            (Some(_), Some(count)) => format!("Deleted the Node {name} and its pods: {count}."),
            (Some(_), None) => format!("Deleted the Node {name}."),
            (None, Some(0)) if record.registration.is_none() => {
                return Err(Error::Failed(format!("there is no Node {name}")));
            }
            (None, Some(count)) => format!("There was no Node {name}; deleted its pods: {count}."),
            (None, None) => format!("There was no Node {name}."),
        })
    }

    /// Describes how revoking a machine that never joined affects the Node that it may be running
    /// as.
    pub async fn describe_unadopted_node(&self, record: &Record) -> Option<String> {
        let (cluster, name) = (self.reachable()?, record.former_name.as_ref()?);
        Some(match cluster.node(name).await.ok()? {
            Some(_) => format!(
                "That covers the unadopted Node {name}. If it is a cloud's instance, revoke that by its ID too."
            ),
            None => format!(
                "There is no Node {name}, so check the spelling. If the machine runs as a Node of another name, revoke that name too."
            ),
        })
    }
}

impl Effect {
    pub fn missing(problem: String) -> Self {
        Self { problem: Some(problem), ..Self::default() }
    }

    pub fn lines(&self) -> Vec<String> {
        let line = |one: &Enforcement| {
            let state = match one {
                Enforcement { error: Some(error), .. } => format!("NOT CONFIRMED: {error}"),
                _ if one.is_complete() => "in effect: it denies every request, and open watches are closed".into(),
                Enforcement { reads: true, connections: false, .. } => "PARTLY in effect: it denies new requests, but open watches go on; see `nodeproof check`".into(),
                Enforcement { reads: true, .. } => "PARTLY in effect: it denies every request, but lacks the policy for writes; see `nodeproof check`".into(),
                Enforcement { writes: true, .. } => "PARTLY in effect: it refuses writes, but reads pass unless a verifier answers, and open watches go on; see `nodeproof check`".into(),
                _ => "NOT in effect unless a verifier answers; see `nodeproof check`".into(),
            };
            format!("API server {}: {state}", one.address)
        };
        let unpublished = self.problem.iter().map(|problem| format!("NOT in effect: {problem}"));
        self.api_servers.iter().map(line).chain(unpublished).collect()
    }
}
