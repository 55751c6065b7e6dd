//! Tests what each change to a record drops, and what it must keep.

use nodeproof_decision::*;
use nodeproof_protocol::Fingerprint;

use crate::world::*;

/// Returns the record of a joined machine, with something in every field.
fn full(world: &World) -> Record {
    Record {
        enrolled_at: Some(world.now),
        enrolled_key: Some(Fingerprint::of(b"key")),
        revocation: Some(world.revocation()),
        // This is unset so that only the allow list has the expiry.
        certified_until: None,
        token: Some(token(world, "abcdef")),
        approved: vec!["uid-1".into()],
        ..world.owner_as(ME).record
    }
}

fn token(world: &World, id: &str) -> Token {
    Token { id: id.into(), expires_at: world.now }
}

#[test]
fn losing_its_certificates_costs_a_machine_every_way_to_more_but_a_join() {
    let world = World::new();
    let before = full(&world);
    let after = Record {
        certificates: vec![],
        token: None,
        dropped: vec![world.certificate(1)],
        approved: vec![],
        certified_until: Some(world.certificate(1).expires_at),
        ..before.clone()
    };
    assert_eq!(before.decertified(), after);
}

#[test]
fn an_enrolled_key_outlasts_the_registration_and_the_name_and_goes_with_the_machine() {
    let mut world = World::new();
    let before = full(&world);
    let unregistered = before.clone().unregistered();
    assert!(!before.labelled.is_empty());
    assert_eq!(
        (&unregistered.labelled, unregistered.enrolled_key),
        (&before.labelled, before.enrolled_key)
    );

    world.wait(100);
    let lapsed = unregistered.reinstated(world.now);
    assert!(lapsed.known_by.is_some(), "so that a new name does not drop the enrolled key");
    assert_eq!(
        Record { known_by: None, ..lapsed.clone() },
        Record {
            enrolled_key: before.enrolled_key,
            reinstated_at: Some(world.now),
            ..Record::default()
        }
    );

    let gone = terminated(ME);
    assert_eq!(gone.collect(&before, world.now).unwrap().enrolled_key, None);
}

#[test]
fn only_a_client_certificate_keeps_a_name_in_use() {
    let world = World::new();
    for usage in [Usage::Client, Usage::Serving] {
        let issued = [Certificate { usage, ..world.certificate(1) }];
        let record = Record::default().listing(&issued, world.now);
        assert_eq!(record.certified_until.is_some(), usage == Usage::Client);
    }
}

#[test]
fn a_machine_is_tied_to_a_node_only_if_it_has_no_name() {
    let (world, name) = (World::new(), || "node-b".parse().unwrap());
    let revoked = Record::default().revoked(world.revocation());
    assert_eq!(revoked.clone().known_as(name()), Record { former_name: Some(name()), ..revoked });
    assert_eq!(full(&world).known_as(name()).name().unwrap().as_str(), "node-a");
}

#[test]
fn a_join_replaces_the_token_and_the_former_name() {
    let mut world = World::joined();
    world.record.token = Some(token(&world, "old000"));
    let (admitted, new) = (world.join().unwrap(), Some(token(&world, "new000")));
    assert_eq!((admitted.earlier_token(), admitted.at()), (world.record.token.as_ref(), world.now));
    assert_eq!(admitted.next_record(&[], new.clone()).token, new);
    assert_eq!(admitted.next_record(&[], None).token, None);

    world.record = world.record.clone().forgotten(world.now);
    let admitted = world.join().unwrap();
    assert!(admitted.is_first_join() && world.record.former_name.is_some());
    assert_eq!(admitted.next_record(&[], None).former_name, None);
}

#[test]
fn the_log_leaves_out_only_a_record_that_says_nothing() {
    assert!(Prior::from(&Record::default()).is_empty());
    assert!(!Prior::from(&World::joined().record).is_empty());
}
