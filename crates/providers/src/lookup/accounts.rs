//! Combines the config entries that serve one scope into one [`Provider`].
//!
//! A scope has several entries if a machine does not know its account, as at Hetzner, or its
//! region, as in OpenStack. The machine's ID is unique across those entries, so a lookup asks each
//! of them.

use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use jiff::Timestamp;
use nodeproof_decision::{Attestation, Claimed, EvidenceKind, LookupResult, Refusal};
use nodeproof_protocol::{Claim, CloudInstance, Evidence, Fingerprint, StsTarget};

use super::coalescer::Coalescer;
use super::{Account, Kind, Presented, Problem, Server, Settings};
use crate::kops::KopsEvidence;
use crate::verified::Verified;
use crate::{CallError, Caller, CallerClass, Provider};

/// Kubernetes supports 5,000 nodes, so that many lookups may share one coalesced list call.
const LARGEST_CLUSTER: usize = 5000;

#[derive(Clone)]
pub struct Configured {
    pub name: String,
    pub kind: &'static Kind,
    /// The scope has the format of [`Claim::scope`].
    pub scope: String,
    /// The networks have the format of an instance's `network` fact.
    pub networks: Vec<String>,
    entry: Entry,
}

impl Configured {
    pub fn new(name: &str, kind: &'static Kind, settings: &Settings) -> Result<Self, Problem> {
        let account = (kind.open)(settings)?;
        let scope = account.id().map_or(kind.name.into(), |id| format!("{}/{id}", kind.name));
        let networks = account.networks().to_vec();
        let entry = Entry {
            name: name.into(),
            scope: scope.clone(),
            has_evidence: kind.has_evidence,
            coalescer: Coalescer::new(account),
        };
        Ok(Self { name: name.into(), kind, scope, networks, entry })
    }

    /// Returns whether the claim has this cloud's format, and is in a list scope that this entry
    /// covers.
    pub fn covers_instance(&self, instance: &CloudInstance) -> bool {
        self.entry.covers_instance(instance)
    }
}

impl Entry {
    fn covers_instance(&self, instance: &CloudInstance) -> bool {
        instance.scope() == self.scope && self.coalescer.account.place(instance).is_some()
    }
}

pub struct Accounts(Vec<Entry>);

/// An account, under the name that the config has for it. AWS accounts have no name.
#[derive(Clone)]
struct Entry {
    name: String,
    scope: String,
    has_evidence: bool,
    coalescer: Arc<Coalescer>,
}

impl Accounts {
    /// Takes the config's entries that have one scope.
    pub fn new<'a>(entries: impl IntoIterator<Item = &'a Configured>) -> Self {
        Self(entries.into_iter().map(|configured| configured.entry.clone()).collect())
    }

    pub(crate) fn of_one(scope: String, account: impl Account) -> Self {
        let coalescer = Coalescer::new(Box::new(account));
        Self(vec![Entry { name: String::new(), scope, has_evidence: true, coalescer }])
    }

    /// Returns the entries that could know the machine.
    fn of<'a>(&'a self, claim: &'a Claim) -> impl Iterator<Item = (&'a Entry, &'a CloudInstance)> {
        self.0.iter().filter_map(move |entry| match claim {
            Claim::Cloud { instance } => {
                entry.covers_instance(instance).then_some((entry, instance))
            }
            Claim::Inventory { .. } => None,
        })
    }

    /// Asks every entry that could know the machine. An error in one account fails the lookup only
    /// if no other account knows the machine.
    async fn ask_each<'a, F>(
        &'a self,
        claim: &'a Claim,
        ask: impl Fn(&'a Entry, &'a CloudInstance) -> F,
    ) -> Result<LookupResult, Refusal>
    where
        F: Future<Output = Result<Option<Server>, CallError>>,
    {
        let mut answers = FuturesUnordered::new();
        for (entry, instance) in self.of(claim) {
            let answer = ask(entry, instance);
            answers.push(async move { (entry, instance, answer.await) });
        }
        // If no config entry covers the machine any more, the cloud was not asked, so the machine
        // must not be reported as not found.
        if answers.is_empty() {
            return Err(Refusal::UnknownScope { scope: claim.to_string() });
        }
        let mut so_far = Ok(LookupResult::NotListed);
        while let Some((entry, instance, answer)) = answers.next().await {
            match answer.map(|found| found.filter(|server| server.id == *instance)) {
                Ok(Some(server)) if server.is_in(entry.coalescer.account.networks()) => {
                    return Ok(server.lookup(&entry.name));
                }
                // Another entry for the same account may include the server's network, so the
                // search goes on.
                Ok(Some(server)) => so_far = Ok(server.lookup(&entry.name)),
                Err(error) if so_far == Ok(LookupResult::NotListed) => so_far = Err(error.into()),
                Ok(None) | Err(_) => {}
            }
        }
        so_far
    }
}

