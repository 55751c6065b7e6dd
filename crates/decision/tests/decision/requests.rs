//! Tests which nodes' requests are allowed, and what a Node object may say about itself.

use nodeproof_decision::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::world::*;

fn code(verdict: Result<(), Denial>) -> &'static str {
    verdict.map_or_else(|denial| denial.code(), |()| "passes")
}

fn registration() -> NodeChange {
    NodeChange {
        name: "node-a".parse().unwrap(),
        is_new: true,
        taints: vec![],
        provider_id: Some("aws:///eu-west-1a/i-0000000a".into()),
        addresses: ["198.18.0.11", "fd00:0::11", "198.18.9.9", "node-a", "Node-A.internal"]
            .map(String::from)
            .into(),
    }
}

#[test]
fn only_an_allowed_client_certificate_of_a_managed_name_passes() {
    let world = World::new();
    let mut owner = world.owner_as(ME);
    owner.record = owner
        .record
        .listing(&[Certificate { usage: Usage::Serving, ..world.certificate(3) }], world.now);
    let ask =
        |requester: Requester, owner: &Owner| code(world.policy.authorize(&requester, Some(owner)));
    assert_eq!(ask(world.kubelet("node-a", 1), &owner), "passes");
    assert_eq!(ask(world.kubelet("node-a", 2), &owner), "unknown_credential");
    assert_eq!(ask(world.kubelet("node-a", 3), &owner), "unknown_credential");
    assert_eq!(
        ask(Requester { certificate: None, ..world.kubelet("node-a", 1) }, &owner),
        "unknown_credential"
    );
    assert_eq!(ask(world.kubelet("node-b", 1), &owner), "not_admitted");

    let changed = |change: &dyn Fn(Record) -> Record| Owner {
        record: change(owner.record.clone()),
        ..owner.clone()
    };
    assert_eq!(
        ask(world.kubelet("node-a", 1), &changed(&|r| r.revoked(world.revocation()))),
        "revoked"
    );
    assert_eq!(
        ask(world.kubelet("node-a", 1), &changed(&|r| r.forgotten(world.now))),
        "not_admitted"
    );
}

#[test]
fn closing_the_roll_out_shuts_out_unadopted_nodes_and_not_the_control_plane() {
    let mut world = World::new();
    let update = NodeChange { is_new: false, ..registration() };
    for (unadopted, verdict) in [(Unadopted::Allow, "passes"), (Unadopted::Deny, "not_admitted")] {
        world.policy.exemptions.unadopted = unadopted;
        let (policy, node) = (&world.policy, world.kubelet("node-a", 1));
        assert_eq!(code(policy.authorize(&node, None)), verdict);
        assert_eq!(code(policy.check_node(&node, &update, None, None)), verdict);
        assert_eq!(code(policy.check_node(&node, &registration(), None, None)), "not_admitted");

        let control = NodeChange { name: "control-1".parse().unwrap(), ..registration() };
        assert_eq!(code(policy.authorize(&world.kubelet("control-1", 1), None)), "passes");
        assert_eq!(
            code(policy.check_node(&world.kubelet("control-1", 1), &control, None, None)),
            "passes"
        );
        assert_eq!(code(policy.check_node(&node, &control, None, None)), "wrong_requester");
    }
}

