//! Tests what each change to a record drops, and what it must keep.

use nodeproof_decision::*;
use nodeproof_protocol::Fingerprint;

use crate::chip::Attesting;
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

#[test]
fn a_machine_is_in_the_first_state_that_applies() {
    let world = World::new();
    let joined = world.owner_as(ME).record;
    let with_token = Record {
        token: Some(Token { expires_at: world.at(100), ..token(&world, "abcdef") }),
        ..World::joined().record
    };
    // The certificate and the token expire after 100 seconds.
    for (record, states) in [
        (joined.clone().revoked(world.revocation()), ["revoked"; 2]),
        (joined.clone().removed(world.now), ["removed"; 2]),
        (Departure::Held.applied_to(joined.clone(), world.now), ["missing"; 2]),
        (joined.clone().with_refused_boot("why", world.now), ["boot_refused", "expired"]),
        (joined.clone(), ["joined", "expired"]),
        (with_token, ["has_token", "expired"]),
        (joined.clone().decertified(), ["decertified", "expired"]),
        (joined.clone().forgotten(world.now), ["enrolled"; 2]),
        (joined.unregistered(), ["not_joined"; 2]),
    ] {
        assert_eq!([99, 100].map(|seconds| record.state(world.at(seconds))), states);
    }
}

#[test]
fn losing_its_registration_drops_all_that_was_known_of_the_running_machine() {
    let world = World::new();
    let plain = world.owner_as(ME).record;
    let eventful = Record {
        enrolled_at: Some(world.now),
        missing_since: Some(world.now),
        reimage_until: Some(world.now),
        removal: Some(Removal { at: world.now, cause: RemovalCause::Unlisted }),
        health: world.health(HealthState::Bad),
        ..plain.clone().with_refused_boot("why", world.now)
    };
    assert_eq!(eventful.unregistered(), plain.unregistered());
}

#[test]
fn a_join_ends_what_kept_the_machine_from_being_in_good_standing() {
    let mut world = World::joined();
    let clean = world.join().unwrap().next_record(&[], None);
    world.record = Record {
        enrolled_at: Some(world.now),
        forgotten_at: Some(world.now),
        missing_since: Some(world.now),
        known_by: clean.identifiers(),
        removal: Some(Removal { at: world.now, cause: RemovalCause::Unlisted }),
        ..clean.clone().with_refused_boot("why", world.now)
    };
    assert_eq!(world.join().unwrap().next_record(&[], None), clean);
    assert_eq!(clean.tainted, Some(Tainted::default()), "a first join's Node has had no taints");
}

#[test]
fn a_lapsed_record_keeps_what_an_operator_decided_until_the_machine_is_gone() {
    let world = World::new();
    let decided = Record {
        enrolled_at: Some(world.at(1)),
        enrolled_key: Some(Fingerprint::of(b"key")),
        enrolled_key_at: Some(world.at(2)),
        forgotten_at: Some(world.at(3)),
        reinstated_at: Some(world.at(4)),
        readmitted_at: Some(world.at(5)),
        listed_as: Some("entry".parse().unwrap()),
        ..Record::default()
    };
    assert_eq!(decided.clone().known_as("node-a".parse().unwrap()).lapsed(world.now), decided);
    let collected = terminated(ME).collect(&decided, world.now).unwrap().lapsed(world.now);
    assert!(collected.is_blank() && collected.readmitted_at.is_some() && !decided.is_blank());
}

#[test]
fn an_action_is_dated_after_the_one_that_it_undoes_whatever_the_clocks_say() {
    let world = World::new();
    let readmitted = Record::default().removed(world.now).enrolled(world.at(-60));
    assert!(readmitted.readmitted_at > Some(world.now));
    assert!(readmitted.clone().removed(world.at(-60)).removed_at() > readmitted.readmitted_at);
}

#[test]
fn only_an_admitted_agent_can_lack_a_pin() {
    let (world, pin) = (World::joined(), Fingerprint::of(b"pin"));
    assert!(world.record.lacks_pin(&pin));
    assert!(!world.record.clone().revoked(world.revocation()).lacks_pin(&pin));
    assert!(!Departure::Removed.applied_to(world.record.clone(), world.now).lacks_pin(&pin));
}

#[test]
fn a_name_is_needed_while_a_withdrawn_certificate_is_valid() {
    let world = World::new();
    let (record, name) = (world.owner_as(ME).record.decertified(), "node-b".parse().unwrap());
    assert_eq!([99, 100].map(|seconds| record.needs_name(&name, world.at(seconds))), [true, false]);
    let kept =
        [99, 100].map(|seconds| record.clone().listing(&[], world.at(seconds)).dropped.len());
    assert_eq!(kept, [1, 0]);
    assert!(record.has_dropped(world.certificate(1).fingerprint));
    assert!(!record.has_dropped(world.certificate(2).fingerprint));
}

#[test]
fn a_record_keeps_only_the_newest_withdrawn_certificates() {
    let world = World::new();
    let withdraw =
        |record: Record, n| record.listing(&[world.certificate(n)], world.now).decertified();
    let dropped = (0..70).fold(Record::default(), withdraw).dropped;
    assert_eq!((dropped.len(), &dropped[0]), (64, &world.certificate(6)));
}

#[test]
fn an_action_on_a_machine_that_never_joined_notes_its_node_and_its_address_only_where_they_matter()
{
    let (world, address) = (World::new(), Some([198, 18, 0, 11].into()));
    let after = |action, has_cluster| {
        let command = Command { action, by: "root".into(), note: None, address, has_cluster };
        let record = command.applied_to(&claim("inventory/node-a"), Record::default(), world.now);
        (record.name().is_some(), record.reserved_address(world.now), record.known_by.is_some())
    };
    assert_eq!(after(Action::Revoke { evict: false }, true), (true, address, true));
    assert_eq!(after(Action::Revoke { evict: false }, false), (false, address, true));
    assert_eq!(after(Action::Enroll(Some(Fingerprint::of(b"key"))), true), (false, address, true));
    assert_eq!(after(Action::Enroll(None), true), (false, None, false));
}

#[test]
fn an_enrolled_key_reserves_no_address_once_its_machine_has_joined_and_expired_or_been_removed() {
    let world = World::new();
    let joined =
        Record { enrolled_key: Some(Fingerprint::of(b"key")), ..world.owner_as(ME).record };
    assert_eq!(joined.reserved_address(world.at(100)), None);
    assert_eq!(joined.clone().removed(world.now).reserved_address(world.now), None);
    assert!(joined.forgotten(world.now).reserved_address(world.at(100)).is_some());
}

#[test]
fn a_record_is_registered_with_its_name_and_its_tpm_and_no_others() {
    let Attesting { world, chip, .. } = Attesting::joined();
    let own = [Lock::Name("node-a".parse().unwrap()), Lock::Tpm(chip.fingerprint())];
    assert_eq!(Vec::from_iter(Lock::of(&world.record)), own);
    assert!(own.iter().all(|lock| lock.is_in(&world.record)));
    assert!(!Lock::Tpm(Fingerprint::of(b"other")).is_in(&world.record));
}
