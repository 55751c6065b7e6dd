//! Tests whether a TPM is trusted for a machine, and what it attests to.

use nodeproof_decision::Trust::*;
use nodeproof_decision::*;
use nodeproof_protocol::tpm::TpmProof;
use nodeproof_protocol::{Bytes, ReasonCode};
use nodeproof_tpm::Roots;
use rcgen::{BasicConstraints, CertifiedIssuer, IsCa, KeyPair, KeyUsagePurpose, PublicKeyData};

use crate::chip::*;
use crate::world::*;

#[track_caller]
fn assert_refused(result: Result<Admitted, Refusal>, code: ReasonCode, words: &str) {
    let refusal = refusal(result);
    assert!(refusal.code() == code && refusal.message().contains(words), "{refusal}");
}

#[track_caller]
fn assert_untrusted(machine: &Attesting, words: &str) {
    assert_refused(machine.join(), ReasonCode::TpmUntrusted, words);
}

#[test]
fn each_part_of_the_proof_counts() {
    type Edit = fn(&mut TpmProof);
    let cases: [(Edit, &str); 4] = [
        (|proof| proof.secret.0[0] ^= 1, "is not in the TPM"),
        (|proof| proof.quote = Chip::new(0).quote(b""), "not the attestation key's"),
        (|proof| proof.pcrs[3].0[0] ^= 1, "not those that were quoted"),
        (|proof| proof.pcrs.push(Bytes(vec![1; 32])), "not those that were asked for"),
    ];
    for (edit, words) in cases {
        assert_refused(Attesting::joined().join_with(edit), ReasonCode::TpmUntrusted, words);
    }
}

#[test]
fn a_tpm_is_needed_by_the_group_by_a_listing_or_by_an_earlier_join() {
    let without = |machine: &Attesting, words| {
        assert_refused(machine.world.join(), ReasonCode::TpmRequired, words)
    };
    let mut machine = Attesting::trusting(&[FirstUse]);
    without(&machine, "its group requires");
    machine.rules().need = TpmNeed::Optional;
    assert!(machine.world.join().unwrap().tpm().is_none());
    assert_eq!(
        machine.challenged().0.check_requests(machine.world.finish()).unwrap().endorsement_key(),
        Some(machine.chip.fingerprint())
    );
    machine.rules().need = TpmNeed::Off;
    assert!(machine.join().unwrap().tpm().is_none());
    machine.world.record.enrolled_key = Some(machine.chip.fingerprint());
    without(&machine, "in the inventory or enrolled");
    assert_eq!(machine.trust(), Listed);

    let mut machine = Attesting::joined();
    *machine.rules() = TpmRules::default();
    without(&machine, "joined with a TPM before");
    assert_eq!(machine.trust(), FirstUse);
    machine.chip = Chip::new(1);
    assert_untrusted(&machine, "joined with another TPM");
}

#[test]
fn a_key_that_a_listing_contradicts_falls_through_to_no_weaker_way() {
    let mut machine = Attesting::trusting(&[Cloud, FirstUse]);
    let (own, other) = (machine.chip.fingerprint(), Chip::new(1).fingerprint());
    machine.world.set(Instance::ENDORSEMENT_KEY, &other.to_string());
    assert_untrusted(&machine, "in the inventory");
    machine.world.set(Instance::ENDORSEMENT_KEY, &own.to_string());
    assert_eq!(machine.trust(), Listed);
    assert_eq!(machine.key_to_look_up(), None);
    machine.world.record.enrolled_key = Some(other);
    assert_untrusted(&machine, "by `nodes enroll`");
}

#[test]
fn the_cloud_is_asked_until_it_has_vouched_and_its_word_counts_only_where_it_is_trusted() {
    let asks = |machine: &Attesting| machine.key_to_look_up();
    let mut machine = Attesting::joined();
    machine.reported = Some(Chip::new(1).subject_public_key_info());
    assert_eq!((asks(&machine), machine.trust()), (None, FirstUse));
    machine.rules().trusts.push(Cloud);
    assert_eq!(asks(&machine).as_deref(), Some("p256"));
    assert_untrusted(&machine, "the cloud reports another");
    machine.reported = Some(machine.chip.subject_public_key_info());
    machine.commit();
    machine.reported = None;
    assert_eq!((asks(&machine), machine.trust()), (None, Cloud));
    machine.rules().trusts.clear();
    assert_untrusted(&machine, "is unknown");
}

