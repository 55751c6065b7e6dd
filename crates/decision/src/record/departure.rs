//! Decides what happens when a provider no longer reports machines that have joined.
//!
//! A single missing machine was probably removed by an operator. Many at once are more likely a
//! mistake, so those that still have a Node keep their access until an operator confirms the
//! removal.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::{Claim, GroupName};

use crate::{Record, Removal, RemovalCause};

/// Within this period, a group may lose one machine or a tenth of its machines, whichever is more.
const PERIOD: SignedDuration = SignedDuration::from_hours(1);
const SHARE: usize = 10;

/// Pairs a machine's record with what its provider reports now.
pub struct Sighting {
    pub instance: Claim,
    pub record: Record,
    /// This says whether the provider reports the machine. It is `None` if there is no reliable
    /// answer.
    pub is_reported: Option<bool>,
    /// This is true unless the machine's Node is known to be gone.
    pub has_node: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Departure {
    Removed,
    Held,
    /// The provider reports the machine again.
    Returned,
}

#[derive(Default)]
struct GroupCounts {
    staying: usize,
    leaving: usize,
}

/// Takes every record of one provider, and returns the changes to make.
pub fn departures(all: &[Sighting], now: Timestamp) -> Vec<(&Sighting, Departure)> {
    let mut groups = HashMap::<&GroupName, GroupCounts>::new();
    let registered =
        all.iter().filter_map(|seen| Some((seen, &seen.record.registration.as_ref()?.group)));
    for (seen, group) in registered.clone().filter(|(seen, _)| seen.has_node) {
        let tally = groups.entry(group).or_default();
        match (seen.is_reported, seen.record.removal) {
            (Some(true), _) | (None, None) => tally.staying += 1,
            (_, Some(removal)) if now.duration_since(removal.at) >= PERIOD => {}
            _ => tally.leaving += 1,
        }
    }
    let change = |(seen, group): (_, &GroupName)| {
        let &Sighting { ref record, is_reported, has_node, .. } = seen;
        let departure = match (is_reported?, record.removal, record.missing_since) {
            (true, None, None) | (false, Some(_), _) => return None,
            (true, ..) => Departure::Returned,
            // A held removal waits for an operator. It does not go ahead just because an hour has
            // passed.
            (false, None, Some(_)) if has_node => return None,
            (false, None, _) if has_node && groups[group].is_too_many() => Departure::Held,
            (false, None, _) => Departure::Removed,
        };
        Some((seen, departure))
    };
    registered.filter_map(change).collect()
}

impl GroupCounts {
    fn is_too_many(&self) -> bool {
        self.staying == 0 || self.leaving > ((self.staying + self.leaving) / SHARE).max(1)
    }
}

impl Departure {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Removed => "removed",
            Self::Held => "held",
            Self::Returned => "returned",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Removed, Self::Held, Self::Returned].into_iter().find(|one| one.as_str() == name)
    }

    pub fn applied_to(self, record: Record, now: Timestamp) -> Record {
        let (removal, missing_since) = match self {
            Self::Removed => (Some(Removal { at: now, cause: RemovalCause::Unlisted }), None),
            Self::Held => (None, Some(now)),
            Self::Returned => (None, None),
        };
        Record { removal, missing_since, ..record }
    }
}
