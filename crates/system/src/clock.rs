//! The source of the current time, which is passed in so that tests can choose it.

use jiff::Timestamp;
use tokio::time::Instant;

#[derive(Debug, Clone, Copy)]
pub enum Clock {
    System,
    /// This clock showed the timestamp at that instant, and runs as tokio's time does.
    Set(Timestamp, Instant),
}

impl Clock {
    pub fn starting_at(time: Timestamp) -> Self {
        Self::Set(time, Instant::now())
    }

    pub fn now(self) -> Timestamp {
        match self {
            Self::System => Timestamp::now(),
            Self::Set(time, since) => time + since.elapsed(),
        }
    }
}
