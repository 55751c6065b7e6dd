//! These tests check what goes into user-data, and what never does.

use nodeproof_tests::{Machine, Run, Site, Subnet};

use crate::World;

const AGENT: &str = "--agent-url https://example.com/agent --agent-sha256 \
                     ABABABABABABABABABABABABABABABABABABABABABABABABABABABABABABABAB";

#[test]
fn its_flags_make_a_join_and_it_holds_no_key() {
    let World { site, worker, .. } = &World::start();
    let made = site.run(&format!("userdata --json {AGENT}")).json();
    let (flags, text) = (made["join_flags"].as_str().unwrap(), made["user_data"].as_str().unwrap());
    assert!(text.contains(flags) && text.contains(&"ab".repeat(32)));
    assert!(!text.contains("BEGIN"));
    let own = format!("--node-name worker-1 --address {} --timeout 0", worker.host.address);
    worker.agent(&format!("join {flags} {own}")).run().assert_success();
    assert!(worker.path(Machine::KUBECONFIG).exists());

    site.prepend("kubernetes: {}");
    site.configure_workers("allowed_labels: team=.*");
    assert!(
        site.run(&format!("userdata {AGENT} --label team=a"))
            .assert_success()
            .contains(" --label team=a")
    );
}

#[test]
fn the_group_sets_the_provider_and_the_tpm_flags() {
    let site = Site::init(&Subnet::fresh().host(1), "");
    site.configure(
        "  - {name: ec2, tpm: required, endorsement: {holds_identity_key: true}, \
         aws: {account: '111122223333', region: eu-west-1, vpc: vpc-1, image: ami-1}}\n",
    );
    let flags =
        site.run(&format!("userdata --json {AGENT} --group ec2")).json()["join_flags"].to_string();
    assert!(
        flags.contains("--provider aws ") && flags.ends_with("--tpm --tpm-identity\""),
        "{flags}"
    );
    site.run(&format!("userdata {AGENT}")).fails(2, "one of: workers, ec2");

    let attests = |more: &str| site.run(&format!("userdata --json {AGENT} --group workers {more}"));
    attests("--tpm").fails(2, "tpm: optional");
    site.configure_workers("tpm: optional");
    let has_flag = |more| attests(more).json()["join_flags"].to_string().contains("--tpm");
    assert_eq!(["", "--tpm"].map(has_flag), [false, true]);
}

#[test]
fn what_would_leak_or_could_not_join_is_refused() {
    let site = Site::init(&Subnet::fresh().host(1), "");
    for url in
        ["https://a:b@example.com/agent", "https://a@example.com/", "https://example.com/?sig=1"]
    {
        site.run(&format!("userdata --agent-url {url} --agent /dev/null"))
            .fails(2, "no login and no query");
    }
    site.run("userdata --agent-url ftp://example.com/ --agent /dev/null").fails(2, "https://HOST");
    site.run("userdata --agent-url http://example.com/ --agent /absent").fails(2, "/absent");
    site.run("userdata --agent-url http://example.com/ --agent /dev/null")
        .fails(2, "agent's binary");
    site.run("userdata --agent-url http://example.com/").fails(2, "--agent-sha256");
    site.run(&format!("userdata {AGENT} --metadata-endpoint 198.18.0.1")).fails(2, "in a cloud");
    site.run(&format!("userdata {AGENT} --kubeadm")).fails(2, "issuer: token");
    site.run(&format!("userdata {AGENT} --label team=a")).fails(2, "allowed_labels");
    site.edit("nodeproof.yaml", "\nadvertise:", "\n# advertise:");
    site.run(&format!("userdata {AGENT}")).fails(2, "set `advertise`");
}
