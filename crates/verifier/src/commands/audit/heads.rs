//! This module works out which record each chain must reach in each copy of the log. That is how a
//! truncated chain is detected.

use std::sync::Arc;

use jiff::Timestamp;
use nodeproof_audit::{Checkpoint, Expected, Head, Sources, Store};

use super::Log;
use super::keys::KeysAndHeads;

/// A place where records or checkpoints are stored. All directories together form one copy of the
/// log, and each archive is another.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// The ledger has checkpoints but no audit records.
    Ledger,
    Directories,
    /// The number is an index into `Log::archives`.
    Archive(usize),
}

pub struct SavedCheckpoint {
    pub checkpoint: Checkpoint,
    pub place: Place,
}

pub struct Heads<'a> {
    pub log: &'a Log,
    pub known: &'a KeysAndHeads,
    /// These heads come from `--head`.
    pub typed: &'a [Head],
    pub kept: &'a [SavedCheckpoint],
    /// This names the chains in each copy of the log, starting with the directories.
    pub present: Vec<(String, Place)>,
    /// With `--complete`, other replicas' chains must be complete too.
    pub complete: bool,
}

impl Place {
    pub fn copies_of(log: &Log) -> impl Iterator<Item = (Self, Sources)> {
        let archives = log.archives.iter().enumerate().map(|(index, archive)| {
            (Self::Archive(index), Sources(vec![archive.clone() as Arc<dyn Store>]))
        });
        [(Self::Directories, log.directories.clone())].into_iter().chain(archives)
    }

    /// Returns the time before which an archive may have deleted records, or `None` for any other
    /// place.
    pub fn kept_since(self, log: &Log) -> Option<Timestamp> {
        let Self::Archive(index) = self else { return None };
        Some(Timestamp::now() - log.archives[index].settings.keep_for)
    }

    fn is_configured_archive(self, log: &Log) -> bool {
        let Self::Archive(index) = self else { return false };
        let own = log.config.as_ref().and_then(|config| config.audit.archive.as_ref());
        own.is_some_and(|own| own.path == log.archives[index].settings.path)
    }
}

impl Heads<'_> {
    /// Returns the heads to verify `place` against. No copy of the log may contradict a head, but
    /// only one copy has to reach it.
    pub fn expected_in(&self, place: Place, kept_since: Option<Timestamp>) -> Vec<Expected> {
        let typed = self.typed.iter().map(|head| Expected {
            head: head.clone(),
            reaches: if self.copy_that_must_reach_typed(head) == place { head.seq } else { 0 },
        });
        let in_force =
            self.kept.iter().filter(|SavedCheckpoint { checkpoint, place: found_in }| {
                // Only the ledger can retire a chain.
                !(checkpoint.is_retired && *found_in == Place::Ledger)
                    && kept_since.is_none_or(|since| checkpoint.time >= since)
            });
        let kept = in_force.map(|kept| {
            let Checkpoint { head, archived, .. } = &kept.checkpoint;
            let whole = if self.copy_that_must_reach(kept) == Some(place) { head.seq } else { 0 };
            let was_sent_here = kept.place == place || place.is_configured_archive(self.log);
            let archived = if was_sent_here { *archived } else { 0 };
            Expected { head: head.clone(), reaches: whole.max(archived) }
        });
        typed.chain(kept).collect()
    }

    /// Returns the copy that must reach a head from `--head`. An archive that has the record is
    /// preferred, because retention may have removed it from the directory.
    fn copy_that_must_reach_typed(&self, head: &Head) -> Place {
        let archived = self.kept.iter().find(|SavedCheckpoint { checkpoint, place }| {
            *place != Place::Ledger
                && checkpoint.head.chain == head.chain
                && checkpoint.archived >= head.seq
        });
        archived.map_or(self.first_with(head), |kept| kept.place)
    }

    /// Returns the copy that must reach a checkpoint's head. Returns `None` for another replica's
    /// chain, which need not be available without `--complete`.
    fn copy_that_must_reach(
        &self,
        SavedCheckpoint { checkpoint, place }: &SavedCheckpoint,
    ) -> Option<Place> {
        let is_in_directories =
            self.present.contains(&(checkpoint.head.chain.clone(), Place::Directories));
        let is_written_here = self.log.is_from_config
            && *place == Place::Ledger
            && (self.known.is_written_here(checkpoint) || is_in_directories);
        match is_written_here {
            true => Some(Place::Directories),
            false => self.complete.then(|| self.first_with(&checkpoint.head)),
        }
    }

    fn first_with(&self, head: &Head) -> Place {
        let found = self.present.iter().find(|(chain, _)| *chain == head.chain);
        found.map_or(Place::Directories, |(_, place)| *place)
    }
}
