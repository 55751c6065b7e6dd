mod clouds;
mod kops;
pub(crate) mod reference;
mod resources;

use nodeproof_decision::{EvidenceKind, Membership};

use crate::*;

const SMALLEST: &str = "cluster: demo\napi:\n  servers: 198.18.0.1\ngroups:\n  - name: workers\n";
const AWS_GROUP: &str = "  - name: ec2
    aws:
      account: 011122223333
      region: eu-west-1
      vpc: vpc-1
";
const AWS_SCOPE: &str =
    "      image: ami-1\naws:\n  - account: 011122223333\n    region: eu-west-1\n";

fn parse(text: &str) -> Result<Config, Error> {
    Config::parse(&Source::new(Path::new("/srv/np/nodeproof.yaml"), text.into()))
}

fn with(more: &str) -> Config {
    parse(&format!("{SMALLEST}{more}")).unwrap()
}

#[track_caller]
fn assert_refused(more: &str, line: u32, words: &str) {
    let error = parse(&format!("{SMALLEST}{more}")).err().expect(more);
    let message = error.to_string();
    assert_eq!(error.exit_code(), 2);
    assert!(message.starts_with(&format!("/srv/np/nodeproof.yaml:{line}: ")), "{message}");
    assert!(message.contains(words), "{message}");
}

#[test]
fn what_is_left_out_has_its_default() {
    let config = with("");
    assert_eq!(config.listen.to_string(), "[::]:3988");
    assert_eq!((config.policy.callback_port, config.policy.loopback), (3987, Loopback::Refused));
    assert_eq!(config.validity.lifetime, DAY * 7);
    assert_eq!(config.control_plane(3988).api_servers, ["198.18.0.1:6443".parse().unwrap()]);
    assert_eq!(config.paths.ledger, Path::new("/srv/np/ledger.db"));
    assert_eq!(with("state_dir: /var/np\n").paths.audit, Path::new("/var/np/audit"));
}

#[test]
fn a_section_whose_keys_are_all_commented_out_is_no_error() {
    let config = with("callback:\n  # port: 1\nlog:\ncertificates:\nmonitoring:\naws:\njoin_ca:\n");
    assert_eq!(config.policy.callback_port, 3987);
}

#[test]
fn an_unknown_or_repeated_key_is_refused_at_every_level() {
    assert_refused("lisen: 198.18.0.1\n", 6, "lisen");
    assert_refused("callback:\n  prot: 1\n", 7, "prot");
    assert_refused("    window: 1h\n", 6, "window");
    assert_refused(&format!("{AWS_GROUP}      tag: x\n"), 11, "tag");
    assert_refused("cluster: other\n", 6, "cluster");
    assert_refused("version: 2\n", 6, "version 1 only");
}

#[test]
fn a_callback_port_in_the_node_port_range_is_refused() {
    for port in [30000, 31000, 32767] {
        assert_refused(&format!("callback:\n  port: {port}\n"), 7, "nodePort range 30000-32767");
    }
    for port in [987, 29999, 32768] {
        assert_eq!(with(&format!("callback:\n  port: {port}\n")).policy.callback_port, port);
    }
    assert_refused("callback:\n  node_port_range: 1000-40000\n", 7, "3987 is in the nodePort");
    assert_refused("callback:\n  node_port_range: 40000-1000\n", 7, "like 30000-32767");
    assert_refused("callback:\n  port: 0\n", 7, "1 to 65535");
    assert_refused("callback:\n  port: 3988\n", 7, "port of `listen`");
    assert_refused("monitoring:\n  listen: 127.0.0.1:3988\n", 7, "port of `listen`");
}

#[test]
fn one_path_for_two_purposes_is_refused_however_it_is_spelled() {
    assert_refused("ledger: state\naudit: ./x/../state\n", 7, "ledger and audit are both");
    assert_refused("ledger: join-ca.key\n", 6, "join_ca and ledger");
    assert_refused("ledger: /srv/np/nodeproof.yaml\n", 6, "the config and ledger");
    assert_refused("cluster_ca:\n  key: join-ca.key\n", 7, "join_ca and cluster_ca");
}

#[test]
fn every_spelling_of_an_ipv6_address_means_it() {
    for (typed, meant) in [
        ("::1", "[::1]:3988"),
        ("[::1]", "[::1]:3988"),
        ("'[::1]'", "[::1]:3988"),
        ("'[::1]:4000'", "[::1]:4000"),
    ] {
        let config = with(&format!("listen: {typed}\nadvertise: {typed}\n"));
        assert_eq!(config.listen.to_string(), meant);
        assert_eq!(config.control_plane(3988).verifiers, [config.listen]);
    }
    assert_refused("listen: [::1]:3988\n", 6, "needs its quotes");
    assert_refused("advertise: 0.0.0.0\n", 6, "which nodes cannot dial");
    assert_refused("advertise: verifier.example\n", 6, "host names are not resolved");
}

