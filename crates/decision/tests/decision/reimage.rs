//! An operator can allow one reimage ahead of time.

use jiff::SignedDuration;
use nodeproof_decision::*;

use crate::world::*;

fn allow_for_an_hour(world: &mut World) {
    let action = Action::Reimage { until: world.now + SignedDuration::from_hours(1) };
    let command =
        Command { action, by: "root".into(), note: None, address: None, has_cluster: true };
    world.record = command.applied_to(&claim(ME), world.record.clone(), world.now);
}

fn reimage(world: &mut World) -> bool {
    world.identity = new_key();
    world.join().map(|admitted| world.record = admitted.next_record(&[], None)).is_ok()
}

#[test]
fn it_works_once_withdraws_the_old_certificates_and_outlasts_a_renewal() {
    let mut world = World::joined();
    allow_for_an_hour(&mut world);
    world.record = world.join().unwrap().next_record(&[world.certificate(1)], None);
    assert!(reimage(&mut world));
    assert_eq!(world.record.certificates, []);
    assert!(!reimage(&mut world));
}

#[test]
fn it_ends_on_time_lifts_no_revocation_and_is_not_saved_up_by_a_machine_that_has_not_joined() {
    let (mut late, mut revoked, mut new) = (World::joined(), World::joined(), World::new());
    for world in [&mut late, &mut revoked, &mut new] {
        allow_for_an_hour(world);
    }
    late.wait(3600);
    revoked.record.revocation = Some(revoked.revocation());
    assert!(reimage(&mut new));
    assert_eq!([&mut late, &mut revoked, &mut new].map(reimage), [false; 3]);
}

#[test]
fn it_forgets_the_tpm_s_counters_and_keeps_the_verdict() {
    let mut world = World::joined();
    let bad = world.health(HealthState::Bad).unwrap();
    let counters = nodeproof_tpm::Counters { reset_count: 7, ..bad.counters };
    world.record.health = Some(Health { counters, went_back: true, ..bad.clone() });
    allow_for_an_hour(&mut world);
    assert!(reimage(&mut world));
    assert_eq!(world.record.health, Some(bad));
}
