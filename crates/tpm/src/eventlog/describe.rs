//! Describes events for people. The descriptions are unverified text from the log, so no decision
//! may depend on them.

use super::{Event, VARIABLE_AUTHORITY, VARIABLE_CONFIG, Variable, utf16};
use crate::reader::Reader;

/// The names of the event types, in numeric order. `TYPES` starts at 0, and `EFI_TYPES` at
/// 0x80000001.
const TYPES: &str = "PREBOOT_CERT POST_CODE UNUSED NO_ACTION SEPARATOR ACTION EVENT_TAG S_CRTM_CONTENTS \
    S_CRTM_VERSION CPU_MICROCODE PLATFORM_CONFIG_FLAGS TABLE_OF_DEVICES COMPACT_HASH IPL IPL_PARTITION_DATA \
    NONHOST_CODE NONHOST_CONFIG NONHOST_INFO OMIT_BOOT_DEVICE_EVENTS POST_CODE2";
const EFI_TYPES: &str = "VARIABLE_DRIVER_CONFIG VARIABLE_BOOT BOOT_SERVICES_APPLICATION BOOT_SERVICES_DRIVER \
    RUNTIME_SERVICES_DRIVER GPT_EVENT ACTION PLATFORM_FIRMWARE_BLOB HANDOFF_TABLES PLATFORM_FIRMWARE_BLOB2 \
    HANDOFF_TABLES2 VARIABLE_BOOT2 GPT_EVENT2";

const EVENT_TAG: u32 = 6;

impl Event<'_> {
    /// Returns the TCG's name for the event's type.
    pub fn type_name(&self) -> String {
        let nth = |names: &'static str, n: u32| names.split(' ').nth(n as usize);
        let name = match self.kind {
            VARIABLE_AUTHORITY => Some("EV_EFI_VARIABLE_AUTHORITY".into()),
            super::HCRTM => Some("EV_EFI_HCRTM_EVENT".into()),
            VARIABLE_CONFIG.. => {
                nth(EFI_TYPES, self.kind - VARIABLE_CONFIG).map(|name| format!("EV_EFI_{name}"))
            }
            _ => nth(TYPES, self.kind).map(|name| format!("EV_{name}")),
        };
        name.unwrap_or_else(|| format!("{:#010x}", self.kind))
    }

    /// Returns a variable's name, an image's path or the logged text. The result can contain a
    /// secret.
    pub fn text(&self) -> Option<String> {
        let text = match self.kind {
            VARIABLE_CONFIG | 0x8000_0002 | 0x8000_000c => Variable::parse(self.data)?.name,
            VARIABLE_AUTHORITY => {
                let variable = Variable::parse(self.data)?;
                variable.certificate().map_or(variable.name.clone(), |(_, subject)| {
                    format!("{}: {subject}", variable.name)
                })
            }
            0x8000_0003..=0x8000_0005 => file_path(self.data.get(32..)?)?,
            // An ID and a length come before the text.
            EVENT_TAG => plain_text(self.data.get(8..)?)?,
            _ => plain_text(self.data)?,
        };
        let text = text.trim_end_matches('\0');
        let is_readable =
            !text.is_empty() && text.chars().all(|c| !c.is_control() || c.is_whitespace());
        is_readable.then(|| text.to_owned())
    }
}

fn plain_text(data: &[u8]) -> Option<String> {
    if data.get(1) == Some(&0) {
        utf16(&data[..data.len() & !1])
    } else {
        String::from_utf8(data.to_vec()).ok()
    }
}

/// Returns the path that the file nodes of a UEFI device path spell out.
fn file_path(device_path: &[u8]) -> Option<String> {
    let (mut reader, mut path) = (Reader::new("a device path", device_path), String::new());
    while let (Ok(kind), Ok(length)) = (reader.array(), reader.u16_le()) {
        let body = reader.take(length.checked_sub(4)?).ok()?;
        if kind == [4, 4] {
            path += utf16(body)?.trim_end_matches('\0');
        }
    }
    Some(path)
}
