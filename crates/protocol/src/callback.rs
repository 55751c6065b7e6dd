//! The callback consists of one fixed-size frame in each direction, over plain TCP. See
//! `proto/callback.md`.
//!
//! Both frames are authenticated with a key derived from the TLS exporter, so only the process that
//! holds the join's TLS session can answer, and it answers only the verifier at the other end of
//! that session.

use ring::hmac;

use crate::{Exporter, random};

const MAGIC: &[u8; 4] = b"NPC1";
const NONCE_LEN: usize = 32;
const TAG_LEN: usize = 32;

pub const CHALLENGE_LEN: usize = MAGIC.len() + NONCE_LEN + TAG_LEN;
pub const ANSWER_LEN: usize = MAGIC.len() + TAG_LEN;

pub type ChallengeFrame = [u8; CHALLENGE_LEN];
pub type AnswerFrame = [u8; ANSWER_LEN];

/// The verifier's side of one callback.
pub struct Challenge {
    key: hmac::Key,
    nonce: [u8; NONCE_LEN],
}

impl Challenge {
    pub fn fresh(exporter: &Exporter) -> Self {
        Self::with_nonce(exporter, random())
    }

    pub(crate) fn with_nonce(exporter: &Exporter, nonce: [u8; NONCE_LEN]) -> Self {
        Self { key: key(exporter), nonce }
    }

    pub fn frame(&self) -> ChallengeFrame {
        let tag = hmac::sign(&self.key, &challenge_input(&self.nonce));
        frame(&[&self.nonce, tag.as_ref()])
    }

    /// Checks the answer in constant time. It consumes the challenge, so a caller gets only one
    /// guess.
    #[must_use]
    pub fn is_answered_by(self, answer: &AnswerFrame) -> bool {
        answer
            .strip_prefix(MAGIC)
            .is_some_and(|tag| hmac::verify(&self.key, &answer_input(&self.nonce), tag).is_ok())
    }
}

/// Computes the agent's answer. A challenge from any other session gets a tag of zeros. An honest
/// verifier learns from that tag that the agent at this address is not its caller, and an attacker
/// learns nothing.
pub fn answer(exporter: &Exporter, challenge: &ChallengeFrame) -> AnswerFrame {
    let key = key(exporter);
    let (magic, rest) = challenge.split_at(MAGIC.len());
    let (nonce, tag) = rest.split_at(NONCE_LEN);
    if magic == MAGIC && hmac::verify(&key, &challenge_input(nonce), tag).is_ok() {
        frame(&[hmac::sign(&key, &answer_input(nonce)).as_ref()])
    } else {
        frame(&[&[0; TAG_LEN]])
    }
}

fn key(exporter: &Exporter) -> hmac::Key {
    let secret = hmac::Key::new(hmac::HMAC_SHA256, &exporter.0);
    hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&secret, b"nodeproof callback").as_ref())
}

// The two directions use different prefixes, so that an echoed challenge is not a valid answer.
fn challenge_input(nonce: &[u8]) -> Vec<u8> {
    [b"challenge", nonce].concat()
}

fn answer_input(nonce: &[u8]) -> Vec<u8> {
    [b"answer", nonce].concat()
}

fn frame<const LEN: usize>(fields: &[&[u8]]) -> [u8; LEN] {
    let mut frame = [0; LEN];
    frame[..MAGIC.len()].copy_from_slice(MAGIC);
    frame[MAGIC.len()..].copy_from_slice(&fields.concat());
    frame
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const DECLINED: AnswerFrame =
        *b"NPC1\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

    fn challenge() -> Challenge {
        Challenge::with_nonce(&[1; 32].into(), [7; 32])
    }

    #[test]
    fn only_the_same_session_is_answered() {
        assert!(challenge().is_answered_by(&answer(&[1; 32].into(), &challenge().frame())));
        assert_eq!(answer(&[2; 32].into(), &challenge().frame()), DECLINED);
        assert!(!challenge().is_answered_by(&DECLINED));
    }

    #[test]
    fn an_echo_of_the_challenges_tag_is_not_an_answer() {
        assert!(!challenge().is_answered_by(&frame(&[&challenge().frame()[36..]])));
    }

    #[test]
    fn every_bit_of_both_frames_is_checked() {
        for bit in 0..CHALLENGE_LEN * 8 {
            let mut edited = challenge().frame();
            edited[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(answer(&[1; 32].into(), &edited), DECLINED, "bit {bit}");
        }
        for bit in 0..ANSWER_LEN * 8 {
            let mut edited = answer(&[1; 32].into(), &challenge().frame());
            edited[bit / 8] ^= 1 << (bit % 8);
            assert!(!challenge().is_answered_by(&edited), "bit {bit}");
        }
    }

    #[test]
    fn no_two_challenges_share_a_nonce() {
        let nonces: HashSet<_> =
            (0..1000).map(|_| Challenge::fresh(&[1; 32].into()).nonce).collect();
        assert_eq!(nonces.len(), 1000);
    }
}
