//! Tests that the first join wins, and that it must come inside the join window.

use jiff::SignedDuration;
use nodeproof_decision::*;
use nodeproof_protocol::message::Finish;
use nodeproof_protocol::{Bytes, ReasonCode};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::world::*;

#[test]
fn the_same_key_is_the_same_join_however_late() {
    let mut world = World::joined();
    let joined_at = world.now;
    world.wait(365 * 86_400);
    world.owner = Some(Owner { instance: claim(ME), record: world.record.clone() });
    let admitted = world.join().unwrap();
    assert!(!admitted.is_first_join());
    let registration = admitted.next_record(&[], None).registration.unwrap();
    assert_eq!((registration.joined_at, registration.renewed_at), (joined_at, world.now));
}

#[test]
fn another_key_is_a_conflict_that_names_the_fix() {
    let mut world = World::joined();
    world.identity = new_key();
    let refused = refusal(world.join());
    assert_eq!(refused.code(), ReasonCode::IdentityConflict);
    assert!(refused.message().contains(&format!("nodeproof nodes forget {ME}")));
}

#[test]
fn a_first_join_must_come_inside_the_window() {
    let mut world = World::new();
    world.wait(-60);
    assert!(world.join().is_ok(), "a start ahead of our clock");
    world.wait(60 + 3600);
    assert!(world.join().is_ok());
    world.wait(1);
    assert_eq!(refusal(world.join()).code(), ReasonCode::WindowClosed);

    world.record = world.record.clone().enrolled(world.now);
    assert_eq!(world.join().unwrap().next_record(&[], None).enrolled_at, None);
    world.wait(3601);
    assert_eq!(refusal(world.join()).code(), ReasonCode::WindowClosed);

    world.policy.groups[1].membership = Membership::Listed;
    assert!(world.join().is_ok(), "a listed machine has no window");
}

#[test]
fn only_reinstating_lifts_a_revocation() {
    let mut world = World::joined();
    let revoked = world.record.clone().revoked(world.revocation());
    for record in [
        revoked.clone(),
        revoked.clone().forgotten(world.now),
        revoked.clone().enrolled(world.now),
        revoked.clone().unregistered(),
    ] {
        world.record = record;
        assert_eq!(refusal(world.join()), Refusal::Revoked { at: world.now });
    }
    world.record = revoked.reinstated(world.now);
    assert!(!world.join().unwrap().is_first_join());
}

#[test]
fn a_registration_made_under_another_name_during_the_join_is_a_retry() {
    let joined = World::joined();
    let mut racing = World { record: Record::default(), ..World::new() };
    racing.identity = joined.identity;
    racing.set("name", "node-b");
    let found = JoinContext { record: joined.record, ..racing.join_context() };
    let result = racing.admit_in(racing.finish(), found);
    assert_eq!(refusal(result), Refusal::LostRace);
}

#[test]
fn a_machine_that_is_forgotten_during_its_join_does_not_keep_its_name_and_group() {
    let world = World::joined();
    let found = JoinContext { record: Record::default(), ..world.join_context() };
    assert_eq!(refusal(world.admit_in(world.finish(), found)), Refusal::LostRace);
}

#[test]
fn each_request_must_be_signed_by_the_key_that_was_bound() {
    let world = World::new();
    for (which, key) in [("client", &world.client), ("serving", &world.serving)] {
        let mut unsigned = csr(key);
        *unsigned.0.last_mut().unwrap() ^= 1;
        for (request, problem) in [
            (csr(&new_key()), "is for another key than the one in the claim"),
            (unsigned, "is not signed by its key"),
            (Bytes([csr(key).0, vec![0]].concat()), "is not PKCS#10 in DER"),
            (Bytes(vec![]), "is not PKCS#10 in DER"),
        ] {
            let mut finish = world.finish();
            *(if which == "client" { &mut finish.client_csr } else { &mut finish.serving_csr }) =
                request;
            let refused = refusal(world.admit(finish));
            assert_eq!(refused, Refusal::BadCsr { which, problem: problem.into() });
        }
    }
}

/// Returns whether the name can be taken over after each lookup of its owner. Each lookup is made
/// the given number of seconds after the previous one.
fn hand_overs(look_ups: &[(i64, &LookupResult)]) -> Vec<bool> {
    let mut world = World::new();
    let mut absences = AbsenceTracker::default();
    let step = |(seconds, lookup): &(i64, &LookupResult)| {
        world.wait(*seconds);
        let (owner, gone) = (
            Some(world.owner_as(OTHER)),
            confirmed(absences.judge(&claim(OTHER), lookup, world.now)),
        );
        match world.admit_in(world.finish(), JoinContext { owner, gone, ..world.join_context() }) {
            Ok(admitted) => admitted.replaces() == Some(&claim(OTHER)),
            Err(refusal) => {
                assert_eq!(refusal.code(), ReasonCode::NameTaken);
                false
            }
        }
    };
    look_ups.iter().map(step).collect()
}

