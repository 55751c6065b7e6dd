//! Tests the certificate signing requests that a kubelet sends to Kubernetes.

use std::time::Duration;

use jiff::SignedDuration;
use nodeproof_decision::*;
use rcgen::{CertificateParams, KeyUsagePurpose, SanType};

use crate::chip::Attesting;
use crate::world::*;

fn request(requester: Requester, usage: Usage, parameters: CertificateParams) -> SigningRequest {
    let der = parameters.serialize_request(&new_key()).unwrap().der().to_vec();
    let purposes = vec!["digital signature".into(), usage.purpose().into()];
    SigningRequest { uid: "uid-1".into(), requester, usage, der, purposes, lifetime: Some(WEEK) }
}

pub fn token(id: &str, group: &str) -> Requester {
    Requester {
        user: format!("system:bootstrap:{id}"),
        groups: vec![group.into()],
        ..Requester::default()
    }
}

pub fn joined() -> World {
    let mut world = World::new();
    let mut owner = world.owner_as(ME);
    owner.record.token =
        Some(Token { id: "abcdef".into(), expires_at: world.now + SignedDuration::from_secs(60) });
    (world.owner, world.kubelets_renew) = (Some(owner), true);
    world
}

impl World {
    fn judge(&self, request: &SigningRequest) -> Result<Option<Approval>, Denial> {
        let found = SigningContext {
            owner: self.owner.as_ref(),
            has_node: self.has_node,
            longest: Some(WEEK),
            node_addresses: &self.node_addresses,
            runs_api_server: self.runs_api_server,
            kubelets_renew: self.kubelets_renew,
            now: self.now,
        };
        match self.policy.judge_signing(request, &found)? {
            Verdict::Managed(entitled) => entitled.confirm(self.lookup(), &self.policy).map(Some),
            Verdict::Unmanaged(approval) => Ok(Some(approval)),
            Verdict::LeaveAlone => Ok(None),
        }
    }

    fn verdict(&self, request: &SigningRequest) -> &'static str {
        self.judge(request)
            .map_or_else(|denial| denial.code(), |approval| approval.map_or("left", |_| "approved"))
    }

    pub fn client(&self, requester: Requester, name: &str) -> SigningRequest {
        request(
            requester,
            Usage::Client,
            parameters(&format!("O=system:nodes/CN=system:node:{name}"), &[]),
        )
    }

    pub fn serving(&self, names: &[&str]) -> SigningRequest {
        request(self.kubelet("node-a", 1), Usage::Serving, parameters(SUBJECT, names))
    }
}

#[test]
fn any_subset_of_what_the_cloud_reports_is_approved_and_nothing_more() {
    let world = joined();
    let all = ["node-a", "node-a.internal", "198.18.0.11", "fd00::11", "198.18.9.9"];
    for subset in 1..32_u8 {
        let names: Vec<_> = (0..5).filter(|n| subset >> n & 1 == 1).map(|n| all[n]).collect();
        assert_eq!(world.verdict(&world.serving(&names)), "approved");
    }
    for extra in ["198.18.0.200", "node-b", "*.internal", "kubernetes.default"] {
        let denial = world.judge(&world.serving(&["node-a", extra])).err().unwrap();
        assert_eq!(denial, Denial::UnverifiedAddress { address: extra.into() });
        assert!(denial.to_string().contains("extra_addresses"));
    }
}

