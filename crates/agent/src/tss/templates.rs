//! Builds key templates as the bytes of a TPMT_PUBLIC. A primary key is derived from every byte of
//! its template, so the templates are spelled out here instead of relying on a library's defaults.

use nodeproof_agent::Error;
use nodeproof_agent::tpm::KeyKind;
use tss_esapi::structures::{EccPoint, Public};
use tss_esapi::traits::UnMarshall;

use super::device::failed;

const RSA: u16 = 0x01;
const AES: u16 = 0x06;
const SHA256: u16 = 0x0b;
const SHA384: u16 = 0x0c;
const NULL: u16 = 0x10;
const ECDSA: u16 = 0x18;
const ECC: u16 = 0x23;
const CFB: u16 = 0x43;
const P256: u16 = 3;
const P384: u16 = 4;

/// These bits are fixedTPM, fixedParent and sensitiveDataOrigin.
const BOUND: u32 = 0x32;
const USER_WITH_AUTH: u32 = 1 << 6;
const ADMIN_WITH_POLICY: u32 = 1 << 7;
const NO_DA: u32 = 1 << 10;
const RESTRICTED: u32 = 1 << 16;
const DECRYPT: u32 = 1 << 17;
const SIGN: u32 = 1 << 18;

/// The TCG's EK Credential Profile defines policy A for the low range and policy B for the high
/// range.
const POLICY_A: &str = "837197674484b3f81a90cc8d46a5d724fd52d76e06520b64f2a1da1b331469aa";
const POLICY_B_SHA256: &str = "ca3d0a99a2b93906f7a3342414efcfb3a385d44cd1fd459089d19b5071c0b7a0";
const POLICY_B_SHA384: &str = "b26e7d28d11a50bc53d882bcf5fd3a1a074148bb35d3b4e4cb1c0ad9bde419cacb47ba09699646150f9fc000f3f80e12";

pub fn endorsement_key(kind: KeyKind, is_high: bool) -> Vec<u8> {
    let attributes =
        BOUND | ADMIN_WITH_POLICY | RESTRICTED | DECRYPT | if is_high { USER_WITH_AUTH } else { 0 };
    let policy = if is_high { POLICY_B_SHA256 } else { POLICY_A };
    let zeros = |count| sized(&vec![0; if is_high { 0 } else { count }]);
    match kind {
        KeyKind::Rsa => [
            head(RSA, SHA256, attributes, policy),
            words(&[AES, 128, CFB, NULL, 2048, 0, 0]),
            zeros(256),
        ]
        .concat(),
        KeyKind::P256 => [
            head(ECC, SHA256, attributes, policy),
            words(&[AES, 128, CFB, NULL, P256, NULL]),
            zeros(32),
            zeros(32),
        ]
        .concat(),
        KeyKind::P384 => [
            head(ECC, SHA384, attributes, POLICY_B_SHA384),
            words(&[AES, 256, CFB, NULL, P384, NULL, 0, 0]),
        ]
        .concat(),
    }
}

pub fn attestation_key() -> Result<Public, Error> {
    signing_key(RESTRICTED, b"nodeproof attestation key")
}

pub fn identity_key(seed: &[u8; 32]) -> Result<Public, Error> {
    signing_key(0, seed)
}

/// Parses a template. A nonce is placed at the start of the key's `unique` field and padded with
/// zeros.
pub fn parse(template: &[u8], nonce: Option<&[u8]>) -> Result<Public, Error> {
    let parse = || {
        let mut public = Public::unmarshall(template)?;
        let padded = |nonce: &[u8], size| {
            nonce.iter().copied().chain(std::iter::repeat(0)).take(size).collect::<Vec<_>>()
        };
        match (&mut public, nonce) {
            (Public::Rsa { unique, .. }, Some(nonce)) => *unique = padded(nonce, 256).try_into()?,
            (Public::Ecc { unique, .. }, Some(nonce)) => {
                *unique = EccPoint::new(padded(nonce, 32).try_into()?, vec![0; 32].try_into()?)
            }
            _ => {}
        }
        Ok::<_, tss_esapi::Error>(public)
    };
    parse().map_err(failed("reading a key's template"))
}

fn signing_key(more: u32, unique: &[u8]) -> Result<Public, Error> {
    let head = head(ECC, SHA256, BOUND | USER_WITH_AUTH | NO_DA | SIGN | more, "");
    parse(
        &[head, words(&[NULL, ECDSA, SHA256, P256, NULL]), sized(unique), sized(&[])].concat(),
        None,
    )
}

fn head(kind: u16, name_hash: u16, attributes: u32, policy: &str) -> Vec<u8> {
    let policy = hex::decode(policy).expect("the policies are in hex");
    [words(&[kind, name_hash]), attributes.to_be_bytes().into(), sized(&policy)].concat()
}

fn words(words: &[u16]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&words(&[bytes.len() as u16]), bytes].concat()
}
