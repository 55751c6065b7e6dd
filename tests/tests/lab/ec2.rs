//! These tests use the fake EC2, for behavior of the real EC2 that moto lacks.

use axum::Router;
use axum::response::Redirect;
use jiff::SignedDuration;
use nodeproof_protocol::{AwsEvidence, Evidence};
use nodeproof_tests::lab::{
    ACCOUNT, FakeAws, FakeInstance, HUB, Imds, Lab, Nic, Openssl, REGION, Web,
};
use nodeproof_tests::{Caller, Host, Machine, Run, Site, wait_until};

const BY_DNS_NAME: &str = "node_name: private_dns_name";

/// The world has one running instance, and a verifier that has not started yet.
struct World {
    lab: Lab,
    aws: FakeAws,
    site: Site,
    host: Host,
    instance: Imds,
    node: Machine,
}

impl World {
    fn new(group_keys: &str) -> Self {
        Self::at("198.18.0.5 fd00::5", "198.18.0.11 fd00::11", group_keys)
    }

    fn at(verifier: &str, node: &str, group_keys: &str) -> Self {
        let (lab, aws) = (Lab::new(), FakeAws::start());
        let (mut site, host) = (Site::init(&lab.host(verifier), ""), lab.host(node));
        aws.serve_site(&mut site, group_keys);
        let instance = aws.launch(1, FakeInstance::at(host.address));
        let node = instance.machine(&site, &host);
        Self { lab, aws, site, host, instance, node }
    }
}

fn list(texts: &str) -> Vec<String> {
    texts.split(' ').map(String::from).collect()
}

#[test]
fn an_instance_that_ec2_learns_of_bit_by_bit_ends_in_a_join() {
    let World { aws, site, instance, node, .. } = &World::new(BY_DNS_NAME);
    let whole = aws.state().instances.remove(&instance.instance_id).unwrap();
    let (_verifier, mut agent) = (site.serve(), node.join_with_retries().start());
    let report = |so_far| drop(aws.state().instances.insert(instance.instance_id.clone(), so_far));

    agent.wait_for("instance_not_found");
    report(FakeInstance { state: "pending", ..whole.clone() });
    agent.wait_for("instance_not_running");
    report(FakeInstance { private_dns_name: String::new(), ..whole.clone() });
    agent.wait_for("instance_incomplete");
    site.assert_nobody_joined();
    report(whole);
    assert!(agent.wait().assert_success().contains("as ip-198-18-0-11.eu-west-1.compute.internal"));
}

#[test]
fn throttling_ends_in_a_join_with_one_call_for_each_try() {
    let World { aws, site, node, .. } = &World::new("");
    aws.state().throttling = true;
    let (_verifier, agent) = (site.serve(), node.join_with_retries().start());
    wait_until("it was throttled twice", || site.records("refused").len() >= 2);
    aws.state().throttling = false;
    assert!(agent.wait().assert_success().contains("rate_limited"));
    assert_eq!(aws.state().batches.len(), site.records("refused").len() + 1);
}

#[test]
fn only_device_0_s_primary_address_is_called_in_whatever_order_ec2_lists_them() {
    let World { lab, aws, site, instance, node, .. } = &World::new("");
    aws.edit(instance, |instance| {
        let (ipv4, prefixes) = (list("198.18.0.11 198.18.0.101"), list("198.18.1.0/28"));
        let first = Nic { ipv4, prefixes, ..Nic::default() };
        let others =
            ["198.18.0.102", "198.18.0.103"].map(|ip| Nic { ipv4: list(ip), ..Nic::default() });
        instance.interfaces = [first].into_iter().chain(others).collect();
    });
    let pods =
        instance.machine(site, &lab.host("198.18.0.101 198.18.0.102 198.18.0.103 198.18.1.1"));
    let _verifier = site.serve();
    for _ in 0..8 {
        pods.join().fails(3, "callback_unreachable");
    }
    node.join().assert_success();
    for _ in 0..8 {
        node.renew().assert_success();
    }
    assert_eq!(node.certified_names()[2..], ["198.18.0.11"]);
}

#[test]
fn an_ipv6_only_instance_joins_an_ipv6_only_verifier() {
    let World { aws, site, instance, node, .. } = &World::at("fd00::5", "fd00::11", "");
    aws.edit(instance, |instance| instance.interfaces[0].ipv6.push("fd00::101".into()));
    let _verifier = site.serve();
    node.join().fails(3, "instance_incomplete");

    aws.edit(instance, |instance| instance.interfaces[0].primary_ipv6 = Some("fd00::11".into()));
    node.join().assert_success();
    assert_eq!(site.records("joined")[0]["callback"], "[fd00::11]:3987");
    assert!(node.read(Machine::KUBECONFIG).contains("https://[fd00::5]:6443"));
    assert!(site.join_command.contains("--server '[fd00::5]:3988'"));
}

