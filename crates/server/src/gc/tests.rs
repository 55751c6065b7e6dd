//! Rounds of garbage collection on a real ledger, with a scripted provider and a clock that is set.

use std::sync::Arc;

use async_trait::async_trait;
use jiff::{SignedDuration, Timestamp};
use nodeproof_config::Config;
use nodeproof_decision::{Attestation, Claimed, LookupResult};
use nodeproof_pki::Authorities;
use nodeproof_protocol::Evidence;
use nodeproof_providers::Caller;
use nodeproof_system::Clock;

use super::*;
use crate::providers::Providers;

/// A cloud whose list calls find nothing.
struct Empty {
    is_right_account: bool,
    direct: Result<LookupResult, Refusal>,
}

#[async_trait]
impl Provider for Empty {
    async fn attest(
        &self,
        _: &Claimed,
        _: &Evidence,
        _: Timestamp,
        _: Caller,
    ) -> Result<Attestation, Refusal> {
        unreachable!()
    }

    async fn look_up(&self, _: &Claim) -> Result<LookupResult, Refusal> {
        Ok(LookupResult::NotListed)
    }

    async fn look_up_directly(&self, _: &Claim) -> Result<LookupResult, Refusal> {
        self.direct.clone()
    }

    async fn check(&self) -> Result<String, String> {
        self.is_right_account.then(String::new).ok_or(String::new())
    }
}

/// Returns whether an enrolled machine's record is still there after each of four rounds, which
/// are 55 seconds apart.
async fn survives(cloud: Empty) -> Vec<bool> {
    let dir = tempfile::tempdir().unwrap();
    let write = |file: &str, text: &str| std::fs::write(dir.path().join(file), text).unwrap();
    write("nodeproof.yaml", "{cluster: c, api: {servers: 198.18.0.1}, groups: [{name: workers}]}");
    write("inventory.yaml", "nodes: []");
    for name in ["join-ca", "cluster-ca"] {
        let (certificate, key) = nodeproof_pki::generate(name).unwrap();
        write(&format!("{name}.crt"), &certificate);
        write(&format!("{name}.key"), &key);
    }
    let config = Config::load(&dir.path().join("nodeproof.yaml")).unwrap();
    nodeproof_ledger::create(&config.paths).unwrap();
    let authorities = Authorities::load(&config, None).await.unwrap();
    let mut verifier = Verifier::start(&config, 1, authorities, None, Clock::System).await.unwrap();
    verifier.providers =
        Providers::of_scopes([("hetzner".into(), Arc::new(cloud) as _)].into()).into();

    let (instance, start): (Claim, _) = ("hetzner/1".parse().unwrap(), Clock::System.now());
    plan::edit(&*verifier.ledger, &instance, |record| Some(record.enrolled(start))).await.unwrap();
    let mut survived = Vec::new();
    for seconds in [0, 55, 110, 165] {
        verifier.clock = Clock::starting_at(start + SignedDuration::from_secs(seconds));
        collect(&verifier).await.unwrap();
        survived.push(verifier.ledger.record(&instance).await.unwrap().value != Record::default());
    }
    survived
}

#[tokio::test]
async fn an_instance_that_is_not_found_for_two_minutes_is_collected() {
    let cloud = Empty { is_right_account: true, direct: Ok(LookupResult::NotListed) };
    assert_eq!(survives(cloud).await, [true, true, true, false]);
}

#[tokio::test]
async fn nothing_is_collected_with_another_account_s_credentials() {
    let cloud = Empty { is_right_account: false, direct: Ok(LookupResult::NotListed) };
    assert_eq!(survives(cloud).await, [true; 4]);
}

#[tokio::test]
async fn nothing_is_collected_unless_a_direct_read_agrees_with_the_list() {
    let cloud =
        Empty { is_right_account: true, direct: Err(Refusal::CloudUnavailable("down".into())) };
    assert_eq!(survives(cloud).await, [true; 4]);
}
