//! Tests what the provider's answer must show.

use nodeproof_decision::*;
use nodeproof_protocol::ReasonCode;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::world::*;

fn texts<T: ToString>(values: &[T]) -> Vec<String> {
    values.iter().map(T::to_string).collect()
}

#[test]
fn the_node_is_described_by_the_provider_alone() {
    let located = World::new().locate().unwrap();
    let node = located.node();
    assert_eq!((node.name.as_str(), node.group.as_str()), ("node-a", "web"));
    assert_eq!(texts(&node.node_ips), ["198.18.0.11"]);
    assert_eq!(texts(&node.dns_names), ["node-a", "node-a.internal"]);
    assert_eq!(texts(&node.addresses), ["198.18.0.11", "fd00::11", "198.18.9.9"]);
    assert_eq!(located.callback_target().address().to_string(), "198.18.0.11:3987");
}

#[test]
fn one_instances_evidence_does_not_prove_another() {
    let mut world = World::new();
    world.attestation = attestation(OTHER, EvidenceKind::Instance);
    assert_eq!(refusal(world.locate()), Refusal::EvidenceOfAnother { attested: claim(OTHER) });
}

#[test]
fn an_answer_about_another_instance_is_no_answer() {
    let mut world = World::new();
    world.instance.id = claim(OTHER);
    assert_eq!(refusal(world.locate()).code(), ReasonCode::InstanceNotFound);
}

#[test]
fn only_a_running_instance_joins() {
    let mut world = World::new();
    assert_eq!(
        refusal(world.locate_in(LookupResult::NotListed)).code(),
        ReasonCode::InstanceNotFound
    );
    assert_eq!(
        refusal(world.locate_in(LookupResult::Terminated)).code(),
        ReasonCode::InstanceNotRunning
    );
    world.instance.state = State::Other("stopped".into());
    assert_eq!(refusal(world.locate()), Refusal::NotRunning { state: "stopped".into() });
}

#[test]
fn every_condition_of_a_group_must_hold_exactly() {
    for (fact, value) in [("vpc", "vpc-2"), ("vpc", "vpc-10"), ("pool", "Web"), ("pool", "")] {
        let mut world = World::new();
        world.set(fact, value);
        assert!(matches!(refusal(world.locate()), Refusal::NoGroup { .. }), "{fact}={value}");
        world.instance.facts.remove(fact);
        assert!(matches!(refusal(world.locate()), Refusal::NoGroup { .. }), "no {fact}");
    }
}

#[test]
fn a_group_of_another_account_matches_nothing_here() {
    let mut world = World::new();
    world.policy.groups[1].scope = "aws/999999999999/eu-west-1".into();
    assert!(matches!(refusal(world.locate()), Refusal::NoGroup { .. }));
}

#[test]
fn a_node_that_retags_itself_cannot_change_its_group() {
    let mut world = World::joined();
    world.set("pool", "admin");
    assert!(matches!(refusal(world.locate()), Refusal::LeftGroup { .. }));
}

#[test]
fn a_node_follows_its_group_being_renamed_or_its_listing_being_changed() {
    let mut renamed = World::joined();
    renamed.policy.groups[1] = group("frontend", "web");
    assert_eq!(renamed.join().unwrap().node().group.as_str(), "frontend");

    let mut moved = World::joined();
    moved.policy.groups[1].membership = Membership::Listed;
    moved.set("pool", "admin");
    assert_eq!(moved.join().unwrap().node().group.as_str(), "admin");
}

#[test]
fn weaker_evidence_counts_only_where_the_group_names_it() {
    let role = |name: &str| EvidenceKind::Role(name.into());
    let mut world = World::new();
    let try_with = |world: &mut World, evidence_kind| {
        world.attestation = attestation(ME, evidence_kind);
        world.locate().map(drop).map_err(|refusal| refusal.code())
    };
    assert_eq!(try_with(&mut world, EvidenceKind::Nobody), Err(ReasonCode::EvidenceInvalid));
    assert_eq!(try_with(&mut world, role("worker")), Err(ReasonCode::EvidenceInvalid));

    world.policy.groups[1].evidence_kinds.extend([role("worker"), role("gpu")]);
    assert_eq!(try_with(&mut world, role("worker")), Ok(()));
    // The group accepts this role, but the instance does not have it.
    assert_eq!(try_with(&mut world, role("gpu")), Err(ReasonCode::EvidenceInvalid));
}

