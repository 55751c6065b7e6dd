//! The verifier's side of AWS, for one account in one region. The cheapest checks run first: the
//! identity document offline, then STS, and EC2 only for a caller that STS has identified.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use nodeproof_decision::{Attestation, Claimed, Presence, Refusal};
use nodeproof_protocol::{
    AwsAccount, AwsEvidence, AwsRegion, Claim, Evidence, Fingerprint, StsTarget,
};
use nodeproof_ratelimit::Pacer;
use tokio::task::JoinSet;
use tokio::time::timeout;
use url::Url;

use super::fair_queue::{Asker, Lanes};
use super::instance::Role;
use super::sts::Sts;
use super::{Ec2Instance, RegionKeys, StsEndpoint};
use crate::kops::{StockEvidence, of_another_provider};
use crate::{Batcher, CallError, Caller, Listing, Page, Provider};

/// This is long enough for every node of the largest cluster to get a permit.
const STS_PATIENCE: Duration = Duration::from_secs(10);
/// This timeout is shorter because nodeup waits only 15 s for its whole request.
const SHORT_PATIENCE: Duration = Duration::from_secs(5);
/// This is well below the timeout of a whole lookup, so that a slow IAM never fails a batch.
const IAM_PATIENCE: Duration = Duration::from_secs(4);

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

pub struct Aws {
    lister: Lister,
    batcher: Batcher,
    sts: Sts,
    lanes: Lanes,
    endorsement_keys: Pacer,
}

impl Aws {
    pub fn new(scope: Scope, ec2: impl Ec2) -> Result<Self, String> {
        let lister = Lister { scope: Arc::new(scope), ec2: Arc::new(ec2) };
        Ok(Self {
            batcher: Batcher::start(lister.clone(), lister.scope.ec2_calls_per_second),
            endorsement_keys: Pacer::per_second(lister.scope.ec2_calls_per_second),
            lanes: Lanes::new(lister.scope.sts_calls_per_second),
            lister,
            sts: Sts::new()?,
        })
    }
}

#[async_trait]
impl Provider for Aws {
    fn sts_target(&self) -> Option<StsTarget> {
        Some(self.lister.scope.sts.target())
    }

    async fn attest(
        &self,
        claimed: &Claimed,
        evidence: &Evidence,
        dated: Timestamp,
        caller: Caller,
    ) -> Result<Attestation, Refusal> {
        let scope = &self.lister.scope;
        let evidence = scope.check_offline(claimed.claim(), evidence)?;
        let asker = Asker::new(caller, claimed.claim(), scope.document_keys.is_some());
        let call = async {
            // The future is boxed to save memory: thousands of joins wait for a permit, and few
            // have one.
            let signed =
                Box::pin(self.sts.who_signed(scope, evidence, claimed.binding(), dated)).await?;
            // The `decision` crate compares the two as well, but only after a lookup has used up
            // quota.
            match signed.instance == *claimed.claim() {
                true => Ok(signed),
                false => Err(Refusal::EvidenceOfAnother { attested: signed.instance }),
            }
        };
        self.lanes.call(asker, STS_PATIENCE, call).await
    }

    async fn attest_stock(
        &self,
        evidence: &StockEvidence,
        body: Fingerprint,
        source: IpAddr,
    ) -> Result<Attestation, Refusal> {
        let StockEvidence::Sts(signature) = evidence else { return Err(of_another_provider()) };
        let call = self.sts.who_signed_for_kops(&self.lister.scope, signature, body);
        self.lanes.call(Asker::At(source.into(), None), SHORT_PATIENCE, call).await
    }

    fn share_with(&self, replicas: usize) {
        self.lanes.replicas.store(replicas, Ordering::Relaxed);
    }

    async fn look_up(&self, claim: &Claim) -> Result<Presence, Refusal> {
        self.batcher.look_up(claim.id()).await
    }

