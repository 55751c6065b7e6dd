//! These tests speak continuous attestation to a real verifier, with a key in software for a TPM.

use nodeproof_agent::keys::PrivateKey;
use nodeproof_agent::{Listen, Settings};
use nodeproof_protocol::Bytes;
use nodeproof_protocol::attestation::{Challenge, MAX_ANSWER_BYTES};
use nodeproof_tests::attester::{Attester, Booted, Session};
use nodeproof_tests::firmware::{Firmware, ImaList};
use nodeproof_tests::{Daemon, Site, Subnet, bench, wait_until};
use nodeproof_tpm::Sha256;
use serde_json::json;
use tokio::io::AsyncWriteExt;

const RULES: &str = "continuous: {interval: 1s, stale_after: 1h}";

fn list() -> ImaList {
    ImaList::after(&Firmware::good()).running(&["/bin/a", "/bin/b"])
}

async fn world(keys: &[&str], machines: u8) -> (Site, Daemon, Vec<Attester>) {
    let subnet = Subnet::fresh();
    let site = Site::init(&subnet.host(1), "");
    ["tpm: optional", "endorsement: {trust: [first_use]}"]
        .iter()
        .chain(keys)
        .for_each(|line| site.configure_workers(line));
    site.write("ima.yaml", &json!({ "digests": (["/bin/a", "/bin/b", "/bin/c"].map(|path| Sha256::of(path.as_bytes()))) }).to_string());
    (0..machines).for_each(|n| _ = site.list(&format!("w{n}"), &subnet.host(10 + n)));
    let (verifier, mut all) = (site.serve(), Vec::new());
    for n in 0..machines {
        let identity = bench::join_as(
            Settings { listen: Listen::Address(subnet.host(10 + n).address), ..site.settings() },
            format!("w{n}"),
        )
        .await;
        let attester =
            Attester::new(&format!("w{n}"), identity, Booted::new(&Firmware::good(), &list()));
        attester.register(&*site.open_ledger(), Some(attester.public())).await;
        all.push(attester);
    }
    (site, verifier, all)
}

async fn connect(site: &Site, attester: &mut Attester) -> (Session, Challenge) {
    let mut session = attester.open(site).await;
    let challenge = attester.settle(&mut session).await;
    (session, challenge)
}

/// Sends one quote and any whole evidence that is then asked for. Returns the state and the problem.
async fn round(attester: &mut Attester, (session, challenge): &mut (Session, Challenge)) -> String {
    let answer = attester.answer(session, challenge);
    session.send(&answer).await;
    *challenge = attester.settle(session).await;
    challenge.status.as_ref().unwrap().to_string()
}

#[tokio::test]
async fn a_quote_that_changes_nothing_writes_nothing_and_sends_only_new_entries() {
    let (site, mut verifier, mut all) = world(&[RULES, "ima: {policy: ima.yaml}"], 1).await;
    let mut session = connect(&site, &mut all[0]).await;
    let (ledger, instance) = (site.open_ledger(), "inventory/w0".parse().unwrap());
    let before = ledger.record(&instance).await.unwrap();
    all[0].booted = Booted::new(&Firmware::good(), &list().running(&["/bin/c"]));
    assert_eq!(round(&mut all[0], &mut session).await, "good");
    assert_eq!(session.1.ima.as_ref().unwrap().bytes, all[0].booted.ima.len() as u64);
    site.reload(&mut verifier).unwrap();
    assert_eq!(round(&mut all[0], &mut session).await, "good", "a session outlives a reload");
    connect(&site, &mut all[0]).await;
    assert_eq!(ledger.record(&instance).await.unwrap(), before);
    assert_eq!(site.records("attestation_changed").len(), 1);
    assert!(
        site.get("/metrics")
            .await
            .contains("nodeproof_attestations_total{outcome=\"unchanged\"} 3")
    );
}

