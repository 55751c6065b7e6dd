//! Tests who is tainted or denied, and who is stale.

use std::sync::Arc;
use std::time::Duration;

use nodeproof_decision::continuous::{Heartbeats, Silence, consequences, silence};
use nodeproof_decision::{Consequence, ContinuousRules, HealthState, Record, TpmRules};
use nodeproof_protocol::Claim;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::world::{World, claim, continuous_rules};

fn world(max_affected: u8) -> World {
    let mut world = World::joined();
    for group in &mut world.policy.groups {
        let rules = ContinuousRules { max_affected, ..continuous_rules() };
        group.tpm = Arc::new(TpmRules { continuous: Some(rules), ..TpmRules::default() });
    }
    world
}

fn fleet(world: &World, states: &[HealthState]) -> Vec<(Claim, Record)> {
    states
        .iter()
        .enumerate()
        .map(|(n, state)| {
            let mut record = world.record.clone().with_health(world.health(*state));
            record.registration.as_mut().unwrap().name = format!("n{n}").parse().unwrap();
            (claim(&format!("inventory/n{n}")), record)
        })
        .collect()
}

/// Applies one review, and returns how many machines it changed and how many it spared.
fn review(world: &World, records: &mut [(Claim, Record)], enforces: bool) -> (usize, usize) {
    review_with(world, records, enforces, None)
}

fn review_with(
    world: &World,
    records: &mut [(Claim, Record)],
    enforces: bool,
    heartbeats: Option<&Heartbeats>,
) -> (usize, usize) {
    let before = records.to_vec();
    let review = consequences(&before, &world.policy, enforces, heartbeats, world.now);
    for (instance, _, consequence) in &review.changes {
        records
            .iter_mut()
            .find(|(own, _)| own == *instance)
            .unwrap()
            .1
            .health
            .as_mut()
            .unwrap()
            .consequence = *consequence;
    }
    (review.changes.len(), review.held.len())
}

#[test]
fn audit_mode_only_labels_and_lifts_what_was_in_force() {
    let world = world(100);
    let mut records = fleet(&world, &[HealthState::Bad, HealthState::Stale]);
    assert_eq!(review(&world, &mut records, false), (0, 0));
    assert_eq!(review(&world, &mut records, true), (2, 0));
    assert_eq!(review(&world, &mut records, false), (2, 0));
    assert!(records.iter().all(|(_, record)| record.consequence() == Consequence::Label));
}

#[test]
fn a_machine_that_is_affected_keeps_its_place_and_a_revoked_one_gives_it_up() {
    let world = world(10);
    let mut records = fleet(&world, &[HealthState::Good, HealthState::Bad]);
    review(&world, &mut records, true);
    records[0].1.health.as_mut().unwrap().state = HealthState::Bad;
    assert_eq!(review(&world, &mut records, true), (0, 1));
    records[1].1.revocation = Some(world.revocation());
    assert_eq!(
        (review(&world, &mut records, true), records[0].1.consequence()),
        ((1, 0), Consequence::Deny)
    );
}

/// Machine N last renewed its Lease `ages[N]` seconds ago. The others have none.
fn heartbeats(world: &World, ages: &[u64]) -> Heartbeats {
    let renewal = |(n, age): (usize, &u64)| {
        (format!("n{n}").parse().unwrap(), world.now - Duration::from_secs(*age))
    };
    Heartbeats { renewed_at: ages.iter().enumerate().map(renewal).collect(), read_at: world.now }
}

fn given(records: &[(Claim, Record)]) -> Vec<Consequence> {
    records.iter().map(|(_, record)| record.consequence()).collect()
}

#[test]
fn machines_that_are_switched_off_do_not_shield_one_that_falls_silent() {
    use Consequence::{Label, Taint};
    let world = world(10);
    let mut records = fleet(&world, &[HealthState::Stale; 4]);
    review(&world, &mut records, true);
    assert_eq!(given(&records), [Taint, Label, Label, Label]);
    review_with(&world, &mut records, true, Some(&heartbeats(&world, &[61, 60, 0])));
    assert_eq!(given(&records), [Taint, Taint, Label, Taint]);
    review_with(&world, &mut records, true, Some(&heartbeats(&world, &[0; 4])));
    assert_eq!(given(&records), [Taint, Label, Label, Label]);
}

#[test]
fn a_denied_machine_keeps_its_place_although_its_kubelet_cannot_be_heard() {
    use Consequence::{Deny, Label, Taint};
    let world = world(10);
    let mut records = fleet(&world, &[HealthState::Bad; 3]);
    review(&world, &mut records, true);
    review_with(&world, &mut records, true, Some(&heartbeats(&world, &[600, 0, 600])));
    assert_eq!(given(&records), [Deny, Label, Taint]);
}

#[test]
fn a_machine_whose_certificates_have_expired_takes_no_place() {
    let mut world = world(10);
    world.record.certificates.push(world.certificate(1));
    let mut records = fleet(&world, &[HealthState::Stale; 2]);
    assert_eq!(review(&world, &mut records, true), (1, 1));
    world.now = world.record.certificates.iter().map(|one| one.expires_at).max().unwrap();
    assert_eq!(review(&world, &mut records, true), (0, 0));
}

#[test]
fn an_ima_policy_or_a_trial_one_asks_for_the_list() {
    let rules = continuous_rules;
    let policy = || Some(nodeproof_tpm::ima::Rules::default().try_into().unwrap());
    let with = [
        ContinuousRules { ima_policy: policy(), ..rules() },
        ContinuousRules { ima_trial_policy: policy(), ..rules() },
    ];
    assert!(!rules().wants_ima() && with.iter().all(ContinuousRules::wants_ima));
}

#[test]
fn only_a_good_machine_that_is_admitted_turns_stale() {
    let world = world(10);
    let mut records = fleet(
        &world,
        &[HealthState::Good, HealthState::Bad, HealthState::Stale, HealthState::Good],
    );
    records[3].1.revocation = Some(world.revocation());
    assert_eq!(world.policy.continuous_rules(&records[0].1).unwrap().max_affected, 10);
    let is_stale = |seconds| {
        Vec::from_iter(records.iter().map(|(_, record)| {
            matches!(
                silence(record, &world.policy, Duration::from_secs(seconds), world.now),
                Silence::Stale(_)
            )
        }))
    };
    assert_eq!((is_stale(60), is_stale(61)), (vec![false; 4], vec![true, false, false, false]));
}

#[test]
fn a_machine_whose_group_has_stopped_attesting_is_expected_to_be_silent() {
    let world = World::joined();
    let judged = |record: &Record| silence(record, &world.policy, Duration::ZERO, world.now);
    assert_eq!(judged(&fleet(&world, &[HealthState::Bad])[0].1), Silence::Expected);
    assert_eq!(judged(&world.record), Silence::Harmless);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn each_state_affects_its_share_and_a_second_review_changes_nothing(
        states in prop::collection::vec(prop::sample::select(&[HealthState::Good, HealthState::Stale, HealthState::Bad][..]), 1..60),
        percent in 0_u8..=100,
    ) {
        let world = world(percent);
        let mut records = fleet(&world, &states);
        review(&world, &mut records, true);
        for (state, consequence) in [(HealthState::Stale, Consequence::Taint), (HealthState::Bad, Consequence::Deny)] {
            let failing = states.iter().filter(|own| **own == state).count();
            let affected = records.iter().filter(|(_, record)| record.consequence() == consequence).count();
            prop_assert_eq!(affected, failing.min((states.len() * usize::from(percent) / 100).max(1)));
        }
        prop_assert_eq!(review(&world, &mut records, true).0, 0);
    }
}
