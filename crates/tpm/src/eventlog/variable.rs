//! Parses UEFI_VARIABLE_DATA and the firmware's UTF-16 text.

use crate::reader::Reader;

/// GUIDs, as they are laid out in memory.
const GLOBAL: [u8; 16] = *b"\x61\xdf\xe4\x8b\xca\x93\xd2\x11\xaa\x0d\x00\xe0\x98\x03\x2b\x8c";
const IMAGE_SECURITY: [u8; 16] =
    *b"\xcb\xb2\x19\xd7\x3a\x3d\x96\x45\xa3\xbc\xda\xd0\x0e\x67\x65\x6f";
const SHIM: [u8; 16] = *b"\x50\xab\x5d\x60\x46\xe0\x00\x43\xab\xb6\x3d\xd8\x10\xdd\x8b\x23";

pub struct Variable<'a> {
    guid: [u8; 16],
    pub name: String,
    pub value: &'a [u8],
}

impl<'a> Variable<'a> {
    /// Parses a variable and ignores trailing bytes, because old versions of shim measure a few
    /// bytes past the value.
    pub fn parse(data: &'a [u8]) -> Option<Self> {
        let mut reader = Reader::new("a variable", data);
        let (guid, name_length, value_length) =
            (reader.array().ok()?, reader.u64_le().ok()?, reader.u64_le().ok()?);
        let name = utf16(reader.take(name_length.checked_mul(2)?).ok()?)?;
        Some(Self { guid, name, value: reader.take(value_length).ok()? })
    }

    /// Returns whether this is one of the variables that describe the Secure Boot configuration.
    pub fn is_secure_boot_setting(&self) -> bool {
        matches!(
            (self.guid, self.name.as_str()),
            (GLOBAL, "SecureBoot" | "PK" | "KEK" | "AuditMode" | "DeployedMode")
                | (IMAGE_SECURITY, "db" | "dbx" | "dbt" | "dbr")
        )
    }

    /// Returns whether this is a setting that shim logs as an authority, although it verifies no
    /// image.
    pub fn is_shim_setting(&self) -> bool {
        matches!((self.guid, self.name.as_str()), (SHIM, "SbatLevel" | "MokListTrusted"))
    }

    /// Returns whether this is `MokSBState`, which shim measures only when its signature checks are
    /// disabled.
    pub fn disables_shim_validation(&self) -> bool {
        (self.guid, self.name.as_str()) == (SHIM, "MokSBState")
    }

    /// Returns an authority's certificate in DER, and its subject. In `db`, an owner's GUID comes
    /// before the certificate.
    pub fn certificate(&self) -> Option<(&'a [u8], String)> {
        [self.value, self.value.get(16..)?].into_iter().find_map(|der| {
            let (rest, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
            rest.is_empty().then(|| (der, certificate.subject.to_string()))
        })
    }
}

pub fn utf16(bytes: &[u8]) -> Option<String> {
    let (units, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(units.iter().copied().map(u16::from_le_bytes)).collect::<Result<_, _>>().ok()
}