#[tokio::test]
async fn an_entry_that_is_logged_before_its_extend_is_judged_with_the_next_quote() {
    let (site, _verifier, mut all) = world(&[RULES, "ima: {policy: ima.yaml}"], 1).await;
    let mut session = connect(&site, &mut all[0]).await;
    let longer = list().running(&["/tmp/x"]);
    all[0].booted = Booted {
        pcrs: all[0].booted.pcrs.clone(),
        event_log: Firmware::good().log(),
        ima: longer.bytes(),
    }
    .into();
    assert_eq!(round(&mut all[0], &mut session).await, "good");
    all[0].booted = Booted::new(&Firmware::good(), &longer);
    assert!(
        round(&mut all[0], &mut session)
            .await
            .starts_with("bad: the IMA policy does not allow /tmp/x (sha256:")
    );
}

#[tokio::test]
async fn a_replayed_or_foreign_or_partial_quote_is_refused_and_changes_nothing() {
    let (site, _verifier, mut all) = world(&[RULES, "ima: {policy: ima.yaml}"], 2).await;
    let (mut session, challenge) = connect(&site, &mut all[0]).await;
    let old = all[0].answer(&session, &challenge);
    session.send(&old).await;
    session.next().await.unwrap();
    session.send(&old).await;
    assert!(session.next().await.unwrap_err().contains("tpm_untrusted"));
    site.refusal("tpm_untrusted", "for another session or nonce");

    // A machine in the middle passes on the right nonce, but the quote is bound to another session.
    let ((mut one, challenge), (other, _)) =
        (connect(&site, &mut all[0]).await, connect(&site, &mut all[0]).await);
    one.send(&all[0].answer(&other, &challenge)).await;
    one.next().await.unwrap_err();
    site.refusal("tpm_untrusted", "for another session or nonce");

    let (mut session, challenge) = connect(&site, &mut all[0]).await;
    let foreign = all[1].answer(&session, &challenge);
    session.send(&foreign).await;
    session.next().await.unwrap_err();
    assert_eq!(site.refusal("tpm_untrusted", "is not the attestation key's")["node"], "w0");

    let (mut session, challenge) = connect(&site, &mut all[0]).await;
    let mut partial = all[0].answer(&session, &challenge);
    partial.quote =
        all[0].answer(&session, &Challenge { pcrs: (0..10).collect(), ..challenge }).quote;
    session.send(&partial).await;
    session.next().await.unwrap_err();
    site.refusal("tpm_untrusted", "leaves out PCRs");
    assert_eq!(site.records("attestation_changed").len(), 1);
    site.run("audit replay").assert_success();
}

#[tokio::test]
async fn only_the_admitted_machine_gets_a_session() {
    let (site, _verifier, mut all) = world(&[RULES], 2).await;
    let forged =
        all[0].open_with(&site, |open| open.signature = Bytes(vec![1; 70])).await.next().await;
    assert!(forged.is_err());
    assert_eq!(site.records("refused").len(), 1);
    let elsewhere =
        all[0].open_with(&site, |open| open.cluster = "other".parse().unwrap()).await.next().await;
    assert!(elsewhere.unwrap_err().contains("wrong_cluster"));
    let stranger = Attester::new("w0", PrivateKey::generate(), all[0].booted.clone());
    assert_eq!(
        stranger.open(&site).await.next().await.unwrap_err(),
        "this machine is not admitted"
    );

    all[1].register(&*site.open_ledger(), None).await;
    assert_eq!(
        all[1].open(&site).await.next().await.unwrap_err(),
        "this machine must first join again"
    );
    assert!(site.run("nodes list").assert_success().contains("at-join"));

    let mut sessions = Vec::new();
    for _ in 0..4 {
        sessions.push(connect(&site, &mut all[0]).await);
    }
    assert_eq!(
        all[0].open(&site).await.next().await.unwrap_err(),
        "this machine has too many sessions"
    );
    sessions[0].0.tls.write_u32(MAX_ANSWER_BYTES as u32 + 1).await.unwrap();
    sessions[0].0.next().await.unwrap_err();
    site.run("nodes revoke w0");
    assert_eq!(all[0].open(&site).await.next().await.unwrap_err(), "this machine is not admitted");
}

