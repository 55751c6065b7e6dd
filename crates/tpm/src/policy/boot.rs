//! One machine's boot: its quoted PCR values, and the events that are proven to have led to them.

use std::collections::BTreeMap;

use nodeproof_protocol::{Fingerprint, printable};

use crate::eventlog::Event;
use crate::systemd::{self, IMAGE_PCR};
use crate::{EventLog, Hash, QUOTED_PCRS, Quoted, Result, Sha256, ensure, error};

const NO_LOG: &str = "the machine sent no event log. Its kernel gets none from some boot loaders when Secure Boot is off; \
otherwise mount securityfs, or check --tpm-event-log";

/// The two values that the TCG allows for a separator.
const SEPARATORS: [&[u8]; 2] = [&[0; 4], &[0xff; 4]];
const BOOT_ACTIONS: [&[u8]; 2] = [
    b"Calling EFI Application from Boot Option",
    b"Returning from EFI Application from Boot Option",
];

/// The SHA-256 bank of one machine, and the log that came with it.
pub struct Boot<'a> {
    pcrs: BTreeMap<u8, Sha256>,
    log: Result<EventLog<'a>>,
}

/// An event from a PCR whose replay matched the quoted value.
pub(super) struct Measured<'a> {
    pub digest: Sha256,
    pub event: &'a Event<'a>,
}

impl<'a> Boot<'a> {
    pub fn quoted(quoted: &Quoted, log: &'a [u8]) -> Self {
        let values = quoted.pcrs().get(&Hash::Sha256).into_iter().flatten();
        Self::recorded(
            values
                .filter_map(|(index, value)| Some((*index, Sha256::from_slice(value)?)))
                .collect(),
            log,
        )
    }

    /// Builds a boot from PCR values that were quoted earlier.
    pub fn recorded(pcrs: BTreeMap<u8, Sha256>, log: &'a [u8]) -> Self {
        Self {
            pcrs,
            log: if log.is_empty() { Err(error!("{NO_LOG}")) } else { EventLog::parse(log) },
        }
    }

    pub fn pcrs(&self) -> &BTreeMap<u8, Sha256> {
        &self.pcrs
    }

    pub(super) fn value(&self, index: u8) -> Result<Sha256> {
        self.pcrs.get(&index).copied().ok_or_else(|| error!("SHA-256 PCR {index} was not quoted"))
    }

    /// Returns the value that a PCR had when user space began. It is the same at every join of one boot.
    /// Without a log that explains the PCR, it is the quoted value.
    pub fn settled(&self, index: u8) -> Result<Sha256> {
        let value = self.value(index)?;
        let replayed = || {
            let (log, events) = (self.log.as_ref().ok()?, self.measured(index).ok()?);
            let has_moved = index == IMAGE_PCR || events.len() < log.extending(index).count();
            has_moved.then(|| {
                events.iter().fold(
                    Sha256(log.initial_value(Hash::Sha256, index).try_into().unwrap_or_default()),
                    |value, measured| value.extended(measured.digest),
                )
            })
        };
        Ok(replayed().unwrap_or(value))
    }

    /// Returns a hash that changes when the machine boots something else.
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&Vec::from_iter(
            QUOTED_PCRS.into_iter().flat_map(|index| self.settled(index)).flat_map(|value| value.0),
        ))
    }

    /// Returns whether a PCR has had, or will have, this value in the course of this boot.
    pub(super) fn has_value(&self, index: u8, wanted: Sha256) -> bool {
        let (Ok(value), Ok(settled)) = (self.value(index), self.settled(index)) else {
            return false;
        };
        [value, settled].contains(&wanted)
            || index == IMAGE_PCR
                && (systemd::with_phases(settled).contains(&wanted)
                    || systemd::with_phases(wanted).contains(&value))
    }

    pub(super) fn log(&self, index: u8) -> Result<&EventLog<'a>> {
        self.log.as_ref().map_err(|problem| error!("PCR {index} cannot be checked: {problem}"))
    }

    /// Returns a PCR's events up to those of systemd's user space, after checking that they replay to its
    /// value. Rules must get events only through this method.
    pub(super) fn measured(&self, index: u8) -> Result<Vec<Measured<'_>>> {
        let (log, value) = (self.log(index)?, self.value(index)?);
        let is_in_a_later_phase = index == IMAGE_PCR
            && Sha256::from_slice(&log.replay(Hash::Sha256, index)?)
                .is_some_and(|logged| systemd::with_phases(logged).contains(&value));
        if !is_in_a_later_phase {
            log.check_explains(Hash::Sha256, index, &value.0)?;
        }
        let measured = |event| {
            Some(Measured {
                digest: Sha256::from_slice(Event::digest(event, Hash::Sha256)?)?,
                event,
            })
        };
        let mut events = Vec::from_iter(log.extending(index).filter_map(measured));
        while events.pop_if(|last| systemd::is_from_user_space(last.event, last.digest)).is_some() {
        }
        Ok(events)
    }

    /// Returns the PCR's events, except those whose digest shows them to be a separator or an
    /// action of the boot manager.
    pub(super) fn images(&self, index: u8) -> Result<Vec<Measured<'_>>> {
        let harmless: Vec<_> =
            SEPARATORS.iter().chain(&BOOT_ACTIONS).map(|data| Sha256::of(data)).collect();
        let mut images = self.measured(index)?;
        images.retain(|image| !harmless.contains(&image.digest));
        ensure!(!images.is_empty(), "nothing was measured into PCR {index} ({})", purpose(index));
        Ok(images)
    }
}

impl Measured<'_> {
    pub(super) fn place(&self) -> String {
        format!("in PCR {}, event {}", self.event.pcr, self.event.number)
    }

    /// Describes the event for an error. It includes the log's text unless that may be a command
    /// line, which can contain a secret.
    pub(super) fn named(&self) -> String {
        let hint = self.hint().map_or(String::new(), |hint| format!("\"{hint}\", "));
        format!("{} ({hint}{})", self.place(), self.digest)
    }

    pub(super) fn hint(&self) -> Option<String> {
        let text = self
            .event
            .text()
            .filter(|text| self.event.pcr == 7 || !text.contains(char::is_whitespace))?;
        Some(printable(&text.chars().take(120).collect::<String>()))
    }

    pub(super) fn is_digest_of(&self, data: &[u8]) -> bool {
        Sha256::of(data) == self.digest
    }

    pub(super) fn is_separator(&self) -> bool {
        SEPARATORS.iter().any(|data| self.is_digest_of(data))
    }
}

pub(super) fn purpose(index: u8) -> &'static str {
    match index {
        0 => "the firmware",
        1 => "the firmware's settings",
        2 | 3 => "option ROMs",
        4 => "boot loaders and kernel",
        5 => "the partition table",
        7 => "Secure Boot",
        8 | 12 => "boot commands and the kernel command line",
        9 => "files that the loader read",
        11 => "the unified kernel image",
        14 => "shim's keys",
        _ => "the vendor's or the system's",
    }
}
