//! The verifier's side of AWS, for one account in one region. The cheapest checks run first: the
//! identity document offline, then STS, and EC2 only for a caller that STS has identified.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use nodeproof_decision::Refusal;
use nodeproof_protocol::{
    AwsAccount, AwsEvidence, AwsRegion, Claim, CloudInstance, Evidence, Fingerprint, StsTarget,
};
use nodeproof_ratelimit::RateLimiter;
use nodeproof_system::Backoff;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use url::Url;

use super::fair_queue::{CallerKey, FairQueue};
use super::instance::Role;
use super::sts::Sts;
use super::{Ec2Instance, RegionKeys, StsEndpoint};
use crate::kops::{KopsEvidence, wrong_provider_refusal};
use crate::lookup::{Account, Accounts, Page, Presented, Server, Throttle};
use crate::verified::Verified;
use crate::{CallError, Caller};

/// This is long enough for every node of the largest cluster to get a permit.
const STS_TIMEOUT: Duration = Duration::from_secs(10);
/// This timeout is shorter because nodeup waits only 15 s for its whole request.
const SHORT_TIMEOUT: Duration = Duration::from_secs(5);
/// This is well below the timeout of a whole lookup, so that a slow IAM never fails a batch.
const IAM_TIMEOUT: Duration = Duration::from_secs(4);

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// EC2 takes at most 200 filter values.
const IDS_PER_CALL: usize = 200;
/// EC2 may cut its list into pages before it filters, so most pages can be empty. With pages of
/// 1,000, this many cover an account of 50,000 instances.
const EMPTY_PAGES: usize = 50;

#[derive(Debug, Clone)]
pub struct Scope {
    pub account: AwsAccount,
    pub region: AwsRegion,
    pub partition: String,
    pub sts: StsEndpoint,
    /// Without these keys, instances in the region can still join, on the STS check alone.
    pub document_keys: Option<RegionKeys>,
    /// This is true if a group matches on a role, which takes a call to IAM.
    pub needs_roles: bool,
    /// This is true if a group trusts the endorsement keys that EC2 reports.
    pub needs_endorsement_keys: bool,
    pub ec2_calls_per_second: u32,
    /// All replicas share this rate.
    pub sts_calls_per_second: u32,
    pub access: Access,
}

/// The settings with which the verifier itself reaches the account. The SDK chooses whatever is not
/// set.
#[derive(Debug, Clone, Default)]
pub struct Access {
    pub ec2_endpoint: Option<Url>,
    pub iam_endpoint: Option<Url>,
    pub assume_role: Option<String>,
    pub external_id: Option<String>,
    /// If the config sets no STS endpoint, the SDK's FIPS and dual-stack settings pick the host.
    pub has_sts_endpoint: bool,
}

/// The calls made with the verifier's own credentials. The implementation is in another crate,
/// because the SDK takes minutes to compile.
#[async_trait]
pub trait Ec2: Send + Sync + 'static {
    async fn describe(&self, ids: &[String], token: Option<String>) -> Result<Ec2Page, CallError>;

    /// Returns the name of the role in an instance profile, if both exist.
    async fn role_of(&self, profile: &str) -> Result<Option<String>, CallError>;

    /// Returns the key in DER, or `None` if the reply has no key.
    async fn endorsement_key(&self, id: &str, key_type: &str)
    -> Result<Option<Vec<u8>>, CallError>;

    /// Returns the account that the verifier's credentials belong to.
    async fn own_account(&self) -> Result<String, CallError>;
}

pub struct Ec2Page {
    pub instances: Vec<Ec2Instance>,
    pub next: Option<String>,
}

struct Region {
    scope: Scope,
    ec2: Arc<dyn Ec2>,
    sts: Sts,
    queue: FairQueue,
    describes: RateLimiter,
    throttle: Throttle,
    endorsement_keys: RateLimiter,
}

#[async_trait]
impl Account for Region {
    /// A group's own condition names the VPC.
    fn networks(&self) -> &[String] {
        &[]
    }

    fn place(&self, _: &CloudInstance) -> Option<String> {
        Some(String::new())
    }

    fn sts_target(&self) -> Option<StsTarget> {
        Some(self.scope.sts.target())
    }