#[test]
fn a_request_that_is_not_exactly_a_kubelet_s_is_denied() {
    let world = joined();
    let client = |parameters| request(world.kubelet("node-a", 1), Usage::Client, parameters);
    let serving = |change: fn(&mut CertificateParams)| {
        let mut changed = parameters(SUBJECT, &["node-a"]);
        change(&mut changed);
        request(world.kubelet("node-a", 1), Usage::Serving, changed)
    };
    let good = client(parameters(SUBJECT, &[]));
    assert_eq!(world.verdict(&good), "approved");
    assert_eq!(good.node().unwrap().as_str(), "node-a");
    let mut unsigned = good.clone();
    *unsigned.der.last_mut().unwrap() ^= 1;
    for (n, bad) in [
        unsigned,
        SigningRequest { der: vec![], ..good.clone() },
        SigningRequest {
            purposes: vec!["client auth".into(), "server auth".into()],
            ..good.clone()
        },
        client(parameters("O=system:masters/CN=system:node:node-a", &[])),
        client(parameters("O=system:nodes/O2=system:masters/CN=system:node:node-a", &[])),
        client(parameters("O=system:nodes/CN=system:node:Node-A", &[])),
        client(parameters("O=system:nodes/CN=node-a", &[])),
        client(parameters(SUBJECT, &["node-a"])),
        serving(|p| p.subject_alt_names.clear()),
        serving(|p| p.subject_alt_names.push(SanType::URI("spiffe://a".try_into().unwrap()))),
        serving(|p| p.key_usages = vec![KeyUsagePurpose::KeyCertSign]),
    ]
    .iter()
    .enumerate()
    {
        assert_eq!(world.verdict(bad), "bad_request", "case {n}");
    }
    for lifetime in [None, Some(WEEK + Duration::from_secs(1))] {
        assert_eq!(
            world.verdict(&SigningRequest { lifetime, ..good.clone() }),
            "lifetime_too_long"
        );
    }
}

#[test]
fn only_the_node_itself_asks_with_a_listed_certificate_while_it_would_be_admitted() {
    let mut world = joined();
    let admin = Requester { user: "admin".into(), ..Requester::default() };
    assert_eq!(world.verdict(&world.client(admin, "node-a")), "wrong_requester");
    assert_eq!(
        world.verdict(&world.client(world.kubelet("node-b", 1), "node-a")),
        "wrong_requester"
    );
    assert_eq!(
        world.verdict(&world.client(world.kubelet("node-a", 2), "node-a")),
        "unknown_credential"
    );

    let own = world.client(world.kubelet("node-a", 1), "node-a");
    world.instance.primary_addresses.clear();
    assert!(world.judge(&own).err().unwrap().is_retryable(), "a cloud that lags");
    world.set("pool", "admin");
    assert_eq!(world.verdict(&own), "no_group");
    world.instance.state = State::Other("stopped".into());
    assert!(!world.judge(&own).err().unwrap().is_retryable());
    world.owner.as_mut().unwrap().record.revocation = Some(world.revocation());
    assert_eq!(world.verdict(&own), "revoked");
}

#[test]
fn a_token_gets_one_client_certificate_for_its_own_node() {
    let mut world = joined();
    let ours = || token("abcdef", SigningRequest::TOKEN_GROUP);
    let first = world.client(ours(), "node-a");
    assert_eq!(
        world.verdict(&world.client(token("ghijkl", SigningRequest::TOKEN_GROUP), "node-a")),
        "unknown_token"
    );
    assert_eq!(
        world.verdict(&world.client(token("abcdef", "system:bootstrappers"), "node-a")),
        "unknown_token"
    );
    assert_eq!(
        world.verdict(&SigningRequest { requester: ours(), ..world.serving(&["node-a"]) }),
        "wrong_requester"
    );
    world.wait(60);
    assert_eq!(world.verdict(&first), "unknown_token");
    world.wait(-1);

    let spent = world.judge(&first).unwrap().unwrap().next_record().unwrap().clone();
    world.owner.as_mut().unwrap().record = spent.clone();
    assert_eq!(
        world.verdict(&SigningRequest { uid: "uid-2".into(), ..first.clone() }),
        "unknown_token"
    );
    assert_eq!(
        world.judge(&first).unwrap().unwrap().next_record(),
        None,
        "another replica finishes it"
    );

    assert_eq!(spent.clone().signed("uid-2", &world.certificate(2), world.now), None);
    let listed = spent.signed("uid-1", &world.certificate(2), world.now).unwrap();
    assert!(
        listed.approved.is_empty()
            && listed.allows_certificate(Usage::Client, world.certificate(2).fingerprint)
    );
}

