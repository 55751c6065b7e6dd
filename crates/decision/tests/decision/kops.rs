//! Tests which kOps nodes are served, and which are told to stop.

use std::net::{IpAddr, Ipv4Addr};

use nodeproof_decision::kops::*;
use nodeproof_decision::*;
use nodeproof_protocol::Fingerprint;

use crate::world::*;

const WINDOW: i64 = 3600;
const SOURCE: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 99));

/// Passed as `keys`, this stands for nodeup's request for its config, which has no keys.
const FOR_THE_CONFIG: u8 = 255;

struct KopsNode {
    world: World,
    node: Option<SeenNode>,
}

impl KopsNode {
    fn new() -> Self {
        let mut world = World::new();
        world.show(EvidenceKind::Role("nodes".into()));
        Self { world, node: None }
    }

    /// Returns a node that has certificates for key set 1, and a kubelet that has used them.
    fn running() -> Self {
        let mut kops = Self::new();
        kops.certify(1).unwrap();
        kops.register();
        kops.world.record = kops.world.record.registered(kops.node.as_ref().unwrap()).unwrap();
        kops.world.wait(10);
        kops
    }

    fn register(&mut self) {
        self.node = Some(SeenNode {
            created_at: self.world.now,
            heartbeat: Some(self.world.now),
            is_ready: true,
            provider_id: self.world.instance.provider_id.clone(),
        });
    }

    fn restart(&mut self) {
        self.world.wait(10);
        self.world.instance.started = Some(self.world.now);
    }

    fn reach(&self) -> Result<KopsCheck, Refusal> {
        let rules = KopsRules { groups: vec!["web".parse().unwrap()], roles: vec!["nodes".into()] };
        let World { policy, attestation, record, .. } = &self.world;
        policy.locate_kops(&rules, attestation, self.world.lookup(), record, SOURCE)
    }

    fn judge<T>(&self, keys: u8, read: impl FnOnce(Bootstrap) -> T) -> Result<T, Refusal> {
        let KopsCheck::Proven(proven) = self.reach()? else { panic!("a callback is due") };
        let World { record, owner, now, .. } = &self.world;
        let found = KopsContext {
            record: record.clone(),
            owner: owner.clone(),
            gone: None,
            outages: self.world.outages.clone(),
            node: self.node.clone(),
            now: *now,
        };
        proven.judge((keys != FOR_THE_CONFIG).then(|| Fingerprint::of(&[keys])), found).map(read)
    }

    /// Returns the seed of the certificates' serial numbers.
    fn certify(&mut self, keys: u8) -> Result<Fingerprint, Refusal> {
        let (issued, now) = ([self.world.certificate(keys.into())], self.world.now);
        let (record, issue) = self.judge(keys, |it| (it.next_record(&issued, now), it.issue()))?;
        self.world.record = record;
        Ok(issue.unwrap().1)
    }

    #[track_caller]
    fn assert_stops(&mut self, keys: u8) {
        let refusal = refusal(self.certify(keys));
        assert!(matches!(refusal, Refusal::AlreadyJoined { .. }), "{refusal}");
    }
}

#[test]
fn a_kops_node_must_run_in_a_group_open_to_kops_with_a_listed_role_and_no_need_of_a_tpm() {
    let refused = |change: fn(&mut World)| {
        let mut kops = KopsNode::new();
        change(&mut kops.world);
        refusal(kops.reach())
    };
    assert!(matches!(refused(|world| world.set("pool", "admin")), Refusal::NoGroup { .. }));
    assert!(matches!(refused(|world| world.set("vpc", "vpc-2")), Refusal::NoGroup { .. }));
    assert!(matches!(
        refused(|world| world.instance.state = State::Other("stopped".into())),
        Refusal::NotRunning { .. }
    ));
    assert!(matches!(
        refused(|world| world.show(EvidenceKind::Role("admin".into()))),
        Refusal::EvidenceNotAccepted { .. }
    ));
    for needs_one in [
        refused(|world| {
            std::sync::Arc::get_mut(&mut world.policy.groups[1].tpm).unwrap().need =
                TpmNeed::Required
        }),
        refused(|world| world.record.enrolled_key = Some(Fingerprint::of(b"key"))),
    ] {
        assert!(needs_one.to_string().contains("nodeup gives no quote"), "{needs_one}");
    }
}

