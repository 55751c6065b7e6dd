//! This module reads the correctly signed records of one chain, for callers that act on them.
//!
//! `verify` stops at a chain's first damage. This reader continues, which is safe because each
//! record has its own signature, and reports the records that it could not authenticate.

use jiff::Timestamp;

use crate::line::{Header, Line};
use crate::segment::Lines;
use crate::{Error, Head, Progress, PublicKey, Record, Segment};

/// The files of one chain, with the key that signs it.
pub struct SignedChain<'a> {
    pub name: &'a str,
    pub files: &'a [Segment],
    pub key: &'a PublicKey,
}

/// Records that are missing or damaged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gap {
    pub first: u64,
    pub last: u64,
    /// This is the time of the record after the gap, or else of the last record in the gap.
    pub before: Timestamp,
}

/// A series of lines linked by their hashes, so that the last line's signature covers them all.
struct Run {
    first: u64,
    head: Head,
    time: Timestamp,
    last_line: Vec<u8>,
}

impl SignedChain<'_> {
    /// Calls `take` on each correctly signed record that has a number above `after` and is one of
    /// `events`. Returns the gaps.
    pub fn read(
        &self,
        after: u64,
        events: &[&str],
        progress: Progress,
        mut take: impl FnMut(Record),
    ) -> Result<Vec<Gap>, Error> {
        let (mut gaps, mut run, mut seen) = (Vec::new(), None::<Run>, after);
        for file in self.files_after(after)? {
            let mut lines = Lines::new(file.open()?);
            while lines.advance().map_err(|cause| file.error(cause))? {
                let bytes = lines.line();
                // A line without a header is reported later, as a missing record number. A line
                // without a newline was only partly written.
                let header = Header::parse(bytes).filter(|_| bytes.ends_with(b"\n"));
                let Some(header) = header.filter(|header| header.seq > after) else { continue };
                let (seq, time) = (header.seq, header.time().unwrap_or_default());
                let is_wanted = events.contains(&header.event);
                let line = Line::parse(bytes).ok().filter(|line| {
                    line.header.chain == self.name && (!is_wanted || line.is_signed_by(self.key))
                });
                let record = line.as_ref().filter(|_| is_wanted).and_then(|_| Record::parse(bytes));
                let Some(line) = line.filter(|_| record.is_some() == is_wanted) else {
                    gaps.push(Gap { first: seq, last: seq, before: time });
                    seen += u64::from(seq == seen + 1);
                    continue;
                };
                if seq > seen + 1 {
                    gaps.push(Gap { first: seen + 1, last: seq - 1, before: time });
                }
                let earlier = run.take();
                let first = match &earlier {
                    Some(earlier) if earlier.head.hash == line.prev => earlier.first,
                    _ => {
                        gaps.extend(earlier.and_then(|earlier| self.unsigned(&earlier)));
                        seq
                    }
                };
                run = Some(Run { first, head: line.head(), time, last_line: bytes.into() });
                // A signed record that is copied to a later place must not count twice.
                if let Some(record) = record.filter(|_| seq > seen) {
                    take(record);
                }
                seen = seen.max(seq);
            }
            progress(file.info.size);
        }
        gaps.extend(run.and_then(|run| self.unsigned(&run)));
        Ok(gaps)
    }

    fn unsigned(&self, run: &Run) -> Option<Gap> {
        let is_signed = Line::parse(&run.last_line).is_ok_and(|line| line.is_signed_by(self.key));
        (!is_signed).then_some(Gap { first: run.first, last: run.head.seq, before: run.time })
    }

    /// Returns the files from the one that holds record `seq + 1` onwards.
    fn files_after(&self, seq: u64) -> Result<&[Segment], Error> {
        for (index, file) in self.files.iter().enumerate().rev() {
            let mut lines = Lines::new(file.open()?);
            lines.advance().map_err(|cause| file.error(cause))?;
            if Header::parse(lines.line()).is_some_and(|first| first.seq <= seq + 1) {
                return Ok(&self.files[index..]);
            }
        }
        Ok(self.files)
    }
}
