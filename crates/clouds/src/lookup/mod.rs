//! What the verifier asks of every cloud in the registry, and what it does for all of them alike.
//!
//! A cloud's module describes its API. Pacing, signing in again and backing off are in `api`;
//! sharing calls between joins is in `sweep`.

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
use crate::stock::{StockEvidence, of_another_provider};
use crate::{CallError, Caller};

/// A cloud, as the config sees it.
pub struct Kind {
    pub name: &'static str,
    /// Beside [`Settings::KEYS`].
    pub keys: &'static [&'static str],
    /// What a group can match on.
    pub facts: &'static [(&'static str, Shape)],
    pub has_evidence: bool,
    pub has_endorsement_keys: bool,
    pub(crate) open: fn(&Settings) -> Result<Box<dyn Account>, Problem>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// One value, which picks some instances out of a network.
    Narrow,
    /// The same, where the cloud ignores case. The fact is in lower case.
    AnyCase,
    /// One value, which instances of every kind may share.
    Broad,
    /// Keys with values.
    Pairs,
    /// Words with no values.
    Words,
}

/// One entry of the config's `clouds`. It calls nothing until it is asked to.
#[async_trait]
pub(crate) trait Account: Send + Sync + 'static {
    /// The account as claims have it. A machine of some clouds does not know its own.
    fn id(&self) -> Option<&str> {
        None
    }

    /// Those that the config names.
    fn networks(&self) -> &[String];

    /// What one list covers. `None` for a claim that has not this cloud's form, or is of a place
    /// that the config does not name: it gets to no other method.
    fn place(&self, instance: &CloudInstance) -> Option<String>;

    /// Whose evidence this is, if it is the cloud's and carries `binding`.
    async fn attest(
        &self,
        _: &CloudInstance,
        _: &CloudEvidence,
        _: Binding,
        _: Caller,
    ) -> Result<CloudInstance, Refusal> {
        Err(Refusal::BadEvidence("this cloud signs nothing".into()))
    }

    /// The same for kOps's nodeup. `body` is the hash of its request.
    async fn attest_stock(
        &self,
        _: &StockEvidence,
        _body: Fingerprint,
        _: Caller,
    ) -> Result<(CloudInstance, Voucher), Refusal> {
        Err(of_another_provider())
    }

    /// What stands between the account and the ID in the claim of a machine that gives only its ID.
    fn usual_place(&self) -> Option<&str> {
        None
    }

    /// `None` only if the cloud says that there is no such instance.
    async fn get(&self, instance: &CloudInstance) -> Result<Option<Server>, CallError>;

    /// One page of a place. It may leave out servers that are not `wanted`, of which there is one
    /// at least. `cursor` is the `next` of the page before.
    async fn list(&self, wanted: &[CloudInstance], cursor: Option<&str>)
    -> Result<Page, CallError>;

    /// Whether the cloud would refuse to give both the same `name`.
    fn keeps_names_apart(&self, _: &CloudInstance, _: &CloudInstance) -> bool {
        false
    }

    /// While its lists cannot be used: how many instances to read one by one at once.
    fn single_reads(&self) -> Option<usize> {
        None
    }

    /// For a cloud whose list takes the wanted IDs.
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

    /// Tries the verifier's access. It must fail with another account's credentials: to those,
    /// every instance looks deleted.
    async fn check(&self) -> Result<(), CallError>;
}

pub(crate) struct Page {
    pub servers: Vec<Server>,
    pub next: Option<String>,
}

/// The one place of a cloud whose claims are `CLOUD/NUMBER`.
pub(crate) fn numbered(instance: &CloudInstance) -> Option<String> {
    matches!(instance.parts()[..], [_, id] if is_number(id)).then(String::new)
}

pub(crate) fn signed(evidence: &CloudEvidence) -> Result<&[u8], Refusal> {
    let signed = evidence.signed.as_ref().map(|bytes| bytes.0.as_slice());
    signed.ok_or_else(|| Refusal::BadEvidence("this cloud signs a document, and none came".into()))
}