#[test]
fn a_name_passes_on_only_when_its_owner_is_gone() {
    let mut owner = World::new();
    owner.instance.state = State::Other("stopped".into());
    let (stopped, silent) = (&owner.lookup(), &LookupResult::NotListed);

    assert_eq!(hand_overs(&[(0, &LookupResult::Terminated)]), [true]);
    assert_eq!(hand_overs(&[(60, stopped); 4]), [false; 4]);
    assert_eq!(hand_overs(&[(60, silent); 3]), [false, false, true]);
    assert_eq!(hand_overs(&[(1, silent); 5]), [false; 5], "too short a silence");
    assert_eq!(hand_overs(&[(600, silent); 3]), [false; 3], "single empty replies");
    let interrupted = [(0, silent), (60, silent), (1, stopped), (59, silent)];
    assert_eq!(hand_overs(&interrupted), [false; 4]);
}

#[test]
fn a_name_that_another_instance_holds_is_refused() {
    let mut world = World::new();
    world.owner = Some(world.owner_as("inventory/node-a"));
    assert_eq!(refusal(world.join()).code(), ReasonCode::NameTaken);

    let gone = Some(terminated(OTHER));
    let result = world.admit_in(world.finish(), JoinContext { gone, ..world.join_context() });
    assert_eq!(refusal(result).code(), ReasonCode::NameTaken, "some other instance is gone");
}

#[test]
fn a_forgotten_name_passes_on_with_its_node_and_the_end_of_its_certificates() {
    let mut world = World::new();
    let old = world.owner_as(OTHER);
    (world.owner, world.has_node) =
        (Some(Owner { record: old.record.forgotten(world.now), ..old }), true);
    let admitted = world.join().unwrap();
    assert_eq!(admitted.replaces(), Some(&claim(OTHER)));
    let record = admitted.next_record(&[], None);
    assert!(record.certificates.is_empty() && record.is_certified(world.now));
}

#[test]
fn the_control_plane_s_names_are_reserved() {
    let mut world = World::new();
    world.set("name", "Control-2");
    assert!(matches!(refusal(world.join()), Refusal::ControlPlaneName { .. }));
}

#[test]
fn an_answer_from_where_a_service_could_have_given_it_is_refused() {
    let mut world = World::new();
    for (address, port, has_port_conflict) in [
        (Some("198.18.0.11"), 3987, true),
        (Some("::ffff:198.18.0.11"), 3987, true),
        (None, 3987, true),
        (Some("198.18.0.12"), 3987, false),
        (Some("198.18.0.11"), 80, false),
    ] {
        world.port_conflicts = vec![PortConflict {
            service: "a/b".into(),
            address: address.map(|a| a.parse().unwrap()),
            port,
        }];
        let code = world.answer().err().map(|refusal| refusal.code());
        assert_eq!(
            code,
            has_port_conflict.then_some(ReasonCode::CallbackIntercepted),
            "{address:?} {port}"
        );
    }
}

#[test]
fn a_request_that_kubernetes_will_copy_from_must_be_this_node_s() {
    let world = World::new();
    let request = |subject, names: &[&str]| {
        let serving_csr = Bytes(
            parameters(subject, names).serialize_request(&world.serving).unwrap().der().to_vec(),
        );
        world
            .admit(Finish { serving_csr, ..world.finish() })
            .unwrap()
            .request(Usage::Serving)
            .is_ok()
    };
    assert!(request(SUBJECT, &["node-a", "198.18.0.11"]));
    assert!(!request(SUBJECT, &["198.18.0.12"]));
    assert!(!request("O=system:nodes/CN=system:node:node-b", &["198.18.0.11"]));
    assert!(world.join().unwrap().request(Usage::Client).is_err());
}

#[test]
fn certificates_that_were_signed_after_the_swap_are_listed_only_under_the_same_registration() {
    let world = World::joined();
    let (admitted, issued) = (world.join().unwrap(), [world.certificate(1)]);
    assert_eq!(
        admitted.with_later_certificates(world.record.clone(), &issued).unwrap().certificates,
        issued
    );
    let record = || world.record.clone();
    for fallen in [
        record().forgotten(world.now),
        record().revoked(world.revocation()),
        World::joined().record,
    ] {
        assert_eq!(admitted.with_later_certificates(fallen, &issued), None);
    }
}

#[test]
fn the_record_holds_the_oldest_and_the_newest_certificates_that_are_alive() {
    let mut world = World::new();
    let serving = Certificate { usage: Usage::Serving, ..world.certificate(99) };
    let many: Vec<_> = [serving].into_iter().chain((0..40).map(|n| world.certificate(n))).collect();
    let kept = [&many[..17], &many[25..]].concat();
    world.record = world.join().unwrap().next_record(&many, None);
    assert_eq!(world.record.certificates, kept);

    world.wait(99);
    assert_eq!(world.join().unwrap().next_record(&[], None).certificates, kept);
    world.wait(1);
    let fresh = [world.certificate(70)];
    assert_eq!(world.join().unwrap().next_record(&fresh, None).certificates, fresh);
}

