//! The interface that the verifier uses for every cloud in the registry, and the code that those
//! clouds share.
//!
//! A cloud's module describes its API. Rate limiting, renewing credentials and backoff are in
//! `api`. Coalescing the calls of concurrent joins is in `sweep`.

mod accounts;
mod api;
mod pages;
mod reply;
mod server;
mod settings;
mod sweep;
mod token;

use async_trait::async_trait;
use nodeproof_decision::{Refusal, Voucher};
use nodeproof_protocol::{Binding, CloudEvidence, CloudInstance, Fingerprint};

pub use self::accounts::{Accounts, Configured};
pub(crate) use self::api::{Access, Api, Budget, Http};
pub(crate) use self::pages::{all_pages, next_page};
pub(crate) use self::reply::{Items, Reply, last_part, zoneless_time};
pub(crate) use self::server::Server;
pub use self::server::fact;
pub use self::settings::{Problem, Settings};
pub(crate) use self::settings::{is_name, is_number, is_uuid};
pub(crate) use self::token::{
    Issued, Secret, StaticToken, form, home, oauth, read_secret, time_until, variable,
};
use crate::kops::{StockEvidence, of_another_provider};
use crate::{CallError, Caller};

/// Describes a cloud to the config parser.
pub struct Kind {
    pub name: &'static str,
    /// The cloud accepts these config keys in addition to [`Settings::KEYS`].
    pub keys: &'static [&'static str],
    /// A group can match on these facts.
    pub facts: &'static [(&'static str, Shape)],
    pub has_evidence: bool,
    pub has_endorsement_keys: bool,
    pub(crate) open: fn(&Settings) -> Result<Box<dyn Account>, Problem>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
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

    /// Checks that the cloud signed the evidence and that it carries the binding. Returns the
    /// instance that the evidence belongs to.
    async fn attest(
        &self,
        _: &CloudInstance,
        _: &CloudEvidence,
        _: Binding,
        _: Caller,
    ) -> Result<CloudInstance, Refusal> {
        Err(Refusal::BadEvidence("this cloud signs nothing".into()))
    }

    /// Works like `attest`, for kOps's nodeup. `body` is the hash of nodeup's request.
    async fn attest_stock(
        &self,
        _: &StockEvidence,
        _body: Fingerprint,
        _: Caller,
    ) -> Result<(CloudInstance, Voucher), Refusal> {
        Err(of_another_provider())
    }

    /// Returns the part of a claim between the account and the ID, for a machine that sends only
    /// its ID.
    fn usual_place(&self) -> Option<&str> {
        None
    }

    /// Reads one instance. Returns `None` only if the cloud reports that there is no such instance.
    async fn get(&self, instance: &CloudInstance) -> Result<Option<Server>, CallError>;

    /// Returns one page of a list scope. The page may leave out servers that are not in `wanted`,
    /// which has at least one element. `cursor` is the `next` of the previous page.
    async fn list(&self, wanted: &[CloudInstance], cursor: Option<&str>)
    -> Result<Page, CallError>;

    /// Returns whether the cloud would refuse to give both instances the same `name`.
    fn keeps_names_apart(&self, _: &CloudInstance, _: &CloudInstance) -> bool {
        false
    }

    /// While list calls cannot be used, returns how many single instances to read concurrently.
    fn single_reads(&self) -> Option<usize> {
        None
    }

    /// Returns how many IDs one list call takes, for a cloud that filters its list by ID.
    fn ids_per_list(&self) -> usize {
        usize::MAX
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

pub(crate) struct Page {
    pub servers: Vec<Server>,
    pub next: Option<String>,
}

/// Returns the only list scope of a cloud whose claims are `CLOUD/NUMBER`.
pub(crate) fn numbered(instance: &CloudInstance) -> Option<String> {
    matches!(instance.parts()[..], [_, id] if is_number(id)).then(String::new)
}

pub(crate) fn signed(evidence: &CloudEvidence) -> Result<&[u8], Refusal> {
    let signed = evidence.signed.as_ref().map(|bytes| bytes.0.as_slice());
    signed.ok_or_else(|| Refusal::BadEvidence("the cloud's signed document is missing".into()))
}
