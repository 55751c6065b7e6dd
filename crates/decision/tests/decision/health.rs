//! Tests what the ledger keeps of a machine's health, and what others are told of it.

use nodeproof_decision::HealthState::{Bad, Good, Stale};
use nodeproof_decision::*;

use crate::chip::Attesting;
use crate::world::*;

#[test]
fn a_consequence_and_a_start_last_until_the_state_says_otherwise() {
    let world = World::new();
    let bad = Health { consequence: Consequence::Deny, ..world.health(Bad).unwrap() };
    let (problem, later) = (Some("why".to_owned()), world.at(5));
    let same = Health { problem: problem.clone(), changed_at: later, ..bad.clone() };
    assert_eq!(bad.becoming(Bad, problem.clone(), later), same);
    assert_eq!(bad.becoming(Stale, problem, later), Health { state: Stale, since: later, ..same });
    assert_eq!(bad.becoming(Good, None, later).consequence, Consequence::Label);
}

#[test]
fn a_move_to_another_replica_is_no_news() {
    let world = World::new();
    let good = world.health(Good).unwrap();
    assert!(good.says_the_same_as(&Health {
        replica: "b".into(),
        changed_at: world.at(5),
        ..good.clone()
    }));
    assert!(!good.says_the_same_as(&Health { trial_failure: Some("why".into()), ..good.clone() }));
}

#[test]
fn a_refused_boot_keeps_its_first_date_and_goes_with_a_later_good_quote() {
    let world = World::new();
    let refused = Record::default().with_refused_boot("why", world.now);
    let date =
        |problem| refused.clone().with_refused_boot(problem, world.at(5)).refused_boot.unwrap().at;
    assert_eq!((date("why"), date("other")), (world.now, world.at(5)));
    for (state, seconds, stays) in
        [(Good, 1, false), (Good, 0, true), (Good, -1, true), (Bad, 1, true)]
    {
        let health = Health { changed_at: world.at(seconds), ..world.health(state).unwrap() };
        assert_eq!(refused.clone().with_health(Some(health)).refused_boot.is_some(), stays);
    }
}

#[test]
fn only_a_machine_with_a_tpm_has_a_status() {
    let world = Attesting::joined().world;
    let status = |record: Record| record.attestation_status().map(|status| status.to_string());
    assert_eq!(status(World::joined().record), None);
    assert_eq!(status(world.record.clone()).unwrap(), "at-join");
    let refused = world.record.clone().with_refused_boot("why", world.now);
    assert_eq!(
        status(refused.clone()).unwrap(),
        "at-join: its boot was refused at 2030-01-01T00:00:00Z: why"
    );
    let bad = Health { problem: Some("worse".into()), ..world.health(Bad).unwrap() };
    assert_eq!(status(refused.with_health(Some(bad))).unwrap(), "bad: worse");
}

#[test]
fn only_a_machine_that_is_denied_loses_its_access() {
    let world = World::new();
    for (consequence, outcome) in [
        (Consequence::Label, None),
        (Consequence::Taint, Some("tainted")),
        (Consequence::Deny, Some("denied")),
    ] {
        let mut owner = world.owner_as(ME);
        owner.record.health = Some(Health { consequence, ..world.health(Bad).unwrap() });
        let denial =
            (consequence == Consequence::Deny).then_some(Denial::Unattested { state: "bad" });
        assert_eq!(world.policy.authorize(&world.kubelet("node-a", 1), Some(&owner)).err(), denial);
        assert_eq!(consequence.outcome(), outcome);
    }
}