#[test]
fn a_time_needs_its_unit_and_its_range() {
    assert_refused("certificates:\n  lifetime: 7\n", 7, "with its unit");
    assert_refused("certificates:\n  lifetime: 10y\n", 7, "to 366d");
    assert_eq!(with("certificates:\n  lifetime: 36h\n").validity.lifetime, HOUR * 36);
}

#[test]
fn a_group_never_matches_everything_by_accident() {
    assert_refused(AWS_GROUP, 6, "would admit every instance");
    for blank in ["role:", "role: []", "role: ''", "role: '*'", "tags: {}", "tags:"] {
        let text = format!("{SMALLEST}{AWS_GROUP}      image: ami-1\n      {blank}\n");
        assert!(parse(&text).is_err(), "{blank}");
    }
    assert!(parse(&format!("{SMALLEST}  - name: ec2\n    aws:\n")).is_err());
    assert_refused("  - name: workers\n", 6, "also on line 5");

    let meant = with(&format!("{AWS_GROUP}      every_instance_in_vpc: true\n"));
    let group = &meant.policy.groups[1];
    assert_eq!(group.scope, "aws/011122223333/eu-west-1");
    assert_eq!(group.membership, Membership::Matched { join_window: HOUR });
    assert_eq!(group.evidence_kinds, [EvidenceKind::Instance]);
}

#[test]
fn a_role_matches_with_or_without_its_path_but_only_in_its_account() {
    for role in ["worker", "role/platform/worker", "arn:aws:iam::011122223333:role/platform/worker"]
    {
        let more = format!("{AWS_GROUP}      role: {role}\n      accept_role_credentials: true\n");
        assert_eq!(
            with(&more).policy.groups[1].evidence_kinds[1],
            EvidenceKind::Role("worker".into())
        );
    }
    for other in
        ["arn:aws:iam::999922223333:role/worker", "arn:aws-cn:iam::011122223333:role/worker"]
    {
        assert_refused(
            &format!("{AWS_GROUP}      role: {other}\n"),
            11,
            "must start with arn:aws:",
        );
    }
    let no_role = format!("{AWS_GROUP}      image: ami-1\n      accept_role_credentials: true\n");
    assert_refused(&no_role, 12, "needs `role`");
}

#[test]
fn an_endpoint_is_a_bare_origin_with_tls() {
    let endpoint = |url: &str| format!("{AWS_GROUP}{AWS_SCOPE}    sts_endpoint: {url}\n");
    let fips = with(&endpoint("https://sts-fips.eu-west-1.amazonaws.com"));
    assert_eq!(fips.aws[0].sts.target().host, "sts-fips.eu-west-1.amazonaws.com");
    assert_refused(&endpoint("http://198.18.0.2"), 15, "insecure_http");
    assert_refused(&endpoint("https://sts.example/path"), 15, "https://HOST");
    assert_refused(&endpoint("https://user@sts.example"), 15, "https://HOST");
    let stray = format!("{AWS_GROUP}{}", AWS_SCOPE.replace("eu-west-1", "eu-west-2"));
    assert_refused(&stray, 13, "is in no group");
}

#[test]
fn each_partition_has_its_own_sts() {
    let group = AWS_GROUP.replace("eu-west-1", "cn-north-1");
    let scope = &with(&format!("{group}      image: ami-1\n")).aws[0];
    assert_eq!(scope.partition, "aws-cn");
    assert_eq!(scope.sts.url.as_str(), "https://sts.cn-north-1.amazonaws.com.cn/");
}

#[test]
fn the_manual_s_examples_parse() {
    let manual = include_str!("../../../../docs/configuration.md");
    let blocks = manual.split("```yaml\n# nodeproof.yaml\n").skip(1);
    let parsed = blocks.map(|block| parse(block.split("```").next().unwrap()).unwrap());
    assert_eq!(parsed.count(), 2);
}

#[test]
fn enforcement_is_on_with_its_section_and_serving_certificates_outlive_day_7_either_way() {
    assert_eq!(with("").issuing.serving_lifetime, DAY * 365);
    let config = with("kubernetes:\n  webhooks:\n");
    assert_eq!(
        (config.issuing.join_gives_serving, config.issuing.serving_lifetime),
        (false, DAY * 30)
    );
    let Kubernetes { enforces: true, holds_ledger: false, webhooks: Some(webhooks), .. } =
        config.kubernetes.unwrap()
    else {
        panic!("other defaults")
    };
    assert_eq!(
        (webhooks.address.to_string(), webhooks.fails_closed),
        ("127.0.0.1:3990".into(), false)
    );
}