#[tokio::test]
async fn a_clock_that_went_back_is_bad_until_a_reboot_and_a_reboot_alone_is_not() {
    let (site, verifier, mut all) = world(&[RULES], 1).await;
    let attester = &mut all[0];
    let mut session = connect(&site, attester).await;
    attester.counters.clock += 5000;
    assert_eq!(round(attester, &mut session).await, "good");
    attester.counters.clock -= 3000;
    assert!(round(attester, &mut session).await.contains("went back"));

    verifier.stop().assert_success();
    let _verifier = site.serve();
    attester.counters.clock += 1_000_000;
    let mut session = connect(&site, attester).await;
    assert!(
        round(attester, &mut session).await.starts_with("bad"),
        "neither time nor a restart heals it"
    );
    for _ in 0..2 {
        (attester.counters.reset_count, attester.counters.clock) =
            (attester.counters.reset_count + 1, 1);
        assert_eq!(round(attester, &mut session).await, "good");
    }
    attester.counters.reset_count -= 1;
    assert!(round(attester, &mut session).await.contains("went back"));
}

#[tokio::test]
async fn a_clock_that_went_back_is_not_forgotten_while_the_ledger_cannot_be_written() {
    let (site, _verifier, mut all) = world(&[RULES], 1).await;
    let attester = &mut all[0];
    let mut session = connect(&site, attester).await;
    attester.counters.clock += 5000;
    assert_eq!(round(attester, &mut session).await, "good");
    let ledger = rusqlite::Connection::open(site.path("ledger.db")).unwrap();
    let fail = "CREATE TRIGGER fail BEFORE INSERT ON objects BEGIN SELECT RAISE(FAIL, 'full'); END";
    ledger.execute(fail, []).unwrap();

    attester.counters.clock -= 3000;
    let mut session = attester.open(&site).await;
    let challenge = session.next().await.unwrap();
    let answer = attester.answer(&session, &challenge);
    session.send(&answer).await;
    assert!(session.next().await.is_err());
    ledger.execute("DROP TRIGGER fail", []).unwrap();
    attester.counters.clock += 60_000;
    let (_, challenge) = connect(&site, attester).await;
    assert!(challenge.status.unwrap().to_string().contains("went back"));
}

#[tokio::test]
async fn silence_makes_a_good_machine_stale_and_leaves_a_bad_one_bad() {
    let (site, mut verifier, mut all) =
        world(&["continuous: {interval: 1s, stale_after: 3s}", "ima: {policy: ima.yaml}"], 2).await;
    all[1].booted = Booted::new(&Firmware::good(), &list().running(&["/tmp/x"]));
    connect(&site, &mut all[1]).await;
    let mut session = connect(&site, &mut all[0]).await;
    assert!(site.wait_for_health("w0", "stale").contains("has sent no quote"));
    assert_eq!(site.health("w1")["state"], "bad");
    assert_eq!(round(&mut all[0], &mut session).await, "good");

    site.edit("nodeproof.yaml", "interval: 1s, stale_after: 3s", "enabled: false");
    site.edit("nodeproof.yaml", "ima: {policy: ima.yaml}", "");
    site.reload(&mut verifier).unwrap();
    wait_until("no machine has a health", || {
        site.health("w0").is_null() && site.health("w1").is_null()
    });
    assert_eq!(
        all[0].open(&site).await.next().await.unwrap_err(),
        "this machine attests only when it joins"
    );
}

#[tokio::test]
async fn an_outage_of_the_verifier_makes_no_machine_stale() {
    let (site, verifier, mut all) =
        world(&["continuous: {interval: 1s, stale_after: 5s}"], 2).await;
    connect(&site, &mut all[0]).await;
    connect(&site, &mut all[1]).await;
    verifier.stop().assert_success();
    let _verifier = site.serve();
    // The second machine falls silent after the restart, which shows that `stale_after` has passed for both.
    connect(&site, &mut all[1]).await;
    site.wait_for_health("w1", "stale");
    assert_eq!(site.health("w0")["state"], "good");
    site.wait_for_health("w0", "stale");
}

