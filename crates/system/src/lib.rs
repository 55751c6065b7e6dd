//! What nodeproof's programs need from the host: files, sockets, TLS, time and exit codes.

mod backoff;
mod clock;
mod error;
pub mod files;
pub mod frames;
mod last_error;
pub mod socket;
pub mod state_file;
pub mod text;
pub mod tls;
pub mod user;

pub use backoff::Backoff;
pub use clock::Clock;
pub use error::Error;
pub use last_error::LastError;
