//! The join window limits when a first join may happen. Without it, a pod could join as any old
//! machine that has never joined.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Instance, Refusal};

/// An outage is a period in which the verifier could finish no join. It does not count against a
/// join window.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outage {
    pub from: Timestamp,
    pub until: Timestamp,
}

/// `outages` must be in order, and must not overlap.
pub(crate) fn is_open(
    opened: Timestamp,
    window: Duration,
    outages: &[Outage],
    now: Timestamp,
) -> bool {
    let later = |time: Timestamp, by| time.saturating_add(by).unwrap_or(time);
    let mut closes = later(opened, window);
    for Outage { from, until } in outages {
        if *from <= closes {
            let lost = until.duration_since(opened.max(*from));
            closes = later(closes, lost.try_into().unwrap_or_default());
        }
    }
    // A start time ahead of our clock is clock skew, and counts as inside the window.
    now <= closes
}

pub(crate) fn check(
    instance: &Instance,
    enrolled_at: Option<Timestamp>,
    window: Duration,
    outages: &[Outage],
    now: Timestamp,
) -> Result<(), Refusal> {
    // The first start is preferred, so that stopping and starting a machine does not reopen its
    // window.
    let opened = instance.launched.or(instance.started).max(enrolled_at);
    let opened = opened.ok_or_else(|| Refusal::Missing("start time".into()))?;
    match is_open(opened, window, outages, now) {
        true => Ok(()),
        false => Err(Refusal::WindowClosed { instance: instance.id.clone(), opened }),
    }
}
