use std::collections::HashSet;
use std::path::Path;

use jiff::Timestamp;
use nodeproof_decision::{Lock, Registration, Revocation, TpmRegistration, Trust};
use nodeproof_protocol::Fingerprint;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::plan::Change;
use crate::*;

fn claim(n: u8) -> Claim {
    format!("aws/111122223333/eu-west-1/i-0000000{n}").parse().unwrap()
}

pub fn registered_record(name: &NodeName) -> Record {
    let registration = Registration {
        identity_key: Fingerprint::of(b"key"),
        name: name.clone(),
        group: "workers".parse().unwrap(),
        address: [198, 18, 0, 11].into(),
        joined_at: Timestamp::UNIX_EPOCH,
        renewed_at: Timestamp::UNIX_EPOCH,
        profile: Default::default(),
        tpm: None,
        kops: None,
        join_by: None,
    };
    Record { registration: Some(registration), ..Record::default() }
}

/// Returns the swaps of a join that takes `name` from whoever owns it.
async fn plan_join(ledger: &(dyn Ledger + 'static), instance: u8, name: &str) -> Vec<Swap> {
    let stored = ledger.record(&claim(instance)).await.unwrap();
    let name =
        stored.value.registration.map_or(name.parse().unwrap(), |registration| registration.name);
    let change =
        Change { instance: claim(instance), from: stored.revision, to: registered_record(&name) };
    plan::join(change, vec![(Lock::Name(name.clone()), ledger.lock_state(&name).await.unwrap())])
}

async fn plan_edit(ledger: &Sqlite, instance: u8, edit: fn(Record) -> Record) -> Vec<Swap> {
    let Stored { value, revision } = ledger.record(&claim(instance)).await.unwrap();
    let change = Change { instance: claim(instance), from: revision, to: edit(value.clone()) };
    plan::amend(ledger, change, &value).await.unwrap()
}

fn revoke(record: Record) -> Record {
    record.revoked(Revocation { at: Timestamp::UNIX_EPOCH, by: "root".into(), note: None })
}

fn lapse(record: Record) -> Record {
    record.lapsed(Timestamp::MAX)
}

fn fresh() -> (tempfile::TempDir, Sqlite) {
    let dir = tempfile::tempdir().unwrap();
    let ledger = Sqlite::create(&dir.path().join("ledger.db")).unwrap();
    (dir, ledger)
}

#[tokio::test]
async fn of_two_instances_that_race_for_a_name_one_wins_and_the_other_leaves_nothing() {
    let (dir, ledger) = fresh();
    let other_process = Sqlite::open(&dir.path().join("ledger.db"), Sharing::Always).unwrap();
    let (first, second) = (plan_join(&ledger, 1, "n").await, plan_join(&ledger, 2, "n").await);
    let results = tokio::join!(ledger.swap(first), other_process.swap(second));
    assert!(matches!(results, (Ok(()), Err(Error::Conflict)) | (Err(Error::Conflict), Ok(()))));
    assert_eq!(ledger.records().await.unwrap().len(), 1);
}

#[tokio::test]
async fn of_two_instances_that_race_for_a_tpm_one_wins_and_a_successor_takes_name_and_tpm_at_once()
{
    let (_dir, ledger) = fresh();
    let (ledger, key): (&dyn Ledger, _) = (&ledger, Fingerprint::of(b"ek"));
    let plan = async |instance, name: &str| {
        let (name, tpm) = (
            name.parse().unwrap(),
            TpmRegistration {
                attestation_key: None,
                endorsement_key: key,
                trust: Trust::FirstUse,
                reset_count: 1,
                holds_identity: false,
                boot: None,
                trial_failure: None,
            },
        );
        let mut to = registered_record(&name);
        to.registration.as_mut().unwrap().tpm = Some(tpm);
        let locks = vec![
            (Lock::Name(name.clone()), ledger.lock_state(&name).await.unwrap()),
            (Lock::Tpm(key), ledger.lock_owner_at_revision(&Lock::Tpm(key)).await.unwrap()),
        ];
        plan::join(Change { instance: claim(instance), from: Revision::default(), to }, locks)
    };
    let (first, second) = (plan(1, "a").await, plan(2, "b").await);
    assert_eq!(
        (ledger.swap(first).await, ledger.swap(second).await),
        (Ok(()), Err(Error::Conflict))
    );
    for (instance, name) in [(3, "a"), (4, "c")] {
        ledger.swap(plan(instance, name).await).await.unwrap();
        let registered_record: Vec<_> = ledger
            .records()
            .await
            .unwrap()
            .into_iter()
            .filter(|(_, record)| record.registration.is_some())
            .collect();
        assert_eq!((registered_record.len(), &registered_record[0].0), (1, &claim(instance)));
    }
}

#[tokio::test]
async fn a_join_under_way_does_not_undo_a_revocation() {
    let (_dir, ledger) = fresh();
    for _first_join_then_renewal in 0..2 {
        let join = plan_join(&ledger, 1, "n").await;
        ledger.swap(plan_edit(&ledger, 1, revoke).await).await.unwrap();
        assert_eq!(ledger.swap(join).await, Err(Error::Conflict));
        assert!(ledger.record(&claim(1)).await.unwrap().value.revocation.is_some());
    }
}

#[tokio::test]
async fn a_takeover_drops_the_old_registration_and_keeps_its_revocation() {
    let (_dir, ledger) = fresh();
    ledger.swap(plan_join(&ledger, 1, "n").await).await.unwrap();
    ledger.swap(plan_edit(&ledger, 1, revoke).await).await.unwrap();
    ledger.swap(plan_join(&ledger, 2, "n").await).await.unwrap();
    assert_eq!(
        ledger.record(&claim(1)).await.unwrap().value,
        revoke(registered_record(&"n".parse().unwrap())).unregistered()
    );
    assert_eq!(ledger.owner(&"n".parse().unwrap()).await.unwrap().value, Some(claim(2)));

    ledger.swap(plan_edit(&ledger, 1, |old| old.reinstated(Timestamp::MAX)).await).await.unwrap();
    ledger.swap(plan_edit(&ledger, 2, Record::unregistered).await).await.unwrap();
    assert_eq!(ledger.owner(&"n".parse().unwrap()).await.unwrap().value, Some(claim(2)));

    ledger.swap(plan_edit(&ledger, 2, lapse).await).await.unwrap();
    assert!(
        matches!(&ledger.records().await.unwrap()[..], [(_, reinstated)] if reinstated.is_blank())
    );
    assert_eq!(ledger.owner(&"n".parse().unwrap()).await.unwrap().value, None);
}

#[tokio::test]
async fn an_object_that_was_deleted_and_made_again_is_not_the_one_that_was_read() {
    let (_dir, ledger) = fresh();
    let enroll = |record: Record| record.enrolled(Timestamp::UNIX_EPOCH);
    ledger.swap(plan_edit(&ledger, 1, enroll).await).await.unwrap();
    let stale = plan_edit(&ledger, 1, enroll).await;
    ledger.swap(plan_edit(&ledger, 1, |_| Record::default()).await).await.unwrap();
    ledger.swap(plan_edit(&ledger, 1, revoke).await).await.unwrap();
    assert_eq!(ledger.swap(stale).await, Err(Error::Conflict));
}

#[test]
fn a_file_that_is_not_a_ledger_of_this_format_is_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    let sql =
        |path: &Path, sql| rusqlite::Connection::open(path).unwrap().execute_batch(sql).unwrap();
    let [foreign, newer, text] = ["foreign", "newer", "text"].map(|name| dir.path().join(name));
    sql(&foreign, "CREATE TABLE theirs (x)");
    sql(&newer, "PRAGMA application_id = 1313886790; PRAGMA user_version = 2");
    std::fs::write(&text, "some notes\n".repeat(100)).unwrap();

    for (path, words) in
        [(foreign, "another program"), (newer, "newer release"), (text, "not a database")]
    {
        let before = std::fs::read(&path).unwrap();
        let message = Sqlite::open(&path, Sharing::Always).err().unwrap().to_string();
        assert!(message.contains(words), "{message}");
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}

#[tokio::test]
async fn a_record_that_cannot_be_read_is_an_error_and_not_an_empty_record() {
    let (dir, ledger) = fresh();
    ledger.swap(plan_edit(&ledger, 1, revoke).await).await.unwrap();
    let db = rusqlite::Connection::open(dir.path().join("ledger.db")).unwrap();
    db.execute("UPDATE objects SET value = '{'", []).unwrap();
    assert!(matches!(ledger.record(&claim(1)).await, Err(Error::DamagedObject { .. })));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// Plans interleave swap by swap, and any plan may be interrupted, as in a store with no
    /// transactions.
    #[test]
    fn no_interleaving_registers_one_name_twice(steps in prop::collection::vec((0..9_u8, 0..3_u8, 0..2_u8), 80)) {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let (_dir, ledger) = fresh();
            let mut plans: [Vec<Swap>; 3] = Default::default();
            for (what, who, name) in steps {
                let plan = &mut plans[who as usize];
                match what {
                    0 => *plan = plan_edit(&ledger, who, Record::unregistered).await,
                    8 => *plan = plan_edit(&ledger, who, lapse).await,
                    _ if what == 1 || plan.is_empty() => *plan = plan_join(&ledger, who, &format!("n{name}")).await,
                    _ if ledger.swap(vec![plan.remove(0)]).await.is_err() => plan.clear(),
                    _ => {}
                }
                let mut names = HashSet::new();
                for registration in ledger.records().await.unwrap().into_iter().filter_map(|(_, record)| record.registration) {
                    assert!(names.insert(registration.name));
                }
            }
        });
    }
}
