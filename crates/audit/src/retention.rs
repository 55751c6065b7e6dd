//! Retention removes old files and records that it did, so that the remaining chain still verifies
//! and any other removal is detected. The chain is locked only to write that record, so a long
//! backlog does not delay joins.

use std::time::Duration;

use jiff::Timestamp;

use crate::{Error, Event, LogDir};

/// A file dated this far in the future was written with a wrong clock. It is removed when a later
/// file expires.
const FUTURE: Duration = Duration::from_secs(86_400);

impl LogDir {
    /// Removes the closed files whose records are all older than `retention`, and returns their
    /// count. If there is an archive, only files within the first `archived` records are removed.
    /// `record` must append to `chain`.
    pub fn prune(
        &self,
        chain: &str,
        (now, retention): (Timestamp, Duration),
        archived: Option<u64>,
        record: impl Fn(Event) -> Result<(), Error>,
    ) -> Result<usize, Error> {
        let (mut closed, mut files, mut through) = (self.segments(chain)?, 0, None);
        closed.pop();
        for (segment, count) in closed.iter().zip(1..) {
            // The age comes from the signed record, because anyone can change a file's modification
            // time.
            let Some((head, last)) = self.last_record(segment)? else { break };
            // The clock may have been set back while the file was open.
            let time = last.max(self.first_time(segment)?.unwrap_or(last));
            if archived.is_some_and(|end| head.seq > end) {
                break;
            } else if time < now - retention {
                (files, through) = (count, Some(head));
            } else if time < now + FUTURE {
                break;
            }
        }
        let Some(through) = through else { return Ok(0) };
        let event = Event::Pruned { through, files, is_archived: archived.is_some() };
        let remove = || {
            let mut paths = closed[..files].iter().map(|segment| self.path(segment));
            paths.try_for_each(|path| std::fs::remove_file(&path).map_err(Error::at(&path)))
        };
        // The record is written first, so that a crash leaves too many files rather than too few.
        // If the disk is full, the files are removed first to make space for the record.
        match record(event.clone()) {
            Err(error) if error.is_disk_full() => remove().and_then(|()| record(event))?,
            recorded => recorded.and_then(|()| remove())?,
        }
        Ok(files)
    }
}
