//! Removing old files, so that the rest still verifies and no other removal passes for this one. Only
//! the record takes the chain, so that a long backlog holds up no join.

use std::time::Duration;

use jiff::Timestamp;

use crate::{Error, Event, Home};

/// A file that is dated this far ahead was written under a wrong clock. It goes with the next one.
const FUTURE: Duration = Duration::from_secs(86_400);

impl Home {
    /// Removes the closed files whose records are all older than `retention`. With an archive, only
    /// those among the `archived` records that it has. `record` appends to that chain.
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
            // By the signed time: a file's own is anybody's to set.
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
        // The record first, so that a crash leaves too many files and never too few; unless only
        // their going makes room for it.
        match record(event.clone()) {
            Err(error) if error.is_disk_full() => remove().and_then(|()| record(event))?,
            recorded => recorded.and_then(|()| remove())?,
        }
        Ok(files)
    }
}
