//! Reads fields from untrusted bytes. TPM structures are big-endian, and firmware structures are
//! little-endian.

use crate::{Result, ensure, error};

pub struct Reader<'a> {
    what: &'static str,
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(what: &'static str, bytes: &'a [u8]) -> Self {
        Self { what, rest: bytes }
    }

    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    pub fn take(&mut self, count: impl TryInto<usize>) -> Result<&'a [u8]> {
        let parts = count.try_into().ok().and_then(|count| self.rest.split_at_checked(count));
        let (taken, rest) = parts.ok_or_else(|| error!("{} ends too soon", self.what))?;
        self.rest = rest;
        Ok(taken)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(|bytes| std::array::from_fn(|at| bytes[at]))
    }

    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u16_le(&mut self) -> Result<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32_le(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64_le(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// Reads a TPM2B, which is a 16-bit size followed by that many bytes.
    pub fn sized(&mut self) -> Result<&'a [u8]> {
        let size = self.u16()?;
        self.take(size)
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.rest.is_empty(), "{} has bytes after its end", self.what);
        Ok(())
    }
}

/// Encodes `bytes` as a TPM2B. The input must be shorter than 64 KiB.
pub fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}
