//! Implements as much of a TPM in software as a join needs. The lab tests run the same joins with
//! swtpm.

use aes::cipher::KeyIvInit;
use nodeproof_decision::*;
use nodeproof_protocol::message::Finish;
use nodeproof_protocol::tpm::{Attested, CertifiedKey, TpmChallenge, TpmOffer, TpmProof};
use nodeproof_protocol::{Bytes, Fingerprint};
use nodeproof_tpm::{Endorsement, Hash, QUOTED_PCRS, Rules, Sha256};
use rcgen::{KeyPair, PublicKeyData, SignatureAlgorithm};
use ring::hmac;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as P256, EcdsaKeyPair, KeyPair as _};

use crate::world::{World, new_key};

/// These points are P-256's generator and its inverse. Their private keys are 1 and -1, so the
/// secret that is shared with either is the peer's own x coordinate.
const X: &str = "6b17d1f2e12c4247f8bce6e563a440f277037d812deb33a0f4a13945d898c296";
const Y: [&str; 2] = [
    "4fe342e2fe1a7f9b8ee7eb4a7c0f9e162bce33576b315ececbb6406837bf51f5",
    "b01cbd1c01e58065711814b583f061e9d431cca994cea1313449bf97c840ae0a",
];

pub struct Chip {
    endorsement: Vec<u8>,
    attestation: EcdsaKeyPair,
    pub certificate: Option<Bytes>,
    pub reset_count: u32,
    pub clock: u64,
    /// Every byte of every PCR has this value.
    pub booted: u8,
}

/// Holds a machine with a TPM, and what the cloud and the ledger say about that TPM.
pub struct Attesting {
    pub world: World,
    pub chip: Chip,
    pub certifies: Option<KeyPair>,
    pub reported: Option<Vec<u8>>,
    pub owner: Option<Owner>,
    pub gone: Option<&'static str>,
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

/// `shape` is the attributes, an empty policy, the cipher and the scheme.
fn public(shape: &str, point: &[u8]) -> Vec<u8> {
    let head = hex::decode(format!("0023000b{shape}00030010")).unwrap();
    [head, sized(&point[1..33]), sized(&point[33..])].concat()
}

fn name(parts: &[&[u8]]) -> Vec<u8> {
    [&[0, 0x0b], Hash::Sha256.of(parts).as_ref()].concat()
}

/// Returns a boot policy that accepts a chip with this value of `booted`.
pub fn boot_policy(booted: u8) -> Option<nodeproof_tpm::Policy> {
    let pcrs = Some(vec![[(0, Sha256([booted; 32]))].into()]);
    Some(nodeproof_tpm::Policy::new(Rules { pcrs, ..Rules::default() }).unwrap())
}

impl Chip {
    /// `number` is 0 or 1, because there are only two endorsement keys.
    pub fn new(number: usize) -> Self {
        let attestation =
            EcdsaKeyPair::from_pkcs8(&P256, &new_key().serialize_der(), &SystemRandom::new());
        Self {
            endorsement: hex::decode(format!("04{X}{}", Y[number])).unwrap(),
            attestation: attestation.unwrap(),
            certificate: None,
            reset_count: 7,
            clock: 0,
            booted: 1,
        }
    }

    pub fn offer(&self) -> TpmOffer {
        TpmOffer {
            endorsement_key: Bytes(public("000300b200000006008000430010", &self.endorsement)),
            attestation_key: Bytes(public(
                "00050072000000100018000b",
                self.attestation.public_key().as_ref(),
            )),
            certificate: self.certificate.clone(),
            intermediates: None,
        }
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Endorsement::parse(&self.offer().endorsement_key.0).unwrap().fingerprint
    }

    pub fn pcrs(&self) -> Vec<Bytes> {
        vec![Bytes(vec![self.booted; 32]); QUOTED_PCRS.len()]
    }

    pub fn quote(&self, nonce: &[u8]) -> Attested {
        self.quote_of(&self.pcrs(), nonce)
    }

    /// `pcrs` are the values of the first 16 PCRs, with or without IMA's.
    pub fn quote_of(&self, pcrs: &[Bytes], nonce: &[u8]) -> Attested {
        let digest = Hash::Sha256.of(&Vec::from_iter(pcrs.iter().map(|value| &value.0[..])));
        let selection =
            [0, 0, 0, 1, 0, 0x0b, 3, 0xff, if pcrs.len() == 16 { 0xff } else { 0xfb }, 0];
        self.attest(0x18, nonce, &[&selection, &sized(digest.as_ref())[..]].concat())
    }

    fn certify(&self, key: &KeyPair, nonce: &[u8]) -> CertifiedKey {
        let public = public("00040072000000100010", key.der_bytes());
        let certification =
            self.attest(0x17, nonce, &[sized(&name(&[&public])), sized(b"")].concat());
        CertifiedKey { public: Bytes(public), certification }
    }

