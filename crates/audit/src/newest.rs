//! Reads the records of all chains backwards from a cursor, so that the newest cost no more in a long log.

use std::collections::BinaryHeap;
use std::fs::File;
use std::io;
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;

use jiff::Timestamp;

use crate::line::{Header, MAX_LINE_BYTES};
use crate::read::Position;
use crate::{Cursor, Error, Prefilter, Progress, Segment, Sources};

const BLOCK: u64 = 64 * 1024;

impl Sources {
    /// Calls `take` on each line before the cursor, in the reverse of the order of [`Self::read`], until
    /// `take` breaks. Returns the number of lines that it met which are not valid records.
    pub fn read_backwards(
        &self,
        cursor: &Cursor,
        prefilter: &Prefilter,
        progress: Progress,
        mut take: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> Result<u64, Error> {
        let stream = |(chain, mut files): (String, Vec<Segment>)| {
            let end = cursor.position(&chain)?;
            files.retain(|file| file.number <= end.segment);
            Some(Stream { files, end, open: None, unreadable: 0 })
        };
        let mut streams = Vec::from_iter(self.chains()?.into_iter().filter_map(stream));
        let mut latest = BinaryHeap::new();
        for (index, stream) in streams.iter_mut().enumerate() {
            latest.extend(stream.previous(prefilter, progress)?.map(|time| (time, index)));
        }
        while let Some((_, index)) = latest.pop() {
            let stream = &mut streams[index];
            if take(stream.open.as_ref().map_or(&[], |(_, lines)| lines.line())).is_break() {
                break;
            }
            latest.extend(stream.previous(prefilter, progress)?.map(|time| (time, index)));
        }
        Ok(streams.iter().map(|stream| stream.unreadable).sum())
    }
}

struct Stream {
    /// These files have not been opened yet.
    files: Vec<Segment>,
    end: Position,
    open: Option<(Segment, BackwardLines)>,
    unreadable: u64,
}

impl Stream {
    /// Goes back to the previous line that passes `prefilter`, and returns its time.
    fn previous(
        &mut self,
        prefilter: &Prefilter,
        progress: Progress,
    ) -> Result<Option<Timestamp>, Error> {
        loop {
            let Some((file, lines)) = &mut self.open else {
                let Some(file) = self.files.pop().filter(|file| !prefilter.is_after(file)) else {
                    return Ok(None);
                };
                let end =
                    if file.number == self.end.segment { self.end.offset } else { file.info.size };
                let lines =
                    BackwardLines { file: file.open()?, unread: end, buffer: Vec::new(), start: 0 };
                self.open = Some((file, lines));
                continue;
            };
            if !lines.retreat().map_err(|cause| file.error(cause))? {
                progress(file.info.size);
                self.open = None;
                continue;
            }
            if !lines.line().ends_with(b"\n") {
                continue;
            }
            match Header::parse(lines.line()).map(|header| prefilter.passes(&header, lines.line()))
            {
                Some(Some(time)) => return Ok(Some(time)),
                Some(None) => {}
                None => self.unreadable += 1,
            }
        }
    }
}

/// Reads a file's lines from the last to the first, in bounded memory.
struct BackwardLines {
    file: File,
    /// This many bytes of the file come before `buffer`.
    unread: u64,
    /// The current line is the end of this, from `start`.
    buffer: Vec<u8>,
    start: usize,
}

impl BackwardLines {
    /// Goes back one line, and returns false at the start of the file. A line that is too long comes in pieces.
    fn retreat(&mut self) -> io::Result<bool> {
        self.buffer.truncate(self.start);
        loop {
            let newline =
                memchr::memrchr(b'\n', &self.buffer[..self.buffer.len().saturating_sub(1)]);
            if newline.is_some() || self.unread == 0 || self.buffer.len() > MAX_LINE_BYTES {
                self.start = newline.map_or(0, |at| at + 1);
                return Ok(!self.buffer.is_empty());
            }
            let mut block = vec![0; self.unread.min(BLOCK) as usize];
            self.unread -= block.len() as u64;
            self.file.read_exact_at(&mut block, self.unread)?;
            block.extend(&self.buffer);
            self.buffer = block;
        }
    }

    fn line(&self) -> &[u8] {
        &self.buffer[self.start..]
    }
}