#[test]
fn when_exempt_a_node_renews_only_itself_and_only_one_kind_of_token_joins() {
    let mut world = World::new();
    let own = world.client(world.kubelet("node-a", 1), "node-a");
    assert_eq!(world.verdict(&own), "not_admitted", "no Node");
    world.has_node = true;
    assert_eq!(
        (world.verdict(&own), world.verdict(&world.serving(&["node-a"]))),
        ("approved", "left")
    );
    let control_token = || token("abcdef", SigningRequest::CONTROL_PLANE_TOKEN_GROUP);
    assert_eq!(world.verdict(&world.client(control_token(), "node-a")), "unknown_token");

    world.policy.exemptions.unadopted = Unadopted::Deny;
    assert_eq!(world.verdict(&own), "not_admitted");
    assert_eq!(
        world.verdict(&world.client(world.kubelet("control-1", 1), "control-1")),
        "approved"
    );
    assert_eq!(world.verdict(&world.client(control_token(), "control-2")), "approved");
    assert_eq!(
        world.verdict(&world.client(token("abcdef", SigningRequest::TOKEN_GROUP), "control-2")),
        "unknown_token"
    );
}

#[test]
fn a_kubelet_renews_its_client_certificate_only_with_tokens_and_while_its_machine_keeps_joining() {
    let mut world = joined();
    let own = world.client(world.kubelet("node-a", 1), "node-a");
    world.kubelets_renew = false;
    assert_eq!(world.judge(&own).err(), Some(Denial::RenewsByJoin));
    assert_eq!(world.verdict(&world.serving(&["node-a"])), "approved");

    world.kubelets_renew = true;
    world.owner.as_mut().unwrap().record.registration.as_mut().unwrap().join_by =
        Some(world.now + WEEK);
    assert_eq!(world.verdict(&own), "approved");
    world.wait(86_400);
    assert_eq!(world.verdict(&own), "lifetime_too_long");
    let shorter = SigningRequest { lifetime: Some(WEEK / 7 * 6), ..own };
    assert_eq!(world.verdict(&shorter), "approved");
    world.wait(6 * 86_400 + 1);
    let denial = world.judge(&shorter).err().unwrap();
    assert!(matches!(denial, Denial::JoinOverdue { .. }) && denial.is_retryable());
}

#[test]
fn a_tpm_that_has_become_required_ends_the_renewals_of_a_node_with_none() {
    let mut world = joined();
    std::sync::Arc::get_mut(&mut world.policy.groups[1].tpm).unwrap().need = TpmNeed::Required;
    let own = world.client(world.kubelet("node-a", 1), "node-a");
    assert_eq!(world.judge(&own).err(), Some(Denial::MustAttest));
    world.owner.as_mut().unwrap().record.registration.as_mut().unwrap().tpm =
        Attesting::joined().world.record.tpm().cloned();
    assert_eq!(world.verdict(&own), "approved");
}

#[test]
fn what_a_trusted_controller_put_on_the_node_is_certified_but_never_the_api_s_name() {
    let mut world = joined();
    world.node_addresses = ["198.18.7.7", "a.example", "api.prod"].map(String::from).into();
    assert_eq!(world.verdict(&world.serving(&["node-a", "198.18.7.7", "A.example"])), "approved");
    for other in ["api.prod", "198.18.7.8"] {
        assert_eq!(world.verdict(&world.serving(&[other])), "unverified_address");
    }
    let operator = Requester { user: "system:serviceaccount:a:b".into(), ..Requester::default() };
    assert_eq!(
        world.verdict(&SigningRequest { requester: operator, ..world.serving(&["a.b"]) }),
        "left"
    );
}

#[test]
fn a_new_control_plane_host_may_use_any_token_and_is_certified_for_its_node_s_addresses() {
    let mut world = World::new();
    let first = world.client(token("abcdef", "system:bootstrappers"), "control-2");
    assert_eq!(world.verdict(&first), "unknown_token");
    world.runs_api_server = true;
    assert_eq!(world.verdict(&first), "approved");
    assert_eq!(
        world.verdict(&world.client(token("abcdef", SigningRequest::TOKEN_GROUP), "control-2")),
        "unknown_token"
    );
    world.has_node = true;
    assert_eq!(world.verdict(&first), "unknown_token");

    let subject = "O=system:nodes/CN=system:node:control-2";
    let serving = request(
        world.kubelet("control-2", 1),
        Usage::Serving,
        parameters(subject, &["198.18.0.6"]),
    );
    assert_eq!(world.verdict(&serving), "unverified_address");
    world.node_addresses.push("198.18.0.6".into());
    assert_eq!(world.verdict(&serving), "approved");
}

