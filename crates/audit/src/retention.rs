//! Removing old files, so that the rest still verifies and no other removal passes for this one. Only
//! the record takes the chain, so that a long backlog holds up no join.

use jiff::Timestamp;

use crate::{Error, Event, Home};

impl Home {
    /// Removes the closed files whose records are all from before `cutoff`. With an archive, only
    /// those among the `archived` records that it has. `record` appends to that chain.
    pub fn prune(
        &self,
        chain: &str,
        cutoff: Timestamp,
        archived: Option<u64>,
        record: impl Fn(Event) -> Result<(), Error>,
    ) -> Result<usize, Error> {
        let (mut closed, mut files, mut through) = (self.segments(chain)?, 0, None);
        closed.pop();
        for segment in &closed {
            // By the signed time: a file's own is anybody's to set.
            match self.last_record(segment)? {
                Some((head, time))
                    if time < cutoff && archived.is_none_or(|end| head.seq <= end) =>
                {
                    (files, through) = (files + 1, Some(head));
                }
                _ => break,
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
