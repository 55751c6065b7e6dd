//! Tests when a first join is too late.

use std::time::Duration;

use jiff::SignedDuration;
use nodeproof_decision::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::chip::Attesting;
use crate::world::*;

fn is_closed(world: &World) -> bool {
    world.join().err().is_some_and(|refusal| matches!(refusal, Refusal::WindowClosed { .. }))
}

#[test]
fn stopping_and_starting_a_machine_does_not_open_its_window_again() {
    let mut world = World::new();
    world.instance.launched = Some(world.now);
    world.wait(3601);
    world.instance.started = Some(world.now);
    assert!(is_closed(&world));
    world.record = Record::default().enrolled(world.now);
    world.join().unwrap();
}

#[test]
fn a_listed_machine_has_a_window_too() {
    let mut world = World::new();
    let group = &mut world.policy.groups[1];
    (group.membership, group.listing_window) = (Membership::Listed, Some(Duration::from_secs(60)));
    world.wait(60);
    world.join().unwrap();
    world.wait(1);
    assert!(is_closed(&world));

    let mut machine = Attesting::trusting(&[]);
    machine.world.policy.groups[1].membership = Membership::Listed;
    machine.world.policy.groups[1].listing_window = Some(Duration::from_secs(60));
    machine.world.set(Instance::ENDORSEMENT_KEY, &machine.chip.fingerprint().to_string());
    machine.world.wait(61);
    assert!(machine.join().is_ok(), "a listed TPM needs no window");
}

#[test]
fn a_removed_machine_joins_only_once_it_is_enrolled() {
    let mut world = World::joined();
    world.record = world.record.removed(world.now);
    assert!(matches!(refusal(world.join()), Refusal::Removed { .. }));
    world.record = world.record.enrolled(world.now);
    assert_eq!(world.join().unwrap().next_record(&[], None).removal, None);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(14), ..Default::default() })]

    #[test]
    fn the_window_is_an_hour_of_the_time_in_which_a_verifier_ran(
        before in 0..5000_i64,
        spans in prop::collection::vec((0..2500_i64, 1..9000_i64), 0..4),
    ) {
        let mut world = World::new();
        let (from, mut served) = (world.now - SignedDuration::from_secs(before + 10), 0);
        world.outages.push(Outage { from, until: world.now - SignedDuration::from_secs(10) });
        for (up, down) in spans {
            world.wait(up);
            let from = world.now;
            world.wait(down);
            world.outages.push(Outage { from, until: world.now });
            served += up;
        }
        prop_assert_eq!(is_closed(&world), served > 3600);
    }
}
