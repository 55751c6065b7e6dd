//! The periods in which this verifier could not finish any join. They do not count against join
//! windows.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use jiff::{SignedDuration, Timestamp};
use nodeproof_config::Paths;
use nodeproof_decision::Outage;
use nodeproof_system::state_file;
use serde::{Deserialize, Serialize};

/// A shorter gap is only a restart, which agents handle by retrying.
const SHORTEST: SignedDuration = SignedDuration::from_secs(20);
/// After a crash, the recorded outage may start up to this much too early.
const SAVE_EVERY: SignedDuration = SignedDuration::from_mins(1);
const KEPT: usize = 32;

pub struct Outages {
    file: PathBuf,
    /// The history, and the time at which it was last saved.
    state: Mutex<(History, Timestamp)>,
}

#[derive(Default, Serialize, Deserialize)]
struct History {
    last_ready: Option<Timestamp>,
    outages: Vec<Outage>,
}

impl Outages {
    pub fn open(paths: &Paths) -> Self {
        let file = paths.state.join("outages.json");
        Self { state: Mutex::new((state_file::read(&file), Timestamp::UNIX_EPOCH)), file }
    }

    /// Records that joins can be finished now, and returns the outages so far.
    pub fn ready(&self, now: Timestamp) -> Vec<Outage> {
        let (history, saved_at) = &mut *self.state();
        let from = history.last_ready.replace(now).filter(|at| now.duration_since(*at) >= SHORTEST);
        // An earlier outage can end after this one begins only if the clock was set back.
        history.outages.retain(|earlier| earlier.until <= from.unwrap_or(now));
        history.outages.extend(from.map(|from| Outage { from, until: now }));
        history.outages.drain(..history.outages.len().saturating_sub(KEPT));
        if from.is_some() || now.duration_since(*saved_at).abs() >= SAVE_EVERY {
            state_file::write(&self.file, history);
            *saved_at = now;
        }
        history.outages.clone()
    }

    pub fn save(&self) {
        state_file::write(&self.file, &self.state().0);
    }

    fn state(&self) -> MutexGuard<'_, (History, Timestamp)> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
