//! These tests run the Terraform module and the smoke test against moto.

use nodeproof_tests::lab::release::source;
use nodeproof_tests::lab::{ACCOUNT, HUB, Lab, Moto, REGION, text_of};
use nodeproof_tests::{Host, Run, binary};
use serde_json::json;

#[test]
fn the_smoke_test_fails_until_the_terraform_module_is_applied() {
    let (lab, mut moto, directory) = (Lab::new(), Moto::start(), tempfile::tempdir().unwrap());
    let host = lab.host("198.18.0.5");
    let instance = moto.launch(&host, "");
    for (path, value) in [
        ("mac", "02"),
        ("instance-id", &instance.instance_id),
        ("placement/region", REGION),
        ("network/interfaces/macs/02/owner-id", ACCOUNT),
        ("network/interfaces/macs/02/vpc-id", &moto.vpc),
    ] {
        instance.set(&format!("meta-data/{path}"), value);
    }
    instance.set_role("other", &moto.assume("other", &instance.instance_id));
    let (metadata, programs) = (instance.endpoint(&host), binary("nodeproof").with_file_name(""));
    let smoke_test = || {
        let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
        let mut script = host.command(source("deploy/aws/smoke-test"));
        script.env("PATH", path).env("METADATA", metadata.to_string()).env("ENDPOINT", Moto::url());
        script.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", format!("http://{metadata}"));
        script.env_remove("AWS_EC2_METADATA_DISABLED").run()
    };
    smoke_test().fails(1, "ec2:DescribeInstances");

    let group = |name| {
        let create =
            format!("CreateSecurityGroup&GroupName={name}&GroupDescription=a&VpcId={}", moto.vpc);
        text_of("groupId", &moto.ec2(&create))
    };
    let (control, nodes) = (group("control"), group("nodes"));
    let root = json!({
        "provider": { "aws": { "region": REGION, "access_key": "a", "secret_key": "a", "skip_metadata_api_check": true } },
        "module": { "nodeproof": {
            "source": source("deploy/aws"), "control_plane_role": "other",
            "control_plane_security_group": control, "node_security_group": nodes,
        } },
    });
    std::fs::write(directory.path().join("main.tf.json"), root.to_string()).unwrap();
    let plugins = std::env::var("NODEPROOF_TERRAFORM_PLUGINS").expect("run the lab with tests/run");
    let installed = format!("dev_overrides {{ \"hashicorp/aws\" = {plugins:?} }}");
    std::fs::write(directory.path().join("rc"), format!("provider_installation {{ {installed} }}"))
        .unwrap();
    let tofu = |words: &str| {
        let mut tofu = Host::here(HUB.into()).command("tofu");
        tofu.env("TF_CLI_CONFIG_FILE", "rc").env("AWS_EC2_METADATA_DISABLED", "true");
        tofu.current_dir(directory.path())
            .env("AWS_ENDPOINT_URL", Moto::url())
            .words(words)
            .run()
            .assert_success()
    };
    moto.check_callers(false);
    tofu(&format!("fmt -check {}", source("deploy/aws").display()));
    tofu("get");
    tofu("apply -auto-approve");
    moto.check_callers(true);

    for (group, port, from) in [(&control, "3988", &nodes), (&nodes, "3987", &control)] {
        let described = moto.ec2(&format!("DescribeSecurityGroups&GroupId.1={group}"));
        let inbound = described.split("<ipPermissions>").nth(1).unwrap();
        assert_eq!(
            ["fromPort", "toPort", "groupId"].map(|name| text_of(name, inbound)),
            [port, port, from]
        );
    }
    let policy = moto.iam("GetRolePolicy&RoleName=other&PolicyName=nodeproof");
    assert_eq!(policy.matches("Action").count(), 1, "{policy}");
    assert!(smoke_test().assert_success().ends_with("PASSED\n"));
}
