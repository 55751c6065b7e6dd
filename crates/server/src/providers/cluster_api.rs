//! The provider for Cluster API's Machines. They give no evidence, so the callback is the proof.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use nodeproof_config::cluster_api::{self, ClusterApi, NAMES, ROLE};
use nodeproof_decision::{Attestation, Claimed, Family, Instance, LookupResult, Refusal, State};
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::machines::{Machine, Machines};
use nodeproof_protocol::{Claim, Evidence, NodeName};
use nodeproof_providers::{Caller, Provider};
use nodeproof_system::Error;
use tokio::sync::Semaphore;

/// Any caller can name a Machine, so this limits the load that a flood can put on the management cluster.
const READS_AT_ONCE: usize = 16;
const WATCH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ClusterApiMachines {
    machines: Machines,
    reads: Semaphore,
}

impl ClusterApiMachines {
    pub async fn new(settings: &ClusterApi, own: Option<&Cluster>) -> Result<Self, Error> {
        let cluster = match (&settings.kubeconfig, own) {
            (None, Some(own)) => own.clone(),
            (path, _) => Cluster::connect(path.as_deref(), None).await.map_err(Error::Usage)?,
        };
        Ok(Self {
            machines: cluster.machines(&settings.namespace, &settings.cluster),
            reads: Semaphore::new(READS_AT_ONCE),
        })
    }
}

#[async_trait]
impl Provider for ClusterApiMachines {
    /// A machine knows its host name and its addresses, but not which Machine it is.
    async fn listed_name(
        &self,
        claim: &Claim,
        addresses: &[IpAddr],
    ) -> Result<Option<NodeName>, Refusal> {
        if !self.machines.cache.becomes_live(WATCH_TIMEOUT).await {
            return Err(Refusal::CloudUnavailable(
                "Cluster API's Machines cannot be watched".into(),
            ));
        }
        let likeness = |machine: &Arc<Machine>| {
            let is_named =
                machine.addresses.iter().any(|(_, name)| name.eq_ignore_ascii_case(claim.id()));
            (ips(machine, "InternalIP").any(|own| addresses.contains(&own)), is_named)
        };
        let all = self.machines.cache.values();
        let alike = all.iter().filter(|machine| likeness(machine) != (false, false));
        // A Machine that is being deleted may still show the address of its successor.
        let found = all.iter().find(|machine| machine.name == claim.id()).or_else(|| {
            alike
                .max_by_key(|machine| (likeness(machine), !machine.is_deleting, machine.created_at))
        });
        Ok(found.and_then(|machine| machine.name.parse().ok()))
    }

    async fn attest(
        &self,
        claimed: &Claimed,
        evidence: &Evidence,
        _: Timestamp,
        _: Caller,
    ) -> Result<Attestation, Refusal> {
        super::no_evidence(claimed, evidence)
    }

    async fn look_up(&self, claim: &Claim) -> Result<LookupResult, Refusal> {
        let _permit = self.reads.acquire().await;
        Ok(
            match self
                .machines
                .get(claim.id())
                .await
                .map_err(|error| Refusal::CloudUnavailable(error.to_string()))?
            {
                None => LookupResult::NotListed,
                Some(machine) if machine.phase == "Deleted" => LookupResult::Terminated,
                Some(machine) => LookupResult::Found(describe(claim, machine).into()),
            },
        )
    }

    /// With no Machine at all, the name is wrong or the cluster has moved, and no machine may count as deleted.
    async fn check(&self) -> Result<String, String> {
        match self.machines.has_any().await.map_err(|error| error.to_string())? {
            true => Ok("the verifier can read this cluster's Machines".into()),
            false => Err("there is no Machine of this cluster; check cluster_api".into()),
        }
    }
}

fn ips(machine: &Machine, kind: &str) -> impl Iterator<Item = IpAddr> {
    machine.addresses_of(kind).filter_map(|text| text.parse().ok())
}

/// A Machine that is being deleted still runs, since its kubelet must see the drain through. Only the first
/// address of each family is called back or certified: some providers also list the addresses of pods.
fn describe(claim: &Claim, machine: Machine) -> Instance {
    let first_of_each = |kind| {
        let first = ips(&machine, kind).next();
        Vec::from_iter(first.into_iter().chain(
            ips(&machine, kind).find(|other| first.map(Family::of) != Some(Family::of(*other))),
        ))
    };
    let (internal, external) = (first_of_each("InternalIP"), first_of_each("ExternalIP"));
    let (primary_addresses, other_addresses) =
        if internal.is_empty() { (external, internal) } else { (internal, external) };
    let names = [
        Some(machine.name.as_str()),
        machine.addresses_of("Hostname").next(),
        machine.addresses_of("InternalDNS").next(),
    ];
    let role = if machine.is_control_plane() { "control-plane" } else { "worker" };
    let known = NAMES
        .into_iter()
        .zip(names)
        .chain([(ROLE, Some(role)), (Instance::ZONE, machine.failure_domain.as_deref())]);
    let mut facts = BTreeMap::from_iter(
        known.filter_map(|(fact, value)| Some((fact.to_owned(), value?.to_owned()))),
    );
    facts
        .extend(machine.labels.iter().map(|(key, value)| (cluster_api::label(key), value.clone())));
    Instance {
        id: claim.clone(),
        state: if primary_addresses.is_empty() {
            State::Other("pending".into())
        } else {
            State::Running
        },
        started: machine.created_at,
        launched: None,
        primary_addresses,
        other_addresses,
        dns_names: ["Hostname", "InternalDNS", "ExternalDNS"]
            .into_iter()
            .filter_map(|kind| machine.addresses_of(kind).next())
            .map(String::from)
            .collect(),
        provider_id: machine.provider_id,
        facts,
        unknown_facts: BTreeMap::new(),
    }
}
