//! Removing old files, so that the rest still verifies and no other removal passes for this one.

use jiff::Timestamp;

use crate::{Chain, Error, Event};

impl Chain {
    /// Removes the closed files whose records are all from before `cutoff`. With an archive, only
    /// those among the `archived` records that it has. Returns how many.
    pub fn prune(&mut self, cutoff: Timestamp, archived: Option<u64>) -> Result<usize, Error> {
        let (mut old, mut through) = (self.home.segments(&self.segment.chain)?, None);
        old.retain(|segment| *segment < self.segment);
        let mut files = 0;
        for segment in &old {
            // By the signed time: a file's own is anybody's to set.
            match self.home.last_record(segment)? {
                Some((head, time))
                    if time < cutoff && archived.is_none_or(|end| head.seq <= end) =>
                {
                    (files, through) = (files + 1, Some(head));
                }
                _ => break,
            }
        }
        let Some(through) = through else { return Ok(0) };
        // First, so that a crash leaves too many files and never too few.
        self.record(Event::Pruned { through, files, is_archived: archived.is_some() })?;
        for segment in &old[..files] {
            let path = self.home.path(segment);
            std::fs::remove_file(&path).map_err(Error::at(&path))?;
        }
        Ok(files)
    }
}