    fn attest(&self, kind: u8, nonce: &[u8], body: &[u8]) -> Attested {
        let signer = sized(&name(&[&[0x40, 0, 0, 0x0b], &self.name()]));
        let clock =
            [&self.clock.to_be_bytes()[..], &self.reset_count.to_be_bytes(), &[0; 13]].concat();
        let message = [&b"\xffTCG\x80"[..], &[kind], &signer, &sized(nonce), &clock, body].concat();
        let signature = self.attestation.sign(&SystemRandom::new(), &message).unwrap();
        let (r, s) = signature.as_ref().split_at(32);
        Attested {
            message: Bytes(message),
            signature: Bytes([vec![0, 0x18, 0, 0x0b], sized(r), sized(s)].concat()),
        }
    }

    fn activate(&self, TpmChallenge { credential, seed, .. }: &TpmChallenge) -> Bytes {
        let (peer, one) = (&seed.0[2..34], &1_u32.to_be_bytes()[..]);
        let seed = Hash::Sha256.of(&[one, peer, b"IDENTITY\0", peer, &self.endorsement[1..33]]);
        let derive = |label: &[u8], context: &[u8], bits: u32| {
            let key = hmac::Key::new(hmac::HMAC_SHA256, seed.as_ref());
            hmac::sign(&key, &[one, label, context, &bits.to_be_bytes()].concat())
        };
        let (tag, mut sealed) = (&credential.0[2..34], credential.0[34..].to_vec());
        let integrity =
            hmac::Key::new(hmac::HMAC_SHA256, derive(b"INTEGRITY\0", &[], 256).as_ref());
        hmac::verify(&integrity, &[&sealed[..], &self.name()].concat(), tag).unwrap();
        let storage = derive(b"STORAGE\0", &self.name(), 128);
        let cipher =
            cfb_mode::Decryptor::<aes::Aes128>::new_from_slices(&storage.as_ref()[..16], &[0; 16]);
        cipher.unwrap().decrypt(&mut sealed);
        Bytes(sealed[2..].into())
    }

    fn name(&self) -> Vec<u8> {
        name(&[&self.offer().attestation_key.0])
    }
}

/// A chip's public key is its endorsement key.
impl PublicKeyData for Chip {
    fn der_bytes(&self) -> &[u8] {
        &self.endorsement
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl Attesting {
    /// Returns a machine whose group requires a TPM and accepts these sources of trust.
    pub fn trusting(trusts: &[Trust]) -> Self {
        let (world, chip) = (World::new(), Chip::new(0));
        let mut new =
            Self { world, chip, certifies: None, reported: None, owner: None, gone: None };
        (new.rules().need, new.rules().trusts) = (TpmNeed::Required, trusts.into());
        new
    }

    pub fn joined() -> Self {
        let mut new = Self::trusting(&[Trust::FirstUse]);
        new.commit();
        new
    }

    pub fn rules(&mut self) -> &mut TpmRules {
        std::sync::Arc::get_mut(&mut self.world.policy.groups[1].tpm).unwrap()
    }

    pub fn commit(&mut self) {
        self.world.record = self.join().unwrap().next_record(&[self.world.certificate(1)], None);
    }

    pub fn challenged(&self) -> (Challenged, Option<TpmChallenge>) {
        let answered = self
            .world
            .answer()
            .unwrap()
            .challenge_tpm(self.chip.offer(), &self.world.record)
            .unwrap();
        let challenge = answered.tpm_challenge().cloned();
        (answered, challenge)
    }

    pub fn key_to_look_up(&self) -> Option<String> {
        self.challenged()
            .0
            .check_requests(self.world.finish())
            .unwrap()
            .key_to_look_up(&self.world.record)
    }

    pub fn join(&self) -> Result<Admitted, Refusal> {
        self.join_with(|_| {})
    }

    pub fn join_with(&self, edit: fn(&mut TpmProof)) -> Result<Admitted, Refusal> {
        let ((answered, challenge), Self { world, chip, .. }) = (self.challenged(), self);
        let binding = world.session.bind(&world.keys());
        let mut tpm = challenge.map(|challenge| TpmProof {
            secret: chip.activate(&challenge),
            quote: chip.quote(binding.as_bytes()),
            pcrs: chip.pcrs(),
            event_log: Bytes(vec![]),
            identity: self.certifies.as_ref().map(|key| chip.certify(key, binding.as_bytes())),
        });
        tpm.iter_mut().for_each(edit);
        let gone = self.gone.map(crate::world::terminated);
        let said = TpmContext { reported: self.reported.clone(), owner: self.owner.clone(), gone };
        let found = JoinContext { tpm: said, ..world.join_context() };
        answered.check_requests(Finish { tpm, ..world.finish() })?.admit(found, &mut drop).result
    }

    pub fn trust(&self) -> Trust {
        self.join().unwrap().tpm().unwrap().trust
    }
}
