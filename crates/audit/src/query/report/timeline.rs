//! The timeline counts records in time buckets, which get wider as the time span grows.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// These bucket widths are in seconds. Each divides the next, so buckets merge without being split.
const STEPS: [i64; 9] = [60, 300, 900, HOUR, 6 * HOUR, DAY, 7 * DAY, 28 * DAY, 364 * DAY];
const MAX_STEPS: i64 = 120;

/// The numbers of first joins, renewals and refusals.
type Counts = [u64; 3];

#[derive(Serialize)]
pub struct Timeline {
    step: i64,
    /// The key is the Unix time at which the bucket starts.
    counts: BTreeMap<i64, Counts>,
    /// These are the Unix times of the earliest and the latest record.
    span: Option<(i64, i64)>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { step: STEPS[0], counts: BTreeMap::new(), span: None }
    }
}

impl Timeline {
    pub fn add(&mut self, time: Timestamp, counts: Counts) {
        let second = time.as_second();
        let (first, last) = self
            .span
            .map_or((second, second), |(first, last)| (first.min(second), last.max(second)));
        self.span = Some((first, last));
        let fitting = STEPS.into_iter().find(|step| (last - first) / step < MAX_STEPS);
        let step = fitting.unwrap_or(STEPS[STEPS.len() - 1]);
        if step != self.step {
            self.step = step;
            std::mem::take(&mut self.counts)
                .into_iter()
                .for_each(|(start, counts)| self.count(start, counts));
        }
        self.count(second, counts);
    }

    fn count(&mut self, second: i64, counts: Counts) {
        let totals = self.counts.entry(second - second.rem_euclid(self.step)).or_default();
        totals
            .iter_mut()
            .zip(counts)
            .for_each(|(total, count)| *total = total.saturating_add(count));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growing_steps_lose_no_count() {
        let mut timeline = Timeline::default();
        (0..10_000).for_each(|n| timeline.add(Timestamp::from_second(n * 777).unwrap(), [1, 2, 0]));
        assert_eq!(timeline.step, DAY);
        assert_eq!(
            timeline.counts.values().map(|counts| counts[0] + counts[1]).sum::<u64>(),
            30_000
        );
    }
}
