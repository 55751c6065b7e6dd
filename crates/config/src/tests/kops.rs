use super::*;

const KUBERNETES: &str = "kubernetes: {}\n";
const HOSTS: &str = "  - name: hosts\n    kops_hosts: true\n";

fn on_aws(more: &str, keys: &str) -> String {
    format!("{AWS_GROUP}{AWS_SCOPE}{more}kops: {{ pki: pki, certificates: [kubelet], {keys} }}\n")
}

#[track_caller]
fn assert_says(more: &str, words: &str) {
    let message = parse(&format!("{SMALLEST}{more}")).err().expect(more).to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn the_kops_listener_is_off_unless_configured() {
    assert!(with(KUBERNETES).kops.is_none());
    let kops = with(&on_aws(KUBERNETES, "groups: ec2, roles: a, state: s3://b/c/")).kops.unwrap();
    assert_eq!((kops.listen.to_string(), kops.hold), ("[::]:3979".into(), SECOND * 11));
    assert!(matches!(kops.state, Some(Place::S3(path)) if path == "b/c"));
}

#[test]
fn a_kops_section_that_would_strand_nodes_is_refused() {
    let good = "groups: ec2, roles: a, state: b";
    for (keys, words) in [
        ("groups: ec2, state: b", "kops.roles"),
        ("groups: ec2, roles: a", "set kops.state"),
        ("groups: ec3, roles: a, state: b", "no group is called"),
        ("groups: workers, state: b", "kops_hosts: true"),
        ("groups: ec2, roles: a, state: 'gs://b'", "Copy any other store"),
        ("groups: ec2, roles: a, state: 's3://b/c?d'", "only letters"),
        (&format!("{good}, listen: '[::]:3988'"), "a port of its own"),
        (&format!("{good}, controller: '127.0.0.1:3979'"), "the port of kops.listen"),
        (&format!("{good}, hold: 13s"), "kops.hold"),
        (&format!("{good}, s3_endpoint: 'http://198.18.0.1'"), "insecure_http"),
    ] {
        assert_says(&on_aws(KUBERNETES, keys), words);
    }
    assert_says(&on_aws("", good), "needs a `kubernetes` section");
    assert_says(&on_aws(&format!("{KUBERNETES}callback: {{ port: 987 }}\n"), good), "port 3987");
    assert_says(
        &on_aws(KUBERNETES, good).replace("[kubelet]", "[kube-proxy]"),
        "must have kubelet",
    );
}

#[test]
fn hosts_need_kops_controller_and_no_enforcing_webhooks() {
    let kops = "kops: { pki: pki, certificates: [kubelet], groups: hosts";
    let passed_on = format!("{kops}, controller: 127.0.0.1 }}\n");
    assert!(with(&format!("{HOSTS}{KUBERNETES}{passed_on}")).kops.is_some());
    assert_says(HOSTS, "must be in kops.groups");
    assert_says(&format!("{HOSTS}{KUBERNETES}{kops}, state: a }}\n"), "set kops.controller");
    assert_says(&format!("{HOSTS}kubernetes: {{ webhooks: {{}} }}\n{passed_on}"), "mode: audit");
}
