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

struct Stock {
    world: World,
    node: Option<SeenNode>,
}

impl Stock {
    fn new() -> Self {
        let mut world = World::new();
        world.show(Voucher::Role("nodes".into()));
        Self { world, node: None }
    }

    /// Returns a node that has certificates for key set 1, and a kubelet that has used them.
    fn running() -> Self {
        let mut stock = Self::new();
        stock.certify(1).unwrap();
        stock.register();
        stock.world.record = stock.world.record.registered(stock.node.as_ref().unwrap()).unwrap();
        stock.world.wait(10);
        stock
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

    fn reach(&self) -> Result<Reach, Refusal> {
        let rules =
            StockRules { groups: vec!["web".parse().unwrap()], roles: vec!["nodes".into()] };
        let World { policy, attestation, record, .. } = &self.world;
        policy.locate_stock(&rules, attestation, self.world.presence(), record, SOURCE)
    }

    fn judge<T>(&self, keys: u8, read: impl FnOnce(Bootstrap) -> T) -> Result<T, Refusal> {
        let Reach::Proven(proven) = self.reach()? else { panic!("a callback is due") };
        let World { record, holder, now, .. } = &self.world;
        let found = StockCircumstances {
            record: record.clone(),
            holder: holder.clone(),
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
fn a_stock_node_must_run_in_a_group_open_to_kops_with_a_listed_role_and_no_need_of_a_tpm() {
    let refused = |change: fn(&mut World)| {
        let mut stock = Stock::new();
        change(&mut stock.world);
        refusal(stock.reach())
    };
    assert!(matches!(refused(|world| world.set("pool", "admin")), Refusal::NoGroup { .. }));
    assert!(matches!(refused(|world| world.set("vpc", "vpc-2")), Refusal::NoGroup { .. }));
    assert!(matches!(
        refused(|world| world.instance.state = State::Other("stopped".into())),
        Refusal::NotRunning { .. }
    ));
    assert!(matches!(
        refused(|world| world.show(Voucher::Role("admin".into()))),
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
fn a_stock_callback_needs_the_hash_of_the_request_s_secret_and_this_challenge() {
    let mut stock = Stock::new();
    stock.world.show(Voucher::Nobody);
    let answered = |secret: &[u8]| {
        let Ok(Reach::Callback(callback)) = stock.reach() else { panic!("no callback") };
        assert_eq!(callback.target().address().to_string(), "198.18.0.11:3987");
        let answer = Fingerprint::of(&[secret, callback.random()].concat());
        callback.check_answer(b"secret", answer.as_bytes(), &[])
    };
    assert_eq!(answered(b"secret").unwrap().by(), StockProof::Callback);
    assert!(matches!(refusal(answered(b"another")), Refusal::CallbackMismatch { .. }));
}

#[test]
fn new_keys_are_certified_until_the_node_is_heard_from_and_the_same_keys_always() {
    let mut stock = Stock::new();
    let (first, second) = (stock.certify(1).unwrap(), stock.certify(2).unwrap());
    assert_ne!(first, second);
    stock.register();
    stock.assert_stops(3);
    assert_eq!(stock.certify(2).unwrap(), second);
}

#[test]
fn a_node_that_is_not_ready_or_deleted_opens_nothing() {
    let mut stock = Stock::running();
    stock.node.as_mut().unwrap().is_ready = false;
    stock.assert_stops(2);
    stock.node = None;
    stock.assert_stops(2);
}

#[test]
fn a_machine_with_no_credentials_is_never_told_to_stop_when_its_window_has_closed() {
    for had_a_try in [false, true] {
        let mut stock = Stock::new();
        had_a_try.then(|| stock.certify(1).unwrap());
        stock.world.wait(WINDOW + 1);
        assert!(matches!(refusal(stock.certify(2)), Refusal::WindowClosed { .. }));
        stock.world.record.enrolled_at = Some(stock.world.now);
        stock.certify(2).unwrap();
        assert_eq!(stock.world.record.enrolled_at, None);
    }
}

#[test]
fn asking_again_does_not_keep_the_window_open() {
    let mut stock = Stock::new();
    stock.world.wait(WINDOW);
    stock.certify(1).unwrap();
    stock.world.wait(1);
    assert!(matches!(refusal(stock.certify(2)), Refusal::WindowClosed { .. }));
}

#[test]
fn a_new_start_opens_the_window_until_the_kubelet_is_heard_from() {
    let restarted = || {
        let mut stock = Stock::running();
        stock.restart();
        stock
    };
    let mut stock = restarted();
    stock.certify(2).unwrap();
    stock.certify(3).expect("the last reply may be lost");

    let mut stock = restarted();
    stock.node.as_mut().unwrap().heartbeat = Some(stock.world.now);
    stock.assert_stops(2);

    let mut stock = restarted();
    stock.world.wait(WINDOW + 1);
    assert!(matches!(refusal(stock.certify(2)), Refusal::WindowClosed { .. }));
}

#[test]
fn a_node_from_before_the_switch_stops_its_own_machine_and_only_delays_another() {
    let before_the_switch = || {
        let mut stock = Stock::new();
        stock.register();
        stock
    };
    before_the_switch().assert_stops(1);

    let mut stock = before_the_switch();
    stock.node.as_mut().unwrap().provider_id = Some("aws:///eu-west-1a/i-0000000b".into());
    assert!(matches!(refusal(stock.certify(1)), Refusal::NodeInTheWay { .. }));

    let mut stock = before_the_switch();
    stock.restart();
    assert!(matches!(refusal(stock.certify(1)), Refusal::NodeInTheWay { .. }));
    stock.node.as_mut().unwrap().is_ready = false;
    stock.world.wait(WINDOW + 1);
    assert!(matches!(refusal(stock.certify(1)), Refusal::WindowClosed { .. }));
    stock.world.wait(-1);
    stock.certify(1).unwrap();

    let mut stock = before_the_switch();
    stock.restart();
    stock.node = stock.node.map(|node| SeenNode {
        is_ready: false,
        heartbeat: Some(stock.world.now),
        ..node
    });
    stock.assert_stops(1);
}

#[test]
fn a_revoked_or_native_machine_and_a_name_that_is_held_get_nothing() {
    let mut stock = Stock::running();
    stock.world.record.revocation = Some(stock.world.revocation());
    assert!(matches!(refusal(stock.certify(1)), Refusal::Revoked { .. }));

    let mut stock = Stock::new();
    stock.world.record = World::joined().record;
    stock.restart();
    stock.world.record.enrolled_at = Some(stock.world.now);
    stock.assert_stops(1);

    let mut stock = Stock::new();
    stock.world.holder = Some(stock.world.holder_as(OTHER));
    assert!(matches!(refusal(stock.certify(1)), Refusal::NameTaken { .. }));
}

#[test]
fn a_native_join_between_the_look_up_and_the_verdict_wins() {
    let stock = Stock::new();
    let Ok(Reach::Proven(proven)) = stock.reach() else { panic!("not proven") };
    let found = StockCircumstances {
        record: World::joined().record,
        holder: None,
        gone: None,
        outages: vec![],
        node: None,
        now: stock.world.now,
    };
    assert!(matches!(refusal(proven.judge(None, found)), Refusal::LostRace));
}

#[test]
fn on_openstack_the_caller_must_be_at_a_primary_address() {
    let mut stock = Stock::new();
    let id = claim(
        "openstack/0123456789abcdef0123456789abcdef/one/00000000-0000-4000-8000-00000000000a",
    );
    stock.world.policy.groups[1].scope = id.scope();
    stock.world.attestation = Attestation::without_evidence(id.clone());
    (stock.world.instance.id, stock.world.instance.other_addresses) = (id, vec![SOURCE]);
    assert!(matches!(refusal(stock.reach()), Refusal::OtherSource { .. }));
    stock.world.instance.primary_addresses = vec![SOURCE];
    let by = stock.judge(1, |bootstrap| bootstrap.proven().by());
    assert_eq!(by.unwrap(), StockProof::SourceAddress);
}

#[test]
fn the_caller_s_address_stands_in_only_for_a_listed_host_with_a_key_and_is_never_certified() {
    let reach = |is_listed: bool, voucher, has_address: bool| {
        let mut stock = Stock::new();
        if is_listed {
            stock.world.policy.groups[1].membership = Membership::Listed;
        }
        stock.world.show(voucher);
        stock.world.instance.primary_addresses.truncate(has_address.into());
        stock.world.instance.other_addresses.clear();
        stock.reach().map(|reach| (reach.node().node_ips[0], reach.node().addresses.clone()))
    };
    let own = World::new().instance.primary_addresses[0];
    assert_eq!(reach(true, Voucher::MachineKey, false), Ok((SOURCE, vec![])));
    assert_eq!(reach(true, Voucher::MachineKey, true), Ok((own, vec![own])));
    assert!(matches!(reach(true, Voucher::Nobody, false), Err(Refusal::Missing(_))));
    assert!(matches!(reach(false, Voucher::MachineKey, false), Err(Refusal::Missing(_))));
}

#[test]
fn the_record_has_what_the_gate_needs_and_each_certificate_once() {
    let mut stock = Stock::new();
    stock.world.record.former_name = "node-a".parse().ok();
    [1, 1, 2].into_iter().for_each(|keys| assert!(stock.certify(keys).is_ok()));
    let (record, native) = (&stock.world.record, World::joined().record.pin.unwrap());
    assert_eq!(record.certificates, [1, 2].map(|n| stock.world.certificate(n)));
    assert_eq!(record.former_name, None);
    let pin = record.pin.as_ref().unwrap();
    assert_eq!(pin.node(), native.node());
    assert!(pin.profile.verified_labels.values().any(|value| value.as_str() == "kops"));
}

#[test]
fn the_log_is_told_of_a_second_request_and_of_a_name_that_passes() {
    let mut stock = Stock::new();
    let old = stock.world.holder_as(OTHER);
    stock.world.holder = Some(Holder { record: old.record.forgotten(stock.world.now), ..old });
    let told = |stock: &Stock, keys| {
        let read =
            |it: Bootstrap| (it.is_first_join(), it.findings().concat(), it.replaces().cloned());
        stock.judge(keys, read).unwrap()
    };
    assert_eq!(told(&stock, 1), (true, String::new(), Some(claim(OTHER))));
    stock.certify(1).unwrap();
    stock.world.holder = None;
    assert!(matches!(told(&stock, 1), (false, said, None) if said.contains("same keys")));
    assert!(matches!(told(&stock, 2), (false, said, None) if said.contains("new keys")));
}

#[test]
fn a_node_counts_as_heard_from_once_and_only_after_its_certificates() {
    let mut stock = Stock::new();
    stock.certify(1).unwrap();
    stock.world.wait(-10);
    stock.register();
    assert_eq!(stock.world.record.registered(&stock.node.unwrap()), None);

    let stock = Stock::running();
    assert_eq!(stock.world.record.registered(&stock.node.unwrap()), None);
}

#[test]
fn a_node_that_is_not_ready_gets_its_config_again_but_no_certificate() {
    let mut stock = Stock::running();
    assert!(matches!(refusal(stock.judge(FOR_THE_CONFIG, |_| ())), Refusal::AlreadyJoined { .. }));
    stock.node.as_mut().unwrap().is_ready = false;
    assert_eq!(stock.judge(FOR_THE_CONFIG, |it| it.is_reboot()), Ok(true));
    stock.assert_stops(2);
    assert_eq!(Stock::new().judge(FOR_THE_CONFIG, |it| it.is_reboot()), Ok(false));
}

#[test]
fn a_stock_node_gets_in_after_our_outage_and_not_after_its_removal() {
    let mut stock = Stock::new();
    let from = stock.world.now;
    stock.world.wait(7200);
    assert!(matches!(refusal(stock.certify(1)), Refusal::WindowClosed { .. }));
    stock.world.outages.push(Outage { from, until: stock.world.now });
    stock.certify(1).unwrap();
    stock.world.record = stock.world.record.removed(stock.world.now);
    assert!(matches!(refusal(stock.certify(2)), Refusal::Removed { .. }));
}