    async fn attest(
        &self,
        Presented { claimed, evidence, binding, dated, caller }: Presented<'_>,
    ) -> Result<Verified, Refusal> {
        let evidence = self.scope.check_offline(claimed, evidence)?;
        let caller_key = CallerKey::new(caller, claimed, self.scope.document_keys.is_some());
        let call = async {
            // The future is boxed to save memory: thousands of joins wait for a permit.
            let signer =
                Box::pin(self.sts.who_signed(&self.scope, evidence, binding, dated)).await?;
            // The comparison is made here, so that the queue counts a mismatch against the caller.
            match signer.instance == *claimed {
                true => Ok(signer),
                false => Err(Refusal::EvidenceOfAnother { attested: signer.instance.into() }),
            }
        };
        self.queue.call(caller_key, STS_TIMEOUT, call).await
    }

    async fn attest_kops(
        &self,
        evidence: &KopsEvidence,
        body: Fingerprint,
        caller: Caller,
    ) -> Result<Verified, Refusal> {
        let KopsEvidence::Sts(signature) = evidence else { return Err(wrong_provider_refusal()) };
        let call = self.sts.who_signed_for_kops(&self.scope, signature, body);
        self.queue.call(CallerKey::At(caller.source.into(), None), SHORT_TIMEOUT, call).await
    }

    fn set_replica_count(&self, replicas: usize) {
        self.queue.replicas.store(replicas, Ordering::Relaxed);
    }

    fn ids_per_list(&self) -> Option<usize> {
        Some(IDS_PER_CALL)
    }

    fn is_held_back(&self) -> bool {
        self.describes.is_exhausted() || self.throttle.until() > Instant::now()
    }

    async fn ready(&self) {
        sleep_until(self.throttle.until()).await;
        self.describes.ready().await;
    }

    async fn get(&self, instance: &CloudInstance) -> Result<Option<Server>, CallError> {
        let Page { servers, .. } = self.list(std::slice::from_ref(instance), None).await?;
        Ok(servers.into_iter().find(|server| server.id == *instance))
    }

    /// Returns all pages or an error, since half a list would make live instances look deleted.
    async fn list(&self, wanted: &[CloudInstance], _: Option<&str>) -> Result<Page, CallError> {
        let ids = Vec::from_iter(wanted.iter().map(|instance| instance.id().to_owned()));
        let (mut instances, mut token) = (Vec::new(), None);
        for _ in 0..ids.len() + EMPTY_PAGES {
            let page = self.describe(&ids, token).await?;
            instances.extend(page.instances);
            token = page.next;
            if token.is_none() || ids.iter().all(|id| instances.iter().any(|found| found.id == *id))
            {
                return Ok(Page { servers: self.servers(&instances).await, next: None });
            }
        }
        Err(CallError::Failed("the cloud's list has no last page".into()))
    }

    /// EC2 cannot return endorsement keys in batches, so these calls have their own rate limiter.
    async fn endorsement_key(
        &self,
        instance: &CloudInstance,
        kind: &str,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        let key_type = match kind {
            "rsa-2048" => kind,
            "p384" => "ecc-sec-p384",
            // Returning `None` would let a machine bypass the cloud's check by offering a key of
            // another kind.
            _ => {
                return Err(Refusal::BadEvidence(format!(
                    "EC2 reports no {kind} endorsement key; use --tpm-key rsa or p384"
                )));
            }
        };
        let busy = |_| Refusal::RateLimited("too many joins wait for their endorsement key".into());
        self.endorsement_keys.acquire(SHORT_TIMEOUT).await.map_err(busy)?;
        Ok(self.ec2.endorsement_key(instance.id(), key_type).await?)
    }

    async fn check(&self) -> Result<(), CallError> {
        let Self { scope, ec2, .. } = self;
        self.sts
            .reach(&scope.sts)
            .await
            .map_err(|cause| CallError::Failed(format!("STS: {cause}")))?;
        let own = ec2.own_account().await?;
        if own != scope.account.as_str() {
            return Err(CallError::Failed(format!(
                "the verifier's credentials are for account {own}; set assume_role"
            )));
        }
        ec2.describe(&["i-00000000".into()], None).await?;
        if scope.needs_roles {
            ec2.role_of("nodeproof-check").await?;
        }
        if scope.needs_endorsement_keys
            && let Err(error) = ec2.endorsement_key("i-00000000", "rsa-2048").await
            && !error.to_string().contains("InvalidInstanceID")
        {
            return Err(error);
        }
        Ok(())
    }