#[async_trait]
impl Provider for Accounts {
    fn sts_target(&self) -> Option<StsTarget> {
        self.0[0].coalescer.account.sts_target()
    }

    async fn attest(
        &self,
        claimed: &Claimed,
        evidence: &Evidence,
        dated: Timestamp,
        caller: Caller,
    ) -> Result<Attestation, Refusal> {
        let unknown = || Refusal::UnknownScope { scope: claimed.claim().to_string() };
        let (entry, instance) = self.of(claimed.claim()).next().ok_or_else(unknown)?;
        let presented =
            Presented { claimed: instance, evidence, binding: claimed.binding(), dated, caller };
        let verified = entry.coalescer.account.attest(presented).await?;
        if entry.has_evidence && verified.evidence_kind == EvidenceKind::Nobody {
            return Err(Refusal::BadEvidence("its signature was not checked".into()));
        }
        // `decision` compares the two as well, but only after a lookup has used up quota.
        if verified.instance != *instance {
            return Err(Refusal::EvidenceOfAnother { attested: verified.instance.into() });
        }
        Ok(verified.into())
    }

    async fn attest_kops(
        &self,
        evidence: &KopsEvidence,
        body: Fingerprint,
        source: IpAddr,
    ) -> Result<Attestation, Refusal> {
        let Entry { scope, has_evidence, coalescer, .. } = &self.0[0];
        let verified = match evidence {
            KopsEvidence::Id { id, .. } if !has_evidence => {
                let parts = scope
                    .split('/')
                    .chain(coalescer.account.default_list_scope())
                    .chain([id.as_str()]);
                let instance = CloudInstance::of(&Vec::from_iter(parts));
                let instance =
                    instance.ok_or_else(|| Refusal::BadEvidence("the token has no ID".into()))?;
                Verified { instance, evidence_kind: EvidenceKind::Nobody }
            }
            _ => {
                let caller = Caller { class: CallerClass::Stranger, source };
                coalescer.account.attest_kops(evidence, body, caller).await?
            }
        };
        match self.0.iter().any(|entry| entry.covers_instance(&verified.instance)) {
            true => Ok(verified.into()),
            false => Err(Refusal::UnknownScope { scope: verified.instance.to_string() }),
        }
    }

    fn set_replica_count(&self, replicas: usize) {
        self.0.iter().for_each(|entry| entry.coalescer.account.set_replica_count(replicas));
    }

    async fn look_up(&self, claim: &Claim) -> Result<LookupResult, Refusal> {
        self.ask_each(claim, |entry, instance| entry.coalescer.look_up(instance)).await
    }

    fn lookup_concurrency(&self) -> usize {
        self.0[0].coalescer.account.ids_per_list().unwrap_or(LARGEST_CLUSTER)
    }

    async fn look_up_directly(&self, claim: &Claim) -> Result<LookupResult, Refusal> {
        self.ask_each(claim, |entry, instance| entry.coalescer.look_up_directly(instance)).await
    }

    fn enforces_unique_names(&self, one: &Claim, other: &Claim) -> bool {
        match (&self.of(one).collect::<Vec<_>>()[..], &self.of(other).collect::<Vec<_>>()[..]) {
            ([(entry, one)], [(same, other)]) => {
                entry.name == same.name && entry.coalescer.account.enforces_unique_names(one, other)
            }
            _ => false,
        }
    }

    async fn endorsement_key(&self, claim: &Claim, kind: &str) -> Result<Option<Vec<u8>>, Refusal> {
        let Some((entry, instance)) = self.of(claim).next() else { return Ok(None) };
        entry.coalescer.account.endorsement_key(instance, kind).await
    }

    async fn check(&self) -> Result<String, String> {
        for Entry { name, coalescer, .. } in &self.0 {
            let named = |error: CallError| match name.as_str() {
                "" => error.to_string(),
                name => format!("{name}: {error}"),
            };
            coalescer.account.check().await.map_err(named)?;
        }
        if let Some(checked) = self.0[0].coalescer.account.checked() {
            return Ok(checked.into());
        }
        let names: Vec<_> = self.0.iter().map(|entry| entry.name.as_str()).collect();
        Ok(format!("the verifier may read the instances of {}", names.join(", ")))
    }
}
