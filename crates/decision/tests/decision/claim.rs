//! Tests the session binding and the callback.

use nodeproof_decision::Refusal;
use nodeproof_protocol::callback;

use crate::world::*;

#[test]
fn a_signature_is_good_for_nothing_but_what_it_bound() {
    let changes: [fn(&mut World); 6] = [
        |w| w.session.exporter = [2; 32].into(),
        |w| w.session.claim = claim(OTHER),
        |w| w.identity = new_key(),
        |w| w.client = new_key(),
        |w| w.serving = new_key(),
        |w| {
            w.session.cluster = "staging".parse().unwrap();
            w.policy.cluster = "staging".parse().unwrap();
        },
    ];
    for change in changes {
        let mut world = World::new();
        let signature = world.signature();
        assert!(world.claim_with(&signature).is_ok());
        change(&mut world);
        assert_eq!(refusal(world.claim_with(&signature)), Refusal::BadSignature);
    }
}

#[test]
fn a_claim_on_another_cluster_is_refused() {
    let mut world = World::new();
    world.session.cluster = "staging".parse().unwrap();
    assert!(matches!(refusal(world.join()), Refusal::WrongCluster { .. }));
}

#[test]
fn a_claim_outside_every_group_is_refused_before_any_look_up() {
    for elsewhere in [
        "aws/999999999999/eu-west-1/i-0000000a",
        "aws/123456789012/us-east-1/i-0000000a",
        "inventory/a",
    ] {
        let mut world = World::new();
        world.session.claim = claim(elsewhere);
        let refused = refusal(world.claim_with(&world.signature()));
        assert!(matches!(refused, Refusal::UnknownScope { .. }), "{elsewhere}");
    }
}

#[test]
fn the_real_node_does_not_answer_for_an_impostors_session() {
    let node = World::new();
    let mut impostor = World::new();
    impostor.session.exporter = [2; 32].into();
    let located = impostor.locate().unwrap();

    let answer = callback::answer(&node.session.exporter, &located.challenge());

    let dialed = "198.18.0.11:3987".parse().unwrap();
    assert_eq!(refusal(located.check_answer(&answer, &[])), Refusal::CallbackMismatch { dialed });
}

#[test]
fn an_answer_to_an_earlier_challenge_is_refused() {
    let world = World::new();
    let earlier = callback::answer(&world.session.exporter, &world.locate().unwrap().challenge());
    let refused = refusal(world.locate().unwrap().check_answer(&earlier, &[]));
    assert!(matches!(refused, Refusal::CallbackMismatch { .. }));
}

#[test]
fn an_unproven_caller_learns_nothing_from_a_refusal() {
    let mut world = World::new();
    let mismatch = refusal(world.locate().unwrap().check_answer(&[0; callback::ANSWER_LEN], &[]));
    world.set("vpc", "vpc-2");
    let no_group = refusal(world.locate());

    assert!(mismatch.to_string().contains("198.18.0.11") && no_group.to_string().contains("vpc-1"));
    assert_eq!(mismatch.message(), mismatch.code().advice());
    assert_eq!(no_group.message(), no_group.code().advice());
}
