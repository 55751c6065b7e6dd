//! This crate supports the end-to-end tests, which run the real binaries.
//!
//! `tests/loopback` needs nothing but Rust. `tests/lab` needs root and the programs that
//! `tests/run` installs, and is behind the feature `lab`.

pub mod attester;
pub mod bench;
mod caller;
#[path = "../../crates/tpm/tests/tpm/firmware.rs"]
pub mod firmware;
pub mod fixtures;
mod host;
#[cfg(feature = "lab")]
pub mod lab;
mod machine;
mod once;
mod process;
pub mod sample;
mod site;

pub use caller::{Caller, reason_of};
pub use host::{Host, Subnet};
pub use machine::Machine;
pub use once::once_per_run;
pub use process::{Daemon, Finished, Run, binary, wait_until};
pub use site::{CLUSTER, Site};