#[test]
fn an_agentless_node_gets_what_the_machine_of_its_own_name_has() {
    let mut world = World::new();
    let judge = |world: &World, request: &SigningRequest| {
        let candidates =
            [(claim("inventory/node-a"), LookupResult::NotListed), (claim(ME), world.lookup())];
        world.policy.judge_agentless(request, &candidates).map_err(|denial| denial.code())
    };
    let managed = joined();
    assert!(!managed.judge(&managed.serving(&["node-a"])).unwrap().unwrap().is_agentless());
    let own = world.serving(&["node-a", "198.18.0.11"]);
    let approval = judge(&world, &own).unwrap();
    assert!(
        approval.is_agentless()
            && approval.instance() == Some(&claim(ME))
            && approval.next_record().is_none()
    );
    assert_eq!(judge(&world, &world.serving(&["198.18.0.12"])).err(), Some("unverified_address"));
    let others = [
        SigningRequest { requester: world.kubelet("node-b", 1), ..own.clone() },
        request(world.kubelet("node-a", 1), Usage::Client, parameters(SUBJECT, &[])),
    ];
    others.iter().for_each(|other| assert_eq!(judge(&world, other).err(), Some("wrong_requester")));
    assert!(
        !SigningRequest { requester: Requester::default(), ..own.clone() }
            .is_kubelet_serving_request()
    );

    world.set("name", "node-b");
    assert_eq!(judge(&world, &own).err(), Some("unknown_machine"));
    world.instance.unknown_facts.insert("pool".into(), "throttled".into());
    assert!(
        world
            .policy
            .judge_agentless(&own, &[(claim(ME), world.lookup())])
            .is_err_and(|denial| denial.is_retryable())
    );
}

#[test]
fn a_leased_address_is_not_certified_for_a_machine_that_is_stale() {
    let mut world = joined();
    let (good, stale) = (world.health(HealthState::Good), world.health(HealthState::Stale));
    let passes = |world: &mut World, health: &Option<Health>| {
        world.owner.as_mut().unwrap().record.health = health.clone();
        world.judge(&world.serving(&["198.18.0.11"])).is_ok()
    };
    assert!(passes(&mut world, &stale));
    world.set(Instance::SUBNET, "198.18.0.0/24");
    assert_eq!((passes(&mut world, &good), passes(&mut world, &stale)), (true, false));
}

#[test]
fn a_kubelet_renews_until_its_machine_s_join_is_overdue() {
    let mut world = joined();
    let request = SigningRequest {
        lifetime: Some(Duration::from_secs(600)),
        ..world.client(world.kubelet("node-a", 1), "node-a")
    };
    world.owner.as_mut().unwrap().record.registration.as_mut().unwrap().join_by = Some(world.now);
    assert_eq!(world.verdict(&request), "approved");
    world.wait(1);
    assert!(matches!(world.judge(&request), Err(Denial::JoinOverdue { .. })));
}

#[test]
fn an_empty_list_of_extensions_is_as_good_as_none() {
    let world = joined();
    let (extension_request, set_of_an_empty_sequence) =
        (&[1, 2, 840, 113_549, 1, 9, 14], vec![0x31, 2, 0x30, 0]);
    let attribute = rcgen::Attribute { oid: extension_request, values: set_of_an_empty_sequence };
    let der = parameters(SUBJECT, &[])
        .serialize_request_with_attributes(&new_key(), vec![attribute])
        .unwrap()
        .der()
        .to_vec();
    let request = SigningRequest { der, ..world.client(world.kubelet("node-a", 1), "node-a") };
    assert_eq!(world.verdict(&request), "approved");
}
