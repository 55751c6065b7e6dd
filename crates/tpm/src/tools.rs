//! Reads and writes the file formats of tpm2-tools.

use crate::attest::selected;
use crate::reader::{Reader, sized};
use crate::{Challenge, Hash, Key, Pcrs, Public, Result, ensure, error};

/// Parses a key in PEM or DER, or from a TPM2B_PUBLIC or TPMT_PUBLIC.
pub fn key(file: &[u8]) -> Result<Key> {
    match file {
        _ if file.trim_ascii_start().starts_with(b"-----") => {
            let (_, pem) =
                x509_parser::pem::parse_x509_pem(file).map_err(|_| error!("its PEM is damaged"))?;
            Key::from_spki(&pem.contents)
        }
        [0x30, ..] => Key::from_spki(file),
        _ => Ok(Public::parse(public_area(file))?.key),
    }
}

/// Strips the size prefix if the file is a TPM2B_PUBLIC.
pub fn public_area(file: &[u8]) -> &[u8] {
    match file {
        [high, low, rest @ ..] if usize::from(u16::from_be_bytes([*high, *low])) == rest.len() => {
            rest
        }
        _ => file,
    }
}

/// Parses the output of `tpm2_quote -o`, which is a memory dump of C structures, little-endian and
/// padded.
pub fn pcrs(file: &[u8]) -> Result<Pcrs> {
    let mut reader = Reader::new("the PCR file", file);
    let mut indices = Vec::new();
    let banks = reader.u32_le()?;
    for slot in 0..16 {
        let (bank, size, bitmap) = (reader.u16_le()?, reader.u8()?, reader.take(5)?);
        if slot < banks {
            let (bank, bitmap) = (Hash::from_id(bank)?, &bitmap[..usize::from(size).min(5)]);
            indices.extend(selected(bitmap)?.map(|index| (bank, index)));
        }
    }
    let mut values = Vec::new();
    for _ in 0..reader.u32_le()? {
        let count = reader.u32_le()?;
        for slot in 0..8 {
            let (size, digest) = (reader.u16_le()?, reader.take(64)?);
            values.extend((slot < count).then(|| digest[..usize::from(size).min(64)].to_vec()));
        }
    }
    reader.finish()?;
    ensure!(
        values.len() == indices.len(),
        "the PCR file has {} values for {} PCRs",
        values.len(),
        indices.len()
    );
    let mut pcrs = Pcrs::new();
    for ((bank, index), value) in indices.into_iter().zip(values) {
        pcrs.entry(bank).or_default().insert(index, value);
    }
    Ok(pcrs)
}

/// Returns the input file for `tpm2_activatecredential -i`.
pub fn credential_file(Challenge { credential, seed }: &Challenge) -> Vec<u8> {
    [vec![0xba, 0xdc, 0xc0, 0xde, 0, 0, 0, 1], sized(credential), sized(seed)].concat()
}
