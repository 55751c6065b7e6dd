//! Tests when a name passes from one instance to another, and when a name is managed.

use nodeproof_decision::*;

use crate::world::*;

fn rival(world: &World, owner: &Owner) -> Option<Rival> {
    let node = world.answer().unwrap().node().clone();
    world.policy.rival(&claim(ME), &node, &Lock::Name(node.name.clone()), Some(owner))
}

#[test]
fn a_rival_is_another_instance_that_is_registered_in_a_known_account() {
    let world = World::new();
    assert_eq!(rival(&world, &world.owner_as(OTHER)).unwrap().instance(), &claim(OTHER));
    assert!(rival(&world, &world.owner_as(ME)).is_none());
    let Owner { instance, record } = world.owner_as(OTHER);
    assert!(rival(&world, &Owner { instance, record: record.unregistered() }).is_none());
    let mut elsewhere = world.owner_as("hetzner/1");
    assert!(rival(&world, &elsewhere).is_some());
    elsewhere.record.registration.as_mut().unwrap().group = "deleted".parse().unwrap();
    assert!(rival(&world, &elsewhere).is_none());
}

#[test]
fn a_unique_cloud_name_skips_the_wait_but_not_the_confirmation() {
    let mut world = World::new();
    let suspect = |world: &World, names_are_unique| match rival(world, &world.owner_as(OTHER))
        .unwrap()
        .judge(Absence::Counting, names_are_unique)
    {
        Absence::Suspected(suspected) => Some(suspected),
        _ => None,
    };
    assert!(suspect(&world, false).is_none());
    let confirm =
        |direct, sees_account| suspect(&world, true).unwrap().confirm(&direct, sees_account);
    assert_eq!(confirm(LookupResult::NotListed, true).unwrap().instance(), &claim(OTHER));
    assert!(confirm(LookupResult::NotListed, false).is_none());
    assert!(confirm(world.lookup(), true).is_none());
    world.set("hostname", "node-a");
    world.policy.groups[1].name_from = "hostname".into();
    assert!(suspect(&world, true).is_none());
}

#[test]
fn an_interrupted_adoption_does_not_make_a_name_managed() {
    let world = World::new();
    let mut owner = Owner { instance: claim(ME), record: Record::default() };
    assert!(!owner.manages_name(true));
    assert!(owner.manages_name(false));
    assert!(world.owner_as(ME).manages_name(true));
    owner.record = owner.record.revoked(world.revocation());
    assert!(owner.manages_name(true));
}
