//! Decides when a machine is gone, so that its name can be taken over and its record garbage
//! collected.
//!
//! A cloud reports a terminated instance only for a while. After that the instance is not found,
//! which is also what happens when the cloud's API lags. So "not found" counts only once it has
//! lasted.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::Claim;

use crate::{LookupResult, Record};

/// An instance is gone once it has not been found for this long. That is far longer than EC2's
/// usual lag, and well inside the agent's default timeout of ten minutes.
const NOT_FOUND_PERIOD: SignedDuration = SignedDuration::from_mins(2);
/// After a longer pause between two lookups the wait starts over, because the cloud may have
/// reported the instance meanwhile. So it takes at least three "not found" replies to count as
/// gone.
const LONGEST_GAP: SignedDuration = SignedDuration::from_mins(1);

/// Proves that a machine no longer exists.
#[derive(Debug)]
pub struct Gone {
    claim: Claim,
    /// This is true if the cloud reported the instance as terminated, and false if it was only not
    /// found.
    is_certain: bool,
}

impl Gone {
    pub fn instance(&self) -> &Claim {
        &self.claim
    }

    /// Returns what remains of the machine's record after garbage collection, or `None` if the
    /// record must stay as it is. With credentials for the wrong account no instance is found, and
    /// a node that loses its registration is denied. So the record of an instance that is only not
    /// found stays until its certificates have expired.
    pub fn collect(&self, record: &Record, now: Timestamp) -> Option<Record> {
        (self.is_certain || !record.is_certified(now)).then(|| record.clone().collected())
    }
}

/// Tracks each instance's unbroken run of "not found" replies. Losing this state, as in a restart,
/// only delays a takeover.
#[derive(Default)]
pub struct AbsenceTracker(HashMap<Claim, Run>);

struct Run {
    first: Timestamp,
    last: Timestamp,
}

/// What the lookups of one instance show so far.
#[derive(Debug)]
pub enum Absence {
    /// The provider reports the instance, whether running or stopped.
    Present,
    /// The instance has not been found, but not yet for long enough.
    Counting,
    Suspected(Suspected),
    Gone(Gone),
}

/// An instance that list calls do not find. That is not proof yet: a list can skip an instance, and
/// credentials for another account find none at all.
#[derive(Debug)]
pub struct Suspected(pub(crate) Claim);

impl Suspected {
    pub fn instance(&self) -> &Claim {
        &self.0
    }

    /// `direct` is the result of a call for this instance alone, and `sees_account` says whether
    /// the verifier's credentials have just been shown to be for the right account.
    pub fn confirm(self, direct: &LookupResult, sees_account: bool) -> Option<Gone> {
        (*direct == LookupResult::NotListed && sees_account)
            .then_some(Gone { claim: self.0, is_certain: false })
    }
}

impl AbsenceTracker {
    /// Takes in a fresh lookup of an instance.
    pub fn judge(&mut self, instance: &Claim, lookup: &LookupResult, now: Timestamp) -> Absence {
        let is_unbroken = |run: &Run| now.duration_since(run.last) <= LONGEST_GAP;
        // Old runs are dropped only when the map would grow, or a pass over a fleet would take
        // quadratic time.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, run| is_unbroken(run));
        }
        match lookup {
            LookupResult::Terminated => {
                Absence::Gone(Gone { claim: instance.clone(), is_certain: true })
            }
            LookupResult::Found(_) => {
                self.0.remove(instance);
                Absence::Present
            }
            LookupResult::NotListed => {
                let run = self.0.entry(instance.clone()).or_insert(Run { first: now, last: now });
                if !is_unbroken(run) {
                    run.first = now;
                }
                run.last = now;
                match now.duration_since(run.first) >= NOT_FOUND_PERIOD {
                    true => Absence::Suspected(Suspected(instance.clone())),
                    false => Absence::Counting,
                }
            }
        }
    }
}