#[test]
fn a_kops_callback_needs_the_hash_of_the_request_s_secret_and_this_challenge() {
    let mut kops = KopsNode::new();
    kops.world.show(EvidenceKind::Nobody);
    let answered = |secret: &[u8]| {
        let Ok(KopsCheck::Callback(callback)) = kops.reach() else { panic!("no callback") };
        assert_eq!(callback.target().address().to_string(), "198.18.0.11:3987");
        let answer = Fingerprint::of(&[secret, callback.random()].concat());
        callback.check_answer(b"secret", answer.as_bytes(), &[])
    };
    assert_eq!(answered(b"secret").unwrap().by(), KopsProof::Callback);
    assert!(matches!(refusal(answered(b"another")), Refusal::CallbackMismatch { .. }));
}

#[test]
fn new_keys_are_certified_until_the_node_is_heard_from_and_the_same_keys_always() {
    let mut kops = KopsNode::new();
    let (first, second) = (kops.certify(1).unwrap(), kops.certify(2).unwrap());
    assert_ne!(first, second);
    kops.register();
    kops.assert_stops(3);
    assert_eq!(kops.certify(2).unwrap(), second);
}

#[test]
fn a_node_that_is_not_ready_or_deleted_opens_nothing() {
    let mut kops = KopsNode::running();
    kops.node.as_mut().unwrap().is_ready = false;
    kops.assert_stops(2);
    kops.node = None;
    kops.assert_stops(2);
}

#[test]
fn a_machine_with_no_credentials_is_never_told_to_stop_when_its_window_has_closed() {
    for had_a_try in [false, true] {
        let mut kops = KopsNode::new();
        had_a_try.then(|| kops.certify(1).unwrap());
        kops.world.wait(WINDOW + 1);
        assert!(matches!(refusal(kops.certify(2)), Refusal::WindowClosed { .. }));
        kops.world.record.enrolled_at = Some(kops.world.now);
        kops.certify(2).unwrap();
        assert_eq!(kops.world.record.enrolled_at, None);
    }
}

#[test]
fn asking_again_does_not_keep_the_window_open() {
    let mut kops = KopsNode::new();
    kops.world.wait(WINDOW);
    kops.certify(1).unwrap();
    kops.world.wait(1);
    assert!(matches!(refusal(kops.certify(2)), Refusal::WindowClosed { .. }));
}

#[test]
fn a_new_start_opens_the_window_until_the_kubelet_is_heard_from() {
    let restarted = || {
        let mut kops = KopsNode::running();
        kops.restart();
        kops
    };
    let mut kops = restarted();
    kops.certify(2).unwrap();
    kops.certify(3).expect("the last reply may be lost");

    let mut kops = restarted();
    kops.node.as_mut().unwrap().heartbeat = Some(kops.world.now);
    kops.assert_stops(2);

    let mut kops = restarted();
    kops.world.wait(WINDOW + 1);
    assert!(matches!(refusal(kops.certify(2)), Refusal::WindowClosed { .. }));
}

#[test]
fn a_node_from_before_the_switch_stops_its_own_machine_and_only_delays_another() {
    let before_the_switch = || {
        let mut kops = KopsNode::new();
        kops.register();
        kops
    };
    before_the_switch().assert_stops(1);

    let mut kops = before_the_switch();
    kops.node.as_mut().unwrap().provider_id = Some("aws:///eu-west-1a/i-0000000b".into());
    assert!(matches!(refusal(kops.certify(1)), Refusal::NodeInTheWay { .. }));

    let mut kops = before_the_switch();
    kops.restart();
    assert!(matches!(refusal(kops.certify(1)), Refusal::NodeInTheWay { .. }));
    kops.node.as_mut().unwrap().is_ready = false;
    kops.world.wait(WINDOW + 1);
    assert!(matches!(refusal(kops.certify(1)), Refusal::WindowClosed { .. }));
    kops.world.wait(-1);
    kops.certify(1).unwrap();

    let mut kops = before_the_switch();
    kops.restart();
    kops.node =
        kops.node.map(|node| SeenNode { is_ready: false, heartbeat: Some(kops.world.now), ..node });
    kops.assert_stops(1);
}

