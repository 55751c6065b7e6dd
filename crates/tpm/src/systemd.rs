//! What systemd adds to a boot after the firmware's log has ended.
//!
//! It extends PCRs with fixed words as the boot goes on, so one boot has several values. The agent appends
//! those events and the image's PCR signature to the firmware's log, so that one file is all the evidence.

use std::collections::BTreeSet;

use serde::Deserialize;

use crate::eventlog::{self, Event, EventLog, NO_ACTION};
use crate::{Hash, Sha256};

/// This PCR measures a unified kernel image, and then each boot phase.
pub const IMAGE_PCR: u8 = 11;
/// The phases in their order. A system may leave any out, and before version 255 it logs none.
const PHASES: [&str; 6] = ["enter-initrd", "leave-initrd", "sysinit", "ready", "shutdown", "final"];
const SIGNATURE_LABEL: &[u8] = b"nodeproof tpm2-pcr-signature.json\0";
const ACTION: u32 = 5;

/// One record of `/run/log/systemd/tpm2-measure.log`.
#[derive(Deserialize)]
struct Measurement {
    pcr: u8,
    content: Content,
}

#[derive(Deserialize)]
struct Content {
    string: String,
}

/// Returns the firmware's log with systemd's events and the signature appended. A log that has no SHA-256
/// bank, or that would then be too large, is returned as it is.
pub fn complete_log(firmware: Vec<u8>, user_space: &[u8], signature: Option<&[u8]>) -> Vec<u8> {
    let Some(length) = EventLog::parse(&firmware)
        .ok()
        .filter(|log| log.banks.contains(&Hash::Sha256))
        .map(|log| log.length)
    else {
        return firmware;
    };
    // In a JSON text sequence, each record starts with this separator.
    let records = user_space
        .split(|byte| *byte == 0x1e)
        .filter_map(|json| serde_json::from_slice::<Measurement>(json).ok());
    // The phases are left out, so that a boot has the same log at each of them.
    let markers = records.filter(|one| one.pcr < 16 && is_marker(one.content.string.as_bytes()));
    let mut more = Vec::from_iter(
        markers.flat_map(|one| Event::encode(one.pcr, ACTION, one.content.string.as_bytes())),
    );
    more.extend(
        signature
            .map(|json| Event::encode(IMAGE_PCR, NO_ACTION, &[SIGNATURE_LABEL, json].concat()))
            .unwrap_or_default(),
    );
    if more.is_empty() || length + more.len() > eventlog::MAX_BYTES {
        firmware
    } else {
        [&firmware[..length], &more].concat()
    }
}

pub(crate) fn signature_in<'a>(log: &EventLog<'a>) -> Option<&'a [u8]> {
    log.events.iter().find_map(|event| event.data.strip_prefix(SIGNATURE_LABEL))
}

/// Returns whether the event's digest shows it to be one of systemd's words. No file or command that a
/// loader measures can be such a word, so no rule needs to judge it.
pub(crate) fn is_from_user_space(event: &Event, digest: Sha256) -> bool {
    is_marker(event.data) && Sha256::of(event.data) == digest
        || event.pcr == u32::from(IMAGE_PCR)
            && PHASES.iter().any(|phase| Sha256::of(phase.as_bytes()) == digest)
}

fn is_marker(text: &[u8]) -> bool {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b":._-".contains(byte);
    text == b"os-separator"
        || text.starts_with(b"nvpcr-") && text.len() <= 512 && text.iter().all(is_plain)
}

/// Returns the values that PCR 11 can have in a boot from `value` on, that value included.
pub(crate) fn with_phases(value: Sha256) -> BTreeSet<Sha256> {
    PHASES.iter().fold([value].into(), |mut values, phase| {
        let digest = Sha256::of(phase.as_bytes());
        values.extend(Vec::from_iter(values.iter().map(|value| value.extended(digest))));
        values
    })
}
