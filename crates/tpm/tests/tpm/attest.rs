//! Tests structures that no TPM would sign or hold. They are made with a software key.

use nodeproof_tpm::{
    AttestationKey, Boot, Endorsement, EventLog, Hash, Pcrs, Public, Quote, Roots, Sha256, tools,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CustomExtension, IsCa, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as P256, EcdsaKeyPair, KeyPair as _};

const AK: u32 = 0x0005_0072;
const EK: u32 = 0x0003_00b2;

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

struct Fake {
    pair: EcdsaKeyPair,
    pcrs: Pcrs,
}

impl Fake {
    fn new() -> Self {
        let pkcs8 = EcdsaKeyPair::generate_pkcs8(&P256, &SystemRandom::new()).unwrap();
        let pair = EcdsaKeyPair::from_pkcs8(&P256, pkcs8.as_ref(), &SystemRandom::new()).unwrap();
        Self { pair, pcrs: [(Hash::Sha256, [(0, vec![1; 32]), (9, vec![2; 32])].into())].into() }
    }

    fn public(&self, attributes: u32, parameters: &str) -> Vec<u8> {
        let (x, y) = self.pair.public_key().as_ref()[1..].split_at(32);
        [
            hex::decode(format!("0023000b{attributes:08x}0000{parameters}00030010")).unwrap(),
            sized(x),
            sized(y),
        ]
        .concat()
    }

    fn ek(&self, attributes: u32) -> Vec<u8> {
        self.public(attributes, "0006008000430010")
    }

    fn ak(&self, attributes: u32) -> Vec<u8> {
        self.public(attributes, "00100018000b")
    }

    fn key(&self) -> AttestationKey {
        AttestationKey::parse(&self.ak(AK), &Endorsement::parse(&self.ek(EK)).unwrap()).unwrap()
    }

    fn message(&self, kind: &str, hierarchy: u8, body: &[u8]) -> Vec<u8> {
        let name = Public::parse(&self.ak(AK)).unwrap().name;
        let signer =
            [&[0, 0x0b], Hash::Sha256.of(&[&[0x40, 0, 0, hierarchy], &name]).as_ref()].concat();
        // These fields are the clock, a reset count of 5, the restart count, a flag and the
        // firmware's version.
        let counts = [&[9; 8][..], &5_u32.to_be_bytes(), &[9; 13]].concat();
        [hex::decode(kind).unwrap(), sized(&signer), sized(b"nonce"), counts, body.into()].concat()
    }

    fn quote(&self, kind: &str, hierarchy: u8, bitmap: &str, values: &[u8]) -> Vec<u8> {
        let selection = hex::decode(format!("00000001000b03{bitmap}")).unwrap();
        self.message(
            kind,
            hierarchy,
            &[selection, sized(Hash::Sha256.of(&[values]).as_ref())].concat(),
        )
    }

    fn sign(&self, message: &[u8]) -> Vec<u8> {
        let signature = self.pair.sign(&SystemRandom::new(), message).unwrap();
        [vec![0, 0x18, 0, 0x0b], sized(&signature.as_ref()[..32]), sized(&signature.as_ref()[32..])]
            .concat()
    }

    fn check(&self, message: &[u8]) -> String {
        let quote = Quote { message, signature: &self.sign(message) };
        self.key()
            .check_quote(quote, b"nonce", &self.pcrs)
            .map_or_else(|why| why.to_string(), |_| "passes".into())
    }
}

#[test]
fn a_quote_is_exactly_the_one_that_was_asked_for() {
    let (mut fake, both) = (Fake::new(), [[1; 32], [2; 32]].concat());
    let good = fake.quote("ff5443478018", 0x0b, "010200", &both);
    for (message, words) in [
        (good.clone(), "passes"),
        (fake.quote("ff5443488018", 0x0b, "010200", &both), "not made by a TPM"),
        (fake.quote("ff5443478017", 0x0b, "010200", &both), "another kind"),
        (fake.quote("ff5443478018", 0x01, "010200", &both), "not in the endorsement hierarchy"),
        (fake.quote("ff5443478018", 0x0b, "010000", &both[..32]), "leaves out"),
        (fake.quote("ff5443478018", 0x0b, "010001", &both), "PCR 16, for which there is no value"),
        (fake.quote("ff5443478018", 0x0b, "010200", &[0; 64]), "not those that were quoted"),
        ([&good[..], &[0]].concat(), "after its end"),
    ] {
        assert!(fake.check(&message).contains(words), "{words}: {}", fake.check(&message));
    }
    let quote = Quote { message: &good, signature: &fake.sign(&good) };
    let quoted = fake.key().check_quote(quote, b"nonce", &fake.pcrs).unwrap();
    assert_eq!((quoted.counters().reset_count, quoted.pcrs()), (5, &fake.pcrs));
    let values = [(0, Sha256([1; 32])), (9, Sha256([2; 32]))];
    assert_eq!(Boot::quoted(&quoted, &[]).pcrs(), &values.into());

    fake.pcrs = [(Hash::Sha256, [(0, both[..31].into()), (9, both[31..].into())].into())].into();
    assert!(fake.check(&good).contains("wrong size"));
}

