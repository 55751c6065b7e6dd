//! Tests bringing records up to date from the audit log's history.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use nodeproof_decision::history::{Change, Entry, Join, Records};
use nodeproof_decision::*;
use nodeproof_protocol::{Claim, Fingerprint};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::world::*;

type Ledger = BTreeMap<Claim, Record>;

fn apply<'a>(ledger: &Ledger, history: impl IntoIterator<Item = &'a Entry>) -> Ledger {
    let mut records = Records::default();
    ledger.iter().for_each(|(instance, record)| records.merge(instance.clone(), record.clone()));
    history.into_iter().for_each(|entry| records.apply(entry));
    records.into_map()
}

/// Returns the parts of the records that decide who may do what.
fn essentials(ledger: &Ledger) -> Vec<String> {
    let describe = |(instance, record): (_, &Record)| {
        let registration = record
            .registration
            .as_ref()
            .map(|registration| (&registration.name, registration.identity_key));
        let orders =
            (record.revocation.is_some(), record.removed_at().is_some(), record.enrolled_key);
        record
            .has_restrictions()
            .then(|| format!("{instance} {registration:?} {orders:?} {:?}", record.certificates))
    };
    ledger.iter().filter_map(describe).collect()
}

/// Builds a history of three machines and two names. It has only joins that a verifier would admit.
fn history(steps: &[(u8, u8, bool)]) -> Vec<Entry> {
    let (world, mut all) = (World::joined(), Vec::new());
    for (n, &(what, who, name)) in steps.iter().enumerate() {
        let (at, instance): (Timestamp, _) =
            (world.now + SignedDuration::from_secs(n as i64), claim(&format!("inventory/m{who}")));
        let ledger = apply(&Ledger::new(), &all);
        let (record, fresh) =
            (ledger.get(&instance).cloned().unwrap_or_default(), Fingerprint::of(&n.to_be_bytes()));
        let action = match what {
            0 => Action::Revoke { evict: false },
            1 | 2 => Action::Reinstate,
            3 => Action::Remove,
            4 => Action::Enroll(name.then_some(fresh)),
            5 => Action::Forget { enrolled_key: name },
            _ if record.is_denied_by_operator() => continue,
            _ => {
                let new = Registration {
                    identity_key: fresh,
                    name: if name { "a" } else { "b" }.parse().unwrap(),
                    ..world.record.registration.clone().unwrap()
                };
                let registration =
                    Registration { renewed_at: at, ..record.registration.unwrap_or(new) };
                let certificates = vec![Certificate { fingerprint: fresh, ..world.certificate(1) }];
                let join = join_of(registration, certificates);
                all.push(Entry { at, instance, change: Change::Joined(join.into()) });
                continue;
            }
        };
        all.push(Entry { at, instance, change: by_operator(action) });
    }
    all
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_backup_of_any_moment_and_any_longer_part_of_the_history_give_the_present(
        steps in prop::collection::vec((0..10_u8, 0..3_u8, any::<bool>()), 1..30),
        [backup, start]: [prop::sample::Index; 2],
    ) {
        let history = history(&steps);
        let backup = backup.index(history.len() + 1);
        let (present, old) = (apply(&Ledger::new(), &history), apply(&Ledger::new(), &history[..backup]));

        let restored = apply(&old, &history[start.index(backup + 1)..]);

        prop_assert_eq!(essentials(&restored), essentials(&present));
        let mut names = Vec::from_iter(restored.values().filter_map(|record| Some(&record.registration.as_ref()?.name)));
        prop_assert!(names.len() < 3 && names.pop() != names.pop() || restored.values().all(|record| record.registration.is_none()));
    }
}

#[test]
fn a_join_that_is_recorded_after_a_revocation_does_not_lift_it() {
    let mut history = history(&[(9, 0, true), (0, 0, true)]);
    history[0].at = history[1].at + SignedDuration::from_millis(1);
    history.reverse();

    assert!(
        apply(&Ledger::new(), &history)
            .values()
            .all(|record| record.revocation.is_some() && record.registration.is_some())
    );
}

#[test]
fn a_later_admin_action_stands_when_an_earlier_one_comes_from_another_replica_s_log() {
    let forget_key_then_enroll = history(&[(5, 0, true), (4, 0, true)]);
    let ledger = apply(&Ledger::new(), forget_key_then_enroll.iter().rev());
    assert!(ledger.values().next().unwrap().enrolled_key.is_some());

    let join_then_forget = history(&[(9, 0, true), (5, 0, false)]);
    let ledger = apply(&Ledger::new(), join_then_forget.iter().rev());
    assert_eq!(ledger.values().next().unwrap().registration, None);
}

/// A ledger with one record, to which changes from another replica's log are applied.
struct Replay {
    world: World,
    joined: Record,
}

impl Replay {
    /// The machine joined at second 0, with certificate 1.
    fn new() -> Self {
        let world = World::new();
        Self { joined: world.owner_as(ME).record, world }
    }

    fn after(&self, record: &Record, change: Change, second: i64) -> Record {
        let entry = Entry { at: self.world.at(second), instance: claim(ME), change };
        apply(&[(claim(ME), record.clone())].into(), [&entry]).remove(&claim(ME)).unwrap()
    }