#[test]
fn a_node_has_only_the_verified_provider_id_and_addresses_whoever_writes_them() {
    let mut world = World::new();
    world.policy.exemptions.trusted_users = vec!["cloud-controller".into()];
    let owner = world.owner_as(ME);
    let user = |user: &str, group: &str| Requester {
        user: user.into(),
        groups: vec![group.into()],
        ..Requester::default()
    };
    let with = |address: &str| NodeChange {
        addresses: vec!["node-a".into(), address.into()],
        ..registration()
    };
    for (change, verdict) in [
        (registration(), "passes"),
        (NodeChange { provider_id: None, ..registration() }, "passes"),
        (
            NodeChange {
                provider_id: Some("aws:///eu-west-1a/i-0000000b".into()),
                ..registration()
            },
            "unverified_provider_id",
        ),
        (with("198.18.0.12"), "unverified_address"),
        (with("198.018.0.11"), "unverified_address"),
        (with("node-b"), "unverified_address"),
    ] {
        let write = |requester: Requester| {
            code(world.policy.check_node(&requester, &change, Some(&owner), None))
        };
        assert_eq!(write(world.kubelet("node-a", 1)), verdict);
        assert_eq!(write(user("admin", "system:masters")), verdict);
        assert_eq!(write(world.kubelet("node-a", 2)), "unknown_credential");
        assert_eq!(write(user("cloud-controller", "x")), "passes");
        assert_eq!(write(user("admin", "nodeproof:break-glass")), "passes");
    }

    world.instance.other_addresses = vec!["198.18.0.12".parse().unwrap()];
    let fresh = world
        .policy
        .describe_again(&claim(ME), owner.record.registration.as_ref().unwrap(), world.lookup())
        .unwrap();
    let write = |change| {
        code(world.policy.check_node(
            &world.kubelet("node-a", 1),
            &change,
            Some(&owner),
            Some(&fresh),
        ))
    };
    assert_eq!(
        (write(with("198.18.0.12")), write(with("198.18.9.9"))),
        ("passes", "unverified_address")
    );
}

#[test]
fn an_impersonated_node_passes_while_it_is_admitted_unless_a_certificate_is_required() {
    let mut world = World::new();
    let (mut owner, caller) = (
        world.owner_as(ME),
        Requester { certificate: None, is_impersonated: true, ..world.kubelet("node-a", 1) },
    );
    assert_eq!(code(world.policy.authorize(&caller, Some(&owner))), "passes");
    world.policy.exemptions.requires_certificate = true;
    assert_eq!(code(world.policy.authorize(&caller, Some(&owner))), "unknown_credential");
    world.policy.exemptions.requires_certificate = false;
    owner.record = Departure::Removed.applied_to(owner.record, world.now);
    assert_eq!(world.policy.authorize(&caller, Some(&owner)), Err(Denial::Unlisted));
}

#[test]
fn a_new_node_must_have_its_group_s_taints() {
    let mut world = World::new();
    let taints = vec!["pci=true:NoSchedule".parse::<Taint>().unwrap()];
    world.policy.groups[1].labels.taints = taints.clone();
    let write = |change| {
        code(world.policy.check_node(
            &world.kubelet("node-a", 1),
            &change,
            Some(&world.owner_as(ME)),
            None,
        ))
    };
    assert_eq!(write(registration()), "missing_taint");
    assert_eq!(write(NodeChange { taints, ..registration() }), "passes");
    assert_eq!(write(NodeChange { is_new: false, ..registration() }), "passes");
}

#[test]
fn a_name_pattern_is_a_name_or_the_start_of_one() {
    let is_control_plane = |pattern: &str, name| {
        Exemptions { control_plane: vec![pattern.parse().unwrap()], ..Exemptions::default() }
            .is_control_plane(name)
    };
    assert!(is_control_plane("CP-*", "cp-1") && is_control_plane("cp", "cp"));
    assert!(!is_control_plane("cp-*", "a-cp-1") && !is_control_plane("cp", "cp-1"));
    for bad in ["*", "*-cp", "a*b*", "a'*", ""] {
        assert!(bad.parse::<NamePattern>().is_err(), "{bad}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// The name has an owner for as long as the record has the name. `plan::amend` ensures this in
    /// the real ledger.
    #[test]
    fn a_dropped_certificate_never_passes_as_unadopted_before_it_expires(steps in prop::collection::vec(0..6, 1..12)) {
        let mut world = World::new();
        let (mut record, born) = (world.owner_as(ME).record, world.now);
        let (kubelet, mut dropped) = (world.kubelet("node-a", 1), false);
        for step in steps {
            dropped |= step < 2;
            record = match step {
                0 => record.forgotten(world.now),
                1 => record.unregistered(),
                2 => record.revoked(world.revocation()),
                3 => record.reinstated(world.now),
                4 => record.lapsed(world.now),
                _ => {
                    world.wait(40);
                    record
                }
            };
            let owner = record.name().map(|_| Owner { instance: claim(ME), record: record.clone() });
            let passes = world.policy.authorize(&kubelet, owner.as_ref()).is_ok();
            if world.now.duration_since(born).as_secs() < 100 || record.revocation.is_some() && owner.is_some() {
                prop_assert_eq!(passes, !dropped && record.revocation.is_none());
            }
        }
    }
}