#[test]
fn a_dual_stack_node_gets_both_addresses_in_its_group_s_order() {
    let World { aws, site, instance, node, .. } = &World::new("");
    aws.edit(instance, |instance| instance.interfaces[0].ipv6 = list("fd00::11"));
    site.configure_ec2_group("ip_families: [ipv6, ipv4]");
    let _verifier = site.serve();
    node.join().assert_success();
    assert_eq!(site.records("joined")[0]["callback"], "[fd00::11]:3987");
    assert!(node.read(Machine::ENVIRONMENT).contains("--node-ip=fd00::11,198.18.0.11 "));
    assert_eq!(node.certified_names()[2..], ["198.18.0.11", "fd00::11"]);
}

#[test]
fn an_address_from_ec2_that_is_the_verifier_s_own_loopback_is_not_dialled() {
    let World { aws, site, instance, node, .. } = &World::new("");
    aws.edit(instance, |instance| instance.interfaces[0].ipv4 = list("127.0.0.1"));
    let _verifier = site.serve();
    node.join().fails(3, "callback_unreachable");
    assert!(site.refusal("callback_unreachable", "a loopback address")["callback"].is_null());
}

#[test]
fn a_node_keeps_its_name_from_a_custom_domain_when_that_changes() {
    let World { aws, site, instance, node, .. } = &World::new(BY_DNS_NAME);
    aws.edit(instance, |instance| instance.private_dns_name = "ip-198-18-0-11.Corp.Example".into());
    let _verifier = site.serve();
    node.join().assert_success();
    aws.edit(instance, |instance| instance.private_dns_name = "ip-198-18-0-11.ec2.internal".into());
    node.renew().assert_success();
    assert_eq!(node.status()["node"]["name"], "ip-198-18-0-11.corp.example");
    assert!(site.records("joined")[1]["findings"][0].as_str().unwrap().contains("ec2.internal"));
}

#[test]
fn a_reused_address_s_name_passes_on_only_when_the_old_instance_is_gone() {
    let World { aws, site, host, instance: old, node, .. } = &World::new(BY_DNS_NAME);
    let verifier = site.serve();
    node.join().assert_success();
    let new = aws.launch(2, FakeInstance::at(host.address));
    let successor = new.machine(site, host);
    for state in ["stopped", "shutting-down"] {
        aws.edit(old, |old| old.state = state);
        successor.join().fails(3, "name_taken");
    }
    let unlisted = aws.state().instances.remove(&old.instance_id).unwrap();
    successor.join().fails(3, "name_taken");

    aws.state()
        .instances
        .insert(old.instance_id.clone(), FakeInstance { state: "terminated", ..unlisted });
    successor.join().assert_success();
    assert_eq!(site.records("admitted")[1]["replaces"], old.claim());
    assert!(verifier.log().contains("kubectl delete node ip-198-18-0-11."));
    let nodes = site.ledger();
    assert_eq!([&nodes[0]["state"], &nodes[1]["state"]], ["not_joined", "joined"]);
}

#[test]
fn a_cloud_instance_cannot_take_an_inventory_machine_s_name() {
    let World { lab, aws, site, instance, node, .. } = &World::new(BY_DNS_NAME);
    let (metal, _verifier) = (site.list("worker-1", &lab.host("198.18.0.12")), site.serve());
    metal.join().assert_success();
    aws.edit(instance, |instance| instance.private_dns_name = "worker-1".into());
    node.join().fails(3, "name_taken");
}

#[test]
fn an_old_instance_that_never_joined_needs_an_operator_and_then_renews_alone() {
    let World { aws, site, instance, node, .. } = &World::new("");
    aws.edit(instance, |instance| instance.launched -= SignedDuration::from_mins(61));
    let _verifier = site.serve();
    node.join().fails(3, &format!("nodeproof nodes enroll {}", instance.claim()));
    site.refusal("window_closed", "has closed");
    site.run(&format!("nodes enroll {}", instance.instance_id)).assert_success();
    node.join().assert_success();
    node.renew().assert_success();
}

#[test]
fn a_stop_and_a_start_open_the_window_again_only_in_an_auto_scaling_group() {
    let World { aws, site, instance, node, .. } = &World::new("");
    site.edit("nodeproof.yaml", "auto_scaling_group: workers,", "every_instance_in_vpc: true,");
    let first_launch = jiff::Timestamp::now() - SignedDuration::from_mins(61);
    aws.edit(instance, |instance| instance.interfaces[0].attached = Some(first_launch));
    let _verifier = site.serve();
    aws.edit(instance, |instance| instance.is_in_a_group = false);
    node.join().fails(3, "window_closed");
    aws.edit(instance, |instance| instance.is_in_a_group = true);
    node.join().assert_success();
}

