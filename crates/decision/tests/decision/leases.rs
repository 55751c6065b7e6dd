//! Tests machines that have a subnet, a forwarded port or no callback.

use std::net::IpAddr;

use nodeproof_decision::*;
use nodeproof_protocol::ReasonCode;

use crate::chip::Attesting;
use crate::world::*;

const LEASE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(198, 18, 0, 11));

fn leasing() -> World {
    let mut world = World::new();
    world.set(Instance::SUBNET, "198.18.0.0/24");
    world.instance.primary_addresses = vec![LEASE];
    world
}

#[test]
fn only_an_address_in_the_subnet_is_leased_and_only_to_a_machine_that_has_one() {
    let mut world = leasing();
    world.instance.primary_addresses.clear();
    let target = |world: &World, from: &str| {
        world
            .locate_in(world.lookup().leasing(from.parse().unwrap()))
            .map(|located| located.callback_target().address().to_string())
            .map_err(|refusal| refusal.to_string())
    };
    assert_eq!(target(&world, "198.18.0.77"), Ok("198.18.0.77:3987".into()));
    assert!(target(&world, "198.18.1.77").unwrap_err().contains("address in 198.18.0.0/24"));
    let mut fixed = World::new();
    assert_eq!(target(&fixed, "198.18.0.77"), Ok("198.18.0.11:3987".into()));
    for (forwarded, dialed) in
        [("198.18.0.9:0", "198.18.0.9:3987"), ("198.18.0.9:4000", "198.18.0.9:4000")]
    {
        fixed.set(Instance::CALLBACK, forwarded);
        assert_eq!(target(&fixed, "198.18.0.77"), Ok(dialed.into()));
    }
}

#[test]
fn of_two_machines_that_joined_at_one_address_the_later_has_it() {
    let mut world = leasing();
    let lease = |world: &World| {
        world.answer().unwrap().without_tpm().check_requests(world.finish()).unwrap().lease()
    };
    assert_eq!((lease(&world), lease(&World::new())), (Some(LEASE), None));
    world.record = world.join().unwrap().next_record(&[], None);
    let passes = |world: &World, seconds| {
        let mut other = world.owner_as("inventory/b");
        other.record.registration.as_mut().unwrap().renewed_at +=
            jiff::SignedDuration::from_secs(seconds);
        world
            .admit_in(
                world.finish(),
                JoinContext {
                    lease: LeaseContext { reserved_for: None, holders: vec![other] },
                    ..world.join_context()
                },
            )
            .is_ok()
    };
    assert_eq!([-1, 0, 1].map(|seconds| passes(&world, seconds)), [true, true, false]);
    world.record.registration.as_mut().unwrap().address = [198, 18, 0, 12].into();
    assert!(!passes(&world, -1));
}

#[test]
fn an_address_is_taken_while_another_machine_may_be_using_it() {
    let world = leasing();
    let is_taken = |lease: LeaseContext| {
        world
            .admit_in(world.finish(), JoinContext { lease, ..world.join_context() })
            .err()
            .map(|refusal| refusal.code())
            == Some(ReasonCode::AddressTaken)
    };
    let held_by = |instance: &str, edit: &dyn Fn(&mut Record)| {
        let mut owner = world.owner_as(instance);
        edit(&mut owner.record);
        is_taken(LeaseContext { reserved_for: None, holders: vec![owner] })
    };
    let health = |state| world.health(state);
    assert!(is_taken(LeaseContext {
        reserved_for: Some("the control plane".into()),
        holders: Vec::new()
    }));
    assert!(
        held_by("inventory/b", &|_| {})
            && held_by("inventory/b", &|record| record.health = health(HealthState::Good))
    );
    assert!(
        !held_by(ME, &|_| {})
            && !held_by("inventory/b", &|record| record.health = health(HealthState::Stale))
    );
    assert!(!held_by("inventory/b", &|record| record.revocation = Some(world.revocation())));
    assert!(!held_by("inventory/b", &|record| (record.certificates, record.certified_until) =
        (Vec::new(), None)));
}

#[test]
fn with_no_callback_only_a_tied_tpm_passes_and_no_address_is_certified() {
    let mut machine = Attesting::trusting(&[Trust::FirstUse]);
    assert!(machine.world.locate().unwrap().without_callback().is_err());
    assert!(machine.world.answer().unwrap().was_called_back());
    (machine.rules().waives_callback, machine.rules().need) = (true, TpmNeed::Optional);
    assert!(!machine.world.locate().unwrap().without_callback().unwrap().was_called_back());
    assert_eq!(refusal(machine.world.join()).code(), ReasonCode::TpmRequired);
    assert!(refusal(machine.join()).to_string().contains("with no callback"));
    machine.world.record.enrolled_key = Some(machine.chip.fingerprint());
    assert_eq!(machine.join().unwrap().node().addresses, [] as [IpAddr; 0]);
    for (trust, level) in [(Trust::Listed, "tpm-listed"), (Trust::Cloud, "tpm-cloud")] {
        assert_eq!(
            [false, true].map(|waives| EvidenceKind::Nobody.attestation(Some(trust), waives)),
            [level, &format!("{level}-no-callback")]
        );
    }
}