#[test]
fn a_manufacturer_is_trusted_by_a_certificate_for_that_key() {
    let (mut root, mut leaf) = (parameters("CN=maker", &[]), parameters("CN=chip", &[]));
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    leaf.key_usages = vec![KeyUsagePurpose::KeyAgreement];
    let root = CertifiedIssuer::self_signed(root, new_key()).unwrap();
    let certificate =
        |chip| Some(Bytes(leaf.signed_by(&Chip::new(chip), &root).unwrap().der().to_vec()));

    let mut machine = Attesting::trusting(&[Manufacturer]);
    machine.rules().roots = Roots::new(vec![root.der().to_vec()], false).unwrap();
    assert_untrusted(&machine, "holds no EK certificate");
    machine.chip.certificate = certificate(1);
    assert_untrusted(&machine, "for another key");
    machine.chip.certificate = certificate(0);
    let labels = machine
        .join()
        .unwrap()
        .next_record(&[], None)
        .registration
        .unwrap()
        .profile
        .verified_labels;
    assert!(labels.values().any(|value| value.as_str().contains("manufacturer")), "{labels:?}");
    machine.rules().trusts.clear();
    assert_untrusted(&machine, "is unknown");
}

#[test]
fn a_group_may_want_the_identity_key_in_the_tpm() {
    let mut machine = Attesting::joined();
    machine.rules().holds_identity = true;
    assert_refused(machine.join(), ReasonCode::TpmRequired, "--tpm-identity");
    machine.certifies = Some(new_key());
    assert_untrusted(&machine, "is not the identity key");
    machine.certifies = KeyPair::from_pem(&machine.world.identity.serialize_pem()).ok();
    assert!(machine.join().unwrap().tpm().unwrap().holds_identity);
}

#[test]
fn a_new_identity_key_needs_a_reboot_and_ends_the_old_certificates() {
    let mut machine = Attesting::joined();
    assert!(!machine.join().unwrap().has_new_key());
    machine.world.identity = new_key();
    for reset_count in [6, 7] {
        machine.chip.reset_count = reset_count;
        assert_eq!(refusal(machine.join()).code(), ReasonCode::IdentityConflict);
    }
    machine.chip.reset_count = 8;
    let admitted = machine.join().unwrap();
    assert!(admitted.has_new_key() && admitted.next_record(&[], None).certificates.is_empty());
}

#[test]
fn one_tpm_serves_one_instance_until_that_is_gone() {
    let mut machine = Attesting::joined();
    let record = machine.world.record.clone();
    machine.owner = Some(Owner { instance: claim(ME), record: record.clone() });
    machine.join().unwrap();
    machine.owner = Some(Owner { instance: claim(OTHER), record: record.clone() });
    for gone in [None, Some(ME)] {
        machine.gone = gone;
        let taken = Refusal::TpmTaken { key: machine.chip.fingerprint(), owner: claim(OTHER) };
        assert_eq!(refusal(machine.join()), taken);
    }
    machine.gone = Some(OTHER);
    machine.join().unwrap();
    machine.gone = None;
    machine.owner = Some(Owner { instance: claim(OTHER), record: record.unregistered() });
    machine.join().unwrap();
}

#[test]
fn a_trial_policy_only_reports_and_a_changed_boot_shows() {
    let mut machine = Attesting::joined();
    (machine.rules().policy, machine.rules().trial_policy) = (boot_policy(1), boot_policy(2));
    let admitted = machine.join().unwrap();
    assert!(admitted.findings()[0].contains("trial policy") && !admitted.has_boot_changed());
    drop(admitted);
    machine.chip.booted = 2;
    assert_refused(machine.join(), ReasonCode::TpmPolicy, "PCR 0");
    machine.rules().policy = None;
    let admitted = machine.join().unwrap();
    assert!(admitted.findings().is_empty() && admitted.has_boot_changed());
}

#[test]
fn only_the_machine_s_own_failure_drops_its_certificates() {
    let drops = |result| matches!(refusal(result), Refusal::Tpm { drops_certificates: true, .. });
    let mut machine = Attesting::joined();
    machine.rules().policy = boot_policy(2);
    assert!(!drops(machine.join()));
    machine.rules().drops_certificates = true;
    assert!(drops(machine.join()) && drops(machine.world.join()));
    machine.world.identity = new_key();
    assert!(!drops(machine.join()) && !drops(machine.world.join()));
    machine.chip.reset_count += 1;
    assert!(drops(machine.join()));
}