#[test]
fn a_certification_is_of_the_key_that_comes_with_it_and_in_the_signer_s_own_scheme() {
    let (fake, other) = (Fake::new(), Fake::new());
    let [held, on_disk] = [&fake, &other].map(|of| of.public(0x0004_0072, "00100010"));
    let name = Public::parse(&held).unwrap().name;
    let message = fake.message("ff5443478017", 0x0b, &[sized(&name), sized(b"")].concat());
    let signature = fake.sign(&message);
    let quote = || Quote { message: &message, signature: &signature };
    fake.key().check_certified(quote(), b"nonce", &held).unwrap();
    let refusal = fake.key().check_certified(quote(), b"nonce", &on_disk).unwrap_err();
    assert!(refusal.to_string().contains("certified another key"), "{refusal}");

    let endorsement = Endorsement::parse(&fake.ek(EK)).unwrap();
    let with_sha384 = AttestationKey::parse(&fake.public(AK, "00100018000c"), &endorsement);
    let refusal = with_sha384.unwrap().check_certified(quote(), b"nonce", &held).unwrap_err();
    assert!(refusal.to_string().contains("own scheme"), "{refusal}");
}

#[test]
fn each_attribute_of_each_key_counts() {
    let fake = Fake::new();
    let ek = Endorsement::parse(&fake.ek(EK)).unwrap();
    let certified = |public: &[u8], named: &[u8]| {
        let message = fake.message(
            "ff5443478017",
            0x0b,
            &[sized(&Public::parse(named).unwrap().name), sized(b"")].concat(),
        );
        fake.key().check_certified(
            Quote { message: &message, signature: &fake.sign(&message) },
            b"nonce",
            public,
        )
    };
    for (bit, name) in [
        (1, "fixedTPM"),
        (4, "fixedParent"),
        (5, "sensitiveDataOrigin"),
        (16, "restricted"),
        (17, "decrypt"),
        (18, "sign"),
    ] {
        assert!(
            AttestationKey::parse(&fake.ak(AK ^ 1 << bit), &ek)
                .unwrap_err()
                .to_string()
                .ends_with(name)
        );
        assert!(
            Endorsement::parse(&fake.ek(EK ^ 1 << bit)).unwrap_err().to_string().ends_with(name)
        );
        let identity = fake.ak(AK ^ 1 << bit);
        assert_eq!(certified(&identity, &identity).is_ok(), [16, 17].contains(&bit), "{name}");
    }
    assert!(certified(&fake.ak(AK), &fake.ek(EK)).unwrap_err().to_string().contains("another key"));
    for weak in ["001000180004", "00100010"] {
        assert!(
            AttestationKey::parse(&fake.public(AK, weak), &ek)
                .unwrap_err()
                .to_string()
                .contains("SHA-256 or better")
        );
    }
    let mut by_sha1 = fake.ak(AK);
    by_sha1[3] = 4;
    assert!(AttestationKey::parse(&by_sha1, &ek).unwrap_err().to_string().contains("SHA-1"));
    assert!(Endorsement::parse(&fake.public(EK, "0006008000410010")).is_err());
}

#[test]
fn no_two_challenges_are_alike_and_a_guess_fails() {
    let fake = Fake::new();
    let ek = Endorsement::parse(&fake.ek(EK)).unwrap();
    let [(first, secret), (second, other)] = [(); 2].map(|()| ek.challenge(&fake.key()).unwrap());
    assert!(first.credential != second.credential && first.seed != second.seed);
    // The seed is a curve point, encoded as two coordinates with size prefixes.
    assert_eq!(
        (first.seed.len(), &first.seed[..2], &first.seed[34..36]),
        (68, &[0, 32][..], &[0, 32][..])
    );
    assert!(secret.check(&[0; 32]).is_err() && other.check(&[]).is_err());
}

