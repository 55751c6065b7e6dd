//! Simulates boots: what firmware and loaders would measure, and the log that they would write.

use std::collections::BTreeMap;

use nodeproof_tpm::{QUOTED_PCRS, Sha256};

pub const NO_ACTION: u32 = 3;
pub const SEPARATOR: u32 = 4;
pub const IPL: u32 = 0x0d;
pub const VARIABLE_CONFIG: u32 = 0x8000_0001;
pub const APPLICATION: u32 = 0x8000_0003;
pub const ACTION: u32 = 0x8000_0007;
pub const VARIABLE_AUTHORITY: u32 = 0x8000_00e0;

pub const GLOBAL: &str = "61dfe48bca93d211aa0d00e098032b8c";
pub const IMAGE_SECURITY: &str = "cbb219d73a3d9645a3bcdad00e67656f";
pub const SHIM: &str = "50ab5d6046e00043abb63dd810dd8b23";

#[derive(Clone, Debug)]
pub struct Event {
    pub pcr: u8,
    pub kind: u32,
    pub digest: Sha256,
    pub data: Vec<u8>,
}

#[derive(Clone, Debug)]
pub struct Firmware {
    pub events: Vec<Event>,
}

impl Event {
    /// Returns an event whose digest is the hash of its data.
    pub fn of(pcr: u8, kind: u32, data: impl AsRef<[u8]>) -> Self {
        Self { pcr, kind, digest: Sha256::of(data.as_ref()), data: data.as_ref().into() }
    }

    pub fn variable(kind: u32, guid: &str, name: &str, value: &[u8]) -> Self {
        let lengths = [name.len() as u64, value.len() as u64].map(u64::to_le_bytes).concat();
        Self::of(7, kind, [hex::decode(guid).unwrap(), lengths, utf16(name), value.into()].concat())
    }

    /// Returns the event for an EFI application whose content is `content`.
    pub fn application(path: &str, content: &str) -> Self {
        let path = utf16(&format!("{path}\0"));
        let node = [&[4, 4], &(path.len() as u16 + 4).to_le_bytes()[..], &path].concat();
        Self {
            pcr: 4,
            kind: APPLICATION,
            digest: Sha256::of(content.as_bytes()),
            data: [vec![0; 32], node].concat(),
        }
    }

    /// Returns a GRUB event. GRUB hashes the text but not the label.
    pub fn grub(label: &str, text: &str) -> Self {
        Self { data: format!("{label}: {text}\0").into(), ..Self::of(8, IPL, text) }
    }
}

impl Firmware {
    pub const COMMAND_LINE: &str = "/vmlinuz root=/dev/sda1 ro token=s3cret";

    /// Returns a boot with Secure Boot, shim, GRUB and a kernel.
    pub fn good() -> Self {
        Self::booting("kernel 1", Self::COMMAND_LINE)
    }

    pub fn booting(kernel: &str, command_line: &str) -> Self {
        let setting =
            |guid, name, value: &[u8]| Event::variable(VARIABLE_CONFIG, guid, name, value);
        let mut events = vec![
            Event::of(0, 8, utf16("firmware 1\0")),
            setting(GLOBAL, "SecureBoot", &[1]),
            setting(GLOBAL, "PK", b"platform key"),
            setting(GLOBAL, "KEK", b"exchange key"),
            setting(IMAGE_SECURITY, "db", b"allowed keys"),
            setting(IMAGE_SECURITY, "dbx", b""),
            Event::of(4, ACTION, "Calling EFI Application from Boot Option"),
        ];
        events.extend((0..8).map(|pcr| Event::of(pcr, SEPARATOR, [0; 4])));
        events.extend([
            Event::variable(VARIABLE_AUTHORITY, IMAGE_SECURITY, "db", b"the distribution's key"),
            Event::application("\\shim.efi", "shim"),
            Event::variable(VARIABLE_AUTHORITY, SHIM, "SbatLevel", b"sbat,1"),
            Event::application("\\grub.efi", "grub"),
            Event::grub("grub_cmd", "set timeout=0"),
            Event::grub("grub_cmd", &format!("linux {command_line}")),
            Event { data: b"/vmlinuz\0".into(), ..Event::of(9, IPL, kernel) },
            Event::application("\\vmlinuz", kernel),
            Event::grub("kernel_cmdline", command_line),
        ]);
        Self { events }
    }

