//! Tests the answer to a machine's status query.

use nodeproof_decision::*;
use nodeproof_protocol::Fingerprint;
use nodeproof_protocol::message::StatusQuery;

use crate::chip::Attesting;
use crate::world::*;

fn query(world: &World) -> StatusQuery {
    StatusQuery {
        node: "node-a".parse().unwrap(),
        identity_key: world.keys().identity.fingerprint(),
        certificate: Some(world.certificate(1).fingerprint),
        token_id: None,
        join_ca_pins: Vec::new(),
    }
}

/// Returns whether the status reports a problem, and whether it tells the machine to join again.
fn told(change: impl FnOnce(&mut World, &mut StatusQuery)) -> (bool, bool) {
    let mut world = World::joined();
    world.record = world.record.clone().listing(&[world.certificate(1)], world.now);
    let mut query = query(&world);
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
fn a_token_is_good_while_the_ledger_has_it_or_its_request_is_being_signed() {
    let with_token = |id: &str, approved: &[&str]| {
        told(|world, query| {
            (query.certificate, query.token_id) = (None, Some("abcdef".into()));
            world.record.token = Some(Token { id: id.into(), expires_at: world.now });
            world.record.approved = approved.iter().map(ToString::to_string).collect();
            world.kubelets_renew = true;
        })
    };
    assert_eq!(with_token("abcdef", &[]), (false, false));
    assert_eq!(with_token("other0", &["uid-1"]), (false, false));
    assert_eq!(with_token("other0", &[]), (true, true));
}

#[test]
fn a_machine_is_told_of_a_problem_only_if_it_is_denied() {
    for (consequence, is_denied) in [(Consequence::Taint, false), (Consequence::Deny, true)] {
        let turn_bad = |world: &mut World| {
            world.record.health =
                Some(Health { consequence, ..world.health(HealthState::Bad).unwrap() })
        };
        assert_eq!(told(|world, _| turn_bad(world)), (is_denied, false));
    }
    let lose_record = |world: &mut World| {
        (world.record, world.policy.exemptions.unadopted) = (Record::default(), Unadopted::Deny)
    };
    assert_eq!(told(|world, _| lose_record(world)), (true, true));
}

#[test]
fn a_machine_whose_certificate_is_unknown_still_learns_how_its_attestation_stands() {
    let world = Attesting::joined().world;
    let query =
        StatusQuery { certificate: Some(world.certificate(2).fingerprint), ..query(&world) };
    let owner = Owner { instance: claim(ME), record: world.record.clone() };
    let status = world.policy.status_of(&query, Some(&owner), None, false);
    assert!(status.problem.is_some() && status.attestation.unwrap().state == "at-join");
}

#[test]
fn a_machine_joins_again_until_it_and_the_ledger_know_just_the_current_ca_pins() {
    let [old, new] = [b"old", b"new"].map(|name| Fingerprint::of(name));
    let is_news = |pins: JoinCaPins, given: &[Fingerprint], known: &[Fingerprint]| {
        let world = World::new();
        let context = JoinContext { announced_pins: given, ..world.join_context() };
        let record = world.admit_in(world.finish(), context).unwrap().next_record(&[], None);
        let query = StatusQuery { join_ca_pins: known.into(), ..query(&world) };
        pins.are_news_to(&query, &record)
    };
    let (announced, finished) = (
        JoinCaPins { signing: old, announced: vec![new] },
        JoinCaPins { signing: new, announced: vec![] },
    );
    assert!(is_news(announced.clone(), &[], &[old]));
    assert!(is_news(announced.clone(), &[new], &[old]), "the grant was lost");
    assert!(is_news(announced.clone(), &[], &[old, new]), "the ledger was restored");
    assert!(!is_news(announced.clone(), &[new], &[]), "an older agent names no pins");
    assert!(!is_news(announced, &[new], &[old, new]));
    assert!(is_news(finished.clone(), &[new], &[old, new]));
    assert!(!is_news(finished, &[], &[new]));
}
