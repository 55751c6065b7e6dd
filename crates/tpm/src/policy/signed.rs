//! Checks PCR 11 against the signature that `systemd-measure` makes for a unified kernel image.

use nodeproof_protocol::Bytes;
use serde::Deserialize;

use super::{Boot, Rules};
use crate::systemd::{self, IMAGE_PCR};
use crate::{Hash, Result, Sha256, SigningKey, ensure, error};

/// The stub measures what the image's signature does not cover into these: another command line, add-ons,
/// credentials and system extensions.
pub(super) const ADDITIONS: [u8; 2] = [12, 13];
/// An image has one signature for each phase and key. The limit bounds the work on a hostile file.
const MAX_TRIED: usize = 16;

#[derive(Deserialize)]
struct SignatureFile {
    sha256: Vec<Signed>,
}

#[derive(Deserialize)]
struct Signed {
    pol: Sha256,
    sig: Bytes,
}

pub(super) fn check(keys: &[SigningKey], rules: &Rules, boot: &Boot) -> Result<()> {
    ensure!(
        !boot.measured(IMAGE_PCR)?.is_empty(),
        "nothing was measured into PCR 11, so this is no unified kernel image"
    );
    // Every phase of this boot counts, so that a denied image cannot pass at another.
    let values = systemd::with_phases(boot.settled(IMAGE_PCR)?);
    let digests = Vec::from_iter(values.iter().map(policy_digest));
    if let Some(denied) = values.iter().chain(&digests).find(|one| rules.denied.contains(one)) {
        return Err(error!("the policy denies this unified kernel image, as {denied}"));
    }

    let file = systemd::signature_in(boot.log(IMAGE_PCR)?).ok_or_else(|| error!("the machine sent no tpm2-pcr-signature.json. The image needs a .pcrsig section, and the agent a release that sends it"))?;
    let SignatureFile { sha256 } = serde_json::from_slice(file).map_err(|_| {
        error!("tpm2-pcr-signature.json has no SHA-256 signatures that can be read")
    })?;
    let fitting = Vec::from_iter(
        sha256.iter().filter(|signed| digests.contains(&signed.pol)).take(MAX_TRIED),
    );
    ensure!(
        !fitting.is_empty(),
        "no signature in tpm2-pcr-signature.json is for the image that booted"
    );
    let is_trusted = |Signed { pol, sig }: &&Signed| {
        keys.iter().any(|key| key.signed_digest(Hash::Sha256, &Sha256::of(&pol.0).0, &sig.0))
    };
    ensure!(fitting.iter().any(is_trusted), "no key in signed_by has signed the image that booted");

    // With a `command_line` rule, that rule judges PCR 12.
    for index in ADDITIONS.into_iter().filter(|index| *index != 12 || rules.command_line.is_none())
    {
        if let Some(added) = boot
            .measured(index)?
            .iter()
            .find(|added| !added.is_separator() && !rules.loader_events.contains(&added.digest))
        {
            let what = if index == 12 {
                "the command line changed, or the image got an add-on"
            } else {
                "the image got a system extension"
            };
            return Err(error!(
                "{what}: {} ({}) is not among loader_events",
                added.place(),
                added.digest
            ));
        }
    }
    Ok(())
}

/// Returns the digest of the TPM policy "PCR 11 of the SHA-256 bank has this value", which is what is signed.
fn policy_digest(value: &Sha256) -> Sha256 {
    const POLICY_PCR: [u8; 4] = [0, 0, 0x01, 0x7f];
    const SELECTION: [u8; 10] = [0, 0, 0, 1, 0, 0x0b, 3, 0, 0x08, 0];
    Sha256::of(&[&Sha256::ZERO.0[..], &POLICY_PCR, &SELECTION, &Sha256::of(&value.0).0].concat())
}
