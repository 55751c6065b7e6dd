//! Stock kOps nodes: who is served, and who is told to stop.

use nodeproof_decision::stock::*;
use nodeproof_decision::*;
use nodeproof_protocol::Fingerprint;

use crate::world::*;

const WINDOW: i64 = 3600;

struct Stock {
    world: World,
    node: Option<SeenNode>,
}

impl Stock {
    fn new() -> Self {
        let mut world = World::new();
        world.attestation.voucher = Voucher::Role("nodes".into());
        Self { world, node: None }
    }

    /// With certificates for keys 1, and a kubelet that has used them.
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
        let source = "198.18.0.99".parse().unwrap();
        policy.locate_stock(&rules, attestation, self.world.presence(), record, source)
    }

    /// Returns the seed of the serials.
    fn certify(&mut self, keys: u8) -> Result<Fingerprint, Refusal> {
        let Reach::Proven(proven) = self.reach()? else { panic!("a callback is due") };
        let World { record, holder, now, .. } = &self.world;
        let found = StockCircumstances {
            record: record.clone(),
            holder: holder.clone(),
            gone: None,
            node: self.node.clone(),
            now: *now,
        };
        let bootstrap = proven.judge(Some(Fingerprint::of(&[keys])), found)?;
        self.world.record = bootstrap.next_record(&[], *now);
        Ok(bootstrap.issue().unwrap().1)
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
        refused(|world| world.attestation.voucher = Voucher::Role("admin".into())),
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
    stock.world.attestation.voucher = Voucher::Nobody;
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
        node: None,
        now: stock.world.now,
    };
    assert!(matches!(refusal(proven.judge(None, found)), Refusal::LostRace));
}
