//! Continuous attestation: the I/O around `decision::continuous`.
//!
//! [`Attester`] takes one machine's quotes, and [`sweep`] looks at all machines for silence and for
//! consequences. They change a machine's health only through [`change::apply`].

mod attester;
mod change;
mod sweep;

pub use self::attester::{Attester, Ended};
pub use self::change::boot_refused;
pub use self::sweep::sweep;