#[test]
fn a_revoked_or_native_machine_and_a_name_that_is_held_get_nothing() {
    let mut kops = KopsNode::running();
    kops.world.record.revocation = Some(kops.world.revocation());
    assert!(matches!(refusal(kops.certify(1)), Refusal::Revoked { .. }));

    let mut kops = KopsNode::new();
    kops.world.record = World::joined().record;
    kops.restart();
    kops.world.record.enrolled_at = Some(kops.world.now);
    kops.assert_stops(1);

    let mut kops = KopsNode::new();
    kops.world.owner = Some(kops.world.owner_as(OTHER));
    assert!(matches!(refusal(kops.certify(1)), Refusal::NameTaken { .. }));
}

#[test]
fn a_key_that_is_enrolled_between_the_look_up_and_the_verdict_counts() {
    let kops = KopsNode::new();
    let Ok(KopsCheck::Proven(proven)) = kops.reach() else { panic!("not proven") };
    let record = Record { enrolled_key: Some(Fingerprint::of(b"key")), ..Record::default() };
    let found = KopsContext {
        record,
        owner: None,
        gone: None,
        outages: vec![],
        node: None,
        now: kops.world.now,
    };
    assert!(refusal(proven.judge(None, found)).to_string().contains("nodeup gives no quote"));
}

#[test]
fn a_native_join_between_the_look_up_and_the_verdict_wins() {
    let kops = KopsNode::new();
    let Ok(KopsCheck::Proven(proven)) = kops.reach() else { panic!("not proven") };
    let found = KopsContext {
        record: World::joined().record,
        owner: None,
        gone: None,
        outages: vec![],
        node: None,
        now: kops.world.now,
    };
    assert!(matches!(refusal(proven.judge(None, found)), Refusal::LostRace));
}

#[test]
fn on_openstack_the_caller_must_be_at_a_primary_address() {
    let mut kops = KopsNode::new();
    let id = claim(
        "openstack/0123456789abcdef0123456789abcdef/one/00000000-0000-4000-8000-00000000000a",
    );
    kops.world.policy.groups[1].scope = id.scope();
    kops.world.attestation = Attestation::without_evidence(id.clone());
    (kops.world.instance.id, kops.world.instance.other_addresses) = (id, vec![SOURCE]);
    assert!(matches!(refusal(kops.reach()), Refusal::OtherSource { .. }));
    kops.world.instance.primary_addresses = vec![SOURCE];
    let by = kops.judge(1, |bootstrap| bootstrap.proven().by());
    assert_eq!(by.unwrap(), KopsProof::SourceAddress);
}

#[test]
fn the_caller_s_address_stands_in_only_for_a_listed_host_with_a_key_and_is_never_certified() {
    let reach = |is_listed: bool, evidence_kind, has_address: bool| {
        let mut kops = KopsNode::new();
        if is_listed {
            kops.world.policy.groups[1].membership = Membership::Listed;
        }
        kops.world.show(evidence_kind);
        kops.world.instance.primary_addresses.truncate(has_address.into());
        kops.world.instance.other_addresses.clear();
        kops.reach().map(|reach| (reach.node().node_ips[0], reach.node().addresses.clone()))
    };
    let own = World::new().instance.primary_addresses[0];
    assert_eq!(reach(true, EvidenceKind::MachineKey, false), Ok((SOURCE, vec![])));
    assert_eq!(reach(true, EvidenceKind::MachineKey, true), Ok((own, vec![own])));
    assert!(matches!(reach(true, EvidenceKind::Nobody, false), Err(Refusal::Missing(_))));
    assert!(matches!(reach(false, EvidenceKind::MachineKey, false), Err(Refusal::Missing(_))));
}

