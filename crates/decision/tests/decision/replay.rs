//! Tests replaying a past join under a policy, as far as the join got.

use nodeproof_decision::kops::KopsRules;
use nodeproof_decision::replay::{Past, PastQuote, PastTpm, ReplayError};
use nodeproof_decision::*;

use crate::chip::*;
use crate::world::*;

fn replay(Attesting { world, chip, .. }: &Attesting, edit: impl FnOnce(&mut Past)) -> String {
    let quote = PastQuote {
        offer: chip.offer(),
        quote: chip.quote(b"nonce"),
        nonce: b"nonce".into(),
        pcrs: chip.pcrs(),
        holds_identity: false,
        asked_the_cloud: false,
        reported: None,
        event_log: Ok(vec![]),
    };
    let mut past = Past {
        claim: claim(ME),
        lookup: world.lookup(),
        evidence_kind: EvidenceKind::Instance,
        prior: (&world.record).into(),
        kops_caller: None,
        tpm: PastTpm::Quoted(quote.into()),
        is_adopted: false,
        ended_at: None,
        at: world.now,
    };
    edit(&mut past);
    match world.policy.replay(&KopsRules::default(), past) {
        Ok(node) => node.name.to_string(),
        Err(ReplayError::Refused(refusal)) => refusal.code().to_string(),
        Err(ReplayError::Undecided(why)) => format!("undecided: {why}"),
    }
}

fn quote(past: &mut Past) -> &mut PastQuote {
    let PastTpm::Quoted(quote) = &mut past.tpm else { unreachable!() };
    quote
}

#[test]
fn the_window_holds_for_a_first_join_that_got_so_far_and_adopts_nothing() {
    let mut machine = Attesting::trusting(&[Trust::FirstUse]);
    assert_eq!(replay(&machine, |_| {}), "node-a");
    machine.world.wait(3601);
    assert_eq!(replay(&machine, |past| past.ended_at = Some(Check::JoinWindow)), "window_closed");
    assert_eq!(replay(&machine, |past| past.ended_at = Some(Check::Name)), "node-a");
    assert_eq!(replay(&machine, |past| past.is_adopted = true), "node-a");
    assert_eq!(replay(&machine, |past| past.prior = (&World::joined().record).into()), "node-a");
}

#[test]
fn a_quote_is_judged_again_and_what_the_record_lacks_is_undecided() {
    let mut machine = Attesting::trusting(&[Trust::FirstUse]);
    let lose_log = |past: &mut Past| quote(past).event_log = Err("pruned".into());
    assert_eq!(replay(&machine, |past| past.tpm = PastTpm::None), "tpm_required");
    assert_eq!(
        replay(&machine, |past| (past.tpm, past.ended_at) = (PastTpm::None, Some(Check::Callback))),
        "node-a"
    );
    assert_eq!(
        replay(&machine, |past| past.tpm = PastTpm::Unknown("gone".into())),
        "undecided: gone"
    );
    assert_eq!(replay(&machine, |past| quote(past).nonce.clear()), "tpm_untrusted");
    assert_eq!(replay(&machine, lose_log), "node-a");

    machine.rules().policy = boot_policy(2);
    assert_eq!(replay(&machine, |_| {}), "tpm_policy");
    assert_eq!(replay(&machine, lose_log), "undecided: pruned");
    assert_eq!(replay(&machine, |past| past.ended_at = Some(Check::TpmTrust)), "node-a");

    machine.rules().trusts = vec![Trust::Cloud];
    assert!(replay(&machine, |_| {}).starts_with("undecided: the cloud was not asked"));
    assert_eq!(replay(&machine, |past| quote(past).asked_the_cloud = true), "tpm_untrusted");
    machine.rules().need = TpmNeed::Off;
    assert_eq!(replay(&machine, |_| {}), "node-a");
}

#[test]
fn a_fact_that_the_cloud_did_not_give_is_undecided() {
    let mut machine = Attesting::trusting(&[Trust::FirstUse]);
    machine.world.instance.facts.remove("pool");
    assert_eq!(replay(&machine, |_| {}), "no_group");
    machine.world.instance.unknown_facts.insert("pool".into(), "no answer".into());
    assert!(replay(&machine, |_| {}).starts_with("undecided"));
}