#[tokio::test]
async fn a_trial_teaches_a_policy_and_replay_judges_the_evidence_again() {
    let (site, mut verifier, mut all) = world(&[RULES], 2).await;
    site.write("trial.yaml", "version: 1");
    site.configure_workers("ima: {trial_policy: trial.yaml}");
    site.reload(&mut verifier).unwrap();
    all[1].booted = Booted::new(&Firmware::good(), &list().running(&["/bin/odd\n\u{1b}[2J: x"]));
    let mut sessions = [connect(&site, &mut all[0]).await, connect(&site, &mut all[1]).await];
    assert!(site.run("nodes show w0").assert_success().contains("does not allow /bin/a"));
    assert_eq!(site.health("w0")["state"], "good");

    let learned = site.run("tpm ima learn --group workers").assert_success();
    assert!(!learned.contains('\u{1b}') && learned.matches("- sha256:").count() == 3, "{learned}");
    site.write("ima.yaml", &site.run("tpm ima learn w0").assert_success());
    site.edit("nodeproof.yaml", "trial_policy: trial.yaml", "policy: ima.yaml");
    let proposed = format!("audit replay --policy {}", site.path("nodeproof.yaml").display());
    site.run(&proposed).fails(1, "would be: bad: the IMA policy does not allow /bin/odd");
    site.reload(&mut verifier).unwrap();
    assert_eq!(round(&mut all[0], &mut sessions[0]).await, "good");
    assert!(round(&mut all[1], &mut sessions[1]).await.starts_with("bad"));
    site.run("tpm ima learn w1").fails(1, "--refused");
    site.run("audit replay").assert_success();
    assert!(site.run("audit query --findings").assert_success().contains("its attestation is bad"));

    site.write("ima.yaml", &learned);
    site.reload(&mut verifier).unwrap();
    assert_eq!(round(&mut all[1], &mut sessions[1]).await, "good", "it recovers by itself");
}

#[tokio::test]
async fn a_restored_ledger_keeps_a_bad_machine_bad() {
    let (site, verifier, mut all) = world(&[RULES, "ima: {policy: ima.yaml}"], 1).await;

    let backup = site.path("backup");
    site.run(&format!("ledger backup --out {}", backup.display())).assert_success();
    all[0].booted = Booted::new(&Firmware::good(), &list().running(&["/tmp/x"]));
    connect(&site, &mut all[0]).await;
    verifier.stop().assert_success();
    site.run(&format!("ledger restore --from {}", backup.display())).assert_success();
    assert_eq!(site.health("w0")["state"], "bad");
}

#[tokio::test]
async fn a_machine_that_flaps_stays_bad_until_it_reboots() {
    let (site, _verifier, mut all) = world(&[RULES, "ima: {policy: ima.yaml}"], 1).await;
    let (attester, honest) = (&mut all[0], Booted::new(&Firmware::good(), &list()));
    let mut states = Vec::new();
    for ima in [honest.ima.clone(), Vec::new()].into_iter().cycle().take(11) {
        attester.booted =
            Booted { pcrs: honest.pcrs.clone(), event_log: honest.event_log.clone(), ima }.into();
        states.push(connect(&site, attester).await.1.status.unwrap().state);
    }
    assert_eq!(states[7..], ["bad", "good", "bad", "bad"]);
    attester.counters.reset_count += 1;
    assert_eq!(connect(&site, attester).await.1.status.unwrap().state, "good");
}

#[tokio::test]
async fn a_shorter_interval_makes_no_waiting_machine_stale() {
    let (site, mut verifier, mut all) = world(&["continuous: {interval: 10m}"], 2).await;
    let _waiting = connect(&site, &mut all[0]).await;
    site.edit("nodeproof.yaml", "interval: 10m", "interval: 1s, stale_after: 3s");
    site.reload(&mut verifier).unwrap();
    connect(&site, &mut all[1]).await;
    site.wait_for_health("w1", "stale");
    assert_eq!(site.health("w0")["state"], "good");
}
