//! Tests what garbage collection keeps and drops.

use nodeproof_decision::gc::*;
use nodeproof_decision::*;

use crate::world::*;

fn name_lock() -> Lock {
    Lock::Name("node-a".parse().unwrap())
}

#[test]
fn a_registered_cloud_instance_is_looked_up_and_an_inventory_machine_is_kept() {
    let world = World::new();
    let record = world.owner_as(ME).record;
    let action =
        |instance| record_action(&world.policy, &claim(instance), &record, true, world.now);
    assert_eq!(action(ME), RecordAction::LookUp);
    assert_eq!(action("inventory/node-a"), RecordAction::Keep);
}

#[test]
fn a_former_name_is_kept_until_its_certificates_and_its_node_are_gone() {
    let mut world = World::new();
    let record = world.owner_as(ME).record.unregistered();
    let action = |world: &World, record: &Record, has_node| {
        record_action(&world.policy, &claim(ME), record, has_node, world.now)
    };
    assert_eq!(action(&world, &record, false), RecordAction::Keep);
    world.wait(101);
    assert_eq!(action(&world, &record, true), RecordAction::Keep);
    assert_eq!(action(&world, &record, false), RecordAction::Lapse);
    assert_eq!(action(&world, &record.revoked(world.revocation()), false), RecordAction::Keep);
}

#[test]
fn an_instance_that_is_only_not_found_keeps_its_record_until_its_certificates_expire() {
    let mut world = World::new();
    let record = world.owner_as(ME).record;
    let not_found = |world: &mut World| {
        let mut absences = AbsenceTracker::default();
        let at = |seconds| world.now + jiff::SignedDuration::from_secs(seconds);
        let [.., last] =
            [0, 60, 120].map(|s| absences.judge(&claim(ME), &LookupResult::NotListed, at(s)));
        last
    };
    let is_deleted =
        |absence, now| matches!(instance_action(&record, absence, now), InstanceAction::Delete(_));
    assert!(is_deleted(Some(Absence::Gone(terminated(ME))), world.now));
    assert!(!is_deleted(confirmed(not_found(&mut world)).map(Absence::Gone), world.now));
    world.wait(101);
    assert!(is_deleted(confirmed(not_found(&mut world)).map(Absence::Gone), world.now));
    for unproven in
        [None, Some(Absence::Present), Some(Absence::Counting), Some(not_found(&mut world))]
    {
        assert!(!is_deleted(unproven, world.now));
    }
}

#[test]
fn a_lock_is_released_only_if_its_owner_does_not_need_it() {
    let world = World::new();
    let (owner, blank) =
        (world.owner_as(ME), Owner { instance: claim(ME), record: Record::default() });
    let action = |lock: &Lock, owner, records: &[_], has_node| {
        lock_action(lock, owner, records, has_node, world.now)
    };
    let release = |heir: Option<&str>| LockAction::Release { heir: heir.map(claim) };
    assert_eq!(action(&name_lock(), Some(&owner), &[], false), LockAction::Keep);
    assert_eq!(action(&name_lock(), Some(&blank), &[], true), LockAction::Keep);
    assert_eq!(action(&name_lock(), Some(&blank), &[], false), release(None));
    let previous = [(claim(OTHER), owner.record.clone().unregistered())];
    assert_eq!(action(&name_lock(), Some(&blank), &previous, true), release(Some(OTHER)));
    let tpm = Lock::Tpm(world.certificate(1).fingerprint);
    assert_eq!(action(&tpm, Some(&owner), &previous, true), release(None));
}

#[test]
fn a_machine_that_is_not_found_is_looked_up_again_soon_unless_that_could_change_nothing_yet() {
    let world = World::new();
    let listed = world.owner_as(ME).record;
    let removed = Departure::Removed.applied_to(listed.clone(), world.now);
    for (record, seconds, expected) in
        [(&listed, 0, true), (&removed, 0, false), (&removed, 100, true)]
    {
        let action = instance_action(record, Some(Absence::Counting), world.at(seconds));
        assert!(
            matches!(action, InstanceAction::Keep { is_found: None, retry_soon } if retry_soon == expected)
        );
    }
}

#[test]
fn a_record_that_says_nothing_is_dropped_and_an_enrolled_instance_is_looked_up() {
    let world = World::new();
    let action =
        |record: Record| record_action(&world.policy, &claim(ME), &record, true, world.now);
    assert_eq!(action(Record::default()), RecordAction::Lapse);
    assert_eq!(action(Record::default().enrolled(world.now)), RecordAction::LookUp);
}
