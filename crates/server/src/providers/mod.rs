//! The provider registry, which has one provider for each scope that a group names.

mod cluster_api;
mod inventory;
mod kops_hosts;
mod program;

use std::collections::BTreeMap;
use std::sync::Arc;

use nodeproof_config::Config;
use nodeproof_decision::{Attestation, Claimed, LookupResult, Refusal};
use nodeproof_kubernetes::Cluster;
use nodeproof_protocol::{Claim, Evidence, NodeName};
use nodeproof_providers::Provider;
use nodeproof_providers::aws::Scope;
use nodeproof_providers::kops::KopsEvidence;
use nodeproof_providers::lookup::Accounts;
use nodeproof_ratelimit::SharedCheck;
use nodeproof_system::Error;

pub use self::inventory::{Entries, Inventory};
pub use self::kops_hosts::Hosts;

pub struct Providers(BTreeMap<String, (Arc<dyn Provider>, SharedCheck)>);

impl Providers {
    /// Creates the providers without calling any cloud, so that a cloud outage cannot keep the
    /// verifier from starting.
    pub async fn new(
        config: &Config,
        inventory: Option<Arc<Inventory>>,
        cluster: Option<&Cluster>,
    ) -> Result<Self, Error> {
        let mut providers = BTreeMap::<_, Arc<dyn Provider>>::new();
        if let Some(inventory) = inventory {
            providers.insert(nodeproof_config::inventory::SCOPE.to_owned(), inventory);
        }
        for scope in &config.aws {
            providers.insert(Claim::aws_scope(&scope.account, &scope.region), aws(scope).await?);
        }
        for cloud in &config.clouds {
            let alike = config.clouds.iter().filter(|other| other.scope == cloud.scope);
            providers.insert(cloud.scope.clone(), Arc::new(Accounts::new(alike)));
        }
        if let Some(cluster) = cluster.filter(|_| config.has_kops_hosts()) {
            providers.insert(KopsEvidence::HOSTS.into(), Arc::new(Hosts::new(cluster.clone())));
        }
        if let Some(settings) = &config.cluster_api {
            providers.insert(
                Claim::CLUSTER_API.into(),
                Arc::new(cluster_api::ClusterApiMachines::new(settings, cluster).await?),
            );
        }
        Ok(Self::of_scopes(providers))
    }

    pub(crate) fn of_scopes(providers: BTreeMap<String, Arc<dyn Provider>>) -> Self {
        let entry = |(scope, provider)| (scope, (provider, SharedCheck::default()));
        Self(providers.into_iter().map(entry).collect())
    }

    pub fn of(&self, claim: &Claim) -> Result<&dyn Provider, Refusal> {
        let scope = claim.scope();
        self.in_scope(&scope).ok_or(Refusal::UnknownScope { scope })
    }

    pub async fn look_up(&self, claim: &Claim) -> Result<LookupResult, Refusal> {
        self.of(claim)?.look_up(claim).await
    }

    /// Looks up the machines that a Node may be, by what it says of itself. `decision` checks which one it is.
    pub async fn candidates(
        &self,
        cluster: &Cluster,
        name: &NodeName,
    ) -> Result<Vec<(Claim, LookupResult)>, Refusal> {
        let provider_id = cluster.seen_node(name).await?.and_then(|node| node.provider_id);
        let mut found = Vec::new();
        for (scope, provider) in self.iter() {
            let Some(mut claim) = claim_in(scope, name, provider_id.as_deref()) else { continue };
            if let Some(listed) = provider.listed_name(&claim, &[]).await? {
                claim = claim_in(scope, &listed, None).unwrap_or(claim);
            }
            match provider.look_up(&claim).await {
                Ok(lookup) => found.push((claim, lookup)),
                Err(
                    cause @ (Refusal::CloudUnavailable(_)
                    | Refusal::RateLimited(_)
                    | Refusal::Unavailable(_)),
                ) => return Err(cause),
                Err(_) => found.push((claim, LookupResult::NotListed)),
            }
        }
        Ok(found)
    }

    pub fn in_scope(&self, scope: &str) -> Option<&dyn Provider> {
        self.0.get(scope).map(|(provider, _)| provider.as_ref())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &dyn Provider)> {
        self.0.iter().map(|(scope, (provider, _))| (scope.as_str(), provider.as_ref()))
    }

    /// Returns whether the verifier's credentials would find this machine if it existed. With
    /// credentials for the wrong account, every machine looks deleted. The check costs API calls,
    /// so callers share its result.
    pub async fn could_see(&self, claim: &Claim) -> bool {
        let Some((provider, shared)) = self.0.get(&claim.scope()) else { return false };
        shared.passes(async { provider.check().await.is_ok() }).await
    }
}

/// On AWS, a node with no provider ID may be named after its instance. GCE's and Azure's provider IDs lack
/// the ID by which their machines are looked up.
fn claim_in(scope: &str, name: &NodeName, provider_id: Option<&str>) -> Option<Claim> {
    let rest = match (scope.split('/').next()?, provider_id) {
        (nodeproof_config::inventory::SCOPE | Claim::CLUSTER_API, _) => name.to_string(),
        ("aws", None) => name.as_str().split('.').next()?.into(),
        ("aws" | "digitalocean" | "hetzner" | "linode" | "openstack", Some(id)) => {
            id.rsplit('/').next()?.into()
        }
        ("alibaba", Some(id)) => id.rsplit('/').next()?.replacen('.', "/", 1),
        ("scaleway", Some(id)) => id.strip_prefix("scaleway://instance/")?.into(),
        _ => return None,
    };
    format!("{scope}/{rest}").parse().ok()
}

fn no_evidence(claimed: &Claimed, evidence: &Evidence) -> Result<Attestation, Refusal> {
    match evidence {
        Evidence::Inventory => Ok(Attestation::without_evidence(claimed.claim().clone())),
        Evidence::Aws(_) | Evidence::Cloud(_) => {
            Err(nodeproof_providers::kops::wrong_provider_refusal())
        }
    }
}

#[cfg(feature = "aws")]
async fn aws(scope: &Scope) -> Result<Arc<dyn Provider>, Error> {
    let mut scope = scope.clone();
    let sdk = nodeproof_aws::Sdk::new(&mut scope).await;
    Ok(Arc::new(scope.provider(sdk).map_err(Error::Usage)?))
}

#[cfg(not(feature = "aws"))]
async fn aws(_: &Scope) -> Result<Arc<dyn Provider>, Error> {
    Err(Error::Usage(NO_AWS.into()))
}

const NO_AWS: &str = "the config has an AWS group, but this build has no AWS support. Build nodeproof with `--features aws`";

/// Fails for a config whose providers this build lacks.
pub(crate) fn check_supported(config: &Config) -> Result<(), Error> {
    if cfg!(feature = "aws") || config.aws.is_empty() {
        Ok(())
    } else {
        Err(Error::Usage(NO_AWS.into()))
    }
}
