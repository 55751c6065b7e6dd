//! Which running nodes `nodeproof enforce` would shut out.

use nodeproof_decision::*;

use crate::world::*;

fn survives(name: &str, change: impl FnOnce(&mut World, &mut Option<Owner>)) -> bool {
    let mut world = World::new();
    let mut owner = Some(world.owner_as(ME)).filter(|_| name == "node-a");
    world.policy.exemptions.unadopted = Unadopted::Deny;
    world.node_addresses = vec!["198.18.0.11".into()];
    change(&mut world, &mut owner);
    world
        .policy
        .check_survives(&name.parse().unwrap(), &world.node_addresses, owner.as_ref(), world.now)
        .is_ok()
}

#[test]
fn a_node_survives_if_it_is_admitted_with_a_valid_certificate_and_its_own_addresses() {
    assert!(survives("node-a", |_, _| {}));
    assert!(survives("control-1", |_, _| {}));
    assert!(!survives("stranger", |_, _| {}));
    assert!(!survives("node-a", |world, _| world.wait(100)));
    assert!(survives("stranger", |world, _| world.policy.exemptions.unadopted = Unadopted::Allow));
    assert!(!survives("node-a", |world, _| world.node_addresses.push("198.18.0.99".into())));
}

#[test]
fn a_revoked_node_does_not_stand_in_the_way() {
    assert!(survives("node-a", |world, owner| owner.as_mut().unwrap().record.revocation =
        Some(world.revocation())));
}

#[test]
fn a_managed_node_needs_a_client_certificate_even_where_unadopted_ones_may_stay() {
    assert!(!survives("node-a", |world, owner| {
        world.policy.exemptions.unadopted = Unadopted::Allow;
        owner.as_mut().unwrap().record.certificates[0].usage = Usage::Serving;
    }));
}
