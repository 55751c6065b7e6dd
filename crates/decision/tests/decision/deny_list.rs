//! Tests the deny list, which API servers apply by themselves.

use nodeproof_decision::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::world::*;

fn next(
    world: &World,
    earlier: &DenyList,
    records: &[(&str, &Record)],
    enforces: bool,
) -> DenyList {
    let records = Vec::from_iter(
        records.iter().map(|(instance, record)| (claim(instance), (*record).clone())),
    );
    earlier
        .derived(&records, &world.policy.exemptions, enforces, world.now)
        .following(earlier, false, world.now)
}

#[test]
fn whoever_is_denied_is_on_the_list_and_in_audit_mode_only_by_an_admin_action() {
    let world = World::new();
    let (joined, now) = (world.owner_as(ME).record, world.now);
    let denied =
        Health { consequence: Consequence::Deny, ..world.health(HealthState::Bad).unwrap() };
    let unlisted = Departure::Removed.applied_to(joined.clone(), now);
    for (instance, record, why, is_admin_action) in [
        (ME, joined.clone(), None, false),
        (ME, Departure::Held.applied_to(joined.clone(), now), None, false),
        (ME, joined.clone().revoked(world.revocation()), Some(Exclusion::Revoked), true),
        (ME, joined.clone().removed(now), Some(Exclusion::Removed), true),
        (ME, joined.clone().forgotten(now), Some(Exclusion::Forgotten), true),
        ("inventory/a", unlisted, Some(Exclusion::Unlisted), false),
        (ME, joined.clone().unregistered(), Some(Exclusion::Gone), false),
        (ME, Departure::Removed.applied_to(joined.clone(), now), Some(Exclusion::Gone), false),
        (ME, joined.clone().with_health(Some(denied)), Some(Exclusion::Unattested), false),
    ] {
        let list = |enforces| next(&world, &DenyList::default(), &[(instance, &record)], enforces);
        assert_eq!(list(true).nodes.into_values().next(), why);
        assert_eq!(list(false).nodes.is_empty(), !is_admin_action);
        assert_eq!(list(true).disconnect > 0, why > Some(Exclusion::Gone));
    }
}

#[test]
fn a_name_that_passes_on_gives_way_to_the_old_certificates_until_they_expire() {
    let mut world = World::new();
    let old = world.owner_as(ME).record.revoked(world.revocation()).unregistered();
    let new = World::joined().record;
    let list = next(&world, &DenyList::default(), &[(ME, &old), (OTHER, &new)], true);
    assert!(
        list.nodes.is_empty() && list.certificates.contains_key(&world.certificate(1).fingerprint)
    );
    world.wait(100);
    assert!(next(&world, &list, &[(ME, &old), (OTHER, &new)], true).certificates.is_empty());
}

#[test]
fn a_machine_that_left_the_inventory_stays_on_it_after_its_certificates_have_ended() {
    let mut world = World::new();
    let record = Departure::Removed.applied_to(world.owner_as(ME).record, world.now);
    world.wait(101);
    assert_eq!(
        next(&world, &DenyList::default(), &[("inventory/a", &record)], true).nodes.len(),
        1
    );
}

#[test]
fn the_control_plane_is_never_on_it() {
    let world = World::new();
    let record =
        Record::default().revoked(world.revocation()).known_as("control-1".parse().unwrap());
    assert!(next(&world, &DenyList::default(), &[(ME, &record)], true).nodes.is_empty());
}

#[test]
fn a_name_of_a_machine_that_is_gone_leaves_it_with_the_last_certificate() {
    let mut world = World::new();
    let record = world.owner_as(ME).record.unregistered();
    let earlier = next(&world, &DenyList::default(), &[(ME, &record)], true);
    world.wait(100);
    assert!(
        earlier.nodes.len() == 1 && next(&world, &earlier, &[(ME, &record)], true).nodes.is_empty()
    );
}

#[test]
fn a_name_that_the_newer_copy_has_let_go_is_not_denied_again_for_the_same_action() {
    let world = World::new();
    let older = next(
        &world,
        &DenyList::default(),
        &[(ME, &world.owner_as(ME).record.revoked(world.revocation()))],
        true,
    );
    let newer =
        DenyList { nodes: Default::default(), ..older.clone() }.following(&older, false, world.now);
    assert_eq!(newer.clone().merged(older), newer);
}

#[test]
fn in_audit_mode_old_certificates_are_denied_only_after_an_admin_action() {
    let world = World::new();
    let (old, new, empty) =
        (world.owner_as(ME).record, World::joined().record, DenyList::default());
    let (forgotten, gone) = (old.clone().forgotten(world.now), old.clone().unregistered());
    let denying_the_name = next(&world, &empty, &[(ME, &forgotten)], false);
    for (earlier, old, enforces, count) in [
        (&empty, &gone, true, 1),
        (&empty, &gone, false, 0),
        (&empty, &old.removed(world.now), false, 1),
        (&denying_the_name, &forgotten, false, 1),
    ] {
        assert_eq!(
            next(&world, earlier, &[(ME, old), (OTHER, &new)], enforces).certificates.len(),
            count
        );
    }
    assert!(denying_the_name.certificates.is_empty(), "the name covers them");
}

