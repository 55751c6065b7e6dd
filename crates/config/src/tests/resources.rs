use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

const INSTALLED: &str =
    "cluster: demo\napi: {servers: 198.18.0.1}\nkubernetes: {ledger: cluster, resources: true}\n";

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({ "apiVersion": "nodeproof.io/v1", "kind": kind, "metadata": { "name": name }, "spec": spec })
}

fn merged(file: &str, objects: &[Value]) -> Config {
    let objects =
        Vec::from_iter(objects.iter().map(|object| Arc::new(Resource::of(object).unwrap())));
    Config::with_resources(
        &Source::new("/srv/np/c.yaml".as_ref(), file.into()),
        Files::Read,
        &objects,
        |_| Ok(()),
    )
    .unwrap()
}

fn names(config: &Config) -> Vec<&str> {
    config.policy.groups.iter().map(|group| group.name.as_str()).collect()
}

#[test]
fn an_invalid_object_says_why_and_harms_no_other() {
    for (spec, words) in [
        (json!({ "lables": {} }), "lables"),
        (json!({ "priority": "high" }), "whole number"),
        (json!({ "name": "other" }), "metadata.name"),
        (json!({ "default": true }), "spec.default"),
        (json!({ "aws": { "account": "111122223333" } }), "region"),
        (json!({ "tpm": "required", "boot": { "policy": "/etc/shadow" } }), "the policy itself"),
        (
            json!({ "tpm": "required", "endorsement": { "trust": ["manufacturer"], "roots": "/etc/ssl/certs/ca-certificates.crt" } }),
            "endorsement.roots",
        ),
    ] {
        let config = merged(
            INSTALLED,
            &[object("NodeGroup", "bad", spec), object("NodeGroup", "good", json!({}))],
        );
        let problem =
            config.verdicts[&(Kind::NodeGroup, "bad".into())].problem.clone().unwrap_or_default();
        assert!(problem.contains(words), "{words}: {problem}");
        assert_eq!(names(&config), ["good"]);
    }
}

#[test]
fn a_broken_edit_leaves_the_accepted_spec_in_force() {
    let accepted = json!({ "labels": { "tier": "pci" } });
    let mut edited = object("NodeGroup", "web", json!({ "labels": 3 }));
    edited["status"] = json!({ "accepted": accepted });
    assert_eq!(
        json!(merged(INSTALLED, &[edited]).policy),
        json!(merged(INSTALLED, &[object("NodeGroup", "web", accepted)]).policy)
    );
}

#[test]
fn the_file_comes_before_the_objects() {
    let enforces = |file: &str, name: &str| {
        merged(file, &[object("Enforcement", name, json!({ "mode": "audit" }))])
            .kubernetes
            .unwrap()
            .enforces
    };
    assert!(!enforces(INSTALLED, "cluster"));
    assert!(enforces(INSTALLED, "other"));
    assert!(enforces(&INSTALLED.replace("ledger:", "mode: enforce, ledger:"), "cluster"));

    let objects = [
        object("NodeGroup", "high", json!({ "priority": 9 })),
        object("NodeGroup", "own", json!({})),
    ];
    let config = merged(&format!("{INSTALLED}groups: [{{name: own}}]"), &objects);
    assert_eq!(names(&config), ["own", "high"]);
    assert!(config.verdicts[&(Kind::NodeGroup, "own".into())].problem.is_some());
    assert_eq!(names(&merged(SMALLEST, &objects)), ["workers"]);
}

#[test]
fn the_shared_text_has_the_same_meaning_and_no_secret_url() {
    let config = with(
        "# https://siem.example/earlier-secret\naudit:\n  webhook:\n    url: 'https://siem.example/secret' # a note\n",
    );
    let shared = config.shared_text.unwrap();
    assert!(!shared.contains("secret") && !shared.contains("note"), "{shared}");
    assert_eq!(json!(parse(&shared).unwrap().policy), json!(config.policy));
    assert_eq!(
        with("audit:\n  webhook:\n    url: \"https://siem.example/\\x73ecret\"\n").shared_text,
        None
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
    #[test]
    fn the_policy_does_not_depend_on_the_order_of_the_objects(order in Just([0, 1, 2, 3]).prop_shuffle()) {
        let objects = order.map(|n| object("NodeGroup", &format!("g{n}"), json!({ "priority": n / 2 })));
        let config = merged(INSTALLED, &objects);
        prop_assert_eq!(names(&config), ["g2", "g3", "g0", "g1"]);
    }
}