#[test]
fn a_record_is_collected_on_the_cloud_s_word_or_after_silence_and_expiry() {
    let mut world = World::new();
    let record =
        Record { certified_until: None, ..world.owner_as(ME).record.revoked(world.revocation()) };
    let terminated = terminated(ME);
    let left = terminated.collect(&record, world.now).unwrap();
    assert!(
        left.is_certified(world.now) && left.registration.is_none() && left.revocation.is_some()
    );

    let mut absences = AbsenceTracker::default();
    let silent = [0, 60, 120].map(|s| {
        confirmed(absences.judge(
            &claim(ME),
            &LookupResult::NotListed,
            world.now + SignedDuration::from_secs(s),
        ))
    });
    let [None, None, Some(silent)] = silent else { panic!("{silent:?}") };
    assert_eq!(silent.collect(&record, world.now), None);
    world.wait(100);
    assert_eq!(silent.collect(&record, world.now), Some(left));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// Two keys and an operator act in any order, and the result is compared with a model of three
    /// variables.
    #[test]
    fn the_ledger_rules_match_a_simple_model(steps in prop::collection::vec(0..7, 1..16)) {
        let mut world = World::new();
        let keys = [new_key().serialize_pem(), new_key().serialize_pem()];
        let (mut pinned, mut revoked, mut open) = (None, false, true);
        for step in steps {
            let record = world.record.clone();
            match step {
                0 | 1 => {
                    world.identity = rcgen::KeyPair::from_pem(&keys[step as usize]).unwrap();
                    let allowed = !revoked && pinned.map_or(open, |key| key == step);
                    let result = world.join();
                    prop_assert_eq!(result.is_ok(), allowed);
                    if let Ok(admitted) = result {
                        (world.record, pinned) = (admitted.next_record(&[], None), Some(step));
                    }
                }
                2 => (world.record, revoked) = (record.revoked(world.revocation()), true),
                3 => (world.record, revoked) = (record.reinstated(world.now), false),
                4 => (world.record, pinned, open) = (record.forgotten(world.now), None, true),
                5 => (world.record, open) = (record.enrolled(world.now), true),
                _ => {
                    world.wait(3601);
                    open = false;
                }
            }
        }
    }
}

#[test]
fn the_record_keeps_the_name_of_a_renamed_entry() {
    let mut world = World::new();
    world.set(Instance::ENTRY, "renamed");
    assert_eq!(world.join().unwrap().next_record(&[], None).listed_as.unwrap().as_str(), "renamed");
}

#[test]
fn the_last_checks_can_run_again_unless_a_tpm_was_challenged() {
    let world = World::new();
    let requested = world.answer().unwrap().without_tpm().check_requests(world.finish()).unwrap();
    assert!(requested.try_clone().unwrap().admit(world.join_context(), &mut drop).result.is_ok());
    let machine = crate::chip::Attesting::trusting(&[Trust::FirstUse]);
    assert!(
        machine
            .challenged()
            .0
            .check_requests(machine.world.finish())
            .unwrap()
            .try_clone()
            .is_none()
    );
}

#[test]
fn a_join_carries_its_group_s_settings_and_what_it_asked_for() {
    let (mut world, pins) = (World::new(), [nodeproof_protocol::Fingerprint::of(b"next CA")]);
    assert!(!world.join().unwrap().has_controller_manager());
    let group = &mut world.policy.groups[1];
    group.has_controller_manager = true;
    group.labels.allowed = vec![regex_lite::Regex::new("^a=b$").unwrap()];
    let taints =
        ["own=:NoSchedule", "startup=:NoSchedule"].map(|text| text.parse::<Taint>().unwrap());
    (group.labels.taints, group.labels.startup_taints) = (taints[..1].into(), taints[1..].into());
    let mut finish = world.finish();
    finish.labels.insert("a".parse().unwrap(), "b".parse().unwrap());
    let admitted = world
        .admit_in(finish.clone(), JoinContext { announced_pins: &pins, ..world.join_context() })
        .unwrap();
    assert!(admitted.has_controller_manager());
    assert_eq!((admitted.asked_labels(), admitted.announced_pins()), (&finish.labels, &pins[..]));
    assert_eq!(
        world.policy.first_taints_for(&admitted.next_record(&[], None).registration.unwrap()),
        taints
    );
}

#[test]
fn a_dual_stack_machine_has_both_its_addresses_and_needs_at_least_one() {
    let mut world = World::new();
    world.set(Instance::DUAL_STACK, "true");
    assert_eq!(world.join().unwrap().node().node_ips, world.instance.primary_addresses);
    world.instance.primary_addresses.clear();
    assert_eq!(refusal(world.join()), Refusal::Missing("primary address".into()));
}

#[test]
fn only_a_listed_machine_s_claim_can_take_another_name() {
    let mut world = World::new();
    let machine =
        |name: &str| nodeproof_protocol::Claim::of_machine(&name.parse().unwrap()).unwrap();
    for (claimed, listed) in [(claim(ME), claim(ME)), (machine("a"), machine("b"))] {
        world.policy.groups[1].scope = claimed.scope();
        world.session.claim = claimed;
        let renamed = world.claim_with(&world.signature()).unwrap().listed_as("b".parse().unwrap());
        assert_eq!(*renamed.claim(), listed);
    }
}
