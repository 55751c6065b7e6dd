//! The interface that the verifier uses for every provider. A provider only reports facts, and the
//! `decision` crate evaluates them.

use std::net::IpAddr;

use async_trait::async_trait;
use jiff::Timestamp;
use nodeproof_decision::{Attestation, Claimed, LookupResult, Record, Refusal};
use nodeproof_protocol::{Claim, Evidence, Fingerprint, NodeName, StsTarget};

use crate::kops::{KopsEvidence, wrong_provider_refusal};

/// A provider serves one [`Claim::scope`].
#[async_trait]
pub trait Provider: Send + Sync {
    /// Returns the STS endpoint, which the agent must know before it signs its evidence.
    fn sts_target(&self) -> Option<StsTarget> {
        None
    }

    /// Returns the name under which the ledger knows an inventory machine or a Machine, which may have several
    /// names. The addresses find a machine that the inventory has only by its address.
    async fn listed_name(
        &self,
        _: &Claim,
        _addresses: &[IpAddr],
    ) -> Result<Option<NodeName>, Refusal> {
        Ok(None)
    }

    /// Finds out which instance the evidence belongs to, and checks that it carries the claim's
    /// binding. `dated` is the time that the verifier gave in its reply to `hello`.
    async fn attest(
        &self,
        claimed: &Claimed,
        evidence: &Evidence,
        dated: Timestamp,
        caller: Caller,
    ) -> Result<Attestation, Refusal>;

    /// Works like `attest`, for kOps's nodeup, which makes no claim. `body` is the hash of nodeup's
    /// request.
    async fn attest_kops(
        &self,
        _: &KopsEvidence,
        _body: Fingerprint,
        _source: IpAddr,
    ) -> Result<Attestation, Refusal> {
        Err(wrong_provider_refusal())
    }

    /// Looks up the instance. The answer is never older than this call.
    async fn look_up(&self, claim: &Claim) -> Result<LookupResult, Refusal>;

    /// Sets how many verifier replicas now share the cloud's quotas, including this one.
    fn set_replica_count(&self, _replicas: usize) {}

    /// Returns the number of concurrent lookups that this provider serves best.
    fn lookup_concurrency(&self) -> usize {
        200
    }

    /// Works like `look_up`, with a call for this machine alone. A paginated list cannot skip the
    /// machine, and a coalesced list call cannot delay the answer.
    async fn look_up_directly(&self, claim: &Claim) -> Result<LookupResult, Refusal> {
        self.look_up(claim).await
    }

    /// Returns whether the cloud would refuse to give both machines the same name.
    fn enforces_unique_names(&self, _: &Claim, _: &Claim) -> bool {
        false
    }

    /// Returns the SubjectPublicKeyInfo of the instance's endorsement key of this kind (`rsa-2048`,
    /// `p256` or `p384`), if the cloud knows one.
    async fn endorsement_key(
        &self,
        _claim: &Claim,
        _kind: &str,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        Ok(None)
    }

    /// Tests the verifier's own access once, for `nodeproof check`, and describes the result.
    async fn check(&self) -> Result<String, String>;
}

/// What the verifier knows about a caller before it checks the evidence. This only selects rate
/// limits, and proves nothing.
#[derive(Debug, Clone, Copy)]
pub struct Caller {
    pub class: CallerClass,
    pub source: IpAddr,
}

/// The caller class, which depends on whether the ledger knows the claimed machine. It selects a
/// priority level for STS calls, keys and callbacks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallerClass {
    /// The ledger knows the machine, and the caller has signed with its registered identity key.
    Owner,
    Known,
    Stranger,
}

/// Formats an error with all of its causes, because HTTP clients keep the useful part in the
/// innermost cause.
pub fn error_chain(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

impl CallerClass {
    pub fn of(record: &Record, identity_key: Fingerprint) -> Self {
        match &record.registration {
            Some(registration) if registration.identity_key == identity_key => Self::Owner,
            Some(_) => Self::Known,
            None => Self::Stranger,
        }
    }
}
