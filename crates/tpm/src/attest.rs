//! Checks the statements that a TPM signs about itself: quotes, and the certification of a key.
//! Every trusted value is read from the signed bytes.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

use crate::key::Signature;
use crate::public::SIGN;
use crate::reader::Reader;
use crate::{AttestationKey, Hash, Key, Public, Result, ensure, error};

/// A restricted key refuses to sign external data that starts with this value.
const MAGIC: u32 = 0xff54_4347;
const CERTIFY: u16 = 0x8017;
const QUOTE: u16 = 0x8018;
const MAX_BANKS: u32 = 16;

/// PCR values, by bank and then by index.
pub type Pcrs = BTreeMap<Hash, BTreeMap<u8, Vec<u8>>>;

/// A signed statement from a TPM, not yet verified.
#[derive(Clone, Copy)]
pub struct Quote<'a> {
    /// A TPMS_ATTEST.
    pub message: &'a [u8],
    /// A TPMT_SIGNATURE.
    pub signature: &'a [u8],
}

/// PCR values whose signature has been verified. Nothing is known about any other PCR.
#[derive(Debug, Clone)]
pub struct Quoted {
    pcrs: Pcrs,
    counters: Counters,
}

/// When a TPM signed, by its own count. In this order of fields, a later statement never sorts lower: after
/// a power cut the clock may go back, but the reset count then rises.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Counters {
    /// The number of reboots since the TPM was last cleared.
    pub reset_count: u32,
    /// The number of wakes from sleep since the latest reboot.
    pub restart_count: u32,
    /// How long the TPM has had power, in milliseconds.
    pub clock: u64,
}

/// The verified header that all attestations share, with the rest still unread in `body`.
struct Attested<'a> {
    signer: &'a [u8],
    counters: Counters,
    signature: Signature,
    body: Reader<'a>,
}

impl Quoted {
    pub fn pcrs(&self) -> &Pcrs {
        &self.pcrs
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }
}

impl AttestationKey {
    /// Verifies a quote. `values` must hold exactly the PCRs that were requested.
    pub fn check_quote(&self, quote: Quote, nonce: &[u8], values: &Pcrs) -> Result<Quoted> {
        let quoted = read_quote(self.open(quote, QUOTE, nonce)?, values)?;
        ensure!(quoted.pcrs == *values, "the quote leaves out PCRs that were asked for");
        Ok(quoted)
    }

    /// Verifies that this TPM holds the key in `public`, and returns that key.
    pub fn check_certified(
        &self,
        certification: Quote,
        nonce: &[u8],
        public: &[u8],
    ) -> Result<Key> {
        let (mut body, public) =
            (self.open(certification, CERTIFY, nonce)?.body, Public::parse(public)?);
        let (name, _qualified) = (body.sized()?, body.sized()?);
        body.finish()?;
        ensure!(name == public.name, "the TPM certified another key");
        public.check_attributes("identity key", &[SIGN], &[])?;
        Ok(public.key)
    }

    fn open<'a>(&self, quote: Quote<'a>, kind: u16, nonce: &[u8]) -> Result<Attested<'a>> {
        let attested = self.public.key.open(quote, kind, nonce)?;
        let Signature { scheme, hash, .. } = attested.signature;
        ensure!(
            (scheme, hash) == self.scheme,
            "the signature is not in the attestation key's own scheme"
        );
        // For keys in other hierarchies the TPM obfuscates its reset count, and an obfuscated count
        // could be mistaken for a reboot.
        let is_placed = self.qualified_names.iter().any(|place| place == attested.signer);
        ensure!(is_placed, "the attestation key is not in the endorsement hierarchy");
        Ok(attested)
    }
}

impl Key {
    /// Verifies a quote with a bare public key, which may be an unrestricted key that signs
    /// anything. `known` may hold more PCRs than the quote covers.
    pub fn check_quote(&self, quote: Quote, nonce: &[u8], known: &Pcrs) -> Result<Quoted> {
        read_quote(self.open(quote, QUOTE, nonce)?, known)
    }

    fn open<'a>(
        &self,
        Quote { message, signature }: Quote<'a>,
        kind: u16,
        nonce: &[u8],
    ) -> Result<Attested<'a>> {
        let signature = Signature::parse(signature)?;
        ensure!(self.signed(message, &signature), "the signature is not the attestation key's");
        let mut body = Reader::new("the attestation", message);
        ensure!(body.u32()? == MAGIC, "what was signed was not made by a TPM");
        ensure!(body.u16()? == kind, "what was signed is another kind of attestation");
        let signer = body.sized()?;
        ensure!(body.sized()? == nonce, "the attestation is for another session or nonce");
        let counters = Counters {
            clock: body.array().map(u64::from_be_bytes)?,
            reset_count: body.u32()?,
            restart_count: body.u32()?,
        };
        let _safe_and_firmware = body.take(1 + 8)?;
        Ok(Attested { signer, counters, signature, body })
    }
}

fn read_quote(
    Attested { counters, signature, mut body, .. }: Attested,
    known: &Pcrs,
) -> Result<Quoted> {
    let (mut pcrs, mut in_order) = (Pcrs::new(), Vec::new());
    let banks = body.u32()?;
    ensure!(banks <= MAX_BANKS, "the quote selects {banks} banks");
    for _ in 0..banks {
        let (bank, size) = (Hash::from_id(body.u16()?)?, body.u8()?);
        for index in selected(body.take(size)?)? {
            let value = known.get(&bank).and_then(|values| values.get(&index));
            let value = value.ok_or_else(|| {
                error!("the quote covers {bank} PCR {index}, for which there is no value")
            })?;
            // Without this check, bytes could move from one value to the next and keep the same
            // digest.
            ensure!(
                value.len() == bank.size(),
                "the value of {bank} PCR {index} has the wrong size"
            );
            pcrs.entry(bank).or_default().insert(index, value.clone());
            in_order.push(&value[..]);
        }
    }
    let digest = body.sized()?;
    body.finish()?;
    // The digest uses the signature's hash algorithm, which may differ from the bank's.
    ensure!(
        signature.hash.of(&in_order).as_ref() == digest,
        "the PCR values are not those that were quoted"
    );
    Ok(Quoted { pcrs, counters })
}

/// Returns the PCR indices in a selection bitmap, where PCR n is bit n % 8 of byte n / 8.
pub(crate) fn selected(bitmap: &[u8]) -> Result<impl Iterator<Item = u8>> {
    ensure!(bitmap.len() <= 4, "a selection has more than 32 PCRs");
    Ok((0..bitmap.len() as u8 * 8)
        .filter(|index| bitmap[usize::from(index / 8)] >> (index % 8) & 1 == 1))
}