    /// EC2 cannot return endorsement keys in batches, so these calls have their own rate limiter.
    async fn endorsement_key(&self, claim: &Claim, kind: &str) -> Result<Option<Vec<u8>>, Refusal> {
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
        self.endorsement_keys.turn(SHORT_PATIENCE).await.map_err(busy)?;
        Ok(self.lister.ec2.endorsement_key(claim.id(), key_type).await?)
    }

    async fn check(&self) -> Result<String, String> {
        let Lister { scope, ec2 } = &self.lister;
        self.sts.reach(&scope.sts).await.map_err(|cause| format!("STS: {cause}"))?;
        let own = ec2.own_account().await.map_err(|error| error.to_string())?;
        if own != scope.account.as_str() {
            return Err(format!(
                "the verifier's credentials are for account {own}; set assume_role"
            ));
        }
        ec2.describe(&["i-00000000".into()], None).await.map_err(|error| error.to_string())?;
        if scope.needs_roles {
            ec2.role_of("nodeproof-check").await.map_err(|error| error.to_string())?;
        }
        if scope.needs_endorsement_keys {
            match ec2.endorsement_key("i-00000000", "rsa-2048").await {
                Err(error) if !error.to_string().contains("InvalidInstanceID") => {
                    return Err(error.to_string());
                }
                // AWS does not say whether it checks the ID or the permission first.
                _ => return Ok("STS answers, and the verifier may describe instances. Only a join with a TPM tries ec2:GetInstanceTpmEkPub".into()),
}
        }
        Ok("STS answers, and the verifier may describe instances".into())
    }
}

impl Scope {
    fn check_offline<'a>(
        &self,
        claim: &Claim,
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
            return Err(Refusal::EvidenceOfAnother { attested });
        }
        Ok(evidence)
    }
}

#[derive(Clone)]
struct Lister {
    scope: Arc<Scope>,
    ec2: Arc<dyn Ec2>,
}

#[async_trait]
impl Listing for Lister {
    /// EC2 takes at most 200 filter values.
    const IDS_PER_CALL: usize = 200;

    async fn page(&self, ids: &[String], token: Option<String>) -> Result<Page, CallError> {
        let Ec2Page { instances, next } = self.ec2.describe(ids, token).await?;

        let roles = self.roles(&instances).await;
        let found = instances.iter().filter_map(|instance| {
            let claim = Claim::Aws {
                account: self.scope.account.clone(),
                region: self.scope.region.clone(),
                instance_id: instance.id.parse().ok()?,
            };
            let role = instance.profile().and_then(|profile| roles.get(profile));
            Some((instance.id.clone(), instance.presence(claim, role.unwrap_or(&Ok(None)))))
        });
        Ok(Page { found: found.collect(), next })
    }
}

