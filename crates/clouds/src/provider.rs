//! What the verifier asks of every provider. A provider reports; `decision` judges.

use std::net::IpAddr;

use async_trait::async_trait;
use jiff::Timestamp;
use nodeproof_decision::{Attestation, Claimed, Presence, Refusal};
use nodeproof_protocol::{Claim, Evidence, Fingerprint, NodeName, StsTarget};

use crate::stock::{StockEvidence, of_another_provider};

/// One [`Claim::scope`].
#[async_trait]
pub trait Provider: Send + Sync {
    /// What the agent must know before it makes its evidence.
    fn sts_target(&self) -> Option<StsTarget> {
        None
    }

    /// Returns the name under which the ledger knows an inventory's machine, which goes by several.
    /// `addresses` find one that is listed only by its address.
    async fn listed_name(
        &self,
        _: &Claim,
        _addresses: &[IpAddr],
    ) -> Result<Option<NodeName>, Refusal> {
        Ok(None)
    }

    /// Finds out whose evidence this is, and that it carries the claim's binding. `dated` is the
    /// time that the verifier gave in its reply to `hello`.
    async fn attest(
        &self,
        claimed: &Claimed,
        evidence: &Evidence,
        dated: Timestamp,
        caller: Caller,
    ) -> Result<Attestation, Refusal>;

    /// The same for kOps's nodeup, which makes no claim. `body` is the hash of its request.
    async fn attest_stock(
        &self,
        _: &StockEvidence,
        _body: Fingerprint,
        _source: IpAddr,
    ) -> Result<Attestation, Refusal> {
        Err(of_another_provider())
    }

    /// The answer is never older than this call.
    async fn look_up(&self, claim: &Claim) -> Result<Presence, Refusal>;

    /// Is told how many verifiers use the cloud's quotas now, this one included.
    fn share_with(&self, _replicas: usize) {}

    /// How many look-ups it serves best at once.
    fn look_ups_at_once(&self) -> usize {
        200
    }

    /// The same by a call for this machine alone, which no list can skip and no sweep delay.
    async fn look_up_alone(&self, claim: &Claim) -> Result<Presence, Refusal> {
        self.look_up(claim).await
    }

    /// Whether the cloud would refuse to give both machines one name.
    fn keeps_names_apart(&self, _: &Claim, _: &Claim) -> bool {
        false
    }

    /// The SubjectPublicKeyInfo of the instance's endorsement key of this kind (`rsa-2048`, `p256`
    /// or `p384`), if the cloud knows one.
    async fn endorsement_key(
        &self,
        _claim: &Claim,
        _kind: &str,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        Ok(None)
    }

    /// Tries the verifier's own access once, for `nodeproof check`, and says what it found.
    async fn check(&self) -> Result<String, String>;
}

/// What is known of a caller before its evidence. It only shares out budgets, and proves nothing.
#[derive(Debug, Clone, Copy)]
pub struct Caller {
    pub standing: Standing,
    pub source: IpAddr,
}

/// Whether the ledger knows the claimed machine. It picks a lane for STS, keys and callbacks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// And the caller has signed with the key that is pinned for it.
    Holder,
    Known,
    Stranger,
}

/// An error with its causes: HTTP clients keep the useful part at the bottom.
pub fn error_chain(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