    /// Returns the index of the first event in `pcr` whose data contains `text`, in ASCII or
    /// UTF-16.
    pub fn find(&self, pcr: u8, text: &str) -> usize {
        let holds =
            |event: &Event, bytes: &[u8]| event.data.windows(bytes.len()).any(|part| part == bytes);
        let is_it = |event: &Event| {
            event.pcr == pcr && (holds(event, text.as_bytes()) || holds(event, &utf16(text)))
        };
        self.events.iter().position(is_it).unwrap()
    }

    #[must_use]
    pub fn with(&self, edit: impl FnOnce(&mut Self)) -> Self {
        let mut edited = self.clone();
        edit(&mut edited);
        edited
    }

    /// Returns the log in the crypto-agile format, with a SHA-256 bank and a bank that the verifier
    /// does not know.
    pub fn log(&self) -> Vec<u8> {
        let words =
            |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
        let header = [
            &b"Spec ID Event03\0"[..],
            &words(&[0, 0x0200_0200, 2, 0x0020_000b, 0x0020_0012]),
            &[0],
        ]
        .concat();
        let mut log =
            [words(&[0, NO_ACTION]), vec![0; 20], words(&[header.len() as u32]), header].concat();
        for Event { pcr, kind, digest, data } in &self.events {
            log.extend(words(&[(*pcr).into(), *kind, 2]));
            log.extend(
                [
                    &[0x0b, 0],
                    &digest.0[..],
                    &[0x12, 0],
                    &[7; 32],
                    &words(&[data.len() as u32]),
                    data,
                ]
                .concat(),
            );
        }
        log
    }

    /// Returns the PCR values that a TPM would hold after this boot.
    pub fn pcrs(&self) -> BTreeMap<u8, Sha256> {
        let mut pcrs = BTreeMap::from(QUOTED_PCRS.map(|index| (index, Sha256([0; 32]))));
        for event in self.events.iter().filter(|event| event.kind != NO_ACTION) {
            pcrs.insert(event.pcr, Sha256::of(&[pcrs[&event.pcr].0, event.digest.0].concat()));
        }
        pcrs
    }
}

pub fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// A binary IMA list with the template `ima-sig`. Each entry is held as its template data.
#[derive(Clone, Debug)]
pub struct ImaList(pub Vec<Vec<u8>>);

impl ImaList {
    /// Returns a list that has only this boot's `boot_aggregate`.
    pub fn after(boot: &Firmware) -> Self {
        let values = Vec::from_iter(boot.pcrs().range(..10).flat_map(|(_, value)| value.0));
        Self(vec![Self::entry("boot_aggregate", &values, &[])])
    }

    pub fn entry(path: &str, content: &[u8], signature: &[u8]) -> Vec<u8> {
        [
            &[b"sha256:\0", &Sha256::of(content).0[..]].concat(),
            format!("{path}\0").as_bytes(),
            signature,
        ]
        .map(sized)
        .concat()
    }

    /// Adds programs whose content is their path.
    #[must_use]
    pub fn running(mut self, paths: &[&str]) -> Self {
        self.0.extend(paths.iter().map(|path| Self::entry(path, path.as_bytes(), &[])));
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let record = |data: &Vec<u8>| {
            [&10_u32.to_le_bytes()[..], &[1; 20], &sized(b"ima-sig"), &sized(data)].concat()
        };
        self.0.iter().flat_map(record).collect()
    }

    pub fn pcr(&self) -> Sha256 {
        self.0.iter().fold(Sha256([0; 32]), |value, data| {
            Sha256::of(&[value.0, Sha256::of(data).0].concat())
        })
    }
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}
