//! Retention uses this clock. It follows the host's clock at no more than twice the speed of real
//! time, so records are not removed early if the host's clock jumps ahead.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nodeproof_system::state_file;

/// Retention runs more often than this. A longer pause, as on a suspended machine, is capped at
/// this length.
const LONGEST_STEP: Duration = Duration::from_secs(60);
const SAVE_EVERY: Duration = Duration::from_secs(60);

pub(super) struct RetentionClock {
    file: PathBuf,
    now: Timestamp,
    read_at: Instant,
    saved: Timestamp,
}

impl RetentionClock {
    /// Starts from the saved time, or else from `first`.
    pub fn open(file: PathBuf, first: Timestamp) -> Self {
        let now = state_file::read::<Option<Timestamp>>(&file).unwrap_or(first);
        state_file::write(&file, &now);
        Self { file, now, read_at: Instant::now(), saved: now }
    }

    pub fn read(&mut self, wall: Timestamp, monotonic: Instant) -> Timestamp {
        let step = monotonic.duration_since(self.read_at).min(LONGEST_STEP);
        self.now = wall.clamp(self.now, self.now + 2 * step);
        self.read_at = monotonic;
        if self.now >= self.saved + SAVE_EVERY {
            state_file::write(&self.file, &self.now);
            self.saved = self.now;
        }
        self.now.min(wall)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_jumps_moves_it_by_no_more_than_twice_the_time_that_passed() {
        let directory = tempfile::tempdir().unwrap();
        let (file, at) = (directory.path().join("clock"), |s| Timestamp::from_second(s).unwrap());
        let mut clock = RetentionClock::open(file.clone(), at(1000));
        let start = clock.read_at;
        let mut read =
            |wall, passed| clock.read(at(wall), start + Duration::from_secs(passed)).as_second();

        assert_eq!(read(1005, 5), 1005);
        assert_eq!(read(31_536_000, 10), 1015, "a year ahead");
        assert_eq!(read(0, 15), 0, "far behind");
        assert_eq!(read(1020, 20), 1020, "right again");
        assert_eq!(read(31_536_000, 31_536_000), 1140, "both clocks jump");

        let restarted = RetentionClock::open(file, at(31_536_000));
        assert_eq!(restarted.now, at(1140));
    }
}