#[test]
fn the_record_has_what_enforcement_needs_and_each_certificate_once() {
    let mut kops = KopsNode::new();
    kops.world.record.former_name = "node-a".parse().ok();
    [1, 1, 2].into_iter().for_each(|keys| assert!(kops.certify(keys).is_ok()));
    let (record, native) = (&kops.world.record, World::joined().record.registration.unwrap());
    assert_eq!(record.certificates, [1, 2].map(|n| kops.world.certificate(n)));
    assert_eq!(record.former_name, None);
    let registration = record.registration.as_ref().unwrap();
    assert_eq!(registration.node(), native.node());
    assert!(registration.profile.verified_labels.values().any(|value| value.as_str() == "kops"));
}

#[test]
fn the_log_is_told_of_a_second_request_and_of_a_name_that_passes() {
    let mut kops = KopsNode::new();
    let old = kops.world.owner_as(OTHER);
    kops.world.owner = Some(Owner { record: old.record.forgotten(kops.world.now), ..old });
    let told = |kops: &KopsNode, keys| {
        let read =
            |it: Bootstrap| (it.is_first_join(), it.findings().concat(), it.replaces().cloned());
        kops.judge(keys, read).unwrap()
    };
    assert_eq!(told(&kops, 1), (true, String::new(), Some(claim(OTHER))));
    kops.certify(1).unwrap();
    kops.world.owner = None;
    assert!(matches!(told(&kops, 1), (false, said, None) if said.contains("same keys")));
    assert!(matches!(told(&kops, 2), (false, said, None) if said.contains("new keys")));
}

#[test]
fn a_node_counts_as_heard_from_once_and_only_after_its_certificates() {
    let mut kops = KopsNode::new();
    kops.certify(1).unwrap();
    kops.world.wait(-10);
    kops.register();
    assert_eq!(kops.world.record.registered(&kops.node.unwrap()), None);

    let kops = KopsNode::running();
    assert_eq!(kops.world.record.registered(&kops.node.unwrap()), None);
}

#[test]
fn a_node_that_is_not_ready_gets_its_config_again_but_no_certificate() {
    let mut kops = KopsNode::running();
    assert!(matches!(refusal(kops.judge(FOR_THE_CONFIG, |_| ())), Refusal::AlreadyJoined { .. }));
    kops.node.as_mut().unwrap().is_ready = false;
    assert_eq!(kops.judge(FOR_THE_CONFIG, |it| it.is_reboot()), Ok(true));
    kops.assert_stops(2);
    assert_eq!(KopsNode::new().judge(FOR_THE_CONFIG, |it| it.is_reboot()), Ok(false));
}

#[test]
fn a_kops_node_gets_in_after_our_outage_and_not_after_its_removal() {
    let mut kops = KopsNode::new();
    let from = kops.world.now;
    kops.world.wait(7200);
    assert!(matches!(refusal(kops.certify(1)), Refusal::WindowClosed { .. }));
    kops.world.outages.push(Outage { from, until: kops.world.now });
    kops.certify(1).unwrap();
    kops.world.record = kops.world.record.removed(kops.world.now);
    assert!(matches!(refusal(kops.certify(2)), Refusal::Removed { .. }));
}

#[test]
fn keys_are_new_until_they_are_certified_and_a_request_for_the_config_has_none() {
    let mut kops = KopsNode::new();
    let are_new = |kops: &KopsNode, keys| kops.judge(keys, |it| it.has_new_keys()).unwrap();
    assert_eq!([are_new(&kops, FOR_THE_CONFIG), are_new(&kops, 1)], [false, true]);
    kops.certify(1).unwrap();
    assert_eq!([are_new(&kops, 1), are_new(&kops, 2)], [false, true]);
}
