//! What nodeproof's programs need from the host: files, sockets, TLS and exit codes.

mod error;
pub mod files;
mod last_error;
pub mod socket;
pub mod state_file;
pub mod tls;
pub mod user;

pub use error::Error;
pub use last_error::LastError;