#[test]
fn an_instance_in_a_warm_pool_waits_until_it_is_in_service() {
    let World { site, instance, node, .. } = &World::new("");
    instance.set(Imds::LIFECYCLE, "Warmed:Stopped");
    let (_verifier, join) = (site.serve(), format!("join {} --timeout 8s", node.join_flags()));
    let agent = node.agent(&join).start();
    wait_until("it has outlasted its timeout", || {
        agent.log().matches("in a warm pool").count() > 2
    });
    site.assert_nobody_joined();
    instance.set(Imds::LIFECYCLE, "InService");
    assert!(agent.wait().assert_success().contains("Joined"));
}

#[test]
fn an_instance_s_public_name_and_address_are_certified_too() {
    let World { aws, site, instance, node, .. } = &World::new("");
    aws.edit(instance, |instance| instance.public = ("ec2.example", "198.18.7.7"));
    let _verifier = site.serve();
    node.join().assert_success();
    let names = node.certified_names();
    assert!(list("ec2.example 198.18.7.7").iter().all(|name| names.contains(name)), "{names:?}");
}

#[tokio::test]
async fn the_agent_is_told_the_sts_host_and_region_that_the_verifier_uses() {
    let World { aws, site, instance, node, .. } = &World::new("");
    site.configure("    sts_signing_region: us-east-1\n");
    let _verifier = site.serve();
    node.join().assert_success();
    let told = Caller::hello(site, &instance.claim()).await.welcome.sts.unwrap();
    assert_eq!(told.signing_region.as_str(), "us-east-1");
    assert_eq!(aws.state().signed_for, (told.host, "us-east-1".into()));
}

#[test]
fn with_the_region_s_certificate_bad_evidence_costs_no_call() {
    let (World { aws, site, instance, node, .. }, ssl) = (&World::new(""), Openssl::default());
    ssl.region("ours");
    site.configure(&format!("    identity_certificate: {}\n", ssl.path("ours.crt")));
    let of_another = instance.get(Imds::DOCUMENT).replace(&instance.instance_id, "i-00000002");
    instance.set(Imds::SIGNED_DOCUMENT, &ssl.sign_document("ours", &of_another));
    let _verifier = site.serve();
    node.join().fails(1, "evidence_invalid");
    let state = aws.state();
    assert_eq!((state.sts_calls, state.batches.len()), (0, 0));
}

#[tokio::test]
async fn joins_that_wait_together_share_calls_of_at_most_200_ids() {
    const FLEET: usize = 230;
    let World { aws, site, host, .. } = &World::new("");
    host.ip("route add local 198.18.8.0/24 dev lo");
    let (_verifier, _on_the_fleet) = (site.serve(), host.visit());
    aws.state().stalled = true;

    let mut joins = tokio::task::JoinSet::new();
    for number in 1..=FLEET as u8 {
        let mut at = host.clone();
        at.address = [198, 18, 8, number].into();
        let (id, credentials) = FakeAws::identity(number.into());
        let mut caller = Caller::hello(site, &format!("aws/{ACCOUNT}/{REGION}/{id}")).await;
        aws.state().instances.insert(id, FakeInstance::at(at.address));
        let (access_key_id, signature) = (credentials.access_key_id, "0".repeat(64));
        let evidence = AwsEvidence {
            access_key_id,
            session_token: credentials.token,
            signature,
            document: None,
        };
        joins.spawn(async move {
            let node = caller.claim(&at, Evidence::Aws(evidence)).await?;
            caller.finish(&node).await
        });
    }
    let all_waiting = async {
        while aws.state().sts_calls < FLEET {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(60), all_waiting).await.unwrap();
    aws.state().stalled = false;

    for result in joins.join_all().await {
        result.unwrap();
    }
    let batches = aws.state().batches.clone();
    assert!(batches.iter().max() == Some(&200) && batches.len() < 10, "{batches:?}");
}

#[test]
fn a_redirect_from_sts_is_not_followed() {
    let World { aws, site, node, .. } = &World::new("");
    let config = site.read("nodeproof.yaml");
    let sts = config.lines().find_map(|line| line.trim().strip_prefix("sts_endpoint: ")).unwrap();
    let redirect = Redirect::temporary(sts);
    let detour = Web::serve(Router::new().fallback(async move || redirect));
    let endpoint = format!("sts_endpoint: http://{HUB}:{}", detour.port);
    site.edit("nodeproof.yaml", &format!("sts_endpoint: {sts}"), &endpoint);
    let _verifier = site.serve();
    node.join().fails(3, "cloud_unavailable");
    site.refusal("cloud_unavailable", "307");
    assert_eq!(aws.state().sts_calls, 0);
}
