//! Tests a first join by a machine that the ledger knows under another inventory entry's name.

use nodeproof_decision::*;
use nodeproof_protocol::{Fingerprint, ReasonCode};

use crate::world::*;

/// `change` is given the record of an earlier join by the same machine, under another ID.
fn join_beside(
    change: impl Fn(&World, Record) -> Record,
) -> Result<(), (&'static str, ReasonCode)> {
    let mut world = World::joined();
    let earlier = std::mem::take(&mut world.record).listing(&[world.certificate(1)], world.now);
    world.owner = None;
    let others = vec![Owner { instance: claim(OTHER), record: change(&world, earlier) }];
    let found = JoinContext { others, ..world.join_context() };
    match world.admit_in(world.finish(), found) {
        Ok(_) => Ok(()),
        Err(Refusal::SameMachine { by, cause, .. }) => Err((by, cause.code())),
        Err(other) => panic!("{other}"),
    }
}

fn with_another_key(mut record: Record) -> Record {
    record.registration.as_mut().unwrap().identity_key = Fingerprint::of(b"another");
    record
}

fn elsewhere(mut record: Record) -> Record {
    record.registration.as_mut().unwrap().address = [198, 18, 9, 9].into();
    record
}

#[test]
fn a_key_or_an_address_that_is_another_record_s_is_refused_as_that_record_would_be() {
    use ReasonCode::{IdentityConflict, Removed, Revoked};
    assert_eq!(join_beside(|_, old| elsewhere(old)), Err(("identity key", IdentityConflict)));
    assert_eq!(join_beside(|w, old| elsewhere(old).removed(w.now)), Err(("identity key", Removed)));
    assert_eq!(join_beside(|_, old| with_another_key(old)), Err(("address", IdentityConflict)));
    let revoked = |w: &World, old| with_another_key(old).revoked(w.revocation()).forgotten(w.now);
    assert_eq!(join_beside(revoked), Err(("address", Revoked)));
}

#[test]
fn a_record_that_is_let_go_or_has_nothing_in_common_stops_nobody() {
    assert_eq!(join_beside(|w, old| old.forgotten(w.now)), Ok(()));
    assert_eq!(join_beside(|w, old| with_another_key(old).removed(w.now)), Ok(()));
    assert_eq!(
        join_beside(|w, old| elsewhere(with_another_key(old)).revoked(w.revocation())),
        Ok(())
    );
    let expired =
        |old| Record { certificates: vec![], certified_until: None, ..with_another_key(old) };
    assert_eq!(join_beside(|_, old| expired(old)), Ok(()));
}

#[test]
fn a_join_that_was_placed_before_its_machine_was_registered_in_another_group_must_start_again() {
    let world = World::joined();
    let mut record = world.record.clone();
    record.registration.as_mut().unwrap().group = "other".parse().unwrap();

    let found = JoinContext { record, ..world.join_context() };

    assert_eq!(refusal(world.admit_in(world.finish(), found)), Refusal::LostRace);
}

#[test]
fn a_revoked_machine_is_known_by_its_tpm_and_by_no_other() {
    use crate::chip::{Attesting, Chip};
    let mut machine = Attesting::joined();
    let revoked = elsewhere(with_another_key(machine.world.record.clone()))
        .revoked(machine.world.revocation());
    machine.world.record = Record::default();
    let known_by = |machine: &Attesting| {
        machine
            .challenged()
            .0
            .check_requests(machine.world.finish())
            .unwrap()
            .resembles(&revoked, machine.world.now)
    };
    assert_eq!(known_by(&machine), Some("TPM"));
    machine.chip = Chip::new(1);
    assert_eq!(known_by(&machine), None);
}