#[test]
fn only_a_ca_within_its_limits_links_a_chain() {
    let key = || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let named = |name: &str, is_ca, usage| {
        let mut parameters = CertificateParams::default();
        parameters.distinguished_name.push(rcgen::DnType::CommonName, name);
        (parameters.is_ca, parameters.key_usages) = (is_ca, vec![usage]);
        parameters
    };
    type Edit = fn(&mut [CertificateParams; 3]);
    let cases: [(Edit, &str); 7] = [
        (|_| {}, "passes"),
        (|[root, ..]| root.is_ca = IsCa::Ca(BasicConstraints::Constrained(0)), "may not issue"),
        (|[_, middle, _]| middle.is_ca = IsCa::ExplicitNoCa, "may not issue"),
        (
            |[_, middle, _]| middle.key_usages = vec![KeyUsagePurpose::DigitalSignature],
            "may not issue",
        ),
        (|[_, middle, _]| middle.not_after = rcgen::date_time_ymd(2020, 1, 1), "valid only from"),
        (|[.., leaf]| leaf.is_ca = IsCa::Ca(BasicConstraints::Unconstrained), "is a CA's"),
        (
            |[.., leaf]| {
                leaf.custom_extensions =
                    vec![CustomExtension::from_oid_content(&[1, 2, 3], vec![5, 0])];
                leaf.custom_extensions[0].set_criticality(true);
            },
            "unknown critical extension",
        ),
    ];
    for (edit, words) in cases {
        let ca = |name| {
            named(name, IsCa::Ca(BasicConstraints::Unconstrained), KeyUsagePurpose::KeyCertSign)
        };
        let mut chain = [
            ca("root"),
            ca("middle"),
            named("", IsCa::ExplicitNoCa, KeyUsagePurpose::KeyAgreement),
        ];
        edit(&mut chain);
        let ([root, middle, leaf], ek) = (chain, key());
        let root = CertifiedIssuer::self_signed(root, key()).unwrap();
        let middle = CertifiedIssuer::signed_by(middle, key(), &root).unwrap();
        let (leaf, ek) = (
            leaf.signed_by(&ek, &middle).unwrap(),
            tools::key(&ek.subject_public_key_info()).unwrap(),
        );
        let now = "2030-01-01T00:00:00Z".parse().unwrap();
        let verdict = Roots::new(vec![root.der().to_vec()], false).unwrap().check(
            &ek,
            leaf.der(),
            middle.der(),
            now,
        );
        assert!(
            verdict.map_or_else(|why| why.to_string(), |()| "passes".into()).contains(words),
            "{words}"
        );

        // A root that comes with the certificate is not trusted, and the search does not loop on
        // it.
        let all = [middle.der().to_vec(), root.der().repeat(7)].concat();
        let refusal = Roots::default().check(&ek, leaf.der(), &all, now).unwrap_err().to_string();
        assert!(words != "passes" || refusal.contains(r#""CN=root" is not among"#), "{refusal}");
    }
}

#[test]
fn a_tangle_of_intermediates_ends_and_an_oversized_one_links_nothing() {
    let ca = |padding: usize| {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.custom_extensions =
            vec![CustomExtension::from_oid_content(&[1, 2, 3], vec![0; padding])];
        parameters
    };
    let [root_key, middle_key, ek] = [(); 3].map(|()| KeyPair::generate().unwrap());
    let root = CertifiedIssuer::self_signed(ca(1), &root_key).unwrap();
    let check = |roots: &Roots, issuer: &rcgen::Issuer<&KeyPair>, intermediates: &[u8]| {
        let mut leaf = CertificateParams::default();
        leaf.key_usages = vec![KeyUsagePurpose::KeyAgreement];
        let (leaf, key) =
            (leaf.signed_by(&ek, issuer).unwrap(), tools::key(&ek.subject_public_key_info()));
        roots.check(
            &key.unwrap(),
            leaf.der(),
            intermediates,
            "2030-01-01T00:00:00Z".parse().unwrap(),
        )
    };
    // The certificates share one name and one key, so each is the issuer of every other.
    let tangle: Vec<_> =
        (1..9).flat_map(|n| ca(n).self_signed(&root_key).unwrap().der().to_vec()).collect();
    assert!(
        check(&Roots::default(), &root, &tangle).unwrap_err().to_string().contains("too tangled")
    );

    let roots = Roots::new(vec![root.der().to_vec()], false).unwrap();
    for (padding, passes) in [(7000, true), (8192, false)] {
        let middle = CertifiedIssuer::signed_by(ca(padding), &middle_key, &root).unwrap();
        assert_eq!(check(&roots, &middle, middle.der()).is_ok(), passes);
    }
}

#[test]
fn an_issuer_whose_attributes_are_not_sorted_links_and_its_own_bytes_are_what_is_signed() {
    use rcgen::{DnType, SigningKey};
    let wrap = |tag: u8, content: &[u8]| match (content.len() as u16).to_be_bytes() {
        [0, short @ 0..128] => [&[tag, short], content].concat(),
        [0, long] => [&[tag, 0x81, long], content].concat(),
        [high, low] => [&[tag, 0x82, high, low], content].concat(),
    };
    let (mut root, mut leaf) = (CertificateParams::default(), CertificateParams::default());
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    root.distinguished_name.push(DnType::CountryName, "TW");
    leaf.key_usages = vec![KeyUsagePurpose::KeyAgreement];
    let [root_key, ek] = [(); 2].map(|()| KeyPair::generate().unwrap());
    let root = CertifiedIssuer::self_signed(root, &root_key).unwrap();
    let sorted = leaf.signed_by(&ek, &root).unwrap();
    let (_, parsed) = x509_parser::parse_x509_certificate(sorted.der()).unwrap();

    // This puts both attributes in one set, the longer first, as Nuvoton's certificates do.
    let (body, name) = (parsed.tbs_certificate.as_ref(), parsed.issuer().as_raw());
    let (common_name, country) = name[2..].split_at(2 + usize::from(name[3]));
    let unsorted = wrap(0x30, &wrap(0x31, &[&common_name[2..], &country[2..]].concat()));
    let at = body.windows(name.len()).position(|bytes| bytes == name).unwrap();
    let start = 2 + usize::from(body[1] & 0x7f);
    let body = wrap(0x30, &[&body[start..at], &unsorted, &body[at + name.len()..]].concat());
    let algorithm =
        &body[body.windows(4).position(|bytes| bytes == [0x30, 10, 6, 8]).unwrap()..][..12];

    let (roots, key) =
        (Roots::new(vec![root.der().to_vec()], true), tools::key(&ek.subject_public_key_info()));
    let (roots, key) = (roots.unwrap(), key.unwrap());
    for (signed, passes) in [(&body[..], true), (parsed.tbs_certificate.as_ref(), false)] {
        let signature = wrap(3, &[&[0], &root_key.sign(signed).unwrap()[..]].concat());
        let certificate = wrap(0x30, &[&body, algorithm, &signature].concat());
        assert_eq!(roots.check(&key, &certificate, &[], Default::default()).is_ok(), passes);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn damaged_structures_never_panic_and_a_damaged_quote_never_passes(
        which in 0..5_usize,
        edits in prop::collection::vec((any::<u8>(), prop_oneof![Just(0), Just(0xff), any::<u8>()]), 1..4),
        cut in any::<u8>(),
    ) {
        static FAKE: std::sync::LazyLock<Fake> = std::sync::LazyLock::new(Fake::new);
        let message = FAKE.quote("ff5443478018", 0x0b, "010200", &[[1; 32], [2; 32]].concat());
        let log = [hex::decode("0000000003000000").unwrap(), vec![0; 20], vec![33, 0, 0, 0], b"Spec ID Event03\0".to_vec(),
            hex::decode("0000000000020002010000000b00200000070000000100008001000000").unwrap(), vec![0x0b, 0], vec![9; 32], vec![40, 0, 0, 0], vec![1; 40]];
        let mut parts = [message.clone(), FAKE.sign(&message), FAKE.ak(AK), FAKE.ek(EK), log.concat()];
        let (whole, bytes) = (parts[which].clone(), &mut parts[which]);
        edits.into_iter().for_each(|(at, byte)| bytes[usize::from(at) % whole.len()] = byte);
        bytes.truncate(usize::from(cut) * 4);
        let (bytes, is_whole) = (bytes.clone(), *bytes == whole);

        let passes = FAKE.key().check_quote(Quote { message: &parts[0], signature: &parts[1] }, b"nonce", &FAKE.pcrs).is_ok();
        prop_assert_eq!(passes, is_whole || which > 1);
        let _ = (FAKE.check(&bytes), tools::key(&bytes), tools::pcrs(&bytes), Endorsement::parse(&bytes).map(|ek| ek.challenge(&FAKE.key()).is_ok()));
        let _ = EventLog::parse(&bytes).map(|log| (log.pcrs(), log.events.iter().map(|event| event.text()).collect::<Vec<_>>()));
    }
}
