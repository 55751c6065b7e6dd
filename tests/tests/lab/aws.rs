//! These tests run against moto, which checks every signature and permission.

use nodeproof_evidence::aws::Signer;
use nodeproof_protocol::Evidence;
use nodeproof_tests::lab::{ACCOUNT, Credentials, Imds, Lab, Moto, Openssl, REGION};
use nodeproof_tests::{Caller, Host, Run, Site, reason_of};

const PERMISSIONS: [&str; 2] = ["ec2:DescribeInstances", "iam:GetInstanceProfile"];
const PROFILE: &str = "IamInstanceProfile.Name=nodes";
const TAGGED: &str = "TagSpecification.1.ResourceType=instance&TagSpecification.1.Tag.1.Key=team&TagSpecification.1.Tag.1.Value=a";

fn set_up(conditions: &str) -> (Lab, Moto, Site) {
    let (lab, moto) = (Lab::new(), Moto::start());
    let mut site = Site::init(&lab.host("198.18.0.5"), "");
    moto.serve_site(&mut site, &PERMISSIONS, conditions);
    (lab, moto, site)
}

/// Returns the evidence that any process on the instance can produce for the session of `caller`.
async fn evidence(instance: &Imds, host: &Host, caller: &Caller) -> Evidence {
    let metadata = vec![instance.endpoint(host)];
    let machine = nodeproof_agent::Machine::Aws { metadata, signer: Signer::Instance };
    machine.evidence(&caller.welcome, caller.binding()).await.unwrap()
}

#[test]
fn a_pod_with_the_node_s_credentials_and_a_secondary_address_is_refused() {
    let (lab, moto, site) = set_up("instance_profile: nodes");
    let (host, pod_host) = (lab.host("198.18.0.11"), lab.host("198.18.0.111"));
    let (instance, _verifier) = (moto.launch(&host, PROFILE), site.serve());
    let interface = moto.describe(&instance, "networkInterfaceId");
    moto.ec2(&format!(
        "AssignPrivateIpAddresses&NetworkInterfaceId={interface}&PrivateIpAddress.1=198.18.0.111"
    ));
    assert!(moto.ec2("DescribeInstances").contains("198.18.0.111"));
    // kube-proxy adds such a rule for a NodePort Service that leads to the pod.
    host.nft("table ip lab { chain c { type nat hook prerouting priority -100; tcp dport 30000-32767 dnat to 198.18.0.111:3987; }; }");

    let (node, pod) = (instance.machine(&site, &host), instance.machine(&site, &pod_host));
    pod.join().fails(3, "callback_unreachable");
    let record = site.refusal("callback_unreachable", "198.18.0.11:3987");
    assert_eq!(record["evidence"], "instance credentials", "its evidence was good");
    assert!(record["source"].as_str().unwrap().starts_with("198.18.0.111:"));
    site.assert_nobody_joined();

    node.join().assert_success();
    assert!(!node.certified_names().contains(&"198.18.0.111".into()));
    pod.join().fails(3, "callback_unreachable");
    // A pod with hostNetwork can answer the callback, but the node registered first.
    instance.machine(&site, &host).join().fails(1, "identity_conflict");

    // The node's disk is cloned to another instance, which reads its own metadata or the node's.
    let elsewhere = lab.host("198.18.0.66");
    let (outside, mut clone) = (moto.launch(&elsewhere, ""), instance.machine(&site, &elsewhere));
    clone.clone_disk_from(&node);
    clone.renew().fails(3, "callback_unreachable");
    clone.claim = outside.machine(&site, &elsewhere).claim;
    clone.join().fails(3, "no_group");
    assert_eq!(site.records("joined").len(), 1);
}

#[tokio::test]
async fn evidence_is_good_only_for_its_own_instance_session_and_secret() {
    let (lab, moto, site) = set_up("instance_profile: nodes");
    let (host, other_host) = (lab.host("198.18.0.11"), lab.host("198.18.0.12"));
    let (instance, other) = (moto.launch(&host, PROFILE), moto.launch(&other_host, PROFILE));
    let verifier = site.serve();
    let real = moto.assume("aws:ec2-instance", &instance.instance_id);
    let guessed =
        Imds::start(&instance.instance_id, &Credentials { secret: "guess".into(), ..real.clone() });
    let genuine = Imds::start(&instance.instance_id, &real);

    // Each caller could answer the callback, so only its evidence can get it refused.
    let _on_the_node = host.visit();
    let hello = async || Caller::hello(&site, &instance.claim()).await;
    let (mut honest, mut relay) = (hello().await, hello().await);
    let forwarded = evidence(&genuine, &host, &honest).await;
    assert_eq!(reason_of(relay.claim(&host, forwarded).await), "evidence_invalid");
    site.refusal("evidence_invalid", "SignatureDoesNotMatch");
    let own = evidence(&genuine, &host, &honest).await;
    honest.claim(&host, own).await.unwrap();

    for (source, detail) in [(&guessed, "SignatureDoesNotMatch"), (&other, &*other.claim())] {
        let mut caller = hello().await;
        let wrong = evidence(source, &host, &caller).await;
        assert_eq!(reason_of(caller.claim(&host, wrong).await), "evidence_invalid");
        site.refusal("evidence_invalid", detail);
    }
    assert_eq!(
        reason_of(hello().await.claim(&host, Evidence::Inventory).await),
        "evidence_invalid"
    );
    site.assert_nobody_joined();

    let written = verifier.log() + &site.audit_text();
    assert!(!written.contains(&real.token[..40]) && !written.contains(&real.secret));
}

