//! Tests which labels a Node gets.

use nodeproof_decision::*;
use nodeproof_protocol::message::Finish;
use nodeproof_protocol::{Labels, ReasonCode};

use crate::world::*;

fn labels(text: &str) -> Labels {
    let pairs = text.split_whitespace().map(|label| label.split_once('=').unwrap());
    pairs
        .map(|(key, value)| {
            (
                key.replace("T/", "node-restriction.kubernetes.io/").parse().unwrap(),
                value.parse().unwrap(),
            )
        })
        .collect()
}

fn published(world: &World, asked: &str) -> (Labels, Record) {
    let record = world
        .admit(Finish { labels: labels(asked), ..world.finish() })
        .unwrap()
        .next_record(&[], None);
    (world.policy.labels_for(record.registration.as_ref().unwrap()), record)
}

#[test]
fn facts_and_the_operator_s_labels_are_trusted_and_a_fact_that_is_no_value_is_left_out() {
    let mut world = World::new();
    world.set(Instance::ZONE, "eu-west-1a");
    world.set(Instance::TYPE, "not a value");
    world.policy.groups[1].labels.set = labels("T/tier=pci");
    let (found, record) = published(&world, "");
    assert_eq!(found, labels("T/group=web T/zone=eu-west-1a T/attestation=cloud T/tier=pci"));
    assert!(record.labelled.iter().eq(found.keys()));
}

#[test]
fn a_node_gets_only_what_a_pattern_matches_whole_and_never_a_trusted_or_control_plane_label() {
    let mut world = World::new();
    let base = "T/group=web T/attestation=cloud";
    assert_eq!(published(&world, "team=a").0, labels(base));

    world.policy.groups[1].labels.allowed = vec![LabelRules::pattern("team=a|b").unwrap()];
    let (found, record) = published(&world, "team=a xteam=a b=b");
    assert_eq!(found, labels(&format!("{base} team=a")));
    assert_eq!(published(&world, "team=ab").0, labels(base));
    assert!(LabelRules::pattern("a)|(.*").is_err());

    world.policy.groups[1].labels.allowed = vec![LabelRules::pattern(".*").unwrap()];
    let forged = "T/group=admin T/x=y a.T/x=y node-role.kubernetes.io/control-plane= node-role.kubernetes.io/master=";
    assert_eq!(published(&world, forged).0, labels(base));
    let admitted = world.admit(Finish { labels: labels(forged), ..world.finish() }).unwrap();
    assert_eq!((admitted.refused_labels().len(), admitted.findings().len()), (5, 5));

    world.policy.groups[1].labels.allowed.clear();
    assert_eq!(
        world.policy.labels_for(record.registration.as_ref().unwrap()),
        labels(base),
        "by today's config"
    );
}

#[test]
fn a_record_cannot_be_filled_with_labels() {
    let world = World::new();
    let many = |n| Finish {
        labels: labels(&(0..n).map(|n| format!("a{n}=b ")).collect::<String>()),
        ..world.finish()
    };
    assert!(world.admit(many(32)).is_ok());
    assert_eq!(refusal(world.admit(many(33))).code(), ReasonCode::BadRequest);
}

#[test]
fn a_node_gets_its_group_s_taints_as_kubectl_writes_them() {
    let mut world = World::joined();
    let taints = ["a=b:NoSchedule", "a:PreferNoSchedule", "a:NoExecute"];
    world.policy.groups[1].labels.taints = taints.map(|text| text.parse().unwrap()).into();
    let found = world.policy.taints_for(world.record.registration.as_ref().unwrap());
    assert_eq!(
        Vec::from_iter(found.iter().map(|taint| (taint.value.as_str(), taint.effect))),
        [("b", Effect::NoSchedule), ("", Effect::PreferNoSchedule), ("", Effect::NoExecute)]
    );
    assert!("a:noschedule".parse::<Taint>().is_err());
}
