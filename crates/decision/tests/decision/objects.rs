//! Groups from NodeGroup objects have no order, can be in deletion, and reach the replicas at different times.

use jiff::Timestamp;
use nodeproof_decision::*;
use nodeproof_protocol::Fingerprint;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::world::*;

fn with_rival(world: &mut World, priorities: [Option<i32>; 2]) {
    let [first, second] = priorities;
    world.policy.groups = vec![
        Group { priority: first, ..group("web", "web") },
        Group { priority: second, ..group("rival", "web") },
    ];
}

#[test]
fn a_machine_that_matches_two_objects_of_one_priority_joins_neither() {
    let mut world = World::new();
    with_rival(&mut world, [Some(0), Some(0)]);
    assert!(matches!(refusal(world.join()), Refusal::TwoGroups(..)));
    for priorities in [[Some(1), Some(0)], [None, Some(0)], [None, None]] {
        with_rival(&mut world, priorities);
        assert_eq!(
            world.join().unwrap().next_record(&[], None).registration.unwrap().group.as_str(),
            "web"
        );
    }
}

#[test]
fn a_new_object_of_the_same_priority_does_not_shut_out_a_machine_that_has_joined() {
    let mut world = World::joined();
    with_rival(&mut world, [Some(0), Some(0)]);
    world.policy.groups.reverse();
    assert_eq!(
        world.join().unwrap().next_record(&[], None).registration.unwrap().group.as_str(),
        "web"
    );
}

#[test]
fn a_group_that_is_being_deleted_keeps_its_machines_and_takes_no_new_one() {
    let (mut new, mut joined) = (World::new(), World::joined());
    for world in [&mut new, &mut joined] {
        world.policy.groups[1].is_closed = true;
    }
    assert!(refusal(new.join()).to_string().contains("group web is being deleted"));
    assert!(joined.join().is_ok());
}

fn replicas(all: &[(u8, i64)]) -> impl Iterator<Item = (Fingerprint, Timestamp)> {
    all.iter().map(|(policy, since)| {
        (Fingerprint::of(&[*policy]), Timestamp::from_second(*since).unwrap())
    })
}

#[test]
fn a_replica_that_starts_with_the_old_policy_does_not_bring_it_back() {
    assert_eq!(newest_policy(replicas(&[(1, 10), (2, 20), (1, 30)])), Some(Fingerprint::of(&[2])));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
    #[test]
    fn every_replica_finds_the_same_newest_policy(mut all in prop::collection::vec((0..3u8, 0..3i64), 1..6), own in 0..6usize) {
        let first = newest_policy(replicas(&all));
        let by = own % all.len();
        all.rotate_left(by);
        prop_assert_eq!(newest_policy(replicas(&all)), first);
    }
}