impl Lister {
    /// Asks IAM for the role of each instance profile, since EC2 reports only the profile. A fleet
    /// has few profiles, so the calls all run at once.
    async fn roles(&self, instances: &[Ec2Instance]) -> HashMap<String, Role> {
        let profiles = instances.iter().filter_map(Ec2Instance::profile);
        let profiles: HashSet<_> = profiles.filter(|_| self.scope.needs_roles).collect();
        let calls = profiles.into_iter().map(|profile| {
            let (ec2, profile) = (self.ec2.clone(), profile.to_owned());
            async move {
                let late = |_| {
                    Err(CallError::Failed(format!("IAM did not answer within {IAM_PATIENCE:?}")))
                };
                let role = timeout(IAM_PATIENCE, ec2.role_of(&profile)).await.unwrap_or_else(late);
                (profile, role)
            }
        });
        calls.collect::<JoinSet<_>>().join_all().await.into_iter().collect()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use nodeproof_protocol::Bytes;

    use super::*;
    use crate::aws::document::tests::{DOCUMENT, keys};

    pub fn scope() -> Scope {
        let region: AwsRegion = "eu-west-1".parse().unwrap();
        Scope {
            account: "123456789012".parse().unwrap(),
            partition: "aws".into(),
            sts: StsEndpoint {
                url: "http://[::1]:1".parse().unwrap(),
                signing_region: region.clone(),
            },
            region,
            document_keys: Some(keys()),
            needs_roles: true,
            needs_endorsement_keys: false,
            ec2_calls_per_second: 10,
            sts_calls_per_second: 500,
            access: Access::default(),
        }
    }

    fn evidence(key: &str, document: Option<&[u8]>) -> Evidence {
        Evidence::Aws(AwsEvidence {
            access_key_id: key.into(),
            session_token: "token".into(),
            signature: "0".repeat(64),
            document: document.map(|bytes| Bytes(bytes.to_vec())),
        })
    }

    #[test]
    fn junk_is_refused_offline_where_the_region_has_a_certificate() {
        const KEY: &str = "ASIA0123456789ABCDEF";
        let check = |scope: &Scope, id: &str, evidence: Evidence| {
            let claim = format!("aws/123456789012/eu-west-1/{id}").parse().unwrap();
            scope.check_offline(&claim, &evidence).err().map(|refusal| refusal.to_string())
        };
        let refusal = |id, evidence| check(&scope(), id, evidence).unwrap();

        assert_eq!(check(&scope(), "i-0000000a", evidence(KEY, Some(DOCUMENT))), None);
        assert!(refusal("i-0000000b", evidence(KEY, Some(DOCUMENT))).contains("i-0000000a"));
        assert!(refusal("i-0000000a", evidence(KEY, None)).contains("for eu-west-1 is missing"));
        assert!(refusal("i-0000000a", evidence("a, b", Some(DOCUMENT))).contains("SigV4"));
        assert!(refusal("i-0000000a", Evidence::Inventory).contains("SigV4"));

        let no_certificate = Scope { document_keys: None, ..scope() };
        assert_eq!(check(&no_certificate, "i-0000000b", evidence(KEY, None)), None);
    }

    struct TroubledIam;

    #[async_trait]
    impl Ec2 for TroubledIam {
        async fn endorsement_key(&self, _: &str, _: &str) -> Result<Option<Vec<u8>>, CallError> {
            Ok(None)
        }

        async fn describe(&self, _: &[String], _: Option<String>) -> Result<Ec2Page, CallError> {
            let instance = |id: &str, profile: &str| Ec2Instance {
                id: id.into(),
                owner: "123456789012".into(),
                profile_arn: format!("arn:aws:iam::123456789012:instance-profile/nodes/{profile}"),
                ..Default::default()
            };
            let instances = ["denied", "web", "silent", "mute", "dumb"].iter().zip('a'..);
            let instances =
                instances.map(|(profile, n)| instance(&format!("i-0000000{n}"), profile));
            Ok(Ec2Page { instances: instances.collect(), next: None })
        }

        async fn role_of(&self, profile: &str) -> Role {
            match profile {
                "web" => Ok(Some("worker".into())),
                "denied" => Err(CallError::Failed("no".into())),
                _ => std::future::pending().await,
            }
        }

        async fn own_account(&self) -> Result<String, CallError> {
            unreachable!()
        }
    }

    #[expect(deprecated, reason = "the verifier installs this one")]
    fn aws(scope: Scope) -> Aws {
        let _ = rustls::crypto::ring::default_provider().install_default();
        Aws::new(scope, TroubledIam).unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn trouble_with_iam_leaves_only_the_roles_of_those_profiles_unknown() {
        let aws = aws(scope());
        let look_up = async |id| {
            let claim = format!("aws/123456789012/eu-west-1/{id}").parse().unwrap();
            let Ok(Presence::Found(instance)) = aws.look_up(&claim).await else { panic!("{id}") };
            (instance.facts.get("role").cloned(), instance.unknown_facts.contains_key("role"))
        };
        assert_eq!(look_up("i-0000000a").await, (None, true));
        assert_eq!(look_up("i-0000000b").await, (Some("worker".into()), false));
        assert_eq!(look_up("i-0000000c").await, (None, true));
    }
}
