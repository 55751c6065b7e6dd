//! Tests that a kubelet can keep renewing its certificate only while its machine keeps joining.

use nodeproof_decision::*;
use nodeproof_protocol::Bytes;
use nodeproof_protocol::message::{Adoption, Finish};

use crate::world::*;

/// Joins as an agent whose kubelet holds certificate `held`.
fn rejoin(world: &World, held: Option<i64>, rejoins: bool) -> Admitted {
    let adoption = held.map(|n| Adoption {
        certificates: vec![Bytes(n.to_be_bytes().into())],
        signature: Bytes(vec![]),
    });
    world.admit(Finish { adoption, rejoins, has_kubelet: true, ..world.finish() }).unwrap()
}

fn serials(admitted: &Admitted) -> Vec<String> {
    admitted.next_record(&[], None).certificates.into_iter().map(|one| one.serial).collect()
}

/// The kubelet has renewed 1 into 2. A thief has renewed a copy of 1 into 3, and that into 4.
fn copied() -> World {
    let mut world = World::joined();
    world.kubelets_renew = true;
    let renewed = |n, of: Option<i64>| Certificate {
        renewal: of.map(|of| Renewal { of: world.certificate(of).fingerprint, at: world.now }),
        expires_at: world.now + WEEK,
        ..world.certificate(n)
    };
    let all = [renewed(1, None), renewed(2, Some(1)), renewed(3, Some(1)), renewed(4, Some(3))];
    world.record = world.record.clone().listing(&all, world.now);
    world
}

#[test]
fn a_join_keeps_only_what_the_kubelet_holds_or_may_be_changing_between() {
    let mut world = copied();
    assert_eq!(serials(&rejoin(&world, Some(2), true)), ["1", "2"]);
    assert_eq!(serials(&rejoin(&world, Some(1), true)), ["1", "2", "3"]);
    world.wait(360);
    assert_eq!(serials(&rejoin(&world, Some(2), true)), ["2"]);
    assert_eq!(serials(&rejoin(&world, Some(1), true)), ["1"]);
    assert_eq!(serials(&rejoin(&world, None, true)), [""; 0]);
    assert_eq!(
        [Some(2), Some(9), None].map(|held| rejoin(&world, held, true).needs_no_token()),
        [true, false, false]
    );
}

#[test]
fn only_an_agent_that_has_said_that_it_joins_again_is_held_to_it_and_then_for_good() {
    let mut world = copied();
    let old = rejoin(&world, Some(2), false);
    assert_eq!((old.join_by(), serials(&old).len()), (None, 4));
    world.record = rejoin(&world, Some(2), true).next_record(&[], None);
    world.wait(100);
    assert_eq!(rejoin(&world, Some(2), false).join_by(), Some(world.now + WEEK));
}

#[test]
fn a_certificate_whose_requester_has_left_the_list_meanwhile_is_not_listed() {
    let world = copied();
    let record = Record { approved: vec!["uid".into()], ..world.record.clone() };
    let child = |of| Certificate {
        renewal: Some(Renewal { of: world.certificate(of).fingerprint, at: world.now }),
        ..world.certificate(5)
    };
    assert!(record.clone().signed("uid", &child(2), world.now).is_some());
    assert_eq!(record.signed("uid", &child(9), world.now), None);
}