    /// Returns whether the change does anything if it is dated a second before, at and a second after `second`.
    fn applies(&self, record: &Record, change: &Change, second: i64) -> [bool; 3] {
        [-1, 0, 1].map(|offset| self.after(record, change.clone(), second + offset) != *record)
    }

    /// Returns a join that gave certificate 2.
    fn join(&self, second: i64) -> Join {
        let registration = Registration {
            renewed_at: self.world.at(second),
            ..self.joined.registration.clone().unwrap()
        };
        join_of(registration, vec![self.world.certificate(2)])
    }
}

fn join_of(registration: Registration, certificates: Vec<Certificate>) -> Join {
    Join {
        registration,
        listed_as: None,
        labelled: vec![],
        certificates,
        token_id: None,
        keeps: None,
    }
}

fn by_operator(action: Action) -> Change {
    Change::AdminAction(Command {
        action,
        by: "root".into(),
        note: None,
        address: None,
        has_cluster: false,
    })
}

const ONLY_LATER: [bool; 3] = [false, false, true];
const NOT_EARLIER: [bool; 3] = [false, true, true];

#[test]
fn a_change_from_before_the_latest_join_is_skipped() {
    let replay = Replay::new();
    for change in [
        Change::Joined(replay.join(1).into()),
        Change::Issued(replay.world.certificate(2)),
        Change::Decertified,
        Change::Collected,
        Change::Departed(Departure::Removed),
        by_operator(Action::Remove),
        by_operator(Action::Enroll(None)),
        by_operator(Action::Forget { enrolled_key: false }),
        by_operator(Action::Reimage { until: replay.world.at(60) }),
    ] {
        assert_eq!(replay.applies(&replay.joined, &change, 0), ONLY_LATER, "{change:?}");
    }
}

#[test]
fn a_change_of_health_outlasts_a_renewal_but_not_a_first_join() {
    let replay @ Replay { world, joined } = &Replay::new();
    let renewed = replay.after(joined, Change::Joined(replay.join(10).into()), 10);
    assert_eq!(
        replay.applies(&renewed, &Change::Health(world.health(HealthState::Bad)), 0),
        ONLY_LATER
    );
}

#[test]
fn an_action_that_lifted_nothing_lifts_no_later_denial_even_if_its_host_s_clock_was_ahead() {
    let replay @ Replay { joined, .. } = &Replay::new();
    for (lift, deny) in [
        (Action::Reinstate, Action::Revoke { evict: false }),
        (Action::Enroll(None), Action::Remove),
        (Action::Forget { enrolled_key: false }, Action::Remove),
    ] {
        let ahead = replay.after(joined, by_operator(lift), 70);
        assert!(replay.after(&ahead, by_operator(deny), 20).is_denied_by_operator(), "{lift:?}");
    }
}

#[test]
fn the_deny_list_puts_back_a_second_revocation_that_a_late_reinstatement_lifts() {
    let replay @ Replay { world, joined } = &Replay::new();
    let revoke = Action::Revoke { evict: false };
    let after = |order: [(Action, i64); 3]| {
        order.into_iter().fold(joined.clone(), |record, (action, second)| {
            replay.after(&record, by_operator(action), second)
        })
    };
    let before_the_restore =
        [(claim(ME), after([(revoke, 10), (Action::Reinstate, 20), (revoke, 30)]))];
    let list =
        DenyList::default().derived(&before_the_restore, &world.policy.exemptions, true, world.now);
    let caught_up = after([(revoke, 10), (revoke, 30), (Action::Reinstate, 20)]);
    assert!(list.repaired(&claim(ME), caught_up).revocation.is_some());
}

#[test]
fn a_change_from_before_what_undid_it_is_skipped() {
    let replay @ Replay { world, joined } = &Replay::new();
    let (then, blank, join) =
        (world.at(10), Record::default, Change::Joined(replay.join(10).into()));
    let health = Some(Health { changed_at: then, ..world.health(HealthState::Good).unwrap() });
    let revocation = Some(Revocation { at: then, ..world.revocation() });
    let forgotten_by_the_first_release =
        Record { forgotten_at: None, ..joined.clone().forgotten(then) };
    for (record, change, expected) in [
        (joined.clone().with_health(health), Change::Health(None), ONLY_LATER),
        (joined.clone().enrolled(then), Change::Collected, ONLY_LATER),
        (
            Departure::Held.applied_to(joined.clone(), then),
            Change::Departed(Departure::Returned),
            ONLY_LATER,
        ),
        (Record { forgotten_at: Some(then), ..blank() }, join.clone(), NOT_EARLIER),
        (forgotten_by_the_first_release, join.clone(), NOT_EARLIER),
        (Record { readmitted_at: Some(then), ..blank() }, join.clone(), NOT_EARLIER),
        (blank().removed(then), join.clone(), NOT_EARLIER),
        (blank().enrolled(then), join, [true; 3]),
        (
            Record { reinstated_at: Some(then), ..blank() },
            by_operator(Action::Revoke { evict: false }),
            NOT_EARLIER,
        ),
        (Record { revocation, ..blank() }, by_operator(Action::Reinstate), NOT_EARLIER),
        (Record { readmitted_at: Some(then), ..blank() }, by_operator(Action::Remove), NOT_EARLIER),
        (blank().removed(then), by_operator(Action::Enroll(None)), NOT_EARLIER),
    ] {
        assert_eq!(replay.applies(&record, &change, 10), expected, "{change:?}");
    }
}

