//! Tests what the Node controller changes, with no API server.

use nodeproof_decision::*;

use crate::chip::Attesting;
use crate::world::*;

fn node(world: &World) -> NodeMetadata {
    NodeMetadata {
        name: "node-a".parse().unwrap(),
        uid: "uid-1".into(),
        created_at: world.now,
        finalizers: vec![],
        labels: Default::default(),
        annotations: Default::default(),
    }
}

/// Performs the plan as the controller does, and returns the changes in kubectl's syntax.
fn apply(world: &World, node: &mut NodeMetadata, owner: &mut Owner) -> Vec<String> {
    let plan = NodePlan::new(&world.policy, node, owner).unwrap();
    let (lines, edits) = (plan.lines(), plan.edits.clone());
    let steps = [plan.record_before(), plan.record_after()].into_iter().flatten();
    owner.record =
        steps.fold(owner.record.clone(), |record, edit| edit.applied_to(record).unwrap());
    for (edits, map) in
        [(edits.labels, &mut node.labels), (edits.annotations, &mut node.annotations)]
    {
        for (key, value) in edits {
            match value {
                Some(value) => map.insert(key, value),
                None => map.remove(&key),
            };
        }
    }
    lines
}

#[test]
fn a_label_is_set_once_and_only_our_own_is_removed() {
    let mut world = World::new();
    let (mut node, mut owner) = (node(&world), world.owner_as(ME));
    node.labels.insert("theirs".into(), "x".into());
    world.policy.groups[1].labels.set.insert("tier".parse().unwrap(), "gold".parse().unwrap());
    assert!(apply(&world, &mut node, &mut owner).contains(&"tier=gold".into()));
    assert!(NodePlan::new(&world.policy, &node, &owner).unwrap().is_empty());
    world.policy.groups[1].labels.set.clear();
    assert_eq!(apply(&world, &mut node, &mut owner), ["tier-"]);
    node.labels.insert("tier".into(), "set by somebody else".into());
    assert_eq!(apply(&world, &mut node, &mut owner), [""; 0]);
}

#[test]
fn a_taint_is_given_once_to_each_node_object() {
    let mut world = World::new();
    let (mut node, mut owner) = (node(&world), world.owner_as(ME));
    apply(&world, &mut node, &mut owner);
    world.policy.groups[1].labels.taints = vec!["gpu=yes:NoSchedule".parse().unwrap()];
    assert_eq!(apply(&world, &mut node, &mut owner), ["gpu=yes:NoSchedule"]);
    assert_eq!(apply(&world, &mut node, &mut owner), [""; 0]);
    node.uid = "uid-2".into();
    assert_eq!(apply(&world, &mut node, &mut owner), ["gpu=yes:NoSchedule"]);
    world.policy.groups[1].labels.taints.clear();
    assert_eq!(apply(&world, &mut node, &mut owner), ["gpu=yes:NoSchedule-"]);
}

#[test]
fn a_plan_does_not_edit_the_record_of_a_later_join() {
    let mut world = World::new();
    world.policy.groups[1].labels.set.insert("tier".parse().unwrap(), "gold".parse().unwrap());
    let (node, owner) = (node(&world), world.owner_as(ME));
    let edit = NodePlan::new(&world.policy, &node, &owner).unwrap().record_before().unwrap();
    assert!(edit.applied_to(world.owner_as(ME).record).is_none());
}

#[test]
fn a_node_is_cordoned_while_its_machine_is_revoked_and_in_any_mode() {
    let world = World::new();
    let (mut node, good) = (node(&world), world.owner_as(ME));
    let revoked = Owner { record: good.record.clone().revoked(world.revocation()), ..good.clone() };
    let rules = ClusterRules { enforces: false, ..world.rules() };
    assert!(NodePlan::new(&world.policy, &node, &revoked).is_none());
    assert_eq!(rules.cordon_action(&node, &good), None);
    assert_eq!(rules.cordon_action(&node, &revoked), Some(CordonAction::Cordon));
    node.annotations.insert(CORDONED.into(), "revoked".into());
    assert_eq!(rules.cordon_action(&node, &revoked), None);
    assert_eq!(rules.cordon_action(&node, &good), Some(CordonAction::Uncordon));
}

#[test]
fn a_machine_that_its_provider_dropped_is_cordoned_only_when_enforcing() {
    let world = World::new();
    let mut owner = world.owner_as(ME);
    owner.record.removal = Some(Removal { at: world.now, cause: RemovalCause::Unlisted });
    let action =
        |enforces| ClusterRules { enforces, ..world.rules() }.cordon_action(&node(&world), &owner);
    assert_eq!((action(true), action(false)), (Some(CordonAction::Cordon), None));
}

#[test]
fn the_taint_of_continuous_attestation_follows_the_state_and_is_set_once() {
    let world = Attesting::joined().world;
    let (mut node, mut owner) =
        (node(&world), Owner { instance: claim(ME), record: world.record.clone() });
    let mut taints_for = |state, consequence| {
        owner.record.health = Some(Health { consequence, ..world.health(state).unwrap() });
        let mut lines = apply(&world, &mut node, &mut owner);
        assert!(node.labels.values().any(|value| value == state.as_str()));
        lines.retain(|line| line.contains(":NoSchedule"));
        Vec::from_iter(lines.iter().map(|line| line.split_once('=').unwrap().1.to_owned()))
    };
    assert_eq!(taints_for(HealthState::Stale, Consequence::Label), [""; 0]);
    assert_eq!(taints_for(HealthState::Stale, Consequence::Taint), ["stale:NoSchedule"]);
    assert_eq!(taints_for(HealthState::Stale, Consequence::Deny), [""; 0]);
    assert_eq!(
        taints_for(HealthState::Bad, Consequence::Deny),
        ["bad:NoSchedule", "stale:NoSchedule-"]
    );
    assert_eq!(taints_for(HealthState::Good, Consequence::Label), ["bad:NoSchedule-"]);
}

#[test]
fn a_taint_that_the_webhook_gave_is_not_given_again_and_its_annotation_removes_none() {
    let mut world = World::new();
    world.policy.groups[1].labels.taints = vec!["gpu=yes:NoSchedule".parse().unwrap()];
    let (mut node, owner) = (node(&world), world.owner_as(ME));
    node.annotations.insert(REVIEWED.into(), "gpu=yes:NoSchedule,theirs:NoExecute".into());
    assert_eq!(NodePlan::new(&world.policy, &node, &owner).unwrap().taints, TaintEdits::default());
}

#[test]
fn a_node_is_annotated_with_its_machine_and_the_ledger_is_written_only_for_a_change() {
    let mut world = World::new();
    let (mut node, mut owner) = (node(&world), world.owner_as(ME));
    let mut writes = |world: &World| {
        let plan = NodePlan::new(&world.policy, &node, &owner).unwrap();
        let writes =
            (!plan.is_empty(), plan.record_before().is_some(), plan.record_after().is_some());
        apply(world, &mut node, &mut owner);
        writes
    };
    assert_eq!(writes(&world), (true, false, false));
    world.policy.groups[1].labels.set.insert("tier".parse().unwrap(), "gold".parse().unwrap());
    assert_eq!(writes(&world), (true, true, false));
    world.policy.groups[1].labels.set.clear();
    assert_eq!(writes(&world), (true, false, true));
    world.policy.groups[1].labels.taints = vec!["gpu=yes:NoSchedule".parse().unwrap()];
    assert_eq!(writes(&world), (true, false, true));
    assert_eq!(writes(&world), (false, false, false));
    assert_eq!(node.annotations["nodeproof.io/instance"], ME);
}
