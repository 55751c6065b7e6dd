use nodeproof_providers::lookup::Settings;
use nodeproof_providers::registry::KINDS;

use super::*;

const HETZNER: &str = "clouds:\n  prod:\n    provider: hetzner\n    network: 4711\n";

#[test]
fn a_cloud_s_group_matches_on_its_entry_and_network_before_anything_else() {
    let config = with(&format!(
        "  - {{name: h, cloud: prod, match: {{labels: {{v: 1.10, on: yes}}, zone: [a, b], image: 7}}}}\n{HETZNER}"
    ));
    let group = &config.policy.groups[1];
    let conditions: Vec<_> = group
        .conditions
        .iter()
        .map(|one| format!("{}={}", one.fact, one.any_of.join("|")))
        .collect();
    assert_eq!(
        conditions,
        ["cloud=prod", "network=4711", "labels:on=yes", "labels:v=1.10", "zone=a|b", "image=7"]
    );
    assert_eq!(
        (&*group.scope, &group.evidence_kinds[..], group.membership),
        ("hetzner", &[EvidenceKind::Nobody][..], Membership::Matched { join_window: HOUR })
    );
}

#[test]
fn a_cloud_s_group_that_is_wider_than_it_seems_is_refused() {
    for (keys, words) in [
        ("", "any instance in its network"),
        ("match: {zone: fsn1}", "any instance in its network"),
        ("match: {}, every_instance_in_network: false", "any instance in its network"),
        ("match: {labels: {}}", "KEY: VALUE"),
        ("match: {labels: {role: }}", "a value for each key"),
        ("match: {labels: worker}", "KEY: VALUE"),
        ("match: {image: }", "a value or a list"),
        ("match: {image: '1*'}", "no wildcard"),
        ("match: {tags: [a]}", "has no fact \"tags\". It has labels"),
        ("every_instance_in_network: true, default: true", "only an inventory group"),
        ("every_instance_in_network: true, node_name: fqdn", "one of name, instance_id, address"),
        (
            "every_instance_in_network: true, tpm: required, endorsement: {trust: [cloud]}",
            "reports no endorsement keys",
        ),
    ] {
        assert_refused(&format!("  - {{name: h, cloud: prod, {keys}}}\n{HETZNER}"), 6, words);
    }
    assert_refused("    match: {image: 1}\n", 6, "for a group with `cloud`");
    assert_refused("    cloud:\n", 6, "Give this key a value");
    assert_refused("    cloud: prod\n", 6, "no entry \"prod\"");
    assert_refused(
        &format!("{AWS_GROUP}    cloud: prod\n    every_instance_in_network: true\n{HETZNER}"),
        11,
        "not both",
    );
    assert_refused(HETZNER, 7, "no group has `cloud: prod`");
    assert_refused("    default: true\n  - {name: b, default: true}\n", 7, "default group already");
}

#[test]
fn a_cloud_s_entry_is_checked_by_its_own_module_with_the_line() {
    let group = "  - {name: h, cloud: prod, every_instance_in_network: true}\n";
    for (from, to, line, words) in [
        ("hetzner", "aws", 9, "one of alibaba, azure"),
        ("network", "netwrk", 10, "no key \"netwrk\". It has network"),
        ("4711", "k8s", 10, "the network's ID, a number"),
        ("4711", "", 10, "give network a value"),
        ("    network: 4711\n", "", 8, "network is missing"),
        ("4711", "1\n    endpoint: http://[::1]", 11, "without TLS"),
        ("4711", "1\n    calls_per_minute: 0", 11, "6 to 60000"),
        ("4711", "1\n    ca_file: none.crt", 11, "/srv/np/none.crt"),
        ("4711", "1\n    token_file: [a, b]", 11, "one value"),
    ] {
        assert_refused(&format!("{group}{}", HETZNER.replace(from, to)), line, words);
    }
}

#[test]
fn each_cloud_s_page_has_every_key_and_fact_and_an_example_that_parses() {
    let (root, directory) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/../.."), tempfile::tempdir().unwrap());
    let certificate =
        std::fs::read(format!("{root}/crates/providers/fixtures/region.der")).unwrap();
    std::fs::write(
        directory.path().join("alibaba.crt"),
        pem::encode(&pem::Pem::new("CERTIFICATE", certificate)),
    )
    .unwrap();
    let check = |page: &str, start: &str, words: Vec<&str>| {
        let text = std::fs::read_to_string(format!("{root}/docs/{page}.md")).unwrap();
        words
            .iter()
            .for_each(|word| assert!(text.contains(&format!("`{word}`")), "{page} lacks {word}"));
        let example = text.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
        Config::parse(&Source::new(&directory.path().join("c.yaml"), format!("{start}{example}")))
            .unwrap();
    };
    check("clouds", "", Settings::KEYS.into());
    for kind in KINDS {
        let words = kind.keys.iter().copied().chain(kind.facts.iter().map(|(fact, _)| *fact));
        check(
            &format!("clouds/{}", kind.name),
            "cluster: c\napi: {servers: 198.18.0.1}\n",
            words.collect(),
        );
    }
}
