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
    pub fn leader<'a>(
        all: impl Iterator<Item = &'a Self> + Clone,
        now: Timestamp,
    ) -> Option<&'a Self> {
        let running = all.filter(|one| one.is_running(now));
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
    cache.values().into_iter().flatten().collect()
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
