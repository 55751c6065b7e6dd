//! Reading records: all chains at once, in the order of time, in bounded memory. Nothing is verified.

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

/// How far each chain has been read. The serialized form is stored.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor(BTreeMap<String, Position>);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Position {
    segment: u64,
    offset: u64,
}

/// What can be told of a line without parsing it. It lets more through than a filter wants, never less.
#[derive(Default, Clone)]
pub struct Sieve {
    /// A line must hold each.
    texts: Vec<Finder<'static>>,
    /// Any, if empty.
    pub events: Vec<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// Of a chain that is being written: a line past it may yet be taken back.
    pub durable: Option<Head>,
}

/// The lines of one chain.
struct Stream<'a> {
    files: std::vec::IntoIter<Segment>,
    open: Option<(Segment, Lines)>,
    /// Before the line that is on offer.
    position: &'a mut Position,
    unreadable: u64,
}

impl Sieve {
    pub fn of_events(events: &[&str]) -> Self {
        Self { events: events.iter().map(ToString::to_string).collect(), ..Self::default() }
    }

    #[must_use]
    pub fn holding(mut self, text: &str) -> Self {
        self.texts.push(Finder::new(text).into_owned());
        self
    }

    fn passes(&self, header: &Header, line: &[u8]) -> Option<Timestamp> {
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
    /// Hands `take` each line past the cursor, until it has had enough. Returns the number of lines
    /// that are no records.
    pub fn read(
        &self,
        cursor: &mut Cursor,
        sieve: &Sieve,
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
            earliest.extend(stream.next(sieve, progress)?.map(|time| Reverse((time, index))));
        }
        while let Some(Reverse((_, index))) = earliest.pop() {
            let stream = &mut streams[index];
            let line = stream.open.as_ref().map_or(&[][..], |(_, lines)| lines.line());
            stream.position.offset += line.len() as u64;
            if take(line).is_break() {
                break;
            }
            earliest.extend(stream.next(sieve, progress)?.map(|time| Reverse((time, index))));
        }
        Ok(streams.iter().map(|stream| stream.unreadable).sum())
    }

    /// Past all that is written now.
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
    /// Moves to the next line that passes, and returns its time.
    fn next(&mut self, sieve: &Sieve, progress: Progress) -> Result<Option<Timestamp>, Error> {
        loop {
            let Some((file, lines)) = &mut self.open else {
                let Some(file) = self.files.next() else { return Ok(None) };
                self.enter(file, sieve, progress)?;
                continue;
            };
            let has_line = lines.advance().map_err(|cause| file.error(cause))?;
            let line = lines.line();
            // The start of a line that is being written is left for the next time.
            if !has_line || !line.ends_with(b"\n") && line.len() < MAX_LINE_BYTES {
                progress(file.listed.size);
                self.open = None;
                continue;
            }
            match Header::parse(line) {
                Some(header)
                    if sieve.durable.as_ref().is_some_and(|head| {
                        head.chain == header.chain && head.seq < header.seq
                    }) =>
                {
                    return Ok(None);
                }
                Some(header) => {
                    if let Some(time) = sieve.passes(&header, line) {
                        return Ok(Some(time));
                    }
                }
                None => self.unreadable += 1,
            }
            self.position.offset += line.len() as u64;
        }
    }

    /// Opens a file, unless it has nothing new to give.
    fn enter(&mut self, file: Segment, sieve: &Sieve, progress: Progress) -> Result<(), Error> {
        let Segment { number, listed, .. } = &file;
        if *number > self.position.segment {
            *self.position = Position { segment: *number, offset: 0 };
        }
        let is_too_old =
            listed.stored_at.zip(sieve.since).is_some_and(|(stored, since)| stored < since);
        if *number < self.position.segment || self.position.offset == listed.size || is_too_old {
            progress(listed.size);
            return Ok(());
        }
        let mut opened = file.open()?;
        // A write that failed is cut off, and others take its place. Better twice than never.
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
