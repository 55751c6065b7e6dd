//! Each verifier describes itself in a `Verifier` object. Other replicas and commands read those, and so
//! need no connection to the verifier's host. The serialized form is stored: add optional fields only.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use nodeproof_decision::newest_policy;
use nodeproof_protocol::{Fingerprint, GroupName, NodeName};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::crds::{self, Header};
use crate::ledger::{Cached, Entry, Objects};
use crate::{Cache, Cluster, Error};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Replica {
    /// The ID of its audit key, which also names the object.
    pub id: String,
    pub host: String,
    pub version: String,
    pub seen_at: Timestamp,
    /// `ready`, `stopped`, or the reason why it is not ready.
    pub state: String,
    /// The hash that its audit records name.
    pub policy: Fingerprint,
    pub mode: String,
    /// When the policy or the mode last changed.
    pub changed_at: Timestamp,
    /// Its config file without comments and secrets, unless that is too large.
    pub config: Option<String>,
    /// When that file last changed.
    pub config_changed_at: Option<Timestamp>,
    /// Why it keeps an earlier config or inventory in force.
    pub rejected: Vec<String>,
    /// The CA pin of the key that it signs with.
    pub pin: Fingerprint,
    /// The certificates of the join CA and of the webhooks' CA, in PEM.
    pub join_ca: String,
    pub webhook_ca: String,
    pub expiries: BTreeMap<String, Timestamp>,
    /// The checksum of the agent that it serves, and that agent's architecture in Kubernetes' words.
    pub agent: Option<(Fingerprint, String)>,
    /// The first machines in its inventory file that have not joined.
    pub listed: Vec<Listed>,
    pub api_servers: Option<Probed>,
}

/// A machine in the inventory.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    pub name: NodeName,
    pub group: GroupName,
    pub address: IpAddr,
}

/// What a probe of each API server found wrong.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Probed {
    pub at: Timestamp,
    pub servers: BTreeMap<SocketAddr, ProbedServer>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ProbedServer {
    pub version: Option<String>,
    pub problems: Vec<String>,
}

impl Replica {
    pub const READY: &str = "ready";
    pub const STOPPED: &str = "stopped";
    pub const HEARTBEAT: SignedDuration = SignedDuration::from_secs(10);
    /// A verifier counts as down once it has missed three heartbeats.
    const SILENCE: SignedDuration = SignedDuration::from_secs(35);

    pub fn is_running(&self, now: Timestamp) -> bool {
        self.state != Self::STOPPED && now.duration_since(self.seen_at) < Self::SILENCE
    }

    /// Replicas agree if this is the same for all of them.
    pub fn policy_and_mode(&self) -> Fingerprint {
        Fingerprint::of(format!("{} {}", self.policy, self.mode).as_bytes())
    }

    /// Returns the first of the running replicas that have the newest policy, and prefers one that is ready.
    ///
    /// The newest file comes first. A host that returns with an old file and new custom resources has a
    /// policy that no replica had before, and must not lead for that reason.
    pub fn leader<'a>(
        all: impl Iterator<Item = &'a Self> + Clone,
        now: Timestamp,
    ) -> Option<&'a Self> {
        let running = all.filter(|one| one.is_running(now));
        let file =
            |one: &Self| Fingerprint::of(one.config.as_deref().unwrap_or_default().as_bytes());
        let newest_file = newest_policy(
            running.clone().map(|one| (file(one), one.config_changed_at.unwrap_or(one.changed_at))),
        )?;
        let running = running.filter(|one| file(one) == newest_file);
        let newest =
            newest_policy(running.clone().map(|one| (one.policy_and_mode(), one.changed_at)))?;
        running
            .filter(|one| one.policy_and_mode() == newest)
            .min_by_key(|one| (one.state != Self::READY, &one.id))
    }
}

impl Cluster {
    /// Returns the replicas by host name. One that a later release describes in another format is left out.
    pub async fn replicas(&self) -> Result<Vec<Replica>, Error> {
        let listed = match Objects::<Replica>::new(self).list().await {
            Err(error) if error.is_undefined_kind() => Vec::new(),
            listed => listed?,
        };
        let mut all = Vec::from_iter(listed.into_iter().filter_map(|(_, read)| Some(read.ok()?.0)));
        all.sort_by_key(|one| (one.host.clone(), one.seen_at));
        Ok(all)
    }

    pub fn watch_replicas(&self) -> Cache<Cached<Replica>> {
        Objects::new(self).watch(|| {})
    }

    /// Replaces the object of that name. With `None`, it deletes the object.
    pub async fn put_replica(&self, id: &str, replica: Option<&Replica>) -> Result<(), Error> {
        let objects = Objects::<Replica>::new(self);
        let version = objects
            .get(id)
            .await?
            .map(|read| read.map_or_else(|damaged| damaged.version, |(_, version)| version));
        objects.swap(id, version.as_deref(), replica).await
    }
}

/// Returns the replicas that a watch has seen.
pub fn readable(cache: &Cache<Cached<Replica>>) -> Vec<Arc<Replica>> {
    cache.values().into_iter().flatten().map(|(replica, _)| replica).collect()
}

impl Entry for Replica {
    type Object = crds::Verifier;
    type Spec = crds::VerifierSpec;

    fn to_spec(&self, header: Header) -> Self::Spec {
        Self::Spec { header, report: json!(self) }
    }

    fn from_spec(spec: Self::Spec) -> Option<Self> {
        serde_json::from_value(spec.report).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replica(id: &str, file: (&str, i64), policy: (&str, i64)) -> Replica {
        let at = |second| Timestamp::from_second(second).unwrap();
        Replica {
            id: id.into(),
            host: id.into(),
            version: String::new(),
            seen_at: at(100),
            state: Replica::READY.into(),
            policy: Fingerprint::of(policy.0.as_bytes()),
            mode: "enforce".into(),
            changed_at: at(policy.1),
            config: Some(file.0.into()),
            config_changed_at: Some(at(file.1)),
            rejected: vec![],
            pin: Fingerprint::of(b""),
            join_ca: String::new(),
            webhook_ca: String::new(),
            expiries: BTreeMap::new(),
            agent: None,
            listed: vec![],
            api_servers: None,
        }
    }

    #[test]
    fn a_host_that_returns_with_an_old_file_does_not_lead() {
        let all = [
            replica("returned", ("old", 1), ("old with new objects", 99)),
            replica("stayed", ("new", 50), ("new with new objects", 60)),
        ];
        assert_eq!(Replica::leader(all.iter(), all[0].seen_at).unwrap().id, "stayed");
    }

    #[test]
    fn of_two_with_the_same_file_the_newer_policy_leads() {
        let all = [replica("a", ("file", 1), ("old", 1)), replica("b", ("file", 1), ("new", 60))];
        assert_eq!(Replica::leader(all.iter(), all[0].seen_at).unwrap().id, "b");
    }
}