#[test]
fn a_machine_in_the_account_must_meet_every_condition_of_a_group() {
    let role = format!("role: 'arn:aws:iam::{ACCOUNT}:role/platform/nodes/worker'");
    let (lab, mut moto, site) =
        set_up(&format!("{role}, tags: {{team: a}}, image: {}", Moto::IMAGE));
    let (_verifier, both) = (site.serve(), format!("{PROFILE}&{TAGGED}"));
    let join = |moto: &Moto, last: u8, more: &str| {
        let host = lab.host(&format!("198.18.0.{last}"));
        moto.launch(&host, more).machine(&site, &host).join()
    };
    join(&moto, 11, &both).assert_success();
    for (last, more, detail) in [(12, TAGGED, "wants role"), (13, PROFILE, "wants tag:team")] {
        let told = join(&moto, last, more).fails(3, "no_group");
        assert!(!told.contains("wants"), "the policy is for the log only");
        site.refusal("no_group", detail);
    }
    moto.new_network();
    join(&moto, 14, &both).fails(3, "no_group");
    site.refusal("no_group", "wants vpc");
}

#[test]
fn a_stopped_or_terminated_instance_cannot_join_or_renew() {
    let (lab, moto, site) = set_up("instance_profile: nodes, node_name: private_dns_name");
    let host = lab.host("198.18.0.11");
    let (instance, _verifier) = (moto.launch(&host, PROFILE), site.serve());
    let (node, id) = (instance.machine(&site, &host), &instance.instance_id);
    moto.ec2(&format!("StopInstances&InstanceId.1={id}"));
    node.join().fails(3, "instance_not_running");
    site.assert_nobody_joined();

    moto.ec2(&format!("StartInstances&InstanceId.1={id}"));
    node.join().assert_success();
    assert_eq!(node.status()["node"]["name"], moto.describe(&instance, "privateDnsName"));
    moto.ec2(&format!("TerminateInstances&InstanceId.1={id}"));
    node.renew().fails(3, "instance_not_running");
}

#[test]
fn a_role_s_credentials_count_only_where_a_group_says_so_and_may_be_late() {
    let (lab, moto, site) = set_up("role: worker");
    let host = lab.host("198.18.0.11");
    let (instance, verifier) = (moto.launch(&host, PROFILE), site.serve());
    let mut node = instance.machine(&site, &host);
    node.claim += " --aws-credentials role";

    let mut agent = node.join_with_retries().start();
    agent.wait_for("role may be late, or missing");
    assert_eq!(site.records("refused").len(), 0);
    instance.set_role("worker", &moto.assume("worker", &instance.instance_id));
    agent.wait().fails(1, "evidence_invalid");
    site.refusal("evidence_invalid", "does not accept");

    verifier.stop().assert_success();
    site.edit("nodeproof.yaml", "role: worker", "role: worker, accept_role_credentials: true");
    let _verifier = site.serve();
    node.join().assert_success();
    // Whoever may assume a role picks the session's name.
    instance.set_role("other", &moto.assume("other", &instance.instance_id));
    node.renew().fails(1, "evidence_invalid");
}

#[test]
fn with_the_region_s_certificate_a_bad_document_is_refused_by_name() {
    let ((lab, moto, site), ssl) = (set_up("instance_profile: nodes"), Openssl::default());
    assert!(
        site.run("check")
            .assert_success()
            .contains(&format!("{REGION} has no identity_certificate"))
    );
    ssl.region("ours");
    ssl.region("another");
    site.configure(&format!("    identity_certificate: {}\n", ssl.path("ours.crt")));
    let host = lab.host("198.18.0.11");
    let (instance, _verifier) = (moto.launch(&host, PROFILE), site.serve());
    let (node, document) = (instance.machine(&site, &host), instance.get(Imds::DOCUMENT));

    node.join().fails(1, "evidence_invalid");
    site.refusal("evidence_invalid", &format!("document for {REGION} is missing"));
    instance.set(Imds::SIGNED_DOCUMENT, &ssl.sign_document("another", &document));
    node.join().fails(1, "evidence_invalid");
    site.refusal("evidence_invalid", &format!("document for {REGION} is not signed by"));
    instance.set(Imds::SIGNED_DOCUMENT, &ssl.sign_document("ours", &document));
    node.join().assert_success();
}

#[test]
fn check_names_a_missing_permission_and_an_assumed_role_can_supply_it() {
    let (lab, moto) = (Lab::new(), Moto::start());
    let mut site = Site::init(&lab.host("198.18.0.5"), "");
    moto.serve_site(&mut site, &["sts:AssumeRole"], "role: worker");
    site.run("check").fails(1, "allow ec2:DescribeInstances for the verifier");
    let host = lab.host("198.18.0.11");
    let (instance, verifier) = (moto.launch(&host, PROFILE), site.serve());
    instance.machine(&site, &host).join().fails(3, "cloud_unavailable");
    verifier.stop().assert_success();

    site.configure(&format!("    assume_role: arn:aws:iam::{ACCOUNT}:role/other\n"));
    moto.allow("Role", "other", &PERMISSIONS[..1]);
    // moto words this refusal in a way that the SDK cannot read, so only the call is named.
    site.run("check").fails(1, "iam:GetInstanceProfile");
    moto.allow("Role", "other", &PERMISSIONS);
    site.run("check").assert_success();
    let _verifier = site.serve();
    instance.machine(&site, &host).join().assert_success();
}