    fn checked(&self) -> Option<&'static str> {
        Some(match self.scope.needs_endorsement_keys {
            // AWS does not say whether it checks the ID or the permission first.
            true => {
                "STS answers, and the verifier may describe instances. Only a join with a TPM tries ec2:GetInstanceTpmEkPub"
            }
            false => "STS answers, and the verifier may describe instances",
        })
    }
}

impl Region {
    fn new(scope: Scope, ec2: impl Ec2) -> Result<Self, String> {
        let interval = Duration::from_secs(1) / scope.ec2_calls_per_second;
        Ok(Self {
            ec2: Arc::new(ec2),
            sts: Sts::new()?,
            queue: FairQueue::new(scope.sts_calls_per_second),
            describes: RateLimiter::per_second(scope.ec2_calls_per_second),
            throttle: Throttle::new(Backoff::new(2 * interval, LONGEST_BACKOFF)),
            endorsement_keys: RateLimiter::per_second(scope.ec2_calls_per_second),
            scope,
        })
    }

    async fn describe(&self, ids: &[String], token: Option<String>) -> Result<Ec2Page, CallError> {
        let used_up = |_| CallError::Throttled("its ec2_calls_per_second are used up".into());
        self.describes.acquire(CALL_TIMEOUT).await.map_err(used_up)?;
        let late =
            |_| Err(CallError::Failed(format!("EC2 did not answer within {CALL_TIMEOUT:?}")));
        let page = timeout(CALL_TIMEOUT, self.ec2.describe(ids, token)).await.unwrap_or_else(late);
        match &page {
            Err(CallError::Throttled(cause)) => self.throttle.throttled(cause, None),
            _ => self.throttle.passed(),
        }
        page
    }

    async fn servers(&self, instances: &[Ec2Instance]) -> Vec<Server> {
        let roles = self.roles(instances).await;
        let server = |instance: &Ec2Instance| {
            let role = instance.profile().and_then(|profile| roles.get(profile));
            Some(instance.describe(self.scope.instance(&instance.id)?, role.unwrap_or(&Ok(None))))
        };
        instances.iter().filter_map(server).collect()
    }

    /// Asks IAM for the role of each instance profile, since EC2 reports only the profile. A fleet
    /// has few profiles, so the calls all run at once.
    async fn roles(&self, instances: &[Ec2Instance]) -> HashMap<String, Role> {
        let profiles = instances.iter().filter_map(Ec2Instance::profile);
        let profiles: HashSet<_> = profiles.filter(|_| self.scope.needs_roles).collect();
        let calls = profiles.into_iter().map(|profile| {
            let (ec2, profile) = (self.ec2.clone(), profile.to_owned());
            async move {
                let late = |_| {
                    Err(CallError::Failed(format!("IAM did not answer within {IAM_TIMEOUT:?}")))
                };
                let role = timeout(IAM_TIMEOUT, ec2.role_of(&profile)).await.unwrap_or_else(late);
                (profile, role)
            }
        });
        calls.collect::<JoinSet<_>>().join_all().await.into_iter().collect()
    }
}

impl Scope {
    /// Returns the provider for this account and region.
    pub fn provider(self, ec2: impl Ec2) -> Result<Accounts, String> {
        Ok(Accounts::of_one(Claim::aws_scope(&self.account, &self.region), Region::new(self, ec2)?))
    }

    /// Returns `None` if `id` is not an EC2 instance ID.
    pub fn instance(&self, id: &str) -> Option<CloudInstance> {
        Some(CloudInstance::aws(&self.account, &self.region, &id.parse().ok()?))
    }

    fn check_offline<'a>(
        &self,
        claim: &CloudInstance,
        evidence: &'a Evidence,
    ) -> Result<&'a AwsEvidence, Refusal> {
        let evidence = match evidence {
            Evidence::Aws(evidence) if evidence.is_well_formed() => evidence,
            _ => return Err(Refusal::BadEvidence("the evidence is not a SigV4 signature".into())),
        };
        let Some(keys) = &self.document_keys else { return Ok(evidence) };
        let document = evidence.document.as_ref().ok_or("is missing");
        let attested = document.and_then(|pkcs7| keys.verify(&pkcs7.0)).map_err(|problem| {
            Refusal::BadEvidence(format!("the identity document for {} {problem}", self.region))
        })?;
        if attested != *claim {
            return Err(Refusal::EvidenceOfAnother { attested: attested.into() });
        }
        Ok(evidence)
    }
}

#[cfg(test)]
pub(super) mod tests;
