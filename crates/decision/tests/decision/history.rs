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
                let join = Join {
                    registration,
                    listed_as: None,
                    labelled: vec![],
                    certificates,
                    token_id: None,
                    keeps: None,
                };
                all.push(Entry { at, instance, change: Change::Joined(join.into()) });
                continue;
            }
        };
        let command =
            Command { action, by: "root".into(), note: None, address: None, has_cluster: false };
        all.push(Entry { at, instance, change: Change::AdminAction(command) });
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
