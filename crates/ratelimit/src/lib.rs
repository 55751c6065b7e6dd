//! Limits on rates, concurrency and connections. Each is bounded in memory, whatever callers send.

mod connections;
mod rate;
mod semaphore;
mod shared_check;
mod source;

pub use connections::{Room, Seat};
pub use rate::{Busy, Pacer, Pacers};
pub use semaphore::Slots;
pub use shared_check::SharedCheck;
pub use source::Source;
