//! When a machine is gone, so that its name may pass on and its record be collected.
//!
//! A cloud lists a terminated instance only for a while, and after that says what it also says
//! when it lags: nothing. So silence counts only when it has lasted.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::Claim;

use crate::{Presence, Record};

/// Far longer than EC2's usual lag, and well inside the agent's default timeout of ten minutes.
const SILENCE: SignedDuration = SignedDuration::from_mins(2);
/// After a longer pause between two look-ups, we do not know what the cloud said meanwhile. So a
/// silence takes at least three empty replies.
const LONGEST_GAP: SignedDuration = SignedDuration::from_mins(1);

/// Proof that a machine no longer exists.
#[derive(Debug)]
pub struct Gone {
    claim: Claim,
    /// The cloud said so, and did not just fall silent.
    is_certain: bool,
}

impl Gone {
    /// For a cloud that never gives one name to two machines, and has given this one's to another.
    /// It need not then be silent for minutes.
    pub fn replaced(claim: Claim, presence: &Presence) -> Option<Self> {
        (*presence == Presence::NotListed).then_some(Self { claim, is_certain: false })
    }

    pub fn instance(&self) -> &Claim {
        &self.claim
    }

    /// What is left of the machine's record, or `None` if that must stay as it is. Credentials for
    /// the wrong account make a whole fleet silent, and a node that loses its pin is denied. So
    /// after silence alone, the record stays until no certificate in it is of use.
    pub fn collect(&self, record: &Record, now: Timestamp) -> Option<Record> {
        (self.is_certain || !record.is_certified(now)).then(|| record.clone().collected())
    }
}

/// The unbroken runs of empty replies. Losing them, as in a restart, only delays a hand-over.
#[derive(Default)]
pub struct Absences(HashMap<Claim, Run>);

struct Run {
    first: Timestamp,
    last: Timestamp,
}

impl Absences {
    /// Takes in a fresh look-up of a machine.
    pub fn judge(&mut self, holder: Claim, presence: &Presence, now: Timestamp) -> Option<Gone> {
        let is_unbroken = |run: &Run| now.duration_since(run.last) <= LONGEST_GAP;
        // Old runs are dropped only when the map would grow, or a pass over a fleet would be quadratic.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, run| is_unbroken(run));
        }
        let gone = match presence {
            Presence::Terminated => true,
            // Stopped is not gone.
            Presence::Found(_) => {
                self.0.remove(&holder);
                false
            }
            Presence::NotListed => {
                let run = self.0.entry(holder.clone()).or_insert(Run { first: now, last: now });
                if !is_unbroken(run) {
                    run.first = now;
                }
                run.last = now;
                now.duration_since(run.first) >= SILENCE
            }
        };
        gone.then(|| Gone { claim: holder, is_certain: *presence == Presence::Terminated })
    }
}