#[test]
fn a_lifted_revocation_is_remembered_for_90_days_and_a_standing_one_for_ever() {
    let mut world = World::new();
    let revoked = Record::default().revoked(Revocation { at: world.at(-1), ..world.revocation() });
    let lifted = revoked.clone().reinstated(world.now);
    let list = |world: &World| {
        next(world, &DenyList::default(), &[(ME, &revoked), (OTHER, &lifted)], true)
    };
    world.wait(90 * 86_400 - 1);
    assert_eq!(
        (list(&world).revocations.len(), list(&world).denied_instances()),
        (2, [claim(ME)].into())
    );
    world.wait(1);
    assert_eq!(list(&world).revocations.len(), 1);
}

#[test]
fn a_name_stays_on_it_while_the_record_that_may_explain_it_cannot_be_read() {
    let world = World::new();
    let joined = world.owner_as(ME).record;
    let earlier = next(
        &world,
        &DenyList::default(),
        &[(ME, &joined.clone().revoked(world.revocation()))],
        true,
    );
    let kept =
        |records: &[_]| DenyList::default().keeping_unexplained(&earlier, records).nodes.len();
    assert_eq!((kept(&[]), kept(&[(claim(ME), joined)])), (1, 0));
}

#[test]
fn the_serial_rises_even_if_the_clock_does_not_and_only_a_new_denial_disconnects() {
    let mut world = World::new();
    let revoked = world.owner_as(ME).record.revoked(world.revocation());
    let first = next(&world, &DenyList::default(), &[(ME, &revoked)], true);
    assert_eq!(first.age(world.at(3)).as_secs(), 3);
    world.wait(-60);
    let second = next(&world, &first, &[(ME, &revoked)], true);
    assert_eq!((second.serial, second.disconnect), (first.serial + 1, first.serial));
    assert_eq!(first.clone().following(&first, true, world.now).disconnect, second.serial);
}

#[test]
fn a_newer_copy_gains_the_live_certificates_of_an_older_one_and_no_lifted_action_that_it_has_dropped()
 {
    let world = World::new();
    let lifted = Record::default().revoked(world.revocation()).reinstated(world.now);
    let mut older = next(&world, &DenyList::default(), &[(ME, &lifted)], true);
    older.certificates.insert(world.certificate(1).fingerprint, world.at(100));
    for (seconds, count) in [(99, 1), (100, 0)] {
        let merged =
            DenyList::default().following(&older, false, world.at(seconds)).merged(older.clone());
        assert_eq!((merged.certificates.len(), merged.revocations.len()), (count, 0));
    }
}

#[test]
fn a_revocation_is_put_back_only_if_the_record_has_not_lifted_it_since() {
    let world = World::new();
    let list = next(
        &world,
        &DenyList::default(),
        &[(ME, &Record::default().revoked(world.revocation()))],
        true,
    );
    for (seconds, is_revoked) in [(-1, true), (0, false), (1, false)] {
        let record = Record { reinstated_at: Some(world.at(seconds)), ..Record::default() };
        assert_eq!(list.repaired(&claim(ME), record).revocation.is_some(), is_revoked);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(14), ..Default::default() })]

    /// The ledger and the cluster's deny list are restored to any earlier moment, while a host
    /// keeps its copy.
    #[test]
    fn no_restore_lifts_a_revocation_whatever_the_clocks_say(
        steps in prop::collection::vec((0..4, -20..20_i64), 1..8),
        backup: prop::sample::Index,
        is_rewritten_first: bool,
    ) {
        let mut world = World::new();
        let mut history = vec![(world.owner_as(ME).record, DenyList::default())];
        for (step, seconds) in steps {
            world.wait(seconds);
            let (record, list) = history.last().unwrap().clone();
            let record = match step {
                0 => record.revoked(world.revocation()),
                1 => record.reinstated(world.now),
                2 => record.removed(world.now),
                _ => record.enrolled(world.now),
            };
            history.push((record.clone(), next(&world, &list, &[(ME, &record)], true)));
        }
        let ((latest, kept), (restored, mut shared)) = (history.last().unwrap(), backup.get(&history).clone());
        if is_rewritten_first {
            world.wait(3600);
            shared = next(&world, &shared, &[(ME, &restored)], true);
        }
        let known = kept.clone().merged(shared);
        let repaired = known.repair(&claim(ME), &restored).unwrap_or(restored);
        prop_assert!(repaired.revocation.is_some() >= latest.revocation.is_some());
        prop_assert!(repaired.removed_at().is_some() >= latest.removed_at().is_some());
        prop_assert!(!known.nodes.is_empty() >= (latest.revocation.is_some() || latest.removal.is_some()));
        prop_assert_eq!(known.repair(&claim(ME), latest), None, "nor does it bring one back");
    }
}