#[test]
fn a_missing_or_unusable_fact_means_retry_and_is_never_repaired() {
    let changes: [fn(&mut World); 8] = [
        |w| drop(w.instance.facts.remove("name")),
        |w| w.set("name", ""),
        |w| w.set("name", "../admin"),
        |w| w.set("name", "kubernetes"),
        |w| w.set("name", "API.prod"),
        |w| w.instance.provider_id = Some("$(reboot)".into()),
        |w| w.instance.primary_addresses.clear(),
        |w| w.instance.started = None,
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let mut world = World::new();
        change(&mut world);
        assert_eq!(refusal(world.join()).code(), ReasonCode::InstanceIncomplete, "change {index}");
    }
}

#[test]
fn a_node_keeps_its_name_when_the_cloud_changes_it() {
    let mut world = World::joined();
    assert!(world.join().unwrap().findings().is_empty());
    world.set("name", "node-a.new-domain");
    let admitted = world.join().unwrap();
    assert_eq!(admitted.node().name.as_str(), "node-a");
    assert_eq!(admitted.findings(), ["name is now \"node-a.new-domain\"; the node keeps its name"]);
}

#[test]
fn the_groups_first_family_is_called_back_with_no_fallback() {
    let mut world = World::new();
    world.policy.groups[1].families = vec![Family::Ipv6, Family::Ipv4];
    let located = world.locate().unwrap();
    assert_eq!(located.callback_target().address().to_string(), "[fd00::11]:3987");
    assert_eq!(texts(&located.node().node_ips), ["fd00::11", "198.18.0.11"]);

    world.instance.primary_addresses.pop();
    assert_eq!(refusal(world.locate()).code(), ReasonCode::InstanceIncomplete);
}

#[test]
fn an_address_that_is_no_machines_own_is_never_a_target() {
    let never = "0.0.0.0 0.1.2.3 :: 169.254.169.254 fe80::1 224.0.0.1 ff02::1 255.255.255.255 \
                 ::ffff:169.254.169.254 100.100.100.200 fd00:ec2::254";
    let locate = |address: &str, loopback| {
        let mut world = World::new();
        world.policy.loopback = loopback;
        world.instance.primary_addresses = vec![address.parse().unwrap()];
        world.locate()
    };
    for address in never.split_whitespace() {
        let refused = refusal(locate(address, Loopback::Allowed));
        assert!(matches!(refused, Refusal::ForbiddenAddress { .. }), "{address}");
    }
    for address in ["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1"] {
        let refused = refusal(locate(address, Loopback::Refused));
        assert!(matches!(refused, Refusal::ForbiddenAddress { .. }), "{address}");
        assert!(locate(address, Loopback::Allowed).is_ok(), "{address}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_name_is_the_providers_in_lower_case_or_a_refusal(name in "[a-cA-C0-9. _:/-]{0,6}") {
        let mut world = World::new();
        world.set("name", &name);
        match world.locate() {
            Ok(located) => prop_assert_eq!(located.node().name.as_str(), name.to_lowercase()),
            Err(refusal) => prop_assert_eq!(refusal.code(), ReasonCode::InstanceIncomplete),
        }
    }
}

#[test]
fn a_further_name_that_cannot_be_certified_is_left_out_and_stops_nobody() {
    for name in ["*.internal", "a.my_corp", "API.prod", "kubernetes.default.svc.cluster.local"] {
        let mut world = World::joined();
        let before = world.join().unwrap().node().dns_names.clone();
        world.instance.dns_names.push(name.into());
        let admitted = world.join().unwrap();
        assert_eq!(admitted.node().dns_names, before);
        assert!(admitted.findings()[0].contains(name));
    }
}

#[test]
fn a_fact_that_is_not_known_holds_up_only_a_verdict_that_hangs_on_it() {
    let mut world = World::new();
    world.instance.facts.remove("role");
    world.instance.unknown_facts.insert("role".into(), "IAM is down".into());
    let wants_role =
        nodeproof_decision::Condition { fact: "role".into(), any_of: vec!["x".into()] };
    world.policy.groups[0].conditions.insert(0, wants_role);
    assert_eq!(world.join().unwrap().node().group.as_str(), "web", "the pool rules admin out");

    world.policy.groups[0].conditions.truncate(2);
    assert_eq!(refusal(world.join()).code(), ReasonCode::CloudUnavailable);
}
