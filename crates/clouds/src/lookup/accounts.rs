//! The config's entries that serve one scope, as one [`Provider`].
//!
//! There are several where a machine does not know its account, as at Hetzner, or its region, as in
//! OpenStack. Its ID is unique among them, so each is asked, and at most one knows it.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use jiff::Timestamp;
use nodeproof_decision::{Attestation, Claimed, Presence, Refusal, Voucher};
use nodeproof_protocol::{Claim, CloudInstance, Evidence};

use super::sweep::{QUEUE, Sweeper};
use super::{Kind, Problem, Settings};
use crate::{Provider, Standing};

#[derive(Clone)]
pub struct Configured {
    pub name: String,
    pub kind: &'static Kind,
    /// As [`Claim::scope`] writes it.
    pub scope: String,
    /// As an instance's fact has them.
    pub networks: Vec<String>,
    sweeper: Arc<Sweeper>,
}

impl Configured {
    pub fn new(name: &str, kind: &'static Kind, settings: &Settings) -> Result<Self, Problem> {
        let account = (kind.open)(settings)?;
        let scope = account.id().map_or(kind.name.into(), |id| format!("{}/{id}", kind.name));
        let networks = account.networks().to_vec();
        Ok(Self { name: name.into(), kind, scope, networks, sweeper: Sweeper::new(account) })
    }
}

pub struct Accounts(pub Vec<Configured>);

impl Accounts {
    /// Those that could know the machine.
    fn of<'a>(
        &'a self,
        claim: &'a Claim,
    ) -> impl Iterator<Item = (&'a Configured, &'a CloudInstance)> {
        self.0.iter().filter_map(move |entry| match claim {
            Claim::Cloud { instance } => {
                entry.sweeper.account.place(instance).map(|_| (entry, instance))
            }
            Claim::Inventory { .. } | Claim::Aws { .. } => None,
        })
    }
}

#[async_trait]
impl Provider for Accounts {
    async fn attest(
        &self,
        claimed: &Claimed,
        evidence: &Evidence,
        _: Timestamp,
        _: Standing,
    ) -> Result<Attestation, Refusal> {
        let (claim, elsewhere) =
            (claimed.claim(), || Refusal::UnknownScope { scope: claimed.claim().to_string() });
        let (Configured { kind, sweeper, .. }, instance) =
            self.of(claim).next().ok_or_else(elsewhere)?;
        let Evidence::Cloud(evidence) = evidence else {
            return Err(Refusal::BadEvidence("it is another provider's".into()));
        };
        if !kind.has_evidence {
            return Ok(Attestation { instance: claim.clone(), voucher: Voucher::Nobody });
        }
        let attested = Claim::Cloud {
            instance: sweeper.account.attest(instance, evidence, claimed.binding()).await?,
        };
        // `decision` compares them too, but only after a look-up has been spent.
        if attested != *claim {
            return Err(Refusal::EvidenceOfAnother { attested });
        }
        Ok(Attestation { instance: attested, voucher: Voucher::Document })
    }

    /// One account's trouble fails only the machines that no other account knows.
    async fn look_up(&self, claim: &Claim) -> Result<Presence, Refusal> {
        let mut answers = FuturesUnordered::new();
        for (entry, instance) in self.of(claim) {
            answers.push(async move { (entry, instance, entry.sweeper.look_up(instance).await) });
        }
        let mut unfound = Ok(Presence::NotListed);
        while let Some((entry, instance, answer)) = answers.next().await {
            match answer {
                Ok(Some(server)) if server.id == *instance => {
                    return Ok(server.presence(&entry.name));
                }
                Ok(_) => {}
                Err(error) => unfound = Err(error.into()),
            }
        }
        unfound
    }

    fn look_ups_at_once(&self) -> usize {
        QUEUE / 2
    }

    async fn is_absent(&self, claim: &Claim) -> Result<bool, Refusal> {
        let mut calls = Vec::new();
        for (entry, instance) in self.of(claim) {
            calls.push(async move {
                entry
                    .sweeper
                    .account
                    .get(instance)
                    .await
                    .map(|found| found.is_none_or(|server| server.id != *instance))
            });
        }
        // Where the config no longer names its place, nobody says that it is gone.
        Ok(!calls.is_empty() && try_join_all(calls).await?.into_iter().all(|is_absent| is_absent))
    }

    fn keeps_names_apart(&self, one: &Claim, other: &Claim) -> bool {
        let place = |claim| match self.of(claim).collect::<Vec<_>>()[..] {
            [(entry, instance)]
                if entry.kind.has_unique_names && entry.scope == instance.scope() =>
            {
                Some((&entry.name, entry.sweeper.account.place(instance)))
            }
            _ => None,
        };
        place(one).is_some() && place(one) == place(other)
    }

    async fn endorsement_key(&self, claim: &Claim, kind: &str) -> Result<Option<Vec<u8>>, Refusal> {
        let Some((entry, instance)) = self.of(claim).next() else { return Ok(None) };
        entry.sweeper.account.endorsement_key(instance, kind).await
    }

    async fn check(&self) -> Result<String, String> {
        for Configured { name, sweeper, .. } in &self.0 {
            sweeper.account.check().await.map_err(|error| format!("{name}: {error}"))?;
        }
        let names: Vec<_> = self.0.iter().map(|entry| entry.name.as_str()).collect();
        Ok(format!("the verifier may read the instances of {}", names.join(", ")))
    }
}
