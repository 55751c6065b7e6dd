//! Tests the replay of IMA lists, and the IMA policy.

use nodeproof_tpm::ima::{self, Findings, Policy, Position, Rules};
use nodeproof_tpm::{Sha256, SigningKey};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rcgen::{KeyPair, PublicKeyData, SigningKey as _};

use crate::firmware::{Firmware, ImaList};

fn list(paths: &[String]) -> ImaList {
    ImaList::after(&Firmware::good()).running(&Vec::from_iter(paths.iter().map(String::as_str)))
}

fn verdict(rules: Rules, list: &[u8]) -> Result<(), String> {
    let mut findings = Findings::default();
    Policy::try_from(rules).unwrap().check(&ima::files_in(list).unwrap(), &mut findings);
    findings.verdict().map_err(|why| why.to_string())
}

fn one(path: &str, content: &[u8], signature: &[u8]) -> Vec<u8> {
    let mut list = list(&[]);
    list.0.push(ImaList::entry(path, content, signature));
    list.bytes()
}

#[test]
fn a_file_passes_by_digest_or_signature_and_never_by_path() {
    let (key, other) =
        [(); 2].map(|()| KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()).into();
    let signed = |key: &KeyPair, content: &[u8]| {
        [&[3, 2, 4, 0, 0, 0, 0, 0, 0], &key.sign(content).unwrap()[..]].concat()
    };
    let rules = Rules {
        digests: [Sha256::of(b"sh").into(), Sha256::of(b"old").into()].into(),
        signed_by: vec![SigningKey::from_der(&key.subject_public_key_info()).unwrap()],
        denied: [Sha256::of(b"old").into()].into(),
        ..Rules::default()
    };
    let passes = |path, content, signature: &[u8]| {
        verdict(rules.clone(), &one(path, content, signature)).is_ok()
    };
    assert!(passes("/tmp/renamed", b"sh", &[]));
    assert_eq!(verdict(rules.clone(), &one("/bin/new", b"new", &signed(&key, b"new"))), Ok(()));
    assert!(!passes("/bin/sh", b"evil", &[]) && !passes("boot_aggregate", b"evil", &[]));
    assert!(
        !passes("/bin/new", b"evil", &signed(&key, b"new"))
            && !passes("/bin/new", b"new", &signed(&other, b"new"))
    );
    assert!(!passes("/bin/old", b"old", &signed(&key, b"old")));
}

#[test]
fn a_violation_counts_whatever_its_text_says() {
    let (honest, mut bytes) = (list(&[]), one("/bin/sh", b"sh", &[]));
    bytes[honest.bytes().len() + 4..][..20].fill(0);
    assert_eq!(
        Position::START.values(&bytes).last(),
        Some(honest.pcr().extended(Sha256([0xff; 32])))
    );
    let rules = Rules { digests: [Sha256::of(b"sh").into()].into(), ..Rules::default() };
    assert!(verdict(rules.clone(), &bytes).unwrap_err().contains("a violation"));
    assert_eq!(verdict(Rules { allow_violations: true, ..rules }, &bytes), Ok(()));
}

#[test]
fn a_list_past_the_limit_is_refused_and_a_verdict_stays_short() {
    assert!(
        Position::START
            .advance(&vec![0; ima::MAX_BYTES + 1], Sha256::ZERO)
            .unwrap_err()
            .to_string()
            .contains("more than")
    );
    let problem =
        verdict(Rules::default(), &list(&vec!["x".repeat(4000); 200]).bytes()).unwrap_err();
    assert!(problem.len() < 2000 && problem.ends_with("and 195 more"), "{problem}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_replay_in_two_parts_finds_what_a_whole_one_does(paths in prop::collection::vec(".{0,20}", 0..12), cut: prop::sample::Index) {
        let (whole, first) = (list(&paths), list(&paths[..cut.index(paths.len() + 1)]));
        let bytes = whole.bytes();
        let (middle, early) = Position::START.advance(&bytes, first.pcr()).unwrap();
        let (end, late) = middle.advance(&bytes[middle.bytes as usize..], whole.pcr()).unwrap();
        prop_assert_eq!((end, [early, late].concat()), Position::START.advance(&bytes, whole.pcr()).unwrap());
    }

    #[test]
    fn no_edit_of_a_list_changes_what_it_proves(paths in prop::collection::vec("[a-z]{1,9}", 1..6), at: prop::sample::Index, bits in 1_u8.., is_cut: bool) {
        let (honest, mut edited) = (list(&paths), list(&paths).bytes());
        let at = at.index(edited.len());
        if is_cut { edited.truncate(at) } else { edited[at] ^= bits }
        if let Ok((_, entries)) = Position::START.advance(&edited, honest.pcr()) {
            let bytes = honest.bytes();
            prop_assert_eq!(entries, Position::START.advance(&bytes, honest.pcr()).unwrap().1);
        }
    }
}
