//! The provider for kOps's bare-metal machines. A Host object has a machine's name and public key,
//! but no address.

use std::net::IpAddr;

use async_trait::async_trait;
use jiff::Timestamp;
use nodeproof_decision::{Attestation, Claimed, Instance, LookupResult, Refusal, State};
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::kops::Host;
use nodeproof_protocol::{Claim, CloudInstance, Evidence, Fingerprint};
use nodeproof_providers::kops::{KopsEvidence, wrong_provider_refusal};
use nodeproof_providers::{Caller, Provider};
use tokio::sync::Semaphore;

/// Any caller can name a Host, so this limits the load that a flood can put on the API server.
const READS_AT_ONCE: usize = 8;

pub struct Hosts {
    cluster: Cluster,
    reads: Semaphore,
}

impl Hosts {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, reads: Semaphore::new(READS_AT_ONCE) }
    }

    async fn get(&self, claim: &Claim) -> Result<Option<Host>, Refusal> {
        let _permit = self.reads.acquire().await;
        Ok(self.cluster.host(&claim.id().parse().map_err(Refusal::Unusable)?).await?)
    }
}

#[async_trait]
impl Provider for Hosts {
    async fn attest(
        &self,
        _: &Claimed,
        _: &Evidence,
        _: Timestamp,
        _: Caller,
    ) -> Result<Attestation, Refusal> {
        Err(wrong_provider_refusal())
    }

    async fn attest_kops(
        &self,
        evidence: &KopsEvidence,
        _: Fingerprint,
        _: IpAddr,
    ) -> Result<Attestation, Refusal> {
        let KopsEvidence::Host(signed) = evidence else { return Err(wrong_provider_refusal()) };
        let instance = CloudInstance::of(&[KopsEvidence::HOSTS, &signed.instance]);
        let instance =
            instance.ok_or_else(|| Refusal::BadEvidence("the token names no Host".into()))?;
        let claim = Claim::from(instance.clone());
        let host = self.get(&claim).await?.ok_or(Refusal::NotListed { instance: claim })?;
        signed.verify_host(instance, &host.public_key)
    }

    async fn look_up(&self, claim: &Claim) -> Result<LookupResult, Refusal> {
        let Some(host) = self.get(claim).await? else { return Ok(LookupResult::NotListed) };
        if host.instance_group.is_empty() {
            return Err(Refusal::Missing("spec.instanceGroup".into()));
        }
        Ok(LookupResult::Found(Box::new(Instance {
            id: claim.clone(),
            state: State::Running,
            started: None,
            launched: None,
            primary_addresses: Vec::new(),
            other_addresses: Vec::new(),
            dns_names: Vec::new(),
            provider_id: None,
            facts: [(nodeproof_config::inventory::NAMES[0].into(), claim.id().into())].into(),
            unknown_facts: Default::default(),
        })))
    }

    async fn check(&self) -> Result<String, String> {
        let any = "nodeproof-check".parse().expect("this is a node name");
        self.cluster
            .host(&any)
            .await
            .map(|_| "the verifier may read Host objects".into())
            .map_err(|error| error.to_string())
    }
}
