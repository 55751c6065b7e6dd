//! Tests what happens to machines that their provider no longer reports.

use nodeproof_decision::*;

use crate::world::*;

fn fleet(size: usize, missing: usize) -> Vec<Sighting> {
    let record = World::joined().record;
    let sighting = |n| Sighting {
        instance: claim(&format!("inventory/n{n}")),
        record: record.clone(),
        is_reported: Some(n >= missing),
        has_node: true,
    };
    (0..size).map(sighting).collect()
}

fn changes(fleet: &[Sighting], world: &World) -> Vec<Departure> {
    departures(fleet, world.now).into_iter().map(|(_, departure)| departure).collect()
}

#[test]
fn one_machine_or_a_tenth_is_removed_and_more_are_held() {
    use Departure::*;
    for (size, missing, outcome) in [
        (2, 1, Removed),
        (1, 1, Held),
        (19, 2, Held),
        (20, 2, Removed),
        (100, 11, Held),
        (5, 5, Held),
    ] {
        assert_eq!(
            changes(&fleet(size, missing), &World::new()),
            vec![outcome; missing],
            "{missing} of {size}"
        );
    }
}

#[test]
fn no_answer_removes_nobody_and_a_deleted_node_is_never_held() {
    let (world, mut all) = (World::new(), fleet(3, 3));
    (all[0].is_reported, all[1].is_reported, all[2].has_node) = (None, None, false);
    assert_eq!(changes(&all, &world), [Departure::Removed]);
}

#[test]
fn a_trickle_is_held_too_and_a_hold_ends_only_by_a_listing() {
    let (mut world, mut all) = (World::new(), fleet(5, 2));
    all[0].record = Departure::Removed.applied_to(all[0].record.clone(), world.now);
    assert_eq!(changes(&all, &world), [Departure::Held]);
    world.wait(3600);
    assert_eq!(changes(&all, &world), [Departure::Removed]);

    all[1].record = Departure::Held.applied_to(all[1].record.clone(), world.now);
    assert_eq!(changes(&all, &world), []);
    all.iter_mut().for_each(|one| one.is_reported = Some(true));
    assert_eq!(changes(&all, &world), [Departure::Returned; 2]);
    assert_eq!(Departure::Returned.applied_to(all[0].record.clone(), world.now), all[4].record);
}

#[test]
fn a_hold_ends_when_the_node_is_deleted() {
    let (world, mut all) = (World::new(), fleet(1, 1));
    (all[0].record, all[0].has_node) =
        (Departure::Held.applied_to(all[0].record.clone(), world.now), false);
    assert_eq!(changes(&all, &world), [Departure::Removed]);
}
