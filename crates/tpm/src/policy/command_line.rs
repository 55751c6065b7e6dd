//! Checks PCRs 8 and 12, which measure what GRUB and systemd-boot passed to the kernel.
//!
//! GRUB does not hash the label that distinguishes its commands from the kernel's command line. The
//! label is therefore not trusted: each text must be allowed either as a GRUB command or as a
//! kernel command line.

use regex_lite::Regex;
use std::collections::BTreeSet;

use super::{Boot, Measured, Policy};
use crate::Sha256;
use crate::eventlog::utf16;
use crate::{Result, ensure};

pub(super) const PCRS: [u8; 2] = [8, 12];
const GRUB_LABELS: [&str; 5] =
    ["grub_cmd: ", "kernel_cmdline: ", "module_cmdline: ", "grub_cmd ", "grub_kernel_cmdline "];
const LOADS_A_KERNEL: [&str; 3] = ["linux ", "linuxefi ", "linux16 "];

/// An event's text, which has been verified against the event's digest.
pub(super) enum LoaderText {
    ByGrub(String),
    BySystemd(String),
}

impl Policy {
    /// Returns the kernel command lines that were measured, all of which the pattern allows.
    pub(super) fn check_command_line(&self, pattern: &Regex, boot: &Boot) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        for index in PCRS {
            for measured in boot.measured(index)? {
                if measured.is_separator() || self.rules.loader_events.contains(&measured.digest) {
                    continue;
                }
                // Errors never quote the event's text, which can contain a secret.
                let (place, digest) = (measured.place(), measured.digest);
                match measured.loader_text() {
                    Some(LoaderText::ByGrub(text)) if self.rules.grub_commands.contains(&text) => {}
                    Some(LoaderText::ByGrub(text))
                        if pattern.is_match(strip_load_command(&text)) =>
                    {
                        lines.push(strip_load_command(&text).into())
                    }
                    Some(LoaderText::BySystemd(text)) if pattern.is_match(&text) => {
                        lines.push(text)
                    }
                    Some(LoaderText::ByGrub(text))
                        if self.grub_patterns.iter().any(|allowed| allowed.is_match(&text)) => {}
                    Some(LoaderText::ByGrub(text)) if !is_kernel_command_line(&text) => ensure!(
                        false,
                        "{place} ({digest}) is neither an allowed kernel command line nor an allowed GRUB command"
                    ),
                    Some(_) => ensure!(
                        false,
                        "the command line changed: {place} ({digest}) is not an allowed kernel command line"
                    ),
                    None => ensure!(
                        false,
                        "{place} ({digest}) has other data than was measured, and is not among loader_events"
                    ),
                }
            }
        }
        ensure!(
            !lines.is_empty(),
            "neither PCR 8 nor PCR 12 holds a kernel command line that the policy allows"
        );
        Ok(lines)
    }
}

impl Measured<'_> {
    /// The label proves nothing, so it may only choose the words of a refusal.
    pub(super) fn is_labelled_as_command_line(&self) -> bool {
        self.event.text().is_some_and(|label| label == "LOADED_IMAGE::LoadOptions")
    }

    pub(super) fn loader_text(&self) -> Option<LoaderText> {
        let data = self.event.data;
        if let Some(text) = GRUB_LABELS.iter().find_map(|label| data.strip_prefix(label.as_bytes()))
        {
            let bare = text.strip_suffix(&[0]).unwrap_or(text);
            let text = String::from_utf8(bare.to_vec())
                .ok()
                .filter(|_| self.is_digest_of(bare) || self.is_digest_of(text));
            return text.map(LoaderText::ByGrub);
        }
        // Old versions of systemd-boot log one NUL byte fewer than they hash.
        let hashed = [data.to_vec(), [data, &[0]].concat()]
            .into_iter()
            .find(|data| self.is_digest_of(data))?;
        Some(LoaderText::BySystemd(utf16(&hashed)?.trim_end_matches('\0').trim().to_owned()))
    }
}

/// Returns the digests that these command lines can have when the kernel measures them again, in UTF-16.
/// GRUB puts `BOOT_IMAGE=` first, and systemd-boot adds a terminator.
pub(super) fn digests_in_pcr_9(lines: &[String]) -> BTreeSet<Sha256> {
    let forms = lines.iter().flat_map(|line| {
        [format!("BOOT_IMAGE={line}"), format!("BOOT_IMAGE={line}\0"), format!("{line}\0")]
    });
    forms
        .map(|text| Sha256::of(&Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))))
        .collect()
}

/// Under GRUB a kernel's command line starts with the kernel's path, and no command does.
pub(super) fn is_kernel_command_line(text: &str) -> bool {
    strip_load_command(text).starts_with(['/', '('])
}

/// Strips the GRUB command that loads a kernel. GRUB measures that command, and then measures its
/// arguments again as the kernel's command line.
pub(super) fn strip_load_command(text: &str) -> &str {
    LOADS_A_KERNEL.iter().find_map(|verb| text.strip_prefix(verb)).unwrap_or(text)
}