#[test]
fn only_loopback_and_the_api_servers_or_listed_networks_may_call_the_webhooks() {
    let admits = |keys: &str, caller: &str| {
        let config = with(&format!("kubernetes: {{webhooks: {{{keys}}}}}\n"));
        config.kubernetes.unwrap().webhooks.unwrap().admits(caller.parse().unwrap())
    };
    assert!(admits("", "::1") && admits("", "198.18.0.1") && !admits("", "198.18.0.2"));
    let listed = "allow_from: [198.18.1.0/24, 'fd00::1']";
    assert!(
        admits(listed, "198.18.1.9") && admits(listed, "fd00::1") && !admits(listed, "198.18.0.1")
    );
}

#[test]
fn settings_that_are_valid_alone_and_useless_together_are_refused() {
    for (line, words) in [
        ("certificates: {issuer: csr}", "Add a `kubernetes` section"),
        ("certificates: {serving: kubelet}", "Add a `kubernetes` section"),
        ("certificates: {token_lifetime: 1m}", "needs `issuer: token`"),
        ("join_ca: {secret: a}", "needs a `kubernetes` section"),
        ("    labels: {a: b}", "`kubernetes` section"),
        ("    allowed_labels: a", "`kubernetes` section"),
        (
            "cluster_ca: {key: k, aws_kms: {key: k, region: eu-west-1}}",
            "one of key, pkcs11 and aws_kms",
        ),
        ("cluster_ca: {aws_kms: {key: k, region: eu-west-1, endpoint: 'http://a'}}", "without TLS"),
        ("kubernetes: {control_plane_nodes: '*'}", "name pattern"),
        ("kubernetes: {trusted_users: 'system:node:a'}", "cannot be a trusted user"),
        ("kubernetes: {mode: dry-run}", "enforce"),
        ("kubernetes: {webhooks: {listen: 0.0.0.0}}", "webhooks.address"),
        ("kubernetes: {webhooks: {listen: '127.0.0.1:3988'}}", "a port of its own"),
        ("kubernetes: {webhooks: {allow_from: 198.18.0.0/33}}", "not an address or a network"),
    ] {
        assert_refused(&format!("{line}\n"), 6, words);
    }
    for (line, words) in [
        ("certificates: {issuer: csr, lifetime: 9m}", "under 10m"),
        ("certificates: {issuer: token, serving: agent}", "asks for both"),
        ("certificates: {issuer: csr}\ncluster_ca: {key: k}", "needs no CA key"),
        ("join_ca: {secret: a, key: k}", "no cert or key"),
        ("    taints: a:NoSchedule", "kubernetes.webhooks"),
        ("    labels: {example.com/a: b}", "could forge"),
        ("    labels: {zone: b}", "itself"),
        ("    labels: {a: b, node-restriction.kubernetes.io/a: c}", "twice"),
        ("    labels: {a: 'b c'}", "label value"),
        ("    allowed_labels: '('", "regular expression"),
        ("  - name: odd-", "becomes a label"),
    ] {
        assert_refused(&format!("{line}\nkubernetes:\n"), 6, words);
    }
    for (taints, words) in
        [("a=b", "EFFECT"), ("[a=1:NoExecute, a=2:NoExecute]", "same key and effect")]
    {
        assert_refused(
            &format!("    taints: {taints}\nkubernetes: {{webhooks: {{}}}}\n"),
            6,
            words,
        );
    }
}

#[test]
fn tpm_settings_that_would_do_nothing_are_refused() {
    assert!(with("    tpm: required\n").policy.groups[0].tpm.trusts.is_empty(), "only listed keys");
    assert!(!with(&format!("{AWS_GROUP}      image: ami-1\n")).aws[0].needs_endorsement_keys);
    assert!(
        with(&format!("{AWS_GROUP}      image: ami-1\n    tpm: optional\n")).aws[0]
            .needs_endorsement_keys
    );
    assert_refused("    tpm:\n", 6, "");
    assert_refused("    tpm: true\n", 6, "required");
    assert_refused("    boot: {drop_certificates: true}\n", 6, "no effect with `tpm: off`");
    assert_refused(
        "    tpm: off\n    endorsement: {trust: [first_use]}\n",
        7,
        "no effect with `tpm: off`",
    );
    for (line, words) in [
        ("endorsement: {trust: [cloud]}", "reports no endorsement keys"),
        ("endorsement: {trust: [manufacturer]}", "or neither"),
        ("endorsement: {roots: roots.pem}", "or neither"),
        ("endorsement: {trust: [manufacturer], roots: roots.pem}", "/srv/np/roots.pem"),
        ("boot: {policy: }", ""),
        ("boot:", ""),
        ("boot: {}", "is empty"),
        ("boot: {drop_certificates: true}", "without a `kubernetes` section"),
    ] {
        assert_refused(&format!("    tpm: required\n    {line}\n"), 7, words);
    }
}
