//! The interface that the verifier uses for every cloud in the registry, and the code that those
//! clouds share.
//!
//! A cloud's module describes its API. Rate limiting, renewing credentials and backoff are in
//! `api`. Coalescing the calls of concurrent joins is in `coalescer`.

mod accounts;
mod api;
mod coalescer;
mod pages;
mod reply;
mod server;
mod settings;
mod throttle;
mod token;

use async_trait::async_trait;
use jiff::Timestamp;
use nodeproof_decision::{EvidenceKind, Refusal};
use nodeproof_protocol::{Binding, CloudInstance, Evidence, Fingerprint, StsTarget};

use crate::verified::Verified;

pub use self::accounts::{Accounts, Configured};
pub(crate) use self::api::{Access, Api, Budget, Http};
pub(crate) use self::pages::{all_pages, next_page};
pub(crate) use self::reply::{Items, Reply, last_part, parse_utc_time};
pub(crate) use self::server::Server;
pub use self::server::fact;
pub use self::settings::{Problem, Settings};
pub(crate) use self::settings::{is_name, is_number, is_uuid};
pub(crate) use self::throttle::Throttle;
pub(crate) use self::token::{Secret, StaticToken, form, home, read_secret, time_until, variable};
use crate::kops::{KopsEvidence, wrong_provider_refusal};
use crate::{CallError, Caller};

/// Describes a cloud to the config parser.
pub struct Kind {
    pub name: &'static str,
    /// The cloud accepts these config keys in addition to [`Settings::KEYS`].
    pub keys: &'static [&'static str],
    /// A group can match on these facts.
    pub facts: &'static [(&'static str, FactKind)],
    pub has_evidence: bool,
    pub has_endorsement_keys: bool,
    pub(crate) open: fn(&Settings) -> Result<Box<dyn Account>, Problem>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FactKind {
    /// The fact has one value, which selects some of the instances in a network.
    Narrow,
    /// The fact is like `Narrow`, but the cloud ignores case, so the value is in lower case.
    AnyCase,
    /// The fact has one value, which instances of every kind may share.
    Broad,
    /// The fact is a set of keys with values.
    Pairs,
    /// The fact is a set of words without values.
    Words,
}

/// One entry of the config's `clouds`. Creating it makes no call to the cloud.
#[async_trait]
pub(crate) trait Account: Send + Sync + 'static {
    /// Returns the account as it appears in claims, or `None` if this cloud's machines do not know
    /// their account.
    fn id(&self) -> Option<&str> {
        None
    }

    /// Returns the networks that the config names.
    fn networks(&self) -> &[String];

    /// Returns the instance's list scope: the part of the account, such as a zone, that one list
    /// call covers. Returns `None` if the claim does not have this cloud's format or is in a list
    /// scope that the config does not name. Such a claim is passed to no other method.
    fn place(&self, instance: &CloudInstance) -> Option<String>;

    /// Returns what the agent must know before it makes its evidence.
    fn sts_target(&self) -> Option<StsTarget> {
        None
    }

    /// Finds out whose evidence this is, and that it was made for this join. The default is for a
    /// cloud that signs nothing.
    async fn attest(&self, presented: Presented<'_>) -> Result<Verified, Refusal> {
        let Evidence::Cloud(_) = presented.evidence else { return Err(wrong_provider_refusal()) };
        Ok(Verified { instance: presented.claimed.clone(), evidence_kind: EvidenceKind::Nobody })
    }

    /// Works like `attest`, for kOps's nodeup. `body` is the hash of nodeup's request.
    async fn attest_kops(
        &self,
        _: &KopsEvidence,
        _body: Fingerprint,
        _: Caller,
    ) -> Result<Verified, Refusal> {
        Err(wrong_provider_refusal())
    }

    /// Returns the part of a claim between the account and the ID, for a machine that sends only
    /// its ID.
    fn default_list_scope(&self) -> Option<&str> {
        None
    }

    /// Reads one instance. Returns `None` only if the cloud reports that there is no such instance.
    async fn get(&self, instance: &CloudInstance) -> Result<Option<Server>, CallError>;

    /// Returns one page of a list scope. The page may leave out servers that are not in `wanted`,
    /// which has at least one element. `cursor` is the `next` of the previous page.
    async fn list(&self, wanted: &[CloudInstance], cursor: Option<&str>)
    -> Result<Page, CallError>;

    /// Returns whether the cloud would refuse to give both instances the same `name`.
    fn enforces_unique_names(&self, _: &CloudInstance, _: &CloudInstance) -> bool {
        false
    }

    /// While list calls cannot be used, returns how many single instances to read concurrently.
    fn single_reads(&self) -> Option<usize> {
        None
    }

    /// For a cloud whose list call filters by ID, returns how many IDs one call takes. Such a call
    /// cannot skip an instance and costs no more than a single read, so it serves every lookup.
    /// `list` must then follow the pages itself.
    fn ids_per_list(&self) -> Option<usize> {
        None
    }

    /// Waits until a call could be made at once, so that the call serves as many joins as possible.
    async fn ready(&self) {}

    /// Returns whether a call would have to wait for a rate limit.
    fn is_held_back(&self) -> bool;

    /// Is told how many verifiers share the account's quotas, this one included.
    fn set_replica_count(&self, _replicas: usize) {}

    /// Describes what a successful `check` has tried, if that is more than reading instances.
    fn checked(&self) -> Option<&'static str> {
        None
    }

    async fn endorsement_key(
        &self,
        _: &CloudInstance,
        _kind: &str,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        Ok(None)
    }

    /// Tests the verifier's access. The test must fail with the credentials of another account,
    /// because with those every instance looks deleted.
    async fn check(&self) -> Result<(), CallError>;
}

/// The evidence of one join, with what it is verified against.
pub(crate) struct Presented<'a> {
    pub claimed: &'a CloudInstance,
    pub evidence: &'a Evidence,
    pub binding: Binding,
    /// The time that the verifier gave in its reply to `hello`.
    pub dated: Timestamp,
    pub caller: Caller,
}

pub(crate) struct Page {
    pub servers: Vec<Server>,
    pub next: Option<String>,
}

/// Returns the only list scope of a cloud whose claims are `CLOUD/NUMBER`.
pub(crate) fn numeric_id_scope(instance: &CloudInstance) -> Option<String> {
    matches!(instance.parts()[..], [_, id] if is_number(id)).then(String::new)
}

pub(crate) fn signed(evidence: &Evidence) -> Result<&[u8], Refusal> {
    let Evidence::Cloud(evidence) = evidence else { return Err(wrong_provider_refusal()) };
    let signed = evidence.signed.as_ref().map(|bytes| bytes.0.as_slice());
    signed.ok_or_else(|| Refusal::BadEvidence("the cloud's signed document is missing".into()))
}
