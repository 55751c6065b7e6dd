//! Tests the answer to a machine's status query.

use nodeproof_decision::*;
use nodeproof_protocol::Fingerprint;
use nodeproof_protocol::message::StatusQuery;

use crate::world::*;

/// Returns whether the status reports a problem, and whether it tells the machine to join again.
fn told(change: impl FnOnce(&mut World, &mut StatusQuery)) -> (bool, bool) {
    let mut world = World::joined();
    world.record = world.record.clone().listing(&[world.certificate(1)], world.now);
    let mut query = StatusQuery {
        node: "node-a".parse().unwrap(),
        identity_key: world.keys().identity.fingerprint(),
        certificate: Some(world.certificate(1).fingerprint),
        token_id: None,
        join_ca_pins: Vec::new(),
    };
    change(&mut world, &mut query);
    let owner = Owner { instance: claim(ME), record: world.record.clone() };
    let owner = Some(&owner).filter(|_| world.record != Record::default());
    let status = world.policy.status_of(&query, owner, Some(world.lookup()), world.kubelets_renew);
    (status.problem.is_some(), status.rejoin)
}

#[test]
fn a_machine_is_told_to_join_again_only_where_that_helps() {
    assert_eq!(told(|_, _| {}), (false, false));
    assert_eq!(told(|world, _| world.record.revocation = Some(world.revocation())), (true, false));
    assert_eq!(
        told(|world, _| world.record = world.record.clone().forgotten(world.now)),
        (true, false)
    );
    assert_eq!(told(|_, query| query.identity_key = Fingerprint::of(b"")), (true, false));

    assert_eq!(
        told(|world, _| world.record = world.record.clone().removed(world.now)),
        (true, false)
    );
    assert_eq!(
        told(|world, _| world.record = world.record.clone().removed(world.now).enrolled(world.now)),
        (true, true)
    );
    assert_eq!(told(|world, _| world.record.certificates.clear()), (true, true));
    assert_eq!(
        told(|_, query| (query.certificate, query.token_id) = (None, Some("abcdef".into()))),
        (true, true)
    );
    assert_eq!(
        told(|world, _| std::sync::Arc::get_mut(&mut world.policy.groups[1].tpm).unwrap().need =
            TpmNeed::Required),
        (true, true)
    );
    assert_eq!(told(|world, _| world.record = Record::default()), (false, true));
    assert_eq!(
        told(|world, _| world.instance.primary_addresses[0] = [198, 18, 0, 99].into()),
        (false, true)
    );
    assert_eq!(told(|world, _| world.kubelets_renew = true), (false, true));
}

#[test]
fn a_machine_joins_again_until_it_and_the_ledger_know_just_the_current_ca_pins() {
    let [old, new] = [b"old", b"new"].map(|name| Fingerprint::of(name));
    let is_news = |pins: JoinCaPins, given: &[Fingerprint], known: &[Fingerprint]| {
        let world = World::new();
        let context = JoinContext { announced_pins: given, ..world.join_context() };
        let record = world.admit_in(world.finish(), context).unwrap().next_record(&[], None);
        let query = StatusQuery {
            node: "node-a".parse().unwrap(),
            identity_key: old,
            certificate: None,
            token_id: None,
            join_ca_pins: known.into(),
        };
        pins.are_news_to(&query, &record)
    };
    let (announced, finished) = (
        JoinCaPins { signing: old, announced: vec![new] },
        JoinCaPins { signing: new, announced: vec![] },
    );
    assert!(is_news(announced.clone(), &[], &[old]));
    assert!(is_news(announced.clone(), &[new], &[old]), "the grant was lost");
    assert!(is_news(announced.clone(), &[], &[old, new]), "the ledger was restored");
    assert!(!is_news(announced, &[new], &[old, new]));
    assert!(is_news(finished.clone(), &[new], &[old, new]));
    assert!(!is_news(finished, &[], &[new]));
}
