//! Limits on rates, concurrency and connections. Each is bounded in memory, whatever callers send.

mod connections;
mod rate;
mod semaphore;
mod shared_check;
mod source;

pub use connections::{ConnectionLimiter, ConnectionPermit};
pub use rate::{Busy, KeyedRateLimiter, RateLimiter};
pub use semaphore::KeyedSemaphore;
pub use shared_check::SharedCheck;
pub use source::Source;
