//! Checks PCRs 8 and 12, which measure what GRUB and systemd-boot passed to the kernel.
//!
//! GRUB does not hash the label that distinguishes its commands from the kernel's command line. The
//! label is therefore not trusted: each text must be allowed either as a GRUB command or as a
//! kernel command line.

use regex_lite::Regex;

use super::{Boot, Measured, Policy};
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
    pub(super) fn check_command_line(&self, pattern: &Regex, boot: &Boot) -> Result<()> {
        let mut is_measured = false;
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
                        is_measured = true
                    }
                    Some(LoaderText::BySystemd(text)) if pattern.is_match(&text) => {
                        is_measured = true
                    }
                    Some(LoaderText::ByGrub(text)) => ensure!(
                        self.grub_patterns.iter().any(|allowed| allowed.is_match(&text)),
                        "{place} ({digest}) is neither an allowed kernel command line nor an allowed GRUB command"
                    ),
                    Some(LoaderText::BySystemd(_)) => {
                        ensure!(false, "{place} ({digest}) is not an allowed kernel command line")
                    }
                    None => ensure!(
                        false,
                        "{place} ({digest}) has other data than was measured, and is not among loader_events"
                    ),
                }
            }
        }
        ensure!(
            is_measured,
            "neither PCR 8 nor PCR 12 holds a kernel command line that the policy allows"
        );
        Ok(())
    }
}

impl Measured<'_> {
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

/// Strips the GRUB command that loads a kernel. GRUB measures that command, and then measures its
/// arguments again as the kernel's command line.
pub(super) fn strip_load_command(text: &str) -> &str {
    LOADS_A_KERNEL.iter().find_map(|verb| text.strip_prefix(verb)).unwrap_or(text)
}
