//! The one exponential backoff.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Delays that double from `first` up to `longest`, without end.
pub struct Backoff {
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self::from(doubling(first, longest))
    }

    /// Each delay is between half of its full length and all of it, so that callers that failed
    /// together do not retry together.
    pub fn with_jitter(first: Duration, longest: Duration) -> Self {
        // backon's jitter adds up to the delay itself.
        Self::from(doubling(first / 2, longest / 2).with_jitter())
    }

    pub fn next_delay(&mut self) -> Duration {
        self.delays.next().expect("there is no limit on the number of delays")
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    pub fn reset(&mut self) {
        self.delays = self.builder.build();
    }

    fn from(builder: ExponentialBuilder) -> Self {
        Self { builder, delays: builder.build() }
    }
}

fn doubling(first: Duration, longest: Duration) -> ExponentialBuilder {
    ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest).without_max_times()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_longest_and_jitter_only_shortens_them() {
        let [first, longest] = [1, 8].map(Duration::from_secs);
        let (mut plain, mut jittered) =
            (Backoff::new(first, longest), Backoff::with_jitter(first, longest));
        for full in [1, 2, 4].into_iter().chain([8; 1000]).map(Duration::from_secs) {
            assert_eq!(plain.next_delay(), full);
            assert!((full / 2..=full).contains(&jittered.next_delay()));
        }
        plain.reset();
        assert_eq!(plain.next_delay(), first);
    }
}
