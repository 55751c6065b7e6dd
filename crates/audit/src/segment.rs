//! A segment is one file of a chain. This module names segments and reads their lines. A segment is
//! closed once a later one exists.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::line::MAX_LINE_BYTES;

/// A segment's file name, which has the form `CHAIN-NNNNNN.jsonl`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentName {
    pub chain: String,
    pub number: u64,
}

impl SegmentName {
    pub const EXTENSION: &str = ".jsonl";

    pub fn parse(name: &str) -> Option<Self> {
        let (chain, number) = name.strip_suffix(Self::EXTENSION)?.rsplit_once('-')?;
        let parsed = Self { chain: chain.into(), number: number.parse().ok()? };
        (parsed.to_string() == name).then_some(parsed)
    }
}

impl fmt::Display for SegmentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:06}{}", self.chain, self.number, Self::EXTENSION)
    }
}

/// Reads a file line by line in bounded memory, without copying each line.
pub(crate) struct Lines {
    file: File,
    buffer: Vec<u8>,
    line: Range<usize>,
    filled: usize,
}

impl Lines {
    /// The buffer starts small because a reader holds one for each chain.
    const BLOCK: usize = 64 * 1024;

    pub fn new(file: File) -> Self {
        Self { file, buffer: vec![0; Self::BLOCK], line: 0..0, filled: 0 }
    }

    /// Advances to the next line, and returns false at the end of the file. The line lacks its
    /// newline if the file ends without one or the line is too long.
    pub fn advance(&mut self) -> io::Result<bool> {
        let mut start = self.line.end;
        loop {
            if let Some(at) = memchr::memchr(b'\n', &self.buffer[start..self.filled]) {
                self.line = start..start + at + 1;
                return Ok(true);
            }
            self.buffer.copy_within(start..self.filled, 0);
            (self.filled, start) = (self.filled - start, 0);
            if self.filled == self.buffer.len() {
                self.buffer.resize((2 * self.filled).min(MAX_LINE_BYTES), 0);
            }
            match self.file.read(&mut self.buffer[self.filled..])? {
                0 => {
                    self.line = 0..self.filled;
                    return Ok(self.filled > 0);
                }
                more => self.filled += more,
            }
        }
    }

    pub fn line(&self) -> &[u8] {
        &self.buffer[self.line.clone()]
    }
}

/// A file's last complete line, and any bytes that follow it.
pub(crate) struct Tail {
    /// `rest` starts at this offset in the file.
    pub end: u64,
    pub last_line: Vec<u8>,
    pub rest: Vec<u8>,
}

impl Tail {
    pub fn read(file: &File) -> io::Result<Self> {
        let size = file.metadata()?.len();
        let last = |count: usize| {
            let mut bytes = vec![0; size.min(count as u64) as usize];
            file.read_exact_at(&mut bytes, size.saturating_sub(count as u64)).map(|()| bytes)
        };
        let mut bytes = last(16 * 1024)?;
        if memchr::memchr_iter(b'\n', &bytes).nth(1).is_none() {
            bytes = last(2 * MAX_LINE_BYTES)?;
        }
        let after_newline = |bytes: &[u8]| memchr::memrchr(b'\n', bytes).map_or(0, |at| at + 1);
        let rest = bytes.split_off(after_newline(&bytes));
        let last_line = bytes.split_off(after_newline(&bytes[..bytes.len().saturating_sub(1)]));
        Ok(Self { end: size - rest.len() as u64, last_line, rest })
    }
}