#[test]
fn a_change_that_the_record_has_or_that_needs_a_registration_is_skipped() {
    let replay @ Replay { world, joined } = &Replay::new();
    let joining = |token_id: &str| {
        Change::Joined(Join { token_id: Some(token_id.into()), ..replay.join(10) }.into())
    };
    let has_token = Record {
        token: Some(Token { id: "abcdef".into(), expires_at: world.now }),
        ..joined.clone()
    };
    for (record, change) in [
        (joined.clone(), Change::Issued(world.certificate(1))),
        (joined.clone().decertified(), Change::Issued(world.certificate(1))),
        (joined.clone().unregistered(), Change::Issued(world.certificate(2))),
        (joined.clone().listing(&[world.certificate(2)], world.now), joining("abcdef")),
        (has_token.clone(), joining("abcdef")),
    ] {
        assert_eq!(replay.after(&record, change, 10), record);
    }
    assert_eq!(replay.after(&has_token, joining("other0"), 10).token, None);
}

#[test]
fn a_replayed_join_keeps_the_first_date_and_with_a_new_key_withdraws_the_old_certificates() {
    let replay @ Replay { world, joined } = &Replay::new();
    let mut join = Join { listed_as: Some("entry".parse().unwrap()), ..replay.join(10) };
    join.registration.joined_at = world.at(10);
    let renewed = replay.after(joined, Change::Joined(join.clone().into()), 10);
    assert_eq!((renewed.certificates.len(), &renewed.listed_as), (2, &join.listed_as));
    assert_eq!(renewed.registration.unwrap().joined_at, world.now);
    join.registration.identity_key = Fingerprint::of(b"new");
    assert_eq!(
        replay.after(joined, Change::Joined(join.into()), 10).dropped,
        [world.certificate(1)]
    );
}

#[test]
fn of_two_machines_with_one_name_the_one_that_joined_later_keeps_it() {
    let replay = Replay::new();
    for (second, takes_over) in [(-1, false), (0, true), (1, true)] {
        let change = Change::Joined(replay.join(second).into());
        let entry = Entry { at: replay.world.at(second), instance: claim(OTHER), change };
        let mut ledger = apply(&[(claim(ME), replay.joined.clone())].into(), [&entry]);
        ledger.retain(|_, record| record.registration.is_some());
        assert_eq!(
            Vec::from_iter(ledger.into_keys()),
            [claim(if takes_over { OTHER } else { ME })]
        );
    }
}

#[test]
fn of_two_copies_of_a_record_the_later_one_stays() {
    let Replay { world, joined } = Replay::new();
    let revoked = joined.clone().revoked(Revocation { at: world.at(1), ..world.revocation() });
    for copies in [[&joined, &revoked], [&revoked, &joined]] {
        let mut records = Records::default();
        copies.into_iter().for_each(|copy| records.merge(claim(ME), copy.clone()));
        assert_eq!(records.into_map()[&claim(ME)], revoked);
    }
}

#[test]
fn a_replayed_enrolment_keeps_the_date_that_its_command_took_a_moment_before() {
    let replay @ Replay { world, .. } = &Replay::new();
    for (milliseconds, is_kept) in [(999, true), (1000, false)] {
        let date = world.now - SignedDuration::from_millis(milliseconds);
        let enrolled = Record::default().enrolled(date);
        assert_eq!(
            replay.after(&enrolled, by_operator(Action::Enroll(None)), 0) == enrolled,
            is_kept
        );
    }
}

#[test]
fn the_latest_action_on_the_enrolled_key_stands() {
    let replay = Replay::new();
    let enroll = |key: &str| by_operator(Action::Enroll(Some(Fingerprint::of(key.as_bytes()))));
    let enrolled = replay.after(&Record::default(), enroll("first"), 10);
    let forgotten = replay.after(&enrolled, by_operator(Action::Forget { enrolled_key: true }), 11);
    assert_eq!(forgotten.enrolled_key, None);
    for (second, key) in [(9, "first"), (10, "second")] {
        assert_eq!(
            replay.after(&enrolled, enroll("second"), second).enrolled_key,
            Some(Fingerprint::of(key.as_bytes()))
        );
    }
}

#[test]
fn records_have_the_same_effect_if_only_the_dates_of_a_replay_differ() {
    let Replay { world, joined } = Replay::new();
    let dated = Record {
        forgotten_at: Some(world.now),
        enrolled_key_at: Some(world.now),
        ..joined.clone()
    };
    assert!(
        joined.has_same_effect_as(&dated)
            && !joined.clone().decertified().has_same_effect_as(&dated)
    );
}
