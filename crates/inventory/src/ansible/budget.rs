//! Limits the work and memory that reading one inventory takes. Ranges, groups, aliases and
//! templates can each expand a few bytes of input many times over.

use std::cell::Cell;

use nodeproof_system::Error;

use crate::row::Line;

/// 50,000 hosts that are each in ten groups use a quarter of this limit.
const MAX_STEPS: usize = 40_000_000;
const MAX_BYTES: usize = 512 << 20;

#[derive(Default)]
pub struct Budget {
    steps: Cell<usize>,
    bytes: Cell<usize>,
}

impl Budget {
    pub fn work(&self, steps: usize) {
        self.steps.update(|spent| spent + steps);
    }

    pub fn store(&self, bytes: usize) {
        self.bytes.update(|spent| spent + bytes);
    }

    pub fn is_spent(&self) -> bool {
        self.steps.get() > MAX_STEPS || self.bytes.get() > MAX_BYTES
    }

    pub fn check(&self, line: &Line) -> Result<(), Error> {
        let problem = "with this, the inventory's groups, variables and templates are past the limits in docs/limits.md";
        if self.is_spent() { Err(line.error(problem)) } else { Ok(()) }
    }
}
