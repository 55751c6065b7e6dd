//! This module reads the records of all chains, merged in time order and in bounded memory. It does
//! not verify them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::io::{Read, Seek, SeekFrom};
use std::ops::ControlFlow;

use jiff::Timestamp;
use memchr::memmem::Finder;
use serde::{Deserialize, Serialize};

use crate::line::{Header, MAX_LINE_BYTES};
use crate::segment::{Lines, Tail};
use crate::{Error, Head, Progress, Segment, Sources};

/// The position up to which each chain has been read. The serialized form is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor(BTreeMap<String, Position>);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub segment: u64,
    pub offset: u64,
}

impl Cursor {
    pub(crate) fn position(&self, chain: &str) -> Option<Position> {
        self.0.get(chain).copied()
    }
}

/// A cheap filter that runs on a line before its JSON is parsed. It may pass lines that the full
/// filter rejects, but never rejects a line that the full filter matches.
#[derive(Default, Clone)]
pub struct Prefilter {
    /// A line must contain all of these strings.
    texts: Vec<Finder<'static>>,
    /// An empty list matches every event.
    pub events: Vec<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// This is the last durable record of a chain that is being written. Later lines are not read,
    /// because a failed write may still remove them.
    pub durable: Option<Head>,
}

/// A reader for the lines of one chain.
struct Stream<'a> {
    files: std::vec::IntoIter<Segment>,
    open: Option<(Segment, Lines)>,
    /// This points to the start of the line that `next` has found but the caller has not yet
    /// consumed.
    position: &'a mut Position,
    unreadable: u64,
}

impl Prefilter {
    pub fn of_events(events: &[&str]) -> Self {
        Self { events: events.iter().map(ToString::to_string).collect(), ..Self::default() }
    }

    #[must_use]
    pub fn containing(mut self, text: &str) -> Self {
        self.texts.push(Finder::new(text).into_owned());
        self
    }

    /// Returns whether every record in the file is too old.
    pub(crate) fn is_after(&self, file: &Segment) -> bool {
        file.info.stored_at.zip(self.since).is_some_and(|(stored, since)| stored < since)
    }

    pub(crate) fn passes(&self, header: &Header, line: &[u8]) -> Option<Timestamp> {
        let fits = (self.events.is_empty()
            || self.events.iter().any(|event| event == header.event))
            && self.texts.iter().all(|text| text.find(line).is_some());
        let time = fits.then(|| header.time().unwrap_or_default())?;
        (self.since.is_none_or(|since| time >= since)
            && self.until.is_none_or(|until| time < until))
        .then_some(time)
    }
}

impl Sources {
    /// Calls `take` on each line after the cursor, until `take` breaks. Returns the number of lines
    /// that are not valid records.
    pub fn read(
        &self,
        cursor: &mut Cursor,
        prefilter: &Prefilter,
        progress: Progress,
        mut take: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> Result<u64, Error> {
        let mut chains = self.chains()?;
        chains.keys().for_each(|chain| _ = cursor.0.entry(chain.clone()).or_default());
        let mut streams: Vec<_> = (cursor.0.iter_mut())
            .filter_map(|(chain, position)| Some((chains.remove(chain)?.into_iter(), position)))
            .map(|(files, position)| Stream { files, open: None, position, unreadable: 0 })
            .collect();

        let mut earliest = BinaryHeap::new();
        for (index, stream) in streams.iter_mut().enumerate() {
            earliest.extend(stream.next(prefilter, progress)?.map(|time| Reverse((time, index))));
        }
        while let Some(Reverse((_, index))) = earliest.pop() {
            let stream = &mut streams[index];
            let line = stream.open.as_ref().map_or(&[][..], |(_, lines)| lines.line());
            stream.position.offset += line.len() as u64;
            if take(line).is_break() {
                break;
            }
            earliest.extend(stream.next(prefilter, progress)?.map(|time| Reverse((time, index))));
        }
        Ok(streams.iter().map(|stream| stream.unreadable).sum())
    }

    /// Returns a cursor at the current end of every chain.
    pub fn end(&self) -> Result<Cursor, Error> {
        let mut cursor = Cursor::default();
        for (chain, last) in
            self.chains()?.into_iter().filter_map(|(chain, mut files)| Some((chain, files.pop()?)))
        {
            let offset = Tail::read(&last.open()?).map_err(|cause| last.error(cause))?.end;
            cursor.0.insert(chain, Position { segment: last.number, offset });
        }
        Ok(cursor)
    }
}

impl Stream<'_> {
    /// Advances to the next line that passes `prefilter`, and returns its time.
    fn next(
        &mut self,
        prefilter: &Prefilter,
        progress: Progress,
    ) -> Result<Option<Timestamp>, Error> {
        loop {
            let Some((file, lines)) = &mut self.open else {
                let Some(file) = self.files.next() else { return Ok(None) };
                self.enter(file, prefilter, progress)?;
                continue;
            };
            let has_line = lines.advance().map_err(|cause| file.error(cause))?;
            let line = lines.line();
            // An incomplete line may still be being written, so it is left for the next read.
            if !has_line || !line.ends_with(b"\n") && line.len() < MAX_LINE_BYTES {
                progress(file.info.size);
                self.open = None;
                continue;
            }
            match Header::parse(line) {
                Some(header)
                    if prefilter.durable.as_ref().is_some_and(|head| {
                        head.chain == header.chain && head.seq < header.seq
                    }) =>
                {
                    return Ok(None);
                }
                Some(header) => {
                    if let Some(time) = prefilter.passes(&header, line) {
                        return Ok(Some(time));
                    }
                }
                None => self.unreadable += 1,
            }
            self.position.offset += line.len() as u64;
        }
    }

    /// Opens a file, unless it was already read or is older than the requested time range.
    fn enter(
        &mut self,
        file: Segment,
        prefilter: &Prefilter,
        progress: Progress,
    ) -> Result<(), Error> {
        let Segment { number, info, .. } = &file;
        if *number > self.position.segment {
            *self.position = Position { segment: *number, offset: 0 };
        }
        if *number < self.position.segment
            || self.position.offset == info.size
            || prefilter.is_after(&file)
        {
            progress(info.size);
            return Ok(());
        }
        let mut opened = file.open()?;
        // A failed write is truncated and overwritten, so the cursor may now point into the middle
        // of a line. The file is then read from the start, because repeating records is better than
        // missing them.
        let mut before = [0];
        let is_at_a_line = self.position.offset.checked_sub(1).is_some_and(|at| {
            opened.seek(SeekFrom::Start(at)).and_then(|_| opened.read_exact(&mut before)).is_ok()
                && before == *b"\n"
        });
        if !is_at_a_line {
            self.position.offset = 0;
            opened.rewind().map_err(|cause| file.error(cause))?;
        }
        self.open = Some((file, Lines::new(opened)));
        Ok(())
    }
}
